"""A policy that is to be judged. It acts on observations, and gives actions, in the codes of the log that judges it."""

import contextlib
import inspect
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
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.errors import DataError, SettingError
from ding_ext.spec import parts
from ding_ext.spec.inputs import Observation, rows_in
from ding_ext.spec.labels import UNSEEN, order_by_name, places_in, tidy
from ding_ext.spec.matching import action_converter, observation_converters
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import ActionSpace, Spec
from ding_ext.tree import Tree, map_named, map_tree


class Candidate(ABC):
    #: Whether it costs so much to act that it gets fewer rollouts.
    is_slow = False
    #: Whether it remembers earlier steps, so that a logged row alone does not say what it would do.
    remembers = False

    def __init__(self, processor: Processor, labels: list[Any]) -> None:
        """The log's processor, and its discrete actions if it has any."""
        self._log_processor, self._labels = processor, labels
        self._space = processor.spec.action
        self._mask_labels = labels or list(self._space.mask_labels)
        self._noise = torch.Generator().manual_seed(2)
        #: An action that it has taken and the log never has.
        self.unknown: Any = None
        #: The chances that it gave to actions that a mask forbade, summed over the states that it was asked about.
        self._forbidden, self._states = 0.0, 0

    @property
    def share_forbidden(self) -> float:
        return self._forbidden / max(self._states, 1)

    def history_at(self, data: OfflineDataset, rows: np.ndarray) -> Tree:
        """The `Observation.history` of those rows of the log, in the policy's own codes; None if it takes none."""
        return None

    def choice(self, observation: Observation) -> Tensor:
        """At these logged states, of which it remembers nothing: (B,) indices into the log's actions, or
        (B, actions) float probabilities of them, or continuous actions in the log's units and shape.
        """
        choice = self._choice(observation, None, None)[0]
        self._count_forbidden(choice, observation.mask)
        return choice

    def _count_forbidden(self, choice: Tensor, mask: Tensor | None) -> None:
        if mask is not None:
            forbidden = ~mask & mask.any(1, keepdim=True)
            chances = self._log_processor.actions.encode(choice)[:, : mask.shape[1]] if self._space.is_mixed else choice
            taken = chances[forbidden] if choice.is_floating_point() else forbidden.gather(1, choice[:, None])
            self._forbidden += float(taken.sum())
            self._states += len(choice)

    def act(self, observation: Observation, state: State | None, reward: Tensor | None = None) -> tuple[Tensor, State]:
        """Return indices into the log's actions, or continuous actions in its units."""
        choice, state = self._choice(observation, state, reward)
        if self.remembers:  # any other is checked at logged states, whose masks are no model's guess
            self._count_forbidden(choice, observation.mask)
        if self._labels and choice.is_floating_point():
            choice = torch.multinomial(choice, 1, generator=self._noise)[:, 0]
        return choice, state

    def _choice(self, observation: Observation, state: State | None, reward: Tensor | None) -> tuple[Tensor, State]:
        actions, state = self._as_logged(observation, state, reward)
        if isinstance(actions, pd.Series | pd.DataFrame) and actions.index.sort_values().equals(
            pd.RangeIndex(len(actions))
        ):
            actions = actions.sort_index()  # as a groupby or a sort may leave them
        is_named = is_frame(actions) or isinstance(actions, Mapping)
        if is_named and self._space.by_name and not {*map(str, actions.keys())} & {*map(str, self._labels)}:
            actions = parts.in_order(self._space, actions)
        elif is_named:
            actions = self._in_logs_order(pd.DataFrame(actions))
        actions = np.asarray(actions.detach().cpu() if isinstance(actions, Tensor) else actions)
        if not actions.ndim or len(actions) != rows_in(observation.obs):
            count = rows_in(observation.obs)
            raise DataError(f"The policy gave actions of shape {actions.shape} for {count} observations.")
        if self._are_probabilities(actions):
            if not is_named and self._labels != sorted(self._labels):
                raise DataError(
                    f"The labels {self._labels[:8]} can be sorted in two ways. Give their probabilities as a DataFrame."
                )
            return _probabilities(actions.astype(np.float32)), state
        stored = self._log_processor.actions.read(actions, self._labels)
        if self._labels and (stored == UNSEEN).any():
            self.unknown = np.asarray(actions[int(stored.argmin())]).tolist()
            return stored.clamp(min=0), state
        if self._space.is_mixed and (unknown := parts.unknown_labels(self._space, stored.numpy()).any(1)).any():
            self.unknown = actions[unknown.argmax()].tolist()
            return self._log_processor.actions.decode(self._log_processor.actions.encode(stored)), state
        return stored, state

    def _are_probabilities(self, actions: np.ndarray) -> bool:
        """An action of several whole numbers may have as many parts as there are actions."""
        if len(self._labels) < 2 or actions.shape[1:] != (len(self._labels),):
            return False
        return actions.dtype.kind in ("f" if isinstance(self._labels[0], tuple) else "fbiu")

    def _in_logs_order(self, actions: pd.DataFrame) -> pd.DataFrame:
        """Its columns are the action's parts, or labels with their probabilities."""
        names, labels = list(map(str, actions.columns)), list(map(str, self._labels))
        if {*names} & {*labels} and all(dtype.kind in "fbiu" for dtype in actions.dtypes) and len(names) > 1:
            given = actions.set_axis(names, axis=1)
            if unknown := [name for name in names if name not in labels and given[name].any()]:
                raise DataError(f"The policy gives a chance to {unknown[0]!r}. The log's actions are {labels[:8]}.")
            return given.reindex(columns=labels, fill_value=0).astype(np.float32)
        order = order_by_name(names, self._log_processor.spec.action.parts, "action")
        return actions if order is None else actions.iloc[:, order]

    @abstractmethod
    def _as_logged(self, observation: Observation, state: State | None, reward: Tensor | None) -> tuple[Any, State]: ...


def _probabilities(given: np.ndarray) -> Tensor:
    if (wrong := ~((given >= 0).all(1) & (abs(given.sum(1) - 1) < 1e-3))).any():
        raise DataError(
            f"The policy gave a number for each action, {given[wrong.argmax()].round(4)!s:.60}. "
            "As probabilities, they must be at least 0 and add up to 1."
        )
    return torch.from_numpy(given / given.sum(1, keepdims=True)).contiguous()


class Trained(Candidate):
    def __init__(self, actor: Actor, processor: Processor, labels: list[Any]) -> None:
        super().__init__(processor, labels)
        own, settings = actor.processor, actor.settings
        self._actor = actor  # a subclass chooses in its own way
        if type(actor) is Actor:
            self._actor = Actor(actor.algorithm, own, settings, Exploration.in_evaluation(settings), seed=0)
        self.is_slow = bool(actor.greedy.window)
        self.remembers = actor.remembers
        self._converters = observation_converters(processor.spec, own.spec, may_omit=True) if own.has_spec else {}
        orders = (ActionSpace(each.name, each.names) for each in (own.spec.action, self._space))
        self._reorder = None if labels or own.spec.action.by_name else action_converter(*orders)
        self._places = torch.from_numpy(places_in(self._mask_labels, actor.labels))

    def _as_logged(self, observation: Observation, state: State | None, reward: Tensor | None) -> tuple[Any, State]:
        own, mask = self._actor.processor, observation.mask
        obs = map_named(self._converted, observation.obs, "obs")
        if mask is not None and own.spec.has_mask_column:
            mask = mask[:, self._places] & (self._places != UNSEEN)
        else:
            mask = own.mask_in(obs, stacked=False)
        seen = Observation(obs, None if mask is None else usable(mask), history=observation.history)
        actions, state = self._actor.act(seen, state, reward)
        return actions if self._reorder is None else self._reorder(actions), state

    def history_at(self, data: OfflineDataset, rows: np.ndarray) -> Tree:
        own = self._actor.processor
        return data.recoded(own.spec, may_omit=True).history_at(rows, own.history) if own.history else None

    def _converted(self, name: str, part: Tensor) -> Tensor:
        return torch.from_numpy(self._converters[name](part.numpy())) if name in self._converters else part


class Constant(Candidate):
    """One action in every state: a label, a number, or the numbers of an action with several."""

    def __init__(self, action: Any, processor: Processor, labels: list[Any]) -> None:
        super().__init__(processor, labels)
        if self._space.is_mixed or (self._space.by_name and isinstance(action, Mapping)):
            given = action if isinstance(action, Mapping) else [_spelled(action).split(",")]
            try:
                self._action = parts.in_order(self._space, given)[0]
                processor.actions.from_logged(self._action[None], labels)
            except DataError as error:
                raise SettingError(f"{action!r} is none of the log's actions. {error}") from None
            return
        if labels:
            names = list(map(_spelled, labels))
            if _spelled(action) not in names:
                raise SettingError(f"The log has no action {action!r}. It has: {', '.join(names[:20])}.")
            self._action = np.asarray(labels[names.index(_spelled(action))])
            return
        shape = processor.actions.shape or []
        try:
            self._action = np.array(_spelled(action).split(","), np.float32).reshape(shape)
        except ValueError:
            raise SettingError(f"The log's actions are numbers of shape {shape}, and {action!r} is none.") from None

    def _as_logged(self, observation: Observation, state: State | None, reward: Tensor | None) -> tuple[Any, State]:
        return self._action[None].repeat(rows_in(observation.obs), 0), State()


def _spelled(action: Any) -> str:
    """As on a command line, so that 2, 2.0 and "2" are one action."""
    return ",".join(str(each).removesuffix(".0") for each in np.ravel(action).tolist())


class Function(Candidate):
    """It gets arrays; or for a table with named columns a DataFrame of them, with the mask as the table had it.

    One with a parameter named `state` gives `(actions, state)`. An object's `reset` is called as episodes start.
    """

    def __init__(self, function: Callable[..., Any], processor: Processor, labels: list[Any]) -> None:
        super().__init__(processor, labels)
        self._function = function
        self._reset = getattr(getattr(function, "__self__", function), "reset", None)
        self._takes_state = False
        with contextlib.suppress(ValueError, TypeError):  # a built-in function may have no signature
            self._takes_state = "state" in list(inspect.signature(function).parameters)[1:]
        self.remembers = self._takes_state or self._reset is not None

    def _as_logged(self, observation: Observation, state: State | None, reward: Tensor | None) -> tuple[Any, State]:
        if state is None and self._reset is not None:
            self._reset()
        rows, more = self._rows(observation), {"state": state and state.memory} if self._takes_state else {}
        try:
            given = self._function(rows, **more)
        except Exception as error:
            name = getattr(self._function, "__name__", type(self._function).__name__)
            batch = f"a DataFrame of {', '.join(rows.columns[:20])}" if is_frame(rows) else "arrays"
            raise DataError(f"The policy {name} failed on a batch of rows, given as {batch}: {error!r:.200}") from error
        if not self._takes_state:
            return given, State()
        if not isinstance(given, tuple) or len(given) != 2:
            raise DataError("A policy with a parameter named `state` must return `(actions, state)`.")
        return given[0], State(memory=given[1])

    def _rows(self, observation: Observation) -> Any:
        spec, obs = self._log_processor.spec, map_tree(lambda part: part.numpy().copy(), observation.obs)
        if not _has_named_columns(spec):
            return obs
        columns: dict[str, Any] = {}
        for feature, values in spec.values_of("obs", obs):
            cells = feature.cells_of(values.reshape(-1, *feature.shape))
            cells = _as_written(cells) if cells.dtype == np.float32 else cells
            columns[feature.name] = list(cells) if feature.shape else cells
        if observation.mask is not None and spec.mask is not None:
            columns.update(spec.mask.cells_of(usable(observation.mask).numpy(), self._mask_labels))
        return pd.DataFrame(columns)


def _as_written(values: np.ndarray) -> np.ndarray:
    """As float64, so that the 0.1 of a table is 0.1 again, and not 0.10000000149."""
    wide = values.astype(np.float64)
    scale = 10.0 ** (6 - np.floor(np.log10(np.abs(wide).clip(1e-15, 1e6))))
    rounded = np.round(wide * scale) / scale
    return np.where(rounded.astype(np.float32) == values, rounded, wide)


def _has_named_columns(spec: Spec) -> bool:
    """One vector, or the numbered parts of one such as obs_0 and obs_1, is an array."""
    stems = {tidy(feature.name).rstrip("0123456789") for feature in spec.features}
    return spec.table and (len(stems) > 1 or spec.has_text_or_gaps)
