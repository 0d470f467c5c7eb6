"""Kills a job of two learners and an evaluator at random moments, resumes it, and compares it with an undisturbed one.

python scripts/kill_and_resume.py [--kills N]
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

COMMAND = [sys.executable, "-m", "ding_ext"]
STEPS_A_KILL = 150
#: Checkpoints come often, so that some kills land in the middle of one.
FLAGS = "--data=log.h5 --policy=td3_bc --learners=2 --evaluators=1 --resume --set=policy.learn.batch_size=64"
FLAGS += " --set=offline.checkpoint_every=10 --set=offline.eval_every=50 --set=offline.log_every=5"


def records(run: Path) -> list[dict]:
    lines = (run / "metrics.jsonl").read_bytes().split(b"\n")[:-1] if (run / "metrics.jsonl").exists() else []
    return [record for record in map(json.loads, lines) if "eval/value" not in record]


def start(run: Path, steps: int) -> psutil.Popen:
    command = [*COMMAND, "train", *FLAGS.split(), f"--steps={steps}", f"--out={run}"]
    return psutil.Popen(command, cwd=run.parent, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def kill_after(run: Path, steps: int, step: int, chance: random.Random) -> None:
    """One process of the job, or all of them, some milliseconds after it logs that step."""
    launcher = start(run, steps)
    while max((record["train_iter"] for record in records(run)), default=0) < step:
        if launcher.poll() is not None:
            sys.exit(f"The job ended with exit code {launcher.returncode} before step {step}.")
        time.sleep(0.02)
    time.sleep(chance.uniform(0, 0.1))
    family = [launcher, *launcher.children()]
    nodes = [each for each in family[1:] if "spawn_main" in " ".join(each.cmdline())]
    victims = {"all": family, "the launcher": [launcher], **{f"node {n}": [node] for n, node in enumerate(nodes)}}
    name = chance.choice(list(victims))
    for victim in victims[name]:
        victim.kill()
    launcher.wait()
    deadline = time.monotonic() + 60
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    sys.exit(f"Process {process.pid} outlived its job.")
                time.sleep(0.1)
    print(f"Killed {name} after step {step}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kills, chance = parser.parse_args().kills, random.Random(0)
    steps, os.environ["OMP_NUM_THREADS"] = STEPS_A_KILL * (kills + 1), "1"
    with tempfile.TemporaryDirectory() as work:
        whole, broken = Path(work, "whole"), Path(work, "broken")
        subprocess.run([*COMMAND, "collect", "Pendulum-v1", "log.h5"], cwd=work, check=True)
        beside = start(whole, steps)  # at the same time, as two jobs on one host must not collide
        for kill in range(kills):
            kill_after(broken, steps, STEPS_A_KILL * kill + chance.randrange(50, STEPS_A_KILL), chance)
        if start(broken, steps).wait() or beside.wait():
            sys.exit("A job failed.")
        first, second = (torch.load(run / "ckpt/final.pth.tar")["ding_ext"]["state"] for run in (whole, broken))
        torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
        if records(whole) != records(broken):
            sys.exit("The weights are the same, but the training figures differ.")
    print(f"After {kills} kills the job ends on the same bits, with the same training figures.")


if __name__ == "__main__":
    main()
