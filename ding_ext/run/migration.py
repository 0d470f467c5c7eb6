"""Turns what earlier releases stored into today's formats. Nothing else knows an older format.

A new format is one more step in CHECKPOINT_STEPS or CONFIG_STEPS. Each step changes its argument in place.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from ding_ext.config.files import read_yaml
from ding_ext.run import layout
from ding_ext.settings import lookup
from ding_ext.spec.features import Time
from ding_ext.spec.spec import from_json

Stored = dict[str, Any]
Steps = dict[int, list[Callable[[Stored], object]]]


def library_of(module: str) -> str:
    """Return where a policy class comes from: "ding", "ding_ext", or the user's own module, for them to import."""
    package = module.partition(".")[0]
    return package if package in ("ding", "ding_ext") else module


def upgraded(ours: Stored) -> Stored:
    """Return our part of a checkpoint in today's format, changing it in place."""
    for module in _modules(ours):
        _apply(CONFIG_STEPS, ours["version"], module["config"])
    _apply(CHECKPOINT_STEPS, ours["version"], ours)
    for module in _modules(ours):
        if added := _add_settings(module["config"]):  # as changes, which outrank the new defaults of a resuming script
            algorithm = module["state"]["objects"].setdefault("_algorithm", {})
            algorithm["_changed_settings"] = {**added, **algorithm.get("_changed_settings", {})}
    return ours


def stored_config(run: Path) -> Stored:
    """Return the config in a run's folder, in today's format."""
    cfg = _apply(CONFIG_STEPS, layout.described(run).version, read_yaml(run / layout.CONFIG))
    _add_settings(cfg)
    return cfg


def _apply(table: Steps, version: int, stored: Stored) -> Stored:
    for start, steps in table.items():
        for step in steps if start >= version else ():
            step(stored)
    return stored


def _modules(ours: Stored) -> list[Stored]:
    return list(ours["modules"].values()) if ours.get("modules") else [ours]


def _source_states(ours: Stored) -> Iterator[Stored]:
    """Yield the state of every source of every fetcher, those in a mix too."""
    for learner in lookup(ours, "progress.learners", default=[]):
        for name, state in learner["middleware"].items():
            for source in state.values() if name.startswith("fetcher.") else ():
                yield from source.get("sources", [source])


# Configs


def without_our_paths(cfg: Stored) -> Stored:
    """Configs of the first release name modules of ours that have moved. Importing ding_ext is all that it takes."""
    for section in (lookup(cfg, "policy"), lookup(cfg, "policy.model")):
        if isinstance(section, dict) and isinstance(names := section.get("import_names"), list):
            section["import_names"] = [name for name in names if not str(name).startswith("ding_ext.policy")]
    return cfg


def _policy_sections(cfg: Stored) -> list[Stored]:
    """A script's config may have a `policy` for each module, or none at all."""
    modules = cfg.get("modules")
    sections = [lookup(each, "policy") for each in (cfg, *(modules.values() if isinstance(modules, dict) else ()))]
    return [section for section in sections if isinstance(section, dict)]


def _add_empty_schema(cfg: Stored) -> None:
    for policy in _policy_sections(cfg):
        policy.setdefault("schema", None)


def _add_first_release_settings(cfg: Stored) -> None:
    """Write down what the first release did, where a newer setting has another default.

    Its runs have a schema of None, also after the second release has resumed them.
    """
    if isinstance(cfg.get("offline"), dict) and not lookup(cfg, "policy.schema"):
        cfg["offline"].setdefault("split_stretches", False)
    for policy in _policy_sections(cfg):
        learn = policy.get("learn")
        if policy.get("schema", "") is not None or not isinstance(learn, dict):
            continue
        if policy.get("type") == "td3_bc":
            learn.setdefault("target_update_freq", 1)
            learn.setdefault("grad_clip", 1.0)
        if policy.get("type") == "bcq" and isinstance(size := lookup(policy, "model.action_shape"), int):
            learn.setdefault("kl_weight", _summed_kl_weight(latents=2 * size))


def _keep_the_deep_critic(cfg: Stored) -> None:
    """On a bandit log, discrete IQL had the critic that it has on any other."""
    for policy in _policy_sections(cfg):
        model = policy.get("model")
        if policy.get("type") == "discrete_iql" and isinstance(model, dict) and isinstance(policy.get("learn"), dict):
            policy["learn"].setdefault("shrinkage", 0.0)
            if model.get("type", "discrete_iql") == "discrete_iql":
                model.update({"layer_norm": True, "time_knots": 0, **model})


def _keep_dates_as_categories(cfg: Stored) -> None:
    """A column of dates was a category, and would now be read as a time."""
    stored = lookup(cfg, "policy.schema")
    texts = [feature for feature in from_json(stored).features if feature.is_text] if stored else []
    if dates := [feature.name for feature in texts if Time.claims(pa.array(feature.categories))]:
        cfg["offline"]["columns"] = {**(cfg["offline"].get("columns") or {}), "category": dates}


def _keep_reading_literally(cfg: Stored) -> None:
    """Usual names and flags were taken at their word, and nothing was inferred about how episodes end."""
    if isinstance(cfg.get("offline"), dict):
        cfg["offline"].setdefault("literal", True)


def _keep_playing_as_logged(cfg: Stored) -> None:
    """Actions went to the run's environment as they were."""
    if lookup(cfg, "offline.env", "offline.online_env", "offline.online_steps"):
        cfg["offline"].setdefault("env_actions", "as_logged")


def _keep_fading_online(cfg: Stored) -> None:
    """Every algorithm's behaviour regularisation faded to a tenth."""
    if lookup(cfg, "offline.online_steps"):
        cfg["offline"].setdefault("online_pull", 0.1)


#: The settings that an algorithm has gained, each with the value at which a run that lacks it learned.
_ADDED_SETTINGS: dict[str, Stored] = {"iql": {"advantage_scale": 1.0}, "fql": {"q_agg": "min"}}


def _add_settings(cfg: Stored) -> Stored:
    """Return those that were lacking, by their names under `policy`."""
    added = {}
    for policy in _policy_sections(cfg):
        if isinstance(learn := policy.get("learn"), dict):
            lacking = {
                key: value
                for key, value in _ADDED_SETTINGS.get(str(policy.get("type")), {}).items()
                if key not in learn
            }
            learn.update(lacking)
            added.update({f"learn.{key}": value for key, value in lacking.items()})
    return added


def _summed_kl_weight(latents: int) -> float:
    """The first release weighed BCQ's KL by 0.5 and added it up over the latents. Today's weight is of their mean."""
    return 0.5 * latents


# Checkpoints, from format 1

#: Format 1 numbered the middleware, and keyed its fingerprint by phrases.
_KINDS = ("fetcher", "trainer", "evaluator", "checkpointer")
_PHRASES = {"the training data's ": "training_data.", "the held-out data's ": "held_out.", "the modules": "module_ids"}


def _shorten_policy_class(ours: Stored) -> None:
    for module in _modules(ours):
        path, name = module["policy_class"]
        module["policy_class"] = [library_of(path), name.rpartition(".")[2]]


def _name_progress_keys(ours: Stored) -> None:
    if (progress := ours.get("progress")) is None:
        return
    progress["fingerprint"] = _renamed(progress.pop("facts"), _PHRASES)
    for learner in progress["learners"]:
        parts = learner.pop("parts")
        learner["middleware"] = {f"{_KINDS[int(name[0])]}{name[1:]}": state for name, state in parts.items()}


def _reset_refused_settings(ours: Stored) -> None:
    """The first release checked no bounds. No action depends on a learning setting, so the policy still opens."""
    from ding_ext.algorithms.registry import algorithm_class_for  # it imports DI-engine, which a config does not need

    for module in _modules(ours):
        policy = module["config"]["policy"]
        settings = algorithm_class_for(policy).settings
        for name, value in lookup(policy, "learn", default={}).items():
            setting = settings.get(f"learn.{name}")
            if setting is not None and not setting.accepts(value) and not callable(setting.default):
                policy["learn"][name] = setting.default


# Checkpoints, from format 2


def _add_missing_keys(ours: Stored) -> None:
    if "eval_value" in ours:
        ours.setdefault("eval_metric", None)
    for source in _source_states(ours):
        if "last" in source:  # an iterator's
            source.setdefault("used", 0)
    for owner in (*_modules(ours), *_source_states(ours)):
        if owner.get("scaler") is not None:
            owner["scaler"] = {"schema": None, "chunk": None, "pictures": {}, "obs_compressed": {}, **owner["scaler"]}
            scale = owner["scaler"]["action_scale"]
            owner["scaler"]["action_bounds"] = scale and (scale[0] - scale[1], scale[0] + scale[1])


def _rename_algorithm_state(ours: Stored) -> None:
    for module in _modules(ours):
        state = module["state"]
        policy = state["objects"].get("", {})
        algorithm = state["objects"].setdefault("_algorithm", {})
        algorithm.pop("_in_training", None)
        if {"latent_dim", "lmbda"} <= policy.keys():  # BCQ
            summed = not algorithm.pop("_began_with_mean", False) and policy["_forward_learn_cnt"] > 0
            algorithm.setdefault("default_kl_weight", _summed_kl_weight(policy["latent_dim"] if summed else 1))
        learn = lookup(module, "config.policy.learn", default={})
        if {"expectile", "actor_decay_steps"} <= learn.keys() and "_target_critic" in state["objects"]:  # IQL
            policy.pop("_gamma", None)
            moved = {"_target_critic._model._model": "_algorithm.target_critic"}
            state["weights"] = _renamed(state["weights"], moved)
            state["objects"]["_algorithm.optimizer"] = state["objects"].pop("_optimizer")


def _renamed(stored: Stored, prefixes: dict[str, str]) -> Stored:
    def key(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)

    return {key(name): value for name, value in stored.items()}


#: What turns a config of format n into n + 1. A run's folder and its checkpoints count their formats alike.
CONFIG_STEPS: Steps = {
    1: [without_our_paths, _add_empty_schema],
    2: [
        _add_first_release_settings,
        _keep_dates_as_categories,
        _keep_reading_literally,
        _keep_playing_as_logged,
        _keep_fading_online,
        _keep_the_deep_critic,
    ],
}
#: What turns the rest of a checkpoint of format n into n + 1.
CHECKPOINT_STEPS: Steps = {
    1: [_shorten_policy_class, _name_progress_keys, _reset_refused_settings],
    2: [_add_missing_keys, _rename_algorithm_state],
}
