"""How often a verdict is right, over pairs of a log and a policy whose true returns are known.

    python benchmarks/verdicts.py WORK [--heating FILE] [--only LOG...]

FILE is a simulator of heated buildings, with make_log, logged_policy and truth. Each result is kept in WORK.
"""

import argparse
import runpy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harness
import numpy as np

#: Each log gets these beside its rules: a policy that has learned, a clone, and two untrained ones.
TRAINED = {
    "trained": (None, 5000, 0),
    "cloned": ("bc", 2000, 0),
    "untrained": (None, 1, 1),
    "untrained 2": ("bc", 1, 2),
}
EPISODES = 200
RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Problem:
    dataset: Any
    algorithm: str
    logging: Callable
    rules: dict[str, Callable]
    #: From a policy and an objective to its mean return.
    truth: Callable[[Callable, Any], float]


def gym_problem(env_id: str, algorithm: str, logging: Callable, episodes: int, rules: dict[str, Callable]) -> Problem:
    from playing import steps_of

    from ding_ext import OfflineDataset

    def steps(policy: Callable, seeds: range) -> Iterator[tuple[int, dict]]:
        return steps_of(policy, env_id, seeds)

    def truth(policy: Callable, objective: Any) -> float:
        weights, counts, total = np.pad(objective.weights, (0, 500)), np.zeros(EPISODES, int), 0.0
        for index, step in steps(policy, range(EPISODES)):
            total, counts[index] = total + weights[counts[index]] * step["reward"], counts[index] + 1
        return total / EPISODES

    rows = [step for _, step in sorted(steps(logging, range(1000, 1000 + episodes)), key=lambda each: each[0])]
    dataset = OfflineDataset.from_arrays(**{name: np.array([row[name] for row in rows]) for name in rows[0]})
    return Problem(dataset, algorithm, logging, rules, truth)


def pendulum(logging: str, episodes: int) -> Problem:
    from dizoo_examples.pendulum_log import controller

    def scripted(noise: float, gain: float = 1) -> Callable:
        def act(obs: np.ndarray) -> np.ndarray:
            torque = gain * np.array([[controller(each)] for each in obs]).clip(-2, 2)
            return (torque + RANDOM.normal(0, noise, torque.shape)).clip(-2, 2).astype(np.float32)

        return act

    rules = {"scripted": scripted(0), "noisier": scripted(5), "reversed": scripted(0.5, -1)}
    rules["random"] = lambda obs: RANDOM.uniform(-2, 2, (len(obs), 1)).astype(np.float32)
    return gym_problem("Pendulum-v1", "iql", rules.get(logging, scripted(2.5)), episodes, rules)


def cartpole(noise: float, episodes: int) -> Problem:
    def balancing(noise: float) -> Callable:
        def act(obs: np.ndarray) -> np.ndarray:
            push = obs @ np.array([0.1, 0.5, 10, 2]) > 0
            return np.where(RANDOM.random(len(obs)) < noise, RANDOM.integers(2, size=len(obs)), push)

        return act

    rules = {"balancing": balancing(0), "calmer": balancing(noise - 0.15), "left": lambda obs: np.zeros(len(obs), int)}
    rules["by the angle"] = lambda obs: (obs[:, 2] > 0).astype(int)
    return gym_problem("CartPole-v1", "discrete_iql", balancing(noise), episodes, rules)


def fares_problem(trips: int) -> Problem:
    from tables import COLUMNS

    from ding_ext import load_dataset
    from dizoo_examples import fares

    def truth(policy: Callable, _: Any) -> float:
        names = fares.FARES.index.to_numpy()
        return fares.revenue(
            policy if policy is fares.desk else lambda rows: np.asarray(policy(rows))[:, None] == names
        )

    rules = {name: lambda rows, name=name: np.full(len(rows), name) for name in ("standard", "peak", "premium")}
    rules["by route"] = lambda rows: np.where(rows.route == "capital", "peak", "standard")
    return Problem(load_dataset(fares.make_log(trips), columns=COLUMNS), "discrete_iql", fares.desk, rules, truth)


def heating_problem(file: Path, days: int) -> Problem:
    from ding_ext import load_dataset

    heating = runpy.run_path(str(file))
    features = ["indoor_temp", "outdoor_temp", "price", "hour", "occupied", "grid_limit", "weekday", "weather"]
    columns = dict(
        episode="site_id", step="timestamp", action="heater", cost="cost", action_mask="allowed", obs=features
    )
    dataset = load_dataset(heating["make_log"](days), columns=columns)

    def thermostat(target: Callable) -> Callable:
        def act(rows: Any) -> np.ndarray:
            below = target(rows) - rows.indoor_temp.fillna(20)
            high, off = (below > 1) & (rows.grid_limit == 0), (below < -1) & (rows.indoor_temp >= 14)
            return np.where(high, "high", np.where(off, "off", "low"))

        return act

    def truth(policy: Callable, objective: Any) -> float:
        def with_mask(rows: Any) -> np.ndarray:
            off, high = np.where(rows.indoor_temp >= 14, "off|", ""), np.where(rows.grid_limit == 0, "|high", "")
            return policy(rows.assign(allowed=np.char.add(np.char.add(off, "low"), high)))

        starts = np.resize(np.arange(0, days * 24 - objective.horizon + 1, objective.horizon), 800)
        return -heating["truth"](with_mask, 800, objective.horizon, objective.discount, start_hour=starts)[
            "discounted_cost"
        ]

    rules = {"thermostat": thermostat(lambda rows: 20.5), "hot": thermostat(lambda rows: 24)}
    rules["set back"] = thermostat(lambda rows: np.where(rows.hour.between(4, 15), 20.5, 15))
    rules["cold"] = thermostat(lambda rows: 16)
    return Problem(dataset, "discrete_iql", heating["logged_policy"](), rules, truth)


def trained(problem: Problem, algorithm: str | None, steps: int, seed: int, folder: Path) -> Any:
    from ding.framework import OfflineRLContext, task

    import ding_ext

    if not (folder / "ckpt/final.pth.tar").exists():
        cfg, policy = ding_ext.make_policy(
            algorithm or problem.algorithm, problem.dataset, exp_name=str(folder), seed=seed
        )
        with task.start(ctx=OfflineRLContext()):
            task.use(ding_ext.OfflineMemoryDataFetcher(cfg, problem.dataset))
            task.use(ding_ext.OfflineTrainer(cfg, policy))
            task.use(ding_ext.OfflineCheckpointer(cfg, policy))
            task.run(max_step=steps)
    return ding_ext.load_policy(folder)


def judged(problem: Problem, name: str, folder: Path) -> dict:
    from ding_ext.estimates.returns import compare

    policy = problem.rules[name] if name in problem.rules else trained(problem, *TRAINED[name], folder)
    result = compare(policy, problem.dataset)
    logged, own = (
        problem.truth(getattr(each, "predict", each), result.objective) for each in (problem.logging, policy)
    )
    gain = {name: getattr(result, name) for name in ("value", "low", "high", "warnings")}
    return dict(logged=logged, gain=own - logged, verdict=result.verdict, **gain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--heating", type=Path)
    parser.add_argument("--only", nargs="+")
    args = parser.parse_args()
    logs = {"fares": (fares_problem, 3000), "fares-small": (fares_problem, 300)}
    logs.update({"pendulum-noisy": (pendulum, "noisy", 200), "pendulum-random": (pendulum, "random", 50)})
    logs.update({"cartpole-noisy": (cartpole, 0.7, 300), "cartpole-random": (cartpole, 1.0, 500)})
    if args.heating:
        logs.update(
            {"heating": (heating_problem, args.heating, 365), "heating-small": (heating_problem, args.heating, 60)}
        )
    args.work.mkdir(parents=True, exist_ok=True)
    print("| Log | Rows | Pairs | Better | Worse | Unclear | Wrong | Gains of a tenth found | Intervals that hold |")
    print("|---" * 9 + "|")
    for log in args.only or logs:
        RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state
        problem, results = logs[log][0](*logs[log][1:]), args.work / f"{log}.json"
        names = [*TRAINED, *problem.rules]
        found = [harness.kept(results, name, judged, problem, name, args.work / f"{log}-{name}") for name in names]
        verdicts = [each["verdict"] for each in found]
        wrong = sum(each["verdict"] == ("worse" if each["gain"] > 0 else "better") for each in found)
        gainers = [each["verdict"] == "better" for each in found if each["gain"] >= abs(each["logged"]) / 10]
        hold = [each["low"] <= each["gain"] <= each["high"] for each in found if not each["warnings"]]
        cells = [
            log,
            f"{len(problem.dataset):,}",
            len(found),
            *map(verdicts.count, ("better", "worse", "unclear")),
            wrong,
        ]
        cells += [f"{sum(each)} of {len(each)}" for each in (gainers, hold)]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    harness.quiet_single_thread()
    main()
