"""TD3+BC (Fujimoto and Gu, 2021): TD3, with a behaviour cloning term in the actor's loss."""

from typing import Any

import torch
from ding.model.wrapper.model_wrappers import TargetNetworkWrapper
from ding.policy import TD3BCPolicy
from torch import Tensor

from ding_ext.algorithms.adapter import Outputs
from ding_ext.algorithms.di_engine.actor_critic import DDPG, HEAD_SETTINGS, DDPGAdapter
from ding_ext.algorithms.losses import normalised_mean, with_total
from ding_ext.algorithms.registry import describes
from ding_ext.algorithms.settings import TD_SETTINGS, ModelDefault, Setting, batch_size, learning_rate
from ding_ext.data.dataset.views import Batch
from ding_ext.patches import Patches


@describes(TD3BCPolicy, "td3_bc")
class TD3BC(DDPG):
    exploration_noise = 0.1
    settings = {
        "learn.batch_size": batch_size(256),
        "learn.alpha": Setting(2.5, "the weight of the critic against that of the log", at_least=0),
        "learn.learning_rate_actor": learning_rate(3e-4, "the actor"),
        "learn.learning_rate_critic": learning_rate(3e-4, "the critics"),
        "learn.actor_update_freq": Setting(2, "updates between the actor's steps", at_least=1),
        "learn.target_update_freq": Setting(2, "updates between the targets' moves; DI-engine has 1", at_least=1),
        "learn.grad_clip": Setting(None, "the largest norm of a gradient; DI-engine has 1", kind=float, above=0),
        "learn.noise_sigma": Setting(0.2, "the standard deviation of the noise on the target's action", at_least=0),
        "learn.noise": Setting(False, "add that noise a second time, as DI-engine does"),
        **TD_SETTINGS,
        **HEAD_SETTINGS,
        "model.critic_head_layer_num": ModelDefault(1, "each critic's hidden layers after its first", at_least=0),
    }

    def critic_losses(self, batch: Batch) -> dict[str, Tensor]:
        policy, reward = self.policy, batch["reward"]
        if policy._reward_batch_norm:
            reward = (reward - reward.mean()) / (reward.std() + 1e-8)
        values = self._critics(policy._learn_model, batch, batch["action"])
        with torch.no_grad():
            action = policy._target_model.forward(batch["next_obs"], mode="compute_actor")["action"]
            noise = (torch.randn_like(action) * policy.noise_sigma).clamp(*map(policy.noise_range.get, ("min", "max")))
            next_values = self._critics(policy._target_model, {"obs": batch["next_obs"]}, (action + noise).clamp(-1, 1))
            target = reward + batch["discount"] * next_values.amin(0)
        errors = (values - target).square()
        metrics = {"priority": errors.mean(0), "td_error": errors.mean(), "action": batch["action"].mean()}
        for suffix, value, error in zip(("", "_twin"), values, errors, strict=False):
            metrics.update({f"critic{suffix}_loss": self.mean(error, batch), f"q_value{suffix}": value.mean()})
        return {**metrics, **self.priorities(values, target)}

    def actor_loss(self, batch: Batch) -> Tensor:
        model = self.policy._learn_model
        action = model.forward(batch["obs"], mode="compute_actor")["action"]
        values = model.forward({"obs": batch["obs"], "action": action}, mode="compute_critic")["q_value"]
        value = (values[0] if self.policy._twin_critic else values).reshape(-1)
        cloning = (action.reshape(batch["action"].shape) - batch["action"]).square()
        return self.mean(self.pull(cloning, batch), batch) - self.policy._alpha * normalised_mean(value, batch)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return with_total({**self.critic_losses(batch), "actor_loss": self.actor_loss(batch)})

    def update(self, batch: Batch) -> dict[str, Tensor]:
        policy = self.policy
        metrics = self.critic_losses(batch)
        self.step(policy._optimizer_critic, with_total(metrics)["total_loss"])
        if self.every(policy._actor_update_freq):
            metrics["actor_loss"] = self.actor_loss(batch)
            self.step(policy._optimizer_actor, metrics["actor_loss"])
        if self.every(self.target_period):
            self._move_targets()
        return with_total(metrics)

    @property
    def target_period(self) -> int:
        return self.cfg.learn.get("target_update_freq", 1)


class TD3BCAdapter(DDPGAdapter, of=TD3BC):
    algorithm: TD3BC

    def set_up(self) -> None:
        if "grad_clip" in self.cfg.learn:
            for optimizer in (self.policy._optimizer_actor, self.policy._optimizer_critic):
                optimizer._clip_value = self.cfg.learn.grad_clip
                optimizer._grad_clip_type = None if self.cfg.learn.grad_clip is None else "clip_norm"

    def declares_update(self) -> bool:
        return super().declares_update() and self.cfg.action_space != "hybrid"

    def patch_stock_update(self, patches: Patches) -> None:
        target = self.policy._target_model
        while not isinstance(target, TargetNetworkWrapper) and hasattr(target, "_model"):
            target = target._model
        if "target_update_freq" in self.cfg.learn:
            move = patches.latest(target, "update")

            def move_when_due(state_dict: dict[str, Any], direct: bool = False) -> None:
                if direct or self.update_count % self.algorithm.target_period == 0:  # the stock update has counted
                    move(state_dict, direct)

            patches.add(target, "update", move_when_due)

    def after_update(self, outputs: Outputs) -> Outputs:
        actor, critic = self.policy._optimizer_actor, self.policy._optimizer_critic
        rates = {"cur_lr_actor": actor.defaults["lr"], "cur_lr_critic": critic.defaults["lr"]}
        return {**rates, **outputs}
