"""A policy's greedy actions for a whole batch, in the policy's own units. Call these with dropout off."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from ding.policy import BCQPolicy, BehaviourCloningPolicy, DDPGPolicy, DQNPolicy, DTPolicy, SACPolicy, TD3BCPolicy

from ding_ext.data.tree import Tree, leaves, map_tree
from ding_ext.errors import SettingError
from ding_ext.policy.access import device_of, model_of
from ding_ext.policy.exploring import exploring
from ding_ext.policy.iql import IQLPolicy

#: BCQ picks the best of this many decoded actions, as DI-engine's does.
_CANDIDATES = 100


def can_act(policy: Any) -> bool:
    return "eval" in getattr(policy, "_enable_field", ())


def acts_on_batches(policy: Any) -> bool:
    return getattr(type(policy), "_forward_eval", None) in _GREEDY


def acts_plainly(policy: Any) -> bool:
    """Whether acting is known to be a forward pass that changes nothing and draws no noise."""
    return acts_on_batches(policy) and type(model_of(policy)).__module__.startswith(("ding.", "ding_ext."))


@torch.no_grad()
def greedy(policy: Any, obs: Tree) -> torch.Tensor | None:
    """(B, ...) actions, or None from a policy whose eval mode gives none."""
    known = _GREEDY.get(type(policy)._forward_eval)
    actions = known(policy, obs) if known else _through_eval_mode(policy, obs)
    return torch.stack(actions, dim=-1) if isinstance(actions, list) else actions


def _through_eval_mode(policy: Any, obs: Tree) -> torch.Tensor | None:
    """DI-engine's contract for any policy: a dict from environment id to one observation."""
    count = len(next(iter(leaves(obs).values())))
    output = policy.eval_mode.forward({row: map_tree(lambda values: values[row], obs) for row in range(count)})  # noqa: B023
    if not output or "action" not in output[0]:
        return None
    return torch.stack([torch.as_tensor(output[row]["action"]) for row in range(count)])


def _head(policy: Any, obs: Tree) -> torch.Tensor:
    return policy._eval_model.forward(obs)["action"]


def _actor(policy: Any, obs: Tree) -> torch.Tensor:
    return policy._eval_model.forward(obs, mode="compute_actor")["action"]


def _squashed_mean(policy: Any, obs: Tree) -> torch.Tensor:
    return policy._eval_model.forward(obs, mode="compute_actor")["logit"][0].tanh()


def _best_candidate(policy: Any, obs: torch.Tensor) -> torch.Tensor:
    """The stock model draws new latents at each call, and fails on one row. Fixed ones make actions repeatable."""
    model, latents, chosen = policy._model, _latents(policy.latent_dim).to(obs.device), []
    for block in [obs] if torch.compiler.is_compiling() else obs.split(32):  # an export takes any number of rows
        repeated = block.repeat_interleave(_CANDIDATES, 0)
        decoded = model.vae.decode_with_obs(latents.repeat(block.shape[0], 1), repeated)["reconstruction_action"]
        actions = model.compute_actor({"obs": repeated, "action": decoded})["action"]
        values = model.compute_critic({"obs": repeated, "action": actions})["q_value"][0]
        best, size = values.view(-1, _CANDIDATES, 1).argmax(1, keepdim=True), actions.shape[-1]
        chosen.append(actions.view(-1, _CANDIDATES, size).gather(1, best.expand(-1, 1, size))[:, 0])
    return torch.cat(chosen)


@cache
def _latents(size: int) -> torch.Tensor:
    return torch.randn(_CANDIDATES, size, generator=torch.Generator().manual_seed(0)).clamp(-0.5, 0.5)


#: By the method, not the class: a subclass that acts in its own way is asked through its eval mode.
_GREEDY: dict[Any, Callable[[Any, Any], Any]] = {
    BehaviourCloningPolicy._forward_eval: _head,
    DQNPolicy._forward_eval: _head,
    DDPGPolicy._forward_eval: _actor,
    TD3BCPolicy._forward_eval: _actor,
    IQLPolicy._forward_eval: _actor,
    SACPolicy._forward_eval: _squashed_mean,
    BCQPolicy._forward_eval: _best_candidate,
}


@torch.no_grad()
def sequence_actions(policy: Any, timesteps: torch.Tensor, obs: Any, actions: Any, returns: Any) -> torch.Tensor:
    """Decision Transformer's action at each step of (B, T) windows."""
    continuous = policy._cfg.model.continuous
    actions = actions if continuous else actions.reshape(timesteps.shape)
    timesteps = timesteps.clamp(max=policy._cfg.model.get("max_timestep", 4096) - 1)
    predicted = policy._model.forward(timesteps, obs, actions, returns.reshape(*timesteps.shape, 1))[1]
    return predicted if continuous else predicted.argmax(-1)


def is_sequence_model(policy: Any) -> bool:
    return isinstance(policy, DTPolicy)


class Actor:
    """Acts in a batch of episodes. Only Decision Transformer remembers anything between calls."""

    def __init__(self, policy: Any) -> None:
        if not can_act(policy):
            raise SettingError("The policy cannot act. Build it with enable_field=['learn', 'eval'].")
        self._policy, self._device = policy, device_of(policy)
        self._history: list[torch.Tensor] = []

    def __call__(self, obs: Tree, reward: torch.Tensor | None, target_return: float | None = None) -> torch.Tensor:
        """`reward` is what the last actions earned, in the units of training; None starts new episodes."""
        obs = map_tree(lambda values: values.to(self._device), obs)
        if is_sequence_model(self._policy):
            return self._continue(obs, reward, target_return).cpu()
        if reward is None:
            self._policy.eval_mode.reset()
        actions = greedy(self._policy, obs)
        if actions is None:
            raise SettingError(f"The eval mode of {type(self._policy).__name__} gives no 'action'.")
        return actions.cpu()

    def explore(
        self, obs: Tree, reward: torch.Tensor | None, noise: float | None, bounded: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Drawn actions, and their log probabilities."""
        obs = map_tree(lambda values: values.to(self._device), obs)
        choice = exploring(self._policy, obs, self(obs, reward).to(self._device), noise, bounded)
        actions = choice.sample()
        if self._history:
            self._history[2][:, -1] = actions
        return actions.cpu(), choice.log_prob(actions).cpu()

    def _continue(self, obs: torch.Tensor, reward: torch.Tensor | None, target: float | None) -> torch.Tensor:
        policy, count = self._policy, len(obs)
        continuous = policy._cfg.model.continuous
        unknown = obs.new_zeros(count, policy.act_dim) if continuous else obs.new_zeros(count, dtype=torch.long)
        if reward is None:
            wanted = obs.new_full((count,), (policy.rtg_target if target is None else target) / policy.rtg_scale)
            self._history = [part[:, None] for part in (obs.new_zeros(count, dtype=torch.long), obs, unknown, wanted)]
        else:
            if not self._history or len(self._history[0]) != count:
                raise SettingError("A reward continues the episodes of the last call. Start new ones without it.")
            timesteps, _, _, returns = self._history
            step = (timesteps[:, -1] + 1, obs, unknown, returns[:, -1] - reward.to(obs) / policy.rtg_scale)
            self._history = [
                torch.cat([past, now[:, None]], 1)[:, -policy.context_len :]
                for past, now in zip(self._history, step, strict=True)
            ]
        actions = sequence_actions(policy, *self._history)[:, -1]
        self._history[2][:, -1] = actions
        return actions
