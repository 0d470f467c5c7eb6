"""robomimic's HDF5: a group for each demonstration, and lists of their names under `mask`."""

from collections.abc import Iterator

import h5py
import numpy as np

from ding_ext.data.episodes.pieces import Piece, whole_episode
from ding_ext.data.formats.readers import hdf5
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.errors import SettingError


def matches(source: LogFile) -> bool:
    if "data" not in source.hdf5_keys:
        return False
    with h5py.File(source.path, "r") as file:
        if not isinstance(file.get("data", getlink=True), h5py.HardLink):  # it is not followed until it is checked
            return True
        return isinstance(file["data"], h5py.Group) and bool(hdf5.numbered(file["data"], "demo_"))


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    if unknown := sorted(set(options.columns) - {"obs", "action", "reward"}):
        raise SettingError(f"Of a robomimic file, only obs, action and reward can be mapped, not {unknown[0]}.")
    with hdf5.opened(source, options) as file:
        names, splits = hdf5.numbered(file["data"], "demo_"), file.get("mask", {})
        if options.subset is not None:
            if options.subset not in list(splits):
                raise SettingError(f"It has no split {options.subset!r}. It has: {', '.join(splits) or 'none'}.")
            chosen = set(splits[options.subset].asstr()[()])
            names = [name for name in names if name in chosen]
        for name in names:
            yield _demonstration(file["data"][name], options)


def _demonstration(demo: h5py.Group, options: Options) -> Piece:
    keys = options.columns.get("obs")
    states = "obs" not in demo or (keys == "states" and "states" not in demo["obs"])
    piece = {"obs": hdf5.read(demo["states"]) if states else hdf5.read(demo["obs"], keys)}
    if "next_obs" in demo and not (states and "obs" in demo):
        piece["next_obs"] = hdf5.read(demo["next_obs"], list(piece["obs"]) if keys and not states else None)
    for role, usual in (("action", "actions"), ("reward", "rewards")):
        if role in options.columns or usual in demo:
            piece[role] = next(iter(hdf5.read(demo, options.columns.get(role, usual)).values()))
    if "reward" not in piece:
        options.notes.append("There are no rewards, so the log serves for cloning alone.")
    dones = hdf5.read(demo["dones"]).reshape(-1) != 0 if "dones" in demo else False
    if np.ndim(dones) and np.any(np.reshape(dones, -1)[:-1]):
        options.notes.append("Some `dones` flags mark success before a demonstration's end. They do not end it.")
    return whole_episode(piece, dones, knows_limits=False)


READER = Reader("robomimic HDF5", matches, read, has_subsets=True)
