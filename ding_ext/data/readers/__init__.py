"""The table of readers. A file goes to the first that matches its content, whatever its name."""

from ding_ext.data.readers import flat_hdf5
from ding_ext.data.readers.base import Reader

READERS: list[Reader] = [
    flat_hdf5.D3RLPY_1,
    flat_hdf5.D4RL,
    flat_hdf5.DI_ENGINE,
    flat_hdf5.OWN,
]
