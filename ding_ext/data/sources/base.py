"""A `Source` gives one learner its batches, in the log's units, and knows its position in them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import tensors_of
from ding_ext.data.dataset.views import ViewSpec
from ding_ext.data.sources.scaling import Peers, Scaling
from ding_ext.data.table import Table, rows_in
from ding_ext.errors import DataError, SettingError
from ding_ext.settings import Settings
from ding_ext.upload import send_all

#: The batches in a chunk and the rows in each, for a source whose chunks have a fixed size.
Shape = tuple[int, ...]
#: Work on chunks that is done in the background, as they arrive.
Stage = Callable[[Iterator[Any]], Iterator[Any]]


@dataclass(frozen=True)
class Request:
    """What a config asks of a source."""

    settings: Settings
    wanted: ViewSpec
    batch_size: int
    seed: int
    #: The model's `action_shape`, which a discrete action must stay below.
    action_count: Any = None


class DedicatedFetchers(Protocol):
    count: int

    def chunks(self, source: Source, positions: range, shape: Shape, depth: int, stage: Stage) -> Iterator[Any]:
        """What `source.serve` gives at those positions, `depth` ahead."""


@dataclass(frozen=True)
class Learner:
    """The process that a source works for, and its way to the rest of the job."""

    rank: int
    #: The number of learners in the job. A dedicated fetcher knows it too, though it has no `peers`.
    count: int
    peers: Peers
    fetchers: DedicatedFetchers | None
    device: torch.device
    #: Seeds the global random generators for a block, and then restores them.
    seeded: Callable[[int], AbstractContextManager[Any]]
    #: Tells the job's watchdog that a long read is making progress.
    heartbeat: Callable[[], None]


class Source(ABC):
    """The caller takes a chunk with `read`, and calls `advance` for each of its batches that it hands out.

    All learners call `fit`, `read` and `restore` in the same step, as those may exchange data.
    """

    #: The epoch of the last batch's first row.
    epoch = 0
    #: Whether the last batch was the final one.
    ended = False
    #: The rows that all learners together have drawn.
    drawn = 0
    batches_per_chunk = 1
    #: All the rows, with the config's views, if they are an OfflineDataset.
    dataset: OfflineDataset | None = None
    #: Whether its rows go to the policy without passing through the processor. `fit` settles it.
    is_verbatim = False
    is_ray = False
    #: The sources that it mixes, if it is a mix.
    parts: Sequence[Source] = ()

    def __init__(self, request: Request) -> None:
        self.request = request
        self.batch_size = request.batch_size
        self.scaling = Scaling(request.settings, request.wanted.spec, request.action_count)

    def start(self, learner: Learner) -> None:
        self.learner = learner

    def fit(self) -> None:
        """Fit the scaling on a sample, unless it is known already."""
        if not self.scaling.is_fitted:
            self.scaling.fit_sample(self.sample(), self.learner.peers)

    @abstractmethod
    def sample(self) -> Table | None:
        """Rows to fit the scaling on. The position does not move."""

    @abstractmethod
    def read(self) -> Any:
        """The next `batches_per_chunk` batches, as tensors on the learner's device. The caller may change them."""

    def advance(self) -> None:  # noqa: B027
        """Count one batch as used. A source whose chunks are single batches may count in `read` instead."""

    def serve(self, position: int, rank: int, shape: Shape) -> Any:
        """On a dedicated fetcher, read the chunk that a learner has asked for."""
        raise NotImplementedError

    def check_resize(self, rows: int) -> None:
        """Raise if this source cannot give `rows` rows to a batch that it shares with other sources."""
        if self.scaling.statistics is not None:
            raise DataError("DI-engine has normalised this source, so it cannot share a batch. Use load_dataset.")

    def resize(self, rows: int, batches_per_chunk: int = 1) -> None:
        self.check_resize(rows)
        self.batch_size = rows
        self.batches_per_chunk = batches_per_chunk

    @abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """What must be equal on all nodes, and between a run and its resumption."""

    def describe(self) -> dict[str, Any]:
        """What the run's folder records of the data."""
        return {}

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Release threads and workers. A later `read` goes on from the same position."""


class TableSource(Source):
    """For data that no process holds whole. Its scaling is fitted on a sample, and is kept in its state."""

    def __init__(self, request: Request) -> None:
        refuse_keep_best(request.settings)
        super().__init__(request)

    @abstractmethod
    def _next_table(self) -> Table: ...

    def read(self) -> Any:
        table = self._next_table()
        self.drawn += rows_in(table) * self.learner.count
        rows = tensors_of(table)
        self.scaling.check_actions(rows)
        return send_all(rows, self.learner.device)

    def state(self) -> dict[str, Any]:
        return {"scaler": self.scaling.state(), "drawn": self.drawn, "ended": self.ended, "shares": self.learner.count}

    def restore(self, state: dict[str, Any]) -> None:
        if state["shares"] != self.learner.count:
            raise DataError(f"This data was shared out among {state['shares']} learners. Resume with as many.")
        self.scaling.restore(state["scaler"])
        self.drawn = state["drawn"]


def refuse_keep_best(settings: Settings) -> None:
    if settings.keep_best < 1:
        raise SettingError(
            "offline.keep_best needs all episodes at once, which only an OfflineDataset has. "
            "Pass one, or leave the poor episodes out yourself."
        )
