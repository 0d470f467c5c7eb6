"""Importance sampling and doubly robust estimates, as functions of padded (episodes, steps) tensors.

Each estimator gives a number for each episode. Their mean is the estimate, and their spread its uncertainty.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

#: Per-decision weights are judged at the step by which this share of the discounted rewards has been earned.
_SHARE_OF_REWARD = 0.9


@dataclass(frozen=True)
class Weighted:
    """All in float64, and zero after an episode's end, so that an episode that is over keeps its last weight."""

    #: (episodes, steps) log pi(a|s) - log mu(a|s).
    log_ratios: Tensor
    rewards: Tensor
    gamma: float

    @cached_property
    def log_weights(self) -> Tensor:
        return self.log_ratios.cumsum(1)

    @cached_property
    def _discounts(self) -> Tensor:
        return self.gamma ** torch.arange(self.rewards.shape[1], dtype=torch.float64)

    def trajectory(self, normalised: bool) -> Tensor:
        return _weighted_sum(self.log_weights[:, -1:], (self.rewards @ self._discounts)[:, None], normalised)

    def per_decision(self, normalised: bool) -> Tensor:
        return _weighted_sum(self.log_weights, self.rewards * self._discounts, normalised)

    def doubly_robust(
        self, logged: Tensor, now: Tensor, following: Tensor, normalised: bool, weights: Tensor | None = None
    ) -> Tensor:
        """Jiang and Li (2016), and normalised, Thomas and Brunskill (2016).

        `logged` is Q(s, a), `now` is V(s), and `following` is V(s'), which is zero at a terminal state.
        `weights` are the episodes' own, if the first of the `log_ratios` hold such.
        """
        residuals = (self.rewards + self.gamma * following - logged) * self._discounts
        starts = now[:, 0] if weights is None else _weighted_sum(weights.log()[:, None], now[:, :1], True)
        return starts + _weighted_sum(self.log_weights, residuals, normalised)

    def effective_episodes(self, per_decision: bool) -> float:
        """Kish's effective sample size."""
        earned = (self.rewards.abs().sum(0) * self._discounts).cumsum(0)
        step = int(torch.searchsorted(earned, _SHARE_OF_REWARD * earned[-1])) if per_decision else -1
        weights = self.log_weights[:, step]
        return float((2 * weights.logsumexp(0) - (2 * weights).logsumexp(0)).exp().nan_to_num(0))


def _weighted_sum(log_weights: Tensor, values: Tensor, normalised: bool) -> Tensor:
    if not normalised:
        return (values.sign() * (log_weights + values.abs().log()).exp()).sum(1)
    shares = log_weights.softmax(0).nan_to_num(0)  # a step with no weight left adds nothing
    means = (shares * values).sum(0)
    # A ratio is not a mean over episodes, so each episode gets the ratio plus its own influence on it.
    return means.sum() + len(values) * (shares * (values - means)).sum(1)
