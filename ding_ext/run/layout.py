"""Where things are in a run's folder. It imports nothing heavy, so that a command can refuse a folder at once."""

import json
from pathlib import Path
from typing import Any

from ding_ext.errors import RunError

VERSION = 2
MARKER, CONFIG, METRICS, CHECKPOINTS = "run.json", "config.yaml", "metrics.jsonl", "ckpt"
#: Scores of checkpoints, kept only to save working them out again.
ASSESSED = ".assessed.json"
#: A sweep's folder has this beside its runs.
SWEEP = "sweep.json"
#: The folder of the steps that the run has taken in an environment.
ONLINE = "online"
SUFFIX = ".pth.tar"
_ORIGIN = {"load": {"path": [str], "columns?": dict}, "episodes?": [int], "stretch?": int}
_DESCRIPTION = {
    "modules?": [str],
    "held_out?": {"*": {**_ORIGIN, "others?": [_ORIGIN]}},
    "training?": {"*": {"transitions?": int, "returns?": [int | float]}},
}


class DamagedFile(RunError):
    pass


def checkpoint_path(folder: Path, name: str) -> Path:
    return folder / CHECKPOINTS / f"{name.removesuffix(SUFFIX)}{SUFFIX}"


def models_path(run: Path) -> Path:
    """Where the learned models of a run's log are kept, likewise. A sweep's runs share them."""
    return (run.absolute().parent if (run.absolute().parent / SWEEP).exists() else run) / ".models.npz"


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
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        raise RunError(f"{marker} is damaged.") from None
    if version > VERSION:
        raise RunError(f"{folder} has run format {version}, and this ding_ext reads up to {VERSION}. Upgrade it.")
    require_shape(content, _DESCRIPTION, marker)
    return content


def require_shape(value: Any, shape: Any, path: Path, name: str = "") -> None:
    """A shape is a type, a list of one shape, or a dict of them, where "*" is any key and "?" ends an optional one."""
    kind: Any = shape if not isinstance(shape, dict | list) else type(shape)
    if not isinstance(value, kind):
        raise DamagedFile(f"{path} is damaged: {name or 'it'} is {value!r:.40}.")
    for item in value if isinstance(shape, list) else ():
        require_shape(item, shape[0], path, name)
    for key, inner in shape.items() if isinstance(shape, dict) else ():
        for each in value if key == "*" else [key.removesuffix("?")]:
            if value.get(each) is not None:
                require_shape(value[each], inner, path, f"{name}.{each}".lstrip("."))
            elif key != "*" and not key.endswith("?"):
                raise DamagedFile(f"{path} is damaged: it has no {f'{name}.{key}'.lstrip('.')}.")


def record_of(line: bytes) -> dict[str, Any] | None:
    """None for a line of metrics.jsonl that is half written, or the user's own."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if (
        not isinstance(record, dict)
        or type(record.get("train_iter")) is not int
        or not 0 <= record["train_iter"] < 2**63
    ):
        return None
    metrics = [(name, value) for name, value in record.items() if name != "train_iter"]
    is_ours = all(
        "/" in name and name.isprintable() and isinstance(value, int | float | None) for name, value in metrics
    )
    return record if is_ours else None


def records(folder: Path) -> list[dict[str, Any]]:
    lines = (folder / METRICS).read_bytes().splitlines() if (folder / METRICS).exists() else []
    return [record for record in map(record_of, lines) if record is not None]


def refuse_existing(folder: Path) -> None:
    metrics, ours = folder / METRICS, (folder / MARKER).exists()
    if (
        checkpoint_names(folder)
        or (metrics.exists() and metrics.stat().st_size)
        or any((folder / ONLINE).glob("*.bin"))
    ):
        advice = "Go on with it by --resume (offline.resume), or name" if ours else "It is not one of ours; name"
        raise RunError(f"{folder} already holds a run. {advice} another folder.")
    if (folder / CONFIG).exists() and not ours:
        raise RunError(f"{folder} has a {CONFIG} that the run's own would replace. Name another folder.")
