"""The hooks that DI-engine's task lacks, worked round.

It tells no middleware of the last step or of a signal, calls none at the start of a step or on leaving, and keeps no
list of what it was given.
"""

import contextlib
import inspect
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from ding.framework import task

from ding_ext.protocols import Context

#: How many functions and objects may lie between `task.use` and a middleware, and how many are looked at.
_DEEPEST, _MOST_OBJECTS, _LONGEST = 13, 20_000, 256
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


def before_each_step(opening: Callable[[Context], Any], unless_first: type) -> None:
    """Run a middleware ahead of all others, whenever those were passed to `task.use`, and so last after its `yield`."""
    is_placed = False

    def place(middleware: Any) -> Any:
        nonlocal is_placed
        is_first = not is_placed
        is_placed = True
        if not is_first or isinstance(middleware, unless_first):
            return middleware

        @wraps(middleware if hasattr(middleware, "__name__") else type(middleware), updated=())
        def first(ctx: Context) -> Any:
            task.forward(opening, ctx, async_mode=False)
            return middleware(ctx)

        return first

    task.use_wrapper(place)


def kept_names(ctx: Any) -> set[str]:
    """Return the names of what `ctx.keep` carries into the next step."""
    return {name for name in getattr(ctx, "_kept_keys", ()) if hasattr(ctx, name)}


def given_to_task() -> list[Any]:
    """Return what `task.use` was given, in order, from behind wrappers, `task.serial`, partials and bound methods."""
    found: dict[int, Any] = {}

    def unwrap(value: Any) -> None:
        if id(value) in found:
            return
        found[id(value)] = value
        if isinstance(value, MethodType):
            found.setdefault(id(value.__self__), value.__self__)
        elif isinstance(value, partial):
            unwrap(value.func)
        elif isinstance(value, FunctionType) and (hasattr(value, "__wrapped__") or value.__module__ == task.__module__):
            for held in _closure_of(value):
                for inner in filter(callable, held if type(held) is tuple else [held]):
                    unwrap(inner)

    for middleware in task._middleware:
        unwrap(middleware)
    return list(found.values())


def in_use(is_wanted: Callable[[Any], bool]) -> list[Any]:
    """Return the wanted objects which `task.use` was given, as they are or inside a function or an object."""
    found: list[Any] = []
    seen = {id(task)}
    level = list(task._middleware)
    for _ in range(_DEEPEST):
        fresh = {id(each): each for each in level[:_MOST_OBJECTS] if id(each) not in seen}
        seen.update(fresh)
        wanted = {key: each for key, each in fresh.items() if is_wanted(each)}
        found += wanted.values()
        level = [held for key, each in fresh.items() if key not in wanted for held in _held_by(each)]
    return found


def _closure_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet bound
            yield cell.cell_contents


def _held_by(value: Any) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        yield from _closure_of(value)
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
