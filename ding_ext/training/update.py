"""One update of a policy: on the right batch, in step with the other learners, and as fast as it can go."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ding_ext.algorithms.adapter import Generic, adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.engine import parameters_of
from ding_ext.algorithms.outputs import detached, finished
from ding_ext.algorithms.policy import DeclaredPolicy
from ding_ext.distributed.gradients import GradientAverager, buckets
from ding_ext.distributed.learners import Learners
from ding_ext.errors import warn
from ding_ext.models.ensemble import Ensemble
from ding_ext.patches import Patches, do_nothing
from ding_ext.settings import Settings
from ding_ext.training.outputs import Deferred
from ding_ext.training.speed.layers import patch_for_training
from ding_ext.training.speed.optimizers import fused_step, in_place_of_step
from ding_ext.training.speed.replay import ReplayEngine
from ding_ext.training.traversal import find, named_buffers, named_parameters


class Update:
    """Runs the algorithm's declared update, or else the policy's own `_forward_learn`."""

    def __init__(self, algorithm: Algorithm, settings: Settings, learners: Learners) -> None:
        self._adapter = adapter_of(algorithm)
        self._learners = learners
        self._patches = Patches()
        self._declared = self._adapter.declares_update()
        self._adapter.changes.start(chunked=bool(settings.action_chunk))
        policy = algorithm.policy
        #: Whether a batch may have columns that the policy's own update would pass over.
        self._checks_columns = not isinstance(algorithm, Generic) and not isinstance(policy, DeclaredPolicy)
        replayed = self._declared and settings.accelerate
        optimizers = list(find(policy, Optimizer).values())
        self._groups = {optimizer: group for group, optimizer in enumerate(optimizers)}
        self._averager: GradientAverager | None = None
        self._buffers: list[list[torch.Tensor]] = []
        if learners.count > 1:
            self._averager = GradientAverager(_groups(policy, optimizers), learners, after_backward=not replayed)
            self._buffers = buckets(named_buffers(policy).values())

        fused = {each: step for each in optimizers if settings.accelerate and (step := fused_step(each))}
        average = None if self._averager is None else self._average
        self._engine = ReplayEngine(algorithm, fused, average) if replayed else None
        before = self._average if self._engine is None else self._engine.before_step
        for optimizer in optimizers:
            stepping = partial(_step, partial(before, optimizer), fused.get(optimizer) or optimizer.step)
            self._patches.add(optimizer, "step", in_place_of_step(stepping))
        if hasattr(policy, "sync_gradients"):
            self._patches.add(policy, "sync_gradients", do_nothing)
        if settings.accelerate:
            patch_for_training(algorithm, settings.precision, replayed, self._patches)
        if self._engine is None:
            self._adapter.patch_stock_update(self._patches)
        else:
            self._patches.add(self._adapter, "engine", self._engine)

    def __call__(self, data: Any) -> Any:
        device = self._adapter.device
        on_device = _on_gpu(device) if device.type == "cuda" else nullcontext()
        casts = _fresh_casts() if torch.is_autocast_enabled(device.type) else nullcontext()
        with on_device, casts, self._patches, self._averager or nullcontext():
            output = self._learn(data)
            self._share_buffers()
        return output

    def use_ensemble(self, ensemble: Ensemble) -> None:
        self._patches.add(self._adapter, "ensemble", ensemble)

    def close(self) -> None:
        self._adapter.changes.stop()
        if self._averager is not None:
            self._averager.close()

    def _learn(self, data: Any) -> Any:
        adapter = self._adapter
        if self._engine is not None:
            outputs = self._engine.learn(adapter.inputs(data))
            return Deferred(outputs) if adapter.device.type == "cuda" else finished(outputs)
        unread = adapter.unread_by_stock_update(data) if self._checks_columns else set()
        if self._declared and (unread or adapter.wants_priorities):
            return finished(adapter.learn(adapter.batch(data), adapter.algorithm.update))
        if "weight" in unread:
            warn(
                f"{adapter.name} runs its own _forward_learn, so the weight column counts only where that uses it. "
                "DI-engine's updates weigh the critics' errors at most."
            )
        self._checks_columns &= self._declared  # one warning is enough
        return detached(self._stock_update(data))

    def _stock_update(self, data: Any) -> Any:
        adapter = self._adapter
        adapter.changes.notice()
        before = adapter.update_count
        outputs = adapter.stock_update(adapter.stock_batch(data))
        if adapter.changes.has_schedules and adapter.update_count == before:  # not every policy counts its updates
            adapter.count_update()
        adapter.changes.advance()
        return outputs

    def _average(self, optimizer: Optimizer, as_before: bool = False) -> None:
        if self._averager is not None:
            self._averager.before_step(self._groups[optimizer], as_before)

    def _share_buffers(self) -> None:
        """Running statistics follow each learner's own batch. All take the first's, as under torch's DDP."""
        for bucket in self._buffers:
            flat = torch.cat([buffer.reshape(-1) for buffer in bucket])
            self._learners.copy_first(flat)
            for buffer, values in zip(bucket, flat.split([buffer.numel() for buffer in bucket]), strict=True):
                buffer.copy_(values.view_as(buffer))


@contextmanager
def _on_gpu(device: torch.device) -> Iterator[None]:
    """cuDNN's default gradients of a convolution add in no fixed order, and resuming would not be exact."""
    found = torch.backends.cudnn.deterministic
    torch.backends.cudnn.deterministic = True
    try:
        with torch.cuda.device(device):
            yield
    finally:
        torch.backends.cudnn.deterministic = found


@contextmanager
def _fresh_casts() -> Iterator[None]:
    """Autocast keeps its cast of each weight until its block ends, which may be round the whole run."""
    found = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(found)
        torch.clear_autocast_cache()  # evaluation and play have cast the weights from before this update


def _step(before: Callable[[], None], step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before()
    return step(*args, **kwargs)


def _groups(policy: object, optimizers: list[Optimizer]) -> list[list[torch.Tensor]]:
    """Return each optimiser's parameters in the order of their names, then those that no optimiser owns."""
    ordered = list(named_parameters(policy).values())
    owned = [set(parameters_of(optimizer)) for optimizer in optimizers]
    unowned = [parameter for parameter in ordered if not any(parameter in each for each in owned)]
    return [*([parameter for parameter in ordered if parameter in each] for each in owned), unowned]
