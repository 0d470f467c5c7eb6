"""Fits a `Processor` to a log: the shapes and scales of its observations, and the range of its actions."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ding_ext.data.dataset import outliers
from ding_ext.data.dataset.fitting import mask_of, with_history
from ding_ext.data.dataset.offline import OfflineDataset, whole
from ding_ext.data.episodes.columns import Column, Stored
from ding_ext.data.episodes.log import Log
from ding_ext.data.table import Table, as_given
from ding_ext.errors import DataError, SettingError
from ding_ext.settings import Settings
from ding_ext.spec import images
from ding_ext.spec.actions import Actions, DiscreteActions, numbers_kind
from ding_ext.spec.inputs import require_shapes
from ding_ext.spec.processor import Processor, Scale
from ding_ext.spec.spec import MASK, Spec
from ding_ext.tree import leaves, map_tree, slice_rows


def fit_processor(dataset: OfflineDataset, settings: Settings) -> Processor:
    """Fit on the transitions of `dataset` alone, not on the rest of the log that it was split from."""
    parts, frames = leaves(dataset.log.columns["obs"], "obs"), dataset.view.frames
    spec = with_history(replace(dataset.log.spec, mask=mask_of(dataset.log)), dataset.log, settings.history)
    scaled = [name for name, column in parts.items() if settings.normalize_obs and is_measured(name, column)]
    scales = {name: _scale(parts[name], dataset) for name in scaled}
    shapes, pictures = {name: column.shape[1:] for name, column in parts.items()}, {}
    if settings.obs_layout == "state_and_images":
        # The columns may have been shrunk. The spec has the log's own shapes.
        logged = [each.shape for each in spec.features] if len(spec.features) == len(parts) else list(shapes.values())
        for name, shape in zip(parts, logged, strict=True):
            if images.is_picture(shapes[name], parts[name].dtype):
                shapes[name], pictures[name] = shape, images.factor_for(shape, settings.image_size)
    stacked = {name: [frames, *shape] if frames > 1 else list(shape) for name, shape in shapes.items()}
    is_vector = list(shapes) == ["obs"] and len(shapes["obs"]) == 1 and not pictures
    if settings.history and not is_vector and settings.obs_layout != "flat":
        raise SettingError(
            "offline.history is for a policy that reads one vector. For pictures, set offline.frame_stack; "
            "for other observations, offline.obs_layout=flat."
        )
    actions = _actions(dataset, settings)
    return Processor(spec, actions, stacked, scales, settings.obs_layout, frames, pictures, settings.history)


def fit_on_table(table: Table, settings: Settings, spec: Spec | None = None) -> Processor:
    """Fit on rows that are already stacked or in windows, if the settings ask for that."""
    if "obs" not in table or not isinstance(table.get("action"), np.ndarray):
        return Processor()
    columns = {name: table[name] for name in ("obs", "action", MASK, "weight") if name in table}
    if "return_to_go" in table:
        columns = slice_rows(columns, np.s_[:, 0])
    if settings.action_chunk is not None:
        columns["action"] = columns["action"][:, 0]
    if settings.frame_stack > 1:
        columns["obs"] = slice_rows(columns["obs"], np.s_[:, -1])
    columns["action"] = _usual_actions(columns["action"])
    rows = np.array([len(columns["action"])])
    log = Log(map_tree(Stored, columns), np.append(0, rows), rows, np.zeros(1, bool), spec=spec or Spec())
    fitted = fit_processor(whole(log).stack_frames(settings.frame_stack), settings)
    for offset, std, _ in fitted.obs_scales.values():  # what is constant in a sample need not stay so
        std.copy_(std.where(std.isfinite(), offset.abs().where(offset != 0, 1)))
    return fitted


def require_fit(processor: Processor, dataset: OfflineDataset) -> None:
    """Refuse a log that is not of the kind that the processor was fitted on."""
    row, actions = dataset[[0]], processor.actions
    require_shapes(row["obs"], processor.obs_shapes)
    if processor.spec.mask is not None and mask_of(dataset.log) is None:
        raise DataError(f"The policy was trained with a mask, and this log has none: --column {MASK}=NAME.")
    if actions.shape is not None:
        trained = f"{math.prod(actions.shape)} {'discrete' if actions.discrete else 'continuous'}"
        given = f"{row['action'].numel()} {'continuous' if row['action'].is_floating_point() else 'discrete'}"
        if given != trained:
            raise DataError(f"The policy was trained on {trained} actions a step, but the log has {given}.")


def action_range(dataset: OfflineDataset) -> tuple[np.ndarray, np.ndarray]:
    extremes = [(block.min(0), block.max(0)) for block in outliers.blocks_of(dataset.log.columns["action"], dataset)]
    return np.min([low for low, _ in extremes], axis=0), np.max([high for _, high in extremes], axis=0)


def is_measured(name: str, column: Column) -> bool:
    """Flags and masks are not scaled."""
    return column.dtype != bool and not name.endswith("mask")


def tensors_of(table: Table) -> Any:
    """In the shapes that a dataset's batches have, or a list for tuple rows. They share the table's memory."""
    if as_given(table) is not table:
        return as_given(map_tree(torch.from_numpy, table))
    if "return_to_go" not in table:
        table = dict(table)
        if "terminated" in table and "done" not in table:
            table["done"] = table["terminated"]
        for name in ("reward", "done"):
            if isinstance(values := table.get(name), np.ndarray) and values.shape[1:] == (1,):
                table[name] = values[:, 0]
        if isinstance(table.get("action"), np.ndarray):
            table["action"] = _usual_actions(table["action"])
        if isinstance(table.get("reward"), np.ndarray):
            table["reward"] = table["reward"].astype(np.float32, copy=False)
    return map_tree(torch.from_numpy, table)


def _usual_actions(actions: np.ndarray) -> np.ndarray:
    if actions.dtype.kind == "f":
        return actions.astype(np.float32, copy=False)
    return (actions[:, 0] if actions.shape[1:] == (1,) else actions).astype(np.int64, copy=False)


def _actions(dataset: OfflineDataset, settings: Settings) -> Actions:
    space, column = dataset.log.spec.action, dataset.log.columns["action"]
    if column.dtype.kind != "f":
        return DiscreteActions(space, list(column.shape[1:]), settings.action_chunk)
    found = outliers.of_actions(dataset).robust
    low, high = (torch.tensor(bound.astype(column.dtype)) for bound in (found.low, found.high))
    return numbers_kind(space).fit(space, low, high, settings.scale_actions, settings.action_chunk)


def _scale(column: Column, dataset: OfflineDataset) -> Scale:
    if images.is_grid(column.shape[1:], column.dtype):
        return Scale(torch.tensor(0.0), torch.tensor(float(_brightest(column, dataset))))
    statistics = outliers.of_features(column, dataset)
    found = statistics.robust
    rounding = 2 * np.finfo(column.dtype).eps * np.abs(found.mean) if column.dtype.kind == "f" else 0
    std = np.where(found.high - found.low > rounding, found.spread, np.inf)  # nothing is learned of a constant
    wide = column.dtype == np.float64 or (column.dtype.kind == "i" and np.abs(found.mean).max() > 2**20)
    kind = torch.float64 if wide else torch.float32
    compressed = torch.tensor(statistics.has_outliers) if statistics.has_outliers.any() else None
    return Scale(torch.tensor(found.mean, dtype=kind), torch.tensor(std, dtype=kind), compressed)


def _brightest(column: Column, dataset: OfflineDataset) -> float:
    """255 for a picture, the largest for a grid of small codes, and a far depth in a sample of depth maps."""
    if column.dtype.kind == "f":
        rows = dataset.log_rows(np.linspace(0, len(dataset) - 1, 64).astype(np.int64))
        depths = np.abs(column.take(rows).numpy())
        return float(np.quantile(depths[depths > 0], 0.9)) if depths.any() else 1.0
    largest = 255 if column.on_disk else 1
    for block in outliers.blocks_of(column, dataset):
        largest = max(largest, int(block.max()))
        if largest > 127:
            return 255
    return largest
