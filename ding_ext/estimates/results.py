"""What the estimators find: an estimate, a diagnostic of the estimator, and a policy's improvement over the log."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.estimates.objective import Objective, logged_returns

_RESAMPLES, _AT_ONCE = 1000, 50
#: The largest bias that passes a diagnostic, beyond chance, as a share of the size of the log's returns.
_MOST_BIAS = 0.25
_TOO_CLOSE = (
    "The interval holds 0. More episodes, with more varied actions, would narrow it. "
    "So would a few in a real environment: ding-ext sweep --env."
)
_FRAGILE = (
    "A slight hidden bias would overturn this. If the actions were drawn at random, give their probabilities: "
    "--column action_prob=NAME. If not, log what else the decisions went by."
)
#: A verdict that a smaller factor on the odds would overturn is unclear.
_SLIGHT_BIAS = 1.1
Kind = TypeVar("Kind", bound="Estimate")


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. With no value, the warnings say why there is none."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    warnings: list[str] = field(default_factory=list)
    leaves_out: str = ""
    effective_episodes: float | None = None
    #: Where the logging policy's probabilities come from: "logged" or "fitted".
    behaviour: str | None = None

    @property
    def trusted(self) -> bool:
        return self.value is not None and not self.warnings

    @property
    def sign(self) -> str:
        """For an improvement: the side of 0 on which its whole interval lies, if it is trusted."""
        if self.warnings or self.low is None or self.high is None:
            return "unclear"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "unclear"

    @property
    def margins(self) -> tuple[float, float, float]:
        """The value, and how far the interval reaches below and above it."""
        assert self.value is not None and self.low is not None and self.high is not None
        return self.value, self.value - self.low, self.high - self.value

    def with_margins(self, value: float, below: float, above: float) -> Estimate:
        return replace(self, value=value, low=value - below, high=value + above)

    def widened(self, error: float, shift: float = 0.0) -> Estimate:
        """With an independent error of this half-width, and with `shift` added to the value."""
        value, below, above = self.margins
        return self.with_margins(value + shift, math.hypot(below, error), math.hypot(above, error))

    def with_warnings(self: Kind, *warnings: str) -> Kind:
        return replace(self, warnings=[*self.warnings, *warnings])

    def as_cost(self) -> Estimate:
        value, low, high = (None if each is None else -each for each in (self.value, self.high, self.low))
        return replace(self, value=value, low=low, high=high)


def bootstrap_mean(values: Tensor, seed: int, weights: Tensor | None = None) -> Estimate:
    """Each end of the interval is the farther of the percentile and the studentised bootstrap's.

    Importance weights are so skewed that the percentile interval alone misses too often on the high side.
    """
    if weights is not None:  # each value becomes the weighted mean, plus its own influence on that
        centre = (weights * values).sum() / weights.sum()
        values = centre + weights / weights.mean() * (values - centre)
    generator = torch.Generator().manual_seed(seed)
    std, mean = torch.std_mean(values, correction=0)
    moments = [
        torch.std_mean(values[torch.randint(len(values), (_AT_ONCE, len(values)), generator=generator)], 1, False)
        for _ in range(_RESAMPLES // _AT_ONCE)
    ]
    stds, means = (torch.cat(each) for each in zip(*moments, strict=True))
    studentised = torch.where(stds > 1e-6 * std, (mean - means) / stds * std, 0)
    lows, highs = torch.stack([means - mean, studentised]).quantile(values.new_tensor([0.025, 0.975]), 1)
    return Estimate().with_margins(float(mean), abs(float(lows.min())), abs(float(highs.max())))


def logged_return(data: OfflineDataset, objective: Objective) -> Estimate:
    """What the log's own episodes earned. Resampling a single one would give an interval of no width."""
    returns = torch.from_numpy(logged_returns(data, objective))
    weights = torch.from_numpy(data.start_weights)
    return Estimate(float(returns[0])) if len(returns) == 1 else bootstrap_mean(returns, 0, weights)


def sampling_error(values: np.ndarray) -> float:
    """The half-width of a normal 95% interval for the mean."""
    return 1.96 * float(values.std(ddof=1)) / math.sqrt(len(values))


@dataclass(frozen=True)
class Diagnostic:
    """How far an estimator is from the log's real return, when it is asked about the logging policy."""

    bias: float
    #: The half-width of the sampling error in the bias.
    noise: float
    passed: bool

    @classmethod
    def of(cls, estimated: np.ndarray, logged: np.ndarray, weights: np.ndarray) -> Diagnostic:
        """(episodes,) each, from the same start states."""
        errors, shares = estimated - logged, weights / weights.sum()
        bias, size = float(shares @ errors), math.sqrt(shares @ np.square(logged))
        noise = sampling_error(len(errors) * shares * (errors - bias)) if len(errors) > 1 else size
        return cls(bias, noise, bool(abs(bias) <= noise + _MOST_BIAS * size))


@dataclass(frozen=True)
class HiddenBias:
    """How far an unlogged cause of the logger's decisions could go, in the marginal sensitivity model (Tan, 2006)."""

    #: The factor on the odds of the logged decisions at which the interval would reach 0; None if none would.
    overturns: float | None
    #: For comparison: the logged feature that moves those odds most, and by what factor.
    feature: str | None = None
    feature_odds: float | None = None

    @property
    def is_slight(self) -> bool:
        return self.overturns is not None and self.overturns < _SLIGHT_BIAS


@dataclass(frozen=True)
class Baseline:
    """A rival to the policy: its name, its mean return, and the policy's paired improvement over it."""

    name: str
    value: float
    improvement: Estimate
    #: Its mean of each limited column.
    uses: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class LimitEstimate(Estimate):
    """A limited column's mean a step under the policy."""

    name: str
    most: float
    #: The same in the log, and under a baseline that is not the log.
    logged: float | None = None
    baseline: float | None = None
    #: The column's least and greatest value in the log, between which the interval stays.
    span: tuple[float, float] | None = None

    @property
    def only_zeros(self) -> bool:
        """If the log has only zeros, the interval reaches up by the share of steps beyond what the log has seen."""
        return self.span == (0, 0)

    @property
    def status(self) -> str:
        if self.warnings or self.low is None or self.high is None:
            return "unclear"
        return "kept" if self.high <= self.most else "broken" if self.low > self.most else "unclear"

    @property
    def excess(self) -> float:
        """How far the estimate lies over the limit, as a share of the larger of the two. It is 0 if it does not."""
        value = (self.high if self.only_zeros else self.value) or 0.0
        return max(value - self.most, 0) / (max(abs(value), abs(self.most)) or 1)

    def scaled(self, factor: float) -> LimitEstimate:
        """With an interval that many times as wide, within the column's span."""
        if self.value is None or self.only_zeros:
            return self
        value, below, above = self.margins
        figures = [value, value - factor * below, value + factor * above]
        value, low, high = np.clip(figures, *self.span or (-math.inf, math.inf)).tolist()
        return replace(self, value=value, low=low, high=high)


@dataclass(frozen=True, kw_only=True)
class Improvement(Estimate):
    """A policy's return less the baseline's, and the figures behind that. Above 0 is good, also for a log of costs."""

    objective: Objective
    #: The episodes that were scored, and those that were left out because the policy had learned from them.
    episodes: int
    left_out: int = 0
    #: How many policies it is chosen from, which its intervals allow for.
    candidates: int = 1
    #: The mean return of the log's episodes, and the policy's.
    logged: float
    policy: Estimate
    #: The baseline's name and mean return, if it is not the log.
    against: str | None = None
    baseline: float | None = None
    #: For a bandit log.
    best_constant: Baseline | None = None
    #: For a log with no propensities.
    hidden_bias: HiddenBias | None = None
    #: Each estimator's own figure for the policy's return.
    by_estimator: dict[str, Estimate] = field(default_factory=dict)
    #: Each estimator's figure for the logging policy's return, to compare with `logged`.
    checks: dict[str, float] = field(default_factory=dict)
    #: The share of states in which the log gives the policy's action next to no chance.
    share_outside: float | None = None
    #: What a choice among policies takes off the value for its warnings. None where no figure can be put on them.
    at_risk: float | None = None
    #: What `policy_divergence` gives.
    divergence: dict[str, Any] | None = None
    limits: list[LimitEstimate] = field(default_factory=list)

    @classmethod
    def unknown(cls, objective: Objective, logged: float, episodes: int, reason: str) -> Improvement:
        policy = Estimate(warnings=[reason])
        return cls(warnings=[reason], objective=objective, episodes=episodes, logged=logged, policy=policy)

    @property
    def verdict(self) -> str:
        """Only a policy that keeps every limit is better. One that breaks a limit more than its baseline is worse."""
        if any(each.status == "broken" and (each.low or 0) > self._rivals(each) for each in self.limits):
            return "worse"
        verdict = self.verdict_on_return
        if verdict == "worse":  # a baseline that earns more by breaking a limit is no alternative
            return "unclear" if self.broken_by_baseline else verdict
        return verdict if self.keeps_limits else "unclear"

    @property
    def verdict_on_return(self) -> str:
        return "unclear" if self.hidden_bias and self.hidden_bias.is_slight else self.sign

    @property
    def keeps_limits(self) -> bool:
        return all(each.status == "kept" for each in self.limits)

    @property
    def broken_by_baseline(self) -> list[LimitEstimate]:
        return [each for each in self.limits if math.inf > self._rivals(each) > each.most]

    def _rivals(self, limit: LimitEstimate) -> float:
        value = limit.logged if self.baseline is None else limit.baseline
        return math.inf if value is None else value

    @property
    def limit_rank(self) -> tuple[int, float]:
        """Lower is better: all are credibly kept; all seem to be; the same, in doubt; some are not, by this much; and
        the same where the log cannot speak for the policy at all.
        """
        if self.keeps_limits:
            return 0, 0.0
        excess = max(each.excess for each in self.limits)
        trusted = all(each.trusted for each in self.limits)
        if not trusted and not self.can_be_chosen:
            return 4, excess
        return 3 if excess else 1 if trusted else 2, excess

    @property
    def advice(self) -> list[str]:
        """Why the verdict on the return is unclear, and what would help."""
        if self.warnings or self.verdict_on_return != "unclear":
            return self.warnings
        if self.low == self.high == 0:
            return ["The two earn exactly the same in every state that was tried."]
        return [_TOO_CLOSE if self.sign == "unclear" else _FRAGILE]

    def with_warnings(self, *warnings: str) -> Improvement:
        """What casts doubt on the improvement casts it on the policy's return and its limits too."""
        policy, limits = self.policy.with_warnings(*warnings), [each.with_warnings(*warnings) for each in self.limits]
        doubted = replace(self, warnings=[*self.warnings, *warnings], policy=policy, limits=limits)
        return replace(doubted, at_risk=None) if warnings else self

    @property
    def can_be_chosen(self) -> bool:
        return self.trusted or self.at_risk is not None

    def among(self, candidates: int) -> Improvement:
        """With Bonferroni's correction, for a policy that is chosen from that many on the same episodes."""
        if self.value is None or candidates == 1:
            return self
        candidates *= self.candidates
        factor = float(ndtri(0.025 / candidates) / ndtri(0.025 / self.candidates))
        gain, policy = (
            each.with_margins(each.margins[0], factor * each.margins[1], factor * each.margins[2])
            for each in (self, self.policy)
        )
        bias, (value, below, above) = self.hidden_bias, self.margins
        if bias is not None and bias.overturns is not None and self.sign != "unclear":
            margin = below if value > 0 else above  # a bias moves the estimate about as its logarithm grows
            bias = replace(
                bias, overturns=bias.overturns ** (max(abs(value) - factor * margin, 0) / (abs(value) - margin))
            )
        found = replace(self, low=gain.low, high=gain.high, policy=policy, hidden_bias=bias, candidates=candidates)
        return replace(found, limits=[each.scaled(factor) for each in self.limits])

    def as_cost(self) -> Improvement:
        """With the returns as costs. The improvement itself stays as it is: a saving."""
        constant = self.best_constant
        return replace(
            self,
            logged=-self.logged,
            policy=self.policy.as_cost(),
            baseline=self.baseline and -self.baseline,
            best_constant=constant and replace(constant, value=-constant.value),
            by_estimator={name: each.as_cost() for name, each in self.by_estimator.items()},
            checks={name: -each for name, each in self.checks.items()},
        )


@dataclass(frozen=True, kw_only=True)
class Return(Estimate):
    """What `estimate_return` gives: the policy's return, and its improvement over the baseline."""

    improvement: Improvement

    @property
    def limits(self) -> list[LimitEstimate]:
        return self.improvement.limits
