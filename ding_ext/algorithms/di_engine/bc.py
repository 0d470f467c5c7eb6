"""Behaviour cloning: regress continuous actions, classify discrete ones, or do both for mixed ones."""

from collections.abc import Sequence
from typing import Any

import torch
from ding.policy import BehaviourCloningPolicy
from torch import Tensor, nn
from torch.distributions import Categorical

from ding_ext.algorithms.adapter import Adapter, Outputs, Redirect
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.batches import BatchSpec, mask_forbidden
from ding_ext.algorithms.distributions import MixedPolicy
from ding_ext.algorithms.encoders import IMAGE_SETTINGS, EncodingModel, Images, features
from ding_ext.algorithms.networks import mlp
from ding_ext.algorithms.registry import describes
from ding_ext.algorithms.settings import ENCODER, LogInfo, Setting, batch_size, learning_rate, width
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import SettingError
from ding_ext.models.mixed import MixedActor
from ding_ext.protocols import Config
from ding_ext.settings import lookup
from ding_ext.spec.spec import MASK
from ding_ext.tree import Tree, map_tree


class PictureBCModel(EncodingModel):
    """It gives what DI-engine's own models for cloning do."""

    def __init__(
        self,
        obs_shape: Any,
        action_shape: int,
        images: Images,
        actor_head_hidden_size: int = 256,
        action_space: str | None = None,
        encoder: str | None = None,
        shift: int | None = None,
    ) -> None:
        super().__init__(obs_shape, images, encoder, shift)
        self.head = mlp(self.obs_size, actor_head_hidden_size, actor_head_hidden_size, action_shape)
        self.continuous = action_space is not None

    def forward(self, obs: Tree) -> dict[str, Tensor]:
        outputs = self.head(self.image_encoder(obs))
        if not self.continuous:
            return {"logit": outputs}
        return {"action": outputs.tanh()[:, 0] if outputs.shape[1] == 1 else outputs.tanh()}


class MixedBCModel(EncodingModel):
    def __init__(
        self,
        obs_shape: Any,
        action_shape: int,
        label_counts: Sequence[int],
        actor_head_hidden_size: int = 256,
        images: Images | None = None,
        encoder: str | None = None,
        shift: int | None = None,
    ) -> None:
        super().__init__(obs_shape, images, encoder, shift)
        self.actor = MixedActor(self.obs_size, [actor_head_hidden_size] * 2, label_counts, action_shape)

    def forward(self, obs: Tree) -> dict[str, Tensor]:
        return {"action": self.actor(features(self, obs))[0]}


@describes(BehaviourCloningPolicy, "bc")
class BC(Algorithm):
    actions = "both"
    batch_spec = BatchSpec(columns=("obs", "action"))
    settings = {
        "learn.batch_size": batch_size(256),
        "learn.optimizer": Setting("Adam", "the optimiser", kind=("Adam", "SGD")),
        "learn.learning_rate": learning_rate(1e-3, "the network"),
        "learn.weight_decay": Setting(None, "with a number, Adam becomes AdamW", kind=float, at_least=0),
        "model.actor_head_hidden_size": width(256, "the network, for continuous actions"),
        "model.encoder_hidden_size_list": ENCODER,
        "model.dueling": Setting(False, "a dueling head, for discrete actions"),
        **IMAGE_SETTINGS,
    }

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        if isinstance(model := self.model, MixedBCModel):
            errors = -model.actor.log_likelihood(features(model, batch["obs"]), batch["action"], batch.get(MASK))
            return {"total_loss": self.mean(errors, batch)}
        output, action = self.policy._learn_model.forward(batch["obs"]), batch["action"]
        if not self.cfg.continuous:
            errors = nn.functional.cross_entropy(
                mask_forbidden(output["logit"], batch), action.squeeze(), reduction="none"
            )
        else:
            difference = output["action"].reshape(action.shape) - action
            errors = difference.abs() if isinstance(self.policy._loss, nn.L1Loss) else difference.square()
        return {"total_loss": self.mean(errors, batch)}

    def update(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        self.step(self.policy._optimizer, losses["total_loss"])
        return losses

    def act(self, obs: Tree) -> Tensor:
        return self.policy._eval_model.forward(obs)["action"]

    def action_values(self, obs: Tree, mask: Tensor | None = None) -> Tensor | None:
        """Log probabilities."""
        logits = None if self.cfg.continuous else self.model(obs)["logit"]
        if not isinstance(logits, Tensor):
            return None
        return (logits if mask is None else logits.masked_fill(~mask, -1e9)).log_softmax(1)

    def distribution(self, obs: Tree) -> Categorical | None:
        return None if self.cfg.continuous else Categorical(self.model(obs)["logit"].softmax(1))


class BCAdapter(Adapter, of=BC):
    takes_images = True
    has_encoder = True
    takes_mixed = True

    def needs(self, log: LogInfo) -> dict[str, Any]:
        needs = {**super().needs(log), "continuous": not log.discrete}
        if not log.discrete:
            needs["loss_type"] = "mse_loss"
            needs["model"]["action_space"] = "regression"
        return needs

    def model_class(self, cfg: Config) -> type[nn.Module] | None:
        if lookup(cfg, "model.label_counts"):
            return MixedBCModel
        return PictureBCModel if lookup(cfg, "model.images") else None

    def set_up(self) -> None:
        """The stock update would regress one-hots. The declared one takes its place, under DI-engine's trainer too."""
        if not self.label_counts:
            return
        if not self.declares_update():
            raise SettingError("With these settings bc runs DI-engine's own update, which learns no mixed actions.")
        self.policy._forward_learn = Redirect(self.policy._forward_learn, self.declared_update)

    def unread_by_stock_update(self, data: Any) -> set[str]:
        return {"action"} if self.label_counts else super().unread_by_stock_update(data)

    def mixed_policy(self, obs: Tree, mask: Tensor | None) -> MixedPolicy:
        return MixedPolicy(self.model.actor, features(self.model, obs), mask)

    def build(self, policy_class: Any, cfg: Any, model: nn.Module | None) -> Any:
        if cfg.learn.optimizer == "SGD" and cfg.learn.weight_decay is None:  # only its Adam takes None
            cfg.learn.weight_decay = 0.0
        return super().build(policy_class, cfg, model)

    @property
    def discrete(self) -> bool:
        return not self.cfg.continuous

    def declares_update(self) -> bool:
        if not super().declares_update() or self.cfg.learn.tanh_mask or self.cfg.learn.show_accuracy:
            return False
        loss = self.policy._loss  # a subclass may have set another, or given this one options
        return type(loss) in (nn.MSELoss, nn.L1Loss, nn.CrossEntropyLoss) and vars(loss) == vars(type(loss)())

    def columns(self, data: Any) -> Batch:
        """Give a single row twice, which has the same mean loss. The stock update would squeeze its batch axis."""
        batch = super().columns(data)
        if len(batch["action"]) > 1:
            return batch
        return map_tree(lambda values: torch.cat([values, values]) if torch.is_tensor(values) else values, batch)

    def stock_batch(self, data: Any) -> Batch:
        return self.columns(data)

    def after_update(self, outputs: Outputs) -> Outputs:
        rates = [group["lr"] for group in self.policy._optimizer.param_groups]
        return {"cur_lr": sum(rates) / len(rates), **outputs}
