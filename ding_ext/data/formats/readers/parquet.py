"""Parquet or Arrow files of one's own or of `imitation`, with a step or an episode in each row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ding_ext.cells.arrays import plain, values
from ding_ext.data.episodes.columns import BLOCK_BYTES
from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats import sniff
from ding_ext.data.formats.readers import arrow, imitation, nested
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.plan import Plan
from ding_ext.data.formats.readers.records import are_steps, as_episode
from ding_ext.limits import COLUMNS, check_declared


def batches(source: LogFile) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(source.path)) as file:
        if source.head.startswith((sniff.ARROW, sniff.ARROW_STREAM)):
            yield from _arrow_batches(file, source)
            return
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        COLUMNS.check(parquet.metadata.num_columns, "It has more than {} columns.")
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        cells = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        unpacked = sum(group.total_byte_size for group in groups)
        check_declared(max(4 * cells, unpacked), source.stored_size)
        row_bytes = max(8 * cells, unpacked, 1) / max(parquet.metadata.num_rows, 1)
        yield from parquet.iter_batches(batch_size=max(int(BLOCK_BYTES / row_bytes), 1), use_threads=False)


def _arrow_batches(file: pa.NativeFile, source: LogFile) -> Iterator[pa.RecordBatch]:
    if source.head.startswith(sniff.ARROW):
        reader = pa.ipc.open_file(file)
        found = map(reader.get_batch, range(reader.num_record_batches))
    else:
        found = iter(pa.ipc.open_stream(file))
    declared = 0
    for batch in found:
        batch.validate(full=True)  # Arrow follows a file's offsets wherever they lead
        check_declared(declared := declared + max(batch.nbytes, 4 * len(batch) * batch.num_columns), source.stored_size)
        yield batch


def whole_table(sources: Sequence[LogFile]) -> pa.Table:
    return pa.Table.from_batches([batch for source in sources for batch in batches(source)])


def read(source: LogFile, options: Options, further: bool = True) -> Iterator[Piece]:
    first_row = first_episode = 0
    for batch in batches(source):
        if _is_list_of_structs(batch, "steps"):  # as RLDS nests them
            batch, first_episode = _unnested(batch["steps"], first_episode), first_episode + len(batch)
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        plan = nested.plan_for_block(batch.schema.names, columns, len(batch), options)
        if _has_episodes(plan, columns):
            yield from (_episode(plan, batch.slice(row, 1), options) for row in range(len(batch)))
        else:
            yield arrow.piece(plan if further else replace(plan, further=[]), columns, options, first_row)
        first_row += len(batch)


def _is_list(array: pa.Array) -> bool:
    return hasattr(plain(array).type, "value_type") and not pa.types.is_map(array.type)


def _is_list_of_structs(batch: pa.RecordBatch, name: str) -> bool:
    return name in batch.schema.names and _is_list(batch[name]) and pa.types.is_struct(batch[name].type.value_type)


def _unnested(steps: pa.Array, first_episode: int) -> pa.RecordBatch:
    rows = pa.RecordBatch.from_struct_array(steps.flatten())
    if "episode" in rows.schema.names:
        return rows
    lengths = pc.list_value_length(steps).fill_null(0).to_numpy()
    return rows.append_column("episode", pa.array(np.repeat(first_episode + np.arange(len(steps)), lengths)))


def _has_episodes(plan: Plan, columns: dict[str, pa.Array]) -> bool:
    """An episode has a list of actions, and as many rewards. An n-step row's rewards are not as many."""
    actions = plain(columns[plan.names("action")[0]])
    if not (len(actions) and _is_list(actions) and "obs" in plan.sources):
        return False
    obs = plain(columns[plan.names("obs")[0]])
    steps = pc.list_value_length(actions).fill_null(0).to_numpy()
    if plan.payoff is not None:
        rewards = plain(columns[plan.payoff])
        same = _is_list(rewards) and (pc.list_value_length(rewards).fill_null(0).to_numpy() == steps).all()
        return bool(same and steps.max() > 1)
    if not _is_list(obs):
        return False
    nest = pa.types.is_nested(obs.type.value_type) or steps.min() < steps.max() or imitation.has_trajectories(columns)
    return are_steps(nest, pc.list_value_length(obs)[int(steps.argmax())].as_py(), steps.max())


def _episode(plan: Plan, row: pa.RecordBatch, options: Options) -> Piece:
    if imitation.has_trajectories(row.schema.names) and not _is_list(row["terminal"]) and not options.columns:
        arrays: Piece = {
            name: values(name, _steps_in(row[name])) for name in ("obs", "acts", "rews") if name in plan.used
        }
        infos = row["infos"][0].as_py() if "infos" in row.schema.names else None
        return imitation.piece_of({**arrays, "terminal": row["terminal"][0].as_py(), "infos": infos}, options)
    steps, columns = len(_steps_in(row[plan.names("action")[0]])), {}
    for name in set(plan.used) & set(row.schema.names):
        if pa.types.is_nested(plain(row[name]).type):
            columns[name] = _steps_in(row[name])
        elif pa.types.is_boolean(row[name].type):  # how the episode ended
            columns[name] = pa.array((np.arange(steps) == steps - 1) & bool(row[name][0].as_py()))
    kept = {role: names for role, names in plan.sources.items() if isinstance(names, list) or names in columns}
    return as_episode(arrow.piece(Plan(kept, [], tentative=plan.tentative), columns, options, 0))


def _steps_in(cell: pa.Array) -> pa.Array:
    """One row's list as a column. A struct of lists gives a column of structs."""
    cell = plain(cell)
    if pa.types.is_struct(cell.type):
        return pa.StructArray.from_arrays(list(map(_steps_in, cell.flatten())), [field.name for field in cell.type])
    return cell.flatten()


OWN = Reader("Parquet table", lambda source: source.head.startswith(sniff.PARQUET), read)
ARROW = Reader("Arrow table", lambda source: source.head.startswith((sniff.ARROW, sniff.ARROW_STREAM)), read)
