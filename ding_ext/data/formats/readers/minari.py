"""Minari's datasets, in HDF5, Arrow or Parquet.

They are read without Minari, which would import the package of the environment that the file names.
"""

import io
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ding_ext.cells.arrays import values as values_of
from ding_ext.data.episodes.pieces import Piece, rows_of_actions, whole_episode
from ding_ext.data.formats.readers import hdf5, parquet
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.errors import DataError, SettingError
from ding_ext.tree import Tree, leaves, slice_rows

_MAIN, _METADATA = "main_data.hdf5", "metadata.json"
_PER_STEP = ("actions", "rewards", "terminations")


def data_folder(path: Path) -> Path | None:
    """The folder that holds the episodes, given it or the dataset's."""
    for folder in (path / "data", path):
        if (folder / _MAIN).is_file() or ((folder / _METADATA).is_file() and (folder / "0" / _METADATA).is_file()):
            return folder
    return None


def _main_file(source: LogFile) -> Path | None:
    if (folder := data_folder(source.path)) is not None:
        return folder / _MAIN if (folder / _MAIN).is_file() else None
    numbered = source.hdf5_keys and hdf5.numbered(source.hdf5_keys, "episode_")
    return source.path if numbered else None


def _spaces(folder: Path) -> dict[str, Any]:
    path = folder / _METADATA
    metadata = json.loads(path.read_bytes()) if path.is_file() else {}
    return {name: json.loads(metadata.get(f"{name}_space", "{}")) for name in ("observation", "action")}


def read_hdf5(source: LogFile, options: Options) -> Iterator[Piece]:
    path = _main_file(source)
    assert path is not None
    spaces = _spaces(path.parent)
    with hdf5.opened(replace(source, path=path), options) as file:
        for name in hdf5.numbered(file, "episode_"):
            if missing := [key for key in ("observations", *_PER_STEP) if key not in file[name]]:
                raise DataError(f"{name} has no {missing[0]}.")
            columns = {key: hdf5.read(file[name][key]) for key in _PER_STEP}
            columns["observations"] = hdf5.read(file[name]["observations"], _chosen_keys(options))
            if "infos/action_logp" in file[name]:
                columns["action_logp"] = hdf5.read(file[name]["infos/action_logp"])
            yield _episode(name, columns, spaces, options)


def read_arrow(source: LogFile, options: Options) -> Iterator[Piece]:
    folder = data_folder(source.path)
    assert folder is not None
    spaces = _spaces(folder)
    for episode in sorted(
        (path for path in folder.iterdir() if path.name.isdecimal()), key=lambda path: int(path.name)
    ):
        rows = parquet.whole_table([replace(source, path=path) for path in sorted(episode.glob("part-*"))])
        # The last row is padding, but for its observation.
        columns = {key: values_of(key, rows[key].slice(0, len(rows) - 1)) for key in _PER_STEP}
        columns["observations"] = values_of("observations", rows["observations"], keep_text=True)
        if keys := _chosen_keys(options):
            parts = columns["observations"] if isinstance(columns["observations"], dict) else {}
            if missing := [key for key in keys if key not in parts]:
                raise DataError(f"Its observations have no {missing[0]!r}. They have: {', '.join(parts) or 'no keys'}.")
            columns["observations"] = {key: parts[key] for key in keys}
        if "infos.action_logp" in (infos := rows.flatten()).column_names:
            columns["action_logp"] = values_of("action_logp", infos["infos.action_logp"])
        yield _episode(f"Episode {episode.name}", columns, spaces, options)


def _chosen_keys(options: Options) -> list[str] | None:
    if unknown := sorted(set(options.columns) - {"obs"}):
        raise SettingError(f"Of a Minari dataset, only the keys of obs can be chosen, not the {unknown[0]}.")
    keys = options.columns.get("obs")
    return None if keys is None else [keys] if isinstance(keys, str) else list(keys)


def _episode(name: str, columns: dict[str, Tree], spaces: dict[str, Any], options: Options) -> Piece:
    obs = _decoded(columns["observations"], spaces["observation"], options)
    steps = len(columns["rewards"])
    for leaf, values in leaves(obs, "observations").items():
        if values is not None and len(values) != steps + 1:
            raise DataError(f"{name} has {len(values)} {leaf} for {steps} actions, and needs one more than actions.")
    if obs is None:
        raise DataError("Its observations are text.")
    piece = {
        "obs": obs,
        "action": _decoded(columns["actions"], spaces["action"], options),
        "reward": columns["rewards"],
    }
    if (actions := rows_of_actions(piece)) != steps:
        raise DataError(f"{name} has {actions} actions and {steps} rewards.")
    if spaces["action"].get("type") == "Box":
        piece["action"] = piece["action"].astype(np.float32)
    if "action_logp" in columns:
        piece["action_logp"] = slice_rows(columns["action_logp"], slice(-steps, None))
    flags = columns["terminations"].reshape(-1)
    if flags[:-1].any():
        options.notes.append("Some `terminations` lie inside an episode. They stay terminal, and do not end it.")
    return whole_episode(piece, flags)


def _decoded(stored: Tree, space: dict[str, Any], options: Options) -> Tree:
    """In the structure and shapes of its space, with JPEG frames as pixels. Text gives None, and is left out."""
    inner = space.get("subspaces", {})
    if isinstance(inner, list) and isinstance(stored, dict):  # Arrow has tuples as structs
        stored = tuple(stored[str(index)] for index in range(len(inner)))
    if isinstance(stored, tuple):
        parts = [_decoded(part, inner[index] if inner else {}, options) for index, part in enumerate(stored)]
        return tuple(part for part in parts if part is not None)
    if isinstance(stored, dict):
        named = {key: _decoded(part, inner.get(key, {}), options) for key, part in stored.items()}
        return {key: part for key, part in named.items() if part is not None}
    shape = space.get("shape")
    is_flat = shape is not None and math.prod(stored.shape[1:]) == math.prod(shape)
    packed = stored.dtype == object or (stored.dtype == np.uint8 and stored.ndim == 2 and not is_flat)
    if packed and len(stored) and not isinstance(stored[0], str) and bytes(stored[0][:3]) == b"\xff\xd8\xff":
        stored = np.stack([np.asarray(Image.open(io.BytesIO(bytes(frame)), formats=["JPEG"])) for frame in stored])
    elif stored.dtype.kind in "OUS":
        options.notes.append("Text in the observations is left out.")
        return None
    elif space.get("dtype") == "int16" and np.min(space["low"]) == 0 and np.max(space["high"]) == 255:
        stored = stored.astype(np.uint8)  # pixels, which were widened to keep them from JPEG
    return stored if shape is None else stored.reshape(len(stored), *shape)


HDF5 = Reader("Minari HDF5", lambda source: _main_file(source) is not None, read_hdf5)
ARROW = Reader("Minari Arrow", lambda source: data_folder(source.path) is not None, read_arrow)
