"""Pickles: columns, or a list of transitions or of episodes, as dicts or tuples; or a replay buffer."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats import sniff
from ding_ext.data.formats.readers import imitation, records, sb3, tuples
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.names import plan_for
from ding_ext.data.formats.readers.safe_pickle import load_torch, unpickle
from ding_ext.errors import DataError, SettingError
from ding_ext.limits import check_depth
from ding_ext.tree import Tree, leaves, stack_rows


def matches(source: LogFile) -> bool:
    return bool(sniff.PICKLE.match(source.head)) or any(name.endswith("/data.pkl") for name in source.zip_names)


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    with source.path.open("rb") as file:
        content = (load_torch if source.zip_names else unpickle)(file, options.trust_pickle, source.path.stat().st_size)
    if sb3.is_buffer(content):
        yield from sb3.pieces_of(content if isinstance(content, Mapping) else vars(content), options)
        return
    if _is_record(content):
        yield _episode_or_columns(_items(content), options)
        return
    if not isinstance(content, list | tuple | deque | np.ndarray):
        raise DataError(f"It holds a {type(content).__name__}, not a list of transitions or episodes.")
    content = [each for each in content if each is not None]  # a ring buffer that is not yet full
    if content and _is_step(content[0]):
        yield _tuples(content, options)
    elif content and _is_record(content[0]) and not _are_episodes([_items(each) for each in content], options):
        yield _transitions(content, options)
    else:
        for episode in filter(len, content):
            if _is_record(episode):
                yield records.as_episode(_episode_or_columns(_items(episode), options))
            else:
                yield records.as_episode((_tuples if _is_step(episode[0]) else _transitions)(episode, options))


def _is_step(value: Any) -> bool:
    """A tuple such as (s, a, r, s', done) has a single number in it, which a list of steps has not."""
    if not isinstance(value, list | tuple | np.ndarray) or not 4 <= len(value) <= 6:
        return False
    return any(isinstance(part, Number | np.generic) or getattr(part, "shape", None) in ((), (1,)) for part in value)


def _tuples(rows: Sequence[Any], options: Options) -> Piece:
    if options.columns:
        raise SettingError("Its transitions are tuples, whose parts have no names to map.")
    if uneven := [index for index, row in enumerate(rows) if len(row) != len(rows[0])]:
        raise DataError(f"Transition {uneven[0]} has {len(rows[uneven[0]])} parts, and the first has {len(rows[0])}.")
    return tuples.piece_of([[_plain(part) for part in row] for row in rows], options.notes)


def _episode_or_columns(record: Mapping[str, Any], options: Options) -> Piece:
    if imitation.has_trajectories(record) and not np.ndim(record["terminal"]):
        return imitation.piece_of(record, options)
    return _columns(record, options)


def _is_record(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "json")  # a treetensor, from a trusted pickle


def _items(record: Any) -> Mapping[str, Any]:
    if not _is_record(record):
        raise DataError(f"It holds a {type(record).__name__} where a transition or an episode should be.")
    return record if isinstance(record, Mapping) else record.json()


def _are_episodes(items: list[Mapping[str, Any]], options: Options) -> bool:
    """Whether each has several rewards. An n-step transition has too, but only one end flag and one action."""
    plan = plan_for(list(map(str, items[0])), options)
    flags = [plan.names(role)[0] for role in ("done", "terminated", "not_terminal") if role in plan.sources]

    def is_episode(item: Mapping[str, Any]) -> bool:
        sizes = [math.prod(_shape(item.get(name))) for name in (plan.payoff, *flags) if name is not None]
        if sizes and min(sizes) > 1:
            return True
        if "next_obs" in plan.sources or (plan.payoff and sizes[0] == 1):
            return False
        obs, actions = (_shape(item.get(plan.names(role)[0])) for role in ("obs", "action"))
        if not (obs and actions):
            return False
        return actions[0] == sizes[0] > 1 if plan.payoff else records.are_steps(len(obs) > 1, obs[0], actions[0])

    return any(map(is_episode, items))


def _shape(value: Any) -> tuple[int, ...]:
    return np.shape(next(iter(leaves(_plain(value)).values()), 0))


def _columns(record: Mapping[str, Any], options: Options) -> Piece:
    def column(name: str) -> Tree:
        values = _plain(record[name])
        return stack_rows(values, list) if isinstance(values, list) and values else values

    return plan_for(list(map(str, record)), options).piece(column, options)


def _transitions(rows: Any, options: Options) -> Piece:
    items = [_items(row) for row in rows]

    def column(name: str) -> Tree:
        if lacking := [row for row, item in enumerate(items) if name not in item]:
            raise DataError(f"Transition {lacking[0]} has no {name}.")
        return stack_rows([_plain(item[name]) for item in items], list)

    return plan_for(list(map(str, items[0])), options).piece(column, options)


def _plain(value: Any, depth: int = 0) -> Tree:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().numpy()
    if isinstance(value, np.ndarray | Number):
        return value
    check_depth(depth, "Its values nest")
    if _is_record(value):
        return {str(key): _plain(child, depth + 1) for key, child in _items(value).items()}
    if isinstance(value, list | tuple):
        parts = [_plain(child, depth + 1) for child in value]
        return tuple(parts) if isinstance(value, tuple) and any(map(np.ndim, parts)) else parts
    return value


READER = Reader("DI-engine pickle", matches, read)
