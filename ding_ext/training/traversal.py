"""Finds the networks, optimisers and other state of any policy, by walking over its attributes."""

import logging
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from ding.utils import EasyTimer
from torch import nn
from torch.optim import Optimizer

from ding_ext.algorithms.adapter import Adapter, Redirect
from ding_ext.algorithms.engine import parameters_of
from ding_ext.torch_internals import buffer_table

T = TypeVar("T")

#: Attributes that say where a policy runs, not what it has learned.
_PLACEMENT = {"_cfg", "_cuda", "_device", "_rank", "_enable_field", "_bp_update_sync"}
_FOREIGN = {*sys.stdlib_module_names, "tensorboardX", "tensorboard", "wandb", "gym", "gymnasium"} - {"__main__", "test"}
_MODULE_MACHINERY = set(vars(nn.Module()))


def fields(value: Any) -> dict[Any, Any] | None:
    """Return what a container or a plain object holds, in a fixed order; None if it is not looked into."""
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return {key: value[key] for key in sorted((key for key in value if isinstance(key, str | int)), key=str)}
    if isinstance(value, nn.Module):
        return _own_attributes(value)
    opaque = (type, types.ModuleType, torch.Tensor, Optimizer, EasyTimer, logging.Logger, Adapter, Redirect)
    package = type(value).__module__
    if isinstance(value, opaque) or package.startswith("ding_ext.data"):
        return None
    if package.partition(".")[0] in _FOREIGN and not isinstance(value, types.SimpleNamespace):
        return None
    held = slots_of(value)
    if not held and not hasattr(value, "__dict__"):
        return None
    held.update(getattr(value, "__dict__", {}))
    return {name: held[name] for name in sorted(held) if name not in _PLACEMENT}


def slots_of(value: object) -> dict[str, Any]:
    """Return the attributes that an object keeps in `__slots__`, as a dataclass with `slots=True` does."""
    slotted = (vars(kind) for kind in type(value).__mro__ if "__slots__" in vars(kind))
    names = (
        name for members in slotted for name, each in members.items() if isinstance(each, types.MemberDescriptorType)
    )
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    """A module's state_dict misses plain attributes, such as a counter. Only users' own modules have any."""
    return {
        f"{prefix}.{name}": value
        for prefix, part in module.named_modules()
        if type(part).__module__.partition(".")[0] not in ("torch", "ding")
        for name, value in vars(part).items()
        if name not in _MODULE_MACHINERY
    }


def walk(policy: object) -> Iterator[tuple[str, Any]]:
    """Yield everything that the policy holds, nearest first and once each, with its path."""
    seen, pending = {id(policy)}, deque([("", policy)])
    while pending:
        path, value = pending.popleft()
        yield path, value
        for key, child in (fields(value) or {}).items():
            if id(child) not in seen and not isinstance(child, int | float | str | None):
                seen.add(id(child))
                pending.append((f"{path}.{key}".lstrip("."), child))


def find(policy: object, kind: type[T]) -> dict[str, T]:
    return {path: value for path, value in walk(policy) if isinstance(value, kind)}


def modules_of(policy: object) -> list[Any]:
    """Return every layer of every network, once."""
    return list(dict.fromkeys(part for top in find(policy, nn.Module).values() for part in top.modules()))


def named_parameters(policy: object) -> dict[str, torch.Tensor]:
    """Return every parameter once, in an order that does not depend on the order in which modules were added."""
    named = {
        path: tensor for path, tensor in find(policy, torch.Tensor).items() if tensor.requires_grad and tensor.is_leaf
    }
    for path, module in find(policy, nn.Module).items():
        named.update({f"{path}.{name}": value for name, value in module.named_parameters(remove_duplicate=False)})
    ordered = sorted(named.items(), key=lambda item: item[0])
    for path, optimizer in find(policy, Optimizer).items():
        ordered += [(f"{path}.{index}", value) for index, value in enumerate(parameters_of(optimizer))]
    first_names = {id(value): name for name, value in reversed(ordered)}
    return {name: value for name, value in ordered if first_names[id(value)] == name}


def named_buffers(policy: object) -> dict[str, torch.Tensor]:
    named = {
        f"{path}.{name}": buffer
        for path, module in find(policy, nn.Module).items()
        for name, buffer in module.named_buffers(remove_duplicate=False)
    }
    return dict(sorted(named.items(), key=lambda item: item[0]))


def containers(policy: object) -> list[Any]:
    """Return the dicts, lists and sets in which the policy keeps things, those of its attributes among them."""
    found: list[Any] = []
    for _, value in walk(policy):
        if isinstance(value, nn.Module):
            found += [held for part in value.modules() for held in (vars(part), buffer_table(part))]
        elif isinstance(value, dict | list | deque | set):
            found.append(value)
        elif hasattr(value, "__dict__") and fields(value) is not None:
            found.append(vars(value))
    return found
