"""The calls that a pipeline makes on each of our middleware."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ding_ext.algorithms.base import Algorithm
from ding_ext.config.plain import encode, flatten
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.modules import within_module
from ding_ext.protocols import Config, Context, Sampler
from ding_ext.settings import seed_of, settings_of
from ding_ext.spec.processor import Processor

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
    kind: ClassVar[str]
    #: The policies that it was given, by module.
    algorithms: Mapping[str, Algorithm] = {}
    #: A fetcher's samplers, by module.
    samplers: Mapping[str, Sampler] = {}

    def __init__(self, cfg: Config) -> None:
        self._cfg = cfg
        self.settings = settings_of(cfg)

    def fingerprint(self) -> dict[str, str]:
        """Return what the nodes of a job must agree on, and a resumed run with its checkpoint."""
        config = {name: self._cfg.get(name) or {} for name in ("policy", "modules")}
        flat = flatten(encode({"seed": seed_of(self._cfg), **config, "offline": dict(self.settings)}))
        return {name: repr(value) for name, value in flat.items() if not within_module(name).startswith(_LOCAL)}

    def processors(self) -> dict[str, Processor]:
        """Return a fetcher's scaling for each module."""
        return {}

    def datasets(self, module: str) -> list[OfflineDataset | None]:
        """Return those that it gives a module's policy to learn from, with None for rows that cannot be seen."""
        return []

    def whole_datasets(self) -> dict[str, OfflineDataset]:
        """Return a fetcher's training rows, for each module that has them all in memory."""
        return {}

    def adopt(self, module: str, processor: Processor) -> None:
        """Take the scaling that a module's weights were trained with."""

    def describe(self) -> dict[str, Any]:
        """Return what a run's folder should say of its data."""
        return {}

    def before_start(self) -> None:
        """Once `stages` is known, and before fingerprints are compared."""

    def on_start(self, ctx: Context) -> None:
        """Before the first step."""

    def on_step(self, ctx: Context) -> None:
        """At this middleware's place in the step."""

    def after_step(self, ctx: Context, last: bool) -> None:
        """On learners, after all middleware of a step."""

    def saved_state(self) -> dict[str, Any]:
        """Return this learner's part of a checkpoint."""
        return {}

    def restore_state(self, state: dict[str, Any]) -> None:
        """After `on_start`. A learner that the checkpoint does not know is given the first learner's state."""

    def on_finish(self) -> None:
        """After a clean last step."""

    def close(self) -> None:
        """At any end, perhaps more than once. It must not wait for another node."""
