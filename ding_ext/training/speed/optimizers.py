"""An Adam step as one kernel, on the optimiser's own state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim import optimizer as torch_optimizer

from ding_ext.algorithms.engine import clip, parameters_of
from ding_ext.training.speed import native
from ding_ext.training.speed.graphs import Kernel, Place

_UNSUPPORTED = ("amsgrad", "maximize", "capturable", "differentiable", "fused")
_STATE = ("exp_avg", "exp_avg_sq", "step")
#: A parameter, its gradient, and its _STATE.
Row = tuple[Tensor, ...]


def in_place_of_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Give `step` the mark that a scheduler leaves on its optimiser's step, and warns if it does not find."""
    marked = partial(step)
    vars(marked)["_wrapped_by_lr_sched"] = True
    return marked


def fused_step(optimizer: Optimizer) -> FusedStep | None:
    """Return a faster `optimizer.step`, or None where it would not do the same."""
    return FusedStep(optimizer) if _plain_adam(optimizer) and _kernel_works() else None


class FusedStep:
    """Setting `fused` on the optimiser would change its state_dict, and leave torch's Python around the kernel."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._stock, self._scheduled = optimizer, optimizer.step, "step" in vars(optimizer)
        #: The options that a CUDA graph keeps from its capture; None once they have changed, as under a schedule.
        self._steady_options: list[Any] | None = self._options()

    def __call__(self, closure: Any = None) -> Any:
        kernels = self.kernels([each.grad for each in parameters_of(self._optimizer)]) if closure is None else None
        if kernels is None:
            return self._stock(closure)
        with torch.no_grad():
            for kernel in kernels:
                kernel.run()
        return None

    def kernels(self, gradients: Sequence[Tensor | None]) -> list[Kernel] | None:
        """Return the step, bound to these gradients and to the present state; or None if it must be the stock one."""
        optimizer, present = self._optimizer, [grad for grad in gradients if grad is not None]
        if _hooked(optimizer) or not all(grad.layout == torch.strided and grad.is_contiguous() for grad in present):
            return None
        if self._scheduled:
            optimizer._opt_called = True  # or the scheduler warns that it steps first
        kernels, remaining = [], iter(gradients)
        if present and getattr(optimizer, "_grad_clip_type", None):
            compiled = native.library() is not None and native.suits(*present)
            bind: Any = native.clip if compiled else partial(partial, clip)
            if self._steady_options is None:
                kernels.append(Kernel(lambda: bind(present, optimizer._clip_value)()))
            else:
                kernels.append(Kernel(bind(present, optimizer._clip_value), place_of(present)))
        for options in optimizer.param_groups:
            pairs = zip(options["params"], remaining, strict=False)
            rows = [(each, grad, *self._state(each)) for each, grad in pairs if grad is not None]
            if rows:
                kernels += _group_step(rows, options, isinstance(optimizer, AdamW))
        if self._steady_options is None:
            return [replace(kernel, place=Place.HOST) for kernel in kernels]
        return kernels

    def assumptions(self) -> list[Any]:
        """Return what `kernels` takes as fixed. Rates are read at each step, as are options that have changed."""
        optimizer = self._optimizer
        if self._steady_options != self._options():
            self._steady_options = None
        return [
            _hooked(optimizer),
            self._steady_options is None,
            vars(optimizer).get("_grad_clip_type"),
            *map(id, optimizer.param_groups),
            *(id(tensor) for state in optimizer.state.values() for tensor in state.values()),
        ]

    def _options(self) -> list[Any]:
        groups = [(group["betas"], group["eps"], group["weight_decay"]) for group in self._optimizer.param_groups]
        return [vars(self._optimizer).get("_clip_value"), *groups]

    def _state(self, parameter: Tensor) -> list[Tensor]:
        if not (state := self._optimizer.state[parameter]):
            zeros = torch.zeros_like(parameter)
            state.update(step=torch.tensor(0.0), exp_avg=zeros, exp_avg_sq=zeros.clone())
        return [state[name] for name in _STATE]


def place_of(tensors: Sequence[Tensor]) -> Place:
    return Place.GPU if tensors and all(each.is_cuda for each in tensors) else Place.HOST


def _group_step(rows: list[Row], options: dict[str, Any], decoupled: bool) -> list[Kernel]:
    decoupled = decoupled or bool(options.get("decoupled_weight_decay"))
    parameters, gradients, means, squares, counts = map(list, zip(*rows, strict=True))
    if native.library() is not None and all(native.suits(*row) and row[2].is_contiguous() for row in rows):
        step = native.adam(rows)

        def compiled() -> None:
            decays = (0, options["weight_decay"]) if decoupled else (options["weight_decay"], 0)
            step(float(options["lr"]), *options["betas"], options["eps"], *decays)

        return [Kernel(compiled)]

    def fused(counts: list[Tensor], rate: Any) -> None:
        (torch._fused_adamw_ if decoupled else torch._fused_adam_)(
            *(parameters, gradients, means, squares, [], counts),
            lr=rate,
            beta1=options["betas"][0],
            beta2=options["betas"][1],
            weight_decay=options["weight_decay"],
            eps=options["eps"],
            amsgrad=False,
            maximize=False,
        )

    count = partial(torch._foreach_add_, counts, 1)
    if parameters[0].is_cpu:
        return [Kernel(count), Kernel(lambda: fused(counts, float(options["lr"])))]
    # A graph reads the rate and the counts from the GPU. The stock state keeps its counts on the host.
    rate, copies = parameters[0].new_empty(()), parameters[0].new_empty(len(rows))

    def send() -> None:
        count()
        rate.fill_(float(options["lr"]))
        copies.copy_(torch.stack(counts).pin_memory(), non_blocking=True)

    return [Kernel(send, Place.AHEAD), Kernel(partial(fused, list(copies.unbind()), rate), Place.GPU)]


def _plain_adam(optimizer: Any) -> bool:
    # By name, as this package runs where DI-engine is not installed.
    if (type(optimizer).__module__, type(optimizer).__name__) == ("ding.torch_utils.optimizer_helper", "Adam"):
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
        and all(each.dtype == torch.float32 and each.is_contiguous() for each in parameters)
        and len({each.device for each in parameters}) == 1
        and parameters[0].device.type in ("cpu", "cuda")
    )


def _hooked(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or torch_optimizer._global_optimizer_pre_hooks
        or torch_optimizer._global_optimizer_post_hooks
    )


def _kernel_works() -> bool:
    """torch's kernel is private to it, and may go or change."""
    parameter, options = torch.ones(1), dict(lr=0.5, betas=(0.9, 0.999), eps=1e-8, weight_decay=0)
    try:
        for kernel in _group_step([(parameter, torch.ones(1), *torch.zeros(2, 1), torch.zeros(()))], options, False):
            kernel.run()
    except (AttributeError, RuntimeError, TypeError):
        return False
    return abs(parameter.item() - 0.5) < 1e-5
