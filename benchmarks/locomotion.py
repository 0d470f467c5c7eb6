"""Returns and CPU time after 30,000 updates on locomotion logs, for three seeds, with d3rlpy beside us.

    python benchmarks/locomotion.py LOGS WORK [--only POLICY...] [--jobs N]

LOGS holds the logs that docs/benchmarks.md describes. The whole table takes hours, so each result is kept in WORK
and only the missing ones are run. Both libraries' policies play the same episodes, in this environment.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import peer_command, quiet_single_thread

STEPS, EVERY, EPISODES, SEEDS = 30_000, 5_000, 20, (0, 1, 2)
LOGS = {"hopper-mixed": "Hopper-v5", "halfcheetah-mixed": "HalfCheetah-v5"}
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
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"The run in {folder} failed. If it was cut short, remove it.")
    (folder / "seconds.json").write_text(json.dumps({STEPS: usage.ru_utime + usage.ru_stime}))


def mean_return(library: str, env_id: str, folder: Path) -> float:
    import torch

    from ding_ext import load_policy
    from ding_ext.evaluation.play import play

    if not (kept := folder / "return.json").exists():
        if library == "ours":
            act = load_policy(folder).predict
        else:
            module = torch.jit.load(folder / f"{STEPS}.pt")
            act = lambda obs: module(torch.tensor(obs).float()).detach().numpy()  # noqa: E731
        returns = play(lambda obs, _: (act(obs), None), env_id, range(EPISODES), 1, lambda: None)
        kept.write_text(json.dumps(returns.tolist()))
    return statistics.mean(json.loads(kept.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=POLICIES, default=POLICIES)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    quiet_single_thread()
    args.work.mkdir(parents=True, exist_ok=True)
    rows = [(log, policy) for log in LOGS for policy in args.only]
    folders = {
        (library, policy, log, seed): args.work / f"{library}-{policy}-{log}-{seed}"
        for seed in SEEDS
        for log, policy in rows
        for library in LIBRARIES
    }
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = [(library, policy, args.logs / f"{log}.hdf5", seed) for library, policy, log, seed in folders]
        list(pool.map(lambda run, folder: train(*run, folder), runs, folders.values()))

    print("| Log | Policy | Ours, by seed | Mean | CPU seconds | d3rlpy, by seed | Mean | CPU seconds |")
    print("|---" * 8 + "|")
    for log, policy in rows:
        cells = [log, policy]
        for library in LIBRARIES:
            own = [folders[library, policy, log, seed] for seed in SEEDS]
            returns = [mean_return(library, LOGS[log], folder) for folder in own]
            seconds = json.loads((own[0] / "seconds.json").read_text())[str(STEPS)]
            cells += [
                " / ".join(f"{each:,.0f}" for each in returns),
                f"{statistics.mean(returns):,.0f}",
                f"{seconds:.0f}",
            ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
