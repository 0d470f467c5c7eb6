"""A ridge regression of each discrete action's reward on the features, for bandit logs.

The slopes that all actions share are free, and each action's own are shrunk. With infinite shrinkage only the actions'
intercepts differ, so the policy is the best constant action, adjusted for the features. On longer episodes it is
linear Q-learning.
"""

from typing import Any

import torch
from ding.utils import squeeze
from torch import Tensor, nn

from ding_ext.algorithms.adapter import Adapter
from ding_ext.algorithms.batches import BatchSpec, mask_forbidden, of_action
from ding_ext.algorithms.losses import with_total
from ding_ext.algorithms.registry import register_algorithm
from ding_ext.algorithms.ridge import Ridge, logits_of, shrunk
from ding_ext.algorithms.trend import Trend, with_time
from ding_ext.data.dataset.views import Batch
from ding_ext.protocols import Config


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
        """(B, actions)"""
        return self.shared(obs) + shrunk(self.own, obs, scale)

    def logits(self, obs: Tensor, scale: Any) -> Tensor:
        """Of the logging policy."""
        return logits_of(self.behaviour, obs, scale)


@register_algorithm("discrete_linear")
class DiscreteLinear(Ridge):
    networks = LinearModel
    actions = "discrete"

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
        values = self.averaged.q_table(obs, self._scale) - self._caution(self.logging_logits(obs), mask)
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
