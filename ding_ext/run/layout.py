"""The files of a run's folder. It does not import torch, so that a command can refuse a folder at once."""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from ding_ext.errors import RunError
from ding_ext.modules import SOLE
from ding_ext.settings import Reading

FORMAT, VERSION = "ding_ext run", 3
MARKER, CONFIG, METRICS, CHECKPOINTS = "run.json", "config.yaml", "metrics.jsonl", "ckpt"
#: Scores of checkpoints, kept only to save working them out again.
ASSESSED = ".assessed.json"
#: The learned models of the run's log, likewise.
MODELS = ".models.npz"
#: A sweep's folder has this beside its runs.
SWEEP = "sweep.json"
#: The sweep within a run's folder that chose its policy.
CANDIDATES = "candidates"
#: The folder of the steps that the run has taken in an environment.
ONLINE = "online"
SUFFIX = ".pth.tar"
Model = TypeVar("Model", bound=BaseModel)


class DamagedFile(RunError):
    pass


class LoadArguments(Reading):
    """What `load_dataset` was given."""

    path: list[str] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _without_nones(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class HeldOut(BaseModel):
    """Which episodes of which log a run held out."""

    load: LoadArguments
    #: None for all of them.
    episodes: list[NonNegativeInt] | None = None
    checksum: str | None = None
    #: The length of the stretches that endless episodes were cut into.
    stretch: PositiveInt | None = None
    #: The further sources of a mix.
    others: list["HeldOut"] = []


class TrainingSummary(BaseModel):
    transitions: int | None = None
    returns: list[float] | None = None


class Description(BaseModel):
    """run.json. Its mappings are by module."""

    format: Literal["ding_ext run"]
    version: int
    modules: list[str] = [SOLE]
    training: dict[str, TrainingSummary] = {}
    held_out: dict[str, HeldOut | None] = {}
    #: The number of candidates that its weights were chosen from, on the held-out episodes.
    chosen_from: PositiveInt = 1


def validated(model: type[Model], content: Any, path: Path) -> Model:
    """Return what a file holds as that model, or say where the file is damaged."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"])) or "it"
        fault = f"it has no {name}" if first["type"] == "missing" else f"{name} is {first['input']!r:.40}"
        raise DamagedFile(f"{path} is damaged: {fault}.") from None


def read_versioned(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """Return a JSON object whose `version` of the format `kind` is one that we read."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["version"])
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        raise DamagedFile(f"{path} is damaged, or was not written by ding_ext.") from None
    if version > newest:
        raise RunError(f"{path} has {kind} format {version}, and this ding_ext reads up to {newest}. Upgrade it.")
    return content


def checkpoint_path(folder: Path, name: str) -> Path:
    return folder / CHECKPOINTS / f"{name.removesuffix(SUFFIX)}{SUFFIX}"


def models_path(run: Path) -> Path:
    """A sweep's runs share their models."""
    parent = run.absolute().parent
    return (parent if (parent / SWEEP).exists() else run) / MODELS


def checkpoint_names(folder: Path) -> list[str]:
    return sorted(path.name.removesuffix(SUFFIX) for path in (folder / CHECKPOINTS).glob(f"*{SUFFIX}"))


def described(folder: Path) -> Description:
    marker = folder / MARKER
    if not marker.is_file():
        missing = f"{folder} is not a run: it has no {MARKER}." if folder.exists() else f"There is no run at {folder}."
        raise RunError(missing)
    return validated(Description, read_versioned(marker, "run", VERSION), marker)


def locate(run: Path, name: str) -> Path:
    if run.is_file():
        return run
    if not run.is_dir():
        raise FileNotFoundError(f"There is no run at {run}.")
    if (run / MARKER).exists():
        described(run)
    path = checkpoint_path(run, str(name))
    if not path.exists():
        others = ", ".join(checkpoint_names(run)) or "none"
        raise RunError(f"{run} has no checkpoint named {name!r}. It has: {others}.")
    return path


def is_run(folder: Path) -> bool:
    """Say whether we wrote the folder's run.json, even if its end is damaged or its format is newer."""
    marker = folder / MARKER
    return marker.is_file() and f'"format": "{FORMAT}"'.encode() in marker.read_bytes()


def record_of(line: bytes) -> dict[str, Any] | None:
    """None for a line of metrics.jsonl that is half written, or the user's own."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    train_iter = record.get("train_iter") if isinstance(record, dict) else None
    if type(train_iter) is not int or not 0 <= train_iter < 2**63:
        return None
    metrics = [(name, value) for name, value in record.items() if name != "train_iter"]
    is_ours = all(
        "/" in name and name.isprintable() and isinstance(value, int | float | None) for name, value in metrics
    )
    return record if is_ours else None


def records(folder: Path) -> list[dict[str, Any]]:
    lines = (folder / METRICS).read_bytes().splitlines() if (folder / METRICS).exists() else []
    return [record for record in map(record_of, lines) if record is not None]


def require_usable(folder: Path, resume: bool) -> None:
    """Refuse to train into a folder where that would replace a user's file or, without `resume`, a run."""
    checkpoints = [checkpoint_path(folder, name) for name in checkpoint_names(folder)]
    results = [*checkpoints, *(folder / ONLINE).glob("*.bin")]
    if not is_run(folder):
        ours = [folder / name for name in (MARKER, CONFIG, METRICS, ASSESSED, MODELS)]
        if taken := [path for path in (*ours, *results) if path.exists()]:
            name = taken[0].relative_to(folder)
            raise RunError(
                f"{folder} is not a ding_ext run, and training would replace its {name}. Name another folder."
            )
    elif resume:
        described(folder)
    elif results or ((folder / METRICS).exists() and (folder / METRICS).stat().st_size):
        raise RunError(
            f"{folder} already holds a run. Go on with it by --resume (offline.resume), or name another folder."
        )
