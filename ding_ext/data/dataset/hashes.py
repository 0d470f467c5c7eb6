"""Hashes of a log's rows and episodes. Checkpoints store them, so none may ever change."""

from dataclasses import dataclass

import numpy as np

from ding_ext.data.episodes.columns import Column, blocks
from ding_ext.data.episodes.log import Log, rows_of
from ding_ext.spec.images import is_grid
from ding_ext.tree import leaves


@dataclass(frozen=True)
class Hashes:
    """Of values as float32, so that a file's format and types do not count."""

    #: (N,) uint64 for each row: of its observation, and of that with its action and reward. Both leave pictures out.
    states: np.ndarray
    rows: np.ndarray
    #: (E,) the rows in each episode.
    lengths: np.ndarray
    #: (E,) uint32 for each episode: of all of it, of its first observation, and of its time if it has one.
    contents: np.ndarray
    starts: np.ndarray
    times: np.ndarray | None
    #: (E, 2, 3) random projections of what `contents` and `starts` hash. Rounding moves them only a little.
    points: np.ndarray
    #: (2, values in a row) the centre and spread by which values were standardised for that.
    scales: np.ndarray

    @classmethod
    def of(cls, log: Log, episodes: np.ndarray, scales: np.ndarray | None = None) -> "Hashes":
        lengths = np.diff(log.starts)[episodes]
        rows, firsts = rows_of(log.starts[episodes], lengths), lengths.cumsum() - lengths
        parts = [column for _, column in sorted(leaves(log.columns["obs"]).items()) if not column.on_disk]
        pictures = [column for column in parts if is_grid(column.shape[1:], column.dtype)]
        features = [column for column in parts if column not in pictures]
        outcomes = [log.columns["action"], log.logged_rewards or log.columns["reward"]]
        states = _hashed(features, rows, np.zeros(len(rows), np.uint64))
        whole = _hashed(outcomes, rows, states)
        starts = _hashed(pictures, rows[firsts], states[firsts])
        steps = rows_of(np.zeros_like(lengths), lengths).astype(np.uint64)
        contents = mixed(np.add.reduceat(mixed(whole + steps), firsts) + starts)
        times = log.episode_times
        if times is not None:  # formats round the fractions of a second differently
            times = mixed((np.floor(times[episodes]) + 0.0).view(np.uint64)).astype(np.uint32)
        scales = _scales(features + outcomes, rows) if scales is None else scales
        by_row = _projected(features + outcomes, rows, scales) * np.sign(_uniform(steps))
        sums = np.add.reduceat(by_row, firsts) / np.sqrt(lengths)[:, None]
        points = np.stack([sums, _projected(features, rows[firsts], scales)], 1)
        points += _uniform(_hashed(pictures, rows[firsts], np.zeros(len(firsts), np.uint64)))[:, None]
        hashes = contents.astype(np.uint32), starts.astype(np.uint32), times
        return cls(states, whole, lengths, *hashes, points.astype(np.float32), scales)


def mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64."""
    values = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    return values


def windows(hashes: np.ndarray, width: int) -> np.ndarray:
    """A hash for each run of `width` neighbours, which is a power of 2."""
    for level in range(width.bit_length() - 1):
        hashes = mixed(hashes[: -(1 << level)]) + hashes[1 << level :]
    return hashes


def _hashed(columns: list[Column], rows: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    found = earlier.copy()
    for column in columns:
        factors = mixed(np.arange(column.row_bytes // column.dtype.itemsize)) | np.uint64(1)
        for block in blocks(len(rows), 64 * len(factors)):
            values = _values([column], rows[block])
            bits = np.where(np.isnan(values), np.float32(np.inf), values + np.float32(0)).view(np.uint32)  # -0.0 is 0.0
            found[block] = mixed(found[block] + bits.astype(np.uint64) @ factors)
    return found


def _values(columns: list[Column], rows: np.ndarray) -> np.ndarray:
    parts = [column.take(rows.astype(np.int64)).numpy().reshape(len(rows), -1) for column in columns]
    return np.hstack(parts, dtype=np.float32)


def _uniform(keys: np.ndarray) -> np.ndarray:
    """(keys, 3) pseudo-random numbers between -1 and 1."""
    return mixed(mixed(keys)[:, None] + np.arange(3, dtype=np.uint64)).view(np.int64) / 2.0**63


def _scales(columns: list[Column], rows: np.ndarray) -> np.ndarray:
    """The median and interquartile range of distinct values, which neither outliers nor many zeros distort."""
    sample = _values(columns, rows[:: len(rows) // 1000 + 1]).T.astype(float)
    distinct = (np.unique(values[np.isfinite(values)]) for values in sample)
    low, centre, high = np.transpose([np.percentile(each if len(each) else 0, [25, 50, 75]) for each in distinct])
    return np.stack([centre, np.where(high > low, high - low, 1)])


def _projected(columns: list[Column], rows: np.ndarray, scales: np.ndarray) -> np.ndarray:
    found, width = np.zeros((len(rows), 3)), sum(column.row_bytes // column.dtype.itemsize for column in columns)
    centre, spread = (np.resize(each, width) for each in scales)
    for block in blocks(len(rows) if width else 0, 64 * width):
        values = np.arcsinh((_values(columns, rows[block]) - centre) / spread)  # or an outlier drowns its row
        found[block] = np.nan_to_num(values, nan=9, posinf=9, neginf=-9) @ _uniform(np.arange(width)) / np.sqrt(width)
    return found
