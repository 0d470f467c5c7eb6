"""A small decision tree that acts as much like a policy as it can."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor

from ding_ext.acting.actor import Actor
from ding_ext.acting.rollout import State
from ding_ext.explain.probe import Probe
from ding_ext.explain.variables import Variable, shown

#: A larger tree is grown and then pruned, as a split may pay only through those below it.
_MOST_LEAVES, _GROWN_LEAVES = 8, 48
#: A leaf must take this share off the error of a constant action. Rounding a threshold may move as many of its rows.
_LEAST_GAIN = 0.005
_MOST_LABELS = 24
_DAY, _WEEKDAYS = 86_400, ("Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday")


@dataclass(frozen=True)
class _Split:
    """It looks at a number, a time's hour, or a flag for one label or weekday."""

    variable: Variable
    kind: str
    #: The label or weekday.
    level: float = 0.0
    #: An infinite one sets only the gaps apart.
    threshold: float = 0.5
    #: Whether a gap goes with the lower values. None if there were no gaps; they then go with the higher.
    gaps_below: bool | None = None

    def values(self, probe: Probe, rows: np.ndarray) -> np.ndarray:
        values = probe.values(rows, self.variable).astype(np.float64)
        if self.kind in ("label", "weekday"):
            return 1.0 * ((values if self.kind == "label" else values // _DAY % 7) == self.level)
        return values % _DAY // 3600 if self.kind == "hour" else values

    def below(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values), bool(self.gaps_below), values <= self.threshold)

    def conditions(self) -> tuple[str, str]:
        """In words: the lower side, and the higher."""
        name, level = self.variable.name, self.level
        if self.kind in ("label", "weekday"):
            label = shown(self.variable.cell(level)) if self.kind == "label" else f"a {_WEEKDAYS[int(level)]}"
            others = [shown(each) for value, each in self.variable.labels.items() if value != level]
            other = others[0] if len(others) == 1 and not self.variable.lag else f"not {label}"
            return f"{name} is {other}", f"{name} is {label}"
        if math.isinf(self.threshold):
            return f"{name} is known", f"{name} is missing"
        name = f"the hour of {name}" if self.kind == "hour" else name
        gaps = [" or missing" * (self.gaps_below is side) for side in (True, False)]
        return f"{name} ≤ {self.threshold:.12g}{gaps[0]}", f"{name} > {self.threshold:.12g}{gaps[1]}"


@dataclass(frozen=True)
class _Node:
    #: (options, parts): it takes the first that the mask allows.
    actions: np.ndarray
    #: The error on its rows if it is a leaf, as a share of the whole tree's at its root.
    error: float
    split: _Split | None = None
    children: tuple[_Node, ...] = ()

    def pruned(self, price: float) -> tuple[_Node, float, int]:
        """The subtree with the least error plus that price for each leaf; that sum; and its number of leaves."""
        leaf = replace(self, children=()), self.error + price, 1
        if not self.children:
            return leaf
        children, costs, leaves = zip(*(child.pruned(price) for child in self.children), strict=True)
        return (replace(self, children=children), sum(costs), sum(leaves)) if sum(costs) < leaf[1] else leaf


class PolicyTree:
    def __init__(self, probe: Probe, rows: np.ndarray) -> None:
        """It is fitted to what the policy does in these rows."""
        self._probe, self._targets = probe, probe.actions(rows)
        self._is_label = np.array([bool(part.labels) for part in probe.parts])
        self._variance = np.where(self._is_label, 1, self._targets.var(0)).clip(1e-12)
        space, self._allowed = probe.actor.processor.spec.action, self._mask(rows)
        #: The part that the mask is for.
        self._masked = space.masked or 0 if len(probe.parts) > 1 else 0
        self._splits = [split for each in probe.variables if each.is_single for split in self._splits_on(each, rows)]
        self._inputs = np.column_stack([each.values(probe, rows) for each in self._splits])
        grown = DecisionTreeRegressor(max_leaf_nodes=_GROWN_LEAVES, min_samples_leaf=_LEAST_GAIN, random_state=0)
        root = self._node(grown.fit(self._inputs, self._encoded()).tree_, 0, np.arange(len(rows)))
        price = _LEAST_GAIN * root.error
        while root.pruned(price)[2] > _MOST_LEAVES:
            price *= 1.2
        self.root = root.pruned(price)[0]

    def actions(self, rows: np.ndarray) -> np.ndarray:
        found, mask = np.zeros((len(rows), len(self._is_label))), self._mask(rows)
        for _, node, places in self.walk(rows):
            if not node.children:
                found[places] = self.taken(node, len(places), None if mask is None else mask[places])
        return found

    def walk(self, rows: np.ndarray) -> Iterator[tuple[tuple[str, ...], _Node, np.ndarray]]:
        """Each node, parents first, with the conditions that lead to it and the places of the rows that meet them."""
        pending: list[tuple[tuple[str, ...], _Node, np.ndarray]] = [((), self.root, np.arange(len(rows)))]
        while pending:
            path, node, places = pending.pop()
            yield path, node, places
            if node.children and node.split is not None:
                below = node.split.below(node.split.values(self._probe, rows[places]))
                sides = zip(node.split.conditions(), node.children, (below, ~below), strict=True)
                branches = [((*path, text), child, places[side]) for text, child, side in sides]
                pending += branches[::-1] if node.split.kind in ("number", "hour") else branches

    def taken(self, node: _Node, count: int, mask: np.ndarray | None) -> np.ndarray:
        if mask is None:
            return node.actions[np.zeros(count, int)]
        codes = list(self._probe.parts[self._masked].labels)
        return node.actions[mask[:, [codes.index(label) for label in node.actions[:, self._masked]]].argmax(1)]

    def _mask(self, rows: np.ndarray) -> np.ndarray | None:
        mask = self._probe.state(rows).mask if self._probe.actor.processor.spec.mask else None
        return None if mask is None else mask.numpy()

    def _splits_on(self, variable: Variable, rows: np.ndarray) -> list[_Split]:
        if variable.labels:
            values = self._probe.values(rows, variable)
            return [_Split(variable, "label", float(level)) for level in _commonest(values[~np.isnan(values)])]
        if variable.is_time:
            return [_Split(variable, "hour"), *(_Split(variable, "weekday", day) for day in range(7))]
        return [_Split(variable, "number")]

    def _encoded(self) -> np.ndarray:
        """Squared error on one-hots is Gini impurity, so one regression tree serves labels, numbers and both."""
        parts = zip(self._targets.T, self._is_label, self._variance, strict=True)
        return np.column_stack(
            [each[:, None] == _commonest(each) if is_label else each / size**0.5 for each, is_label, size in parts]
        )

    def _node(self, grown: Any, index: int, places: np.ndarray) -> _Node:
        node = _Node(self._options(places), 0.0)
        misses = self.taken(node, len(places), None if self._allowed is None else self._allowed[places])
        misses = misses - self._targets[places]
        node = replace(node, error=float(np.where(self._is_label, misses != 0, misses**2 / self._variance).sum()))
        if grown.children_left[index] < 0:
            return node
        values = self._inputs[places, grown.feature[index]]
        known = values[~np.isnan(values)]
        gaps_below = bool(grown.missing_go_to_left[index]) if len(known) < len(values) else None
        threshold = _rounded(grown.threshold[index], known)
        split = replace(self._splits[grown.feature[index]], threshold=threshold, gaps_below=gaps_below)
        below = split.below(values)
        if below.all() or not below.any():
            return node
        sides = (grown.children_left[index], places[below]), (grown.children_right[index], places[~below])
        children = tuple(self._node(grown, *side) for side in sides)
        return replace(node, split=split, children=children)

    def _options(self, places: np.ndarray) -> np.ndarray:
        """With a mask, one action for each label, in the order of how often the policy takes it where it may."""
        if self._allowed is None:
            return self._typical(self._targets[places])[None]
        codes, targets = np.array(list(self._probe.parts[self._masked].labels)), self._targets[places]
        takes = targets[:, self._masked, None] == codes
        options = []
        for label in np.argsort(-takes.sum(0) / (self._allowed[places].sum(0) + 1), kind="stable"):
            pools = targets[takes[:, label]], self._targets[self._targets[:, self._masked] == codes[label]], targets
            options.append(self._typical(next(each for each in pools if len(each))))
            options[-1][self._masked] = codes[label]
        return np.array(options)

    def _typical(self, actions: np.ndarray) -> np.ndarray:
        """The commonest labels, and the mean of the numbers that go with them, to a hundredth of their spread."""
        for place in np.flatnonzero(self._is_label):
            actions = actions[actions[:, place] == _commonest(actions[:, place])[0]]
        decimals = 2 - np.floor(np.log10(self._variance) / 2).astype(int)
        return np.array([round(mean, places) for mean, places in zip(actions.mean(0), decimals, strict=True)])


class TreeActor(Actor):
    """Follows the tree, and reads its observations and keeps its history as the policy does."""

    def __init__(self, tree: PolicyTree, probe: Probe) -> None:
        super().__init__(probe.actor.algorithm, probe.actor.processor, probe.actor.settings)
        self._tree, self._probe = tree, probe
        self.trained_on = probe.actor.trained_on

    def choose(self, state: State, noise: Tensor | None = None) -> State:
        return replace(state, action=self._probe.stored(self._tree.actions(self._probe.rows(state))))


def _commonest(values: np.ndarray) -> np.ndarray:
    levels, counts = np.unique(values, return_counts=True)
    return levels[np.argsort(-counts, kind="stable")[:_MOST_LABELS]]


def _rounded(threshold: float, values: np.ndarray) -> float:
    """To the fewest digits that split the rows much as before. The tree acts on what is shown."""
    below = values <= threshold
    if below.all():
        return math.inf
    if below.any() and (values == values.round()).all() and len(np.unique(values)) <= 1 / _LEAST_GAIN:
        return float(values[below].max())
    tries = (float(f"{threshold:.{digits}g}") for digits in range(1, 18))
    return next(each for each in tries if np.mean((values <= each) != below) <= _LEAST_GAIN)
