"""Takes steps in an environment, and gives the fetcher a replay buffer of them."""

import math
from pathlib import Path
from typing import Any

from ding_ext.acting.environments import maker_of
from ding_ext.algorithms.adapter import adapter_of, builder_of
from ding_ext.algorithms.registry import algorithm_of
from ding_ext.distributed.messages import STEPS
from ding_ext.errors import RunError, SettingError, warn
from ding_ext.middleware.fetcher import Fetcher
from ding_ext.middleware.pipeline import Middleware
from ding_ext.modules import SOLE, by_module
from ding_ext.online.collectors import Collectors, serve
from ding_ext.online.experience import Experience
from ding_ext.online.player import OwnPlay, Player
from ding_ext.online.store import Store
from ding_ext.protocols import Config, Context, PolicyLike
from ding_ext.run import layout
from ding_ext.settings import Settings, lookup, settings_of
from ding_ext.spec.processor import Processor
from ding_ext.training.batches import Loader
from ding_ext.training.devices import move_to_own_gpu

#: Settings that a run cannot change once it has gone online.
_BINDING = ("online_after", "online_updates")


class OnlineCollector(Middleware):
    """Plays the policy with exploration once it has had `offline.online_after` updates, and mixes those steps into
    the fetcher's batches. It stores them in the run's folder, and ends the run after `offline.online_steps`.

    `env` is a Gymnasium or DI-engine environment, a function that makes one, a Gymnasium id or `module:function`.
    Of DI-engine's env manager, the first function is used.

    Reads `ctx.train_iter`. Writes `ctx.env_step` and `ctx.env_episode`, the steps and the finished episodes so far.
    """

    kind = "collector"

    def __init__(self, cfg: Config, policy: PolicyLike, env: Any) -> None:
        if SOLE not in by_module(policy, "policy"):
            raise SettingError("OnlineCollector plays one policy, and not a mapping of them.")
        if not lookup(cfg, "exp_name"):
            raise SettingError("Set cfg.exp_name to the folder for the run. The steps are stored there.")
        self._algorithm = algorithm = algorithm_of(policy)
        builder_of(type(algorithm)).require_online(
            algorithm.cfg, lookup(cfg, "policy.type", default=adapter_of(algorithm).name)
        )
        adapter_of(algorithm).require_eval_mode()
        self._env = settings_of(cfg).online_env if env is None else maker_of(env)
        if not isinstance(self._env, str) and not callable(self._env) and not hasattr(self._env, "step"):
            raise SettingError(f"env must be an environment, its id or a function that makes one, not {env!r:.40}.")
        self._folder = Path(cfg["exp_name"]).expanduser() / layout.ONLINE
        self._experience = Experience(cfg, self._folder, adapter_of(self._algorithm).online_pull)
        self._store: Store | None = None
        self._supply: OwnPlay | Collectors | None = None
        self._player: Player | None = None
        #: The updates before the first online one, once that has come.
        self._began: int | None = None
        self._updates = 0
        self._has_stored = self._is_open = self._is_online = self._is_warming_up = False
        super().__init__(cfg)

    def on_start(self, ctx: Context) -> None:
        job, stages = self._pipeline.job, self._pipeline.stages
        fetchers = [each for each in stages if isinstance(each, Fetcher)]
        if self._pipeline.serves:
            move_to_own_gpu(self._algorithm, job, self._pipeline.learners)
        elif sum(isinstance(each, OnlineCollector) for each in stages) > 1:
            raise SettingError("A task takes one OnlineCollector. For more environments: offline_job(collectors=N).")
        elif sum(SOLE in each.loaders for each in fetchers) != 1:
            raise SettingError("OnlineCollector adds to the batches of one of ding_ext's fetchers. Use exactly one.")
        for fetcher in fetchers:
            fetcher.draw = self._draw
        self._pipeline.switch = self.settings.online_after
        self._stay_idle_if_done(ctx.train_iter)

    def on_step(self, ctx: Context) -> None:
        if self._pipeline.serves:
            assert self._pipeline.job is not None
            serve(self._pipeline.job, self._algorithm, self._folder, self._player_for)
            self._pipeline.finish()

    def _draw(self, ctx: Context, loader: Loader) -> Any:
        """The fetcher calls it for each batch, so the steps come at the same place whatever the order of `task.use`."""
        settings, pipeline, experience = self.settings, self._pipeline, self._experience
        self._updates = update = ctx.train_iter + 1
        if not self._is_open:
            loader.source.fit()
            self._check(loader)
            self._open(loader.source.scaling.processor)
        if self._began is None:
            if ctx.train_iter < settings.online_after:
                return loader.next()
            self._began = ctx.train_iter
        self._is_warming_up = not self._is_online
        if not self._is_online and experience.logged_rows:
            loader.source.resize(experience.logged_rows)
        self._is_online = True
        weights_are_due = self._is_warming_up or self._player or not ctx.train_iter % settings.online_sync_every
        if self._supply is not None and weights_are_due:
            self._supply.offer(self._algorithm, ctx.train_iter)
        due = max(math.ceil(round((update - self._began) / settings.online_updates, 6)), settings.online_warm_up)
        total = min(due, settings.online_steps or due)
        experience.extend(total, self._supply, pipeline.learners, pipeline.online_metrics.append)
        ctx.env_step = experience.steps
        ctx.env_episode = experience.episodes
        if update >= self._last_update:
            pipeline.end_with_this_step(ctx)
        if update in (self._began + 1, self._last_update) or not update % settings.log_every:
            pipeline.online_metrics.append({"env_steps": experience.steps})
        return experience.batch(loader.source, update)

    @property
    def _last_update(self) -> float:
        if self._began is None or self.settings.online_steps is None:
            return math.inf
        return self._began + online_updates(self.settings.online_steps, self.settings.online_updates)

    def _check(self, loader: Loader) -> None:
        if self._experience.logged_rows:
            loader.source.check_resize(self._experience.logged_rows)
        if not adapter_of(self._algorithm).anneals_regularisation:
            self._warn_of_unused("has no pull towards the data that fades", "online_pull", "online_fade")
        if self._pipeline.job is None or not self._pipeline.job.roster.collectors:
            self._warn_of_unused("has no collector processes", "online_sync_every")

    def _warn_of_unused(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self.settings, name) != getattr(Settings(), name):
                warn(f"This run {reason}, so offline.{name} has no effect.")

    def _open(self, processor: Processor) -> None:
        """At the first update, so that a wrong environment shows before the offline ones are spent."""
        job, learners = self._pipeline.job, self._pipeline.learners
        if not learners.rank:
            self._store = store = Store(self._folder, processor.spec, self.settings.resume or self._has_stored)
            if job is not None and job.roster.collectors:
                self._supply = Collectors(job, store, processor, self.settings.online_steps)
            else:
                self._supply = OwnPlay(store, self._player or self._player_for(processor), self._advance)
        self._experience.reload(self._store, learners)
        self._is_open = self._has_stored = True

    def _player_for(self, processor: Processor) -> Player:
        self._player = Player(self._cfg, self._algorithm, processor, self._env, str(self._folder))
        return self._player

    def _advance(self, catching_up: bool) -> None:
        """A signal cuts long play short. Its steps are stored, and the unsaved updates follow from them."""
        if catching_up or self._is_warming_up:
            self._pipeline.stop_if_signalled(self._updates - 1)
        self._pipeline.advance()

    def _stay_idle_if_done(self, train_iter: int) -> None:
        if train_iter >= self._last_update:
            self._pipeline.stay_idle(f"has taken its {self._experience.steps:,} online steps. Ask for more")

    def saved_state(self) -> dict[str, Any]:
        if self._supply is not None:
            self._supply.sync()
        return {
            "began": self._began,
            "updates": self._updates,
            "steps": self._experience.steps,
            "episodes": self._experience.episodes,
            "returns": dict(self._experience.returns),
            **{name: getattr(self.settings, name) for name in _BINDING},
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self._began = state["began"]
        self._experience.steps = state["steps"]
        self._experience.episodes = state["episodes"]
        self._experience.returns = dict(state["returns"])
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
            job.send(job.roster.collectors, STEPS, None)
        if self._is_open and self._began is None:
            warn(f"The run ended before offline.online_after={self.settings.online_after}, and took no online step.")

    def close(self) -> None:
        """An environment that the user has passed stays open, and its episode goes on in a later `task.run`."""
        if isinstance(self._supply, Collectors):
            self._supply.stop(storing=False)
        if self._store is not None:
            self._store.close()
        self._store = self._supply = None
        self._is_open = False
        if (player := self._player) is not None:
            self._player = None if player.owns_env else player
            player.close()


def online_updates(steps: int, for_each: float) -> int:
    return math.ceil(round(steps * for_each, 6))
