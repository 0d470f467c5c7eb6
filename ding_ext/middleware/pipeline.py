"""The life cycle that the middleware of one task share.

    begin        before any middleware of a run: join the job, compare fingerprints, then `on_start` on each
    enter        at every call of one of ours
    end of step  after all middleware of a step, the user's too: `after_step` on each
    finish       after the last step: `on_finish` on each, leave the job, then `close` on each
    fail         instead, after an error or when the task stops: `close` on each

"On each" goes in the order of `_ROLES`, whatever the order of `task.use`. After `finish` another run may begin.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NoReturn

from ding.framework import task
from ding.framework.task import Role

from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.registry import algorithm_of, load_built_in
from ding_ext.configure.made import made_for
from ding_ext.distributed.job import Job
from ding_ext.distributed.learners import Learners, refuse_lone_ranks
from ding_ext.errors import Interrupted, JobError, RunError, warn
from ding_ext.middleware.hooks import (
    StopSignals,
    before_each_step,
    in_use,
    steps_left,
    task_is_running,
    when_task_stops,
)
from ding_ext.middleware.own_state import warn_of_unsaved_state
from ding_ext.middleware.stage import Stage
from ding_ext.models.fitting import Stages
from ding_ext.modules import by_module
from ding_ext.protocols import Config, Context, Policies
from ding_ext.run.training_rows import note_training
from ding_ext.spec.processor import Processor

Step = Generator[None, None, None] | None
#: How long nodes have to meet, and how long one may be silent.
TIMEOUT = 60.0
#: The kinds of middleware, in the order of a step, and the role that runs each. Checkpoints know them by these names.
_ROLES = dict(
    fetcher=Role.FETCHER,
    trainer=Role.LEARNER,
    collector=Role.COLLECTOR,
    evaluator=Role.EVALUATOR,
    checkpointer=Role.LEARNER,
)

load_built_in()  # a script that has imported a middleware may ask DI-engine for our policies by name


class Phase(Enum):
    BUILDING = auto()
    BETWEEN_STEPS = auto()
    IN_STEP = auto()
    FINISHED = auto()


@dataclass(frozen=True)
class EvaluationResult:
    train_iter: int
    value: float
    metrics: dict[str, float]
    #: The weights that earned it.
    checkpoint: dict[str, Any]


class Middleware(Stage):
    """The base of our middleware: its role in a job, and its place in a pipeline."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        middleware: Any = super().__new__(cls)
        if not task.router.is_active or task.has_role(_ROLES[cls.kind]):
            return middleware
        if task.has_role(Role.LEARNER):
            # The role is another node's, but a learner has its end of the exchange with that node to look after.
            middleware.__init__(*args, **kwargs)
            task.use(middleware)
        return task.void()

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self._pipeline = Pipeline.current()
        self._pipeline.built.append(self)

    def __call__(self, ctx: Context) -> Step:
        self.join_task()
        end_of_step = self._pipeline.enter(self, ctx)
        if not self._pipeline.idle:
            self.on_step(ctx)
        if end_of_step is None or self._pipeline.in_task:
            return end_of_step
        for _ in end_of_step:  # called by hand: no task will come back to it
            pass
        return None

    def join_task(self) -> None:
        """If it was built outside the task that is running."""
        if not self._pipeline.in_task and task_is_running():
            if self.kind == "checkpointer" and self.settings.resume:  # other middleware may have run already
                raise _built_outside(self)
            self.close()
            self._pipeline = Pipeline.current()
            self._pipeline.built.append(self)


def _built_outside(stage: Middleware) -> RunError:
    return RunError(f"Build {type(stage).__name__} inside `with task.start(...)`, and pass it to task.use.")


def algorithms_of(policies: Policies) -> dict[str, Algorithm]:
    return {module: algorithm_of(policy) for module, policy in by_module(policies, "policy").items()}


class Pipeline:
    _of_task: ClassVar[Pipeline | None] = None

    def __init__(self) -> None:
        self.built: list[Middleware] = []
        #: Those of the built middleware that take part in the run.
        self.stages: list[Middleware] = []
        self.job: Job | None = None
        #: Whether this node works for the learners, and is none itself.
        self.serves = False
        self.learners = Learners()
        #: Those that arrived in this step.
        self.evaluations: list[EvaluationResult] = []
        #: Lines for the metrics, from the steps that were taken in an environment in this step.
        self.online_metrics: list[dict[str, float]] = []
        #: Why the run has nothing left to do, if it has not.
        self.idle = ""
        #: Whether an earlier `task.run` has restored a checkpoint that covers some of this one's steps.
        self.goes_on_midway = False
        #: A warning for the end of the task, which a later `task.run` may take back.
        self.last_warning = ""
        #: Set once all learners know that this step is the last because of a signal.
        self.interrupted = False
        #: The last update before the online ones, which gets a checkpoint.
        self.switch: int | None = None
        #: Shows the progress of long work within one step, such as the fit of an ensemble.
        self.show_work: Stages = lambda label, steps: lambda: None
        self.in_task = False
        self._phase = Phase.BUILDING
        #: Whether anything is done at the end of a step. A fetcher alone spares itself that, but for the last.
        self._ends_steps = False
        self._saves = False
        self._planned_steps = self._last_total_step = math.inf
        self._signal: str | None = None
        self._signals: StopSignals | None = None

    @classmethod
    def current(cls) -> Pipeline:
        """Return the running task's pipeline, or a private one outside a task."""
        if not task_is_running():
            return cls()
        if cls._of_task is None:
            cls._of_task = pipeline = cls()
            pipeline.in_task = True
            when_task_stops(pipeline._release)
            before_each_step(pipeline._open_step, unless_first=Middleware)
        return cls._of_task

    @property
    def _running(self) -> bool:
        return self._phase in (Phase.BETWEEN_STEPS, Phase.IN_STEP)

    def join(self, size: int, roles: list[str], timeout: float) -> Job:
        # Any node's task.stop() would set task.finish everywhere, after a failure too. The learners decide instead.
        task.off("finish")
        self.job = Job(task.router, size, roles, timeout)
        self.serves = not self.job.is_learner
        self.learners = self.job.learners
        return self.job

    def advance(self) -> None:
        """Tell the job's watchdog of progress, and raise if the job has failed elsewhere."""
        if self.job is not None:
            self.job.advance()

    def _open_step(self, ctx: Context) -> Step:
        """Where a user's middleware comes first. It then sees a restored run, and its step ends before a save."""
        if not self._running and not task.async_mode and (used := self._used()):
            self._begin(used, ctx)
        return self._claim_end_of_step(ctx) if self._running and self._ends_steps else None

    def enter(self, stage: Middleware, ctx: Context) -> Step:
        """Each middleware calls this first, and returns the result: for the step's first, the end of the step."""
        if not self._running:
            self._begin(self.built if steps_left() is None else self._used(stage), ctx)
        elif stage not in self.stages:
            if self.job is not None or stage.settings.resume:
                raise _built_outside(stage)
            self._start(ctx, [stage])
        if self.job is not None:
            self.job.advance()
        is_last = self.is_last_step(ctx)
        if not self._ends_steps and not (is_last and self.job is None and not task.async_mode):
            return None
        if is_last:
            task.finish = True  # task.run sets it only afterwards, too late for DI-engine's CkptSaver as well
        return self._claim_end_of_step(ctx)

    def _claim_end_of_step(self, ctx: Context) -> Step:
        if self._phase is Phase.IN_STEP:
            return None
        if self.in_task:
            self._phase = Phase.IN_STEP
        return self._end_step(ctx)

    def _used(self, *calling: Middleware) -> list[Middleware]:
        used = [*calling, *in_use(lambda each: isinstance(each, Middleware))]
        for stage in used:
            stage.join_task()
        return [stage for stage in self.built if stage in used]

    def _begin(self, stages: list[Middleware], ctx: Context) -> None:
        steps = steps_left()
        first_step: float = ctx.total_step
        if self._phase is Phase.FINISHED:
            if self.job is not None:
                raise JobError("The job has ended. Call task.run once, inside the `with offline_job(...)` block.")
            # A resumed script passes idly through the runs that it had made, and each still counts its steps.
            ctx.total_step += not self.idle
            first_step = self._planned_steps if self.idle else ctx.total_step
            task.finish, ctx.train_output, ctx.eval_output, ctx.eval_value = False, None, {}, -math.inf
        if self.job is None and self.in_task:
            self._join_by_roles()
        refuse_lone_ranks()
        self.learners = Learners() if self.job is None else self.job.learners
        self.goes_on_midway = first_step < ctx.total_step
        self._planned_steps = first_step + (math.inf if steps is None else steps)
        self._last_total_step, self.idle = self._planned_steps - 1, ""
        self.resume_at(ctx, ctx.total_step)
        self._phase, self.stages = Phase.BETWEEN_STEPS, []
        self._start(ctx, stages)

    def _start(self, ctx: Context, stages: list[Middleware]) -> None:
        self.stages = sorted([*self.stages, *stages], key=lambda stage: list(_ROLES).index(stage.kind))
        stages = [stage for stage in self.stages if stage in stages]
        self._saves = any(stage.kind == "checkpointer" for stage in self.stages)
        for stage in stages:
            stage.before_start()
        if self.job is not None:
            self.job.watchdog.patience = max(stage.settings.timeout for stage in self.stages)
            if not set(self.job.me.roles) <= {role.value for role in task.roles} <= self.job.granted:
                raise JobError("Call task.add_role before entering offline_job, not inside it.")
            self.job.agree(self.fingerprint())
            if self.serves and any(stage.settings.resume for stage in stages):
                warn_of_unsaved_state(str(self.job.me))
        has_work_after = any(stage.kind != "fetcher" or stage.samplers for stage in self.stages)
        self._ends_steps = not self.serves if self.job else has_work_after
        if self._ends_steps and self.in_task and task.async_mode:
            raise RunError("async_mode runs a step's middleware at once, but each needs the one before. Turn it off.")
        if (self.job is not None or self._saves) and self.in_task and self._signals is None:
            self._signals = StopSignals(self._note_signal)
        for stage in stages:
            stage.on_start(ctx)
        if self.job is None and not any(stage.processors() for stage in self.stages):
            for algorithm in (algorithm for stage in stages for algorithm in stage.algorithms.values()):
                if (made := made_for(algorithm)) is not None:
                    made.require_no_scaling()

    def _end_step(self, ctx: Context) -> Generator[None, None, None]:
        yield  # the task comes back here after all other middleware
        self._phase = Phase.BETWEEN_STEPS
        reason = self._stop_request
        flags = [self.in_task and (task.finish or self.is_last_step(ctx)), reason is not None]
        last, stopping = self.learners.any(*flags) if self._ends_steps else flags  # a fetcher alone waits for nobody
        self.interrupted = stopping and not last
        if not self.idle:
            for stage in self.stages:
                stage.after_step(ctx, last)
        self.evaluations.clear()
        self.online_metrics.clear()
        if self.interrupted:
            reason = next(each for each in self.learners.from_all(reason) if each)  # it also waits for the save
            self._interrupt(reason, ctx.train_iter)
        if last:
            self.finish()

    def stop_if_signalled(self, train_iter: int) -> None:
        """For long work inside a step, before which all is on disk."""
        if self._stop_request is not None:
            self._interrupt(self._stop_request, train_iter)

    @property
    def _stop_request(self) -> str | None:
        """Why this process, or any node of its job, was asked to stop."""
        return self._signal if self.job is None else self.job.watchdog.stop_reason

    def _interrupt(self, reason: str, train_iter: int) -> NoReturn:
        error = Interrupted(reason, train_iter, self._saves)
        if self.job is not None:
            self.job.watchdog.declare(str(error))
        raise error

    def finish(self) -> None:
        """End cleanly: let the other roles go, and wait for them."""
        if self._running:
            task.finish = True
            for stage in self.stages:
                stage.on_finish()
        if self.job is not None:
            self.job.leave()
        self._close(Phase.FINISHED)

    def fail(self, error: BaseException | None) -> None:
        if self.job is not None:
            self.job.abandon(error)
        self._close(Phase.BUILDING)

    def _close(self, phase: Phase) -> None:
        self._phase = phase
        if phase is not Phase.FINISHED:  # one that came in the last step stops the next task.run
            self._signal = None
        if self._signals is not None:
            self._signals.restore()
            self._signals = None
        for stage in self.built:
            stage.close()

    def _release(self) -> None:
        self.in_task = False
        if Pipeline._of_task is self:
            Pipeline._of_task = None
        self.fail(sys.exc_info()[1])
        self.built, self.stages, self.job = [], [], None
        self.serves = False
        if self.last_warning:
            warn(self.last_warning)

    def is_last_step(self, ctx: Context) -> bool:
        return ctx.total_step >= self._last_total_step

    def resume_at(self, ctx: Context, total_step: int) -> None:
        ctx.total_step = total_step
        if total_step > self._last_total_step:
            self.stay_idle(f"has made {ctx.train_iter} updates already. Ask for more steps")

    def stay_idle(self, reason: str) -> None:
        self.idle, self._last_total_step = reason, -math.inf

    def end_with_this_step(self, ctx: Context) -> None:
        self._last_total_step = ctx.total_step
        if self.in_task:
            task.finish = True

    def processors(self, modules: Iterable[str]) -> dict[str, Processor]:
        """Return those that batches go through. Where there is none, the policy knows the log's own units."""
        stages = reversed(self.stages or self.built)
        fitted = {module: processor for stage in stages for module, processor in stage.processors().items()}
        return {module: fitted.get(module, Processor()) for module in modules}

    def note_rows(self, algorithms: Mapping[str, Algorithm], *more: Stage | None) -> None:
        """Remember which rows train these policies."""
        for module, processor in self.processors(algorithms).items():
            datasets = [each for stage in (*self.stages, *more) if stage for each in stage.datasets(module)]
            note_training(algorithms[module], datasets or [None], processor.spec if processor.has_spec else None)

    def fingerprint(self) -> dict[str, str]:
        return {name: value for stage in self.stages for name, value in stage.fingerprint().items()}

    def _join_by_roles(self) -> None:
        """For a script with no offline_job. All that ditask tells a process is the size of its own command."""
        size = getattr(task.router, "n_parallel_workers", 1) if task.router.is_active else 1
        if size > 1 and not task.roles:
            raise JobError(f"ditask started {size} workers. Give them roles: `with offline_job(learners=...)`.")
        if size > 1:
            self.join(size, sorted(role.value for role in task.roles), TIMEOUT)

    def _note_signal(self, name: str) -> None:
        self._signal = name
        if self.job is not None and self.job.watchdog.stop_reason is None:
            self.job.watchdog.stop_reason = name
