"""The learned environment that policies are rolled out in."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ding_ext.models.dynamics import MEMBERS, Dynamics, Steps
from ding_ext.models.encoded import EncodedLog
from ding_ext.models.limited import LimitedColumns
from ding_ext.spec.inputs import Observation

#: At each step, a rollout's confidence decays at this rate for each unit of disagreement above the tolerated.
_HAZARD, _TOLERATED = 0.1, 2.0
#: The share of the lost confidence that returns at each step on which the members agree. None returns where episodes
#: can terminate, because an out-of-distribution step may have been the last.
_RECOVERY = 0.05
#: After the first steps, the members are compared only this often. It is prime, so as not to match a cycle.
_COMPARE_EVERY = 5
#: About this many of the steps are kept, and fewer of wide states.
_KEPT_STEPS, _KEPT_VALUES = 20_000, 5_000_000


@dataclass(frozen=True)
class Rollouts:
    """Discounted sums, (rollouts,) each. Rollout i follows member i % MEMBERS."""

    #: As the models predict them.
    returns: np.ndarray
    #: With out-of-distribution steps scored at the lower of their predicted reward and the log's `worst_reward`, and at
    #: the higher of that and its `best_reward`.
    pessimistic: np.ndarray
    optimistic: np.ndarray
    #: The part of `pessimistic` that comes from those steps.
    assumed: np.ndarray
    #: The mean of what the steps after a terminal state could have earned at best, where that was out of distribution.
    forgone: float
    #: The part of `returns` that comes after the steps that the log covers.
    extrapolated: np.ndarray
    #: The discounted shares of all steps: that are out of distribution; and in which each part of the state, and
    #: the reward, is beyond its logged range, by all members but one. A single member may drift there by itself.
    share_out_of_distribution: float
    shares_beyond: np.ndarray
    #: The share of the steps that the horizon, and no terminal state, made a rollout's last.
    share_cut_off: float
    #: A sample of the steps, whose next states have their history and whose `done` is a probability; and how often a
    #: rollout takes each, discounted.
    steps: Steps
    visits: Tensor
    #: The limited columns: (rollouts, limits) undiscounted sums over the (rollouts,) `lengths`, and at those `steps`.
    limited: np.ndarray
    lengths: np.ndarray
    limited_steps: Tensor

    @property
    def penalty(self) -> float:
        return float((self.returns - self.pessimistic).mean())

    @property
    def bonus(self) -> float:
        return float((self.optimistic - self.pessimistic).mean())


class LearnedWorld:
    """A batch of episodes in the learned dynamics, in the log's units. A discrete action is an index into its labels.

    Each reset gives the same random numbers, so that differences between policies are less noisy.
    """

    def __init__(
        self,
        log: EncodedLog,
        dynamics: Dynamics,
        starts: Tensor,
        discounts: np.ndarray,
        covered: float,
        limited: LimitedColumns | None = None,
    ) -> None:
        """It starts from those states, and takes a step for each discount. The log covers `covered` steps."""
        assert len(starts) % MEMBERS == 0
        self._log, self._dynamics, self._starts = log, dynamics, starts
        self._limited = limited
        self._discounts, self._covered = discounts.tolist(), covered
        self._steps_left = (discounts.sum() - discounts.cumsum()).tolist()
        kept = min(_KEPT_STEPS, _KEPT_VALUES // (log.width + dynamics.history.size))
        self._kept_each_step = max(int(kept / min(len(discounts), 2 * log.data.episode_lengths.mean())), 1)

    def reset(self) -> Observation:
        #: What the models see, and so what a `BehaviourPolicy` acts on.
        self.state = self._starts
        self._time, self._steps_forgone = 0, 0.0
        self._noise = torch.Generator().manual_seed(0)
        self._alive, self._confidence = torch.ones(2, len(self.state), dtype=torch.float64)
        sums = torch.zeros(5, len(self.state), dtype=torch.float64)
        self._returns, self._extrapolated, self._steps, self._outside_returns, self._outside_steps = sums
        self._lengths = torch.zeros_like(self._alive)
        self._totals = self._alive.new_zeros(len(self.state), 0 if self._limited is None else len(self._limited.low))
        self._beyond = torch.zeros(MEMBERS, len(self._log.names), dtype=torch.float64)
        self._was_beyond = torch.zeros(len(self.state), self._log.coding.numbers, dtype=torch.bool)
        self._kept: list[tuple[Tensor, ...]] = []
        return self._log.observation(self.state)

    @torch.no_grad()
    def step(self, action: Tensor) -> tuple[Observation, Tensor, bool]:
        """Return the observation, the reward, and whether all episodes are over. One that is over earns 0."""
        logged, before = self._log.steps.action, self.state
        action = action.reshape(len(action), *logged.shape[1:]).to(logged.dtype)
        compare = self._time < _COMPARE_EVERY or not self._time % _COMPARE_EVERY
        self.state, reward, ending, disagreement, beyond = self._dynamics.sample(before, action, self._noise, compare)
        if disagreement is not None:
            self._disagreement = disagreement
        self._confidence *= (-_HAZARD * (self._disagreement - _TOLERATED).clamp(min=0) * self._alive).exp()
        if not self._log.terminates:
            self._confidence += (1 - self._confidence) * _RECOVERY * (self._disagreement < 1)

        limited = reward[:, None][:, :0] if self._limited is None else self._limited(before, action, self.state)
        self._totals += self._alive[:, None] * limited
        self._lengths += self._alive

        weight = self._discounts[self._time] * self._alive
        self._steps += weight
        self._returns += weight * reward
        self._extrapolated += weight * reward * (self._time >= self._covered)
        self._outside_steps += weight * (1 - self._confidence)
        self._outside_returns += weight * (1 - self._confidence) * reward
        # A state counts once an episode has gone on from it, as the models overshoot where episodes terminate.
        lowest, highest = self._log.usual_codes
        codes = before[:, before.shape[1] - len(lowest) :].cpu()
        states = torch.cat([self._was_beyond, (codes < lowest) | (codes > highest)], 1) * (1 - ending[:, None])
        self._beyond += (weight[:, None] * torch.cat([states, beyond[:, -1:]], 1)).unflatten(0, (-1, MEMBERS)).sum(0)
        self._was_beyond = beyond[:, :-1]
        order = torch.randperm(len(weight), generator=self._noise)
        kept = order[self._alive[order] > 0][: self._kept_each_step]
        visits = (weight.mean() / len(kept)).float().expand(len(kept))
        self._kept.append(
            (*(each.cpu()[kept] for each in (before, action, reward, self.state, ending, limited)), visits)
        )

        self._steps_forgone += (
            float((self._alive * ending * (1 - self._confidence)).mean()) * self._steps_left[self._time]
        )
        reward = reward.where(self._alive > 0, 0)
        self._time += 1
        self._alive *= torch.rand(len(reward), generator=self._noise) >= ending
        return self._log.observation(self.state), reward, not self._alive.any() or self._time == len(self._discounts)

    def rollouts(self) -> Rollouts:
        """What the episodes have earned since the reset."""
        # One member's reward says little out of distribution, so the mean of all members' is taken.
        predicted = float(self._outside_returns.sum() / self._outside_steps.sum().clamp(min=1e-12))
        known, total = self._returns - self._outside_returns, self._steps.sum()
        assumed = self._outside_steps * min(self._log.worst_reward, predicted)
        *steps, limited, visits = map(torch.cat, zip(*self._kept, strict=True))
        return Rollouts(
            returns=self._returns.numpy(),
            pessimistic=(known + assumed).numpy(),
            optimistic=(known + self._outside_steps * max(self._log.best_reward, predicted)).numpy(),
            assumed=assumed.numpy(),
            forgone=self._steps_forgone * self._log.best_reward,
            extrapolated=self._extrapolated.numpy(),
            share_out_of_distribution=float(self._outside_steps.sum() / total),
            shares_beyond=(MEMBERS * self._beyond.kthvalue(2, 0).values / total).numpy(),
            share_cut_off=float(self._discounts[self._time - 1] * self._alive.sum() / total),
            steps=Steps(*steps),
            visits=visits,
            limited=self._totals.numpy(),
            lengths=self._lengths.numpy(),
            limited_steps=limited,
        )
