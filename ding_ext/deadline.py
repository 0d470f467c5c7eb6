"""Deadlines that count only the time in which this process ran, so that a suspended job goes on."""

import contextlib
import itertools
import math
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ding_ext.errors import RunError

T = TypeVar("T")
_TICK = 0.25


def slices(seconds: float | None) -> Iterator[float]:
    """Short waits that add up to that long. A suspension, however long, uses up one."""
    if seconds is None:
        return itertools.repeat(_TICK)
    count = max(math.ceil(seconds / _TICK), 4)
    return itertools.repeat(seconds / count, count)


class _Expired(BaseException):
    """No Exception, which the user's code might catch."""


class Deadline:
    """Interrupts a call to the user's code that hangs.

    The call stays in the calling thread, to which a database's connection or a renderer may be tied. Only the main
    thread can be interrupted, so in any other there is no deadline, nor on a system without SIGURG. Programs hardly
    use that signal, and by default it is ignored.
    """

    def __init__(self, seconds: float | None, message: str) -> None:
        self._seconds, self._message = seconds, message
        self._calls = self._running = self._expired = 0
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def __call__(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        can_interrupt = hasattr(signal, "SIGURG") and threading.current_thread() is threading.main_thread()
        if self._seconds is None or not can_interrupt:
            return function(*arguments, **options)
        previous = signal.signal(signal.SIGURG, self._interrupt)
        try:
            with self._lock:
                self._running = self._calls = self._calls + 1
                if self._thread is None:
                    self._closed.clear()
                    self._thread = threading.Thread(target=self._watch, name="ding_ext-deadline", daemon=True)
                    self._thread.start()
            try:
                return function(*arguments, **options)
            finally:
                self._running = 0
        except _Expired:
            raise RunError(
                f"{self._message} for {self._seconds:g} s. If it is that slow, raise offline.timeout."
            ) from None
        finally:
            signal.signal(signal.SIGURG, previous or signal.SIG_DFL)

    def close(self) -> None:
        self._closed.set()
        if (thread := self._thread) is not None:
            thread.join()

    def _interrupt(self, *_: Any) -> None:
        if self._running and self._running == self._expired:
            raise _Expired

    def _watch(self) -> None:
        """It ends by itself once there are no more calls."""
        while True:
            call = self._calls
            for wait in slices(self._seconds):
                closed = self._closed.wait(wait)
                with self._lock:
                    if closed or (not self._running and self._calls == call):
                        self._thread = None
                        return
                if self._running != call:
                    break
            else:
                self._expired = call
                with contextlib.suppress(OSError):
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
