"""What the user asked `train` for, as far as it can be checked without the data or DI-engine."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ding_ext.algorithms import BUILT_IN
from ding_ext.cli.console import import_di_engine
from ding_ext.config.files import Config, Origin, assigned, read_python, read_yaml
from ding_ext.data.formats import served
from ding_ext.data.formats.addresses import Address, is_address
from ding_ext.data.formats.paths import absolute
from ding_ext.errors import SettingError, suggestion
from ding_ext.run import layout
from ding_ext.run.imports import modules_named, require_trusted
from ding_ext.run.migration import stored_config
from ding_ext.settings import Scoring, Settings, discount_of, lookup, merged, nested, seed_of, settings_of, source_of
from ding_ext.sweep.plan import Plan

_TOP_LEVEL = ("policy", "offline", "seed", "exp_name", "env", "dataset")
_DATA = ("policy.collect.data_path", "dataset.data_dir_prefix")
_OF_ANY_POLICY = ("policy.cuda", "policy.import_names", "policy.collect.data_path")
_OF_EVALUATION = (*(f"offline.{name}" for name in Scoring.model_fields), "policy.discount_factor", "seed")


def evaluation_settings(assignments: tuple[str, ...], horizon: int | None, discount: float | None) -> Config:
    """What `evaluate --set` may change. The rest belongs to the weights."""
    flags = {name: value for name, value in (("horizon", horizon), ("discount", discount)) if value is not None}
    overrides = merged(assigned(assignments), {"offline": flags})
    for key in (assignment.partition("=")[0].strip() for assignment in assignments):
        if key not in _OF_EVALUATION:
            raise SettingError(f"evaluate cannot set {key}. It takes: {', '.join(_OF_EVALUATION)}.")
    for check in (settings_of, seed_of, discount_of):
        check(overrides)
    return overrides


def log_name(paths: Sequence[str]) -> str:
    """Return a short name for a log, for the name of a folder."""
    first = absolute(paths)[0]
    name = re.sub(r"[^\w.=-]", "", Address(first).name) if is_address(first) else Path(first).name
    return name.partition(".")[0].strip("*") or "data"


def time_to_read(paths: Sequence[str], sweep: Path) -> float | None:
    """For served logs: the time at which that sweep has begun to read them, or else their present one."""
    if (present := served.present_time(paths)) is None or not (sweep / layout.SWEEP).exists():
        return present
    plan = Plan.at(sweep)
    earlier = lookup(plan.assignments(plan.trials[0]), "offline.until") if plan.trials else None
    return earlier if earlier and {f"--data={path}" for path in absolute(paths)} <= {*plan.flags} else present


@dataclass(frozen=True)
class Given:
    """The settings of a run, before defaults fill the rest."""

    cfg: Config
    #: Whose defaults those are.
    origin: Origin
    #: The part of `cfg` that is from this command's config file and flags, and the kind of that file.
    own: Config
    own_origin: Origin

    @property
    def chooses(self) -> bool:
        """Whether no policy is named, so that one is to be chosen."""
        return lookup(self.cfg, "policy.type") is None


@dataclass(frozen=True)
class Request:
    config: Path | None
    #: The settings of the flags and of --set, which override the file's.
    overrides: Config
    trust_pickle: bool
    #: The modules of --import.
    imports: tuple[str, ...]
    device: str = "auto"
    #: What only `fit` gives: a DataFrame or a dataset in place of paths, and an environment in place of its name.
    data: Any = None
    env: Any = None

    @classmethod
    def of(cls, config: Path | None, assignments: tuple[str, ...], reading: Config, **flags: Any) -> Request:
        data = list(flags["data"])
        named = {
            "policy.collect.data_path": data[0] if len(data) == 1 else data or None,
            "policy.type": flags["policy"],
            "seed": flags["seed"],
            "exp_name": flags["out"],
            **{f"offline.{name}": flags[name] for name in Settings.model_fields if flags.get(name, False) is not False},
        }
        if flags["device"] != "auto":
            named["policy.cuda"] = cuda = flags["device"] == "cuda"
            if lookup(assigned(assignments), "policy.cuda", default=cuda) != cuda:
                raise SettingError(f"--device {flags['device']} and --set policy.cuda disagree. Give one of them.")
        layers = [nested(key, value) for key, value in named.items() if value is not None]
        overrides = merged(assigned(assignments), {"offline": reading} if reading else {}, *layers)
        return cls(config, overrides, flags["trust_pickle"], flags["imports"], flags["device"])

    def given(self) -> Given:
        """Layer the settings: those of the run to resume or to start from, then the file's, then the flags'."""
        file, own_origin = self._file()
        cfg = own = merged(file, self.overrides)
        origin = own_origin
        _check_sections(own, own if origin == "ours" else self.overrides)
        folder, resume = _folder_of(own), settings_of(own).resume
        layout.require_usable(folder, resume)
        if resume and (folder / layout.CONFIG).exists():
            stored = stored_config(folder)
            cfg = merged(stored, own)
            _check_sections(cfg, {})
            require_trusted([cfg], self._trusted(own), folder / layout.CONFIG)
            origin = "run" if _is_compiled(stored) else origin
        elif resume and self.data is None and lookup(own, "policy.type", "offline.init_from", *_DATA) is None:
            _require_unchanged_choice(folder, own)
            return Given(merged(own, {"exp_name": str(folder)}), origin, own, own_origin)
        if settings_of(cfg).init_from is not None and origin != "run":
            cfg = self._with_source(cfg)
        policy = self._data_path(cfg)
        cfg = self._pinned(cfg, folder, origin == "run" and not resume)
        _check_online(settings_of(cfg), self.env is not None)
        if (kind := _policy_of(cfg)) is None:
            _check_choosing(cfg)
        else:
            policy["type"] = kind
        if self.imports:  # the run's config then says what it needs
            earlier = lookup(cfg, "policy.import_names", default=[])
            policy["import_names"] = list(dict.fromkeys([*earlier, *self.imports]))
        return Given(merged(cfg, {"exp_name": str(folder), "policy": policy}), origin, own, own_origin)

    def _data_path(self, cfg: Config) -> Config:
        """Return the policy's setting that says where the log is."""
        settings = settings_of(cfg)
        if self.data is not None:
            if settings.stream or settings.mix is not None:
                raise SettingError("stream and mix read files. Give the paths of the logs.")
            return {}
        paths = _paths_of(cfg)
        if settings.mix is not None and len(settings.mix) != len(paths):
            raise SettingError(f"--mix has {len(settings.mix)} shares for {len(paths)} --data. Give one for each.")
        return {"collect": {"data_path": paths if isinstance(lookup(cfg, *_DATA), list) else paths[0]}}

    def _pinned(self, cfg: Config, folder: Path, is_copy: bool) -> Config:
        """A served log grows, so all that reads it for a run stops at one time. `is_copy` of another run's config."""
        is_for_other_data = is_copy and lookup(self.overrides, *_DATA) and not lookup(self.overrides, "offline.until")
        if self.data is not None or (settings_of(cfg).until is not None and not is_for_other_data):
            return cfg
        until = time_to_read(_paths_of(cfg), folder / layout.CANDIDATES)
        return cfg if until is None else merged(cfg, {"offline": {"until": until}})

    def _trusted(self, own: Config) -> list[str]:
        return [*self.imports, *modules_named(own)]

    def _file(self) -> tuple[Config, Origin]:
        if self.config is None:
            return {}, "ours"
        if self.config.suffix == ".py":
            import_di_engine()  # quietly, before the config does
            config, complete = read_python(self.config)
            return config, "DI-engine" if complete else "ours"
        if self.config.name == layout.CONFIG and layout.is_run(self.config.parent):
            config = stored_config(self.config.parent)
            require_trusted([merged(config, self.overrides)], self._trusted(self.overrides), self.config)
        else:
            config = read_yaml(self.config)
        return config, "run" if _is_compiled(config) else "ours"

    def _with_source(self, cfg: Config) -> Config:
        """The policy, and the way to read the log, are those of the run to start from, unless they are given."""
        run, name = source_of(cfg["offline"]["init_from"])
        layout.locate(run, name)
        source = stored_config(run).get("policy")
        require_trusted([{"policy": source}], self._trusted(cfg), run / layout.CONFIG)
        from ding_ext.run.logs import reading_like  # it imports torch

        paths = _paths_of(cfg) if self.data is None else []
        offline = {**reading_like(run, paths, cfg["offline"]), "init_from": f"{run.absolute()}:{name}"}
        policy = {key: value for key in ("type", "import_names") if (value := lookup(source, key))}
        return merged({"policy": policy}, cfg, {"offline": offline})


def _is_compiled(cfg: Config) -> bool:
    """A config that DI-engine has compiled, such as a run's own, holds every setting already."""
    return lookup(cfg, "policy.cfg_type") is not None


def _paths_of(cfg: Config) -> list[str]:
    """They are absolute, so that the run resumes from any folder. A Minari id is not a path, and stays."""
    if not (data := lookup(cfg, *_DATA)):
        raise SettingError("Name the log to train on: --data PATH.")
    return absolute([str(each) for each in (data if isinstance(data, list) else [data])])


def _policy_of(cfg: Config) -> str | None:
    kind, init_from = lookup(cfg, "policy.type"), settings_of(cfg).init_from
    if kind is None and init_from is not None:
        kind = lookup(stored_config(source_of(init_from)[0]), "policy.type")
    return None if kind is None else str(kind)


def _check_choosing(cfg: Config) -> None:
    """Refuse the settings that mean nothing until a policy is named."""
    from ding_ext.config.plain import flatten  # it imports torch

    settings = settings_of(cfg)
    given = [name for name in flatten({"policy": cfg.get("policy") or {}}) if name not in _OF_ANY_POLICY]
    given += [f"offline.{name}" for name in ("online_steps", "best_by", "estimators") if getattr(settings, name)]
    if given:
        raise SettingError(
            f"{given[0]} needs a named policy: --policy {', '.join(BUILT_IN)}, or a registered one. "
            "Or leave that setting out, and a policy is chosen."
        )


def _require_unchanged_choice(folder: Path, own: Config) -> None:
    from ding_ext.config.plain import flatten  # it imports torch

    if not (folder / layout.CANDIDATES / layout.SWEEP).exists():
        raise SettingError(f"There is no run to resume in {folder}.")
    if changed := set(flatten(own)) - {"exp_name", "offline.resume", "policy.cuda"}:
        raise SettingError(f"{folder} has yet to choose its policy. Leave out {min(changed)}, or give --data too.")


def _folder_of(cfg: Config) -> Path:
    if cfg.get("exp_name"):
        return Path(os.path.expanduser(str(cfg["exp_name"])))
    log = log_name(_paths_of(cfg))
    return Path("runs", f"{_policy_of(cfg) or 'auto'}-{log}-seed{seed_of(cfg)}")


def _check_sections(cfg: Config, strict: Config) -> None:
    """`strict` is the part of the config that may have no section of its own."""
    for name in ("policy", "offline", "policy.collect", "policy.learn", "policy.model"):
        if not isinstance(lookup(cfg, name, default={}), dict):
            raise SettingError(f"{name} holds settings, and cannot be {lookup(cfg, name)!r}.")
    if unknown := set(strict) - set(_TOP_LEVEL):
        known = [*_TOP_LEVEL, *(f"offline.{name}" for name in Settings.model_fields)]
        raise SettingError(f"There is no setting {min(unknown)}.{suggestion(min(unknown), known)}")


def _check_online(settings: Settings, has_env: bool) -> None:
    if settings.online_steps is None:
        if given := [name for name in settings.model_fields_set if name.startswith("online_")]:
            raise SettingError(f"offline.{min(given)} is for learning online. Add --online-steps N.")
    elif not has_env and settings.env is None and settings.online_env is None:
        raise SettingError("Online steps are taken in an environment. Name it: --env ID.")
    elif settings.stream_epochs:
        raise SettingError("offline.stream_epochs would end the run before its online steps. Leave it out.")
