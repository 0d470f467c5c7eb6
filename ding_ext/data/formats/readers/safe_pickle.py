"""Reads pickles of arrays, tensors and plain containers, and refuses any that asks for more."""

import base64
import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import lz4.frame
import numpy as np
import torch

from ding_ext import limits
from ding_ext.errors import DataError

#: The start of every LZ4 frame, in base64.
PACKED = "BCJNG"


def unpickle(file: IO[bytes], trust: bool, size: int) -> Any:
    """`size` is the pickle's, in bytes."""
    return _Trusting(file).load() if trust else _bounded(_Restricted(file, size).load(), size)


def unpack(text: str, trust: bool) -> Any:
    """RLlib's packed column: base64 of LZ4 of a pickle."""
    decompressor = lz4.frame.LZ4FrameDecompressor()
    packed = base64.b64decode(text)
    # LZ4 expands nothing more than 255 times, and the library allocates all of max_length at once.
    pickled = decompressor.decompress(packed, max_length=min(256 * len(packed), limits.BYTES.value + 1))
    limits.BYTES.check(len(pickled), "A packed column unpacks to more than {} bytes.")
    if not decompressor.eof:
        raise DataError("A packed column is cut off.")
    return unpickle(io.BytesIO(pickled), trust, len(pickled))


def load_torch(file: IO[bytes], trust: bool, size: int) -> Any:
    try:
        return _bounded(torch.load(file, map_location="cpu", weights_only=not trust), size)
    except pickle.UnpicklingError as error:
        _, found, rest = str(error).partition("GLOBAL ")
        raise _refusal(rest.split()[0] if found else "more than torch's safe loader allows") from None


def _bounded(content: Any, size: int) -> Any:
    """A pickle may use one value in any number of places, and a tensor may repeat one number."""
    known: dict[int, tuple[int, int]] = {}
    deepest = limits.DEPTH.value + 4  # an observation's parts start below an episode and its steps

    def weigh(value: Any, depth: int) -> tuple[int, int]:
        if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
            return 1, value.nbytes
        if not isinstance(value, dict | list | tuple | np.ndarray):
            return 1, len(value) if isinstance(value, str | bytes) else 8
        if id(value) not in known:
            if depth > deepest:
                limits.check_depth(depth, "Its values nest")
            children = value.values() if isinstance(value, dict) else value.flat if hasattr(value, "flat") else value
            parts = [weigh(child, depth + 1) for child in children]
            known[id(value)] = 1 + sum(part[0] for part in parts), sum(part[1] for part in parts)
        return known[id(value)]

    values, declared = weigh(content, 0)
    limits.OBJECTS.check(values, "It has over {} values, as they share their parts.", 20 * size)
    limits.check_declared(declared, size)
    return content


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


class Stub(dict[str, Any]):
    """Stands in for another library's object, of which only the attributes are read."""

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})


def _key(key: Any) -> Any:
    """Hashing a tuple walks all of it, with no limit on depth or size."""
    if isinstance(key, tuple) and any(isinstance(part, tuple) for part in key):
        raise DataError("Its pickle has nested tuples as keys.")
    return key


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
    "torch.storage._load_from_bytes": lambda content: load_torch(io.BytesIO(content), False, len(content)),
    "torch._utils._rebuild_tensor_v2": lambda *parts: torch._utils._rebuild_tensor(*parts[:4]),
    "torch._utils._rebuild_parameter": lambda values, *_: values,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "collections.OrderedDict": lambda items=(): OrderedDict((_key(key), value) for key, value in items),
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda items=(), *_: list(items),
    "treevalue.tree.tree.constraint.__pyx_unpickle_EmptyConstraint": lambda *_: None,
    "builtins.bytes": lambda: b"",
    "builtins.dict": lambda items=(): {_key(key): value for key, value in getattr(items, "items", lambda: items)()},
    "builtins.tuple": tuple,
    **{f"builtins.{name}": list for name in ("list", "set", "frozenset")},
}
_TREES = ("easydict.EasyDict", "treetensor.torch.tensor.Tensor", "treevalue.tree.common.storage.TreeStorage")
#: Named only as arguments, or inside a treetensor's state.
_INERT = ("numpy.ndarray", "treevalue.tree.tree.constraint.EmptyConstraint")


#: Modules whose objects are read as stubs, also from a trusted file, so that their library need not be installed.
_STUBBED = re.compile(
    r"(stable_baselines3\..*[bB]uffer|imitation\.data\.types|gym(nasium)?\.(spaces|utils)|numpy\.random).*"
)
#: The named tuples that users' own replay buffers hold, whose class is in a script that we do not have.
_ROWS = re.compile(r".*\.(transition|experience)", re.IGNORECASE)


def _row_class(name: str) -> type:
    return type(name, (tuple,), {"__new__": lambda cls, *parts: tuple(parts)})


class _Trusting(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if _STUBBED.fullmatch(wanted := f"{module}.{name}"):
            return type(name, (Stub,), {})
        try:
            return super().find_class(module.replace("numpy._core", "numpy.core"), name)  # as numpy 2 wrote it
        except (ImportError, AttributeError, ValueError):
            if _ROWS.fullmatch(wanted):
                return _row_class(name)
            raise DataError(f"Its pickle asks for {wanted}, which cannot be imported here.") from None


class _Restricted(pickle._Unpickler):
    """Python's own unpickler. The one in C allocates whatever a damaged file asks for, and hashes any key."""

    dispatch = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def __init__(self, file: IO[bytes], size: int) -> None:
        super().__init__(file)
        self._size = size

    def find_class(self, module: str, name: str) -> Any:
        wanted = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        # Each answer is a new object, as a pickle can set attributes on whatever it is given.
        if wanted in _FUNCTIONS:
            return lambda *arguments: _FUNCTIONS[wanted](*arguments)
        if wanted in _TREES or wanted in _INERT:
            return type(name, (_Tree,), {})
        if _STUBBED.fullmatch(wanted) or wanted == "torch.device":
            return type(name, (Stub,), {})
        if _ROWS.fullmatch(wanted):
            return _row_class(name)
        raise _refusal(f"{module}.{name}")

    def _bytearray(self: Any) -> None:
        self.append(bytearray(self.read(min(int.from_bytes(self.read(8), "little"), self._size))))

    def _item(self: Any) -> None:
        _key(self.stack[-2])
        pickle._Unpickler.dispatch[pickle.SETITEM[0]](self)

    def _items(self: Any) -> None:
        items = self.pop_mark()
        self.stack[-1].update(zip(map(_key, items[::2]), items[1::2], strict=True))

    def _members(self: Any) -> None:
        self.stack = list(map(_key, self.stack))
        pickle._Unpickler.dispatch[pickle.ADDITEMS[0]](self)

    def _frozen(self: Any) -> None:
        items = self.pop_mark()
        self.append(frozenset(map(_key, items)))

    def _whole_dict(self: Any) -> None:
        items = self.pop_mark()
        self.append(dict(zip(map(_key, items[::2]), items[1::2], strict=True)))

    dispatch.update({pickle.BYTEARRAY8[0]: _bytearray, pickle.SETITEM[0]: _item, pickle.SETITEMS[0]: _items})
    dispatch.update({pickle.ADDITEMS[0]: _members, pickle.FROZENSET[0]: _frozen, pickle.DICT[0]: _whole_dict})
