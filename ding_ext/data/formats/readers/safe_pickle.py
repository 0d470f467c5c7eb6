"""Reads pickles of arrays, tensors and plain containers, and refuses any that asks for more."""

from __future__ import annotations

import base64
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import lz4.frame
import numpy as np
import torch

from ding_ext.errors import DataError

#: What one of RLlib's packed columns may unpack to.
_MOST_PACKED_BYTES = 1 << 30
#: The start of every LZ4 frame, in base64.
PACKED = "BCJNG"


def unpickle(file: IO[bytes], trust: bool) -> Any:
    return pickle.load(file) if trust else _Restricted(file).load()


def unpack(text: str, trust: bool) -> Any:
    """RLlib's packed column: base64 of LZ4 of a pickle."""
    decompressor = lz4.frame.LZ4FrameDecompressor()
    packed = base64.b64decode(text)
    # LZ4 expands nothing more than 255 times, and the library allocates all of max_length at once.
    pickled = decompressor.decompress(packed, max_length=min(256 * len(packed), _MOST_PACKED_BYTES))
    if not decompressor.eof:
        raise DataError(f"A packed column is cut off, or unpacks to more than {_MOST_PACKED_BYTES:,} bytes.")
    return unpickle(io.BytesIO(pickled), trust)


def load_torch(file: IO[bytes], trust: bool) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=not trust)
    except pickle.UnpicklingError as error:
        _, found, rest = str(error).partition("GLOBAL ")
        raise _refusal(rest.split()[0] if found else "more than torch's safe loader allows") from None


def _refusal(wanted: str) -> DataError:
    return DataError(
        f"Its pickle asks for {wanted}, and only arrays, tensors and plain containers are read. "
        "If you trust the file to run code, pass trust_pickle=True (--trust-pickle)."
    )


class _Dtype:
    """A real dtype's pickled state can make numpy take bytes for pointers. This one accepts only a byte order."""

    def __init__(self, code: str, *_: Any) -> None:
        self.real = np.dtype(str(code))
        if self.real.kind not in "biufUSO":
            raise _refusal(f"the array type {code}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.real = self.real.newbyteorder(state[1])


class _Array(np.ndarray):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        version, shape, dtype, fortran, content = state
        if dtype.real.hasobject and len(content) != np.prod(shape, dtype=object):
            raise ValueError("an array of objects does not have as many as its shape says")
        super().__setstate__((version, shape, dtype.real, fortran, content))


class _Tree(dict[str, Any]):
    """Stands in for EasyDict, and for a treetensor and its storage, whose states hold their items."""

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.update(state[0] if isinstance(state, tuple) else state)


def _from_bytes(content: Any, dtype: _Dtype) -> np.ndarray:
    return np.frombuffer(content, dtype.real).view(_Array)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(0),
    "numpy.core.multiarray.scalar": lambda dtype, content: np.frombuffer(content, dtype.real)[0].item(),
    "numpy.core.numeric._frombuffer": lambda data, dtype, shape, order: _from_bytes(data, dtype).reshape(
        shape, order=order
    ),
    # torch's own function here calls pickle again, with no limits.
    "torch.storage._load_from_bytes": lambda content: load_torch(io.BytesIO(content), trust=False),
    "torch._utils._rebuild_tensor_v2": lambda *parts: torch._utils._rebuild_tensor(*parts[:4]),
    "torch._utils._rebuild_parameter": lambda values, *_: values,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda items=(), *_: list(items),
    "treevalue.tree.tree.constraint.__pyx_unpickle_EmptyConstraint": lambda *_: None,
    "builtins.bytes": lambda: b"",
    **{f"builtins.{kind.__name__}": kind for kind in (list, dict, tuple, set, frozenset)},
}
_TREES = ("easydict.EasyDict", "treetensor.torch.tensor.Tensor", "treevalue.tree.common.storage.TreeStorage")
#: Named only as arguments, or inside a treetensor's state.
_INERT = ("numpy.ndarray", "treevalue.tree.tree.constraint.EmptyConstraint")


class _Restricted(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        wanted = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        # Each answer is a new object, as a pickle can set attributes on whatever it is given.
        if wanted in _FUNCTIONS:
            return lambda *arguments: _FUNCTIONS[wanted](*arguments)
        if wanted in _TREES or wanted in _INERT:
            return type(name, (_Tree,), {})
        raise _refusal(f"{module}.{name}")
