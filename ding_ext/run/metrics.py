"""A run's metrics: metrics.jsonl, and the same as TensorBoard events and for Weights & Biases."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from ding_ext.atomic import atomically
from ding_ext.run.layout import METRICS, record_of, records
from ding_ext.run.tracking import Tracker

_OUR_EVENTS = ".ding_ext"
_START = b'{"train_iter": '


def _stays(line: bytes, train_iter: int) -> bool:
    if (record := record_of(line)) is not None:
        return record["train_iter"] <= train_iter
    half_written = _START.startswith(line.rstrip(b"\0")[: len(_START)]) and not line.endswith(b"}")
    return not half_written


class MetricsLog:
    """Goes on after update `train_iter`. What a killed run wrote past that is dropped; a user's own lines stay."""

    def __init__(self, folder: Path, train_iter: int, tracker: Tracker | None = None) -> None:
        self._tracker = tracker
        path = folder / METRICS
        before = path.read_bytes() if path.exists() else b""
        kept = b"".join(line + b"\n" for line in before.splitlines() if _stays(line, train_iter))
        if kept != before:
            with atomically(path) as draft:
                draft.write_bytes(kept)
        self._file = path.open("ab")
        # Events are written again from the lines that are kept, so that none is doubled.
        for stale in folder.glob(f"events.out.tfevents.*{_OUR_EVENTS}"):
            stale.unlink()
        self._events = EventsWriter(str(folder.absolute() / "events"), _OUR_EVENTS)
        for record in records(folder):
            self._add_event(record)
        self._events.flush()

    def write(self, train_iter: int, section: str, metrics: Mapping[str, float]) -> None:
        named = {f"{section}/{name}": value if math.isfinite(value) else None for name, value in metrics.items()}
        record = {"train_iter": train_iter, **named}
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()
        self._add_event(record)
        self._events.flush()
        if self._tracker is not None:
            self._tracker.log(record)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        self._events.close()
        if self._tracker is not None:
            self._tracker.close()

    def _add_event(self, record: Mapping[str, float | None]) -> None:
        metrics = [(name, value) for name, value in record.items() if name != "train_iter" and value is not None]
        summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in metrics])
        self._events.write_event(Event(wall_time=time.time(), step=record["train_iter"], summary=summary))
