"""Where things are in a run's folder. It imports nothing heavy, so that a command can refuse a folder at once."""

import contextlib
import json
from pathlib import Path
from typing import Any

from ding_ext.errors import RunError

VERSION = 2
MARKER, CONFIG, METRICS, CHECKPOINTS = "run.json", "config.yaml", "metrics.jsonl", "ckpt"
#: Scores of checkpoints, kept only to save working them out again.
ASSESSED = ".assessed.json"
SUFFIX = ".pth.tar"


def checkpoint_path(folder: Path, name: str) -> Path:
    return folder / CHECKPOINTS / f"{name.removesuffix(SUFFIX)}{SUFFIX}"


def checkpoint_names(folder: Path) -> list[str]:
    return sorted(path.name.removesuffix(SUFFIX) for path in (folder / CHECKPOINTS).glob(f"*{SUFFIX}"))


def described(folder: Path) -> dict[str, Any]:
    """What run.json says, once it is known to be a format that we read."""
    marker = folder / MARKER
    if not marker.is_file():
        raise RunError(
            f"{folder} is not a run: it has no {MARKER}." if folder.exists() else f"There is no run at {folder}."
        )
    try:
        content = json.loads(marker.read_bytes())
        version = int(content["version"])
    except (ValueError, KeyError, TypeError):
        raise RunError(f"{marker} is damaged.") from None
    if version > VERSION:
        raise RunError(f"{folder} has run format {version}, and this ding_ext reads up to {VERSION}. Upgrade it.")
    return content


def records(folder: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, but for one that a killed or running job has half written."""
    found = []
    for line in (folder / METRICS).read_bytes().splitlines() if (folder / METRICS).exists() else []:
        with contextlib.suppress(ValueError):
            found.append(json.loads(line))
    return found


def refuse_existing(folder: Path) -> None:
    metrics, ours = folder / METRICS, (folder / MARKER).exists()
    if checkpoint_names(folder) or (metrics.exists() and metrics.stat().st_size):
        advice = "Go on with it by --resume (offline.resume), or name" if ours else "It is not one of ours; name"
        raise RunError(f"{folder} already holds a run. {advice} another folder.")
    if (folder / CONFIG).exists() and not ours:
        raise RunError(f"{folder} has a {CONFIG} that the run's own would replace. Name another folder.")
