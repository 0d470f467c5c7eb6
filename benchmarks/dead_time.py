"""How much of the gap between the best policy with no memory and the best with one a trained policy closes.

    python benchmarks/dead_time.py [--policy NAME] [--history N] [--seeds 0 1 2]

A tank's level follows its valve eight steps late, and an inflow that nobody measures drifts. The plant is linear and
the cost quadratic, so the best policy with a memory is LQG. The best with none is found by search.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.linalg import solve_discrete_are
from scipy.optimize import minimize

import ding_ext

DEAD_TIME, STEPS = 8, 200
LEAK, GAIN, DRIFT = 0.95, 0.4, 0.98
LEVEL_NOISE, INFLOW_NOISE, VALVE_COST = 0.1, 0.03, 0.2
COLUMNS = {"episode": "tank", "step": "minute", "obs": "level", "action": "valve", "cost": "cost"}
#: From the (steps, tanks) levels so far, the present one last, and the valves before it, to (tanks,) valves.
Controller = Callable[[np.ndarray, np.ndarray], np.ndarray]


def play(controller: Controller, tanks: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The (steps, tanks) levels, valves and costs. Every controller meets the same noise for a seed."""
    random = np.random.default_rng(seed)
    levels, valves = np.zeros((STEPS + 1, tanks)), np.zeros((STEPS, tanks))
    inflow = random.normal(0, INFLOW_NOISE / np.sqrt(1 - DRIFT**2), tanks)
    for step in range(STEPS):
        valves[step] = controller(levels[: step + 1], valves[:step])
        arriving = valves[step - DEAD_TIME] if step >= DEAD_TIME else 0
        levels[step + 1] = LEAK * levels[step] + GAIN * arriving + inflow + random.normal(0, LEVEL_NOISE, tanks)
        inflow = DRIFT * inflow + random.normal(0, INFLOW_NOISE, tanks)
    return levels[:-1], valves, levels[1:] ** 2 + VALVE_COST * valves**2


def cost_of(controller: Controller, tanks: int = 500, seed: int = 10_000) -> float:
    return float(play(controller, tanks, seed)[2].mean())


def as_rows(first: int, **columns: np.ndarray) -> pd.DataFrame:
    """From (steps, tanks) columns that begin at that minute."""
    minute, tank = np.indices(columns["level"].shape).reshape(2, -1)
    return pd.DataFrame(
        {"tank": tank, "minute": first + minute, **{name: each.ravel() for name, each in columns.items()}}
    )


def make_log(seed: int, tanks: int = 200) -> pd.DataFrame:
    """Each operator has a proportional gain of their own, and an unsteady hand."""
    random = np.random.default_rng([seed, 1])
    gains = random.uniform(0.05, 0.3, tanks)
    levels, valves, costs = play(lambda levels, _: -gains * levels[-1] + random.normal(0, 0.3, tanks), tanks, seed)
    return as_rows(0, level=levels, valve=valves, cost=costs)


def lqg() -> Controller:
    """LQR on the level, the inflow and the valves on their way, with a Kalman filter's estimate of the inflow."""
    size = 2 + DEAD_TIME
    plant, control, weights = np.eye(size, k=1), np.eye(size)[:, -1:], np.diag(np.eye(size)[0])
    plant[0, :3], plant[1, :3] = (LEAK, 1, GAIN), (0, DRIFT, 0)
    value = solve_discrete_are(plant, control, weights, VALVE_COST)
    feedback = (control.T @ value @ plant)[0] / (VALVE_COST + value[-1, -1])
    inflow, variance = np.zeros(0), 0.0

    def controller(levels: np.ndarray, valves: np.ndarray) -> np.ndarray:
        nonlocal inflow, variance
        sent = np.concatenate([np.zeros((DEAD_TIME + 1, levels.shape[1])), valves])[-DEAD_TIME - 1 :]
        if len(valves):
            share = variance / (variance + LEVEL_NOISE**2)
            measured = levels[-1] - LEAK * levels[-2] - GAIN * sent[0]
            inflow = DRIFT * (inflow + share * (measured - inflow))
            variance = DRIFT**2 * (1 - share) * variance + INFLOW_NOISE**2
        else:
            inflow, variance = np.zeros(levels.shape[1]), INFLOW_NOISE**2 / (1 - DRIFT**2)
        return -feedback @ np.vstack([levels[-1], inflow, sent[1:]])

    return controller


def best_without_memory() -> Controller:
    """Any odd function of the level that is linear between these knots. It is scored on other noise."""
    knots = np.array([0, 0.25, 0.5, 1, 2, 4, 8])

    def controller_of(valves: np.ndarray) -> Controller:
        return lambda levels, _: -np.sign(levels[-1]) * np.interp(np.abs(levels[-1]), knots, [0, *valves])

    found = minimize(lambda valves: cost_of(controller_of(valves), 300, 20_000), 0.2 * knots[1:], method="L-BFGS-B")
    return controller_of(found.x)


def through_predict(policy: object, most: int = 32) -> Controller:
    def controller(levels: np.ndarray, valves: np.ndarray) -> np.ndarray:
        first = max(len(valves) - most, 0)
        earlier = as_rows(first, level=levels[first:-1], valve=valves[first:])
        return np.ravel(policy.predict(as_rows(len(valves), level=levels[-1:]), history=earlier))

    return controller


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--policy", help="by default, it chooses")
    parser.add_argument("--history", type=int, help="by default, it chooses if no policy is named")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    without, best = cost_of(best_without_memory()), cost_of(lqg())
    print(f"Cost a step: {without:.3f} at best with no memory, and {best:.3f} by LQG.")
    settings = {} if arguments.history is None else {"history": arguments.history}
    for seed in arguments.seeds:
        log, began = make_log(seed), time.perf_counter()
        policy = ding_ext.fit(log, arguments.policy, seed=seed, columns=COLUMNS, **settings)
        seconds, cost = time.perf_counter() - began, cost_of(through_predict(policy))
        name = type(policy.actor.algorithm).__name__
        print(
            f"Seed {seed}: the log has {log['cost'].mean():.3f}. {name} with a history "
            f"of {policy.actor.processor.history} has {cost:.3f}, after {seconds:.0f} s: "
            f"{(without - cost) / (without - best):.0%} of the gap."
        )


if __name__ == "__main__":
    main()
