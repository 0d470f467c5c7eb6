"""TD3+BC with a memory, for observations that leave something out, such as a velocity.

ding-ext train --import dizoo_examples.recurrent --policy recurrent --data LOG
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ding_ext import Algorithm, register_algorithm


class Networks(nn.Module):
    def __init__(self, obs_shape: int, action_shape: int, width: int) -> None:
        super().__init__()
        self.memory = nn.GRU(obs_shape, width, batch_first=True)
        self.actor = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, action_shape), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(width + action_shape, width), nn.ReLU(), nn.Linear(width, 1))


def value(critic: nn.Module, obs: Tensor, action: Tensor) -> Tensor:
    return critic(torch.cat([obs, action], -1)).squeeze(-1)


@register_algorithm("recurrent")
class Recurrent(Algorithm):
    networks = Networks
    batch_spec = Algorithm.BatchSpec(window=16)
    settings = {
        "learn.batch_size": Algorithm.Setting(32, "windows in an update", at_least=1),
        "learn.alpha": Algorithm.Setting(0.5, "the weight of the critic against that of the log", at_least=0),
        "learn.learning_rate": Algorithm.Setting(3e-3, "the learning rate of every network", at_least=0),
        "learn.discount_factor": Algorithm.Setting(0.95, "the discount, gamma", at_least=0, at_most=1),
        "model.width": Algorithm.Setting(64, "the size of the state, and of each layer", at_least=1),
    }

    def set_up(self) -> None:
        self.target_critic = copy.deepcopy(self.model.critic)
        self.optimizer = torch.optim.Adam(self.model.parameters(), self.cfg.learn.learning_rate)

    def initial_state(self, rows: int) -> Tensor:
        return torch.zeros(1, rows, self.cfg.model.width, device=self.device)

    def remember(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.memory(obs, state)

    def losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        batch = self.unrolled(batch)  # obs and next_obs are now the memory's outputs, (B, window, width)
        obs, next_obs = batch["obs"], batch["next_obs"]
        with torch.no_grad():
            target = batch["reward"] + batch["discount"] * value(self.target_critic, next_obs, self.act(next_obs))
        critic_loss = self.mean((self.q_values(obs.detach(), batch["action"]) - target).square(), batch)
        action = self.act(obs)
        own_value = value(self.target_critic, obs.detach(), action)
        gain = self.mean(own_value, batch) / self.mean(own_value.detach().abs(), batch)
        actor_loss = self.mean((action - batch["action"]).square(), batch) - self.cfg.learn.alpha * gain
        return {"critic_loss": critic_loss, "actor_loss": actor_loss, "total_loss": critic_loss + actor_loss}

    def update(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        losses = self.losses(batch)
        self.step(self.optimizer, losses["total_loss"], max_norm=1.0)
        self.follow(self.target_critic, self.model.critic, 0.05)
        return losses

    def act(self, obs: Tensor) -> Tensor:
        return self.model.actor(obs)

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return value(self.model.critic, obs, action)
