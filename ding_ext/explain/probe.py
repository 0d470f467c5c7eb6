"""A policy as a function from rows of numbers to rows of numbers, so that any of its inputs can be changed.

A row holds the observation, the earlier steps of a policy with history, and the mask, all as a log stores them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ding_ext.acting.actor import Actor
from ding_ext.acting.rollout import State
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import require_fit
from ding_ext.data.dataset.views import View
from ding_ext.data.episodes.columns import blocks
from ding_ext.explain.variables import Variable, plain_number, shown, variables_of
from ding_ext.models.states import flattened, unflattened
from ding_ext.spec.features import Category, Feature
from ding_ext.spec.inputs import Observation
from ding_ext.spec.spec import MASK
from ding_ext.tree import Tree, leaves, map_tree, slice_rows


class Probe:
    def __init__(self, actor: Actor, log: OfflineDataset) -> None:
        processor = actor.processor
        self.actor = actor
        self.log = replace(log.recoded(processor.spec if processor.has_spec else None), view=View())
        require_fit(processor, self.log.stack_frames(processor.frames))
        self.log = self.log.with_view(history=processor.history)
        first = self.log[:1]
        like = _inputs(first["obs"], first.get("history"))
        # A new row may have a fraction where the log has only whole numbers.
        self._like = {
            **like,
            "obs": map_tree(lambda part: part if part.is_floating_point() else part.double(), like["obs"]),
        }
        self.width = self.logged(np.arange(1)).shape[1]
        places = np.arange(self.width, dtype=np.float64)[None]
        columns = unflattened(places, map_tree(lambda part: part.long(), like))[0]

        #: The action's parts. Their columns are those of what `actions` gives.
        self.parts = _parts(actor, self.log)
        shapes = {name: part.shape[1:] for name, part in leaves(first["obs"], "obs").items()}
        self.present = variables_of(processor.spec, shapes)
        self.variables = list(self.present)
        for lag in range(1, processor.history + 1):
            for name, now in (("obs", self.present), ("action", self.parts)):
                then = flattened(slice_rows(columns["history"][name], np.s_[:, -lag]), None)[0].astype(int)
                ago = f"{lag} step{'s' * (lag > 1)} ago"
                self.variables += [
                    Variable(f"{each.name} {ago}", each.feature, then[each.columns], lag) for each in now
                ]
        #: The column that says how many of the earlier steps are real.
        self.length = int(columns["history"]["length"]) if processor.history else None
        self.mask = None
        if processor.spec.mask is not None and processor.spec.has_mask_column:
            name = processor.spec.mask.name
            self.mask = Variable(name, Feature(name), np.arange(flattened(like, None).shape[1], self.width))

    def sample(self, most: int, log: OfflineDataset | None = None) -> np.ndarray:
        """That many of the log's transitions, or all, in a random order. Where they have weights, by those."""
        log, random = log or self.log, np.random.default_rng(0)
        count = min(most, len(log))
        if log.log.weights is None or not (weights := log.row_weights).any():
            return random.choice(len(log), count, replace=False)
        return random.choice(len(log), count, p=weights / weights.sum())

    def logged(self, transitions: np.ndarray, log: OfflineDataset | None = None) -> np.ndarray:
        batch, spec = (log or self.log)[transitions], self.actor.processor.spec
        mask = batch.get(MASK, torch.ones(len(transitions), len(self.actor.labels))) if spec.has_mask_column else None
        return self.rows(State(batch["obs"], mask, history=batch.get("history")))

    def rows(self, given: State | Observation) -> np.ndarray:
        """(B, width)"""
        mask, spec = given.mask, self.actor.processor.spec
        if spec.has_mask_column and mask is None:
            mask = torch.ones(len(flattened(given.obs, None)), len(self.actor.labels))
        in_order = map_tree(lambda _, part: part, self._like, _inputs(given.obs, given.history))
        return flattened(in_order, mask if spec.has_mask_column else None)

    def state(self, rows: np.ndarray) -> State:
        """A policy that remembers more than `offline.history` is at an episode's start."""
        inputs, mask = unflattened(rows, self._like)
        mask = self.actor.processor.mask_in(inputs["obs"], stacked=False) if mask is None else mask
        return self.actor.observe(Observation(inputs["obs"], mask, history=inputs.get("history")), None)

    def actions(self, rows: np.ndarray) -> np.ndarray:
        """(B, parts) greedy actions as a log stores them. Of a chunk, the first; of a flow, that from no noise."""
        found, noise = [], adapter_of(self.actor.algorithm).noise_size
        for block in blocks(len(rows), 8 * max(self.width, 256)):
            count = len(rows[block])
            action = self.actor.choose(self.state(rows[block]), torch.zeros(count, noise) if noise else None).action
            assert action is not None
            found.append(action.reshape(count, -1)[:, : len(self.parts)].numpy())
        return np.concatenate(found).astype(np.float64)

    def stored(self, actions: np.ndarray) -> torch.Tensor:
        """From (B, parts) to the type and shape of the log's column."""
        column = self.log.log.columns["action"]
        return torch.from_numpy(actions.astype(column.dtype)).reshape(len(actions), *column.shape[1:])

    def named(self, actions: np.ndarray) -> list[Any]:
        """As plain data, with the log's own labels and names."""
        if self.actor.chunk_steps:
            return _plain(self.stored(actions).tolist())
        logged = self.actor.as_logged(self.stored(actions))
        return _plain(logged.tolist() if isinstance(logged, np.ndarray) else logged.to_dict("records"))

    def values(self, rows: np.ndarray, variable: Variable) -> np.ndarray:
        """(B,) of a single variable. A step before the episode's start is a gap."""
        values = rows[:, variable.columns[0]]
        return np.where(rows[:, self.length] < variable.lag, np.nan, values) if variable.lag else values

    def has(self, row: np.ndarray, variable: Variable) -> bool:
        return bool(not variable.lag or variable.lag <= row[self.length])

    def cell(self, row: np.ndarray, variable: Variable) -> Any:
        if variable is self.mask:
            return [label for label, flag in zip(self.actor.labels, row[variable.columns], strict=True) if flag]
        return variable.cell(row[variable.columns[0]]) if variable.is_single else f"({variable.feature.describe()})"


def _inputs(obs: Tree, history: Tree) -> Tree:
    return {"obs": obs} if history is None else {"obs": obs, "history": history}


def _parts(actor: Actor, log: OfflineDataset) -> list[Variable]:
    """Labels that are stored by their index are shown as text. Any others stand for themselves."""
    space, column = actor.processor.spec.action, log.log.columns["action"]
    size = int(np.prod(column.shape[1:]))
    numbered = [f"{space.name}[{place}]" for place in range(size)] if size > 1 else [space.name]
    names = space.parts if len(space.parts) == size else numbered
    labels: Sequence[tuple[Any, ...]]
    if column.dtype.kind == "f":
        labels = space.labels or [()] * size
    elif size == 1 and actor.labels:
        labels = [tuple(map(shown, actor.labels))]
    else:
        labels = [tuple(np.unique(each).tolist()) for each in column.span(slice(None)).reshape(-1, size).T]
    kinds = [Category(name, categories=own) if own else Feature(name) for name, own in zip(names, labels, strict=True)]
    return [Variable(feature.name, feature, np.array([place])) for place, feature in enumerate(kinds)]


def _plain(cells: Any) -> Any:
    if isinstance(cells, dict):
        return {name: _plain(cell) for name, cell in cells.items()}
    if isinstance(cells, list):
        return list(map(_plain, cells))
    return plain_number(cells) if isinstance(cells, float) else cells
