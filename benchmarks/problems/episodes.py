"""Makes a problem of a simulator that plays many episodes side by side."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.random import Generator
from sklearn.tree import DecisionTreeRegressor

from problems.policies import chances, draw, greedy, numbers, playing
from problems.problem import Log, Policy, Problem

#: It takes a function from features to actions (a label's index, or a number), a count of episodes and a generator.
#: It calls that function once a step, and yields the rewards and whether each episode has terminated. What it
#: draws must not depend on the actions, so that all policies meet the same luck.
Simulator = Callable[[Callable[[pd.DataFrame], np.ndarray], int, Generator], Iterator[tuple[np.ndarray, object]]]


@dataclass(frozen=True, kw_only=True)
class Episodes:
    simulator: Simulator
    logger: Policy
    #: In sorted order; None for an action that is a number.
    labels: np.ndarray | None = None
    horizon: int
    discount: float = 1.0
    is_cost: bool = False
    #: The episodes that a true return is the mean of.
    population: int = 20_000

    def returns(self, policy: Policy) -> np.ndarray:
        steps = self._steps(policy, self.population, np.random.default_rng(0), self.horizon)
        return sum(self.discount**index * step["reward"] * running for index, (_, step, running) in enumerate(steps))

    def table(self, count: int, random: Generator) -> pd.DataFrame:
        """An episode that outlasts the horizon has one more row, which shows where its last action led."""
        steps = self._steps(self.logger, count, random, self.horizon + 1)
        parts = [
            rows.assign(episode=np.arange(count), step=index, **step)[running]
            for index, (rows, step, running) in enumerate(steps)
        ]
        return pd.concat(parts).sort_values(["episode", "step"], ignore_index=True)

    def planned(self, table: pd.DataFrame) -> Policy:
        """Fitted Q iteration, with a tree for each action."""
        inputs, later = numbers(_features(table)), np.zeros(len(table))
        usable = (table.terminated | (table.episode == table.episode.shift(-1))).to_numpy()
        taken = [usable & (table.action == label).to_numpy() for label in self.labels]
        for _ in range(self.horizon):
            targets = (table.reward + self.discount * later * ~table.terminated).to_numpy()
            trees = [DecisionTreeRegressor(min_samples_leaf=15, random_state=0) for _ in taken]
            models = [tree.fit(inputs[rows], targets[rows]) for tree, rows in zip(trees, taken, strict=True)]
            later = np.roll(np.max([model.predict(inputs) for model in models], 0), -1)
        return greedy(models, _features(table), self.labels)

    def problem(
        self, table: pd.DataFrame, policies: dict[str, Policy], *, explores: bool, propensities: bool = False
    ) -> Problem:
        features, outcome = list(_features(table)), "cost" if self.is_cost else "reward"
        roles = ["episode", "step", "action", outcome, *["terminated"] * bool(table.terminated.any())]
        roles += ["action_prob"] * propensities
        reading = dict(columns={"obs": features, **{role: role for role in roles}}, ends="truncated")
        log = Log(table.assign(cost=-table.reward)[features + roles], reading)
        objective = dict(horizon=self.horizon, discount=self.discount)
        return Problem(
            log=log, explores=explores, logger=self.logger, policies=policies, returns=self.returns, **objective
        )

    def _steps(
        self, policy: Policy, count: int, random: Generator, most: int
    ) -> Iterator[tuple[pd.DataFrame, dict, np.ndarray]]:
        """Each step's features, its other columns, and which episodes were still running."""
        policy, seen, step, running = playing(policy), [], {}, np.ones(count, bool)

        def act(rows: pd.DataFrame) -> np.ndarray:
            seen.append(rows)
            if self.labels is None:
                step["action"] = policy(rows)
                return step["action"]
            probabilities = chances(policy(rows), self.labels)
            taken = draw(probabilities, random)
            step.update(action=self.labels[taken], action_prob=probabilities[np.arange(count), taken])
            return taken

        for _, (reward, terminated) in zip(range(most), self.simulator(act, count, random), strict=False):
            yield seen.pop(), {**step, "reward": reward, "terminated": terminated}, running
            running = running & np.logical_not(terminated)


def _features(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[:, :"episode"].iloc[:, :-1]
