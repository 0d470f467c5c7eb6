"""Subscribers who may leave in any month. What earns most this month often loses them."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

from problems.episodes import Episodes
from problems.policies import constant, exploring, graded
from problems.problem import Problem


def adverts(random: Generator) -> Problem:
    """Adverts wear down a patience that the log shows only through noisy hours of use."""

    def simulator(act: Callable, count: int, random: Generator) -> Iterator:
        patience, plan = random.normal(0.5, 0.7, count), random.choice(["family", "single", "student"], count)
        while True:
            hours = np.exp(1 + 0.5 * patience + random.normal(0, 0.3, count))
            load = np.array([1, 2, 0])[act(pd.DataFrame(dict(hours=hours, plan=plan)))]
            patience = 0.9 * patience + 0.25 - 0.2 * load * np.where(plan == "student", 0.4, 1.3)
            yield 2 + 0.25 * load * hours, random.random(count) < expit(-2.2 - 1.5 * patience)

    def targeted(rows: pd.DataFrame) -> np.ndarray:
        return np.where(rows.plan == "student", "many", np.where(rows.hours > 4, "few", "none"))

    labels = np.array(["few", "many", "none"])
    logger = exploring(lambda rows: np.where(rows.hours > 2.5, "many", "few"), 0.5, labels)
    world = Episodes(simulator=simulator, logger=logger, labels=labels, horizon=18)
    policies = graded(targeted, constant("many"), logger, logger, labels, world.returns)
    policies |= {"none": constant("none"), "many": constant("many"), "few": constant("few")}
    return world.problem(world.table(1500, random), policies, explores=True, propensities=True)


def coupons(random: Generator) -> Problem:
    """A coupon keeps a subscriber now, and teaches them to expect one. The export cuts off those who joined late."""

    def simulator(act: Callable, count: int, random: Generator) -> Iterator:
        habit, risk = np.zeros(count), random.normal(size=count)
        while True:
            given = act(pd.DataFrame(dict(habit=habit, risk=risk))) == 0
            left = random.random(count) < expit(-2.6 + risk + np.where(given, -2, 2 * habit))
            yield 10 - 5 * given + random.normal(0, 2, count), left
            habit, risk = 0.7 * habit + 0.3 * given, 0.7 * risk + random.normal(0, 0.7, count)

    def above(risk: float) -> Callable:
        return lambda rows: np.where(rows.risk > risk, "coupon", "nothing")

    labels = np.array(["coupon", "nothing"])
    world = Episodes(
        simulator=simulator, logger=exploring(above(1.5), 0.5, labels), labels=labels, horizon=12, discount=0.97
    )
    table, months = world.table(2000, random), random.integers(4, 30, 2000)
    policies = {"always": constant("coupon"), "never": constant("nothing"), "at risk": above(0.6)}
    policies |= {"most": above(-0.7), "rarely": above(1.5), "planned": world.planned(world.table(2000, random))}
    policies["the safe ones"] = lambda rows: np.where(rows.risk < -0.5, "coupon", "nothing")
    return world.problem(table[table.step < months[table.episode]].reset_index(drop=True), policies, explores=True)
