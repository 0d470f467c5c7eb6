"""Distributions of actions, which give both draws and probabilities."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from ding_ext.errors import SettingError
from ding_ext.models.mixed import MixedActor

#: How far past a bound rounding may put an action that was logged on it.
_ROUNDING = 1e-4


class ActionDistribution(Protocol):
    def sample(self) -> Tensor: ...

    def log_prob(self, actions: Tensor) -> Tensor:
        """(B,) log probabilities, or log densities in the policy's units."""


class Discrete:
    def __init__(self, probabilities: Tensor) -> None:
        self.probabilities = probabilities

    def sample(self) -> Tensor:
        return torch.multinomial(self.probabilities, 1).squeeze(1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.probabilities.gather(1, actions[:, None]).squeeze(1).log()


class TruncatedGaussian:
    """Truncated to [-bound, bound]. Clipping would put mass on the bounds, which no density can weigh."""

    def __init__(self, mean: Tensor, std: Tensor | float, bound: float = math.inf) -> None:
        self._mean = mean.reshape(len(mean), math.prod(mean.shape[1:])).double().clamp(-bound, bound)
        self._std, self._bound = std * torch.ones_like(self._mean), bound
        self._below = ndtr((-bound - self._mean) / self._std)
        self._inside = ndtr((bound - self._mean) / self._std) - self._below

    def sample(self) -> Tensor:
        level = (self._below + self._inside * torch.rand_like(self._mean)).clamp(1e-12, 1 - 1e-12)
        return (self._mean + self._std * ndtri(level)).float()

    def log_prob(self, actions: Tensor) -> Tensor:
        distance = (actions - self._mean) / self._std
        density = -distance.square() / 2 - (self._std * self._inside * math.sqrt(2 * math.pi)).log()
        return density.masked_fill(actions.abs() > self._bound + _ROUNDING, -math.inf).sum(1).float()


class SquashedGaussian(TruncatedGaussian):
    """The tanh of a Gaussian."""

    def sample(self) -> Tensor:
        return super().sample().tanh()

    def log_prob(self, actions: Tensor) -> Tensor:
        actions = actions.clamp(-1 + 1e-6, 1 - 1e-6)
        return super().log_prob(actions.atanh()) - (-actions.square()).log1p().sum(1)


def epsilon_greedy(greedy: Tensor, count: int, chance: float, mask: Tensor | None = None) -> Discrete:
    if chance > 1:
        raise SettingError(f"With discrete actions the noise is a probability, and cannot be {chance:g}.")
    uniform = 1 / count if mask is None else mask / mask.sum(1, keepdim=True)
    return Discrete(torch.nn.functional.one_hot(greedy, count) * (1 - chance) + chance * uniform)


class MixedPolicy:
    """What a `MixedActor` does at these observations. Actions are one-hots, and then numbers in [-1, 1]."""

    def __init__(self, actor: MixedActor, obs: Tensor, mask: Tensor | None) -> None:
        self._actor, self._obs, self._mask = actor, obs, mask

    def mode(self) -> Tensor:
        """Each part's likeliest label in turn, and the mean numbers for those."""
        return self._actor(self._obs, self._mask)[0]

    def sample(self) -> Tensor:
        action = self._actor(self._obs, self._mask, draws=True)[0]
        return torch.cat([action[:, : self._actor.labels], self._numbers(action).sample()], 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        (means, log_probs), labels = self._actor(self._obs, self._mask, actions), self._actor.labels
        return (actions[:, :labels] * log_probs).sum(1) + self._numbers(means).log_prob(actions[:, labels:])

    def _numbers(self, means: Tensor) -> TruncatedGaussian:
        return TruncatedGaussian(means[:, self._actor.labels :], self._actor.std(), 1.0)


class NoisyParts:
    """Mixed actions near the `best`. `noise` is each part's chance of a random label, and each number's deviation."""

    def __init__(self, best: Tensor, counts: Sequence[int], noise: float, bound: float, mask: Tensor | None) -> None:
        self._widths = [*counts, best.shape[1] - sum(counts)]
        *one_hots, numbers = best.split(self._widths, 1)
        self._labels = [
            epsilon_greedy(each.argmax(1), each.shape[1], noise, None if place else mask)
            for place, each in enumerate(one_hots)
        ]
        self._numbers = TruncatedGaussian(numbers, noise, bound)

    def sample(self) -> Tensor:
        drawn = [torch.nn.functional.one_hot(each.sample(), each.probabilities.shape[1]) for each in self._labels]
        return torch.cat([*drawn, self._numbers.sample()], 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        *one_hots, numbers = actions.split(self._widths, 1)
        of_labels = (each.log_prob(one_hot.argmax(1)) for each, one_hot in zip(self._labels, one_hots, strict=True))
        return sum(of_labels, self._numbers.log_prob(numbers))
