"""Returns and CPU time after 30,000 updates on locomotion logs, for three seeds, with d3rlpy beside us.

    python benchmarks/locomotion.py LOGS WORK [--only POLICY...] [--on LOG...] [--seeds N] [--jobs N] [--no-training]

LOGS holds the logs that docs/benchmarks.md describes. The whole table takes hours, so each result is kept in WORK
and only the missing ones are run. Both libraries' policies play the same episodes, in this environment.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import peer_command, quiet_single_thread

STEPS, EVERY, EPISODES = 30_000, 1_000, 10
#: Returns swing from one checkpoint to the next, so a run's is the mean over these.
LAST_FIVE = range(STEPS - 4 * EVERY, STEPS + 1, EVERY)
ENVS = {"hopper": "Hopper-v5", "halfcheetah": "HalfCheetah-v5"}
LOGS = {f"{task}-{kind}": env_id for kind in ("mixed", "medium") for task, env_id in ENVS.items()}
POLICIES, LIBRARIES = ("td3_bc", "iql", "rebrac"), ("ours", "d3rlpy")


def train(library: str, policy: str, log: Path, seed: int, folder: Path) -> None:
    """Leave the weights in `folder`, and the CPU seconds in its seconds.json."""
    if (folder / "seconds.json").exists():
        return
    if library == "d3rlpy":
        command = peer_command("d3rlpy_locomotion.py", policy, log, seed, STEPS, EVERY, folder)
        subprocess.run(command, check=True, capture_output=True)
        return
    flags = dict(data=log, policy=policy, steps=STEPS, seed=seed, out=folder)
    command = [sys.executable, "-m", "ding_ext", "train", *(f"--{name}={value}" for name, value in flags.items())]
    command += [f"--set=offline.eval_every={STEPS}", f"--set=offline.checkpoint_every={EVERY}"]
    command += [f"--set=offline.keep_checkpoints={STEPS // EVERY}", "--device=cpu"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"The run in {folder} failed. If it was cut short, remove it.")
    (folder / "seconds.json").write_text(json.dumps({STEPS: usage.ru_utime + usage.ru_stime}))


def mean_return(library: str, env_id: str, folder: Path, steps: int) -> float:
    from playing import returns_of, scripted

    from ding_ext import load_policy

    if not (kept := folder / f"return-{steps}.json").exists():
        act = (
            load_policy(folder, f"iteration_{steps}").predict if library == "ours" else scripted(folder / f"{steps}.pt")
        )
        returns = returns_of(act, env_id, EPISODES)
        kept.write_text(json.dumps(returns.tolist()))
    return statistics.mean(json.loads(kept.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=POLICIES, default=POLICIES)
    parser.add_argument("--on", nargs="+", choices=LOGS, default=LOGS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--no-training", action="store_true", help="show the runs that have ended")
    args = parser.parse_args()
    quiet_single_thread()
    args.work.mkdir(parents=True, exist_ok=True)
    rows = [(log, policy) for log in args.on for policy in args.only]
    folders = {
        (library, policy, log, seed): args.work / f"{library}-{policy}-{log}-{seed}"
        for seed in range(args.seeds)
        for log, policy in rows
        for library in LIBRARIES
    }
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = [(library, policy, args.logs / f"{log}.hdf5", seed) for library, policy, log, seed in folders]
        list(pool.map(lambda run, folder: train(*run, folder), [] if args.no_training else runs, folders.values()))

    def ended(library: str, policy: str, log: str) -> list[Path]:
        own = (folders[library, policy, log, seed] for seed in range(args.seeds))
        return [folder for folder in own if (folder / "seconds.json").exists()]

    def returns(library: str, policy: str, log: str, marks: Sequence[int] = LAST_FIVE) -> list[float]:
        return [
            statistics.mean(mean_return(library, LOGS[log], folder, steps) for steps in marks)
            for folder in ended(library, policy, log)
        ]

    def seconds(library: str, policy: str, log: str) -> float:
        return json.loads((ended(library, policy, log)[0] / "seconds.json").read_text())[str(STEPS)]

    print("| Log | Policy | Ours, by seed | Mean | CPU seconds | d3rlpy, by seed | Mean | CPU seconds |")
    print("|---" * 8 + "|")
    for log, policy in rows:
        cells = [log, policy]
        for library in LIBRARIES:
            found = returns(library, policy, log)
            cells.append(" / ".join(f"{each:,.0f}" for each in found))
            cells += [f"{statistics.mean(found):,.0f}", f"{seconds(library, policy, log):.0f}"] if found else ["", ""]
        print(f"| {' | '.join(cells)} |")

    if "rebrac" not in args.only:
        return
    marks = range(5 * EVERY, STEPS + 1, 5 * EVERY)
    print(f"\n| Our ReBRAC | {' | '.join(f'{each:,}' for each in marks)} | d3rlpy's last | Share of its time |")
    print("|---" * (len(marks) + 3) + "|")
    for log in args.on:
        curve = {steps: statistics.mean(returns("ours", "rebrac", log, [steps])) for steps in marks}
        goal = statistics.mean(returns("d3rlpy", "rebrac", log))
        reached = next((steps for steps in marks if curve[steps] >= goal), None)
        share = seconds("ours", "rebrac", log) / seconds("d3rlpy", "rebrac", log)
        cells = [f"{each:,.0f}" for each in (*curve.values(), goal)]
        print(f"| {log} | {' | '.join(cells)} | {f'{share * reached / STEPS:.2f}' if reached else 'not reached'} |")


if __name__ == "__main__":
    main()
