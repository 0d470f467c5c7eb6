"""Turns Ctrl-C and SIGTERM into a request to stop after the current step."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any

#: A terminal's Ctrl-C arrives twice when a launcher passes it on too. Only a later one means "now".
_SAME_SIGNAL_WITHIN = 1.0


class StopSignals:
    def __init__(self, on_signal: Callable[[str], None]) -> None:
        self._on_signal = on_signal
        self._first: float | None = None
        self._before: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # None is a handler that Python could not put back
                    self._before[number] = signal.signal(number, self._handle)

    def restore(self) -> None:
        if threading.current_thread() is threading.main_thread():
            while self._before:
                signal.signal(*self._before.popitem())

    def _handle(self, number: int, _: Any) -> None:
        if self._first is None:
            self._first = time.monotonic()
            self._on_signal(signal.Signals(number).name)
        elif time.monotonic() - self._first > _SAME_SIGNAL_WITHIN:
            self.restore()
            signal.raise_signal(number)
