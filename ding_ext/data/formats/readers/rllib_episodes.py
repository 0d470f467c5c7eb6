"""RLlib's default output: Parquet with one column, `item`, of episodes or chunks of them packed with msgpack."""

import io
from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ding_ext.data.episodes.pieces import Piece, rows_of_actions, whole_episode
from ding_ext.data.formats import sniff
from ding_ext.data.formats.readers import parquet
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.rllib import NORMALISED
from ding_ext.data.formats.readers.safe_pickle import unpickle
from ding_ext.errors import DataError
from ding_ext.limits import check_depth
from ding_ext.tree import Tree, leaves, map_tree, slice_rows, stack_rows

#: An episode's chunks by their first step, each with whether it terminated.
Chunks = dict[int, tuple[Piece, bool]]


def matches(source: LogFile) -> bool:
    if not source.head.startswith(sniff.PARQUET):
        return False
    schema = pq.read_schema(source.path)
    return schema.names == ["item"] and schema.types[0] in (pa.binary(), pa.large_binary())


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    """Chunks wait until their episode is whole. RLlib may write one again in each later file."""
    waiting: dict[Any, Chunks | None] = options.carried.setdefault("episodes", {})
    for packed in (cell.as_py() for batch in parquet.batches(source) for cell in batch["item"]):
        state = msgpack.unpackb(packed, strict_map_key=False)
        if "agent_episodes" in state:
            raise DataError("It holds episodes of several agents. Record each agent's as single-agent episodes.")
        chunks, start = waiting.setdefault(state["id_"], {}), int(_decoded(state["t_started"], options))
        if chunks is None or (piece := _chunk(state, options)) is None:
            continue
        terminated, truncated = (bool(_decoded(state[name], options)) for name in ("is_terminated", "is_truncated"))
        chunks[start] = piece, terminated
        if (terminated or truncated) and sum(
            rows_of_actions(each[0]) for each in chunks.values()
        ) == start + rows_of_actions(piece):
            waiting[state["id_"]] = None
            yield from _joined(chunks)


def flush(options: Options) -> Iterator[Piece]:
    for chunks in options.carried.pop("episodes", {}).values():
        yield from _joined(chunks or {})


def _joined(chunks: Chunks) -> Iterator[Piece]:
    """Where a chunk is missing, the steps before the gap are an episode that was truncated."""
    run: list[Piece] = []
    for start, (piece, terminated) in sorted(chunks.items()):
        if start + rows_of_actions(piece) in chunks:
            run.append({**piece, "obs": slice_rows(piece["obs"], slice(-1))})
        else:
            yield whole_episode(stack_rows([*run, piece], np.concatenate), terminated)
            run = []


def _chunk(state: dict[str, Any], options: Options) -> Piece | None:
    buffers = {"obs": state["observations"], "action": state["actions"], "reward": state["rewards"]}
    if log_probs := (state.get("extra_model_outputs") or {}).get("action_logp"):
        buffers["action_logp"] = log_probs
    piece = {name: _steps(buffer, options) for name, buffer in buffers.items()}
    if piece["action"] is None:
        return None
    if any(leaf.dtype.kind == "f" for leaf in leaves(piece["action"]).values()) and NORMALISED not in options.carried:
        options.notes.append(options.carried.setdefault(NORMALISED, NORMALISED))
    return piece


def _steps(buffer: dict[str, Any], options: Options) -> Tree:
    """A buffer starts with `lookback` steps of the chunk before. It is a list of steps, or arrays once `finalized`."""
    data, lookback, space = _decoded(buffer["data"], options), buffer["lookback"], buffer.get("space")
    if buffer["finalized"]:
        arrays = slice_rows(map_tree(np.asarray, _with_tuples(data, space)), slice(lookback, None))
        return arrays if len(next(iter(leaves(arrays).values()))) else None
    steps = [_with_tuples(step, space) for step in data[lookback:]]
    return stack_rows(steps, np.array) if steps else None


def _with_tuples(value: Any, space: dict[str, Any] | None) -> Tree:
    """msgpack makes lists of tuples. The space tells them from vectors, or else their arrays do."""
    inner = (space or {}).get("spaces")
    if isinstance(value, dict):
        return {key: _with_tuples(part, inner and inner.get(key)) for key, part in value.items()}
    if isinstance(value, list) and (inner or any(isinstance(part, np.ndarray | dict) for part in value)):
        return tuple(_with_tuples(part, inner and inner[index]) for index, part in enumerate(value))
    return value


def _decoded(value: Any, options: Options, depth: int = 0) -> Any:
    """With the arrays that msgpack-numpy has packed. Its own decoder would run any pickle that it finds."""
    if not isinstance(value, list | dict):
        return value
    check_depth(depth, "Its values nest")
    if isinstance(value, list):
        return [_decoded(part, options, depth + 1) for part in value]
    if b"nd" not in value:
        return {key: _decoded(part, options, depth + 1) for key, part in value.items()}
    if value.get(b"kind") == b"O":
        return list(unpickle(io.BytesIO(value[b"data"]), options.trust_pickle, len(value[b"data"])))
    array = np.frombuffer(value[b"data"], str(value[b"type"]))
    return array.reshape(value[b"shape"]) if value[b"nd"] else array[0]


READER = Reader("RLlib episodes", matches, read, has_columns=False, flush=flush)
