"""What ding_ext needs to know of an algorithm before there is a policy: how to configure, check and build one."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from ding_ext.algorithms import pictures
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.batches import TRANSITION, BatchSpec, flat
from ding_ext.algorithms.memory import is_recurrent
from ding_ext.algorithms.settings import LogInfo, check_values, start_schedules
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import DataError, SettingError
from ding_ext.gpu import gpu_works
from ding_ext.protocols import Config
from ding_ext.settings import Settings, lookup
from ding_ext.spec.spec import MASK, NO_REWARDS, Spec


class Builder:
    """The part of an Adapter that needs no policy. In every method, `cfg` is the config's `policy` part."""

    #: Whether the model takes an observation that is one image. DI-engine's do only with discrete actions.
    takes_images: ClassVar[bool] = False
    #: Whether it learns mixed actions. Its model then takes `label_counts`, and its adapter has `mixed_action`.
    takes_mixed: ClassVar[bool] = False
    #: The command's defaults under `offline`.
    offline_defaults: ClassVar[Config] = {}
    #: How rewards are brought to a size of one: by their root mean square, or centred too where that is safe.
    reward_scaling: ClassVar[Literal["scale", "standardise"]] = "scale"
    #: The default of `offline.online_pull`.
    online_pull: ClassVar[float] = 0.1
    #: False if it is known to have no behaviour regularisation that online training anneals (`Algorithm.pull`).
    anneals_regularisation: ClassVar[bool] = True
    #: Whether it is conditioned on returns, and so needs rewards though its batches have no such column.
    reads_returns: ClassVar[bool] = False

    def __init__(self, algorithm_class: type[Algorithm]) -> None:
        self.algorithm_class = algorithm_class

    @property
    def has_encoder(self) -> bool:
        """Whether the model takes a state and pictures together. If not, `Pictures` makes one vector of them."""
        networks = getattr(self.algorithm_class, "networks", None)
        return networks is not None and "images" in inspect.signature(networks).parameters

    @property
    def only_clones(self) -> bool:
        """Whether it is known not to learn from rewards."""
        columns = self.algorithm_class.batch_spec.columns
        return bool(columns) and "reward" not in columns and not self.reads_returns

    @property
    def takes_pictures(self) -> bool:
        """An encoder in front of the model learns only in a declared update, and no ensemble predicts pictures."""
        if self.algorithm_class.model_based:
            return False
        return self.has_encoder or self.algorithm_class.update is not Algorithm.update

    def obs_shape(self, log: LogInfo) -> int | list[int]:
        """Return the model's `obs_shape`, which counts the features of an encoder in front of it."""
        if self.has_encoder or not isinstance(log.obs_shape, int):
            return log.obs_shape
        return log.obs_shape + pictures.FEATURES * len(log.images)

    def encoder_settings(self, cfg: Config) -> list[str]:
        """Return the names under `model` that belong to an encoder in front of the model, if there is one."""
        if self.has_encoder or not lookup(cfg, "model.images"):
            return []
        names = (name for name in pictures.SETTINGS if name not in self.algorithm_class.settings)
        return ["images", *(name.removeprefix("model.") for name in names)]

    def needs(self, log: LogInfo) -> dict[str, Any]:
        """Return the settings that the policy cannot be built without."""
        model: dict[str, Any] = {"obs_shape": self.obs_shape(log), "action_shape": log.action_shape}
        if self.algorithm_class.actions == "both" and hasattr(self.algorithm_class, "networks"):
            model["discrete"] = log.discrete
        if log.images:
            model["images"] = log.images
        if log.label_counts:
            model["label_counts"] = list(log.label_counts)
        return {"model": model}

    def check(self, cfg: Config) -> None:
        """Refuse settings that are out of bounds, or do not go together. Schedules become their first values."""
        start_schedules(self.algorithm_class.settings, cfg)
        check_values(self.algorithm_class.settings, cfg, of_model=False)
        if is_recurrent(self.algorithm_class) and lookup(cfg, "nstep", default=1) != 1:
            raise SettingError("A recurrent algorithm's windows have each step's own reward. Leave policy.nstep at 1.")

    def model_class(self, cfg: Config) -> Callable[..., nn.Module] | None:
        """Return the model to build from `cfg.model`, for a policy that cannot build its own."""
        return None

    def build(self, policy_class: Any, cfg: Any, model: nn.Module | None) -> Any:
        """Return a policy that learns and acts. It has no collect mode, as several offline policies crash on it."""
        start_schedules(self.algorithm_class.settings, cfg)
        if cfg.get("cuda") and torch.cuda.is_available() and not gpu_works():
            cfg["cuda"] = False
        if model is None and (model_class := self.model_class(cfg)) is not None:
            model = model_class(**cfg["model"])
        return policy_class(cfg, model=model, enable_field=["learn", "eval"])

    def batch_spec_for(self, cfg: Config) -> BatchSpec:
        spec = self.algorithm_class.batch_spec
        looks_ahead = is_recurrent(self.algorithm_class) and "next_obs" in spec.columns
        return replace(spec, next_action=True) if looks_ahead else spec

    def served(self, cfg: Config, batch: Batch) -> Batch | list[Tensor]:
        """Return the batch as a fetcher gives it, which DI-engine's own trainer can take too."""
        if self.algorithm_class.batch_spec.flat_actions and "action" in batch:
            batch["action"] = flat(batch["action"])
        return batch

    def require_rewards(self, spec: Spec, name: str) -> None:
        if not spec.objective.rewarded and ("reward" in self.algorithm_class.batch_spec.columns or self.reads_returns):
            raise DataError(f"{name} learns from rewards. {NO_REWARDS} Cloning needs none: --policy bc.")

    def check_chunks(self, settings: Settings, n_step: int, spec: BatchSpec) -> None:
        chunk = settings.action_chunk
        if (settings.chunk_steps or 0) > (chunk or 0):
            raise SettingError(f"offline.chunk_steps needs an offline.action_chunk of {settings.chunk_steps} or more.")
        if chunk and n_step > 1:
            raise SettingError("offline.action_chunk sets the steps of a target. Leave policy.nstep at 1.")
        if chunk and (spec.window or self.algorithm_class.actions == "discrete"):
            raise SettingError("offline.action_chunk is for continuous actions, and a policy that reads single rows.")

    def require_online(self, cfg: Config, name: str) -> None:
        spec = self.batch_spec_for(cfg)
        unavailable = set(spec.columns) - {*TRANSITION, MASK, "weight"}
        if self.algorithm_class.offline_only is not None:
            reason = self.algorithm_class.offline_only
        elif self.algorithm_class.model_based:
            reason = "Its ensemble is fitted once, to the log."
        elif spec.window or self.reads_returns:
            reason = "It learns from windows of whole episodes."
        elif self.only_clones:
            reason = "It does not learn from rewards, and so would only copy its own exploration."
        elif unavailable:
            reason = f"It needs a column {min(unavailable)}, which an environment does not give."
        else:
            return
        raise SettingError(f"{name} cannot learn online. {reason} rebrac and discrete_iql can.")
