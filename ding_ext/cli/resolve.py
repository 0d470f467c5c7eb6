"""Completes the user's settings into a compiled DI-engine config, and refuses those that would be ignored."""

from __future__ import annotations

import difflib
import inspect
from types import SimpleNamespace
from typing import Any

import numpy as np
from ding.config import compile_config
from ding.model.template.decision_transformer import DecisionTransformer
from ding.policy import DTPolicy
from ding.utils import MODEL_REGISTRY, import_module
from easydict import EasyDict

from ding_ext.cli.config_file import Config
from ding_ext.cli.request import Origin
from ding_ext.data.dataset import OfflineDataset
from ding_ext.data.scaling import Scaler
from ding_ext.errors import SettingError, suggestion
from ding_ext.policy.catalogue import ALGORITHMS, Algorithm, Task, require_fit
from ding_ext.run.config import decode, flatten
from ding_ext.settings import Settings, lookup, merged, seed_of, settings_of

#: Settings that are read, although no policy lists them among its defaults.
_UNLISTED = (
    "policy.batch_size",
    "policy.nstep",
    "policy.import_names",
    "policy.collect.data_path",
    "policy.collect.data_type",
    "policy.model.type",
    "policy.model.import_names",
)
#: DI-engine's convolutional encoder needs images at least this large.
_SMALLEST_IMAGE = 36


def resolve(
    given: Config, origin: Origin, overrides: Config, algorithm: Algorithm, dataset: OfflineDataset
) -> EasyDict:
    given = decode(given) if origin == "run" else given
    kind, own_model = given["policy"]["type"], lookup(given, "policy.model.type") is not None
    discrete = dataset._log.columns["action"].dtype.kind != "f"
    require_fit(kind, algorithm, discrete)
    as_logged = own_model or kind not in ALGORITHMS
    layout = "as_logged" if as_logged else _layout(dataset, settings_of(given), algorithm.images and discrete)
    offline = merged(
        {} if origin == "run" else {"normalize_obs": True, "obs_layout": layout}, given.get("offline") or {}
    )
    settings = settings_of({"offline": offline})
    if settings.reward_range is not None and (spread := float(np.ptp(dataset.episode_returns))):
        offline = {**offline, "reward_scale": settings.reward_range / spread}
    scaled = dataset.scale_rewards(float(offline.get("reward_scale", 1)), settings.reward_shift)
    task = Task.of(scaled, _obs_shape(dataset, settings))

    ours = merged(algorithm.needs(task), algorithm.defaults(task) if origin == "ours" else {})
    stock = _compiled({"policy": {}}, algorithm)
    accepted = _model_arguments(merged(stock.policy, ours, given["policy"]), algorithm)
    if accepted is not None:
        ours["model"] = {name: value for name, value in ours["model"].items() if name in accepted}
    known = flatten(merged(stock, {"policy": merged(algorithm.defaults(task), algorithm.needs(task))}))
    known = {**dict.fromkeys([*_UNLISTED, *(f"policy.model.{name}" for name in accepted or ())]), **known}
    if "policy.learn.discount_factor" not in known:  # a policy with no discount of its own has one for estimates
        known.setdefault("policy.discount_factor", None)
    # dizoo's configs and users' own policies have settings that no default declares, so those are not held to the list.
    strict = origin == "ours" and kind in ALGORITHMS
    _check({"policy": given["policy"] if strict else overrides.get("policy", {})}, known, accepted is None)
    if origin != "run":
        _check_near_misses(given, known)
    if not own_model:
        _check_shapes(given["policy"], task)
    return _compiled(merged({"policy": ours}, given, {"offline": offline, "policy": {"multi_gpu": False}}), algorithm)


def _compiled(cfg: Config, algorithm: Algorithm) -> EasyDict:
    try:
        return compile_config(EasyDict(cfg), policy=algorithm.policy, seed=seed_of(cfg), save_cfg=False)
    except (RuntimeError, AttributeError, AssertionError) as error:
        raise SettingError(f"DI-engine cannot compile the config: {error}") from None


def _layout(dataset: OfflineDataset, settings: Settings, takes_images: bool) -> str:
    """DI-engine's models take one vector, or one image with its channels first."""
    obs = dataset._log.columns["obs"]
    if isinstance(obs, dict | tuple):
        return "flat"
    shape = obs.shape[1:]
    if takes_images and len(shape) in (2, 3) and sorted(shape)[-2] >= _SMALLEST_IMAGE:
        return "channels_first"
    return "as_logged" if len(shape) == 1 and settings.frame_stack == 1 else "flat"


def _obs_shape(dataset: OfflineDataset, settings: Settings) -> list[int]:
    stacked = dataset.stack_frames(settings.frame_stack)
    unfitted = settings.model_copy(update={"normalize_obs": False, "scale_actions": False})
    seen = Scaler.fit(stacked, unfitted).observations(stacked[[0]]["obs"])
    return [] if isinstance(seen, dict | tuple) else list(seen.shape[1:])


def _model_arguments(policy_cfg: Config, algorithm: Algorithm) -> list[str] | None:
    """The names that the model's constructor takes; None if it takes any."""
    model: Any = DecisionTransformer
    if "type" in policy_cfg["model"] or not issubclass(algorithm.policy, DTPolicy):
        name, modules = policy_cfg["model"].get("type"), policy_cfg["model"].get("import_names", [])
        try:
            if name is None:
                name, modules = algorithm.policy.default_model(SimpleNamespace(_cfg=EasyDict(policy_cfg)))  # type: ignore[attr-defined]
            import_module(modules)
        except (NotImplementedError, ImportError) as error:
            raise SettingError(f"Name a model by policy.model.type and policy.model.import_names. {error}") from None
        if name not in MODEL_REGISTRY:
            raise SettingError(f"There is no model {name!r}.{suggestion(name, MODEL_REGISTRY)}")
        model = MODEL_REGISTRY.get(name)
    parameters = inspect.signature(model).parameters.values()
    open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters) and not model.__module__.startswith("ding.")
    return None if open_ended else [each.name for each in parameters]


def _check(settings: Config, known: Config, any_model_argument: bool) -> None:
    for name, value in flatten(settings).items():
        if name not in known and not (any_model_argument and name.startswith("policy.model.")):
            hint = suggestion(name, [each for each in known if each.endswith(name[name.rindex(".") :])])
            raise SettingError(f"There is no setting {name}.{hint or suggestion(name, known)}")
        default = known.get(name)
        for kind, wanted in ((bool, "true or false"), (int | float, "a number"), (list, "a list")):
            if isinstance(default, kind) and "_shape" not in name and "_dim" not in name:
                if not isinstance(value, kind) and not (value is None and name.endswith(("decay", "_mean", "_std"))):
                    raise SettingError(f"{name} must be {wanted}, not {value!r}.")
                break


def _check_near_misses(given: Config, known: Config) -> None:
    for name in flatten({"policy": given["policy"]}).keys() - known.keys():
        section, _, last = name.rpartition(".")
        siblings = [each.rpartition(".")[2] for each in known if each.rpartition(".")[0] == section]
        near = difflib.get_close_matches(last, siblings, n=1, cutoff=0.88)
        if near and lookup(given, f"{section}.{near[0]}") is None:
            raise SettingError(f"There is no setting {name}. Did you mean {section}.{near[0]}?")


def _check_shapes(policy_cfg: Config, task: Task) -> None:
    found = {"obs_shape": task.obs_shape, "state_dim": task.obs_shape}
    for name, shape in {**found, "action_shape": task.action_shape, "act_dim": task.action_shape}.items():
        value, needed = np.reshape(lookup(policy_cfg, f"model.{name}", default=shape), -1), np.reshape(shape, -1)
        spare_actions = task.discrete and name not in found and value.shape == needed.shape and (value >= needed).all()
        if value.tolist() != needed.tolist() and not spare_actions:
            raise SettingError(f"policy.model.{name} is {value.tolist()}, but the data needs {needed.tolist()}.")
    if lookup(policy_cfg, "continuous", "model.continuous", default=not task.discrete) == task.discrete:
        raise SettingError(f"The config's `continuous` does not fit the data, where it is {not task.discrete}.")
