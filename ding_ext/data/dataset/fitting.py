"""Completes a log's schema for a policy. It looks at the whole log, so that both parts of a split fit one model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ding_ext.data.episodes.columns import Column, blocks
from ding_ext.data.episodes.log import Log
from ding_ext.data.episodes.recoding import distinct_actions
from ding_ext.errors import DataError
from ding_ext.spec.spec import MASK, MOST_CATEGORIES, MOST_CHOICES, Feature, Spec
from ding_ext.tree import leaves

#: A policy that takes either kind of action takes this many whole numbers as choices, though they are stored as floats.
_FEW_CHOICES = 16
_EXACT_IN_FLOAT32 = 2**24


def with_features(log: Log, find_categories: bool) -> Spec:
    """With `find_categories`, an observation or a part of one that is a single whole number is the id of a state."""
    schema, parts = log.schema, leaves(log.columns["obs"], "obs")
    features = list(schema.features) or [Feature(name, shape=column.shape[1:]) for name, column in parts.items()]
    for index, column in enumerate(parts.values() if len(features) == len(parts) else ()):
        if features[index].kind != "number":
            continue
        if column.dtype == bool:
            features[index] = replace(features[index], kind="flag")
        elif column.dtype == np.uint8 and len(column.shape) > 2:
            features[index] = replace(features[index], kind="image")
        elif find_categories and len(column.shape) == 1 and (schema.table or column.dtype.kind != "f"):
            following = list(leaves(log.columns["next_obs"]).values())[index]
            if 2 < len(ids := _whole_values(column, following)) <= MOST_CATEGORIES:
                features[index] = replace(features[index], kind="category", categories=tuple(ids))
    return replace(schema, features=tuple(features), mask=mask_of(log))


def mask_of(log: Log) -> str | None:
    obs, actions = log.columns["obs"], log.columns["action"]
    if actions.dtype.kind == "f" or len(actions.shape) > 1:
        return None
    if len(getattr(log.columns.get(MASK), "shape", ())) == 2:
        return log.schema.mask or MASK
    return f"obs/{MASK}" if isinstance(obs, dict) and len(getattr(obs.get(MASK), "shape", ())) == 2 else None


def mask_column(log: Log) -> Column | None:
    name = mask_of(log)
    return None if name is None else log.columns["obs"][MASK] if name == f"obs/{MASK}" else log.columns[MASK]


def has_choices(log: Log, takes: str, discrete: bool | None) -> bool:
    """Say whether the actions are discrete, for a policy that `takes` continuous or discrete ones, or both."""
    actions = log.columns["action"]
    if actions.dtype.kind != "f" or takes == "continuous" or discrete is False:
        return actions.dtype.kind != "f"
    if not all(map(_is_whole, _spans(actions))):
        return False
    if takes == "discrete":
        return True
    if actions.row_bytes == actions.dtype.itemsize:
        return 1 < len(_whole_values(actions)) <= _FEW_CHOICES
    rows = (span.reshape(len(span), -1) for span in _spans(actions))
    return all((each >= 0).all() and (each.sum(1) == 1).all() for each in rows)  # one-hot


def action_counts(log: Log) -> dict[Any, int]:
    """How often each discrete action is taken, by its label, in order."""
    counts: Counter[Any] = Counter()
    for span in _spans(log.columns["action"]):
        labels, inverse = distinct_actions(span.astype(np.int64))
        counts.update(dict(zip(labels, np.bincount(inverse).tolist(), strict=True)))
        if len(counts) > MOST_CHOICES:
            raise DataError(
                f"The log has over {MOST_CHOICES:,} different actions. If they are amounts, pass --continuous."
            )
    return {log.schema.choices[label] if log.schema.choices else label: counts[label] for label in sorted(counts)}


def with_choices(schema: Spec, log: Log, heads: Any) -> Spec:
    """The policy chooses among the actions that the log takes; a vector, such as a MultiDiscrete one, is one choice.

    `heads` is the model's number of outputs if the user has set it, or True for a model of their own. Actions that
    can index those stay as they are.
    """
    if schema.choices:  # a mask may allow more than the log takes
        return replace(schema, choices=tuple(action_counts(log)))
    actions, mask = log.columns["action"], mask_column(log)
    if actions.dtype.kind != "f" and actions.shape[1:] and (heads is True or isinstance(heads, list | tuple)):
        return schema
    labels = list(action_counts(log))
    if actions.dtype.kind != "f" and not actions.shape[1:] and labels[0] >= 0:
        room = mask.shape[1] if mask is not None else MOST_CHOICES if heads is True else heads
        if labels[-1] < (room if isinstance(room, int) else len(labels)):
            return schema
    if mask is not None and mask.shape[1] != len(labels):
        raise DataError(f"The mask has {mask.shape[1]} flags, and the log's actions are {labels[:12]}.")
    return replace(schema, choices=tuple(labels))


def with_reward_scale(schema: Spec, log: Log, how: Literal["scale", "standardise"]) -> Spec:
    """Bring rewards to a size of one. A shift changes no ranking of policies only where all episodes are as long."""
    rewards = log.rewards.astype(np.float64)
    bandit = bool(log.terminated.all()) and len(log.sizes) == len(rewards)
    mean = rewards.mean() if how == "standardise" and (bandit or not len(log.terminal_rows)) else 0.0
    size = float(np.sqrt(np.mean(np.square(rewards - mean))))
    if size <= 1e-6 * abs(mean) or not size:
        return replace(schema, bandit=bandit)
    return replace(schema, bandit=bandit, reward_scale=1 / size, reward_shift=-float(mean) / size + 0.0)


def _spans(column: Column) -> Iterator[np.ndarray]:
    return (column.span(rows) for rows in blocks(len(column), column.row_bytes))


def _is_whole(values: np.ndarray) -> bool:
    return bool((np.abs(values) < _EXACT_IN_FLOAT32).all() and (values == values.round()).all())


def _whole_values(*columns: Column) -> list[int]:
    """Their distinct values, or none if any is not whole. It stops once there are too many."""
    found: set[int] = set()
    for span in (span for column in columns for span in _spans(column)):
        if not _is_whole(span) or len(found) > MOST_CATEGORIES:
            return []
        found.update(np.unique(span).astype(np.int64).tolist())
    return sorted(found)
