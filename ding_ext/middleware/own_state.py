"""The user's part of a checkpoint: their middleware and samplers with a `state_dict`, and what `ctx.keep` holds."""

import inspect
from collections.abc import Collection, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch

from ding_ext.errors import OfflineError, RunError, describe, warn
from ding_ext.middleware.hooks import given_to_task, in_use, kept_names, task_is_running
from ding_ext.middleware.stage import Stage
from ding_ext.protocols import Context
from ding_ext.run.storable import restored, stored


class OwnState:
    """That of one process. Objects are known by the name of their class, and those of one class by their order."""

    def __init__(self, stages: Sequence[Stage], device: torch.device, skipped: Collection[str] = ()) -> None:
        self._device = device
        self._skipped = set(skipped)
        #: The kept names that have been tried, once a step has ended.
        self._checked: set[str] | None = None
        self._objects: dict[str, list[Any]] = {}
        for each in _stateful_objects(stages):
            self._objects.setdefault(_name_of(each), []).append(each)

    def state(self, ctx: Context) -> dict[str, Any]:
        objects = {
            name: [stored(each.state_dict(), f"{name}.state_dict()") for each in alike]
            for name, alike in self._objects.items()
        }
        names = sorted(kept_names(ctx) - self._skipped)
        return {"objects": objects, "kept": {name: stored(getattr(ctx, name), f"ctx.{name}") for name in names}}

    def check(self, ctx: Context) -> None:
        """Find what cannot be stored after the first step, or the step that first keeps it, and not at a late save."""
        if self._checked is None:
            self.state(ctx)
            self._checked = self._skipped | kept_names(ctx)
        for name in kept_names(ctx) - self._checked:
            stored(getattr(ctx, name), f"ctx.{name}")
            self._checked.add(name)

    def require_same_objects(self, state: dict[str, Any], is_own: bool) -> None:
        """A learner that is new to the run has another's state, and need not have all of that one's middleware."""
        saved = state.get("objects", {})
        for name, states in saved.items():
            count = len(self._objects.get(name, ()))
            if count != len(states) and (count or is_own):
                raise RunError(
                    f"Cannot resume with a change in the pipeline: the checkpoint holds the state of {len(states)} "
                    f"{name}, and there are {count} now. Use the same middleware and sampler as before, "
                    "or start anew with offline.init_from."
                )
        if new := [name for name in self._objects if name not in saved]:
            warn(f"The checkpoint holds no state for {', '.join(new)}, which starts afresh.")

    def restore(self, ctx: Context, state: dict[str, Any]) -> None:
        for name, states in state.get("objects", {}).items():
            for each, saved in zip(self._objects.get(name, ()), states, strict=False):
                try:
                    each.load_state_dict(restored(saved, self._device))
                except OfflineError:
                    raise
                except Exception as error:
                    raise RunError(f"{name}.load_state_dict failed on the saved state: {describe(error)}") from error
        for name, saved in state.get("kept", {}).items():
            setattr(ctx, name, restored(saved, self._device))


def warn_of_unsaved_state(node: str) -> None:
    """For a node that is no learner. It does not step with them, so no state of its own belongs to a checkpoint."""
    if names := ", ".join(dict.fromkeys(map(_name_of, _stateful_objects([])))):
        warn(f"Checkpoints hold the learners' middleware alone, so on {node} {names} starts afresh.")


def _name_of(value: Any) -> str:
    return value.__name__ if isinstance(value, FunctionType) else type(value).__name__


def _stateful_objects(stages: Sequence[Stage]) -> list[Any]:
    found = [sampler for stage in stages for sampler in stage.samplers.values()]
    policies = {id(algorithm.policy) for stage in stages for algorithm in stage.algorithms.values()}
    if task_is_running():
        found += given_to_task()
        found += map(_owner, in_use(_is_inner_middleware))
    return list({id(each): each for each in found if _has_state(each) and id(each) not in policies}.values())


def _is_inner_middleware(value: Any) -> bool:
    """Inside a user's function or object, a network is more likely the policy's than a middleware."""
    return callable(value) and _has_state(_owner(value)) and not isinstance(_owner(value), torch.nn.Module)


def _owner(value: Any) -> Any:
    return value.__self__ if isinstance(value, MethodType) else value


def _has_state(value: Any) -> bool:
    save, load = (inspect.getattr_static(value, name, None) for name in ("state_dict", "load_state_dict"))
    if save is None or load is None or isinstance(value, type):
        return False
    if isinstance(value, FunctionType):  # a wrapper has copies of the attributes of what it wraps
        return not hasattr(getattr(value, "__wrapped__", None), "state_dict")
    # Ours have `saved_state`. A user's subclass may add state of its own.
    return not (isinstance(value, Stage) and save.__module__.startswith("ding_ext."))
