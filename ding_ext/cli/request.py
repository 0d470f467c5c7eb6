"""What the user asked `train` for, as far as it can be checked without the data or DI-engine."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ding_ext.algorithms import BUILT_IN
from ding_ext.cli.console import import_di_engine
from ding_ext.config.files import Config, Origin, assigned, read_python, read_yaml
from ding_ext.data.formats.paths import absolute
from ding_ext.errors import SettingError, suggestion
from ding_ext.run import layout
from ding_ext.run.migration import without_our_paths
from ding_ext.settings import Settings, discount_of, lookup, merged, nested, seed_of, settings_of, source_of

_TOP_LEVEL = ("policy", "offline", "seed", "exp_name", "env", "dataset")
_OF_EVALUATION = (
    *(
        f"offline.{name}"
        for name in ("estimators", "fqe_steps", "model_steps", "horizon", "discount", "metrics", "success_return")
    ),
    *(f"offline.eval_{name}" for name in ("mode", "noise", "batches", "batch_size")),
    *("policy.discount_factor", "seed"),
)


def evaluation_settings(assignments: tuple[str, ...], horizon: int | None, discount: float | None) -> Config:
    """What `evaluate --set` may change. The rest belongs to the weights."""
    flags = {name: value for name, value in (("horizon", horizon), ("discount", discount)) if value is not None}
    overrides = merged(assigned(assignments), {"offline": flags})
    for key in (assignment.partition("=")[0].strip() for assignment in assignments):
        if key not in _OF_EVALUATION:
            raise SettingError(f"evaluate cannot set {key}. It takes: {', '.join(_OF_EVALUATION)}.")
    settings_of(overrides), seed_of(overrides), discount_of(overrides)
    return overrides


def _after(cfg: Config, init_from: str) -> Config:
    """The policy, and the way to read the log, are those of the run to start from, unless they are given."""
    run, name = source_of(init_from)
    if not layout.checkpoint_path(run, name).exists():
        raise SettingError(
            f"{run} has no checkpoint named {name!r}. It has: {', '.join(layout.checkpoint_names(run))}."
        )
    source, own = without_our_paths(read_yaml(run / layout.CONFIG)), cfg["offline"]
    offline = source.get("offline") or {}
    reading = {name: offline[name] for name in ("columns", "time_limit", "discrete", "bandit") if name in offline}
    data = lookup(cfg, "policy.collect.data_path")
    if Path(str(data[0] if isinstance(data, list) else data), "ding_ext.json").is_file():  # it is converted already
        reading = {}
    if "columns" in reading and "columns" in own:
        payoff = {"reward", "cost"} if {"reward", "cost"} & set(own["columns"]) else set()
        kept = {role: name for role, name in reading["columns"].items() if role not in payoff}
        own = {**own, "columns": {**kept, **own["columns"]}}
    policy = {name: source["policy"][name] for name in ("type", "import_names") if source["policy"].get(name)}
    located = f"{run.absolute()}:{name}"
    return {**merged({"policy": policy}, cfg), "offline": {**reading, **own, "init_from": located}}


def _check_online(settings: Settings) -> None:
    if settings.online_steps is None:
        if given := [name for name in settings.model_fields_set if name.startswith("online_")]:
            raise SettingError(f"offline.{min(given)} is for learning online. Add --online-steps N.")
    elif settings.env is None and settings.online_env is None:
        raise SettingError("Online steps are taken in an environment. Name it: --env ID.")
    elif settings.stream_epochs:
        raise SettingError("offline.stream_epochs would end the run before its online steps. Leave it out.")


@dataclass(frozen=True)
class Request:
    config: Path | None
    #: The settings of the flags and of --set, which override the file's.
    overrides: Config
    trust_pickle: bool
    #: The modules of --import.
    imports: tuple[str, ...]
    device: str = "auto"

    @classmethod
    def of(cls, config: Path | None, assignments: tuple[str, ...], trust_pickle: bool, **flags: Any) -> Request:
        data = list(flags["data"])
        named = {
            "policy.collect.data_path": data[0] if len(data) == 1 else data or None,
            "policy.type": flags["policy"],
            "seed": flags["seed"],
            "exp_name": flags["out"],
            "offline.resume": flags["resume"] or None,
            "offline.stream": flags["stream"] or None,
            "offline.columns": flags["columns"] or None,
            "offline.mix": flags["mix"],
            "offline.online_steps": flags["online_steps"],
            **{
                f"offline.{name}": flags[name]
                for name in ("env", "steps", "time_limit", "discrete", "subset", "bandit", "init_from")
            },
        }
        if flags["device"] != "auto":
            named["policy.cuda"] = cuda = flags["device"] == "cuda"
            if lookup(assigned(assignments), "policy.cuda", default=cuda) != cuda:
                raise SettingError(f"--device {flags['device']} and --set policy.cuda disagree. Give one of them.")
        layers = [assigned(assignments), *(nested(key, value) for key, value in named.items() if value is not None)]
        return cls(config, merged(*layers), trust_pickle, flags["imports"], flags["device"])

    def given(self) -> tuple[Config, Origin]:
        """All that the user has set, and whose defaults fill the rest."""
        base, origin = self._file()
        cfg = merged(base, self.overrides)
        for name in ("policy", "offline", "policy.collect", "policy.learn", "policy.model"):
            if not isinstance(lookup(cfg, name, default={}), dict):
                raise SettingError(f"{name} holds settings, and cannot be {lookup(cfg, name)!r}.")
        if unknown := set(cfg if origin == "ours" else self.overrides) - set(_TOP_LEVEL):
            name = min(unknown)
            sections = [f"offline.{each}" for each in type(settings_of({})).model_fields]
            raise SettingError(f"There is no setting {name}.{suggestion(name, [*_TOP_LEVEL, *sections])}")
        settings = settings_of(cfg)
        if settings.init_from is not None and origin != "run":
            cfg = _after(cfg, settings.init_from)
        kind, data = lookup(cfg, "policy.type"), lookup(cfg, "policy.collect.data_path", "dataset.data_dir_prefix")
        if data is None:
            raise SettingError("Name the log to train on: --data PATH.")
        if kind is None:
            raise SettingError(f"Name the policy: --policy {', '.join(BUILT_IN)}, or a registered one.")
        # Absolute, so that the run resumes from any folder. A Minari id is not a path, and stays.
        paths = absolute([str(each) for each in (data if isinstance(data, list) else [data])])
        if settings.mix is not None and len(settings.mix) != len(paths):
            raise SettingError(f"--mix has {len(settings.mix)} shares for {len(paths)} --data. Give one for each.")
        _check_online(settings)
        stem = Path(paths[0]).name.partition(".")[0].strip("*") or "data"
        out = os.path.expanduser(str(cfg.get("exp_name") or f"runs/{kind}-{stem}-seed{seed_of(cfg)}"))
        if not settings.resume:
            layout.refuse_existing(Path(out))
        located: Config = {"collect": {"data_path": paths if isinstance(data, list) else paths[0]}, "type": str(kind)}
        if self.imports:  # the run's config then names them, so that --resume needs nothing else
            located["import_names"] = list(
                dict.fromkeys([*lookup(cfg, "policy.import_names", default=[]), *self.imports])
            )
        return without_our_paths(merged(cfg, {"exp_name": out, "policy": located})), origin

    def _file(self) -> tuple[Config, Origin]:
        if self.config is not None and self.config.suffix == ".py":
            import_di_engine()  # quietly, before the config does
            config, complete = read_python(self.config)
            return config, "DI-engine" if complete else "ours"
        path = self.config
        if path is None and lookup(self.overrides, "offline.resume") and "exp_name" in self.overrides:
            path = Path(str(self.overrides["exp_name"])).expanduser() / layout.CONFIG
            if not path.exists() and lookup(self.overrides, "policy.type") is None:
                raise SettingError(f"There is no run to resume in {path.parent}.")
        if path is None or not path.exists():
            return {}, "ours"
        config = read_yaml(path)
        # A config that DI-engine has compiled, such as a run's own, holds every setting already.
        return config, "ours" if lookup(config, "policy.cfg_type") is None else "run"
