"""The logs of a stored run: the episodes that it held out, and other logs read as it read its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ding_ext.data.dataset.mixing import alike
from ding_ext.data.dataset.offline import OfflineDataset, whole
from ding_ext.data.formats import folder, served
from ding_ext.data.formats.files import is_converted, places_of_logs
from ding_ext.data.formats.load import load_dataset
from ding_ext.data.formats.readers import READERS
from ding_ext.data.formats.readers.base import LogFile
from ding_ext.data.formats.readers.names import ALTERNATIVES
from ding_ext.data.formats.readers.served import CHOSEN_ROLES
from ding_ext.errors import DataError, RunError
from ding_ext.modules import SOLE, config_for
from ding_ext.run import layout
from ding_ext.run.migration import stored_config
from ding_ext.settings import Reading, lookup, merged, settings_of

#: A log has one role of each group, so mapping one replaces the run's mapping of another.
_ALTERNATIVE_ROLES = (*map(set, ALTERNATIVES), {"action_logp", "action_prob"})


def reading_like(run: Path, paths: Sequence[str], changes: Mapping[str, Any], module: str = SOLE) -> dict[str, Any]:
    """Return the settings that read `paths` as the run read its own log, but for those of them that `changes` has.

    A setting is left out where the new log's format decides that itself, as a converted dataset decides all.
    """
    changes = {name: value for name, value in changes.items() if name in Reading.model_fields}
    stored = settings_of(config_for(stored_config(run), module))
    reading = stored.model_dump(include=set(Reading.model_fields), exclude_defaults=True)
    if held_out := layout.described(run).held_out.get(module):  # a script passes them to load_dataset itself
        reading = merged(held_out.load.model_dump(exclude={"path"}, exclude_defaults=True), reading)
    taken = {"limits", *(name for path in paths if reading for name in _settings_taken_by(path))}
    reading = {name: value for name, value in reading.items() if name in taken - {"literal", "until"}}
    if "columns" in reading and all(served.is_served(Path(path).expanduser()) for path in paths):
        reading["columns"] = {role: name for role, name in reading["columns"].items() if role in CHOSEN_ROLES}
    if "columns" in reading and changes.get("columns"):
        replaced = {role for pair in _ALTERNATIVE_ROLES if pair & changes["columns"].keys() for role in pair}
        kept = {role: name for role, name in reading["columns"].items() if role not in replaced}
        changes = {**changes, "columns": {**kept, **changes["columns"]}}
    if "limits" in reading and "limits" in changes:
        changes = {**changes, "limits": {**reading["limits"], **changes["limits"]}}
    return {**reading, **changes}


def _settings_taken_by(path: str) -> set[str]:
    """Return the reading settings that apply to a log's format, going by its first file."""
    taken = set(Reading.model_fields)
    if is_converted(path):
        return set()
    try:
        first = next(each for each in places_of_logs(path) if isinstance(each, Path))
        if folder.is_ours(first):
            return set()
        reader = next(each for each in READERS if each.matches(LogFile(first, path)))
    except Exception:  # an address, an archive or a damaged file: loading it says what is wrong
        return taken
    if reader.name == served.NAME:
        return taken - {"subset", "query", "ends", "lagged"}
    taken -= {"missing_reward"}
    if reader.whole is not None:
        return {"columns"}
    if not reader.has_columns:
        taken -= {"columns", "bandit"}
    optional = {"subset": reader.has_subsets, "query": reader.has_queries}
    return {name for name in taken if optional.get(name, True)}


@dataclass(frozen=True)
class ScoringData:
    #: The episodes that metrics and single estimates are averaged over.
    episodes: OfflineDataset
    #: The log that those were held out of, which the estimators' models learn from. None if they are the whole log.
    whole: OfflineDataset | None = None


class RunLogs:
    """Finds the data that runs are scored on: `paths`, or else what each held out. A shared log is read once."""

    def __init__(self, trust_pickle: bool, paths: Sequence[str] = (), changes: Mapping[str, Any] | None = None) -> None:
        self.trust_pickle = trust_pickle
        self.paths = list(paths)
        self._changes = changes or {}
        self._loaded: dict[str, OfflineDataset] = {}

    def of(self, run: Path, module: str) -> ScoringData:
        if self.paths:
            reading = reading_like(run, self.paths, self._changes, module)
            try:
                return ScoringData(self._load({"path": self.paths, **reading}))
            except DataError:  # a limit of the run's own may only be one that this log cannot judge
                if reading.get("limits", {}) == (asked := self._changes.get("limits", {})):
                    raise
                return ScoringData(self._load({"path": self.paths, **reading, "limits": asked}))
        first = layout.described(run).held_out.get(module)
        if first is None:
            raise RunError(f"{run} does not record any held-out episodes. Name a log to score on: --data PATH.")
        stored = settings_of(config_for(stored_config(run), module))
        reading = {"literal": True} if stored.literal else {}
        if "category" in stored.columns:
            reading["columns"] = {"category": stored.columns["category"]}
        parts = [self._with_limits(each, reading) for each in (first, *first.others)]
        if len(parts) == 1:
            return parts[0]
        episodes = OfflineDataset.join(alike([each.episodes for each in parts]))
        return ScoringData(episodes, OfflineDataset.join(alike([each.whole or each.episodes for each in parts])))

    def whole(self, run: Path, module: str) -> OfflineDataset:
        """`paths`, or else the run's own log, even if it has held nothing out or has changed since."""
        try:
            data = self.of(run, module)
        except (RunError, DataError):
            held = layout.described(run).held_out.get(module)
            given = lookup(config_for(stored_config(run), module), "policy.collect.data_path", default=[])
            paths = held.load.path if held else [given] if isinstance(given, str) else given
            if self.paths or not paths:
                raise
            try:
                data = RunLogs(self.trust_pickle, paths).of(run, module)
            except FileNotFoundError as error:
                raise RunError(f"{error} The run was trained on it. Name a log: --data PATH.") from None
        return data.whole or data.episodes

    def _load(self, arguments: dict[str, Any]) -> OfflineDataset:
        key = repr(arguments)
        if key not in self._loaded:
            self._loaded[key] = load_dataset(**arguments, trust_pickle=self.trust_pickle)
        return self._loaded[key]

    def _with_limits(self, record: layout.HeldOut, reading: Mapping[str, Any]) -> ScoringData:
        """Other limits may bring other columns, so the log is first checked as the run read it."""
        found = self._held_out(record, reading)
        if not (asked := self._changes.get("limits")):
            return found
        limits = {**found.episodes.log.spec.objective.bounds, **asked}
        log = self._load({**merged(record.load.model_dump(), reading), "limits": limits}).log
        log = log.in_stretches(record.stretch) if record.stretch and found.whole else log
        return ScoringData(replace(found.episodes, log=log), found.whole and replace(found.whole, log=log))

    def _held_out(self, record: layout.HeldOut, reading: Mapping[str, Any]) -> ScoringData:
        try:
            log = self._load(merged(record.load.model_dump(), reading))
        except FileNotFoundError as error:
            raise RunError(f"{error} The run was trained on it. Name a log to score on: --data PATH.") from None
        if record.episodes is None:
            return ScoringData(log)
        if record.stretch:
            log = whole(log.log.in_stretches(record.stretch))
        episodes = replace(log, episode_numbers=np.array(record.episodes))
        all_there = record.episodes and np.isin(record.episodes, log.episode_numbers).all()
        if not all_there or episodes.checksum() != record.checksum:
            raise DataError(f"{record.load.path[0]} has changed since training. To score on it anyway, pass --data.")
        return ScoringData(episodes, log)
