"""The process's random generators, which policies draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ding_ext.training.state import generator_state, set_generator_state


def global_state(device: torch.device) -> dict[str, Any]:
    generators = {"python": random, "numpy": np.random, **torch_generators(device)}
    return {name: generator_state(generator) for name, generator in generators.items()}


def set_global_state(state: dict[str, Any], device: torch.device) -> None:
    for name, generator in {"python": random, "numpy": np.random, **torch_generators(device)}.items():
        if name in state:
            set_generator_state(generator, state[name])


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from a fresh seed, and leave the generators as they were found."""
    found = global_state(device)
    try:
        random.seed(seed)
        np.random.seed(seed)
        for generator in torch_generators(device).values():
            generator.manual_seed(seed)
        yield
    finally:
        set_global_state(found, device)


class OwnNoise:
    """A stream that stands in for torch's while it is entered.

    A script seeds every process alike, so that without it all learners would add the same noise to their batches.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generators = torch_generators(device)
        self.state = {
            name: torch.Generator(generator.device).manual_seed(seed).get_state()
            for name, generator in self._generators.items()
        }

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def load(self, state: dict[str, Any]) -> None:
        """A checkpoint from another kind of device has other generators."""
        self.state.update({name: each for name, each in state.items() if name in self.state})

    def _swap(self) -> None:
        for name, generator in self._generators.items():
            other, self.state[name] = self.state[name], generator.get_state()
            generator.set_state(other)


class OwnGlobals(OwnNoise):
    """Also for Python's and numpy's generators, which an environment may draw from or seed."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed, torch.device("cpu"))
        self._python, self._numpy = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    def _swap(self) -> None:
        super()._swap()
        python, numpy, self._python, self._numpy = self._python, self._numpy, random.getstate(), np.random.get_state()
        random.setstate(python)
        np.random.set_state(numpy)


def torch_generators(device: torch.device) -> dict[str, torch.Generator]:
    if device.type != "cuda":
        return {"torch": torch.default_generator}
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return {"torch": torch.default_generator, "cuda": torch.cuda.default_generators[index]}
