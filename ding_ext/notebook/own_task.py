"""DI-engine has one task for the whole process. This borrows it, even while the user's own is running."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ding.framework import Parallel, task

from ding_ext.middleware.pipeline import Pipeline

_TURN = threading.RLock()


@contextmanager
def own_task() -> Iterator[None]:
    """Inside, the task is new and belongs to no ditask job. Afterwards it is as it was. Threads take turns."""
    with _TURN:
        attributes = dict(vars(task))
        pipeline = Pipeline._of_task
        try:
            vars(task).clear()
            type(task).__init__(task)
            task.router = type.__call__(Parallel)  # `Parallel()` gives the process's own, which may be active
            Pipeline._of_task = None
            yield
        finally:
            vars(task).clear()
            vars(task).update(attributes)
            Pipeline._of_task = pipeline
