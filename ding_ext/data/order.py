"""The order of rows, as a function of the seed and a position."""

import zlib

import numpy as np


def permutation(size: int, seed: int, purpose: str, epoch: int = 0) -> np.ndarray:
    """Seed, purpose and epoch are hashed together, so that neighbouring seeds share no order.

    RandomState's shuffle is the one that numpy promises never to change, which resuming relies on.
    """
    entropy = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), epoch))
    rows = np.arange(size, dtype=np.int32 if size < 2**31 else np.int64)
    np.random.RandomState(np.random.SFC64(entropy)).shuffle(rows)
    return rows


class RowOrder:
    """One endless sequence of rows: a fresh permutation for each epoch."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._epoch = -1
        self._rows: np.ndarray = np.empty(0, np.int32)

    def rows(self, position: int, count: int) -> np.ndarray:
        rows = np.empty(count, np.int64)
        filled = 0
        while filled < count:
            epoch, offset = divmod(position + filled, self._size)
            if epoch != self._epoch:
                self._rows = rows[:0]  # free the old permutation first
                self._epoch, self._rows = epoch, permutation(self._size, self._seed, "epoch", epoch)
            taken = min(count - filled, self._size - offset)
            rows[filled : filled + taken] = self._rows[offset : offset + taken]
            filled += taken
        return rows

    def share(self, position: int, steps: int, batch_size: int, rank: int, learners: int) -> np.ndarray:
        """One learner's rows for `steps` steps. Each step takes `batch_size * learners` positions."""
        rows = self.rows(position, steps * learners * batch_size)
        return rows.reshape(steps, learners, batch_size)[:, rank].reshape(-1)
