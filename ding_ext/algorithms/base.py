"""What an algorithm declares. Training, evaluation, estimates, acting and export ask nothing else about a policy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ding_ext.algorithms import batches
from ding_ext.algorithms import settings as declared
from ding_ext.algorithms.engine import Engine
from ding_ext.algorithms.settings import LogInfo, check_values
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import DataError, SettingError
from ding_ext.patches import Patches
from ding_ext.protocols import Config
from ding_ext.settings import Settings, discount_of, lookup
from ding_ext.spec.spec import MASK, NO_REWARDS, Spec
from ding_ext.tree import Tree, map_tree
from ding_ext.upload import send

Outputs = dict[str, Any]


def as_listed(outputs: Outputs) -> Outputs:
    """DI-engine's policies give the rows' priorities as a list."""
    priority = outputs.get("priority")
    return {**outputs, "priority": priority.tolist()} if isinstance(priority, Tensor) else outputs


class Algorithm:
    """Subclass it, declare what is below, and decorate the class with `register_algorithm(name)`.

    docs/algorithms.md explains each member. Attributes that `set_up` puts on `self` are saved in checkpoints.
    """

    Setting: TypeAlias = declared.Setting
    BatchSpec: TypeAlias = batches.BatchSpec

    #: The DI-engine policy that this describes. Left out, one is made from `networks` and registered with DI-engine.
    policy_class: ClassVar[Any]
    #: Builds the model from `obs_shape`, `action_shape` and the settings under `model`.
    networks: ClassVar[Callable[..., nn.Module]]
    actions: ClassVar[Literal["continuous", "discrete", "both"]] = "continuous"
    #: By their dotted place in `cfg.policy`, such as "learn.batch_size".
    settings: ClassVar[Mapping[str, declared.Setting]] = {}
    batch_spec: ClassVar[batches.BatchSpec] = batches.BatchSpec()
    #: Online, this noise is added to `act`: a standard deviation, or the chance of a random discrete action. With
    #: None the policy draws from `distribution`, or has a noise of 0.1 if that gives none.
    exploration_noise: ClassVar[float | None] = None
    #: The reason why it cannot learn online, if it cannot.
    offline_only: ClassVar[str | None] = None

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.set_up()
        #: Loading puts every network in eval mode. These go back to training; those that began in eval mode stay so.
        self._in_training = tuple(name for name, part in vars(self).items() if getattr(part, "training", False))

    def set_up(self) -> None:
        """Make the optimisers and target networks."""

    def schedule(self) -> None:
        """Run before each update, for what follows `self.updates`, such as a learning rate."""

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the losses at the present weights, and change nothing."""
        raise NotImplementedError

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """Learn from a batch by `step` and `follow`, and return the metrics to log."""
        raise NotImplementedError

    def act(self, obs: Tree) -> Tensor:
        """Return (B, ...) greedy actions: in [-1, 1], or the indices of discrete ones."""
        raise NotImplementedError

    def distribution(self, obs: Tree) -> Any:
        """Return what the policy draws from when it explores, as a torch distribution; or None."""
        return None

    def action_values(self, obs: Tree, mask: Tensor | None = None) -> Tensor | None:
        """Return (B, actions) scores, of which the greedy discrete action has the highest; or None.

        Those that the mask forbids are ruled out afterwards. It is given for scores that depend on it.
        """
        return None

    def q_values(self, obs: Tree, action: Tensor) -> Tensor | None:
        """Return the values of actions, (B,) or (critics, B); or None if there is no critic."""
        return None

    @property
    def model(self) -> Any:
        return getattr(self.policy, "_model", None)

    @property
    def cfg(self) -> Any:
        """The config's `policy` part."""
        return getattr(self.policy, "_cfg", {})

    @property
    def device(self) -> torch.device:
        return torch.device(getattr(self.policy, "_device", "cpu"))

    @property
    def updates(self) -> int:
        """The number of updates made so far."""
        self._engine.read_count(None)
        return self._count

    def every(self, period: int) -> bool:
        """Say whether this is update number `period`, twice that, and so on."""
        self._engine.read_count(period)
        return (self._count + 1) % period == 0

    def step(self, optimizer: Optimizer, loss: Tensor, max_norm: float | None = None) -> None:
        """Descend the loss in the optimiser's own parameters, with gradients averaged over learners, then clipped."""
        self._engine.step(optimizer, loss, max_norm)

    @torch.no_grad()
    def follow(self, target: nn.Module, source: nn.Module, rate: float) -> None:
        """Move the target network's parameters that share of the way to the source's."""
        torch._foreach_lerp_([*target.parameters()], [*source.parameters()], rate)

    def mean(self, values: Tensor, batch: Batch) -> Tensor:
        """Average (B, ...) values, with each row multiplied by the batch's `weight` if it has one."""
        weight = batch.get("weight")
        if weight is not None:
            values = values * weight.view(*weight.shape, *[1] * (values.ndim - weight.ndim))
        return values.mean()

    def pull(self, values: Tensor, batch: Batch) -> Tensor:
        """Mark (B, ...) values as a pull towards the data. They stay as they are offline, and fade online."""
        if (share := batch.get(batches.PULL)) is None:
            return values
        return values * share.view(-1, *[1] * (values.ndim - 1))

    # The rest is for ding_ext alone. It describes DI-engine's own policies, and may change.

    _engine = Engine()
    #: Overriding any of these makes an update the subclass's own.
    _update_methods: ClassVar[tuple[str, ...]] = ("_forward_learn",)
    #: Whether DI-engine's model takes images, which it does only with discrete actions.
    _takes_images: ClassVar[bool] = False
    #: Whether its model has encoders for a state and pictures.
    _takes_pictures: ClassVar[bool] = False
    #: The command's defaults under `offline`.
    _offline_defaults: ClassVar[Config] = {}
    #: How rewards are brought to a size of one: by their root mean square, or centred too where that is safe.
    _reward_scaling: ClassVar[Literal["scale", "standardise"]] = "scale"
    #: The scaling that loaded weights were trained with.
    _scaler: Any = None
    #: For a policy that acts on a history: a subclass of acting.Actor that keeps it.
    _history: ClassVar[Any] = None

    @classmethod
    def _needs(cls, log: LogInfo) -> dict[str, Any]:
        """Return the settings that the policy cannot be built without."""
        kind = {"discrete": log.discrete} if cls.actions == "both" and hasattr(cls, "networks") else {}
        images = {"images": log.images} if log.images else {}
        return {"model": {"obs_shape": log.obs_shape, "action_shape": log.action_shape, **kind, **images}}

    @classmethod
    def _check(cls, cfg: Config) -> None:
        """Refuse settings that are out of bounds, or do not go together."""
        check_values(cls.settings, cfg, of_model=False)

    @classmethod
    def _model_class(cls, cfg: Config) -> Callable[..., nn.Module] | None:
        """Return the model to build from `cfg.model`, for a policy that cannot build its own."""
        return None

    @classmethod
    def _build(cls, policy_class: Any, cfg: Any, model: nn.Module | None) -> Any:
        """The collect mode is left out, as several offline policies crash on it."""
        if model is None and (model_class := cls._model_class(cfg)) is not None:
            model = model_class(**cfg["model"])
        return policy_class(cfg, model=model, enable_field=["learn", "eval"])

    @classmethod
    def _spec(cls, cfg: Config) -> batches.BatchSpec:
        return cls.batch_spec

    @classmethod
    def _require_rewards(cls, schema: Spec, name: str) -> None:
        if not schema.rewarded and ("reward" in cls.batch_spec.columns or cls._history is not None):
            raise DataError(f"{name} learns from rewards. {NO_REWARDS} Cloning needs none: --policy bc.")

    @classmethod
    def _check_chunks(cls, settings: Settings, n_step: int, spec: batches.BatchSpec) -> None:
        chunk = settings.action_chunk
        if (settings.chunk_steps or 0) > (chunk or 0):
            raise SettingError(f"offline.chunk_steps needs an offline.action_chunk of {settings.chunk_steps} or more.")
        if chunk and n_step > 1:
            raise SettingError("offline.action_chunk sets the steps of a target. Leave policy.nstep at 1.")
        if chunk and (spec.window or cls.actions == "discrete"):
            raise SettingError("offline.action_chunk is for continuous actions, and a policy that reads single rows.")

    @classmethod
    def _require_online(cls, cfg: Config, name: str) -> None:
        spec, reason = cls._spec(cfg), cls.offline_only
        if reason is None and (spec.window or cls._history is not None):
            reason = "It learns from windows of whole episodes."
        elif reason is None and spec.columns and "reward" not in spec.columns:
            reason = "It does not learn from rewards, and so would only copy its own exploration."
        elif reason is None and (others := sorted(set(spec.columns) - {*batches.TRANSITION, MASK, "weight"})):
            reason = f"It needs a column {others[0]}, which an environment does not give."
        if reason is not None:
            raise SettingError(f"{name} cannot learn online. {reason} rebrac and discrete_iql can.")

    @classmethod
    def _served(cls, cfg: Config, batch: Batch) -> Batch | list[Tensor]:
        """Return the batch as a fetcher gives it, which DI-engine's own trainer can take too."""
        if cls.batch_spec.flat_actions and "action" in batch:
            batch["action"] = batches.flat(batch["action"])
        return batch

    @property
    def _noise_size(self) -> int:
        """The standard normal numbers that an action is made from, by `_act_with`."""
        return 0

    def _act_with(self, obs: Tree, noise: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def _name(self) -> str:
        return type(self.policy).__name__

    @property
    def _count(self) -> int:
        return getattr(self.policy, "_forward_learn_cnt", 0)

    @property
    def _gamma(self) -> float:
        gamma = getattr(self.policy, "_gamma", None)
        return discount_of({"policy": self.cfg}) if gamma is None else gamma

    @property
    def _discrete(self) -> bool | None:
        """Whether this policy is set up for discrete actions; None if that is not known."""
        return None if self.actions == "both" else self.actions == "discrete"

    def _normalised_mean(self, values: Tensor, batch: Batch) -> Tensor:
        """Return the mean of (B,) values in units of their mean size, which passes no gradient."""
        size = self.mean(values.detach().abs(), batch)
        if "weight" in batch:
            size = (size / batch["weight"].mean().clamp(min=1e-12)).clamp(min=1e-12)
        return self.mean(values, batch) / size

    def _overrides(self, method: str) -> bool:
        own = getattr(type(self.policy), method, None) is not getattr(self.policy_class, method, None)
        return own or method in getattr(self.policy, "__dict__", ())

    def _declares_update(self) -> bool:
        """Say whether `update` does what the policy's `_forward_learn` would, with these settings."""
        if type(self).update is Algorithm.update or self.cfg.get("priority_IS_weight"):
            return False
        return not any(map(self._overrides, self._update_methods))

    def _columns(self, data: Any) -> Batch:
        """Return any fetcher's batch as a dict, checked."""
        if isinstance(data, list) and isinstance(data[0], Tensor):
            raise DataError(f"{self._name} needs rows that are dicts of obs, action and so on, not tuples.")
        batch = {name: values for name, values in batches.as_dict(data).items() if values is not None}
        batch = map_tree(batches.aligned, batch)
        batches.require_columns(self._spec(self.cfg), batch, self._name)
        if torch.is_tensor(action := batch.get("action")) and action.is_floating_point() == self._discrete:
            needs, has = ("discrete", "continuous") if self._discrete else ("continuous", "discrete")
            raise DataError(
                f"{self._name} is set up for {needs} actions, but the data's are {has}. "
                "`ding-ext settings` lists the kind of action that each algorithm takes."
            )
        if self.batch_spec.flat_actions:
            batch["action"] = batches.flat(batch["action"])
        if "weight" in batch and self.batch_spec.window is None:
            batch["weight"] = batch["weight"].reshape(-1).float()
        return batch

    def _batch(self, data: Any) -> Batch:
        """Return any fetcher's batch as `losses` and `update` take it."""
        return self._completed(self._inputs(data))

    def _inputs(self, data: Any) -> Batch:
        batch, device = self._columns(data), self.device
        if device.type == "cpu":
            return batch
        return map_tree(lambda values: send(values, device) if torch.is_tensor(values) else values, batch)

    def _completed(self, batch: Batch) -> Batch:
        """Add what follows from the columns. It is work on tensors alone, and is recorded with the update."""
        if self.batch_spec.window is not None:
            return batch
        for name in ("action", "next_action"):
            if name in batch and batch[name].ndim == 1 and batch[name].is_floating_point():
                batch[name] = batch[name] if self.batch_spec.flat_actions else batch[name][:, None]
        if "next_action" in batch and "next_action_known" not in batch:
            batch["next_action_known"] = torch.ones(len(batch["next_action"]), device=self.device)
        if "done" in self.batch_spec.columns:
            if lookup(self.cfg, "learn.ignore_done"):
                batch["done"] = torch.zeros_like(batch["done"])
            batch["reward"], batch["discount"] = batches.reward_and_discount(batch, self._gamma)
        return batch

    def _stock_update(self, data: Any) -> Any:
        forward = getattr(self.policy, "learn_mode", self.policy).forward
        try:
            return forward(self._stock_batch(data))
        except KeyError as error:
            if not getattr(forward, "__module__", "").startswith("ding."):
                raise
            raise DataError(
                f"{self._name} reads {error} in its update, and a log's batches have no such thing. It was written "
                "for the data of DI-engine's own collectors. `ding-ext settings` lists the offline algorithms."
            ) from error

    def _stock_batch(self, data: Any) -> Any:
        """Return any fetcher's batch as the policy's `_forward_learn` takes it."""
        batch = self._columns(data)
        if self.cfg.get("priority_IS_weight") and "action" in batch and not {"IS", "priority_IS"} & set(batch):
            batch["IS"] = batch.get("weight", torch.ones(len(batch["action"])))  # rows are drawn uniformly
        return batches.treetensor(self._stock_columns(batch))

    def _stock_columns(self, batch: Batch) -> Batch:
        return batch

    def _has_weights(self, data: Any) -> bool:
        """Say whether the batch has row weights that the policy's `_forward_learn` may not use in every loss."""
        return "weight" in self._columns(data)

    def _has_mask(self, data: Any) -> bool:
        """Say whether the batch has an action mask, which DI-engine's updates do not read."""
        return self._discrete is True and not self._spec(self.cfg).window and MASK in self._columns(data)

    def _is_online(self, data: Any) -> bool:
        """Say whether the batch asks for less of a pull, which DI-engine's updates do not read."""
        return not self._spec(self.cfg).window and batches.PULL in self._columns(data)

    def _patch_stock_update(self, patches: Patches) -> None:
        """Add what makes the policy's `_forward_learn` agree with `update`."""

    def _expect_every_loss(self, patches: Patches) -> None:
        """Make the next `_forward_learn` give all of its losses, also those that come only every so often."""
        patches.add(self, "every", lambda period: True)

    def _learn(self, batch: Batch, update: Callable[[Batch], Outputs]) -> Outputs:
        """Make one update. `update` is the method, or a recording of it."""
        for part in (self.model, getattr(self.policy, "_target_model", None), *map(vars(self).get, self._in_training)):
            if getattr(part, "training", True) is False:
                part.train()  # type: ignore[union-attr]
        self.schedule()
        outputs = update(batch)
        self.policy._forward_learn_cnt = self._count + 1
        return self._after_update(outputs)

    def _after_update(self, outputs: Outputs) -> Outputs:
        """Do what is no work on tensors, and add the outputs that DI-engine's policy gives beside its losses."""
        return outputs
