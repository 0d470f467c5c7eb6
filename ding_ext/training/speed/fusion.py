"""Folds a ReLU, or its gradient, into the C kernel before it. That saves a pass over memory, and changes no bit."""

import math
from collections import Counter
from dataclasses import replace

import torch

from ding_ext.training.speed import native
from ding_ext.training.speed.recording import Call, Region, regions_in

aten = torch.ops.aten


def fused(calls: list[Call], outputs: set[int]) -> list[Call]:
    """`outputs` are the blocks that are read after the last call."""
    readers = Counter(block for call in calls for block in _blocks(call.args, call.kwargs))
    readers.update(outputs)
    kept: list[Call] = []
    #: The place among the kept calls of the last that touched each block, and of the last that wrote it.
    touched: dict[int, int] = {}
    written: dict[int, int] = {}
    for call in calls:
        blocks = _blocks(call.args, call.kwargs)
        place = touched.get(blocks[0], -1) if blocks else -1
        ready = place >= 0 and all(written.get(block, -1) < place for block in blocks[1:])
        if ready and (merged := _merged(kept[place], call, readers[blocks[0]] == 1)) is not None:
            kept[place] = merged
        else:
            place = len(kept)
            kept.append(call)
            touched.update(dict.fromkeys(blocks, place))
        for places in (touched, written):
            places.update(dict.fromkeys([*call.changes, *_blocks(call.result)], place))
    return kept


def _blocks(*trees: object) -> list[int]:
    return [region.block for region in regions_in(trees)]


def _merged(first: Call, second: Call, sole_reader: bool) -> Call | None:
    if first.function not in (native.matmul, native.layer_norm_backward) or first.kwargs or not second.args:
        return None
    made, *others = regions_in(first.result)
    if not _is_like(second.args[0], made) or second.args[0].block != made.block:
        return None
    if second.function is aten.relu_.default and first.function is native.matmul:
        return replace(first, kwargs={"relu": True})
    if not sole_reader or not _is_like(second.result, made):
        return None
    result = replace(made, block=second.result.block)
    if second.function is aten.relu.default and first.function is native.matmul:
        return replace(first, kwargs={"relu": True}, result=result)
    if second.function is aten.threshold_backward.default:
        _, gate, threshold = second.args
        if threshold == 0 and _is_like(gate, made):
            return replace(first, kwargs={"gate": gate}, result=(result, *others) if others else result)
    return None


def _is_like(region: object, made: Region) -> bool:
    """Say whether it holds as many values of the same type, in order, from the start of its block."""
    if not isinstance(region, Region) or (region.dtype, region.offset) != (made.dtype, 0):
        return False
    in_order = tuple(math.prod(region.shape[axis + 1 :]) for axis in range(len(region.shape)))
    return region.strides == in_order and math.prod(region.shape) == math.prod(made.shape)
