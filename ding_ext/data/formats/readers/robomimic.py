"""robomimic's HDF5: a group for each demonstration, and lists of their names under `mask`."""

from __future__ import annotations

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
        return isinstance(file["data"], h5py.Group) and bool(hdf5.numbered(file["data"], "demo_"))


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    with h5py.File(source.path, "r") as file:
        names, splits = hdf5.numbered(file["data"], "demo_"), file.get("mask", {})
        if options.subset is not None:
            if options.subset not in list(splits):
                raise SettingError(f"It has no split {options.subset!r}. It has: {', '.join(splits) or 'none'}.")
            chosen = set(splits[options.subset].asstr()[()])
            names = [name for name in names if name in chosen]
        for name in names:
            demo = file["data"][name]
            piece = {"obs": hdf5.read(demo["obs" if "obs" in demo else "states"]), "action": hdf5.read(demo["actions"])}
            if "next_obs" in demo:
                piece["next_obs"] = hdf5.read(demo["next_obs"])
            if "rewards" not in demo:
                options.notes.append("There are no rewards; they are taken as 0.")
            piece["reward"] = hdf5.read(demo["rewards"]) if "rewards" in demo else np.zeros(len(piece["action"]))
            dones = hdf5.read(demo["dones"]).reshape(-1) if "dones" in demo else np.zeros(0)
            if dones[:-1].any():
                options.notes.append("Some `dones` flags mark success before a demonstration's end. They are ignored.")
            yield whole_episode(piece, bool(dones[-1:].any()))


READER = Reader("robomimic HDF5", matches, read, has_subsets=True)
