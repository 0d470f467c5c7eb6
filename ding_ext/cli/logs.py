"""The data of `ding-ext train`, loaded or streamed."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ding_ext.data.dataset.mixing import alike, require_shares
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.formats import served
from ding_ext.data.formats.files import is_converted, places_of_logs
from ding_ext.data.formats.load import load_dataset
from ding_ext.data.formats.paths import Place
from ding_ext.data.formats.shards import regrouped
from ding_ext.data.order import permutation
from ding_ext.data.sources.file_stream import FileStream
from ding_ext.errors import DataError, SettingError
from ding_ext.settings import Reading, Settings

#: Every evaluation reads all the held-out files again.
_MOST_HELD_OUT_GROUPS = 4


@dataclass(frozen=True)
class Logs:
    #: What shapes and defaults are taken from: the whole log, or a stream's first files.
    sample: OfflineDataset
    training: Any
    held_out: Any
    #: How much there is, in words.
    extent: str
    #: A line for each source of a mix.
    sources: Sequence[str] = ()


def logs_of(path: Any, settings: Settings, seed: int, trust_pickle: bool) -> Logs:
    """`path` may also be a DataFrame or a dataset."""
    if settings.mix is not None:
        return _mixed(path if isinstance(path, list) else [path], settings, seed, trust_pickle)
    return _source(path, settings, seed, trust_pickle, in_mix=False)


def _source(path: Any, settings: Settings, seed: int, trust_pickle: bool, in_mix: bool) -> Logs:
    split_seed = seed if settings.split_seed is None else settings.split_seed
    reading = {name: getattr(settings, name) for name in Reading.model_fields}
    read: Callable[[Any], OfflineDataset] = partial(load_dataset, **reading, trust_pickle=trust_pickle)
    if settings.stream:
        files = places_of_logs(path)
        shards = regrouped(files, {**reading, "trust_pickle": trust_pickle})
        return _streamed(shards or files, load_dataset if shards else read, settings, seed, split_seed)
    if given := [name for name in settings.model_fields_set if name.startswith(("stream_", "skip_"))]:
        raise SettingError(f"offline.{min(given)} is for streams. Add --stream.")
    dataset = path if isinstance(path, OfflineDataset) else read(path)
    dataset = dataset.with_limits(settings.limits) if dataset is path and settings.limits else dataset
    if not settings.held_out or (in_mix and len(dataset.in_stretches().episode_lengths) == 1):
        return Logs(dataset, dataset, None, f"{len(dataset):,} transitions")
    pieces = dataset.in_stretches() if settings.split_stretches and dataset.has_long_episodes else dataset
    training, held_out = pieces.split(settings.held_out, split_seed)
    return Logs(dataset, training, held_out, f"{len(training):,} transitions, with {len(held_out):,} held out")


def _mixed(paths: list[Any], settings: Settings, seed: int, trust_pickle: bool) -> Logs:
    """With --stream, a source that is a single file is still loaded. A source of one episode holds nothing out."""
    shares = settings.mix or []
    require_shares(shares, len(paths))
    parts = []
    own = settings.model_dump(exclude_unset=True, exclude={"mix"})
    loaded = {name: value for name, value in own.items() if not name.startswith(("stream", "skip_"))}
    streams = [settings.stream and len(places_of_logs(path)) > 1 for path in paths]
    if settings.stream and not any(streams):
        raise SettingError("Each source of the mix is a single file, which is loaded whole. Leave out --stream.")
    converted = list(map(is_converted, paths))
    for path, streamed, is_fixed in zip(paths, streams, converted, strict=True):
        asked = own if streamed or not settings.stream else loaded
        if is_fixed and not all(converted):  # the way to read is meant for the others
            asked = {
                name: value for name, value in asked.items() if name not in Reading.model_fields.keys() - {"limits"}
            }
        if served.present_time(path) is None and served.present_time(paths) is not None:
            asked = {name: value for name, value in asked.items() if name != "missing_reward"}
        parts.append(_source(path, Settings(**asked), seed, trust_pickle, in_mix=True))
    lines = [
        f"  source {index}, {share / sum(shares):.0%} of each batch: {Path(path).name}, {part.extent}"
        for index, (path, share, part) in enumerate(zip(paths, shares, parts, strict=True))
    ]
    held_out = [part.held_out for part in parts] if any(part.held_out is not None for part in parts) else None
    sample = OfflineDataset.join(alike([part.sample for part in parts]))
    return Logs(sample, [part.training for part in parts], held_out, f"a mix of {len(parts)} sources", lines)


def _streamed(
    files: list[Place], read: Callable[[Any], OfflineDataset], settings: Settings, seed: int, split_seed: int
) -> Logs:
    if settings.held_out and len(files) == 1:
        raise DataError("A stream holds out whole files, and there is one. Hold none out: --set offline.held_out=0.")
    most = min(_MOST_HELD_OUT_GROUPS * settings.stream_group, len(files) - 1)
    count = min(max(round(settings.held_out * len(files)), 1), most) if settings.held_out else 0
    files = [files[index] for index in permutation(len(files), split_seed, "split")]
    readable = _readable(files, read, settings.skip_bad_files)
    held = [path for path, _ in itertools.islice(readable, count)]
    sample = [dataset for _, dataset in itertools.islice(readable, settings.stream_group)]
    if not sample:
        raise DataError("None of the files to train on can be read.")
    options: dict[str, Any] = dict(seed=seed, group=settings.stream_group, workers=settings.stream_workers)
    options["independent"] = True
    rest = [path for path in files if path not in held]
    training = FileStream(rest, read, epochs=settings.stream_epochs, skip_bad_files=settings.skip_bad_files, **options)
    extent = f"a stream of {len(rest):,} files" + (f", with {count:,} held out" if count else "")
    return Logs(OfflineDataset.join(sample), training, FileStream(held, read, **options) if held else None, extent)


def _readable(
    files: list[Place], read: Callable[[Any], OfflineDataset], most_bad: int
) -> Iterator[tuple[Place, OfflineDataset]]:
    for path in files:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the stream will say the same, and count the bad files
                dataset = read(path)
        except DataError:
            if (most_bad := most_bad - 1) < 0:
                raise
        else:
            yield path, dataset
