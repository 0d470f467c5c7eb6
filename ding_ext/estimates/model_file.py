"""Keeps a log's learned models on disk, so that they are fitted once."""

from __future__ import annotations

import contextlib
import fcntl
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_ext.atomic import atomically


def locked(path: Path | None) -> contextlib.AbstractContextManager[Any]:
    """Of several processes that need the models, one fits them and the others wait."""
    with contextlib.suppress(OSError):
        if path is not None:
            lock = path.with_suffix(".lock").open("a")
            fcntl.flock(lock, fcntl.LOCK_EX)
            return lock
    return contextlib.nullcontext()


def load(path: Path | None, key: str, tensors: list[Tensor]) -> bool:
    try:
        stored = {} if path is None else dict(np.load(path))
        found = [torch.from_numpy(stored[f"{key}_{index}"]).view_as(each) for index, each in enumerate(tensors)]
    except Exception:  # missing, damaged or another log's: they are only kept to save time
        return False
    for each, values in zip(tensors, found, strict=True):
        each.copy_(values)
    return True


def save(path: Path | None, key: str, tensors: list[Tensor]) -> None:
    if path is not None:
        with contextlib.suppress(OSError), atomically(path) as draft:  # a read-only run is judged all the same
            np.savez(draft, **{f"{key}_{index}": each.cpu().numpy() for index, each in enumerate(tensors)})
