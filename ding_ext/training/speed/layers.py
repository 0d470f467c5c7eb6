"""Faster forward passes for a policy's layers, chosen by the processor, and a faster move for its target networks."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ding.model.common.head import EnsembleHead, RegressionHead
from ding.model.wrapper.model_wrappers import TargetNetworkWrapper
from torch import Tensor, nn
from torch.nn import functional

from ding_ext.algorithms.base import Algorithm
from ding_ext.errors import warn, warn_once
from ding_ext.patches import Patches
from ding_ext.torch_internals import has_hooks
from ding_ext.training.speed import native, native_layers
from ding_ext.training.traversal import find, modules_of

#: Rows that go through all layers together when evaluating, so that their values stay in the processor's cache.
_TILE_ROWS = 256
#: Narrower layers, such as a network's first and last, use neither oneDNN nor bf16.
WIDE = 64
Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def warn_without_kernels() -> None:
    if native.library() is not None:
        return
    remedy = "They need x86-64 Linux and a processor with AVX2."
    if native.is_missing():
        remedy = (
            "Install a C compiler with OpenMP, such as GCC 9 or later, "
            "and then install ding_ext again with pip's --no-cache-dir."
        )
    warn_once(f"ding_ext's C kernels are not built, so training on the CPU is slower. {remedy}")


def patch_for_training(algorithm: Algorithm, precision: str, declared: bool, patches: Patches) -> None:
    on_cpu = algorithm.device.type == "cpu"
    if precision == "bf16" and on_cpu and emulates_bf16():
        warn("This processor has no bf16 instructions, so offline.precision=bf16 will be slower than fp32.")
    if declared and on_cpu:
        warn_without_kernels()
    best = best_linear() if declared and on_cpu else functional.linear
    compiled = best is native_layers.linear
    wide = bf16_linear if precision == "bf16" else best
    for module in modules_of(algorithm.policy):
        if wide is not functional.linear and _is_wide(module):
            patches.add(module, "forward", _forward_by(wide, module))
        elif compiled and _is_unmodified(module, nn.Linear):
            patches.add(module, "forward", _forward_by(best, module))
        elif compiled and _is_unmodified(module, nn.LayerNorm):
            patches.add(module, "forward", partial(native_layers.layer_norm, module))
        _patch_ensemble(module, patches)
    for target in find(algorithm.policy, TargetNetworkWrapper).values():
        _patch_target(target, patches)


def patches_for_evaluating(algorithm: Algorithm) -> Patches:
    patches = Patches()
    linear = best_linear()
    for module in modules_of(algorithm.policy):
        _patch_ensemble(module, patches)
        if algorithm.device.type == "cpu" and _is_unmodified(module, nn.Sequential):
            layers = list(_flatten(module))
            if (
                layers
                and all(_works_row_by_row(layer) for layer in layers[:-1])
                and _is_unmodified(layers[0], nn.Linear)
            ):
                patches.add(module, "forward", _tiled(module.forward, layers, linear))
    return patches


def _is_unmodified(module: Any, *kinds: type) -> bool:
    """Say whether it is exactly one of these classes, with no hook and no `forward` of its own."""
    return type(module) in kinds and "forward" not in vars(module) and not has_hooks(module)


def _is_wide(layer: Any) -> bool:
    return _is_unmodified(layer, nn.Linear) and layer.weight.dtype == torch.float32 and min(layer.weight.shape) >= WIDE


def _forward_by(linear: Linear, layer: Any) -> Callable[[Tensor], Tensor]:
    return lambda input: linear(input, layer.weight, layer.bias)


def _flatten(module: Any) -> Iterator[Any]:
    if _is_unmodified(module, nn.Sequential):
        for child in module:
            yield from _flatten(child)
    elif _is_unmodified(module, RegressionHead):
        yield from _flatten(module.main)
        yield module.last
        yield partial(_prediction, module.final_tanh)
    else:
        yield module


def _prediction(tanh: bool, values: Tensor) -> dict[str, Tensor]:
    return {"pred": (values.tanh() if tanh else values).squeeze(-1)}


def _works_row_by_row(layer: Any) -> bool:
    return _is_unmodified(layer, nn.Linear, nn.ReLU, nn.Tanh) or (
        _is_unmodified(layer, nn.LayerNorm) and len(layer.normalized_shape) == 1
    )


def _tiled(stock: Callable[[Any], Any], layers: list[Any], linear: Linear) -> Callable[[Any], Any]:
    """All layers but the last must work row by row. The first is linear, so ReLU may overwrite its input."""
    last = None if _works_row_by_row(layers[-1]) else layers.pop()
    calls = [
        _forward_by(linear, layer)
        if _is_wide(layer)
        else torch.relu_
        if _is_unmodified(layer, nn.ReLU)
        else layer.forward
        for layer in layers
    ]

    def through_all(values: Tensor) -> Tensor:
        for call in calls:
            values = call(values)
        return values

    def forward(input: Tensor) -> Any:
        if torch.is_grad_enabled() or input.ndim != 2:
            return stock(input)
        values = torch.cat([through_all(tile) for tile in input.split(_TILE_ROWS)])
        return values if last is None else last(values)

    return forward


def _patch_ensemble(head: Any, patches: Patches) -> None:
    """DI-engine's ensemble is grouped convolutions of length one, which is a slow way to write batched matmuls."""
    layers = list(_flatten(head.pred)) if _is_unmodified(head, EnsembleHead) else []
    if not layers or not all(_is_unmodified(layer, nn.Conv1d, nn.ReLU) for layer in layers):
        return
    count = layers[0].groups

    def forward(inputs: Tensor) -> dict[str, Tensor]:
        values = inputs.reshape(len(inputs), count, -1).permute(1, 2, 0)  # (critics, features, B)
        for layer in layers:
            if isinstance(layer, nn.ReLU):
                values = values.relu_()
            else:
                weight = layer.weight.view(count, -1, values.shape[1])
                values = torch.baddbmm(layer.bias.view(count, -1, 1), weight, values)
        return {"pred": values.permute(2, 0, 1).flatten(1)}

    patches.add(head, "forward", forward)


def _patch_target(target: Any, patches: Patches) -> None:
    """DI-engine's wrapper makes new tensors at every move."""
    if type(target) is not TargetNetworkWrapper or target._update_type != "momentum":
        return
    stock = target.update
    named = dict(target._model.named_parameters())
    names, parameters = list(named), list(named.values())

    def update(state_dict: dict[str, Tensor], direct: bool = False) -> None:
        if direct:
            return stock(state_dict, direct)
        with torch.no_grad():
            torch._foreach_lerp_(parameters, [state_dict[name] for name in names], target._update_kwargs["theta"])

    if parameters:
        patches.add(target, "update", update)


def best_linear() -> Linear:
    """Choose by what the processor is, never by a timing: a resumed run must round as the first one did."""
    if native.library() is not None:
        return native_layers.linear
    # torch's default on x86 is Intel's MKL, which does not use the widest instructions of AMD's processors.
    processor = _processor()
    wide_amd = "AuthenticAMD" in processor and "avx512f" in processor
    return onednn_linear if wide_amd and _onednn_works() else functional.linear


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        return functional.linear(inputs, weight, bias)
    return _OneDnnLinear.apply(inputs.reshape(-1, inputs.shape[-1]), weight, bias).view(*inputs.shape[:-1], -1)


def bf16_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(inputs.bfloat16(), weight.bfloat16(), None if bias is None else bias.bfloat16()).float()


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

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
