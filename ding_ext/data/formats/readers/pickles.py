"""DI-engine's pickles: a list of transitions, of episodes as dicts, or of episodes as lists of transitions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats import sniff
from ding_ext.data.formats.readers import records
from ding_ext.data.formats.readers.base import DEEPEST, LogFile, Options, Reader
from ding_ext.data.formats.readers.names import plan_for
from ding_ext.data.formats.readers.safe_pickle import load_torch, unpickle
from ding_ext.data.tree import Tree, stack_rows
from ding_ext.errors import DataError


def matches(source: LogFile) -> bool:
    return bool(sniff.PICKLE.match(source.head)) or any(name.endswith("/data.pkl") for name in source.zip_names)


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    with source.path.open("rb") as file:
        content = (load_torch if source.zip_names else unpickle)(file, options.trust_pickle)
    if _is_record(content):
        yield _columns(_items(content), options)
        return
    if not isinstance(content, list | tuple | np.ndarray):
        raise DataError(f"It holds a {type(content).__name__}, not a list of transitions or episodes.")
    if len(content) and _is_record(content[0]) and not _are_episodes([_items(each) for each in content], options):
        yield _transitions(content, options)
        return
    for episode in content:
        if len(episode):
            piece = _columns(_items(episode), options) if _is_record(episode) else _transitions(episode, options)
            yield records.as_episode(piece)


def _is_record(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "json")  # a treetensor, from a trusted pickle


def _items(record: Any) -> Mapping[str, Any]:
    if not _is_record(record):
        raise DataError(f"It holds a {type(record).__name__} where a transition or an episode should be.")
    return record if isinstance(record, Mapping) else record.json()


def _are_episodes(items: list[Mapping[str, Any]], options: Options) -> bool:
    """Whether each has several rewards. An n-step transition has too, but only one end flag beside them."""
    sources = plan_for(list(map(str, items[0])), options).sources
    names = [sources[role] for role in ("reward", "cost", "done", "terminated") if role in sources]
    return any(all(np.size(_plain(item.get(str(name), 0))) > 1 for name in names) for item in items)


def _columns(record: Mapping[str, Any], options: Options) -> Piece:
    def column(name: str) -> Tree:
        values = _plain(record[name])
        return stack_rows(values, np.stack) if isinstance(values, list) and values else values

    return plan_for(list(map(str, record)), options).piece(column, options)


def _transitions(rows: Any, options: Options) -> Piece:
    items = [_items(row) for row in rows]

    def column(name: str) -> Tree:
        if lacking := [row for row, item in enumerate(items) if name not in item]:
            raise DataError(f"Transition {lacking[0]} has no {name}.")
        return stack_rows([_plain(item[name]) for item in items], list)

    return plan_for(list(map(str, items[0])), options).piece(column, options)


def _plain(value: Any, depth: int = 0) -> Tree:
    if depth > DEEPEST:
        raise DataError(f"Its values nest more than {DEEPEST} deep.")
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().numpy()
    if _is_record(value):
        return {str(key): _plain(child, depth + 1) for key, child in _items(value).items()}
    if isinstance(value, list | tuple):
        parts = [_plain(child, depth + 1) for child in value]
        return tuple(parts) if isinstance(value, tuple) and any(map(np.ndim, parts)) else parts
    return value


READER = Reader("DI-engine pickle", matches, read)
