"""Our C kernels, as torch operators and as calls that are bound to fixed buffers.

They are compiled when ding_ext is installed. Without them `library()` is None, and torch's kernels do the work.
"""

import ctypes
import sys
import sysconfig
import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ding_ext.torch_internals import inside_torch_func

_SOURCES = Path(__file__).with_name("c")
#: The build for each of torch's names for a processor's instructions.
_BUILDS = {"AVX2": "avx2", "AVX512": "avx512f"}

Bound = Callable[[], Any]


@cache
def library() -> Any:
    build = _BUILDS.get(torch.backends.cpu.get_cpu_capability())
    try:
        loaded = ctypes.CDLL(str(_SOURCES / f"{build}{sysconfig.get_config_var('EXT_SUFFIX')}"))
    except OSError:
        return None
    sources = b"".join(file.read_bytes() for file in sorted(_SOURCES.glob("*.[ch]")))
    return loaded if ctypes.c_uint.in_dll(loaded, "checksum").value == zlib.crc32(sources) else None


def is_missing() -> bool:
    """Say whether the kernels could run here, and were not built, or were built from other sources."""
    could_run = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in _BUILDS
    return could_run and library() is None


def suits(*tensors: Tensor | None) -> bool:
    """Say whether the kernels can read these: plain fp32 in the CPU's memory, outside autocast and torch.func."""
    if torch.is_autocast_enabled("cpu") or inside_torch_func():
        return False
    return all(each is None or _is_plain(each) for each in tensors)


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return dense and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0


def _word(value: Tensor | int | None) -> int:
    return value.data_ptr() if isinstance(value, Tensor) else value or 0


def _words(*values: Tensor | int | None) -> Any:
    """A C struct or array of pointers and sizes, which keeps its tensors alive."""
    words: Any = (ctypes.c_int64 * len(values))(*map(_word, values))
    words.tensors = values
    return words


def _with_size(row: Sequence[Tensor]) -> list[Tensor | int]:
    return [*row, row[0].numel()]


def _call(function: Any, *arguments: Tensor | float | None) -> Bound:
    typed = [ctypes.c_double(each) if isinstance(each, float) else ctypes.c_int64(_word(each)) for each in arguments]
    bound = partial(function, *typed)
    vars(bound)["tensors"] = arguments
    return bound


# Each of these takes an operator's arguments, and then the contiguous tensors that it is to write. Where `gate` is
# at most zero, so is the first result: that is the gradient of a ReLU.


def _matmul(
    left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor, relu: bool = False, gate: Tensor | None = None
) -> Bound:
    operands = left, *left.stride(), right, *right.stride(), bias, gate, out
    return partial(library().matmul, _words(*operands, *left.shape, right.shape[1], relu, torch.get_num_threads()))


def _column_sums(values: Tensor, sums: Tensor) -> Bound:
    return _call(library().column_sums, values, sums, *values.shape)


def _layer_norm(inputs: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor, moments: Tensor) -> Bound:
    return _call(library().layer_norm, inputs, weight, bias, out, moments, *inputs.shape, epsilon)


def _layer_norm_backward(
    grad: Tensor, inputs: Tensor, weight: Tensor, moments: Tensor, *grads: Tensor, gate: Tensor | None = None
) -> Bound:
    return _call(library().layer_norm_backward, grad, inputs, weight, moments, gate, *grads, *inputs.shape)


def clip(gradients: Sequence[Tensor], max_norm: float) -> Bound:
    table = _words(*chain.from_iterable(map(_with_size, zip(gradients))))
    return partial(library().clip, table, ctypes.c_int64(len(gradients)), ctypes.c_double(max_norm))


def elementwise(steps: Sequence[tuple[int, Sequence[Tensor]]]) -> Bound:
    """Each step is one of elementwise.c's operations, and three matrices of one shape: its result and its operands."""
    words: list[Tensor | int] = []
    for operation, matrices in steps:
        words += [operation, *matrices[0].shape]
        for each in matrices:
            words += [each, *each.stride()]
    return partial(library().elementwise, _words(*words), ctypes.c_int64(len(steps)))


def adam(rows: Sequence[Sequence[Tensor]]) -> Callable[..., None]:
    """Each row is a parameter, its gradient, its two moments and its count. The result takes adam.c's settings."""
    function = library().adam
    function.argtypes = ctypes.c_void_p, ctypes.c_int64, *[ctypes.c_double] * 6
    return partial(function, _words(*chain.from_iterable(map(_with_size, rows))), len(rows))


_operators = torch.library.Library("ding_ext", "FRAGMENT")
#: For each operator, the function that binds it to buffers.
BINDERS: dict[Any, Callable[..., Bound]] = {}


def _operator(schema: str, binder: Callable[..., Bound], shapes: Callable[..., list[Sequence[int]]]) -> Any:
    def run(*arguments: Any) -> Any:
        results = [arguments[0].new_empty(shape) for shape in shapes(*arguments)]
        binder(*arguments, *results)()
        return results[0] if len(results) == 1 else tuple(results)

    name = _operators.define(schema)
    _operators.impl(name, run, "CPU")
    operator = getattr(torch.ops.ding_ext, name).default
    BINDERS[operator] = binder
    return operator


# They check nothing. Callers pass what `suits` accepts, of matching sizes, and contiguous but for a product's sides.
matmul = _operator(
    "matmul(Tensor left, Tensor right, Tensor? bias) -> Tensor",
    _matmul,
    lambda left, right, _: [(left.shape[0], right.shape[1])],
)
column_sums = _operator("column_sums(Tensor values) -> Tensor", _column_sums, lambda values: [values.shape[1:]])
layer_norm = _operator(
    "layer_norm(Tensor inputs, Tensor weight, Tensor bias, float epsilon) -> (Tensor, Tensor)",
    _layer_norm,
    lambda inputs, *_: [inputs.shape, (inputs.shape[0], 2)],
)
layer_norm_backward = _operator(
    "layer_norm_backward(Tensor grad, Tensor inputs, Tensor weight, Tensor moments) -> (Tensor, Tensor, Tensor)",
    _layer_norm_backward,
    lambda _, inputs, weight, __: [inputs.shape, weight.shape, weight.shape],
)
