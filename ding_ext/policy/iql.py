"""Implicit Q-learning (Kostrikov, Nair and Levine, 2021), which DI-engine 0.5.3 lacks."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from ding.model import model_wrap
from ding.policy import Policy
from ding.torch_utils import to_device
from ding.utils import MODEL_REGISTRY, POLICY_REGISTRY, squeeze
from ding.utils.data import default_collate, default_decollate
from torch import nn

from ding_ext.errors import DataError
from ding_ext.policy.batches import as_dict, one_step_reward, require_columns


def _mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for inputs, outputs in pairwise(sizes) for layer in (nn.Linear(inputs, outputs), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class TwinCritic(nn.Module):
    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.first, self.second = _mlp(*sizes, 1), _mlp(*sizes, 1)

    def forward(self, obs: torch.Tensor, action: torch.Tensor) -> list[torch.Tensor]:
        inputs = torch.cat([obs, action], dim=1)
        return [self.first(inputs).squeeze(1), self.second(inputs).squeeze(1)]


@MODEL_REGISTRY.register("iql")
class IQLModel(nn.Module):
    """A Gaussian actor with a squashed mean and one spread for all states, twin critics and a state value."""

    def __init__(self, obs_shape: Any, action_shape: Any, hidden_sizes: Sequence[int] = (256, 256)) -> None:
        super().__init__()
        obs_size, action_size = squeeze(obs_shape), squeeze(action_shape)
        self.actor = _mlp(obs_size, *hidden_sizes, action_size)
        self.log_std = nn.Parameter(torch.zeros(action_size))
        self.critic = TwinCritic(obs_size + action_size, *hidden_sizes)
        self.value = _mlp(obs_size, *hidden_sizes, 1)

    def forward(self, inputs: Any, mode: str) -> dict[str, Any]:
        return getattr(self, mode)(inputs)

    def compute_actor(self, obs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"action": self.actor(obs).tanh(), "log_std": self.log_std.clamp(-5, 2)}

    def compute_critic(self, inputs: dict[str, torch.Tensor]) -> dict[str, list[torch.Tensor]]:
        return {"q_value": self.critic(inputs["obs"], inputs["action"])}

    def compute_value(self, obs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"value": self.value(obs).squeeze(1)}


@POLICY_REGISTRY.register("iql")
class IQLPolicy(Policy):
    """For continuous actions in [-1, 1]. The three losses are taken at the same weights, and stepped together."""

    config = dict(
        type="iql",
        nstep=1,
        model=dict(hidden_sizes=[256, 256]),
        learn=dict(
            batch_size=256,
            learning_rate_actor=3e-4,
            learning_rate_critic=3e-4,
            discount_factor=0.99,
            target_theta=0.005,
            # tau in the paper: 0.5 evaluates the logging policy, and nearer 1 approaches the best logged action.
            expectile=0.7,
            # beta in the paper: 0 clones the log, and larger values follow the advantage.
            inverse_temperature=3.0,
            max_weight=100.0,
            # The actor's learning rate falls along a cosine over this many updates; None keeps it level.
            actor_decay_steps=None,
        ),
    )

    def default_model(self) -> tuple[str, list[str]]:
        return "iql", [__name__]

    def _init_learn(self) -> None:
        learn, model = self._cfg.learn, self._model
        self._gamma = learn.discount_factor
        critics = [*model.critic.parameters(), *model.value.parameters()]
        actor = [parameter for parameter in model.parameters() if all(parameter is not other for other in critics)]
        self._optimizer = torch.optim.Adam(
            [{"params": actor, "lr": learn.learning_rate_actor}, {"params": critics, "lr": learn.learning_rate_critic}]
        )
        self._learn_model = model_wrap(model, wrapper_name="base")
        self._target_critic = model_wrap(
            copy.deepcopy(model.critic),
            wrapper_name="target",
            update_type="momentum",
            update_kwargs={"theta": learn.target_theta},
        )
        self._forward_learn_cnt = 0

    def _forward_learn(self, data: Any) -> dict[str, Any]:
        learn, model = self._cfg.learn, self._model
        batch = to_device(as_dict(data), self._device) if self._cuda else as_dict(data)
        require_columns(self, batch)
        if not batch["action"].is_floating_point():
            raise DataError(
                "IQL needs continuous actions, but the data's are discrete. Those suit DiscreteCQL, BC and DT."
            )
        obs, action = batch["obs"], batch["action"].reshape(len(batch["obs"]), -1)
        discount = batch.get("value_gamma", self._gamma ** batch["reward"][0].numel())
        model.train()
        with torch.no_grad():
            logged_value = torch.min(*self._target_critic.forward(obs, action))
            future = (1 - batch["done"].float().reshape(-1)) * model.compute_value(batch["next_obs"])["value"]
            target = one_step_reward(batch["reward"], self._gamma) + discount * future

        advantage = logged_value - model.compute_value(obs)["value"]
        value_loss = (torch.where(advantage > 0, learn.expectile, 1 - learn.expectile) * advantage.square()).mean()

        first, second = model.compute_critic({"obs": obs, "action": action})["q_value"]
        critic_loss = nn.functional.mse_loss(first, target) + nn.functional.mse_loss(second, target)

        actor = model.compute_actor(obs)
        distance = (action - actor["action"]) * (-actor["log_std"]).exp()
        surprise = (0.5 * distance.square() + actor["log_std"] + 0.5 * math.log(2 * math.pi)).sum(1)
        weight = (learn.inverse_temperature * advantage.detach()).exp().clamp(max=learn.max_weight)
        actor_loss = (weight * surprise).mean()

        if learn.actor_decay_steps:
            done = min(self._forward_learn_cnt / learn.actor_decay_steps, 1)
            self._optimizer.param_groups[0]["lr"] = learn.learning_rate_actor * (1 + math.cos(math.pi * done)) / 2
        total_loss = value_loss + critic_loss + actor_loss
        self._optimizer.zero_grad()
        total_loss.backward()
        if self._cfg.multi_gpu:
            self.sync_gradients(model)
        self._optimizer.step()
        self._target_critic.update(model.critic.state_dict())
        self._forward_learn_cnt += 1
        return {
            "total_loss": total_loss.item(),
            "critic_loss": critic_loss.item(),
            "value_loss": value_loss.item(),
            "actor_loss": actor_loss.item(),
            "q_value": logged_value.mean().item(),
        }

    def _monitor_vars_learn(self) -> list[str]:
        return ["total_loss", "critic_loss", "value_loss", "actor_loss", "q_value"]

    def _state_dict_learn(self) -> dict[str, Any]:
        target = self._target_critic.state_dict()
        return {**super()._state_dict_learn(), "target_critic": target, "updates": self._forward_learn_cnt}

    def _load_state_dict_learn(self, state_dict: dict[str, Any]) -> None:
        super()._load_state_dict_learn(state_dict)
        self._target_critic.load_state_dict(state_dict["target_critic"])
        self._forward_learn_cnt = state_dict["updates"]

    def _init_eval(self) -> None:
        self._eval_model = model_wrap(self._model, wrapper_name="base")

    @torch.no_grad()
    def _forward_eval(self, data: dict[int, torch.Tensor]) -> dict[int, Any]:
        self._eval_model.eval()
        obs = default_collate(list(data.values()), cat_1dim=False).to(self._device)
        actions = self._eval_model.forward(obs, mode="compute_actor")["action"].cpu()
        return dict(zip(data, default_decollate({"action": actions}), strict=True))

    def _init_collect(self) -> None:
        """There is nothing to set up, but DI-engine enables this mode by default."""

    def _forward_collect(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("IQL is an offline policy, and does not collect.")

    _process_transition = _get_train_sample = _forward_collect
