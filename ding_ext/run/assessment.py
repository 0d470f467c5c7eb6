"""Scores a run's checkpoints after the fact."""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter

from ding_ext.acting.actor import Actor
from ding_ext.algorithms.acting import action_count
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.budget import budget_of
from ding_ext.atomic import atomically, remove_drafts
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import action_range, require_fit
from ding_ext.errors import DataError, RunError, warn
from ding_ext.estimates import estimators_of, why_no_estimates
from ding_ext.estimates.comparison import Comparison, fresh_in, in_episodes, no_estimate, quietly
from ding_ext.estimates.limits import Bounds
from ding_ext.estimates.objective import Objective
from ding_ext.estimates.results import Estimate, Improvement, logged_return
from ding_ext.evaluation.evaluation import Evaluation
from ding_ext.evaluation.ranking import ESTIMATE, LOW_END, metrics_of
from ding_ext.models.fitting import Stages
from ding_ext.models.learned import METHOD
from ding_ext.protocols import Config
from ding_ext.run import layout
from ding_ext.run.baselines import baseline_named
from ding_ext.run.checkpoint import OURS, read
from ding_ext.run.logs import RunLogs, ScoringData
from ding_ext.run.trained import restored, trained_rows
from ding_ext.settings import ESTIMATORS, discount_of, lookup, merged, settings_of
from ding_ext.spec.processor import Processor
from ding_ext.training.dry_run import dry_run
from ding_ext.training.state import digest

#: What steered evaluation during training, and has no say afterwards.
_OF_TRAINING: dict[str, Any] = {"eval_batches": None, "metrics": None, "estimators": [], "best_by": None}
_CACHE_VERSION = 5
Result = TypeVar("Result")
_NOT_ASKED = "offline.estimators names the only estimates to make. Leave it out for a verdict."


@dataclass(frozen=True, eq=False)
class Assessment:
    """One set of a run's weights, scored on a log. If the log has costs, its estimates are costs too."""

    run: Path
    #: The checkpoints that hold these weights.
    names: list[str]
    #: What the run's evaluator logged for them.
    training_metrics: dict[str, float]
    train_iter: int
    metrics: dict[str, float]
    #: The single estimates, if they were asked for. They are over the held-out episodes, as is the log's own return.
    estimates: dict[str, Estimate]
    logged: Estimate
    result: Improvement
    cost: bool
    #: The log's checksum, and the number of its episodes that the metrics are over.
    log: str
    episodes: int
    #: Whether those are stretches of an endless log.
    endless: bool = False

    @property
    def key(self) -> str:
        """Its name in a sweep's plan."""
        return f"{self.run.name}:{self.train_iter}"

    @property
    def every_estimate(self) -> dict[str, Estimate]:
        return {ESTIMATE: self.result.policy, **self.estimates}

    @property
    def reward_estimate(self) -> Estimate:
        """The verdict's estimate, signed so that higher is better."""
        return self.result.policy.as_cost() if self.cost else self.result.policy

    @cached_property
    def scores(self) -> dict[str, float]:
        """All that it can be ranked by: its metrics, and its trusted estimates as rewards."""
        sign = -1 if self.cost else 1
        estimates = {name: sign * (each.value or 0) for name, each in self.every_estimate.items() if each.trusted}
        if (low := self.reward_estimate.low) is not None:
            estimates[LOW_END] = low
        return {**self.training_metrics, **self.metrics, **estimates}


@contextlib.contextmanager
def _skipping(name: str) -> Iterator[None]:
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
        with _skipping(name):
            found.setdefault(read(layout.checkpoint_path(run, name))[OURS]["train_iter"], []).append(name)
    return [found[train_iter] for train_iter in sorted(found)]


@dataclass(frozen=True)
class Assessor:
    """All the checkpoints that it scores on one log share that log's models, horizon and discount."""

    logs: RunLogs
    overrides: Config
    cuda: bool
    stages: Stages = quietly
    #: Whether to make the single estimates too, which no verdict needs.
    single_estimates: bool = False
    #: What `--against` names.
    against: str | None = None
    #: For a bandit policy with limits: a limit's place, and a factor to put on its price.
    repriced: tuple[int, float] | None = None
    _shared: dict[tuple[object, ...], Any] = field(default_factory=dict)

    def assess(self, run: Path, module: str, data: ScoringData, checkpoint: str | None) -> list[Assessment]:
        """Score one checkpoint, or with None all that can be read, oldest first."""
        for folder in (run, layout.models_path(run).parent):
            remove_drafts(folder)
        if checkpoint is not None:
            return [self._assess(run, layout.locate(run, checkpoint), [checkpoint], module, data)]
        found = []
        for names in distinct_checkpoints(run):
            with _skipping(names[0]):
                found.append(self._assess(run, layout.checkpoint_path(run, names[0]), names, module, data))
        if not found:
            raise RunError(f"{run} has no checkpoint that can be read yet.")
        return found

    def _assess(self, run: Path, path: Path, names: list[str], module: str, scoring: ScoringData) -> Assessment:
        saved, algorithm = restored(path, module, cuda=self.cuda)
        cfg = merged(saved["config"], {"policy": algorithm.cfg, "offline": _OF_TRAINING}, self.overrides)
        settings = settings_of(cfg)
        processor, trained_on = Processor.from_state(saved["scaler"]), trained_rows(saved, run)
        if self.repriced is not None and (budget := budget_of(algorithm)) is not None:
            budget.prices[self.repriced[0]] *= self.repriced[1]
        bounds = Bounds(scoring.whole or scoring.episodes, processor.spec.objective.bounds)
        whole = in_episodes(bounds.data, settings.horizon)
        checksum = whole.checksum()
        whole = self._once(lambda: whole, "log", checksum, whole.log.spec)
        discount = lookup(self.overrides, "offline.discount", "policy.discount_factor", default=settings.discount)
        counted = settings.horizon, discount, discount_of(cfg)
        objective = self._once(lambda: Objective.of(whole, *counted), "objective", checksum)

        code = version("ding-ext"), METHOD, _CACHE_VERSION
        chosen = settings.model_dump(exclude={"horizon", "discount"}), saved["config"]["seed"], discount_of(cfg)
        logs = scoring.episodes.checksum(), checksum, whole.log.may_terminate is None
        inputs = code, chosen, objective, digest(algorithm.policy), logs
        data = scoring.episodes
        if scoring.whole is None:
            fresh = whole.episode_numbers[slice(None) if trained_on is None else fresh_in(whole, trained_on)]
            data = replace(whole, episode_numbers=fresh) if len(fresh) else whole
        reason = why_no_estimates(algorithm, data, settings)

        def verdict() -> Improvement:
            if not whole.log.spec.objective.rewarded or not adapter_of(algorithm).can_act or settings.estimators:
                return no_estimate(whole, objective, reason or _NOT_ASKED)
            actor = Actor(algorithm, processor, settings)
            actor.trained_on = trained_on
            against = () if self.against is None else baseline_named(self.against)
            return self.comparison(run, whole, actor).judge(actor, objective, *against)

        def single_estimates() -> dict[str, Estimate]:
            names = settings.estimators or ESTIMATORS
            if reason is not None:
                return dict.fromkeys(names, Estimate(warnings=[reason]))
            with dry_run(algorithm.policy), torch.no_grad():
                actor, advance = Actor(algorithm, processor, settings), self.stages("Estimating", settings.fqe_steps)
                fit_on = whole if len(data) < len(whole) else None
                estimators = estimators_of(actor, data, fit_on, objective.discount, 0, advance)
                return dict(
                    zip(names, map(replace(estimators, horizon=objective.horizon).estimate, names), strict=True)
                )

        metrics = cached(run, inputs, dict[str, float], lambda: _metrics(cfg, algorithm, processor, data))
        result = bounds.applied(verdict() if self.against else cached(run, inputs, Improvement, verdict))
        if scoring.whole is not None or result.left_out or not self.logs.paths:  # a new log had no say in the choice
            result = result.among(layout.described(run).chosen_from)
        estimates = {}
        if self.single_estimates or settings.estimators or best_by_of(saved["config"], signed=False) in ESTIMATORS:
            estimates = cached(run, inputs, dict[str, Estimate], single_estimates)
        logged = self._once(lambda: logged_return(data, objective), "return", data.checksum(), objective)
        cost = data.log.spec.objective.cost
        if cost:
            estimates = {name: each.as_cost() for name, each in estimates.items()}
            logged, result = logged.as_cost(), result.as_cost()
        in_training = _training_metrics(run, module, saved["train_iter"])
        of_the_log = cost, checksum, len(data.episode_lengths), data.log.stretch is not None
        return Assessment(run, names, in_training, saved["train_iter"], metrics, estimates, logged, result, *of_the_log)

    def comparison(self, run: Path, log: OfflineDataset, actor: Actor) -> Comparison:
        settings, device = actor.settings, actor.algorithm.device
        key = "comparison", log.checksum(), settings.fqe_steps, settings.model_steps
        return self._once(lambda: Comparison(log, settings, device, self.stages, layout.models_path(run)), *key)

    def _once(self, work_out: Callable[[], Result], *key: object) -> Result:
        """For what depends on the log, and not on the checkpoint."""
        if key not in self._shared:
            self._shared[key] = work_out()
        return self._shared[key]


def best_of(candidates: Sequence[Assessment]) -> list[Assessment]:
    """With intervals that hold for all at once, and so for whichever of them is then chosen by its estimate."""
    return [replace(each, result=each.result.among(len(candidates))) for each in candidates]


def best_by_of(cfg: Config, signed: bool = True) -> str | None:
    """Return `offline.best_by`, without the module that it may name."""
    best_by = lookup(cfg, "offline.best_by")
    return re.sub(r"^([+-]?)(.*/)?", r"\1" if signed else "", str(best_by)) if best_by else None


def cached(run: Path, inputs: object, kind: type[Result], work_out: Callable[[], Result]) -> Result:
    """Results are kept in the run's folder, under a digest of all that they depend on."""
    key, stored = hashlib.sha256(repr((inputs, kind)).encode()).hexdigest()[:16], TypeAdapter(kind)
    cache = _read_cache(run)
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return stored.validate_python((cache or {})[key])
    found = work_out()
    if cache is not None:
        with contextlib.suppress(OSError), atomically(run / layout.ASSESSED) as draft:  # a run may be read-only
            draft.write_text(json.dumps({**cache, key: stored.dump_python(found)}))
    return found


def _read_cache(run: Path) -> dict[str, Any] | None:
    """Return None for a file that is not ours, which is then left as it is."""
    try:
        cache = json.loads((run / layout.ASSESSED).read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError):
        return None
    return cache if isinstance(cache, dict) and all(re.fullmatch("[0-9a-f]{16}", key) for key in cache) else None


def _training_metrics(run: Path, module: str, train_iter: int) -> dict[str, float]:
    """Estimates are left out, as those of training are not checked."""
    prefix = f"eval/{module}/" if module else "eval/"
    records = (record for record in layout.records(run) if record["train_iter"] == train_iter)
    logged = {
        key.removeprefix(prefix): value for each in records for key, value in each.items() if key.startswith(prefix)
    }
    return {name: value for name, value in logged.items() if value is not None and name not in ("value", *ESTIMATORS)}


def _metrics(cfg: Config, algorithm: Algorithm, processor: Processor, data: OfflineDataset) -> dict[str, float]:
    data = data.recoded(processor.spec if processor.has_spec else None).stack_frames(processor.frames)
    require_fit(processor, data)
    if processor.actions.discrete and 0 < action_count(algorithm) <= (highest := action_range(data)[1].max()):
        raise DataError(f"The log has action {highest}, but the policy knows only {action_count(algorithm)} actions.")
    evaluation = Evaluation(merged(cfg, {"offline": {"estimators": [], "best_by": None}}), algorithm, data)
    metrics = metrics_of(means for *_, means in evaluation.run(processor, 0, (0, 1), lambda: None))
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
