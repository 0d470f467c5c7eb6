"""The kinds of action. Each turns logged actions into the policy's, and back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ding_ext.errors import DataError, warn
from ding_ext.spec.labels import UNSEEN, places_in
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

    def as_logged(self, actions: Tensor) -> np.ndarray:
        """What `predict` gives for the policy's actions."""
        return self.decode(actions).cpu().numpy()

    def require_reach(self, later: Actions) -> None:  # noqa: B027
        """Refuse a later log whose actions the policy could not give."""

    @property
    def is_scaled(self) -> bool:
        return False

    @property
    def log_volume(self) -> float:
        """What to add to an action's log density in the log's units, to have it in the policy's."""
        return 0.0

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
        return send(torch.tensor(self.space.choices), actions.device)[actions.reshape(-1)]

    def as_logged(self, actions: Tensor) -> np.ndarray:
        values = super().as_logged(actions)
        return np.array(self.space.choices)[values] if self.space.is_text else values

    def read(self, actions: np.ndarray, labels: list[Any]) -> Tensor:
        taken, inverse = distinct_actions(actions.astype(str) if actions.dtype == object else actions)
        places = places_in(labels, taken)
        if (places == UNSEEN).all() and isinstance(taken[0], str) != isinstance(labels[0], str):
            raise DataError(f"The log's actions are {labels[:8]}, and the policy gave {taken[0]!r:.60}.")
        return torch.from_numpy(places[inverse])

    def describe_output(self, labels: list[Any], with_text: bool) -> dict[str, Any]:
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
        if self.scale is None:
            return self._shaped(actions)
        centre, half = (send(part, actions.device) for part in self.scale)
        return self._shaped(actions) * half + centre

    def read(self, actions: np.ndarray, labels: list[Any]) -> Tensor:
        shape = self.shape or []
        fits = actions.dtype.kind in "biuf" and actions.size == len(actions) * np.prod(shape)
        if not fits or not np.isfinite(actions).all():
            raise DataError(f"The log's actions are numbers of shape {shape}, and the policy gave {actions[0]!r:.60}.")
        return torch.from_numpy(np.array(actions, np.float32, order="C")).reshape(len(actions), *shape)

    def describe_output(self, labels: list[Any], with_text: bool) -> dict[str, Any]:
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
