"""Finds where a policy keeps its own copy of a setting, such as an optimiser's rate, and writes a new value there.

A holder is a path of attributes and keys from the adapter. It is followed anew each time, as loading replaces dicts.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

from ding.model.wrapper.model_wrappers import IModelWrapper
from easydict import EasyDict
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from ding_ext.algorithms.settings import Setting, sections_of

Holder = tuple[str | int, ...]

#: The attributes in which DI-engine's policies keep each setting. After an optimiser may come one of its options.
_IN_DI_ENGINE = {
    "alpha": "_alpha",
    "eta": "_eta",
    "lmbda": "lmbda",
    "phi": "_model.phi _target_model.phi",
    "min_q_weight": "_min_q_weight",
    "num_actions": "_num_actions",
    "lagrange_thresh": "_lagrange_thresh target_action_gap",
    "target_entropy": "_target_entropy",
    "discount_factor": "_gamma",
    "target_theta": "_target_model._update_kwargs.theta",
    "target_update_freq": "_target_model._update_kwargs.freq",
    "actor_update_freq": "_actor_update_freq",
    "noise_sigma": "noise_sigma _target_model.noise_generator._sigma",
    "grad_clip": "_optimizer_actor._clip_value _optimizer_critic._clip_value",
    "clip_grad_norm_p": "clip_grad_norm_p",
    "rtg_target": "rtg_target",
    "learning_rate": "_optimizer.lr",
    "learning_rate_actor": "_optimizer_actor.lr",
    "learning_rate_critic": "_optimizer_critic.lr",
    "learning_rate_q": "_optimizer_q.lr alpha_prime_optimizer.lr",
    "learning_rate_policy": "_optimizer_policy.lr",
    "learning_rate_alpha": "_alpha_optim.lr",
    "learning_rate_vae": "_optimizer_vae.lr",
    "weight_decay": "_optimizer.weight_decay",
    "wt_decay": "_optimizer.weight_decay",
}


def in_di_engine(adapter: Any, name: str) -> list[Holder]:
    found: list[Holder] = []
    for dotted in _IN_DI_ENGINE.get(name.rpartition(".")[2], "").split():
        *path, last = "policy", *dotted.split(".")
        owner = reduce(_member, path, adapter)
        while isinstance(owner, IModelWrapper) and last not in vars(owner):  # it would only pass a read on
            path.append("_model")
            owner = reduce(_member, path, adapter)
        if isinstance(owner, Optimizer) and last in owner.defaults:
            # A group whose option is not the optimiser's default, such as biases with no decay, keeps its own.
            found += [
                (*path, "param_groups", index, last)
                for index, group in enumerate(owner.param_groups)
                if group.get(f"initial_{last}", group[last]) == owner.defaults[last]
            ]
        elif _member(owner, last) is not None:
            found.append((*path, last))
    return found


def holding(adapter: Any, owner: str, value: float) -> list[Holder]:
    """Return the attributes of the "policy" or the "algorithm", and its optimisers' options, that are this object."""
    found: list[Holder] = []
    for name, held in getattr(getattr(adapter, owner), "__dict__", {}).items():
        if held is value:
            found.append((owner, name))
        for index, group in enumerate(held.param_groups if isinstance(held, Optimizer) else ()):
            options = [key for key in held.defaults if group.get(f"initial_{key}", group.get(key)) is value]
            found += [(owner, name, "param_groups", index, key) for key in options]
    return found


@contextmanager
def noting_reads(cfg: Any, declared: Mapping[str, Setting]) -> Iterator[dict[str, list[Any]]]:
    """Note what is read from the config, by name. Each read of a float gives a new object, which `holding` can find."""
    reads: dict[str, list[Any]] = defaultdict(list)
    sections = {prefix: section for prefix, section in sections_of(cfg).items() if type(section) is EasyDict}
    prefixes = {id(section): prefix for prefix, section in sections.items()}

    class Noting(EasyDict):
        def __getitem__(self, key: str) -> Any:
            value: Any = dict.__getitem__(self, key)
            name = prefixes.get(id(self), "") + str(key)
            if isinstance(value, float) or (isinstance(value, int) and name in declared and declared[name].is_real):
                value = value * 1.0
            reads[name].append(value)
            return value

        def __getattribute__(self, key: str) -> Any:
            if key == "get":
                return lambda name, default=None: self[name] if name in self else default  # noqa: SIM401
            if key == "__class__":  # a section that is added is an ordinary one, as is a copy
                return EasyDict
            return self[key] if key in self else super().__getattribute__(key)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return EasyDict, ({key: self[key] for key in self},)

    for section in sections.values():
        object.__setattr__(section, "__class__", Noting)
    try:
        yield reads
    finally:
        for section in sections.values():
            object.__setattr__(section, "__class__", EasyDict)


def is_optimizers(adapter: Any, holder: Holder) -> bool:
    return isinstance(reduce(_member, holder[:2], adapter), Optimizer)


def scheduler_of(adapter: Any, holder: Holder) -> LRScheduler | None:
    """Return the torch scheduler that sets this holder, if one does."""
    if holder[-1] != "lr":
        return None
    optimizer = reduce(_member, holder[:2], adapter)
    parts = vars(getattr(adapter, str(holder[0]))).values()
    return next((part for part in parts if isinstance(part, LRScheduler) and part.optimizer is optimizer), None)


def write(adapter: Any, holder: Holder, value: Any) -> None:
    owner = reduce(_member, holder[:-1], adapter)
    last: Any = holder[-1]
    if "param_groups" in holder:
        reduce(_member, holder[:2], adapter).defaults[last] = value  # DI-engine logs the rate from there
        if "initial_lr" in owner and isinstance(scheduler := scheduler_of(adapter, holder), LambdaLR):
            group = int(holder[-2])
            scheduler.base_lrs[group] = owner["initial_lr"] = value
            value *= scheduler.lr_lambdas[group](scheduler.last_epoch)
    if isinstance(owner, dict):
        owner[last] = value
    else:
        vars(owner)[last] = value


def tensor_in(adapter: Any, holder: Holder) -> Tensor | None:
    held = reduce(_member, holder, adapter)
    return held if isinstance(held, Tensor) else None


def _member(owner: Any, key: Any) -> Any:
    if isinstance(owner, dict):
        return owner.get(key)
    return owner[key] if isinstance(owner, list) else getattr(owner, key, None)
