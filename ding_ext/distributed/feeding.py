"""Dedicated fetchers. A learner asks for the chunk at a position, so it gets what it would have gathered itself."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ding_ext.data.sampling.prefetch import Prefetch
from ding_ext.distributed.job import Job
from ding_ext.distributed.messages import batches_tag


def serve_chunks(job: Job, gathers: Sequence[Callable[..., Any]]) -> None:
    """Answer requests with `gathers[channel](position, learner's rank, *shape)` until every learner has finished."""
    active = set(itertools.product(job.roster.learners, range(len(gathers))))
    requests: queue.SimpleQueue[tuple[int, int, Any]] = queue.SimpleQueue()

    def listen(node: int, channel: int) -> None:
        """A thread for each learner: gloo's receive from any source does not notice that its peers are gone."""
        try:
            while (position := job.messages.receive(node, batches_tag(channel))) is not None:
                requests.put((node, channel, position))
            requests.put((node, channel, None))
        except Exception as error:
            requests.put((node, channel, error))

    for asker in active:
        threading.Thread(target=listen, args=asker, name="ding_ext-requests", daemon=True).start()
    while active:
        with job.waiting():
            node, channel, position = requests.get()
            if isinstance(position, Exception):
                raise position
        if position is None:
            active.remove((node, channel))
            continue
        chunk = gathers[channel](position[0], job.roster.learners.index(node), *position[1:])
        with job.waiting():
            job.messages.send(node, batches_tag(channel), chunk)


class RemoteChunks:
    """A learner's side: the chunks at position, position + stride, ..., from each fetcher in turn."""

    def __init__(
        self,
        job: Job,
        channel: int,
        position: int,
        stride: int,
        depth: int,
        stage: Callable[[Iterator[Any]], Any],
        shape: tuple[int, ...] = (),
    ) -> None:
        self._job = job
        fetchers = job.roster.fetchers
        self._queues: list[Prefetch[Any]] = []
        for turn in range(len(fetchers)):
            node = fetchers[(job.learners.rank + turn) % len(fetchers)]
            positions = ((at, *shape) for at in itertools.count(position + turn * stride, len(fetchers) * stride))
            self._queues.append(Prefetch(stage(_requests(job, node, channel, positions)), depth, timeout=None))
        self._turns = itertools.cycle(self._queues)

    def __iter__(self) -> RemoteChunks:
        return self

    def __next__(self) -> Any:
        with self._job.waiting():
            return next(next(self._turns))

    def close(self) -> None:
        with self._job.waiting():
            for prefetch in self._queues:
                prefetch.close(patience=None)


def release_fetchers(job: Job, channels: Sequence[RemoteChunks | None]) -> None:
    for chunks in filter(None, channels):
        chunks.close()
    with job.waiting():
        for node, channel in itertools.product(job.roster.fetchers, range(len(channels))):
            job.messages.send(node, batches_tag(channel), None)


def _requests(job: Job, node: int, channel: int, positions: Iterator[tuple[int, ...]]) -> Iterator[Any]:
    for position in positions:
        job.messages.send(node, batches_tag(channel), position)
        yield job.messages.receive(node, batches_tag(channel))
