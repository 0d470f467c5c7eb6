"""A user's values as data that opens with `weights_only=True`, and back as the same types.

A plain value is stored as it is, and any other as a tuple that begins with the name of its kind.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
import treetensor.torch as ttorch
from easydict import EasyDict

from ding_ext.algorithms.batches import treetensor
from ding_ext.errors import RunError
from ding_ext.training.outputs import Deferred

_PLAIN = (bool, int, float, str, type(None))
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, bytes, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, EasyDict)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def stored(value: Any, where: str) -> Any:
    """Return a copy of the value as data. `where` names it in an error."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in (torch.Tensor, torch.nn.Parameter):
        return ("tensor", value.detach().to("cpu", copy=True), value.is_cpu)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUMm":
        content = torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8))
        return ("array", content, (value.dtype.str, value.shape, kind is np.ndarray))
    if kind is deque or kind in _COLLECTIONS.values():
        items = [stored(item, f"{where}[{place}]") for place, item in enumerate(value)]
        return (kind.__name__, items, getattr(value, "maxlen", None))
    if kind is ttorch.Tensor:
        return ("treetensor", stored(value.json(), where), None)
    if isinstance(value, Deferred):
        return stored(dict(value), where)
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return ("defaultdict", stored(dict(value), where), value.default_factory.__name__)
    if kind in _MAPPINGS.values():
        pairs = [(stored(key, f"a key of {where}"), stored(item, f"{where}[{key!r}]")) for key, item in value.items()]
        versions = getattr(value, "_metadata", None) if kind is OrderedDict else None  # of a module's state_dict
        return (kind.__name__, pairs, stored(versions, where))
    raise RunError(
        f"A checkpoint cannot hold {where}, of type {kind.__name__}: it stores data, and no code. Use numbers, texts, "
        "tensors, arrays and Python's containers of them. Any other object belongs in a middleware whose state_dict "
        "gives such values."
    )


def restored(data: Any, device: torch.device) -> Any:
    """Return a new copy of what `stored` was given. Tensors that were on a GPU go to `device`."""
    if not isinstance(data, tuple):
        return data
    kind, content, detail = data
    if kind == "tensor":
        return content.to("cpu" if detail else device, copy=True)
    if kind == "array":
        dtype, shape, is_array = detail
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = content.numpy()
        return array if is_array else array[()]
    if kind == "treetensor":
        return treetensor(restored(content, device))
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[detail], restored(content, device))
    if kind in _MAPPINGS:
        mapping = _MAPPINGS[kind]({restored(key, device): restored(item, device) for key, item in content})
        if detail is not None:
            vars(mapping)["_metadata"] = restored(detail, device)
        return mapping
    items = [restored(item, device) for item in content]
    return deque(items, detail) if kind == "deque" else _COLLECTIONS[kind](items)
