"""Takes steps in an environment, and gives the fetcher a replay buffer of them."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
from ding.framework import task
from ding.framework.task import Role

from ding_ext.algorithms.acting import actor_of
from ding_ext.algorithms.adapter import adapter_of, builder_of
from ding_ext.algorithms.registry import algorithm_of
from ding_ext.data.dataset.scaling import Processor
from ding_ext.errors import RunError, SettingError, warn
from ding_ext.feeds.base import Feed
from ding_ext.middleware.base import Middleware
from ding_ext.modules import SOLE, by_module
from ding_ext.online.batches import OnlineBatches
from ding_ext.online.collectors import Collectors, from_wire, release, serve, to_wire
from ding_ext.online.player import Player
from ding_ext.online.store import Store
from ding_ext.online.supply import OwnPlay, Supply
from ding_ext.protocols import Config, Context, PolicyLike
from ding_ext.run import layout
from ding_ext.settings import Settings, lookup, settings_of
from ding_ext.training.devices import move_to_own_gpu

#: A run that has gone online keeps these.
_BINDING = ("online_after", "online_updates")


class OnlineCollector(Middleware):
    """Plays the policy with exploration once it has had `offline.online_after` updates, and mixes those steps into
    the fetcher's batches. It stores them in the run's folder, and ends the run after `offline.online_steps`.

    `env` is a Gymnasium or DI-engine environment, a function that makes one, a Gymnasium id or `module:function`.

    Reads `ctx.train_iter`. Writes `ctx.env_step` and `ctx.env_episode`, the steps and the finished episodes so far.
    """

    _role, kind = Role.COLLECTOR, "collector"

    def __init__(self, cfg: Config, policy: PolicyLike, env: Any) -> None:
        if SOLE not in by_module(policy, "policy"):
            raise SettingError("OnlineCollector plays one policy, and not a mapping of them.")
        if not lookup(cfg, "exp_name"):
            raise SettingError("Set cfg.exp_name to the folder for the run. The steps are stored there.")
        self._algorithm = algorithm = algorithm_of(policy)
        builder_of(type(algorithm)).require_online(
            algorithm.cfg, lookup(cfg, "policy.type", default=adapter_of(algorithm).name)
        )
        actor_of(algorithm)
        self._env = next((each for each in (env, settings_of(cfg).online_env) if each is not None), None)
        if not isinstance(self._env, str) and not callable(self._env) and not hasattr(self._env, "step"):
            raise SettingError(f"env must be an environment, its id or a function that makes one, not {env!r:.40}.")
        self._folder, self._batches = Path(cfg["exp_name"]).expanduser() / layout.ONLINE, OnlineBatches(cfg)
        self._store: Store | None = None
        self._supply: Supply | None = None
        self._player: Player | None = None
        #: The updates before the first online one, once that has come.
        self._began: int | None = None
        #: The steps that the learner has taken, and the episodes that they finish.
        self._steps = self._episodes = 0
        self._updates = 0
        #: The return so far of each unfinished episode.
        self._returns: dict[int, float] = {}
        self._has_stored = self._is_open = self._shares_batches = self._is_warming_up = False
        super().__init__(cfg)

    def on_start(self, ctx: Context) -> None:
        job, stages = self._pipeline.job, self._pipeline.stages
        self._serves = job is not None and not job.is_learner
        if self._serves:
            move_to_own_gpu(self._algorithm, job, self._pipeline.learners)
        elif sum(isinstance(each, OnlineCollector) for each in stages) > 1:
            raise SettingError("A task takes one OnlineCollector. For more environments: offline_job(collectors=N).")
        elif sum(stage.draw_by(self._draw) for stage in stages) != 1:
            raise SettingError("OnlineCollector adds to the batches of one of ding_ext's fetchers. Use exactly one.")
        self._pipeline.switch = self.settings.online_after
        self._stay_idle_if_done(ctx.train_iter)

    def on_step(self, ctx: Context) -> None:
        if self._serves:
            assert self._pipeline.job is not None
            serve(self._pipeline.job, self._algorithm, self._folder, self._player_for)
            task.finish = True
            self._pipeline.finish()

    def _draw(self, ctx: Context, feed: Feed) -> Any:
        """The fetcher calls it for each batch, so the steps come at the same place whatever the order of `task.use`."""
        settings, update = self.settings, ctx.train_iter + 1
        self._updates = update
        if not self._is_open:
            feed.fit()
            self._check(feed)
            self._open(feed.processor)
        if self._began is None and ctx.train_iter < settings.online_after:
            return feed.next()
        self._began = ctx.train_iter if self._began is None else self._began
        first = not self._shares_batches
        if first and self._batches.logged:
            feed.resize(self._batches.logged)
        self._shares_batches = True
        if self._supply is not None and (first or self._player or not ctx.train_iter % settings.online_sync_every):
            self._supply.offer(self._algorithm, ctx.train_iter)
        due = math.ceil(round((update - self._began) / settings.online_updates, 6))
        wanted = min(max(due, settings.online_warm_up), settings.online_steps or math.inf)
        self._is_warming_up = first
        while self._steps < wanted:
            self._note(self._next_steps(int(wanted)))
        ctx.env_step, ctx.env_episode = self._steps, self._episodes
        if update >= self._last_update:
            self._pipeline.end_with_this_step(ctx)
        if update in (self._began + 1, self._last_update) or not update % settings.log_every:
            self._pipeline.online_metrics.append({"env_steps": self._steps})
        return self._batches.next(feed, update, self._pipeline.learners.rank)

    @property
    def _last_update(self) -> float:
        if self._began is None or self.settings.online_steps is None:
            return math.inf
        return self._began + online_updates(self.settings.online_steps, self.settings.online_updates)

    def _check(self, feed: Feed) -> None:
        if self._batches.logged:
            feed.check_size(self._batches.logged)
        if vars(type(self._algorithm)).get("_nothing_fades"):  # a subclass may have a pull of its own
            self._warn_of_unused("has no pull towards the data that fades", "online_pull", "online_fade")
        if self._pipeline.job is None or not self._pipeline.job.roster.collectors:
            self._warn_of_unused("has no collector processes", "online_sync_every")

    def _warn_of_unused(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self.settings, name) != getattr(Settings(), name):
                warn(f"This run {reason}, so offline.{name} has no effect.")

    def _open(self, processor: Processor) -> None:
        """At the first update, so that a wrong environment shows before the offline ones are spent."""
        job, learners, buffer = self._pipeline.job, self._pipeline.learners, self._batches.buffer
        if not learners.rank:
            self._store = store = Store(self._folder, processor.spec, self.settings.resume or self._has_stored)
            if job is not None and job.roster.collectors:
                self._supply = Collectors(job, store, processor, self.settings.online_steps)
            else:
                self._supply = OwnPlay(store, self._player or self._player_for(processor), self._advance)
        stored = learners.from_rank(0, self._store and self._store.count)
        if stored < self._steps:
            if not stored:
                raise RunError(f"The run has learned from {self._steps:,} steps, and {self._folder} has none of them.")
            warn(
                f"The run has learned from {self._steps:,} steps, and {self._folder} has {stored:,}. It plays the rest."
            )
            self._steps = stored
        self._is_open = self._has_stored = True
        place = 0
        while place < self._steps:
            records = self._shared(self._store and self._store.take(self._steps - place))
            if len(lacking := records[max(buffer.added - place, 0) :]):
                buffer.add(lacking)
            place += len(records)

    def _player_for(self, processor: Processor) -> Player:
        self._player = Player(self._cfg, self._algorithm, processor, self._env, str(self._folder))
        return self._player

    def _next_steps(self, wanted: int) -> np.ndarray:
        return self._shared(self._supply and self._supply.take(wanted - self._steps, wanted))

    def _shared(self, records: Any) -> np.ndarray:
        """The first learner's, on all."""
        if (learners := self._pipeline.learners).count == 1:
            return records
        return from_wire(learners.from_rank(0, None if learners.rank else to_wire(records)))

    def _note(self, records: np.ndarray) -> None:
        self._batches.buffer.add(records)
        fields = (records[name].tolist() for name in ("episode", "timestep", "reward", "terminated", "truncated"))
        for episode, timestep, reward, *ends in zip(*fields, strict=True):
            self._steps, earned = self._steps + 1, self._returns.pop(episode, 0.0) + reward
            if any(ends):
                self._episodes += 1
                metrics = {"env_steps": self._steps, "episode_return": earned, "episode_length": timestep + 1}
                self._pipeline.online_metrics.append(metrics)
            else:
                self._returns[episode] = earned

    def _advance(self, catching_up: bool) -> None:
        """A signal cuts long play short. Its steps are stored, and the unsaved updates follow from them."""
        if catching_up or self._is_warming_up:
            self._pipeline.stop_if_signalled(self._updates - 1)
        if self._pipeline.job is not None:
            self._pipeline.job.advance()

    def _stay_idle_if_done(self, train_iter: int) -> None:
        if train_iter >= self._last_update:
            self._pipeline.stay_idle(f"has taken its {self._steps:,} online steps. Ask for more")

    def saved_state(self) -> dict[str, Any]:
        if self._supply is not None:
            self._supply.sync()
        counts = {"began": self._began, "steps": self._steps, "episodes": self._episodes, "updates": self._updates}
        return {**counts, "returns": dict(self._returns), **{name: getattr(self.settings, name) for name in _BINDING}}

    def restore_state(self, state: dict[str, Any]) -> None:
        self._began, self._steps, self._episodes = state["began"], state["steps"], state["episodes"]
        self._returns = dict(state["returns"])
        for name in _BINDING if self._began is not None else ():
            if (now := getattr(self.settings, name)) != state[name]:
                raise RunError(
                    f"The run has gone online with offline.{name}={state[name]}, and cannot change to {now}."
                )
        self._updates = state["updates"]
        self._stay_idle_if_done(self._updates)

    def on_finish(self) -> None:
        job = self._pipeline.job
        if isinstance(self._supply, Collectors):
            self._supply.finish()
        elif job is not None and job.is_learner and not self._pipeline.learners.rank:
            release(job)
        if self._is_open and self._began is None:
            warn(f"The run ended before offline.online_after={self.settings.online_after}, and took no online step.")

    def close(self) -> None:
        """An environment that the user has passed stays open, and its episode goes on in a later `task.run`."""
        if isinstance(self._supply, Collectors):
            self._supply.stop(storing=False)
        if self._store is not None:
            self._store.close()
        player, self._store, self._supply, self._is_open = self._player, None, None, False
        if player is not None:
            self._player = None if player.owns_env else player
            player.close()


def online_updates(steps: int, for_each: float) -> int:
    return math.ceil(round(steps * for_each, 6))
