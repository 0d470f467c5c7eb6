"""A run's evaluations of all its modules: their metrics, their counts, and early stopping."""

import math
import time
from collections.abc import Mapping
from typing import Any

import torch

from ding_ext.acting.environments import check_env
from ding_ext.evaluation.evaluation import Evaluation
from ding_ext.evaluation.ranking import metrics_of
from ding_ext.models.fitting import Advance
from ding_ext.modules import SOLE, prefixed
from ding_ext.settings import Settings
from ding_ext.spec.processor import Processor
from ding_ext.training.randomness import seeded

#: One evaluator's part of an evaluation: its `units` for each module, the `position` after, and the `seconds`.
Share = dict[str, Any]
_COUNTS = ("rows", "batches", "rows_lifetime", "batches_lifetime", "weights_number")


class History:
    def __init__(self, evaluations: Mapping[str, Evaluation], settings: Settings) -> None:
        self.evaluations, self._settings = evaluations, settings
        #: The held-out batch to go on from.
        self.position = 0
        self.counters: dict[str, float] = {**dict.fromkeys(_COUNTS, 0), "rows_per_second": 0.0}
        self._best, self._since_best = -math.inf, 0

    def check(self, processors: Mapping[str, Processor]) -> None:
        for module, evaluation in self.evaluations.items():
            if evaluation.env is not None:
                with seeded(0, torch.device("cpu")):  # DI-engine's environments seed numpy's generator
                    check_env(evaluation.env, processors[module], evaluation.settings)

    def fingerprint(self) -> dict[str, str]:
        found = {}
        for module, evaluation in self.evaluations.items():
            found.update(prefixed(module, evaluation.held_out.fingerprint()))
        return {f"held_out.{name}": value for name, value in found.items()}

    def run(
        self, processors: Mapping[str, Processor], share: tuple[int, int] = (0, 1), advance: Advance = lambda: None
    ) -> Share:
        began = time.perf_counter()
        units = {
            name: evaluation.run(processors[name], self.position, share, advance)
            for name, evaluation in self.evaluations.items()
        }
        self.position += self._settings.eval_batches or 0
        return {"units": units, "position": self.position, "seconds": time.perf_counter() - began}

    def add(self, shares: list[Share], weights_number: int) -> dict[str, float]:
        """The metrics over all modules' rows, then each module's own."""
        units = {
            module: sorted(unit for each in shares for unit in each["units"][module]) for module in self.evaluations
        }
        sizes = [rows for each in units.values() for _, rows, _ in each if rows]
        self.position = max(self.position, shares[0]["position"])
        self.counters.update(rows=sum(sizes), batches=len(sizes), weights_number=weights_number)
        self.counters["rows_per_second"] = sum(sizes) / max(each["seconds"] for each in shares)
        for name in ("rows", "batches"):
            self.counters[f"{name}_lifetime"] += self.counters[name]
        metrics = metrics_of(means for each in units.values() for *_, means in each)
        for module in [] if SOLE in units else units:
            metrics.update(prefixed(module, metrics_of(means for *_, means in units[module])))
        return metrics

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
        for evaluation in self.evaluations.values():
            evaluation.held_out.close()
