"""A small clone of the logging policy, for the rows on which a trained one should not be trusted.

It is a linear model and a decision tree, on inputs that are clipped to the log's. So it is quick to fit, and gives an
action of the log however strange the row. Each labelled part is chosen given those before it, and then the numbers.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from ding_ext.spec.action_form import ActionForm

#: Of wider inputs, those that go most with the action are kept.
MOST_INPUTS = 64
_MOST_LEAVES, _MOST_STORED, _DEEPEST, _SMALLEST_LEAF = 256, 1 << 16, 12, 3
#: The commonest labels get a linear score, which lets the tree split across several inputs at once.
_SCORED_LABELS = 8
_FEW_STEPS = 3


class Stage(NamedTuple):
    """Predicts one labelled part, or all the numbers."""

    #: The places of its inputs, with their bounds, and the means that stand in for gaps.
    places: np.ndarray
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    #: (inputs, outputs) of the linear model.
    weights: np.ndarray
    #: For each node. Both of a leaf's (nodes, 2) children are itself.
    feature: np.ndarray
    threshold: np.ndarray
    children: np.ndarray
    #: (nodes, outputs): each label's share, or what to add to the linear model's numbers.
    value: np.ndarray

    def outputs(self, inputs: np.ndarray, are_labels: bool) -> np.ndarray:
        inputs = inputs[:, self.places]
        inputs = np.where(np.isnan(inputs), 0, np.minimum(np.maximum(inputs, self.low), self.high) - self.mean)
        linear = inputs @ self.weights
        value = self.value[self._leaves(_features(inputs, linear, are_labels))]
        return value if are_labels else value + linear

    def _leaves(self, features: np.ndarray) -> Any:
        if len(features) == 1:  # as a server asks: every node's way on at once, and then no array work
            goes_right, node = features[0, self.feature] > self.threshold, 0
            following = np.where(goes_right, self.children[:, 1], self.children[:, 0]).tolist()
            for _ in range(_DEEPEST):
                node = following[node]
            return [node]
        rows, nodes = np.arange(len(features)), np.zeros(len(features), np.int64)
        for _ in range(_DEEPEST):
            nodes = self.children[nodes, (features[rows, self.feature[nodes]] > self.threshold[nodes]).view(np.int8)]
        return nodes


def fit_clone(inputs: np.ndarray, actions: np.ndarray, form: ActionForm, weights: np.ndarray) -> list[Stage]:
    """`inputs` are (N, inputs), with the flags of any mask among them, and `actions` are in that `form`."""
    stages = []
    for part in form.labelled:
        stages.append(_fit(inputs, actions[:, part].astype(np.int64), weights, len(form.labels[part])))
        inputs = _with_label(inputs, actions[:, part])
    return [*stages, _fit(inputs, actions[:, form.numbers], weights, 0)] if form.numbers else stages


def cloned(stages: list[Stage], inputs: np.ndarray, form: ActionForm, mask: np.ndarray | None) -> np.ndarray:
    """The likeliest labels that the mask allows, and the mean numbers."""
    actions = np.empty((len(inputs), len(form.labels)))
    for stage, part in zip(stages, form.labelled, strict=False):
        shares = np.zeros((len(inputs), len(form.labels[part])), np.float32)
        shares[:, : stage.value.shape[1]] = stage.outputs(inputs, True)[:, : shares.shape[1]]
        actions[:, part] = (shares if mask is None or part != form.masked else np.where(mask, shares, -1)).argmax(1)
        inputs = inputs if stage is stages[-1] else _with_label(inputs, actions[:, part])
    if form.numbers:
        actions[:, form.numbers] = stages[-1].outputs(inputs, False)
    return actions


def _with_label(inputs: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return np.concatenate([inputs, codes[:, None] == np.arange(_SCORED_LABELS), codes[:, None]], 1)


def _features(inputs: np.ndarray, linear: np.ndarray, are_labels: bool) -> np.ndarray:
    """What the tree splits on. A label's score counts against the best."""
    against_best = [linear - linear.max(1, keepdims=True)] if are_labels else []
    return np.concatenate([inputs, linear, *against_best], 1).astype(np.float32)


def _fit(inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, labels: int) -> Stage:
    known = ~np.isnan(inputs)
    mean = np.nansum(inputs, 0) / known.sum(0).clip(1)
    inputs = np.where(known, inputs - mean, 0)
    spread = inputs.std(0)
    spread[spread <= 1e-12 * np.abs(mean)] = np.inf
    wanted = targets[:, None] == np.argsort(-np.bincount(targets))[:_SCORED_LABELS] if labels else targets
    centre, unit = wanted.mean(0), np.ones(wanted.shape[1]) if labels else wanted.std(0).clip(1e-12)
    wanted = (wanted - centre) / unit
    places = np.sort(np.argsort(-np.abs((inputs / spread).T @ wanted).max(1), kind="stable")[:MOST_INPUTS])
    inputs, spread, mean = inputs[:, places], spread[places], mean[places]
    slopes = Ridge().fit(inputs / spread, wanted, weights).coef_.reshape(wanted.shape[1], -1).T / spread[:, None]
    slopes *= unit
    if labels:
        tree = _tree(_features(inputs, inputs @ slopes, True), targets, weights, wanted.var(0).max(), labels)
    else:
        steps = DecisionTreeRegressor(max_depth=_FEW_STEPS, random_state=0).fit(inputs, wanted, weights)
        errors = (steps.predict(inputs).reshape(wanted.shape) - wanted, inputs @ slopes / unit - wanted)
        slopes *= errors[1].var(0) < 2 * errors[0].var(0)  # a slope only blurs a number that goes in a few steps
        left = wanted - inputs @ slopes / unit
        tree = _tree(_features(inputs, inputs @ slopes, False), left, weights, left.var(0).mean(), 0)
    nodes = tree.tree_
    if labels:
        value = np.zeros((nodes.node_count, labels))
        value[:, tree.classes_] = nodes.value[:, 0] + 1e-3 * nodes.value[0, 0]  # for a mask that forbids a leaf's own
    else:
        value = nodes.value[:, :, 0] * unit + centre
    children = np.stack([nodes.children_left, nodes.children_right], 1)
    children = np.where(children < 0, np.arange(len(children))[:, None], children)
    bounds = inputs.min(0) + mean, inputs.max(0) + mean
    return Stage(places, *bounds, mean, slopes, nodes.feature.clip(0), nodes.threshold, children, value.astype("f4"))


def _tree(features: np.ndarray, targets: np.ndarray, weights: np.ndarray, noise: float, labels: int) -> Any:
    """A split must explain more of the `noise`, a variance, than the best of all splits would by chance."""
    return (DecisionTreeClassifier if labels else DecisionTreeRegressor)(
        max_depth=_DEEPEST,
        max_leaf_nodes=max(min(_MOST_LEAVES, _MOST_STORED // max(labels, 1)), 2),
        min_samples_leaf=_SMALLEST_LEAF,
        min_impurity_decrease=2 * noise * math.log(features.size) / len(features),
        random_state=0,
    ).fit(features, targets, weights)
