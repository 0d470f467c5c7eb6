"""What we need of torch that has no public name. A new release of torch may break this file."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

#: The operator behind `Tensor.to`.
TO_COPY = torch.ops.aten._to_copy.default
#: Raises with a message unless a tensor is true, also in an exported program.
assert_in_graph = torch.ops.aten._assert_async.msg


def buffer_table(layer: nn.Module) -> dict[str, Any]:
    return layer._buffers


def member_tables(layer: nn.Module) -> list[dict[Any, Any]]:
    """Return the dicts in which a layer keeps its parameters, buffers, children and hooks."""
    return [layer._parameters, layer._buffers, layer._modules, *_hook_tables(layer)]


def _hook_tables(layer: nn.Module) -> list[dict[Any, Any]]:
    return [layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks]


def has_hooks(layer: nn.Module) -> bool:
    return any(_hook_tables(layer)) or bool(torch_module._global_forward_hooks)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_dense(tensor: Tensor) -> bool:
    """Say whether it is an ordinary tensor, whose memory holds the very value of each element."""
    lazy = tensor._is_zerotensor() or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and type(tensor) in (Tensor, nn.Parameter) and not lazy


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def is_operator(function: object) -> bool:
    return isinstance(function, torch._ops.OpOverload)


def arguments_of(operator: Any) -> list[Any]:
    return operator._schema.arguments


def inside_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def norms(tensors: list[Tensor]) -> Tensor:
    """Return each tensor's Euclidean norm, from one kernel."""
    return torch.stack(torch._foreach_norm(tensors))
