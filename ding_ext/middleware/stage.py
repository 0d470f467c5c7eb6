"""The calls that the pipeline makes on a middleware."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

from ding_ext.algorithms.base import Algorithm
from ding_ext.config.plain import encode, flatten
from ding_ext.data.dataset.scaling import Scaler
from ding_ext.modules import within_module
from ding_ext.protocols import Config, Context
from ding_ext.settings import seed_of, settings_of

#: In the order in which they start and end a step. Checkpoints know them by these names.
KINDS = ("fetcher", "trainer", "collector", "evaluator", "checkpointer")
#: Settings that may differ between the nodes of a job.
_LOCAL = (
    "policy.cuda",
    "policy.multi_gpu",
    "policy.collect.",
    "policy.eval.",
    "policy.other.",
    "policy.learn.learner.",
)


class Stage:
    _kind: ClassVar[str]
    #: The policies that it was given, by module.
    _algorithms: Mapping[str, Algorithm] = {}

    def __init__(self, cfg: Config) -> None:
        self._cfg, self._settings = cfg, settings_of(cfg)

    def _fingerprint(self) -> dict[str, str]:
        """Return what the nodes of a job must agree on, and a resumed run with its checkpoint."""
        config = {name: self._cfg.get(name) or {} for name in ("policy", "modules")}
        flat = flatten(encode({"seed": seed_of(self._cfg), **config, "offline": dict(self._settings)}))
        return {name: repr(value) for name, value in flat.items() if not within_module(name).startswith(_LOCAL)}

    def _scalers(self) -> dict[str, Scaler]:
        """Return a fetcher's scaling for each module."""
        return {}

    def _adopt(self, module: str, scaler: Scaler) -> None:
        """Take the scaling that a module's weights were trained with."""

    def _draw_by(self, draw: Callable[[Context, Any], Any]) -> bool:
        """Let `draw` make this run's batches from a fetcher's feed. Say whether this is a fetcher with one feed."""
        return False

    def _describe(self) -> dict[str, Any]:
        """Return what a run's folder should say of its data."""
        return {}

    def _meet(self, modules: Collection[str]) -> None:
        """Before any middleware starts: hear which modules the others have policies for."""

    def _start(self, ctx: Context) -> None:
        """Before the first step."""

    def _step(self, ctx: Context) -> None:
        """At this middleware's place in the step."""

    def _after_step(self, ctx: Context, last: bool) -> None:
        """On learners, after all middleware of a step."""

    def _state(self) -> dict[str, Any]:
        """Return this learner's part of a checkpoint."""
        return {}

    def _restore(self, state: dict[str, Any]) -> None:
        """After `_start`. A learner that the checkpoint does not know is given the first learner's state."""

    def _finish(self) -> None:
        """After a clean last step."""

    def _close(self) -> None:
        """At any end, perhaps more than once. It must not wait for another node."""
