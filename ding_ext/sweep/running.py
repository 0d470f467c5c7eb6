"""Trains and scores a sweep's runs, each in a process of its own, so that one that fails takes no other with it."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe

from ding_ext.data.formats.addresses import for_children
from ding_ext.errors import RunError
from ding_ext.run import layout
from ding_ext.sweep.plan import Plan, Trial

OUTPUT = "output.txt"
_TICK, _KEPT = 2.0, 100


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
    own += [f"--steps={trial.steps}"] if trial.steps else []
    usual = ["--set=offline.split_seed=0"]
    if trial.score_every:  # each stop adds a checkpoint, which must not push out a candidate
        usual += [f"--set=offline.checkpoint_every={trial.score_every}", f"--set=offline.keep_checkpoints={_KEPT}"]
    resume = ["--resume"] if (run / layout.MARKER).exists() else []
    return ["train", f"--out={run}", *usual, *plan.flags, *own, *shared, *resume]


def run_all(
    plan: Plan, slots: Sequence[str | None], device: str, tick: Callable[[], None] = lambda: None
) -> Generator[tuple[Task, str | None], None, None]:
    """Give each task as it ends, with the cause if it failed. A slot is a GPU's index, or None.

    Between tasks the caller may raise a trial's `steps`, and it then trains on. `tick` is called while all wait.
    """
    scores = not plan.benchmark and not plan.chooses
    waiting = [Task(trial, "evaluate") for trial in plan.trials if scores and plan.is_trained(trial)]
    if not waiting and all(map(plan.is_trained, plan.trials)):
        return
    running: dict[int, Task] = {}
    queued: set[tuple[str, int | None]] = set()

    def fill_slots() -> None:
        due = [trial for trial in plan.trials if (trial.name, trial.steps) not in queued]
        queued.update((trial.name, trial.steps) for trial in due)
        waiting[:0] = [Task(trial, "train") for trial in due if not plan.is_trained(trial)]
        for slot in sorted(set(range(len(slots))) - set(running))[: len(waiting)]:
            running[slot] = _next_task(plan, waiting, running.values())
            waiting.remove(running[slot])
            run = plan.folder / running[slot].trial.name
            run.mkdir(exist_ok=True)
            worker.send((slot, str(run), str(run / OUTPUT), slots[slot], _arguments(plan, running[slot], device)))

    with _worker() as worker:
        fill_slots()
        while running:
            while not worker.poll(_TICK):
                tick()
            slot, code = worker.recv()
            task = running.pop(slot)
            if plan.chooses and (code < 0 or code > 128):  # a choice without it would not be the seed's own
                raise RunError(f"{task.trial.title} was stopped by a signal. To go on, give the same command again.")
            if not code and plan.chooses:
                plan.trained[task.trial.name] = task.trial.steps
                plan.save()
            if not code and task.command == "train" and scores:
                waiting.append(Task(task.trial, "evaluate"))
            fill_slots()
            yield task, _cause(plan, task, code) if code else None
            fill_slots()


def _next_task(plan: Plan, waiting: Sequence[Task], running: Iterable[Task]) -> Task:
    """The first to be scored fits the log's models. Others would only wait for it, while they could train."""
    fitting = not (plan.folder / layout.MODELS).exists() and any(task.command == "evaluate" for task in running)
    return min(waiting, key=lambda task: (task.command == "evaluate") == fitting)


@contextmanager
def _worker() -> Iterator[Connection]:
    """Start the process that forks the runs. On leaving, they save themselves and end."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", "ding_ext.sweep.worker", str(theirs.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env={**os.environ, "OMP_NUM_THREADS": "1", **for_children()},
            start_new_session=True,
        )
    try:
        yield ours
    except (EOFError, ConnectionError):
        raise RunError("The process that starts the runs has ended. To go on, give the same command again.") from None
    finally:
        ours.close()
        process.communicate()


def _cause(plan: Plan, task: Task, code: int) -> str:
    if code < 0:
        return f"It was ended by {signal.Signals(-code).name}."
    lines = (plan.folder / task.trial.name / OUTPUT).read_text(errors="replace").splitlines()
    return lines[-1].removeprefix("error: ") if lines else f"It exited with code {code}."
