"""The matrix product that a wide linear layer uses on this processor."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from ding_ext.errors import warn

Linear = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


def wide_linear(precision: str, device: torch.device) -> Linear:
    """Chosen by what the processor is, never by a timing: a resumed run must round as the first one did."""
    processor = _processor() if device.type == "cpu" else ""
    if precision == "bf16":
        if processor and "bf16" not in processor:
            warn("This processor has no bf16 instructions, so offline.precision=bf16 will be slower than fp32.")
        return _bf16
    # torch's default is Intel's MKL, which does not use the widest instructions of AMD's processors.
    if "AuthenticAMD" in processor and "avx512f" in processor and _onednn_works():
        return onednn
    return functional.linear


def _processor() -> str:
    try:
        return Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return ""


def _bf16(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return functional.linear(inputs.bfloat16(), weight.bfloat16(), None if bias is None else bias.bfloat16())


def onednn(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if inputs.ndim == 2:
        return _OneDnnLinear.apply(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            onednn(grad, weight.t(), None) if for_inputs else None,
            onednn(grad.t(), inputs.t(), None) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def _onednn_works() -> bool:
    """The operator is private to torch, and may go or change."""
    values = torch.arange(6.0).view(2, 3)
    try:
        return onednn(values.t(), values.t(), None).equal(values.t() @ values)
    except (AttributeError, RuntimeError, TypeError):
        return False
