"""The range of each feature in a log, which says whether a new row is familiar.

A fresh row lies beyond the lowest or highest of N logged values about 2 / N of the time, for each feature. In a wide or
short log that adds up. So the ranges get the least margin at which few rows of one fold lie beyond the other folds'.
"""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.columns import blocks
from ding_ext.spec.features import Constant, Feature, Time
from ding_ext.spec.labels import tidy
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import Spec
from ding_ext.tree import Tree, leaves

_FOLDS, _FEWEST_FOLDS = 20, 5
_SAMPLE_ROWS, _SAMPLE_VALUES = 20_000, 1 << 20
#: The share of fresh rows that may lie beyond the margins, and that each of the other three checks may flag.
_MOST_BEYOND, _MOST_NEW = 0.012, 0.0025
_MARGINS = np.append(np.arange(-3, 4, 0.1), np.geomspace(4, 200, 20))
_NEAR_ZERO = 5
#: A larger part of an observation is a picture, and is not checked.
_LARGEST_VECTOR, _LARGEST_GRID = 4096, 256
#: A number that follows the log's order this closely is a clock. It may go on for this many times its logged span.
_CLOCK_CORRELATION, _CLOCK_SPANS = 0.95, 10
_CLOCK_NAMES = r"(day|week|month|quarter|year|period|date|time)(_(number|no|index|id))?"
#: The years 2001 to 2096 as seconds, as milliseconds, and as 20010101.
_DATES = ((1e9, 4e9), (1e12, 4e12), (2001_0101, 2096_1231))
#: With no log to go by, this many standard deviations from the mean are familiar.
_SPREADS = 6.0


@dataclass(frozen=True, eq=False)
class Ranges:
    #: The parts of an observation that are checked, each with its number of values.
    sizes: dict[str, int]
    #: For each value.
    names: list[str]
    low: np.ndarray
    high: np.ndarray
    #: Flags for the values that may not be missing.
    required: np.ndarray

    def values(self, obs: Tree) -> np.ndarray:
        """(B, values), from observations as a log stores them. Of stacked frames or a window, the last counts."""
        parts = {"obs": obs} if isinstance(obs, Tensor) else leaves(obs, "obs")
        found = [parts[name].numpy().reshape(parts[name].shape[0], -1)[:, -size:] for name, size in self.sizes.items()]
        if len(found) == 1:
            return found[0]
        return np.concatenate([np.zeros((len(next(iter(parts.values()))), 0), np.float32), *found], 1)

    def outside(self, values: np.ndarray) -> np.ndarray:
        """(B, values) flags. A category that the log never had is below the range, as its code is -1."""
        return _outside(values, *self._narrow if values.dtype == np.float32 else (self.low, self.high), self.required)

    @cached_property
    def _narrow(self) -> tuple[np.ndarray, np.ndarray]:
        """Comparing in one type is several times as fast."""
        with np.errstate(over="ignore"):
            return self.low.astype(np.float32), self.high.astype(np.float32)

    def familiar(self, obs: Tree) -> Tensor:
        """(B,) flags, in operations that an export can trace."""
        parts = leaves(obs, "obs")
        found = [parts[name].reshape(parts[name].shape[0], -1)[:, -size:].double() for name, size in self.sizes.items()]
        if not found:
            return torch.ones(next(iter(parts.values())).shape[0], dtype=torch.bool)
        return ~_outside(torch.cat(found, 1), *map(torch.tensor, (self.low, self.high, self.required))).any(1)

    def joined(self, other: Ranges) -> Ranges:
        """With what an earlier log has seen, if its features are the same."""
        if other.names != self.names:
            return self
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return replace(self, low=low, high=high, required=self.required & other.required)

    @classmethod
    def unbounded(cls, spec: Spec, shapes: dict[str, Any]) -> Ranges:
        """Only new categories and new gaps are outside these."""
        sizes = {name: math.prod(shape) for name, shape in shapes.items() if not name.endswith("mask")}
        sizes = {name: size for name, size in sizes.items() if 0 < size <= _largest(shapes[name])}
        named = list(features_of(spec, sizes))
        low = np.array([0 if feature.is_text else -np.inf for _, feature in named], np.float64)
        required = np.array([not feature.gaps for _, feature in named], bool)
        return cls(sizes, [name for name, _ in named], low, np.full(len(named), np.inf), required)

    @classmethod
    def of_scaling(cls, processor: Processor) -> Ranges:
        """From the means and spreads alone. A feature with outliers, or with no spread, gets no bounds."""
        ranges, start = cls.unbounded(processor.spec, processor.frame_shapes), 0
        is_number = np.array([each.standardised for _, each in features_of(processor.spec, ranges.sizes)], bool)
        for name, size in ranges.sizes.items():
            span, start = slice(start, start + size), start + size
            if (scale := processor.obs_scales.get(name)) is not None and scale.offset.numel() == size:
                spread = scale.std if scale.compressed is None else scale.std.masked_fill(scale.compressed, math.inf)
                for bound, sign in ((ranges.low, -1), (ranges.high, 1)):
                    found = (scale.offset + sign * _SPREADS * spread).reshape(-1).numpy()
                    bound[span] = np.where(is_number[span], found, bound[span])
        return ranges

    @classmethod
    def fit(cls, dataset: OfflineDataset) -> Ranges:
        columns, spec = leaves(dataset.log.columns["obs"], "obs"), dataset.log.spec
        ranges = cls.unbounded(spec, {name: column.shape[1:] for name, column in columns.items()})
        if not ranges.names:
            return ranges
        features, folds = [feature for _, feature in features_of(spec, ranges.sizes)], _folds(dataset)
        rows = sample_of(dataset, min(_SAMPLE_ROWS, max(_SAMPLE_VALUES // len(features), 1000)))
        sample, own = ranges.logged(dataset, rows).astype(np.float64), folds[rows]
        extremes, gaps = ranges.extremes(dataset, folds)
        is_number = np.array([not (each.is_text or isinstance(each, Time | Constant)) for each in features])
        steps = [name for name, role in dataset.log.roles.items() if role == "step"]
        is_named = np.array([name in steps or bool(re.fullmatch(_CLOCK_NAMES, tidy(name))) for name in ranges.names])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # a feature may be missing in whole folds
            below, high = np.split(_bounds(extremes, np.c_[-sample, sample], own, np.tile(is_number, 2)), 2)
            high = _with_clocks(high, -below, sample, _order(dataset, rows), is_named)
        low = np.where(is_number, -below, ranges.low)
        low[_open_categories(sample, own, features)] = -np.inf
        has_new_gaps = (np.isnan(sample) & (gaps.sum(0) == 1)).any(1).mean() > _MOST_NEW
        return replace(ranges, low=low, high=high, required=ranges.required & ~gaps.any(0) & ~has_new_gaps)

    def logged(self, dataset: OfflineDataset, rows: np.ndarray) -> np.ndarray:
        """The values of these transitions."""
        columns, rows = leaves(dataset.log.columns["obs"], "obs"), dataset.log_rows(rows)
        found = [columns[name].take(rows).cpu().numpy().reshape(len(rows), -1) for name in self.sizes]
        return np.concatenate([np.zeros((len(rows), 0), np.float32), *found], 1)

    def extremes(self, dataset: OfflineDataset, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each fold: the highest of each negated value and then of each value; and which values have gaps."""
        count, width = int(folds.max()) + 1, len(self.names)
        extremes, gaps = np.full((count, 2 * width), np.nan), np.zeros((count, width), bool)
        for block in blocks(len(dataset), 32 * width):
            order = np.argsort(folds[block], kind="stable")
            present, starts = np.unique(folds[block][order], return_index=True)
            values = np.ascontiguousarray(self.logged(dataset, block.start + order).T)
            found = np.r_[-np.fmin.reduceat(values, starts, 1), np.fmax.reduceat(values, starts, 1)]
            extremes[present] = np.fmax(extremes[present], found.T)
            gaps[present] |= np.logical_or.reduceat(np.isnan(values), starts, 1).T
        return extremes, gaps


def features_of(spec: Spec, sizes: dict[str, int]) -> Iterator[tuple[str, Feature]]:
    """For each value of these parts of an observation, its name and its feature."""
    for part, size in sizes.items():
        own = [each for each in spec.features if spec.table or each.name == part]
        for feature in own if sum(each.size for each in own) == size else [Feature(part, (size,))]:
            for index in range(feature.size):
                yield f"{feature.name}[{index}]" if feature.shape else feature.name, feature


def sample_of(dataset: OfflineDataset, most: int) -> np.ndarray:
    """Transitions in their order, the same for every run."""
    return np.sort(np.random.default_rng(0).choice(len(dataset), min(most, len(dataset)), replace=False))


def _outside(values: Any, low: Any, high: Any, required: Any) -> Any:
    """For arrays and for tensors."""
    return (values < low) | (values > high) | ((values != values) & required)


def _largest(shape: Any) -> int:
    return _LARGEST_VECTOR if len(shape) < 2 else _LARGEST_GRID


def _folds(dataset: OfflineDataset) -> np.ndarray:
    """(N,) for each transition. An episode lies in one fold, as its rows are alike. A few long ones are cut."""
    episodes, lengths = dataset.episode_numbers, dataset.episode_lengths
    originals = episodes if dataset.log.copy_of is None else dataset.log.copy_of[episodes]
    distinct, places = np.unique(originals[lengths > 0], return_inverse=True)
    if len(distinct) >= _FEWEST_FOLDS:
        return np.repeat((places % _FOLDS).astype(np.int8), lengths[lengths > 0])
    return (np.arange(len(dataset)) * min(_FOLDS // 2, len(dataset)) // len(dataset)).astype(np.int8)


def _bounds(extremes: np.ndarray, sample: np.ndarray, folds: np.ndarray, checked: np.ndarray) -> np.ndarray:
    """Upper bounds, from (folds, sides) extremes and (rows, sides) values.

    Margins are in units of the spread of the folds' extremes, which is small at a sharp edge and large in a heavy tail.
    A side on which all folds agree has none, unless too many rows show that such sides get passed.
    """
    others = [np.delete(extremes, fold, 0) if len(extremes) > 1 else extremes for fold in range(len(extremes))]
    highest, unit = np.nanmax(others, 1), np.array([_spread(each) for each in others])
    rows, sides = np.nonzero((sample > highest[folds]) & checked)
    values, highest, unit = sample[rows, sides], highest[folds[rows], sides], unit[folds[rows], sides]
    counts, is_sharp = np.bincount(folds), unit == 0
    for margin in _MARGINS:
        beyond = np.unique(rows[(values > _widened(highest, unit, margin)) & ~is_sharp])
        shares = np.bincount(folds[beyond], minlength=len(counts))[counts > 0] / counts[counts > 0]
        if len(beyond) / len(sample) + 2 * shares.std() / math.sqrt(len(shares)) <= _MOST_BEYOND:
            break
    top, spread = np.nanmax(extremes, 0), _spread(extremes)
    bounds = _widened(top, spread, margin) + 1e-6 * np.abs(top)  # a log stores float32
    if len(np.unique(rows[is_sharp])) > _MOST_NEW * len(sample):
        span = top + np.roll(top, len(top) // 2)
        bounds += (spread == 0) * np.where(span > 0, span.clip(max=1), np.finfo(np.float64).max)
    return np.where(checked & ~np.isnan(bounds), bounds, np.inf)


def _widened(top: np.ndarray, unit: np.ndarray, margin: float) -> np.ndarray:
    """A wrong unit is a factor. So the sides on which a margin is a small factor get theirs first, and one that lies
    towards zero shrinks by a factor, unless the folds show that values come close to crossing it.
    """
    relative = np.where(unit > 0, unit / (np.abs(top) + unit), 1)
    step = unit * (margin - np.log(relative).clip(_MARGINS[0])).clip(0)
    return np.where((top < 0) & (unit < -_NEAR_ZERO * top), top * np.exp(step / top), top + step)


def _spread(extremes: np.ndarray) -> np.ndarray:
    return np.nanstd(extremes - np.nanmax(extremes, 0), 0)  # exactly 0 where they agree


def _order(dataset: OfflineDataset, rows: np.ndarray) -> np.ndarray:
    rows = dataset.log_rows(rows)
    return (rows if dataset.log.times is None else dataset.log.times[rows]).astype(np.float64)


def _with_clocks(
    high: np.ndarray, low: np.ndarray, sample: np.ndarray, order: np.ndarray, is_named: np.ndarray
) -> np.ndarray:
    """A day's number or a Unix time moves on. Its bound still catches a smaller unit, such as milliseconds."""
    centred, order = sample - np.nanmean(sample, 0), order - order.mean()
    correlation = np.nanmean(centred * order[:, None], 0) / (np.nanstd(sample, 0) * order.std())
    is_date = np.any([(low >= first) & (high <= last) for first, last in _DATES], 0)
    further = np.maximum(_CLOCK_SPANS * (high - low), np.abs(high))
    return np.where((correlation > _CLOCK_CORRELATION) | is_date | is_named, high + further, high)


def _open_categories(sample: np.ndarray, folds: np.ndarray, features: list[Feature]) -> list[int]:
    """The places of those, such as a town, in which a new label is nothing unusual: the fewest that leave few rows."""
    rates = {}
    for place in (place for place, feature in enumerate(features) if feature.is_text):
        codes = sample[:, place].astype(np.int64) + 1
        seen = np.zeros((codes.max() + 1, _FOLDS), bool)
        seen[codes, folds] = True
        rates[place] = np.mean((seen.sum(1) == 1)[codes] | (codes == 0))
    places = sorted(rates, key=rates.__getitem__)
    totals = np.cumsum([rates[place] for place in places])
    return [place for place, total in zip(places, totals, strict=True) if total > _MOST_NEW]
