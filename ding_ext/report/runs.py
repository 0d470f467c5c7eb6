"""The runs of a report: the checkpoint that stands for each, and their ranking with seeds pooled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ding_ext.config.plain import flatten
from ding_ext.estimates.results import Estimate
from ding_ext.evaluation.ranking import PLAYED
from ding_ext.run.assessment import Assessment
from ding_ext.run.choice import Choice
from ding_ext.settings import lookup
from ding_ext.sweep.candidates import ranked
from ding_ext.sweep.plan import Plan

#: D4RL's returns of random and expert play (Fu and others, 2020).
_RANGES = {"hopper": (-20.27, 3234.3), "halfcheetah": (-280.18, 12135.0), "walker2d": (1.63, 4592.3)}
RANGE_STEPS = 1000
#: Settings that may differ between the seeds of one experiment.
_OF_A_SEED = ("policy.schema", "policy.cuda", "offline.resume", "policy.rtg_", "policy.model.max_timestep")


def d4rl_range(names: str) -> tuple[float, float] | None:
    return next((span for name, span in _RANGES.items() if name in names.lower()), None)


@dataclass(frozen=True, eq=False)
class Subject:
    """A run in a report, or one module of it."""

    path: Path
    module: str
    config: dict[str, Any]
    #: Or the reason why its checkpoints could not be scored.
    choice: Choice | str
    #: The sweep that it belongs to.
    plan: Plan | None = None

    @property
    def checkpoints(self) -> list[Assessment]:
        """Best first."""
        return [] if isinstance(self.choice, str) else self.choice.ranked

    @property
    def best(self) -> Assessment:
        """The one that gets deployed: a sweep's choice, or else `final`, which `export` and `load_policy` take."""
        if self.plan is None:
            return max(self.checkpoints, key=lambda each: ("final" in each.names, each.train_iter))
        return next((each for each in self.checkpoints if self.is_chosen(each)), self.checkpoints[0])

    def is_chosen(self, checkpoint: Assessment) -> bool:
        return self.plan is not None and self.plan.chosen == checkpoint.key

    @property
    def episodes_played(self) -> list[float]:
        """By a sweep, at the verdict's horizon and discount, and as rewards."""
        return self.plan.played.get(self.best.key, []) if self.plan else []

    @property
    def played_in_training(self) -> float | None:
        """The mean return of whole episodes, undiscounted."""
        return self.best.scores.get(PLAYED)

    @property
    def score_range(self) -> tuple[float, float] | None:
        """D4RL's holds only for its own horizon, undiscounted."""
        if given := lookup(self.config, "offline.score_range"):
            return given if given[0] != given[1] else None
        names = f"{self.plan and self.plan.env} {lookup(self.config, 'offline.env')} "
        names += Path(str(np.ravel(lookup(self.config, "policy.collect.data_path", default=""))[0])).name
        objective = self.best.result.objective
        return d4rl_range(names) if (objective.horizon, objective.discount) == (RANGE_STEPS, 1) else None

    @cached_property
    def settings(self) -> dict[str, str]:
        found = flatten({part: self.config.get(part) or {} for part in ("policy", "offline")})
        return {key: str(value) for key, value in found.items() if not key.startswith(_OF_A_SEED)}


@dataclass(frozen=True)
class Pool:
    """Runs that differ by their seed alone, best first."""

    name: str
    runs: list[Subject]

    @cached_property
    def estimate(self) -> Estimate:
        """The seeds share the models' errors, so their intervals are averaged and do not narrow."""
        found = [run.best.result.policy for run in self.runs]
        if any(each.value is None for each in found):
            return Estimate(warnings=[warning for each in found for warning in each.warnings][:1])
        value, low, high = np.mean([(each.value or 0, each.low or 0, each.high or 0) for each in found], 0).tolist()
        return Estimate(value, low, high, [warning for each in found for warning in each.warnings][:1])

    @property
    def verdicts(self) -> dict[str, int]:
        found = [run.best.result.verdict for run in self.runs]
        return {verdict: found.count(verdict) for verdict in found}

    @property
    def played(self) -> tuple[float, int] | None:
        """The mean over the seeds that a sweep has played, and their episodes."""
        found = [run.episodes_played for run in self.runs if run.episodes_played]
        sign = -1 if self.runs[0].best.cost else 1
        return (sign * float(np.mean([np.mean(each) for each in found])), sum(map(len, found))) if found else None

    @property
    def played_in_training(self) -> float | None:
        found = [run.played_in_training for run in self.runs]
        return None if None in found else float(np.mean(np.array(found)))

    @property
    def score(self) -> float | None:
        """Of what it has played, or else of its estimate."""
        is_undiscounted, span = self.runs[0].best.result.objective.discount == 1, self.runs[0].score_range
        found = [self.played and self.played[0], self.played_in_training if is_undiscounted else None]
        found.append(self.estimate.value if self.estimate.trusted else None)
        value = next((each for each in found if each is not None), None)
        return None if span is None or value is None else 100 * (value - span[0]) / (span[1] - span[0])


def by_log(subjects: Sequence[Subject]) -> list[list[Subject]]:
    """The scored runs, in sets that can be compared, each best first."""
    logs: dict[Any, list[Subject]] = {}
    for each in subjects:
        if each.checkpoints:
            logs.setdefault((each.best.result.objective, each.best.log), []).append(each)
    return [_best_first(each) for each in logs.values()]


def allowing_for_choice(subjects: Sequence[Subject]) -> list[Subject]:
    """The headline is that of the best of a log's runs, and in a sweep of their checkpoints. So all intervals widen."""
    widened = {}
    for rivals in by_log(subjects):
        count = sum(len(each.checkpoints) if each.plan else 1 for each in rivals)
        for each in rivals:
            assert isinstance(each.choice, Choice)
            order = [replace(found, result=found.result.among(count)) for found in each.checkpoints]
            widened[each] = replace(each, choice=replace(each.choice, ranked=order))
    return [widened.get(each, each) for each in subjects]


def _best_first(subjects: list[Subject]) -> list[Subject]:
    order = ranked([each.best for each in subjects], [each.episodes_played for each in subjects])
    return sorted(subjects, key=lambda each: (not each.is_chosen(each.best), order.index(each.best)))


def pooled(ordered: Sequence[Subject]) -> list[Pool]:
    """Best first, by the mean place of their runs. Each is named by its policy and the settings that set it apart."""
    groups: dict[Any, list[Subject]] = {}
    for each in ordered:
        groups.setdefault((each.module, *sorted(each.settings.items())), []).append(each)
    pools = []
    for runs in groups.values():
        own, policy = runs[0].settings, runs[0].settings.get("policy.type", "a policy")
        alike = [each.settings for each in ordered if each.settings.get("policy.type", policy) == policy]
        apart = [key for key in own if any(other.get(key) != own[key] for other in alike)]
        parts = [policy, runs[0].module, *(f"{key.rpartition('.')[2]}={own[key]:.40}" for key in apart[:4])]
        pools.append(Pool(" ".join(filter(None, parts)), runs))
    return sorted(pools, key=lambda pool: sum(map(ordered.index, pool.runs)) / len(pool.runs))
