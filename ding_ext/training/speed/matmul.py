"""The linear layer that suits this processor."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ding_ext.torch_internals import onednn_product
from ding_ext.training.speed import native, native_layers

#: Narrower layers, such as a network's first and last, use neither oneDNN nor bf16.
WIDE = 64
Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def best_linear() -> Linear:
    """Choose by what the processor is, never by a timing: a resumed run must round as the first one did."""
    if native.library() is not None:
        return native_layers.linear
    # torch's default on x86 is Intel's MKL, which does not use the widest instructions of AMD's processors.
    processor = _processor()
    wide_amd = "AuthenticAMD" in processor and "avx512f" in processor
    return onednn_linear if wide_amd and _onednn_works() else functional.linear


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _OneDnnLinear.apply(inputs.reshape(-1, inputs.shape[-1]), weight, bias).view(*inputs.shape[:-1], -1)


def bf16_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(inputs.bfloat16(), weight.bfloat16(), None if bias is None else bias.bfloat16()).float()


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return onednn_product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _OneDnnLinear.apply(grad, weight.t(), None) if needed[0] else None,
            _OneDnnLinear.apply(grad.t(), inputs.t(), None) if needed[1] else None,
            grad.sum(0) if needed[2] else None,
        )


def emulates_bf16() -> bool:
    processor = _processor()
    return bool(processor) and "bf16" not in processor


def _processor() -> str:
    try:
        return Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return ""


def _onednn_works() -> bool:
    """The operator is private to torch, and may go or change."""
    values = torch.arange(WIDE * WIDE).remainder(7).view(WIDE, WIDE).float()
    try:
        return onednn_linear(values.t(), values.t(), None).equal(values.t() @ values)
    except (AttributeError, RuntimeError, TypeError):
        return False
