"""Whether torch can compute on this host's GPU. That it sees one does not mean that it has kernels for it."""

import os
import sys
from functools import cache

import torch

from ding_ext.errors import warn_once

#: How torch says that there is no GPU at all.
_ABSENT = ("no NVIDIA driver", "No CUDA GPUs")


def gpu_fault() -> str | None:
    """Say why a GPU that is there cannot be used; None if it can, or if there is none."""
    if torch.cuda.is_available():
        return _kernel_fault(_likely_gpu())
    if torch.version.cuda is None:
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if not any(phrase in str(error) for phrase in _ABSENT):
            return f"CUDA does not start: {_first_sentence(error)}. torch is built for CUDA {torch.version.cuda}."
    return None


def gpu_works() -> bool:
    """Say whether there is a GPU to use. If there is one that cannot be used, a warning says why."""
    if (fault := gpu_fault()) is not None:
        warn_once(f"{fault} Using the CPU.")
    return fault is None and torch.cuda.is_available()


def _likely_gpu() -> int:
    """A kernel opens its GPU for good. A node of a job asks before it is given one, and must not open another's."""
    framework = sys.modules.get("ding.framework")
    node = getattr(framework.task.router, "node_id", 0) if framework else 0
    return torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK") or node or 0) % torch.cuda.device_count()


@cache
def _kernel_fault(index: int) -> str | None:
    try:
        torch.ones(1, device=torch.device("cuda", index)).add_(1).item()
    except RuntimeError as error:
        return (
            f"A trial kernel failed on GPU {index}: {_first_sentence(error)}. "
            "Check that the installed torch is built for this GPU."
        )
    return None


def _first_sentence(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
