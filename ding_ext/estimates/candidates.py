"""A policy that is to be judged, acting on observations and giving actions in the codes of the log that judges it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ding_ext.acting.agent import Agent
from ding_ext.algorithms.acting import acts_on_history, usable
from ding_ext.spec.processor import Processor
from ding_ext.spec.matching import distinct_actions
from ding_ext.data.episodes.recoding import observation_converter
from ding_ext.spec.labels import places_in
from ding_ext.errors import DataError, SettingError
from ding_ext.spec.spec import MASK
from ding_ext.spec.labels import UNSEEN
from ding_ext.spec.spec import Spec
from ding_ext.spec.labels import tidy
from ding_ext.tree import Tree, leaves, map_tree


class Candidate(ABC):
    #: Whether it costs so much to act that it gets fewer rollouts.
    is_slow = False

    def __init__(self, processor: Processor, labels: list[Any]) -> None:
        """The log's scaling, and its discrete actions if it has any."""
        self._log_processor, self._labels = processor, labels
        #: An action that it has taken and the log never has.
        self.unknown: Any = None
        #: For each batch of the log's states, the share in which it took an action that was not allowed.
        self.forbidden: list[float] = []

    def __call__(self, obs: Tree, mask: Tensor | None, reward: Tensor | None) -> Tensor:
        """`reward` is what the last actions earned; None starts new episodes."""
        count, shape = len(next(iter(leaves(obs).values()))), self._log_processor.actions.shape or []
        actions = self._as_logged(obs, mask, reward)
        actions = np.asarray(actions.detach().cpu() if isinstance(actions, Tensor) else actions)
        if not actions.ndim or len(actions) != count:
            raise DataError(f"The policy gave actions of shape {actions.shape} for {count} observations.")
        if self._labels:
            return self._indices(actions)
        if actions.dtype.kind not in "biuf" or actions.size != count * np.prod(shape) or not np.isfinite(actions).all():
            raise DataError(f"The log's actions are numbers of shape {shape}, and the policy gave {actions[0]!r:.60}.")
        values = torch.tensor(actions, dtype=torch.float32).reshape(count, *shape)
        return self._log_processor.actions.encode(values).reshape(count, -1)

    def _indices(self, actions: np.ndarray) -> Tensor:
        taken, inverse = distinct_actions(actions.astype(str) if actions.dtype == object else actions)
        places = places_in(self._labels, taken)
        if (places == UNSEEN).all() and isinstance(taken[0], str) != isinstance(self._labels[0], str):
            raise DataError(f"The log's actions are {self._labels[:8]}, and the policy gave {taken[0]!r:.60}.")
        if (places == UNSEEN).any():
            self.unknown = taken[places.argmin()]
        return torch.from_numpy(places.clip(min=0)[inverse])

    @abstractmethod
    def _as_logged(self, obs: Tree, mask: Tensor | None, reward: Tensor | None) -> Any: ...


class Trained(Candidate):
    def __init__(self, agent: Agent, processor: Processor, labels: list[Any]) -> None:
        super().__init__(processor, labels)
        self._agent = Agent(
            agent._algorithm, agent._processor, agent._settings
        )  # the caller's keeps its noise and plan
        self.is_slow = acts_on_history(agent._algorithm)
        self._convert = (
            observation_converter(processor.spec, agent._processor.spec) if agent._processor.has_spec else None
        )
        self._places = torch.from_numpy(places_in(labels, agent.actions))
        self._stack: Tree = None

    def _as_logged(self, obs: Tree, mask: Tensor | None, reward: Tensor | None) -> np.ndarray:
        agent, processor, settings = self._agent, self._agent._processor, self._agent._settings
        obs = obs if self._convert is None else torch.from_numpy(self._convert(obs.numpy()))
        if processor.frames > 1:
            earlier = (
                map_tree(lambda now: torch.stack([now] * processor.frames, 1), obs) if reward is None else self._stack
            )
            obs = self._stack = map_tree(lambda stack, now: torch.cat([stack[:, 1:], now[:, None]], 1), earlier, obs)
        if mask is not None and processor.spec.has_mask_column:
            mask = mask[:, self._places] & (self._places != UNSEEN)
        else:
            mask = processor.mask_in(obs)
        given = (
            processor(map_tree(torch.clone, obs)),
            agent._earned(None if reward is None else reward.numpy()),
            mask,
        )

        def decide() -> np.ndarray:
            if settings.eval_mode == "exploration":
                bounded = settings.scale_actions is not False
                return processor.actions.as_logged(agent._actor.explore(*given, settings.eval_noise, bounded)[0])
            return processor.actions.as_logged(agent._actor(*given))

        return agent._one_step(decide, starts=reward is None)


class Function(Candidate):
    """It gets arrays; or for a table with named columns a DataFrame of them, with the mask as the table had it."""

    def __init__(self, function: Callable[[Any], Any], processor: Processor, labels: list[Any]) -> None:
        if not callable(function):
            raise SettingError(f"A policy is what load_policy gives, or a function, not a {type(function).__name__}.")
        super().__init__(processor, labels)
        self._function = function

    def _as_logged(self, obs: Tree, mask: Tensor | None, reward: Tensor | None) -> Any:
        spec = self._log_processor.spec
        if not _has_named_columns(spec):
            return self._function(map_tree(lambda part: part.numpy().copy(), obs))
        values, columns = obs.numpy().reshape(len(obs), -1), dict[str, Any]()
        for feature, span in spec.spans():
            cells = values[:, span].reshape(-1, *feature.shape).copy()
            columns[feature.name] = (
                np.array(feature.categories, object)[cells.astype(int)] if feature.is_text else cells
            )
            columns[feature.name] = list(cells) if feature.shape else columns[feature.name]
        if mask is not None:
            columns.update(self._mask_columns(usable(mask).numpy(), spec))
        return self._function(pd.DataFrame(columns))

    def _mask_columns(self, flags: np.ndarray, spec: Spec) -> dict[str, Any]:
        if spec.mask_lists:
            patterns, inverse = np.unique(flags, axis=0, return_inverse=True)
            texts = ["|".join(str(self._labels[place]) for place in np.flatnonzero(each)) for each in patterns]
            return {str(spec.mask): np.array(texts, object)[inverse]}
        order = list(spec.mask_order) if len(spec.mask_order) == flags.shape[1] else list(range(flags.shape[1]))
        logged = np.zeros((len(flags), max(len(spec.mask_columns), max(order) + 1)), bool)
        logged[:, order] = flags
        if spec.mask_columns:
            return dict(zip(spec.mask_columns, logged.T, strict=True))
        return {spec.mask or MASK: list(logged)}


def _has_named_columns(spec: Spec) -> bool:
    """One vector, or the numbered parts of one such as obs_0 and obs_1, is an array."""
    stems = {tidy(feature.name).rstrip("0123456789") for feature in spec.features}
    return spec.table and (len(stems) > 1 or spec.has_text_or_gaps)
