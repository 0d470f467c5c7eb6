"""The `cfg.offline` table, and the settings that DI-engine already names."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ding_ext.errors import SettingError, suggestion

Estimator = Literal["fqe", "is", "wis", "pdis", "wpdis", "dr", "wdr"]
ESTIMATORS: tuple[str, ...] = get_args(Estimator)


class Settings(BaseModel):
    """Documented in docs/settings.md; a test keeps the two in step."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Read by the command line alone; an entry script passes these to load_dataset, split and task.run.
    steps: int = Field(10_000, ge=1)
    held_out: float = Field(0.1, ge=0, lt=1)
    columns: dict[str, str | list[str]] = {}
    time_limit: int | None = Field(None, ge=1)
    discrete: bool | None = None
    subset: str | None = None
    reward_range: float | None = Field(None, gt=0)
    stream: bool = False
    stream_epochs: int | None = Field(None, ge=1)
    stream_group: int = Field(8, ge=1)
    stream_workers: int = Field(1, ge=0)
    skip_bad_files: int = Field(0, ge=0)

    normalize_obs: bool = False
    scale_actions: bool | None = None
    obs_layout: Literal["as_logged", "flat", "channels_first"] = "as_logged"
    frame_stack: int = Field(1, ge=1)
    reward_scale: float = 1.0
    reward_shift: float = 0.0
    keep_best: float = Field(1.0, gt=0, le=1)
    prefetch: int = Field(4, ge=1)

    accelerate: bool = True
    precision: Literal["fp32", "bf16"] = "fp32"
    compare_every: int = Field(500, ge=1)

    eval_every: int = Field(1000, ge=1)
    env: str | None = None
    eval_episodes: int = Field(10, ge=1)
    eval_mode: Literal["inference", "exploration", "train"] = "inference"
    eval_noise: float | None = Field(None, gt=0)
    eval_batches: int | None = Field(None, ge=1)
    eval_batch_size: int | None = Field(None, ge=1)
    metrics: list[str] | None = None
    success_return: float | None = None
    estimators: list[Estimator] = []
    fqe_steps: int = Field(4000, ge=1)
    best_by: str | None = Field(None, min_length=1)
    patience: int | None = Field(None, ge=1)

    log_every: int = Field(100, ge=1)
    checkpoint_every: int = Field(1000, ge=1)
    keep_checkpoints: int = Field(5, ge=2)
    resume: bool = False
    timeout: float = Field(300.0, gt=0)


def settings_of(cfg: Mapping[str, Any]) -> Settings:
    given = cfg.get("offline") or {}
    if not isinstance(given, Mapping):
        raise SettingError(f"cfg.offline must be a mapping of settings, not {given!r}.")
    try:
        return Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        name = f"offline.{first['loc'][0]}"
        if first["type"] == "extra_forbidden":
            known = [f"offline.{field}" for field in Settings.model_fields]
            raise SettingError(f"There is no setting {name}.{suggestion(name, known)}") from None
        raise SettingError(f"{name} is {first['input']!r}. {first['msg']}.") from None


def lookup(cfg: Any, *keys: str, default: Any = None) -> Any:
    """The value of the first dotted key that the config sets."""
    for key in keys:
        value = cfg
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        if value is not None:
            return value
    return default


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """A new config in which each layer overrides those before it."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            below = result.get(key)
            result[key] = (
                merged(below if isinstance(below, dict) else {}, value) if isinstance(value, Mapping) else value
            )
    return result


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise SettingError(f"{name} must be a whole number of {least} or more, not {value!r}.")
    return int(value)


def batch_size_of(cfg: Mapping[str, Any]) -> int:
    value = lookup(cfg, "policy.batch_size", "policy.learn.batch_size")
    return whole_number("policy.batch_size or policy.learn.batch_size", value)


def seed_of(cfg: Mapping[str, Any]) -> int:
    return whole_number("seed", lookup(cfg, "seed", default=0), least=0)


def discount_of(cfg: Mapping[str, Any]) -> float:
    value = lookup(cfg, "policy.discount_factor", "policy.learn.discount_factor", default=0.99)
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise SettingError(f"The policy's discount_factor must lie between 0 and 1, not {value!r}.")
    return float(value)
