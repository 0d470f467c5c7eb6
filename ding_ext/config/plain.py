"""A config as plain data, for files and for comparing."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ding_ext.algorithms.schedules import Schedule, Scheduled, schedule_in
from ding_ext.data.formats.addresses import hidden, is_address
from ding_ext.errors import RunError

_LAYER, _LOST = "torch.nn", "not stored"


def encode(value: Any) -> Any:
    """Default layers, such as `activation=nn.ReLU()`, are stored by name, and other objects only by their type.

    An address loses its secrets, and a schedule becomes its text.
    """
    if isinstance(value, Mapping):
        return {str(key): encode(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [encode(child) for child in value]
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, Schedule | Scheduled):
        return str(schedule_in(value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and is_address(value):
        return hidden(value)
    if type(value) in (bool, int, float, str, type(None)):
        return value
    name = type(value).__name__
    return {_LAYER: name} if isinstance(value, nn.Module) and repr(_layer(name)) == repr(value) else {_LOST: name}


def decode(value: Any, path: str = "") -> Any:
    if isinstance(value, list):
        return [decode(child, path) for child in value]
    if not isinstance(value, dict):
        return value
    if set(value) == {_LAYER} and (layer := _layer(value[_LAYER])) is not None:
        return layer
    if set(value) in ({_LOST}, {_LAYER}):
        (kind,) = value.values()
        raise RunError(f"The setting {path} was a {kind}, which a file of plain data cannot hold.")
    return {key: decode(child, f"{path}.{key}".lstrip(".")) for key, child in value.items()}


def flatten(cfg: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in cfg.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value})
    return flat


def _layer(name: str) -> nn.Module | None:
    try:
        return getattr(nn.modules.activation, name)() if name in nn.modules.activation.__all__ else None
    except TypeError:
        return None
