"""Converts a log in bounded memory. The target appears whole or not at all."""

import tempfile
from pathlib import Path
from typing import Any

from ding_ext.atomic import atomically, require_new
from ding_ext.data.formats import folder, minari_writer
from ding_ext.data.formats.load import load
from ding_ext.data.formats.paths import Paths, minari_cache
from ding_ext.errors import warn


def convert(source: Paths, target: Path, to_minari: bool, **reading: Any) -> str:
    """Returns a line on what was written."""
    if to_minari:
        minari_writer.require_minari()
    require_new(target)
    target = target.absolute()
    # The columns are spooled beside the target: the system's temporary folder is often small, or in memory.
    with atomically(target) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as spool:
        loaded = load(source, spool=Path(spool), **reading)
        for note in loaded.notes:
            warn(note)
        if to_minari:
            cached = target.is_relative_to(minari_cache())
            minari_writer.write(
                loaded.dataset, draft, str(target.relative_to(minari_cache())) if cached else target.name
            )
        else:
            folder.write(loaded.dataset, draft, loaded.notes)
    return f"{len(loaded.dataset):,} transitions in {len(loaded.dataset.episode_lengths):,} episodes"
