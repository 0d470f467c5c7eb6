"""A LeRobot dataset's folder, of version 2 or 3. Version 3 keeps several episodes in each table and each video."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet

from ding_ext import limits
from ding_ext.data.episodes.columns import Column, Following, Stored
from ding_ext.data.episodes.log import Log
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.video import Clip, Frames, Stills, Video, decoder, depths_of_codes
from ding_ext.errors import DataError, SettingError, suggestion
from ding_ext.spec.features import Feature
from ding_ext.spec.objective import Objective
from ding_ext.spec.spec import ActionSpace, Spec
from ding_ext.tree import map_tree

_INFO, _TASK = "meta/info.json", "task_index"
_OF_ROWS = ("episode_index", "frame_index", "timestamp", _TASK)
_END_FLAGS = ("next.done", "next.success", "next.terminated", "next.truncated")
_LFS_POINTER = b"version https://git-lfs"


def is_dataset(path: Path) -> bool:
    return (path / _INFO).is_file()


@dataclass(frozen=True)
class _Episode:
    index: int
    table: Path
    #: For each camera, its video and the second at which the episode starts there.
    videos: dict[str, tuple[Path, float]]


def _read(source: LogFile, options: Options) -> Log:
    info, notes = json.loads((source.path / _INFO).read_bytes()), options.notes
    if not (version := str(info.get("codebase_version"))).startswith(("v2.", "v3.")):
        raise DataError(f"It is a LeRobot dataset of version {version}, and versions 2 and 3 are read.")
    features = info["features"]
    keys, action, reward = _chosen(features, options)
    listed = list((_episodes_2 if version.startswith("v2.") else _episodes_3)(source.path, info))
    episodes = _present(listed, max(info.get("total_episodes", 0), len(listed)), keys, options)
    cameras = [key for key in keys if features[key]["dtype"] in ("video", "image")]
    if cameras and source.packed_size is not None:
        raise DataError("Its cameras are read as training goes on. Unpack the archive first.")
    if any(features[key]["dtype"] == "video" for key in cameras):
        decoder()
    wanted = [name for name in (*_OF_ROWS, *keys, action, reward, *_END_FLAGS) if name in features]
    rows, places = _rows(episodes, [name for name in dict.fromkeys(wanted) if name not in cameras])
    starts = np.cumsum([0, *map(len, places)])
    tasks = _tasks(source.path)
    if "obs" not in options.columns and _TASK in rows and np.ptp(rows[_TASK]):
        keys.append(_TASK)

    depths = {key: _depths(features[key]) for key in cameras}
    in_metres = [key for key in cameras if (features[key].get("info") or {}).get("depth_unit") == "m"]
    notes += [
        f"{key} was recorded in metres. It is read in millimetres, which a policy then takes." for key in in_metres
    ]

    def clip(key: str, place: int) -> Clip:
        if key not in (episode := episodes[place]).videos:
            return Stills(episode.table, places[place], key, 1000 if key in in_metres else 1)
        path, start = episode.videos[key]
        times = rows["timestamp"][starts[place] : starts[place + 1]].reshape(-1).astype(np.float64)
        return Video(path, start + times, float(info["fps"]), depths[key])

    parts: dict[str, Column] = {
        key: Frames([clip(key, place) for place in range(len(episodes))]) if key in cameras else Stored(rows[key])
        for key in keys
    }
    names = {key: tasks if key == _TASK else _names(features[key]) * (key not in cameras) for key in keys}
    described = (
        Feature(f"obs/{key}" if keys[1:] else "obs", shape=parts[key].shape[1:], names=names[key]) for key in keys
    )
    spec = Spec(tuple(described), ActionSpace(names=_names(features[action])), Objective(rewarded=reward in rows))
    obs = parts if keys[1:] else parts[keys[0]]
    columns = {
        "obs": obs,
        "action": Stored(rows[action]),
        "next_obs": map_tree(lambda part: Following(part, None, starts), obs),
    }
    columns["reward"] = Stored(
        rows[reward].reshape(-1).astype(np.float32) if reward in rows else np.zeros(starts[-1], np.float32)
    )
    terminated = _terminated(rows, starts, options.literal, notes if reward in rows else [])
    # A last row has no next observation. Cloning needs none. One with a reward is kept too, as its own next.
    unpaid = columns["reward"].span(slice(None))[starts[1:] - 1] == 0
    unpaid |= options.literal
    sizes = np.diff(starts) - (~terminated & unpaid & spec.objective.rewarded)
    return replace(Log.of(columns, starts, sizes, terminated), spec=spec)


def _depths(feature: Mapping[str, Any]) -> np.ndarray | None:
    """The depth of each code, for a video that records how its depths were quantised."""
    info = feature.get("info") or {}
    if "video.depth_max" not in info:
        return None
    return depths_of_codes(*(info[f"video.{name}"] for name in ("depth_min", "depth_max", "shift", "use_log")))


def _chosen(features: Mapping[str, Any], options: Options) -> tuple[list[str], str, str]:
    """The keys of the observation, the action and the reward."""
    if others := sorted(set(options.columns) - {"obs", "action", "reward"}):
        raise SettingError(
            f"A LeRobot dataset says itself what its {others[0]} is. Only obs, action and reward are mapped."
        )
    given = {role: [names] if isinstance(names, str) else list(names) for role, names in options.columns.items()}
    numeric = [key for key, each in features.items() if each["dtype"] != "string"]
    keys = given.get("obs") or [key for key in numeric if key.startswith("observation.")]
    (action, *more), (reward, *further) = given.get("action", ["action"]), given.get("reward", ["next.reward"])
    if more or further:
        raise SettingError("The action and the reward of a LeRobot dataset are one key each.")
    for key in (*(keys or ["observation.state"]), action, *given.get("reward", ())):
        if key not in numeric:
            raise DataError(f"It has no key {key}.{suggestion(key, numeric)} It has: {', '.join(numeric)}.")
    return list(dict.fromkeys(keys)), action, reward


def _file(root: Path, template: str, **values: Any) -> Path:
    """Only plain fields are filled in, and the path must stay inside the folder."""
    text = re.sub(r"\{(\w+)(?::(0\d)d)?\}", lambda field: format(values[field[1]], field[2] or ""), template)
    if PurePosixPath(text).is_absolute() or ".." in PurePosixPath(text).parts:
        raise DataError(f"{_INFO} names a file outside the dataset, {text}.")
    return root / text


def _videos(info: Mapping[str, Any]) -> list[str]:
    return [key for key, each in info["features"].items() if each["dtype"] == "video"]


def _episodes_2(root: Path, info: Mapping[str, Any]) -> Iterator[_Episode]:
    limits.FILES.check(info["total_episodes"], "It lists more than {} episodes.")
    listed = _lines(root / "meta/episodes.jsonl")
    for index in [each["episode_index"] for each in listed] or range(info["total_episodes"]):
        place = {"episode_chunk": index // info["chunks_size"], "episode_index": index}
        videos = {key: (_file(root, info["video_path"], **place, video_key=key), 0.0) for key in _videos(info)}
        yield _Episode(index, _file(root, info["data_path"], **place), videos)


def _episodes_3(root: Path, info: Mapping[str, Any]) -> Iterator[_Episode]:
    for path in filter(_is_there, sorted(root.glob("meta/episodes/*/*.parquet"))):
        names = [name for name in parquet.read_schema(path).names if not name.startswith("stats/")]
        for row in parquet.read_table(path, columns=names).to_pylist():

            def file(template: str, prefix: str, row: Mapping[str, Any] = row, **more: str) -> Path:
                return _file(
                    root,
                    info[template],
                    **{name: row[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")},
                    **more,
                )

            videos = {
                key: (file("video_path", f"videos/{key}", video_key=key), row[f"videos/{key}/from_timestamp"])
                for key in _videos(info)
            }
            yield _Episode(row["episode_index"], file("data_path", "data"), videos)


def _is_there(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return not _LFS_POINTER.startswith(file.read(len(_LFS_POINTER)))


def _present(listed: Sequence[_Episode], total: int, keys: list[str], options: Options) -> list[_Episode]:
    """Of a partly downloaded folder. A camera that has no video at all is taken out of `keys`, unless it was named."""
    if not (episodes := [each for each in listed if _is_there(each.table)]):
        raise DataError(
            f"None of its {total:,} episodes is there. It lacks {listed[0].table if listed else 'meta/episodes'}."
        )
    if len(episodes) < total:
        first = next((str(each.table) for each in listed if not _is_there(each.table)), "a part of meta/episodes")
        options.notes.append(
            f"{len(episodes):,} of the dataset's {total:,} episodes are there. The first that it lacks is {first}."
        )
    for key in [key for key in keys if key in episodes[0].videos]:
        kept = [each for each in episodes if _is_there(each.videos[key][0])]
        if len(kept) == len(episodes):
            continue
        first = next(str(each.videos[key][0]) for each in episodes if not _is_there(each.videos[key][0]))
        if kept:
            options.notes.append(
                f"{len(episodes) - len(kept):,} episodes lack their video of {key}, such as {first}, and are left out."
            )
            episodes = kept
        elif "obs" in options.columns or len(keys) == 1:
            raise DataError(f"No video of {key} is there. The first would be {first}.")
        else:
            options.notes.append(f"No video of {key} is there, so that camera is left out. The first would be {first}.")
            keys.remove(key)
    return episodes


def _rows(episodes: Sequence[_Episode], names: list[str]) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """The columns of these episodes in turn, and where each episode's rows lie in its file."""
    parts, places = list[dict[str, np.ndarray]](), list[np.ndarray]()
    for path, own in itertools.groupby(episodes, lambda each: each.table):
        with parquet.ParquetFile(path) as file:
            groups = (file.metadata.row_group(group) for group in range(file.num_row_groups))
            limits.check_declared(
                sum(group.total_byte_size + 8 * group.num_rows for group in groups), path.stat().st_size
            )
            if lacking := [name for name in names if name not in file.schema_arrow.names]:
                raise DataError(f"{path} has no column {lacking[0]}.")
            table = {name: _values(path, name, file.read([name]).column(0)) for name in names}
        ids = table["episode_index"].reshape(-1)
        order = np.lexsort((table["frame_index"].reshape(-1), ids))
        ids = ids[order]
        for episode in own:
            places.append(order[ids.searchsorted(episode.index) : ids.searchsorted(episode.index, "right")])
            if not len(places[-1]):
                raise DataError(f"{path} has no row of episode {episode.index}.")
            parts.append({name: values[places[-1]] for name, values in table.items()})
    return {name: np.concatenate([part[name] for part in parts]) for name in names}, places


def _values(path: Path, name: str, column: pa.ChunkedArray) -> np.ndarray:
    array, shape = column.combine_chunks(), [len(column)]
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    while hasattr(array.type, "value_type") and not array.null_count:
        if np.ptp(lengths := array.value_lengths().to_numpy()):
            raise DataError(f"Column {name} of {path} has rows of different lengths.")
        array, shape = array.flatten(), [*shape, int(lengths[0])]
    values = array.to_numpy(zero_copy_only=False)
    if array.null_count or values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise DataError(f"Column {name} of {path} has a value that is missing, or no finite number.")
    kind = {"f": np.float64 if name == "timestamp" else np.float32, "i": np.int64}.get(values.dtype.kind, values.dtype)
    return values.astype(kind).reshape(shape)


def _terminated(rows: Mapping[str, np.ndarray], starts: np.ndarray, literal: bool, notes: list[str]) -> np.ndarray:
    """LeRobot sets next.done at any end, a time limit too. So the other flags, or else the lengths, say which it is."""
    done, success, terminated, truncated = (
        rows[name].reshape(-1)[starts[1:] - 1] != 0 if name in rows else None for name in _END_FLAGS
    )
    lengths = np.diff(starts)
    if terminated is not None:
        return terminated
    if done is None:
        return np.zeros(len(lengths), bool) if success is None else success
    if truncated is not None:
        return done & (~truncated if success is None else ~truncated | success)
    if success is not None:
        return done & success
    if literal or (lengths[done] < lengths.max()).any():
        notes.append(
            "With no next.success, each next.done is taken for a terminal state, though it may be a time limit."
        )
        return done
    if done.any():
        notes.append(
            f"Each next.done comes at the longest length, {lengths.max():,} frames, so it is taken for a time limit."
        )
    return np.zeros_like(done)


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()] if _is_there(path) else []


def _tasks(root: Path) -> tuple[str, ...]:
    """In the order of their ids. Version 3 has the texts as a DataFrame's index."""
    rows = (
        parquet.read_table(path).to_pylist()
        if _is_there(path := root / "meta/tasks.parquet")
        else _lines(root / "meta/tasks.jsonl")
    )
    texts = {row[_TASK]: next((each for each in row.values() if isinstance(each, str)), "") for row in rows}
    return tuple(texts[index] for index in sorted(texts))


def _names(feature: Mapping[str, Any]) -> tuple[str, ...]:
    """They come as a list, as a list in a list, or under a key such as `motors`."""
    names = feature.get("names") or []
    parts = names.values() if isinstance(names, Mapping) else names
    flat = [name for part in parts for name in (part if isinstance(part, list) else [part])]
    return tuple(map(str, flat)) if list(feature["shape"]) == [len(flat)] else ()


READER = Reader("LeRobot", lambda source: is_dataset(source.path), lambda *_: iter(()), whole=_read)
