"""What the author of an algorithm declares, and may call. What ding_ext alone needs is in adapter.py and builder.py."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ding_ext.algorithms import batches
from ding_ext.algorithms import settings as declared
from ding_ext.algorithms.losses import times_rows, weighted_mean
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import SettingError
from ding_ext.models.ensemble import Ensemble
from ding_ext.tree import Tree, map_tree, slice_rows


class PolicyView:
    """Reads DI-engine's private attributes. An object that is only a `learn_mode` has none of them."""

    policy: Any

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


class Algorithm(PolicyView):
    """Subclass it, declare what is below, and decorate the class with `register_algorithm(name)`.

    docs/reference/algorithms.md has the rules. Attributes that `set_up` puts on `self` are saved in checkpoints.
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
    #: True in a class's own body asks for its update to be recorded and replayed. A subclass must ask again.
    replay: ClassVar[bool] = False
    #: True gives `update` the `ensemble`, which the trainer fits to the training rows before the first update.
    model_based: ClassVar[bool] = False
    #: True if it learns to keep the log's limits. Otherwise training warns that they are only judged.
    keeps_limits: bool = False

    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter
        self.policy = adapter.policy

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

    def initial_state(self, rows: int) -> Tree:
        """Return a recurrent algorithm's state at the start of that many episodes: a tensor, or a tuple of them."""
        raise NotImplementedError

    def remember(self, obs: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Read (B, T, size) observations, and return (B, T, ...) outputs and the state after them, as nn.GRU does.

        Declaring it makes the algorithm recurrent. `act` and the three methods below then get an output as their `obs`.
        """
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
    def updates(self) -> int:
        """The number of updates made so far."""
        self._adapter.engine.read_count(None)
        return self._adapter.update_count

    def every(self, period: int) -> bool:
        """Say whether this is update number `period`, twice that, and so on."""
        self._adapter.engine.read_count(period)
        return (self._adapter.update_count + 1) % period == 0

    def after(self, updates: int) -> bool:
        """Say whether that many updates have been made, and so a later phase of training has begun."""
        self._adapter.engine.read_phase(updates)
        return self._adapter.update_count >= updates

    @property
    def ensemble(self) -> Ensemble:
        """The learned dynamics of a `model_based` algorithm. Only `update` may use them."""
        if self._adapter.ensemble is None:
            raise SettingError(
                f"{self._adapter.name} has no ensemble here. It is there in the `update` of an algorithm that declares "
                "model_based = True, while OfflineTrainer trains it."
            )
        return self._adapter.ensemble

    def step(self, optimizer: Optimizer, loss: Tensor, max_norm: float | None = None) -> None:
        """Descend the loss in the optimiser's own parameters, with gradients averaged over learners, then clipped."""
        engine, pictures = self._adapter.engine, self._adapter.pictures
        if pictures is not None:
            pictures.learn_from(loss, engine.step, max_norm)
        engine.step(optimizer, loss, max_norm)

    def unrolled(self, batch: Batch) -> Batch:
        """Return the windows with `remember`'s outputs as `obs` and `next_obs`. Each starts from the initial state."""
        state = self.initial_state(len(batch["mask"]))
        if "next_obs" not in batch:
            return {**batch, "obs": self.remember(batch["obs"], state)[0]}
        path = map_tree(lambda obs, later: torch.cat([obs[:, :1], later], 1), batch["obs"], batch["next_obs"])
        outputs = self.remember(path, state)[0]
        return {**batch, "obs": slice_rows(outputs, np.s_[:, :-1]), "next_obs": slice_rows(outputs, np.s_[:, 1:])}

    @torch.no_grad()
    def follow(self, target: nn.Module, source: nn.Module, rate: float | Tensor) -> None:
        """Move the target network's parameters that share of the way to the source's."""
        moved: list[Tensor] = [*target.parameters()]
        rates: Any = [rate] * len(moved) if isinstance(rate, Tensor) else rate
        torch._foreach_lerp_(moved, [*source.parameters()], rates)

    def priorities(self, values: Tensor | Sequence[Tensor], target: Tensor) -> dict[str, Tensor]:
        """Return `{"priority": ...}` for the update's outputs if a sampler wants it, and otherwise nothing.

        It is each row's absolute TD error, averaged over critics. `values` are (B,) or (critics, B), and `target` (B,).
        """
        if not self._adapter.wants_priorities:
            return {}
        with torch.no_grad():
            values = values if isinstance(values, Tensor) else torch.stack(list(values))
            return {"priority": (values - target).abs().reshape(-1, len(target)).mean(0)}

    def mean(self, values: Tensor, batch: Batch) -> Tensor:
        """Average (B, ...) or (critics, B) values, with each row multiplied by the batch's `weight` if it has one."""
        return weighted_mean(values, batch)

    def pull(self, values: Tensor, batch: Batch) -> Tensor:
        """Mark (B, ...) values as behaviour regularisation. They stay as they are offline, and are annealed online."""
        if (share := batch.get(batches.PULL)) is None:
            return values
        return times_rows(values, share.view(-1))
