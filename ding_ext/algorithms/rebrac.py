"""ReBRAC (Tarasov, Kurenkov, Nikulin and Kolesnikov, 2023): TD3+BC with layer norm, and a penalty in the target."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ding_ext.algorithms.adapter import Adapter
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.batches import BatchSpec
from ding_ext.algorithms.encoders import IMAGE_SETTINGS, MLPModel, encoded, features, with_encoder
from ding_ext.algorithms.losses import normalised_mean, with_total
from ding_ext.algorithms.networks import TwinCritic, mlp
from ding_ext.algorithms.registry import register_algorithm
from ding_ext.algorithms.schedules import Scheduled
from ding_ext.algorithms.settings import TARGET_RATE, TD_SETTINGS, LogInfo, Setting, learning_rate
from ding_ext.data.dataset.views import Batch
from ding_ext.protocols import Config
from ding_ext.settings import lookup
from ding_ext.tree import Tree

#: The default `actor_beta` of a log whose observations leave half or more of its actions' variance unexplained.
_LEAST_BETA = 0.03


def _actor_beta(log: LogInfo) -> float:
    """The critic knows only as much of other actions as the logger tried. So a departure is measured against the
    logger's own variance, as in a Gaussian log-likelihood.
    """
    share = min(max(log.unexplained_share(), _LEAST_BETA / 2), 0.5)
    return round(_LEAST_BETA / 2 / share, 2)


class ReBRACModel(MLPModel):
    def add_networks(self, obs_size: int, action_size: int, hidden_sizes: Sequence[int]) -> None:
        self.actor = nn.Sequential(*mlp(obs_size, *hidden_sizes, action_size), nn.Tanh())
        self.critic = TwinCritic(obs_size + action_size, *hidden_sizes, layer_norm=True)


@register_algorithm("rebrac")
class ReBRAC(Algorithm):
    networks = ReBRACModel
    batch_spec = BatchSpec(next_action=True)
    exploration_noise = 0.1
    settings = {
        "learn.actor_beta": Setting(
            _actor_beta,
            "the actor's penalty for leaving the logged action, beta 1: from 0.03 for varied actions, to 1",
            kind=float,
            at_least=0,
        ),
        "learn.critic_beta": Setting(
            0.01, "the target's penalty for leaving the next logged action, beta 2", at_least=0
        ),
        "learn.learning_rate_actor": learning_rate(1e-3, "the actor"),
        "learn.learning_rate_critic": learning_rate(1e-3, "the critics"),
        "learn.actor_update_freq": Setting(2, "updates between the actor's steps and the targets' moves", at_least=1),
        "learn.noise_sigma": Setting(0.2, "the standard deviation of the noise on the target's action", at_least=0),
        "learn.noise_clip": Setting(0.5, "the largest size of that noise", at_least=0),
        **TD_SETTINGS,
        # Value travels one step back in 1 / tau moves. At the paper's rate 30,000 updates see only 75 steps ahead.
        "learn.target_theta": replace(TARGET_RATE, default=0.02),
        "model.hidden_sizes": Setting([256, 256], "layer widths of the actor and of each critic"),
        **IMAGE_SETTINGS,
    }

    def set_up(self) -> None:
        learn, model = self.cfg.learn, self.model
        self.target_model = copy.deepcopy(model)
        self.optimizer_actor = torch.optim.Adam(model.actor.parameters(), learn.learning_rate_actor)
        self.optimizer_critic = torch.optim.Adam(with_encoder(model, model.critic), learn.learning_rate_critic)

    def critic_losses(self, batch: Batch) -> dict[str, Tensor]:
        learn = self.cfg.learn
        with torch.no_grad():
            action = self.target_model.actor(batch["next_obs"])
            noise = (torch.randn_like(action) * learn.noise_sigma).clamp(-learn.noise_clip, learn.noise_clip)
            action = (action + noise).clamp(-1, 1)
            next_value = torch.minimum(*self.target_model.critic(batch["next_obs"], action))
            if torch.is_tensor(learn.critic_beta) or learn.critic_beta:  # a tensor if it has a schedule
                penalty = (action - batch["next_action"]).square().sum(1) * batch["next_action_known"]
                next_value = next_value - learn.critic_beta * self.pull(penalty, batch)
            target = batch["reward"] + batch["discount"] * next_value
        first, second = self.model.critic(batch["obs"], batch["action"])
        errors = (first - target).square() + (second - target).square()
        metrics = {"critic_loss": self.mean(errors, batch), "q_value": torch.minimum(first, second).mean()}
        return {**metrics, **self.priorities([first, second], target)}

    def actor_loss(self, batch: Batch) -> Tensor:
        obs = batch["obs"].detach()  # an encoder learns from the critics alone
        action = self.model.actor(obs)
        value = torch.minimum(*self.model.critic(obs, action))
        penalty = self.pull((action - batch["action"]).square().sum(1), batch)
        return self.cfg.learn.actor_beta * self.mean(penalty, batch) - normalised_mean(value, batch)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        batch = encoded(self.model, batch)
        return with_total({**self.critic_losses(batch), "actor_loss": self.actor_loss(batch)})

    def update(self, batch: Batch) -> dict[str, Tensor]:
        batch = encoded(self.model, batch)
        metrics = self.critic_losses(batch)
        self.step(self.optimizer_critic, metrics["critic_loss"])
        if self.every(self.cfg.learn.actor_update_freq):
            metrics["actor_loss"] = self.actor_loss(batch)
            self.step(self.optimizer_actor, metrics["actor_loss"])
            self.follow(self.target_model, self.model, self.cfg.learn.target_theta)
        return with_total(metrics)

    def act(self, obs: Tree) -> Tensor:
        return self.model.actor(features(self.model, obs))

    def q_values(self, obs: Tree, action: Tensor) -> Tensor:
        return torch.stack(self.model.critic(features(self.model, obs), action))


class ReBRACAdapter(Adapter, of=ReBRAC):
    offline_defaults = {"steps": 30_000}
    # Its regularisation is weak to begin with, and with less its online returns swing.
    online_pull = 1.0

    def batch_spec_for(self, cfg: Config) -> BatchSpec:
        """`next_action` is needed only when `critic_beta` is not 0."""
        spec = self.algorithm_class.batch_spec
        beta = lookup(cfg, "learn.critic_beta")
        return replace(spec, next_action=False) if beta == 0 and not isinstance(beta, Scheduled) else spec


ReBRACPolicy = ReBRAC.policy_class
ReBRACPolicy.config["learn"]["actor_beta"] = _LEAST_BETA  # for a config that is made without a log
