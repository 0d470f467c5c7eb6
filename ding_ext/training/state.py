"""A policy's whole state, from a walk over its attributes. Its state_dict misses counters and temperatures."""

import contextlib
import random
import types
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ding_ext.algorithms.adapter import Adapter
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.engine import parameters_of
from ding_ext.algorithms.schedules import Scheduled
from ding_ext.errors import RunError
from ding_ext.training.traversal import fields, find, named_buffers, named_parameters, walk

State = dict[str, Any]
_PLAIN = bool | int | float | str | None
_NUMBER = int | float | np.floating | np.integer | None
_MAKE_IN_SET_UP = (
    "If the run made or replaced it while training, as in schedule(), it cannot be restored: make every network, "
    "optimiser, parameter group and scheduler in set_up, and only turn it on later."
)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def capture(policy: object) -> State:
    """Tensors and plain values, which open with weights_only=True. The tensors are the live ones, not copies."""
    parameters = named_parameters(policy)
    names = {id(parameter): name for name, parameter in parameters.items()}
    objects: dict[str, Any] = {}
    for path, value in walk(policy):
        if isinstance(value, Optimizer):
            objects[path] = _optimizer_state(value, names)
        elif isinstance(value, GENERATORS):
            objects[path] = generator_state(value)
        elif not isinstance(value, tuple) and (held := fields(value)) is not None:
            packed = {key: _pack(child) for key, child in held.items() if id(child) not in names}
            objects[path] = {key: child for key, child in packed.items() if child is not NotImplemented}
    return {
        "weights": {name: value.detach() for name, value in {**parameters, **named_buffers(policy)}.items()},
        "gradients": {name: value.grad for name, value in parameters.items() if value.grad is not None},
        "objects": objects,
        "layers": {path: plain(numbers_of(layer)) for path, layer in _layers(policy).items()},
        "requires_grad": {path: tensor.requires_grad for path, tensor in _leaves(policy).items()},
        "optimizers": _optimizers(policy, names),
    }


@torch.no_grad()
def restore(policy: object, state: State, resuming: bool = False) -> None:
    """Unless it is `resuming`, an optimiser that does not fit the saved one is left as it is."""
    for path, tensor in _leaves(policy).items():  # first, as it decides which tensors count as parameters
        tensor.requires_grad_(state.get("requires_grad", {}).get(path, tensor.requires_grad))
    parameters = named_parameters(policy)
    weights = {**parameters, **named_buffers(policy)}
    for name in {**weights, **state["weights"]}:
        ours, saved = (list(side[name].shape) if name in side else "missing" for side in (weights, state["weights"]))
        if ours != saved:
            advice = f" {_MAKE_IN_SET_UP}" if "missing" in (ours, saved) else ""
            raise RunError(
                f"The model's shape has changed: {name} is {saved} in the checkpoint and {ours} here.{advice}"
            )
    names = {id(parameter): name for name, parameter in parameters.items()}
    now = _optimizers(policy, names)
    then = state.get("optimizers", now)
    unlike = [path for path in {**then, **now} if then.get(path) != now.get(path)]
    if unlike and resuming:
        name = unlike[0].removeprefix("_algorithm.")
        raise RunError(f"Cannot resume: the policy's `{name}` is not built as the checkpoint's was. {_MAKE_IN_SET_UP}")
    for path, layer in _layers(policy).items():
        numbers = state.get("layers", {}).get(path, {})
        vars(layer).update({name: numbers[name] for name in numbers_of(layer) if name in numbers})
    for name, value in weights.items():
        value.copy_(state["weights"][name])
    for name, value in parameters.items():
        gradient = state["gradients"].get(name)
        value.grad = None if gradient is None else gradient.to(value.device, copy=True)
    device = next(iter(weights.values())).device if weights else torch.device("cpu")
    for path, value in walk(policy):
        if (saved := state["objects"].get(path)) is None or path in unlike:
            continue
        if isinstance(value, Optimizer):
            _restore_optimizer(value, saved, names)
        elif isinstance(value, GENERATORS):
            set_generator_state(value, saved)
        elif not isinstance(value, tuple) and (held := fields(value)) is not None:
            for key, child in saved.items():
                _assign(value, key, _unpack(child, held.get(key), device))
    for adapter in find(policy, Adapter).values():
        adapter.changes.restored()


def stock_state(algorithm: Algorithm) -> State:
    """Return what DI-engine's CkptSaver would write, so that the stock policy can load our checkpoints."""
    state: State = {}
    with contextlib.suppress(AttributeError):  # the base class assumes attributes that a subclass need not have
        state = plain(getattr(algorithm.policy, "learn_mode", algorithm.policy).state_dict())
    model = algorithm.model
    return state if "model" in state or model is None else {**state, "model": model.state_dict()}


def digest(policy: object) -> int:
    value = 0
    for tensor in {**named_parameters(policy), **named_buffers(policy)}.values():
        value = zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, value)
    return value


def plain(value: Any) -> Any:
    """The value in types that open with weights_only=True; what has no such form becomes its repr."""
    if isinstance(value, Mapping):
        return {plain(key): plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, Scheduled) and isinstance(value, int | float):
        return value.real
    return value if type(value) in (bool, int, float, str, type(None)) else repr(value)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return plain(generator.bit_generator.state)
    return generator.getstate() if hasattr(generator, "getstate") else plain(generator.get_state())


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _layers(policy: object) -> dict[str, nn.Module]:
    networks = find(policy, nn.Module)
    return {f"{path}.{name}": layer for path, network in networks.items() for name, layer in network.named_modules()}


def numbers_of(layer: nn.Module) -> dict[str, Any]:
    """Its mode, and options such as a dropout's rate."""
    return {name: value for name, value in vars(layer).items() if name[0] != "_" and isinstance(value, _NUMBER)}


def _leaves(policy: object) -> dict[str, torch.Tensor]:
    """Return the tensors that can be frozen or trained."""
    tensors = find(policy, torch.Tensor)
    for path, network in find(policy, nn.Module).items():
        tensors.update({f"{path}.{name}": value for name, value in network.named_parameters()})
    return {path: tensor for path, tensor in tensors.items() if tensor.is_leaf and tensor.is_floating_point()}


def _optimizers(policy: object, names: dict[int, str]) -> dict[str, list[Any]]:
    """Return the class of each optimiser and scheduler, and then the names of each group's parameters."""
    found: dict[str, list[Any]] = {path: [type(each).__name__] for path, each in find(policy, LRScheduler).items()}
    for path, optimizer in find(policy, Optimizer).items():
        groups = [sorted(names[id(each)] for each in group["params"]) for group in optimizer.param_groups]
        found[path] = [type(optimizer).__name__, *groups]
    return found


def _pack(value: Any) -> Any:
    """A value that is replaced whole on restoring, or NotImplemented for one that the walk goes into or skips."""
    if isinstance(value, np.ndarray | np.generic):
        return ("numpy", value.tolist(), value.dtype.str) if value.dtype.kind in "biuf" else NotImplemented
    if isinstance(value, torch.Tensor):
        return NotImplemented if isinstance(value, nn.Parameter) else ("tensor", value.detach(), value.is_cpu)
    if isinstance(value, _PLAIN):
        return value if type(value).__module__ == "builtins" else NotImplemented
    if type(value) in (list, tuple, deque, dict):
        items = {key: _pack(child) for key, child in (fields(value) or {}).items()}
        if len(items) == len(value) and all(child is not NotImplemented for child in items.values()):
            order = value if isinstance(value, dict) else items
            return (type(value).__name__, {key: items[key] for key in order}, getattr(value, "maxlen", None))
    return NotImplemented


def _unpack(packed: Any, current: Any, device: torch.device) -> Any:
    """Containers and tensors are filled in place where they can be, as something else may refer to them."""
    if not isinstance(packed, tuple):
        return packed
    kind, content, detail = packed
    if kind == "numpy":
        return np.array(content, detail)[()]
    if kind == "tensor":
        alike = isinstance(current, torch.Tensor) and (current.shape, current.dtype) == (content.shape, content.dtype)
        if alike and current.equal(content.to(current.device)):
            return current
        if alike and current.requires_grad and current.is_leaf:
            return current.copy_(content)
        return content.to(current.device if alike else "cpu" if detail else device, copy=True)
    held = fields(current) or {}
    items = {key: _unpack(child, held.get(key), device) for key, child in content.items()}
    if kind == "tuple":
        return tuple(items.values())
    if type(current).__name__ != kind:
        current = {"list": [], "dict": {}, "deque": deque(maxlen=detail)}[kind]
    current.clear()
    current.update(items) if kind == "dict" else current.extend(items.values())
    return current


def _assign(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, nn.Module):
        prefix, _, name = key.rpartition(".")
        vars(owner.get_submodule(prefix))[name] = value
    elif isinstance(owner, dict) or (isinstance(owner, list | deque) and key < len(owner)):
        owner[key] = value
    elif isinstance(getattr(type(owner), str(key), None), types.MemberDescriptorType):
        object.__setattr__(owner, key, value)  # a slot, perhaps of a frozen dataclass
    elif not isinstance(owner, list | deque):
        vars(owner)[key] = value


def _optimizer_state(optimizer: Optimizer, names: dict[int, str]) -> State:
    """Keyed by the parameters' names, where torch goes by their order."""
    state = optimizer.state_dict()
    ordered = [names[id(parameter)] for parameter in parameters_of(optimizer)]
    return {
        "moments": {ordered[index]: plain(moments) for index, moments in state["state"].items()},
        "groups": [plain({key: group[key] for key in group if key != "params"}) for group in state["param_groups"]],
    }


def _restore_optimizer(optimizer: Optimizer, saved: State, names: dict[int, str]) -> None:
    state = optimizer.state_dict()
    ordered = [names[id(parameter)] for parameter in parameters_of(optimizer)]
    state["state"] = {
        index: {
            key: value.clone() if torch.is_tensor(value) else value for key, value in saved["moments"][name].items()
        }
        for index, name in enumerate(ordered)
        if name in saved["moments"]
    }
    for group, saved_group in zip(state["param_groups"], saved["groups"], strict=True):
        group.update(saved_group)
    optimizer.load_state_dict(state)
