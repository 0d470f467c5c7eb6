"""Small elementwise operators of a replay, on one C kernel that gives the same values.

The products between them push torch's long paths out of the cache, so each costs far more than its arithmetic.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ding_ext.training.speed import native

#: Above this many values torch's vector code repays its start.
_MOST_VALUES = 8192
_COPY, _ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _MINIMUM, _MAXIMUM = range(7)
#: An operation, where it writes, and its two operands. A copy takes the second.
Step = tuple[int, Tensor, Any, Any]

aten = torch.ops.aten


def _binary(operation: int) -> Callable[..., list[Step]]:
    return lambda out, first, second, alpha=1: [(operation, out, first, second)] if alpha == 1 else []


def _copies(targets: Any, sources: Any) -> list[Step]:
    return [(_COPY, target, source, source) for target, source in zip(targets, sources, strict=True)]


def _power(out: Tensor, base: Tensor, exponent: float) -> list[Step]:
    return [(_MULTIPLY if exponent == 2 else _COPY, out, base, base)] if exponent in (1, 2) else []


def _clamp(out: Tensor, values: Tensor, low: float | None = None, high: float | None = None) -> list[Step]:
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return [(_MAXIMUM, out, values, low), (_MINIMUM, out, out, high)]


#: For each operator, its steps from its result and its arguments. There are none where torch must do it.
_STEPS: dict[Any, Callable[..., list[Step]]] = {
    aten.add.Tensor: _binary(_ADD),
    aten.sub.Tensor: _binary(_SUBTRACT),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _binary(_MULTIPLY)),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), _binary(_DIVIDE)),
    aten.minimum.default: _binary(_MINIMUM),
    aten.maximum.default: _binary(_MAXIMUM),
    aten.clamp.default: _clamp,
    aten.rsub.Scalar: lambda out, values, number, alpha=1: _binary(_SUBTRACT)(out, number, values, alpha),
    aten.neg.default: lambda out, values: [(_MULTIPLY, out, values, -1)],
    aten.pow.Tensor_Scalar: _power,
    aten.clone.default: lambda out, values, **_: _copies([out], [values]),
    aten.cat.default: lambda out, parts, axis=0: _copies(out.split([each.shape[axis] for each in parts], axis), parts),
    aten.stack.default: lambda out, parts, axis=0: _copies(out.unbind(axis), parts),
}


def bound(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> native.Bound | None:
    """Return the call, writing into `result`; or None if the kernel does not suit it."""
    if function not in _STEPS or native.library() is None or not isinstance(result, Tensor):
        return None
    if result.ndim > 2 or result.numel() > _MOST_VALUES:
        return None
    if not native.suits(result, *filter(torch.is_tensor, tree_leaves(args))):
        return None
    steps = _STEPS[function](result, *args, **kwargs)
    return native.elementwise([(operation, _matrices(*operands)) for operation, *operands in steps]) if steps else None


def _matrices(out: Tensor, *operands: Any) -> list[Tensor]:
    """Views of one shape, whose longer axis is the last."""
    alike = [torch.atleast_2d(torch.as_tensor(each, dtype=out.dtype).expand_as(out)) for each in (out, *operands)]
    return [each.t() if each.shape[0] > each.shape[1] else each for each in alike]
