"""Collectors in processes of their own. The first learner asks each for a few steps at a time, and stores them.

A collector keeps those steps on its own disk until it is asked for more, which says that they are stored. When a
job begins it hands over what it still has, and the learner adds what it lacks.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ding_ext.algorithms.base import Algorithm
from ding_ext.data.formats import journal
from ding_ext.distributed.job import Job
from ding_ext.distributed.messages import STEPS
from ding_ext.online.player import Player
from ding_ext.online.store import Store, unsent_in
from ding_ext.spec.processor import Processor
from ding_ext.training.state import capture, restore

#: Steps are sent after this many, after this long, or at an episode's end.
_AT_A_TIME, _SECONDS = 32, 0.5


class Collectors:
    """The learner's side."""

    def __init__(self, job: Job, store: Store, processor: Processor, total: int | None) -> None:
        self._job, self._store, self._total = job, store, total or math.inf
        nodes = job.roster.collectors
        job.send(nodes, STEPS, {"run": store.id, "scaler": processor.state()})
        unsent = [each for node in nodes for each in job.receive(node, STEPS)]
        for records in unsent:
            store.recover(from_wire(records))
        store.remove_unsent()
        self._changed, self._finishing = threading.Condition(), False
        #: The steps that are stored or asked for, and how many there may be by now.
        self._asked, self._allowed = store.count, 0.0
        self._lead = 2 * _AT_A_TIME * len(nodes)
        self._weights: dict[str, Any] = {}
        self._error: Exception | None = None
        self._threads = [
            threading.Thread(target=self._run, args=(node, (first, len(nodes))), name="ding_ext-steps", daemon=True)
            for first, node in enumerate(nodes, store.episodes)
        ]
        for thread in self._threads:
            thread.start()

    def offer(self, algorithm: Algorithm, number: int) -> None:
        weights = {name: value.to("cpu", copy=True) for name, value in capture(algorithm.policy)["weights"].items()}
        self._weights = {"number": number, "weights": weights}

    def take(self, most: int, wanted: int) -> np.ndarray:
        """`wanted` is the number of steps that the learner needs by now, from the first on."""
        with self._job.waiting(), self._changed:
            self._allowed = min(wanted + self._lead, self._total)
            if self._may_ask():
                self._changed.notify_all()
            while (records := self._store.take(most)) is None:
                self._raise()
                self._changed.wait(0.25)
                if self._job.watchdog.verdict is not None:
                    self._job.advance()
            return records

    def sync(self) -> None:
        with self._changed:
            self._store.sync()

    def finish(self) -> None:
        """Store the steps that are on their way, and let the collectors go."""
        self.stop()
        with self._job.waiting():
            for thread in self._threads:
                thread.join()
            self._raise()

    def stop(self, storing: bool = True) -> None:
        with self._changed:
            self._finishing = True
            self._error = self._error or (None if storing else RuntimeError("The store is closed."))
            self._changed.notify_all()

    def _raise(self) -> None:
        if self._error is not None:
            raise self._error

    def _may_ask(self) -> bool:
        return self._allowed - self._asked >= (1 if self._allowed == self._total else _AT_A_TIME)

    def _run(self, node: int, numbers: tuple[int, int]) -> None:
        messages, has, first = self._job.messages, None, {"episodes": numbers}
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._finishing or self._may_ask())
                    if self._finishing:
                        break
                    self._asked += (count := int(min(_AT_A_TIME, self._allowed - self._asked)))
                weights = self._weights
                messages.send(node, STEPS, {"steps": count, **first, **({} if weights is has else weights)})
                records, has, first = from_wire(messages.receive(node, STEPS)), weights, {}
                with self._changed:
                    self._raise()
                    self._store.add(records)
                    self._asked -= count - len(records)
                    self._changed.notify_all()
            self._raise()
            self.sync()
            messages.send(node, STEPS, None)
        except Exception as error:
            self._error = self._error or error


def serve(job: Job, algorithm: Algorithm, folder: Path, player_for: Callable[[Processor], Player]) -> None:
    """A collector's side, until the job's end."""
    learner = job.roster.learners[0]
    if (start := job.receive(learner, STEPS)) is None:
        return
    player = player_for(Processor.from_state(start["scaler"]))
    path = folder / journal.UNSENT.format(start["run"], job.me.node)
    job.send([learner], STEPS, [to_wire(each) for each in unsent_in(folder, start["run"])])
    number = 0
    while (request := job.receive(learner, STEPS)) is not None:
        path.unlink(missing_ok=True)
        if "episodes" in request:
            player.numbers = itertools.count(*request["episodes"])
        if "weights" in request:
            restore(algorithm.policy, {"weights": request["weights"], "gradients": {}, "objects": {}})
            number = request["number"]
        job.send([learner], STEPS, to_wire(_played(job, player, request["steps"], number, path)))
    path.unlink(missing_ok=True)


def _played(job: Job, player: Player, most: int, weights: int, path: Path) -> np.ndarray:
    steps, began = list[np.ndarray](), time.monotonic()
    with closing(journal.Appender(path)) as unsent:
        while not steps or (len(steps) < most and player.in_episode and time.monotonic() - began < _SECONDS):
            steps.append(player.step(weights))
            unsent.append(steps[-1])
            job.advance()
    return np.concatenate(steps)


def to_wire(records: np.ndarray) -> torch.Tensor:
    return torch.frombuffer(bytearray(journal.packed(records)), dtype=torch.uint8)


def from_wire(message: torch.Tensor) -> np.ndarray:
    return journal.unpacked(message.numpy().tobytes())
