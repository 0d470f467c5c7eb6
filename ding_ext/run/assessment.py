"""Scores a run's checkpoints after the fact."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ding_ext.algorithms.acting import action_count
from ding_ext.algorithms.base import Algorithm
from ding_ext.atomic import atomically
from ding_ext.data.dataset.offline import OfflineDataset, whole
from ding_ext.data.dataset.scaling import Scaler, action_range
from ding_ext.data.formats.load import load_dataset
from ding_ext.errors import DataError, RunError, warn
from ding_ext.evaluation.estimates import Estimate, estimate, logged_return
from ding_ext.evaluation.evaluation import Evaluation
from ding_ext.evaluation.ranking import metrics_of
from ding_ext.modules import SOLE
from ding_ext.protocols import Config
from ding_ext.run import layout
from ding_ext.run.checkpoint import OURS, read
from ding_ext.run.trained import locate, module_in, restored
from ding_ext.settings import ESTIMATORS, discount_of, merged, seed_of, settings_of
from ding_ext.training.dry_run import dry_run
from ding_ext.training.state import digest

#: What steered evaluation during training, and has no say afterwards.
_OF_TRAINING: dict[str, Any] = {"eval_batches": None, "metrics": None, "estimators": [], "best_by": None}


@dataclass(frozen=True)
class Evidence:
    """The episodes to score on, and all that the estimators' models may learn from."""

    data: OfflineDataset
    fit_on: OfflineDataset | None = None


@dataclass(frozen=True)
class Assessed:
    #: The checkpoints that hold these weights.
    names: list[str]
    train_iter: int
    gamma: float
    metrics: dict[str, float]
    estimates: dict[str, Estimate]
    logged: Estimate
    #: Whether the log has costs, so that the estimates are their negatives.
    cost: bool = False

    def shown(self) -> Assessed:
        """With the estimates as costs, if that is what the user has."""
        if not self.cost:
            return self
        estimates = {name: each.as_cost() for name, each in self.estimates.items()}
        return replace(self, estimates=estimates, logged=self.logged.as_cost())


def held_out_of(run: Path, module: str | None, trust_pickle: bool) -> Evidence:
    held_out = layout.described(run).get("held_out") or {SOLE: None}
    origin = held_out[module_in(held_out, module)]
    if origin is None:
        raise RunError(f"{run} does not record any held-out episodes. Name a log to score on: --data PATH.")
    if unknown := set(origin["load"]) - set(inspect.signature(load_dataset).parameters):
        raise layout.DamagedFile(f"{run / layout.MARKER} is damaged: there is no option {min(unknown)!r} for a log.")
    try:
        log = load_dataset(**origin["load"], trust_pickle=trust_pickle)
    except FileNotFoundError as error:
        raise RunError(f"{error} The run was trained on it. Name a log to score on: --data PATH.") from None
    if origin.get("episodes") is None:
        return Evidence(log)
    episodes, cut = (
        np.array(origin["episodes"]),
        whole(log._log.in_stretches(origin["stretch"])) if "stretch" in origin else log,
    )
    data = replace(cut, _episodes=episodes)
    if not len(episodes) or not np.isin(episodes, cut._episodes).all() or data._checksum() != origin.get("checksum"):
        raise DataError(f"{origin['load']['path'][0]} has changed since training. To score on it anyway, pass --data.")
    return Evidence(data, cut)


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


def assess(
    run: Path,
    checkpoints: list[list[str]],
    evidence: Evidence,
    overrides: Mapping[str, Any],
    module: str | None,
    cuda: bool = False,
) -> Iterator[Assessed]:
    """Results are kept in the run's folder, under a digest of all that they depend on."""
    path, kept = run / layout.ASSESSED, {}
    with contextlib.suppress(OSError, ValueError):
        kept = dict(json.loads(path.read_bytes()))
    for names in checkpoints:
        loaded = None
        with skipping(names[0]) if len(checkpoints) > 1 else contextlib.nullcontext():
            loaded = restored(
                layout.checkpoint_path(run, names[0]) if len(checkpoints) > 1 else locate(run, names[0]),
                module,
                cuda=cuda,
            )
        if loaded is None:
            continue
        saved, algorithm = loaded
        cfg = merged(saved["config"], {"policy": algorithm.cfg, "offline": _OF_TRAINING}, overrides)
        inputs = version("ding-ext"), digest(algorithm.policy), saved["config"], overrides, evidence.data._checksum()
        key = hashlib.sha256(repr((inputs, evidence.fit_on is None)).encode()).hexdigest()[:16]
        if key not in kept:
            kept[key] = _scores(cfg, algorithm, Scaler(**saved["scaler"]), evidence)
            with contextlib.suppress(OSError), atomically(path) as draft:  # a read-only run is scored all the same
                draft.write_text(json.dumps(kept))
        estimates = {name: Estimate(**each) for name, each in kept[key]["estimates"].items()}
        logged = logged_return(evidence.data, discount_of(cfg), seed_of(cfg))
        yield Assessed(
            names,
            saved["train_iter"],
            discount_of(cfg),
            kept[key]["metrics"],
            estimates,
            logged,
            evidence.data._log.schema.cost,
        )


def _scores(cfg: Config, algorithm: Algorithm, scaler: Scaler, evidence: Evidence) -> dict[str, Any]:
    settings, data = (
        settings_of(cfg),
        evidence.data._in(scaler.meaning if scaler.schema else None).stack_frames(scaler.frames),
    )
    scaler.check(data)
    if scaler.discrete and 0 < action_count(algorithm) <= (highest := action_range(data)[1].max()):
        raise DataError(f"The log has action {highest}, but the policy knows only {action_count(algorithm)} actions.")
    evaluation = Evaluation(merged(cfg, {"offline": {"estimators": [], "best_by": None}}), algorithm, data)
    metrics = metrics_of(means for *_, means in evaluation.run(scaler, 0))
    with dry_run(algorithm.policy):
        names = settings.estimators or ESTIMATORS
        estimates = estimate(names, algorithm, data, evidence.fit_on, scaler, settings, discount_of(cfg), seed_of(cfg))
    return {
        "metrics": {name: value for name, value in metrics.items() if math.isfinite(value)},
        "estimates": {name: asdict(each) for name, each in estimates.items()},
    }
