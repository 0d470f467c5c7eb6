"""Fitted Q evaluation (Le, Voloshin and Yue, 2019), by several small networks at once.

The policy's next actions are worked out beforehand, and each round's targets in one pass, so that a step is a plain
regression. Each network weighs the episodes differently (a Bayesian bootstrap); their spread shows the fit's noise.

A network gives the logit of a value's place between the least and the most that the rewards allow, and is fitted by
cross-entropy. That keeps the mean as squared error does, cannot run off, and is precise near the bounds, where a good
policy spends its time and a small error would be added up over the whole horizon.

With a horizon, the networks are also told how many steps are left, and the bounds are those of that many steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ding_ext.estimates.transitions import Transitions
from ding_ext.training.speed.optimizers import fused_step
from ding_ext.upload import send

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
        self,
        data: Transitions,
        gamma: float,
        horizon: int | None,
        steps: int,
        advance: Callable[[], None],
        device: torch.device,
        actions: int = 0,
    ) -> None:
        """It draws from torch's global generator, and calls `advance` for each step. It values at least `actions`."""
        self._device, self._discrete = device, not data.action.is_floating_point()
        self._limit = None if horizon is None or gamma**horizon < 0.01 else horizon
        ending = float(data.done.mean())
        endless = 1 / (1 - gamma) if gamma < 1 else float(data.lengths.max())
        length = self._limit or min(math.ceil(_HORIZONS * endless if gamma < 1 else endless), 10**6)
        totals = torch.cat([torch.zeros(1), (gamma ** torch.arange(length).double()).cumsum(0).float()])
        #: The steps that count, with their discounts.
        self.horizon = float(totals[-1]) if self._limit else endless
        self._lows, self._highs = (send(each, device) for each in _bounds(data, gamma, length))
        self.low, self.high = float(self._lows[-1]), float(self._highs[-1])
        self.span, self._length = self.high - self.low, length
        clock = [totals / totals[-1] * 4 - 2, totals.log1p() / totals[-1].log1p() * 4 - 2]
        self._clock = send(torch.stack(clock, 1)[:, : 2 * bool(self._limit)], device)
        typical = float(data.reward.mean()) / max(1 - gamma * (1 - ending), 1 / self.horizon)
        self._first_logit = float(torch.tensor((typical - self.low) / (self.span or 1)).logit(0.05))
        inputs = data.obs.shape[1] + self._clock.shape[1] + (0 if self._discrete else data.action.shape[1])
        sizes = [inputs, _WIDTH, _WIDTH, 1 + max(data.actions, actions)]
        self._weights = [torch.randn(_MEMBERS, *pair) / math.sqrt(pair[0]) for pair in pairwise(sizes)]
        self._biases = [torch.randn(_MEMBERS, 1, size) / 2 for size in sizes[1:]]
        self._weights, self._biases = ([each.to(device) for each in part] for part in (self._weights, self._biases))
        self._weights[-1].zero_()
        self._biases[-1].zero_()
        #: The mean value of the episodes' starts, three quarters of the way through the fit.
        self.earlier = 0.0
        with torch.enable_grad():
            self._fit(data, gamma, steps, advance)

    def of_actions(self, obs: Tensor, action: Tensor, timesteps: Tensor | None = None) -> Tensor:
        """(members, N)"""
        return self.of_states(obs, action[:, None], timesteps)

    @torch.no_grad()
    def of_states(self, obs: Tensor, choice: Tensor, timesteps: Tensor | None = None) -> Tensor:
        """(members, N) under a `Transitions.choice`, at these steps of an episode; by default at its start."""
        left = self._left(send(obs.new_zeros(len(obs)).long() if timesteps is None else timesteps, self._device))
        blocks = zip(*(send(each, self._device).split(_BLOCK) for each in (obs, choice, left)), strict=True)
        places = torch.cat([self._places(*block) for block in blocks], 1)
        return torch.lerp(self._lows[left], self._highs[left], places).to(obs.device)

    def _left(self, timesteps: Tensor) -> Tensor:
        return (self._length - timesteps * bool(self._limit)).clamp(min=0)

    def _places(self, obs: Tensor, choice: Tensor, left: Tensor) -> Tensor:
        if not self._discrete:
            return torch.stack([self._logits(obs, action, left).sigmoid() for action in choice.unbind(1)]).mean(0)
        table = self._table(torch.cat([obs, self._clock[left]], 1))
        if choice.is_floating_point():
            return (table[..., : choice.shape[1]].sigmoid() * choice).sum(2)
        return table.gather(2, choice.expand(_MEMBERS, -1, -1)).sigmoid().mean(2)

    def _fit(self, data: Transitions, gamma: float, steps: int, advance: Callable[[], None]) -> None:
        parameters = [each.requires_grad_() for each in (*self._weights, *self._biases)]
        optimizer = torch.optim.Adam(parameters, _RATE)
        step = fused_step(optimizer) or optimizer.step
        rounds = min(max(round(_HORIZONS * self.horizon), 50), steps)
        importance = torch.empty(_MEMBERS, len(data.lengths)).exponential_()
        episode, own_steps = torch.repeat_interleave(data.lengths), data.timesteps % self._length
        levels = (_chance_of_logged(data) + _UNTAKEN).double().cumsum(0)
        data, importance, episode = data.to(self._device), importance.to(self._device), episode.to(self._device)
        for index in range(rounds if self.span else 0):
            optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - index / rounds))
            rows = torch.searchsorted(levels, torch.rand(steps // rounds * _BATCH, dtype=torch.float64) * levels[-1])
            # The policy may come to a state at another step than the log did.
            timesteps = own_steps[rows].where(torch.rand(len(rows)) < 0.5, torch.randint(self._length, rows.shape))
            rows, timesteps = send(rows, self._device), send(timesteps, self._device)
            choice, left = data.next_choice[rows], self._left(timesteps)
            if not self._discrete:
                choice = choice[:, index % choice.shape[1], None]
            future = self.of_states(data.next_obs[rows], choice, timesteps + 1)
            targets = data.reward[rows] + gamma * (1 - data.done[rows]) * future
            targets = (targets - self._lows[left]) / (self._highs - self._lows)[left].clamp(min=1e-30)
            batches = (each.split(_BATCH) for each in (data.obs[rows], data.action[rows], left))
            weights = importance[:, episode[rows]].split(_BATCH, 1)
            for *batch, target, weight in zip(*batches, targets.clamp(0, 1).split(_BATCH, 1), weights, strict=True):
                logits = self._logits(*batch)
                gradients = torch.autograd.grad(logits, parameters, (logits.detach().sigmoid() - target) * weight)
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    parameter.grad = gradient
                step()
                advance()
            if index == 3 * rounds // 4:
                self.earlier = float(self.of_states(data.obs[data.starts], data.choice[data.starts]).mean())

    def _logits(self, obs: Tensor, action: Tensor, left: Tensor) -> Tensor:
        seen = torch.cat([obs, self._clock[left]], 1)
        if self._discrete:
            return self._table(seen).gather(2, action.expand(_MEMBERS, -1)[..., None]).squeeze(2)
        return self._forward(torch.cat([seen, action], 1)).squeeze(2)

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


def _bounds(data: Transitions, gamma: float, length: int) -> tuple[Tensor, Tensor]:
    """The least and the most that 0 to `length` steps can earn. A reward that only comes at the end counts once."""
    going, last = (data.reward[data.done == flag] for flag in (0, 1))
    found = []
    for sign in (-1, 1):
        step, end = (float((sign * each).max()) if len(each) else -math.inf for each in (going, last))
        most = [0.0]
        for _ in range(length):
            most.append(max(step + gamma * most[-1], end))
        found.append(sign * torch.tensor(most))
    return found[0], found[1]


def _chance_of_logged(data: Transitions) -> Tensor:
    if data.action.is_floating_point():
        return torch.ones(len(data.action))
    if data.choice.is_floating_point():
        return data.choice.gather(1, data.action[:, None])[:, 0]
    return (data.choice == data.action[:, None]).float().mean(1)
