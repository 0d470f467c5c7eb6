"""How DI-engine's DDPG and SAC act, and value actions. Several algorithms derive from each."""

import math
from typing import Any

import torch
from ding.policy import DDPGPolicy, SACPolicy
from torch import Tensor

from ding_ext.algorithms.adapter import Adapter, Outputs
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.batches import BatchSpec, reward_and_discount
from ding_ext.algorithms.distributions import SquashedGaussian
from ding_ext.algorithms.registry import describes
from ding_ext.algorithms.settings import TD_SETTINGS, LogInfo, ModelDefault, Setting, batch_size, learning_rate, width
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import SettingError
from ding_ext.patches import Patches
from ding_ext.tree import Tree

#: Of DI-engine's models with an actor head and critic heads.
HEAD_SETTINGS = {
    "model.actor_head_hidden_size": width(256, "the actor"),
    "model.critic_head_hidden_size": width(256, "each critic"),
    "model.actor_head_layer_num": ModelDefault(1, "the actor's hidden layers after its first", at_least=0),
}
SAC_SETTINGS = {
    "learn.batch_size": batch_size(256),
    "learn.learning_rate_q": learning_rate(3e-4, "the critics"),
    "learn.learning_rate_policy": learning_rate(3e-4, "the actor"),
    "learn.learning_rate_alpha": learning_rate(3e-4, "the temperature"),
    "learn.auto_alpha": Setting(True, "tune the temperature towards an entropy of minus the action's size"),
    **TD_SETTINGS,
    **HEAD_SETTINGS,
}


class ActorCritic(Algorithm):
    """DI-engine's convention: one model with the modes `compute_actor` and `compute_critic`."""

    def q_values(self, obs: Tree, action: Tensor) -> Tensor:
        return self._critics(self.model, {"obs": obs}, action.reshape(action.shape[0], -1))

    def _critics(self, model: Any, batch: Batch, action: Tensor) -> Tensor:
        """(critics, B). A model of the user's own may read further columns of the batch."""
        values = model.forward({**batch, "action": action}, mode="compute_critic")["q_value"]
        return (torch.stack(values) if isinstance(values, list) else values).reshape(-1, action.shape[0])

    def _move_targets(self) -> None:
        target = self.policy._target_model
        self.follow(target, self.model, target._update_kwargs["theta"])


class ActorCriticAdapter(Adapter, of=ActorCritic):
    def declares_update(self) -> bool:
        moves = getattr(getattr(self.policy, "_target_model", None), "_update_type", "momentum")
        return super().declares_update() and moves == "momentum"

    def stock_columns(self, batch: Batch) -> Batch:
        """These updates know nothing of n steps, and discount by gamma * (1 - done): `done` can carry the rest."""
        if (batch["reward"][0].numel() == 1 and "value_gamma" not in batch) or not self.gamma:
            return batch
        if self.cfg.learn.get("ignore_done"):
            raise SettingError(
                "policy.nstep needs policy.learn.ignore_done=False. Time limits are bootstrapped anyway."
            )
        batch["reward"], discount = reward_and_discount(batch, self.gamma)
        batch["done"] = 1 - discount / self.gamma
        batch.pop("value_gamma", None)
        return batch


@describes(DDPGPolicy)
class DDPG(ActorCritic):
    # The actor drops the axis of a one-dimensional action, and (B, 1) against that would make a loss (B, B).
    batch_spec = BatchSpec(flat_actions=True)

    def act(self, obs: Tree) -> Tensor:
        return self.policy._eval_model.forward(obs, mode="compute_actor")["action"]


class DDPGAdapter(ActorCriticAdapter, of=DDPG):
    def needs(self, log: LogInfo) -> dict[str, Any]:
        return {"model": {**super().needs(log)["model"], "action_space": "regression"}}

    def expect_every_loss(self, patches: Patches) -> None:
        patches.add(self.policy, "_forward_learn_cnt", self.policy._actor_update_freq - 1)


@describes(SACPolicy)
class SAC(ActorCritic):
    def act(self, obs: Tree) -> Tensor:
        return self.policy._eval_model.forward(obs, mode="compute_actor")["logit"][0].tanh()

    def distribution(self, obs: Tree) -> SquashedGaussian:
        mean, std = self._gaussian(obs)
        return SquashedGaussian(mean, std)

    def _gaussian(self, obs: Tree) -> list[Tensor]:
        """The mean and standard deviation before the tanh, (B, A) each."""
        return self.policy._learn_model.forward(obs, mode="compute_actor")["logit"]

    def _sample(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """(B, A) actions, and their (B,) log densities."""
        noise = torch.randn_like(mean)
        action = (mean + std * noise).tanh()
        before_tanh = -noise.square() / 2 - std.log() - math.log(2 * math.pi) / 2
        return action, (before_tanh - (1 - action.square() + 1e-6).log()).sum(1)

    def _next_value(self, batch: Batch, next_gaussian: list[Tensor]) -> Tensor:
        action, log_prob = self._sample(*next_gaussian)
        value = self._critics(self.policy._target_model, {"obs": batch["next_obs"]}, action).amin(0)
        return value - self.policy._alpha * log_prob if self.policy._with_q_entropy else value

    def _actor_losses(self, batch: Batch) -> dict[str, Tensor]:
        policy = self.policy
        action, log_prob = self._sample(*self._gaussian(batch["obs"]))
        value = self._critics(policy._learn_model, {"obs": batch["obs"]}, action).min(0).values
        losses = {"policy_loss": self.mean(policy._alpha * log_prob - value, batch)}
        if policy._auto_alpha:
            losses["alpha_loss"] = -self.mean(policy._log_alpha * (log_prob.detach() + policy._target_entropy), batch)
        return losses

    def _update_actor(self, batch: Batch) -> dict[str, Tensor]:
        """Step the actor and the temperature, and move the targets."""
        policy = self.policy
        losses = self._actor_losses(batch)
        self.step(policy._optimizer_policy, losses["policy_loss"])
        if policy._auto_alpha:
            self.step(policy._alpha_optim, losses["alpha_loss"])
            policy._alpha.copy_(policy._log_alpha.detach().exp())
        self._move_targets()
        return losses


class SACAdapter(ActorCriticAdapter, of=SAC):
    def declares_update(self) -> bool:
        return super().declares_update() and (not self.policy._auto_alpha or self.policy._log_space)

    def after_update(self, outputs: Outputs) -> Outputs:
        policy = self.policy
        rates = {"cur_lr_q": policy._optimizer_q.defaults["lr"], "cur_lr_p": policy._optimizer_policy.defaults["lr"]}
        return {**rates, **outputs, "alpha": policy._alpha.detach().clone()}
