"""An algorithm's settings: each with a default, a type, bounds and a line of help."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import ConfigDict, Field, InstanceOf, TypeAdapter, ValidationError

from ding_ext.algorithms.schedules import Scheduled, schedule_in, value_after
from ding_ext.errors import SettingError
from ding_ext.protocols import Config

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}
_BOUNDS = ("above", "at_least", "below", "at_most")
# Configs hold numpy's numbers, whole numbers such as 1e3, and flags of 0 or 1. Text is never taken for any of them.
_Number = Annotated[float, Field(strict=True, ge=-math.inf)]  # the bound refuses NaN
_Whole = Annotated[_Number, Field(multiple_of=1, allow_inf_nan=False)]
_Width = Annotated[_Whole, Field(gt=0)]
_Widths = Annotated[list[_Width], Field(strict=True)] | Annotated[tuple[_Width, ...], Field(strict=True)]
_TYPES: dict[type, Any] = {
    bool: Literal[True, False, 0, 1],
    int: _Whole,
    float: _Number,
    list: InstanceOf[list] | InstanceOf[tuple],
    object: Any,
}


@dataclass(frozen=True)
class LogInfo:
    """What a log says about the policy that it needs."""

    obs_shape: int | list[int]
    #: The number of discrete actions, of each part if there are several; or the size of a continuous one.
    action_shape: int | list[int]
    discrete: bool
    returns: np.ndarray
    longest_episode: int
    #: The rewards' mean and standard deviation; None if the user has chosen their scale.
    reward_moments: tuple[float, float] | None
    #: Gives the share of the actions' variance that the observations leave unexplained.
    unexplained_share: Callable[[], float]
    #: The mean number of steps from one reward that is not the usual one to the next, and at most an episode's.
    reward_delay: float
    #: Whether every episode ends after one step, and whether the log says when its episodes took place.
    bandit: bool
    timed: bool
    #: Each picture's name and shape, where the policy gets them apart. `obs_shape` is then the size of the rest.
    images: Sequence[Any] = ()
    #: For a mixed action, the widths of its one-hots. `action_shape` counts those and the numbers that follow them.
    label_counts: Sequence[int] = ()


@dataclass(frozen=True)
class Setting:
    """`kind` is bool, int, float, str, list or a tuple of choices; by default, that of `default`.

    With `optional`, or a default of None, it may be None.
    """

    #: A value, or a function from a LogInfo to one.
    default: Any
    help: str
    _: KW_ONLY
    kind: type | tuple[Any, ...] | None = None
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None
    optional: bool = False

    @property
    def allowed(self) -> str:
        """The values that it takes, in words."""
        kind = self._kind
        words = f"one of {', '.join(map(str, kind))}" if isinstance(kind, tuple) else _KINDS.get(kind, "a value")
        words += " of positive whole numbers" if self._holds_widths else ""
        bounds = " and ".join(f"{name.replace('_', ' ')} {bound:g}" for name, bound in self._bounds.items())
        return ", ".join(filter(None, [words, bounds, "or None" if self.optional or self.default is None else ""]))

    @property
    def is_real(self) -> bool:
        return self._kind is float

    @property
    def is_whole(self) -> bool:
        return self._kind is int

    @property
    def _kind(self) -> type | tuple[Any, ...]:
        if self.kind is None and isinstance(self.default, list | tuple):
            return list
        return self.kind or (type(self.default) if type(self.default) in _KINDS else object)

    @property
    def _holds_widths(self) -> bool:
        return self._kind is list and (
            callable(self.default) or (bool(self.default) and _is_valid(_Widths, self.default))
        )

    @property
    def _bounds(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in _BOUNDS if getattr(self, name) is not None}

    @cached_property
    def _annotation(self) -> Any:
        """The type that pydantic checks a value against."""
        kind = self._kind
        if isinstance(kind, tuple):
            return Literal[kind]
        if kind in (int, float):
            return Annotated[_TYPES[kind], Field(gt=self.above, ge=self.at_least, lt=self.below, le=self.at_most)]
        return _Widths if self._holds_widths else _TYPES.get(kind, Annotated[kind, Field(strict=True)])

    def accepts(self, value: Any) -> bool:
        if value is None:
            return self.optional or self.default is None
        return _is_valid(self._annotation, value)


class ModelDefault(Setting):
    """A setting whose default is the model's own. It is left out of configs, so that a user's model keeps its own."""


def _is_valid(annotation: Any, value: Any) -> bool:
    try:
        _validator(annotation).validate_python(value)
    except ValidationError:
        return False
    return True


@cache
def _validator(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))


def check_values(settings: Mapping[str, Setting], policy_cfg: Config, of_model: bool) -> None:
    """Refuse, by name, a value that its setting does not allow: among those under `model`, or among the rest.

    A model of the user's own may mean something else by the same names, so the two are checked apart.
    """
    for name, setting in settings.items():
        if name.startswith("model.") != of_model:
            continue
        *sections, last = name.split(".")
        place = policy_cfg
        for section in sections:
            place = place.get(section) or {}
        if last in place:
            check_value(name, setting, place[last])


def check_value(name: str, setting: Setting, value: Any) -> None:
    """A schedule stays between its points, so those are checked."""
    schedule = schedule_in(value) if setting.is_real or setting.is_whole else None
    for each in [value] if schedule is None else schedule.points.values():
        if not setting.accepts(each):
            wanted = setting.allowed
            if isinstance(each, str) and (setting.is_real or setting.is_whole):
                wanted = wanted.partition(",")[0]  # the bounds are beside the point
            raise SettingError(f"policy.{name} must be {wanted}, not {each!r}.")


def sections_of(cfg: Any, prefix: str = "") -> dict[str, dict[str, Any]]:
    """Return a config and the dicts in it, each by the prefix of its settings' dotted names."""
    if not isinstance(cfg, dict):
        return {}
    found = {prefix: cfg}
    for key, value in cfg.items():
        found.update(sections_of(value, f"{prefix}{key}."))
    return found


def put(cfg: Any, name: str, value: Any) -> None:
    *sections, last = name.split(".")
    for section in sections:
        cfg = cfg[section]
    cfg[last] = value


def start_schedules(settings: Mapping[str, Setting], policy_cfg: Config) -> None:
    """Replace each schedule in the config, or its text, by its first value, which carries the schedule along."""
    for prefix, section in sections_of(policy_cfg).items():
        for key, value in list(section.items()):
            setting = settings.get(f"{prefix}{key}")
            is_text = isinstance(value, str) and setting is not None and setting.accepts(value)
            if not is_text and not isinstance(value, Scheduled) and (schedule := schedule_in(value)) is not None:
                section[key] = value_after(schedule, 0, whole=setting is not None and setting.is_whole)


def batch_size(default: int) -> Setting:
    return Setting(default, "rows for each learner in an update", at_least=1)


def learning_rate(default: float, of: str) -> Setting:
    return Setting(default, f"the learning rate of {of}", at_least=0)


def width(default: int, of: str) -> Setting:
    return Setting(default, f"the width of {of}", at_least=1)


DISCOUNT = Setting(0.99, "the discount, gamma", at_least=0, at_most=1)
TARGET_RATE = Setting(0.005, "how far the target networks move towards the trained ones, tau", at_least=0, at_most=1)
N_STEP = Setting(1, "rewards that a target adds up before it bootstraps", at_least=1)
ENSEMBLE_UPDATES = Setting(
    None, "steps of the ensemble's fit, before the first update; None follows the log's size", kind=int, at_least=1
)
ENCODER = Setting(
    lambda log: [256, 256] if isinstance(log.obs_shape, int) else [32, 64, 64, 256],
    "layer widths, for discrete actions: [256, 256], or for images [32, 64, 64, 256]",
    kind=list,
)
TD_SETTINGS = {"learn.discount_factor": DISCOUNT, "learn.target_theta": TARGET_RATE, "nstep": N_STEP}
