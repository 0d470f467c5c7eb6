"""EDAC (An, Moon, Kim and Song, 2021): SAC with the least of many critics, whose gradients are kept diverse."""

import torch
from ding.policy import EDACPolicy
from torch import Tensor

from ding_ext.algorithms.di_engine.actor_critic import SAC, SAC_SETTINGS, SACAdapter
from ding_ext.algorithms.losses import with_total
from ding_ext.algorithms.registry import describes
from ding_ext.algorithms.settings import Setting
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import SettingError
from ding_ext.protocols import Config
from ding_ext.settings import lookup


@describes(EDACPolicy, "edac")
class EDAC(SAC):
    settings = {
        **SAC_SETTINGS,
        "learn.eta": Setting(1.0, "the weight of the diversity loss; 0 or less turns it off"),
        "learn.alpha": Setting(1.0, "the first temperature", at_least=0),
        "learn.with_q_entropy": Setting(True, "add the entropy to the target, as the paper does"),
        "model.ensemble_num": Setting(5, "critics; the paper has 10 or more", at_least=1),
        "model.critic_head_layer_num": Setting(2, "each critic's hidden layers", at_least=1),
    }

    def critic_losses(self, batch: Batch) -> dict[str, Tensor]:
        values = self._critics(self.policy._learn_model, batch, batch["action"])
        with torch.no_grad():
            target = batch["reward"] + batch["discount"] * self._next_value(batch, self._gaussian(batch["next_obs"]))
        errors = (values - target).square().sum(0)
        loss = self.mean(errors, batch)
        if torch.is_tensor(self.policy._eta) or self.policy._eta > 0:  # a tensor if it has a schedule
            eta = self.policy._eta.clamp(min=0) if torch.is_tensor(self.policy._eta) else self.policy._eta
            loss = loss + eta * (self.mean(self.similarity(batch), batch) / (len(values) - 1))
        error = errors.mean()
        metrics = {"critic_loss": loss, "priority": error, "td_error": error, "target_q_value": target.mean()}
        return {**metrics, **self.priorities(values, target)}

    @torch.enable_grad()
    def similarity(self, batch: Batch) -> Tensor:
        """(B,) the cosines between the critics' gradients in the action, summed over pairs of critics."""
        count = self.cfg.model.ensemble_num
        obs, action = (batch[name].expand(count, -1, -1) for name in ("obs", "action"))
        action = action.clone().requires_grad_()
        values = self.policy._learn_model.forward({"obs": obs, "action": action}, mode="compute_critic")["q_value"]
        (slopes,) = torch.autograd.grad(values.sum(), action, create_graph=True)
        slopes = slopes / (slopes.norm(dim=2, keepdim=True) + 1e-10)
        cosines = slopes.transpose(0, 1) @ slopes.permute(1, 2, 0)  # (B, critics, critics)
        return (cosines * (1 - torch.eye(count, device=self.device))).sum((1, 2))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return with_total({**self.critic_losses(batch), **self._actor_losses(batch)})

    def update(self, batch: Batch) -> dict[str, Tensor]:
        metrics = self.critic_losses(batch)
        self.step(self.policy._optimizer_q, metrics["critic_loss"])
        return with_total({**metrics, **self._update_actor(batch)})


class EDACAdapter(SACAdapter, of=EDAC):
    anneals_regularisation = False

    def check(self, cfg: Config) -> None:
        super().check(cfg)
        if lookup(cfg, "learn.eta", default=0) > 0 and lookup(cfg, "model.ensemble_num") == 1:
            raise SettingError("policy.learn.eta compares critics, so policy.model.ensemble_num must be 2 or more.")
