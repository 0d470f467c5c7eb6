"""Plays a policy with exploration, one step at a time. A step's noise follows from the seed and its place."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ding_ext.acting.action_spaces import EnvActions, mask_among
from ding_ext.acting.actor import Actor, Exploration
from ding_ext.acting.environments import as_gymnasium, check_spaces, make_env, rescale_actions
from ding_ext.acting.rollout import State
from ding_ext.algorithms.acting import acts_without_change
from ding_ext.algorithms.base import Algorithm
from ding_ext.data.formats import journal
from ding_ext.data.order import derived_seed
from ding_ext.deadline import Deadline
from ding_ext.errors import DataError, Interrupted, OfflineError, RunError, describe
from ding_ext.online.store import Store
from ding_ext.protocols import Config
from ding_ext.settings import seed_of, settings_of
from ding_ext.spec.inputs import Observation, check_mask, check_values, has_own_mask, read
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK, NEXT_MASK
from ding_ext.training.dry_run import dry_run
from ding_ext.training.randomness import OwnGlobals, OwnNoise
from ding_ext.training.traversal import modules_of
from ding_ext.tree import Tree, leaves, map_tree, slice_rows, stack_rows

#: Evaluation has the seeds below the first.
_FIRST_SEED, _LAST_SEED = 2**20, 2**31
_OF_ENVIRONMENT, _OF_EXPLORATION = 101, 102


class Player:
    def __init__(self, cfg: Config, algorithm: Algorithm, processor: Processor, env: Any, store: str) -> None:
        """`env` is an environment, its name, or a function that makes one. `store` says where the steps go."""
        self._algorithm, self._processor, self._store = algorithm, processor, store
        self._settings, self._seed = settings_of(cfg), seed_of(cfg)
        exploration = Exploration(self._settings.online_noise or algorithm.exploration_noise)
        self._actor = Actor(algorithm, processor, self._settings, exploration)
        self._deadline = Deadline(self._settings.timeout, "it gave no answer")
        self._globals, self._modules = OwnGlobals(self._seed), list(modules_of(algorithm.policy))
        self._name = env if isinstance(env, str) else "The environment"
        #: Whether the environment was made here, and so is closed here.
        self.owns_env = isinstance(env, str | type) or not hasattr(env, "step")
        with self._globals:
            if isinstance(env, str):
                self._env = self._deadline(make_env, env)
            else:
                made = self._deadline(env) if self.owns_env and callable(env) else env
                self._env = self._deadline(as_gymnasium, made, "env")
            if self._settings.env_actions == "rescaled":
                self._env = rescale_actions(self._env, self._name)
            check_spaces(self._env, self._name, processor, self._settings)
        self._actions = EnvActions(self._env.action_space, processor.spec.action.parts)
        self._bounds = self._actions.bounds()
        #: The present observation and its mask as they are stored, or None between episodes.
        self._now: dict[str, Tree] | None = None
        self._state = State()
        self._kind: np.dtype | None = None
        self._types: Tree = None
        self._episode = 0
        #: The steps since the environment's reset. They are more than the timestep once a catch-up has gone astray.
        self._elapsed = 0
        #: The numbers to give the coming episodes.
        self.numbers = itertools.count()

    @property
    def in_episode(self) -> bool:
        return self._now is not None

    def step(self, weights: int) -> np.ndarray:
        """Return a record. `weights` is the number of updates behind the policy."""
        with self._blamed():
            if self._now is None:
                self._reset(next(self.numbers))
            check_mask(self._state.mask, 1, self._actor.labels)
        action = self._explore()
        with self._blamed():
            return self._take(action, weights)

    def catch_up(self, records: np.ndarray, advance: Callable[[], None]) -> np.ndarray | None:
        """Bring the environment to the end of this unfinished episode, if its seed and actions give the same steps.

        Where they do not, a new episode begins, and its first record is returned if that has been played.
        """
        with self._blamed():
            self._reset(int(records["episode"][0]))
            assert self._now is not None
            first = leaves(slice_rows(journal.column_of(records, "obs"), 0))
            if not all(np.array_equal(first[name], part, True) for name, part in leaves(self._now["obs"]).items()):
                self._episode = next(self.numbers)
                return None
            for stored in np.split(records, len(records)):
                if self._actor.chunk_steps:
                    self._state = replace(self._state, plan=torch.tensor(np.array(stored["chunk"])))
                again = self._take(stored["action"][0], int(stored["weights"][0]))
                advance()
                if again.tobytes() != stored.tobytes():
                    self._episode, self._state = next(self.numbers), replace(self._state, timestep=1, plan=None)
                    step = {name: slice_rows(journal.column_of(again, name), 0) for name in again.dtype.names or ()}
                    step.update(episode=self._episode, timestep=0)
                    return journal.record_of(step, again.dtype)
        return None

    def close(self) -> None:
        if self.owns_env:
            with self._globals:
                self._deadline(self._env.close)
        self._deadline.close()

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            raise
        except Exception as error:
            self._now, cause = None, str(error) if isinstance(error, OfflineError) else f"it raised {describe(error)}"
            journal.mark_failed(Path(self._store), self._episode)
            cause = cause.rstrip(". ")
            raise RunError(
                f"{self._name} failed at step {self._state.timestep} of episode {self._episode}: {cause}. "
                f"The steps before it are in {self._store}. Resuming begins a new episode."
            ) from error

    def _reset(self, episode: int) -> None:
        seed = _FIRST_SEED + derived_seed(self._seed, _OF_ENVIRONMENT, episode) % (_LAST_SEED - _FIRST_SEED)
        self._episode, self._state, self._elapsed, self._globals = episode, State(), 0, OwnGlobals(seed)
        with self._globals:
            obs, info = self._deadline(self._env.reset, seed=seed)
        self._now, self._state = self._observe(obs, info, None)

    def _explore(self) -> np.ndarray:
        """The action as it is stored: an index, or continuous in the log's units."""
        seed = derived_seed(self._seed, _OF_EXPLORATION, self._episode, self._state.timestep)
        with OwnNoise(seed, self._algorithm.device), self._acting(seed):
            state = self._actor.decide(self._state)
        assert state.action is not None
        if not state.action.is_floating_point():
            return state.action.numpy().reshape(())
        if not (state.action if state.plan is None else state.plan).isfinite().all():
            raise RunError("The policy's action is not a number, so it is not played. Try a lower learning rate.")
        if state.plan is not None:
            self._state = replace(state, plan=torch.from_numpy(self._clipped(state.plan)))
        return self._clipped(state.action)[0]

    def _clipped(self, actions: torch.Tensor) -> np.ndarray:
        values = actions.numpy()
        return values.reshape(-1, self._bounds.shape[1]).clip(*self._bounds).reshape(values.shape).astype(np.float32)

    @contextmanager
    def _acting(self, seed: int) -> Iterator[None]:
        """With dropout off. A policy of the user's own may change as it acts, and is put back afterwards."""
        if not acts_without_change(self._algorithm):
            with OwnGlobals(seed), dry_run(self._algorithm.policy):
                yield
            return
        training = [module for module in self._modules if module.training]
        for module in training:
            vars(module)["training"] = False
        try:
            yield
        finally:
            for module in training:
                vars(module)["training"] = True

    def _take(self, action: np.ndarray, weights: int) -> np.ndarray:
        now, state = self._now, self._state
        assert now is not None
        given = slice_rows(self._actions.shaped(self._processor.actions.logged(np.array([action]))), 0)
        with self._globals:
            result = self._deadline(self._env.step, self._actions.taken(given))
        obs, reward, terminated, truncated, info = result
        with np.errstate(over="ignore"):
            if not np.isfinite(reward := np.asarray(reward, np.float32).reshape(())):
                raise DataError(f"its reward is {reward}.")
        self._elapsed += 1
        if self._elapsed == self._settings.time_limit:
            terminated, truncated = False, True
        self._state = replace(state, action=torch.tensor(action)[None])
        following, self._state = self._observe(obs, info, now)
        step: dict[str, Any] = dict(episode=self._episode, timestep=state.timestep, weights=weights)
        step.update(obs=now["obs"], action=action, reward=reward, next_obs=following["obs"])
        step.update(terminated=bool(terminated), truncated=bool(truncated) and not terminated)
        if state.plan is not None:  # so that an episode can be taken up again within a chunk
            step["chunk"] = state.plan[0].numpy()
        if MASK in now:
            step.update({MASK: now[MASK], NEXT_MASK: following[MASK]})
        self._kind = journal.record_type(step) if self._kind is None else self._kind
        self._now = None if terminated or truncated else following
        return journal.record_of(step, self._kind)

    def _observe(
        self, given: Any, info: Mapping[str, Any], last: dict[str, Tree] | None
    ) -> tuple[dict[str, Tree], State]:
        """Return an observation and its mask as they are stored, and the actor's state after them."""
        spec, labels = self._processor.spec, self._actor.labels
        is_row = spec.table and isinstance(given, Mapping)
        batch: Any = {name: [cell] for name, cell in given.items()} if is_row else stack_rows([given], np.stack)
        if spec.mask is not None and spec.has_mask_column:
            last_mask = None if last is None or (is_row and has_own_mask(given, spec.mask)) else last[MASK]
            if (mask := mask_among(info.get(MASK, last_mask))) is not None:
                batch = {"obs": batch, MASK: mask[None] if isinstance(mask, np.ndarray) else [mask]}
        observation = read(batch, self._processor, labels, may_be_final=True)
        obs = map_tree(lambda part: part.numpy(), observation.obs)
        self._types = self._stored_types(obs) if self._types is None else self._types
        with np.errstate(over="ignore", invalid="ignore"):
            now = {"obs": map_tree(_stored, self._types, obs)}
        if spec.has_mask_column:
            now[MASK] = np.ones(len(labels), bool) if observation.mask is None else observation.mask[0].numpy()
        stored = map_tree(lambda part: torch.tensor(part[None]), now["obs"])  # it acts on what it will learn from
        check_values(stored, self._processor)
        return now, self._actor.observe(Observation(stored, observation.mask), None if last is None else self._state)

    def _stored_types(self, obs: Tree) -> Tree:
        """A first observation may happen to be whole numbers. So they stay whole only if the space says so."""
        kinds = map_tree(lambda part: np.asarray(part).dtype, obs)
        if self._processor.spec.table:
            kinds = map_tree(lambda kind: np.dtype(float) if kind.kind in "biu" else kind, kinds)
        elif leaves(declared := self._env.observation_space.sample()).keys() == leaves(obs).keys():
            kinds = map_tree(lambda kind, part: np.promote_types(kind, np.asarray(part).dtype), kinds, declared)
        scales = self._processor.obs_scales.values()
        wide = self._processor.spec.precise or any(each.offset.dtype == torch.float64 for each in scales)
        return map_tree(lambda kind: np.dtype(np.float64 if wide else np.float32) if kind.kind == "f" else kind, kinds)


def _stored(kind: np.dtype, batch: Any) -> np.ndarray:
    values = np.array(batch[0], kind)
    if kind.kind != "f" and (values != batch[0]).any():
        raise DataError(f"its observation does not fit in {kind}, the type of its first one and of its space.")
    return values


class OwnPlay:
    """The steps of a learner that plays by itself: those that are stored and not yet taken, and then new ones."""

    def __init__(self, store: Store, player: Player, advance: Callable[[bool], None]) -> None:
        """`advance` is called after each step, and told whether that only repeats a stored one."""
        self._store, self._player, self._advance = store, player, advance
        self._has_played, self._number = player.in_episode, 0
        store.remove_unsent()
        player.numbers = itertools.count(store.episodes)

    def offer(self, algorithm: Algorithm, number: int) -> None:
        self._number = number

    def take(self, most: int, wanted: int) -> np.ndarray:
        while (records := self._store.take(most)) is None:
            unfinished = None if self._has_played else self._store.unfinished()
            self._has_played = True
            if unfinished is None:
                self._store.add(self._player.step(self._number))
            elif (new := self._player.catch_up(unfinished, lambda: self._advance(True))) is not None:
                self._store.add(new)
            self._advance(False)
        return records

    def sync(self) -> None:
        self._store.sync()
