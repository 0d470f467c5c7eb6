"""Evaluations one after another, of every module: their figures, their counts, and when to give up."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from ding_ext.data.scaling import Scaler
from ding_ext.evaluation.figures import figures_of
from ding_ext.evaluation.play import check_env
from ding_ext.evaluation.trial import Trial
from ding_ext.modules import SOLE, prefixed
from ding_ext.settings import Settings

#: One evaluator's part of an evaluation: its `units` for each module, the `position` after, and the `seconds`.
Share = dict[str, Any]
_COUNTS = ("rows", "batches", "rows_lifetime", "batches_lifetime", "weights_number")


class Series:
    def __init__(self, trials: Mapping[str, Trial], settings: Settings) -> None:
        self.trials, self._settings = trials, settings
        #: The held-out batch to go on from.
        self.position = 0
        self.counters: dict[str, float] = {**dict.fromkeys(_COUNTS, 0), "rows_per_second": 0.0}
        self._best, self._since_best = -math.inf, 0

    def check(self, scalers: Mapping[str, Scaler]) -> None:
        for module, trial in self.trials.items():
            if trial.env is not None:
                check_env(trial.env, scalers[module])

    def fingerprint(self) -> dict[str, str]:
        held = {module: trial.held_out for module, trial in self.trials.items() if trial.held_out is not None}
        found = (prefixed(module, each.fingerprint()) for module, each in held.items())
        return {f"the held-out data's {name}": value for each in found for name, value in each.items()}

    def run(
        self, scalers: Mapping[str, Scaler], share: tuple[int, int] = (0, 1), advance: Callable[[], None] = lambda: None
    ) -> Share:
        began = time.perf_counter()
        units = {name: trial.run(scalers[name], self.position, share, advance) for name, trial in self.trials.items()}
        self.position += self._settings.eval_batches or 0
        return {"units": units, "position": self.position, "seconds": time.perf_counter() - began}

    def add(self, shares: list[Share], weights_number: int) -> dict[str, float]:
        """The figures over all modules' rows, then each module's own."""
        units = {module: sorted(unit for each in shares for unit in each["units"][module]) for module in self.trials}
        sizes = [rows for each in units.values() for _, rows, _ in each if rows]
        self.position = max(self.position, shares[0]["position"])
        self.counters.update(rows=sum(sizes), batches=len(sizes), weights_number=weights_number)
        self.counters["rows_per_second"] = sum(sizes) / max(each["seconds"] for each in shares)
        for name in ("rows", "batches"):
            self.counters[f"{name}_lifetime"] += self.counters[name]
        figures = figures_of(tally for each in units.values() for *_, tally in each)
        for module in [] if SOLE in units else units:
            figures.update(prefixed(module, figures_of(tally for *_, tally in units[module])))
        return figures

    def note(self, value: float) -> None:
        """Evaluations that could not be scored, before any that could, use up no patience."""
        self._since_best = 0 if value > self._best or self._best == -math.inf else self._since_best + 1
        self._best = max(self._best, value)

    @property
    def out_of_patience(self) -> bool:
        return self._settings.patience is not None and self._since_best >= self._settings.patience

    def state(self) -> dict[str, Any]:
        counts = {name: self.counters[name] for name in _COUNTS}
        return {"position": self.position, "counts": counts, "best": self._best, "since_best": self._since_best}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.position, self._best, self._since_best = state["position"], state["best"], state["since_best"]
        self.counters.update(state["counts"])

    def close(self) -> None:
        for trial in self.trials.values():
            if trial.held_out is not None:
                trial.held_out.close()
