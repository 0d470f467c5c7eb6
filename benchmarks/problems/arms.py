"""Makes a problem of a bandit with labelled actions, whose mean rewards are known."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.random import Generator
from sklearn.base import clone
from sklearn.linear_model import RidgeCV
from sklearn.tree import DecisionTreeRegressor

from problems.policies import chances, constant, draw, graded, greedy, numbers, uniform
from problems.problem import PEEKED, Log, Policy, Problem

#: The contexts that a true return is the mean over, and the days that a log with times spans.
POPULATION, DAYS = 100_000, 180
RIDGE, DEEP_TREE = RidgeCV(np.logspace(0, 4, 5)), DecisionTreeRegressor(min_samples_leaf=3, random_state=0)


def clicks(means: np.ndarray, random: Generator) -> np.ndarray:
    return (random.random(len(means)) < means).astype(float)


def gaussian(noise: float) -> Callable[[np.ndarray, Generator], np.ndarray]:
    return lambda means, random: random.normal(means, noise)


def normal_features(*names: str) -> Callable[[int, Generator], pd.DataFrame]:
    return lambda count, random: pd.DataFrame(random.normal(size=(count, len(names))), columns=names)


@dataclass(frozen=True, kw_only=True)
class Bandit:
    contexts: Callable[[int, Generator], pd.DataFrame]
    #: The (rows, arms) mean rewards, and the logging policy's (rows, arms) probabilities.
    means: Callable[[pd.DataFrame], np.ndarray]
    logger: Policy
    outcome: Callable[[np.ndarray, Generator], np.ndarray] = clicks
    #: Each row's chance of being kept. Its weight is 1 over that.
    kept: Callable[[pd.DataFrame], np.ndarray] | None = None
    #: Whether `means` and `logger` also see `day`. The log has it as a time, and no other policy sees it.
    drifts: bool = False
    is_cost: bool = False

    def problem(self, count: int, random: Generator, *, explores: bool, propensities: bool, peek: bool) -> Problem:
        """The truth is the mean over the population, and over the days of the log."""
        population = self._contexts(POPULATION, random)
        features, means = [name for name in population if name != "day"], self.means(population)
        labels = np.array([f"arm {index:02}" for index in range(means.shape[1])])

        def returns(policy: Policy) -> np.ndarray:
            return (chances(policy(population), labels) * means).sum(1)

        def fitted(model: object, table: pd.DataFrame) -> Policy:
            inputs = numbers(table[features])
            models = [clone(model).fit(inputs[table.arm == arm], table.reward[table.arm == arm]) for arm in labels]
            return greedy(models, table[features], labels)

        def on_a_usual_day(function: Policy) -> Policy:
            return lambda rows: function(pd.DataFrame(rows, columns=features).assign(day=DAYS / 2))

        table, other = self._table(count, labels, random), self._table(count, labels, random)
        values, usual = on_a_usual_day(self.means), on_a_usual_day(self.logger)
        policies = {"last arm": constant(labels[-1]), "deep tree": fitted(DEEP_TREE, other)}
        if np.ptp(means, axis=1).any():
            best, worst = (lambda rows, pick=pick: labels[pick(values(rows), 1)] for pick in (np.argmax, np.argmin))
            policies |= graded(best, worst, usual, self.logger, labels, returns)
        else:
            policies |= {"the logger": usual, "uniform": uniform(labels)}
            policies["shifted logger"] = lambda rows: np.roll(usual(rows), 1, 1)
        policies[PEEKED if peek else "ridge"] = fitted(RIDGE, table if peek else other)
        log = self._log(table, features, propensities)
        return Problem(log=log, explores=explores, logger=self.logger, policies=policies, returns=returns)

    def _contexts(self, count: int, random: Generator) -> pd.DataFrame:
        rows = self.contexts(count, random)
        return rows.assign(day=np.sort(random.uniform(0, DAYS, count))) if self.drifts else rows

    def _table(self, count: int, labels: np.ndarray, random: Generator) -> pd.DataFrame:
        rows = self._contexts(count, random)
        probabilities = self.logger(rows)
        taken = np.arange(count), draw(probabilities, random)
        rewards = self.outcome(self.means(rows)[taken], random)
        table = rows.assign(arm=labels[taken[1]], reward=rewards, propensity=probabilities[taken])
        if self.kept is None:
            return table
        kept = self.kept(table)
        return table.assign(weight=1 / kept)[random.random(count) < kept].reset_index(drop=True)

    def _log(self, table: pd.DataFrame, features: list[str], propensities: bool) -> Log:
        columns = dict(action="arm")
        if self.is_cost:
            table = table.assign(cost=-table.reward)
        columns |= dict(cost="cost") if self.is_cost else dict(reward="reward")
        if propensities:
            columns["action_prob"] = "propensity"
        if self.kept is not None:
            columns["weight"] = "weight"
        if self.drifts:
            table = table.assign(time=pd.Timestamp("2025-01-06") + pd.to_timedelta(table.day, "D").dt.round("ms"))
            columns["step"] = "time"
        return Log(table[[*features, *columns.values()]], dict(columns={**columns, "obs": features}, bandit=True))
