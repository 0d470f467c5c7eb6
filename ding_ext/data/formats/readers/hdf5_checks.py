"""Looks over a whole HDF5 file before any array is read: for its limits, and for data that lies in other files."""

import math
import os
from pathlib import Path
from typing import Any

import h5py
from h5py import h5d, h5g, h5l, h5o

from ding_ext import limits
from ding_ext.errors import DataError

#: No group or array takes up less than this in a file.
_SMALLEST_OBJECT = 32


def check_file(file: h5py.File, stored: int, trusted: bool) -> None:
    """`stored` is the file's size."""
    # First, and by their names alone: opening any path that leads through such a link would open the other file.
    external = file.id.links.visit(lambda name, link: name if link.type >= h5l.TYPE_EXTERNAL else None, info=True)
    if external is not None and not trusted:
        raise _refusal(external.decode(errors="replace"))
    totals: dict[Any, tuple[int, int]] = {}

    def weigh(node: Any, name: str, depth: int) -> tuple[int, int]:
        """Its objects and its bytes. Groups may share their children, which count wherever they are used."""
        limits.check_depth(depth - 3, "Its groups nest")  # an observation's parts start below an episode's group
        if isinstance(node, h5d.DatasetID):
            _check_storage(node, name, trusted)
            return 1, math.prod(node.shape or ()) * node.get_type().get_size()
        if isinstance(node, h5g.GroupID) and node not in totals:
            children = [(_child(node, key), f"{name}/{key.decode(errors='replace')}") for key in node]
            parts = [weigh(child, path, depth + 1) for child, path in children]
            totals[node] = 1 + sum(part[0] for part in parts), sum(part[1] for part in parts)
        return totals.get(node, (1, 0))

    objects, declared = weigh(h5g.open(file.id, b"/"), "", 0)
    what = "It has over {} groups and arrays, as its groups share their children."
    limits.OBJECTS.check(objects, what, file.id.get_filesize() // _SMALLEST_OBJECT)
    limits.check_declared(declared, stored)


def _child(group: Any, key: bytes) -> Any:
    try:
        return h5o.open(group, key)
    except KeyError:
        kind = group.links.get_info(key).type
        if kind == h5l.TYPE_EXTERNAL:
            raise _missing(key.decode(errors="replace"), group.links.get_val(key)[0]) from None
        if kind != h5l.TYPE_SOFT:
            raise
        return None


def _check_storage(array: Any, name: str, trusted: bool) -> None:
    """HDF5 gives zeros in place of a source that is missing or short."""
    properties = array.get_create_plist()
    if not properties.get_external_count() and properties.get_layout() != h5d.VIRTUAL:
        return
    if not trusted:
        raise _refusal(name)
    dataset = h5py.Dataset(array)
    left = dataset.nbytes
    for path, offset, size in dataset.external or ():
        if left > 0 and (not os.path.isfile(path) or os.path.getsize(path) < offset + min(size, left)):
            raise _missing(name, path)
        left -= size
    own = Path(dataset.file.filename)
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        places = [own] if source.file_name == "." else [own.parent / source.file_name, Path(source.file_name)]
        if not any(_holds(path, source.dset_name) for path in places):
            raise _missing(name, source.file_name)


def _holds(path: Path, name: str) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path, "r") as file:
        return name in file


def _refusal(name: str) -> DataError:
    return DataError(
        f"{name} takes its data from another file, which could be any on this machine. "
        "If you trust this one, pass trust_pickle=True (--trust-pickle)."
    )


def _missing(name: str, source: str | bytes) -> DataError:
    return DataError(f"{name} takes its data from {os.fsdecode(source)}, which is missing or does not hold it.")
