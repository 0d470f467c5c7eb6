"""Each limited column's mean a step under a policy. docs/reference/limits.md says how the intervals are reached."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy import stats

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.limited import with_limits
from ding_ext.errors import OfflineError
from ding_ext.estimates.correction import Corrector
from ding_ext.estimates.difference import Valued
from ding_ext.estimates.doubly_robust import Choice, Decisions, Scores
from ding_ext.estimates.results import Estimate, Improvement, LimitEstimate, sampling_error
from ding_ext.models.dynamics import MEMBERS
from ding_ext.models.world import Rollouts

#: The models may err by this share of how far they put a policy from the log, or from an end of the column's range.
_SHARED_ERROR = 0.1
#: With only zeros to go by, a policy may leave what the log has seen on this share of steps more than the logger does.
_MOST_UNSEEN = 0.01


class Bounds:
    """The limits that a policy is held to: those that it was trained for, unless the log gives others."""

    def __init__(self, data: OfflineDataset, trained_for: Mapping[str, float]) -> None:
        #: The log, with each of the limits whose column it has.
        self.data, self._unreadable = data, dict[str, str]()
        self._most = {**trained_for, **data.log.spec.objective.bounds}
        for name in sorted(trained_for.keys() - data.log.spec.objective.bounds):
            wanted = {**self.data.log.spec.objective.bounds, name: trained_for[name]}
            try:
                self.data = replace(data, log=with_limits(self.data.log, wanted, []))
            except OfflineError as error:
                self._unreadable[name] = str(error)

    def applied(self, found: Improvement) -> Improvement:
        """`found` was worked out on `data`, or on the same columns under other limits."""
        names = list(self.data.log.spec.objective.bounds)
        limits = {name: replace(each, name=name) for name, each in zip(names, found.limits, strict=False)}
        for name, most in self._most.items():
            reasons = [self._unreadable[name]] if name in self._unreadable else found.warnings
            limits[name] = replace(limits.get(name) or LimitEstimate(warnings=reasons, name=name, most=most), most=most)
        constant = found.best_constant  # one that breaks a limit is no rival
        if constant and any(use > self._most[name] for name, use in zip(names, constant.uses, strict=True)):
            constant = None
        return replace(found, limits=list(limits.values()), best_constant=constant)


def described(data: OfflineDataset, place: int, found: Estimate, baseline: float | None) -> LimitEstimate:
    """With its name and the log's own mean, and within the column's logged range."""
    values, limit = data.limited[:, place].astype(np.float64), data.log.spec.objective.limits[place]
    logged, span = float(np.average(values, weights=data.row_weights)), (float(values.min()), float(values.max()))
    named = LimitEstimate(**vars(found), name=limit.name, most=limit.most, logged=logged, baseline=baseline, span=span)
    return named.scaled(1)


def of_decisions(log: Decisions, choice: Choice, fresh: np.ndarray) -> Estimate:
    """`log` has the column as its rewards. `choice` is for all its rows, of which the `fresh` are new to the policy.

    Those alone are too few to confirm a limit that binds, so the rows that trained the policy count too. Their
    residuals may flatter it, so the interval also holds the estimate without any, and the fresh rows' if they disagree.
    """
    rows = np.arange(len(fresh))
    scores, nothing = log.scores(rows, choice), Scores.known(np.zeros(len(rows)), 0)
    warnings = [f"The policy's {fault}" for fault in scores.faults]
    if not log.rewards.any():
        return Estimate(0.0, 0.0, float(np.average(scores.unknown, weights=log.weights)), warnings)
    sampled, found = log.difference(rows, scores, nothing, np.ones(len(rows), bool))
    if fresh.all():
        return found.with_warnings(*warnings)
    value, below, above = found.margins
    direct = value - float(np.average(scores.ratios * log.residuals, weights=log.weights))
    ends = [each + margin for each in (value, direct) for margin in (-below, above)]
    anew = float(np.average(scores.values[fresh], weights=log.weights[fresh]))
    factor = math.sqrt(log.weights.sum() / log.weights[fresh].sum())
    # One rare event with a large weight moves the fresh rows' mean by its whole standard error.
    least = sampling_error(scores.values[fresh]) if fresh.sum() > 1 else 0.0
    _, lower, higher = (max(factor * each, least) for each in sampled.margins)
    if not anew - lower <= value <= anew + higher:
        value, ends = anew, [*ends, anew - lower, anew + higher]
    return Estimate(value, min(ends), max(ends), warnings)


def mean_in(played: Rollouts, place: int) -> float:
    return float(played.limited[:, place].sum() / played.lengths.sum())


def valued(corrector: Corrector, played: Rollouts, place: int) -> tuple[Corrector, Valued]:
    """With the column less its mean as the reward, so that the return is 0 and an error in it is one of that mean."""
    mean = mean_in(played, place)
    steps = played.steps._replace(reward=played.limited_steps[:, place] - mean)
    played = replace(played, steps=steps, returns=played.limited[:, place] - mean * played.lengths)
    corrector = corrector.of_limited(place, mean)
    return corrector, Valued(played, corrector.of(played, None, 1.0, None))


def of_rollouts(corrector: Corrector, played: Rollouts, logging: Valued, place: int) -> Estimate:
    """From undiscounted rollouts. `logging` is the logging policy's model, `valued` for the same column."""
    log, (_, own) = corrector.models.log, valued(corrector, played, place)
    length, mean, column = float(played.lengths.mean()), mean_in(played, place), log.limited[:, place].double().numpy()
    unseen = max(
        played.share_out_of_distribution - logging.played.share_out_of_distribution,
        own.correction.share_outside - logging.correction.share_outside,
        0.0,
    )
    if not column.any():
        return Estimate(0.0, 0.0, unseen if unseen > _MOST_UNSEEN else 0.0)

    errors = own.played.returns / length
    spread = max(2 * float(errors.reshape(-1, MEMBERS).mean(0).std(ddof=1)), sampling_error(errors))
    corrections = own.correction.by_episode / length
    correction = sampling = float(corrections.sum())
    if (count := len(corrections)) > 1:
        sampling = float(stats.t.ppf(0.975, count - 1) * corrections.std(ddof=1)) * math.sqrt(count)
    unmatched = 1.96 * float(np.linalg.norm(own.correction.unmatched)) / length
    reach = min(abs(mean - column.mean()), mean - column.min(), column.max() - mean)
    margin = math.hypot(spread, sampling, unmatched, _SHARED_ERROR * reach)
    # An out-of-distribution step may be like those of the log's best or worst episodes.
    by_episode = np.add.reduceat(column, log.starts) / log.data.episode_lengths
    best, worst = np.quantile(by_episode, [0.01, 0.99]) - mean
    return Estimate().with_margins(mean + correction, margin + unseen * max(-best, 0), margin + unseen * max(worst, 0))
