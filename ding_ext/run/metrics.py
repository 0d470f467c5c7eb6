"""A run's metrics: metrics.jsonl, and the same as TensorBoard events."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from ding_ext.run.layout import METRICS

_OUR_EVENTS = ".ding_ext"


class MetricsLog:
    """Goes on from the first `size` bytes of the file: what a killed run wrote past its checkpoint is dropped."""

    def __init__(self, folder: Path, size: int) -> None:
        self._file = (folder / METRICS).open("ab")
        self._file.truncate(min(size, self._file.tell()))
        # Events are written again from the lines that are kept, so that none is doubled.
        for stale in folder.glob(f"events.out.tfevents.*{_OUR_EVENTS}"):
            stale.unlink()
        self._events = EventsWriter(str(folder.absolute() / "events"), _OUR_EVENTS)
        with (folder / METRICS).open("rb") as kept:
            for line in kept:
                self._add_event(json.loads(line))
        self._events.flush()

    def write(self, train_iter: int, section: str, metrics: Mapping[str, float]) -> None:
        named = {f"{section}/{name}": value if math.isfinite(value) else None for name, value in metrics.items()}
        record = {"train_iter": train_iter, **named}
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        self._add_event(record)
        self._events.flush()

    def settled_size(self) -> int:
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
        self._events.close()

    def _add_event(self, record: Mapping[str, float | None]) -> None:
        metrics = [(name, value) for name, value in record.items() if name != "train_iter" and value is not None]
        summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in metrics])
        self._events.write_event(Event(wall_time=time.time(), step=record["train_iter"], summary=summary))
