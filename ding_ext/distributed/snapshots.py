"""Sends a learner's snapshots to the dedicated evaluators, without making the learner wait."""

import threading
from collections.abc import Callable
from typing import Any

from ding_ext.distributed.job import Job
from ding_ext.distributed.messages import SNAPSHOTS


class WeightSender:
    """One snapshot is out at a time and at most one waits, which a newer one replaces."""

    def __init__(self, job: Job, message: Callable[[Any], Any]) -> None:
        self._job, self._message = job, message
        self._changed = threading.Condition()
        self._newest: dict[str, Any] | None = None
        self._finishing = False
        self._answered: list[tuple[dict[str, Any], list[Any]]] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="ding_ext-snapshots", daemon=True)
        self._thread.start()

    def offer(self, snapshot: dict[str, Any]) -> None:
        with self._changed:
            self._newest = snapshot
            self._changed.notify()

    def collect(self) -> list[tuple[dict[str, Any], list[Any]]]:
        """The snapshots that have been evaluated since the last call, each with every evaluator's answer."""
        if self._error is not None:
            with self._job.waiting():
                raise self._error
        with self._changed:
            answered, self._answered = self._answered, []
        return answered

    def finish(self) -> None:
        """Wait for the last snapshot's answers, and let the evaluators go."""
        self.stop()
        with self._job.waiting():
            self._thread.join()

    def stop(self) -> None:
        with self._changed:
            self._finishing = True
            self._changed.notify()

    def _run(self) -> None:
        messages, evaluators = self._job.messages, self._job.roster.evaluators
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._newest is not None or self._finishing)
                    snapshot, self._newest = self._newest, None
                if self._job.watchdog.verdict is not None:
                    return
                for node in evaluators:
                    messages.send(node, SNAPSHOTS, None if snapshot is None else self._message(snapshot))
                if snapshot is None:
                    return
                answers = [messages.receive(node, SNAPSHOTS) for node in evaluators]
                with self._changed:
                    self._answered.append((snapshot, answers))
        except Exception as error:
            self._error = error
