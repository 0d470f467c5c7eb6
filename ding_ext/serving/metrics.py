"""What `GET /metrics` gives Prometheus. Each label has a few values, which no client chooses."""

import collections
import time
from collections.abc import Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ding_ext.serving.decisions import Answer

_PATHS = ("/decide", "/outcome", "/health", "/metrics")
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"ding_ext_{name}", meaning, labels, registry=self.registry)

        self._decisions = cache(counter("decisions", "Decisions that were logged.", "policy", "familiar").labels)
        self._errors = counter("row_errors", "Rows that got an error, and no decision.")
        self._outcomes = cache(counter("outcomes", "Outcomes that were posted.", "status").labels)
        self._requests = cache(counter("requests", "Requests that were answered.", "path", "code").labels)
        meaning = "From a request's headers to its answer."
        seconds = Histogram("ding_ext_request_seconds", meaning, ["path"], registry=self.registry, buckets=_SECONDS)
        self._seconds = cache(seconds.labels)

    def count_decisions(self, answers: Sequence[Answer]) -> None:
        for each in answers:
            if "error" in each:
                self._errors.inc()
            else:
                self._decisions(each["policy"], "true" if each["familiar"] else "false").inc()

    def count_outcomes(self, answers: Sequence[Answer]) -> None:
        for status, count in collections.Counter(each["status"] for each in answers).items():
            self._outcomes(status).inc(count)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def measured(scope: Scope, receive: Receive, send: Send) -> None:
            path, start = scope["path"] if scope.get("path") in _PATHS else "other", time.perf_counter()

            async def counted(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self._requests(path, message["status"]).inc()
                    self._seconds(path).observe(time.perf_counter() - start)
                await send(message)

            await app(scope, receive, counted)

        return measured
