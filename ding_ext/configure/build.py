"""Completes the user's settings into a compiled DI-engine config, from a log and a policy's name."""

import contextlib
import importlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from ding.config import compile_config
from ding.policy import Policy
from easydict import EasyDict
from torch import nn

from ding_ext.algorithms.adapter import builder_of, redirect_eval_mode
from ding_ext.algorithms.pictures import SETTINGS as PICTURE_SETTINGS
from ding_ext.algorithms.registry import Entry, algorithm_of, default_config, entry_named
from ding_ext.algorithms.settings import LogInfo
from ding_ext.config.files import Config, Origin, undotted
from ding_ext.config.plain import decode, flatten
from ding_ext.configure import checks, shapes
from ding_ext.configure.made import MADE, Made
from ding_ext.configure.spec import fitted, started_as, with_source
from ding_ext.data.dataset.mixing import alike
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.errors import DataError, OfflineError, SettingError, describe, suggestion
from ding_ext.gpu import gpu_works
from ding_ext.run.live import note_scaling
from ding_ext.settings import Reading, Settings, Splitting, Streaming, lookup, merged, seed_of, settings_of
from ding_ext.spec.spec import from_json
from ding_ext.training.randomness import global_state, seeded

_PICTURES_A_BATCH = 64
#: What the command passes to load_dataset, split and FileStream.
_OF_READING = {*Reading.model_fields, *Streaming.model_fields, *Splitting.model_fields}


def make_policy(
    name: str, dataset: OfflineDataset | Sequence[OfflineDataset], **settings: Any
) -> tuple[EasyDict, Policy]:
    """Return `(cfg, policy)` as `ding-ext train --policy NAME` would make them for this log.

    Give a setting by its last name (`batch_size=64`, `eval_every=500`, `seed=1`, `exp_name="runs/a"`), or in its
    section (`policy=dict(learn=dict(batch_size=64))`). The first weights, and the random numbers of training,
    follow from the seed alone. For a `mix`, give the list of datasets.
    """
    if isinstance(dataset, list | tuple) and dataset and all(isinstance(each, OfflineDataset) for each in dataset):
        dataset = OfflineDataset.join(alike(dataset))
    if not isinstance(dataset, OfflineDataset):
        raise DataError(
            f"make_policy takes an OfflineDataset, as load_dataset returns, not a {type(dataset).__name__}."
        )
    import_all(modules_to_import(settings))
    entry = entry_named(name)
    given = in_sections(settings, entry, dataset)
    refuse_reading(given, _OF_READING, "load_dataset, split or FileStream")
    given = merged({"exp_name": f"runs/{name}-seed{seed_of(given)}"}, given, {"policy": {"type": name}})
    if isinstance(source := lookup(given, "offline.init_from"), os.PathLike):
        given["offline"]["init_from"] = os.fspath(source)
    if lookup(given, "offline.online_steps") and lookup(given, "offline.steps"):
        given["offline"].setdefault("online_after", given["offline"]["steps"])
    cfg = resolve(given, "ours", {}, entry, dataset)
    device = device_of(cfg)
    with seeded(cfg.seed, device):
        policy = build(entry, cfg)
        MADE[policy] = Made(cfg, dataset, global_state(device))
    note_scaling(algorithm_of(policy), MADE[policy].fit, cfg)
    redirect_eval_mode(policy)
    return cfg, policy


def device_of(cfg: EasyDict) -> torch.device:
    return torch.device("cuda" if cfg.policy.cuda and gpu_works() else "cpu")


def modules_to_import(settings: Config) -> list[str]:
    names = settings.get("import_names") or lookup(undotted(settings), "policy.import_names", default=[])
    return [names] if isinstance(names, str) else list(names)


def in_sections(settings: Config, entry: Entry, dataset: OfflineDataset) -> Config:
    """Return a config from settings that may be given by their last names."""
    known = _known_settings(entry, shapes.log_info(dataset))
    return merged(*(undotted({_full_name(key, known): value}) for key, value in settings.items()))


def refuse_reading(given: Config, names: Collection[str], instead: str) -> None:
    """For a log that has been read already. `time_limit` also applies to online steps."""
    for_env = ["time_limit"] if lookup(given, "offline.online_steps") else []
    if reading := [each for each in given.get("offline", {}) if each in names and each not in for_env]:
        raise SettingError(f"offline.{reading[0]} is for reading a log. Pass it to {instead}.")


def full_name(key: str, entry: Entry, dataset: OfflineDataset) -> str | None:
    """A setting's dotted name, from that or its last part; None if this policy has no such setting."""
    known = _known_settings(entry, shapes.log_info(dataset))
    with contextlib.suppress(SettingError):
        if (name := _full_name(key, known)) in known or name.removeprefix("offline.") in Settings.model_fields:
            return name
    return None


def _full_name(key: str, known: Iterable[str]) -> str:
    names = [*known, *(f"offline.{name}" for name in Settings.model_fields)]
    if key.partition(".")[0] in ("policy", "offline", "seed", "exp_name"):
        return key
    if key.partition(".")[0] in ("learn", "model"):
        return f"policy.{key}"
    if not (found := [name for name in names if name.endswith(f".{key}")]):
        raise SettingError(f"There is no setting {key}.{suggestion(key, [name.rpartition('.')[2] for name in names])}")
    return found[0]


def import_all(names: Iterable[str]) -> None:
    for name in [names] if isinstance(names, str) else names:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise SettingError(f"{name} cannot be imported: {error}.") from None


def build(entry: Entry, cfg: EasyDict, model: nn.Module | None = None) -> Policy:
    try:
        return builder_of(entry.algorithm).build(entry.policy_class, cfg.policy, model)
    except OfflineError:
        raise
    except Exception as error:
        raise SettingError(
            f"The {cfg.policy.type} policy cannot be built from these settings. {describe(error)}"
        ) from error


def resolve(given: Config, origin: Origin, overrides: Config, entry: Entry, dataset: OfflineDataset) -> EasyDict:
    """`overrides` is the part of `given` that came from flags."""
    given, started = decode(given) if origin == "run" else given, started_as(given)
    asked, has_past = given, origin == "run" or started is not None
    if lookup(given, "offline.init_from") and origin != "run":
        given, has_past = with_source(given, dataset.log), True
    text = (
        (started or given["policy"]).get("schema") if has_past else fitted(given, origin, entry, dataset.log).to_json()
    )
    given, dataset = merged(given, {"policy": {"schema": text}}), dataset.recoded(from_json(text) if text else None)
    algorithm, own_model = entry.algorithm, lookup(given, "policy.model.type") is not None
    discrete = dataset.log.columns["action"].dtype.kind != "f"
    shapes.require_fit(given["policy"]["type"], entry, dataset, discrete)
    checks.check_seed(given)
    offline = merged(checks.offline_equivalents(overrides if origin == "run" else given), given.get("offline") or {})
    if origin != "run":
        images = builder_of(algorithm).takes_images and discrete
        sized = lookup(given, "policy.model.obs_shape", "policy.model.state_dim") is not None
        had_no_encoder = started is not None and not lookup(started, "model.images")
        pictures = builder_of(algorithm).takes_pictures and not sized and not had_no_encoder
        layout = shapes.obs_layout(dataset, settings_of(given), images, pictures)
        layout = "as_logged" if own_model or not entry.exact else layout
        own = (
            {} if "stream_epochs" in offline else builder_of(algorithm).offline_defaults
        )  # the epochs then set the length
        scaling = {"scale_actions": True} if origin == "ours" and entry.exact and text and not discrete else {}
        offline = merged({"normalize_obs": True, "obs_layout": layout, **scaling}, own, offline)
    settings = settings_of({"offline": offline})
    if settings.reward_range is not None and (span := float(np.ptp(dataset.episode_returns))):
        offline = {**offline, "reward_scale": settings.reward_range / span}
    scaled = dataset.scale_rewards(float(offline.get("reward_scale", 1)), settings.reward_shift)
    log = shapes.log_info(scaled, settings)

    defaults = default_config(algorithm, log) if origin == "ours" and entry.exact else {}
    if log.images and lookup(defaults, "learn.batch_size"):
        defaults["learn"]["batch_size"] = min(defaults["learn"]["batch_size"], _PICTURES_A_BATCH)
    ours = merged(builder_of(algorithm).needs(log), defaults, decode(started or {}))
    stock = _compiled({"policy": {}}, entry)
    accepted = shapes.model_arguments(merged(stock.policy, ours, given["policy"]), entry)
    if accepted is not None:
        ours["model"] = {name: value for name, value in ours["model"].items() if name in accepted}
    known = {**dict.fromkeys(f"policy.model.{name}" for name in accepted or ()), **_known_settings(entry, log)}
    # dizoo's configs and users' own policies have settings that no default declares, so those are not held to the list.
    strict = {"policy": asked["policy"] if origin == "ours" and entry.exact else overrides.get("policy", {})}
    checks.check_names(strict, known, entry, accepted)
    if origin != "run":
        checks.check_near_misses(asked, known)
    if not own_model:
        shapes.check_stock_model(given["policy"], entry, log)
    fixed = {"offline": offline, "policy": {"multi_gpu": False, "type": entry.name}}
    cuda = lookup(given, "policy.cuda") is None and gpu_works()  # asking starts CUDA
    cfg = _compiled(merged({"policy": {**ours, "cuda": cuda}}, given, fixed), entry)
    builder_of(algorithm).check(cfg.policy)
    return cfg


def _known_settings(entry: Entry, log: LogInfo) -> Mapping[str, Any]:
    """Return every dotted name that the policy takes, with its default; the algorithm's own come first."""
    ours = merged(default_config(entry.algorithm, log), builder_of(entry.algorithm).needs(log))
    known = {**flatten({"policy": ours}), **flatten({"policy": merged(_compiled({"policy": {}}, entry).policy, ours)})}
    unlisted = [*checks.UNLISTED, *(f"policy.{name}" for name in (*entry.algorithm.settings, *PICTURE_SETTINGS))]
    if "policy.learn.discount_factor" not in known:  # a policy with no discount of its own has one for estimates
        unlisted.append("policy.discount_factor")
    return {**known, **{name: None for name in unlisted if name not in known}}


def _compiled(cfg: Config, entry: Entry) -> EasyDict:
    try:
        return compile_config(EasyDict(cfg), policy=entry.policy_class, seed=seed_of(cfg), save_cfg=False)
    except (RuntimeError, AttributeError, AssertionError) as error:
        raise SettingError(f"DI-engine cannot compile the config: {error}") from None
