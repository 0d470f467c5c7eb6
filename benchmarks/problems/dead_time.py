"""Plants that answer a valve some steps late, logged by a PI controller. A row shows neither the delay nor the sum."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count as forever

import numpy as np
import pandas as pd
from numpy.random import Generator

from problems.episodes import Episodes
from problems.problem import Policy, Problem

HORIZON = 100


def controller(gain: float, integral_gain: float, noise: float = 0, persistence: float = 0) -> Policy:
    """Its state is (rows, 2): the integral term, and a dither that keeps `persistence` of itself each step."""
    random = np.random.default_rng(0)

    def act(rows: pd.DataFrame, state: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        error = (rows.setpoint - rows.reading).to_numpy()
        integral, dither = np.zeros((2, len(rows))) if state is None else np.asarray(state).T
        integral = (integral + integral_gain * error).clip(-0.5, 0.5)
        dither = persistence * dither + random.normal(0, noise * np.sqrt(1 - persistence**2), len(rows))
        return (0.5 + gain * error + integral + dither).clip(0, 1), np.stack([integral, dither], 1)

    return act


def proportional(gain: float) -> Policy:
    return lambda rows: (0.5 + gain * (rows.setpoint - rows.reading).to_numpy()).clip(0, 1)


@dataclass(frozen=True, kw_only=True)
class Plant:
    dead_time: int
    #: The time constants of first-order lags in series.
    lags: tuple[float, ...]
    #: From the true level and the setpoint.
    reward: Callable[[np.ndarray, np.ndarray], np.ndarray]
    sensor_noise: float = 0.0
    is_cost: bool = False

    def simulate(self, act: Callable, count: int, random: Generator) -> Iterator:
        """A valve from 0 to 1 holds the level between -5 and 5. The setpoint moves at half time."""
        levels, load = np.zeros((len(self.lags), count)), random.normal(0, 0.5, count)
        valves = [np.full(count, 0.5)] * self.dead_time
        for step in forever():
            if step in (0, HORIZON // 2):
                setpoint = random.uniform(-2, 2, count)
            reading = levels[-1] + random.normal(0, self.sensor_noise, count)
            valves.append(np.clip(act(pd.DataFrame(dict(reading=reading, setpoint=setpoint))), 0, 1))
            load = 0.98 * load + random.normal(0, 0.1, count)
            inflow = 10 * (valves.pop(0) - 0.5) + load
            for level, lag in zip(levels, self.lags, strict=True):
                level += (inflow - level) / lag
                inflow = level
            yield self.reward(levels[-1], setpoint), False

    def problem(self, tuning: tuple[float, float], dither: tuple[float, float], random: Generator) -> Problem:
        gain, integral_gain = tuning
        logger = controller(*tuning, *dither)
        world = Episodes(simulator=self.simulate, logger=logger, horizon=HORIZON, is_cost=self.is_cost, population=4000)
        factors = {"same tuning": 1, "sluggish": 0.5, "brisk": 1.7, "unstable": 7}
        policies = {name: controller(factor * gain, factor * integral_gain) for name, factor in factors.items()}
        policies["winds up"] = controller(gain, 4 * integral_gain)
        policies |= {"P only": proportional(gain), "strong P": proportional(3 * gain)}
        return world.problem(world.table(80, random), policies, explores=dither[0] >= 0.05)


def on_target(level: np.ndarray, setpoint: np.ndarray) -> np.ndarray:
    return np.exp(-np.square((level - setpoint) / 0.5))


def oven(random: Generator) -> Problem:
    return Plant(dead_time=5, lags=(12,), reward=on_target).problem((0.06, 0.005), (0.003, 0), random)


def dryer(random: Generator) -> Problem:
    """It earns more the hotter it runs, up to a limit that the logged controller seldom crosses."""

    def reward(level: np.ndarray, setpoint: np.ndarray) -> np.ndarray:
        return 2 + 0.2 * level - abs(level - setpoint) - 10 * (level > 2.6)

    plant = Plant(dead_time=8, lags=(10, 4), reward=reward, sensor_noise=0.05)
    return plant.problem((0.05, 0.003), (0.001, 0), random)


def mixer(random: Generator) -> Problem:
    """The valve has white noise on it."""
    plant = Plant(dead_time=3, lags=(8,), reward=lambda level, setpoint: -abs(level - setpoint), is_cost=True)
    return plant.problem((0.06, 0.007), (0.1, 0), random)


def boiler(random: Generator) -> Problem:
    """The valve has a slow dither on it, as in a plant test."""
    plant = Plant(dead_time=6, lags=(15, 3), reward=on_target, sensor_noise=0.1)
    return plant.problem((0.07, 0.004), (0.08, 0.8), random)
