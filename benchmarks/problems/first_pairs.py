"""Eight logs on which the first estimates were designed, each with four rules and four networks.

Their horizons and discounts are the product's defaults for them.
"""

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd

from problems.policies import chances, constant
from problems.problem import Log, Policy, Problem, Training

EPISODES, DISCOUNT = 2000, 0.99


def problem(log: Log, algorithm: str, horizon: int, logger: Policy, rules: dict, returns: Callable) -> Problem:
    networks = {"trained": Training(algorithm, 5000), "cloned": Training("bc", 2000)}
    networks |= {"untrained": Training(algorithm, 1, seed=1), "untrained 2": Training("bc", 1, seed=2)}
    objective = dict(horizon=horizon, discount=DISCOUNT, returns=partial(returns, horizon=horizon))
    return Problem(log=log, explores=True, logger=logger, policies=networks | rules, **objective)


def played(env_id: str, logger: Policy, episodes: int) -> Log:
    from playing import steps_of

    steps = sorted(steps_of(logger, env_id, range(1000, 1000 + episodes)), key=lambda each: each[0])
    return Log({name: np.array([step[name] for _, step in steps]) for name in steps[0][1]})


def pendulum_returns(policy: Policy, horizon: int) -> np.ndarray:
    """Pendulum-v1, for all episodes at once."""
    angle, speed = np.random.default_rng(0).uniform(-1, 1, (2, EPISODES)) * [[np.pi], [1]]
    returns = np.zeros(EPISODES)
    for step in range(horizon):
        torque = policy(np.stack([np.cos(angle), np.sin(angle), speed], 1).astype(np.float32))[:, 0].clip(-2, 2)
        returns -= DISCOUNT**step * (((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = (speed + 0.05 * (15 * np.sin(angle) + 3 * torque)).clip(-8, 8)
        angle = angle + 0.05 * speed
    return returns


def pendulum(logging: str, episodes: int) -> Problem:
    from dizoo_examples.pendulum_log import controller

    random = np.random.default_rng(0)

    def scripted(noise: float, gain: float = 1) -> Policy:
        def act(obs: np.ndarray) -> np.ndarray:
            torque = gain * np.array([[controller(each)] for each in obs]).clip(-2, 2)
            return (torque + random.normal(0, noise, torque.shape)).clip(-2, 2).astype(np.float32)

        return act

    rules = {"scripted": scripted(0), "noisier": scripted(5), "reversed": scripted(0.5, -1)}
    rules["random"] = lambda obs: random.uniform(-2, 2, (len(obs), 1)).astype(np.float32)
    logger = rules.get(logging, scripted(2.5))
    return problem(played("Pendulum-v1", logger, episodes), "iql", 200, logger, rules, pendulum_returns)


def cartpole_returns(policy: Policy, horizon: int) -> np.ndarray:
    envs = gymnasium.make_vec("CartPole-v1", EPISODES, vectorization_mode="vector_entry_point")
    obs, returns, running = envs.reset(seed=0)[0], np.zeros(EPISODES), np.ones(EPISODES, bool)
    for step in range(horizon):
        obs, rewards, terminated, _, _ = envs.step(np.asarray(policy(obs), int))
        returns += DISCOUNT**step * rewards * running
        running &= ~terminated
    return returns


def cartpole(noise: float, episodes: int) -> Problem:
    random = np.random.default_rng(0)

    def balancing(noise: float) -> Policy:
        def act(obs: np.ndarray) -> np.ndarray:
            push = obs @ np.array([0.1, 0.5, 10, 2]) > 0
            return np.where(random.random(len(obs)) < noise, random.integers(2, size=len(obs)), push)

        return act

    rules = {"balancing": balancing(0), "calmer": balancing(noise - 0.15), "left": constant(0)}
    rules["by the angle"] = lambda obs: (obs[:, 2] > 0).astype(int)
    log = played("CartPole-v1", balancing(noise), episodes)
    longest = int(log.load().episode_lengths.max())
    return problem(log, "discrete_iql", longest, balancing(noise), rules, cartpole_returns)


def fares(trips: int) -> Problem:
    from tables import COLUMNS

    from dizoo_examples.fares import DAYS, FARES, desk, make_log, revenue

    def returns(policy: Policy, horizon: int) -> float:
        return revenue(lambda rows: chances(policy(rows), FARES.index.to_numpy()))

    rules = {name: constant(name) for name in ("standard", "peak", "premium")}
    rules["by route"] = lambda rows: np.where(rows.route == "capital", "peak", "standard")
    return problem(Log(make_log(trips), dict(columns=COLUMNS)), "discrete_iql", DAYS, desk, rules, returns)


def buildings(days: int, horizon: int, heating: Path) -> Problem:
    simulator = runpy.run_path(str(heating))
    features = ["indoor_temp", "outdoor_temp", "price", "hour", "occupied", "grid_limit", "weekday", "weather"]
    columns = dict(episode="site_id", step="timestamp", action="heater", cost="cost", action_mask="allowed")
    log = Log(simulator["make_log"](days), dict(columns={**columns, "obs": features}))

    def thermostat(target: Callable) -> Policy:
        def act(rows: pd.DataFrame) -> np.ndarray:
            below = target(rows) - rows.indoor_temp.fillna(20)
            high, off = (below > 1) & (rows.grid_limit == 0), (below < -1) & (rows.indoor_temp >= 14)
            return np.where(high, "high", np.where(off, "off", "low"))

        return act

    def returns(policy: Policy, horizon: int) -> np.ndarray:
        """An action that is not allowed is played as "low"."""
        starts = np.resize(np.arange(0, days * 24 - horizon + 1, horizon), 800)
        sites, total = simulator["Sim"](len(starts), 123, starts), np.zeros(len(starts))
        for step in range(horizon):
            rows, legal = sites.frame(), sites.legal()
            allowed = np.array(["low", "off|low", "low|high", "off|low|high"])[legal @ [1, 0, 2]]
            taken = chances(policy(rows.assign(allowed=allowed)), simulator["ACTIONS"]) * legal
            total -= DISCOUNT**step * sites.step(np.where(taken.any(1), taken.argmax(1), 1))
        return total

    rules = {"thermostat": thermostat(lambda rows: 20.5), "hot": thermostat(lambda rows: 24)}
    rules["set back"] = thermostat(lambda rows: np.where(rows.hour.between(4, 15), 20.5, 15))
    rules["cold"] = thermostat(lambda rows: 16)
    return problem(log, "discrete_iql", horizon, simulator["logged_policy"](), rules, returns)
