"""A recurrent algorithm's state as the other packages hold it: one float32 row for each episode, whatever its parts."""

import torch
from torch import Tensor

from ding_ext.algorithms.base import Algorithm
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import SettingError
from ding_ext.tree import Tree, leaves, map_tree


def is_recurrent(algorithm: type[Algorithm]) -> bool:
    return algorithm.remember is not Algorithm.remember


class Memory:
    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        one, two = algorithm.initial_state(1), algorithm.initial_state(2)
        #: For each part, the axis of the episodes. torch's recurrent layers have it second.
        self._axes = map_tree(self._episode_axis, one, two)
        #: One episode's parts, for their shapes and types.
        self._parts = map_tree(lambda part, axis: part.detach().select(axis, 0).cpu(), one, self._axes)
        self._sizes = [part.numel() for part in leaves(self._parts).values()]
        self.size = sum(self._sizes)

    @torch.no_grad()
    def initial(self, rows: int) -> Tensor:
        """(rows, size), at the start of an episode."""
        return self._packed(self._algorithm.initial_state(rows))

    def recall(self, obs: Tree, state: Tensor) -> tuple[Tree, Tensor]:
        """Return the outputs for (B, T, ...) observations, and the (B, size) state after them."""
        pieces = iter(state.split(self._sizes, 1))

        def unpacked(part: Tensor, axis: int) -> Tensor:
            return next(pieces).reshape(-1, *part.shape).movedim(0, axis).to(part.dtype).contiguous()

        outputs, after = self._algorithm.remember(obs, map_tree(unpacked, self._parts, self._axes))
        return outputs, self._packed(after)

    def steps_of(self, windows: Batch) -> Batch:
        """Return the real steps of a training batch as single rows, with observations as `act` takes them."""
        mask = windows["mask"]
        by_step = {
            name: column
            for name, column in self._algorithm.unrolled(windows).items()
            if all(part.shape[:2] == mask.shape for part in leaves(column).values())
        }
        return map_tree(lambda values: values[mask], by_step)

    def _packed(self, state: Tree) -> Tensor:
        def in_rows(part: Tensor, axis: int, values: Tensor) -> Tensor:
            shaped = values.reshape(*part.shape[:axis], -1, *part.shape[axis:])  # a traced nn.LSTM adds an axis
            return shaped.movedim(axis, 0).reshape(-1, part.numel()).float()

        return torch.cat([*leaves(map_tree(in_rows, self._parts, self._axes, state)).values()], 1)

    def _episode_axis(self, one: Tensor, two: Tensor) -> int:
        shapes = zip(one.shape, two.shape, strict=True) if isinstance(one, Tensor) else ()
        if len(axes := [axis for axis, sizes in enumerate(shapes) if sizes == (1, 2)]) != 1:
            raise SettingError(
                f"{type(self._algorithm).__name__}.initial_state(rows) must return a tensor, or a tuple or dict of "
                "them, each with one axis of that many rows."
            )
        return axes[0]
