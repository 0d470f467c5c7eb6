"""What a log means: its features, its actions, its mask and its objective.

A log has a `Spec` as it was read. `data/dataset/fitting.py` completes that for a policy. It then travels with the
weights, as JSON in `cfg.policy.schema`.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Any

from ding_ext.errors import SettingError
from ding_ext.spec.features import KINDS, Constant, Feature
from ding_ext.spec.history import HISTORY, HistorySpec
from ding_ext.spec.masks import Mask
from ding_ext.spec.objective import Limit, Objective

MASK, NEXT_MASK = "action_mask", "next_action_mask"
MOST_CHOICES = 10_000
NO_REWARDS = "The log has no rewards. If a column holds them, name it: --column reward=NAME, or cost=NAME."


@dataclass(frozen=True)
class ActionSpace:
    #: Its column; or its columns, joined by commas.
    name: str = "action"
    #: What the log calls each of a continuous action's numbers.
    names: tuple[str, ...] = ()
    #: The logged action that each index stands for: a text, a number or a tuple. With none, actions are as logged.
    choices: tuple[Any, ...] = ()
    #: If it has parts by name, or some have labels: each part's texts or whole numbers, and none for a number.
    labels: tuple[tuple[Any, ...], ...] = ()
    #: Whether a policy gives it as a DataFrame of its parts.
    by_name: bool = False
    #: The place of the part that the mask is for.
    masked: int | None = None
    #: Whether the policy learns its whole-number labels as amounts, and rounds to the nearest.
    rounded: bool = False

    @property
    def is_mixed(self) -> bool:
        """Whether the policy chooses labels part by part, and not from a list of whole actions."""
        return any(self.labels) and not self.choices and not self.rounded

    @property
    def mask_labels(self) -> tuple[Any, ...]:
        """What a mask's flags stand for, if not for 0, 1 and so on."""
        return self.choices if self.masked is None else self.labels[self.masked]

    @property
    def is_text(self) -> bool:
        return bool(self.choices) and isinstance(self.choices[0], str)

    @property
    def parts(self) -> tuple[str, ...]:
        """The names by which another log's numbers are matched to these."""
        return self.names or (tuple(self.name.split(",")) if "," in self.name else ())


@dataclass(frozen=True)
class Spec:
    features: tuple[Feature, ...] = ()
    action: ActionSpace = ActionSpace()
    objective: Objective = field(default_factory=Objective)
    mask: Mask | None = None
    #: Whether the features are a table's columns, which lie side by side in `obs`.
    table: bool = False
    #: Whether those are float64, as float32 would merge their values.
    precise: bool = False
    #: Whether rows were ordered by a time.
    timed: bool = False
    #: A table's, as it is read. A policy keeps it only if it has a history.
    history: HistorySpec | None = field(default=None, compare=False)

    @property
    def has_text_or_gaps(self) -> bool:
        return any(each.holds != "numbers" or each.gaps for each in self.features)

    @property
    def is_featureless(self) -> bool:
        return any(isinstance(each, Constant) for each in self.features)

    @property
    def has_mask_column(self) -> bool:
        """Whether there is a mask beside the observation, and not inside it."""
        return self.mask is not None and self.mask.name != f"obs/{MASK}"

    @property
    def is_plain(self) -> bool:
        """Whether the log's numbers say all, and this only adds their names."""
        return not (
            self.has_text_or_gaps or self.action.choices or self.action.by_name or self.objective.cost or self.precise
        )

    def spans(self) -> Iterator[tuple[Feature, slice]]:
        """Each of a table's features, with its place in a flat observation."""
        start = 0
        for feature in self.features:
            yield feature, slice(start, start + feature.size)
            start += feature.size

    def values_of(self, name: str, part: Any) -> Iterator[tuple[Feature, Any]]:
        """The features in the part of an observation with that name, each with a view of its values."""
        if self.table and len(self.features) > 1:
            return ((each, part[..., span if each.shape else span.start]) for each, span in self.spans())
        return ((each, part) for each in self.features if self.table or each.name == name)

    def with_objective(self, **changes: Any) -> Spec:
        return replace(self, objective=replace(self.objective, **changes))

    def with_choices(self, choices: Any) -> Spec:
        return replace(self, action=replace(self.action, choices=tuple(choices)))

    def with_action(self, **changes: Any) -> Spec:
        return replace(self, action=replace(self.action, **changes))

    def to_json(self) -> str:
        features = [{"name": each.name, "kind": each.kind, **asdict(each)} for each in self.features]
        parts = {"": self, "action": self.action, "objective": self.objective, "mask": self.mask or Mask("")}
        stored = {key: vars(parts[part])[name] for part, keys in _STORED.items() for key, name in keys.items()}
        stored = {key: value for key, value in stored.items() if self.action.labels or key not in _OF_PARTS}
        if self.history is not None:
            stored[HISTORY] = asdict(self.history)
        stored.update({"limits": list(map(asdict, self.objective.limits))} if self.objective.limits else {})
        stored.update({"rewards_moved": True} if self.objective.moved else {})
        return json.dumps({"features": features, **stored, "mask": stored["mask"] or None}, ensure_ascii=False)


#: These are stored only for an action that has parts.
_OF_PARTS = {"action_labels": "labels", "action_by_name": "by_name", "masked_part": "masked", "rounded": "rounded"}
#: The stored keys, for each part of a spec, with the field that each one fills.
_STORED = {
    "": {"table": "table", "precise": "precise", "timed": "timed"},
    "action": {"action": "name", "action_names": "names", "choices": "choices", **_OF_PARTS},
    "mask": {"mask": "name", "mask_lists": "lists", "mask_columns": "columns", "mask_order": "order"},
    "objective": {
        "payoff": "name",
        "cost": "cost",
        "rewarded": "rewarded",
        "reward_scale": "scale",
        "reward_shift": "shift",
        "bandit": "bandit",
        "reward_outliers": "outliers",
    },
}


@lru_cache(maxsize=32)
def from_json(text: str) -> Spec:
    try:
        stored = json.loads(text)
        features = tuple(
            KINDS[each.pop("kind")](**{name: _frozen(value) for name, value in each.items()})
            for each in stored["features"]
        )
        own, action, mask, objective = (
            {name: _frozen(stored[key]) for key, name in keys.items() if key in stored} for keys in _STORED.values()
        )
        if HISTORY in stored:
            own[HISTORY] = HistorySpec(**{name: _frozen(value) for name, value in stored[HISTORY].items()})
        objective["limits"] = tuple(Limit(**each) for each in stored.get("limits", ()))
        objective["moved"] = stored.get("rewards_moved", False)
        masked = Mask(**mask) if mask.get("name") else None
        return Spec(features, ActionSpace(**action), Objective(**objective), masked, **own)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise SettingError("The schema is damaged. It is written from the log, and is not for editing.") from None


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
