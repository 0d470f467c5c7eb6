"""Runs nested Sequentials as one flat chain, with ReLU in place and no call through nn.Module between layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from ding.model.common.head import EnsembleHead, RegressionHead
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as torch_module

from ding_ext.policy.shadows import Shadows
from ding_ext.policy.speed.products import Linear

Layer = Callable[[Any], Any]
#: Narrower layers, such as a network's first and last, stay in fp32 on the default product.
_WIDE = 64


def shadow_layers(module: nn.Module, linear: Linear, shadows: Shadows) -> None:
    if _is(module, nn.Sequential, RegressionHead) or (_is(module, nn.Linear) and linear is not functional.linear):
        layers = list(_flatten(module))
        shadows.add(module, "forward", _chain(layers, linear))
        inner = [layer for layer in layers if isinstance(layer, nn.Module) and not _is(layer, nn.Linear)]
    elif _is(module, EnsembleHead) and linear is functional.linear and (forward := _ensemble(module)):
        shadows.add(module, "forward", forward)
        inner = []
    else:
        inner = list(module.children())
    for child in inner:
        shadow_layers(child, linear, shadows)


def _is(module: Any, *kinds: type) -> bool:
    """Exactly one of these classes, and nobody is listening to its calls."""
    return (
        type(module) in kinds
        and "forward" not in vars(module)
        and not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
        and not (module._backward_pre_hooks or torch_module._global_forward_hooks)
    )


def _flatten(module: Any) -> Iterator[Layer]:
    if _is(module, nn.Sequential):
        for child in module:
            yield from _flatten(child)
    elif _is(module, RegressionHead):
        yield from _flatten(module.main)
        yield module.last
        yield from [torch.tanh] * bool(module.final_tanh)
        yield _prediction
    else:
        yield module


def _prediction(values: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"pred": values.squeeze(-1) if values.ndim > 1 else values}


def _chain(layers: list[Any], linear: Linear) -> Layer:
    calls: list[Layer] = []
    reduced = False  # whether the values may be in bf16
    for index, layer in enumerate(layers):
        is_linear = _is(layer, nn.Linear) and layer.weight.dtype == torch.float32
        wide = is_linear and min(layer.weight.shape) >= _WIDE
        if index and _is(layer, nn.ReLU) and _is(layers[index - 1], nn.Linear):
            calls.append(torch.relu_)
            continue
        if reduced and not wide:
            calls.append(torch.Tensor.float)
        reduced = wide and linear is not functional.linear
        calls.append(_bound(linear if wide else functional.linear, layer) if _is(layer, nn.Linear) else layer)
    calls += [torch.Tensor.float] * reduced

    def forward(input: Any) -> Any:
        for call in calls:
            input = call(input)
        return input

    return forward


def _bound(linear: Linear, layer: nn.Linear) -> Layer:
    weight, bias = layer.weight, layer.bias
    return lambda inputs: linear(inputs, weight, bias)


def _ensemble(head: Any) -> Layer | None:
    """EDAC's critics are grouped convolutions of length one, which is a slow way to write batched products."""
    layers: list[Any] = list(_flatten(head.pred))
    if not all(_is(layer, nn.Conv1d, nn.ReLU) for layer in layers):
        return None
    count = layers[0].groups

    def forward(inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        values = inputs.reshape(len(inputs), count, -1).permute(1, 2, 0)  # (critics, features, B)
        for layer in layers:
            if isinstance(layer, nn.ReLU):
                values = values.relu_()
            else:
                weight = layer.weight.view(count, -1, values.shape[1])
                values = torch.baddbmm(layer.bias.view(count, -1, 1), weight, values)
        return {"pred": values.permute(2, 0, 1).flatten(1)}

    return forward
