"""Pieces are what readers yield: mappings of equally long arrays, for consecutive steps of a log.

| Key | Holds |
|---|---|
| obs, action | required; they may nest |
| reward | left out by a log that has none |
| terminated, truncated | flags; boundaries.py decides whether a terminal one ends its episode |
| OPEN | the terminal flags that may as well be time limits, as `done` may |
| NO_DISCOUNT | where a column such as `discount` is 0, which is terminal if that column is what it seems |
| END | flags for the last rows, from a format that knows its episodes: no other row is one |
| FIRST | flags for the rows that start an episode |
| next_obs | a row for each step |
| final_obs | in place of next_obs: a row for each END in the piece |
| EPISODE | ids, whose rows may be interleaved |
| STEP | each row's number within its episode, or its time |
| TIME | when each row was logged, which orders and cuts nothing |
| NO_ACTION | flags for the rows whose action's cell is empty, which hold an observation or an outcome |
| NO_OBS | flags for those of them whose features are empty too |
| NO_NEXT | flags for the rows whose next observation is empty |
| PADDED | flags for the rows whose action and reward mean nothing, which hold only an observation |
| any other | a further column, passed on to batches |
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ding_ext.data.episodes.n_step import is_n_step, one_step_rows
from ding_ext.errors import DataError
from ding_ext.spec.parts import EXACT_IN_FLOAT32, flattened
from ding_ext.tree import Tree, leaves, map_named, slice_rows

Piece = dict[str, Tree]

EPISODE, STEP, NO_ACTION = "episode id", "step number", "no action"
END, FIRST, PADDED = "episode end", "episode start", "padded row"
OPEN, NO_DISCOUNT, NO_OBS, NO_NEXT = "open end", "no discount", "no observation", "no next observation"
ENDS = ("terminated", "truncated", END)
FLAGS = (*ENDS, FIRST, NO_ACTION, NO_OBS, NO_NEXT, PADDED, OPEN, NO_DISCOUNT)
_OBSERVATIONS = ("obs", "next_obs", "final_obs")
#: Keys that batches use for values of their own.
RESERVED = ("done", "value_gamma", "return_to_go")


def clean(
    piece: Mapping[str, Tree],
    first_row: int,
    discrete: bool | None,
    like: Piece | None = None,
    gaps: bool = False,
    wide: bool = False,
) -> Piece:
    """Check a piece and give its columns their usual types. `first_row` places it in its file, for messages.

    `like` is an earlier piece, whose precision it takes. With `gaps`, observations may have NaN, and
    with `wide` they are float64.
    """
    arrays = map_named(_array, {name: value for name, value in piece.items() if value is not None})
    for name in ("obs", "action"):
        if not leaves(arrays.get(name, {})):
            raise DataError(f"There is no {name} column.")
    for name in ("reward", "action_logp", EPISODE, *FLAGS):
        if isinstance(arrays.get(name), dict | tuple):
            raise DataError(
                f"Column {name} is nested. Only observations and actions may be; join its parts into one array."
            )
    arrays = _with_final_observations(arrays)
    _check_lengths(arrays, first_row)
    if is_n_step(arrays):
        arrays, unknown = one_step_rows(
            {**arrays, "next_obs": _like_obs("next_obs", arrays["next_obs"], arrays["obs"])}
        )
        arrays[PADDED] = unknown
    for name in {"action", "reward", "action_logp", "weight"} & set(arrays) if PADDED in arrays else ():
        padded = arrays[PADDED].reshape(-1) != 0  # they may hold anything, even NaN
        arrays[name] = np.where(padded & ~np.isfinite(arrays[name].T), 0, arrays[name].T).T
    if "weight" in arrays and not isinstance(arrays["weight"], dict | tuple):
        _refuse("weight", arrays["weight"], arrays["weight"] < 0, first_row, "but a row's weight cannot be negative")
    before = leaves(like["obs"], "") if like else {}
    precise = {
        name: before[name].dtype == np.float64 if name in before else wide or _needs_precision(array)
        for name, array in leaves(arrays["obs"], "").items()
    }
    cleaned = map_named(
        lambda name, array: _usual(name, array, first_row, precise.get(name.partition("/")[2], False), gaps), arrays
    )
    whole = arrays["action"] if discrete else cleaned["action"]  # an id may be too large for float32
    cleaned["action"] = usual_actions(whole, discrete, first_row)
    for name in {"next_obs", "final_obs"} & set(cleaned):
        cleaned[name] = _like_obs(name, cleaned[name], cleaned["obs"])
    return cleaned


def rows_of_actions(piece: Piece) -> int:
    return len(next(iter(leaves(piece["action"]).values()), ()))


def parts_of(action: Tree) -> dict[str, np.ndarray]:
    """The (N,) columns of a nested action, by name."""
    columns = flattened(map_named(_array, action, "action"))
    if len(set(map(len, columns.values()))) != 1:
        raise DataError(f"The action's parts differ in length: {', '.join(columns) or 'it has none'}.")
    for name, values in columns.items():
        if values.dtype.kind in "iu":
            _refuse(name, values, np.abs(values) >= EXACT_IN_FLOAT32, 0, "too large for a label. Number them from 0")
    return columns


def whole_episode(piece: Piece, terminated: Any, knows_limits: bool = True) -> Piece:
    """Mark a piece as one episode. One observation more than actions is taken as the last.

    `terminated` is a flag for the last row, one for each, or None for a piece that has its own or none.
    Without `knows_limits` it may be set at a time limit too.
    """
    steps = rows_of_actions(piece)
    last = np.arange(steps) == steps - 1
    piece = {**piece, END: last}
    if terminated is not None:
        flags = np.reshape(terminated, -1) if np.ndim(terminated) else last & bool(terminated)
        piece["terminated"] = flags
        piece.update({"truncated": last & ~flags[-1:].any()} if knows_limits else {OPEN: flags})
    if "next_obs" not in piece and all(len(leaf) == steps + 1 for leaf in leaves(piece["obs"]).values()):
        piece.update(obs=slice_rows(piece["obs"], slice(steps)), final_obs=slice_rows(piece["obs"], slice(steps, None)))
    return piece


def _with_final_observations(arrays: Piece) -> Piece:
    """Where each episode has one observation more than actions, that gives the next observations."""
    steps, counts = len(arrays["action"]), {len(leaf) for leaf in leaves(arrays["obs"]).values()}
    marks = {name: arrays[name].reshape(-1) for name in (*FLAGS[:4], EPISODE) if name in arrays}
    if (
        "next_obs" in arrays
        or len(counts) > 1
        or not 0 < steps < min(counts)
        or any(len(m) != steps for m in marks.values())
    ):
        return arrays
    ends = np.arange(steps) == steps - 1
    for name, values in marks.items() if END not in marks else [(END, marks[END])]:
        ends |= values != np.roll(values, -1) if name == EPISODE else np.roll(values, -(name == FIRST)) != 0
    if min(counts) != steps + ends.sum():
        return arrays
    rows = np.arange(steps) + ends.cumsum() - ends
    return {**arrays, "obs": slice_rows(arrays["obs"], rows), "next_obs": slice_rows(arrays["obs"], rows + 1)}


def _array(name: str, values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    try:
        # numpy's own text type would give every row the room of the longest.
        array = np.asarray(values, object if isinstance(values, list) and str in map(type, values) else None)
    except ValueError:
        row = next((row for row, value in enumerate(values) if _shape(value) != _shape(values[0])), 0)
        raise DataError(f"Column {name} has rows of different shapes, first at row {row}.") from None
    if array.ndim == 0:
        raise DataError(f"Column {name} is a single value, not a row for each step.")
    if array.dtype.kind not in "biuf" and name != EPISODE:
        found = f", such as {array.reshape(-1)[0]!r:.40}" if array.size else ""
        raise DataError(f"Column {name} holds values that are not numbers{found}.")
    if len(array) and not array.size:
        raise DataError(f"Column {name} has rows with no values in them.")
    return array


def _shape(value: Any) -> Any:
    return [_shape(item) for item in value] if isinstance(value, list | tuple) else np.shape(value)


def _check_lengths(arrays: Piece, first_row: int) -> None:
    lengths = {name: len(array) for name, array in leaves(arrays).items() if name.split("/")[0] != "final_obs"}
    for name, length in lengths.items():
        if length != lengths["action"]:
            raise DataError(
                f"Column {name} has {first_row + length} rows and action has {first_row + lengths['action']}: "
                f"row {first_row + min(length, lengths['action'])} is the first that one of them lacks."
            )


def _needs_precision(array: np.ndarray) -> bool:
    """Say whether float32 would merge the values of a feature, as it does those of a time in epoch seconds."""
    if (
        array.dtype != np.float64
        or len(array) < 2
        or max(-np.fmin.reduce(array, None), np.fmax.reduce(array, None)) < 2**20
    ):
        return False
    with np.errstate(all="ignore"):
        spread, error = np.fmax.reduce(array) - np.fmin.reduce(array), np.abs(array - array.astype(np.float32))
        return bool(((np.fmax.reduce(error) > 1e-6 * spread) & (spread > 0) & np.isfinite(np.fmax.reduce(error))).any())


def _usual(name: str, array: np.ndarray, first_row: int, precise: bool, gaps: bool) -> np.ndarray:
    column = name.split("/")[0]
    if column in ("reward", "action_logp", EPISODE, *FLAGS):
        if array.size != len(array):
            raise DataError(f"Column {name} has shape {array.shape}, but needs one value a row.")
        array = array.reshape(-1)
    if column in (EPISODE, STEP):
        return array
    dtype = array.dtype.newbyteorder("=")
    if precise and column in _OBSERVATIONS:
        dtype = np.dtype(np.float64)
    elif column in ("reward", "action_logp") or (dtype.kind == "f" and column in (*_OBSERVATIONS, "action")):
        dtype = np.dtype(np.float32)
    elif dtype.kind == "u" and dtype.itemsize > 1:  # torch can do little with the wider unsigned types
        dtype = np.dtype(np.int64)
    with np.errstate(over="ignore"):
        usual = np.ascontiguousarray(array, dtype)
    if usual.dtype.kind == "f" and not _finite(usual):
        wrong = np.isinf(usual) if gaps and column in _OBSERVATIONS else ~np.isfinite(usual)
        _refuse(name, array, wrong, first_row, "which is not a finite float32")
    if column in FLAGS and usual.dtype != bool:
        _refuse(name, array, (usual != 0) & (usual != 1), first_row, "but a flag is 0 or 1")
        return usual.astype(bool)
    return usual


def _finite(array: np.ndarray) -> bool:
    # A sum of squares is finite only if every value is, and BLAS forms it at the speed of memory.
    flat = array.reshape(-1)
    with np.errstate(all="ignore"):
        return math.isfinite(flat.dot(flat)) or bool(np.isfinite(flat).all())


def _refuse(name: str, array: np.ndarray, wrong: np.ndarray, first_row: int, reason: str) -> None:
    if wrong.any():
        place = np.unravel_index(wrong.argmax(), wrong.shape)
        raise DataError(f"Column {name} has {array[place]} at row {first_row + place[0]}, {reason}.")


def usual_actions(actions: np.ndarray, discrete: bool | None, first_row: int) -> np.ndarray:
    """Discrete actions as (N,) int64, continuous ones as float32. Integers are discrete unless the user says not."""
    if not (actions.dtype.kind != "f" if discrete is None else discrete):
        return actions.astype(np.float32, copy=False)
    if actions.dtype.kind == "f":
        reason = "but discrete actions are whole numbers. If they are continuous, leave out discrete= (--discrete)"
        _refuse("action", actions, actions != np.round(actions), first_row, reason)
    return (actions.reshape(-1) if actions.size == len(actions) else actions).astype(np.int64, order="C", copy=False)


def _like_obs(name: str, tree: Tree, obs: Tree) -> Tree:
    """`tree` with the order and types of `obs`, whose shapes it must have."""
    found, wanted = leaves(tree, "obs"), leaves(obs, "obs")
    for leaf in {**wanted, **found}:
        shapes = [side[leaf].shape[1:] if leaf in side else "missing" for side in (wanted, found)]
        if shapes[0] != shapes[1]:
            raise DataError(f"A row of {leaf} is {shapes[0]}, but its match in {name} is {shapes[1]}.")
        if not np.can_cast(found[leaf].dtype, wanted[leaf].dtype, "same_kind"):
            raise DataError(f"Column {leaf} is {wanted[leaf].dtype}, but its match in {name} is {found[leaf].dtype}.")
    return map_named(lambda leaf, array: found[leaf].astype(array.dtype, copy=False), obs, "obs")
