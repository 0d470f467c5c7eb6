"""An action of several parts, each labels or a number: its columns by name, and how a log stores them side by side.

A log stores a number or a whole-number label as it is, and a text label as its index.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ding_ext.cells import arrays
from ding_ext.errors import DataError
from ding_ext.spec.labels import are_texts, listed, order_by_name, places_in, tidy
from ding_ext.spec.spec import ActionSpace
from ding_ext.tree import Tree, leaves

#: A log stores parts as float32, which has every whole number below this.
EXACT_IN_FLOAT32 = 2**24


def stored_values(labels: Sequence[Any]) -> np.ndarray:
    """What a log stores for each of a part's labels."""
    return np.array(range(len(labels)) if are_texts(labels) else labels, np.float32)


def flattened(actions: Tree) -> dict[str, np.ndarray]:
    """(N,) columns from a batch of nested actions. A part of several numbers gives `push.0`, `push.1` and so on."""
    columns = {}
    for path, values in leaves(actions, "" if isinstance(actions, Mapping) else "action").items():
        name = path if isinstance(actions, Mapping) and path in actions else path.replace("/", ".")
        flat = np.reshape(values, (len(values), int(np.prod(np.shape(values)[1:]))))
        columns.update({f"{name}.{place}" if flat.shape[1] > 1 else name: each for place, each in enumerate(flat.T)})
    return columns


def columns_of(space: ActionSpace, stored: np.ndarray) -> dict[str, np.ndarray]:
    """From (N, parts) stored actions to the log's own values, by name."""
    columns = {}
    for name, labels, values in zip(space.parts, space.labels, stored.T, strict=True):
        values = values.astype(np.int64) if labels else values
        columns[name] = np.array(labels, object)[values] if are_texts(labels) else values
    return columns


def spelled(space: ActionSpace, stored: Sequence[int]) -> tuple[Any, ...]:
    """The labels of one stored action whose parts all have labels."""
    return tuple(each[value] if are_texts(each) else value for each, value in zip(space.labels, stored, strict=True))


def stored_choices(space: ActionSpace) -> np.ndarray:
    """(choices, ...) what a log stores for each listed action that is not one text."""
    return stored(space, np.array(space.choices, object)).astype(np.int64) if space.by_name else np.array(space.choices)


def in_order(space: ActionSpace, given: Any) -> np.ndarray:
    """(N, parts) cells, from a DataFrame, a dict of columns, records, or rows that have the parts in order."""
    if isinstance(given, list) and given and isinstance(given[0], Mapping):
        given = {name: [row.get(name) for row in given] for name in given[0]}
    if arrays.is_frame(given) or isinstance(given, Mapping):
        columns = {tidy(str(name)): np.asarray(cells, object) for name, cells in given.items()}
        columns.update({str(name): np.asarray(cells, object) for name, cells in given.items()})
        if missing := [name for name in space.parts if name not in columns and tidy(name) not in columns]:
            raise DataError(f"The action's part {missing[0]} is missing. There are: {listed([*given.keys()])}.")
        parts = [columns[name if name in columns else tidy(name)].reshape(-1) for name in space.parts]
        if len(lengths := set(map(len, parts)) - {1}) > 1:
            raise DataError(f"The action's parts differ in length: {min(lengths)} and {max(lengths)}.")
        given = np.column_stack(np.broadcast_arrays(*parts))
    cells = np.asarray(given, None if isinstance(given, np.ndarray) else object)
    if cells.shape[1:] != (len(space.labels),):
        raise DataError(
            f"An action has {len(space.labels)} parts, {listed(space.parts)}. These have shape {list(cells.shape)}."
        )
    return cells


def stored(space: ActionSpace, cells: np.ndarray) -> np.ndarray:
    """(N, parts) float32, from cells in the order of the parts. A text that is none of the labels is UNSEEN."""
    found = np.zeros(cells.shape, np.float32)
    for place, (labels, column) in enumerate(zip(space.labels, cells.T, strict=True)):
        if are_texts(labels):
            texts, inverse = np.unique(column.astype(str), return_inverse=True)
            found[:, place] = places_in(labels, texts.tolist())[inverse]
            continue
        try:
            with np.errstate(over="ignore"):
                found[:, place] = column
        except (ValueError, TypeError) as error:
            raise DataError(f"The action's part {_name(space, place)} must be a number: {error}.") from None
        if (wrong := ~np.isfinite(found[:, place])).any():
            raise DataError(f"The action's part {_name(space, place)} is {column[wrong][0]} in row {wrong.argmax()}.")
    return found


def unknown_labels(space: ActionSpace, actions: np.ndarray) -> np.ndarray:
    """(N, parts) flags for the stored values that are none of their part's labels."""
    parts = zip(space.labels, actions.T, strict=True)
    return np.column_stack([~np.isin(values, stored_values(labels)) & bool(labels) for labels, values in parts])


def require_known(space: ActionSpace, actions: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return the stored `actions`, which were read from `cells`."""
    if (unknown := unknown_labels(space, actions)).any():
        row, place = np.argwhere(unknown)[0]
        raise DataError(
            f"An action has {cells[row].tolist()[place]!r} as its {_name(space, place)}, which is none of its labels: "
            f"{listed(space.labels[place], 12)}."
        )
    return actions


def recoded(source: ActionSpace, target: ActionSpace, actions: np.ndarray) -> np.ndarray:
    """From (..., parts) actions as one log stores them, to another's order and labels."""
    order = order_by_name(source.parts, target.parts, "action") if source.parts and target.parts else None
    if actions.shape[-1:] != (len(target.labels),) or actions.ndim < 2:
        raise DataError(f"The policy's action has the parts {listed(target.parts)}, and the log's is {source.name}.")
    order = order if order and len(order) == len(target.labels) else list(range(len(target.labels)))
    flat = actions.reshape(-1, len(order))[:, order].astype(np.float32)
    cells = flat.astype(object) if any(map(are_texts, source.labels)) else flat
    for place, labels in enumerate(target.labels):
        own = source.labels[order[place]] if source.labels else ()
        if are_texts(own):
            codes = flat[:, place].astype(np.int64)
            meant = places_in(labels, own) if are_texts(labels) else _numbers_spelled(_name(target, place), own)
            cells[:, place], flat[:, place] = np.array(own, object)[codes], meant[codes]
        elif are_texts(labels):
            raise DataError(f"The action's part {_name(target, place)} is text in one log, and numbers in another.")
    return (flat if target.rounded else require_known(target, flat, cells)).reshape(actions.shape)


def _numbers_spelled(name: str, texts: Sequence[str]) -> np.ndarray:
    """Such as `yes` or `5%`, for a part that the other log has as numbers."""
    try:
        return arrays.values(name, arrays.array_of(list(texts)))
    except DataError:
        raise DataError(f"The action's part {name} is text in one log, and numbers in another.") from None


def _name(space: ActionSpace, place: int) -> str:
    return space.parts[place] if len(space.parts) == len(space.labels) else str(place)


def masked_part(names: Sequence[str], mask: str, allowed: Mapping[int, float]) -> int:
    """The part that a mask is for. `allowed` has, for each part that it fits, the share of rows that keep to it."""
    best = [place for place, share in allowed.items() if share == max(allowed.values())]
    named = [place for place in best if f"_{tidy(names[place])}_" in f"_{tidy(mask)}_"]
    if len(named or best) != 1:
        raise DataError(
            f"The mask {mask} must be for one part of the action that has labels, and the log does not show for which "
            f"of {listed(names)}. List the allowed labels in a column that is named after the part."
        )
    return (named or best)[0]
