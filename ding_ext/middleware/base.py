"""The base of our middleware: its role in a job, and its way into the pipeline."""

from typing import Any, ClassVar

from ding.framework import task
from ding.framework.task import Role

from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.registry import algorithm_of, load_built_in
from ding_ext.middleware.hooks import task_is_running
from ding_ext.middleware.pipeline import Pipeline, Step
from ding_ext.middleware.stage import Stage
from ding_ext.modules import by_module
from ding_ext.protocols import Config, Context, Policies

load_built_in()  # a script that has imported a middleware may ask DI-engine for our policies by name


class Middleware(Stage):
    _role: ClassVar[Role]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        middleware: Any = super().__new__(cls)
        if not task.router.is_active or task.has_role(cls._role):
            return middleware
        if task.has_role(Role.LEARNER):
            # The role is another node's, but a learner has its end of the exchange with that node to look after.
            middleware.__init__(*args, **kwargs)
            task.use(middleware)
        return task.void()

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self._pipeline = Pipeline.current()
        self._pipeline.add(self)

    def __call__(self, ctx: Context) -> Step:
        if not self._pipeline.in_task and task_is_running():
            self.close()
            self._pipeline = Pipeline.current()
            self._pipeline.add(self)
        end_of_step = self._pipeline.enter(self, ctx)
        if not self._pipeline.idle:
            self.on_step(ctx)
        if end_of_step is None or self._pipeline.in_task:
            return end_of_step
        for _ in end_of_step:  # called by hand: no task will come back to it
            pass
        return None


def algorithms_of(policies: Policies) -> dict[str, Algorithm]:
    return {module: algorithm_of(policy) for module, policy in by_module(policies, "policy").items()}
