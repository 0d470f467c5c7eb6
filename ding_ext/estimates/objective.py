"""What a return adds up: how many steps, and at what discount. The log and every estimate use the same."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real

import numpy as np

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.log import rows_of
from ding_ext.errors import SettingError
from ding_ext.settings import USUAL_DISCOUNT, whole_number

#: Steps that weigh less than this are not played out.
_NEGLIGIBLE = 1e-3
_LONGEST = 100_000
#: A step is covered if this many episodes reach it, and this share of the number that were cut off before it.
_FEW_EPISODES, _SMALL_SHARE = 20, 0.02


@dataclass(frozen=True)
class Objective:
    horizon: int
    discount: float

    @classmethod
    def of(cls, data: OfflineDataset, horizon: int | None, discount: float | None, trained_with: float) -> Objective:
        """By default, the length of the log's episodes and the discount of training.

        The usual 0.99 would hide most of an episode of over 300 steps, so those are not discounted.
        """
        if horizon is None:
            horizon = int(min(steps_counted(data)[0].max(), covered_steps(data), _LONGEST))
        if whole_number("horizon", horizon) > _LONGEST:
            raise SettingError(f"The horizon may be at most {_LONGEST:,} steps, not {horizon:,}.")
        if discount is None:
            hidden = trained_with == USUAL_DISCOUNT and horizon > 300 and not data.log.stretch
            discount = 1.0 if hidden else trained_with
        if isinstance(discount, bool) or not isinstance(discount, Real) or not 0 <= float(discount) <= 1:
            raise SettingError(f"The discount must lie between 0 and 1, not {discount!r}.")
        return cls(int(horizon), float(discount))

    @property
    def weights(self) -> np.ndarray:
        """The discount of each step that counts."""
        weights = self.discount ** np.arange(self.horizon)
        return weights[weights >= _NEGLIGIBLE]

    def __str__(self) -> str:
        discounted = "undiscounted" if self.discount == 1 else f"discounted by {self.discount:g}"
        return "of one step" if self.horizon == 1 else f"over {self.horizon:,} steps, {discounted}"


def steps_counted(data: OfflineDataset) -> tuple[np.ndarray, np.ndarray]:
    """For each episode, the number of steps up to its first terminal state, and whether it has one.

    For a piece that goes on after a missing step, they count from the whole episode's start.
    """
    log = data.log
    first, last = log.starts[data.episode_numbers], log.starts[data.episode_numbers + 1] - 1
    last = log.until_terminal(first, last)
    return log.first_steps[data.episode_numbers] + last - first + 1, np.isin(last, log.terminal_rows)


def covered_steps(data: OfflineDataset) -> float:
    """How many steps the log covers: the first length at which most episodes have been cut off, and few go on.

    A few episodes that were cut off early, as the last of a file is, do not shorten it. Nor do those that go on.
    """
    lengths, terminated = steps_counted(data)
    cut, firsts = np.sort(lengths[~terminated]), np.sort(data.log.first_steps[data.episode_numbers])
    begun = firsts.searchsorted(cut + 1, "right")
    followed, resumed = begun - np.sort(lengths).searchsorted(cut, "right"), begun - np.sum(firsts == 0)
    gone = cut.searchsorted(cut, "right") - resumed
    lost = (gone > followed) & (followed < np.maximum(_FEW_EPISODES, _SMALL_SHARE * gone))
    few = len(cut) < 3 and terminated.sum() > 10 * len(cut)
    return np.inf if few or not lost.any() else float(cut[lost.argmax()])


def logged_returns(data: OfflineDataset, objective: Objective) -> np.ndarray:
    """Each episode's return. One that was cut off early gets the mean of what the others earned from that step on."""
    ends, terminated = steps_counted(data)
    terminated &= ends <= objective.horizon
    ends, firsts = np.minimum(ends, objective.horizon), data.log.first_steps[data.episode_numbers]
    lengths = (ends - firsts).clip(0)
    steps = rows_of(firsts, lengths)
    rows = rows_of(data.log.starts[data.episode_numbers], lengths)
    rewards = data.log.rewards[rows] * objective.discount ** steps.astype(float)
    returns = np.bincount(np.repeat(np.arange(len(ends)), lengths), rewards, len(ends))
    counts = np.bincount(steps, minlength=ends.max()).clip(1)
    earned = np.bincount(steps, rewards, len(counts)) / counts
    ending = np.bincount(ends[terminated] - 1, minlength=len(counts)) / counts
    rest = np.zeros(len(counts) + 1)
    for step in reversed(range(len(counts))):
        rest[step] = earned[step] + (1 - ending[step]) * rest[step + 1]
    return returns + np.where(terminated, 0, rest[ends])
