"""Loads a trained policy, from its run or from memory."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from easydict import EasyDict
from torch import nn

from ding_ext.acting.agent import Agent
from ding_ext.algorithms.adapter import builder_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.registry import algorithm_class_of, algorithm_of, policy_classes
from ding_ext.config.plain import decode
from ding_ext.errors import RunError, SettingError
from ding_ext.modules import SOLE
from ding_ext.protocols import PolicyLike
from ding_ext.run.checkpoint import OURS, in_use, modules_in, outline_of, read
from ding_ext.run.layout import locate
from ding_ext.run.live import copy_for_acting, note_scaling, scaling_of
from ding_ext.run.migration import library_of
from ding_ext.run.training_rows import note_weights, reference_finder, reference_of_policy, rows_of_policy
from ding_ext.run.training_rows import trained_rows as trained_rows
from ding_ext.run.transfer import take_state
from ding_ext.settings import settings_of
from ding_ext.spec.processor import Processor
from ding_ext.training.randomness import seeded
from ding_ext.training.state import restore
from ding_ext.training.traversal import find

_BUILD_IT = "Build the policy as for training, and pass it as load_policy(run, policy=...)."


def load_policy(
    run: str | os.PathLike[str] | PolicyLike,
    checkpoint: str = "final",
    *,
    module: str | None = None,
    model: nn.Module | None = None,
    policy: PolicyLike | None = None,
) -> Agent:
    """Load `checkpoint` ("final", "best", "iteration_3000") from a run's folder, or the file that `run` names.

    The policy is rebuilt on the CPU. No module that the file names is imported, so a class of your own must be
    imported first. A model that the config does not describe is passed again as `model`; or pass a whole
    `policy` to load the weights into, which keeps its own rates and trains on with the run's scaling.
    Of a run with several policies, `module` names one.

    `run` may also be a policy, as `make_policy` gives it. The result is a copy, which later training leaves alone.
    """
    if not isinstance(run, str | os.PathLike):
        if checkpoint != "final" or any(each is not None for each in (module, model, policy)):
            raise SettingError("A policy in memory is loaded as it is now. Pass it alone, or pass its run's folder.")
        algorithm = algorithm_of(run, learns=False)
        agent = Agent(copy_for_acting(algorithm), *scaling_of(algorithm))
        agent.actor.trained_on = rows_of_policy(algorithm)
        agent.actor.reference = reference_of_policy(algorithm) or agent.actor.reference
        return agent
    path = locate(Path(run).expanduser(), checkpoint)
    saved, algorithm = restored(path, module, model, policy)
    processor = Processor.from_state(saved["scaler"])
    note_scaling(algorithm, processor, saved["config"])
    agent = Agent(algorithm, processor, settings_of(saved["config"]))
    agent.actor.find_trained_on = note_weights(algorithm, saved, path)
    agent.actor.find_reference = reference_finder(algorithm, saved, path)
    return agent


def restored(
    path: Path,
    module: str | None,
    model: nn.Module | None = None,
    policy: PolicyLike | None = None,
    cuda: bool = False,
) -> tuple[dict[str, Any], Algorithm]:
    """Return a module's part of a checkpoint, and its policy with dropout off."""
    ours = read(path)[OURS]
    module = module_in(modules_in(ours), module)
    saved = {**modules_in(ours)[module], "train_iter": ours["train_iter"], "module": module}
    with in_use(path):
        algorithm = algorithm_of(_rebuild(saved, model, cuda) if policy is None else policy)
        if policy is None:
            restore(algorithm.policy, saved["state"])
        else:
            take_state(algorithm, saved)
    for network in find(algorithm.policy, nn.Module).values():
        network.eval()
    return saved, algorithm


def module_in(modules: Collection[str], module: str | None) -> str:
    if not module and len(modules) == 1:
        return next(iter(modules))
    if module is None or module not in modules:
        has = "one policy, and no modules" if SOLE in modules else f"the modules {', '.join(modules)}"
        raise RunError(f"The run has {has}, not {module!r}." if module else f"The run has {has}. Name one (--module).")
    return module


def _rebuild(saved: dict[str, Any], model: nn.Module | None, cuda: bool) -> PolicyLike:
    library, name = saved["policy_class"]
    policy_class = _imported_class(library, name, saved["config"]["policy"].get("type"))
    stored = {**saved["config"]["policy"], "cuda": cuda, "multi_gpu": False}
    stored["model"] = {key: value for key, value in stored.get("model", {}).items() if key != "import_names"}
    own_model = RunError(
        f"The run's model is a {saved['model_class']} that the config does not describe. In Python, pass a new one as "
        "load_policy(run, model=...). For the commands, register it and name it in policy.model.type."
    )
    builder = builder_of(algorithm_class_of(policy_class))
    is_usual = getattr(builder.model_class(stored), "__qualname__", None) == saved["model_class"]
    # DI-engine's examples pass the very model that the policy would build.
    was_passed = model is None and "type" not in stored["model"] and not is_usual
    try:
        with seeded(0, torch.device("cuda" if cuda else "cpu")):  # new weights draw from the caller's generator
            policy = builder.build(policy_class, EasyDict(decode(stored, "policy")), model)
    except Exception as error:
        if was_passed:
            raise own_model from None
        if not isinstance(error, RunError | KeyError | TypeError):
            raise
        raise RunError(f"{policy_class.__name__} cannot be rebuilt from the run alone: {error} {_BUILD_IT}") from error
    built = algorithm_of(policy).model
    if was_passed and outline_of(built) != saved.get("model_outline"):
        raise own_model
    if model is None and type(built).__qualname__ != saved["model_class"]:
        raise own_model
    return policy


def _imported_class(library: str, name: str, policy_type: str | None) -> type:
    named = [each for each in policy_classes() if each.__name__ == name]
    # A script is __main__ when it trains, and has its file's name when it is imported.
    scripts = [each for each in named if not each.__module__.startswith(("ding.", "ding_ext."))]
    found = [each for each in named if library_of(each.__module__) == library] or scripts
    if not found:
        raise RunError(f"The run's policy is {library}.{name}. Import it first (--import MODULE).")
    of_type = [each for each in found if each.default_config().get("type") == policy_type]
    return (of_type or found)[-1]
