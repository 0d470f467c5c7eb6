"""Tables of 60 to 1,000 short episodes, with noisy rewards and payouts at the end."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

from problems.episodes import Episodes
from problems.policies import constant, exploring, graded, uniform
from problems.problem import PEEKED, Problem


def clinic(random: Generator) -> Problem:
    """A treatment costs 1 and adds 1 to health. The eighth day pays 5 times the health that it began with."""

    def simulator(act: Callable, count: int, random: Generator) -> Iterator:
        health = np.zeros(count)
        for day in range(8):
            treated = act(pd.DataFrame(dict(day=day, health=health))) == 0
            yield 5 * health * (day == 7) - treated, day == 7
            health = health + treated

    def best(rows: pd.DataFrame) -> np.ndarray:
        return np.where(rows.day < 6.5, "treat", "wait")

    labels = np.array(["treat", "wait"])
    world = Episodes(simulator=simulator, logger=uniform(labels), labels=labels, horizon=8)
    policies = graded(best, constant("wait"), world.logger, world.logger, labels, world.returns)
    policies |= {"never": constant("wait"), "planned": world.planned(world.table(60, random))}
    policies["until 3"] = lambda rows: np.where(rows.health < 2.5, "treat", "wait")
    return world.problem(world.table(60, random), policies, explores=True)


def tutoring(random: Generator) -> Problem:
    """Hard lessons teach most, but tire. The only reward is passing the exam after the tenth."""

    def simulator(act: Callable, count: int, random: Generator) -> Iterator:
        skill, fatigue = random.normal(0, 0.7, count), np.zeros(count)
        for lesson in range(10):
            kind = act(pd.DataFrame(dict(lesson=lesson, skill=skill, fatigue=fatigue)))
            skill = skill + np.array([0.12, 0.6, 0])[kind] * (1 - fatigue) + random.normal(0, 0.1, count)
            fatigue = (fatigue + np.array([0.1, 0.3, -0.7])[kind] + random.normal(0, 0.05, count)).clip(0, 1)
            yield 1.0 * (random.random(count) < expit(2 * (skill - 1.6))) * (lesson == 9), lesson == 9

    def best(rows: pd.DataFrame) -> np.ndarray:
        return np.where(rows.fatigue < 0.45, "hard", "rest")

    labels = np.array(["easy", "hard", "rest"])
    logger = exploring(lambda rows: np.where(rows.skill > 0.5, "hard", "easy"), 0.6, labels)
    world = Episodes(simulator=simulator, logger=logger, labels=labels, horizon=10)
    table, policies = world.table(500, random), graded(best, constant("rest"), logger, logger, labels, world.returns)
    policies |= {"always hard": constant("hard"), "always easy": constant("easy"), PEEKED: world.planned(table)}
    return world.problem(table, policies, explores=True)


def machines(random: Generator) -> Problem:
    """Pushing a machine earns more and wears it. A breakdown ends the episode; the others are cut off."""

    def simulator(act: Callable, count: int, random: Generator) -> Iterator:
        wear, model = random.uniform(0, 0.4, count), random.choice(["new", "old"], count)
        while True:
            mode = act(pd.DataFrame(dict(wear=wear, model=model)))
            output = np.array([3, 2, -1])[mode] * np.where(mode == 2, 1, 1 - wear / 2) + random.normal(0, 1, count)
            worn = np.array([0.14, 0.06, 0])[mode] * np.where(model == "old", 1.5, 1) * random.gamma(4, 0.25, count)
            wear = np.where(mode == 2, 0, wear + worn)
            broken = random.random(count) < expit(10 * (wear - 1))
            yield output - 10 * broken, broken

    def serviced_at(limit: float, otherwise: str) -> Callable:
        return lambda rows: np.where(rows.wear > limit, "service", otherwise)

    labels = np.array(["push", "run", "service"])
    logger = exploring(serviced_at(0.7, "run"), 0.45, labels)
    world = Episodes(simulator=simulator, logger=logger, labels=labels, horizon=25, discount=0.97)
    policies = graded(serviced_at(0.35, "push"), constant("push"), logger, logger, labels, world.returns)
    policies |= {"never serviced": constant("run"), "careful": serviced_at(0.4, "run")}
    policies["planned"] = world.planned(world.table(200, random))
    return world.problem(world.table(200, random), policies, explores=True, propensities=True)


def placebo(random: Generator) -> Problem:
    """Calls change nothing, but go mostly to the leads that are warm, and so likely to sign."""

    def simulator(act: Callable, count: int, random: Generator) -> Iterator:
        interest, size = random.normal(size=(2, count))
        for week in range(6):
            act(pd.DataFrame(dict(week=week, interest=interest, size=size)))
            interest = 0.85 * interest + random.normal(0, 0.5, count)
            signed = (random.random(count) < expit(1.5 * interest)) * (week == 5)
            yield signed * 10 * np.exp(0.3 * size) + random.normal(0.2, 0.5, count), week == 5

    def warm(rows: pd.DataFrame) -> np.ndarray:
        return np.where(rows.interest > 0, "call", "wait")

    labels = np.array(["call", "mail", "wait"])
    world = Episodes(simulator=simulator, logger=exploring(warm, 0.5, labels), labels=labels, horizon=6)
    table = world.table(1000, random)
    policies = {"always call": constant("call"), "always mail": constant("mail"), "warm leads": warm}
    policies |= {"uniform": uniform(labels), "planned": world.planned(world.table(1000, random))}
    return world.problem(table, {**policies, PEEKED: world.planned(table)}, explores=True)
