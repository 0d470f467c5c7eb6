"""A policy that is to be judged. It acts on observations, and gives actions, in the codes of the log that judges it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ding_ext.acting.actor import Actor, Exploration
from ding_ext.acting.rollout import State
from ding_ext.algorithms.acting import usable
from ding_ext.cells.arrays import is_frame
from ding_ext.errors import DataError, SettingError
from ding_ext.spec.inputs import Observation, rows_in
from ding_ext.spec.labels import UNSEEN, order_by_name, places_in, tidy
from ding_ext.spec.matching import action_converter, observation_converters
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import Spec
from ding_ext.tree import map_named, map_tree


class Candidate(ABC):
    #: Whether it costs so much to act that it gets fewer rollouts.
    is_slow = False
    is_recurrent = False

    def __init__(self, processor: Processor, labels: list[Any]) -> None:
        """The log's processor, and its discrete actions if it has any."""
        self._log_processor, self._labels = processor, labels
        #: An action that it has taken and the log never has.
        self.unknown: Any = None
        #: For each batch of the log's states, the share in which it took an action that was not allowed.
        self.forbidden: list[float] = []

    def act(self, observation: Observation, state: State | None, reward: Tensor | None = None) -> tuple[Tensor, State]:
        """Return indices into the log's actions, or continuous actions in its units."""
        actions, state = self._as_logged(observation, state, reward)
        if is_frame(actions) or isinstance(actions, Mapping):
            actions = self._in_logs_order(pd.DataFrame(actions))
        actions = np.asarray(actions.detach().cpu() if isinstance(actions, Tensor) else actions)
        if not actions.ndim or len(actions) != rows_in(observation.obs):
            count = rows_in(observation.obs)
            raise DataError(f"The policy gave actions of shape {actions.shape} for {count} observations.")
        stored = self._log_processor.actions.read(actions, self._labels)
        if self._labels and (stored == UNSEEN).any():
            self.unknown = np.asarray(actions[int(stored.argmin())]).tolist()
            return stored.clamp(min=0), state
        return stored, state

    def _in_logs_order(self, actions: pd.DataFrame) -> pd.DataFrame:
        order = order_by_name(list(map(str, actions.columns)), self._log_processor.spec.action.parts, "action")
        return actions if order is None else actions.iloc[:, order]

    @abstractmethod
    def _as_logged(self, observation: Observation, state: State | None, reward: Tensor | None) -> tuple[Any, State]: ...


class Trained(Candidate):
    def __init__(self, actor: Actor, processor: Processor, labels: list[Any]) -> None:
        super().__init__(processor, labels)
        own, settings = actor.processor, actor.settings
        self._actor = Actor(actor.algorithm, own, settings, Exploration.in_evaluation(settings), seed=0)
        self.is_slow = bool(actor.greedy.window)
        self.is_recurrent = actor.greedy.memory is not None
        self._converters = observation_converters(processor.spec, own.spec) if own.has_spec else {}
        self._reorder = None if labels else action_converter(own.spec.action, processor.spec.action)
        self._places = torch.from_numpy(places_in(labels, actor.labels))

    def _as_logged(self, observation: Observation, state: State | None, reward: Tensor | None) -> tuple[Any, State]:
        own, mask = self._actor.processor, observation.mask
        obs = map_named(self._converted, observation.obs, "obs")
        if mask is not None and own.spec.has_mask_column:
            mask = mask[:, self._places] & (self._places != UNSEEN)
        else:
            mask = own.mask_in(obs, stacked=False)
        actions, state = self._actor.act(Observation(obs, None if mask is None else usable(mask)), state, reward)
        return actions if self._reorder is None else self._reorder(actions), state

    def _converted(self, name: str, part: Tensor) -> Tensor:
        return torch.from_numpy(self._converters[name](part.numpy())) if name in self._converters else part


class Function(Candidate):
    """It gets arrays; or for a table with named columns a DataFrame of them, with the mask as the table had it."""

    def __init__(self, function: Callable[[Any], Any], processor: Processor, labels: list[Any]) -> None:
        if not callable(function):
            raise SettingError(f"A policy is what load_policy gives, or a function, not a {type(function).__name__}.")
        super().__init__(processor, labels)
        self._function = function

    def _as_logged(self, observation: Observation, state: State | None, reward: Tensor | None) -> tuple[Any, State]:
        spec, obs = self._log_processor.spec, map_tree(lambda part: part.numpy().copy(), observation.obs)
        if not _has_named_columns(spec):
            return self._function(obs), State()
        columns: dict[str, Any] = {}
        for feature, values in spec.values_of("obs", obs):
            cells = feature.cells_of(values.reshape(-1, *feature.shape))
            columns[feature.name] = list(cells) if feature.shape else cells
        if observation.mask is not None and spec.mask is not None:
            columns.update(spec.mask.cells_of(usable(observation.mask).numpy(), self._labels))
        return self._function(pd.DataFrame(columns)), State()


def _has_named_columns(spec: Spec) -> bool:
    """One vector, or the numbered parts of one such as obs_0 and obs_1, is an array."""
    stems = {tidy(feature.name).rstrip("0123456789") for feature in spec.features}
    return spec.table and (len(stems) > 1 or spec.has_text_or_gaps)
