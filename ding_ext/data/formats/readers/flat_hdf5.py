"""HDF5 with an array for each column: D4RL's, DI-engine's, d3rlpy 1's, or one's own."""

from collections.abc import Iterator

import h5py
import numpy as np

from ding_ext.data.episodes.columns import blocks
from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats.readers import hdf5
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.names import plan_for
from ding_ext.tree import leaves, slice_rows


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    with hdf5.opened(source, options) as file:
        inside = [
            f"{group}/{name}" for group in file if isinstance(file.get(group), h5py.Group) for name in file[group]
        ]
        wanted = [name for name in inside if name.startswith("infos/") or options.columns or options.limited]
        plan = plan_for([*file, *wanted], options).for_arrays(lambda name: getattr(file[name], "shape", ()))
        extra = ["episode_terminals"] if "episode_terminals" in file else []
        arrays = {name: hdf5.datasets(file[name]) for name in [*plan.used, *extra]}
        count, row_bytes = (
            hdf5.length(arrays),
            sum(each.nbytes // max(len(each), 1) for each in leaves(arrays).values()),
        )
        shapes = {name: [leaf.shape for leaf in leaves(tree).values()] for name, tree in arrays.items()}
        for rows in blocks(count, row_bytes) if options.in_blocks and plan.can_be_cut(shapes) else [slice(None)]:
            block = slice_rows(arrays, rows)
            piece = plan.piece(block.__getitem__, options)
            if extra:
                _mark_d3rlpy_ends(piece, block["episode_terminals"], options.notes)
            if "discrete_action" in file:
                piece["action"] = piece["action"].astype(np.int64 if file["discrete_action"][()] else np.float32)
            yield piece


def _mark_d3rlpy_ends(piece: Piece, ends: np.ndarray, notes: list[str]) -> None:
    """In d3rlpy 1, `episode_terminals` marks the ends, and a `terminals` flag anywhere else means nothing."""
    piece["truncated"] = ends
    if "terminated" in piece and piece["terminated"].size == ends.size:
        flags = piece["terminated"].reshape(ends.shape)
        piece["terminated"] = np.where(ends != 0, flags, 0)
        if ((flags != 0) & (ends == 0)).any():
            notes.append("Some `terminals` flags lie inside an episode. They are ignored; `episode_terminals` decides.")


D3RLPY_1 = Reader("d3rlpy 1 HDF5", lambda source: "episode_terminals" in source.hdf5_keys, read)
D4RL = Reader("D4RL HDF5", lambda source: {"observations", "terminals"} <= source.hdf5_keys, read)
DI_ENGINE = Reader("DI-engine HDF5", lambda source: {"obs", "action", "done", "next_obs"} <= source.hdf5_keys, read)
OWN = Reader("HDF5 table", lambda source: bool(source.hdf5_keys), read)
