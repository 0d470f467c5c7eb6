"""Orders candidates from several runs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ding_ext.acting.play import steps_of
from ding_ext.estimates import Estimate
from ding_ext.run.assessment import Assessed
from ding_ext.run.trained import load_policy
from ding_ext.sweep.bandit import beliefs, next_to_play
from ding_ext.sweep.plan import Plan

_EPISODES_EACH = 5


@dataclass(frozen=True)
class Entrant:
    """One checkpoint of one run."""

    run: Path
    #: With the figures as they are shown, so a cost as a cost.
    shown: Assessed

    @property
    def key(self) -> str:
        return f"{self.run.name}:{self.shown.train_iter}"

    @property
    def estimate(self) -> Estimate:
        """Higher is better."""
        return self.shown.result.policy.as_cost() if self.shown.cost else self.shown.result.policy

    @property
    def standing(self) -> tuple[int, float]:
        """A trusted estimate goes before one in doubt, which counts as its low end. With none, likeness to the log."""
        found, metrics = self.estimate, self.shown.metrics
        if found.value is None or found.low is None:
            return 0, metrics.get("action_match", -metrics.get("energy_score", metrics.get("action_error", math.inf)))
        return (2, found.value) if found.trusted else (1, found.low)


def ranked(entrants: Sequence[Entrant], played: dict[str, list[float]]) -> list[Entrant]:
    """Best first."""
    returns = [played.get(each.key, []) for each in entrants]
    if not any(returns):
        return sorted(entrants, key=lambda each: each.standing, reverse=True)
    means, errors = beliefs([each.estimate for each in entrants], returns)
    return [entrants[index] for index in np.argsort(errors - means, kind="stable")]  # a guess must not win by luck


def budget_of(plan: Plan, entrants: Sequence[Entrant]) -> int:
    return 0 if plan.env is None else plan.episodes or _EPISODES_EACH * len(entrants)


def play_budget(plan: Plan, entrants: Sequence[Entrant]) -> Iterator[None]:
    """Play what is left of it, with a pause after each episode. Each is saved, as a real one cannot be had again."""
    assert plan.env is not None
    while sum(map(len, plan.played.values())) < budget_of(plan, entrants):
        returns = [plan.played.get(each.key, []) for each in entrants]
        entrant = entrants[index := next_to_play([each.estimate for each in entrants], returns)]
        agent, objective = load_policy(entrant.run, entrant.shown.names[0]), entrant.shown.result.objective
        steps = steps_of(
            agent._act, plan.env, [len(returns[index])], agent._processor.frames, agent._processor.has_mask_column
        )
        earned = sum(weight * step["reward"] for weight, (_, step) in zip(objective.weights, steps, strict=False))
        plan.played[entrant.key] = [*returns[index], float(earned)]
        plan.save()
        yield
