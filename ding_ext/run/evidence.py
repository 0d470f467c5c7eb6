"""The episodes that a run is scored on."""

from __future__ import annotations

import inspect
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ding_ext.data.dataset.mixing import alike
from ding_ext.data.dataset.offline import OfflineDataset, whole
from ding_ext.data.formats.load import load_dataset
from ding_ext.errors import DataError, RunError
from ding_ext.modules import SOLE
from ding_ext.run import layout
from ding_ext.run.trained import module_in


@dataclass(frozen=True)
class Evidence:
    """The episodes to score on, and all that the estimators' models may learn from."""

    data: OfflineDataset
    fit_on: OfflineDataset | None = None


class HeldOutSets:
    """Finds what runs have held out. A log that several share is read once."""

    def __init__(self, trust_pickle: bool) -> None:
        self._trust_pickle, self._logs = trust_pickle, dict[str, OfflineDataset]()

    def of(self, run: Path, module: str | None) -> Evidence:
        held_out = layout.described(run).get("held_out") or {SOLE: None}
        origin = held_out[module_in(held_out, module)]
        if origin is None:
            raise RunError(f"{run} does not record any held-out episodes. Name a log to score on: --data PATH.")
        found = [self._of(run, each) for each in (origin, *(origin.get("others") or ()))]
        if len(found) == 1:
            return found[0]
        data = OfflineDataset.join(alike([each.data for each in found]))
        return Evidence(data, OfflineDataset.join(alike([each.fit_on or each.data for each in found])))

    def _of(self, run: Path, origin: dict[str, Any]) -> Evidence:
        if unknown := set(origin["load"]) - set(inspect.signature(load_dataset).parameters):
            raise layout.DamagedFile(f"{run / layout.MARKER} is damaged: a log has no option {min(unknown)!r}.")
        if (key := json.dumps(origin["load"])) not in self._logs:
            try:
                self._logs[key] = load_dataset(**{**origin["load"], "trust_pickle": self._trust_pickle})
            except FileNotFoundError as error:
                raise RunError(f"{error} The run was trained on it. Name a log to score on: --data PATH.") from None
        log = self._logs[key]
        if origin.get("episodes") is None:
            return Evidence(log)
        episodes = np.array(origin["episodes"])
        cut = whole(log.log.in_stretches(origin["stretch"])) if origin.get("stretch") else log
        data = replace(cut, episode_numbers=episodes)
        if not (len(episodes) and np.isin(episodes, cut.episode_numbers).all()) or data.checksum() != origin.get(
            "checksum"
        ):
            path = ", ".join(origin["load"]["path"][:1])
            raise DataError(f"{path} has changed since training. To score on it anyway, pass --data.")
        return Evidence(data, cut)
