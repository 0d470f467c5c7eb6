"""The order of rows, as a function of the seed and a position."""

import zlib

import numpy as np

#: Larger epochs are not shuffled and stored: their order is worked out as it is needed.
_MOST_SHUFFLED = 1 << 18


def derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def _generator(seed: int, purpose: str, epoch: int) -> np.random.RandomState:
    """Seed, purpose and epoch are hashed together, so that neighbouring seeds share no order.

    RandomState's draws are the ones that numpy promises never to change, which resuming relies on.
    """
    entropy = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), epoch))
    return np.random.RandomState(np.random.SFC64(entropy))


def permutation(size: int, seed: int, purpose: str, epoch: int = 0) -> np.ndarray:
    rows = np.arange(size, dtype=np.int32 if size < 2**31 else np.int64)
    _generator(seed, purpose, epoch).shuffle(rows)
    return rows


class _Feistel:
    """A permutation in memory of the order of the root of its size, and quicker than a shuffle that misses the cache.

    A place is cut into a high and a low part, and each is changed in turn by a random table of the other. Every
    such round can be undone, so no two places meet. Four make a strong pseudorandom permutation (Luby and Rackoff).
    """

    def __init__(self, size: int, generator: np.random.RandomState) -> None:
        self._size, self._bits = size, size.bit_length() // 2
        lows, self._highs = 1 << self._bits, (size >> self._bits) + 1
        self._tables = [
            (generator.randint(lows, size=self._highs), generator.randint(self._highs, size=lows)) for _ in range(2)
        ]
        self._wrapped = np.arange(2 * self._highs) % self._highs

    def __getitem__(self, places: slice) -> np.ndarray:
        rows = self._rounds(np.arange(places.start, places.stop))
        beyond = np.flatnonzero(rows >= self._size)
        while len(beyond):  # the parts span a little more than the size; going on round the cycle leads back inside
            rows[beyond] = self._rounds(rows[beyond])
            beyond = beyond[rows[beyond] >= self._size]
        return rows

    def _rounds(self, places: np.ndarray) -> np.ndarray:
        high, low = places >> self._bits, places & ((1 << self._bits) - 1)
        for by_high, by_low in self._tables:
            low ^= by_high.take(high)
            high += by_low.take(low)
            high = self._wrapped.take(high)
        return high << self._bits | low


class RowOrder:
    """One endless sequence of rows: a fresh permutation for each epoch."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._epoch, self._rows = 0, self._permutation(0)

    def _permutation(self, epoch: int) -> np.ndarray | _Feistel:
        if self._size > _MOST_SHUFFLED:
            return _Feistel(self._size, _generator(self._seed, "epoch", epoch))
        return permutation(self._size, self._seed, "epoch", epoch)

    def rows(self, position: int, count: int) -> np.ndarray:
        rows = np.empty(count, np.int64)
        filled = 0
        while filled < count:
            epoch, offset = divmod(position + filled, self._size)
            if epoch != self._epoch:
                self._epoch, self._rows = epoch, self._permutation(epoch)
            taken = min(count - filled, self._size - offset)
            rows[filled : filled + taken] = self._rows[offset : offset + taken]
            filled += taken
        return rows

    def share(self, position: int, steps: int, batch_size: int, rank: int, learners: int) -> np.ndarray:
        """One learner's rows for `steps` steps. Each step takes `batch_size * learners` positions."""
        rows = self.rows(position, steps * learners * batch_size)
        return rows.reshape(steps, learners, batch_size)[:, rank].reshape(-1)


def draws(count: int, below: int, seed: int, number: int) -> np.ndarray:
    """With replacement, for rows that are still coming in and so have no epochs."""
    return _generator(seed, "replay", number).randint(below, size=count)
