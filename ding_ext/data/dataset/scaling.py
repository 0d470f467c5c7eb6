"""Between a log's own units and those that the policy sees."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ding_ext.data.dataset.encoding import Encoding, encodings
from ding_ext.data.dataset.fitting import mask_of
from ding_ext.data.dataset.offline import OfflineDataset, whole
from ding_ext.data.dataset.views import Batch
from ding_ext.data.episodes.columns import Column, Stored, blocks
from ding_ext.data.episodes.log import Log
from ding_ext.data.table import Table, as_given
from ding_ext.errors import DataError
from ding_ext.settings import Settings
from ding_ext.spec import images
from ding_ext.spec.spec import MASK, NEXT_MASK, Spec, from_json
from ding_ext.tree import Tree, leaves, map_named, map_tree, slice_rows
from ding_ext.upload import send

#: No feature is standardised to further than this from its mean, however rare its other values.
_FURTHEST = 20


@dataclass(frozen=True)
class Processor:
    """With no arguments it only converts observations to float32."""

    #: The shape of one observation, stacked frames included, for each leaf.
    obs_shapes: dict[str, list[int]] = field(default_factory=dict)
    #: (offset, std) of the leaves that are normalised.
    obs_scales: dict[str, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    obs_layout: str = "as_logged"
    frames: int = 1
    #: The shape of one logged action; None when it is not known.
    action_shape: list[int] | None = None
    discrete: bool = False
    #: (centre, half-range) of continuous actions, where they are scaled to [-1, 1].
    action_scale: tuple[torch.Tensor, torch.Tensor] | None = None
    #: The log's Spec, as JSON.
    schema: str | None = None
    #: The actions that the policy gives at a time, if it gives chunks.
    chunk: int | None = None
    #: For the layout state_and_images: what the sides of each picture are divided by.
    pictures: dict[str, int] = field(default_factory=dict)

    @classmethod
    def fit(cls, dataset: OfflineDataset, settings: Settings) -> Processor:
        """Fit on the transitions of `dataset` alone, not on the rest of the log that it was split from."""
        columns, frames = dataset.log.columns, dataset.view.frames
        obs, action = leaves(columns["obs"], "obs"), columns["action"]
        schema = replace(dataset.log.schema, mask=mask_of(dataset.log))
        coded = encodings(schema.to_json(), len(next(iter(obs.values())).shape) == 1)
        scales = {
            name: _obs_scale(name, column, dataset, coded.get(name), settings.normalize_obs)
            for name, column in obs.items()
        }
        discrete, stacked = action.dtype.kind != "f", [frames] if frames > 1 else []
        shapes, pictures = {name: column.shape[1:] for name, column in obs.items()}, {}
        if settings.obs_layout == "state_and_images":
            # The columns may have been shrunk. The schema has the log's own shapes.
            logged = [each.shape for each in schema.features] if len(schema.features) == len(obs) else shapes.values()
            for name, shape in zip(obs, list(logged), strict=True):
                if images.is_picture(shapes[name], obs[name].dtype):
                    shapes[name], pictures[name] = shape, images.factor_for(shape, settings.image_size)
        return cls(
            obs_shapes={name: [*stacked, *shape] for name, shape in shapes.items()},
            chunk=settings.action_chunk,
            pictures=pictures,
            obs_scales={name: scale for name, scale in scales.items() if scale is not None},
            obs_layout=settings.obs_layout,
            frames=frames,
            action_shape=list(action.shape[1:]),
            discrete=discrete,
            action_scale=None if discrete else _action_scale(dataset, settings.scale_actions),
            schema=schema.to_json(),
        )

    @classmethod
    def fit_table(cls, table: Table, settings: Settings, schema: Spec | None = None) -> Processor:
        """Fit on rows that are already stacked or in windows, if the settings ask for that."""
        if "obs" not in table or not isinstance(table.get("action"), np.ndarray):
            return cls()
        columns = {name: table[name] for name in ("obs", "action", MASK) if name in table}
        if "return_to_go" in table:
            columns = slice_rows(columns, np.s_[:, 0])
        if settings.action_chunk is not None:
            columns["action"] = columns["action"][:, 0]
        if settings.frame_stack > 1:
            columns["obs"] = slice_rows(columns["obs"], np.s_[:, -1])
        columns["action"] = _usual_actions(columns["action"])
        rows = np.array([len(columns["action"])])
        log = Log(map_tree(Stored, columns), np.append(0, rows), rows, np.zeros(1, bool), schema=schema or Spec())
        fitted = cls.fit(whole(log).stack_frames(settings.frame_stack), settings)
        for offset, std in fitted.obs_scales.values():  # what is constant in a sample need not stay so
            std.copy_(std.where(std.isfinite(), offset.abs().where(offset != 0, 1)))
        return fitted

    @property
    def spec(self) -> Spec:
        return Spec() if self.schema is None else from_json(self.schema)

    @property
    def has_mask_column(self) -> bool:
        return self.spec.mask not in (None, f"obs/{MASK}")

    def mask_in(self, obs: Tree) -> torch.Tensor | None:
        """(..., actions) flags, from raw observations that hold their own mask."""
        if self.spec.mask != f"obs/{MASK}":
            return None
        return (obs[MASK][..., -1, :] if self.frames > 1 else obs[MASK]) != 0

    @property
    def log_volume(self) -> float:
        """What to add to an action's log density in the log's units, to have it in the policy's."""
        return 0.0 if self.action_scale is None else float((half := self.action_scale[1])[half > 0].log().sum())

    def state(self) -> dict[str, Any]:
        return dict(vars(self))

    def batch(self, batch: Batch) -> Batch:
        """A gathered batch in the policy's units. It takes the batch over, and may change it in place."""
        batch_dims = 2 if "return_to_go" in batch else 1
        for name, mask_name in (("obs", MASK), ("next_obs", NEXT_MASK)):
            if name in batch:
                if (mask := self.mask_in(batch[name])) is not None:
                    batch[mask_name] = mask
                batch[name] = self.observations(batch[name], batch_dims)
        for name in ("action", "next_action") if "next_action_known" in batch else ("action",):
            if isinstance(action := batch.get(name), torch.Tensor) and action.is_floating_point():
                batch[name] = self.to_policy(action).reshape(*action.shape[:batch_dims], -1)
        for name, values in batch.items():
            if name == "done" or getattr(values, "dtype", None) == torch.float64:
                batch[name] = values.float()
        return batch

    def observations(self, obs: Tree, batch_dims: int = 1) -> Tree:
        """Tensors of raw observations, which it may change in place, as the policy sees them."""
        obs = map_named(self._normalised, obs, "obs")
        if self.obs_layout == "flat":
            parts = leaves(obs, "obs")
            flat = [parts[name].reshape(*parts[name].shape[:batch_dims], -1) for name in self.obs_shapes]
            return flat[0] if len(flat) == 1 else torch.cat(flat, dim=-1)
        if self.obs_layout == "state_and_images":
            return self._state_and_images(leaves(obs, "obs"))
        if self.obs_layout == "channels_first":
            return map_named(lambda _, values: self._channels_first(values, batch_dims), obs)
        return obs

    def raw_observations(self, obs: Any) -> Tree:
        """A batch of a user's or an environment's observations as new tensors, with their shapes checked."""
        if isinstance(obs, list) and "obs/0" in self.obs_shapes:
            obs = tuple(obs)
        tensors = map_named(lambda _, values: _tensor(values), obs, "obs")
        found = {name: list(values.shape) for name, values in leaves(tensors, "obs").items()}
        if self.obs_shapes and {name: shape[1:] for name, shape in found.items() if shape} != self.obs_shapes:
            wanted = ", ".join(f"{name} {['B', *shape]}".replace("'", "") for name, shape in self.obs_shapes.items())
            given = ", ".join(f"{name} {shape}" for name, shape in found.items())
            raise DataError(f"The policy was trained on batches of {wanted}, but is given {given}.")
        return tensors

    def check(self, dataset: OfflineDataset) -> None:
        """Refuse a log that is not of the kind that this was fitted on."""
        row = dataset[[0]]
        self.raw_observations(row["obs"])
        if self.spec.mask is not None and mask_of(dataset.log) is None:
            raise DataError(f"The policy was trained with a mask, and this log has none: --column {MASK}=NAME.")
        found = (not row["action"].is_floating_point(), row["action"].numel())
        if self.action_shape is not None and found != (self.discrete, math.prod(self.action_shape)):
            trained, given = (
                f"{size} {'discrete' if discrete else 'continuous'}"
                for discrete, size in ((self.discrete, math.prod(self.action_shape)), found)
            )
            raise DataError(f"The policy was trained on {trained} actions a step, but the log has {given}.")

    def to_env(self, actions: torch.Tensor) -> torch.Tensor:
        """(B, ...) actions of the policy, in the log's units and shape. Labels that are text stay indices."""
        if self.spec.choices and not self.spec.has_text_choices:
            return send(torch.tensor(self.spec.choices), actions.device)[actions.reshape(-1)]
        if self.action_shape is not None:
            shape = [self.chunk, *self.action_shape] if self.chunk else self.action_shape
            actions = actions.reshape(actions.shape[0], *shape)  # len() would fix an export's batch
        if self.action_scale is None:
            return actions
        centre, half = (send(part, actions.device) for part in self.action_scale)
        return actions * half + centre

    def as_logged(self, actions: torch.Tensor) -> np.ndarray:
        values = self.to_env(actions).cpu().numpy()
        return np.array(self.spec.choices)[values] if self.spec.has_text_choices else values

    def to_policy(self, actions: torch.Tensor) -> torch.Tensor:
        """Scale logged actions in place."""
        if self.action_scale is None:
            return actions
        centre, half = (send(part, actions.device) for part in self.action_scale)
        return actions.sub_(centre).div_(torch.where(half > 0, half, 1.0))

    def _normalised(self, name: str, values: torch.Tensor) -> torch.Tensor:
        if name in self.obs_scales:
            offset, std = (send(each, values.device) for each in self.obs_scales[name])
            values = values.to(offset.dtype).sub_(offset).div_(std)
        values = values.float()
        if self.schema is None or name in self.pictures:
            return values
        encoding = encodings(self.schema, len(next(iter(self.obs_shapes.values()))) == (self.frames > 1)).get(name)
        if encoding is None and self.spec.table and not all(each.shape for each in self.spec.features):
            return values.masked_fill(values.isnan(), 0)  # a later log may have gaps where this had none
        return values if encoding is None else encoding(values)

    def _state_and_images(self, parts: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """`image_0` and so on, with their channels first, and all the rest as one vector, `state`."""
        rest = [parts[name].reshape(parts[name].shape[0], -1) for name in self.obs_shapes if name not in self.pictures]
        seen = {"state": torch.cat(rest, 1)} if rest else {}
        for index, (name, factor) in enumerate(self.pictures.items()):
            values, is_whole = (
                self._channels_first(parts[name], 1),
                list(parts[name].shape[1:]) == self.obs_shapes[name],
            )
            seen[f"image_{index}"] = (
                torch.nn.functional.avg_pool2d(values, factor) if factor > 1 and is_whole else values
            )
        return seen

    def _channels_first(self, values: torch.Tensor, batch_dims: int) -> torch.Tensor:
        """Images as (channels, height, width), with stacked frames as further channels."""
        image_dims = values.ndim - batch_dims - (self.frames > 1)
        if image_dims not in (2, 3):
            return values
        if image_dims == 3 and values.shape[-1] < values.shape[-3]:
            values = values.movedim(-1, -3)
        return values.reshape(*values.shape[:batch_dims], -1, *values.shape[-2:]).contiguous()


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


def action_range(dataset: OfflineDataset) -> tuple[np.ndarray, np.ndarray]:
    extremes = [(block.min(0), block.max(0)) for block in _blocks_of(dataset.log.columns["action"], dataset)]
    return np.min([low for low, _ in extremes], axis=0), np.max([high for _, high in extremes], axis=0)


def _tensor(values: Any) -> torch.Tensor:
    return values.detach().cpu().clone() if isinstance(values, torch.Tensor) else torch.tensor(np.array(values))


def _blocks_of(column: Column, dataset: OfflineDataset) -> Iterator[np.ndarray]:
    for block in blocks(len(dataset), 32 * column.row_bytes):
        yield column.take(dataset.log_rows(np.arange(block.start, block.stop))).numpy()


def _obs_scale(
    name: str, column: Column, dataset: OfflineDataset, encoding: Encoding | None, normalise: bool
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the offset and the divisor. A constant feature is divided by infinity, as nothing is learned of it."""
    if not normalise or column.dtype == bool or name.endswith("mask"):
        return None
    if column.dtype == np.uint8 and len(column.shape) > 2:
        return torch.tensor(0.0), torch.tensor(float(_brightest(column, dataset)))
    # Sums are taken about one row, so that a large mean does not swallow a small variance.
    first = next(_blocks_of(column, dataset)).astype(np.float64)
    low, high = np.fmin.reduce(first), np.fmax.reduce(first)
    origin = np.nan_to_num(low)
    count, total, squares = np.zeros((3, *origin.shape))
    for block in _blocks_of(column, dataset):
        low, high, offsets = np.fmin(low, np.fmin.reduce(block)), np.fmax(high, np.fmax.reduce(block)), block - origin
        count = count + len(block) - (gaps := np.isnan(offsets)).sum(0)
        offsets[gaps] = 0
        total, squares = total + offsets.sum(0), squares + np.einsum("i...,i...->...", offsets, offsets)
    shift = total / np.maximum(count, 1)
    mean, std = origin + shift, np.sqrt(np.maximum(squares / np.maximum(count, 1) - shift**2, 0))
    rounding = 2 * np.finfo(column.dtype).eps * np.abs(mean) if column.dtype.kind == "f" else 0
    std = np.where(high - low > rounding, np.fmax(std, np.fmax(high - mean, mean - low) / _FURTHEST), np.inf)
    wide = column.dtype == np.float64 or (column.dtype.kind == "i" and np.abs(mean).max() > 2**20)
    offset, divisor = (torch.tensor(each, dtype=torch.float64 if wide else torch.float32) for each in (mean, std))
    if encoding is not None:  # codes stay as they are
        offset.view(-1)[encoding.categories], divisor.view(-1)[encoding.categories] = 0, 1
    return offset, divisor


def _brightest(column: Column, dataset: OfflineDataset) -> int:
    """255 for a picture, and the largest for a grid of small codes."""
    largest = 255 if column.on_disk else 1
    for block in _blocks_of(column, dataset):
        if (largest := max(largest, int(block.max()))) > 127:
            return 255
    return largest


def _action_scale(dataset: OfflineDataset, wanted: bool | None) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Unless told, scale only actions that leave [-1, 1], which is all that DI-engine's actors can reach."""
    if wanted is False:
        return None
    low, high = (torch.tensor(bound) for bound in action_range(dataset))
    if wanted is None and low.min() >= -1 and high.max() <= 1:
        return None
    return (high + low) / 2, (high - low) / 2
