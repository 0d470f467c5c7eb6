"""What `load_policy` needs of a policy that is still in memory: the scaling that it trains with, and a copy of it."""

import copy
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from ding.model.wrapper.model_wrappers import IModelWrapper
from torch import Tensor, nn
from torch.optim import Optimizer

from ding_ext.algorithms.adapter import Adapter, Redirect, adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.errors import warn
from ding_ext.protocols import Config
from ding_ext.settings import Settings, settings_of
from ding_ext.spec.processor import Processor
from ding_ext.training.traversal import fields, find, walk

_SCALINGS: WeakKeyDictionary[Adapter, tuple[Processor | Callable[[], Processor], Settings]] = WeakKeyDictionary()


def note_scaling(algorithm: Algorithm, processor: Processor | Callable[[], Processor], cfg: Config) -> None:
    """Remember the processor of the policy's batches, or a function that fits it and does not hold the policy."""
    _SCALINGS[adapter_of(algorithm)] = processor, settings_of(cfg)


def scaling_of(algorithm: Algorithm) -> tuple[Processor, Settings]:
    if (adapter := adapter_of(algorithm)) not in _SCALINGS:
        warn(
            f"This {adapter.name} has met neither make_policy nor OfflineTrainer, so no scaling is known for it. "
            "It takes observations, and gives actions, in its own units."
        )
        return Processor(), Settings()
    processor, settings = _SCALINGS[adapter]
    return processor if isinstance(processor, Processor) else processor(), settings


def copy_for_acting(algorithm: Algorithm) -> Algorithm:
    """Return a copy on the CPU, with dropout off and no optimisers. It shares loggers and open files."""
    copies: dict[int, Any] = {}
    wrappers = []
    for _, value in walk(algorithm.policy):
        if isinstance(value, IModelWrapper):  # an empty one looks for its model for ever, so deepcopy cannot fill it
            copies[id(value)] = object.__new__(type(value))
            wrappers.append(value)
        elif isinstance(value, Optimizer):
            copies[id(value)] = None
        elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            copies[id(value)] = value.detach().to("cpu", copy=True)
        elif fields(value) is None and not isinstance(value, Adapter | Redirect | Tensor | np.ndarray):
            copies[id(value)] = value
    for wrapper in wrappers:
        vars(copies[id(wrapper)]).update(copy.deepcopy(vars(wrapper), copies))
    copied = copy.deepcopy(algorithm, copies)
    adapter_of(copied).set_device(torch.device("cpu"))
    for network in find(copied.policy, nn.Module).values():
        network.cpu().eval()
    return copied
