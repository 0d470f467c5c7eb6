"""The `cfg.offline` table, and the settings that DI-engine already names."""

from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from ding_ext.errors import SettingError, suggestion
from ding_ext.protocols import Config

Estimator = Literal["fqe", "is", "wis", "pdis", "wpdis", "dr", "wdr"]
ESTIMATORS: tuple[str, ...] = get_args(Estimator)
USUAL_DISCOUNT = 0.99
MOST_LIMITS = 8


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


class Reading(_Section):
    """How a log is read. The command passes these to `load_dataset`; a script does that itself."""

    columns: dict[str, str | list[str]] = Field(default={}, description="which of a table's columns is which")
    time_limit: int | None = Field(default=None, ge=1, description="episodes of this many steps are truncated")
    discrete: bool | None = Field(default=None, description="the kind of action")
    subset: str | None = Field(default=None, description="a workbook's sheet, a robomimic split, or an RLlib policy")
    query: str | None = Field(default=None, min_length=1, description="a database's table, or a SELECT statement")
    bandit: bool = Field(default=False, description="each row of the table is a decision of its own")
    ends: Literal["terminated", "truncated"] | None = Field(
        default=None, description="how an episode ends, where the log leaves that open"
    )
    lagged: bool | None = Field(default=None, description="each row holds the action and reward that led to it")
    literal: bool = Field(default=False, description="take the usual names and the flags at their word")
    missing_reward: float | None = Field(default=None, description="the reward of a served decision with no outcome")
    until: float | None = Field(default=None, description="read a served log as it stood then, in seconds since 1970")
    limits: dict[Annotated[str, Field(min_length=1)], float] = Field(
        default={}, max_length=MOST_LIMITS, description="for a column, the most that its mean a step may be"
    )

    @field_validator("limits", mode="before")
    @classmethod
    def _with_dotted_names(cls, given: Any) -> Any:
        """A config takes the name `info.cost` apart, as it does any key."""
        if not isinstance(given, Mapping):
            return given
        inner = {name: cls._with_dotted_names(each) for name, each in given.items() if isinstance(each, Mapping)}
        joined = {f"{name}.{part}": most for name, parts in inner.items() for part, most in parts.items()}
        return dict(sorted({**joined, **{name: given[name] for name in given.keys() - inner}}.items(), key=str))


class Streaming(_Section):
    """The command passes these to `FileStream`."""

    stream: bool = Field(default=False, description="read the files as they are needed")
    stream_epochs: int | None = Field(default=None, ge=1, description="epochs to stream; by default, endless")
    stream_group: int = Field(default=8, ge=1, description="files that are shuffled together")
    stream_workers: int = Field(default=1, ge=0, description="processes that read files, for each learner")
    skip_bad_files: int = Field(default=0, ge=0, description="unreadable files that a stream may leave out")


class Splitting(_Section):
    """The command passes these to `split`."""

    held_out: float = Field(default=0.1, ge=0, lt=1, description="the share of episodes, or of files, to hold out")
    split_stretches: bool = Field(default=True, description="hold out a few very long episodes by stretches of time")
    split_seed: int | None = Field(default=None, ge=0, description="the seed of that choice; by default, the run's")


class Processing(_Section):
    """What the policy sees and gives. Trained weights depend on these, so they stay with the weights."""

    normalize_obs: bool = Field(default=False, description="standardise observations")
    scale_actions: bool | None = Field(
        default=None, description="map each continuous action's logged range to [-1, 1]; by default, if any leaves it"
    )
    obs_layout: Literal["as_logged", "flat", "channels_first", "state_and_images"] = Field(
        default="as_logged", description="as_logged, flat (one vector), channels_first or state_and_images"
    )
    image_size: int = Field(default=96, ge=32, description="state_and_images shrinks a shorter side to at least this")
    history: int = Field(default=0, ge=0, le=1000, description="earlier observations and actions that the policy sees")
    frame_stack: int = Field(default=1, ge=1, description="observations to stack")
    action_chunk: int | None = Field(default=None, ge=1, le=1000, description="actions that the policy gives at a time")
    reward_scale: float = Field(default=1.0, description="multiplies rewards")
    reward_shift: float = Field(default=0.0, description="is added to rewards after that")
    reward_range: float | None = Field(default=None, gt=0, description="scale rewards until returns span this much")


class Online(_Section):
    """Learning from steps that are taken in an environment."""

    online_steps: int | None = Field(default=None, ge=1, description="environment steps to learn from")
    online_after: int = Field(default=0, ge=0, description="updates before the first of them; the command's --steps")
    online_env: str | None = Field(default=None, description="where to take them; by default, another offline.env")
    online_updates: float = Field(default=1.0, gt=0, description="updates for each environment step")
    online_share: float = Field(default=0.5, gt=0, le=1, description="the replay buffer's share of every batch")
    online_buffer: int | None = Field(
        default=None, ge=1, description="steps that it holds; by default, a million or 2 GB"
    )
    online_warm_up: int = Field(default=500, ge=1, description="steps that it gets before the first online update")
    online_noise: float | None = Field(
        default=None, gt=0, description="the noise of exploration; by default, the algorithm's"
    )
    online_pull: float | None = Field(
        default=None, ge=0, description="the share of the pull towards the data that is left; by default 0.1, or 1"
    )
    online_fade: int = Field(default=10_000, ge=1, description="environment steps over which the rest fades")
    online_sync_every: int = Field(default=100, ge=1, description="updates between the weights that collectors get")


class Scoring(_Section):
    """How a trained policy is scored. `ding-ext evaluate --set` may change these."""

    eval_mode: Literal["inference", "exploration", "train"] = Field(
        default="inference", description="how the policy acts: inference, train or exploration"
    )
    env_actions: Literal["as_logged", "rescaled"] | None = Field(
        default=None, description="as_logged, or rescaled from [-1, 1] to the environment's box"
    )
    eval_noise: float | None = Field(default=None, gt=0, description="the noise of exploration")
    eval_batches: int | None = Field(default=None, ge=1, description="held-out batches in an evaluation")
    eval_batch_size: int | None = Field(default=None, ge=1, description="rows in each held-out batch")
    metrics: list[str] | None = Field(default=None, description="the held-out metrics to work out; by default, all")
    success_return: float | None = Field(
        default=None, description="the return that makes an episode a success, for soft_opc"
    )
    estimators: list[Estimator] = Field(default=[], description="off-policy estimates to make when evaluating")
    fqe_steps: int = Field(default=4000, ge=1, description="gradient steps of fitted Q evaluation")
    model_steps: int | None = Field(
        default=None, ge=1, description="gradient steps of the learned models; by default, by the log's size"
    )
    horizon: int | None = Field(
        default=None, ge=1, description="the steps that a verdict counts; by default, an episode's"
    )
    discount: float | None = Field(default=None, ge=0, le=1, description="the discount of a verdict")


class Settings(Scoring, Online, Processing, Splitting, Streaming, Reading):
    """Every setting under `offline`. docs/reference/settings.md is generated from them."""

    steps: int = Field(default=10_000, ge=1, description="updates to make")
    chunk_steps: int | None = Field(default=None, ge=1, description="actions of a chunk to play; by default, all")
    keep_best: float = Field(
        default=1.0, gt=0, le=1, description="the fraction of training episodes to keep, by return"
    )
    limit_price: float | None = Field(
        default=None, gt=0, description="standard deviations of reward to take off for each one of a limited column"
    )
    mix: list[Annotated[float, Field(gt=0)]] | None = Field(
        default=None, min_length=1, description="each source's share of every batch"
    )
    prefetch: int = Field(
        default=4, ge=1, description="batches, or chunks of them, that a background thread keeps ready"
    )
    iter_batches_kwargs: dict[str, Any] = Field(default={}, description="further arguments of Ray Data's iter_batches")
    accelerate: bool = Field(default=True, description="false turns off every speed-up")
    precision: Literal["fp32", "bf16"] = Field(default="fp32", description="fp32 or bf16")
    compare_every: int = Field(
        default=500, ge=1, description="updates between checks that the learners' weights are equal"
    )
    eval_every: int = Field(default=1000, ge=1, description="updates between evaluations")
    env: str | None = Field(default=None, description="a Gymnasium id, or module:function, to play in")
    eval_episodes: int = Field(default=10, ge=1, description="episodes to play at each evaluation")
    score_range: tuple[float, float] | None = Field(
        default=None, description="the returns that a report scores as 0 and 100"
    )
    best_by: str | None = Field(default=None, min_length=1, description="the metric that picks the best checkpoint")
    patience: int | None = Field(
        default=None, ge=1, description="evaluations with no better score, after which the run ends"
    )
    log_every: int = Field(default=100, ge=1, description="updates between lines of training metrics")
    wandb: str | None = Field(
        default=None, min_length=1, description="a Weights & Biases project to send the metrics to"
    )
    checkpoint_every: int = Field(default=1000, ge=1, description="updates between checkpoints")
    keep_checkpoints: int = Field(default=5, ge=2, description="periodic checkpoints to keep")
    resume: bool = Field(default=False, description="go on from the newest checkpoint")
    init_from: str | None = Field(
        default=None, min_length=1, description="RUN or RUN:CHECKPOINT, whose weights to start from"
    )
    timeout: float = Field(default=300.0, gt=0, description="seconds that a dataset or a node may make no progress")


def reading_of(given: Mapping[str, Any]) -> Reading:
    """None stands for a setting's default."""
    try:
        return Reading(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise SettingError(f"{first['loc'][0]} is {first['input']!r}. {first['msg']}.") from None


def settings_of(cfg: Config) -> Settings:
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
    """Return the value of the first dotted key that the config sets."""
    for key in keys:
        value = cfg
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        if value is not None:
            return value
    return default


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Return a new config in which each layer overrides those before it."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            below = result.get(key)
            result[key] = (
                merged(below if isinstance(below, dict) else {}, value) if isinstance(value, Mapping) else value
            )
    return result


def nested(key: str, value: Any) -> dict[str, Any]:
    """Return a config that sets one dotted key."""
    first, _, rest = key.partition(".")
    return {first: nested(rest, value) if rest else value}


def source_of(init_from: str) -> tuple[Path, str]:
    """Return the run's folder and the checkpoint's name."""
    run, _, name = (init_from, "", "final") if Path(init_from).expanduser().exists() else init_from.rpartition(":")
    if not Path(run or name, "config.yaml").expanduser().is_file():
        raise SettingError(f"There is no run at {run or name} to start from.")
    return Path(run).expanduser(), name


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise SettingError(f"{name} must be a whole number of {least} or more, not {value!r}.")
    return int(value)


def batch_size_of(cfg: Config) -> int:
    value = lookup(cfg, "policy.batch_size", "policy.learn.batch_size")
    return whole_number("policy.batch_size or policy.learn.batch_size", value)


def seed_of(cfg: Config) -> int:
    return whole_number("seed", lookup(cfg, "seed", default=0), least=0)


def discount_of(cfg: Config) -> float:
    value = lookup(cfg, "policy.discount_factor", "policy.learn.discount_factor", default=USUAL_DISCOUNT)
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise SettingError(f"The policy's discount_factor must lie between 0 and 1, not {value!r}.")
    return float(value)
