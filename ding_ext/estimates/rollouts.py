"""A log's learned environment, and episodes played in it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ding_ext.algorithms.acting import usable
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import Processor
from ding_ext.estimates.candidates import Candidate
from ding_ext.estimates.dynamics import BATCH, MEMBERS, Dynamics, Steps
from ding_ext.estimates.states import StateCoding, flattened
from ding_ext.estimates.transitions import MOST_FEATURES
from ding_ext.spec.spec import MASK, NEXT_MASK
from ding_ext.training.randomness import seeded

_EPOCHS, _FEWEST_UPDATES, _MOST_UPDATES = 25, 300, 9000
#: A rollout is trusted less at each step by this much, for each unit of disagreement over the tolerated.
_HAZARD, _TOLERATED = 0.1, 2.0
#: The share of the lost trust that returns at each step on which the members agree. None does where episodes can
#: end, as a step in doubt may have been the last.
_RECOVERY = 0.05
#: After the first steps, the members are compared only this often. It is a prime, so as not to fall in with a cycle.
_COMPARE_EVERY = 5


@dataclass(frozen=True)
class Rollouts:
    """(rollouts,) each. Rollout i follows member i % MEMBERS."""

    #: As the models give them.
    returns: np.ndarray
    #: With the steps on which the members disagree counted at a low reward.
    cautious: np.ndarray
    #: The part of `cautious` that those steps make up.
    assumed: np.ndarray
    #: The part of `returns` that comes after the steps that the log reaches.
    beyond: np.ndarray
    #: The share of all steps, with their discounts, that are not trusted.
    doubted: float

    @property
    def penalty(self) -> float:
        return float((self.returns - self.cautious).mean())


class Simulator:
    def __init__(self, data: OfflineDataset, processor: Processor, actions: int, device: torch.device) -> None:
        """`data` is in the codes of `processor`, and has that many discrete actions."""
        batch, self._processor = data[:], processor
        masks = (batch[name] if processor.has_mask_column else None for name in (MASK, NEXT_MASK))
        now, following = map(flattened, (batch["obs"], batch["next_obs"]), masks)
        going = ~batch["done"].numpy()
        self._coding = StateCoding(np.concatenate([now, following[going]]), batch["obs"], processor.spec)
        action = batch["action"] if actions else processor.to_policy(batch["action"]).reshape(len(now), -1)
        following = np.where(going[:, None], following, now)
        before, after = self._coding.encode(now, following, data.episode_lengths)
        self._steps = Steps(before, action, batch["reward"], after, batch["done"].float())
        lengths = torch.from_numpy(data.episode_lengths)
        self._starts = lengths.cumsum(0) - lengths
        sums = np.add.reduceat(batch["reward"].double().numpy(), self._starts.numpy())
        self._returns = torch.from_numpy((sums - sums.mean()) / (sums.std() or 1)).float()
        self._lengths, rates = lengths, sums / data.episode_lengths
        #: The reward a step of the log's worst episodes. Where episodes can end, a step may also earn nothing.
        self._worst = min(float(np.quantile(rates, 0.01)), math.inf if going.all() else 0)
        self._recovery = _RECOVERY if going.all() else 0.0
        self.updates = min(max(_EPOCHS * len(now) // BATCH, _FEWEST_UPDATES), _MOST_UPDATES)
        self.is_too_wide = self._steps.state.numbers.shape[1] + sum(self._coding.sizes) + actions > 3 * MOST_FEATURES
        if not self.is_too_wide:
            with seeded(0, torch.device("cpu")):
                self.dynamics = Dynamics(self._coding, self._steps, actions, 128 if len(now) > 10_000 else 64, device)

    def fit(self, updates: int, advance: Callable[[], None]) -> None:
        with seeded(1, torch.device("cpu")):
            self.dynamics.fit(self._steps, updates, advance)

    def fit_clone_by_return(self, updates: int, advance: Callable[[], None]) -> None:
        with seeded(2, torch.device("cpu")):
            returns = self._returns.repeat_interleave(self._lengths)
            self.dynamics.fit_clone_by_return(self._steps, returns, updates, advance)

    @torch.no_grad()
    def play(
        self,
        policy: Candidate | None,
        episodes: np.ndarray,
        weights: np.ndarray,
        reach: float,
        advance: Callable[[], None],
        by_return: bool = False,
    ) -> Rollouts:
        """From the starts of these episodes; with no policy, by a clone of the log's own.

        Every policy meets the same random numbers, so that the differences between them are less noisy.
        """
        assert len(episodes) % MEMBERS == 0
        noise, choices = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
        state, reward = self._steps.state.take(self._starts[episodes]), None
        told = self._returns[episodes] if by_return else None
        alive, trust = torch.ones(2, len(episodes), dtype=torch.float64)
        returns, in_doubt, beyond, doubted, played = torch.zeros(5, len(episodes), dtype=torch.float64)
        for step, weight in enumerate(weights.tolist()):
            obs, mask = self._coding.decode(state)
            mask = self._processor.mask_in(obs) if mask is None else mask
            mask = None if mask is None else usable(mask)
            action = self.dynamics.behave(state, mask, choices, told) if policy is None else policy(obs, mask, reward)
            found = self.dynamics.step(state, action, noise, step < _COMPARE_EVERY or not step % _COMPARE_EVERY)
            if found.disagreement is not None:
                hazard = _HAZARD * (found.disagreement - _TOLERATED).clamp(min=0)
                recovery = self._recovery * (found.disagreement < 1)
            state, reward = found.following, found.reward
            trust = trust * (-hazard * alive).exp()
            trust += (1 - trust) * recovery
            returns += (earned := weight * alive * reward)
            in_doubt += (1 - trust) * earned
            beyond += earned * (step >= reach)
            doubted, played = doubted + weight * alive * (1 - trust), played + weight * alive
            alive = alive * (torch.rand(len(alive), generator=noise) >= found.ending)
            advance()
            if not alive.any():
                break
        # One member's rewards say little where it is in doubt, so all members' count as one.
        assumed = doubted * min(self._worst, float(in_doubt.sum() / doubted.sum().clamp(min=1e-12)))
        cautious, share = returns - in_doubt + assumed, float(doubted.sum() / played.sum())
        return Rollouts(returns.numpy(), cautious.numpy(), assumed.numpy(), beyond.numpy(), share)
