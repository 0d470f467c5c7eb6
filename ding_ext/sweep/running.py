"""Trains and scores a sweep's runs, each in a process of its own, so that one that fails takes no other with it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from ding_ext.data.formats.addresses import for_children
from ding_ext.run import layout
from ding_ext.sweep.plan import Plan, Trial

OUTPUT = "output.txt"
_SECONDS_TO_SAVE = 30


@dataclass(frozen=True)
class Task:
    trial: Trial
    #: train or evaluate
    command: str


def _arguments(plan: Plan, task: Task, device: str) -> list[str]:
    run, trial = plan.folder / task.trial.name, task.trial
    shared = [f"--device={device}", *(f"--import={name}" for name in plan.imports)]
    if task.command == "evaluate":
        shared += [f"--{name}={value}" for name, value in plan.overrides["offline"].items()]
        switches = {"--all": plan.every_checkpoint, "--trust-pickle": plan.trusts_pickles}
        return ["evaluate", str(run), *shared, *(flag for flag, is_on in switches.items() if is_on)]
    own = [f"--policy={trial.policy}", f"--seed={trial.seed}"]
    own += [f"--set={key}={value}" for key, value in trial.settings.items()]
    resume = ["--resume"] if (run / layout.MARKER).exists() else []
    return ["train", f"--out={run}", "--set=offline.split_seed=0", *plan.flags, *own, *shared, *resume]


def run_all(plan: Plan, slots: Sequence[str | None], device: str) -> Generator[tuple[Task, str | None], None, None]:
    """Give each task as it ends, with the cause if it failed. A slot is a GPU's index, or None."""
    trained = [trial for trial in plan.trials if layout.checkpoint_path(plan.folder / trial.name, "final").exists()]
    waiting = [Task(trial, "evaluate" if trial in trained else "train") for trial in plan.trials]
    running: dict[int, tuple[Task, subprocess.Popen[bytes]]] = {}
    try:
        while waiting or running:
            for slot in sorted(set(range(len(slots))) - set(running)):
                # The first to be scored fits the log's models. Others would only wait for it, while they could train.
                fitting = not (plan.folder / layout.MODELS).exists()
                scores = not (fitting and any(task.command == "evaluate" for task, _ in running.values()))
                ready = sorted(waiting, key=lambda task: (task.command == "evaluate") != scores)
                if ready:
                    waiting.remove(ready[0])
                    running[slot] = ready[0], _start(plan, ready[0], slots[slot], device)
            time.sleep(0.1)
            for slot, (task, process) in [each for each in running.items() if each[1][1].poll() is not None]:
                del running[slot]
                process.communicate()
                if not process.returncode and task.command == "train":
                    waiting.append(Task(task.trial, "evaluate"))
                yield task, _cause(plan, task, process.returncode) if process.returncode else None
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            try:
                process.communicate(timeout=_SECONDS_TO_SAVE)
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()


def _start(plan: Plan, task: Task, gpu: str | None, device: str) -> subprocess.Popen[bytes]:
    run = plan.folder / task.trial.name
    run.mkdir(exist_ok=True)
    variables = {**os.environ, "OMP_NUM_THREADS": "1", **({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})}
    variables.update(for_children())
    command = [sys.executable, "-m", "ding_ext.sweep.worker", str(run), *_arguments(plan, task, device)]
    with (run / OUTPUT).open("ab") as output:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=variables, start_new_session=True
        )


def _cause(plan: Plan, task: Task, code: int) -> str:
    if code < 0:
        return f"It was ended by {signal.Signals(-code).name}."
    lines = (plan.folder / task.trial.name / OUTPUT).read_text(errors="replace").splitlines()
    return lines[-1].removeprefix("error: ") if lines else f"It exited with code {code}."
