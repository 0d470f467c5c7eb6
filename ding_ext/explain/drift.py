"""Which features of a new log differ from those of the log that trained a policy.

Rows of an episode are correlated, and so are rows that are close in time. So the tests are over clusters of rows:
episodes, or runs of consecutive ones. One permutation test covers all features at once (Westfall and Young's max-T).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import stats
from scipy.sparse import csr_array

from ding_ext.data.dataset.fitting import with_features
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.columns import blocks
from ding_ext.data.episodes.log import rows_of
from ding_ext.estimates.objective import covered_steps
from ding_ext.explain.variables import Variable, percent, shown, variables_of
from ding_ext.spec.labels import UNSEEN, listed, places_in, tidy
from ding_ext.tree import leaves

#: The chance that a test finds anything, in any feature, between two logs from one source.
_FALSE_ALARMS, _PERMUTATIONS = 0.01, 999
#: A smaller change in a share of rows is not reported, however certain. Outside the logged range, less counts.
_LEAST_SHIFT, _LEAST_OUTSIDE = 0.05, 0.01
#: The shorter log is cut into about this many clusters: few where they are spans of time, so that each is long.
_SPANS, _MOST_CLUSTERS = 50, 2000
_MOST_ROWS, _MOST_VALUES, _MOST_LABELS = 200_000, 5_000_000, 20
_QUANTILES = np.array([0.05, *np.arange(1, 10) / 10, 0.95])
_DAY = 86_400


@dataclass(frozen=True)
class Drift:
    feature: str
    #: missing, type, unit, category, gaps, range or distribution.
    kind: str
    #: The share of rows that it concerns. For a distribution, the largest difference between two shares.
    size: float
    detail: str
    #: False if the episodes' first rows do not show it, so that it may follow from the actions.
    at_start: bool | None = None


@dataclass(frozen=True)
class _Sample:
    variables: list[Variable]
    #: (rows, variables)
    values: np.ndarray
    #: (rows,) each one's cluster, numbered from 0.
    clusters: np.ndarray

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.clusters)


def drift_between(trained: OfflineDataset, new: OfflineDataset) -> list[Drift]:
    """Return the findings, largest first. `trained` is in the policy's codes."""
    samples = _samples(trained, new, starts=False)
    found = sorted(_findings(*samples), key=lambda each: -each.size)
    if any(each.kind in ("range", "distribution") for each in found) and new.episode_lengths.max() > 1:
        at_start = {each.feature for each in _findings(*_samples(trained, new, starts=True))}
        found = [
            replace(each, at_start=each.feature in at_start) if each.kind in ("range", "distribution") else each
            for each in found
        ]
    return found


def _samples(trained: OfflineDataset, new: OfflineDataset, starts: bool) -> list[_Sample]:
    """Both logs' clusters are made alike, or they could not be exchanged."""
    logs, random = (trained, new), np.random.default_rng(0)
    in_time = all(each.episode_times is not None or each.log.stretch for each in logs)
    group = max(min(len(each.episode_numbers) for each in logs) // (_SPANS if in_time else _MOST_CLUSTERS), 1)
    chosen, covered = [], covered_steps(new)  # unfinished episodes are compared with the same steps of the old ones
    covered = np.inf if trained.log.stretch or new.log.stretch or covered >= covered_steps(trained) else covered
    for data in logs:
        count, times = len(data.episode_numbers), data.episode_times
        order = np.argsort(np.zeros(count) if times is None else times, kind="stable")
        order = order if in_time else random.permutation(count)
        clusters = random.permutation(count // group)[np.arange(count) * (count // group) // count]
        order, clusters = order[clusters < _MOST_CLUSTERS], clusters[clusters < _MOST_CLUSTERS]
        episodes = data.episode_numbers[order]
        steps = (1 if starts else covered) - data.log.first_steps[episodes]
        lengths = np.diff(data.log.starts)[episodes].clip(max=steps.clip(0)).astype(np.int64)
        chosen.append((rows_of(data.log.starts[episodes], lengths), clusters.repeat(lengths)))
    variables = [_single_variables(each) for each in logs]
    most = min(_MOST_ROWS, _MOST_VALUES // max(*map(len, variables), 1))
    share, samples = most / max(len(rows) for rows, _ in chosen), []
    for data, own, (rows, clusters) in zip(logs, variables, chosen, strict=True):
        kept = (random.random(len(rows)) < share) | (np.diff(clusters, prepend=-1) != 0)
        values = _values(data, rows[kept], [int(each.columns[0]) for each in own])
        samples.append(_Sample(own, values, np.unique(clusters[kept], return_inverse=True)[1]))
    return samples


def _single_variables(data: OfflineDataset) -> list[Variable]:
    shapes = {name: column.shape[1:] for name, column in leaves(data.log.columns["obs"], "obs").items()}
    return [each for each in variables_of(with_features(data.log, find_levels=False), shapes) if each.is_single]


def _values(data: OfflineDataset, rows: np.ndarray, columns: list[int]) -> np.ndarray:
    parts, found = leaves(data.log.columns["obs"]).values(), []
    for block in blocks(len(rows), 8 * sum(part.row_bytes for part in parts)):
        flat = [part.take(rows[block].astype(np.int64)).numpy().reshape(len(rows[block]), -1) for part in parts]
        found.append(np.concatenate(flat, 1)[:, columns].astype(np.float64))
    return np.concatenate(found)


def _findings(old: _Sample, new: _Sample) -> Iterator[Drift]:
    """A shift in a feature's distribution is reported only if nothing more particular explains it."""
    test, shifts = _MaxT(old, new), []
    for variable, before, match in zip(old.variables, old.values.T, _matches(old, new), strict=True):
        if match is None:
            yield Drift(variable.name, "missing", 1.0, "The log has no such feature.")
            continue
        theirs, after = new.variables[match].feature, new.values[:, match]
        if theirs.holds != variable.feature.holds:
            yield Drift(variable.name, "type", 1.0, f"It holds {theirs.holds}, and held {variable.feature.holds}.")
            continue
        if variable.labels:
            levels, codes = np.unique(after, return_inverse=True)
            labels = [new.variables[match].cell(level) for level in levels]
            before = places_in(variable.feature.categories, before.tolist()) if not theirs.is_text else before
            after = places_in(variable.feature.categories, labels)[codes]
            found = list(_new_labels(variable, before, after, [labels[code] for code in codes[after == UNSEEN]]))
        else:
            found = list(_new_gaps(variable, before, after))
            if variable.is_time:
                before, after = _hours(before, after)
            else:
                found += _outside(variable, before, after, old, new)
        yield from found
        score, shift = test.add(variable, before, after)
        if not found:
            shifts.append((score, shift))
    yield from (shift for score, shift in shifts if score > test.critical)


def _matches(old: _Sample, new: _Sample) -> list[int | None]:
    """By name. Plain numbers with no name in common go by their order, as in training."""
    respelled = {tidy(each.name): place for place, each in enumerate(new.variables)}
    exact = {each.name: place for place, each in enumerate(new.variables)}
    found = [exact.get(each.name, respelled.get(tidy(each.name))) for each in old.variables]
    return list(range(len(found))) if {*found} == {None} and len(found) == len(new.variables) else found


def _new_labels(variable: Variable, before: np.ndarray, after: np.ndarray, unseen: list[object]) -> Iterator[Drift]:
    """Of many rare labels, new ones come about as often as those that the old log has once (Good and Turing)."""
    once = int((np.unique(before, return_counts=True)[1] == 1).sum())
    chance = stats.binom.sf(len(unseen) - 1, len(unseen) + once, len(after) / (len(before) + len(after)))
    if unseen and (not once or chance < _FALSE_ALARMS / 10):
        share, names = len(unseen) / len(after), list(dict.fromkeys(map(shown, unseen)))
        if names == [shown(None)]:
            yield _gaps(variable, share)
        else:
            detail = f"{percent(share)} of rows have a category that the policy has never seen: {listed(names)}."
            yield Drift(variable.name, "category", share, detail)


def _new_gaps(variable: Variable, before: np.ndarray, after: np.ndarray) -> Iterator[Drift]:
    if np.isnan(after).any() and not variable.feature.gaps and not np.isnan(before).any():
        yield _gaps(variable, float(np.isnan(after).mean()))


def _gaps(variable: Variable, share: float) -> Drift:
    return Drift(variable.name, "gaps", share, f"{percent(share)} of rows have a gap, and none had in training.")


def _hours(*times: np.ndarray) -> list[np.ndarray]:
    """Dates always move on. Times of day can be compared, if each log covers many days."""
    whole_days = all(np.fmax.reduce(each) - np.fmin.reduce(each) > 7 * _DAY for each in times)
    return [each % _DAY // 3600 * whole_days for each in times]


def _outside(variable: Variable, before: np.ndarray, after: np.ndarray, old: _Sample, new: _Sample) -> Iterator[Drift]:
    """By chance, the clusters that reach furthest are all the new log's as often as a draw would have it."""
    low, high = np.fmin.reduce(before), np.fmax.reduce(before)
    count, total = len(new.sizes), len(old.sizes) + len(new.sizes)
    beyond = max(len(np.unique(new.clusters[side])) for side in (after < low, after > high))
    is_certain = stats.hypergeom.pmf(beyond, total, count, beyond) < _FALSE_ALARMS / (2 * len(old.variables))
    is_far = high > low and np.mean(abs(after - (low + high) / 2) > 2 * (high - low)) > 0.5
    if (share := float(np.mean((after < low) | (after > high)))) >= _LEAST_OUTSIDE and (is_certain or is_far):
        reach = " to ".join(shown(float(end.reduce(after))) for end in (np.fmin, np.fmax))
        detail = f"{percent(share)} of rows are outside {shown(float(low))} to {shown(float(high))}: it spans {reach}."
        unit = _other_unit(before, after)
        yield Drift(variable.name, "unit" if unit else "range", share, f"{unit} {detail}".lstrip())


def _other_unit(before: np.ndarray, after: np.ndarray) -> str:
    """A sentence, if a large factor, or else a factor and an offset, all but turns the old values into the new."""
    before, after = (each[~np.isnan(each)] for each in (before, after))
    if not len(before) or not len(after):
        return ""
    grid = np.linspace(0.01, 0.99, 99)
    old, new = np.quantile(before, grid), np.quantile(after, grid)
    if not np.ptp(old) or not np.ptp(new):
        return ""
    ratio, slope = float(abs(new).mean() / abs(old).mean()), float(new.std() / old.std())
    for factor, offset in ((ratio, 0.0), (slope, float(new.mean() - slope * old.mean()))):
        miss = abs(factor * old + offset - new).mean()
        fits = miss < 0.25 * new.std() and (not offset or abs(offset) > 2 * new.std())
        if fits and not 2 / 3 < factor < 3 / 2:
            plus = f", {'plus' if offset > 0 else 'less'} {shown(float(f'{abs(offset):.2g}'))}" if offset else ""
            return f"It is about {shown(float(f'{factor:.2g}'))} times what it was{plus}, as if in another unit."
    return ""


class _MaxT:
    """Each statistic is the difference in the share of rows that are below a quantile, missing, or of one label."""

    def __init__(self, old: _Sample, new: _Sample) -> None:
        clusters, self._sizes = np.r_[old.clusters, new.clusters + len(old.sizes)], np.r_[old.sizes, new.sizes]
        self._members = csr_array((np.ones(len(clusters), np.float32), (clusters, np.arange(len(clusters)))))
        is_new = np.arange(len(self._sizes)) >= len(old.sizes)
        shuffled = np.random.default_rng(0).permuted(np.tile(is_new, (_PERMUTATIONS, 1)), axis=1)
        #: (1 + permutations, clusters): which clusters count as new. The first row is the truth.
        self._sides = np.vstack([is_new, shuffled]).astype(np.float32)
        self._new_rows = (self._sides @ self._sizes)[:, None]
        self._largest = np.zeros(len(self._sides))

    @property
    def critical(self) -> float:
        return float(np.quantile(self._largest, 1 - _FALSE_ALARMS, method="higher"))

    def add(self, variable: Variable, before: np.ndarray, after: np.ndarray) -> tuple[float, Drift]:
        """Return the feature's largest standardised difference, and what to say if that is over `critical`."""
        values = np.r_[before, after]
        if variable.labels:
            levels, counts = np.unique(values[values != UNSEEN], return_counts=True)
            levels = levels[np.argsort(-counts, kind="stable")[:_MOST_LABELS]]
            flags = values[:, None] == levels
        else:
            known = np.sort(values[~np.isnan(values)])
            levels = np.r_[np.unique(known[(_QUANTILES * len(known)).astype(int)] if len(known) else []), np.nan]
            flags = np.column_stack([values[:, None] <= levels[:-1], np.isnan(values)])
        sums = self._members @ flags.astype(np.float32)
        now = (self._sides @ sums) / self._new_rows
        was = (sums.sum(0) - now * self._new_rows) / (len(values) - self._new_rows)
        scores = abs(now - was) / ((now - was).std(0) + 1e-6)
        self._largest = np.maximum(self._largest, scores.max(1))
        sizes = abs(now - was)[0]
        worst, score = int(sizes.argmax()), float(scores[0, sizes >= _LEAST_SHIFT].max(initial=0))
        level, shares = levels[worst], f"{percent(now[0, worst])} of rows, and was in {percent(was[0, worst])}"
        if variable.labels:
            label = shown(variable.feature.categories[int(level)])
            return score, Drift(variable.name, "distribution", float(sizes[worst]), f"It is {label} in {shares}.")
        if np.isnan(level):
            return score, Drift(variable.name, "gaps", float(sizes[worst]), f"It is missing in {shares}.")
        unit = "" if variable.is_time else _other_unit(before, after)
        detail = f"{unit} {'Its hour' if variable.is_time else 'It'} is at most {shown(float(level))} in {shares}."
        return score, Drift(variable.name, "unit" if unit else "distribution", float(sizes[worst]), detail.lstrip())
