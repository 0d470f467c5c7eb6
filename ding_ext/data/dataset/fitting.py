"""Completes a log's spec for a policy. It looks at the whole log, so that both parts of a split fit one model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ding_ext.data.dataset import outliers
from ding_ext.data.dataset.offline import weighted_moments, whole
from ding_ext.data.episodes.columns import Column, blocks
from ding_ext.data.episodes.log import Log
from ding_ext.errors import DataError, warn_once
from ding_ext.spec import images
from ding_ext.spec.features import Category, Feature, Flag, Image, Ordinal
from ding_ext.spec.features.category import MOST_CATEGORIES
from ding_ext.spec.history import HistorySpec
from ding_ext.spec.masks import Mask
from ding_ext.spec.matching import distinct_actions
from ding_ext.spec.spec import MASK, MOST_CHOICES, Spec
from ding_ext.tree import leaves

#: A policy that takes either kind of action takes this many whole numbers as choices, though they are stored as floats.
_FEW_CHOICES = 16
_FEW_LEVELS = 32
_EXACT_IN_FLOAT32 = 2**24


def with_features(log: Log, find_levels: bool) -> Spec:
    """With `find_levels`, an observation or a part of one that is a single number with few values is an Ordinal."""
    spec, parts = log.spec, leaves(log.columns["obs"], "obs")
    features = list(spec.features) or [Feature(name, column.shape[1:]) for name, column in parts.items()]
    following = leaves(log.columns["next_obs"], "obs")
    for index, (name, column) in enumerate(parts.items() if len(features) == len(parts) else ()):
        feature = features[index]
        if type(feature) is not Feature:
            continue
        if column.dtype == bool:
            features[index] = Flag(**vars(feature))
        elif images.is_grid(column.shape[1:], column.dtype):
            features[index] = Image(**vars(feature))
        elif find_levels and len(column.shape) == 1 and (spec.table or column.dtype.kind != "f"):
            kind = Category if feature.names else Ordinal  # a task's id has no order
            levels = _levels(column, following[name])
            features[index] = replace(kind(**vars(feature)), categories=levels) if levels else feature
    return replace(spec, features=tuple(features), mask=mask_of(log))


def mask_of(log: Log) -> Mask | None:
    obs, actions = log.columns["obs"], log.columns["action"]
    if actions.dtype.kind == "f" or len(actions.shape) > 1:
        return None
    if len(getattr(log.columns.get(MASK), "shape", ())) == 2:
        return log.spec.mask or Mask(MASK)
    is_inside = isinstance(obs, dict) and len(getattr(obs.get(MASK), "shape", ())) == 2
    return Mask(f"obs/{MASK}") if is_inside else None


def mask_column(log: Log) -> Column | None:
    if (mask := mask_of(log)) is None:
        return None
    return log.columns["obs"][MASK] if mask.name == f"obs/{MASK}" else log.columns[MASK]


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
        return len(_distinct([actions], _FEW_CHOICES)) > 1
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
    return {
        log.spec.action.choices[label] if log.spec.action.choices else label: counts[label] for label in sorted(counts)
    }


def with_choices(spec: Spec, log: Log, heads: Any) -> Spec:
    """The policy chooses among the actions that the log takes; a vector, such as a MultiDiscrete one, is one choice.

    `heads` is the model's number of outputs if the user has set it, or True for a model of their own. Actions that
    can index those stay as they are.
    """
    if spec.action.choices:  # a mask may allow more than the log takes
        return spec.with_choices(action_counts(log))
    actions, mask = log.columns["action"], mask_column(log)
    if actions.dtype.kind != "f" and actions.shape[1:] and (heads is True or isinstance(heads, list | tuple)):
        return spec
    labels = list(action_counts(log))
    if actions.dtype.kind != "f" and not actions.shape[1:] and labels[0] >= 0:
        room = mask.shape[1] if mask is not None else MOST_CHOICES if heads is True else heads
        if labels[-1] < (room if isinstance(room, int) else len(labels)):
            return spec
    if mask is not None and mask.shape[1] != len(labels):
        raise DataError(f"The mask has {mask.shape[1]} flags, and the log's actions are {labels[:12]}.")
    return spec.with_choices(labels)


def with_history(spec: Spec, log: Log, steps: int) -> Spec:
    """For a policy that sees that many earlier steps."""
    if not steps:
        return replace(spec, history=None)
    found, actions, mask = spec.history or HistorySpec(), log.columns["action"], mask_column(log)
    labels = found.labels or len(spec.action.choices) or (0 if mask is None else mask.shape[1])
    if not labels and actions.dtype.kind != "f":
        labels = max(int(span.max()) for span in _spans(actions)) + 1
    return replace(spec, history=replace(found, labels=labels))


def with_reward_outliers(spec: Spec, log: Log) -> Spec:
    found = outliers.of_rewards(whole(log))
    if not found.has_outliers:
        return spec.with_objective(outliers=())
    warn_once(outliers.cut_rewards(found, spec.objective))
    below, above = found.fences
    return spec.with_objective(outliers=tuple(map(float, (below, found.inliers.low, found.inliers.high, above))))


def with_reward_scale(spec: Spec, log: Log, how: Literal["scale", "standardise"]) -> Spec:
    """Bring rewards to a size of one. A shift changes no ranking of policies only where all episodes are as long."""
    spec = with_reward_outliers(spec, log)
    rewards = spec.objective.without_outliers(log.rewards).astype(np.float64)
    bandit = bool(log.terminated.all()) and len(log.sizes) == len(rewards)
    is_centred = how == "standardise" and (bandit or not len(log.terminal_rows))
    mean = weighted_moments(rewards, log.weights)[0] if is_centred else 0.0
    size = float(np.sqrt(weighted_moments(np.square(rewards - mean), log.weights)[0]))
    if size <= 1e-6 * abs(mean) or not size:
        return spec.with_objective(bandit=bandit)
    return spec.with_objective(bandit=bandit, scale=1 / size, shift=-float(mean) / size + 0.0)


def _spans(column: Column) -> Iterator[np.ndarray]:
    return (column.span(rows) for rows in blocks(len(column), column.row_bytes))


def _is_whole(values: np.ndarray) -> bool:
    return bool((np.abs(values) < _EXACT_IN_FLOAT32).all() and (values == values.round()).all())


def _distinct(columns: Sequence[Column], most: int) -> np.ndarray:
    """Their values in order, or none if there are more than `most`."""
    found = np.zeros(0)
    for span in (span for column in columns for span in _spans(column)):
        found = np.union1d(found, span)
        if len(found) > most:
            return found[:0]
    return found


def _levels(now: Column, following: Column) -> tuple[float, ...]:
    """Whole numbers may be codes, and so may be many. Other values must be few, and each must recur."""
    found = _distinct([now, following], MOST_CATEGORIES)
    if len(found) <= 2 or np.isnan(found).any():
        return ()
    if _is_whole(found):
        return tuple(found.astype(np.int64).tolist())
    return tuple(found.tolist()) if len(found) <= min(_FEW_LEVELS, len(now) // 4) else ()
