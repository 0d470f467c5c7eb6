"""A policy's actions for a whole batch, in the policy's own units. Call these with dropout off."""

from __future__ import annotations

import math
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Independent, Normal

from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.distributions import ActionDistribution, Discrete, TruncatedGaussian, epsilon_greedy
from ding_ext.errors import SettingError
from ding_ext.settings import lookup
from ding_ext.tree import Tree, leaves, map_tree

#: For a policy with no distribution of its own.
_NOISE = 0.1


def can_act(algorithm: Algorithm) -> bool:
    return adapter_of(algorithm).can_act


def acts_on_history(algorithm: Algorithm) -> bool:
    return adapter_of(algorithm).history is not None


def acts_as_declared(algorithm: Algorithm) -> bool:
    """Say whether `act` gives the policy's actions. If not, they come from its eval mode."""
    return adapter_of(algorithm).acts_as_declared


def acts_plainly(algorithm: Algorithm) -> bool:
    """Say whether acting is known to be a forward pass that changes nothing and draws no noise."""
    return acts_without_change(algorithm) and not adapter_of(algorithm).noise_size


def acts_without_change(algorithm: Algorithm) -> bool:
    homes = (type(algorithm).__module__, type(algorithm.model).__module__)
    return all(home.startswith(("ding.", "ding_ext.")) for home in homes) and acts_as_declared(algorithm)


@torch.no_grad()
def greedy(algorithm: Algorithm, obs: Tree, mask: Tensor | None = None) -> Tensor | None:
    """Return (B, ...) actions, or None from a policy whose eval mode gives none."""
    if acts_as_declared(algorithm):
        if mask is not None and (values := masked_values(algorithm, obs, mask)) is not None:
            return values.argmax(1)
        output = {"action": stacked(algorithm.act(obs))}
    else:
        output = _eval_mode(algorithm, obs)
    if mask is None or "action" not in output:
        return output.get("action")
    actions, mask = output["action"], usable(mask).to(output["action"].device)
    if (legal := mask.gather(1, actions.reshape(-1, 1)).view_as(actions)).all():
        return actions
    if getattr(output.get("logit"), "shape", None) != mask.shape:
        raise SettingError(
            f"{adapter_of(algorithm).name} chose an action that is not allowed, and has no action_values to go by."
        )
    return actions.where(legal, output["logit"].masked_fill(~mask, -math.inf).argmax(1).view_as(actions))


def _eval_mode(algorithm: Algorithm, obs: Tree) -> dict[str, Tensor]:
    """DI-engine's contract for any policy: a dict from environment id to one observation."""
    rows = range(len(next(iter(leaves(obs).values()))))
    output = adapter_of(algorithm).own_eval_forward({row: map_tree(itemgetter(row), obs) for row in rows})
    first = output[0] if output else {}
    names = [
        name for name in ("action", "logit") if name in first and (name == "action" or torch.is_tensor(first[name]))
    ]
    return {name: torch.stack([torch.as_tensor(output[row][name]) for row in rows]) for name in names}


def usable(mask: Tensor) -> Tensor:
    """As flags. A row that allows nothing, as a terminal state's may, allows all."""
    mask = mask != 0
    return mask | ~mask.any(1, keepdim=True)


def masked_values(algorithm: Algorithm, obs: Tree, mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return algorithm.action_values(obs)
    values = algorithm.action_values(obs, mask := usable(mask))
    return None if values is None else values.masked_fill(~mask, -math.inf)


def stacked(actions: Tensor | list[Tensor]) -> Tensor:
    """A model with several discrete heads gives a list."""
    return torch.stack(actions, dim=-1) if isinstance(actions, list) else actions


def values_of(algorithm: Algorithm, obs: Tree, actions: Tensor) -> Tensor | None:
    """Return the (B,) mean over the policy's critics, or None if it has none that is known."""
    try:
        values = algorithm.q_values(obs, actions.reshape(len(actions), -1) if actions.is_floating_point() else actions)
    except Exception:
        if adapter_of(algorithm).overrides("_forward_learn"):  # such an update may call its model in any way
            return None
        raise
    return None if values is None or values.numel() % len(actions) else values.reshape(-1, len(actions)).mean(0)


def action_count(algorithm: Algorithm) -> int:
    """Return the number of discrete actions, or 0 if the config does not give one number."""
    count = lookup(algorithm.cfg, "model.action_shape", "model.act_dim")
    return count if isinstance(count, int) else 0


@torch.no_grad()
def exploring(
    algorithm: Algorithm, obs: Tree, best: Tensor, noise: float | None, bounded: bool, mask: Tensor | None = None
) -> ActionDistribution:
    """With no `noise`, return the policy's own distribution if it has one. Otherwise add `noise` to its `best`
    actions: the chance of a uniformly random action, or a standard deviation.
    """
    bound, discrete = 1.0 if bounded else math.inf, not best.is_floating_point()
    if discrete and (best.ndim > 1 or not action_count(algorithm)):
        raise SettingError("To explore, a discrete policy needs one number as its policy.model.action_shape.")
    own = algorithm.distribution(obs) if noise is None and acts_as_declared(algorithm) else None
    if isinstance(own, Categorical):
        return Discrete(own.probs if mask is None else own.logits.masked_fill(~usable(mask), -math.inf).softmax(1))
    if isinstance(normal := own.base_dist if isinstance(own, Independent) else own, Normal):
        return TruncatedGaussian(normal.mean, normal.stddev, bound)
    if own is not None:
        return own
    noise = _NOISE if noise is None else noise
    if not discrete:
        return TruncatedGaussian(best, noise, bound)
    return epsilon_greedy(best, action_count(algorithm), noise, None if mask is None else usable(mask))


class Actor:
    """Acts in a batch of episodes. Get one from `actor_of`."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        #: For a policy that acts from noise. With none, that is drawn from torch's global generator.
        self.generator: torch.Generator | None = None

    @torch.no_grad()
    def from_noise(self, obs: Tree, noise: Tensor) -> Tensor:
        return adapter_of(self._algorithm).act_with_noise(self._on_device(obs), self._on_device(noise)).cpu()

    @torch.no_grad()
    def __call__(
        self, obs: Tree, reward: Tensor | None, mask: Tensor | None, target_return: float | None = None
    ) -> Tensor:
        """`reward` is what the last actions earned, in the units of training; None starts new episodes."""
        return self._greedy(self._on_device(obs), reward, self._on_device(mask), target_return).cpu()

    @torch.no_grad()
    def values(self, obs: Tree, mask: Tensor | None) -> Tensor:
        algorithm = self._algorithm
        values = masked_values(algorithm, self._on_device(obs), self._on_device(mask))
        if values is None or not acts_as_declared(algorithm):
            raise SettingError(f"{adapter_of(algorithm).name} gives no value for each of a set of discrete actions.")
        return values.cpu()

    def explore(
        self, obs: Tree, reward: Tensor | None, mask: Tensor | None, noise: float | None, bounded: bool
    ) -> tuple[Tensor, Tensor]:
        """Return drawn actions, and their log probabilities."""
        obs, mask = self._on_device(obs), self._on_device(mask)
        distribution = exploring(self._algorithm, obs, self._on_device(self(obs, reward, mask)), noise, bounded, mask)
        actions = distribution.sample()
        self._note(actions)
        return actions.cpu(), distribution.log_prob(actions).cpu()

    def _on_device(self, tree: Tree) -> Tree:
        return None if tree is None else map_tree(lambda values: values.to(self._algorithm.device), tree)

    def _greedy(self, obs: Tree, reward: Tensor | None, mask: Tensor | None, target_return: float | None) -> Tensor:
        if (
            self.generator is not None
            and (size := adapter_of(self._algorithm).noise_size)
            and acts_as_declared(self._algorithm)
        ):
            rows = len(next(iter(leaves(obs).values())))
            return self.from_noise(obs, torch.randn(rows, size, generator=self.generator))
        if reward is None:
            self._algorithm.policy.eval_mode.reset()
        if (actions := greedy(self._algorithm, obs, mask)) is None:
            raise SettingError(f"The eval mode of {adapter_of(self._algorithm).name} gives no 'action'.")
        return actions

    def _note(self, actions: Tensor) -> None:
        """Hear which actions were really taken."""


class HistoryActor(Actor):  # FORWARD
    """Keeps the last steps of a batch of episodes."""

    _steps: dict[str, Tensor] = {}

    def _greedy(self, obs: Tensor, reward: Tensor | None, mask: Tensor | None, target_return: float | None) -> Tensor:
        adapter, count = adapter_of(self._algorithm), len(obs)
        size = action_count(self._algorithm)
        action = obs.new_zeros(count, 1, dtype=torch.long) if adapter.discrete else obs.new_zeros(count, size)
        if reward is None:
            timestep = obs.new_zeros(count, dtype=torch.long)
            to_go = obs.new_full((count,), self.aim()[1] if target_return is None else target_return)
            self._steps = {}
        elif not self._steps or len(self._steps["obs"]) != count:
            raise SettingError("A reward continues the episodes of the last call. Start new ones without it.")
        else:
            timestep = self._steps["timestep"][:, -1] + 1
            to_go = self._steps["return_to_go"][:, -1] - reward.to(obs)
        self._steps = {
            name: torch.cat([self._steps[name], now[:, None]], 1)[:, -adapter.window :] if self._steps else now[:, None]
            for name, now in dict(timestep=timestep, obs=obs, action=action, return_to_go=to_go).items()
        }
        chosen = self.after(self._steps, torch.full_like(timestep, self._steps["obs"].shape[1]))
        if adapter.discrete:
            chosen = (chosen if mask is None else chosen.masked_fill(~usable(mask), -torch.inf)).argmax(1)
        self._note(chosen)
        return chosen

    def _note(self, actions: Tensor) -> None:
        self._steps["action"][:, -1] = actions.reshape(len(actions), -1)

    def aim(self) -> tuple[int, Any]:
        return adapter_of(self._algorithm).window, adapter_of(self._algorithm).target_return

    def after(self, steps: dict[str, Tensor], length: Tensor) -> Tensor:
        return adapter_of(self._algorithm).act_on_windows({**steps, "length": length})

    def on_windows(self, data: Any) -> tuple[Tensor, Tensor]:
        """Return the policy's actions and the logged ones, at every real step of a batch."""
        adapter: Any = adapter_of(self._algorithm)
        batch = adapter.batch(data)
        logged = batch["action"][batch["mask"]]
        chosen = adapter.actions_in(batch)[batch["mask"]]
        return chosen, logged if logged.is_floating_point() else logged.reshape(-1)

    def count_steps(self, data: Any) -> int:
        return int(adapter_of(self._algorithm).batch(data)["mask"].sum())


def actor_of(algorithm: Algorithm) -> Actor:
    if not can_act(algorithm):
        raise SettingError("The policy cannot act. Build it with enable_field=['learn', 'eval'].")
    return (adapter_of(algorithm).history or Actor)(algorithm)
