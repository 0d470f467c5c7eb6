"""Flow Q-learning (Park, Li and Levine, 2025).

A flow clones the log. The policy is a second network, which maps the same noise to an action in one step: it
maximises Q, and stays near the flow's action.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ding_ext.algorithms.encoders import IMAGE_SETTINGS, MLPModel, encoded, features, with_encoder
from ding_ext.algorithms.flows import FLOW_STEPS, Flow, FromNoise, FromNoiseAdapter
from ding_ext.algorithms.losses import normalised_mean, with_total
from ding_ext.algorithms.networks import TwinCritic, mlp
from ding_ext.algorithms.registry import register_algorithm
from ding_ext.algorithms.settings import TARGET_RATE, TD_SETTINGS, Setting, learning_rate
from ding_ext.data.dataset.views import Batch
from ding_ext.tree import Tree


class FQLModel(MLPModel):
    def add_networks(self, obs_size: int, action_size: int, hidden_sizes: Sequence[int]) -> None:
        self.flow = Flow(obs_size, action_size, hidden_sizes[0], max(len(hidden_sizes) // 2, 1))
        self.actor = mlp(obs_size + action_size, *hidden_sizes, action_size)
        self.critic = TwinCritic(obs_size + action_size, *hidden_sizes, layer_norm=True)

    def one_step(self, obs: Tensor, noise: Tensor) -> Tensor:
        return self.actor(torch.cat([obs, noise], 1))


@register_algorithm("fql")
class FQL(FromNoise):
    networks = FQLModel
    exploration_noise = 0.05
    settings = {
        "learn.alpha": Setting(0.3, "the penalty for leaving the flow's action, against a normalised Q", at_least=0),
        "learn.q_agg": Setting("mean", "how the target joins the two critics' values", kind=("mean", "min")),
        "learn.learning_rate": learning_rate(1e-3, "every network"),
        "learn.flow_steps": FLOW_STEPS,
        **TD_SETTINGS,
        "learn.target_theta": replace(TARGET_RATE, default=0.01),
        "model.hidden_sizes": Setting([256, 256], "layer widths of each network; the paper has four of 512"),
        **IMAGE_SETTINGS,
    }

    def set_up(self) -> None:
        model, rate = self.model, self.cfg.learn.learning_rate
        self.target_critic = copy.deepcopy(model.critic)
        self.optimizer = torch.optim.Adam(with_encoder(model, model.critic, model.flow), rate)
        self.optimizer_actor = torch.optim.Adam(model.actor.parameters(), rate)

    def critic_and_flow_losses(self, batch: Batch) -> dict[str, Tensor]:
        model, obs, action = self.model, batch["obs"], batch["action"]
        with torch.no_grad():
            following = model.one_step(batch["next_obs"], torch.randn_like(action)).clamp(-1, 1)
            first, second = self.target_critic(batch["next_obs"], following)
            next_value = torch.minimum(first, second) if self.cfg.learn.q_agg == "min" else (first + second) / 2
            target = batch["reward"] + batch["discount"] * next_value
        first, second = model.critic(obs, action)
        return {
            "critic_loss": self.mean((first - target).square() + (second - target).square(), batch),
            "flow_loss": self.mean(model.flow.errors(obs, action), batch),
            "q_value": first.mean(),
            **self.priorities([first, second], target),
        }

    def actor_loss(self, batch: Batch) -> Tensor:
        model = self.model
        obs = batch["obs"].detach()  # an encoder learns from the critics and the flow alone
        noise = torch.randn_like(batch["action"])
        with torch.no_grad():
            cloned = model.flow.sample(obs, noise, self.cfg.learn.flow_steps)
        action = model.one_step(obs, noise)
        first, second = model.critic(obs, action.clamp(-1, 1))
        distance = self.mean(self.pull((action - cloned).square(), batch), batch)
        return self.cfg.learn.alpha * distance - normalised_mean((first + second) / 2, batch)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        batch = encoded(self.model, batch)
        return with_total({**self.critic_and_flow_losses(batch), "actor_loss": self.actor_loss(batch)})

    def update(self, batch: Batch) -> dict[str, Tensor]:
        batch = encoded(self.model, batch)
        metrics = self.critic_and_flow_losses(batch)
        self.step(self.optimizer, metrics["critic_loss"] + metrics["flow_loss"])
        metrics["actor_loss"] = self.actor_loss(batch)
        self.step(self.optimizer_actor, metrics["actor_loss"])
        self.follow(self.target_critic, self.model.critic, self.cfg.learn.target_theta)
        return with_total(metrics)

    def q_values(self, obs: Tree, action: Tensor) -> Tensor:
        return torch.stack(self.model.critic(features(self.model, obs), action))

    def act_with_noise(self, obs: Tree, noise: Tensor) -> Tensor:
        return self.model.one_step(features(self.model, obs), noise).clamp(-1, 1)


class FQLAdapter(FromNoiseAdapter, of=FQL):
    offline_defaults = {"steps": 30_000}


FQLPolicy = FQL.policy_class
