"""A policy's actions for a whole batch, in the policy's own units. Call these with dropout off."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Independent, Normal

from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.distributions import ActionDistribution, Discrete, TruncatedGaussian, epsilon_greedy
from ding_ext.data.tree import Tree, leaves, map_tree
from ding_ext.errors import SettingError
from ding_ext.settings import lookup

#: For a policy with no distribution of its own.
_NOISE = 0.1


def can_act(algorithm: Algorithm) -> bool:
    return "eval" in getattr(algorithm.policy, "_enable_field", ())


def acts_on_history(algorithm: Algorithm) -> bool:
    return algorithm._history is not None


def acts_as_declared(algorithm: Algorithm) -> bool:
    """Say whether `act` gives the policy's actions. If not, they come from its eval mode."""
    if type(algorithm).act is Algorithm.act or "_forward_eval" in vars(algorithm.policy):
        return False
    return not algorithm._overrides("_forward_eval") or _only_calls_super(algorithm)


def _only_calls_super(algorithm: Algorithm) -> bool:
    """The overrides must name nothing else, and hand an opaque argument and an opaque answer on untouched."""
    own_class: Any = type(algorithm.policy)
    for kind in set(own_class.__mro__) - set(algorithm.policy_class.__mro__):
        if "_forward_eval" in vars(kind):
            code = getattr(vars(kind)["_forward_eval"], "__code__", None)
            allowed = {"super", "_forward_eval", "__class__", kind.__name__}
            if code is None or not {*code.co_names, *code.co_freevars} <= allowed:
                return False
    try:
        stand_in = object.__new__(_with_opaque_parent(own_class, algorithm.policy_class))
        vars(stand_in).update(vars(algorithm.policy))
        return stand_in._forward_eval(_ARGUMENT) is _ANSWER
    except Exception:  # it has looked into one of the two
        return False


_ARGUMENT, _ANSWER = object(), object()


@cache
def _with_opaque_parent(policy_class: type, parent: type) -> Any:
    def answer(_: object, data: object) -> object:
        return _ANSWER if data is _ARGUMENT else None

    opaque = type("_OpaqueParent", (parent,), {"_forward_eval": answer})
    return type("_StandIn", (policy_class, opaque), {})


def acts_plainly(algorithm: Algorithm) -> bool:
    """Say whether acting is known to be a forward pass that changes nothing and draws no noise."""
    homes = (type(algorithm).__module__, type(algorithm.model).__module__)
    return all(home.startswith(("ding.", "ding_ext.")) for home in homes) and acts_as_declared(algorithm)


@torch.no_grad()
def greedy(algorithm: Algorithm, obs: Tree) -> Tensor | None:
    """Return (B, ...) actions, or None from a policy whose eval mode gives none."""
    if acts_as_declared(algorithm):
        return stacked(algorithm.act(obs))
    # DI-engine's contract for any policy: a dict from environment id to one observation.
    rows = range(len(next(iter(leaves(obs).values()))))
    output = algorithm.policy.eval_mode.forward({row: map_tree(lambda values: values[row], obs) for row in rows})  # noqa: B023
    if not output or "action" not in output[0]:
        return None
    return torch.stack([torch.as_tensor(output[row]["action"]) for row in rows])


def stacked(actions: Tensor | list[Tensor]) -> Tensor:
    """A model with several discrete heads gives a list."""
    return torch.stack(actions, dim=-1) if isinstance(actions, list) else actions


def values_of(algorithm: Algorithm, obs: Tree, actions: Tensor) -> Tensor | None:
    """Return the (B,) mean over the policy's critics, or None if it has none that is known."""
    try:
        values = algorithm.q_values(obs, actions.reshape(len(actions), -1) if actions.is_floating_point() else actions)
    except Exception:
        if algorithm._overrides("_forward_learn"):  # such an update may call its model in any way
            return None
        raise
    return None if values is None or values.numel() % len(actions) else values.reshape(-1, len(actions)).mean(0)


def action_count(algorithm: Algorithm) -> int:
    """Return the number of discrete actions, or 0 if the config does not give one number."""
    count = lookup(algorithm.cfg, "model.action_shape", "model.act_dim")
    return count if isinstance(count, int) else 0


@torch.no_grad()
def exploring(algorithm: Algorithm, obs: Tree, best: Tensor, noise: float | None, bounded: bool) -> ActionDistribution:
    """With no `noise`, return the policy's own distribution if it has one. Otherwise add `noise` to its `best`
    actions: the chance of a uniformly random action, or a standard deviation.
    """
    bound, discrete = 1.0 if bounded else math.inf, not best.is_floating_point()
    if discrete and (best.ndim > 1 or not action_count(algorithm)):
        raise SettingError("To explore, a discrete policy needs one number as its policy.model.action_shape.")
    own = algorithm.distribution(obs) if noise is None and acts_as_declared(algorithm) else None
    if isinstance(own, Categorical):
        return Discrete(own.probs)
    if isinstance(normal := own.base_dist if isinstance(own, Independent) else own, Normal):
        return TruncatedGaussian(normal.mean, normal.stddev, bound)
    if own is not None:
        return own
    noise = _NOISE if noise is None else noise
    return epsilon_greedy(best, action_count(algorithm), noise) if discrete else TruncatedGaussian(best, noise, bound)


class Actor:
    """Acts in a batch of episodes. Get one from `actor_of`."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm

    @torch.no_grad()
    def __call__(self, obs: Tree, reward: Tensor | None, target_return: float | None = None) -> Tensor:
        """`reward` is what the last actions earned, in the units of training; None starts new episodes."""
        return self._greedy(self._on_device(obs), reward, target_return).cpu()

    def explore(self, obs: Tree, reward: Tensor | None, noise: float | None, bounded: bool) -> tuple[Tensor, Tensor]:
        """Return drawn actions, and their log probabilities."""
        obs = self._on_device(obs)
        distribution = exploring(self._algorithm, obs, self._on_device(self(obs, reward)), noise, bounded)
        actions = distribution.sample()
        self._note(actions)
        return actions.cpu(), distribution.log_prob(actions).cpu()

    def _on_device(self, tree: Tree) -> Tree:
        return map_tree(lambda values: values.to(self._algorithm.device), tree)

    def _greedy(self, obs: Tree, reward: Tensor | None, target_return: float | None) -> Tensor:
        if reward is None:
            self._algorithm.policy.eval_mode.reset()
        if (actions := greedy(self._algorithm, obs)) is None:
            raise SettingError(f"The eval mode of {self._algorithm._name} gives no 'action'.")
        return actions

    def _note(self, actions: Tensor) -> None:
        """Hear which actions were really taken."""


def actor_of(algorithm: Algorithm) -> Actor:
    if not can_act(algorithm):
        raise SettingError("The policy cannot act. Build it with enable_field=['learn', 'eval'].")
    return (algorithm._history or Actor)(algorithm)
