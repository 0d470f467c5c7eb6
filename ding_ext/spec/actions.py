"""The kinds of action. Each turns logged actions into the policy's, and back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ding_ext.errors import DataError, warn
from ding_ext.spec import parts
from ding_ext.spec.labels import UNSEEN, are_texts, places_in
from ding_ext.spec.matching import distinct_actions
from ding_ext.spec.spec import ActionSpace
from ding_ext.upload import send

#: A logged outlier, which the scale leaves out, is learned from as if it lay this far out.
_FURTHEST = 10.0
#: How far a later log may go beyond the range that actions are scaled by, as a share of that range.
_MOST_EXCESS = 0.25


@dataclass(frozen=True)
class Actions(ABC):
    discrete: ClassVar[bool]

    space: ActionSpace = field(default_factory=ActionSpace)
    #: The shape of one logged action; None when it is not known.
    shape: list[int] | None = None
    #: The actions that the policy gives at a time, if it gives chunks.
    chunk: int | None = None

    @abstractmethod
    def encode(self, actions: Tensor) -> Tensor:
        """From actions as a log stores them, which it may change in place, to the policy's."""

    @abstractmethod
    def decode(self, actions: Tensor) -> Tensor:
        """From (B, ...) actions of the policy to the log's units and shape. Labels that are text stay indices."""

    @abstractmethod
    def read(self, actions: np.ndarray, labels: list[Any]) -> Tensor:
        """From what a policy or a function gives, to actions as a log stores them. An unknown label is UNSEEN."""

    @abstractmethod
    def describe_output(self, labels: list[Any], with_text: bool) -> dict[str, Any]:
        """What an export's description says of its output. `with_text` is for a format that has strings."""

    def logged(self, stored: np.ndarray) -> Any:
        """What `predict` gives for actions as a log stores them: an array, or a DataFrame of named parts."""
        if not self.space.by_name or self.chunk:
            return stored
        import pandas as pd  # it is slow to load

        return pd.DataFrame(parts.columns_of(self.space, stored))

    def from_logged(self, given: Any, labels: list[Any]) -> Tensor:
        """The inverse of `logged`, which also takes parts as columns or records. An unknown label is refused."""
        if not (self.space.by_name or self.space.is_mixed):
            return self.read(np.asarray(given), labels)
        cells = parts.in_order(self.space, given)
        parts.require_known(self.space, parts.stored(self.space, cells), cells)
        return self.read(cells, labels)

    @property
    def label_counts(self) -> tuple[int, ...]:
        """The widths of the one-hots with which the policy's action begins."""
        return ()

    def require_reach(self, later: Actions) -> None:  # noqa: B027
        """Refuse a later log whose actions the policy could not give."""

    @property
    def is_scaled(self) -> bool:
        return False

    @property
    def log_volume(self) -> float:
        """What to add to an action's log density in the log's units, to have it in the policy's."""
        return 0.0

    def _described_parts(self, array_type: str, with_text: bool) -> dict[str, Any]:
        """With text, they are outputs of their own. Without, they are one array's columns, and a text is its index."""
        columns = []
        for name, own in zip(self.space.parts, self.space.labels, strict=True):
            kind = "string" if with_text and are_texts(own) else "int64" if own else "float32"
            columns.append({"name": name, "type": kind, **({"labels": list(own)} if own else {})})
        return {"parts": columns} if with_text else {"type": array_type, "columns": columns}

    def _shaped(self, actions: Tensor) -> Tensor:
        if self.shape is None:
            return actions
        shape = [self.chunk, *self.shape] if self.chunk else self.shape
        return actions.reshape(actions.shape[0], *shape)  # len() would fix an export's batch size


class DiscreteActions(Actions):
    """The policy gives an index into `space.choices`; or with no choices, the logged whole numbers themselves."""

    discrete = True

    def encode(self, actions: Tensor) -> Tensor:
        return actions

    def decode(self, actions: Tensor) -> Tensor:
        if not self.space.choices or self.space.is_text:
            return self._shaped(actions)
        return send(torch.tensor(self._stored_choices), actions.device)[actions.reshape(-1)]

    @cached_property
    def _stored_choices(self) -> list[Any]:
        return parts.stored_choices(self.space).tolist()

    def logged(self, stored: np.ndarray) -> Any:
        values = self.decode(torch.from_numpy(stored)).numpy()
        return np.array(self.space.choices)[values] if self.space.is_text else super().logged(values)

    def from_logged(self, given: Any, labels: list[Any]) -> Tensor:
        indices = super().from_logged(given, labels)
        if (unknown := (indices == UNSEEN).numpy()).any():
            cells = parts.in_order(self.space, given) if self.space.by_name else np.asarray(given)
            raise DataError(f"The policy has no action {cells[unknown].tolist()[0]!r}. It has: {labels}.")
        return indices

    def read(self, actions: np.ndarray, labels: list[Any]) -> Tensor:
        if self.space.by_name:
            actions = parts.stored(self.space, parts.in_order(self.space, actions))
            labels = [tuple(each) if each[1:] else each[0] for each in self._stored_choices]
        taken, inverse = distinct_actions(actions.astype(str) if actions.dtype == object else actions)
        places = places_in(labels, taken)
        if (places == UNSEEN).all() and isinstance(taken[0], str) != isinstance(labels[0], str):
            raise DataError(f"The log's actions are {labels[:8]}, and the policy gave {taken[0]!r:.60}.")
        return torch.from_numpy(places[inverse])

    def describe_output(self, labels: list[Any], with_text: bool) -> dict[str, Any]:
        if self.space.by_name:
            return self._described_parts("int64", with_text)
        if self.space.is_text:
            return {"type": "string", "actions": labels} if with_text else {"type": "int64", "labels": labels}
        return {"type": "int64", "actions": labels} if labels else {"type": "int64"}


@dataclass(frozen=True)
class ContinuousActions(Actions):
    discrete = False

    #: (centre, half-range), where actions are scaled to [-1, 1].
    scale: tuple[Tensor, Tensor] | None = None
    #: (lowest, highest) of the logged actions, if that is known.
    bounds: tuple[Tensor, Tensor] | None = None
    #: By the place of each part that has labels, what a log stores for them. The masked part comes first.
    _levels: dict[int, Tensor] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        labels, device = self.space.labels, self.scale[0].device if self.scale else None
        for place in sorted(range(len(labels)), key=lambda place: place != self.space.masked):
            if labels[place]:
                self._levels[place] = torch.tensor(parts.stored_values(labels[place]), device=device)

    @classmethod
    def fit(cls, space: ActionSpace, low: Tensor, high: Tensor, scaled: bool | None, chunk: int | None) -> Actions:
        """Unless `scaled` says, scale only actions that leave [-1, 1], which is all that DI-engine's actors reach."""
        scaled = bool(low.min() < -1 or high.max() > 1) if scaled is None else scaled
        scale = ((high + low) / 2, (high - low) / 2) if scaled else None
        return cls(space, list(low.shape), chunk, scale, (low, high))

    def encode(self, actions: Tensor) -> Tensor:
        if self.scale is None:
            return actions
        centre, half = (send(part, actions.device) for part in self.scale)
        return actions.sub_(centre).div_(torch.where(half > 0, half, 1.0)).clamp_(-_FURTHEST, _FURTHEST)

    def decode(self, actions: Tensor) -> Tensor:
        amounts = self._amounts(self._shaped(actions))
        if not self._levels:
            return amounts
        columns = list(amounts.unbind(-1))
        for place, levels in self._levels.items():
            levels, amount = send(levels, actions.device), columns[place]
            columns[place] = levels[_nearest(amount, levels)] + (amount - amount.detach())  # gradients pass
        return torch.stack(columns, -1)

    def _amounts(self, actions: Tensor) -> Tensor:
        if self.scale is None:
            return actions
        centre, half = (send(part, actions.device) for part in self.scale)
        return actions * half + centre

    def read(self, actions: np.ndarray, labels: list[Any]) -> Tensor:
        if self.space.by_name or self.space.is_mixed:
            return torch.from_numpy(parts.stored(self.space, parts.in_order(self.space, actions)))
        shape = self.shape or []
        fits = actions.dtype.kind in "biuf" and actions.size == len(actions) * np.prod(shape)
        if not fits or not np.isfinite(actions).all():
            raise DataError(f"The log's actions are numbers of shape {shape}, and the policy gave {actions[0]!r:.60}.")
        return torch.from_numpy(np.array(actions, np.float32, order="C")).reshape(len(actions), *shape)

    def describe_output(self, labels: list[Any], with_text: bool) -> dict[str, Any]:
        if self.space.by_name and not self.chunk:
            return self._described_parts("float32", with_text)
        return {"type": "float32", **({"shape": [self.chunk, *(self.shape or [])]} if self.chunk else {})}

    def require_reach(self, later: Actions) -> None:
        if self.scale is None or self.bounds is None or not isinstance(later, ContinuousActions) or not later.bounds:
            return
        low, high, new_low, new_high = (bound.reshape(-1) for bound in (*self.bounds, *later.bounds))
        if len(low) != len(new_low):
            return  # the weights do not fit either, and say so
        excess = (torch.maximum(new_high - high, low - new_low) / (high - low)).nan_to_num(0)
        worst = int(excess.argmax())
        found = (
            f"This log's actions reach from {new_low[worst]:.4g} to {new_high[worst]:.4g}, and the weights that it "
            f"starts from can give only {low[worst]:.4g} to {high[worst]:.4g}."
        )
        if excess[worst] > _MOST_EXCESS:
            raise DataError(f"{found} Train a new policy.")
        if excess[worst] > _MOST_EXCESS / 5:
            warn(found)

    @property
    def is_scaled(self) -> bool:
        return self.scale is not None

    @property
    def log_volume(self) -> float:
        if self.scale is None:
            return 0.0
        half = self.scale[1]
        return float(half[half > 0].log().sum())


@dataclass(frozen=True)
class MixedActions(ContinuousActions):
    """The policy gives a one-hot for each part with labels, and then the numbers. `scale` is for the numbers alone."""

    @classmethod
    def fit(cls, space: ActionSpace, low: Tensor, high: Tensor, scaled: bool | None, chunk: int | None) -> Actions:
        is_number = torch.tensor([not labels for labels in space.labels])
        return super().fit(space, low * is_number, high * is_number, scaled, chunk)

    @property
    def label_counts(self) -> tuple[int, ...]:
        return tuple(map(len, self._levels.values()))

    @property
    def width(self) -> int:
        return sum(self.label_counts) + len(self._numbers)

    @property
    def _numbers(self) -> list[int]:
        return [place for place, labels in enumerate(self.space.labels) if not labels]

    def encode(self, actions: Tensor) -> Tensor:
        """A value that is none of its part's labels counts as the nearest."""
        columns = []
        for place, levels in self._levels.items():
            index = _nearest(actions[..., place].detach(), send(levels, actions.device))[..., None]
            columns.append(actions.new_zeros(*actions.shape[:-1], len(levels)).scatter(-1, index, 1.0))
        numbers = super().encode(actions.clone())
        return torch.cat([*columns, *(numbers[..., place : place + 1] for place in self._numbers)], -1)

    def decode(self, actions: Tensor) -> Tensor:
        *one_hots, numbers = actions.split([*self.label_counts, len(self._numbers)], -1)
        columns = {place: numbers[..., index] for index, place in enumerate(self._numbers)}
        for (place, levels), one_hot in zip(self._levels.items(), one_hots, strict=True):
            columns[place] = send(levels, actions.device)[one_hot.argmax(-1)]
        scaled = torch.stack([columns[place] for place in sorted(columns)], -1)
        if self.scale is None:
            return scaled
        amounts = self._amounts(scaled)
        return torch.stack([(scaled if each in self._levels else amounts)[..., each] for each in sorted(columns)], -1)

    def logged(self, stored: np.ndarray) -> Any:
        return super().logged(stored if self._numbers else stored.astype(np.int64))


def _nearest(values: Tensor, levels: Tensor) -> Tensor:
    return (values[..., None] - levels).abs().argmin(-1)


def numbers_kind(space: ActionSpace) -> type[ContinuousActions]:
    """The kind of the actions that a log stores as floats."""
    return MixedActions if space.is_mixed else ContinuousActions
