"""The table of readers. A file goes to the first that matches its content, whatever its name."""

from ding_ext.data.formats.readers import (
    csv,
    d3rlpy2,
    flat_hdf5,
    json_lines,
    lerobot,
    minari,
    npz,
    parquet,
    pickles,
    rllib,
    rllib_episodes,
    robomimic,
)
from ding_ext.data.formats.readers.base import Reader

READERS: list[Reader] = [
    lerobot.READER,
    minari.HDF5,
    minari.ARROW,
    robomimic.READER,
    d3rlpy2.READER,
    flat_hdf5.D3RLPY_1,
    flat_hdf5.D4RL,
    flat_hdf5.DI_ENGINE,
    flat_hdf5.OWN,
    npz.OGBENCH,
    npz.IMITATION,
    npz.OWN,
    rllib_episodes.READER,
    rllib.PARQUET,
    parquet.OWN,
    parquet.ARROW,
    pickles.READER,
    rllib.JSON_STEPS,
    rllib.JSON_BATCHES,
    json_lines.READER,
    csv.READER,
]
