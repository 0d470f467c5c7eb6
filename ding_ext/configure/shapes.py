"""Fits a model to a log: the kind of action, the data's shapes, and what DI-engine's models take."""

import inspect
import math
from dataclasses import replace
from functools import cache
from itertools import compress
from types import SimpleNamespace
from typing import Any

import numpy as np
from ding.utils import MODEL_REGISTRY, import_module
from easydict import EasyDict

from ding_ext.algorithms.adapter import builder_of
from ding_ext.algorithms.registry import Entry, learns_mixed, named_algorithms
from ding_ext.algorithms.settings import LogInfo, check_values
from ding_ext.data.dataset.fitting import mask_column
from ding_ext.data.dataset.offline import OfflineDataset, weighted_moments
from ding_ext.data.dataset.scaling import action_range, fit_processor
from ding_ext.data.dataset.variety import unexplained_share
from ding_ext.errors import SettingError, suggestion
from ding_ext.protocols import Config
from ding_ext.settings import Settings, lookup
from ding_ext.spec import images
from ding_ext.spec.actions import MixedActions
from ding_ext.spec.labels import listed
from ding_ext.tree import leaves

#: DI-engine's convolutional encoder needs images at least this large.
_SMALLEST_IMAGE = 36


def require_fit(name: str, entry: Entry, dataset: OfflineDataset, discrete: bool) -> None:
    kind, spec = "discrete" if discrete else "continuous", entry.algorithm.batch_spec
    space, known = dataset.log.spec.action, named_algorithms()
    if space.is_mixed and not (learns_mixed(entry.algorithm) and entry.exact):
        raise SettingError(
            f"The action has parts with labels ({listed([*compress(space.parts, space.labels)])}), which {name} cannot "
            f"learn. These can: {', '.join(each for each in known if learns_mixed(known[each]))}."
        )
    if entry.algorithm.actions not in (kind, "both"):
        fitting = [each for each, algorithm in known.items() if algorithm.actions in (kind, "both")]
        raise SettingError(
            f"The data has {kind} actions, which {name} cannot learn. These can: {', '.join(fitting)}. "
            "If the actions' stored type misleads, pass --discrete or --continuous."
        )
    builder_of(entry.algorithm).require_rewards(dataset.log.spec, name)
    if missing := [column for column in spec.columns if column not in dataset.log.columns]:
        raise SettingError(f"{name} needs batches with {', '.join(missing)}, which this log does not have.")


def log_info(dataset: OfflineDataset, settings: Settings | None = None) -> LogInfo:
    """With no `settings`, the observations are not looked at."""
    obs_shape, pictures = ([], []) if settings is None else _seen(dataset, settings)
    chunk = settings and settings.action_chunk
    high, rewards = action_range(dataset)[1], dataset.log.rewards
    discrete, mask = high.dtype.kind != "f", mask_column(dataset.log)
    mixed = MixedActions(dataset.log.spec.action) if dataset.log.spec.action.is_mixed else None
    if chunk and (discrete or mixed):
        kind = "mixed" if mixed else "discrete"
        raise SettingError(f"offline.action_chunk is for continuous actions, and the log's are {kind}.")
    count = len(dataset.log.spec.action.choices) or (mask.shape[1] if mask is not None else (high + 1).tolist())
    unusual = int(np.count_nonzero(rewards != np.median(rewards)))
    moments = None
    if settings is not None and not any(name.startswith("reward_") for name in settings.model_fields_set):
        usual = dataset.log.spec.objective.without_outliers(rewards).astype(np.float64)
        moments = weighted_moments(usual, dataset.log.weights)
    tells_apart = unusual or np.ptp(dataset.log.sizes)  # or else all episodes earn the same
    return LogInfo(
        reward_moments=moments,
        obs_shape=math.prod(obs_shape) if len(obs_shape) < 2 else obs_shape,
        action_shape=mixed.width if mixed else count if discrete else high.size * (chunk or 1),
        label_counts=mixed.label_counts if mixed else (),
        images=pictures,
        discrete=discrete,
        returns=dataset.episode_returns,
        unexplained_share=cache(lambda: 1.0 if settings is None else unexplained_share(dataset)),
        longest_episode=int(dataset.episode_lengths.max()),
        reward_delay=len(rewards) / (max(unusual, len(dataset.log.sizes)) if tells_apart else 1),
        bandit=bool(dataset.episode_lengths.max() == 1 and dataset.episode_terminated.all()),
        timed=dataset.episode_times is not None,
    )


def model_arguments(policy_cfg: Config, entry: Entry) -> list[str] | None:
    """Return the names that the model's constructor takes; None if it takes any."""
    if (model := builder_of(entry.algorithm).model_class(policy_cfg)) is None:
        name, modules = policy_cfg["model"].get("type"), policy_cfg["model"].get("import_names", [])
        try:
            if name is None:
                model_type = getattr(entry.policy_class, "_model_type", None)
                name, modules = entry.policy_class.default_model(
                    SimpleNamespace(_cfg=EasyDict(policy_cfg), _model_type=model_type)
                )
            import_module(modules)
        except (NotImplementedError, ImportError) as error:
            raise SettingError(f"Name a model by policy.model.type and policy.model.import_names. {error}") from None
        if name not in MODEL_REGISTRY:
            raise SettingError(f"There is no model {name!r}.{suggestion(name, MODEL_REGISTRY)}")
        model = MODEL_REGISTRY.get(name)
    parameters = inspect.signature(model).parameters.values()
    open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters) and not model.__module__.startswith("ding.")
    of_encoder = builder_of(entry.algorithm).encoder_settings(policy_cfg)
    return None if open_ended else [*(each.name for each in parameters), *of_encoder]


def obs_layout(dataset: OfflineDataset, settings: Settings, takes_images: bool, takes_pictures: bool) -> str:
    """DI-engine's models take one vector, or one image with its channels first. Other pictures get our encoder."""
    obs = dataset.log.columns["obs"]
    has_pictures = any(images.is_picture(each.shape[1:], each.dtype) for each in leaves(obs).values())
    shape = () if isinstance(obs, dict | tuple) else obs.shape[1:]
    if takes_images and len(shape) in (2, 3) and sorted(shape)[-2] >= _SMALLEST_IMAGE:
        return "channels_first"
    if takes_pictures and has_pictures:
        return "state_and_images"
    return "as_logged" if len(shape) == 1 and settings.frame_stack == 1 else "flat"


def _seen(dataset: OfflineDataset, settings: Settings) -> tuple[list[int], list[Any]]:
    """The shape of what the policy sees, but for its pictures; and theirs."""
    one_episode = replace(dataset, episode_numbers=dataset.episode_numbers[dataset.episode_lengths > 0][:1])
    stacked = one_episode.stack_frames(settings.frame_stack).with_view(history=settings.history)
    processor = fit_processor(stacked, settings.model_copy(update={"normalize_obs": False, "scale_actions": False}))
    row = stacked[[0]]
    seen = processor(row["obs"], history=row.get("history"))
    if settings.obs_layout != "state_and_images":
        return [] if isinstance(seen, dict | tuple) else list(seen.shape[1:]), []
    if not processor.pictures:
        raise SettingError("offline.obs_layout is state_and_images, and no part of an observation is a picture.")
    names = [name.removeprefix("obs/") for name in processor.pictures]
    shapes = [[name, list(seen[f"image_{index}"].shape[1:])] for index, name in enumerate(names)]
    return [seen["state"].shape[1] if "state" in seen else 0], shapes


def check_stock_model(policy_cfg: Config, entry: Entry, log: LogInfo) -> None:
    check_values(entry.algorithm.settings, policy_cfg, of_model=True)
    found = dict.fromkeys(("obs_shape", "state_dim"), builder_of(entry.algorithm).obs_shape(log))
    for name, shape in {**found, "action_shape": log.action_shape, "act_dim": log.action_shape}.items():
        value, needed = np.reshape(lookup(policy_cfg, f"model.{name}", default=shape), -1), np.reshape(shape, -1)
        spare_actions = log.discrete and name not in found and value.shape == needed.shape and (value >= needed).all()
        if value.tolist() != needed.tolist() and not spare_actions:
            raise SettingError(f"policy.model.{name} is {value.tolist()}, but the data needs {needed.tolist()}.")
    if lookup(policy_cfg, "continuous", "model.continuous", default=not log.discrete) == log.discrete:
        raise SettingError(f"The config's `continuous` does not fit the data, where it is {not log.discrete}.")
