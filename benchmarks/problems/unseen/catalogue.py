"""Bandits with many arms, categories with many levels, gaps, and rewards with long tails."""

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit, softmax

from problems.arms import Bandit
from problems.problem import Problem


def shelf(random: Generator) -> Problem:
    """24 items, shown by their popularity. A tenth of the visits end in a basket of lognormal value."""
    regions = pd.Index([f"region {index}" for index in range(15)])
    tastes, appeal = random.normal(0, 0.5, (15, 2)) @ random.normal(0, 0.7, (2, 24)), random.normal(0, 0.35, 24)
    popularity = 1 / np.arange(1, 25) ** 0.8

    def contexts(count: int, random: Generator) -> pd.DataFrame:
        return pd.DataFrame(dict(region=random.choice(regions, count), visits=random.geometric(0.3, count)))

    def means(rows: pd.DataFrame) -> np.ndarray:
        return 5 * np.exp(tastes[regions.get_indexer(rows.region)] + appeal) * rows.visits.to_numpy()[:, None] ** 0.3

    def outcome(means: np.ndarray, random: Generator) -> np.ndarray:
        return means * 10 * (random.random(len(means)) < 0.1) * random.lognormal(-0.32, 0.8, len(means))

    def logger(rows: pd.DataFrame) -> np.ndarray:
        return np.tile(popularity / popularity.sum(), (len(rows), 1))

    bandit = Bandit(contexts=contexts, means=means, logger=logger, outcome=outcome)
    return bandit.problem(20_000, random, explores=True, propensities=True, peek=False)


def referrals(random: Generator) -> Problem:
    """Eight clinics, and counts of sessions attended. A missing score matters both to the logger and to the outcome."""
    slopes, habits = random.normal(0, 0.25, (3, 8)), random.normal(0, 0.6, (3, 8))

    def contexts(count: int, random: Generator) -> pd.DataFrame:
        score = np.where(random.random(count) < 0.25, np.nan, random.normal(size=count))
        return pd.DataFrame(
            dict(score=score, miles=random.lognormal(1, 1, count), insured=random.integers(2, size=count))
        )

    def inputs(rows: pd.DataFrame) -> np.ndarray:
        return np.stack([rows.score.fillna(-1.5), 2 * expit(rows.miles - 4) - 1, 2 * rows.insured - 1], 1).astype(float)

    bandit = Bandit(
        contexts=contexts,
        means=lambda rows: np.exp(inputs(rows) @ (slopes * 0.6 + [[0.3], [-0.3], [0.1]]) + 0.5),
        logger=lambda rows: 0.84 * softmax(inputs(rows) @ habits, 1) + 0.02,
        outcome=lambda means, random: random.poisson(means * random.gamma(3, 1 / 3, len(means))).astype(float),
    )
    return bandit.problem(7000, random, explores=True, propensities=False, peek=False)
