"""d3rlpy 2's HDF5: arrays for each episode, named with its number."""

from collections.abc import Iterator
from itertools import count, takewhile

from ding_ext.data.episodes.pieces import Piece, whole_episode
from ding_ext.data.formats.readers import hdf5
from ding_ext.data.formats.readers.base import LogFile, Options, Reader


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    with hdf5.opened(source, options) as file:
        for episode in range(int(file["num_episodes"][()])):
            name = f"observations_{episode}"
            parts = takewhile(file.__contains__, (f"{name}_{part}" for part in count()))
            piece = {
                "obs": hdf5.read(file[name]) if name in file else tuple(hdf5.read(file[part]) for part in parts),
                "action": hdf5.read(file[f"actions_{episode}"]),
                "reward": hdf5.read(file[f"rewards_{episode}"]),
            }
            yield whole_episode(piece, bool(file[f"terminated_{episode}"][()]))


READER = Reader(
    "d3rlpy 2 HDF5", lambda source: {"columns", "num_episodes"} <= source.hdf5_keys, read, has_columns=False
)
