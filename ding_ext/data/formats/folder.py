"""Our own format: a folder of .npy files that are memory-mapped. docs/reference/stored.md describes it."""

import itertools
import json
import mmap
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.columns import Column, Following, Stored, blocks
from ding_ext.data.episodes.log import Log, breaks, rows_of
from ding_ext.data.formats import journal
from ding_ext.data.table import layout, require_same_layout
from ding_ext.errors import DataError
from ding_ext.spec.spec import Spec, from_json
from ding_ext.tree import Tree, leaves, map_tree

NAME, VERSION, MANIFEST = "ding_ext dataset", 2, "ding_ext.json"
#: The arrays that a `Log` may have for its rows, and for its episodes.
_OF_ROWS, _OF_EPISODES = ("times", "numbers"), ("offsets", "may_terminate")


def is_ours(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def write(dataset: OfflineDataset, target: Path, notes: list[str], follows: bool | None = None) -> None:
    """Into a new folder, a block at a time. Next observations are kept only where the observations do not give them.

    `follows` is what `follows_on` gives, if that is known.
    """
    log, episodes = dataset.log, dataset.episode_numbers
    lengths = np.diff(log.starts)[episodes]
    rows = rows_of(log.starts[episodes], lengths)
    columns = {name: tree for name, tree in log.columns.items() if name != "done" or len(log.inner_terminals)}
    next_obs = columns.pop("next_obs") if (follows_on(log) if follows is None else follows) else None
    target.mkdir()
    numbers = itertools.count()

    def save(column: Column, chosen: np.ndarray) -> dict[str, int]:
        number, checksum = next(numbers), 0
        header = {"descr": column.dtype.str, "fortran_order": False, "shape": (len(chosen), *column.shape[1:])}
        with (target / f"{number}.npy").open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for block in blocks(len(chosen), column.row_bytes):
                values = column.take(chosen[block].astype(np.int64)).numpy()
                checksum = zlib.crc32(values.data, checksum)
                file.write(values.data)
        return {"file": number, "crc32": checksum}

    described = {name: _describe(tree, lambda column: save(column, rows)) for name, tree in columns.items()}
    if next_obs is not None:
        described["final_obs"] = _describe(next_obs, lambda column: save(column, log.starts[episodes + 1] - 1))
    np.save(target / "episodes.npy", np.stack([lengths, dataset.episode_lengths, dataset.episode_terminated], axis=1))
    manifest = {"format": NAME, "version": VERSION, "columns": described, "notes": notes}
    manifest["schema"] = json.loads(log.spec.to_json())
    for name in (*_OF_ROWS, *_OF_EPISODES):
        if (values := getattr(log, name)) is not None:
            manifest[name] = save(Stored(values), rows if name in _OF_ROWS else episodes)
    (target / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def follows_on(log: Log) -> bool:
    """Whether, inside every episode, a row's next observation is the following row's observation."""
    if all(isinstance(leaf, Following) for leaf in leaves(log.columns["next_obs"]).values()):
        return True
    differs = breaks(log.columns["obs"], log.columns["next_obs"])
    differs[log.starts[1:] - 1] = False
    return not differs.any()


def _describe(tree: Tree, save: Callable[[Column], Any]) -> dict[str, Any]:
    if isinstance(tree, dict):
        return {"dict": {key: _describe(child, save) for key, child in tree.items()}}
    return {"tuple": [_describe(child, save) for child in tree]} if isinstance(tree, tuple) else save(tree)


def read(path: Path, notes: list[str]) -> Log:
    """Only the list of episodes is read. The columns stay on disk, shared between all processes that map them."""
    manifest = json.loads((path / MANIFEST).read_bytes())
    if manifest.get("format") == journal.NAME:
        return journal.read(path, manifest, notes)
    if manifest["version"] > VERSION:
        raise DataError(f"It has dataset format {manifest['version']}, and this ding_ext reads up to {VERSION}.")
    notes += map(str, manifest["notes"])
    lengths, sizes, terminated = np.load(path / "episodes.npy").astype(np.int64).T
    starts = np.concatenate([[0], lengths.cumsum()])
    columns = {name: _open(path, described) for name, described in manifest["columns"].items()}
    for name, column in leaves(columns).items():
        wanted = len(lengths) if name.split("/")[0] == "final_obs" else starts[-1]
        if len(column) != wanted:
            raise DataError(f"It is damaged: column {name} has {len(column)} rows, and should have {wanted}.")
    if not (sizes.any() and (lengths > 0).all() and np.isin(lengths - sizes, (0, 1)).all()):
        raise DataError("It is damaged: episodes.npy does not describe episodes.")
    if (final := columns.pop("final_obs", None)) is not None:
        require_same_layout(layout(columns["obs"]), layout(final), "obs", "final_obs")
        columns["next_obs"] = map_tree(lambda obs, last: Following(obs, last, starts), columns["obs"], final)
    spec = from_json(json.dumps(manifest["schema"])) if "schema" in manifest else Spec()  # version 1 has none
    terminals = np.flatnonzero(columns.pop("done").span(slice(None))) if "done" in columns else None
    log = replace(Log.of(columns, starts, sizes, terminated.astype(bool), terminals), spec=spec)
    for name in (*_OF_ROWS, *_OF_EPISODES):
        if name in manifest:
            wanted, unit = (len(lengths), "episodes") if name in _OF_EPISODES else (starts[-1], "rows")
            if (values := _open(path, manifest[name]).array).shape != (wanted,):
                raise DataError(f"It is damaged: it has {len(values)} {name} for {wanted} {unit}.")
            log = replace(log, **{name: values})
    return log


def _open(path: Path, described: dict[str, Any]) -> Tree:
    if "dict" in described:
        return {key: _open(path, child) for key, child in described["dict"].items()}
    if "tuple" in described:
        return tuple(_open(path, child) for child in described["tuple"])
    mapped = np.load(path / f"{int(described['file'])}.npy", mmap_mode="r")
    if mapped.dtype.kind not in "biuf" or not mapped.dtype.isnative or not mapped.flags.c_contiguous:
        raise DataError(f"It is damaged: {described['file']}.npy holds {mapped.dtype}.")
    if hasattr(mmap, "MADV_RANDOM") and 2 * mapped.nbytes > psutil.virtual_memory().total:
        mapped.base.madvise(mmap.MADV_RANDOM)  # reading ahead would only push out pages that are still wanted
    return Stored(np.asarray(mapped), int(described["crc32"]))
