"""The ensemble that a model-based algorithm trains in. Its rollouts are in the policy's units, and pass gradients."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.errors import DataError
from ding_ext.models.dynamics import MEMBERS, Dynamics, Outputs, Steps
from ding_ext.models.encoded import EncodedLog
from ding_ext.models.fitting import Stages
from ding_ext.models.learned import default_updates, default_width
from ding_ext.models.states import unflattened
from ding_ext.spec.processor import Processor
from ding_ext.tree import leaves, map_tree

#: From (B, size) observations and their mask, if the log has one, to actions.
Act = Callable[[Tensor, Tensor | None], Tensor]
#: Comparing the members costs as much as a step of each, so a rollout does it only this often.
_COMPARE_EVERY = 4
#: A number is to stay this many of the ensemble's errors inside its logged range. That cuts off at most these tails.
_MARGIN, _TAIL = 6, 0.01


class Rollout(NamedTuple):
    """(steps, rows, ...) each. `obs` and `action_mask` have one more step, for the state after the last action."""

    obs: Tensor
    action_mask: Tensor | None
    action: Tensor
    reward: Tensor
    #: The probability that the step leads to a terminal state. The rollout goes on regardless.
    termination: Tensor
    #: How far the reward and the next features lie beyond their logged ranges, in standard deviations. A feature's
    #: range is narrowed by a margin for the ensemble's error.
    excess: Tensor
    #: Of the step's discrete outcomes, through which no other gradient passes.
    log_prob: Tensor
    #: The standard deviation of the members' predictions, as a share of how much those vary in the log.
    disagreement: Tensor


class _Differentiable(Dynamics):
    def step(self, state: Tensor, action: Tensor, safe: tuple[Tensor, Tensor], compare: bool) -> tuple[Tensor, ...]:
        """Return the next state, and a `Rollout`'s fields from `reward` on; the last only if it is to `compare`."""
        outputs, own, change, numbers, codes, reward, termination = self._drawn(state, action, None, compare)
        # The models overshoot where episodes terminate, and no episode goes on from there.
        excess = (numbers - numbers.clamp(*safe)).abs().sum(1) * (1 - termination.detach())
        known = reward.clamp(self.reward_range.low, self.reward_range.high)
        excess = excess + (reward - known).abs() / self.rewards.overall_std

        log_prob = torch.zeros_like(reward)
        if self._has_sticky:
            log_prob = (functional.logsigmoid(own.stays.where(change == 0, -own.stays)) * self.sticky).sum(1)
        if self.encoder.sizes:
            logits, by_member = (each.unflatten(0, (-1, MEMBERS)).transpose(0, 1) for each in (own.logits, codes))
            log_probs = self._log_probs(logits, by_member) * self.encoder.one_hot(by_member)
            log_prob = log_prob + log_probs.sum(2).T.flatten()
        after = self.history.advanced(state, action, torch.cat([self.range.bounded(numbers), codes], 1))
        return after, known, termination, excess, log_prob, *([self._disagreement(outputs, codes)] if compare else [])

    def noise_share(self, state: Tensor, action: Tensor, reward: Tensor, next_state: Tensor, done: Tensor) -> float:
        """The weight decay stays at its least, as a policy is only as precise as the reward that it ascends."""
        return 0.0

    def _disagreement(self, outputs: Outputs, next_codes: Tensor) -> Tensor:
        """Unlike the estimates' disagreement it is small where the ridge part explains nearly all of a change."""
        return super()._disagreement(outputs._replace(change=outputs.change * self.linear.left), next_codes)


class Ensemble:
    """It draws from torch's global generators."""

    def __init__(
        self,
        data: OfflineDataset,
        processor: Processor,
        labels: int,
        device: torch.device,
        updates: int | None,
        stages: Stages,
        weights: dict[str, Tensor] | None,
    ) -> None:
        """Fit it, unless its `weights` are given. `data` is in the codes of `processor`, with the rewards of training,
        and has that many discrete actions, or 0.
        """
        if not (counted := (data.episode_weights > 0) & (data.episode_lengths > 0)).any():
            raise DataError("All weights are 0, so nothing would be learned.")
        log = EncodedLog(replace(data, episode_numbers=data.episode_numbers[counted]), processor, labels)
        history, rows = log.history(0), log.weights > 0
        steps, count = log.with_history(history).at(rows), int(rows.sum())
        self.dynamics = _Differentiable(history, log.rewards, log.coding.irregular, steps, default_width(count))
        self.dynamics.to(device)
        if weights is None:
            updates = updates or default_updates(count)
            advance = stages("Learning models of the log", updates)
            self.dynamics.fit(steps, log.weights[rows], log.folds[rows], updates, advance)
        else:
            self.dynamics.load_state_dict(weights)
        self.dynamics.requires_grad_(False).zero_grad()
        #: The 99th percentile of a `Rollout`'s disagreement on the log's own rows.
        self.usual_disagreement = float(self.dynamics.usual_disagreement)
        #: The size of a reward: its standard deviation, or its root mean square where a terminal state earns 0.
        self.reward_unit = float(steps.reward.square().mean().sqrt()) if log.terminates else log.rewards.overall_std
        self.reward_unit = self.reward_unit or 1.0

        self._safe = self._safe_range(log, steps)

        like = data[:0]["obs"]
        is_wide = any(part.dtype.itemsize > 4 for part in leaves(like).values())
        dtype = torch.float64 if is_wide else torch.float32
        self._like = map_tree(lambda part: part.to(dtype), like)  # rounding whole numbers would stop their gradients
        self._decoder = log.coding.decoder(dtype).to(device)
        self._processor = Processor.from_state(tree_map_only(Tensor, lambda each: each.to(device), processor.state()))
        self._states = steps.state.to(device)
        self._cumulative_weights = log.weights[rows].double().cumsum(0).to(device)

    def rollout(self, act: Act, rows: int, steps: int) -> Rollout:
        """Play `act` from that many logged states, which are drawn by their weights. Each row follows one member."""
        drawn = torch.rand(-(-rows // MEMBERS) * MEMBERS, dtype=torch.float64, device=self._states.device)
        state = self._states[torch.searchsorted(self._cumulative_weights[:-1], drawn * self._cumulative_weights[-1])]
        seen, taken, disagreement = [self._observed(state)], [], None
        for step in range(steps):
            action = logged = act(*seen[-1])
            if action.is_floating_point():
                logged = self._processor.actions.decode(action).reshape(len(state), -1)
            state, *outcomes = self.dynamics.step(state, logged, self._safe, compare=not step % _COMPARE_EVERY)
            disagreement = disagreement if step % _COMPARE_EVERY else outcomes.pop()
            seen.append(self._observed(state))
            taken.append((action, *outcomes, disagreement))
        columns = *zip(*seen, strict=True), *zip(*taken, strict=True)
        return Rollout._make(None if each[0] is None else torch.stack(each)[:, :rows] for each in columns)

    def _safe_range(self, log: EncodedLog, steps: Steps) -> tuple[Tensor, Tensor]:
        """The logged range of each number, less a margin for the ensemble's error on rows that it has not seen."""
        dynamics, sample = self.dynamics, log.sample()
        padded, places = log.by_fold(sample[log.weights[sample] > 0])
        errors = dynamics.errors(log.with_history(dynamics.history).at(padded))[places, : log.coding.numbers]
        margin = _MARGIN * errors.square().mean(0).sqrt().to(dynamics.change_std.device) * dynamics.change_std
        numbers = log.steps.state[padded[places], : log.coding.numbers].numpy()
        inner = margin.new_tensor(np.quantile(numbers, [_TAIL, 1 - _TAIL], 0))
        return (dynamics.range.low + margin).minimum(inner[0]), (dynamics.range.high - margin).maximum(inner[1])

    def _observed(self, state: Tensor) -> tuple[Tensor, Tensor | None]:
        obs, mask = unflattened(self._decoder(state[:, self.dynamics.history.size :]), self._like)
        mask = self._processor.mask_in(obs) if mask is None else mask
        # A predicted mask may allow nothing, and then allows everything.
        return self._processor(map_tree(Tensor.clone, obs)), None if mask is None else mask | ~mask.any(1, keepdim=True)
