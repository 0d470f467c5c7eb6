"""What a log means: its features, its actions, its mask and the sign and unit of its rewards.

A log has one as it was read. `dataset/fitting.py` completes it for a policy, and it then travels with the weights, as
JSON in `cfg.policy.schema`.
"""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

from ding_ext.errors import SettingError

MASK, NEXT_MASK = "action_mask", "next_action_mask"
#: The code of a category that the schema does not have. The policy sees none of the known ones.
UNSEEN = -1
MOST_CATEGORIES, MOST_CHOICES = 1000, 10_000
NO_REWARDS = "The log has no rewards. If a column holds them, name it: --column reward=NAME, or cost=NAME."


@lru_cache(maxsize=1 << 17)
def tidy(name: str) -> str:
    """`Next Obs[0]`, `nextObs.0` and `next_obs_0` are one name."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def folded(label: object) -> str:
    """Labels are the same whatever their case, padding, Unicode form and closing full stop."""
    return unicodedata.normalize("NFKC", str(label)).casefold().strip().removesuffix(".")


@dataclass(frozen=True)
class Feature:
    #: A table's column, or a part of the observation such as `obs/arm`.
    name: str
    #: number, category, flag or image
    kind: str = "number"
    shape: tuple[int, ...] = ()
    #: The log holds a text by its place here, and a whole number as it is.
    categories: tuple[Any, ...] = ()
    #: Whether the log has NaN here for a missing reading.
    gaps: bool = False
    #: What the log calls each of its numbers, such as a robot's joints; or each id of a task.
    names: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_text(self) -> bool:
        return bool(self.categories) and isinstance(self.categories[0], str)

    def unseen(self, label: Any) -> str:
        return f"{self.name} has {label!r}, which the policy has never seen. It counts as none of the known categories."

    @property
    def codes(self) -> list[int]:
        return list(range(len(self.categories)) if self.is_text else self.categories)


@dataclass(frozen=True)
class Spec:
    features: tuple[Feature, ...] = ()
    #: Whether the features are a table's columns, which lie side by side in `obs`.
    table: bool = False
    #: Whether those are float64, as float32 would merge their values.
    precise: bool = False
    action: str = "action"
    #: What the log calls each of a continuous action's numbers.
    action_names: tuple[str, ...] = ()
    #: The logged action that each index stands for: a text, a number or a tuple. With none, actions are as logged.
    choices: tuple[Any, ...] = ()
    #: The name of the column that says which actions are allowed, or `obs/action_mask`.
    mask: str | None = None
    #: How the log gave it: as lists of labels, or in a column for each action; and which flag is each choice's.
    mask_lists: bool = False
    mask_columns: tuple[str, ...] = ()
    mask_order: tuple[int, ...] = ()
    payoff: str = "reward"
    #: Whether rewards are costs with their sign turned.
    cost: bool = False
    #: Whether rows were ordered by a time.
    timed: bool = False
    #: The policy learns from `reward * reward_scale + reward_shift`.
    reward_scale: float = 1.0
    reward_shift: float = 0.0
    #: Whether each episode is one step, so that a value is shifted as one reward is.
    bandit: bool = False
    #: False for a log with no rewards, whose batches have zeros.
    rewarded: bool = True

    @property
    def has_text_or_gaps(self) -> bool:
        return any(each.is_text or each.gaps for each in self.features)

    @property
    def has_text_choices(self) -> bool:
        return bool(self.choices) and isinstance(self.choices[0], str)

    def logged_value(self, value: Any, gamma: float) -> Any:
        """A value that the policy has learned, in the log's unit."""
        steps = 1 if self.bandit or not self.reward_shift else 1 / (1 - gamma)
        return (value - self.reward_shift * steps) / self.reward_scale

    @property
    def is_plain(self) -> bool:
        """Whether the log's numbers say all, and this only adds their names."""
        return not (self.has_text_or_gaps or self.choices or self.cost or self.precise)

    def spans(self) -> Iterator[tuple[Feature, slice]]:
        """Each of a table's features, with its place in a flat observation."""
        start = 0
        for feature in self.features:
            yield feature, slice(start, start := start + feature.size)

    def to_json(self) -> str:
        def said(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: value for name, value in fields if value or name not in ("names", "action_names")}

        return json.dumps(asdict(self, dict_factory=said), ensure_ascii=False)


@lru_cache(maxsize=32)
def from_json(text: str) -> Spec:
    try:
        fields = {name: _frozen(value) for name, value in json.loads(text).items()}
        features = (Feature(**{name: _frozen(value) for name, value in each.items()}) for each in fields["features"])
        return Spec(**{**fields, "features": tuple(features)})
    except (ValueError, TypeError, KeyError, AttributeError):
        raise SettingError("The schema is damaged. It is written from the log, and is not for editing.") from None


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
