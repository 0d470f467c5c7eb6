"""Fitted Q evaluation (Le, Voloshin and Yue, 2019), by several small networks at once.

The policy's next actions are worked out beforehand, and each round's targets in one pass, so that a step is a plain
regression. Each network weighs the episodes differently (a Bayesian bootstrap); their spread shows the fit's noise.

A network gives the logit of a value's place between the least and the most that the rewards allow, and is fitted by
cross-entropy. That keeps the mean as squared error does, cannot run off, and is precise near the bounds, where a good
policy spends its time and a small error would be added up over the whole horizon.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ding_ext.data.upload import send
from ding_ext.evaluation.estimates.transitions import Transitions
from ding_ext.training.speed.optimizers import fused_step

_MEMBERS, _WIDTH, _BATCH, _RATE = 4, 64, 256, 3e-3
#: The 97.5% point, for the spread of that many members.
STUDENTS_T = 3.18
#: Value travels one step back in each round. There are rounds for this many horizons.
_HORIZONS = 8
#: How often a row is drawn whose discrete action the policy never takes, against one that it always takes.
_UNTAKEN = 0.1
_BLOCK = 512


class FittedQ:
    def __init__(
        self, data: Transitions, gamma: float, steps: int, advance: Callable[[], None], device: torch.device
    ) -> None:
        """It draws from torch's global generator. Values come back on the device that they were asked for on."""
        self._device, self._discrete = device, not data.action.is_floating_point()
        ending = float(data.done.mean())
        self.horizon = 1 / (1 - gamma) if gamma < 1 else float(data.lengths.max())
        ends = [float(data.reward.min()), float(data.reward.max())]
        possible = [reward * self.horizon for reward in ends] + ends * bool(ending)
        self.low, self.high = min(possible), max(possible)
        self.span = self.high - self.low
        typical = float(data.reward.mean()) / max(1 - gamma * (1 - ending), 1 / self.horizon)
        self._first_logit = float(torch.tensor((typical - self.low) / (self.span or 1)).logit(0.05))
        inputs = data.obs.shape[1] + (0 if self._discrete else data.action.shape[1])
        sizes = [inputs, _WIDTH, _WIDTH, 1 + data.choice.shape[1] * self._discrete]
        self._weights = [torch.randn(_MEMBERS, *pair) / math.sqrt(pair[0]) for pair in pairwise(sizes)]
        self._biases = [torch.randn(_MEMBERS, 1, size) / 2 for size in sizes[1:]]
        self._weights, self._biases = ([each.to(device) for each in part] for part in (self._weights, self._biases))
        self._weights[-1].zero_()
        self._biases[-1].zero_()
        #: The mean value of the episodes' starts, three quarters of the way through the fit.
        self.earlier = 0.0
        with torch.enable_grad():
            self._fit(data, gamma, steps, advance)

    @torch.no_grad()
    def of_actions(self, obs: Tensor, action: Tensor) -> Tensor:
        """(members, N)"""
        logits = torch.cat([self._logits(*block) for block in self._blocks(obs, action)], 1)
        return logits.sigmoid().to(obs.device) * self.span + self.low

    @torch.no_grad()
    def of_states(self, obs: Tensor, choice: Tensor) -> Tensor:
        """(members, N) under a `Transitions.choice`."""
        if not self._discrete:
            return torch.stack([self.of_actions(obs, action) for action in choice.unbind(1)]).mean(0)
        blocks = self._blocks(obs, choice)
        places = torch.cat([(self._table(seen).sigmoid() * chances).sum(2) for seen, chances in blocks], 1)
        return places.to(obs.device) * self.span + self.low

    def _blocks(self, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(send(each, self._device).split(_BLOCK) for each in columns), strict=True)

    def _fit(self, data: Transitions, gamma: float, steps: int, advance: Callable[[], None]) -> None:
        parameters = [each.requires_grad_() for each in (*self._weights, *self._biases)]
        optimizer = torch.optim.Adam(parameters, _RATE)
        step = fused_step(optimizer) or optimizer.step
        rounds = min(max(round(_HORIZONS * self.horizon), 50), steps)
        importance = torch.empty(_MEMBERS, len(data.lengths)).exponential_()
        episode = torch.repeat_interleave(data.lengths)
        chances = (
            data.choice.gather(1, data.action[:, None])[:, 0] + _UNTAKEN if self._discrete else torch.ones(len(episode))
        )
        levels = chances.double().cumsum(0)
        data, importance, episode = data.to(self._device), importance.to(self._device), episode.to(self._device)
        for index in range(rounds if self.span else 0):
            optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - index / rounds))
            rows = torch.searchsorted(levels, torch.rand(steps // rounds * _BATCH, dtype=torch.float64) * levels[-1])
            rows = send(rows, self._device)
            choice = data.next_choice[rows]
            if not self._discrete:
                choice = choice[:, index % choice.shape[1], None]
            future = self.of_states(data.next_obs[rows], choice)
            targets = (data.reward[rows] + gamma * (1 - data.done[rows]) * future - self.low) / self.span
            batches = data.obs[rows].split(_BATCH), data.action[rows].split(_BATCH)
            weights = importance[:, episode[rows]].split(_BATCH, 1)
            for obs, action, target, weight in zip(*batches, targets.split(_BATCH, 1), weights, strict=True):
                logits = self._logits(obs, action)
                gradients = torch.autograd.grad(logits, parameters, (logits.detach().sigmoid() - target) * weight)
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    parameter.grad = gradient
                step()
            if index == 3 * rounds // 4:
                self.earlier = float(self.of_states(data.obs[data.starts], data.choice[data.starts]).mean())
            advance()

    def _logits(self, obs: Tensor, action: Tensor) -> Tensor:
        if self._discrete:
            return self._table(obs).gather(2, action.expand(_MEMBERS, -1)[..., None]).squeeze(2)
        return self._forward(torch.cat([obs, action], 1)).squeeze(2)

    def _table(self, obs: Tensor) -> Tensor:
        """A state's value plus each action's own part, so that a rare action is valued as the others are."""
        outputs = self._forward(obs)
        return outputs[..., :1] + outputs[..., 1:]

    def _forward(self, inputs: Tensor) -> Tensor:
        values = inputs.expand(_MEMBERS, -1, -1)
        for weight, bias in zip(self._weights[:-1], self._biases, strict=False):
            # Normalising keeps values moderate away from the data, which bootstrapping would otherwise feed on.
            values = functional.layer_norm(torch.baddbmm(bias, values, weight), (_WIDTH,)).relu_()
        return torch.baddbmm(self._biases[-1], values, self._weights[-1]) / 4 + self._first_logit
