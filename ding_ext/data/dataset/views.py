"""Makes a batch of a log's rows: plain, n-step, stacked, with a history or in windows. None crosses an episode's end.

torch is imported late. A stream's workers load this module, and most of them need no torch, which takes seconds.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ding_ext.data.table import Table
from ding_ext.errors import SettingError
from ding_ext.spec.history import HISTORY, NEXT_HISTORY
from ding_ext.spec.matching import action_converter
from ding_ext.spec.objective import LIMITED, Objective
from ding_ext.spec.spec import NEXT_MASK, ActionSpace, Spec
from ding_ext.tree import Tree, map_tree

if TYPE_CHECKING:
    import torch

    from ding_ext.data.episodes.columns import Column
    from ding_ext.data.episodes.log import Log

Batch = dict[str, Tree]


@dataclass(frozen=True)
class View:
    frames: int = 1
    n_step: int = 1
    gamma: float | None = None
    window: int | None = None
    #: Adds the next logged action. Windows then also have `next_obs` and its mask, which they otherwise leave out.
    next_action: bool = False
    #: Makes each action the `n_step` from its row on, as (B, n_step, ...). An episode's last stands in for later ones.
    chunks: bool = False
    #: Spares the gathering of next observations.
    without_next: bool = False
    #: Adds `time`: the rank of the episode's time within the whole log, in [-1, 1]. Zeros if the log has no times.
    time: bool = False
    #: Adds that many earlier steps, as `history` and `next_history`. `spec/history.py` has their layout.
    history: int = 0

    @property
    def lookback(self) -> int:
        """The most rows before a row that it reads."""
        return max(self.frames - 1, self.history)

    @property
    def looks_ahead(self) -> bool:
        return bool(self.window or self.gamma is not None or self.next_action)

    def gather(self, log: Log, rows: np.ndarray) -> Batch:
        if self == PLAIN:
            return map_tree(lambda column: column.take(rows), log.columns)
        if self.time:
            batch = replace(self, time=False).gather(log, rows)
            ranks = log.time_ranks[log.episode_of(rows)]
            ranks = ranks if self.window is None else ranks[:, None].repeat(self.window, 1)
            return {**batch, "time": _tensor(ranks, batch["reward"].device)}
        episodes = log.episode_of(rows)
        first = log.starts[episodes]
        last = first + log.sizes[episodes] - 1
        if self.window is not None:
            return self._windows(log, rows, first, last, self.window)
        return self._transitions(log, rows, first, last)

    def _transitions(self, log: Log, rows: np.ndarray, first: np.ndarray, last: np.ndarray) -> Batch:
        reached = np.minimum(rows + (self.n_step - 1), log.until_terminal(rows, last) if self.n_step > 1 else last)
        batch: Batch = {}
        for name, tree in log.columns.items():
            if name == "obs":
                batch[name] = self._obs(tree, rows, first)
            elif name == "next_obs":
                batch.update({} if self.without_next else {name: self._next_obs(log, reached, first)})
            elif name == "action" and self.chunks:
                batch[name] = self._chunk(tree, rows, reached)
            elif name == "reward" and self.gamma is not None:
                batch[name] = self._returns(tree, rows, reached, self.gamma)
            else:
                batch[name] = _take(tree, reached if name in ("done", NEXT_MASK) else rows)
        if self.history:
            batch[HISTORY] = self._history(log, rows, first)
            batch[NEXT_HISTORY] = self._history(log, reached + 1, first)
        if self.gamma is not None:
            discounts = (self.gamma ** np.arange(1, self.n_step + 1)).astype(np.float32)
            batch["value_gamma"] = _tensor(discounts[reached - rows], batch["reward"].device)
        if self.next_action and self.chunks:
            known = reached < last
            batch["next_action"] = self._chunk(log.columns["action"], reached + known, last)
            batch["next_action_known"] = _tensor(known.astype(np.float32), batch["reward"].device)
        elif self.next_action:
            batch.update(_next_action(log, reached))
        return batch

    def _chunk(self, actions: Column, rows: np.ndarray, last: np.ndarray) -> torch.Tensor:
        return actions.take(np.minimum(rows[:, None] + np.arange(self.n_step), last[:, None]))

    def _returns(self, rewards: Column, rows: np.ndarray, reached: np.ndarray, gamma: float) -> torch.Tensor:
        ahead = np.arange(self.n_step)[:, None]
        values = rewards.take(np.minimum(rows + ahead, reached))  # (n, B)
        weights = (gamma**ahead).astype(np.float32) * (rows + ahead <= reached)
        values *= _tensor(weights, values.device)
        # Added in turn: a reduction's order, and so its last bit, would depend on the number of rows.
        return sum(values[1:], values[0])

    def _obs(self, obs: Tree, rows: np.ndarray, first: np.ndarray) -> Tree:
        """(..., frames, *shape), oldest first. The first frame stands in for earlier ones, as in Gymnasium."""
        if self.frames == 1:
            return _take(obs, rows)
        return _take(obs, np.maximum(rows[..., None] + np.arange(1 - self.frames, 1), first[..., None]))

    def earlier(self, log: Log, rows: np.ndarray) -> Batch:
        return self._history(log, rows, log.starts[log.episode_of(rows)])

    def _history(self, log: Log, rows: np.ndarray, first: np.ndarray) -> Batch:
        """The steps before each row, with zeros before the episode's start."""
        wanted = rows[:, None] + np.arange(-self.history, 0)
        steps = _take({name: log.columns[name] for name in ("obs", "action")}, np.maximum(wanted, first[:, None]))
        device = steps["action"].device
        _blank(steps, wanted < first[:, None], device)
        return {**steps, "length": _tensor(np.minimum(rows - first, self.history), device)}

    def _next_obs(self, log: Log, rows: np.ndarray, first: np.ndarray) -> Tree:
        newest = _take(log.columns["next_obs"], rows)
        if self.frames == 1:
            return newest
        frames = (rows[..., None] + np.arange(2 - self.frames, 2)).clip(first[..., None], rows[..., None])
        stacks = _take(log.columns["obs"], frames)
        map_tree(lambda stack, frame: stack.select(rows.ndim, -1).copy_(frame), stacks, newest)
        return stacks

    def _windows(self, log: Log, rows: np.ndarray, first: np.ndarray, last: np.ndarray, length: int) -> Batch:
        """(B, length, ...) from each row on, with zeros after the episode's end."""
        wanted = rows[:, None] + np.arange(length)
        mask = wanted <= last[:, None]
        steps = np.minimum(wanted, last[:, None])
        batch = {
            name: self._obs(tree, steps, first[:, None]) if name == "obs" else _take(tree, steps)
            for name, tree in log.columns.items()
            if name != "next_obs" and (name != NEXT_MASK or self.next_action)
        }
        if self.next_action:
            batch.update(_next_action(log, steps), next_obs=self._next_obs(log, steps, first[:, None]))
        device = batch["reward"].device
        batch["return_to_go"] = _tensor(log.returns_to_go.take(steps), device)
        batch["timestep"] = _tensor(steps - first[:, None], device)
        _blank(batch, ~mask, device)
        batch["mask"] = _tensor(mask, device)
        return batch


PLAIN = View()


@dataclass(frozen=True)
class ViewSpec:
    """What a config asks of any data: a view, and rewards as `reward * scale + shift`."""

    view: View = PLAIN
    reward_scale: float = 1.0
    reward_shift: float = 0.0
    #: The codes that the policy knows.
    spec: Spec | None = None
    #: What pictures are shrunk to, if they are.
    image_size: int | None = None

    @property
    def needs_episodes(self) -> bool:
        return replace(self.view, without_next=False, time=False) != PLAIN

    @property
    def changes_rewards(self) -> bool:
        objective = self.spec.objective if self.spec else Objective()
        return (self.reward_scale, self.reward_shift) != (1, 0) or bool(objective.outliers) or objective.is_priced

    def rewards(self, logged: np.ndarray, limited: np.ndarray | None) -> np.ndarray:
        """As the policy learns from them."""
        logged = logged if self.spec is None else self.spec.objective.learned(logged, limited)
        return logged * np.float32(self.reward_scale) + np.float32(self.reward_shift)

    def of_table(self, table: Table) -> Table:
        """For rows that do not know their episodes. Those that have a view's columns already are taken as they are."""
        view = self.view
        lacks_steps = view.gamma is not None and "value_gamma" not in table
        lacks_actions = view.next_action and "next_action" not in table
        if view.lookback or lacks_steps or lacks_actions or (view.window and "return_to_go" not in table):
            raise SettingError(
                "Frame stacks, histories, n-step returns, chunks, windows and next actions need episodes, and these "
                "rows come as plain columns. Give episodes, or let `read` return an OfflineDataset."
            )
        to_indices = self.spec and action_converter(ActionSpace(), self.spec.action)
        if to_indices and "action" in table:
            table = {**table, "action": to_indices(table["action"])}
        if view.next_action and "next_action_known" not in table:
            table = {
                **table,
                "next_action_known": np.ones(table["next_action"].shape[: 2 if view.window else 1], np.float32),
            }
        if view.time and "action" in table:
            table = {**table, "time": np.zeros(table["action"].shape[: 2 if view.window else 1], np.float32)}
        if not self.changes_rewards or "reward" not in table:
            return table
        return {**table, "reward": self.rewards(table["reward"], table.get(LIMITED))}


def _next_action(log: Log, rows: np.ndarray) -> Batch:
    """After an episode's last row no action is known, unless the log has a column of them."""
    if "next_action" in log.columns:
        actions, known = log.columns["next_action"].take(rows), np.ones(rows.shape, bool)
    else:
        known = rows + 1 < log.starts[log.episode_of(rows) + 1]
        actions = log.columns["action"].take(rows + known)
    return {"next_action": actions, "next_action_known": _tensor(known.astype(np.float32), actions.device)}


def _blank(steps: Tree, padding: np.ndarray, device: torch.device) -> None:
    """Set the steps that (B, steps) flags mark to 0, in place."""
    if len(places := _tensor(np.flatnonzero(padding), device)):
        map_tree(lambda values: values.flatten(0, 1).index_fill_(0, places, 0), steps)


def _tensor(values: np.ndarray, device: torch.device) -> torch.Tensor:
    import torch

    from ding_ext.upload import send

    return send(torch.from_numpy(values), device)


def _take(tree: Tree, rows: np.ndarray) -> Tree:
    return map_tree(lambda column: column.take(rows), tree)
