"""The hooks that DI-engine's task lacks, worked round.

It tells no middleware of the last step or of a signal, calls none on leaving, and keeps no list of what it was given.
"""

import contextlib
import inspect
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from ding.framework import task

#: How many functions and objects may lie between `task.use` and a middleware, and how many are looked at.
_DEEPEST, _MOST_OBJECTS, _LONGEST = 12, 20_000, 256
#: A terminal's Ctrl-C arrives twice when a launcher passes it on too. Only a later one means "now".
_SAME_SIGNAL_WITHIN = 1.0


def task_is_running() -> bool:
    return getattr(task, "running", False)  # the property raises before the first task.start


def steps_left() -> float | None:
    """Return the steps that `task.run` has yet to make, or None outside it. Only its own frame knows."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame.f_code is not type(task).run.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["max_step"] - frame.f_locals["i"]


def when_task_stops(callback: Callable[[], None]) -> None:
    """Hand the task a wrapper that changes no middleware. Only the task holds it, and lets go of it when it stops."""

    def unchanged(middleware: Any) -> Any:
        return middleware

    weakref.finalize(unchanged, callback)
    task.use_wrapper(unchanged)


def in_use(kind: type) -> list[Any]:
    """Return the objects of that kind which `task.use` was given, as they are or inside a function or an object."""
    found, seen, level = [], {id(task)}, list(task._middleware)
    for _ in range(_DEEPEST):
        fresh = {id(each): each for each in level[:_MOST_OBJECTS] if id(each) not in seen}
        seen.update(fresh)
        found += [each for each in fresh.values() if isinstance(each, kind)]
        level = [held for each in fresh.values() if not isinstance(each, kind) for held in _held_by(each)]
    return found


def _held_by(value: Any) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet bound
                yield cell.cell_contents
        yield from (value.__defaults__, value.__kwdefaults__)
        names = value.__code__.co_names
        named = [value.__globals__.get(name) for name in names]
        yield from (*named, *(vars(each).get(name) for each in named if inspect.ismodule(each) for name in names))
    elif isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, list | tuple | set | dict):
        yield from (value.values() if isinstance(value, Mapping) else value) if len(value) <= _LONGEST else ()
    elif not isinstance(value, type | ModuleType) and not type(value).__module__.startswith(("torch", "ding_ext.")):
        yield from (getattr(value, "__dict__", None), inspect.getattr_static(value, "__call__", None))


class StopSignals:
    """Turns Ctrl-C and SIGTERM into a request to stop after the current step."""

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
