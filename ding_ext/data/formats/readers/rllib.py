"""RLlib's columns: a SampleBatch on each line of JSON, or a step in each row of Parquet or JSON."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from ding_ext.data.episodes.pieces import OPEN, Piece, rows_of_actions
from ding_ext.data.formats import sniff
from ding_ext.data.formats.readers import json_lines, parquet
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.names import plan_for
from ding_ext.data.formats.readers.records import json_records
from ding_ext.data.formats.readers.safe_pickle import unpack
from ding_ext.errors import SettingError
from ding_ext.tree import Tree, leaves, slice_rows, stack_rows

NORMALISED = (
    "By default RLlib records continuous actions as its policy gave them, normalised to about [-1, 1], and not in the "
    "environment's range. A policy trained on them acts likewise, so play it with offline.env_actions=rescaled."
)


def _is_batches(source: LogFile) -> bool:
    text = sniff.text_of(source.head)
    found = re.search(r'"type":\s*"(Sample|MultiAgent)Batch"|"eps_id":\s*\[|"BCJNG', text)
    return text.startswith("{") and found is not None


def _is_json_steps(source: LogFile) -> bool:
    return re.match(r'\{(?=.*"eps_id":\s*["\d])(?=.*"(new_obs|module_id)":)', sniff.text_of(source.head)) is not None


def _is_parquet(source: LogFile) -> bool:
    return source.head.startswith(sniff.PARQUET) and {"eps_id", "new_obs"} <= set(pq.read_schema(source.path).names)


def read_batches(source: LogFile, options: Options) -> Iterator[Piece]:
    for _, record in json_records(source):
        if (batch := _of_policy(record, options.subset)) is not None:
            piece = plan_for(list(batch), options).piece(lambda name: _column(batch[name], options), options)
            yield _noted(piece, options)


def _of_policy(record: dict[str, Any], subset: str | None) -> dict[str, Any] | None:
    batches = record.get("policy_batches", {"default_policy": record})
    if subset is None and len(batches) > 1:
        raise SettingError(f"It logs several policies: {', '.join(batches)}. Choose one with subset= (--subset).")
    batch = batches.get(subset) if subset else next(iter(batches.values()), None)
    if batch is not None and "agent_index" in batch and "eps_id" in batch:
        # Agents that share a policy share their episode's id too.
        agents, episodes = batch["agent_index"], batch["eps_id"]
        batch["eps_id"] = [f"{episode} {agent}" for episode, agent in zip(episodes, agents, strict=True)]
    return batch


def _column(values: Any, options: Options) -> Tree:
    if isinstance(values, str):
        values = unpack(values, options.trust_pickle)
    rows_nest = isinstance(values, list | np.ndarray) and len(values) and isinstance(values[0], dict | tuple)
    return stack_rows(list(values), list) if rows_nest else values


def _noted(piece: Piece, options: Options) -> Piece:
    piece.pop(OPEN, None)  # RLlib itself takes `dones` as terminal
    if NORMALISED not in options.carried:
        first = [np.asarray(leaf[:100]) for leaf in leaves(piece["action"]).values()]
        if any(each.dtype.kind == "f" and (each % 1 != 0).any() for each in first):
            options.notes.append(options.carried.setdefault(NORMALISED, NORMALISED))
    return piece


@dataclass
class _Writes:
    """What one of RLlib's workers has written so far."""

    number: str = ""
    first_row: bytes = b""
    rows: int = 0
    rows_before: int = 0
    repeated: int = 0


def _without_repeats(pieces: Iterator[Piece], source: LogFile, options: Options) -> Iterator[Piece]:
    """With no output_max_rows_per_file, each folder run-WORKER-NUMBER starts with all that the one before it holds."""
    folder = re.search(r"(.*run-\d+)-(\d+)/[^/]*$", source.name)
    writes = options.carried.setdefault(folder[1], _Writes()) if folder else _Writes()
    if folder and folder[2] != writes.number:
        writes.number, writes.rows_before, writes.rows = folder[2], writes.rows, 0
    for piece in pieces:
        if not writes.rows:
            first_row = b"".join(leaf[:1].tobytes() for leaf in leaves(piece).values())
            writes.repeated, writes.first_row = writes.rows_before * (first_row == writes.first_row), first_row
        start, writes.rows = max(writes.repeated - writes.rows, 0), writes.rows + rows_of_actions(piece)
        yield _noted(slice_rows(piece, slice(start, None)), options)


def read_parquet(source: LogFile, options: Options) -> Iterator[Piece]:
    """RLlib's other columns are its own policy's workings."""
    return _without_repeats(parquet.read(source, options, further=False), source, options)


def read_json_steps(source: LogFile, options: Options) -> Iterator[Piece]:
    return _without_repeats(json_lines.pieces_of(json_records(source), options, further=False), source, options)


PARQUET = Reader("RLlib Parquet", _is_parquet, read_parquet)
JSON_STEPS = Reader("RLlib JSON, a step a line", _is_json_steps, read_json_steps, untyped=True)
JSON_BATCHES = Reader("RLlib JSON", _is_batches, read_batches, has_subsets=True)
