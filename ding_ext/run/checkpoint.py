"""The checkpoint format: the stock policy's own state_dict, and ours beside it under one key."""

import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import nn

from ding_ext.algorithms.base import Algorithm
from ding_ext.atomic import atomically
from ding_ext.config.plain import encode
from ding_ext.errors import RunError, describe
from ding_ext.limits import check_declared
from ding_ext.modules import SOLE, config_for, require_known
from ding_ext.protocols import Config
from ding_ext.run.layout import DamagedFile, validated
from ding_ext.run.migration import library_of, upgraded
from ding_ext.settings import seed_of
from ding_ext.spec.processor import Processor
from ding_ext.torch_internals import has_hooks
from ding_ext.training.state import capture, numbers_of, restore, stock_state

VERSION = 3
OURS = "ding_ext"
Checkpoint = dict[str, Any]


class _Stored(BaseModel):
    """A part of a checkpoint that is checked and then used as it was read, so no type may be converted."""

    model_config = ConfigDict(strict=True)


class _Header(_Stored):
    version: int
    train_iter: int
    eval_value: float | None = None
    modules: dict[str, Any] | None = None


class _Config(_Stored):
    policy: dict


class _State(_Stored):
    weights: dict
    gradients: dict
    objects: dict
    layers: dict[str, dict] = {}
    requires_grad: dict[str, bool] = {}
    optimizers: dict[str, list] = {}


class _Module(_Stored):
    policy_class: tuple[str, str] = Field(strict=False)
    model_class: str
    model_outline: int | None = None
    config: _Config
    scaler: dict
    state: _State
    trained_on: dict | None = None
    reference: dict | None = None


class _Learner(_Stored):
    random: dict
    middleware: dict[str, dict]
    objects: dict[str, list] = {}
    kept: dict[str, Any] = {}


class _Progress(_Stored):
    total_step: int
    counters: dict
    fingerprint: dict
    learners: list[_Learner] = Field(min_length=1)


def snapshot(
    cfg: Config, algorithms: Mapping[str, Algorithm], processors: Mapping[str, Processor], train_iter: int
) -> Checkpoint:
    """Return all that it takes to act as the policies do now. It shares their tensors: save it or copy it at once."""
    head = {"version": VERSION, "train_iter": train_iter}
    stock = {module: stock_state(each) for module, each in algorithms.items()}
    ours = {
        module: _module_state(config_for(cfg, module), each, processors[module]) for module, each in algorithms.items()
    }
    if SOLE in algorithms:
        return {**stock[SOLE], OURS: {**head, **ours[SOLE]}}
    return {"modules": stock, OURS: {**head, "modules": ours}}


def _module_state(cfg: Config, algorithm: Algorithm, processor: Processor) -> dict[str, Any]:
    policy = algorithm.policy
    return {
        "policy_class": [library_of(type(policy).__module__), type(policy).__name__],
        "model_class": type(algorithm.model).__qualname__,
        "model_outline": outline_of(algorithm.model),
        "config": encode({"seed": seed_of(cfg), "policy": algorithm.cfg, "offline": cfg.get("offline") or {}}),
        "scaler": processor.state(),
        "state": capture(policy),
    }


def outline_of(model: object) -> int:
    """A checksum of what a policy's state leaves unsaid: each layer's class, its hooks and its other options."""

    def described(value: Any) -> Any:
        if isinstance(value, Mapping | tuple | list):
            return list(map(described, value.items() if isinstance(value, Mapping) else value))
        if isinstance(value, str | int | float | None):
            return value
        named = value if hasattr(value, "__qualname__") else type(value)
        return str(getattr(named, "__module__", "")).partition(".")[0], named.__qualname__

    outline, of_every_module = [], vars(nn.Module()).keys()
    for path, layer in model.named_modules() if isinstance(model, nn.Module) else ():
        options = sorted(vars(layer).keys() - of_every_module - numbers_of(layer).keys())
        outline.append([path, layer, has_hooks(layer), {name: vars(layer)[name] for name in options}])
    return zlib.crc32(repr(described(outline)).encode())


def modules_in(saved: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each policy's share of our part of a checkpoint."""
    return saved.get("modules") or {SOLE: saved}


def restore_all(algorithms: Mapping[str, Algorithm], saved: dict[str, Any], resuming: bool = False) -> None:
    modules = modules_in(saved)
    require_known(modules, algorithms, "saved weights", "policy")
    require_known(algorithms, modules, "a policy", "saved weights")
    for module, algorithm in algorithms.items():
        restore(algorithm.policy, modules[module]["state"], resuming)


def write(path: Path, checkpoint: Checkpoint) -> None:
    try:
        with atomically(path) as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:
        # After a failed write torch raises an error of its own, which hides the full disk behind it.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RunError(f"Could not write {path}: {describe(cause)}. Earlier checkpoints are untouched.") from error


def read(path: Path) -> Checkpoint:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:  # opened once: a live run may replace it
            check_declared(sum(each.file_size for each in archive.infolist()), os.fstat(file.fileno()).st_size)
            if archive.testzip() is not None:  # torch.load does not look at the checksums
                raise zipfile.BadZipFile("a checksum does not match")
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except pickle.UnpicklingError:
        raise RunError(f"{path} holds more than tensors and plain values, so it is no ding_ext checkpoint.") from None
    except Exception as error:
        raise DamagedFile(f"{path} is damaged ({describe(error)}).") from None
    if not isinstance(checkpoint, dict) or OURS not in checkpoint:
        raise RunError(f"{path} was not written by OfflineCheckpointer.")
    ours = checkpoint[OURS]
    if isinstance(ours, dict) and isinstance(version := ours.get("version"), int) and version > VERSION:
        raise RunError(f"{path} has checkpoint format {version}, and this ding_ext reads up to {VERSION}. Upgrade it.")
    validated(_Header, ours, path)
    for module in modules_in(ours).values():
        validated(_Module, module, path)
    with in_use(path):
        for module in modules_in(upgraded(ours)).values():
            Processor.from_state(module["scaler"])  # so that a damaged one is found here
    return checkpoint


def read_resumable(path: Path) -> Checkpoint:
    found = read(path)
    if "progress" not in found[OURS]:
        raise DamagedFile(f"{path} holds weights alone, as `best` does, and not how far the run had come.")
    validated(_Progress, found[OURS]["progress"], path)
    return found


@contextmanager
def in_use(path: Path) -> Iterator[None]:
    """Around code that takes a checkpoint's inner parts, whose keys depend on the policy and the middleware."""
    try:
        yield
    except KeyError as error:
        raise DamagedFile(f"{path} is damaged: it has no {error}.") from error
