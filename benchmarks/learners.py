"""Samples a second of two one-thread learners against one, under ditask: python benchmarks/learners.py"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import harness
import synthetic
from updates import make

STEPS, WARM_UP, ROUNDS = 60, 10, 21


def seconds_a_step(learners: int, accelerate: bool) -> float:
    """With one learner, node 1 has a role with nothing to do, and sleeps."""
    from ding.framework import OfflineRLContext, task

    from ding_ext import OfflineDataset, OfflineMemoryDataFetcher, OfflineTrainer, offline_job

    dataset = OfflineDataset.from_arrays(**synthetic.columns(100_000))
    cfg, policy = make("td3_bc", dataset, accelerate=accelerate)
    marks = []
    with task.start(ctx=OfflineRLContext()), offline_job(learners=learners, evaluators=2 - learners):
        task.use(OfflineMemoryDataFetcher(cfg, dataset))
        task.use(OfflineTrainer(cfg, policy))
        task.use(lambda _: marks.append(time.perf_counter()))
        task.run(max_step=WARM_UP + STEPS)
    return (marks[-1] - marks[WARM_UP - 1]) / STEPS


def main() -> None:
    from ding.framework import task

    for accelerate in (True, False):
        turns = [[seconds_a_step(learners, accelerate) for learners in (1, 2)] for _ in range(ROUNDS)]
        one, two = (statistics.median(each) for each in zip(*turns, strict=True))
        if task.router.node_id == 0:
            rates = f"one learner {256 / one:,.0f} samples a second, two {512 / two:,.0f}"
            gains = sorted(2 * alone / together for alone, together in turns)
            gain = f"{statistics.median(gains):.2f} times, from {gains[0]:.2f} to {gains[-1]:.2f} by round"
            print(f"accelerate={accelerate}: {rates}: {gain}", flush=True)


if __name__ == "__main__":
    flags = f"--main learners.main --parallel-workers 2 --topology star --protocol ipc --package {harness.HERE}"
    command = [Path(sys.executable).with_name("ditask"), *flags.split()]
    ended = subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    print(ended.stdout, ended.stderr * bool(ended.returncode))
