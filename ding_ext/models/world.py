"""A log as the models learn from it, and the learned environment that policies are rolled out in."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.models.behaviour import Labels, Numbers
from ding_ext.models.dynamics import MEMBERS, Dynamics, Steps
from ding_ext.models.rewards import RewardHead
from ding_ext.models.states import StateCoding, flattened, unflattened
from ding_ext.spec.inputs import Observation
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK, NEXT_MASK
from ding_ext.tree import map_tree

#: At each step, a rollout's confidence decays at this rate for each unit of disagreement above the tolerated.
_HAZARD, _TOLERATED = 0.1, 2.0
#: The share of the lost confidence that returns at each step on which the members agree. None returns where episodes
#: can terminate, because an out-of-distribution step may have been the last.
_RECOVERY = 0.05
#: After the first steps, the members are compared only this often. It is prime, so as not to match a cycle.
_COMPARE_EVERY = 5


class EncodedLog:
    def __init__(self, data: OfflineDataset, processor: Processor, labels: int) -> None:
        """`data` is in the codes of `processor`, and has that many discrete actions, or 0."""
        batch = data[:]
        self.data, self._processor = data, processor
        self._like = map_tree(lambda part: part[:0], batch["obs"])
        mask, next_mask = (batch[name] if processor.spec.has_mask_column else None for name in (MASK, NEXT_MASK))
        done = batch["done"].numpy()
        now = flattened(batch["obs"], mask)
        following = np.where(done[:, None], now, flattened(batch["next_obs"], next_mask))
        categorical = set()
        for feature, span in processor.spec.spans():
            if feature.categories or not feature.standardised:
                categorical.add(span.start)
                now[:, span], following[:, span] = feature.coarse(now[:, span]), feature.coarse(following[:, span])
        self.coding = StateCoding(np.concatenate([now, following[~done]]), categorical)

        lengths = data.episode_lengths
        state, next_state = self.coding.encode(now, following, lengths)
        action = batch["action"] if labels else batch["action"].reshape(len(now), -1)
        self.actions = Labels(labels) if labels else Numbers(action)
        self.rewards = RewardHead(batch["reward"], len(lengths))
        self.steps = Steps(state, action, batch["reward"], next_state, batch["done"].float())
        self.terminates = bool(done.any())
        #: (episodes,) each: the first row, and the undiscounted return.
        self.starts = lengths.cumsum() - lengths
        self.returns = np.add.reduceat(batch["reward"].double().numpy(), self.starts)
        #: The mean reward in the log's worst episodes. Where episodes can terminate, a step may also earn nothing.
        self.worst_reward = min(float(np.quantile(self.returns / lengths, 0.01)), 0 if self.terminates else np.inf)

    def observation(self, state: Tensor) -> Observation:
        obs, mask = unflattened(self.coding.decode(state), self._like)
        mask = self._processor.mask_in(obs) if mask is None else mask
        # A predicted mask may allow nothing, and then allows everything.
        return Observation(obs, None if mask is None else mask | ~mask.any(1, keepdim=True))


@dataclass(frozen=True)
class Rollouts:
    """Discounted sums, (rollouts,) each. Rollout i follows member i % MEMBERS."""

    #: As the models predict them.
    returns: np.ndarray
    #: With out-of-distribution steps scored at the lower of their predicted reward and the log's `worst_reward`.
    pessimistic: np.ndarray
    #: The part of `pessimistic` that comes from those steps.
    assumed: np.ndarray
    #: The part of `returns` that comes after the steps that the log covers.
    extrapolated: np.ndarray
    #: The discounted share of all steps that are out of distribution.
    share_out_of_distribution: float

    @property
    def penalty(self) -> float:
        return float((self.returns - self.pessimistic).mean())


class LearnedWorld:
    """A batch of episodes in the learned dynamics, in the log's units. A discrete action is an index into its labels.

    Each reset gives the same random numbers, so that differences between policies are less noisy.
    """

    def __init__(
        self, log: EncodedLog, dynamics: Dynamics, episodes: np.ndarray, discounts: np.ndarray, covered: float
    ) -> None:
        """It starts where those episodes start, and takes a step for each discount. The log covers `covered` steps."""
        assert len(episodes) % MEMBERS == 0
        self._log, self._dynamics = log, dynamics
        self._episodes = episodes
        self._discounts, self._covered = discounts.tolist(), covered

    def reset(self) -> Observation:
        #: What the models see, and so what a `BehaviourPolicy` acts on.
        self.state = self._log.steps.state[self._log.starts[self._episodes]]
        self._time = 0
        self._noise = torch.Generator().manual_seed(0)
        self._alive, self._confidence = torch.ones(2, len(self.state), dtype=torch.float64)
        sums = torch.zeros(5, len(self.state), dtype=torch.float64)
        self._returns, self._extrapolated, self._steps, self._outside_returns, self._outside_steps = sums
        return self._log.observation(self.state)

    def step(self, action: Tensor) -> tuple[Observation, Tensor, bool]:
        """Return the observation, the reward, and whether all episodes are over. One that is over earns 0."""
        logged = self._log.steps.action
        action = action.reshape(len(action), *logged.shape[1:]).to(logged.dtype)
        compare = self._time < _COMPARE_EVERY or not self._time % _COMPARE_EVERY
        self.state, reward, termination, disagreement = self._dynamics.sample(self.state, action, self._noise, compare)
        if disagreement is not None:
            self._disagreement = disagreement
        self._confidence *= (-_HAZARD * (self._disagreement - _TOLERATED).clamp(min=0) * self._alive).exp()
        if not self._log.terminates:
            self._confidence += (1 - self._confidence) * _RECOVERY * (self._disagreement < 1)

        weight = self._discounts[self._time] * self._alive
        self._steps += weight
        self._returns += weight * reward
        self._extrapolated += weight * reward * (self._time >= self._covered)
        self._outside_steps += weight * (1 - self._confidence)
        self._outside_returns += weight * (1 - self._confidence) * reward

        reward = reward.where(self._alive > 0, 0)
        self._time += 1
        self._alive *= torch.rand(len(reward), generator=self._noise) >= termination
        return self._log.observation(self.state), reward, not self._alive.any() or self._time == len(self._discounts)

    def rollouts(self) -> Rollouts:
        """What the episodes have earned since the reset."""
        # One member's reward says little out of distribution, so the mean of all members' is taken.
        predicted = float(self._outside_returns.sum() / self._outside_steps.sum().clamp(min=1e-12))
        assumed = self._outside_steps * min(self._log.worst_reward, predicted)
        pessimistic = self._returns - self._outside_returns + assumed
        share = float(self._outside_steps.sum() / self._steps.sum())
        return Rollouts(self._returns.numpy(), pessimistic.numpy(), assumed.numpy(), self._extrapolated.numpy(), share)
