"""From the estimators' results and the checks on them to one improvement over the log, and a verdict."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ding_ext.estimates.dynamics import MEMBERS
from ding_ext.estimates.estimators import Estimate
from ding_ext.estimates.rollouts import Rollouts

_Z = 1.96
#: The members share errors that their spread does not show. This share of the improvement is allowed for them.
_SHARED_ERROR = 0.25
_MOST_DOUBTED, _MOST_OUTSIDE = 0.5, 0.5
#: As a share of the size of the log's returns.
_MOST_BIAS = 0.25
MORE_EPISODES = "More episodes would help."
TOO_CLOSE = (
    "The interval holds 0. More episodes, with more varied actions, would narrow it. "
    "So would a few in a real environment: ding-ext sweep --env."
)
MORE_VARIETY = "A log with more varied actions would help, or a policy that keeps nearer to this one."


@dataclass(frozen=True)
class Check:
    """How far an estimator is from the log's own return when it is given the log's own policy."""

    bias: float
    #: The half-width of the chance in that.
    noise: float
    passed: bool

    @classmethod
    def of(cls, estimated: np.ndarray, logged: np.ndarray) -> Check:
        """(E,) each, from the same starts."""
        errors, size = estimated - logged, float(np.sqrt(np.square(logged).mean()))
        noise = _Z * float(errors.std(ddof=1)) / math.sqrt(len(errors)) if len(errors) > 1 else size
        return cls(float(errors.mean()), noise, bool(abs(errors.mean()) <= noise + _MOST_BIAS * size))


@dataclass(frozen=True)
class Gain:
    """An improvement over the log, with how far below and above it the truth may lie."""

    value: float
    below: float
    above: float
    warnings: list[str] = field(default_factory=list)

    def estimate(self, base: float = 0.0, leaves_out: str = "") -> Estimate:
        value = base + self.value
        return Estimate(value, value - self.below, value + self.above, self.warnings, leaves_out)

    def widened(self, noise: float) -> Gain:
        return replace(self, below=math.hypot(self.below, noise), above=math.hypot(self.above, noise))

    def doubting(self, *warnings: str) -> Gain:
        return replace(self, warnings=[*self.warnings, *warnings])


def verdict_of(improvement: Estimate) -> str:
    if not improvement.trusted or improvement.low is None or improvement.high is None:
        return "unclear"
    return "better" if improvement.low > 0 else "worse" if improvement.high < 0 else "unclear"


def checked(by_member: np.ndarray, noise: float, check: Check, name: str) -> Gain:
    """`by_member` is the policy's estimate less that of the log's own policy, and `noise` the half-width of its chance.

    The check's bias may lie in the estimator, and then cancels. Or it lies in our copy of the log's policy, and then
    belongs to the improvement. So half of it is added, and the interval holds both cases.
    """
    value = float(by_member.mean())
    spread = max(2 * float(by_member.std(ddof=1)), noise)
    reach = abs(check.bias) / 2 + math.hypot(spread, check.noise, _SHARED_ERROR * value)
    gain = Gain(value + check.bias / 2, reach, reach)
    if check.passed:
        return gain
    return gain.doubting(
        f"Given the log's own policy, {name} the log's return by {abs(check.bias):.4g}. The observations may lack "
        "something that matters, such as the recent past. Logging more features would help."
    )


def by_rollouts(own: Rollouts, logs: Rollouts, check: Check) -> Gain:
    """`logs` are the rollouts of the log's own policy, from the same starts."""
    penalty = max(own.penalty - logs.penalty, 0)
    # A policy gains nothing by being less in doubt than the log's own.
    gains = own.cautious - logs.cautious - max(logs.penalty - own.penalty, 0)
    noise = _Z * float(gains.std(ddof=1)) / math.sqrt(len(gains))
    gain = checked(gains.reshape(-1, MEMBERS).mean(0), noise, check, "the learned models miss")
    gain = gain.widened(_SHARED_ERROR * float(own.assumed.mean()))
    gain = replace(gain, above=gain.above + 2 * penalty)
    if own.doubted - logs.doubted > _MOST_DOUBTED:
        return gain.doubting(f"The learned models disagree on {own.doubted:.0%} of the policy's steps. {MORE_VARIETY}")
    return gain


def combined(main: Gain, second: Gain | None, outside: float) -> Gain:
    """A second estimator, if it has passed its own checks, widens the interval towards itself, or contradicts it."""
    if outside > _MOST_OUTSIDE:
        main = main.doubting(
            f"In {outside:.0%} of states the policy takes an action that the log never takes in states like them. "
            f"{MORE_VARIETY}"
        )
    if second is None or second.warnings:
        return main
    first, other = main.estimate(), second.estimate()
    if {verdict_of(first), verdict_of(other)} == {"better", "worse"}:
        main = main.doubting(f"The learned models and FQE disagree on which is better. {MORE_VARIETY}")
    gap = max(abs(second.value - main.value) - (second.above if second.value < main.value else second.below), 0)
    if second.value < main.value:
        return replace(main, below=max(main.below, (main.below + gap) / 2))
    return replace(main, above=max(main.above, (main.above + gap) / 2))
