"""A FileStream. Each learner mixes its own files, which its workers or the dedicated fetchers decode."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ding_ext.data.sampling.training_data import even_sizes
from ding_ext.data.stream.decoding import Decoded
from ding_ext.data.stream.files import FileStream
from ding_ext.data.stream.mixing import Mixer
from ding_ext.data.stream.reading import Reading
from ding_ext.data.table import Table, joined
from ding_ext.distributed.feeding import RemoteChunks
from ding_ext.errors import DataError
from ding_ext.feeds.base import TableFeed
from ding_ext.protocols import Config
from ding_ext.tree import map_tree


def handovers(have: list[int], batch_size: int) -> tuple[list[int], list[tuple[int, int, int]], bool]:
    """One step of a finite stream, given the rows that each learner has, up to `(batch_size + 1) * learners`.

    Returns each learner's batch size, the `(giver, taker, rows)` that make up for those who have run out, and whether
    the step is the last. The last one takes all that is left, so that no later one could leave a learner with nothing.
    """
    learners = len(have)
    last = sum(have) < (batch_size + 1) * learners
    sizes = even_sizes(sum(have), learners) if last else [batch_size] * learners
    spare, moves = [rows - size for rows, size in zip(have, sizes, strict=True)], []
    for taker in range(learners):
        while spare[taker] < 0:
            giver = int(np.argmax(spare))
            rows = min(spare[giver], -spare[taker])
            spare[giver], spare[taker] = spare[giver] - rows, spare[taker] + rows
            moves.append((giver, taker, rows))
    return sizes, moves, last


class StreamFeed(TableFeed):
    def __init__(self, cfg: Config, stream: FileStream) -> None:
        super().__init__(cfg)
        self._stream, self._reading = stream, Reading(stream, self._build.wanted, self._settings.timeout)
        self._open: Mixer | None = None
        self._position: tuple[int, int] | None = None

    @property
    def _mixer(self) -> Mixer:
        if self._open is None:
            self._open = Mixer(
                self._stream, self._decode, self._rank_info.learners.rank, self._rank_info.shares, self._position
            )
        return self._open

    def _decode(self, place: int) -> Decoded:
        job, stride = self._rank_info.job, self._rank_info.shares
        if job is None or not self._rank_info.fetchers:
            if job is not None:
                job.advance()
            return self._reading(place, stride)
        if self.remote is None:
            self.remote = RemoteChunks(job, self._rank_info.channel, place, stride, 1, iter)
        table, fault, notes = next(self.remote)
        return Decoded(table and map_tree(np.asarray, table), fault, notes)

    def gather(self, position: int, rank: int, *shape: int) -> Any:
        if position >= self._stream._end:  # learners ask ahead
            return None, None, []
        table, fault, notes = self._reading(position, self._rank_info.shares * self._rank_info.fetchers)
        return table and map_tree(torch.tensor, table), fault, notes

    def sample(self) -> Table | None:
        first, info, settings = self._mixer.peek(), self._rank_info, self._settings
        has_range = first is not None and getattr(first.get("action"), "dtype", np.dtype(int)).kind == "f"
        scaled = settings.normalize_obs or (has_range and settings.scale_actions is not False)
        if (
            not scaled
            or first is None
            or "obs" not in first
            or len(self._stream._files) <= self._stream._group * info.shares
        ):
            return first
        sample = self._reading.sample(info.learners.rank, info.shares)
        return first if sample is None else sample

    def _table(self) -> Table:
        mixer, size = self._mixer, self._batch_size
        self.epoch = self._stream._epoch(min(mixer.state[0], self._stream._end - 1))
        table = mixer.take(mixer.fill(size)) if self._stream._epochs is None else self._fair_share()
        self._position = mixer.state
        return table

    def _have(self) -> list[int]:
        learners = self._rank_info.learners
        return learners.counts(self._mixer.fill((self._batch_size + 1) * learners.count))

    def _fair_share(self) -> Table:
        learners, mixer, have = self._rank_info.learners, self._mixer, self._have()
        if sum(have) < learners.count:
            raise DataError(f"The stream gives {sum(have)} rows, and each of {learners.count} learners needs one.")
        sizes, moves, self.ended = handovers(have, self._batch_size)
        own = min(have[learners.rank], sizes[learners.rank])
        parts = [mixer.take(own)] if own else []
        for giver, taker, rows in moves:
            given = learners.from_rank(
                giver, map_tree(torch.tensor, mixer.take(rows)) if giver == learners.rank else None
            )
            if taker == learners.rank:
                parts.append(map_tree(np.asarray, given))
        self.drawn += sum(sizes) - sizes[learners.rank] * learners.count  # the last batches may differ by a row
        return parts[0] if len(parts) == 1 else joined(parts)

    def fingerprint(self) -> dict[str, str]:
        return self._stream._fingerprint()

    def state(self) -> dict[str, Any]:
        return {**super().state(), "position": self._position, "skipped": dict(self._stream.skipped)}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._position = state["position"]
        self._stream.skipped.update(state["skipped"])
        # Given more epochs, a stream that had ended goes on.
        self.ended = state["ended"] and self._stream._epochs is not None and not sum(self._have())

    def close(self) -> None:
        self._reading.close()
        self._open = self.remote = None
