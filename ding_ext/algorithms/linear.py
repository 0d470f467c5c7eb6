"""A ridge regression of the reward on the features and a continuous action, for bandit logs.

The reward is a parabola in how far each number of the action lies from the logger's usual one. Its slope is linear in
the features, and is shrunk. With infinite shrinkage the policy is the best constant action, adjusted for the features.

Each label of a mixed action adds an effect of its own, and moves the numbers' usual values and slopes. The policy takes
the labels that earn the most with the logger's numbers, and then the best numbers for those.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from ding.utils import squeeze
from torch import Tensor, nn

from ding_ext.algorithms.acting import usable
from ding_ext.algorithms.adapter import Adapter
from ding_ext.algorithms.batches import BatchSpec
from ding_ext.algorithms.losses import with_total
from ding_ext.algorithms.registry import register_algorithm
from ding_ext.algorithms.ridge import Ridge, logits_of, shrunk
from ding_ext.algorithms.settings import Setting
from ding_ext.algorithms.trend import Trend, with_time
from ding_ext.data.dataset.views import Batch
from ding_ext.models.mixed import chosen_label
from ding_ext.protocols import Config
from ding_ext.spec.spec import NEXT_MASK

#: A parabola that is flatter than this, or opens upwards, has its best point at an end of the policy's reach.
_LEAST_CURVATURE = 1e-6
_LEAST_LOG_STD = -5.0


class ParabolaModel(nn.Module):
    """`chosen` is (B, labels), the one-hots that an action begins with. It is empty unless the action is mixed."""

    def __init__(
        self, obs_shape: Any, action_shape: Any, time_knots: int = 0, label_counts: Sequence[int] = ()
    ) -> None:
        super().__init__()
        obs_size, width = squeeze(obs_shape), squeeze(action_shape)
        self.label_counts, self.labels = list(label_counts), sum(label_counts)
        numbers = width - self.labels
        self.shared = nn.Linear(obs_size, 1)
        #: Each label's effect and each number's slope; and the logger's logits and means.
        self.own, self.behaviour = nn.Linear(obs_size, width), nn.Linear(obs_size, width)
        self.curvature, self.log_std = nn.Parameter(torch.empty(numbers)), nn.Parameter(torch.empty(numbers))
        #: What each label adds to the numbers' slopes, and to their means.
        self.shifts = nn.Parameter(torch.empty(2, self.labels, numbers)) if self.labels and numbers else None
        self.trend = Trend(time_knots)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def of_labels(self, obs: Tensor, scale: Any) -> list[tuple[Tensor, Tensor]]:
        """For each labelled part, its labels' effects and the logger's logits."""
        both = shrunk(self.own, obs, scale), logits_of(self.behaviour, obs, scale)
        parts = (each[:, : self.labels].split(self.label_counts, 1) for each in both)
        return list(zip(*parts, strict=True)) if self.labels else []

    def parabola(self, obs: Tensor, chosen: Tensor, scale: Any) -> tuple[Tensor, ...]:
        """The reward's slope and curvature in the departure, and the mean and the spread that it is measured by."""
        slope, mean = (shrunk(layer, obs, scale)[:, self.labels :] for layer in (self.own, self.behaviour))
        if self.shifts is not None:
            slope, mean = slope + chosen @ self.shifts[0], mean + chosen @ self.shifts[1]
        return slope, self.curvature, mean, self.log_std.clamp(min=_LEAST_LOG_STD).exp()

    def value(self, obs: Tensor, action: Tensor, scale: Any) -> Tensor:
        chosen, numbers = action[:, : self.labels], action[:, self.labels :]
        slope, curvature, mean, std = self.parabola(obs, chosen, scale)
        departure = ((numbers - mean) / std).detach()
        of_numbers = slope * departure - curvature * (departure.square() - 1)
        of_labels = chosen * shrunk(self.own, obs, scale)[:, : self.labels]
        return self.shared(obs)[:, 0] + of_numbers.sum(1) + of_labels.sum(1)

    def log_likelihood(self, obs: Tensor, action: Tensor, scale: Any) -> Tensor:
        """Of the logger, but for a constant."""
        chosen, numbers = action[:, : self.labels], action[:, self.labels :]
        *_, mean, std = self.parabola(obs, chosen, scale)
        of_labels = [logits.log_softmax(1) for _, logits in self.of_labels(obs, scale)]
        of_numbers = -((numbers - mean) / std).square() / 2 - std.log()
        return of_numbers.sum(1) + (chosen * torch.cat(of_labels or [chosen], 1)).sum(1)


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
            later = self.q_values(batch["next_obs"], self.act(batch["next_obs"], batch.get(NEXT_MASK)))
        target = model.trend.removed(batch) + batch["discount"] * later
        value = model.value(obs, action, scale)
        by_row = {
            "critic_loss": (value - target).square() + (1 - scale**2) * model.own.weight.square().sum(),
            "behaviour_loss": -model.log_likelihood(obs, action, scale),
        }
        losses = {name: self.mean(loss, batch) for name, loss in by_row.items()}
        return with_total({**losses, "q_value": value.detach().mean(), **self.priorities(value, target)})

    def parabola(self, obs: Tensor) -> tuple[Tensor, ...]:
        """For an action of numbers alone."""
        return self.averaged.parabola(obs, obs[:, :0], self._scale)

    def best_departure(self, slope: Tensor, curvature: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        reach = self.cfg.learn.reach
        vertex = slope / (2 * curvature.clamp(min=_LEAST_CURVATURE))
        return vertex.clamp(-reach, reach).maximum((-1 - mean) / std).minimum((1 - mean) / std)

    def act(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is for the first labelled part."""
        one_hots = [obs[:, :0]]
        for effects, logits in self.averaged.of_labels(obs, self._scale):
            allowed = None if mask is None or len(one_hots) > 1 else usable(mask)
            values = effects - self._caution(logits, allowed)
            values = values if allowed is None else values.masked_fill(~allowed, -math.inf)
            one_hots.append(chosen_label(values))
        chosen = torch.cat(one_hots, 1)
        parabola = _, _, mean, std = self.averaged.parabola(obs, chosen, self._scale)
        parabola = parabola if self.budget is None else self.budget.priced(obs, parabola)
        return torch.cat([chosen, (mean + std * self.best_departure(*parabola)).clamp(-1, 1)], 1)

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.averaged.value(obs, action.flatten(1), self._scale)


class LinearAdapter(Adapter, of=Linear):
    algorithm: Linear
    takes_mixed = True
    reward_scaling = "standardise"
    offline_defaults = {"steps": 500, "scale_actions": True}

    def mixed_action(self, obs: Tensor, mask: Tensor | None) -> Tensor:
        return self.algorithm.act(obs, mask)

    def batch_spec_for(self, cfg: Config) -> BatchSpec:
        return with_time(super().batch_spec_for(cfg), cfg)
