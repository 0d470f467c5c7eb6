"""What a fetcher asks of a feed, and what the feeds of tables share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ding_ext.algorithms.batches import treetensor
from ding_ext.data.dataset.scaling import Processor, tensors_of
from ding_ext.data.dataset.views import Batch
from ding_ext.data.table import Table, joined, rows_in
from ding_ext.distributed.feeding import RemoteChunks
from ding_ext.distributed.job import Job
from ding_ext.distributed.learners import Learners
from ding_ext.errors import DataError, SettingError, warn
from ding_ext.protocols import Config
from ding_ext.settings import batch_size_of, lookup, seed_of, settings_of
from ding_ext.spec.spec import MASK, Spec
from ding_ext.training.batches import BatchBuilder
from ding_ext.training.devices import device_for
from ding_ext.tree import leaves, map_tree

#: What each of several learners adds to the rows that scaling is fitted on.
_SAMPLE_BYTES = 32 << 20
_FURTHEST_ACTION = 1.2


@dataclass(frozen=True)
class RankInfo:
    """Which learner a feed serves, and in what job."""

    job: Job | None
    learners: Learners
    #: The source's index in the job, which keeps its messages apart from the others'.
    channel: int

    @property
    def shares(self) -> int:
        """The number of learners, as a dedicated fetcher sees it too."""
        return self.learners.count if self.job is None else len(self.job.roster.learners)

    @property
    def fetchers(self) -> int:
        return 0 if self.job is None else len(self.job.roster.fetchers)


class Feed(ABC):
    processor = Processor()
    #: Of the batch just given: the epoch of its first row, and whether it is the last.
    epoch, ended = 0, False
    #: The rows that all learners have drawn.
    drawn = 0
    remote: RemoteChunks | None = None
    is_ray = _fitted = False

    def __init__(self, cfg: Config) -> None:
        self._cfg, self._settings, self._build = cfg, settings_of(cfg), BatchBuilder(cfg)
        self._batch_size, self._seed = batch_size_of(cfg), seed_of(cfg)

    def start(self, info: RankInfo) -> None:
        self._rank_info = info

    @abstractmethod
    def next(self) -> Any:
        """Every learner calls it in the same step."""

    @property
    def parts(self) -> list[Feed]:
        """Those that read a source. Each has a channel of its own."""
        return [self]

    def gather(self, position: int, rank: int, *shape: int) -> Any:
        """On a dedicated fetcher: what a learner asks for."""
        raise NotImplementedError

    # As one source among others, a feed is asked for `rows` and `count` in place of `next`.

    def check_size(self, rows: int) -> None:  # noqa: B027
        """Raise what `resize` would."""

    @abstractmethod
    def resize(self, rows: int, batches: int = 1) -> None:
        """From here on, give that many rows to each batch. Only a dataset gives several batches at a time."""

    @abstractmethod
    def rows(self) -> Batch:
        """Tensors in the log's units."""

    def count(self) -> None:  # noqa: B027
        """One more batch of those rows has been given."""

    @abstractmethod
    def sample(self) -> Table | None:
        """Rows to fit on, which are not used up."""

    def fit(self) -> None:
        """Make sure of the scaling. Every learner calls it in the same step."""
        if self._fitted:
            return
        sample, learners = self.sample(), self._rank_info.learners
        if learners.count > 1:
            every = 1 if sample is None else sum(each.nbytes for each in leaves(sample).values()) // _SAMPLE_BYTES + 1
            own = map_tree(lambda each: torch.tensor(each[::every]), to_fit_on(sample or {}))
            samples = [map_tree(np.asarray, each) for each in learners.from_all(own) if each]
            sample = joined(samples) if samples else None
        own_processor = (
            Processor() if sample is None else Processor.fit_table(sample, self._settings, self._build.wanted.schema)
        )
        self.processor, self._fitted = Processor(**learners.from_rank(0, own_processor.state())), True

    @abstractmethod
    def fingerprint(self) -> dict[str, str]: ...

    def describe(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None: ...

    def adopt(self, processor: Processor) -> None:
        """Scale as the policy's weights expect, and not by this data."""
        theirs, own = processor.spec, self._build.wanted.schema or self.processor.spec
        if processor.schema and (theirs.choices, _categories(theirs)) != (own.choices, _categories(own)):
            raise SettingError(
                "The policy's weights know other categories or actions than its config does. Pass "
                "make_policy(..., init_from=RUN), or call load_policy before building the middleware."
            )
        self.processor, self._fitted = processor, True

    def close(self) -> None:  # noqa: B027
        """The next batch is then made afresh from the same position."""

    def _refuse_keep_best(self) -> None:
        if self._settings.keep_best < 1:
            raise SettingError(
                "offline.keep_best needs all episodes at once, which only an OfflineDataset has. "
                "Pass one, or leave the poor episodes out yourself."
            )

    def _device(self) -> torch.device:
        return device_for(bool(lookup(self._cfg, "policy.cuda")), self._rank_info.job, self._rank_info.learners)


def to_fit_on(table: Table) -> Table:
    return {name: table[name] for name in ("obs", "action", MASK, "return_to_go") if name in table}


def _categories(schema: Spec) -> list[tuple[Any, ...]]:
    return [feature.categories for feature in schema.features if feature.is_text]


class TableFeed(Feed):
    """For data that no one process has whole. Scaling is fitted on a sample from each learner, and then kept."""

    _on: torch.device | None = None

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self._refuse_keep_best()

    @abstractmethod
    def _table(self) -> Table:
        """The next batch, which the caller may change."""

    def next(self) -> Any:
        rows = self.rows()
        batch = self._build(rows, self.processor, self._on)
        return treetensor(batch) if isinstance(batch, dict) else batch

    def resize(self, rows: int, batches: int = 1) -> None:
        self._batch_size = rows

    def rows(self) -> Any:
        if self._on is None:
            self._on, self._watches_range = self._device(), self._settings.scale_actions is not False
            self._actions = lookup(self._cfg, "policy.model.action_shape")
        self.fit()
        table = self._table()
        self.drawn += rows_in(table) * self._rank_info.shares
        if self.processor.discrete and isinstance(self._actions, int) and table["action"].max() >= self._actions:
            raise DataError(f"The data has action {table['action'].max()}. Raise policy.model.action_shape above it.")
        rows = tensors_of(table)
        if self._watches_range and self.processor.action_shape is not None and not self.processor.discrete:
            self._watch_range(
                self.processor.to_policy(rows["action"].clone()), rows.get("mask") if "return_to_go" in rows else None
            )
        return rows

    def _watch_range(self, actions: torch.Tensor, real: torch.Tensor | None) -> None:
        """`real` marks the steps of windows that are not padding."""
        actions = actions if real is None else actions[real.bool()]
        if (furthest := float(actions.abs().max())) > _FURTHEST_ACTION:
            self._watches_range = False
            warn(
                f"An action lies {furthest:.3g} times as far out as in the sample that scaling was fitted on, "
                "and the policy cannot reach it. Scale the actions to [-1, 1] yourself."
            )

    def state(self) -> dict[str, Any]:
        processor = self.processor.state() if self._fitted else None
        return {"scaler": processor, "drawn": self.drawn, "ended": self.ended, "shares": self._rank_info.shares}

    def restore(self, state: dict[str, Any]) -> None:
        if state["shares"] != self._rank_info.shares:
            raise DataError(f"This data was shared out among {state['shares']} learners. Resume with as many.")
        self.processor, self._fitted = Processor(**state["scaler"] or {}), state["scaler"] is not None
        self.drawn = state["drawn"]
