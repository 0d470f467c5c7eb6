"""What an update returns, as plain numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def detached(output: Any) -> Any:
    """Return single numbers as floats, and other tensors without their graph."""
    if isinstance(output, Mapping):
        return {key: detached(value) for key, value in output.items()}
    if isinstance(output, list) and output and not isinstance(output[0], float):
        return [detached(value) for value in output]
    if isinstance(output, torch.Tensor):
        return output.item() if output.numel() == 1 else output.detach()
    return output


def scalars(output: Any) -> dict[str, float]:
    """Return the numbers in a policy's output. A list, from several updates in one call, is averaged."""
    if isinstance(output, list):
        rows = [scalars(each) for each in output]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: float(np.mean([row[name] for row in rows if name in row])) for name in names}
    if not isinstance(output, Mapping):
        return {}
    return {
        str(name): float(value.item() if isinstance(value, torch.Tensor) else value)
        for name, value in output.items()
        if isinstance(value, int | float | np.number) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    }


def first_non_finite_loss(output: Any) -> tuple[str, float] | None:
    losses = ((name, value) for name, value in scalars(output).items() if "loss" in name)
    return next(((name, value) for name, value in losses if not math.isfinite(value)), None)
