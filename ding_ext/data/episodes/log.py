"""A log: columns with a row for each logged step, and where its episodes lie."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ding_ext.data.episodes.columns import Chained, Column, Following, Stored, blocks
from ding_ext.spec.features import Time
from ding_ext.spec.objective import LIMITED
from ding_ext.spec.spec import MASK, NEXT_MASK, Spec
from ding_ext.tree import Tree, leaves, map_tree


@dataclass(frozen=True, eq=False)
class Log:
    #: obs, action, reward, next_obs, done, and any further ones.
    columns: dict[str, Tree]
    #: (E + 1,) the first row of each episode, then the number of rows.
    starts: np.ndarray
    #: (E,) transitions in each episode: one fewer than its rows when a truncated one lacks its last observation.
    sizes: np.ndarray
    #: (E,) whether each episode reached a terminal state; the others were truncated.
    terminated: np.ndarray
    #: The arguments of load_dataset that give this log again, if there are any.
    origin: dict[str, Any] | None = None
    spec: Spec = field(default_factory=Spec)
    #: The length that its episodes were cut to, if they were.
    stretch: int | None = None
    #: (E,) if a log was joined more than once: a number that the copies of an episode share.
    copy_of: np.ndarray | None = None
    #: The sum of the absolute rewards of the file's rows that are of no episode.
    lost_reward: float = 0.0
    #: For a table: the role of each column that is no feature, or "unused".
    roles: dict[str, str] = field(default_factory=dict)
    #: (N,) float64, when each row was logged, if its step column says. No batch and no checksum has it.
    times: np.ndarray | None = None
    #: (N,) float64, each row's step number, if those are no dates and episodes begin at different ones.
    numbers: np.ndarray | None = None
    #: In a mix: the sorted episode times of all its logs, among which this one's are ranked.
    all_times: np.ndarray | None = None
    #: The column as it was read, if the rewards have been changed since. Rows are recognised by it.
    logged_rewards: Column | None = None
    #: (E,) if episodes are cut at missing steps: how many steps of the whole episode came before each piece.
    offsets: np.ndarray | None = None
    #: (E,) what a table calls each episode.
    ids: np.ndarray | None = None
    #: (E,) flags for the episodes that stop early with no flag, and count as truncated for want of evidence.
    may_terminate: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        columns: dict[str, Tree],
        starts: np.ndarray,
        sizes: np.ndarray,
        terminated: np.ndarray,
        inner_terminals: np.ndarray | None = None,
    ) -> Log:
        """Add `done` to the other columns: where episodes terminate, and at these rows inside them."""
        done = np.zeros(starts[-1], bool)
        done[starts[1:][terminated] - 1] = True
        if inner_terminals is not None:
            done[inner_terminals] = True
        if NEXT_MASK not in columns and len(getattr(mask := columns.get(MASK), "shape", ())) == 2:
            unknown = Stored(np.ones((len(sizes), mask.shape[1]), mask.dtype))  # type: ignore[union-attr]
            columns = {**columns, NEXT_MASK: Following(columns[MASK], unknown, starts)}
        usual = {name: columns[name] for name in ("obs", "action", "reward", "next_obs")}
        return cls({**usual, "done": Stored(done), **columns}, starts, sizes, terminated)

    @classmethod
    def chain(cls, logs: Sequence[Log]) -> Log:
        lengths = np.concatenate([np.diff(log.starts) for log in logs])
        offsets = np.concatenate([log.first_steps for log in logs])
        in_doubt = np.concatenate(
            [np.zeros(len(log.sizes), bool) if log.may_terminate is None else log.may_terminate for log in logs]
        )
        return cls(
            map_tree(lambda *parts: Chained(parts), *(log.columns for log in logs)),
            np.concatenate([[0], lengths.cumsum()]),
            np.concatenate([log.sizes for log in logs]),
            np.concatenate([log.terminated for log in logs]),
            copy_of=_copies(logs),
            lost_reward=sum(log.lost_reward for log in logs),
            roles=logs[0].roles,
            times=_if_all_have([log.times for log in logs]),
            numbers=_if_all_have([log.numbers for log in logs]),
            logged_rewards=Chained([log.logged_rewards or log.columns["reward"] for log in logs]),
            offsets=offsets if offsets.any() else None,
            may_terminate=in_doubt if in_doubt.any() else None,
        )

    def in_stretches(self, length: int) -> Log:
        """With each episode cut into truncated ones of about that length. Every transition stays."""
        rows = np.diff(self.starts)
        counts = np.maximum(np.round(rows / length), 1).astype(np.int64)
        owner, place = np.repeat(np.arange(len(rows)), counts), rows_of(np.zeros_like(counts), counts)
        starts = np.append(self.starts[owner] + rows[owner] * place // counts[owner], self.starts[-1])
        last = place == counts[owner] - 1
        sizes = np.diff(starts) - last * (rows - self.sizes)[owner]
        copy_of = None if self.copy_of is None else self.copy_of[owner] * counts.max() + place
        terminated = last & self.terminated[owner]
        cut = replace(self, starts=starts, sizes=sizes, terminated=terminated, stretch=length, copy_of=copy_of)
        return replace(cut, offsets=None, ids=None, may_terminate=None)

    def as_terminated(self) -> Log:
        """The other reading of the episodes that `may_terminate`."""
        if (chosen := self.may_terminate) is None:
            return self
        done = np.zeros(self.starts[-1], bool)
        done[self.terminal_rows] = done[self.starts[1:][chosen] - 1] = True
        sizes, columns = np.where(chosen, np.diff(self.starts), self.sizes), {**self.columns, "done": Stored(done)}
        return replace(self, columns=columns, sizes=sizes, terminated=self.terminated | chosen, may_terminate=None)

    @property
    def first_steps(self) -> np.ndarray:
        """(E,) the `offsets`, or zeros."""
        return np.zeros(len(self.sizes), np.int64) if self.offsets is None else self.offsets

    def episode_of(self, rows: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(rows, "right") - 1

    def to(self, device: torch.device) -> Log:
        moved: dict[int, Column] = {}
        return replace(self, columns=map_tree(lambda column: column.to(device, moved), self.columns))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in leaves(self.columns).values())

    @property
    def rewards(self) -> np.ndarray:
        column = self.columns["reward"]
        return column.take(np.arange(len(column))).cpu().numpy()

    @property
    def limited(self) -> np.ndarray:
        """(N, limits)"""
        if not self.spec.objective.limits:
            return np.zeros((self.starts[-1], 0), np.float32)
        return self.columns[LIMITED].take(np.arange(self.starts[-1])).cpu().numpy()

    @cached_property
    def weights(self) -> np.ndarray | None:
        """(N,) float64, if the log has a weight for each row."""
        column = self.columns.get("weight")
        if not isinstance(column, Column) or column.row_bytes != column.dtype.itemsize:
            return None
        return column.take(np.arange(len(column))).cpu().numpy().reshape(-1).astype(np.float64)

    @property
    def reward_share(self) -> float:
        """The share of the logged reward, by its absolute value, that reaches a transition."""
        column, unlearned = self.columns["reward"], self.starts[1:][self.sizes < np.diff(self.starts)] - 1
        if not (unused := float(column.take(unlearned).abs().sum()) + self.lost_reward):
            return 1.0
        total = sum(np.abs(column.span(rows)).sum(dtype=np.float64) for rows in blocks(len(column), 4))
        return max(1 - unused / float(total + self.lost_reward), 0.0)

    @cached_property
    def terminal_rows(self) -> np.ndarray:
        """The rows that are `done`, in order. Most logs have them only at the ends of episodes."""
        column = self.columns["done"]
        return np.flatnonzero(column.take(np.arange(len(column))).cpu().numpy())

    @property
    def inner_terminals(self) -> np.ndarray:
        return np.setdiff1d(self.terminal_rows, self.starts[1:] - 1, assume_unique=True)

    def until_terminal(self, rows: np.ndarray, last: np.ndarray) -> np.ndarray:
        """For each row, the first from there on that is `done`, if that comes before `last`."""
        terminals = self.terminal_rows
        if len(terminals) == np.count_nonzero(self.terminated):
            return last
        found = terminals.take(terminals.searchsorted(rows), mode="clip")
        return np.where(found >= rows, np.minimum(found, last), last)

    @cached_property
    def returns(self) -> np.ndarray:
        """(E,) every logged reward counts, also that of a last row which makes no transition."""
        return np.add.reduceat(self.rewards, self.starts[:-1], dtype=np.float64)

    @cached_property
    def episode_times(self) -> np.ndarray | None:
        """(E,) when each episode starts: by the step column, or else by the first feature that is a timestamp."""
        firsts = self.starts[:-1]
        found = None if self.times is None else self.times[firsts]
        spans = [span for feature, span in self.spec.spans() if isinstance(feature, Time)]
        if found is None and spans:
            obs = self.columns["obs"]
            parts = (obs.take(firsts[rows]).cpu().numpy() for rows in blocks(len(firsts), obs.row_bytes))
            found = np.concatenate([part.reshape(len(part), -1)[:, spans[0].start].copy() for part in parts])
        if found is None or not len(known := np.flatnonzero(~np.isnan(found))):
            return None
        # An episode with no time takes that of the one before it.
        return found[known[np.maximum(known.searchsorted(np.arange(len(found)), "right") - 1, 0)]].astype(np.float64)

    @cached_property
    def time_ranks(self) -> np.ndarray:
        """(E,) the rank of each episode's time, within [-1, 1]. Equal times share one. Zeros with no times."""
        if (times := self.episode_times) is None:
            return np.zeros(len(self.sizes), np.float32)
        among = np.sort(times) if self.all_times is None else self.all_times
        doubled = among.searchsorted(times) + among.searchsorted(times, "right")
        return ((doubled - len(among)) / max(len(among) - 1, 1)).astype(np.float32)

    @cached_property
    def returns_to_go(self) -> np.ndarray:
        """(N,) the sum of rewards from each row to its episode's end."""
        rewards = self.rewards
        running = rewards.cumsum(dtype=np.float64)
        at_end = np.repeat(running[self.starts[1:] - 1], np.diff(self.starts))
        return (at_end - running + rewards).astype(np.float32)


def _if_all_have(arrays: list[Any]) -> np.ndarray | None:
    return None if any(each is None for each in arrays) else np.concatenate(arrays)


def _copies(logs: Sequence[Log]) -> np.ndarray | None:
    """Logs are compared only if their episodes are as long, which spares the others a checksum."""
    shapes = [log.starts.tobytes() for log in logs]
    repeats, offsets, total, numbers = Counter(shapes), dict[Any, int](), 0, []
    for log, shape in zip(logs, shapes, strict=True):
        compared = leaves({name: log.columns[name] for name in ("obs", "action")}) if repeats[shape] > 1 else {}
        key = shape, *(column.checksum() for column in compared.values())
        own = np.arange(len(log.sizes)) if log.copy_of is None else log.copy_of
        numbers.append(own + offsets.setdefault(key, total))
        total += int(own.max()) + 1
    joined = np.concatenate(numbers)
    return joined if len(np.unique(joined)) < len(joined) else None


def rows_of(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The rows start, start + 1, ... of each run in turn, in the smallest type that holds them."""
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    dtype = np.int32 if (starts + lengths).max(initial=0) < 2**31 - 2**16 else np.int64
    steps = np.ones(lengths.sum(), dtype)
    steps[lengths.cumsum() - lengths] = starts - np.concatenate([[0], (starts + lengths - 1)[:-1]])
    return np.cumsum(steps, out=steps)


def breaks(obs: Tree, next_obs: Tree) -> np.ndarray:
    """(N,) whether a row's next observation differs from the following row's observation; false for the last."""
    pairs = list(zip(leaves(obs).values(), leaves(next_obs).values(), strict=True))
    found = np.zeros(len(pairs[0][0]), bool)
    for now, following in pairs:
        for rows in blocks(len(now) - 1, now.row_bytes):
            first, second = following.span(rows), now.span(slice(rows.start + 1, rows.stop + 1))
            if (differs := first != second).any():
                differs &= (first == first) | (second == second)  # two gaps are alike
            found[rows.start + np.flatnonzero(differs) // differs[0].size] = True
    return found
