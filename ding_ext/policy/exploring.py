"""How a policy acts when it explores, as a distribution that gives both draws and probabilities."""

from __future__ import annotations

import math
from typing import Any, Protocol

import torch
from ding.policy import BehaviourCloningPolicy, SACPolicy
from torch import Tensor
from torch.special import ndtr, ndtri

from ding_ext.data.tree import Tree
from ding_ext.errors import SettingError
from ding_ext.policy.access import config_of
from ding_ext.policy.iql import IQLPolicy
from ding_ext.settings import lookup

#: For a policy with no distribution of its own.
_NOISE = 0.1
#: How far past a bound rounding may put an action that was logged on it.
_ROUNDING = 1e-4


class Choice(Protocol):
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


class Gaussian:
    """Truncated to [-bound, bound]. Clipping would put mass on the bounds, which no density can weigh."""

    def __init__(self, mean: Tensor, spread: Tensor | float, bound: float) -> None:
        self._mean = mean.reshape(len(mean), -1).double().clamp(-bound, bound)
        self._spread, self._bound = spread * torch.ones_like(self._mean), bound
        self._below = ndtr((-bound - self._mean) / self._spread)
        self._inside = ndtr((bound - self._mean) / self._spread) - self._below

    def sample(self) -> Tensor:
        level = (self._below + self._inside * torch.rand_like(self._mean)).clamp(1e-12, 1 - 1e-12)
        return (self._mean + self._spread * ndtri(level)).float()

    def log_prob(self, actions: Tensor) -> Tensor:
        distance = (actions - self._mean) / self._spread
        density = -distance.square() / 2 - (self._spread * self._inside * math.sqrt(2 * math.pi)).log()
        return density.masked_fill(actions.abs() > self._bound + _ROUNDING, -math.inf).sum(1).float()


class Squashed(Gaussian):
    """SAC's: the tanh of a Gaussian."""

    def sample(self) -> Tensor:
        return super().sample().tanh()

    def log_prob(self, actions: Tensor) -> Tensor:
        actions = actions.clamp(-1 + 1e-6, 1 - 1e-6)
        return super().log_prob(actions.atanh()) - (-actions.square()).log1p().sum(1)


def action_count(policy: Any) -> int:
    """The number of discrete actions, or 0 if the config does not give one number."""
    count = lookup(config_of(policy), "model.action_shape", "model.act_dim")
    return count if isinstance(count, int) else 0


@torch.no_grad()
def exploring(policy: Any, obs: Tree, greedy: Tensor, noise: float | None, bounded: bool) -> Choice:
    """With no `noise`, the policy's own distribution if it has one. Otherwise `noise` about its greedy actions:
    the chance of a uniformly random action, or a standard deviation.
    """
    bound, acts = 1.0 if bounded else math.inf, getattr(type(policy), "_forward_eval", None)
    if not greedy.is_floating_point():
        if greedy.ndim > 1 or not action_count(policy):
            raise SettingError("To explore, a discrete policy needs one number as its policy.model.action_shape.")
        if noise is None and acts is BehaviourCloningPolicy._forward_eval:
            return Discrete(policy._model(obs)["logit"].softmax(1))
        return about(greedy, action_count(policy), _NOISE if noise is None else noise)
    if noise is None and acts is SACPolicy._forward_eval:
        mean, spread = policy._model(obs, mode="compute_actor")["logit"]
        return Squashed(mean, spread, math.inf)
    if noise is None and acts is IQLPolicy._forward_eval:
        return Gaussian(greedy, policy._model.compute_actor(obs)["log_std"].exp(), bound)
    return Gaussian(greedy, _NOISE if noise is None else noise, bound)


def about(greedy: Tensor, count: int, chance: float) -> Discrete:
    if chance > 1:
        raise SettingError(f"With discrete actions the noise is a probability, and cannot be {chance:g}.")
    return Discrete(torch.nn.functional.one_hot(greedy, count) * (1 - chance) + chance / count)
