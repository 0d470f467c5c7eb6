"""Gives a config its spec: a new one from the log, or that of the run which it resumes or starts from."""

from pathlib import Path
from typing import Any

from ding_ext.algorithms.adapter import builder_of
from ding_ext.algorithms.registry import Entry, learns_mixed
from ding_ext.config.files import Config, Origin, undotted
from ding_ext.config.plain import decode, flatten
from ding_ext.data.dataset import fitting
from ding_ext.data.episodes.log import Log
from ding_ext.errors import SettingError, warn
from ding_ext.run import layout
from ding_ext.run.migration import stored_config
from ding_ext.settings import Processing, lookup, merged, settings_of, source_of
from ding_ext.spec.spec import Spec, from_json

#: The weights depend on these.
_OF_WEIGHTS = [name for name in Processing.model_fields if name != "reward_range"]
_OF_REWARDS = [name for name in Processing.model_fields if name.startswith("reward_")]


def started_as(given: Config) -> Config | None:
    """Return the policy's settings in the run that is being resumed."""
    run = Path(str(given.get("exp_name"))).expanduser()
    if not lookup(given, "offline.resume") or not (run / layout.CONFIG).is_file():
        return None
    return _stored_config(run).get("policy") or {}


def _stored_config(run: Path) -> Config:
    """Without `import_names`: a module is imported only if the user names it."""
    return undotted(
        {name: value for name, value in flatten(stored_config(run)).items() if not name.endswith("import_names")}
    )


def with_source(given: Config, log: Log) -> Config:
    """Add the model, the scaling and the spec of the run that `offline.init_from` names."""
    run = source_of(given["offline"]["init_from"])[0]
    source = decode(_stored_config(run))
    if (kind := lookup(source, "policy.type")) != given["policy"]["type"]:
        raise SettingError(f"{run} is a run of {kind}, so its weights do not fit {given['policy']['type']}.")
    scaling = {name: value for name, value in (source.get("offline") or {}).items() if name in _OF_WEIGHTS}
    for name in Processing.model_fields:
        if name in given["offline"] and given["offline"][name] != scaling.get(name):
            raise SettingError(f"offline.{name} belongs to the weights of {run}, and cannot change with init_from.")
    stored = lookup(source, "policy.schema")
    spec = stored and fitting.with_limit_prices(from_json(stored), log, settings_of(given).limit_price)
    stored = spec and _for_new_rewards(spec, log).to_json()
    shared = {name: source["policy"][name] for name in ("model", "rtg_scale") if name in source["policy"]}
    inherited = {"policy": {**shared, "schema": stored}, "offline": {"scale_actions": None, **scaling}}
    return merged(inherited, given)


def _for_new_rewards(spec: Spec, log: Log) -> Spec:
    """The scale stays, as the critic has learned in it."""
    if spec.objective.shift and len(log.terminal_rows) and not spec.objective.bandit:
        warn("This log has terminal states and the last had none, so rewards are no longer centred.")
        spec = spec.with_objective(shift=0.0)
    is_scaled = spec.objective.scale != 1 or spec.objective.outliers
    return fitting.with_reward_outliers(spec, log) if is_scaled else spec


def fitted(given: Config, origin: Origin, entry: Entry, log: Log) -> Spec:
    """A model that the user has sized, or written, gets the log's own numbers wherever it can take them."""
    algorithm, offline = entry.algorithm, given.get("offline") or {}
    ours = origin == "ours" and entry.exact
    own_model = lookup(given, "policy.model.type") is not None or not entry.exact
    sized = lookup(given, "policy.model.obs_shape", "policy.model.state_dim") is not None
    spec = fitting.with_features(log, find_levels=not own_model and not sized)
    takes = "continuous" if lookup(given, "policy.continuous", "policy.model.continuous") else algorithm.actions
    takes = takes if ours or takes != "both" else "continuous"
    heads: Any = lookup(given, "policy.model.action_shape", "policy.model.act_dim", default=own_model or None)
    mixes = ours and learns_mixed(algorithm) and heads is None and not offline.get("action_chunk")
    spec = fitting.with_actions(spec, log, takes, mixes, offline.get("discrete"), heads)
    spec = fitting.with_history(spec, log, offline.get("history", 0))
    spec = fitting.with_limit_prices(spec, log, settings_of(given).limit_price)
    reads_rewards = ours and "reward" in builder_of(algorithm).batch_spec_for(given["policy"]).columns
    if reads_rewards and not set(offline) & set(_OF_REWARDS):
        bounded = lookup(given, "policy.discount_factor", "policy.learn.discount_factor") != 1
        spec = fitting.with_reward_scale(spec, log, builder_of(algorithm).reward_scaling if bounded else "scale")
    return spec
