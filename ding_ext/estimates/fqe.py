"""Fitted Q evaluation (Le, Voloshin and Yue, 2019), by an ensemble of small networks.

The policy's next actions are computed beforehand, and each round's targets in one pass, so that a step is a plain
regression. Each member weights the episodes differently (a Bayesian bootstrap), so their spread shows the fit's noise.

A network predicts where a value lies between the lowest and the highest return that the rewards allow, as a logit, and
is fitted by cross-entropy. That finds the mean as squared error does, but cannot diverge. It is also precise near the
bounds, where a good policy spends its time and a small error would add up over the whole horizon.

With a horizon, the networks also see how many steps are left, and the bounds are those of that many steps.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from ding_ext.estimates.transitions import Transitions
from ding_ext.models.fitting import Advance
from ding_ext.models.networks import EnsembleLinear
from ding_ext.training.speed.optimizers import fused_step
from ding_ext.upload import send

_MEMBERS, _WIDTH, _BATCH, _RATE = 4, 64, 256, 3e-3
#: The 97.5% point of Student's t, for the spread of that many members.
STUDENTS_T = 3.18
#: Value propagates one step back in each round. There are enough rounds for this many horizons.
_HORIZONS = 8
#: What is added to a row's sampling weight, which is otherwise the policy's probability of its discrete action.
_BASE_WEIGHT = 0.1
_BLOCK = 512


class FittedQ(nn.Module):
    def __init__(self, data: Transitions, gamma: float, horizon: int | None, actions: int) -> None:
        """It values that many discrete actions, or 0. It draws from torch's global generator."""
        super().__init__()
        self._gamma = gamma
        self._discrete = bool(actions)
        self._is_timed = horizon is not None and gamma**horizon >= 0.01
        endless = 1 / (1 - gamma) if gamma < 1 else float(data.lengths.max())
        unlimited = min(math.ceil(_HORIZONS * endless if gamma < 1 else endless), 10**6)
        self._length = horizon if horizon and self._is_timed else unlimited
        totals = torch.cat([torch.zeros(1), (gamma ** torch.arange(self._length).double()).cumsum(0).float()])
        #: The discounted number of steps that count.
        self.horizon = float(totals[-1]) if self._is_timed else endless
        #: For each number of steps left: the bounds on a value, and how the networks see that number.
        self.lows, self.highs = (nn.Buffer(_bound(data, gamma, self._length, sign)) for sign in (-1, 1))
        clock = torch.stack([totals / totals[-1], totals.log1p() / totals[-1].log1p()], 1) * 4 - 2
        self.clock = nn.Buffer(clock if self._is_timed else clock[:, :0])
        self.low, self.high = float(self.lows[-1]), float(self.highs[-1])
        self.span = self.high - self.low
        typical = float(data.reward.mean()) / max(1 - gamma * (1 - float(data.done.mean())), 1 / self.horizon)
        self._initial_logit = float(torch.tensor((typical - self.low) / (self.span or 1)).logit(0.05))
        #: The mean value of the start states, three quarters of the way through the fit.
        self.earlier = 0.0

        self.network = nn.Sequential()
        for inputs in (data.obs.shape[1] + self.clock.shape[1] + (0 if actions else data.action.shape[1]), _WIDTH):
            # Layer normalisation keeps values moderate away from the data, where bootstrapping would inflate them.
            normalise = nn.LayerNorm(_WIDTH, elementwise_affine=False)
            self.network.extend([EnsembleLinear(_MEMBERS, inputs, _WIDTH, bias_std=0.5), normalise, nn.ReLU(True)])
        self.network.append(EnsembleLinear(_MEMBERS, _WIDTH, 1 + actions, gain=0))

    @torch.enable_grad()
    def fit(self, data: Transitions, steps: int, advance: Advance) -> None:
        rounds = min(max(round(_HORIZONS * self.horizon), 50), steps)
        optimizer = torch.optim.Adam(self.parameters(), _RATE)
        step = fused_step(optimizer) or optimizer.step
        for done, loss in enumerate(self._losses(data, rounds, steps // rounds) if self.span else ()):
            advance()
            optimizer.zero_grad()
            loss.backward()
            optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - done / (steps - steps % rounds)))
            step()

    def forward(self, obs: Tensor, actions: Tensor, left: Tensor) -> Tensor:
        """(members, B, K) logits, for (B, K, ...) actions with `left` steps to go."""
        inputs = torch.cat([obs, self.clock[left]], 1)
        if self._discrete:
            # A state's value plus each action's advantage, so that a rare action is valued like the others.
            outputs = self.network(inputs)
            outputs = outputs[..., :1] + outputs.gather(2, 1 + actions.expand(_MEMBERS, -1, -1))
        else:
            outputs = torch.cat([self.network(torch.cat([inputs, each], 1)) for each in actions.unbind(1)], 2)
        return outputs / 4 + self._initial_logit

    @torch.no_grad()
    def values(self, obs: Tensor, choice: Tensor, timesteps: Tensor | None = None) -> Tensor:
        """(members, N) under a `Transitions.choice`, at these steps of an episode; by default at its start."""
        device = self.lows.device
        left = self._left(send(obs.new_zeros(len(obs)).long() if timesteps is None else timesteps, device))
        blocks = zip(*(send(each, device).split(_BLOCK) for each in (obs, choice, left)), strict=True)
        shares = torch.cat([self._share_of_range(*block) for block in blocks], 1)
        return torch.lerp(self.lows[left], self.highs[left], shares).to(obs.device)

    def _left(self, timesteps: Tensor) -> Tensor:
        return (self._length - timesteps * self._is_timed).clamp(min=0)

    def _share_of_range(self, obs: Tensor, choice: Tensor, left: Tensor) -> Tensor:
        if self._discrete and choice.is_floating_point():
            every = torch.arange(choice.shape[1], device=obs.device).expand_as(choice)
            return (self(obs, every, left).sigmoid() * choice).sum(2)
        return self(obs, choice, left).sigmoid().mean(2)

    def _losses(self, data: Transitions, rounds: int, batches: int) -> Iterator[Tensor]:
        device = self.lows.device
        episode_weights = torch.empty(_MEMBERS, len(data.lengths)).exponential_().to(device)
        episodes = torch.repeat_interleave(data.lengths).to(device)
        logged_steps = data.timesteps % self._length
        chances = (data.chance_of_logged() + _BASE_WEIGHT).double()
        cumulative = (chances if data.row_weights is None else chances * data.row_weights).cumsum(0)
        starts = data.obs[data.starts], data.choice[data.starts]
        data = data.to(device)
        for index in range(rounds):
            if index == 3 * rounds // 4:
                self.earlier = float(self.values(*starts).mean())
            rows = torch.searchsorted(cumulative, torch.rand(batches * _BATCH, dtype=torch.float64) * cumulative[-1])
            # The policy may reach a state at another step than the log did.
            timesteps = logged_steps[rows].where(torch.rand(len(rows)) < 0.5, torch.randint(self._length, rows.shape))
            rows, timesteps = send(rows, device), send(timesteps, device)
            choice, left = data.next_choice[rows], self._left(timesteps)
            if not self._discrete:
                choice = choice[:, index % choice.shape[1], None]
            future = self.values(data.next_obs[rows], choice, timesteps + 1)
            targets = data.reward[rows] + self._gamma * (1 - data.done[rows]) * future
            targets = ((targets - self.lows[left]) / (self.highs - self.lows)[left].clamp(min=1e-30)).clamp(0, 1)
            inputs = (each.split(_BATCH) for each in (data.obs[rows], data.action[rows, None], left))
            weights = episode_weights[:, episodes[rows]].split(_BATCH, 1)
            for *batch, target, weight in zip(*inputs, targets.split(_BATCH, 1), weights, strict=True):
                yield functional.binary_cross_entropy_with_logits(self(*batch)[..., 0], target, weight, reduction="sum")


def _bound(data: Transitions, gamma: float, length: int, sign: int) -> Tensor:
    """The highest return of 0 to `length` steps, or with a sign of -1 the lowest. A terminal reward counts once."""
    going, terminal = (sign * data.reward[data.done == flag] for flag in (0, 1))
    step, end = (float(each.max()) if len(each) else -math.inf for each in (going, terminal))
    best = [0.0]
    for _ in range(length):
        best.append(max(step + gamma * best[-1], end))
    return sign * torch.tensor(best)
