"""A ridge regression of each discrete action's reward on the features, for bandit logs.

The slopes that all actions share are free, and each action's own are shrunk. With infinite shrinkage only the actions'
intercepts differ, so the policy is the best constant action, adjusted for the features. On longer episodes it is
linear Q-learning.
"""

import math
from typing import Any

import torch
from ding.utils import squeeze
from torch import Tensor, nn
from torch.nn.functional import linear

from ding_ext.algorithms.adapter import Adapter
from ding_ext.algorithms.batches import BatchSpec, mask_forbidden, of_action
from ding_ext.algorithms.losses import with_total
from ding_ext.algorithms.registry import register_algorithm
from ding_ext.algorithms.ridge import Ridge
from ding_ext.algorithms.settings import Setting
from ding_ext.algorithms.trend import Trend, with_time
from ding_ext.data.dataset.views import Batch
from ding_ext.protocols import Config

#: An action counts as logged at least this log of a share of the time, which keeps its penalty finite.
_LEAST_LOG_SHARE = -30.0
#: A rare action's logit has much further to go than any standardised value.
_LOGIT_GAIN = 8.0


class LinearModel(nn.Module):
    def __init__(self, obs_shape: Any, action_shape: Any, time_knots: int = 0) -> None:
        super().__init__()
        obs_size, actions = squeeze(obs_shape), squeeze(action_shape)
        self.shared = nn.Linear(obs_size, 1)
        self.own = nn.Linear(obs_size, actions)
        self.behaviour = nn.Linear(obs_size, actions)
        self.trend = Trend(time_knots)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def q_table(self, obs: Tensor, scale: Any) -> Tensor:
        """(B, actions). Each action's own slopes are stored divided by `scale`."""
        return self.shared(obs) + linear(obs, scale * self.own.weight, self.own.bias)

    def logits(self, obs: Tensor, scale: Any) -> Tensor:
        """Of the logging policy."""
        return _LOGIT_GAIN * linear(obs, scale * self.behaviour.weight, self.behaviour.bias)


@register_algorithm("discrete_linear")
class DiscreteLinear(Ridge):
    networks = LinearModel
    actions = "discrete"
    settings = {
        **Ridge.settings,
        "learn.caution": Setting(1.0, "standard errors taken off each action's value", at_least=0),
    }

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        model, scale = self.model, self._scale
        obs, action = batch["obs"], batch["action"]
        with torch.no_grad():
            later = mask_forbidden(self.averaged.q_table(batch["next_obs"], scale), batch, at_next_obs=True).amax(1)
        target = model.trend.removed(batch) + batch["discount"] * later
        value = of_action(model.q_table(obs, scale), action)
        penalty = (1 - scale**2) * model.own.weight.square().sum()
        by_row = {
            "critic_loss": (value - target).square() + penalty,
            "behaviour_loss": -of_action(mask_forbidden(model.logits(obs, scale), batch).log_softmax(1), action),
        }
        losses = {name: self.mean(loss, batch) for name, loss in by_row.items()}
        return with_total({**losses, "q_value": value.detach().mean(), **self.priorities(value, target)})

    def action_values(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        """Each action's value, less the error of a mean over as many rows as take it in states like this."""
        logits = self.logging_logits(obs)
        logits = logits if mask is None else logits.masked_fill(~mask, -math.inf)
        errors = (-logits.log_softmax(1).clamp(min=_LEAST_LOG_SHARE) / 2).exp() / self._rows**0.5
        values = self.averaged.q_table(obs, self._scale) - self.cfg.learn.caution * errors
        return values if self.budget is None else values - self.budget.charges(obs)

    def logging_logits(self, obs: Tensor) -> Tensor:
        return self.averaged.logits(obs, self._scale)

    def act(self, obs: Tensor) -> Tensor:
        return self.action_values(obs).argmax(1)

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return of_action(self.averaged.q_table(obs, self._scale), action)


class DiscreteLinearAdapter(Adapter, of=DiscreteLinear):
    reward_scaling = "standardise"
    offline_defaults = {"steps": 500}

    def batch_spec_for(self, cfg: Config) -> BatchSpec:
        return with_time(super().batch_spec_for(cfg), cfg)
