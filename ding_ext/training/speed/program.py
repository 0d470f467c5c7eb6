"""A recorded update as a flat list of kernel calls on fixed buffers: no autograd, no modules, no views to make.

Calls with constant or unread results are left out. Intermediate values share a few buffers, which stay in the cache.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tag, Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map_only

from ding_ext.torch_internals import TO_COPY, arguments_of, is_operator
from ding_ext.training.speed import elementwise, native
from ding_ext.training.speed.fusion import fused
from ding_ext.training.speed.graphs import Graphs, Kernel, Place
from ding_ext.training.speed.optimizers import place_of
from ding_ext.training.speed.recording import Call, Recording, Region, regions_in
from ding_ext.upload import send

#: Buffers for intermediate values, by device and size. The programs of one policy share them.
Pool = dict[tuple[torch.device, int], list[Tensor]]

aten = torch.ops.aten
#: A Python number as their second argument would be made into a tensor at every call.
_ARITHMETIC = {
    aten.add.Tensor: torch.add,
    aten.sub.Tensor: torch.sub,
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), torch.mul),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), torch.div),
}
#: They read nothing but a shape from their tensor.
_FILLS = {getattr(aten, name).default for name in ("ones_like", "zeros_like", "new_ones", "new_zeros", "new_full")}
#: torch's own Python functions reach these kernels sooner than torch.ops does.
_BINDINGS: dict[Any, Any] = {
    **_ARITHMETIC,
    **{getattr(aten, name).default: getattr(torch, name) for name in ("mm", "addmm", "cat", "neg", "tanh", "exp")},
    aten.sum.dim_IntList: torch.sum,
    aten.pow.Tensor_Scalar: torch.pow,
}


class Program:
    def __init__(
        self, recording: Recording, inputs: list[Region], outputs: dict[str, Any], pool: Pool, graphs: Graphs
    ) -> None:
        made = {region.block for call in recording.calls for region in regions_in(call.result)}
        returned = {region.block for region in regions_in(outputs)}
        constants = _constants(recording.calls, returned)
        made -= constants
        calls = [call for call in recording.calls if not {each.block for each in regions_in(call.result)} & constants]
        calls = fused(_needed(calls, made, set(returned)), returned)
        # Gradients and outputs outlast the update, and so keep buffers of their own.
        lasting = regions_in([outputs, *(call.args for call in calls if not is_operator(call.function))])
        used = {region.block for region in regions_in([outputs, *((call.args, call.kwargs) for call in calls)])}
        blocks = {block: _bytes(storage) for block, storage in recording.blocks.items()}
        shared = _share_buffers(calls, made - {region.block for region in lasting}, blocks, pool)
        own = {region.block: blocks[region.block].clone() for region in lasting if region.block in made}
        placed = partial(tree_map_only, Region, partial(_tensor, {**blocks, **own, **shared}))
        self._inputs = [(index, placed(region)) for index, region in enumerate(inputs) if region.block in used]
        bound = [(call, placed((call.args, call.kwargs, call.result))) for call in calls]
        #: Each call's function, arguments and kernels.
        self._bound: list[tuple[Any, tuple[Any, ...], list[Kernel]]] = [
            (call.function, parts[0], _kernels(call, constants, *parts)) for call, parts in bound
        ]
        self._calls = graphs.launches([kernel for _, _, kernels in self._bound for kernel in kernels])
        self._outputs = placed(outputs)
        inside = made | constants | {region.block for region in inputs}
        read = {region.block: region for call in calls for region in regions_in((call.args, call.kwargs))}
        #: What it reads or changes that is not its own: weights and other tensors, and generators that it was given.
        self.outside: list[Tensor] = [placed(region) for block, region in read.items() if block not in inside]
        arguments = tree_leaves([(call.args, call.kwargs) for call in calls])
        self.generators = [each for each in arguments if isinstance(each, torch.Generator)]

    @torch.no_grad()
    def __call__(self, inputs: list[Tensor]) -> dict[str, Any]:
        """Single numbers among the outputs hold until the next call."""
        for index, buffer in self._inputs:
            buffer.copy_(inputs[index])
        for call in self._calls:
            call()
        return {
            name: value.clone() if isinstance(value, Tensor) and value.numel() != 1 else value
            for name, value in self._outputs.items()
        }

    @torch.no_grad()
    def rehearse(self, inputs: list[Tensor], step: Callable[..., None]) -> dict[str, Any]:
        """Run the kernels, with `step(optimizer, max_norm, *gradients)` in place of each optimiser's step."""
        for index, buffer in self._inputs:
            buffer.copy_(inputs[index])
        for function, args, kernels in self._bound:
            if not is_operator(function):
                step(function.optimizer, *args)
                continue
            for kernel in kernels:
                kernel.run()
        return self._outputs


def whole_block(tensor: Tensor) -> Tensor:
    """Return all the memory that a tensor lies in, as a flat one of its type."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def _constants(calls: list[Call], returned: set[int]) -> set[int]:
    """Return the blocks that come out the same in every update, and so still hold their values from the recording."""
    changed = returned | {block for call in calls for block in call.changes}
    changed.update(region.block for call in calls if not is_operator(call.function) for region in regions_in(call.args))
    constants: set[int] = set()
    for call in calls:
        read = {region.block for region in regions_in((call.args, call.kwargs))}
        results = {region.block for region in regions_in(call.result)}
        fixed = call.function in _FILLS or read <= constants
        if fixed and not call.has_effects and not call.changes and not results & changed:
            constants |= results
    return constants


def _needed(calls: list[Call], made: set[int], live: set[int]) -> list[Call]:
    kept = []
    for call in reversed(calls):
        written = {*call.changes, *(region.block for region in regions_in(call.result))}
        if call.has_effects or written & live or written - made:
            kept.append(call)
            live.update(region.block for region in regions_in((call.args, call.kwargs)))
    return kept[::-1]


def _share_buffers(calls: list[Call], temporary: set[int], blocks: dict[int, Tensor], pool: Pool) -> dict[int, Tensor]:
    """Give each temporary block a buffer that no other needs at the time: the one that was freed last."""
    touched = [regions_in((call.args, call.kwargs, call.result)) for call in calls]
    last_use = {region.block: index for index, regions in enumerate(touched) for region in regions}
    free = defaultdict(list, {size: buffers[::-1] for size, buffers in pool.items()})
    assigned: dict[int, Tensor] = {}

    def size_of(block: int) -> tuple[torch.device, int]:
        return blocks[block].device, blocks[block].nbytes

    for index, call in enumerate(calls):
        ending = [block for block in dict.fromkeys(each.block for each in touched[index]) if last_use[block] == index]
        ending = [block for block in ending if block in temporary]
        for block in dict.fromkeys(region.block for region in regions_in(call.result) if region.block in temporary):
            size = size_of(block)
            reusable = [each for each in ending if size_of(each) == size and _may_overwrite(call, each)]
            if reusable:
                assigned[block] = assigned[reusable[0]]
                ending.remove(reusable[0])
            elif free[size]:
                assigned[block] = free[size].pop()
            else:
                assigned[block] = torch.empty_like(blocks[block])
                pool.setdefault(size, []).append(assigned[block])
        for block in ending:
            free[size_of(block)].append(assigned[block])
    return assigned


def _may_overwrite(call: Call, block: int) -> bool:
    """An elementwise kernel can write over an argument that is laid out exactly as its result is."""
    result, given = call.result, [each for each in regions_in((call.args, call.kwargs)) if each.block == block]
    if not given or not isinstance(result, Region) or Tag.pointwise not in getattr(call.function, "tags", ()):
        return False
    return all(each == Region(block, result.dtype, result.offset, result.shape, result.strides) for each in given)


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _tensor(blocks: dict[int, Tensor], region: Region) -> Tensor:
    storage = blocks[region.block].untyped_storage()
    empty = torch.empty(0, dtype=region.dtype, device=storage.device)
    return empty.set_(storage, region.offset, region.shape, region.strides)


def _kernels(
    call: Call, constants: set[int], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> list[Kernel]:
    if not is_operator(call.function):
        return call.function(*args)
    if call.function in native.BINDERS:
        return [Kernel(native.BINDERS[call.function](*args, *tree_leaves(result), **kwargs))]
    if (small := elementwise.bound(call.function, args, kwargs, result)) is not None:
        return [Kernel(small)]
    touched = tree_leaves((args, kwargs, result))
    tensors = zip(regions_in((call.args, call.kwargs, call.result)), filter(torch.is_tensor, touched), strict=True)
    # A graph keeps the value that a number on the host had at its capture.
    place = place_of([each for region, each in tensors if each.ndim or each.is_cuda or region.block not in constants])
    if any(isinstance(each, torch.Generator) for each in touched):  # a graph advances the default one alone
        place = Place.HOST
    return [Kernel(_bound(call.function, args, kwargs, result), place)]


def _bound(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Callable[[], Any]:
    """Return the call with its arguments, writing what it makes into `result`."""
    targets = tree_leaves(result)
    if all(target is None for target in targets):
        return partial(function, *args, **kwargs)
    if function is aten.relu.default:  # its own `out` form computes elsewhere, and copies
        return partial(torch.clamp_min, *args, 0, out=result)
    if function in _BINDINGS:
        if (
            function in _ARITHMETIC
            and result.dtype == getattr(args[0], "dtype", None) == torch.float32
            and result.is_cpu
        ):
            args = (args[0], torch.as_tensor(args[1], dtype=getattr(args[1], "dtype", torch.float32)), *args[2:])
        return partial(_BINDINGS[function], *args, **kwargs, out=result)
    if function in (aten.clone.default, TO_COPY):
        return partial(_copy, result, args[0])
    writer, names = _out_form(function)
    if function is aten.mkldnn_rnn_layer.default and targets[-1] is not None:
        function = torch.enable_grad()(function)  # or it leaves out the workspace that its backward pass reads
    elif len(names) == len(targets) and all(target is not None for target in targets):
        kwargs = {name: value for name, value in kwargs.items() if name in _names(writer)}
        return partial(writer, *args, **kwargs, **dict(zip(names, targets, strict=True)))

    def call_and_copy() -> None:
        found = function(*args, **kwargs)
        for target, values in zip(targets, [found] if isinstance(found, Tensor) else tree_leaves(found), strict=True):
            if target is not None:
                target.copy_(values)

    return call_and_copy


def _copy(target: Tensor, source: Tensor) -> None:
    target.copy_(send(source, target.device))


def _names(operator: Any) -> list[str]:
    return [each.name for each in arguments_of(operator)]


@cache
def _out_form(operator: Any) -> tuple[Any, list[str]]:
    """Return the overload that takes the same arguments and writes into given tensors, and its names for those."""
    wanted = [(each.name, str(each.type)) for each in arguments_of(operator)]
    if "pin_memory" in _names(operator):  # it makes a new tensor, and the given one says of which kind
        wanted = [each for each in wanted if each[0] not in ("dtype", "layout", "device", "pin_memory")]
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        outs = [each for each in arguments_of(overload) if each.is_out]
        taken = [(each.name, str(each.type)) for each in arguments_of(overload) if not each.is_out]
        if outs and taken == wanted and all(str(each.type) == "Tensor" for each in outs):
            return overload, [each.name for each in outs]
    return None, []
