"""Gives the processes of a ditask job their roles."""

from collections.abc import Iterator
from contextlib import contextmanager

from ding.framework import task
from ding.framework.task import Role

from ding_ext.errors import JobError, SettingError
from ding_ext.middleware.hooks import task_is_running
from ding_ext.middleware.pipeline import TIMEOUT, Pipeline
from ding_ext.settings import whole_number


@contextmanager
def offline_job(
    learners: int | None = None,
    evaluators: int = 0,
    fetchers: int = 0,
    *,
    timeout: float = TIMEOUT,
    collectors: int = 0,
) -> Iterator[None]:
    """Give out roles by node id: learners, evaluators, fetchers, then collectors. Enter it inside `task.start`.

    With no fetchers each learner fetches for itself, and with no evaluators the first learner evaluates. With
    `learners` left out, the other workers of this ditask command are the learners. A node that already has roles
    from `task.add_role` keeps them. With no active router this does nothing, and one process has every role.

    The nodes have `timeout` seconds to meet, and one that is silent for as long counts as frozen.
    """
    others = whole_number("evaluators", evaluators, least=0) + whole_number("fetchers", fetchers, least=0)
    others += whole_number("collectors", collectors, least=0)
    if learners is None:
        learners = max(getattr(task.router, "n_parallel_workers", 1) - others, 1)
    size = whole_number("learners", learners) + others
    if not timeout > 0:
        raise SettingError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if not task_is_running():
        raise JobError("Enter offline_job after task.start: `with task.start(ctx=OfflineRLContext()), offline_job():`.")
    if not task.router.is_active:
        yield
        return
    pipeline = Pipeline.current()
    if pipeline.built:
        raise JobError("Enter offline_job before building the middleware, which looks at its roles.")
    by_id = [*[Role.LEARNER] * learners, *[Role.EVALUATOR] * evaluators, *[Role.FETCHER] * fetchers]
    roles = task.roles or [dict(enumerate(by_id)).get(task.router.node_id, Role.COLLECTOR)]
    job = pipeline.join(size, sorted(role.value for role in roles), timeout)
    for role in job.granted:
        task.add_role(Role(role))
    try:
        yield
        if pipeline.built and not pipeline.stages and pipeline.serves:  # the learners would wait for it
            raise JobError("This node's middleware has not run. Pass it to task.use, and call task.run.")
        pipeline.finish()
    except BaseException as error:
        pipeline.fail(error)
        raise
    job.close()
