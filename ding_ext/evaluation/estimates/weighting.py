"""Importance sampling and doubly robust estimates, as functions of padded (episodes, steps) tensors.

Each estimator takes (R, E) counts, which say how often each of R resamples holds each episode, and gives R values.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

Estimator = Callable[[Tensor], Tensor]
_RESAMPLES, _RESAMPLES_AT_ONCE = 1000, 100
#: Per-decision weights are judged at the step by which this share of the discounted rewards has been earned.
_SHARE_OF_REWARD = 0.9


@dataclass(frozen=True)
class Weighted:
    """All in float64, and zero after an episode's end, so that an episode that is over keeps its last weight."""

    #: (E, T) log pi(a|s) - log mu(a|s).
    log_ratios: Tensor
    rewards: Tensor
    gamma: float

    @cached_property
    def log_weights(self) -> Tensor:
        return self.log_ratios.cumsum(1)

    @cached_property
    def _discounts(self) -> Tensor:
        return self.gamma ** torch.arange(self.rewards.shape[1], dtype=torch.float64)

    def trajectory(self, normalised: bool) -> Estimator:
        return _weighted_sum(self.log_weights[:, -1:], (self.rewards @ self._discounts)[:, None], normalised)

    def per_decision(self, normalised: bool) -> Estimator:
        return _weighted_sum(self.log_weights, self.rewards * self._discounts, normalised)

    def doubly_robust(self, logged: Tensor, now: Tensor, following: Tensor, normalised: bool) -> Estimator:
        """Jiang and Li (2016), and normalised, Thomas and Brunskill (2016).

        `logged` is Q(s, a), `now` is V(s), and `following` is V(s'), which is zero at a terminal state.
        """
        surprises = (self.rewards + self.gamma * following - logged) * self._discounts
        correction, start = _weighted_sum(self.log_weights, surprises, normalised), mean_of(now[:, 0])
        return lambda counts: start(counts) + correction(counts)

    def effective_episodes(self, per_decision: bool) -> float:
        """Kish's effective sample size."""
        earned = (self.rewards.abs().sum(0) * self._discounts).cumsum(0)
        step = int(torch.searchsorted(earned, _SHARE_OF_REWARD * earned[-1])) if per_decision else -1
        weights = self.log_weights[:, step]
        return float((2 * weights.logsumexp(0) - (2 * weights).logsumexp(0)).exp().nan_to_num(0))


def mean_of(values: Tensor) -> Estimator:
    return lambda counts: counts @ values / len(values)


def _weighted_sum(log_weights: Tensor, values: Tensor, normalised: bool) -> Estimator:
    """The sum over steps of the weighted mean over episodes. Each step's weights are taken relative to its largest."""
    largest = log_weights.amax(0).nan_to_num(neginf=0)
    weights = (log_weights - largest).exp()
    terms = weights * values

    def estimator(counts: Tensor) -> Tensor:
        sums = counts @ terms
        if normalised:
            return (sums / (counts @ weights).clamp(min=1e-300)).sum(1)
        return (sums.sign() * (sums.abs().log() + largest).exp()).sum(1) / len(values)

    return estimator


def bootstrap(estimator: Estimator, episodes: int, generator: torch.Generator) -> tuple[float, Tensor]:
    """The estimate, and its value on each resample of the episodes."""
    draws = []
    for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE):
        chosen = torch.randint(episodes, (_RESAMPLES_AT_ONCE, episodes), generator=generator)
        counts = torch.zeros(chosen.shape, dtype=torch.float64)
        draws.append(estimator(counts.scatter_add_(1, chosen, torch.ones_like(counts))))
    return float(estimator(torch.ones(1, episodes, dtype=torch.float64))), torch.cat(draws)
