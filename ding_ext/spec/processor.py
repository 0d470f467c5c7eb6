"""The one place where a log's values become a model's inputs: for training, estimates, `predict` and exports."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ding_ext.errors import DataError
from ding_ext.spec.actions import Actions, ContinuousActions, DiscreteActions, numbers_kind
from ding_ext.spec.features import KINDS
from ding_ext.spec.history import HISTORY, NEXT_HISTORY
from ding_ext.spec.spec import MASK, NEXT_MASK, Spec, from_json
from ding_ext.tree import Tree, leaves, map_named
from ding_ext.upload import send


class Scale(NamedTuple):
    """Standardises one part of an observation. A feature that never changed has an infinite `std`, and so gives 0."""

    offset: Tensor
    std: Tensor
    #: Flags for the features with outliers. They go through asinh, which is linear near 0 and logarithmic far out.
    compressed: Tensor | None = None

    def __call__(self, values: Tensor) -> Tensor:
        """It may change the values in place."""
        device = values.device
        values = values.to(self.offset.dtype).sub_(send(self.offset, device)).div_(send(self.std, device)).float()
        return values if self.compressed is None else torch.where(send(self.compressed, device), values.asinh(), values)


class _Encoding:
    """The inputs of features that lie side by side: their numbers, flags for their gaps, then each kind's own."""

    def __init__(self, spec: Spec, single: bool) -> None:
        """`single` is for one value with no axis of its own."""
        spans, self._single = list(spec.spans()), single
        numbers = [place for each, span in spans if each.standardised for place in range(span.start, span.stop)]
        self._numbers = torch.tensor(numbers, dtype=torch.int64)
        gaps = [span.start for each, span in spans if each.gaps]
        #: The places of some values, with what makes inputs of them.
        self._encoders = [(torch.tensor(gaps), lambda values: values.isnan().float())] if gaps else []
        for kind in KINDS.values():
            own = [(each, span.start) for each, span in spans if type(each) is kind]
            if own and (encoder := kind.encoder([each for each, _ in own])) is not None:
                self._encoders.append((torch.tensor([place for _, place in own]), encoder))
        self._in_array = torch.tensor([bool(each.shape) for each, _ in spans for _ in range(each.size)])
        self._limits = torch.tensor([each.limit for each, _ in spans for _ in range(each.size)]).double()

    def unreadable(self, values: Tensor) -> Tensor:
        return (values.double().abs() >= self._limits) | (values.isnan() & self._in_array)

    def __call__(self, values: Tensor, scale: Scale | None) -> Tensor:
        values = values[..., None] if self._single and self._encoders else values
        inputs = [encode(values.index_select(-1, send(places, values.device))) for places, encode in self._encoders]
        if len(self._numbers):
            numbers = values.float() if scale is None else scale(values)
            numbers = numbers.index_select(-1, send(self._numbers, values.device)) if inputs else numbers
            inputs.insert(0, numbers.masked_fill(numbers.isnan(), 0))  # a gap is the mean
        return inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)


class Processor(nn.Module):
    """With no arguments it only converts observations to float32. `data/dataset/scaling.py` fits one to a log."""

    def __init__(
        self,
        spec: Spec | None = None,
        actions: Actions | None = None,
        obs_shapes: Mapping[str, list[int]] | None = None,
        obs_scales: Mapping[str, Scale] | None = None,
        obs_layout: str = "as_logged",
        frames: int = 1,
        pictures: Mapping[str, int] | None = None,
        history: int = 0,
    ) -> None:
        super().__init__()
        #: False where nothing is known of the data's meaning, as for a map-style dataset.
        self.has_spec = spec is not None
        self.spec = spec or Spec()
        self.actions = actions or ContinuousActions()
        #: The shape of each part of one observation, stacked frames included.
        self.obs_shapes = dict(obs_shapes or {})
        self.frame_shapes = {name: shape[frames > 1 :] for name, shape in self.obs_shapes.items()}
        self.obs_scales = dict(obs_scales or {})
        self.obs_layout = obs_layout
        self.frames = frames
        #: The number of earlier steps that the policy sees.
        self.history = history
        #: For the layout state_and_images: what the sides of each picture are divided by.
        self.pictures = dict(pictures or {})
        # An array of numbers has no gaps and needs no encoding.
        single_values = [each for each in self.spec.features if not each.shape]
        if self.spec.table:
            self._encodings = {"obs": _Encoding(self.spec, not self.frame_shapes["obs"])} if single_values else {}
        else:
            self._encodings = {each.name: _Encoding(Spec((each,)), True) for each in single_values if each.categories}

    def __reduce__(self) -> tuple[Any, ...]:
        return Processor.from_state, (self.state(),)

    def state(self) -> dict[str, Any]:
        """Plain data and tensors, for a checkpoint."""
        actions, scales = self.actions, self.obs_scales.items()
        return {
            "schema": self.spec.to_json() if self.has_spec else None,
            "obs_shapes": self.obs_shapes,
            "obs_scales": {name: (scale.offset, scale.std) for name, scale in scales},
            "obs_compressed": {name: scale.compressed for name, scale in scales if scale.compressed is not None},
            "obs_layout": self.obs_layout,
            "frames": self.frames,
            "pictures": self.pictures,
            **({HISTORY: self.history} if self.history else {}),
            "discrete": actions.discrete,
            "action_shape": actions.shape,
            "chunk": actions.chunk,
            "action_scale": actions.scale if isinstance(actions, ContinuousActions) else None,
            "action_bounds": actions.bounds if isinstance(actions, ContinuousActions) else None,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Processor:
        spec = None if state["schema"] is None else from_json(state["schema"])
        common = (spec or Spec()).action, state["action_shape"], state["chunk"]
        actions: Actions = DiscreteActions(*common)
        if not state["discrete"]:
            actions = numbers_kind(common[0])(*common, state["action_scale"], state["action_bounds"])
        scales = {
            name: Scale(offset, std, state["obs_compressed"].get(name))
            for name, (offset, std) in state["obs_scales"].items()
        }
        layout = state["obs_layout"], state["frames"], state["pictures"], state.get(HISTORY, 0)
        return cls(spec, actions, state["obs_shapes"], scales, *layout)

    def forward(self, obs: Tree, batch_dims: int = 1, history: Tree = None) -> Tree:
        """From observations as a log stores them, which it may change in place, to the model's inputs.

        With a `history`, the inputs of its steps follow, latest first. Those before an episode's start are all 0.
        """
        if history is not None:
            steps = self._step(self.forward(history["obs"], 2), self.actions.encode(history["action"]))
            is_real = torch.arange(self.history, device=steps.device) < history["length"][:, None]
            return torch.cat([self.forward(obs), steps.flip(1).where(is_real[..., None], 0).flatten(1)], 1)
        obs = map_named(self._inputs, obs, "obs")
        if self.obs_layout == "flat":
            parts = leaves(obs, "obs")
            flat = [parts[name].reshape(*parts[name].shape[:batch_dims], -1) for name in self.obs_shapes]
            return flat[0] if len(flat) == 1 else torch.cat(flat, dim=-1)
        if self.obs_layout == "state_and_images":
            return self._state_and_images(leaves(obs, "obs"), batch_dims)
        if self.obs_layout == "channels_first":
            return map_named(lambda _, values: self._channels_first(values, batch_dims), obs)
        return obs

    def pushed(self, seen: Tensor, action: Tensor, present: Tensor) -> Tensor:
        """What the policy sees after it has seen `seen` and given `action`. It passes gradients.

        `present` is the next observation's own inputs.
        """
        if not self.history:
            return present
        size = present.shape[1]
        step = self._step(seen[:, :size], action)
        return torch.cat([present, step, seen[:, size : -step.shape[1]]], 1)

    def _step(self, inputs: Tensor, action: Tensor) -> Tensor:
        """An earlier step's inputs: its observation's, its action in the policy's units or one-hot, and a 1."""
        assert self.spec.history is not None
        if self.actions.discrete:
            action = action[..., None] == torch.arange(self.spec.history.labels, device=action.device)
        action = action[..., None].flatten(inputs.ndim - 1).float()
        return torch.cat([inputs, action, torch.ones_like(inputs[..., :1])], -1)

    def batch(self, batch: dict[str, Tree]) -> dict[str, Tree]:
        """A gathered batch in the policy's units. It takes the batch over, and may change it in place."""
        batch_dims = 2 if "return_to_go" in batch else 1
        for name, mask_name, earlier in (("obs", MASK, HISTORY), ("next_obs", NEXT_MASK, NEXT_HISTORY)):
            if name in batch:
                if self.history and earlier not in batch:
                    raise DataError("offline.history needs episodes. Use one of ding_ext's fetchers.")
                if (mask := self.mask_in(batch[name])) is not None:
                    batch[mask_name] = mask
                batch[name] = self.forward(batch[name], batch_dims, batch.pop(earlier) if self.history else None)
        for name in ("action", "next_action") if "next_action_known" in batch else ("action",):
            action = batch.get(name)
            if isinstance(action, Tensor) and action.is_floating_point():
                batch[name] = self.actions.encode(action).reshape(*action.shape[:batch_dims], -1)
        for name, values in batch.items():
            if name == "done" or getattr(values, "dtype", None) == torch.float64:
                batch[name] = values.float()
        return batch

    def mask_in(self, obs: Tree, stacked: bool = True) -> Tensor | None:
        """(..., actions) flags, from observations that hold their own mask."""
        if self.spec.mask is None or self.spec.has_mask_column:
            return None
        return (obs[MASK][..., -1, :] if stacked and self.frames > 1 else obs[MASK]) != 0

    def unreadable(self, name: str, values: Tensor) -> Tensor:
        """Flags for what no policy acts on in this part of an observation: a value past its limit, or NaN in an array.

        NaN in a table's column of single values is a gap.
        """
        if not self.spec.table or name not in self._encodings:
            return ~values.isfinite()
        return self._encodings[name].unreadable(values)

    def _inputs(self, name: str, values: Tensor) -> Tensor:
        scale = self.obs_scales.get(name)
        if name in self._encodings:
            return self._encodings[name](values, scale)
        return values.float() if scale is None else scale(values)

    def _state_and_images(self, parts: dict[str, Tensor], batch_dims: int) -> dict[str, Tensor]:
        """`image_0` and so on, with their channels first, and all the rest as one vector, `state`."""
        rest = [parts[name] for name in self.obs_shapes if name not in self.pictures]
        rest = [part.reshape(*part.shape[:batch_dims], -1) for part in rest]
        inputs = {"state": torch.cat(rest, -1)} if rest else {}
        for index, (name, factor) in enumerate(self.pictures.items()):
            picture = self._channels_first(parts[name], batch_dims)
            full_size = list(parts[name].shape[batch_dims:]) == self.obs_shapes[name]  # training reads them shrunk
            if factor > 1 and full_size:
                shrunk = nn.functional.avg_pool2d(picture.flatten(1, -3), factor)
                picture = shrunk.unflatten(1, picture.shape[1:-2])
            inputs[f"image_{index}"] = picture
        return inputs

    def _channels_first(self, values: Tensor, batch_dims: int) -> Tensor:
        """Images as (channels, height, width), with stacked frames as further channels."""
        image_dims = values.ndim - batch_dims - (self.frames > 1)
        if image_dims not in (2, 3):
            return values
        if image_dims == 3 and values.shape[-1] < values.shape[-3]:
            values = values.movedim(-1, -3)
        return values.reshape(*values.shape[:batch_dims], -1, *values.shape[-2:]).contiguous()
