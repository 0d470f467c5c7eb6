"""Where things are in a run's folder. It imports nothing heavy, so that a command can refuse a folder at once."""

from pathlib import Path

from ding_ext.errors import RunError

VERSION = 1
MARKER, CONFIG, METRICS, CHECKPOINTS = "run.json", "config.yaml", "metrics.jsonl", "ckpt"
SUFFIX = ".pth.tar"


def checkpoint_path(folder: Path, name: str) -> Path:
    return folder / CHECKPOINTS / f"{name.removesuffix(SUFFIX)}{SUFFIX}"


def checkpoint_names(folder: Path) -> list[str]:
    return sorted(path.name.removesuffix(SUFFIX) for path in (folder / CHECKPOINTS).glob(f"*{SUFFIX}"))


def refuse_existing(folder: Path) -> None:
    metrics, ours = folder / METRICS, (folder / MARKER).exists()
    if checkpoint_names(folder) or (metrics.exists() and metrics.stat().st_size):
        advice = "Go on with it by --resume (offline.resume), or name" if ours else "It is not one of ours; name"
        raise RunError(f"{folder} already holds a run. {advice} another folder.")
    if (folder / CONFIG).exists() and not ours:
        raise RunError(f"{folder} has a {CONFIG} that the run's own would replace. Name another folder.")
