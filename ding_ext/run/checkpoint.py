"""The checkpoint format: the stock policy's own state_dict, and ours beside it under one key."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ding_ext.atomic import atomically
from ding_ext.data.scaling import Scaler
from ding_ext.errors import RunError, describe
from ding_ext.policy.access import config_of, model_of
from ding_ext.policy.state import capture, stock_state
from ding_ext.run.config import encode

VERSION = 1
OURS = "ding_ext"
Checkpoint = dict[str, Any]


class DamagedCheckpoint(RunError):
    pass


def snapshot(cfg: Mapping[str, Any], policy: Any, scaler: Scaler, train_iter: int) -> Checkpoint:
    """All that it takes to act as the policy does now. It shares the policy's tensors: save it or copy it at once."""
    return {
        **stock_state(policy),
        OURS: {
            "version": VERSION,
            "train_iter": train_iter,
            "policy_class": [type(policy).__module__, type(policy).__qualname__],
            "model_class": type(model_of(policy)).__qualname__,
            "config": encode({"policy": config_of(policy), "offline": cfg.get("offline") or {}}),
            "scaler": scaler.state(),
            "state": capture(policy),
        },
    }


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
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch.load does not look at the checksums
                raise zipfile.BadZipFile("a checksum does not match")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except pickle.UnpicklingError:
        raise RunError(f"{path} holds more than tensors and plain values, so it is no ding_ext checkpoint.") from None
    except Exception as error:
        raise DamagedCheckpoint(f"{path} is damaged ({describe(error)}).") from None
    if not isinstance(checkpoint, dict) or OURS not in checkpoint:
        raise RunError(f"{path} was not written by OfflineCheckpointer.")
    if (version := checkpoint[OURS]["version"]) > VERSION:
        raise RunError(f"{path} has checkpoint format {version}, and this ding_ext reads up to {VERSION}. Upgrade it.")
    return checkpoint
