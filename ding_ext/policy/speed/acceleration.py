"""Puts the speed-ups together for one policy. Those that rely on the order of an update apply to known updates only."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from ding.model.wrapper.model_wrappers import TargetNetworkWrapper
from ding.policy import BCQPolicy, BehaviourCloningPolicy, CQLPolicy, DiscreteCQLPolicy, EDACPolicy, TD3BCPolicy
from torch import nn
from torch.optim import Optimizer

from ding_ext.errors import warn
from ding_ext.policy.access import device_of, find, parameters_of
from ding_ext.policy.iql import IQLPolicy
from ding_ext.policy.shadows import Shadows
from ding_ext.policy.speed.layers import Chains
from ding_ext.policy.speed.optimizers import fused_step
from ding_ext.policy.speed.products import emulates_bf16
from ding_ext.policy.speed.unused import shadow_unused_work

#: In these, each optimiser clears its gradients, gets new ones and steps, at most once an update, with nothing between.
_KNOWN = (BehaviourCloningPolicy, TD3BCPolicy, CQLPolicy, DiscreteCQLPolicy, BCQPolicy, EDACPolicy, IQLPolicy)


def steps_straight_after_backward(policy: Any) -> bool:
    update = getattr(type(policy), "_forward_learn", None)
    return any(update is known._forward_learn for known in _KNOWN) and "_forward_learn" not in vars(policy)


def quick_passes(policy: Any) -> Shadows:
    """The faster layers alone, for evaluating."""
    shadows = Shadows()
    chains = Chains(bf16=False, by_hand=steps_straight_after_backward(policy) and device_of(policy).type == "cpu")
    for module in find(policy, nn.Module).values():
        chains.shadow(module, shadows)
    return shadows


class Acceleration:
    """Adds its shadows to those given. Enter it around each update."""

    def __init__(self, policy: Any, precision: str, shadows: Shadows) -> None:
        self._known = steps_straight_after_backward(policy)
        self._frozen: list[torch.Tensor] = []
        self._owners = Counter(each for one in find(policy, Optimizer).values() for each in parameters_of(one))
        # CQL's penalty samples from the actor, and sends it gradients that are cleared before it steps.
        is_cql = self._known and isinstance(policy, CQLPolicy)
        self._idle_at_first = self._own(policy._optimizer_policy) if is_cql else []
        self._wakes_them = policy._optimizer_q if is_cql else None
        on_cpu = device_of(policy).type == "cpu"
        if precision == "bf16" and on_cpu and emulates_bf16():
            warn("This processor has no bf16 instructions, so offline.precision=bf16 will be slower than fp32.")
        chains = Chains(bf16=precision == "bf16", by_hand=self._known and on_cpu)
        for module in find(policy, nn.Module).values():
            chains.shadow(module, shadows)
            _shadow_train(module, shadows)
        for target in find(policy, TargetNetworkWrapper).values():
            _shadow_target(target, shadows)
        if self._known:
            _shadow_state_dict(policy._model.critic if isinstance(policy, IQLPolicy) else policy._model, shadows)
            shadow_unused_work(policy, shadows)
            for optimizer in find(policy, Optimizer).values():
                shadows.add(optimizer, "zero_grad", partial(_forget_gradients, parameters_of(optimizer)))

    def step_of(self, optimizer: Optimizer) -> Callable[..., Any]:
        step = fused_step(optimizer) or optimizer.step
        if not self._known or len(self._own(optimizer)) == len(self._owners):
            return step
        own = self._own(optimizer)

        def step_and_rest() -> None:
            step()
            self._freeze(own)  # later losses of this update may pass through them, but their gradients are never used
            if optimizer is self._wakes_them:
                for parameter in set(self._idle_at_first).intersection(self._frozen):
                    parameter.requires_grad = True

        return step_and_rest

    def __enter__(self) -> None:
        self._freeze(self._idle_at_first)

    def __exit__(self, *_: object) -> None:
        for parameter in self._frozen:
            parameter.requires_grad = True
        self._frozen.clear()

    def _own(self, optimizer: Optimizer) -> list[torch.Tensor]:
        return [parameter for parameter in parameters_of(optimizer) if self._owners[parameter] == 1]

    def _freeze(self, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            if parameter.requires_grad:
                parameter.requires_grad = False
                self._frozen.append(parameter)


def _forget_gradients(parameters: list[torch.Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def _shadow_train(module: nn.Module, shadows: Shadows) -> None:
    """Policies call train() at each update, which sets an attribute on every layer."""
    parts, stock = list(module.modules()), module.train
    if all(type(part).train is nn.Module.train for part in parts):
        shadows.add(
            module, "train", lambda mode=True: module if all(p.training == mode for p in parts) else stock(mode)
        )


def _shadow_target(target: Any, shadows: Shadows) -> None:
    if type(target) is not TargetNetworkWrapper or target._update_type != "momentum":
        return
    stock, named = target.update, dict(target._model.named_parameters())
    names, parameters = list(named), list(named.values())

    def update(state_dict: dict[str, torch.Tensor], direct: bool = False) -> None:
        if direct:
            return stock(state_dict, direct)
        with torch.no_grad():
            torch._foreach_lerp_(parameters, [state_dict[name] for name in names], target._update_kwargs["theta"])

    if parameters and hasattr(torch, "_foreach_lerp_"):
        shadows.add(target, "update", update)


def _shadow_state_dict(model: nn.Module, shadows: Shadows) -> None:
    """Known updates build the state_dict each time, only for their target network to read."""
    if not any(True for _ in model.buffers()):  # a buffer may be rebound, which a kept dict would miss
        live = model.state_dict(keep_vars=True)
        shadows.add(model, "state_dict", lambda: live)
