"""Completes a log's spec for a policy. It looks at the whole log, so that both parts of a split fit one model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, Literal

import numpy as np

from ding_ext.data.dataset import outliers
from ding_ext.data.dataset.offline import weighted_moments, whole
from ding_ext.data.episodes.columns import Column, Mapped, blocks
from ding_ext.data.episodes.log import Log
from ding_ext.errors import DataError, SettingError, warn_once
from ding_ext.spec import images, parts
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
#: An action's parts are chosen each on its own if the log has more combinations of their labels than this.
_MOST_COMBINATIONS = 256


def with_features(log: Log, find_levels: bool) -> Spec:
    """With `find_levels`, an observation or a part of one that is a single number with few values is an Ordinal."""
    spec, seen = log.spec, leaves(log.columns["obs"], "obs")
    features = list(spec.features) or [Feature(name, column.shape[1:]) for name, column in seen.items()]
    following = leaves(log.columns["next_obs"], "obs")
    for index, (name, column) in enumerate(seen.items() if len(features) == len(seen) else ()):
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
    actions = log.columns["action"]
    is_one_label = actions.dtype.kind != "f" and len(actions.shape) == 1
    return _logged_mask(log) if is_one_label or log.spec.action.masked is not None else None


def _logged_mask(log: Log) -> Mask | None:
    obs = log.columns["obs"]
    if len(getattr(log.columns.get(MASK), "shape", ())) == 2:
        return log.spec.mask or Mask(MASK)
    is_inside = isinstance(obs, dict) and len(getattr(obs.get(MASK), "shape", ())) == 2
    return Mask(f"obs/{MASK}") if is_inside else None


def mask_column(log: Log) -> Column | None:
    return None if (mask := mask_of(log)) is None else _column_of(mask, log)


def _column_of(mask: Mask, log: Log) -> Column:
    return log.columns["obs"][MASK] if mask.name == f"obs/{MASK}" else log.columns[MASK]


def action_kind(log: Log, discrete: bool | None = None) -> str:
    """discrete, continuous or mixed: what suits the log, for a policy that can take any."""
    spec = with_actions(log.spec, log, "both", takes_mixed=True, discrete=discrete)
    is_listed = spec.action.choices or log.columns["action"].dtype.kind != "f"
    return "mixed" if spec.action.is_mixed else "discrete" if is_listed else "continuous"


def with_actions(
    spec: Spec, log: Log, takes: str, takes_mixed: bool, discrete: bool | None = None, heads: Any = None
) -> Spec:
    """For a policy that `takes` continuous or discrete actions, or both. `heads` is as for `with_choices`."""
    is_discrete, as_read = has_choices(log, takes, discrete), spec.action
    labelled = with_labels(spec, log, discrete)
    space = labelled.action
    if not any(space.labels):
        return with_choices(spec, log, heads) if is_discrete else spec
    if all(space.labels) and space.masked is None and (is_discrete or (space.by_name and takes != "continuous")):
        most = _MOST_COMBINATIONS if takes_mixed else MOST_CHOICES
        if not takes_mixed or (takes != "continuous" and _has_few_actions(log, most)):
            return with_choices(labelled if space.by_name else spec, log, heads)
    is_amounts = not any(as_read.labels) or as_read.rounded
    if is_amounts and not is_discrete and not (takes_mixed and _has_named_columns(spec)):
        return spec.with_action(labels=space.labels, rounded=True)
    return labelled


def _has_named_columns(spec: Spec) -> bool:
    return spec.action.by_name or "," in spec.action.name


def _has_few_actions(log: Log, most: int) -> bool:
    found: set[Any] = set()
    for span in _spans(log.columns["action"]):
        found.update(distinct_actions(span)[0])
        if len(found) > most:
            return False
    return True


def with_labels(spec: Spec, log: Log, discrete: bool | None) -> Spec:
    """A part with few whole values has them as its labels. In a vector with no names, only 0 and 1 count as such."""
    column, space = log.columns["action"], spec.action
    if space.choices or len(column.shape) != 2 or (column.shape[1] < 2 and not space.by_name):
        return spec
    labels, first = list(space.labels or [()] * column.shape[1]), column.span(slice(1000))
    for place in np.flatnonzero((first == first.round()).all(0)):
        if labels[place]:
            continue
        values = Mapped(column, itemgetter(np.s_[:, place]))
        found = _distinct([values], _FEW_CHOICES if column.dtype.kind == "f" else MOST_CHOICES)
        are_codes = _has_named_columns(spec) and discrete is not False and 1 < len(found) <= len(column) // 4
        if _is_whole(found) and (column.dtype.kind != "f" or are_codes or found.tolist() == [0, 1]):
            labels[place] = tuple(found.astype(np.int64).tolist())
    if not any(labels) or (column.dtype.kind != "f" and not all(labels)):
        return spec
    spec = spec.with_action(labels=tuple(labels), rounded=False)
    return _with_masked_part(spec, log) if space.by_name and space.masked is None else spec


def _with_masked_part(spec: Spec, log: Log) -> Spec:
    """An environment's mask is for the part that takes 0, 1 and so on, and keeps to what the mask allows."""
    if (mask := _logged_mask(log)) is None:
        return spec
    flags, actions = (each.span(slice(None)) for each in (_column_of(mask, log), log.columns["action"]))
    labels, every = list(spec.action.labels), range(flags.shape[1])
    allowed = {
        place: float(np.mean(flags[np.arange(len(flags)), actions[:, place].astype(np.int64)] != 0))
        for place, own in enumerate(labels)
        if own and all(label in every for label in own)
    }
    place = parts.masked_part(spec.action.parts, mask.name, allowed)
    labels[place] = tuple(every)
    return replace(spec, mask=mask).with_action(labels=tuple(labels), masked=place)


def has_choices(log: Log, takes: str, discrete: bool | None) -> bool:
    """Say whether the actions are discrete, for a policy that `takes` continuous or discrete ones, or both."""
    actions = log.columns["action"]
    if log.spec.action.by_name:  # its parts have said what they are
        return bool(log.spec.action.choices)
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
    space = log.spec.action
    if space.by_name and not space.choices:
        return {parts.spelled(space, np.ravel(each).tolist()): counts[each] for each in sorted(counts)}
    return {space.choices[label] if space.choices else label: counts[label] for label in sorted(counts)}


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


def with_limit_prices(spec: Spec, log: Log, price: float | None) -> Spec:
    """With the log's limits. `price` is in standard deviations of the reward, for each one of a limited column."""
    limits = log.spec.objective.limits
    if price is not None and not limits:
        raise SettingError("offline.limit_price is the price of a limited column. Name one: --limit COLUMN=MOST.")
    if price is not None:
        rewards = outliers.of_rewards(whole(log)).robust.spread
        spreads = [weighted_moments(column.astype(np.float64), log.weights)[1] or np.inf for column in log.limited.T]
        prices = price * (float(rewards) or 1.0) / np.array(spreads)
        limits = tuple(replace(each, price=float(own)) for each, own in zip(limits, prices, strict=True))
    return spec.with_objective(limits=limits, bandit=spec.objective.bandit or (bool(limits) and _is_bandit(log)))


def _is_bandit(log: Log) -> bool:
    return bool(log.terminated.all() and len(log.sizes) == log.starts[-1])


def with_reward_scale(spec: Spec, log: Log, how: Literal["scale", "standardise"]) -> Spec:
    """Bring rewards to a size of one. A shift changes no ranking of policies only where all episodes are as long."""
    spec = with_reward_outliers(spec, log)
    rewards = spec.objective.learned(log.rewards, log.limited).astype(np.float64)
    bandit = _is_bandit(log)
    is_centred = how == "standardise" and (bandit or not len(log.terminal_rows))
    mean = weighted_moments(rewards, log.weights)[0] if is_centred else 0.0
    size = float(np.sqrt(weighted_moments(np.square(rewards - mean), log.weights)[0]))
    if size <= 1e-6 * abs(mean) or not size:
        return spec.with_objective(bandit=bandit)
    return spec.with_objective(bandit=bandit, scale=1 / size, shift=-float(mean) / size + 0.0)


def _spans(column: Column) -> Iterator[np.ndarray]:
    return (column.span(rows) for rows in blocks(len(column), column.row_bytes))


def _is_whole(values: np.ndarray) -> bool:
    return bool((np.abs(values) < parts.EXACT_IN_FLOAT32).all() and (values == values.round()).all())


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
