"""Several sources, each with the same number of rows in every batch, and with its own order and position."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ding_ext.data.dataset.mixing import alike, kept_columns, require_shares, rows_of_each
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import Processor
from ding_ext.data.dataset.views import Batch
from ding_ext.data.order import derived_seed
from ding_ext.data.table import Table, require_same_layout
from ding_ext.errors import DataError, SettingError
from ding_ext.feeds.base import Feed, RankInfo, to_fit_on
from ding_ext.feeds.dataset import DatasetFeed, batches_of, described
from ding_ext.protocols import Config
from ding_ext.tree import leaves, map_tree, stack_rows
from ding_ext.upload import send


class MixFeed(Feed):
    """A batch holds the sources' rows in turn. One scaling is fitted on all of them."""

    def __init__(self, cfg: Config, sources: Any, feed_of: Callable[[Config, Any], Feed]) -> None:
        super().__init__(cfg)
        self._shares = self._settings.mix or []
        if not isinstance(sources, list | tuple):
            raise SettingError("offline.mix is set. Give the fetcher a list of sources, one for each share.")
        require_shares(self._shares, len(sources))
        if all(isinstance(each, OfflineDataset) for each in sources):
            sources = alike(sources)
        self._feeds = [
            feed_of({**cfg, "seed": derived_seed(self._seed, index) if index else self._seed}, source)
            for index, source in enumerate(sources)
        ]
        self._held = [each for each in self._feeds if isinstance(each, DatasetFeed)]
        self.is_ray, self._checked = any(each.is_ray for each in self._feeds), False
        in_memory = len(self._held) == len(self._feeds)
        self.resize(self._batch_size, max(each.at_a_time for each in self._held) if in_memory else 1)
        if in_memory:
            joined = OfflineDataset.join([each.dataset for each in self._held if each.dataset is not None])
            self.processor, self._fitted = Processor.fit(joined, self._settings), True

    @property
    def parts(self) -> list[Feed]:
        return self._feeds

    def start(self, info: RankInfo) -> None:
        super().start(info)
        self._on = self._device()
        for index, feed in enumerate(self._feeds):
            feed.start(replace(info, channel=info.channel + index))

    def check_size(self, rows: int) -> None:
        for feed, own in zip(self._feeds, rows_of_each(self._shares, rows), strict=True):
            feed.check_size(own)

    def resize(self, rows: int, batches: int = 1) -> None:
        for feed, own in zip(self._feeds, rows_of_each(self._shares, rows), strict=True):
            feed.resize(own, batches)
        self._at_a_time = batches
        self._batches: Iterator[Any] = iter(())

    def next(self) -> Any:
        if (batch := next(self._batches, None)) is None:
            rows = self.rows()
            self._batches = iter(batches_of(self._build(rows, self.processor), self._at_a_time))
            batch = next(self._batches)
        self.count()
        return batch

    def rows(self) -> Batch:
        if not self._checked:
            self.fit()
            for feed in self._feeds:
                feed.processor, feed._fitted = self.processor, True
        parts = [feed.rows() for feed in self._feeds]
        if not self._checked:
            self._names, self._checked = _shared_names(parts), True
        return in_turn(parts, self._names, self._at_a_time, self._on)

    def count(self) -> None:
        """Its epoch is that of the source which has come least far."""
        epoch, self.drawn = None, 0
        for feed in self._feeds:
            feed.count()
            epoch = feed.epoch if epoch is None or feed.epoch < epoch else epoch
            self.drawn += feed.drawn
            self.ended |= feed.ended
        self.epoch = epoch or 0

    def sample(self) -> Table | None:
        samples = [to_fit_on(found) for feed in self._feeds if (found := feed.sample()) is not None]
        if not samples:
            return None
        _shared_names(samples)
        return stack_rows(samples, np.concatenate)

    def fingerprint(self) -> dict[str, str]:
        found = enumerate(feed.fingerprint() for feed in self._feeds)
        return {f"source_{index}.{name}": value for index, own in found for name, value in own.items()}

    def describe(self) -> dict[str, Any]:
        if len(self._held) < len(self._feeds):
            return {}
        returns = np.concatenate([each._returns for each in self._held])
        return described(sum(each._source.size for each in self._held), returns)

    def state(self) -> dict[str, Any]:
        return {"sources": [feed.state() for feed in self._feeds]}

    def restore(self, state: dict[str, Any]) -> None:
        for feed, own in zip(self._feeds, state["sources"], strict=True):
            feed.restore(own)
        self.drawn, self.ended = sum(each.drawn for each in self._feeds), any(each.ended for each in self._feeds)

    def close(self) -> None:
        self._batches = iter(())
        for feed in self._feeds:
            feed.close()


def in_turn(parts: Sequence[Batch], names: Sequence[str], batches: int, device: torch.device) -> Batch:
    """Each part has its rows for that many batches. The result has all rows of the first batch, then the second's."""

    def column(*values: torch.Tensor) -> torch.Tensor:
        values = values if device.type == "cpu" else tuple(send(each, device) for each in values)
        if batches == 1:
            return torch.cat(values)
        return torch.cat([each.unflatten(0, (batches, -1)) for each in values], 1).flatten(0, 1)

    return {name: map_tree(column, *(part[name] for part in parts)) for name in names}


def _shared_names(parts: Sequence[Any]) -> list[str]:
    """A stream's columns show only in its rows. Their types may differ, but for the kind of action."""
    if not all(isinstance(part, dict) for part in parts):
        raise DataError("Only sources with named columns can be mixed, and one gives tuples.")
    kept, layouts = kept_columns(parts), list[dict[str, str]]()
    for part, names in zip(parts, kept, strict=True):
        layouts.append(own := {})
        for name, values in leaves({name: part[name] for name in names}).items():
            kind = ("continuous" if "float" in str(values.dtype) else "discrete") * (name == "action")
            own[name] = f"{kind}{list(values.shape[1:])}"
        require_same_layout(layouts[0], own, "source 0", f"source {len(layouts) - 1}")
    return kept[0]
