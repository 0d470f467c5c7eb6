"""Ordering stock: an order costs today and pays later."""

from collections.abc import Callable, Iterator
from itertools import count as forever

import numpy as np
import pandas as pd
from numpy.random import Generator

from problems.episodes import Episodes
from problems.policies import constant, exploring, noisy
from problems.problem import Policy, Problem


def pharmacy(random: Generator) -> Problem:
    """Whole packs arrive the next day. Costs come from holding, from each delivery, and from rare large shortages."""

    def simulator(act: Callable, count: int, random: Generator) -> Iterator:
        stock, rate = random.integers(0, 15, count), random.choice([2, 3, 5], count)
        for day in forever():
            packs = act(pd.DataFrame(dict(stock=stock, usual_demand=rate, weekday=day % 7)))
            demand = random.negative_binomial(3, 3 / (3 + rate * (1.6 if day % 7 == 4 else 0.9)))
            short, stock = np.maximum(demand - stock, 0), np.maximum(stock - demand, 0)
            yield -(0.2 * stock + 3 * short + 2 * (packs > 0)), False
            stock = stock + 4 * packs

    def ordering(below: float, up_to: float) -> Policy:
        """Both are in days of demand."""

        def act(rows: pd.DataFrame) -> np.ndarray:
            packs = np.ceil((up_to * rows.usual_demand - rows.stock) / 4).clip(0, 4)
            return np.where(rows.stock < below * rows.usual_demand, packs, 0).astype(int)

        return act

    labels = np.arange(5)
    logger = exploring(ordering(1.5, 3), 0.25, labels)
    world = Episodes(simulator=simulator, logger=logger, labels=labels, horizon=28, discount=0.98, is_cost=True)
    policies = {"the rule": ordering(1.5, 3), "earlier": ordering(2.8, 4), "late": ordering(0.5, 2)}
    policies |= {"hoarding": ordering(9, 12), "a pack a day": constant(1), "top up": ordering(2.5, 2.5)}
    policies["planned"] = world.planned(world.table(300, random))
    return world.problem(world.table(300, random), policies, explores=True)


def grocer(random: Generator) -> Problem:
    """Any amount can be ordered, a fifth spoils each night, and yesterday's sales hint at a demand that wanders."""

    def simulator(act: Callable, count: int, random: Generator) -> Iterator:
        stock, sold, level = random.uniform(5, 15, count), np.full(count, 10.0), random.normal(0, 0.3, count)
        while True:
            order = np.clip(act(pd.DataFrame(dict(stock=stock, sold_yesterday=sold))), 0, 40)
            level = 0.9 * level + random.normal(0, 0.13, count)
            sold = np.minimum(stock, 10 * np.exp(level) * random.gamma(16, 1 / 16, count))
            yield 2 * sold - order, False
            stock = 0.8 * (stock - sold) + order

    def ordering(base: float, by_sales: float) -> Policy:
        return lambda rows: (base + by_sales * rows.sold_yesterday - 0.5 * rows.stock).to_numpy().clip(0, 40)

    world = Episodes(simulator=simulator, logger=noisy(ordering(19, 0.2), 3, 0, 40), horizon=40, discount=0.99)
    policies = {"the rule": ordering(19, 0.2), "lean": ordering(14, 0.2), "follows sales": ordering(7, 1)}
    policies |= {"starved": ordering(6, 0.1), "glut": ordering(27, 0.2), "a little more": ordering(20.5, 0.2)}
    policies["standing order"] = constant(10.0)
    return world.problem(world.table(250, random), policies, explores=True)
