"""Draws from an iterator in the background."""

import contextlib
import queue
import threading
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

from ding_ext.deadline import slices
from ding_ext.errors import RunError

T = TypeVar("T")


class Prefetch(Iterator[T]):
    """Keeps up to `depth` items of an endless iterator ready. The iterator's exception is raised by `next`."""

    def __init__(self, items: Iterator[T], depth: int, timeout: float | None) -> None:
        self._queue: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
        self._timeout = timeout
        self._error: BaseException | None = None
        stopped = threading.Event()
        # A daemon, so that a dataset that hangs cannot keep the process alive.
        self._thread = threading.Thread(target=_produce, args=(items, self._queue, stopped), daemon=True)
        self._thread.name = "ding_ext-prefetch"
        self._stop = weakref.finalize(self, _stop, self._thread, self._queue, stopped)
        self._thread.start()

    def __next__(self) -> T:
        if self._error is None:
            item, self._error = self._take()
        if self._error is not None:
            raise self._error
        return item

    def _take(self) -> tuple[Any, BaseException | None]:
        for wait in slices(self._timeout):
            with contextlib.suppress(queue.Empty):
                return self._queue.get(timeout=wait)
        raise RunError(f"The dataset gave no batch for {self._timeout:g} s. If it is that slow, raise offline.timeout.")

    def close(self, patience: float | None = 0) -> None:
        """Stop the thread. `patience` is how much longer than a moment to wait for the item it is making."""
        self._stop()
        self._thread.join(patience)


def _produce(items: Iterator[Any], ready: queue.Queue[Any], stopped: threading.Event) -> None:
    try:
        while not stopped.is_set():
            ready.put((next(items), None))
    except BaseException as error:
        if not stopped.is_set():
            ready.put((None, error))


def _stop(thread: threading.Thread, ready: queue.Queue[Any], stopped: threading.Event) -> None:
    stopped.set()
    with contextlib.suppress(queue.Empty):  # make room for the one item that the thread may still put
        while True:
            ready.get_nowait()
    if thread is not threading.current_thread():
        thread.join(2)  # torch aborts the process if the interpreter ends while a thread is inside it
