"""The ensemble that a model-based algorithm trains in. Its rollouts are in the policy's units, and pass gradients."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.errors import DataError
from ding_ext.models.behaviour import Numbers
from ding_ext.models.dynamics import MEMBERS, Dynamics, Outputs, Steps
from ding_ext.models.encoded import EncodedLog
from ding_ext.models.fitting import Stages
from ding_ext.models.learned import default_updates, default_width
from ding_ext.models.limited import LimitedColumns
from ding_ext.models.multipliers import Multipliers
from ding_ext.models.states import unflattened
from ding_ext.spec.processor import Processor
from ding_ext.tree import leaves, map_tree

#: From (B, size) observations and their mask, if the log has one, to actions.
Act = Callable[[Tensor, Tensor | None], Tensor]
Saved = dict[str, dict[str, Tensor]]
#: Comparing the members costs as much as a step of each, so a rollout does it only this often.
_COMPARE_EVERY = 4
#: A number is to stay this many of the ensemble's errors inside its logged range. That cuts off at most these tails.
_MARGIN, _TAIL = 6, 0.01
#: The episodes that go on from one update to the next, to measure the limited columns in the long run.
_ONGOING = 256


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
    #: (steps, rows, limits) the means of the columns that have a limit, in the log's units; or None.
    limited: Tensor | None

    @property
    def survival(self) -> Tensor:
        """(steps + 1, rows) the chance that no earlier step has ended the episode. No gradient passes through it."""
        return torch.cat([torch.ones_like(self.reward[:1]), 1 - self.termination.detach()]).cumprod(0)


class _Differentiable(Dynamics):
    def step(self, state: Tensor, action: Tensor, safe: tuple[Tensor, Tensor], compare: bool) -> tuple[Tensor, ...]:
        """Return the next state, and a `Rollout`'s fields from `reward` to `disagreement`; that only to `compare`."""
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


class _Limits(nn.Module):
    """All that keeping limits adds to a checkpoint."""

    def __init__(self, columns: LimitedColumns, multipliers: Multipliers, width: int) -> None:
        super().__init__()
        self.columns, self.multipliers = columns, multipliers
        #: Where each ongoing episode has got to, and the steps that it has left.
        self.places = nn.Buffer(torch.zeros(_ONGOING, width))
        self.steps_left = nn.Buffer(torch.zeros(_ONGOING))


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
        saved: Saved | None,
    ) -> None:
        """Fit it, unless it has been `saved`. `data` is in the codes of `processor`, with the rewards of training,
        and has that many discrete actions, or 0.
        """
        if not (counted := (data.episode_weights > 0) & (data.episode_lengths > 0)).any():
            raise DataError("All weights are 0, so nothing would be learned.")
        log = EncodedLog(replace(data, episode_numbers=data.episode_numbers[counted]), processor, labels)
        if processor.actions.label_counts:  # in the policy's own form, which spares a rollout decoding and encoding it
            log.steps = log.steps._replace(action=log.actions.encode(log.steps.action))
            log.actions = Numbers(log.steps.action)
        history, rows = log.history(processor.history), log.weights > 0
        steps, count = log.with_history(history).at(rows), int(rows.sum())
        self.dynamics = _Differentiable(history, log.rewards, log.coding.irregular, steps, default_width(count))
        self.dynamics.to(device)
        updates = updates or default_updates(count)
        if saved is None:
            advance = stages("Learning models of the log", updates)
            self.dynamics.fit(steps, log.weights[rows], log.folds[rows], updates, advance)
        else:
            self.dynamics.load_state_dict(saved["weights"])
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
        # A place in a rollout is a state, and then what the policy sees of earlier steps.
        self._state_size = steps.state.shape[1]
        self._places = torch.cat([steps.state, _earlier_inputs(log.data, processor)[rows]], 1).to(device)
        self._cumulative_weights = log.weights[rows].double().cumsum(0).to(device)

        self._limits: _Limits | None = None
        if limits := data.log.spec.objective.limits:
            values, most = log.limited[rows], torch.tensor([float(each.most) for each in limits])
            self._limits = _Limits(LimitedColumns(history, values), Multipliers(values, most), self._places.shape[1])
            self._limits.to(device)
            if saved is None or "limits" not in saved:
                self._limits.columns.fit(steps, values, log.weights[rows], log.folds[rows], updates, stages)
            else:
                self._limits.load_state_dict(saved["limits"])
            self._limits.requires_grad_(False).zero_grad()
            is_start = (log.timesteps == 0) & torch.from_numpy(log.data.start_weights > 0)[log.episodes]
            self._first_weights = (log.weights * is_start)[rows].double().cumsum(0).to(device)
            # An episode that the log saw terminate may last longer under another policy.
            lengths = torch.tensor(log.data.episode_lengths).float()
            lengths = lengths.where(log.steps.done[log.starts + log.data.episode_lengths - 1] == 0, lengths.max())
            self._lengths = lengths[log.episodes[rows]].to(device)

    def saved(self) -> Saved:
        modules = {"weights": self.dynamics, **({} if self._limits is None else {"limits": self._limits})}
        return {key: tree_map_only(Tensor, Tensor.cpu, dict(each.state_dict())) for key, each in modules.items()}

    def rollout(self, act: Act, rows: int, steps: int) -> Rollout:
        """Play `act` from that many logged states, which are drawn by their weights. Each row follows one member.

        With limits, every other group of rows starts where an episode of `control_limits` has got to.
        """
        place = self._places[_drawn(self._cumulative_weights, -(-rows // MEMBERS) * MEMBERS)]
        if self._limits is not None:
            ongoing = torch.randint(_ONGOING, place.shape[:1], device=place.device)
            is_odd = torch.arange(len(place), device=place.device) // MEMBERS % 2 == 1
            place = self._limits.places[ongoing].where(
                (is_odd & (self._limits.steps_left[ongoing] > 0))[:, None], place
            )
        played = self._played(act, place, steps)[0]
        if self._limits is not None and played.limited is not None:
            alive = played.survival[:-1, :, None]
            self._limits.multipliers.damp((alive * played.limited.detach()).sum((0, 1)) / alive.sum())
        return Rollout._make(None if each is None else each[:, :rows] for each in played)

    @property
    def prices(self) -> Tensor:
        """(limits,) what to take off the reward for one unit of each limited column."""
        if self._limits is None:
            return self._places[0, :0]
        return self.reward_unit * self._limits.multipliers.prices * self._limits.multipliers.damping

    @torch.no_grad()
    def control_limits(self, act: Act, steps: int, margin: float) -> Tensor:
        """Play `act` for some more steps of whole episodes, move the `prices`, and return the columns' means a step.

        Short rollouts from logged states would show the logging policy's habits, and not where this one settles.
        """
        if (limits := self._limits) is None:
            return self.prices
        first, is_over = _drawn(self._first_weights, _ONGOING), limits.steps_left <= 0
        steps_left = self._lengths[first].where(is_over, limits.steps_left)
        played, place = self._played(act, self._places[first].where(is_over[:, None], limits.places), steps)
        assert played.limited is not None
        survives = played.survival
        alive = survives[:-1] * (torch.arange(steps, device=place.device)[:, None] < steps_left)
        alive = alive.view(-1, MEMBERS, 1)
        means = (alive * played.limited.reshape(len(alive), MEMBERS, -1)).sum(0) / alive.sum(0)
        limits.multipliers.update(means, margin)
        limits.places.copy_(place)
        limits.steps_left.copy_((steps_left - steps) * (torch.rand_like(steps_left) < survives[-1]))
        return means.mean(0)

    def _played(self, act: Act, place: Tensor, steps: int) -> tuple[Rollout, Tensor]:
        """Also return the places that it ends at."""
        state, earlier = place.tensor_split([self._state_size], 1)
        obs, mask = self._observed(state)
        present = obs.shape[1]
        seen = [(torch.cat([obs, earlier], 1) if earlier.shape[1] else obs, mask)]
        taken, moves, disagreement = [], [], None
        for step in range(steps):
            action = logged = act(*seen[-1])
            if action.is_floating_point() and not self._processor.actions.label_counts:
                logged = self._processor.actions.decode(action).reshape(len(state), -1)
            after, *outcomes = self.dynamics.step(state, logged, self._safe, compare=not step % _COMPARE_EVERY)
            disagreement = disagreement if step % _COMPARE_EVERY else outcomes.pop()
            obs, mask = self._observed(after)
            seen.append((self._processor.pushed(seen[-1][0], action, obs), mask))
            taken.append((action, *outcomes, disagreement))
            moves.append((state, logged, after))
            state = after
        limited = None
        if self._limits is not None:
            limited = self._limits.columns.means(*map(torch.cat, zip(*moves, strict=True))).unflatten(0, (steps, -1))
        columns = *zip(*seen, strict=True), *zip(*taken, strict=True)
        rollout = Rollout._make([*(None if each[0] is None else torch.stack(each) for each in columns), limited])
        return rollout, torch.cat([state, seen[-1][0][:, present:]], 1)

    def _safe_range(self, log: EncodedLog, steps: Steps) -> tuple[Tensor, Tensor]:
        """The logged range of each number, less a margin for the ensemble's error on rows that it has not seen."""
        dynamics, sample = self.dynamics, log.sample()
        padded, places = log.by_fold(sample[log.weights[sample] > 0])
        errors = dynamics.errors(log.with_history(dynamics.history).at(padded))[places, : log.coding.numbers]
        margin = _MARGIN * errors.square().mean(0).sqrt().to(dynamics.change_std.device) * dynamics.change_std
        numbers = log.steps.state[padded[places], : log.coding.numbers].numpy()
        if log.is_blank.any():  # a limit that no logged step has met may lie just beyond the range
            margin = margin + torch.inf
        inner = margin.new_tensor(np.quantile(numbers, [_TAIL, 1 - _TAIL], 0))
        return (dynamics.range.low + margin).minimum(inner[0]), (dynamics.range.high - margin).maximum(inner[1])

    def _observed(self, state: Tensor) -> tuple[Tensor, Tensor | None]:
        obs, mask = unflattened(self._decoder(state[:, self.dynamics.history.size :]), self._like)
        mask = self._processor.mask_in(obs) if mask is None else mask
        # A predicted mask may allow nothing, and then allows everything.
        return self._processor(map_tree(Tensor.clone, obs)), None if mask is None else mask | ~mask.any(1, keepdim=True)


def _earlier_inputs(data: OfflineDataset, processor: Processor) -> Tensor:
    """(N, size) what the policy sees of the steps before each row."""
    if not processor.history:
        return torch.zeros(len(data), 0)
    present = processor(data[:1]["obs"]).shape[1]
    batch = data.with_view(history=processor.history)[:]
    return processor(batch["obs"], history=batch["history"])[:, present:]


def _drawn(cumulative_weights: Tensor, count: int) -> Tensor:
    shares = torch.rand(count, dtype=torch.float64, device=cumulative_weights.device)
    return torch.searchsorted(cumulative_weights[:-1], shares * cumulative_weights[-1])
