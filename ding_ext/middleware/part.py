"""The base of our middleware: its role, and the calls that the pipeline makes on it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from ding.framework import task
from ding.framework.task import Role

from ding_ext.data.scaling import Scaler
from ding_ext.middleware.pipeline import Pipeline, Step, task_is_running
from ding_ext.modules import within_module
from ding_ext.run.config import encode, flatten
from ding_ext.settings import seed_of, settings_of

#: Settings that may differ between the nodes of a job.
_LOCAL = (
    "policy.cuda",
    "policy.multi_gpu",
    "policy.collect.",
    "policy.eval.",
    "policy.other.",
    "policy.learn.learner.",
)


class Part:
    _role: ClassVar[Role]
    #: The order in which parts start, and do their end-of-step work.
    _stage: ClassVar[int]
    _has_tail: ClassVar[bool] = True
    _saves: ClassVar[bool] = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        part: Any = super().__new__(cls)
        if not task.router.is_active or task.has_role(cls._role):
            return part
        if task.has_role(Role.LEARNER):
            # The role is another node's, but a learner has its end of the exchange with that node to look after.
            part.__init__(*args, **kwargs)
            task.use(part)
        return task.void()

    def __init__(self, cfg: Mapping[str, Any]) -> None:
        """Call it last: the pipeline may start the part at once."""
        self._cfg, self._settings = cfg, settings_of(cfg)
        self._pipeline = Pipeline.current()
        self._pipeline.add(self)

    def __call__(self, ctx: Any) -> Step:
        if not self._pipeline.in_task and task_is_running():
            self._close()
            self._pipeline = Pipeline.current()
            self._pipeline.add(self)
        tail = self._pipeline.enter(ctx)
        if not self._pipeline.idle:
            self._step(ctx)
        if tail is None or self._pipeline.in_task:
            return tail
        for _ in tail:  # called by hand: no task will come back to it
            pass
        return None

    def _facts(self) -> dict[str, str]:
        """What the nodes of a job must agree on."""
        config = {name: self._cfg.get(name) or {} for name in ("policy", "modules")}
        flat = flatten(encode({"seed": seed_of(self._cfg), **config, "offline": dict(self._settings)}))
        return {name: repr(value) for name, value in flat.items() if not within_module(name).startswith(_LOCAL)}

    def _scalers(self) -> dict[str, Scaler]:
        """A fetcher's scaling for each module."""
        return {}

    def _describe(self) -> dict[str, Any]:
        """What a run's folder should say of its data."""
        return {}

    def _start(self, ctx: Any) -> None:
        """Before the first step."""

    def _step(self, ctx: Any) -> None:
        """At this middleware's place in the step."""

    def _after_step(self, ctx: Any, last: bool) -> None:
        """On learners, after all middleware of a step."""

    def _state(self) -> dict[str, Any]:
        """This learner's part of a checkpoint."""
        return {}

    def _restore(self, state: dict[str, Any]) -> None:
        """After `_start`. A learner that the checkpoint does not know is given the first learner's state."""

    def _finish(self) -> None:
        """After a clean last step."""

    def _close(self) -> None:
        """At any end, perhaps more than once. It must not wait for another node."""
