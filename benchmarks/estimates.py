"""How well estimates rank walking policies, beside d3rlpy's FQE.

    python benchmarks/estimates.py LOGS DOPE WORK [--only TASK...] [--libraries NAME...]

LOGS holds the mixed logs that docs/benchmarks.md describes, and DOPE the published policies as npz files. Each result
is kept in WORK, and only the missing ones are run. d3rlpy's settings are tuned on the first task's DOPE policies.
"""

import argparse
import json
import subprocess
import time
from functools import partial
from pathlib import Path

import harness
import numpy as np
from candidates import ENVS, policy_at, true_returns

HORIZON = 1000
#: A discount, and the steps between targets that carry value back that far.
D3RLPY_GRID = [(0.99, 25), (0.998, 5)]


def ours(path: Path, dataset: object) -> dict:
    from ding_ext import estimate_return

    policy, began = policy_at(path), time.process_time()
    found = estimate_return(policy, dataset, horizon=HORIZON, discount=1.0)
    figures = {name: getattr(found, name) for name in ("value", "low", "high", "trusted", "warnings")}
    return dict(figures, verdict=found.improvement.verdict, seconds=time.process_time() - began)


def d3rlpy(path: Path, dataset: object, work: Path, setting: tuple[float, int]) -> dict:
    """It gets the policy's actions worked out beforehand, which is not counted in its time."""
    batch, policy = dataset[:], policy_at(path)
    actions = {f"own_{name}": getattr(policy, "predict", policy)(batch[name].numpy()) for name in ("obs", "next_obs")}
    np.savez(work / "log.npz", lengths=dataset.episode_lengths, **batch, **actions)
    command = harness.peer_command("d3rlpy_fqe.py", work / "log.npz", *setting)
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])


def row(name: str, true: np.ndarray, found: list[dict]) -> tuple[float, str]:
    from scipy.stats import spearmanr

    values, seconds = np.array([each["value"] for each in found]), [each["seconds"] for each in found]
    spearman, regret = spearmanr(values, true).statistic, (true.max() - true[values.argmax()]) / np.ptp(true)
    trusted = [
        each["low"] <= value <= each["high"] for each, value in zip(found, true, strict=True) if each.get("trusted")
    ]
    more = f"{sum(trusted)} of {len(trusted)}" if trusted else "", f"{seconds[0]:.0f}", f"{np.median(seconds[1:]):.0f}"
    return spearman, f"| {name} | {spearman:.2f} | {regret:.2f} | {' | '.join(more)} |"


def d3rlpy_row(task: str, truth: dict[Path, float], dataset: object, work: Path, setting: tuple[float, int]) -> float:
    results, true = work / f"{task}-d3rlpy-{setting[0]}.json", np.array(list(truth.values()))
    found = [harness.kept(results, path, d3rlpy, path, dataset, work, setting) for path in truth]
    spearman, line = row(f"d3rlpy's FQE, discount {setting[0]}, {len(true)} policies", true, found)
    print(line, flush=True)
    return spearman


def main() -> None:
    from ding_ext import load_dataset

    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("logs", "dope", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", nargs="+", choices=ENVS, default=list(ENVS))
    parser.add_argument("--libraries", nargs="+", choices=("ours", "d3rlpy"), default=["ours", "d3rlpy"])
    args, grid = parser.parse_args(), D3RLPY_GRID
    args.work.mkdir(parents=True, exist_ok=True)
    for task in args.only:
        log = args.logs / f"{task}-mixed.hdf5"
        truth, dataset = true_returns(task, log, args.dope, args.work), load_dataset(log)
        true = np.array(list(truth.values()))
        print(
            f"\n| {task}, {len(true)} policies from {true.min():,.0f} to {true.max():,.0f} | Spearman | Regret ", end=""
        )
        print(
            "| Trusted intervals that hold the truth | Seconds for the first | For each further |\n" + "|---" * 6 + "|"
        )
        if "ours" in args.libraries:
            found = [harness.kept(args.work / f"{task}-ours.json", path, ours, path, dataset) for path in truth]
            print(row("ours", true, found)[1], flush=True)
        if "d3rlpy" in args.libraries:
            if len(grid) > 1:
                published = {path: value for path, value in truth.items() if path.suffix == ".npz"}
                grid = [max(grid, key=partial(d3rlpy_row, task, published, dataset, args.work))]
            d3rlpy_row(task, truth, dataset, args.work, grid[0])


if __name__ == "__main__":
    harness.quiet_single_thread()
    main()
