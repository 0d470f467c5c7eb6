"""What a fetcher asks of a feed, and what the feeds of tables share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ding_ext.data.scaling import Scaler, tensors_of
from ding_ext.data.table import Table, joined, rows_in
from ding_ext.data.tree import leaves, map_tree
from ding_ext.distributed.feeding import RemoteChunks
from ding_ext.distributed.job import Job
from ding_ext.distributed.learners import Learners
from ding_ext.errors import DataError, warn
from ding_ext.policy.access import device_for
from ding_ext.policy.batches import Arrangement, treetensor
from ding_ext.settings import batch_size_of, lookup, seed_of, settings_of

#: What each of several learners adds to the rows that scaling is fitted on.
_SAMPLE_BYTES = 32 << 20
_FURTHEST_ACTION = 1.2


@dataclass(frozen=True)
class Place:
    """Where a feed is in its job."""

    job: Job | None
    learners: Learners
    #: The module's index, which keeps its messages apart from the others'.
    channel: int

    @property
    def shares(self) -> int:
        """The number of learners, as a dedicated fetcher sees it too."""
        return self.learners.count if self.job is None else len(self.job.roster.learners)

    @property
    def fetchers(self) -> int:
        return 0 if self.job is None else len(self.job.roster.fetchers)


class Feed(ABC):
    scaler = Scaler()
    #: Of the batch just given: the epoch of its first row, and whether it is the last.
    epoch, ended = 0, False
    #: The rows that all learners have drawn.
    drawn = 0
    remote: RemoteChunks | None = None

    def __init__(self, cfg: Mapping[str, Any]) -> None:
        self._cfg, self._settings, self._arrange = cfg, settings_of(cfg), Arrangement(cfg)
        self._batch_size, self._seed = batch_size_of(cfg), seed_of(cfg)

    def start(self, place: Place) -> None:
        self._place = place

    @abstractmethod
    def next(self) -> Any:
        """Every learner calls it in the same step."""

    def gather(self, position: int, rank: int) -> Any:
        """On a dedicated fetcher: what a learner asks for."""
        raise NotImplementedError

    @abstractmethod
    def fingerprint(self) -> dict[str, str]: ...

    def describe(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None:  # noqa: B027
        """The next batch is then made afresh from the same position."""

    def _device(self) -> torch.device:
        job, rank = self._place.job, self._place.learners.rank
        return device_for(bool(lookup(self._cfg, "policy.cuda")), rank if job is None else job.local_rank)


class TableFeed(Feed):
    """For sources that nobody sees whole. Scaling is fitted on the learners' first rows, and then kept."""

    _fitted = False
    _on: torch.device | None = None

    @abstractmethod
    def _sample(self) -> Table | None:
        """Rows to fit on, which are not used up."""

    @abstractmethod
    def _table(self) -> Table:
        """The next batch, which the caller may change."""

    def next(self) -> Any:
        if self._on is None:
            self._on, self._watches_range = self._device(), self._settings.scale_actions is not False
            self._actions = lookup(self._cfg, "policy.model.action_shape")
        if not self._fitted:
            self.scaler, self._fitted = self._fit(), True
        table = self._table()
        self.drawn += rows_in(table) * self._place.shares
        if self.scaler.discrete and isinstance(self._actions, int) and table["action"].max() >= self._actions:
            raise DataError(f"The data has action {table['action'].max()}. Raise policy.model.action_shape above it.")
        batch = tensors_of(table)
        if self._on.type != "cpu":
            batch = tree_map_only(torch.Tensor, lambda values: values.to(self._on), batch)
        batch = self.scaler.batch(batch)
        if self._watches_range and self.scaler.action_shape is not None and not self.scaler.discrete:
            self._watch_range(batch["action"])
        arranged = self._arrange(batch)
        return treetensor(arranged) if isinstance(arranged, dict) else arranged

    def _fit(self) -> Scaler:
        sample, learners = self._sample(), self._place.learners
        if learners.count > 1:
            every = 1 if sample is None else sum(each.nbytes for each in leaves(sample).values()) // _SAMPLE_BYTES + 1
            kept = {name: (sample or {}).get(name) for name in ("obs", "action", "return_to_go")}
            own = {
                name: map_tree(lambda each: torch.tensor(each[::every]), tree)
                for name, tree in kept.items()
                if tree is not None
            }
            samples = [map_tree(np.asarray, each) for each in learners.from_all(own) if each]
            sample = joined(samples) if samples else None
        own_scaler = Scaler() if sample is None else Scaler.fit_table(sample, self._settings)
        return Scaler(**learners.from_rank(0, own_scaler.state()))

    def _watch_range(self, actions: torch.Tensor) -> None:
        if (furthest := float(actions.abs().max())) > _FURTHEST_ACTION:
            self._watches_range = False
            warn(
                f"An action lies {furthest:.3g} times as far out as in the first rows, which scaling was fitted on, "
                "and the policy cannot reach it. Mix more files in a group, or scale the actions to [-1, 1] yourself."
            )

    def state(self) -> dict[str, Any]:
        scaler = self.scaler.state() if self._fitted else None
        return {"scaler": scaler, "drawn": self.drawn, "ended": self.ended, "shares": self._place.shares}

    def restore(self, state: dict[str, Any]) -> None:
        if state["shares"] != self._place.shares:
            raise DataError(f"This data was shared out among {state['shares']} learners. Resume with as many.")
        self.scaler, self._fitted = Scaler(**state["scaler"] or {}), state["scaler"] is not None
        self.drawn = state["drawn"]
