"""What `load_policy` gives: an `Actor`, behind `predict`."""

import io
import pickle
from dataclasses import replace
from types import EllipsisType
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import torch
from ding.model.wrapper.model_wrappers import IModelWrapper
from numpy.typing import ArrayLike

from ding_ext.acting.actor import Actor
from ding_ext.acting.deciding.decider import Decider
from ding_ext.acting.rollout import State
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.cells.arrays import is_frame
from ding_ext.errors import DataError, SettingError
from ding_ext.settings import Settings
from ding_ext.spec.inputs import Observation, require_shapes, rows_in
from ding_ext.spec.processor import Processor
from ding_ext.tree import Tree


class Agent:
    def __init__(self, algorithm: Algorithm, processor: Processor, settings: Settings) -> None:
        self.actor = Actor(algorithm, processor, settings, seed=0)
        #: After the last `predict`, for a call that continues its episodes.
        self._state = State()

    def __getstate__(self) -> bytes:
        file = io.BytesIO()
        _Pickler(file).dump(vars(self))
        return file.getvalue()

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def predict(
        self,
        obs: Tree,
        *,
        history: Any = None,
        reward: ArrayLike | None = None,
        target_return: float | None = None,
        noise: ArrayLike | None = None,
        state: ArrayLike | EllipsisType | None = ...,
    ) -> Any:
        """Return greedy actions as the log has them, for a batch of raw observations.

        A policy that was trained on a table also takes its columns by name, the mask among them: as a DataFrame, a
        dict of columns or a list of dicts.

        A policy with `offline.history` finds each row's earlier steps in `history`: rows as the log has them, which
        are matched by the episode column and ordered by the step column. With none, a row is an episode's start.
        Other policies ignore it.

        Some policies remember earlier steps. For those, a call without `reward` starts an episode for each row, and
        a call with the rewards of the last actions continues them. Decision Transformer aims at `target_return`, or
        else at `policy.rtg_target`.

        With `offline.action_chunk` it returns (B, chunk, ...), of which the first `chunk_steps` are meant to be played.
        A flow policy draws its actions: from a generator of its own, or from `noise`, of the result's size.

        A recurrent policy takes a `state`, with a row for each episode, or None at their start. It returns the actions
        and the next state, and keeps nothing itself.
        """
        last = None if reward is None else self._state
        now = self.actor.observe(self._read(obs, history), last, reward, target_return)
        now = self._with_memory(now, state)
        now = self.actor.choose(now, None if noise is None else self._noise(noise, rows_in(now.obs)))
        assert now.action is not None
        actions = self.actor.as_logged(now.action.clone())
        if now.next_memory is not None:
            return actions, now.next_memory.numpy()
        self._state = now
        return actions

    def decide(
        self,
        rows: Any,
        explore: float = 0.0,
        seed: int | None = None,
        history: Any = None,
        *,
        fallback: Any = "clone",
        baseline: "Agent | None" = None,
        share: float | None = None,
        episode: str | None = None,
    ) -> pd.DataFrame:
        """Return each row's action, its `propensity`, whether the row is `familiar`, and any `error` in reading it.

        `rows` and `history` are what `predict` takes. With chance `explore` an action is random, within the mask, the
        logged range and any limits; numbers then have a density. A row that is unlike the log's gets the `fallback`:
        "clone" for what the logging policy would do, "policy" for its own action, "error", or an action.

        With a `baseline` policy, this one decides that `share` of the rows, or of the ids in the column `episode`.
        """
        other = None if baseline is None else baseline.actor
        decider = Decider(self.actor, explore, fallback, other, share, seed)
        frame = decider.decide(rows, history, decider.episodes_in(rows, episode)).frame()
        return frame.set_axis(rows.index) if is_frame(rows) else frame

    def initial_state(self, rows: int = 1) -> np.ndarray:
        """Return a recurrent policy's (rows, size) state at the start of that many episodes."""
        if self.actor.greedy.memory is None:
            raise SettingError(f"{adapter_of(self.actor.algorithm).name} is not recurrent, and has no state.")
        return self.actor.greedy.memory.initial(rows).cpu().numpy()

    def action_values(
        self, obs: Tree, *, history: Any = None, state: ArrayLike | EllipsisType | None = ...
    ) -> np.ndarray:
        """Return (B, actions) scores, in the order of `actions`. `predict` takes the highest; masked ones are -inf.

        They are discounted returns in the log's unit, a cost's being negative; or from cloning, log probabilities.
        """
        return self.actor.values(self._with_memory(self.actor.observe(self._read(obs, history), None), state))

    def q_values(
        self, obs: Tree, actions: ArrayLike, *, history: Any = None, state: ArrayLike | EllipsisType | None = ...
    ) -> np.ndarray:
        """Return the (B,) values of one action for each observation, both as the log has them.

        They are the mean of the policy's critics: discounted returns in the log's unit, a cost's being negative.
        """
        now = self._with_memory(self.actor.observe(self._read(obs, history), None), state)
        return self.actor.q_values(now, actions)

    @property
    def actions(self) -> list[Any]:
        """The discrete actions as the log has them, in the order of `action_values` and of a mask of flags."""
        return list(self.actor.labels)

    @property
    def chunk_steps(self) -> int | None:
        """How many actions of each chunk to play before the next `predict`; None for a policy of single actions."""
        return self.actor.chunk_steps

    def _read(self, obs: Tree, history: Any) -> Observation:
        """An array must come with its frames stacked, or else one stack would pass for a batch of single frames."""
        observation = self.actor.read(obs, history)
        if not observation.axes and not observation.by_name:
            require_shapes(observation.obs, self.actor.processor.obs_shapes)
        return observation

    def _with_memory(self, now: State, state: ArrayLike | EllipsisType | None) -> State:
        """Put a recurrent policy's `state` in the place of the initial one."""
        if state is None or (state is ... and now.memory is None):
            return now
        if state is ...:
            raise SettingError(
                f"{adapter_of(self.actor.algorithm).name} is recurrent. Pass state=None at an episode's start, and "
                "then the state that comes back: `actions, state = policy.predict(obs, state=state)`."
            )
        shape, given = self.initial_state(rows_in(now.obs)).shape, np.array(state, np.float32)
        if given.shape != shape or not np.isfinite(given).all():
            raise DataError(f"The state must be finite, with a row for each observation: {shape}, not {given.shape}.")
        return replace(now, memory=torch.from_numpy(given))

    def _noise(self, noise: ArrayLike, rows: int) -> torch.Tensor:
        adapter, given = adapter_of(self.actor.algorithm), torch.tensor(np.array(noise), dtype=torch.float32)
        if given.numel() != rows * adapter.noise_size or not adapter.noise_size:
            raise DataError(f"{adapter.name} takes {adapter.noise_size} numbers of noise for each of {rows} rows.")
        return given.reshape(rows, adapter.noise_size)


class _Pickler(cloudpickle.Pickler):
    """DI-engine's model wrappers hand every lookup to their model, and so recurse for ever before they have one."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, IModelWrapper):
            return object.__new__, (type(value),), vars(value), None, None, _set_attributes
        return super().reducer_override(value)


def _set_attributes(wrapper: IModelWrapper, attributes: dict[str, Any]) -> None:
    vars(wrapper).update(attributes)
