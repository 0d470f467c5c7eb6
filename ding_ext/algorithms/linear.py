"""A ridge regression of the reward on the features and a continuous action, for bandit logs.

The reward is a parabola in how far each number of the action lies from the logger's usual one. Its slope is linear in
the features, and is shrunk. With infinite shrinkage the policy is the best constant action, adjusted for the features.
"""

from typing import Any

import torch
from ding.utils import squeeze
from torch import Tensor, nn
from torch.nn.functional import linear

from ding_ext.algorithms.adapter import Adapter
from ding_ext.algorithms.batches import BatchSpec
from ding_ext.algorithms.losses import with_total
from ding_ext.algorithms.registry import register_algorithm
from ding_ext.algorithms.ridge import Ridge
from ding_ext.algorithms.settings import Setting
from ding_ext.algorithms.trend import Trend, with_time
from ding_ext.data.dataset.views import Batch
from ding_ext.protocols import Config

#: A parabola that is flatter than this, or opens upwards, has its best point at an end of the policy's reach.
_LEAST_CURVATURE = 1e-6
_LEAST_LOG_STD = -5.0


class ParabolaModel(nn.Module):
    """Slopes on the features are stored divided by `scale`."""

    def __init__(self, obs_shape: Any, action_shape: Any, time_knots: int = 0) -> None:
        super().__init__()
        obs_size, numbers = squeeze(obs_shape), squeeze(action_shape)
        self.shared = nn.Linear(obs_size, 1)
        self.own = nn.Linear(obs_size, numbers)
        self.behaviour = nn.Linear(obs_size, numbers)
        self.curvature, self.log_std = nn.Parameter(torch.empty(numbers)), nn.Parameter(torch.empty(numbers))
        self.trend = Trend(time_knots)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def usual(self, obs: Tensor, scale: Any) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of the logger's action."""
        mean = linear(obs, scale * self.behaviour.weight, self.behaviour.bias)
        return mean, self.log_std.clamp(min=_LEAST_LOG_STD).exp()

    def slope(self, obs: Tensor, scale: Any) -> Tensor:
        return linear(obs, scale * self.own.weight, self.own.bias)

    def value(self, obs: Tensor, action: Tensor, scale: Any) -> Tensor:
        mean, std = self.usual(obs, scale)
        departure = ((action.flatten(1) - mean) / std).detach()
        effect = self.slope(obs, scale) * departure - self.curvature * (departure.square() - 1)
        return self.shared(obs)[:, 0] + effect.sum(1)


@register_algorithm("linear")
class Linear(Ridge):
    networks = ParabolaModel
    settings = {
        **Ridge.settings,
        "learn.reach": Setting(1.5, "standard deviations that it may go from the logger's usual action", at_least=0),
    }

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        model, scale = self.model, self._scale
        obs, action = batch["obs"], batch["action"].flatten(1)
        with torch.no_grad():
            later = self.q_values(batch["next_obs"], self.act(batch["next_obs"]))
        target = model.trend.removed(batch) + batch["discount"] * later
        value, (mean, std) = model.value(obs, action, scale), model.usual(obs, scale)
        by_row = {
            "critic_loss": (value - target).square() + (1 - scale**2) * model.own.weight.square().sum(),
            "behaviour_loss": (((action - mean) / std).square() / 2 + std.log()).sum(1),
        }
        losses = {name: self.mean(loss, batch) for name, loss in by_row.items()}
        return with_total({**losses, "q_value": value.detach().mean(), **self.priorities(value, target)})

    def parabola(self, obs: Tensor) -> tuple[Tensor, ...]:
        """The reward's slope and curvature in the departure, and the mean and the spread that it is measured by."""
        return self.averaged.slope(obs, self._scale), self.averaged.curvature, *self.averaged.usual(obs, self._scale)

    def best_departure(self, slope: Tensor, curvature: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        reach = self.cfg.learn.reach
        vertex = slope / (2 * curvature.clamp(min=_LEAST_CURVATURE))
        return vertex.clamp(-reach, reach).maximum((-1 - mean) / std).minimum((1 - mean) / std)

    def act(self, obs: Tensor) -> Tensor:
        parabola = _, _, mean, std = self.parabola(obs)
        parabola = parabola if self.budget is None else self.budget.priced(obs, parabola)
        return (mean + std * self.best_departure(*parabola)).clamp(-1, 1)

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.averaged.value(obs, action, self._scale)


class LinearAdapter(Adapter, of=Linear):
    reward_scaling = "standardise"
    offline_defaults = {"steps": 500, "scale_actions": True}

    def batch_spec_for(self, cfg: Config) -> BatchSpec:
        return with_time(super().batch_spec_for(cfg), cfg)
