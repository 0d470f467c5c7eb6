"""From what a user or an environment passes to a policy, to observations as the log stored them, and their mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ding_ext.cells.arrays import array_of, columns_of, is_frame, plain
from ding_ext.errors import DataError, suggestion, warn
from ding_ext.spec.features import Feature
from ding_ext.spec.fields import cell_of, nested_features
from ding_ext.spec.labels import tidy
from ding_ext.spec.masks import Mask
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK, Spec
from ding_ext.tree import Tree, leaves, map_named, stack_rows


@dataclass(frozen=True)
class Observation:
    """A batch of observations, as tensors of the values that a log stores."""

    obs: Tree
    #: (B, actions) flags, for a policy that has a mask.
    mask: Tensor | None = None
    #: The axes after the batch's, if the caller passed several steps: those of a window, stacked frames, or both.
    axes: tuple[int, ...] = ()
    #: Whether it came as a table's columns.
    by_name: bool = False
    #: Each row's earlier steps, as `spec/history.py` lays them out, if the caller passed them.
    history: Tree = None


def read(
    given: Any,
    processor: Processor,
    actions: Sequence[Any],
    window: int = 0,
    may_be_final: bool = False,
    checked: bool = True,
) -> Observation:
    """`actions` are the policy's discrete ones, and `window` the most steps that a row may hold.

    If `checked`, it refuses what no policy acts on, as an export does. A final observation may allow no action.
    """
    spec = processor.spec
    given, mask, by_name = _as_columns(given, spec), None, False
    if isinstance(given, Mapping) and (spec.table or (spec.has_mask_column and "obs" in given)):
        columns = Columns(given, spec)
        by_name = "obs" not in given or columns.has_features
        given = _side_by_side(columns, processor) if by_name else given["obs"]
        if spec.mask is not None and spec.has_mask_column:
            mask = torch.from_numpy(_flags(columns, spec.mask, actions))
    elif spec.mask is not None and spec.has_mask_column:
        if spec.mask.name != MASK:
            raise DataError(
                f"The policy needs its mask, {spec.mask.name}. Pass a DataFrame or a dict with that column."
            )
        warn(f"With no mask every action counts as allowed. Pass {{'obs': observations, '{MASK}': flags}}.")
    obs = _tensors(given, processor)
    axes = _axes(obs, processor, window)
    if checked:
        check_values(obs, processor)
    if (own := processor.mask_in(obs, stacked=False)) is not None:
        mask = own.flatten(1)[:, -own.shape[-1] :]  # that of the last step
    if checked and not may_be_final:
        check_mask(mask, rows_in(obs), actions)
    return Observation(obs, mask, axes, by_name)


def read_earlier(given: Any, processor: Processor) -> Tree:
    """The observations of a history's steps, one after another. They need no mask."""
    is_table = processor.spec.table and isinstance(given, Mapping)
    obs = _tensors(_side_by_side(Columns(given, processor.spec), processor) if is_table else given, processor)
    require_shapes(obs, processor.obs_shapes)
    check_values(obs, processor)
    return obs


def named_columns(given: Any, spec: Spec) -> "Columns | None":
    """None for rows whose columns have no names."""
    given = _as_columns(given, spec)
    given = columns_of(given) if is_frame(given) else given
    return Columns(given, spec) if isinstance(given, Mapping) else None


def rows_in(obs: Tree) -> int:
    return obs.shape[0] if isinstance(obs, Tensor) else len(next(iter(leaves(obs).values())))


def has_own_mask(row: Mapping[str, Any], mask: Mask) -> bool:
    names = {tidy(str(name)) for name in row}
    return any(tidy(name) in names for name in (mask.name, MASK, *mask.columns))


def require_shapes(obs: Tree, shapes: Mapping[str, list[int]]) -> None:
    found = {name: list(np.shape(values)) for name, values in leaves(obs, "obs").items()}
    if shapes and {name: shape[1:] for name, shape in found.items() if shape} != shapes:
        wanted = ", ".join(f"{name} {['B', *shape]}".replace("'", "") for name, shape in shapes.items())
        given = ", ".join(f"{name} {shape}" for name, shape in found.items())
        raise DataError(f"The policy was trained on batches of {wanted}, but is given {given}.")


def _tensors(given: Any, processor: Processor) -> Tree:
    is_tuple = isinstance(given, list) and "obs/0" in processor.obs_shapes
    return map_named(_tensor, tuple(given) if is_tuple else given, "obs")


def _tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().clone()
    if (array := np.array(values)).dtype.kind not in "biuf":
        raise DataError(f"{name} is not made of numbers.")
    return torch.from_numpy(array)


def _axes(obs: Tree, processor: Processor, window: int) -> tuple[int, ...]:
    parts, frames = leaves(obs, "obs"), (processor.frames,) if processor.frames > 1 else ()
    if parts.keys() == processor.frame_shapes.keys():
        name, shape = next(iter(processor.frame_shapes.items()))
        axes = tuple(parts[name].shape[1 : max(parts[name].ndim - len(shape), 1)])
        if axes in ((), frames) or (axes[1:] == frames and 0 < axes[0] <= window):
            shapes = {name: [*axes, *shape] for name, shape in processor.frame_shapes.items()}
            if all(part.ndim and list(part.shape[1:]) == shapes[name] for name, part in parts.items()):
                return axes
    require_shapes(obs, processor.obs_shapes)
    return frames


def check_values(obs: Tree, processor: Processor) -> None:
    spec = processor.spec
    for name, part in leaves(obs, "obs").items():
        if (part.is_floating_point() or spec.precise) and (wrong := processor.unreadable(name, part)).any():
            culprit = next((each for each, flags in spec.values_of(name, wrong) if flags.any()), Feature(name))
            raise DataError(f"{culprit.name} has {part[wrong][0]} in row {wrong.nonzero()[0, 0]}. {culprit.expects}")
        for feature, values in spec.values_of(name, part.numpy()):
            feature.warn_of_new_values(values)


def check_mask(mask: Tensor | None, rows: int, actions: Sequence[Any]) -> None:
    if mask is None:
        return
    if len(mask) != rows:
        raise DataError(f"The mask has {len(mask)} rows, and the observations have {rows}.")
    if (empty := ~mask.any(1)).any():
        row = empty.nonzero()[0, 0]
        raise DataError(f"Row {row} allows none of the policy's actions: {', '.join(map(str, actions))}.")


def _as_columns(given: Any, spec: Spec) -> Any:
    """Records, a DataFrame, a Series or an Arrow table as a dict of columns; anything else as it is."""
    if isinstance(given, pa.Table | pa.RecordBatch):
        return _completed(given.to_pydict(), len(given), spec)
    if isinstance(given, list | tuple if spec.table else list) and given and isinstance(given[0], Mapping):
        if not spec.table:
            return stack_rows(list(given), np.stack)
        names = {name: None for row in given for name in row}
        columns = {name: [row.get(name) for row in given] for name in names}
        fields = {each.name: [cell_of(each, row) for row in given] for each in nested_features(spec, names)}
        return _completed({**columns, **fields}, len(given), spec)
    if spec.table and is_frame(given) and _has_names(given.columns, spec):
        return _completed(columns_of(given), len(given), spec)
    if spec.table and type(given).__name__ == "Series" and _has_names(given.index, spec):
        given = given.to_dict()
    return _completed_dict(given, spec) if spec.table and isinstance(given, Mapping) else given


def _completed(columns: dict[str, Any], rows: int, spec: Spec) -> dict[str, Any]:
    """Add the features that are no column: the constant, and fields inside the cells of another column."""
    if spec.is_featureless:
        return {**columns, spec.features[0].name: np.zeros(rows, np.float32)}
    fields = {}
    for feature in nested_features(spec, columns):
        if outer := [name for name in columns if feature.name.startswith(f"{name}.")]:
            cells = zip(*(columns[name] for name in outer), strict=True)
            fields[feature.name] = [cell_of(feature, dict(zip(outer, row, strict=True))) for row in cells]
    return {**columns, **fields}


def _completed_dict(given: Mapping[str, Any], spec: Spec) -> Mapping[str, Any]:
    """The same for one record, or a dict of columns."""
    holds_fields = any(each.name.startswith("obs.") for each in spec.features)
    if isinstance(given.get("obs"), Mapping) and given.keys() == {"obs", MASK} and not holds_fields:
        given = {**given["obs"], MASK: given[MASK]}  # an environment's columns, and the mask of its info
    if spec.is_featureless:  # it is one record, unless all its values are columns of one length
        masks = (MASK, spec.mask.name) if spec.mask else ()
        shapes = {(len(cells),) if _depth(cells) > (name in masks) else () for name, cells in given.items()}
        return {**given, spec.features[0].name: np.zeros(shapes.pop() if len(shapes) == 1 else ()).tolist()}
    if "obs" in given and not isinstance(given["obs"], Mapping):
        return given
    return {**given, **{each.name: cell_of(each, given) for each in nested_features(spec, given)}}


def _has_names(names: Any, spec: Spec) -> bool:
    """A frame is taken as an array only if it has no names, or the policy has one vector and none for its parts."""
    if len(spec.features) == 1 and spec.features[0].shape:
        return tidy(spec.features[0].name) in (tidy(str(name)) for name in names)
    return spec.has_text_or_gaps or any(isinstance(name, str) for name in names)


class Columns:
    """Finds a column by its exact name, or else by another spelling of it."""

    def __init__(self, given: Mapping[Any, Any], spec: Spec) -> None:
        self._features = {feature.name for feature in spec.features}
        respelled = {tidy(str(name)): cells for name, cells in given.items() if name not in self._features}
        self._given, self._names = {**respelled, **given}, list(map(str, given))
        self._is_by_rows = all(isinstance(cells, Mapping) for cells in given.values())
        present = [(self._cells(each.name), len(each.shape)) for each in spec.features if each.name in self]
        self.has_features = spec.table and bool(present)
        lengths = [len(column) for column, depth in present if _depth(column) > depth]
        #: None where each value is one cell, and not a column of them.
        self._rows = max(lengths) if lengths else None if present and spec.table else 0

    def __contains__(self, name: str) -> bool:
        return name in self._given or (tidy(name) in self._given and tidy(name) not in self._features)

    def __getitem__(self, name: str) -> Any:
        """A single value among columns stands for every row."""
        if name not in self:
            raise DataError(f"The policy needs a column {name}.{suggestion(name, self._names)} It got: {self._names}.")
        column = self._cells(name)
        if self._rows is None:
            return [column]
        return column if _depth(column) or name == "obs" else [column] * self._rows

    def _cells(self, name: str) -> Any:
        """A dict by row numbers is a column, as DataFrame.to_dict gives it. One by labels is a mask's cell."""
        column = self._given[name if name in self._given else tidy(name)]
        if isinstance(column, Mapping) and (name in self._features or self._is_by_rows):
            return list(column.values())
        return column


def _depth(cell: Any) -> int:
    if isinstance(cell, str | Mapping) or not np.iterable(cell):
        return 0
    return 1 + _depth(next(iter(cell), None))


def _side_by_side(columns: Columns, processor: Processor) -> np.ndarray:
    features = processor.spec.features
    parts = [_values(feature, columns[feature.name]) for feature in features]
    parts = [
        part[:, 0] if part.shape[1:] == (1,) and not each.shape else part
        for each, part in zip(features, parts, strict=True)
    ]
    if len(parts) == 1 and processor.frame_shapes["obs"] == list(features[0].shape):
        return parts[0]
    parts = [part if feature.shape else part[..., None] for feature, part in zip(features, parts, strict=True)]
    if len(shapes := {part.shape[:-1] for part in parts}) > 1:
        lengths = sorted(shape if len(shape) > 1 else shape[:1] for shape in shapes)
        raise DataError(f"The columns differ in length: {', '.join(' by '.join(map(str, each)) for each in lengths)}.")
    return np.concatenate(parts, axis=-1)


def _values(feature: Feature, column: Any) -> np.ndarray:
    """A cell that lists several single values is a history of them, oldest first."""
    column = column.numpy() if isinstance(column, Tensor) else column
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf" and not feature.is_text:
        return column
    if not feature.shape and _depth(column) > 1:
        if len(lengths := {len(cell) if _depth(cell) else 1 for cell in column}) > 1:
            raise DataError(f"Column {feature.name} has lists of {min(lengths)} and of {max(lengths)} values.")
        values = _values(feature, [item for cell in column for item in (cell if _depth(cell) else [cell])])
        return values.reshape(len(column), -1, *values.shape[1:])
    return feature.read(plain(array_of(column)))


def _flags(columns: Columns, mask: Mask, actions: Sequence[Any]) -> np.ndarray:
    """From the mask as the log has it, or from `action_mask`, whose flags are in the order of the actions."""
    if mask.name not in columns and MASK not in columns and mask.columns:
        numbers = np.stack([_values(Feature(name), columns[name]) for name in mask.columns], 1)
        if (wrong := ~np.isin(numbers, (0, 1))).any():
            raise DataError(f"Column {mask.columns[wrong.any(0).argmax()]} needs a flag in every row.")
        return mask.ordered(numbers != 0, len(actions), as_logged=True)
    name = MASK if mask.name not in columns and MASK in columns else mask.name
    cells = columns[name]
    is_array = getattr(cells, "ndim", 1) == 2  # lists of labels would not all be as long
    as_logged = name == mask.name and not (is_array and mask.lists)
    return mask.read(cells.tolist() if hasattr(cells, "tolist") else cells, actions, as_logged)
