"""Implicit Q-learning (Kostrikov, Nair and Levine, 2021), which DI-engine 0.5.3 lacks."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from ding_ext.algorithms.adapter import Adapter
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.distributions import MixedPolicy
from ding_ext.algorithms.encoders import IMAGE_SETTINGS, MLPModel, encoded, features
from ding_ext.algorithms.losses import with_total
from ding_ext.algorithms.networks import TwinCritic, mlp
from ding_ext.algorithms.policy import DeclaredPolicy
from ding_ext.algorithms.registry import default_config, describes
from ding_ext.algorithms.settings import TD_SETTINGS, LogInfo, Setting, batch_size, learning_rate
from ding_ext.data.dataset.views import Batch
from ding_ext.models.mixed import MixedActor
from ding_ext.spec.spec import MASK
from ding_ext.tree import Tree

#: This share of the rewards' mean counts as spread, so that the advantages of constant rewards are not blown up.
_SHARE_OF_MEAN = 0.2


def _advantage_scale(log: LogInfo) -> float:
    """Rewards are divided by their root mean square. Advantages follow their spread, which may be far smaller."""
    mean, std = log.reward_moments or (0.0, 0.0)
    return round(math.hypot(std, mean) / math.hypot(std, _SHARE_OF_MEAN * mean), 1) if mean else 1.0


class IQLModel(MLPModel):
    """A Gaussian actor with a squashed mean and one deviation for all states, twin critics and a state value."""

    def add_networks(self, obs_size: int, action_size: int, hidden_sizes: Sequence[int]) -> None:
        self.actor: nn.Module
        if self.label_counts:
            self.actor = MixedActor(obs_size, hidden_sizes, self.label_counts, action_size)
        else:
            self.actor = mlp(obs_size, *hidden_sizes, action_size)
            self.log_std = nn.Parameter(torch.zeros(action_size))
        self.critic = TwinCritic(obs_size + action_size, *hidden_sizes)
        self.value = mlp(obs_size, *hidden_sizes, 1)

    def forward(self, inputs: Any, mode: str) -> dict[str, Any]:
        return getattr(self, mode)(inputs)

    def compute_actor(self, obs: Tensor) -> dict[str, Tensor]:
        if self.label_counts:
            return {"action": self.actor(obs)[0]}
        return {"action": self.actor(obs).tanh(), "log_std": self.log_std.clamp(-5, 2)}

    def compute_critic(self, inputs: dict[str, Tensor]) -> dict[str, list[Tensor]]:
        return {"q_value": self.critic(inputs["obs"], inputs["action"])}

    def compute_value(self, obs: Tensor) -> dict[str, Tensor]:
        return {"value": self.value(obs).squeeze(1)}


class IQLPolicy(DeclaredPolicy):
    """For continuous actions in [-1, 1], or mixed ones."""

    def _monitor_vars_learn(self) -> list[str]:
        return ["total_loss", "critic_loss", "value_loss", "actor_loss", "q_value"]


@describes(IQLPolicy, "iql")
class IQL(Algorithm):
    """The three losses are taken at the same weights, and stepped together."""

    networks = IQLModel
    settings = {
        "learn.batch_size": batch_size(256),
        "learn.expectile": Setting(0.7, "0.5 values the log's policy; nearer 1, its best actions", above=0, below=1),
        "learn.inverse_temperature": Setting(3.0, "0 clones the log; more follows the advantage", at_least=0),
        "learn.advantage_scale": Setting(
            _advantage_scale,
            "multiplies advantages: the rewards' size over their spread, from 1 to 5",
            kind=float,
            above=0,
        ),
        "learn.max_weight": Setting(100.0, "the largest weight of a row in the actor's loss", above=0),
        "learn.learning_rate_actor": learning_rate(3e-4, "the actor"),
        "learn.learning_rate_critic": learning_rate(3e-4, "the critics and the state value"),
        "learn.actor_decay_steps": Setting(
            None, "updates over which the actor's rate falls to 0", kind=int, at_least=0
        ),
        **TD_SETTINGS,
        "model.hidden_sizes": Setting([256, 256], "layer widths of each network"),
        **IMAGE_SETTINGS,
    }

    def set_up(self) -> None:
        learn, model = self.cfg.learn, self.model
        critics = [*model.critic.parameters(), *model.value.parameters()]
        actor = [parameter for parameter in model.parameters() if all(parameter is not other for other in critics)]
        self.optimizer = torch.optim.Adam(
            [{"params": actor, "lr": learn.learning_rate_actor}, {"params": critics, "lr": learn.learning_rate_critic}]
        )
        self.target_critic = copy.deepcopy(model.critic)

    def schedule(self) -> None:
        learn = self.cfg.learn
        if learn.actor_decay_steps:
            done = min(self.updates / learn.actor_decay_steps, 1)
            self.optimizer.param_groups[0]["lr"] = learn.learning_rate_actor * (1 + math.cos(math.pi * done)) / 2

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        learn, model = self.cfg.learn, self.model
        batch = encoded(model, batch)
        obs, action = batch["obs"], batch["action"].flatten(1)
        with torch.no_grad():
            logged_value = torch.minimum(*self.target_critic(obs, action))
            target = batch["reward"] + batch["discount"] * model.compute_value(batch["next_obs"])["value"]

        advantage = logged_value - model.compute_value(obs)["value"]
        value_loss = torch.where(advantage > 0, learn.expectile, 1 - learn.expectile) * advantage.square()

        first, second = model.compute_critic({"obs": obs, "action": action})["q_value"]
        critic_loss = (first - target).square() + (second - target).square()

        log_likelihood = self._log_likelihood(obs, action, batch.get(MASK))
        sharpness = learn.inverse_temperature * learn.get("advantage_scale", 1.0)
        actor_loss = -(sharpness * advantage.detach()).exp().clamp(max=learn.max_weight) * log_likelihood

        by_row = {"value_loss": value_loss, "critic_loss": critic_loss, "actor_loss": actor_loss}
        losses = {name: self.mean(loss, batch) for name, loss in by_row.items()}
        return with_total({**losses, "q_value": logged_value.mean(), **self.priorities([first, second], target)})

    def _log_likelihood(self, obs: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
        if self.cfg.model.get("label_counts"):
            return self.model.actor.log_likelihood(obs, action, mask)
        actor = self.model.compute_actor(obs)
        distance = (action - actor["action"]) * (-actor["log_std"]).exp()
        return -(distance.square() / 2 + actor["log_std"] + math.log(2 * math.pi) / 2).sum(1)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        self.step(self.optimizer, losses["total_loss"])
        self.follow(self.target_critic, self.model.critic, self.cfg.learn.target_theta)
        return losses

    def act(self, obs: Tree) -> Tensor:
        return self.model.forward(features(self.model, obs), mode="compute_actor")["action"]

    def distribution(self, obs: Tree) -> Normal:
        actor = self.model.compute_actor(features(self.model, obs))
        return Normal(actor["action"], actor["log_std"].exp())

    def q_values(self, obs: Tree, action: Tensor) -> Tensor:
        values = self.model.compute_critic({"obs": features(self.model, obs), "action": action.flatten(1)})["q_value"]
        return torch.stack(list(values))


class IQLAdapter(Adapter, of=IQL):
    anneals_regularisation = False
    takes_mixed = True

    def mixed_policy(self, obs: Tree, mask: Tensor | None) -> MixedPolicy:
        return MixedPolicy(self.model.actor, features(self.model, obs), mask)


IQLPolicy.config = {**default_config(IQL), "type": "iql"}
