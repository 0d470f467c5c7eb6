"""Trains a policy in one call."""

import os
import signal
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from pandas import DataFrame

from ding_ext.acting.environments import EnvSource, require_source
from ding_ext.algorithms.registry import entry_named
from ding_ext.cli.choose import choose
from ding_ext.cli.request import Request
from ding_ext.cli.train import read_logs, train
from ding_ext.config.files import Config, undotted
from ding_ext.configure.build import import_all, in_sections, modules_to_import, refuse_reading
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.formats.paths import Paths
from ding_ext.errors import DataError, Interrupted, SettingError
from ding_ext.notebook.fitted import FittedAgent
from ding_ext.notebook.own_task import own_task
from ding_ext.notebook.progress import FitProgress, notebook_bar
from ding_ext.settings import Reading, Settings, merged, settings_of, whole_number
from ding_ext.training.randomness import seeded

_ONE_PROCESS = {"learners": 1}


def fit(
    data: Paths | DataFrame | OfflineDataset,
    policy: str | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    env: EnvSource | None = None,
    **settings: Any,
) -> FittedAgent:
    """Train as `ding-ext train` does. Return the final policy as `load_policy` would, with `history` and `plot()`.

    `policy` is an algorithm's name. With none, a few are tried on all cores, and the
    best is kept. `env` is played at each evaluation: a Gymnasium id, a function that makes an environment, or
    DI-engine's env manager. `out` is a folder to keep the run in; without it, nothing stays on disk.
    `settings` are those of `load_dataset` (`columns=`, `bandit=`) and of `make_policy` (`batch_size=`, `held_out=`).

    The result follows from `seed`. The caller's random generators are left as they were.
    """
    if policy is not None and not isinstance(policy, str):
        raise SettingError(
            f"policy is an algorithm's name, which `ding-ext settings` lists, not a {type(policy).__name__}."
        )
    if "exp_name" in settings:
        raise SettingError("Name the run's folder by out=, not by exp_name.")
    with own_task(), seeded(0, torch.device("cpu")), ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # it also turns gradients on
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ding_ext-")) if out is None else out)
        arguments = {"exp_name": str(folder), "seed": whole_number("seed", seed, least=0)}
        if steps is not None:
            settings["steps"] = whole_number("steps", steps)
        request, of_policy = _requested(data, policy, env, arguments, settings)
        if out is None and settings_of(request.overrides).resume:
            raise SettingError("resume goes on with the run in a folder. Name it: out=FOLDER.")
        if (given := request.given()).chooses:
            request = replace(request, overrides=merged(request.overrides, {"policy": _of_any_policy(of_policy)}))
            choose(request, request.given(), notebook_bar(), is_kept=out is not None)
            return FittedAgent(folder.expanduser())
        logs = read_logs(request, given)  # the names of a policy's settings depend on the log
        named = in_sections(of_policy, entry_named(given.cfg["policy"]["type"]), logs.sample)
        request = replace(request, overrides=merged(named, request.overrides))
        try:
            train(request, request.given(), logs, _ONE_PROCESS, partial(FitProgress, is_kept=out is not None))
        except Interrupted as error:
            reason, train_iter, _ = error.args
        else:
            return FittedAgent(folder.expanduser())
    outcome = "" if out is None else f" It is saved in {out}: go on with resume=True."
    _pass_on(reason, f"Stopped after update {train_iter:,}.{outcome}")


def _requested(
    data: Any, policy: str | None, env: EnvSource | None, arguments: Config, settings: Config
) -> tuple[Request, Config]:
    """Return the request without the policy's own settings, and those."""
    import_all(modules_to_import(settings))
    if policy is not None:
        entry_named(policy)  # a misspelling shows before the log is read
    if isinstance(env, str):
        settings = {**settings, "env": env}
    elif env is not None:
        require_source(env)
    general, of_policy = _divided(settings)
    trust_pickle = bool(of_policy.pop("trust_pickle", False))
    overrides = merged(arguments, general, {"policy": {"type": policy}} if policy else {})
    if isinstance(data, OfflineDataset):
        refuse_reading(overrides, Reading.model_fields.keys() - {"limits"}, "load_dataset")
    in_memory = isinstance(data, DataFrame | OfflineDataset)
    if not in_memory:
        overrides = merged(overrides, {"policy": {"collect": {"data_path": _paths(data)}}})
    imports = tuple(modules_to_import(settings))
    request = Request(None, overrides, trust_pickle, imports)
    return replace(request, data=data if in_memory else None, env=None if isinstance(env, str) else env), of_policy


def _of_any_policy(settings: Config) -> Config:
    """As the section `policy`, where the request refuses those that need a named one."""
    sections = undotted(settings)
    return merged(sections.pop("policy", {}), sections)


def _divided(settings: Config) -> tuple[Config, Config]:
    """Return the section `offline`, and the other settings as they were given."""
    sections, others = [], {}
    for key, value in settings.items():
        name = f"offline.{key}" if key in Settings.model_fields else key
        if name.partition(".")[0] != "offline":
            others[key] = value
        elif value is not None:
            sections.append(undotted({name: os.fspath(value) if isinstance(value, os.PathLike) else value}))
    return merged(*sections), others


def _paths(data: Any) -> str | list[str]:
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    if isinstance(data, list | tuple) and data and all(isinstance(each, str | os.PathLike) for each in data):
        return [os.fspath(each) for each in data]
    raise DataError(
        f"fit takes a path, a list of paths, a DataFrame or an OfflineDataset, not this {type(data).__name__}."
    )


def _pass_on(reason: str, message: str) -> NoReturn:
    """The run held a signal back until its step was over. Now it goes to the caller's own handler."""
    print(message, flush=True)
    signal.raise_signal(signal.Signals[reason])
    raise KeyboardInterrupt(message)  # the handler has returned, but there is no policy to give
