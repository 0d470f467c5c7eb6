"""Dedicated fetchers. A learner asks for the chunk at a position, so it gets what it would have read itself."""

import itertools
import queue
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from ding_ext.data.sources.base import Shape, Source, Stage
from ding_ext.data.sources.prefetch import Prefetch
from ding_ext.distributed.job import Job
from ding_ext.distributed.messages import batches_tag


class Fetchers:
    """Both ends of the exchange. Each source has a channel, its index, which keeps its messages apart."""

    def __init__(self, job: Job, sources: Sequence[Source]) -> None:
        self._job = job
        self._sources = sources
        self.count = len(job.roster.fetchers)
        #: On a learner, for each channel in use: the chunks that are coming from each fetcher.
        self._incoming: dict[int, list[Prefetch[Any]]] = {}

    def serve(self) -> None:
        """On a fetcher: answer requests until every learner has finished."""
        job = self._job
        active = set(itertools.product(job.roster.learners, range(len(self._sources))))
        requests: queue.SimpleQueue[tuple[int, int, Any]] = queue.SimpleQueue()

        def listen(node: int, channel: int) -> None:
            """A thread for each learner: gloo's receive from any source does not notice that its peers are gone."""
            try:
                while (request := job.messages.receive(node, batches_tag(channel))) is not None:
                    requests.put((node, channel, request))
                requests.put((node, channel, None))
            except Exception as error:
                requests.put((node, channel, error))

        for asker in active:
            threading.Thread(target=listen, args=asker, name="ding_ext-requests", daemon=True).start()
        while active:
            with job.waiting():
                node, channel, request = requests.get()
                if isinstance(request, Exception):
                    raise request
            if request is None:
                active.remove((node, channel))
                continue
            position, shape = request
            chunk = self._sources[channel].serve(position, job.roster.learners.index(node), shape)
            job.send([node], batches_tag(channel), chunk)

    def chunks(self, source: Source, positions: range, shape: Shape, depth: int, stage: Stage) -> Iterator[Any]:
        """On a learner: the chunks at those positions, from each fetcher in turn."""
        job = self._job
        channel = self._sources.index(source)
        self._drain(channel)
        incoming = self._incoming[channel] = []
        for turn in range(self.count):
            node = job.roster.fetchers[(job.learners.rank + turn) % self.count]
            answers = _ask(job, node, channel, positions[turn :: self.count], shape)
            incoming.append(Prefetch(stage(answers), depth, timeout=None))
        for prefetch in itertools.cycle(incoming):
            with job.waiting():
                chunk = next(prefetch)
            yield chunk

    def release(self) -> None:
        """On a learner: tell the fetchers that it has finished."""
        for channel in range(len(self._sources)):
            self._drain(channel)
            self._job.send(self._job.roster.fetchers, batches_tag(channel), None)

    def _drain(self, channel: int) -> None:
        """Stop asking, and wait for the answers that are on their way."""
        with self._job.waiting():
            for prefetch in self._incoming.pop(channel, []):
                prefetch.close(patience=None)

    def close(self) -> None:
        """A Prefetch stops its thread once nothing refers to it."""
        self._incoming.clear()


def _ask(job: Job, node: int, channel: int, positions: range, shape: Shape) -> Iterator[Any]:
    for position in positions:
        job.messages.send(node, batches_tag(channel), (position, shape))
        yield job.messages.receive(node, batches_tag(channel))
