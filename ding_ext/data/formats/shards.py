"""Regroups a log's files into files of whole episodes, where a stream would otherwise misread them one by one."""

import itertools
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ding_ext.atomic import atomically, cache_folder
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.formats import folder
from ding_ext.data.formats.load import load
from ding_ext.data.formats.paths import Place, stored_size
from ding_ext.errors import DataError, warn

#: The first files are compared, up to this size or number. A file of unknown size counts as a share of that.
_PROBED_BYTES, _PROBED_FILES, _UNKNOWN_BYTES = 16 << 20, 200, 1 << 20
#: In a log that is larger, a difference of this share is not worth a pass over all of it.
_TOLERANCE = 0.01
_SHARD_BYTES, _FEWEST_SHARDS = 32 << 20, 20


def regrouped(files: Sequence[Place], reading: dict[str, Any]) -> list[Place] | None:
    """Return converted datasets that hold the same log, or None if each of the files is a log by itself."""
    if len(files) < 2 or reading.get("literal") or _stand_alone(files, reading):
        return None
    cache = cache_folder("episodes")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="ding_ext-") as spool:
        loaded = load(files, spool=Path(spool), **reading)
        dataset = loaded.dataset.in_stretches() if loaded.dataset.may_be_endless else loaded.dataset
        target = cache / f"{len(dataset)}-{dataset.checksum()}-{_checksum_of_spec(dataset)}"
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                with atomically(target) as draft:
                    _write(dataset, draft)
    for note in loaded.notes:
        warn(note)
    warn(f"The files make other episodes together than one by one, so whole episodes are streamed from {target}.")
    return [*sorted(target.iterdir())]


def _checksum_of_spec(dataset: OfflineDataset) -> str:
    return f"{zlib.crc32(dataset.log.spec.to_json().encode()):08x}"


def _stand_alone(files: Sequence[Place], reading: dict[str, Any]) -> bool:
    sizes = itertools.accumulate(stored_size(each) or _UNKNOWN_BYTES for each in files[:_PROBED_FILES])
    probed = files[: max(sum(size <= _PROBED_BYTES for size in sizes), 2)]
    try:
        together = _totals(load(probed, **reading).dataset)
    except DataError:  # the stream names a bad file when its turn comes
        return True
    try:
        apart = sum(_totals(load(each, **reading).dataset) for each in probed)
    except DataError:
        return False
    tolerance = _TOLERANCE if len(probed) < len(files) else 1e-6
    return bool(np.allclose(apart, together, rtol=tolerance))


def _totals(dataset: OfflineDataset) -> np.ndarray:
    """The transitions, the terminal ones, and the size of their rewards."""
    rewards = dataset.log.rewards[dataset.log_rows(np.arange(len(dataset)))]
    return np.array([len(dataset), len(dataset.log.terminal_rows), np.abs(rewards).sum(dtype=np.float64)])


def _write(dataset: OfflineDataset, target: Path) -> None:
    episodes = dataset.episode_numbers[dataset.episode_lengths > 0]
    count = min(max(dataset.log.nbytes // _SHARD_BYTES, _FEWEST_SHARDS), len(episodes))
    follows = folder.follows_on(dataset.log)
    target.mkdir()
    for number, own in enumerate(np.array_split(episodes, count)):
        folder.write(replace(dataset, episode_numbers=own), target / f"{number:06}", [], follows)
