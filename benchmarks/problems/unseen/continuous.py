"""Bandits whose action is one number, or two."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit
from scipy.stats import norm

from problems.arms import POPULATION, normal_features
from problems.policies import constant, noisy
from problems.problem import Log, Policy, Problem


def problem(table: pd.DataFrame, columns: dict, logger: Policy, policies: dict, returns: Callable) -> Problem:
    log = Log(table, dict(columns=columns, bandit=True))
    return Problem(log=log, explores=True, logger=logger, policies=policies, returns=returns)


def doses(random: Generator) -> Problem:
    """A guideline goes by weight alone, and doctors vary about it. The density of each dose is logged."""
    patients = normal_features("mass", "kidney", "age", "marker")

    def ideal(rows: pd.DataFrame) -> np.ndarray:
        return (5.3 + 0.8 * rows.mass + np.tanh(rows.kidney) - 0.7 * (rows.age > 0.5)).to_numpy()

    def mean(rows: pd.DataFrame, dose: np.ndarray) -> np.ndarray:
        excess = dose - ideal(rows)
        return 2 + 0.5 * rows.marker.to_numpy() + 6 * np.exp(-(excess**2) / 3) - np.maximum(excess - 1, 0) ** 2 / 2

    def guideline(shift: float) -> Policy:
        return lambda rows: 5 + shift + rows.mass.to_numpy()

    rows, population = patients(4000, random), patients(POPULATION, random)
    offset = random.normal(0, 1, len(rows))
    table = rows.assign(dose=guideline(0)(rows) + offset, density=norm.pdf(offset))
    table["relief"] = random.normal(mean(rows, table.dose.to_numpy()), 2)
    policies = {"ideal": ideal, "guideline": guideline(0), "lower": guideline(-0.8), "higher": guideline(1)}
    policies |= {"far higher": guideline(4), "one dose": constant(5.0), "noisy ideal": noisy(ideal, 1.5, 0, 12)}
    columns = dict(obs=list(rows), action="dose", reward="relief", action_prob="density")
    logger = noisy(guideline(0), 1, -np.inf, np.inf)
    return problem(table, columns, logger, policies, lambda policy: mean(population, policy(population)))


def quotes(random: Generator) -> Problem:
    """A price and a rebate, each clipped to a range. Most quotes earn nothing, and no density is logged."""
    buyers = normal_features("income", "urgency", "loyalty")

    def quoting(price: float, by_income: float, rebate: float, by_loyalty: float = 0) -> Policy:
        def act(rows: pd.DataFrame) -> np.ndarray:
            return np.stack([price + by_income * rows.income, rebate + by_loyalty * rows.loyalty], 1).clip(0)

        return act

    def outcomes(rows: pd.DataFrame, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chance of a sale, and its margin."""
        price, rebate = actions.T
        worth = 10 + 2 * rows.income + rows.urgency + rebate * (1 - np.tanh(rows.loyalty))
        return expit((worth.to_numpy() - price) / 1.5), price - rebate - 4

    logger = noisy(quoting(12, 0.7, 1.5), np.array([1.5, 0.8]), np.array([7, 0]), np.array([16, 3]))
    rows, population = buyers(10_000, random), buyers(POPULATION, random)
    actions = logger(rows)
    chance, margin = outcomes(rows, actions)
    table = rows.assign(price=actions[:, 0], rebate=actions[:, 1], profit=(random.random(len(rows)) < chance) * margin)
    policies = {"list price": quoting(12, 0.7, 1.5), "cheaper": quoting(11, 0.7, 1.5), "dearer": quoting(13, 0.7, 1.5)}
    policies |= {"targeted": quoting(11, 1.4, 1.2, -0.8), "no rebate": quoting(12, 0.7, 0)}
    policies |= {"giveaway": quoting(5.5, 0, 1), "flat": quoting(11.5, 0, 1.5)}
    columns = dict(obs=list(rows), action=["price", "rebate"], reward="profit")
    return problem(
        table, columns, logger, policies, lambda policy: np.prod(outcomes(population, policy(population)), 0)
    )
