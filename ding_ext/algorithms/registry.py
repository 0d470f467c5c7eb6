"""Finds the Algorithm of a policy, a config or a name."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from ding.policy import Policy
from ding.utils import MODEL_REGISTRY, POLICY_REGISTRY
from torch import nn

from ding_ext import algorithms
from ding_ext.algorithms import BUILT_IN
from ding_ext.algorithms.adapter import Generic, attached_algorithm, builder_of, own_method
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.memory import is_recurrent
from ding_ext.algorithms.policy import DeclaredPolicy
from ding_ext.algorithms.settings import ENSEMBLE_UPDATES, LogInfo, ModelDefault, batch_size
from ding_ext.errors import SettingError, suggestion
from ding_ext.protocols import Config, PolicyLike
from ding_ext.settings import lookup, merged, nested

A = TypeVar("A", bound=type[Algorithm])
#: Where DI-engine and we both have a policy of one name, these prefixes choose.
_THEIRS, _OURS = "ding_", "ding_ext_"


@dataclass(frozen=True)
class Entry:
    """What a name stands for."""

    algorithm: type[Algorithm]
    policy_class: Any
    #: Whether the name is the algorithm's own, and not that of a policy which merely derives from its class.
    exact: bool
    #: The name that means this policy whatever the config's origin.
    name: str


_by_name: dict[str, Entry] = {}
_by_class: dict[type, type[Algorithm]] = {}


def register_algorithm(name: str) -> Callable[[A], A]:
    """Decorate an Algorithm to make it known as `--policy NAME`, to `make_policy`, and to DI-engine."""
    if not isinstance(name, str) or not name:
        raise SettingError('Give the algorithm a name: @register_algorithm("mine").')

    def register(algorithm: A) -> A:
        if not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm)):
            raise SettingError(f"register_algorithm takes a subclass of ding_ext.Algorithm, not {algorithm!r}.")
        if not algorithm.__module__.startswith(__package__):
            _refuse_replacing(name, algorithm)
        if is_recurrent(algorithm) and (
            algorithm.initial_state is Algorithm.initial_state or not algorithm.batch_spec.window
        ):
            raise SettingError(
                f"{algorithm.__name__} declares remember, and so is recurrent. It must also declare initial_state, "
                "and a batch_spec with a window."
            )
        if "policy_class" not in vars(algorithm):
            algorithm.policy_class = _new_policy_class(name, algorithm)
        return describes(algorithm.policy_class, name)(algorithm)

    return register


def _refuse_replacing(name: str, algorithm: type[Algorithm]) -> None:
    load_built_in()
    if name in BUILT_IN:
        raise SettingError(f"The name {name} is taken by one of ding_ext's algorithms. Choose another.")
    if getattr(vars(algorithm).get("policy_class"), "__module__", "").startswith(("ding.", "ding_ext.")):
        raise SettingError(
            f"{algorithm.__name__} would change every {algorithm.policy_class.__name__}. Name a subclass."
        )


def describes(policy_class: type, name: str | None = None, subclass: type | None = None) -> Callable[[A], A]:
    """Declare the Algorithm of a policy class and its subclasses. For `name`, the command builds `subclass`."""

    def register(algorithm: A) -> A:
        algorithm.policy_class = policy_class
        _by_class[policy_class] = algorithm
        if name is not None:
            replaced = _by_name.get(name)
            _by_name[name] = Entry(algorithm, subclass or policy_class, True, name)
            taken = name in POLICY_REGISTRY and (replaced is None or POLICY_REGISTRY[name] is not replaced.policy_class)
            if not taken or not issubclass(policy_class, POLICY_REGISTRY[name]):
                POLICY_REGISTRY[_OURS + name if taken else name] = policy_class
            if issubclass(policy_class, DeclaredPolicy):
                model_type = _OURS + name if name in MODEL_REGISTRY and not replaced else name
                MODEL_REGISTRY[model_type] = algorithm.networks
                policy_class.declare(algorithm, model_type)
        return algorithm

    return register


def _new_policy_class(name: str, algorithm: type[Algorithm]) -> type:
    missing = [each for each in ("losses", "update", "act") if getattr(algorithm, each) is getattr(Algorithm, each)]
    if not hasattr(algorithm, "networks") and not hasattr(algorithm, "policy_class"):
        missing.insert(0, "networks")
    if missing:
        raise SettingError(f"{algorithm.__name__} must declare {', '.join(missing)}.")
    algorithm.settings = {"learn.batch_size": batch_size(256), **algorithm.settings}
    if algorithm.model_based:
        algorithm.settings = {**algorithm.settings, "learn.ensemble_updates": ENSEMBLE_UPDATES, **algorithm.settings}
    members = {
        "config": {**default_config(algorithm), "type": name},
        "__module__": algorithm.__module__,
        "__qualname__": f"{algorithm.__qualname__}.policy_class",  # where pickle finds it
    }
    return type(f"{algorithm.__name__}Policy", (getattr(algorithm, "policy_class", DeclaredPolicy),), members)


def default_config(algorithm: type[Algorithm], log: LogInfo | None = None) -> dict[str, Any]:
    """Return the settings' defaults. Without a log, those that depend on one are left out."""
    layers = [
        nested(name, setting.default(log) if callable(setting.default) else setting.default)
        for name, setting in algorithm.settings.items()
        if not isinstance(setting, ModelDefault) and (log is not None or not callable(setting.default))
    ]
    return merged(*layers)


@cache
def load_built_in() -> None:
    """Import every file of this package, each of which registers what it holds."""
    for module in pkgutil.walk_packages(algorithms.__path__, f"{algorithms.__name__}."):
        importlib.import_module(module.name)


def named_algorithms() -> dict[str, type[Algorithm]]:
    load_built_in()
    return {name: _by_name[name].algorithm for name in (*BUILT_IN, *_by_name)}


def learns_mixed(algorithm: type[Algorithm]) -> bool:
    """A subclass has losses and networks of its own, which know nothing of labels beside numbers."""
    return builder_of(algorithm).takes_mixed and algorithm.__module__.startswith(f"{__package__}.")


def algorithm_class_of(policy_class: type) -> type[Algorithm]:
    load_built_in()
    return next((_by_class[each] for each in policy_class.__mro__ if each in _by_class), Generic)


def algorithm_of(given: PolicyLike, learns: bool = True) -> Algorithm:
    """Return the Algorithm of a policy, given the policy or its `learn_mode`."""
    policy: Any = given
    if not hasattr(policy, "learn_mode"):
        if not callable(getattr(policy, "forward", None)) or isinstance(policy, nn.Module):
            raise SettingError(f"Pass a DI-engine policy or its learn_mode, not a {type(policy).__name__}.")
        policy = getattr(own_method(policy.forward), "__self__", policy)
    if isinstance(policy, type):
        raise SettingError(
            f"Pass a policy, not its class: {policy.__name__}(cfg.policy, enable_field=['learn', 'eval'])."
        )
    algorithm_class = algorithm_class_of(type(policy))
    if "learn" not in getattr(policy, "_enable_field", ["learn"]):
        if learns:
            raise SettingError("The policy has no learn mode. Build it with enable_field=['learn', 'eval'].")
        algorithm_class = Generic
    return attached_algorithm(algorithm_class, policy)


def entry_named(name: str, prefer_stock: bool = False) -> Entry:
    """Return a registered algorithm, or else any policy in DI-engine's registry.

    With `prefer_stock`, a policy of DI-engine's own wins over an unrelated one of ours that has the same name.
    """
    known = named_algorithms()
    ours = _by_name.get(name.removeprefix(_OURS))
    stock_name = name if name in POLICY_REGISTRY else name.removeprefix(_THEIRS)
    stock = POLICY_REGISTRY[stock_name] if stock_name in POLICY_REGISTRY else None  # noqa: SIM401  its get raises
    is_users = name in BUILT_IN and not getattr(stock, "__module__", "ding.").startswith(("ding.", "ding_ext."))
    if is_users:  # it was registered before ours
        return Entry(algorithm_class_of(POLICY_REGISTRY[name]), stock, False, name)
    if ours is not None and not (prefer_stock and stock is not None and not issubclass(ours.policy_class, stock)):
        return ours
    if stock is None:
        raise SettingError(
            f"There is no policy {name!r}.{suggestion(name, known)} There are: {', '.join(known)}. "
            "For one of your own, pass --import MODULE."
        )
    return Entry(algorithm_class_of(stock), stock, False, name if ours is None else _THEIRS + name)


def algorithm_class_for(policy_cfg: Config) -> type[Algorithm]:
    """Return the Algorithm that a config is for, when there is no policy to ask."""
    try:
        return entry_named(str(lookup(policy_cfg, "type"))).algorithm
    except SettingError:  # compile_config notes the name of a class that nobody has registered
        named = [each for each in policy_classes() if f"{each.__name__}Dict" == lookup(policy_cfg, "cfg_type")]
        return algorithm_class_of(named[-1]) if named else Generic


def policy_classes(base: Any = Policy) -> Iterator[Any]:
    """Yield every policy class that has been imported."""
    load_built_in()
    for subclass in base.__subclasses__():
        yield subclass
        yield from policy_classes(subclass)
