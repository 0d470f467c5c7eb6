"""Scores a run's checkpoints after the fact."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from ding_ext.acting.agent import Agent
from ding_ext.algorithms.acting import action_count, can_act
from ding_ext.algorithms.base import Algorithm
from ding_ext.atomic import atomically
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import Processor, action_range
from ding_ext.errors import DataError, RunError, warn
from ding_ext.estimates import Estimate, estimators_of, logged_return, why_no_estimates
from ding_ext.estimates.comparison import METHOD, Comparison, Stages, in_episodes, quietly
from ding_ext.estimates.objective import Objective, logged_returns
from ding_ext.estimates.result import Result
from ding_ext.evaluation.evaluation import Evaluation
from ding_ext.evaluation.ranking import metrics_of
from ding_ext.protocols import Config
from ding_ext.run import layout
from ding_ext.run.checkpoint import OURS, read
from ding_ext.run.evidence import Evidence
from ding_ext.run.trained import locate, restored
from ding_ext.settings import ESTIMATORS, Settings, discount_of, lookup, merged, settings_of
from ding_ext.training.dry_run import dry_run
from ding_ext.training.state import digest

#: What steered evaluation during training, and has no say afterwards.
_OF_TRAINING: dict[str, Any] = {"eval_batches": None, "metrics": None, "estimators": [], "best_by": None}
_NOT_ASKED = "offline.estimators names the only estimates to make. Leave it out for a verdict."


@dataclass(frozen=True)
class Assessed:
    #: The checkpoints that hold these weights.
    names: list[str]
    train_iter: int
    metrics: dict[str, float]
    #: Over the held-out episodes, as is the log's own return.
    estimates: dict[str, Estimate]
    logged: Estimate
    #: Over all the log's episodes.
    result: Result
    #: Whether the log has costs, so that the estimates are their negatives.
    cost: bool = False

    def shown(self) -> Assessed:
        """With the returns as costs, if that is what the user has. An improvement is positive either way."""
        if not self.cost:
            return self
        estimates = {name: each.as_cost() for name, each in self.estimates.items()}
        return replace(self, estimates=estimates, logged=self.logged.as_cost(), result=self.result.as_cost())


_STORED = TypeAdapter(Assessed)


@contextlib.contextmanager
def skipping(name: str) -> Iterator[None]:
    """Of several checkpoints, one may be damaged, or removed by the run as it goes on."""
    try:
        yield
    except FileNotFoundError:
        warn(f"Checkpoint {name} is skipped: it was removed meanwhile.")
    except layout.DamagedFile as error:
        warn(f"Checkpoint {name} is skipped. {error}")


def distinct_checkpoints(run: Path) -> list[list[str]]:
    """The names of each set of weights, oldest first."""
    found: dict[int, list[str]] = {}
    for name in layout.checkpoint_names(run):
        with skipping(name):
            found.setdefault(read(layout.checkpoint_path(run, name))[OURS]["train_iter"], []).append(name)
    if not found:
        raise RunError(f"{run} has no checkpoint that can be read yet.")
    return [found[train_iter] for train_iter in sorted(found)]


class Assessor:
    """All the checkpoints that it scores on one log share that log's models, horizon and discount."""

    def __init__(self, overrides: Mapping[str, Any], cuda: bool = False, stages: Stages = quietly) -> None:
        self._overrides, self._cuda, self._stages = overrides, cuda, stages
        self._comparisons: dict[Any, Comparison] = {}
        self._objectives: dict[str, Objective] = {}

    def one(self, run: Path, name: str, evidence: Evidence, module: str | None) -> Assessed:
        return self._assessed(run, locate(run, name), [name], evidence, module)

    def every(self, run: Path, evidence: Evidence, module: str | None) -> list[Assessed]:
        found = []
        for names in distinct_checkpoints(run):
            with skipping(names[0]):
                found.append(self._assessed(run, layout.checkpoint_path(run, names[0]), names, evidence, module))
        if not found:
            raise RunError(f"{run} has no checkpoint that can be read yet.")
        return found

    def _assessed(self, run: Path, path: Path, names: list[str], evidence: Evidence, module: str | None) -> Assessed:
        """Results are kept in the run's folder, under a digest of all that they depend on."""
        saved, algorithm = restored(path, module, cuda=self._cuda)
        cfg = merged(saved["config"], {"policy": algorithm.cfg, "offline": _OF_TRAINING}, self._overrides)
        settings = settings_of(cfg)
        whole = in_episodes(evidence.fit_on or evidence.data, settings.horizon)
        discount = lookup(self._overrides, "offline.discount", "policy.discount_factor", default=settings.discount)
        own = Objective.of(whole, settings.horizon, discount, discount_of(cfg))
        objective = self._objectives.setdefault(checksum := whole.checksum(), own)
        chosen = settings.model_dump(exclude={"horizon", "discount"}), saved["config"]["seed"], objective
        inputs = version("ding-ext"), METHOD, digest(algorithm.policy), chosen, evidence.data.checksum(), checksum
        key, kept = hashlib.sha256(repr((inputs, discount_of(cfg))).encode()).hexdigest()[:16], {}
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            kept = dict(json.loads((run / layout.ASSESSED).read_bytes()))
            return replace(_STORED.validate_python(kept[key]), names=names)
        data = whole if evidence.fit_on is None else evidence.data
        processor = Processor(**saved["scaler"])
        metrics = _metrics(cfg, algorithm, processor, evidence.data)
        with dry_run(algorithm.policy), torch.no_grad():
            estimates, result = self._estimates(run, algorithm, processor, settings, data, whole, objective)
        logged = logged_return(data, objective, 0)
        found = Assessed(names, saved["train_iter"], metrics, estimates, logged, result, data.log.schema.cost)
        with contextlib.suppress(OSError), atomically(run / layout.ASSESSED) as draft:  # a run may be read-only
            draft.write_text(json.dumps({**kept, key: _STORED.dump_python(found)}))
        return found

    def _estimates(
        self,
        run: Path,
        algorithm: Algorithm,
        processor: Processor,
        settings: Settings,
        data: OfflineDataset,
        whole: OfflineDataset,
        objective: Objective,
    ) -> tuple[dict[str, Estimate], Result]:
        names, reason, estimators = settings.estimators or ESTIMATORS, why_no_estimates(algorithm, data, settings), None
        held_out = None if data is whole else data
        if whole.log.schema.rewarded and can_act(algorithm) and not settings.estimators:
            key = whole.checksum(), settings.fqe_steps, settings.model_steps
            if key not in self._comparisons:
                self._comparisons[key] = Comparison(
                    whole, settings, algorithm.device, self._stages, layout.models_path(run)
                )
            result, estimators = self._comparisons[key].judge(
                Agent(algorithm, processor, settings), objective, held_out
            )
        else:
            returns = logged_returns(whole, objective)
            result = Result.unknown(objective, returns, reason or _NOT_ASKED)
            if reason is None:
                advance = self._stages("Estimating", settings.fqe_steps)
                given = processor, settings, objective.discount, 0, advance, objective.horizon
                estimators = estimators_of(algorithm, data, held_out and whole, *given)
        if estimators is None:
            return dict.fromkeys(names, Estimate(warnings=[str(reason)])), result
        return {name: estimators.estimate(name) for name in names}, result


def _metrics(cfg: Config, algorithm: Algorithm, processor: Processor, data: OfflineDataset) -> dict[str, float]:
    data = data.recoded(processor.spec if processor.schema else None).stack_frames(processor.frames)
    processor.check(data)
    if processor.discrete and 0 < action_count(algorithm) <= (highest := action_range(data)[1].max()):
        raise DataError(f"The log has action {highest}, but the policy knows only {action_count(algorithm)} actions.")
    evaluation = Evaluation(merged(cfg, {"offline": {"estimators": [], "best_by": None}}), algorithm, data)
    metrics = metrics_of(means for *_, means in evaluation.run(processor, 0))
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
