"""Puts a log into the codes of another schema: a trained policy's, or the one that several logs share."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ding_ext.data.episodes.columns import Mapped
from ding_ext.data.episodes.log import Log
from ding_ext.errors import DataError, OfflineWarning
from ding_ext.spec.spec import MASK, NEXT_MASK, UNSEEN, Feature, Spec, folded, tidy
from ding_ext.tree import Tree, leaves


def recoded(log: Log, target: Spec) -> Log:
    source, columns = log.schema, dict(log.columns)
    if source.table and source.rewarded and target.rewarded and source.cost != target.cost:
        has, needs = ("cost", "reward") if source.cost else ("reward", "cost")
        raise DataError(f"This log has {source.payoff} as a {has}, and the policy was trained on a {needs}.")
    _warn_of_new_states(columns["obs"], target)
    if (convert := observation_converter(source, target)) is not None:
        columns.update({name: Mapped(columns[name], convert) for name in ("obs", "next_obs")})
    if source.choices != target.choices:
        for name in {"action", "next_action"} & set(columns):
            columns[name] = Mapped(columns[name], lambda actions: indices_of(actions, source, target))
        if source.choices and target.choices:
            places = places_in(source.choices, target.choices)
            if MASK in columns and (places == UNSEEN).any():
                _warn_once(f"The log's mask says nothing of {target.choices[places.argmin()]!r}, so it is forbidden.")
            for name in {MASK, NEXT_MASK} & set(columns):
                columns[name] = Mapped(columns[name], lambda mask: (mask[:, places] != 0) & (places != UNSEEN))
    return replace(log, columns=columns, schema=replace(target, rewarded=source.rewarded))


def chained(logs: Sequence[Log]) -> Log:
    """The logs end to end, with each category and each action under one code."""
    if all(log.schema.is_plain for log in logs):
        shared = replace(logs[0].schema, rewarded=all(log.schema.rewarded for log in logs))
        return replace(Log.chain(logs), schema=shared)
    shared = shared_schema([log.schema for log in logs])
    return replace(Log.chain([recoded(log, shared) for log in logs]), schema=shared)


def shared_schema(schemas: Sequence[Spec]) -> Spec:
    shared = replace(schemas[0], rewarded=all(each.rewarded for each in schemas))
    for other in schemas[1:]:
        if shared.cost != other.cost:
            raise DataError("One of the logs has costs, and another rewards.")
        features = tuple(
            replace(own, categories=_union(own.categories, theirs.categories), gaps=own.gaps or theirs.gaps)
            for own, (theirs, _) in zip(shared.features, _matched(other, shared), strict=True)
        )
        choices, precise = _union(shared.choices, other.choices), shared.precise or other.precise
        shared = replace(shared, features=features, choices=choices, precise=precise)
    return shared


def places_in(known: Sequence[Any], labels: Sequence[Any]) -> np.ndarray:
    """The index of each label among the known ones, or UNSEEN."""
    index = {_key(label): place for place, label in enumerate(known)}
    return np.array([index.get(_key(label), UNSEEN) for label in labels], np.int64)


def distinct_actions(actions: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The different actions in order, as numbers or tuples; and each row's index among them."""
    rows = actions.reshape(len(actions), -1)
    values, inverse = np.unique(rows, axis=0 if rows.shape[1] > 1 else None, return_inverse=True)
    return [tuple(each) if isinstance(each, list) else each for each in values.tolist()], inverse.reshape(-1)


def indices_of(actions: np.ndarray, source: Spec, target: Spec) -> np.ndarray:
    """(N,) for actions as `source` holds them."""
    if not len(actions):
        return np.zeros(0, np.int64)
    labels, inverse = distinct_actions(actions)
    labels = [source.choices[index] for index in labels] if source.choices else labels
    if not target.choices and not any(isinstance(each, str) for each in labels):
        return np.array(labels)[inverse]
    places = places_in(target.choices, labels)
    if (places == UNSEEN).any():
        known = ", ".join(map(str, target.choices[:12])) or "its own numbers"
        raise DataError(
            f"The log has the action {labels[places.argmin()]!r}, and the policy chooses among {known}. "
            "Train a new policy on data that has every action."
        )
    return places[inverse]


def _warn_of_new_states(obs: Tree, target: Spec) -> None:
    """The ids of states are logged as they are, so only the values show a new one."""
    parts = leaves(obs, "obs")
    for feature, column in zip(target.features, parts.values(), strict=False):
        if feature.categories and not feature.is_text and len(column.shape) == 1:
            values = column.span(slice(None))
            if (new := ~np.isin(values, feature.codes)).any():
                _warn_once(feature.unseen(values[new][0].item()))


def _warn_once(message: str) -> None:
    """From one place, so that Python shows it once though several parts of a job recode the log."""
    warnings.warn(message, OfflineWarning, stacklevel=1)


def _key(label: Any) -> Any:
    return folded(label) if isinstance(label, str) else label


def _union(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    labels = {_key(label): label for label in (*second, *first)}
    if len({isinstance(label, str) for label in labels.values()}) > 1:
        raise DataError("One of the logs has its actions as text, and another as numbers.")
    return tuple(labels[key] for key in sorted(labels))


def _matched(source: Spec, target: Spec) -> list[tuple[Feature, slice]]:
    """For each of the target's features, the source's: by name, or in turn if they have no name in common."""
    distinct = all(len({tidy(each.name) for each in side.features}) == len(side.features) for side in (source, target))
    key = tidy if distinct else str  # `load` beside `load %`
    own = {key(feature.name): (feature, span) for feature, span in source.spans()}
    names = [key(feature.name) for feature in target.features]
    if own.keys().isdisjoint(names) and len(own) == len(names):
        names = list(own)
    for name, wanted in zip(names, target.features, strict=True):
        if name not in own:
            raise DataError(f"The log has no feature {wanted.name}. It has: {', '.join(own) or 'none by name'}.")
        if (own[name][0].is_text, own[name][0].size) != (wanted.is_text, wanted.size):
            found, needed = ("text" if f.is_text else f"{f.size} number(s)" for f in (own[name][0], wanted))
            raise DataError(f"The feature {wanted.name} is {found} in this log, where {needed} is expected.")
    if extra := [feature.name for name, (feature, _) in own.items() if name not in names]:
        raise DataError(f"The log has a feature {extra[0]}, which is not among {', '.join(names)}.")
    return [own[name] for name in names]


def observation_converter(source: Spec, target: Spec) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return what converts a block of observations, or None if they need nothing."""
    by_name = {tidy(each.name) for each in source.features} == {tidy(each.name) for each in target.features}
    if not (source.has_text_or_gaps or target.has_text_or_gaps or (by_name and source.table and target.table)):
        return None
    if not target.table:
        raise DataError("The log has text features or gaps, and the policy was not trained on a table.")
    matched = _matched(source, target)
    order = np.concatenate([np.arange(span.start, span.stop) for _, span in matched])
    lookups = {
        span.start: places_in(wanted.categories, own.categories)
        for (wanted, span), (own, _) in zip(target.spans(), matched, strict=True)
        if wanted.is_text and wanted.categories != own.categories
    }
    for wanted, (own, _) in zip(target.features, matched, strict=True):
        places = places_in(wanted.categories, own.categories if wanted.is_text else ())
        for label in (own.categories[index] for index in np.flatnonzero(places == UNSEEN)[:3]):
            _warn_once(wanted.unseen(label))
        if own.gaps and not wanted.gaps:
            _warn_once(f"{wanted.name} has gaps, and the policy has seen none there. They are filled with the mean.")
    if not lookups and (np.diff(order) == 1).all() and source.precise == target.precise:
        return None

    def convert(block: np.ndarray) -> np.ndarray:
        flat = block.reshape(len(block), len(order))[:, order].astype(np.float64 if target.precise else np.float32)
        for place, lookup in lookups.items():
            flat[:, place] = np.append(lookup, UNSEEN)[flat[:, place].astype(np.int64)]
        return flat.reshape(block.shape)

    return convert
