"""Stands in for GPUs, with CPU memory that is marked as being on one. It changes torch, so use it in a fork.

It refuses what mixes devices, notes each place where the host would wait, and replays captured graphs as CUDA does:
the same kernels on the same memory, with the numbers that Python passed at capture. It says nothing of real kernels,
streams or NCCL.
"""

import contextlib
import sys
import threading
from collections import defaultdict
from itertools import count
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Tensor = torch.Tensor
#: `waits` lists the places of host syncs, `launches` counts kernels outside graphs, and `graphs` those captured.
host = SimpleNamespace(waits=[], launches=0, graphs=[], replays=0, free=1 << 34, can_capture=True, pinned=0)
#: `opened` holds the GPUs that were current where memory was pinned, and `streams` those that copied or captured.
vars(host).update(has_kernels=True, opened=set(), streams={"upload": set(), "capture": set()})
_own = threading.local()
_CPU = -1
#: Their indices may be on the host, which then waits for their copy.
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
#: Their result, or its size, is read back.
_READ_BACK = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "is_nonzero")


def _current():
    return getattr(_own, "gpu", 0)


def _gpu_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "gpu", _CPU) if tensor.layout == torch.strided else _CPU


def _mark(tensor, **marks):
    with torch._C.DisableTorchFunction():
        vars(tensor.untyped_storage()).update(marks)
    return tensor


def _number(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return _CPU if device.type != "cuda" else _current() if device.index is None else device.index


def _wait():
    if getattr(_own, "capturing", None) is not None:
        raise RuntimeError("operation not permitted when stream is capturing")
    frame = sys._getframe()
    while frame.f_back and "/ding" not in frame.f_code.co_filename:
        frame = frame.f_back
    host.waits.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")


@contextlib.contextmanager
def _setting(name, value):
    before = getattr(_own, name, 0 if name == "gpu" else None)
    setattr(_own, name, value)
    try:
        yield
    finally:
        setattr(_own, name, before)


def _moved(tensor, gpu, dtype=None, copy=False, non_blocking=False):
    crosses = _gpu_of(tensor) != gpu
    if crosses and _CPU in (gpu, _gpu_of(tensor)) and not (non_blocking and _is_pinned(tensor)):
        _wait()
    with _setting("making_on", gpu if crosses else None):
        return tensor.to(dtype=dtype or tensor.dtype, copy=copy or crosses)


def _is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


class _Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if args and isinstance(args[0], Tensor) and hasattr(self, f"on_{name}"):
            return getattr(self, f"on_{name}")(function, *args, **kwargs)
        if name == "_parse_to" or kwargs.get("device") is None:
            return function(*args, **kwargs)
        gpu, kwargs["device"] = _number(kwargs["device"]), "cpu"
        if name in ("tensor", "as_tensor"):
            return _moved(function(*args, **kwargs), gpu)
        with _setting("making_on", gpu):
            return function(*args, **kwargs)

    def on_to(self, _, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            return _moved(tensor, _gpu_of(args[0]), args[0].dtype, copy)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        return _moved(tensor, _gpu_of(tensor) if device is None else _number(device), dtype, copy, non_blocking)

    def on_cuda(self, _, tensor, device=None):
        return _moved(tensor, _current() if device is None else _number(device))

    def on_cpu(self, _, tensor):
        return _moved(tensor, _CPU)

    def on_pin_memory(self, _, tensor):
        if _gpu_of(tensor) != _CPU:
            raise RuntimeError("only dense CPU tensors can be pinned")
        host.pinned += 1
        host.opened.add(_current())
        return _mark(tensor.clone(), pinned=True)

    def on_record_stream(self, *_):
        pass

    def on_numpy(self, function, tensor, *args, **kwargs):
        if _gpu_of(tensor) != _CPU:
            raise TypeError("can't convert cuda device type tensor to numpy")
        return function(tensor, *args, **kwargs)

    on___array__ = on_numpy

    def on_tolist(self, function, tensor):
        if _gpu_of(tensor) != _CPU:
            _wait()
        return function(tensor)

    def on_new_tensor(self, _, tensor, data, dtype=None):
        return _moved(torch.tensor(data, dtype=dtype or tensor.dtype), _gpu_of(tensor))

    def on___deepcopy__(self, function, tensor, memo):
        return _mark(function(tensor, memo), gpu=_gpu_of(tensor))

    def on_one_hot(self, _, tensor, num_classes):
        """On the CPU it reads the values to check them."""
        return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor[..., None], 1)


class _Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name, making_on = kwargs or {}, operator.overloadpacket.__name__, getattr(_own, "making_on", None)
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        gpus = {_gpu_of(each) for each in given} - {_CPU}
        if gpus and making_on is None and operator.namespace != "c10d" and name != "set_":
            self._check(name, args, given, gpus)
        gpu = next(iter(gpus), _CPU) if making_on is None else making_on
        if name == "zeros" and torch._C._current_graph_task_id() != -1:
            gpu = _own.last  # autograd fills in an unused output's gradient from C++, which names no simulated device
        _own.last = gpu
        if gpu != _CPU and not host.has_kernels and name not in ("_to_copy", "copy_", "empty"):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for it.")
        graph = getattr(_own, "capturing", None)
        if graph is not None:
            graph.before(operator, given)
        result = operator(*args, **kwargs)
        old = {each.untyped_storage()._cdata for each in given if each.layout == torch.strided}
        made = [each for each in tree_leaves(result) if isinstance(each, Tensor) and each.layout == torch.strided]
        made = [each for each in made if each.untyped_storage()._cdata not in old and name != "set_"]
        for each in made:
            _mark(each, gpu=gpu)
        if gpu != _CPU and (made or operator._schema.is_mutable):
            if graph is None:
                host.launches += 1
            else:
                graph.kernels.append((operator, args, kwargs, result))
        return result

    def _check(self, name, args, given, gpus):
        on_host = [each for each in given if _gpu_of(each) == _CPU and each.numel()]  # an empty one loses its mark
        masked = name in _INDEXING and any(each is not None and each.dtype == torch.bool for each in args[1])
        if name == "copy_":
            if on_host and not (args[2:] == (True,) and _is_pinned(args[1])):
                _wait()
        elif name in _INDEXING and _gpu_of(args[0]) != _CPU and len(gpus) == 1:
            if masked or any(each.ndim for each in on_host):
                _wait()
        elif len(gpus) > 1 or any(each.ndim or name in ("stack", "cat", "_fused_adam_") for each in on_host):
            found = [(_gpu_of(each), list(each.shape)) for each in given]
            raise RuntimeError(f"Expected all tensors to be on the same device: {name} got {found}")
        elif name in _READ_BACK:
            _wait()


class _Graph:
    def __init__(self):
        self.kernels, self._saved = [], {}

    def before(self, operator, given):
        if operator.namespace == "c10d":
            raise RuntimeError("operation not permitted when stream is capturing")
        for storage in (each.untyped_storage() for each in given if _gpu_of(each) != _CPU):
            if storage._cdata not in self._saved:
                self._saved[storage._cdata] = storage, _bytes(storage).copy()

    @contextlib.contextmanager
    def capturing(self, stream, **_):
        """Kernels have to run here, to make their results. What they did is undone, as a capture runs nothing."""
        host.streams["capture"].add(stream.number)
        if not host.can_capture:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture\nSearch for it.")
        drawn = torch.get_rng_state()
        try:
            with _setting("capturing", self):
                yield
        finally:
            torch.set_rng_state(drawn)
            for storage, before in self._saved.values():
                _bytes(storage)[:] = before
        host.graphs.append(self)

    def replay(self):
        host.replays += 1
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for operator, args, kwargs, result in self.kernels:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(old, Tensor) and old is not new:
                        old.copy_(new)


def _bytes(storage):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


class _Stream:
    def __init__(self, *_, **__):
        pass

    def __getattr__(self, _):
        return lambda *_, **__: 0.0


class _PooledStream(_Stream):
    """torch hands out each priority's 32 streams in turn."""

    turns = defaultdict(count)

    def __init__(self, device=None, priority=0):
        self.number = priority, next(self.turns[priority]) % 32

    def record_event(self):
        host.streams["upload"].add(self.number)


def install(names=("first", "second")):
    """`names` are the UUIDs of the GPUs that this process sees."""
    real_device = Tensor.device
    Tensor.is_cuda = property(lambda tensor: _gpu_of(tensor) != _CPU)
    Tensor.is_cpu = property(lambda tensor: not tensor.is_cuda and real_device.__get__(tensor).type == "cpu")
    Tensor.device = property(
        lambda tensor: torch.device("cuda", _gpu_of(tensor)) if tensor.is_cuda else real_device.__get__(tensor)
    )
    vars(torch.cuda).update(
        is_available=lambda: True,
        init=lambda: None,
        device_count=lambda: len(names),
        current_device=_current,
        set_device=lambda device: setattr(_own, "gpu", _number(device)),
        device=lambda device: _setting("gpu", _number(device)),
        get_device_properties=lambda index: SimpleNamespace(uuid=names[index]),
        get_device_capability=lambda _: (8, 0),
        mem_get_info=lambda _: (host.free, host.free),
        default_generators=[torch.Generator() for _ in names],
        manual_seed=lambda _: None,
        manual_seed_all=lambda _: None,
        synchronize=lambda *_: _wait(),
        Stream=_PooledStream,
        Event=_Stream,
        current_stream=_Stream,
        stream=lambda _: contextlib.nullcontext(),
        CUDAGraph=_Graph,
        graph=_Graph.capturing,
        is_current_stream_capturing=lambda: False,
    )
    for check in ("_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check"):
        setattr(torch.optim.Optimizer, check, lambda _: None)
    run = threading.Thread.run

    def run_in_the_modes(thread):
        with _Calls(), _Kernels():
            run(thread)

    threading.Thread.run = run_in_the_modes
    _Calls().__enter__(), _Kernels().__enter__()
