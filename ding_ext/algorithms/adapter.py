"""Joins an Algorithm to its DI-engine policy. The other packages ask the Adapter for all that an author need not know.

DI-engine keeps a policy's state in private attributes. Only this file, `PolicyView` and `di_engine/` read them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from treevalue import TreeValue

from ding_ext.algorithms import batches
from ding_ext.algorithms.base import Algorithm, PolicyView
from ding_ext.algorithms.builder import Builder
from ding_ext.algorithms.changes import Changes
from ding_ext.algorithms.distributions import MixedPolicy
from ding_ext.algorithms.engine import Engine
from ding_ext.algorithms.memory import Memory, is_recurrent
from ding_ext.algorithms.outputs import Outputs, finished
from ding_ext.algorithms.pictures import Pictures
from ding_ext.algorithms.windows import WindowOutput, act_on_last_steps, window_output
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import DataError, SettingError
from ding_ext.models.ensemble import Ensemble
from ding_ext.patches import Patches
from ding_ext.settings import discount_of, lookup
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK
from ding_ext.tree import Tree, map_tree
from ding_ext.upload import send

_ADAPTERS: "dict[type, type[Adapter]]" = {}
#: DI-engine's `eval_mode.forward`: from each environment's id and observation to its id and a dict with "action".
EvalForward = Callable[[dict[int, Any]], dict[int, Any]]


@dataclass
class Redirect:
    """Stands in for a method of one policy. It calls that method until it is given another `target`."""

    own: Callable[..., Any]
    target: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.target or self.own)(*args, **kwargs)


def redirect_eval_mode(policy: Any) -> None:
    """Call it before anybody takes the policy's `eval_mode`, which holds on to the methods that it finds."""
    policy._forward_eval, policy._reset_eval = Redirect(policy._forward_eval), Redirect(policy._reset_eval)


def own_method(method: Callable[..., Any]) -> Callable[..., Any]:
    return method.own if isinstance(method, Redirect) else method


class Adapter(Builder, PolicyView):
    """The defaults suit any Algorithm. A built-in one that differs has a subclass, which names it with `of`.

    The "declared" update is `Algorithm.update`, and the "stock" update is the policy's own `_forward_learn`.
    Nothing on an adapter is saved in checkpoints.
    """

    #: A policy subclass that overrides any of these has an update of its own.
    update_methods: ClassVar[tuple[str, ...]] = ("_forward_learn",)
    #: How many standard normal numbers `act_with_noise` makes an action from; 0 if acting draws no noise.
    noise_size = 0
    #: Whether updates are to return "priority". The trainer sets it before the first update.
    wants_priorities = False
    #: The encoder in front of a model that takes no pictures itself.
    pictures: Pictures | None = None
    #: For a model-based algorithm. The trainer sets it for the length of an update.
    ensemble: Ensemble | None = None

    def __init_subclass__(cls, of: type[Algorithm]) -> None:
        _ADAPTERS[of] = cls

    def build(self, policy_class: Any, cfg: Any, model: nn.Module | None) -> Any:
        """The model is built without the settings of an encoder in front of it."""
        given = {name: cfg.model.pop(name) for name in self.encoder_settings(cfg) if name in cfg.model}
        try:
            policy = super().build(policy_class, cfg, model)
        finally:
            cfg.model.update(given)
        if given:
            adapter_of(attached_algorithm(self.algorithm_class, policy)).add_encoder(given)
        return policy

    def add_encoder(self, settings: dict[str, Any]) -> None:
        """The stock update knows no encoder, so the declared one takes its place, under DI-engine's trainer too."""
        if not self.declares_update():
            raise SettingError(
                f"With these settings {self.name} runs its own _forward_learn, which trains no encoder for pictures. "
                "Name a model that takes them, or set offline.obs_layout=flat."
            )
        self.pictures = Pictures(self.algorithm, settings)
        self._in_training.append("picture_encoder")
        if not self.is_declared:
            self.policy._forward_learn = Redirect(self.policy._forward_learn, self.declared_update)

    def attach(self, policy: Any) -> Algorithm:
        """Set the algorithm up on a policy. Until then, only the members of Builder work."""
        self.policy = policy
        self.engine = Engine()
        #: The processor that loaded weights were trained with.
        self.processor: Processor | None = None
        self.algorithm = self.algorithm_class(self)
        self.set_up()
        self.changes = Changes(self)
        with self.changes.setting_up():
            self.algorithm.set_up()
        #: Loading puts every network in eval mode. These go back to training; those that began in eval mode stay so.
        self._in_training = [name for name, part in vars(self.algorithm).items() if getattr(part, "training", False)]
        return self.algorithm

    def set_up(self) -> None:
        """Mend or refuse the policy, once."""

    @property
    def name(self) -> str:
        return type(self.policy).__name__

    @property
    def is_declared(self) -> bool:
        """Whether the policy was made from the algorithm, and so keeps no setting of its own."""
        return hasattr(self.policy, "_algorithm_class")

    def count_update(self) -> None:
        self.policy._forward_learn_cnt = self.update_count + 1

    def set_device(self, device: torch.device) -> None:
        self.policy._device = str(device)

    @property
    def update_count(self) -> int:
        return getattr(self.policy, "_forward_learn_cnt", 0)

    @property
    def gamma(self) -> float:
        gamma = getattr(self.policy, "_gamma", None)
        if gamma is None:
            gamma = lookup(self.cfg, "discount_factor", "learn.discount_factor")
            return gamma if torch.is_tensor(gamma) else discount_of({"policy": self.cfg})  # type: ignore[return-value]
        return gamma

    @property
    def discrete(self) -> bool | None:
        """Whether the policy is set up for discrete actions; None if that is not known."""
        return None if self.algorithm.actions == "both" else self.algorithm.actions == "discrete"

    def overrides(self, method: str) -> bool:
        """Say whether the user has replaced this method of the algorithm's policy class, in a subclass or by hand."""
        if getattr(type(self.policy), method, None) is not getattr(self.algorithm.policy_class, method, None):
            return True
        replaced = getattr(self.policy, "__dict__", {}).get(method)
        return replaced is not None and not isinstance(replaced, Redirect)

    # Acting

    @property
    def can_act(self) -> bool:
        return "eval" in getattr(self.policy, "_enable_field", ())

    def require_eval_mode(self) -> None:
        if not self.can_act:
            raise SettingError("The policy cannot act. Build it with enable_field=['learn', 'eval'].")

    @property
    def acts_as_declared(self) -> bool:
        """Whether the algorithm's `act` gives the policy's actions. If not, they come from `own_eval_forward`."""
        return type(self.algorithm).act is not Algorithm.act and not self.overrides("_forward_eval")

    @property
    def own_eval_forward(self) -> EvalForward:
        """The policy's `eval_mode.forward` with no redirect. It works in the policy's units."""
        return own_method(self.policy.eval_mode.forward)

    def reset_own_eval_mode(self, *envs: list[int] | None) -> None:
        """Tell the policy itself that the episodes of these environments, or of all, have ended."""
        own_method(self.policy.eval_mode.reset)(*envs)

    def install_eval_mode(self, forward: EvalForward, reset: Callable[..., None]) -> None:
        """Make a redirected eval mode call these. A method that the user has since replaced stays theirs."""
        for method, target in ((self.policy._forward_eval, forward), (self.policy._reset_eval, reset)):
            if isinstance(method, Redirect):
                method.target = target

    def encoded(self, obs: Tree) -> Tree:
        """Return processed observations as the algorithm takes them: as one vector, if an encoder is in front of it."""
        return obs if self.pictures is None or isinstance(obs, Tensor) else self.pictures.encoder(obs)

    @cached_property
    def memory(self) -> Memory | None:
        return Memory(self.algorithm) if is_recurrent(self.algorithm_class) else None

    @property
    def label_counts(self) -> Sequence[int]:
        """The widths of the one-hots of a mixed action; none for any other."""
        return lookup(self.cfg, "model.label_counts", default=()) if self.takes_mixed else ()

    def mixed_policy(self, obs: Tree, mask: Tensor | None) -> MixedPolicy | None:
        """With `label_counts`: the policy's own distribution at these observations, if it has one."""
        return None

    def mixed_action(self, obs: Tree, mask: Tensor | None) -> Tensor:
        """With `label_counts`: its greedy actions."""
        policy = self.mixed_policy(obs, mask)
        assert policy is not None
        return policy.mode()

    def act_with_noise(self, obs: Tree, noise: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def window(self) -> int:
        """How many of an episode's last steps `act_on_windows` looks at; 0 if the policy acts on one observation."""
        return 0 if self._window_output is None else self.algorithm.batch_spec.window or 0

    @cached_property
    def _window_output(self) -> WindowOutput | None:
        window = self.algorithm.batch_spec.window
        return window_output(self.algorithm, window) if window and self.acts_as_declared and not self.memory else None

    @property
    def target_return(self) -> float | None:
        """The return that a return-conditioned policy is prompted with, in the rewards of training; or None."""
        return None

    def act_on_windows(self, steps: Batch) -> Tensor:
        """Act at the last real step of each window. It keeps no state, and can be exported.

        For B episodes and any T from 1 to `window`, oldest step first, `steps` holds:

        - `length`, (B,) int64: the number of real steps, from 1 to T. The last of them is the step to act at.
          Padding comes after them, and may hold any finite observations and valid actions and timesteps.
        - `obs`, (B, T, ...): processed and `encoded` observations.
        - `action`: the actions taken, (B, T, size) in [-1, 1] or (B, T) int64. The last real step's is not read.
        - `return_to_go`, (B, T): the target return less the rewards before each step, in the rewards of training.
        - `timestep`, (B, T) int64: each step's number in its episode, from 0.

        Return (B, size) continuous actions, or (B, actions) scores whose highest is the greedy discrete action.
        """
        if self._window_output is None:
            raise SettingError(f"{self.name} acts on one observation, not on a window.")
        return act_on_last_steps(self.algorithm, self._window_output, self.window, steps["obs"], steps["length"])

    def actions_in(self, batch: Batch) -> Tensor | None:
        """Return the (B, T, ...) greedy actions at every step of a `batch` of training windows, if they are known."""
        return None

    # The declared update

    def declares_update(self) -> bool:
        """Say whether the declared update does what the stock one would, with these settings."""
        if type(self.algorithm).update is Algorithm.update or self.cfg.get("priority_IS_weight"):
            return False
        return not any(map(self.overrides, self.update_methods))

    def columns(self, data: Any) -> Batch:
        """Return any fetcher's batch as a dict, checked."""
        if isinstance(data, list) and isinstance(data[0], Tensor):
            raise DataError(f"{self.name} needs rows that are dicts of obs, action and so on, not tuples.")
        spec = self.batch_spec_for(self.cfg)
        batch = {name: values for name, values in batches.as_dict(data).items() if values is not None}
        batch = map_tree(batches.aligned, batch)
        batches.require_columns(spec, batch, self.name)
        batches.require_kind(batch.get("action"), self.discrete, self.name)
        if spec.flat_actions:
            batch["action"] = batches.flat(batch["action"])
        if "weight" in batch and spec.window is None:
            batch["weight"] = batch["weight"].reshape(-1).float()
        return batch

    def inputs(self, data: Any) -> Batch:
        """Return any fetcher's batch as checked columns on the policy's device."""
        batch = self.columns(data)
        if (device := self.device).type == "cpu":
            return batch
        return map_tree(lambda values: send(values, device) if torch.is_tensor(values) else values, batch)

    def completed(self, batch: Batch) -> Batch:
        """Add to `inputs` what follows from them. It is work on tensors alone, and is recorded with the update."""
        spec = self.algorithm.batch_spec
        if self.pictures is not None:
            batch = self.pictures.encoded(batch, in_windows=spec.window is not None)
        ignore_done = bool(lookup(self.cfg, "learn.ignore_done"))
        if spec.window is None:
            return batches.completed_transitions(batch, spec, self.gamma, ignore_done)
        looks_ahead = spec.next_action or is_recurrent(self.algorithm_class)
        return batches.completed_windows(batch, self.gamma, ignore_done) if looks_ahead else batch

    def batch(self, data: Any) -> Batch:
        """Return any fetcher's batch as the algorithm's `losses` and `update` take it."""
        return self.completed(self.inputs(data))

    def learn(self, batch: Batch, update: Callable[[Batch], Outputs]) -> Outputs:
        """Make one declared update. `update` is the algorithm's method, or a recording of it."""
        own = map(vars(self.algorithm).get, self._in_training)
        networks: list[Any] = [self.model, getattr(self.policy, "_target_model", None), *own]
        for network in networks:
            if getattr(network, "training", True) is False:
                network.train()
        self.changes.notice()
        self.algorithm.schedule()
        self.changes.notice()
        outputs = update(batch)
        if self.pictures is not None:
            self.pictures.finish(self.engine.step)
        self.count_update()
        outputs = self.after_update(outputs)
        self.changes.advance()
        return outputs

    def declared_update(self, data: Any) -> Outputs:
        """Make one declared update with autograd, on any fetcher's batch, as a policy's `_forward_learn` would."""
        return finished(self.learn(self.batch(data), self.algorithm.update))

    def after_update(self, outputs: Outputs) -> Outputs:
        """Do what cannot be recorded, and add the outputs that DI-engine's policy gives beside its losses."""
        return outputs

    # The stock update

    def stock_update(self, batch: Any) -> Any:
        """Run the policy's own update on a `stock_batch`."""
        forward = getattr(self.policy, "learn_mode", self.policy).forward
        try:
            return forward(batch)
        except KeyError as error:
            if not getattr(forward, "__module__", "").startswith("ding."):
                raise
            raise DataError(
                f"{self.name} reads {error} in its update, and a log's batches have no such thing. It was written "
                "for the data of DI-engine's own collectors. `ding-ext settings` lists the offline algorithms."
            ) from error

    def stock_batch(self, data: Any) -> Any:
        """Return any fetcher's batch as the stock update takes it."""
        batch = self.columns(data)
        if self.cfg.get("priority_IS_weight") and "action" in batch and not {"IS", "priority_IS"} & set(batch):
            batch["IS"] = batch.get("weight", torch.ones(len(batch["action"])))  # rows are drawn uniformly
        return batches.treetensor(self.stock_columns(batch))

    def stock_columns(self, batch: Batch) -> Batch:
        return batch

    def unread_by_stock_update(self, data: Any) -> set[str]:
        """Return the batch's columns that DI-engine's updates leave out of some losses, or of all."""
        unread = {"weight", batches.PULL, MASK} if self.discrete else {"weight", batches.PULL}
        return (unread & set(self.columns(data))) | ({"obs"} if self.pictures else set())

    def patch_stock_update(self, patches: Patches) -> None:
        """Add what makes the stock update agree with the declared one."""

    def expect_every_loss(self, patches: Patches) -> None:
        """Make the next stock update give all of its losses, also those that come only every few updates."""
        patches.add(self.algorithm, "every", lambda period: True)


class Generic(Algorithm):
    """For a policy that no Algorithm describes. It gets the fetcher's batch as it is, and runs its own update."""

    policy_class = object
    actions = "both"
    batch_spec = batches.BatchSpec(columns=())


class GenericAdapter(Adapter, of=Generic):
    takes_images = True

    def stock_batch(self, data: Any) -> Any:
        if not isinstance(data, TreeValue):
            return data
        return batches.treetensor(tree_map_only(Tensor, batches.aligned, data.json()))


def builder_of(algorithm_class: type[Algorithm]) -> Adapter:
    """Return an adapter that has no policy yet."""
    return next((_ADAPTERS[base] for base in algorithm_class.__mro__ if base in _ADAPTERS), Adapter)(algorithm_class)


def attached_algorithm(algorithm_class: type[Algorithm], policy: Any) -> Algorithm:
    """Return the algorithm that the policy holds. The first call checks the settings, and sets it up."""
    attributes = getattr(policy, "__dict__", {})
    if algorithm_class is Generic:  # any object may be such a policy, and may have an `_algorithm` of its own
        if getattr(attributes.get("_ding_ext_adapter"), "policy", None) is not policy:
            attributes["_ding_ext_adapter"] = adapter_of(builder_of(Generic).attach(policy))
        return attributes["_ding_ext_adapter"].algorithm
    if getattr(attributes.get("_algorithm"), "policy", None) is not policy:  # a copy shares the original's
        adapter = builder_of(algorithm_class)
        adapter.check(policy._cfg)
        policy._algorithm = adapter.attach(policy)
    return policy._algorithm


def adapter_of(algorithm: Algorithm) -> Adapter:
    return algorithm._adapter
