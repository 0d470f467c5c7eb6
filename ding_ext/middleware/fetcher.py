"""Serves batches, from memory or from a stream."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch

from ding_ext.configure.made import act_in_logs_units
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.sources.base import Learner, Source
from ding_ext.data.sources.dataset import DatasetSource, IndexedSource
from ding_ext.data.sources.file_stream import FileStream
from ding_ext.data.sources.iterables import SharedPasses
from ding_ext.data.sources.iterator import IteratorSource
from ding_ext.data.sources.mix import MixSource, source_for
from ding_ext.data.sources.sampling import Sampling
from ding_ext.data.sources.training_data import Minibatches, TrainingData
from ding_ext.distributed.feeding import Fetchers
from ding_ext.errors import DataError, RunError, SettingError
from ding_ext.middleware.pipeline import Middleware
from ding_ext.modules import SOLE, blamed, by_module, config_for, prefixed, require_known
from ding_ext.protocols import Config, Context, MapStyleDataset, Sampler
from ding_ext.settings import lookup, settings_of
from ding_ext.spec.processor import Processor
from ding_ext.training.batches import Loader, request_of
from ding_ext.training.devices import device_for
from ding_ext.training.randomness import seeded

InMemory = MapStyleDataset | TrainingData | Minibatches
#: Also anything with Ray Data's `iter_batches`.
Streamed = Iterable[Any] | TrainingData
#: Called outside a task, middleware share only `ctx`. A fetcher leaves itself there under this name, for the trainer.
BY_HAND = "ding_ext_fetcher"


class Fetcher(Middleware):
    kind = "fetcher"
    #: Whether it iterates over a user's own object, or indexes it.
    _iterates: ClassVar[bool]

    def __init__(self, cfg: Config, data: Any, sampler: Any = None) -> None:
        self.loaders: dict[str, Loader] = {}
        for module, each in by_module(data, "data").items():
            with blamed(module):
                self.loaders[module] = self._loader(config_for(cfg, module), each)
        self.samplers = {} if sampler is None else by_module(sampler, "sampler")
        require_known(self.samplers, self.loaders, "a sampler", "data")
        self._samplings = {module: self._sampling(module) for module in self.samplers}
        #: The output in this step whose priorities the samplers have had.
        self._reported: Any = None
        #: Set by a collector, to make each batch in place of the loader.
        self.draw: Callable[[Context, Loader], Any] | None = None
        self._fetchers: Fetchers | None = None
        has_ray_options = any(part.request.settings.iter_batches_kwargs for part in self._parts)
        if has_ray_options and not any(part.is_ray for part in self._parts):
            raise SettingError("offline.iter_batches_kwargs is for Ray Data, and this source has no iter_batches.")
        super().__init__(cfg)
        self._tell_policy()

    def _tell_policy(self) -> None:
        """Again at the first step, by which the processor may have been fitted on a sample, or restored."""
        if SOLE in self.loaders and self._sources[SOLE].scaling.is_fitted:
            act_in_logs_units(self._cfg, self.processors()[SOLE])

    def _loader(self, cfg: Config, data: Any) -> Loader:
        if settings_of(cfg).mix is not None:
            return Loader(cfg, MixSource(request_of(cfg), data))
        if type(data) in (list, tuple) and data and isinstance(data[0], OfflineDataset | FileStream):
            raise SettingError(
                "Say what share of a batch each source has, such as offline.mix=[0.5, 0.5]. "
                "Or make one of them: OfflineDataset.join."
            )
        if isinstance(data, FileStream) and not self._iterates:
            raise DataError("A FileStream is not in memory. Pass it to OfflineStreamFetcher.")
        if self._iterates and cfg.get("modules") and "policy" not in cfg:  # until before_start makes one for each
            cfg = config_for(cfg, min(cfg["modules"]))
        return Loader(cfg, source_for(request_of(cfg), data, self._iterates))

    def _sampling(self, module: str) -> Sampling:
        source = self._sources[module]
        if not isinstance(source, IndexedSource):
            raise SettingError(
                "A sampler chooses rows by their index, so it needs one OfflineDataset or map-style dataset, and "
                "no offline.mix or TrainingData. OfflineDataset.join makes one dataset of several."
            )
        return source.use_sampler(self.samplers[module])

    @property
    def _sources(self) -> dict[str, Source]:
        return {module: loader.source for module, loader in self.loaders.items()}

    @property
    def _parts(self) -> list[Source]:
        return [part for source in self._sources.values() for part in source.parts or [source]]

    def processors(self) -> dict[str, Processor]:
        return {module: source.scaling.processor for module, source in self._sources.items()}

    def datasets(self, module: str) -> list[OfflineDataset | None]:
        source = self._sources.get(module)
        parts = [] if source is None else [*(source.parts or [source]), *([None] if self.draw else [])]
        return [part.logged if isinstance(part, DatasetSource) else None for part in parts]

    def whole_datasets(self) -> dict[str, OfflineDataset]:
        return {module: source.dataset for module, source in self._sources.items() if source.dataset is not None}

    def adopt(self, module: str, processor: Processor) -> None:
        with blamed(module):
            self._sources[module].scaling.adopt(processor)

    def fingerprint(self) -> dict[str, str]:
        found = (prefixed(module, source.fingerprint()) for module, source in self._sources.items())
        own = {f"training_data.{name}": value for each in found for name, value in each.items()}
        return {**own, **super().fingerprint()}

    def describe(self) -> dict[str, Any]:
        return {"training": {module: source.describe() for module, source in self._sources.items()}}

    def on_start(self, ctx: Context) -> None:
        job, peers = self._pipeline.job, self._pipeline.learners
        self._is_first_step = True
        if not self._pipeline.in_task:
            if any(hasattr(sampler, "update") for sampler in self.samplers.values()):
                raise RunError("A sampler gets its priorities at the end of a step. Pass its fetcher to task.use.")
            vars(ctx)[BY_HAND] = self
        if self.draw is not None and not any(stage.kind == "collector" for stage in self._pipeline.stages):
            raise RunError("This fetcher has served an OnlineCollector. To train without it, build another.")
        self._fetchers = Fetchers(job, self._parts) if job is not None and job.roster.fetchers else None
        for module, source in self._sources.items():
            wants_cuda = bool(lookup(config_for(self._cfg, module), "policy.cuda")) and not self._pipeline.serves
            learner = Learner(
                rank=peers.rank,
                count=peers.count if job is None else len(job.roster.learners),
                peers=peers,
                fetchers=self._fetchers,
                device=device_for(wants_cuda, job, peers),
                seeded=partial(seeded, device=torch.device("cpu")),
                heartbeat=self._pipeline.advance,
            )
            source.start(learner)
        if any(source.ended for source in self._sources.values()):
            raise RunError("The data ended in the last task.run, so there is nothing to train on. Ask for more epochs.")

    def on_step(self, ctx: Context) -> None:
        if self._pipeline.serves:
            assert self._fetchers is not None
            self._fetchers.serve()
            return self._pipeline.finish()
        if self._samplings:
            self._report_priorities(ctx)  # a step may fetch and train several times
        try:
            if (loader := self.loaders.get(SOLE)) is not None:
                ctx.train_data = loader.next() if self.draw is None else self.draw(ctx, loader)
                source = loader.source
                ctx.train_epoch = source.epoch
                ctx.trained_env_step = source.drawn
                ended = source.ended
            else:
                ended = self._step_modules(ctx)
        except BaseException:
            self.close()  # a caller that goes on gets a fresh start from the same position
            raise
        ctx.keep("train_epoch")
        if self._is_first_step:
            self._is_first_step = False
            self._tell_policy()
        if ended:
            self._pipeline.end_with_this_step(ctx)

    def _step_modules(self, ctx: Context) -> bool:
        batches = {}
        for module, loader in self.loaders.items():
            with blamed(module):
                batches[module] = loader.next()
        sources = self._sources.values()
        ctx.train_data = batches
        ctx.train_epoch = min(source.epoch for source in sources)
        ctx.trained_env_step = sum(source.drawn for source in sources)
        return any(source.ended for source in sources)

    def after_step(self, ctx: Context, last: bool) -> None:
        if self._samplings:
            self._report_priorities(ctx)
            self._reported = None

    def _report_priorities(self, ctx: Context) -> None:
        """Hand the samplers those of the last batch, if any trainer has made an update since."""
        output = ctx.train_output
        if output is None or output is self._reported:
            return
        self._reported = output
        for module, sampling in self._samplings.items():
            with blamed(module):
                name = "priority" if module == SOLE else f"{module}/priority"
                priority = output.get(name) if isinstance(output, Mapping) else None
                sampling.report(priority, self._pipeline.learners, has_more_rows=self.draw is not None)

    def saved_state(self) -> dict[str, Any]:
        return {module: source.state() for module, source in self._sources.items()}

    def restore_state(self, state: dict[str, Any]) -> None:
        for module, source in self._sources.items():
            if len(state[module].get("sources", ())) != len(source.parts):
                raise RunError("Cannot resume with a change in the number of sources. Start anew, with init_from.")
            source.restore(state[module])
            if source.ended:
                self._pipeline.stay_idle("has come to the end of its data. Ask for more epochs")

    def on_finish(self) -> None:
        if self._fetchers is not None and not self._pipeline.serves:
            self._fetchers.release()

    def close(self) -> None:
        for loader in self.loaders.values():
            loader.close()
        if self._fetchers is not None:
            self._fetchers.close()


class OfflineMemoryDataFetcher(Fetcher):
    """Draws batches from an `OfflineDataset`, any map-style dataset, `TrainingData` or its minibatches.

    Writes `ctx.train_data`: a treetensor, or a list of tensors for tuple rows and for Decision Transformer. Given a
    mapping from module id to dataset, it writes a dict of those. Writes `ctx.train_epoch`, the epoch of the step's
    first row, and `ctx.trained_env_step`, the rows drawn so far by all learners.

    With `offline.mix` it takes a list of sources, and each has its share of every batch.

    A batch's `index` holds its rows' numbers in the dataset. A `sampler`, or a mapping from module id to sampler,
    chooses the rows in place of the shuffled epochs. One with `update` is given `ctx.train_output["priority"]`.
    """

    _iterates = False

    def __init__(
        self,
        cfg: Config,
        dataset: InMemory | Sequence[InMemory] | Mapping[str, InMemory],
        *,
        sampler: Sampler | Mapping[str, Sampler] | None = None,
    ) -> None:
        super().__init__(cfg, dataset, sampler)


class OfflineStreamFetcher(Fetcher):
    """Draws batches from a `FileStream`, from anything that yields batches, or from `TrainingData` of iterators.

    It writes what `OfflineMemoryDataFetcher` does. A stream with a number of epochs ends the job with its last rows.
    """

    _iterates = True

    def __init__(self, cfg: Config, stream: Streamed | Mapping[str, Streamed]) -> None:
        super().__init__(cfg, stream)

    def before_start(self) -> None:
        """One source of batches for several policies holds the columns of each."""
        with_policies = {module for stage in self._pipeline.stages for module in stage.algorithms}
        modules = sorted(with_policies or self._cfg.get("modules") or ())
        sole = self._sources.get(SOLE)
        if isinstance(sole, IteratorSource) and modules and SOLE not in modules:
            shared = SharedPasses(modules)
            self.loaders = {}
            for module in modules:
                cfg = config_for(self._cfg, module)
                self.loaders[module] = Loader(cfg, IteratorSource(request_of(cfg), sole.data, module, shared))
