"""Parquet or Arrow files with a step in each row: RLlib's, or one's own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ding_ext.data.episodes.columns import BLOCK_BYTES
from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats import sniff
from ding_ext.data.formats.readers import arrow
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.names import plan_for


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        if file.read(len(sniff.ARROW)) == sniff.ARROW:
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
            return
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        row_bytes = max(8 * values, sum(group.total_byte_size for group in groups), 1) / max(
            parquet.metadata.num_rows, 1
        )
        yield from parquet.iter_batches(batch_size=max(int(BLOCK_BYTES / row_bytes), 1), use_threads=False)


def whole_table(paths: Sequence[Path]) -> pa.Table:
    return pa.Table.from_batches([batch for path in paths for batch in _batches(path)])


def _read(source: LogFile, options: Options, further: bool) -> Iterator[Piece]:
    first_row = 0
    for batch in _batches(source.path):
        plan = plan_for(batch.schema.names, options)
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        yield arrow.piece(plan if further else replace(plan, further=[]), columns, options, first_row)
        first_row += len(batch)


def _is_rllib(source: LogFile) -> bool:
    return source.head.startswith(sniff.PARQUET) and {"eps_id", "new_obs"} <= set(pq.read_schema(source.path).names)


# RLlib's other columns are its own policy's workings.
RLLIB = Reader("RLlib Parquet", _is_rllib, lambda source, options: _read(source, options, further=False))
OWN = Reader(
    "Parquet table",
    lambda source: source.head.startswith((sniff.PARQUET, sniff.ARROW)),
    lambda source, options: _read(source, options, further=True),
)
