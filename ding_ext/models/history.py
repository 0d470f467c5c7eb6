"""What the models know beside the present state: when the episode began, its clocks, and its last few steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ding_ext.models.behaviour import ActionKind
from ding_ext.models.clocks import Clock
from ding_ext.models.networks import RandomFeatures
from ding_ext.models.states import StateEncoder

#: The numbers of earlier steps that are tried, and the most values that those may add to a state.
_LENGTHS, _MOST_VALUES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32), 256
#: Earlier steps count if they explain this share of the variance of something that is predicted, by this many
#: standard errors.
_LEAST_GAIN, _STANDARD_ERRORS = 0.005, 3
#: Then enough are taken to come within this factor of the least error, and at least this many: under a controller that
#: explores little, a dead time does not show in the errors, and only a model that allows for one can say so.
_NEAR_THE_LEAST, _FEWEST_STEPS = 1.02, 12
#: A policy gets enough steps to come this near the least error: by a share of it, within these shares of the variance.
_NEAR_ENOUGH, _NEAREST, _FURTHEST = 0.1, 0.005, 0.02
#: The last few steps help a model that is merely imprecise too, so they count only if they explain this much.
_RECENT_STEPS, _LEAST_RECENT_GAIN = 2, 0.1
_MOST_FLAGS, _LARGEST = 8, 8
_FEATURES, _FOLDS, _RIDGE = 128, 4, 10.0


class History(nn.Module):
    """Numbers that go in front of a state: the episode's time if the log has times, the inputs of any clocks, then
    `length` steps, latest first.

    A step is its action, its change of state, and a 1. Those before an episode's start are all 0.
    """

    def __init__(
        self,
        encoder: StateEncoder,
        actions: ActionKind,
        before: Tensor,
        after: Tensor,
        timed: bool,
        length: int,
        clocks: Sequence[Clock],
    ) -> None:
        """The states `before` and `after` some steps set the scale of a change."""
        super().__init__()
        self.encoder, self.actions, self.timed, self.length = encoder, actions, timed, length
        self.clocks: Any = nn.ModuleList(clocks)
        #: How many of its numbers come before the steps.
        self.times = timed + sum(each.size for each in clocks)
        change = encoder(after) - encoder(before)
        self.scale = nn.Buffer(change.square().mean(0).sqrt().maximum(change.abs().amax(0) / _LARGEST).clamp(min=1e-6))
        # An amount's rank stands for its flags, and a category's are kept only if they are few.
        is_amount = torch.zeros(len(encoder.sizes)).index_add(0, encoder.part, encoder.rank.abs()) > 0
        flags = ~is_amount[encoder.part] & (encoder.size <= _MOST_FLAGS)
        numbers = torch.ones(encoder.outputs - len(flags) - len(is_amount), dtype=torch.bool)
        self._kept = nn.Buffer(torch.cat([numbers, flags, is_amount]).nonzero()[:, 0], persistent=False)
        self.step_size = actions.inputs + len(self._kept) + 1
        self.size = self.times + length * self.step_size

    def step(self, before: Tensor, action: Tensor, after: Tensor) -> Tensor:
        change = ((self.encoder(after) - self.encoder(before)) / self.scale)[..., self._kept]
        change = change.clamp(-_LARGEST, _LARGEST)  # a rollout may change what never changes in the log
        return torch.cat([self.actions.encode(action), change, torch.ones_like(after[..., :1])], -1)

    def advanced(self, state: Tensor, action: Tensor, after: Tensor) -> Tensor:
        """The plain state `after` an action, with the history of `state` one step on."""
        began, *inputs = state[..., : self.times].split([int(self.timed), *(each.size for each in self.clocks)], -1)
        parts = [began, *(clock.advanced(own) for clock, own in zip(self.clocks, inputs, strict=True))]
        if self.length:
            parts.append(self.step(state[..., self.size :], action, after))
            parts.append(state[..., self.times : self.size - self.step_size])
        return torch.cat([*parts, after], -1)

    def earlier(self, steps: Tensor, timesteps: Tensor, length: int) -> Tensor:
        """(N, length * step_size), from the `step` of each of a log's rows and its place in its episode."""
        lags = [steps.roll(lag, 0) * (timesteps >= lag)[:, None] for lag in range(1, length + 1)]
        return torch.cat([steps[:, :0], *lags], 1)


def errors_by_length(
    history: History, steps: Tensor, timesteps: Tensor, inputs: Tensor, errors: Tensor
) -> dict[int, Tensor]:
    """For some numbers of earlier steps, from 0 up: the mean squares that they leave of the errors of a model of the
    present `inputs`. It has only the outputs that some number helps with, and is empty if there are none.

    The rows are whole episodes, and `errors` are (N, outputs) out of fold, in units of each output's own spread. The
    errors are regressed on the present and on ever more earlier steps, and scored on rows left out of the regression.
    """
    longest = min(int(timesteps.max()), _LENGTHS[-1], _MOST_VALUES // history.step_size)
    lengths = sorted({min(each, longest) for each in _LENGTHS} - {0})
    if not lengths or len(steps) < 10 * _FOLDS:
        return {}
    present = RandomFeatures(inputs, [inputs.shape[1]], _FEATURES)(inputs) * _FEATURES**0.5
    features = torch.cat([present, history.earlier(steps, timesteps, lengths[-1])], 1)
    folds = list(zip(features.tensor_split(_FOLDS), errors.tensor_split(_FOLDS), strict=True))
    moments = [((rows.T @ rows).double(), (rows.T @ targets).double()) for rows, targets in folds]
    gram, cross = (sum(each) for each in zip(*moments, strict=True))

    def squared_errors(length: int) -> Tensor:
        size, found = present.shape[1] + length * history.step_size, []
        for (rows, targets), (own_gram, own_cross) in zip(folds, moments, strict=True):
            others = (gram - own_gram)[:size, :size] + _RIDGE * torch.eye(size)
            found.append(targets - rows[:, :size] @ torch.linalg.solve(others, (cross - own_cross)[:size]).float())
        return torch.cat(found).square()

    without, helped = squared_errors(0), torch.zeros(errors.shape[1], dtype=torch.bool)
    means = {0: without.mean(0)}
    for length in lengths:
        gain = without - (found := squared_errors(length))
        helped |= gain.mean(0) > (_STANDARD_ERRORS * gain.std(0) / len(gain) ** 0.5).clamp(min=_LEAST_GAIN)
        means[length] = found.mean(0)
    return {length: each[helped] for length, each in means.items() if helped.any()}


def useful_length(by_length: dict[int, Tensor]) -> int:
    """The earlier steps that a model needs, by `errors_by_length`."""
    if not by_length:
        return 0
    lengths, table = list(by_length)[1:], torch.stack(list(by_length.values())[1:])
    enough = (table <= _NEAR_THE_LEAST * table.amin(0)).int().argmax(0).max()
    return max(lengths[int(enough)], min(_FEWEST_STEPS, lengths[-1]))


def policy_length(by_length: dict[int, Tensor]) -> int:
    """The earlier steps that a policy needs, by `errors_by_length`. Unlike a model, it has more to lose by too many."""
    if not by_length:
        return 0
    table = torch.stack(list(by_length.values()))
    least = table.amin(0)
    is_enough = (table - least <= (_NEAR_ENOUGH * least).clamp(_NEAREST, _FURTHEST)).all(1)
    length = next((each for each, flag in zip(by_length, is_enough, strict=True) if flag), max(by_length))
    return length if length > _RECENT_STEPS or (table[0] - least).max() >= _LEAST_RECENT_GAIN else 0
