"""A policy together with its scaling, which acts on raw observations."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch
from ding.model.wrapper.model_wrappers import IModelWrapper
from numpy.typing import ArrayLike

from ding_ext.acting.inputs import observations_and_mask, refuse_empty_rows, refuse_strange_values
from ding_ext.algorithms.acting import action_count, actor_of
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.spec.processor import Processor
from ding_ext.errors import DataError
from ding_ext.settings import Settings
from ding_ext.tree import Tree, leaves


class Agent:
    def __init__(self, algorithm: Algorithm, processor: Processor, settings: Settings) -> None:
        self._algorithm, self._actor, self._processor, self._settings = (
            algorithm,
            actor_of(algorithm),
            processor,
            settings,
        )
        self._actor.generator = torch.Generator().manual_seed(0)
        #: What is still to be played of the last chunks, as (steps, B, ...).
        self._plan = np.zeros(0)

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
        reward: ArrayLike | None = None,
        target_return: float | None = None,
        noise: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return greedy actions as the log has them, for a batch of raw observations.

        A policy that was trained on a table also takes its columns by name, the mask among them: as a DataFrame, a
        dict of columns or a list of dicts.

        Decision Transformer acts on a history. A call without `reward` starts an episode for each row, aiming at
        `target_return` or else `policy.rtg_target`. A call with the rewards of the last actions continues them.

        With `offline.action_chunk` it returns (B, chunk, ...), of which the first `chunk_steps` are meant to be played.
        A flow policy draws its actions: from a generator of its own, or from `noise`, of the result's size.
        """
        seen, mask = self._seen(obs)
        if noise is not None:
            rows, size = len(next(iter(leaves(seen).values()))), adapter_of(self._algorithm).noise_size
            if (given := torch.tensor(np.array(noise), dtype=torch.float32)).numel() != rows * size or not size:
                raise DataError(
                    f"{adapter_of(self._algorithm).name} takes {size} numbers of noise for each of {rows} rows."
                )
            return self._processor.actions.as_logged(self._actor.from_noise(seen, given.reshape(rows, size)))
        return self._processor.actions.as_logged(self._actor(seen, self._earned(reward), mask, target_return))

    def action_values(self, obs: Tree) -> np.ndarray:
        """Return (B, actions) scores, in the order of `actions`. `predict` takes the highest; masked ones are -inf.

        They are discounted returns in the log's unit, a cost's being negative; or from cloning, log probabilities.
        """
        values = self._actor.values(*self._seen(obs))
        return self._processor.spec.objective.logged_value(values, adapter_of(self._algorithm).gamma).numpy()

    @property
    def actions(self) -> list[Any]:
        """The discrete actions as the log has them, in the order of `action_values` and of a mask of flags."""
        return list(self._processor.spec.action.choices or range(action_count(self._algorithm) * self._processor.actions.discrete))

    @property
    def chunk_steps(self) -> int | None:
        """How many actions of each chunk to play before the next `predict`; None for a policy of single actions."""
        return self._processor.actions.chunk and (self._settings.chunk_steps or self._processor.actions.chunk)

    def _act(self, obs: Any, reward: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Return one step's greedy actions and their log probabilities, which continuous ones do not have."""
        actions = self._one_step(lambda: self.predict(obs, reward=reward), starts=reward is None)
        return actions, None if actions.dtype.kind == "f" else np.zeros(len(actions), np.float32)

    def _explore(self, obs: Any, reward: Any, noise: float | None) -> tuple[np.ndarray, np.ndarray | None]:
        """Neither a step of a chunk nor a flow's action has a probability that is known."""

        def drawn() -> tuple[np.ndarray, np.ndarray]:
            (seen, mask), bounded = self._seen(obs), self._settings.scale_actions is not False
            actions, log_prob = self._actor.explore(seen, self._earned(reward), mask, noise, bounded)
            return self._processor.actions.as_logged(actions), (log_prob - self._processor.actions.log_volume).numpy()

        if self._processor.actions.chunk or adapter_of(self._algorithm).noise_size:
            return self._one_step(lambda: drawn()[0], starts=reward is None), None
        return drawn()

    def _one_step(self, decide: Callable[[], np.ndarray], starts: bool) -> np.ndarray:
        """For episodes that began together. With chunks, `decide` is called only when the last are used up."""
        if not self._processor.actions.chunk:
            return decide()
        if starts or not len(self._plan):
            self._plan = decide().swapaxes(0, 1)[: self.chunk_steps]
        actions, self._plan = self._plan[0], self._plan[1:]
        return actions

    def _seen(self, given: Any) -> tuple[Tree, torch.Tensor | None]:
        processor = self._processor
        obs, flags = observations_and_mask(given, processor.spec, action_count(self._algorithm))
        raw = processor.raw_observations(obs)
        refuse_strange_values(raw, processor.spec)
        mask = processor.mask_in(raw) if flags is None else torch.from_numpy(flags)
        if flags is not None:
            refuse_empty_rows(flags, len(next(iter(leaves(raw).values()))), self.actions)
        return processor(raw), mask

    def _earned(self, reward: Any) -> torch.Tensor | None:
        if reward is None:
            return None
        earned = torch.tensor(np.array(reward), dtype=torch.float32).reshape(-1)
        return earned * self._settings.reward_scale + self._settings.reward_shift


class _Pickler(cloudpickle.Pickler):
    """DI-engine's model wrappers hand every lookup to their model, and so recurse for ever before they have one."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, IModelWrapper):
            return object.__new__, (type(value),), vars(value), None, None, _set_attributes
        return super().reducer_override(value)


def _set_attributes(wrapper: IModelWrapper, attributes: dict[str, Any]) -> None:
    vars(wrapper).update(attributes)
