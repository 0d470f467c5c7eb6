"""What the readers of HDF5 layouts share."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import h5py

from ding_ext.data.formats.readers.base import LogFile, Options
from ding_ext.data.formats.readers.hdf5_checks import check_file
from ding_ext.errors import DataError, suggestion
from ding_ext.tree import Tree, leaves, map_tree


@contextmanager
def opened(source: LogFile, options: Options) -> Iterator[h5py.File]:
    with h5py.File(source.path, "r") as file:
        check_file(file, source.stored_size, options.trust_pickle)
        yield file


def datasets(node: Any) -> Tree:
    """A group as a dict of its arrays, not yet read, or as a tuple if they are named `_index_0`, `_index_1`, ..."""
    if isinstance(node, h5py.Dataset):
        if not node.shape:
            raise DataError(f"{node.name} is a single value, not a row for each step.")
        return node
    if len(node) and set(node) == {f"_index_{index}" for index in range(len(node))}:
        return tuple(datasets(node[f"_index_{index}"]) for index in range(len(node)))
    return {name: datasets(node[name]) for name in node}


def read(node: Any, keys: str | Sequence[str] | None = None) -> Tree:
    """With `keys`, those parts of a group alone."""
    if keys is None:
        return map_tree(lambda dataset: dataset[()], datasets(node))
    known = list(node) if isinstance(node, h5py.Group) else []
    names = [
        key.removeprefix(f"{node.name.rpartition('/')[2]}/") for key in ([keys] if isinstance(keys, str) else keys)
    ]
    if missing := [name for name in names if name not in known]:
        has = ", ".join(known) or "one array, with no keys"
        raise DataError(f"{node.name} has no {missing[0]!r}.{suggestion(missing[0], known)} It has: {has}.")
    return {name: read(node[name]) for name in names}


def length(tree: Tree) -> int:
    return max((len(leaf) for leaf in leaves(tree).values()), default=0)


def numbered(group: Any, prefix: str) -> list[str]:
    """The names `prefix0`, `prefix1`, ... that the group has, by number. HDF5 would put 10 before 2."""
    names = [name for name in group if re.fullmatch(rf"{prefix}\d+", name)]
    return sorted(names, key=lambda name: int(name.removeprefix(prefix)))
