"""Runs a program's kernels on a GPU as CUDA graphs, so that an update is one launch and not hundreds."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any
from weakref import WeakSet

import torch

from ding_ext.errors import describe, warn


class Place(Enum):
    #: It only launches work on the GPU, always the same, and so can be captured.
    GPU = auto()
    #: It must run in its turn, and so ends a graph.
    HOST = auto()
    #: It runs on the host, and may do so before the graph that it is in.
    AHEAD = auto()


@dataclass(frozen=True)
class Kernel:
    run: Callable[[], Any]
    place: Place = Place.HOST


class Graphs:
    """The graphs of one policy. After one capture fails, no other is tried."""

    def __init__(self) -> None:
        self.failure: str | None = None

    def launches(self, kernels: list[Kernel]) -> list[Callable[[], Any]]:
        """Return what to call in turn, with each run of GPU kernels as one graph."""
        calls: list[Callable[[], Any]] = []
        together: list[Callable[[], Any]] = []
        for kernel in kernels:
            if kernel.place is Place.GPU:
                together.append(kernel.run)
                continue
            if kernel.place is Place.HOST and together:
                calls.append(_Graph(together, self))
                together = []
            calls.append(kernel.run)
        return [*calls, _Graph(together, self)] if together else calls


class _Graph:
    """It is captured when it first comes to run."""

    def __init__(self, calls: list[Callable[[], Any]], graphs: Graphs) -> None:
        self._calls, self._graphs = calls, graphs
        self._graph: Any = None

    def __call__(self) -> None:
        if self._graph is None and self._graphs.failure is None:
            self._capture()
        if self._graph is None:
            self._launch_each()
        else:
            self._graph.replay()

    def drop(self) -> None:
        self._graph = None

    def _launch_each(self) -> None:
        for call in self._calls:
            call()

    def _capture(self) -> None:
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        state = generator.clone_state()
        stream = _capture_stream(torch.cuda.current_device())
        try:
            graph = torch.cuda.CUDAGraph()
            # The outer block restores the stream, which the inner one does not if it fails. Other threads go on
            # uploading batches meanwhile, which only the thread-local mode allows.
            with torch.cuda.stream(torch.cuda.current_stream()):  # noqa: SIM117
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    self._launch_each()
            self._graph = graph
            _CAPTURED.add(self)
        except RuntimeError as error:
            if generator.device.type == "cuda":  # a failed capture leaves it expecting to be in one
                generator.graphsafe_set_state(state)
            for other in _CAPTURED:  # they draw from the state that was replaced, and would repeat its numbers
                other.drop()
            self._graphs.failure = describe(error).partition("\n")[0]
            warn(f"The update could not be captured as a CUDA graph, and goes on without one: {self._graphs.failure}")


#: Of every policy, as they share a GPU's generator.
_CAPTURED: WeakSet[_Graph] = WeakSet()


@cache
def _capture_stream(gpu: int) -> torch.cuda.Stream:
    """One for all captures. torch has 32 to hand out in turn, so a new one each time would come to be somebody's."""
    return torch.cuda.Stream(gpu)
