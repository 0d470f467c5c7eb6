"""Implicit Q-learning (Kostrikov, Nair and Levine, 2021) for discrete actions.

Among a few actions the advantage-weighted policy has a closed form: the log's policy times exp(beta * advantage). So
only the log's policy is fitted, and the greedy action is read off it and the critic.

A bandit log's rewards are mostly noise, which a network soon learns by heart. There the critic has a penalty on its
squared weights, under which a unit stays idle unless it explains more than noise would.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ding.utils import squeeze
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import softshrink

from ding_ext.algorithms.adapter import Adapter
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.batches import PULL, BatchSpec, mask_forbidden, of_action
from ding_ext.algorithms.budget import MARGIN, DiscreteBudget, budget_for
from ding_ext.algorithms.losses import with_total
from ding_ext.algorithms.networks import mlp, update_average
from ding_ext.algorithms.registry import register_algorithm
from ding_ext.algorithms.settings import TD_SETTINGS, LogInfo, Setting, learning_rate
from ding_ext.algorithms.trend import TIME_KNOTS, Trend, with_time
from ding_ext.data.dataset.views import Batch
from ding_ext.protocols import Config

#: In standardised rewards: what an action loses for each factor of e by which it is rarer than `least_share`.
_RARE_ACTION_PENALTY = 10.0
#: The trend's few weights have further to go than a network's.
_TREND_GAIN = 4.0
#: Weights this small are not penalised. Idle ones would otherwise become denormal numbers, which are slow.
_FREE_WEIGHT = 1e-3


def _noise_level(log: LogInfo) -> float:
    """About the largest correlation that a hidden unit can have by chance with the errors of a bandit log's critic."""
    return round(0.18 * math.sqrt(np.prod(log.obs_shape) / len(log.returns)), 6) if log.bandit else 0.0


class DiscreteIQLModel(nn.Module):
    def __init__(
        self,
        obs_shape: Any,
        action_shape: Any,
        hidden_sizes: Sequence[int],
        layer_norm: bool = True,
        time_knots: int = 0,
    ) -> None:
        super().__init__()
        obs_size, actions = squeeze(obs_shape), squeeze(action_shape)
        # Layer norm bounds its values in states far from the log, which online steps reach (Ball and others, 2023).
        self.critic = mlp(obs_size, *hidden_sizes, 1 + actions, layer_norm=layer_norm)
        self.value = mlp(obs_size, *hidden_sizes, 1)
        self.behaviour = mlp(obs_size, *hidden_sizes, actions)
        self.trend = Trend(time_knots, _TREND_GAIN)
        for parameter in self.critic[-1].parameters():
            nn.init.zeros_(parameter)

    def q_table(self, obs: Tensor) -> Tensor:
        """(B, actions): a state's value plus each action's own part, so that a rare action starts level."""
        outputs = self.critic(obs)
        return outputs[:, :1] + outputs[:, 1:]


@register_algorithm("discrete_iql")
class DiscreteIQL(Algorithm):
    networks = DiscreteIQLModel
    actions = "discrete"
    # Its own distribution is all but greedy, and never tries what the log has left out.
    exploration_noise = 0.1
    settings = {
        "learn.expectile": Setting(0.9, "0.5 values the log's policy; nearer 1, its best actions", above=0, below=1),
        "learn.inverse_temperature": Setting(100.0, "lower stays nearer the log's policy, beta", above=0),
        "learn.least_share": Setting(
            0.01, "avoid actions that the log takes less than this often, against its usual one", above=0, at_most=1
        ),
        "learn.learning_rate": learning_rate(1e-3, "every network"),
        "learn.weight_decay": Setting(0.1, "AdamW's weight decay, against fitting noise", at_least=0),
        "learn.shrinkage": Setting(
            _noise_level,
            "the penalty on the critic's squared weights: for a bandit log 0.18 √(inputs / rows), and otherwise 0",
            kind=float,
            at_least=0,
        ),
        **TD_SETTINGS,
        "learn.average_rate": Setting(0.002, "how far the averaged weights, which act, move", above=0, at_most=1),
        "model.hidden_sizes": Setting([128, 128], "layer widths of each network"),
        "model.layer_norm": Setting(
            lambda log: not log.bandit, "in the critic; not for a bandit log, as it undoes the shrinkage", kind=bool
        ),
        "model.time_knots": TIME_KNOTS,
        **MARGIN,
    }

    def set_up(self) -> None:
        learn = self.cfg.learn
        self.target_model, self.averaged = copy.deepcopy(self.model), copy.deepcopy(self.model)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), learn.learning_rate, weight_decay=learn.weight_decay
        )
        # Among the weights, so that a run which starts from these does not take the average for a new one.
        self.age = nn.ParameterList([nn.Parameter(torch.zeros((), device=self.device), requires_grad=False)])
        #: The share of the penalty for rare actions that the last batch asked for.
        self.caution = nn.ParameterList([nn.Parameter(torch.ones((), device=self.device), requires_grad=False)])
        self.budget = budget_for(self.cfg, DiscreteBudget, self.device)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        model = self.model
        expectile = self.cfg.learn.expectile
        obs, action = batch["obs"], batch["action"]
        with torch.no_grad():
            logged_value = of_action(self.target_model.q_table(obs), action)
            next_value = model.value(batch["next_obs"]).squeeze(1)
            if PULL in batch:  # online any action can be tried, so the target moves towards double Q-learning's
                choice = mask_forbidden(model.q_table(batch["next_obs"]), batch, at_next_obs=True).argmax(1)
                best = of_action(self.target_model.q_table(batch["next_obs"]), choice)
                next_value = best + self.pull(next_value - best, batch)
        target = model.trend.removed(batch) + batch["discount"] * next_value
        advantage = logged_value - model.value(obs).squeeze(1)
        value = of_action(model.q_table(obs), action)
        by_row = {
            "value_loss": torch.where(advantage > 0, expectile, 1 - expectile) * advantage.square(),
            "critic_loss": (value - target).square(),
            "behaviour_loss": -of_action(mask_forbidden(model.behaviour(obs), batch).log_softmax(1), action),
        }
        losses = {name: self.mean(loss, batch) for name, loss in by_row.items()}
        return with_total({**losses, "q_value": logged_value.mean(), **self.priorities(value, target)})

    def _penalty(self, critic_loss: Tensor, batch: Batch) -> Tensor:
        """It scales with the errors, as in the square-root lasso, so a log with little noise is shrunk little."""
        error = (critic_loss.detach() * self.mean(torch.ones_like(batch["reward"]), batch)).sqrt()
        weights = (layer.weight for layer in self.model.critic.modules() if isinstance(layer, nn.Linear))
        return self.cfg.learn.shrinkage * error * sum(softshrink(each, _FREE_WEIGHT).square().sum() for each in weights)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        shrinkage, loss = self.cfg.learn.get("shrinkage", 0), losses["total_loss"]
        if torch.is_tensor(shrinkage) or shrinkage:  # a setting that follows a schedule is a tensor
            loss = loss + self._penalty(losses["critic_loss"], batch)
        self.step(self.optimizer, loss)
        self.follow(self.target_model.critic, self.model.critic, self.cfg.learn.target_theta)
        update_average(self.averaged, self.model, self.age[0], self.cfg.learn.average_rate)
        self.caution[0].copy_(self.pull(torch.ones_like(batch["reward"]), batch).amax())
        return losses

    def action_values(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        """Each action's value, less a penalty that grows as the log takes it less often, and fades online."""
        learn = self.cfg.learn
        logits = self.logging_logits(obs)
        usual = logits if mask is None else logits.masked_fill(~mask, -math.inf)
        rarity = (usual.amax(1, keepdim=True) - logits).clamp(min=0)
        excess_rarity = (rarity + math.log(learn.least_share)).clamp(min=0)
        penalty = rarity / learn.inverse_temperature + _RARE_ACTION_PENALTY * excess_rarity
        values = self.averaged.q_table(obs) - self.caution[0] * penalty
        return values if self.budget is None else values - self.budget.charges(obs)

    def logging_logits(self, obs: Tensor) -> Tensor:
        return self.averaged.behaviour(obs)

    def act(self, obs: Tensor) -> Tensor:
        return self.action_values(obs).argmax(1)

    def distribution(self, obs: Tensor) -> Categorical:
        return Categorical(logits=self.cfg.learn.inverse_temperature * self.action_values(obs), validate_args=False)

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return of_action(self.averaged.q_table(obs), action)


class DiscreteIQLAdapter(Adapter, of=DiscreteIQL):
    reward_scaling = "standardise"

    def batch_spec_for(self, cfg: Config) -> BatchSpec:
        return with_time(super().batch_spec_for(cfg), cfg)


DiscreteIQLPolicy = DiscreteIQL.policy_class
