"""Records the kernels that an update runs, forward and backward, and the memory that each reads and writes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ding_ext.torch_internals import arguments_of, is_dense, storage_id

#: These hand a tensor's values to Python without running a kernel.
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
OWN_STEP = "it calls backward or steps an optimiser itself; use self.step"


@dataclass(frozen=True)
class Region:
    """A tensor, as a place in a block of memory. Views of it are other regions of the same block."""

    block: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Call:
    #: A torch operator; or, for an optimiser's step, a function that takes the arguments and returns its kernels.
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: With regions for the tensors that it made.
    result: Any = None
    #: The blocks of its arguments that it changes.
    changes: tuple[int, ...] = ()
    #: Whether it must run even if nothing reads its result.
    has_effects: bool = True


def regions_in(tree: Any) -> list[Region]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Region)]


class Recording(TorchDispatchMode):
    """Everything runs as usual while it records."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        #: Kept alive, so that no two get the same number.
        self.blocks: dict[int, torch.UntypedStorage] = {}
        #: Why running the same kernels again would not do, if it would not.
        self.obstacle: str | None = None
        self._paused = False

    @contextmanager
    def as_one_call(self, function: Callable[..., Any], *args: Any) -> Iterator[None]:
        """Record the kernels of `function(*args)` in place of whatever runs inside the block."""
        self.calls.append(Call(function, self.located(args), {}))
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def refuse(self, obstacle: str) -> None:
        if not self._paused:
            self.obstacle = self.obstacle or obstacle

    def located(self, tree: Any) -> Any:
        return tree_map_only(Tensor, self._region, tree)

    def _region(self, tensor: Tensor) -> Region | None:
        if not is_dense(tensor):
            self.refuse("it uses a tensor that is not a plain dense one, such as a sparse one or an FFT's conjugate")
            return None
        storage = tensor.untyped_storage()
        block = storage_id(storage)
        self.blocks[block] = storage
        return Region(block, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or self.obstacle is not None:
            return operator(*args, **kwargs)
        if operator is torch.ops.aten.lift_fresh.default and args[0].untyped_storage().resizable():
            operator = torch.ops.aten.lift_fresh_copy.default  # torch.tensor(...) must give its values anew each time
        given_args, given_kwargs = self.located((args, kwargs))
        result = operator(*args, **kwargs)
        if _depends_on_values(operator, args):
            self.refuse(f"it reads a tensor's values into Python or into a shape ({operator})")
        elif Tag.inplace_view not in operator.tags:
            self._note(operator, given_args, given_kwargs, self.located(result))
        return result

    def _note(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        named = {**dict(zip((each.name for each in arguments_of(operator)), args, strict=False)), **kwargs}
        written = [each.name for each in arguments_of(operator) if each.alias_info and each.alias_info.is_write]
        changes = tuple(region.block for name in written for region in regions_in(named.get(name)))
        given = {region.block for region in regions_in((args, kwargs))}
        made = tree_map_only(Region, lambda region: None if region.block in given else region, result)
        # Batch norm changes its running statistics without declaring it.
        has_effects = Tag.nondeterministic_seeded in operator.tags or "batch_norm" in operator.name()
        if changes or regions_in(made):  # anything else is a view, and its region says all
            self.calls.append(Call(operator, args, kwargs, made, changes, has_effects))


def _depends_on_values(operator: Any, args: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    by_tag = Tag.data_dependent_output in operator.tags or Tag.dynamic_output_shape in operator.tags
    return by_tag or operator.name().startswith(("aten::resize_", "aten::set_", "c10d::"))


class WatchForReads(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READERS:
            self._recording.refuse(f"it reads a tensor's values into Python ({function.__name__})")
        elif function is Tensor.backward:
            self._recording.refuse(OWN_STEP)
        return function(*args, **(kwargs or {}))
