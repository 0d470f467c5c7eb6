"""Bandits with few features and with many, with thinned rows, with drift, and with little exploration."""

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit, softmax

from problems.arms import DAYS, Bandit, gaussian, normal_features
from problems.policies import constant
from problems.problem import Problem


def by_arm(*columns: object) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*columns), 1).astype(float)


def customers(count: int, random: Generator) -> pd.DataFrame:
    channels = random.choice(["app", "shop", "web"], count, p=[0.3, 0.2, 0.5])
    return normal_features("age", "spend")(count, random).assign(channel=channels)


def offers(random: Generator) -> Problem:
    """A randomised test of three offers."""

    def means(rows: pd.DataFrame) -> np.ndarray:
        return expit(by_arm(0, 0.5 * rows.age, 0.8 * (rows.channel == "app") - 0.3) + by_arm(0.5 * rows.spend - 1))

    bandit = Bandit(contexts=customers, means=means, logger=constant(np.full(3, 1 / 3)))
    return bandit.problem(8000, random, explores=True, propensities=True, peek=True)


def routes(random: Generator) -> Problem:
    """Costs that bend with the features, and a logger that goes by the feature that drives them most."""

    def means(rows: pd.DataFrame) -> np.ndarray:
        delays = by_arm(2 * abs(rows.load), 2 + 2 * np.sin(2 * rows.rain), 3.0 * (rows.load * rows.rain > 0), 2.5)
        return -delays - by_arm(6 + 1.5 * rows.distance)

    def logger(rows: pd.DataFrame) -> np.ndarray:
        return 0.8 * softmax(by_arm(rows.distance, 0, 0.5 * rows.rain, -rows.distance), 1) + 0.05

    contexts = normal_features("distance", "load", "rain")
    bandit = Bandit(contexts=contexts, means=means, logger=logger, outcome=gaussian(2), is_cost=True)
    return bandit.problem(3000, random, explores=True, propensities=False, peek=False)


def banners(random: Generator) -> Problem:
    """The arms change nothing, but one is shown more to those who buy anyway."""
    bandit = Bandit(
        contexts=customers,
        means=lambda rows: by_arm(expit(rows.spend - 0.5)).repeat(3, 1),
        logger=lambda rows: 0.7 * softmax(by_arm(-rows.spend, 0, rows.spend), 1) + 0.1,
    )
    return bandit.problem(1000, random, explores=True, propensities=False, peek=True)


def noise_features(random: Generator) -> Problem:
    """An A/B test with 60 features that mean nothing."""
    contexts = normal_features(*(f"x{index}" for index in range(60)))
    bandit = Bandit(contexts=contexts, means=constant([0.17, 0.05]), logger=constant([0.5, 0.5]))
    return bandit.problem(3000, random, explores=True, propensities=False, peek=False)


def sparse_effects(random: Generator) -> Problem:
    """100 correlated features, of which a few drive the outcome, the effects and the logger."""
    loadings = random.normal(0, 0.3, (5, 100))

    def contexts(count: int, random: Generator) -> pd.DataFrame:
        values = random.normal(size=(count, 5)) @ loadings + random.normal(0, 0.75, (count, 100))
        return pd.DataFrame(values.astype(np.float32)).add_prefix("x")

    def means(rows: pd.DataFrame) -> np.ndarray:
        effects = by_arm(0, 0.8 * rows.x3, np.where(rows.x17 > 0, 0.8, -0.8), 0.5 * rows.x40 - 0.4)
        return effects + by_arm(5 + rows.x7 + 0.5 * rows.x8**2 + 0.5 * rows.x55)

    def logger(rows: pd.DataFrame) -> np.ndarray:
        return 0.8 * softmax(by_arm(0, -0.5 * rows.x55, 0, 0.8 * rows.x7), 1) + 0.05

    bandit = Bandit(contexts=contexts, means=means, logger=logger, outcome=gaussian(2))
    return bandit.problem(6000, random, explores=True, propensities=False, peek=True)


def thinned_misses(random: Generator) -> Problem:
    """Every click is kept, and one in twenty of the other rows."""
    bandit = Bandit(
        contexts=customers,
        means=lambda rows: expit(by_arm(0, 0.6 * rows.age, 0.3) + by_arm(0.5 * rows.spend - 3.7)),
        logger=lambda rows: 0.7 * softmax(by_arm(0.7, 0, -0.7 * rows.spend), 1) + 0.1,
        kept=lambda rows: np.where(rows.reward > 0, 1, 0.05),
    )
    return bandit.problem(160_000, random, explores=True, propensities=True, peek=False)


def thinned_strata(random: Generator) -> Problem:
    """The busiest channel and the usual arm are sampled, and the best arm in that channel is the worst elsewhere."""

    def means(rows: pd.DataFrame) -> np.ndarray:
        web = rows.channel == "web"
        return by_arm(1, np.where(web, 1.3, 0.8), np.where(web, 0.7, 1.2)) * by_arm(np.exp(0.3 * rows.spend + web))

    bandit = Bandit(
        contexts=customers,
        means=means,
        logger=constant([0.7, 0.15, 0.15]),
        outcome=lambda means, random: random.gamma(2, means / 2),
        kept=lambda rows: np.where(rows.channel == "web", 0.2, 1) * np.where(rows.arm == "arm 00", 0.25, 1),
    )
    return bandit.problem(20_000, random, explores=True, propensities=False, peek=False)


def rollout(random: Generator) -> Problem:
    """A new arm, worse on the whole, goes from 10% to 90% of the rows while the base rate rises."""
    bandit = Bandit(
        contexts=customers,
        means=lambda rows: by_arm(1, 0.82 + 0.35 * np.tanh(2 * rows.age)) * by_arm(0.2 + 0.3 * rows.day / DAYS),
        logger=lambda rows: by_arm(0.9 - 0.8 * rows.day / DAYS, 0.1 + 0.8 * rows.day / DAYS),
        drifts=True,
    )
    return bandit.problem(12_000, random, explores=True, propensities=False, peek=False)


def weekends(random: Generator) -> Problem:
    """Weekends earn more, and then the logger favours the worst arm."""

    def means(rows: pd.DataFrame) -> np.ndarray:
        base = 4 + 2 * (rows.day % 7 >= 5) + np.sin(rows.day / 20) + 0.5 * rows.spend
        return by_arm(base) + by_arm(0, 0.8 * rows.age + 0.2, -0.6)

    def logger(rows: pd.DataFrame) -> np.ndarray:
        return np.where(by_arm(rows.day % 7 >= 5), [0.15, 0.15, 0.7], [0.5, 0.35, 0.15])

    bandit = Bandit(contexts=customers, means=means, logger=logger, outcome=gaussian(2), drifts=True)
    return bandit.problem(6000, random, explores=True, propensities=False, peek=False)


def releases(random: Generator) -> Problem:
    """The base rate wanders from day to day, and each month's release has other shares of the arms."""
    base = random.normal(0, 0.08, DAYS).cumsum() + random.normal(0, 0.2, DAYS)
    shares = 0.76 * random.dirichlet(np.full(3, 0.5), DAYS // 30) + 0.08

    def means(rows: pd.DataFrame) -> np.ndarray:
        return expit(by_arm(base[rows.day.astype(int)] - base.mean() - 0.7) + by_arm(0, 0.6 * rows.spend, 0.15))

    def logger(rows: pd.DataFrame) -> np.ndarray:
        return shares[rows.day.astype(int) // 30]

    bandit = Bandit(contexts=customers, means=means, logger=logger, drifts=True)
    return bandit.problem(10_000, random, explores=True, propensities=True, peek=False)


def threshold(random: Generator) -> Problem:
    """The logger takes the second arm exactly when the score is over 0, and the arms change nothing."""
    bandit = Bandit(
        contexts=normal_features("score", "tenure"),
        means=lambda rows: by_arm(3 + np.tanh(3 * rows.score) + 0.3 * rows.tenure).repeat(2, 1),
        logger=lambda rows: by_arm(rows.score <= 0, rows.score > 0),
        outcome=gaussian(0.5),
    )
    return bandit.problem(5000, random, explores=False, propensities=False, peek=False)


def rare_tries(random: Generator) -> Problem:
    """A fixed rule, but for 2% of the rows."""
    bandit = Bandit(
        contexts=customers,
        means=lambda rows: expit(by_arm(0, 0.3 * rows.age, 0.8 * rows.spend, -0.5) - 1),
        logger=lambda rows: 0.98 * by_arm(rows.age <= 0, rows.age > 0, 0, 0) + 0.005,
    )
    return bandit.problem(15_000, random, explores=False, propensities=True, peek=False)


def safe_region(random: Generator) -> Problem:
    """Only low risks are experimented on. The second arm's gain grows with the risk, and turns to harm beyond them."""

    def means(rows: pd.DataFrame) -> np.ndarray:
        return by_arm(4 + 0.5 * rows.income) + by_arm(0, np.minimum(1.2 + 0.6 * rows.risk, 1.2 - 4 * rows.risk))

    bandit = Bandit(
        contexts=normal_features("risk", "income"),
        means=means,
        logger=lambda rows: np.where(by_arm(rows.risk < 0), [0.7, 0.3], [1.0, 0.0]),
        outcome=gaussian(1),
    )
    return bandit.problem(4000, random, explores=False, propensities=False, peek=False)
