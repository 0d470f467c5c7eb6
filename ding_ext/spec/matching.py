"""Matches one log's features and actions to another spec's, by name: a trained policy's, or one that logs share."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ding_ext.errors import DataError, warn_once
from ding_ext.spec import parts
from ding_ext.spec.features.base import Converter, Feature
from ding_ext.spec.labels import UNSEEN, order_by_name, places_in, union
from ding_ext.spec.spec import ActionSpace, Spec


def shared_spec(first: Spec, other: Spec) -> Spec:
    """The first spec, widened to every category, gap and action of the other."""
    if first.objective.cost != other.objective.cost:
        raise DataError("One of the logs has costs, and another rewards.")
    if [*first.objective.bounds.items()] != [*other.objective.bounds.items()]:
        raise DataError("The logs have different limits. Give them all the same: --limit COLUMN=MOST.")
    if (matches := _matches(other, first)) is not None:
        features = [own.joined(theirs) for own, (theirs, _) in zip(first.features, matches, strict=True)]
        first = replace(first, features=tuple(features), precise=first.precise or other.precise)
    if first.action.labels and len(first.action.labels) == len(other.action.labels):
        order = order_by_name(other.action.parts, first.action.parts, "action") or range(len(first.action.labels))
        pairs = zip(first.action.labels, (other.action.labels[place] for place in order), strict=True)
        first = first.with_action(labels=tuple(own and theirs and union(own, theirs) for own, theirs in pairs))
    return first.with_choices(union(first.action.choices, other.action.choices))


def observation_converters(source: Spec, target: Spec, may_omit: bool = False) -> dict[str, Converter]:
    """For each part of an observation that needs one, what turns a block of the source's values into the target's.

    With `may_omit`, the target may read only some of a table's features.
    """
    if (matches := _matches(source, target, may_omit and target.table)) is None:
        return {}
    converters = [wanted.converter(own) for wanted, (own, _) in zip(target.features, matches, strict=True)]
    if not target.table:
        return {own.name: convert for (own, _), convert in zip(matches, converters, strict=True) if convert}
    order = np.concatenate([np.arange(span.start, span.stop) for _, span in matches])
    changed = [(span, convert) for (_, span), convert in zip(target.spans(), converters, strict=True) if convert]
    is_whole = len(matches) == len(source.features)
    if not changed and is_whole and (np.diff(order) == 1).all() and source.precise == target.precise:
        return {}

    def convert_table(block: np.ndarray) -> np.ndarray:
        flat = block.reshape(len(block), math.prod(block.shape[1:]))[:, order]
        flat = flat.astype(np.float64 if target.precise else np.float32)
        for span, convert in changed:
            flat[:, span] = convert(flat[:, span])
        return flat.reshape(block.shape) if is_whole else flat

    return {"obs": convert_table}


def action_converter(source: ActionSpace, target: ActionSpace) -> Converter | None:
    if source.by_name or target.by_name or target.is_mixed:
        return None if source == target else partial(_in_parts_of, source, target)
    order = order_by_name(source.parts, target.parts, "action") if source.parts and target.parts else None
    order = None if order is None or order == sorted(order) else order
    if source.choices == target.choices and not (order and source.choices):
        return None if order is None else lambda actions: actions[..., order]

    def to_indices(actions: np.ndarray) -> np.ndarray:
        if not len(actions):
            return np.zeros(0, np.int64)
        labels, inverse = distinct_actions(actions)
        labels = [source.choices[index] for index in labels] if source.choices else labels
        labels = [tuple(label[place] for place in order) for label in labels] if order else labels
        if not target.choices and not source.is_text:
            return np.array(labels)[inverse]
        places = places_in(target.choices, labels)
        if (places == UNSEEN).any():
            known = ", ".join(map(str, target.choices[:12])) or "its own numbers"
            raise DataError(
                f"The log has the action {labels[places.argmin()]!r}, and the policy chooses among {known}. "
                "Train a new policy on data that has every action."
            )
        return places[inverse]

    return to_indices


def _in_parts_of(source: ActionSpace, target: ActionSpace, actions: np.ndarray) -> np.ndarray:
    actions = parts.stored_choices(source)[actions] if source.choices and not source.is_text else actions
    if not target.labels:  # its actions are plain numbers, whatever this log calls them
        target = replace(target, labels=((),) * len(target.parts or source.parts))
    actions = parts.recoded(source, target, actions)
    if not target.choices:
        return actions
    combinations, inverse = distinct_actions(actions.astype(np.int64))
    taken = tuple(parts.spelled(target, np.ravel(each).tolist()) for each in combinations)
    convert = action_converter(ActionSpace(choices=taken), ActionSpace(choices=target.choices))
    return inverse if convert is None else convert(inverse)


def mask_converter(source: ActionSpace, target: ActionSpace) -> Converter | None:
    own, wanted = source.mask_labels, target.mask_labels
    if not own or not wanted or own == wanted:
        return None
    places = places_in(own, wanted)
    if (places == UNSEEN).any():
        warn_once(f"The log's mask says nothing of {wanted[places.argmin()]!r}, so it is forbidden.")
    return lambda mask: (mask[:, places] != 0) & (places != UNSEEN)


def distinct_actions(actions: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The different actions in order, as numbers or tuples; and each row's index among them."""
    rows = actions.reshape(len(actions), -1)
    values, inverse = np.unique(rows, axis=0 if rows.shape[1] > 1 else None, return_inverse=True)
    return [tuple(each) if isinstance(each, list) else each for each in values.tolist()], inverse.reshape(-1)


def _matches(source: Spec, target: Spec, may_omit: bool = False) -> list[tuple[Feature, slice]] | None:
    """For each of the target's features, the source's and its place. None for plain numbers with no name in common."""
    own = list(source.spans())
    if source.table == target.table:
        wanted = [each.name for each in target.features]
        if may_omit and {*wanted} < {each.name for each in source.features}:
            own = [(each, span) for each, span in own if each.name in wanted]
        if order := order_by_name([each.name for each, _ in own], wanted, "feature"):
            return [own[place] for place in order]
    if not source.has_text_or_gaps and not target.has_text_or_gaps:
        return None
    if not target.table:
        raise DataError("The log has text features or gaps, and the policy was not trained on a table.")
    if len(own) != len(target.features):
        names = ", ".join(each.name for each in source.features) or "none by name"
        raise DataError(f"The log has no feature {target.features[0].name}. It has: {names}.")
    return own
