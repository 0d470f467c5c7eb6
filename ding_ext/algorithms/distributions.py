"""Distributions of actions, which give both draws and probabilities."""

import math
from typing import Protocol

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from ding_ext.errors import SettingError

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
        self._mean = mean.reshape(len(mean), -1).double().clamp(-bound, bound)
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
