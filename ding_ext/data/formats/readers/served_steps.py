"""Joins a served log's decisions with their outcomes, and numbers their episodes."""

import itertools
import json
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ding_ext.data.formats.served import NEXT_OBS, REWARD, TERMINATED, TRUNCATED, episode_name
from ding_ext.errors import DataError

_DECISIONS = """
SELECT number, time, policy, episode, features, allowed, action, propensity FROM decisions
WHERE number > ? AND time <= ? ORDER BY number LIMIT ?
"""
_OUTCOMES = "SELECT decision, name, value FROM outcomes WHERE decision BETWEEN ? AND ? AND time <= ?"


class Step(NamedTuple):
    time: float
    policy: str
    #: Its name, until it gets a number.
    episode: Any
    features: dict[str, Any]
    #: These two are JSON.
    allowed: str | None
    action: str
    propensity: float | None
    outcome: dict[str, Any]
    #: Whether it only holds the observation that the step before it led to.
    is_final: bool = False
    #: How many decisions of its episode came before it, with an outcome or without.
    position: int = 0


def decisions(connection: sqlite3.Connection, until: float, at_a_time: int) -> Iterator[Step]:
    """Each block is read in a transaction of its own, so that the server's write-ahead log need not grow meanwhile."""
    last = 0
    while rows := connection.execute(_DECISIONS, (last, until, at_a_time)).fetchall():
        outcomes: dict[int, dict[str, Any]] = {}
        for number, name, value in connection.execute(_OUTCOMES, (last + 1, rows[-1][0], until)).fetchall():
            outcomes.setdefault(number, {})[name] = value
        last = rows[-1][0]
        for number, time, policy, episode, features, allowed, action, propensity in rows:
            outcome = outcomes.get(number, {})
            yield Step(time, policy, episode, json.loads(features), allowed, action, propensity, outcome)


@dataclass
class Joiner:
    #: The values that an outcome must have, the reward first.
    needed: Sequence[str]
    missing_reward: float | None
    bandit: bool
    #: The columns that tell episodes apart, if the server did not go by them.
    episode_columns: Sequence[str] = ()
    numbers: Iterator[int] = field(default_factory=itertools.count)
    counts: Counter[str] = field(default_factory=Counter)

    def steps(self, logged: Iterator[Step]) -> Iterator[Step]:
        """A decision with no outcome is left out. It cuts its episode, whose step before has led to its features."""
        running: dict[str | None, int] = {}
        decided: dict[str | None, int] = {}
        for step in logged:
            name, outcome = step.episode, step.outcome
            if self.episode_columns:
                name = episode_name([step.features.get(each) for each in self.episode_columns])
            number, step = running.pop(name, None), step._replace(position=decided.pop(name, 0))
            if name is not None and not self.bandit and outcome.keys().isdisjoint((TERMINATED, TRUNCATED, NEXT_OBS)):
                decided[name] = step.position + 1
            if not self._completed(outcome):
                if number is not None:
                    self.counts["cuts"] += 1
                    yield step._replace(episode=number, outcome={}, is_final=True)
                continue
            if self.bandit:
                yield step
                continue
            number = next(self.numbers) if number is None else number
            yield step._replace(episode=number)
            if TERMINATED in outcome:
                continue
            if NEXT_OBS in outcome:
                final = json.loads(outcome[NEXT_OBS])
                allowed = final["allowed"] and json.dumps(final["allowed"])
                yield step._replace(episode=number, features=final["features"], allowed=allowed, is_final=True)
            elif name is None:
                self.counts["unnamed"] += 1
            elif TRUNCATED not in outcome:
                running[name] = number

    def _completed(self, outcome: dict[str, Any]) -> bool:
        self.counts["decisions"] += 1
        if all(map(outcome.__contains__, self.needed)):
            return True
        self.counts["missing"] += 1
        if self.missing_reward is None:
            return False
        outcome.update({**dict.fromkeys(self.needed, 0.0), REWARD: self.missing_reward, **outcome})
        return True

    def notes(self, log: str) -> Iterator[str]:
        """What the user should know, once all steps are read."""
        decided, missing, cuts, unnamed = (self.counts[each] for each in ("decisions", "missing", "cuts", "unnamed"))
        lacking = "an outcome" if len(self.needed) == 1 else f"an outcome with {' and '.join(self.needed)}"
        found = f"{missing:,} of {decided:,} decisions in {log} lack {lacking}"
        advice = "If none means a reward of 0, pass --missing-reward 0."
        if missing and self.missing_reward is not None:
            yield f"{found}. A missing reward counts as {self.missing_reward:g}."
        elif missing == decided > 0:
            raise DataError(f"None of its {decided:,} decisions has {lacking} yet. {advice}")
        elif missing:
            yield f"{found}, and are left out. {f'That cuts episodes in {cuts:,} places. ' * bool(cuts)}{advice}"
        if unnamed:
            yield (
                f"{unnamed:,} decisions in {log} name no episode, so what they led to is not known. "
                "If another column that was sent tells, pass --column episode=NAME."
            )
