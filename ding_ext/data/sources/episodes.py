"""Episodes given as mappings, and the pieces that sharding cuts from them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.views import ViewSpec
from ding_ext.data.episodes.log import rows_of
from ding_ext.data.table import Table, joined, rows_in, table_of
from ding_ext.errors import DataError
from ding_ext.tree import slice_rows

LOOKBACK = "lookback"
_FLAGS = ("terminated", "truncated")


def episode_of(given: Any) -> Table:
    """Check an episode, and give it `next_obs`, `terminated` and `truncated`, with a row for each step."""
    if not isinstance(given, Mapping) or not {"obs", "action", "reward"} <= set(given):
        raise DataError(f"An episode is a mapping with obs, action and reward, not {given!r:.60}.")
    steps = {name: value for name, value in given.items() if name not in ("obs", "done", LOOKBACK, *_FLAGS)}
    episode = table_of(steps)
    obs = table_of({"obs": given["obs"]})["obs"]
    length = rows_in(episode)
    ended = bool(np.any(given.get("terminated", given.get("done", False))))
    if "next_obs" not in episode:
        if rows_in(obs) != length + 1 and not (ended and rows_in(obs) == length):
            raise DataError(
                f"An episode of {length} steps has {rows_in(obs)} observations. Give one more, or next_obs."
            )
        episode["next_obs"] = slice_rows(obs, np.arange(1, length + 1).clip(max=rows_in(obs) - 1))
        obs = slice_rows(obs, slice(length))
    last = np.arange(length) == length - 1
    episode = table_of({"obs": obs, **episode, "terminated": last & ended, "truncated": last & (not ended)})
    return {**episode, LOOKBACK: table_of(given[LOOKBACK])} if given.get(LOOKBACK) else episode


def cut_evenly(episodes: Sequence[Table], sizes: Sequence[int], lookback: int) -> list[list[Table]]:
    """Deal the episodes out, in order, into shards of these numbers of steps, cutting episodes where needed."""
    shards: list[list[Table]] = []
    index = start = 0
    for size in sizes:
        shards.append([])
        while size:
            length = rows_in(episodes[index])
            stop = min(start + size, length)
            shards[-1].append(_piece(episodes[index], start, stop, lookback))
            size -= stop - start
            index, start = (index + 1, 0) if stop == length else (index, stop)
    return shards


def _piece(episode: Table, start: int, stop: int, lookback: int) -> Table:
    """A piece that is cut short counts as truncated, so that values bootstrap there."""
    if (start, stop) == (0, rows_in(episode)):
        return episode
    whole, before = _with_lookback(episode)
    piece = slice_rows(whole, slice(before + start, before + stop))
    piece["truncated"] = (np.arange(stop - start) == stop - start - 1) & ~piece["terminated"]
    earlier = slice_rows(whole, slice(max(before + start - lookback, 0), before + start))
    return {**piece, LOOKBACK: earlier} if rows_in(earlier) else piece


def _with_lookback(episode: Table) -> tuple[Table, int]:
    own = {name: values for name, values in episode.items() if name != LOOKBACK}
    return (joined([episode[LOOKBACK], own]), rows_in(episode[LOOKBACK])) if LOOKBACK in episode else (own, 0)


def transitions_in(episodes: Sequence[Table], wanted: ViewSpec) -> Table:
    """A row for each step. Frame stacks reach into the look-back, whose own steps belong to another shard."""
    wholes, before = zip(*map(_with_lookback, episodes), strict=True)
    dataset = OfflineDataset.from_arrays(**joined(wholes)).viewed(wanted)
    lengths = np.array([rows_in(episode) for episode in episodes])
    return table_of(dataset[rows_of((lengths + before).cumsum() - lengths, lengths)])
