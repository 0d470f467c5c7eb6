"""The checkpoint format: the stock policy's own state_dict, and ours beside it under one key."""

from __future__ import annotations

import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ding_ext.algorithms.base import Algorithm
from ding_ext.atomic import atomically
from ding_ext.config.plain import encode
from ding_ext.data.dataset.scaling import Processor
from ding_ext.errors import RunError, describe
from ding_ext.limits import check_declared
from ding_ext.modules import SOLE, config_for, require_known
from ding_ext.protocols import Config
from ding_ext.run.layout import DamagedFile, require_shape
from ding_ext.run.migration import library_of, upgraded
from ding_ext.settings import seed_of
from ding_ext.training.state import capture, restore, stock_state

VERSION = 2
OURS = "ding_ext"
Checkpoint = dict[str, Any]
_MODULE = {
    "policy_class": list | tuple,
    "model_class": str,
    "config": {"policy": dict},
    "scaler": {"obs_shapes": dict, "obs_scales": dict, "obs_layout": str, "frames": int, "discrete": bool},
    "state": {"weights": dict, "gradients": dict, "objects": dict},
}


def snapshot(
    cfg: Config, algorithms: Mapping[str, Algorithm], processors: Mapping[str, Processor], train_iter: int
) -> Checkpoint:
    """Return all that it takes to act as the policies do now. It shares their tensors: save it or copy it at once."""
    head = {"version": VERSION, "train_iter": train_iter}
    stock = {module: stock_state(each) for module, each in algorithms.items()}
    ours = {module: _whole(config_for(cfg, module), each, processors[module]) for module, each in algorithms.items()}
    if SOLE in algorithms:
        return {**stock[SOLE], OURS: {**head, **ours[SOLE]}}
    return {"modules": stock, OURS: {**head, "modules": ours}}


def _whole(cfg: Config, algorithm: Algorithm, processor: Processor) -> dict[str, Any]:
    policy = algorithm.policy
    return {
        "policy_class": [library_of(type(policy).__module__), type(policy).__name__],
        "model_class": type(algorithm.model).__qualname__,
        "config": encode({"seed": seed_of(cfg), "policy": algorithm.cfg, "offline": cfg.get("offline") or {}}),
        "scaler": processor.state(),
        "state": capture(policy),
    }


def modules_in(saved: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each policy's share of our part of a checkpoint."""
    return saved.get("modules") or {SOLE: saved}


def restore_all(algorithms: Mapping[str, Algorithm], saved: dict[str, Any]) -> None:
    modules = modules_in(saved)
    require_known(modules, algorithms, "saved weights", "policy")
    require_known(algorithms, modules, "a policy", "saved weights")
    for module, algorithm in algorithms.items():
        restore(algorithm.policy, modules[module]["state"])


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
    require_shape(checkpoint[OURS], {"version": int}, path)
    if (version := checkpoint[OURS]["version"]) > VERSION:
        raise RunError(f"{path} has checkpoint format {version}, and this ding_ext reads up to {VERSION}. Upgrade it.")
    require_shape(checkpoint[OURS], {"train_iter": int, "modules?": dict, "eval_value?": int | float}, path)
    for module in modules_in(checkpoint[OURS]).values():
        require_shape(module, _MODULE, path)
        if len(module["policy_class"]) != 2:
            raise DamagedFile(f"{path} is damaged: it does not name its policy's class.")
    with in_use(path):
        return {**checkpoint, OURS: upgraded(checkpoint[OURS])}


@contextmanager
def in_use(path: Path) -> Iterator[None]:
    """Around code that takes a checkpoint's inner parts, whose keys depend on the policy and the middleware."""
    try:
        yield
    except KeyError as error:
        raise DamagedFile(f"{path} is damaged: it has no {error}.") from error
