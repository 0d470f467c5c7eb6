"""What an update returns, as plain numbers. Those on a GPU stay there until somebody reads them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ding_ext.algorithms.outputs import finished
from ding_ext.modules import prefixed


class Deferred(dict[str, Any]):
    """Outputs that are still on a GPU. Reading one waits for the GPU, and makes this an ordinary dict."""

    def __init__(self, outputs: Mapping[str, Any]) -> None:
        super().__init__(outputs)
        single = {name: value.detach() for name, value in outputs.items() if _is_single(value)}
        self._names = [name for name, value in single.items() if value.is_cuda and value.dtype == torch.float32]
        # Copies, as the next replay writes over its outputs.
        dict.update(self, {name: value.clone() for name, value in single.items() if name not in self._names})
        #: The single numbers, until they are fetched.
        self.on_gpu = [torch.cat([single[name].view(1) for name in self._names])] if self._names else []
        self._settled = False

    def take_numbers(self, numbers: Iterator[float]) -> None:
        dict.update(self, zip(self._names, numbers, strict=False))
        self.on_gpu = []

    def settle(self) -> None:
        if not self._settled:
            fetch([self])
            self._settled = True
            dict.update(self, self._finished())

    def _finished(self) -> dict[str, Any]:
        return finished(dict(dict.items(self)))

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class _DeferredModules(Deferred):
    def __init__(self, outputs: Mapping[str, Any]) -> None:
        super().__init__(_named(outputs, lambda output: dict.fromkeys(output.keys())))
        self._outputs, self._waiting = outputs, list(filter(is_waiting, outputs.values()))
        self.on_gpu = [numbers for each in self._waiting for numbers in each.on_gpu]

    def take_numbers(self, numbers: Iterator[float]) -> None:
        for each in self._waiting:
            each.take_numbers(numbers)
        dict.update(self, _named(self._outputs, scalars), **scalars(list(self._outputs.values())))
        self.on_gpu = []

    def _finished(self) -> dict[str, Any]:
        return _named(self._outputs, dict)


def joined(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return several modules' outputs as `id/name`, and the means of their single numbers as `name`."""
    if any(map(is_waiting, outputs.values())):
        return _DeferredModules(outputs)
    return {**_named(outputs, dict), **scalars(list(outputs.values()))}


def _named(outputs: Mapping[str, Any], read: Callable[[Any], Mapping[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for module, output in outputs.items():
        named.update(prefixed(module, read(output) if isinstance(output, Mapping) else scalars(output)))
    return named


def _settling(name: str) -> Callable[..., Any]:
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        for each in (self, *args):
            if isinstance(each, Deferred):
                each.settle()
        return getattr(dict, name)(self, *args, **kwargs)

    return method


_READING = "__getitem__ __contains__ __iter__ __repr__ __eq__ __ne__ __or__ __ror__ get items values copy"
for _name in f"{_READING} __setitem__ __delitem__ __ior__ pop popitem setdefault update clear".split():
    setattr(Deferred, _name, _settling(_name))


def _is_single(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


def is_waiting(output: Any) -> bool:
    return isinstance(output, Deferred) and bool(output.on_gpu)


def fetch(outputs: Iterable[Any]) -> None:
    """Bring the single numbers of many updates to the host, with one wait for them all."""
    if waiting := list({id(each): each for each in outputs if is_waiting(each)}.values()):
        numbers = iter(torch.cat([part for each in waiting for part in each.on_gpu]).tolist())
        for each in waiting:
            each.take_numbers(numbers)


def scalars(output: Any) -> dict[str, float]:
    """Return the numbers in a policy's output. A list, from several updates in one call, is averaged."""
    if isinstance(output, list):
        rows = [scalars(each) for each in output]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: float(np.mean([row[name] for row in rows if name in row])) for name in names}
    if not isinstance(output, Mapping):
        return {}
    fetch([output])
    return {
        str(name): float(value.item() if isinstance(value, torch.Tensor) else value)
        for name, value in (dict.items(output) if isinstance(output, Deferred) else output.items())
        if isinstance(value, int | float | np.number) or _is_single(value)
    }


def first_non_finite_loss(output: Any) -> tuple[str, float] | None:
    losses = ((name, value) for name, value in scalars(output).items() if "loss" in name)
    return next(((name, value) for name, value in losses if not math.isfinite(value)), None)
