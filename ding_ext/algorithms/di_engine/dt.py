"""Decision Transformer (Chen and others, 2021): predict each action from the steps before it and the return to go."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from ding.model.template.decision_transformer import DecisionTransformer
from ding.policy import DTPolicy
from torch import Tensor, nn
from treevalue import TreeValue

from ding_ext.algorithms.adapter import Adapter, Outputs
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.batches import BatchSpec, aligned, as_dict
from ding_ext.algorithms.registry import describes
from ding_ext.algorithms.settings import LogInfo, Setting, learning_rate, width
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import DataError, SettingError
from ding_ext.protocols import Config
from ding_ext.settings import lookup
from ding_ext.tree import map_tree
from ding_ext.upload import send

#: The order of DI-engine's list.
_PARTS = ("timestep", "obs", "action", "return_to_go", "mask")
#: That list has no place for weights, so its mask holds them. This stands for a real step whose weight is 0.
_WEIGHTLESS = 1e-30
_STOCK_TIMESTEPS = 4096


@describes(DTPolicy, "dt")
class DT(Algorithm):
    actions = "both"
    # Half the paper's width and context, which trains several times as fast on a CPU.
    settings = {
        "batch_size": Setting(64, "windows for each learner in an update", at_least=1),
        "rtg_target": Setting(lambda log: float(log.returns.max()), "the return to aim at: the log's best", kind=float),
        "rtg_scale": Setting(
            lambda log: float(np.abs(log.returns).max()) or 1.0,
            "what returns are divided by: the log's largest",
            kind=float,
            above=0,
        ),
        "learning_rate": learning_rate(1e-3, "the network"),
        "warmup_steps": Setting(1000, "updates over which the rate rises from 0", at_least=1),
        "wt_decay": Setting(1e-4, "AdamW's weight decay", at_least=0),
        "clip_grad_norm_p": Setting(0.25, "the largest norm of the gradient", above=0),
        "model.context_len": Setting(10, "steps in a window; the paper has 20", at_least=1),
        "model.h_dim": width(64, "the transformer; the paper has 128"),
        "model.n_blocks": Setting(3, "transformer blocks", at_least=0),
        "model.n_heads": Setting(1, "attention heads, which must divide the width", at_least=1),
        "model.drop_p": Setting(0.1, "the chance of dropout", at_least=0, at_most=1),
        "model.max_timestep": Setting(
            lambda log: max(log.longest_episode, _STOCK_TIMESTEPS),
            "steps with an embedding of their own: the longest episode's, or 4096",
            kind=int,
            at_least=1,
        ),
    }

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        predicted, action = self.predict(batch), batch["action"]
        if not self.cfg.model.continuous:
            errors = nn.functional.cross_entropy(predicted.flatten(0, 1), action.flatten().long(), reduction="none")
        else:
            errors = (predicted - action).square().mean(2)
        loss = (errors.view_as(batch["weight"]) * batch["weight"]).sum() / batch["mask"].sum()
        return {"action_loss": loss, "total_loss": loss}

    def update(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        self.step(self.policy._optimizer, losses["total_loss"], self.policy.clip_grad_norm_p)
        return losses

    def predict(self, batch: Batch) -> Tensor:
        """(B, T, size) the action at each step, or (B, T, actions) its logits."""
        timestep = self.clamp_timestep(batch["timestep"])
        action = batch["action"] if self.cfg.model.continuous else batch["action"].long().reshape(timestep.shape)
        return self.model.forward(timestep, batch["obs"], action, batch["return_to_go"].reshape(*timestep.shape, 1))[1]

    def clamp_timestep(self, timestep: Tensor) -> Tensor:
        """Steps beyond the last embedding share it. A stream, or play, may have longer episodes than were foreseen."""
        table = getattr(self.model, "embed_timestep", None)
        if self.policy._atari_env or not isinstance(table, nn.Embedding):
            return timestep
        return timestep.clamp(max=table.num_embeddings - 1)


class DTAdapter(Adapter, of=DT):
    algorithm: DT
    reads_returns = True

    def needs(self, log: LogInfo) -> dict[str, Any]:
        model: dict[str, Any] = dict(
            state_dim=self.obs_shape(log), act_dim=log.action_shape, continuous=not log.discrete
        )
        if log.images:
            model["images"] = log.images
        model.update(n_blocks=3, h_dim=128, context_len=20, n_heads=1, drop_p=0.1)
        return {
            "model": {**model, "max_timestep": self.algorithm_class.settings["model.max_timestep"].default(log)},
            "rtg_target": float(log.returns.max()),
            "evaluator_env_num": 1,
            "clip_grad_norm_p": 0.25,
            "state_mean": 0.0,  # DI-engine takes a config without these for Atari's
            "state_std": 1.0,
        }

    def check(self, cfg: Config) -> None:
        super().check(cfg)
        size, heads = lookup(cfg, "model.h_dim", default=0), lookup(cfg, "model.n_heads", default=1)
        if isinstance(size, int) and isinstance(heads, int) and heads and size % heads:
            raise SettingError(f"policy.model.n_heads is {heads}, which does not divide policy.model.h_dim, {size}.")

    def model_class(self, cfg: Config) -> Callable[..., nn.Module] | None:
        """DI-engine's default model names a module that does not exist."""
        return None if "type" in cfg["model"] else DecisionTransformer

    def build(self, policy_class: Any, cfg: Any, model: nn.Module | None) -> Any:
        """The eval mode cannot start on the None that dizoo's configs hold. The fetcher normalises anyway."""
        cfg.update({name: value for name, value in (("state_mean", 0.0), ("state_std", 1.0)) if name in cfg})
        return super().build(policy_class, cfg, model)

    def batch_spec_for(self, cfg: Config) -> BatchSpec:
        return BatchSpec(columns=("obs", "action"), window=lookup(cfg, "model.context_len", "context_len"))

    def served(self, cfg: Config, batch: Batch) -> Batch | list[Tensor]:
        return _as_list(batch, lookup(cfg, "rtg_scale", default=1)) if "return_to_go" in batch else batch

    @property
    def discrete(self) -> bool:
        return not self.cfg.model.continuous

    @property
    def window(self) -> int:
        return self.policy.context_len

    @property
    def target_return(self) -> float:
        return self.policy.rtg_target

    def act_on_windows(self, steps: Batch) -> Tensor:
        """The model is causal, so the padding has no effect."""
        outputs = self.algorithm.predict({**steps, "return_to_go": steps["return_to_go"] / self.policy.rtg_scale})
        last = (steps["length"] - 1)[:, None, None]
        return outputs.gather(1, last.expand(-1, 1, outputs.shape[2]))[:, 0]

    def actions_in(self, batch: Batch) -> Tensor:
        outputs = self.algorithm.predict(batch)
        return outputs.argmax(-1) if self.discrete else outputs

    def declares_update(self) -> bool:
        return super().declares_update() and not self.policy._atari_env

    def stock_batch(self, data: Any) -> list[Tensor]:
        data = _as_list(as_dict(data), self.policy.rtg_scale) if isinstance(data, TreeValue | Mapping) else data
        timestep, *rest = map_tree(lambda part: aligned(send(part, self.device)), tuple(data))
        return [self.algorithm.clamp_timestep(timestep), *rest]

    def inputs(self, data: Any) -> Batch:
        return dict(zip(_PARTS, self.stock_batch(data), strict=True))

    def completed(self, batch: Batch) -> Batch:
        if self.pictures is not None:
            batch = self.pictures.encoded(batch, in_windows=True)
        weight = batch["mask"].float().reshape(batch["timestep"].shape)
        return {**batch, "mask": weight > 0, "weight": weight * (weight > 2 * _WEIGHTLESS)}

    def unread_by_stock_update(self, data: Any) -> set[str]:
        if self.pictures is not None:
            return {"obs"}
        return {"weight"} if self.stock_batch(data)[-1].is_floating_point() else set()

    def after_update(self, outputs: Outputs) -> Outputs:
        self.policy._scheduler.step()
        return {"cur_lr": self.policy._optimizer.param_groups[0]["lr"], **outputs}


def _as_list(batch: Batch, return_scale: float) -> list[Tensor]:
    if "return_to_go" not in batch:
        raise DataError("Decision Transformer needs windows. Set policy.type to 'dt', or pass dataset.windows(length).")
    actions = batch["action"] if batch["action"].ndim > 2 else batch["action"][..., None]
    mask = batch["mask"].long()
    if "weight" in batch:
        mask = mask * batch["weight"].reshape(mask.shape).float().clamp(min=_WEIGHTLESS)
    return [batch["timestep"], batch["obs"], actions, batch["return_to_go"] / return_scale, mask]
