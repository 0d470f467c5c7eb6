"""Trains for 200,000 steps with evaluation and checkpoints, and checks that memory, threads and open files stay flat.

python scripts/soak.py [--steps N] [--stream]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

COMMAND = [sys.executable, "-m", "ding_ext"]
SMALL = ["--set=policy.model.hidden_sizes=[64,64]", "--set=policy.learn.batch_size=64", "--set=offline.eval_episodes=1"]
#: Between the second tenth of the run and the last.
MOST_GROWTH = {"MB": 20, "threads": 0, "open files": 0}


def usage(process: psutil.Process) -> list[float]:
    return [process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--stream", action="store_true")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as work:
        for day in range(3):
            subprocess.run(
                [*COMMAND, "collect", "Pendulum-v1", f"logs/{day}.h5", f"--seed={day}"], cwd=work, check=True
            )
        flags = ["--data=logs", "--policy=iql", "--env=Pendulum-v1", f"--steps={args.steps}", "--out=run", *SMALL]
        flags += ["--stream", "--set=offline.eval_batches=10"] * args.stream
        process, samples = psutil.Popen([*COMMAND, "train", *flags], cwd=work, stdout=subprocess.DEVNULL), []
        while process.poll() is None:
            try:
                step = json.loads(Path(work, "run/metrics.jsonl").read_bytes().splitlines()[-1])["train_iter"]
                samples.append([step, *usage(process)])
            except (OSError, IndexError, ValueError, psutil.Error):
                pass  # it has not begun, is writing a line, or has just ended
            time.sleep(0.5)
    if process.returncode:
        sys.exit(f"Training failed with exit code {process.returncode}.")
    table = np.array(samples)
    tenths = [np.median(table[(table[:, 0] - 1) * 10 // args.steps == tenth, 1:], axis=0) for tenth in range(10)]
    print(f"| Up to step | {' | '.join(MOST_GROWTH)} |\n|---|---|---|---|")
    for tenth, medians in enumerate(tenths, 1):
        print(f"| {args.steps * tenth // 10:,} | {' | '.join(f'{each:.0f}' for each in medians)} |")
    grown = [name for name, more in zip(MOST_GROWTH, tenths[-1] - tenths[1], strict=True) if more > MOST_GROWTH[name]]
    sys.exit(f"Not flat: {', '.join(grown)}." if grown else 0)


if __name__ == "__main__":
    main()
