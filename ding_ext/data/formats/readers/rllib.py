"""RLlib's JSON: a SampleBatch on each line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.names import plan_for
from ding_ext.data.formats.readers.records import json_records
from ding_ext.data.formats.readers.safe_pickle import unpack
from ding_ext.data.formats.sniff import text_of
from ding_ext.data.tree import Tree, stack_rows
from ding_ext.errors import SettingError


def matches(source: LogFile) -> bool:
    text = text_of(source.head)
    return (
        text.startswith("{")
        and re.search(r'"type":\s*"(Sample|MultiAgent)Batch"|"eps_id":\s*\[|"BCJNG', text) is not None
    )


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    for _, record in json_records(source):
        if (batch := _of_policy(record, options.subset)) is not None:
            yield plan_for(list(batch), options).piece(lambda name: _column(batch[name], options), options)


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


READER = Reader("RLlib JSON", matches, read, has_subsets=True)
