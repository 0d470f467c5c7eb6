"""AWAC (Nair, Gupta, Dalal and Levine, 2020): an actor that clones the logged actions which its critic prefers.

ding-ext train --import dizoo_examples.awac --policy awac --data LOG
"""

import copy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from ding_ext import Algorithm, register_algorithm


def mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Networks(nn.Module):
    def __init__(self, obs_shape: int, action_shape: int, hidden_sizes: list[int]) -> None:
        super().__init__()
        self.actor = mlp(obs_shape, *hidden_sizes, action_shape)
        self.log_std = nn.Parameter(torch.zeros(action_shape))
        self.critics = nn.ModuleList(mlp(obs_shape + action_shape, *hidden_sizes, 1) for _ in range(2))


def values(critics: nn.ModuleList, obs: Tensor, action: Tensor) -> Tensor:
    """(2, B)"""
    inputs = torch.cat([obs, action], 1)
    return torch.stack([critic(inputs).squeeze(1) for critic in critics])


@register_algorithm("awac")
class AWAC(Algorithm):
    networks = Networks
    replay = True
    settings = {
        "learn.temperature": Algorithm.Setting(1.0, "lower follows the advantage more, lambda", above=0),
        "learn.max_weight": Algorithm.Setting(100.0, "the largest weight of a row in the actor's loss", above=0),
        "learn.learning_rate": Algorithm.Setting(3e-4, "the learning rate of every network", at_least=0),
        "learn.discount_factor": Algorithm.Setting(0.99, "the discount, gamma", at_least=0, at_most=1),
        "learn.target_theta": Algorithm.Setting(0.005, "how far the target critics move, tau", at_least=0, at_most=1),
        "model.hidden_sizes": Algorithm.Setting([256, 256], "layer widths of each network"),
    }

    def set_up(self) -> None:
        self.target_critics = copy.deepcopy(self.model.critics)
        self.optimizer = torch.optim.Adam(self.model.parameters(), self.cfg.learn.learning_rate)

    def losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        obs, action, next_obs, learn = batch["obs"], batch["action"], batch["next_obs"], self.cfg.learn
        logged, policy = self.q_values(obs, action), self.distribution(obs)
        with torch.no_grad():
            next_action = self.distribution(next_obs).rsample().clamp(-1, 1)
            target = batch["reward"] + batch["discount"] * values(self.target_critics, next_obs, next_action).amin(0)
            advantage = logged.amin(0) - self.q_values(obs, policy.rsample().clamp(-1, 1)).amin(0)
            weight = (advantage / learn.temperature).exp().clamp(max=learn.max_weight)
        critic_loss = self.mean((logged - target).square().sum(0), batch)
        actor_loss = self.mean(-weight * policy.log_prob(action).sum(1), batch)
        losses = {"critic_loss": critic_loss, "actor_loss": actor_loss, "total_loss": critic_loss + actor_loss}
        return {**losses, **self.priorities(logged, target)}

    def update(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        losses = self.losses(batch)
        self.step(self.optimizer, losses["total_loss"])
        self.follow(self.target_critics, self.model.critics, self.cfg.learn.target_theta)
        return losses

    def act(self, obs: Tensor) -> Tensor:
        return self.model.actor(obs).tanh()

    def distribution(self, obs: Tensor) -> Normal:
        # Checking the arguments would read their values, and the update could then not be replayed.
        return Normal(self.act(obs), self.model.log_std.clamp(-5, 2).exp(), validate_args=False)

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return values(self.model.critics, obs, action)
