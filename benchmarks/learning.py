"""Mean return over 50 episodes after 10,000 updates, for three seeds, with d3rlpy beside us.

    python benchmarks/learning.py LOGS WORK [--only NAME...] [--jobs N]

LOGS holds pendulum_replay.h5 and cartpole_replay.h5. The whole table takes hours, so each result is kept in WORK
and only the missing ones are run.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harness import peer_command
from logs import random_play

STEPS, EPISODES, SEEDS = 10_000, 50, (0, 1, 2)
RANDOM = "random_pendulum.h5"


@dataclass(frozen=True)
class Case:
    policy: str
    log: str = "pendulum_replay.h5"
    env: str = "Pendulum-v1"
    in_d3rlpy: bool = True
    precision: str = "fp32"


CASES = {
    "discrete_cql": Case("discrete_cql", "cartpole_replay.h5", "CartPole-v1"),
    "bcq": Case("bcq"),
    "iql": Case("iql"),
    "iql_random": Case("iql", RANDOM),
    "td3_bc": Case("td3_bc"),
    "cql": Case("cql"),
    "edac": Case("edac", in_d3rlpy=False),
    "dt": Case("dt"),
    "td3_bc_bf16": Case("td3_bc", in_d3rlpy=False, precision="bf16"),
}


def ours(case: Case, log: Path, seed: int, run: Path) -> float:
    flags = dict(data=log, policy=case.policy, env=case.env, steps=STEPS, seed=seed, out=run)
    settings = dict(eval_every=STEPS, eval_episodes=EPISODES, precision=case.precision)
    command = [sys.executable, "-m", "ding_ext", "train", "--resume", *(f"--{k}={v}" for k, v in flags.items())]
    subprocess.run(
        [*command, *(f"--set=offline.{k}={v}" for k, v in settings.items())], check=True, capture_output=True
    )
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["eval/episode_return"]


def theirs(case: Case, log: Path, seed: int) -> float:
    command = peer_command("d3rlpy_learning.py", case.policy, log, case.env, seed, STEPS, EPISODES)
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])["return"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--libraries", nargs="+", choices=["ours", "d3rlpy"], default=["ours", "d3rlpy"])
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    args.work.mkdir(parents=True, exist_ok=True)
    if not (args.work / RANDOM).exists():
        random_play("Pendulum-v1", 100_000, args.work / RANDOM)

    def result(key: tuple[str, str, int]) -> float:
        library, name, seed = key
        case, kept = CASES[name], args.work / f"{library}-{name}-{seed}.json"
        log = (args.work if case.log == RANDOM else args.logs) / case.log
        if not kept.exists():
            value = ours(case, log, seed, kept.with_suffix("")) if library == "ours" else theirs(case, log, seed)
            kept.write_text(json.dumps({"return": value}))
        return json.loads(kept.read_text())["return"]

    keys = [(library, name, seed) for seed in SEEDS for name in args.only for library in args.libraries]
    keys = [key for key in keys if key[0] == "ours" or CASES[key[1]].in_d3rlpy]
    with ThreadPoolExecutor(args.jobs) as pool:
        returns = dict(zip(keys, pool.map(result, keys), strict=True))
    print("| Case | Log | Ours, by seed | Mean | d3rlpy, by seed | Mean |\n|---|---|---|---|---|---|")
    for name in args.only:
        cells = []
        for library in ("ours", "d3rlpy"):
            found = [returns[library, name, seed] for seed in SEEDS if (library, name, seed) in returns]
            cells += [", ".join(f"{each:.0f}" for each in found), f"{sum(found) / len(found):.0f}" if found else ""]
        print(f"| {name} | {CASES[name].log} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
