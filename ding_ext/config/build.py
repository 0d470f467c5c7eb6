"""Completes the user's settings into a compiled DI-engine config, from a log and a policy's name."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from ding.config import compile_config
from ding.policy import Policy
from easydict import EasyDict
from torch import nn

from ding_ext.algorithms import models
from ding_ext.algorithms.registry import Entry, entry_named, named_algorithms
from ding_ext.algorithms.settings import LogInfo
from ding_ext.config import checks
from ding_ext.config.files import Config, Origin, undotted
from ding_ext.config.plain import decode, flatten
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import Scaler, action_range
from ding_ext.errors import DataError, OfflineError, SettingError, describe, suggestion
from ding_ext.settings import Settings, lookup, merged, nested, seed_of, settings_of
from ding_ext.training.randomness import seeded

#: What the command passes to load_dataset and FileStream.
_OF_READING = ("columns", "time_limit", "discrete", "subset", "stream", "skip_bad_files")


def make_policy(name: str, dataset: OfflineDataset, **settings: Any) -> tuple[EasyDict, Policy]:
    """Return `(cfg, policy)` as `ding-ext train --policy NAME` would make them for this log.

    Give a setting by its last name (`batch_size=64`, `eval_every=500`, `seed=1`, `exp_name="runs/a"`), or in its
    section (`policy=dict(learn=dict(batch_size=64))`). The first weights follow from the seed alone.
    """
    if not isinstance(dataset, OfflineDataset):
        raise DataError(
            f"make_policy takes an OfflineDataset, as load_dataset returns, not a {type(dataset).__name__}."
        )
    import_all(settings.get("import_names") or lookup(undotted(settings), "policy.import_names", default=[]))
    entry = entry_named(name)
    known = _known_settings(entry, _log_info(dataset, []))
    given = merged(*(undotted({_full_name(key, known): value}) for key, value in settings.items()))
    if reading := [each for each in given.get("offline", {}) if each.startswith(_OF_READING)]:
        raise SettingError(f"offline.{reading[0]} is for reading a log. Pass it to load_dataset or FileStream.")
    given = merged({"exp_name": f"runs/{name}-seed{seed_of(given)}"}, given, {"policy": {"type": name}})
    cfg = resolve(given, "ours", {}, entry, dataset)
    with seeded(cfg.seed, torch.device("cpu")):
        return cfg, build(entry, cfg)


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
        return entry.algorithm._build(entry.policy_class, cfg.policy, model)
    except OfflineError:
        raise
    except Exception as error:
        raise SettingError(
            f"The {cfg.policy.type} policy cannot be built from these settings. {describe(error)}"
        ) from error


def resolve(given: Config, origin: Origin, overrides: Config, entry: Entry, dataset: OfflineDataset) -> EasyDict:
    """`overrides` is the part of `given` that came from flags."""
    given = decode(given) if origin == "run" else given
    algorithm, own_model = entry.algorithm, lookup(given, "policy.model.type") is not None
    discrete = dataset._log.columns["action"].dtype.kind != "f"
    _require_fit(given["policy"]["type"], entry, dataset, discrete)
    checks.check_seed(given)
    offline = merged(checks.offline_equivalents(overrides if origin == "run" else given), given.get("offline") or {})
    if origin != "run":
        as_logged = own_model or not entry.exact
        layout = (
            "as_logged"
            if as_logged
            else models.obs_layout(dataset, settings_of(given), algorithm._takes_images and discrete)
        )
        offline = merged({"normalize_obs": True, "obs_layout": layout}, algorithm._offline_defaults, offline)
    settings = settings_of({"offline": offline})
    if settings.reward_range is not None and (span := float(np.ptp(dataset.episode_returns))):
        offline = {**offline, "reward_scale": settings.reward_range / span}
    scaled = dataset.scale_rewards(float(offline.get("reward_scale", 1)), settings.reward_shift)
    log = _log_info(scaled, _obs_shape(dataset, settings))

    ours = merged(algorithm._needs(log), _defaults(entry, log) if origin == "ours" and entry.exact else {})
    stock = _compiled({"policy": {}}, entry)
    accepted = models.model_arguments(merged(stock.policy, ours, given["policy"]), entry)
    if accepted is not None:
        ours["model"] = {name: value for name, value in ours["model"].items() if name in accepted}
    known = {**dict.fromkeys(f"policy.model.{name}" for name in accepted or ()), **_known_settings(entry, log)}
    # dizoo's configs and users' own policies have settings that no default declares, so those are not held to the list.
    strict = {"policy": given["policy"] if origin == "ours" and entry.exact else overrides.get("policy", {})}
    checks.check_names(strict, known, entry, accepted)
    if origin != "run":
        checks.check_near_misses(given, known)
    if not own_model:
        models.check_shapes(given["policy"], log)
    cfg = _compiled(
        merged({"policy": ours}, given, {"offline": offline, "policy": {"multi_gpu": False, "type": entry.name}}), entry
    )
    algorithm._check(cfg.policy)
    return cfg


def _log_info(dataset: OfflineDataset, obs_shape: list[int]) -> LogInfo:
    high = action_range(dataset)[1]
    discrete = high.dtype.kind != "f"
    return LogInfo(
        obs_shape=math.prod(obs_shape) if len(obs_shape) < 2 else obs_shape,
        action_shape=(high + 1).tolist() if discrete else high.size,
        discrete=discrete,
        returns=dataset.episode_returns,
        longest_episode=int(dataset.episode_lengths.max()),
    )


def _defaults(entry: Entry, log: LogInfo) -> Config:
    settings = entry.algorithm.settings.items()
    return merged(
        *(nested(name, each.default(log) if callable(each.default) else each.default) for name, each in settings)
    )


def _known_settings(entry: Entry, log: LogInfo) -> Mapping[str, Any]:
    """Return every dotted name that the policy takes, with its default; the algorithm's own come first."""
    ours = merged(_defaults(entry, log), entry.algorithm._needs(log))
    known = {**flatten({"policy": ours}), **flatten({"policy": merged(_compiled({"policy": {}}, entry).policy, ours)})}
    unlisted = [*checks.UNLISTED]
    if "policy.learn.discount_factor" not in known:  # a policy with no discount of its own has one for estimates
        unlisted.append("policy.discount_factor")
    return {**known, **{name: None for name in unlisted if name not in known}}


def _require_fit(name: str, entry: Entry, dataset: OfflineDataset, discrete: bool) -> None:
    kind, spec = "discrete" if discrete else "continuous", entry.algorithm.batch_spec
    if entry.algorithm.actions not in (kind, "both"):
        fitting = [each for each, algorithm in named_algorithms().items() if algorithm.actions in (kind, "both")]
        raise SettingError(
            f"The data has {kind} actions, which {name} cannot learn. These can: {', '.join(fitting)}. "
            "If the actions' stored type misleads, pass --discrete or --continuous."
        )
    if missing := [column for column in spec.columns if column not in dataset._log.columns]:
        raise SettingError(f"{name} needs batches with {', '.join(missing)}, which this log does not have.")


def _compiled(cfg: Config, entry: Entry) -> EasyDict:
    try:
        return compile_config(EasyDict(cfg), policy=entry.policy_class, seed=seed_of(cfg), save_cfg=False)
    except (RuntimeError, AttributeError, AssertionError) as error:
        raise SettingError(f"DI-engine cannot compile the config: {error}") from None


def _obs_shape(dataset: OfflineDataset, settings: Settings) -> list[int]:
    stacked = dataset.stack_frames(settings.frame_stack)
    unfitted = settings.model_copy(update={"normalize_obs": False, "scale_actions": False})
    seen = Scaler.fit(stacked, unfitted).observations(stacked[[0]]["obs"])
    return [] if isinstance(seen, dict | tuple) else list(seen.shape[1:])
