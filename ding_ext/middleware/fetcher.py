"""Serves batches, from memory or from a stream."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from ding.framework import task
from ding.framework.task import Role

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import Processor
from ding_ext.data.sampling.iterated import SharedPasses, is_iterated
from ding_ext.data.sampling.training_data import Minibatches, TrainingData
from ding_ext.data.stream.files import FileStream
from ding_ext.distributed.feeding import release_fetchers, serve_chunks
from ding_ext.errors import DataError, RunError, SettingError
from ding_ext.feeds.base import Feed, RankInfo
from ding_ext.feeds.dataset import DatasetFeed
from ding_ext.feeds.iterator import IteratorFeed
from ding_ext.feeds.mix import MixFeed
from ding_ext.feeds.shard import ShardFeed
from ding_ext.feeds.stream import StreamFeed
from ding_ext.middleware.base import Middleware
from ding_ext.modules import SOLE, blamed, by_module, config_for, prefixed
from ding_ext.protocols import Config, Context, MapStyleDataset
from ding_ext.settings import settings_of

InMemory = MapStyleDataset | TrainingData | Minibatches
#: Also anything with Ray Data's `iter_batches`.
Streamed = Iterable[Any] | TrainingData


class _Fetcher(Middleware):
    _role, kind = Role.FETCHER, "fetcher"

    def __init__(self, cfg: Config, data: Any) -> None:
        self._feeds: dict[str, Feed] = {}
        for module, each in by_module(data, "data").items():
            with blamed(module):
                self._feeds[module] = self._mixed_feed(config_for(cfg, module), each)
        self._sole = self._feeds.get(SOLE)
        self._draw: Callable[[Context, Feed], Any] | None = None
        asks = any(feed._settings.iter_batches_kwargs for feed in self._feeds.values())
        if asks and not any(feed.is_ray for feed in self._feeds.values()):
            raise SettingError("offline.iter_batches_kwargs is for Ray Data, and this source has no iter_batches.")
        super().__init__(cfg)

    def _feed(self, cfg: Config, data: Any) -> Feed:
        raise NotImplementedError

    def _mixed_feed(self, cfg: Config, data: Any) -> Feed:
        if settings_of(cfg).mix is not None:
            return MixFeed(cfg, data, _feed_of)
        if type(data) in (list, tuple) and data and isinstance(data[0], OfflineDataset | FileStream):
            raise SettingError(
                "Say what share of a batch each source has, such as offline.mix=[0.5, 0.5]. "
                "Or make one of them: OfflineDataset.join."
            )
        return self._feed(cfg, data)

    @property
    def _parts(self) -> list[Feed]:
        return [part for feed in self._feeds.values() for part in feed.parts]

    def draw_by(self, draw: Callable[[Context, Feed], Any]) -> bool:
        self._draw = draw
        return self._sole is not None

    def processors(self) -> dict[str, Any]:
        return {module: feed.processor for module, feed in self._feeds.items()}

    def adopt(self, module: str, processor: Processor) -> None:
        with blamed(module):
            self._feeds[module].adopt(processor)

    def fingerprint(self) -> dict[str, str]:
        found = (prefixed(module, feed.fingerprint()) for module, feed in self._feeds.items())
        return {**{f"training_data.{k}": v for each in found for k, v in each.items()}, **super().fingerprint()}

    def describe(self) -> dict[str, Any]:
        return {"training": {module: feed.describe() for module, feed in self._feeds.items()}}

    def on_start(self, ctx: Context) -> None:
        job = self._pipeline.job
        self._serves = job is not None and not job.is_learner
        if self._draw is not None and not any(stage.kind == "collector" for stage in self._pipeline.stages):
            raise RunError("This fetcher has served an OnlineCollector. To train without it, build another.")
        for feed in self._feeds.values():
            feed.start(RankInfo(job, self._pipeline.learners, self._parts.index(feed.parts[0])))
        if any(feed.ended for feed in self._feeds.values()):
            raise RunError("The data ended in the last task.run, so there is nothing to train on. Ask for more epochs.")

    def on_step(self, ctx: Context) -> None:
        if self._serves:
            return self._serve()
        try:
            if (feed := self._sole) is not None:
                ctx.train_data = feed.next() if self._draw is None else self._draw(ctx, feed)
                ctx.train_epoch, ctx.trained_env_step, ended = feed.epoch, feed.drawn, feed.ended
            else:
                ended = self._step_all(ctx)
        except BaseException:
            self.close()  # a caller that goes on gets a fresh start from the same position
            raise
        ctx.keep("train_epoch")
        if ended:
            self._pipeline.end_with_this_step(ctx)

    def _step_all(self, ctx: Context) -> bool:
        batches, feeds = {}, self._feeds.values()
        for module, feed in self._feeds.items():
            with blamed(module):
                batches[module] = feed.next()
        ctx.train_data = batches
        ctx.train_epoch, ctx.trained_env_step = min(feed.epoch for feed in feeds), sum(feed.drawn for feed in feeds)
        return any(feed.ended for feed in feeds)

    def _serve(self) -> None:
        assert self._pipeline.job is not None
        serve_chunks(self._pipeline.job, [feed.gather for feed in self._parts])
        task.finish = True
        self._pipeline.finish()

    def saved_state(self) -> dict[str, Any]:
        return {module: feed.state() for module, feed in self._feeds.items()}

    def restore_state(self, state: dict[str, Any]) -> None:
        for module, feed in self._feeds.items():
            if len(state[module].get("sources", ())) != len(feed.parts) * isinstance(feed, MixFeed):
                raise RunError("Cannot resume with a change in the number of sources. Start anew, with init_from.")
            feed.restore(state[module])
            if feed.ended:
                self._pipeline.stay_idle("has come to the end of its data. Ask for more epochs")

    def on_finish(self) -> None:
        job = self._pipeline.job
        if job is not None and job.is_learner and job.roster.fetchers:
            release_fetchers(job, [feed.remote for feed in self._parts])

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.close()


class OfflineMemoryDataFetcher(_Fetcher):
    """Draws batches from an `OfflineDataset`, any map-style dataset, `TrainingData` or its minibatches.

    Writes `ctx.train_data`: a treetensor, or a list of tensors for tuple rows and for Decision Transformer. Given a
    mapping from module id to dataset, it writes a dict of those. Writes `ctx.train_epoch`, the epoch of the step's
    first row, and `ctx.trained_env_step`, the rows drawn so far by all learners.

    With `offline.mix` it takes a list of sources, and each has its share of every batch.
    """

    def __init__(self, cfg: Config, dataset: InMemory | Sequence[InMemory] | Mapping[str, InMemory]) -> None:
        super().__init__(cfg, dataset)

    def _feed(self, cfg: Config, data: Any) -> Feed:
        if isinstance(data, FileStream):
            raise DataError("A FileStream is not in memory. Pass it to OfflineStreamFetcher.")
        return ShardFeed(cfg, data) if isinstance(data, TrainingData | Minibatches) else DatasetFeed(cfg, data)


class OfflineStreamFetcher(_Fetcher):
    """Draws batches from a `FileStream`, from anything that yields batches, or from `TrainingData` of iterators.

    It writes what `OfflineMemoryDataFetcher` does. A stream with a number of epochs ends the job with its last rows.
    """

    def __init__(self, cfg: Config, stream: Streamed | Mapping[str, Streamed]) -> None:
        super().__init__(cfg, stream)

    def on_modules(self, modules: Collection[str]) -> None:
        """One source of batches for several policies holds the columns of each."""
        modules = modules or sorted(self._cfg.get("modules") or ())
        if isinstance(sole := self._sole, IteratorFeed) and modules and SOLE not in modules:
            shared = SharedPasses(modules)
            self._feeds = {
                each: IteratorFeed(config_for(self._cfg, each), sole.source, each, shared) for each in modules
            }
            self._sole = None

    def _feed(self, cfg: Config, data: Any) -> Feed:
        if isinstance(data, Minibatches):
            return ShardFeed(cfg, data)
        if isinstance(data, FileStream):
            return StreamFeed(cfg, data)
        modules = cfg.get("modules") or ()  # a job of several modules need not have a policy of its own
        return IteratorFeed(config_for(cfg, min(modules)) if modules and "policy" not in cfg else cfg, data)


def _feed_of(cfg: Config, source: Any) -> Feed:
    """A mix may have sources of both kinds."""
    if isinstance(source, FileStream):
        return StreamFeed(cfg, source)
    if isinstance(source, Minibatches) or (isinstance(source, TrainingData) and source.iterators is None):
        return ShardFeed(cfg, source)
    iterated = isinstance(source, TrainingData) or is_iterated(source)
    return IteratorFeed(cfg, source) if iterated else DatasetFeed(cfg, source)
