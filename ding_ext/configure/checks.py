"""Refuses settings that are misspelled, of the wrong type, at odds with the log, or that nothing would read."""

import difflib
from collections.abc import Mapping
from typing import Any

from ding_ext.algorithms.registry import Entry
from ding_ext.config.files import Config
from ding_ext.config.plain import flatten
from ding_ext.errors import SettingError, suggestion, warn
from ding_ext.settings import lookup, seed_of

#: Settings that are read, although no policy lists them among its defaults.
UNLISTED = (
    "policy.batch_size",
    "policy.nstep",
    "policy.import_names",
    "policy.collect.data_path",
    "policy.collect.data_type",
    "policy.model.type",
    "policy.model.import_names",
)
#: DI-engine's names for what its own learner and evaluator do, and ours.
_EQUIVALENTS = {
    "policy.eval.evaluator.eval_freq": "eval_every",
    "policy.eval.evaluator.n_episode": "eval_episodes",
    "policy.learn.learner.hook.log_show_after_iter": "log_every",
    "policy.learn.learner.hook.save_ckpt_after_iter": "checkpoint_every",
    "policy.learn.learner.train_iterations": "steps",
}
#: DI-engine's configs write "never" as a number this large.
_NEVER = 10**9
#: Those that steer its collectors, buffers and learner loop, none of which runs here.
_ONLINE = (
    *(f"policy.{name}" for name in ("collect.", "other.", "eval.", "random_collect_size")),
    *(f"policy.learn.{name}" for name in ("learner.", "update_per_collect", "resume_training")),
)


def offline_equivalents(given: Config) -> Config:
    """Return the settings under `offline` that the config asks for by DI-engine's names."""
    refuse_loading(given)
    found = {ours: lookup(given, theirs) for theirs, ours in _EQUIVALENTS.items()}
    return {name: value for name, value in found.items() if isinstance(value, int | float) and 0 < value < _NEVER}


def refuse_loading(cfg: Mapping[str, Any]) -> None:
    if lookup(cfg, name := "policy.learn.learner.hook.load_ckpt_before_run"):
        raise SettingError(
            f"{name} is for DI-engine's own learner. To go on with a run, set offline.resume (--resume). "
            "To start from its weights, set offline.init_from (--init-from), or call load_policy(run, policy=policy)."
        )


def check_seed(cfg: Config) -> None:
    if seed_of(cfg) >= 2**32:
        raise SettingError(f"seed must be below 2**32, not {seed_of(cfg)}.")


def check_names(settings: Config, known: Config, entry: Entry, model_arguments: list[str] | None) -> None:
    """Check the names, and the types of those settings that the algorithm does not check itself."""
    for name, value in flatten(settings).items():
        if name.startswith("policy.model.") and name not in UNLISTED:
            argument = name.split(".")[2]  # the policy itself may read a section of the model's settings
            in_section = any(each.startswith(f"policy.model.{argument}.") for each in known)
            is_stock = name in known and name.removeprefix("policy.") not in entry.algorithm.settings
            unknown = not (model_arguments is None or argument in model_arguments or in_section or is_stock)
        else:
            unknown = name not in known
        if unknown:
            usable = [each for each in known if each != name]
            hint = suggestion(name, [each for each in usable if each.endswith(name[name.rindex(".") :])])
            raise SettingError(f"There is no setting {name}.{hint or suggestion(name, usable)}")
        if name.startswith(_ONLINE) and name not in (*UNLISTED, *_EQUIVALENTS) and value != known.get(name):
            warn(f"{name} is for DI-engine's online pipeline, and has no effect here.")
        if name.removeprefix("policy.") not in entry.algorithm.settings:
            _check_type(name, value, known.get(name))


def _check_type(name: str, value: Any, default: Any) -> None:
    if "_shape" in name or "_dim" in name or (value is None and name.endswith(("decay", "_mean", "_std"))):
        return
    kinds = ((bool, "true or false"), (int | float, "a number"), (list, "a list"))
    kind, wanted = next(((kind, wanted) for kind, wanted in kinds if isinstance(default, kind)), (object, ""))
    if not isinstance(value, kind):
        raise SettingError(f"{name} must be {wanted}, not {value!r}.")


def check_near_misses(given: Config, known: Config) -> None:
    for name in flatten({"policy": given["policy"]}).keys() - known.keys():
        section, _, last = name.rpartition(".")
        siblings = [each.rpartition(".")[2] for each in known if each.rpartition(".")[0] == section]
        near = difflib.get_close_matches(last, siblings, n=1, cutoff=0.88)
        if near and lookup(given, f"{section}.{near[0]}") is None:
            raise SettingError(f"There is no setting {name}. Did you mean {section}.{near[0]}?")
