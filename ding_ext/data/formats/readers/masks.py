"""A table's mask, in whatever form it was logged, as a flag for each action."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ding_ext.data.episodes.columns import Stored
from ding_ext.data.episodes.pieces import NO_ACTION
from ding_ext.data.episodes.rows import Rows
from ding_ext.data.formats.readers.vocabulary import Vocabulary
from ding_ext.errors import DataError
from ding_ext.spec import masks, parts
from ding_ext.spec.labels import are_texts, folded, places_in
from ding_ext.spec.matching import distinct_actions
from ding_ext.spec.spec import MASK, MOST_CHOICES, ActionSpace, Spec


def with_mask(
    spec: Spec,
    rows: Rows,
    source: str | list[str],
    cells: Vocabulary,
    dtype: np.dtype | None,
    places: Mapping[str, int],
    notes: list[str],
) -> Spec:
    """Give the mask a flag for each choice, in their order, and the actions their indices there.

    `cells` has the texts of a mask that is one column, and `dtype` the type to keep, if any. `places` has that of
    each action's flag, if the log says.
    """
    columns, choices = rows.columns, spec.action.choices
    name = source if isinstance(source, str) else ",".join(source)
    actions, mask = columns["action"].span(slice(None)), columns[MASK].span(slice(None))
    form = masks.Mask(name, columns=tuple(source) if isinstance(source, list) else ())
    if actions.dtype.kind == "f" and actions.ndim == 1 and (actions % 1 == 0).all():
        actions = actions.astype(np.int64)
    if actions.dtype.kind == "f" or actions.ndim > 1:
        raise DataError(f"A mask needs one discrete action a step, and {spec.action.name} is not that.")
    taken = ~rows.flag(NO_ACTION)
    labels, indices = (list(choices), actions) if choices else distinct_actions(actions)
    in_order = not choices and labels[0] >= 0
    if len(cells):
        items = [masks.items_of(cell, labels) for cell in cells.codes]
        flags, (listed, unknown) = masks.as_flags(items), masks.as_labels(items, labels)
        if flags is not None and not (unknown or places) and all(len(set(row)) == len(row) for row in items):
            flags = None if listed[mask[taken], indices[taken]].all() and not flags.all() else flags  # [0, 1]
        if flags is None and not listed.any():
            raise DataError(f"Column {name} has {min(unknown, default='')!r:.40}, and names none of {labels[:9]}.")
        if flags is None and unknown:
            notes.append(f"Column {name} allows {min(unknown)!r}, which the log never takes.")
            more = unknown if choices else {int(each) for each in unknown if re.fullmatch(r"-?\d+", each)}
            taken_labels, labels = labels, sorted([*labels, *more], key=folded if choices else None)
            indices, listed = places_in(labels, taken_labels)[indices], masks.as_labels(items, labels)[0]
        form = replace(form, lists=flags is None)
        order, mask = (list(range(len(labels))), listed[mask]) if flags is None else (None, flags[mask])
    else:
        order = None
        if mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
            raise DataError(f"Column {name} must hold a flag for each action, or a list of the allowed ones.")
        if isinstance(source, list):
            order = masks.columns_by_name(source, labels)
    if places and any(places.get(str(label)) != label for label in labels):
        if unknown := {str(label) for label in labels} - places.keys():
            raise DataError(f"Column {name} has no flag for {min(unknown)}.")
        order = [places[str(label)] for label in labels]
    if order is None and in_order and labels[-1] < mask.shape[1]:
        columns[MASK] = Stored(mask.astype(dtype or mask.dtype, copy=False))
        columns["action"] = Stored(actions)
        return replace(spec, mask=form)
    if order is None and not choices and len(labels) == mask.shape[1]:
        order = list(range(len(labels)))
    order = order or masks.columns_by_use(name, mask[taken] != 0, indices[taken], labels)
    columns[MASK], columns["action"] = Stored(np.ascontiguousarray(mask[:, order] != 0)), Stored(indices)
    numbered = labels == list(range(len(labels))) and not form.lists
    return replace(spec, mask=replace(form, order=tuple(order))).with_choices(() if numbered else labels)


def with_masked_part(
    spec: Spec,
    rows: Rows,
    source: str | list[str],
    cells: Vocabulary,
    dtype: np.dtype | None,
    places: Mapping[str, int],
    notes: list[str],
) -> Spec:
    """The same for an action of several parts. The mask is read for each in turn, and is for the one that it fits."""
    space, actions, taken = spec.action, rows.columns["action"].span(slice(None)).copy(), ~rows.flag(NO_ACTION)
    readings, allowed = {}, {}
    for place, (name, labels, values) in enumerate(zip(space.parts, space.labels, actions.T, strict=True)):
        if (values % 1).any() or len(np.unique(values)) > MOST_CHOICES:
            continue
        part, own_notes = (
            replace(rows, columns={**rows.columns, "action": Stored(values.astype(np.int64))}),
            list[str](),
        )
        alone = replace(spec, action=ActionSpace(name, choices=labels if are_texts(labels) else ()))
        with suppress(DataError):
            readings[place] = with_mask(alone, part, source, cells, dtype, places, own_notes), part.columns, own_notes
            flags, indices = (part.columns[each].span(slice(None)) for each in (MASK, "action"))
            allowed[place] = float(np.mean(flags[taken, indices[taken]] != 0))
    place = parts.masked_part(space.parts, source if isinstance(source, str) else ",".join(source), allowed)
    (alone, columns, own_notes), all_labels = readings[place], list(space.labels)
    all_labels[place] = alone.action.choices or tuple(range(columns[MASK].shape[1]))
    actions[:, place] = parts.stored_values(all_labels[place])[columns["action"].span(slice(None))]
    rows.columns.update({"action": Stored(actions), MASK: columns[MASK]})
    notes += own_notes
    return replace(spec, mask=alone.mask).with_action(labels=tuple(all_labels), masked=place)
