"""An Adam step as one kernel, on the optimiser's own state."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from ding.torch_utils import Adam as DingAdam
from torch.optim import Adam, AdamW, Optimizer
from torch.optim import optimizer as torch_optimizer

from ding_ext.algorithms.engine import parameters_of

_UNSUPPORTED = ("amsgrad", "maximize", "capturable", "differentiable", "fused")


def in_place_of_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Give `step` the mark that a scheduler leaves on its optimiser's step, and warns if it does not find."""
    marked = partial(step)
    vars(marked)["_wrapped_by_lr_sched"] = True
    return marked


def fused_step(optimizer: Any) -> Callable[..., Any] | None:
    """Return a faster `optimizer.step`, or None where it would not do the same.

    Setting `fused` on the optimiser would change its state_dict, and leave torch's Python around the kernel.
    """
    if not _plain_adam(optimizer) or not _kernel_works():
        return None
    stock, scheduled = optimizer.step, "step" in vars(optimizer)
    largest_norm = optimizer._clip_value if getattr(optimizer, "_grad_clip_type", None) else None

    def step(closure: Any = None) -> Any:
        if closure is not None or _hooked(optimizer):
            return stock(closure)
        groups = [[each for each in group["params"] if each.grad is not None] for group in optimizer.param_groups]
        gradients = [[parameter.grad for parameter in group] for group in groups]
        if not all(grad.is_contiguous() for group in gradients for grad in group):  # sparse ones are not
            return stock()
        if scheduled:
            optimizer._opt_called = True  # or the scheduler warns that it steps first
        with torch.no_grad():
            if largest_norm is not None and any(gradients):
                _clip([grad for group in gradients for grad in group], largest_norm)
            for options, parameters, grads in zip(optimizer.param_groups, groups, gradients, strict=True):
                if parameters:
                    _adam(optimizer, options, parameters, grads)
        return None

    return step


def _plain_adam(optimizer: Any) -> bool:
    if type(optimizer) is DingAdam:
        clips_by_length = optimizer._grad_clip_type == "clip_norm" and optimizer._clip_norm_type == 2
        if optimizer._optim_type != "adam" or optimizer._grad_ignore_type:
            return False
        if optimizer._grad_clip_type and not clips_by_length:
            return False
    elif type(optimizer) not in (Adam, AdamW):
        return False
    own_step = vars(optimizer).get("step")
    parameters = parameters_of(optimizer)
    return (
        (own_step is None or hasattr(own_step, "_wrapped_by_lr_sched"))
        and not any(group.get(option) for group in optimizer.param_groups for option in _UNSUPPORTED)
        # On a GPU the kernel wants its step counts there too, unlike the stock state; torch batches those steps anyway.
        and all(each.is_cpu and each.dtype == torch.float32 and each.is_contiguous() for each in parameters)
    )


def _hooked(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or torch_optimizer._global_optimizer_pre_hooks
        or torch_optimizer._global_optimizer_post_hooks
    )


def _kernel_works() -> bool:
    """The kernel is private to torch, and may go or change."""
    parameter = torch.ones(1)
    try:
        _adam(Adam([parameter]), Adam([parameter], lr=0.5).defaults, [parameter], [torch.ones(1)])
    except (AttributeError, RuntimeError, TypeError):
        return False
    return abs(parameter.item() - 0.5) < 1e-5


def _clip(gradients: list[torch.Tensor], largest_norm: float) -> None:
    norm = torch.stack(torch._foreach_norm(gradients)).norm().item()
    if not norm + 1e-6 <= largest_norm:
        torch._foreach_mul_(gradients, torch.tensor(largest_norm / (norm + 1e-6)))


def _adam(optimizer: Any, options: dict[str, Any], parameters: list[Any], gradients: list[Any]) -> None:
    states = [optimizer.state[parameter] for parameter in parameters]
    for parameter, state in zip(parameters, states, strict=True):
        if not state:
            zeros = torch.zeros_like(parameter)
            state.update(step=torch.tensor(0.0), exp_avg=zeros, exp_avg_sq=zeros.clone())
    steps = [state["step"] for state in states]
    torch._foreach_add_(steps, _ONE, alpha=1.0)
    decoupled = isinstance(optimizer, AdamW) or options.get("decoupled_weight_decay")
    (torch._fused_adamw_ if decoupled else torch._fused_adam_)(
        parameters,
        gradients,
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [],
        steps,
        lr=float(options["lr"]),
        beta1=options["betas"][0],
        beta2=options["betas"][1],
        weight_decay=options["weight_decay"],
        eps=options["eps"],
        amsgrad=False,
        maximize=False,
    )


_ONE: Any = torch.tensor(1.0)
