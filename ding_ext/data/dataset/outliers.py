"""A column's mean, spread and range, with and without its outliers: a sensor's 1e6, or -9999 for a missing reading.

An outlier is many times further from the median than most of the values that differ from it at all. That does
not depend on the unit, and spares a feature that is mostly zero.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.columns import Column, blocks
from ding_ext.spec.objective import Objective

_SAMPLE_ROWS, _SAMPLE_VALUES = 4096, 1 << 21
#: How many times further. A feature's outliers are only compressed. Those of rewards and actions are cut back, so
#: they must be further out, and fewer than _FEW.
_FEATURE_FACTOR, _CUT_FACTOR, _FEW = 10, 100, 10
#: A feature's outliers count only if they make its standard deviation this many times as large.
_INFLATION = 3
#: No feature is standardised to further than this from its mean, however rare its other values.
_FURTHEST = 20

Fences = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Moments:
    """Each has the shape of one row. Gaps do not count, and rows count in `mean` and `std` by their weights."""

    count: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def spread(self) -> np.ndarray:
        """What standardising divides by."""
        return np.fmax(self.std, np.fmax(self.high - self.mean, self.mean - self.low) / _FURTHEST)


@dataclass(frozen=True)
class Statistics:
    whole: Moments
    #: Of the values between the fences.
    inliers: Moments
    fences: Fences
    #: Flags for the places in a row whose outliers matter.
    has_outliers: np.ndarray

    @property
    def robust(self) -> Moments:
        """Without the outliers that matter."""
        pairs = zip(vars(self.inliers).values(), vars(self.whole).values(), strict=True)
        return Moments(*(np.where(self.has_outliers, inliers, whole) for inliers, whole in pairs))

    @property
    def are_many(self) -> np.ndarray:
        """Of actions and rewards: flags for where values lie beyond the fences too often to be left out."""
        return self.whole.count - self.inliers.count >= _FEW

    def describe(self, place: int, negated: bool = False) -> str:
        """For a place in the flattened row. `negated` is for costs."""
        whole, inliers, sign = self.whole, self.inliers, -1 if negated else 1
        count = int(np.ravel(whole.count - inliers.count)[place])
        furthest = np.where(whole.high - inliers.high > inliers.low - whole.low, whole.high, whole.low)
        low, high = sorted(sign * np.ravel(each)[place] + 0.0 for each in (inliers.low, inliers.high))
        found = f"{count:,} outliers, as far out as" if count > 1 else "an outlier,"
        return f"{found} {sign * furthest.ravel()[place]:.6g}, where the rest lie from {low:.4g} to {high:.4g}"


def of_features(column: Column, dataset: OfflineDataset) -> Statistics:
    whole, inliers, fences = _split(column, dataset, _FEATURE_FACTOR, level=0.75)
    return Statistics(whole, inliers, fences, whole.spread > _INFLATION * inliers.spread)


def of_actions(dataset: OfflineDataset) -> Statistics:
    whole, inliers, fences = _split(dataset.log.columns["action"], dataset, _CUT_FACTOR)
    return Statistics(whole, inliers, fences, _are_few(whole, inliers))


def of_rewards(dataset: OfflineDataset) -> Statistics:
    """A reward may pay for a whole episode, so the fences lie further out for long ones."""
    log, steps = dataset.log, min(float(dataset.episode_lengths.mean()), 100)
    whole, inliers, (below, above) = _split(log.columns["reward"], dataset, max(_CUT_FACTOR, 30 * steps))
    ends = np.union1d(log.terminal_rows, log.starts[1:] - 1)
    at_ends = log.rewards[ends] if inliers is not whole and steps > 1 else np.zeros(0)
    if ((at_ends < below) | (at_ends > above)).sum() >= 2:  # they are a goal's, or a crash's
        inliers = whole
    return Statistics(whole, inliers, (below, above), _are_few(whole, inliers))


def cut_rewards(found: Statistics, objective: Objective) -> str:
    """Tell the user how much of the logged reward training leaves out."""
    cut = found.whole.count * (found.whole.mean - found.inliers.mean) * (-1 if objective.cost else 1)
    return (
        f"Column {objective.name} has {found.describe(0, negated=objective.cost)}. Training cuts such values back to "
        f"that range, which leaves out about {cut:.6g} in all. If they are real, set offline.reward_scale."
    )


def blocks_of(column: Column, dataset: OfflineDataset) -> Iterator[np.ndarray]:
    """The rows of the dataset's own transitions, a block at a time."""
    for block in blocks(len(dataset), 32 * column.row_bytes):
        yield column.take(dataset.log_rows(np.arange(block.start, block.stop))).numpy()


def _are_few(whole: Moments, inliers: Moments) -> np.ndarray:
    return (inliers.count < whole.count) & (whole.count - inliers.count < _FEW)


def _split(
    column: Column, dataset: OfflineDataset, factor: float, level: float = 0.9
) -> tuple[Moments, Moments, Fences]:
    weights = None if dataset.log.weights is None or not dataset.row_weights.any() else dataset.row_weights
    whole = _moments(blocks_of(column, dataset), weights)
    below, above = _fences(column, dataset, factor, level)
    if not ((whole.low < below) | (whole.high > above)).any():
        return whole, whole, (below, above)
    inliers = (np.where((block < below) | (block > above), np.nan, block) for block in blocks_of(column, dataset))
    return whole, _moments(inliers, weights), (below, above)


def _fences(column: Column, dataset: OfflineDataset, factor: float, level: float) -> Fences:
    """From a sample. They are NaN, and so exclude nothing, where it has one value alone."""
    count = min(len(dataset), _SAMPLE_ROWS, max(_SAMPLE_VALUES * column.dtype.itemsize // column.row_bytes, 100))
    rows = np.sort(np.random.default_rng(0).choice(len(dataset), count, replace=False))
    sample = column.take(dataset.log_rows(rows)).numpy().astype(np.float64)
    median = _quantile(sample, 0.5)
    reach = factor * _quantile(np.where(sample == median, np.nan, np.abs(sample - median)), level)
    return median - reach, median + reach


def _quantile(values: np.ndarray, level: float) -> np.ndarray:
    """Over the rows, without NaN. numpy's own loops over the columns in Python, and warns of empty ones."""
    places = (level * (~np.isnan(values)).sum(0, keepdims=True)).astype(np.int64)
    return np.take_along_axis(np.sort(values, 0), places, 0)[0]


def _moments(parts: Iterator[np.ndarray], weights: np.ndarray | None) -> Moments:
    """Sums are taken about a value of the first block, so that a large mean does not swallow a small variance."""
    first = next(parts)
    low, high = np.fmin.reduce(first).astype(np.float64), np.fmax.reduce(first).astype(np.float64)
    origin = np.nan_to_num(low)
    count, mass, total, squares = np.zeros((4, *origin.shape))
    for block in itertools.chain([first], parts):
        low, high = np.fmin(low, np.fmin.reduce(block)), np.fmax(high, np.fmax.reduce(block))
        offsets = block - origin
        gaps = np.isnan(offsets)
        offsets[gaps] = 0
        count = count + len(block) - gaps.sum(0)
        weighted = offsets
        if weights is not None:
            own, weights = weights[: len(block)].reshape(-1, *[1] * origin.ndim), weights[len(block) :]
            weighted = offsets * own
            mass = mass + (~gaps * own).sum(0)
        total = total + weighted.sum(0)
        squares = squares + np.einsum("i...,i...->...", weighted, offsets)
    mass = np.maximum(count, 1) if weights is None else np.where(mass > 0, mass, 1)
    shift = total / mass
    return Moments(count, origin + shift, np.sqrt(np.maximum(squares / mass - shift**2, 0)), low, high)
