"""What the middleware of one task share: a start, an end, and each other.

DI-engine's task has no hook for either. It tells no middleware that a step is the last, and calls none on leaving.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar

from ding.framework import task

from ding_ext.data.scaling import Scaler
from ding_ext.distributed.job import Job
from ding_ext.distributed.learners import Learners
from ding_ext.errors import Interrupted, JobError, RunError
from ding_ext.middleware.signals import StopSignals

if TYPE_CHECKING:
    from ding_ext.middleware.part import Part

Step = Generator[None, None, None] | None
#: How long nodes have to meet, and how long one may be silent.
TIMEOUT = 60.0


@dataclass(frozen=True)
class Evaluation:
    train_iter: int
    value: float
    figures: dict[str, float]
    #: The weights that earned it.
    checkpoint: dict[str, Any]


class _Lease:
    """A wrapper that changes no middleware. Only the task holds it, and lets go of it when it stops."""

    def __call__(self, middleware: Any) -> Any:
        return middleware


class Pipeline:
    _of_task: ClassVar[Pipeline | None] = None

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.job: Job | None = None
        self.learners = Learners()
        #: Those that arrived in this step.
        self.evaluations: list[Evaluation] = []
        #: Why a resumed run has nothing left to do, if it has not.
        self.idle = ""
        #: Set once all learners know that this step is the last because of a signal.
        self.interrupted = False
        self.in_task = False
        self._running = self._in_step = self._has_tail = self._job_over = False
        self._last_total_step = math.inf
        self._stop_reason: str | None = None
        self._signals: StopSignals | None = None

    @classmethod
    def current(cls) -> Pipeline:
        """That of the running task. Outside one, each middleware has its own, until it is called in one."""
        if not task_is_running():
            return cls()
        if cls._of_task is None:
            cls._of_task = pipeline = cls()
            pipeline.in_task = True
            lease = _Lease()
            weakref.finalize(lease, pipeline._release)
            task.use_wrapper(lease)
        return cls._of_task

    def scalers(self, modules: Iterable[str]) -> dict[str, Scaler]:
        """The fetcher's. Any other fetcher serves the log as it is, so the policy knows raw units."""
        fitted = {module: scaler for part in reversed(self.parts) for module, scaler in part._scalers().items()}
        return {module: fitted.get(module, Scaler()) for module in modules}

    def add(self, part: Part) -> None:
        if self._running and (self.job is not None or part._settings.resume):
            raise RunError(f"Build {type(part).__name__} inside `with task.start(...)`, before task.run.")
        self.parts = sorted([*self.parts, part], key=lambda each: each._stage)
        if self._running:
            self._start(task.ctx, [part])

    def join(self, size: int, roles: list[str], timeout: float) -> Job:
        # Any node's task.stop() would set task.finish everywhere, after a failure too. The learners decide instead.
        task.off("finish")
        self.job = Job(task.router, size, roles, timeout)
        self.learners = self.job.learners
        return self.job

    def enter(self, ctx: Any) -> Step:
        """Each middleware calls this first, and returns the result: for the step's first, its end-of-step work."""
        if not self._running:
            self._begin(ctx)
        if self.job is not None:
            self.job.advance()
        if self._in_step or not self._has_tail:
            return None
        self._in_step = self.in_task
        if self.is_last_step(ctx):
            task.finish = True  # task.run sets it only afterwards, too late for DI-engine's CkptSaver as well
        return self._after_all_middleware(ctx)

    def is_last_step(self, ctx: Any) -> bool:
        return ctx.total_step >= self._last_total_step

    def resume_at(self, ctx: Any, total_step: int) -> None:
        ctx.total_step = total_step
        if total_step > self._last_total_step:
            self.stay_idle(f"has made {ctx.train_iter} updates already. Ask for more steps")

    def stay_idle(self, reason: str) -> None:
        self.idle, self._last_total_step = reason, -math.inf

    def end_with_this_step(self, ctx: Any) -> None:
        self._last_total_step = ctx.total_step
        if self.in_task:
            task.finish = True

    def facts(self) -> dict[str, str]:
        return {name: value for part in self.parts for name, value in part._facts().items()}

    def finish(self) -> None:
        """A clean end: let the other roles go, and wait for them."""
        if self._running:
            for part in self.parts:
                part._finish()
        if self.job is not None:
            self.job.leave()
            self.job, self._job_over = None, True
        self._stop()

    def fail(self, error: BaseException | None) -> None:
        if self.job is not None:
            self.job.abandon(error)
        self._stop()

    def _begin(self, ctx: Any) -> None:
        if self._job_over:
            raise JobError("The job has ended. Call task.run once, inside the `with offline_job(...)` block.")
        if self.job is None and self.in_task:
            self._join_by_roles()
        self.learners = Learners() if self.job is None else self.job.learners
        self._last_total_step, self.idle = ctx.total_step + _steps_left() - 1, ""
        self._running = True
        if self.job is not None:
            self.job.watch.patience = max(part._settings.timeout for part in self.parts)
            if not set(self.job.me.roles) <= {role.value for role in task.roles} <= self.job.granted:
                raise JobError("Call task.add_role before entering offline_job, not inside it.")
            self.job.agree(self.facts())
        self._start(ctx, self.parts)

    def _start(self, ctx: Any, parts: list[Part]) -> None:
        learns = self.job is None or self.job.is_learner
        ends = self.job is not None or any(part._has_tail for part in self.parts)
        self._has_tail = learns and ends
        if self._has_tail and self.in_task and task.async_mode:
            raise RunError("async_mode runs a step's middleware at once, but each needs the one before. Turn it off.")
        saves = self.job is not None or any(part._saves for part in self.parts)
        if saves and self.in_task and self._signals is None:
            self._signals = StopSignals(self._note_signal)
        for part in parts:
            part._start(ctx)

    def _join_by_roles(self) -> None:
        """For a script with no offline_job. All that ditask tells a process is the size of its own command."""
        size = getattr(task.router, "n_parallel_workers", 1) if task.router.is_active else 1
        if size > 1 and not task.roles:
            raise JobError(f"ditask started {size} workers. Give them roles: `with offline_job(learners=...)`.")
        if size > 1:
            self.join(size, sorted(role.value for role in task.roles), TIMEOUT)

    def _note_signal(self, name: str) -> None:
        self._stop_reason = name
        if self.job is not None and self.job.watch.stop_reason is None:
            self.job.watch.stop_reason = name

    def _after_all_middleware(self, ctx: Any) -> Generator[None, None, None]:
        yield
        self._in_step = False
        reason = self._stop_reason if self.job is None else self.job.watch.stop_reason
        last, stopping = self.learners.any(self.in_task and task.finish, reason is not None)
        self.interrupted = stopping and not last
        for part in [] if self.idle else self.parts:
            part._after_step(ctx, last)
        self.evaluations.clear()
        if self.interrupted:
            saved = any(part._saves for part in self.parts)
            reason = next(each for each in self.learners.from_all(reason) if each)  # it also waits for the save
            error = Interrupted(reason, ctx.train_iter, saved)
            if self.job is not None:
                self.job.watch.declare(str(error))
            raise error
        if last:
            task.finish = True
            self.finish()

    def _stop(self) -> None:
        self._running = self._in_step = False
        self._stop_reason = None
        if self._signals is not None:
            self._signals.restore()
            self._signals = None
        for part in self.parts:
            part._close()

    def _release(self) -> None:
        self.in_task = False
        if Pipeline._of_task is self:
            Pipeline._of_task = None
        self.fail(sys.exc_info()[1])
        self.parts = []


def task_is_running() -> bool:
    return getattr(task, "running", False)  # the property raises before the first task.start


def _steps_left() -> float:
    """`max_step` is a local variable of task.run, and is found nowhere else."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not type(task).run.__code__:
        frame = frame.f_back
    return math.inf if frame is None else frame.f_locals["max_step"] - frame.f_locals["i"]
