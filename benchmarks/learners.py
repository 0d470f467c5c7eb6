"""Samples a second of two one-thread learners against one, under ditask: python benchmarks/learners.py"""

import contextlib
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


def seconds_a_step(learners: int, accelerate: bool, joined: bool = True) -> float:
    """With one learner, node 1 has a role with nothing to do, and sleeps. Unjoined, each node is a job of its own."""
    from ding.framework import OfflineRLContext, task

    from ding_ext import OfflineDataset, OfflineMemoryDataFetcher, OfflineTrainer, offline_job

    dataset = OfflineDataset.from_arrays(**synthetic.columns(100_000))
    cfg, policy = make("td3_bc", dataset, accelerate=accelerate)
    marks = []
    task.router.is_active = joined
    job = offline_job(learners=learners, evaluators=2 - learners) if joined else contextlib.nullcontext()
    with task.start(ctx=OfflineRLContext()), job:
        task.use(OfflineMemoryDataFetcher(cfg, dataset))
        task.use(OfflineTrainer(cfg, policy))
        task.use(lambda _: marks.append(time.perf_counter()))
        task.run(max_step=WARM_UP + STEPS)
    task.router.is_active = True
    return (marks[-1] - marks[WARM_UP - 1]) / STEPS


def main() -> None:
    from ding.framework import task

    for accelerate in (True, False):
        kinds = (1, accelerate), (2, accelerate), (2, accelerate, False)
        turns = [[seconds_a_step(*kind) for kind in kinds] for _ in range(ROUNDS)]
        if task.router.node_id == 0:
            print(f"accelerate={accelerate}: one learner {256 / statistics.median(each[0] for each in turns):,.0f}/s")
            for place, name in ((1, "two learners"), (2, "two jobs that exchange nothing")):
                gains = sorted(2 * each[0] / each[place] for each in turns)
                print(f"  {name}: {statistics.median(gains):.2f} times, from {gains[0]:.2f} to {gains[-1]:.2f}")
            sys.stdout.flush()


if __name__ == "__main__":
    flags = f"--main learners.main --parallel-workers 2 --topology star --protocol ipc --package {harness.HERE}"
    command = [Path(sys.executable).with_name("ditask"), *flags.split()]
    ended = subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    print(ended.stdout, ended.stderr * bool(ended.returncode))
