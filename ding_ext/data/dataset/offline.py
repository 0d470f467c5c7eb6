"""The dataset that users hold: a log, a choice of its episodes, and a view of them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ding_ext.data.dataset.views import PLAIN, Batch, View, ViewSpec
from ding_ext.data.episodes.boundaries import cut
from ding_ext.data.episodes.collector import Collector
from ding_ext.data.episodes.columns import Column, Stored
from ding_ext.data.episodes.limited import with_limits
from ding_ext.data.episodes.log import Log, rows_of
from ding_ext.data.episodes.pieces import RESERVED
from ding_ext.data.episodes.recoding import chained, recoded
from ding_ext.data.episodes.rows import Rules
from ding_ext.data.order import permutation
from ding_ext.data.table import Table, rows_in, table_of
from ding_ext.errors import DataError, SettingError, warn
from ding_ext.settings import reading_of, whole_number
from ding_ext.spec import images
from ding_ext.spec.spec import NEXT_MASK, NO_REWARDS, Spec
from ding_ext.tree import Tree, leaves, map_tree

#: An endless log is cut into about this many stretches, of a length within these bounds.
_STRETCHES, _SHORTEST_STRETCH, _LONGEST_STRETCH = 200, 100, 1000
_FEWEST_CUTS = 4


@dataclass(frozen=True, eq=False, repr=False)
class OfflineDataset:
    """Transitions in whole episodes. Get one from `load_dataset` or `OfflineDataset.from_arrays`.

    The methods that return a dataset share this one's observations and actions; none copies them.
    """

    log: Log
    episode_numbers: np.ndarray
    view: View = PLAIN
    #: The episodes that `best_episodes` left out. Their outcomes have shaped a policy too, so they are no fair test.
    passed_over: Sequence[int] | np.ndarray = ()

    @classmethod
    def from_arrays(
        cls,
        *,
        obs: Tree,
        action: Any,
        reward: Any = None,
        terminated: Any,
        truncated: Any = None,
        next_obs: Tree = None,
        **more_columns: Tree,
    ) -> OfflineDataset:
        """A dataset over arrays or tensors with a row for each step, in order. `obs` may nest in dicts and tuples.

        Arrays that are contiguous and of the usual type are shared, not copied. With no `reward` it serves for cloning.
        """
        if taken := sorted({*RESERVED, "final_obs"} & set(more_columns)):
            raise DataError(f"A further column cannot be named {taken[0]}: batches use that name themselves.")
        usual = dict(obs=obs, action=action, reward=reward, terminated=terminated, truncated=truncated)
        notes: list[str] = []
        collector = Collector(notes)
        collector.add_file("the arrays", [{**usual, "next_obs": next_obs, **more_columns}])
        log = cut(collector.rows(), Rules(from_files=False), notes)
        for note in notes:
            warn(note)
        return whole(log)

    @classmethod
    def join(cls, datasets: Sequence[OfflineDataset]) -> OfflineDataset:
        """The episodes of each dataset in turn. They must have the same columns and views."""
        if not datasets:
            raise DataError("There are no datasets to join.")
        if any(dataset.view != datasets[0].view for dataset in datasets):
            raise DataError("The datasets have different n-step, stack or window views. Join first, then take a view.")
        offsets = np.cumsum([0, *(len(dataset.log.sizes) for dataset in datasets[:-1])])
        episodes = [dataset.episode_numbers + offset for dataset, offset in zip(datasets, offsets, strict=True)]
        log = chained([dataset.log for dataset in datasets], [f"dataset {index}" for index in range(len(datasets))])
        return cls(log, np.concatenate(episodes), datasets[0].view)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, rows: Any) -> Batch:
        """A batch for a list, array or slice of rows, or one transition for one row; always a copy."""
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        index = np.asarray(rows.cpu() if isinstance(rows, torch.Tensor) else rows)
        if index.ndim > 1 or (index.size and index.dtype.kind not in "iu"):
            raise TypeError(f"Rows are whole numbers in a flat list or array, not {index.dtype}{list(index.shape)}.")
        if index.size and not -len(self) <= index.min() <= index.max() < len(self):
            worst = index.max() if index.max() >= len(self) else index.min()
            raise IndexError(f"Row {worst} is out of range for {len(self)} transitions.")
        batch = self.gather(index.reshape(-1).astype(np.int64) % len(self))
        return batch if index.ndim else map_tree(lambda values: values[0], batch)

    def __repr__(self) -> str:
        return f"OfflineDataset({len(self):,} transitions in {len(self.episode_numbers):,} episodes)"

    @property
    def episode_returns(self) -> np.ndarray:
        """The sum of each episode's logged rewards."""
        return self.log.returns[self.episode_numbers]

    @property
    def episode_lengths(self) -> np.ndarray:
        """The number of transitions in each episode."""
        return self.log.sizes[self.episode_numbers]

    @property
    def episode_terminated(self) -> np.ndarray:
        """Whether each episode reached a terminal state; the others were truncated."""
        return self.log.terminated[self.episode_numbers]

    @property
    def episode_times(self) -> np.ndarray | None:
        """When each episode starts, on any increasing scale. None if the log has no times."""
        return None if self.log.episode_times is None else self.log.episode_times[self.episode_numbers]

    @property
    def row_weights(self) -> np.ndarray:
        """How much each transition counts, in the order of `dataset[:]`. Ones if the log has no weights."""
        if (weights := self.log.weights) is None:
            return np.ones(len(self))
        return weights[self.log_rows(np.arange(len(self)))]

    @property
    def limited(self) -> np.ndarray:
        """(transitions, limits) the columns that have limits, in the order of `dataset[:]`."""
        return self.log.limited[self.log_rows(np.arange(len(self)))]

    @property
    def episode_weights(self) -> np.ndarray:
        """The mean weight of each episode's transitions."""
        if self.log.weights is None:
            return np.ones(len(self.episode_numbers))
        lengths = self.episode_lengths
        sums = np.bincount(np.repeat(np.arange(len(lengths)), lengths), self.row_weights, len(lengths))
        return np.where(lengths > 0, sums / lengths.clip(1), self.log.weights[self.log.starts[self.episode_numbers]])

    @property
    def start_weights(self) -> np.ndarray:
        """The `episode_weights`, but 0 for a piece that goes on after a missing step, as no episode starts there."""
        weights = self.episode_weights * (self.log.first_steps[self.episode_numbers] == 0)
        return weights if weights.any() else self.episode_weights

    @property
    def mean_return(self) -> float:
        return weighted_moments(self.episode_returns, self.episode_weights)[0]

    def split(self, fraction: float, seed: int = 0) -> tuple[OfflineDataset, OfflineDataset]:
        """`(train, held_out)`, with `fraction` of the episodes held out and at least one on each side.

        A log of one episode, or a table of a few endless ones, is first cut into stretches of time. The copies of
        an episode that was joined several times stay on one side.
        """
        return (self.in_stretches() if self.may_be_endless else self).split_episodes(fraction, seed)

    @property
    def may_be_endless(self) -> bool:
        return len(self.original_episodes()) == 1 or self.log.spec.timed or not self.log.spec.is_plain

    @property
    def has_long_episodes(self) -> bool:
        """Whether its episodes are longer than those of any usual environment."""
        return len(self) > 2000 * len(self.episode_numbers)

    def original_episodes(self) -> np.ndarray:
        """The places among its episodes of those that are no copy of an earlier one."""
        if self.log.copy_of is None:
            return np.arange(len(self.episode_numbers))
        return np.sort(np.unique(self.log.copy_of[self.episode_numbers], return_index=True)[1])

    def in_stretches(self, at_least: int = 0) -> OfflineDataset:
        """Cut episodes that are too few and too long to hold out whole, and that go on past the log's end."""
        length, episodes = min(max(len(self) // _STRETCHES, _SHORTEST_STRETCH), _LONGEST_STRETCH), self.episode_numbers
        long = len(self) >= _FEWEST_CUTS * length * len(episodes) or (len(episodes) == 1 and len(self) >= 2 * length)
        if not long or self.log.stretch or 2 * self.episode_terminated.sum() > len(episodes) > 1:
            return self
        log = self.log.in_stretches(max(length, at_least))
        owners = self.log.episode_of(log.starts[:-1])
        kept, passed_over = (np.flatnonzero(np.isin(owners, each)) for each in (episodes, self.passed_over))
        return replace(self, log=log, episode_numbers=kept, passed_over=passed_over)

    def split_episodes(self, fraction: float, seed: int) -> tuple[OfflineDataset, OfflineDataset]:
        if not 0 < fraction < 1:
            raise SettingError(f"The held-out fraction must lie between 0 and 1, not {fraction!r}.")
        usable = (originals := self.original_episodes())[self.episode_lengths[originals] > 0]
        if len(usable) < 2:
            raise DataError(
                "The log has one episode, and a split needs two. Cut it with time_limit (--time-limit), "
                "or hold nothing out (--set offline.held_out=0)."
            )
        count = min(max(1, round(fraction * len(usable))), len(usable) - 1)
        held = np.zeros(len(self.episode_numbers), bool)
        held[usable[permutation(len(usable), whole_number("seed", seed, least=0), "split")[:count]]] = True
        if (copy_of := self.log.copy_of) is not None:
            held = np.isin(copy_of[self.episode_numbers], copy_of[self.episode_numbers[held]])
        return replace(self, episode_numbers=self.episode_numbers[~held]), replace(
            self, episode_numbers=self.episode_numbers[held]
        )

    def best_episodes(self, fraction: float) -> OfflineDataset:
        """The `fraction` of episodes with the highest returns, rounded up, in their logged order."""
        if not 0 < fraction <= 1:
            raise SettingError(f"The fraction of episodes to keep must be above 0 and at most 1, not {fraction!r}.")
        if not self.log.spec.objective.rewarded:
            raise DataError(f"Episodes are ranked by their returns. {NO_REWARDS}")
        usable = self.episode_numbers[self.episode_lengths > 0]
        count = max(1, math.ceil(round(fraction * len(usable), 9)))
        best = np.argsort(-self.log.returns[usable], kind="stable")[:count]
        passed_over = np.append(np.asarray(self.passed_over, int), np.delete(usable, best))
        return replace(self, episode_numbers=usable[np.sort(best)], passed_over=passed_over)

    def scale_rewards(self, scale: float, shift: float = 0.0) -> OfflineDataset:
        """Every reward becomes `reward * scale + shift`."""
        if not math.isfinite(scale + shift):
            raise SettingError(f"The reward's scale and shift must be finite, not {scale!r} and {shift!r}.")
        return self.with_log_rewards(self.log.rewards * np.float32(scale) + np.float32(shift), given=shift != 0)

    def with_rewards(self, rewards: Any) -> OfflineDataset:
        """With a new reward for each transition, in the order of `dataset[:]`. Each is of one step, whatever the view.

        The episodes' returns are then the sums of these.
        """
        column = self.log.rewards
        column[self.log.starts[self.episode_numbers + 1] - 1] = 0  # a last row may make no transition
        column[self.log_rows(np.arange(len(self)))] = self._one_each("rewards", rewards)
        return replace(self, log=replace(self.log, lost_reward=0.0)).with_log_rewards(column, given=True)

    def with_weights(self, weights: Any) -> OfflineDataset:
        """With a `weight` for each transition, in the order of `dataset[:]`: how much it counts, as if repeated."""
        weights = self._one_each("weights", weights)
        if weights.min() < 0:
            raise DataError(f"A weight cannot be negative, and that of row {weights.argmin()} is {weights.min():g}.")
        if not weights.any():
            raise DataError("All weights are 0, so nothing would be learned.")
        column = np.ones(self.log.starts[-1], np.float32)
        column[self.log_rows(np.arange(len(self)))] = weights
        columns = {**self.log.columns, "weight": Stored(column)}
        return replace(self, log=replace(self.log, columns=columns, origin=None))

    def with_limits(self, limits: Mapping[str, float]) -> OfflineDataset:
        """With these limits in place of any others: for a column, the most that its mean a step may be."""
        notes: list[str] = []
        log = with_limits(self.log, reading_of({"limits": limits}).limits, notes)
        for note in notes:
            warn(note)
        return replace(self, log=log)

    def _one_each(self, name: str, given: Any) -> np.ndarray:
        values = table_of({name: given})[name]
        if getattr(values, "shape", None) not in ((len(self),), (len(self), 1)):
            raise DataError(
                f"Give {len(self):,} {name}, one for each transition in the order of dataset[:]. "
                f"These have shape {list(np.shape(values))}."
            )
        return values.reshape(-1)

    def with_log_rewards(self, rewards: np.ndarray, given: bool) -> OfflineDataset:
        """With one for each row of the log. `given` says that a log with no rewards now has some."""
        spec = self.log.spec.with_objective(rewarded=self.log.spec.objective.rewarded or given)
        columns = {**self.log.columns, "reward": Stored(rewards)}
        logged = self.log.logged_rewards or self.log.columns["reward"]
        return replace(self, log=replace(self.log, columns=columns, origin=None, spec=spec, logged_rewards=logged))

    def n_step(self, n: int, gamma: float) -> OfflineDataset:
        """`reward` is the discounted sum over up to `n` steps, and `next_obs` and `done` are those of the last.

        `value_gamma` is the discount for the value of `next_obs`: `gamma` to the number of steps really taken.
        """
        if not 0 <= gamma <= 1:
            raise SettingError(f"gamma must lie between 0 and 1, not {gamma!r}.")
        return self.with_view(n_step=whole_number("n", n), gamma=float(gamma))

    def stack_frames(self, frames: int) -> OfflineDataset:
        """Observations become `(B, frames, ...)`, oldest first; an episode's first stands in for those before it."""
        return self.with_view(frames=whole_number("frames", frames))

    def windows(self, length: int) -> OfflineDataset:
        """Each row becomes the `length` steps from it on, with `mask`, `timestep` and `return_to_go` beside them."""
        if taken := sorted({"mask", "timestep"} & set(self.log.columns)):
            raise DataError(f"Windows have a {taken[0]} of their own; give the log's column another name.")
        return self.with_view(window=whole_number("length", length))

    def viewed(self, wanted: ViewSpec) -> OfflineDataset:
        """With what a config asks for. A view that the user has taken already stands."""
        dataset, taken, view = self.recoded(wanted.spec), self.view, wanted.view
        if wanted.changes_rewards:
            priced = wanted.spec.objective.bounds if wanted.spec and wanted.spec.objective.is_priced else {}
            rewards = wanted.rewards(dataset.log.rewards, with_limits(dataset.log, priced, []).limited)
            dataset = dataset.with_log_rewards(rewards, given=wanted.reward_shift != 0)
        if view.frames > 1 and taken.frames == 1:
            dataset = dataset.stack_frames(view.frames)
        if view.history:
            dataset = dataset.with_view(history=view.history)
        if view.window and taken.window is None:
            dataset = dataset.windows(view.window)
        if view.chunks:
            if taken.gamma is not None and not taken.chunks:
                raise SettingError("offline.action_chunk sets the steps of a target. Take no n_step view beside it.")
            dataset = dataset.with_view(chunks=True)
        if wanted.image_size is not None:
            dataset = dataset.shrunk(wanted.image_size).with_view(without_next=view.without_next)
        if view.gamma is not None and taken.gamma is None and taken.window is None:
            dataset = dataset.n_step(view.n_step, view.gamma)
        if view.time:
            dataset = dataset.with_view(time=True)
        return dataset.with_view(next_action=True) if view.next_action else dataset

    def shrunk(self, size: int) -> OfflineDataset:
        def smaller(column: Column) -> Column:
            is_picture = images.is_picture(column.shape[1:], column.dtype)
            return column.shrunk(images.factor_for(column.shape[1:], size)) if is_picture else column

        seen = {name: map_tree(smaller, self.log.columns[name]) for name in ("obs", "next_obs")}
        return replace(self, log=replace(self.log, columns={**self.log.columns, **seen}))

    def recoded(self, spec: Spec | None, may_omit: bool = False) -> OfflineDataset:
        """With categories and actions in that spec's codes. With `may_omit`, it may lack some of the features."""
        return self if spec is None or spec == self.log.spec else replace(self, log=recoded(self.log, spec, may_omit))

    def with_rows(self, table: Table) -> OfflineDataset:
        """The same episodes, with other values for their transitions."""
        if rows_in(table) != len(self) or not {"obs", "action", "reward", "next_obs"} <= set(table):
            raise SettingError(
                "With frame stacks, n-step returns, windows or next actions, "
                "a transform must keep all rows and columns."
            )
        sizes = self.episode_lengths[self.episode_lengths > 0]
        columns = map_tree(Stored, {name: values for name, values in table.items() if name != "done"})
        ends = self.episode_terminated[self.episode_lengths > 0]
        rows = self.log_rows(np.arange(len(self)))
        terminals = np.flatnonzero(np.isin(rows, self.log.terminal_rows))
        log = Log.of(columns, np.append(0, sizes.cumsum()), sizes, ends, terminals)
        return whole(replace(log, spec=self.log.spec, times=None if self.log.times is None else self.log.times[rows]))

    def with_view(self, **changes: Any) -> OfflineDataset:
        view = replace(self.view, **changes)
        if view.window is not None and view.gamma is not None:
            raise SettingError("A dataset gives either n-step transitions or windows, not both.")
        if view.history and (view.frames > 1 or view.window):
            raise SettingError("offline.history gives earlier observations itself. Take no frames or windows too.")
        return replace(self, view=view)

    @cached_property
    def _size(self) -> int:
        return int(self.episode_lengths.sum())

    @cached_property
    def _rows(self) -> np.ndarray | None:
        """The log's row for each transition, or None where the two are the same."""
        if self._size == self.log.starts[-1]:
            return None
        return rows_of(self.log.starts[self.episode_numbers], self.episode_lengths)

    def log_rows(self, transitions: np.ndarray) -> np.ndarray:
        rows = transitions if self._rows is None else self._rows.take(transitions)
        return rows.astype(np.int64, copy=False)

    def gather(self, transitions: np.ndarray) -> Batch:
        return self.view.gather(self.log, self.log_rows(transitions))

    def history_at(self, transitions: np.ndarray, steps: int) -> Tree:
        """Their earlier steps, as `spec/history.py` lays those out."""
        return View(history=steps).earlier(self.log, self.log_rows(transitions))

    def fingerprint(self) -> dict[str, str]:
        """What must be equal for two processes, or a run and its resumption, to see the same batches."""
        bounds = np.stack([self.log.starts[self.episode_numbers], self.episode_lengths, self.episode_terminated])
        found = {
            "transitions": str(len(self)),
            "episodes": f"{len(self.episode_numbers)} #{zlib.crc32(bounds.data):08x}",
        }
        for name, column in leaves(self.log.columns).items():
            if name not in ("done", NEXT_MASK):
                found[f"column {name}"] = f"{column.dtype}{list(column.shape)} #{column.checksum():08x}"
        # Stored checksums cover these four, so a later option of the view counts only where it is set.
        view = {name: str(getattr(self.view, name)) for name in ("frames", "n_step", "gamma", "window")}
        view.update({"history": str(self.view.history)} if self.view.history else {})
        return {**found, **view, **{name: "True" for name in ("next_action", "chunks") if getattr(self.view, name)}}

    def checksum(self) -> str:
        """Of the episodes and their content, whatever the view."""
        return f"{zlib.crc32(repr(replace(self, view=PLAIN).fingerprint()).encode()):08x}"


def weighted_moments(values: np.ndarray, weights: np.ndarray | None) -> tuple[float, float]:
    """The mean and the standard deviation. Weights that are all 0 count as none."""
    weights = weights if weights is not None and weights.any() else None
    mean = np.average(values, weights=weights)
    return float(mean), float(np.sqrt(np.average(np.square(values - mean), weights=weights)))


def whole(log: Log) -> OfflineDataset:
    return OfflineDataset(log, np.arange(len(log.sizes)))
