"""Batch-constrained Q-learning (Fujimoto, Meger and Precup, 2019): the best of a VAE's actions, each moved a little."""

from functools import cache
from typing import Any

import torch
from ding.model.wrapper.model_wrappers import IModelWrapper
from ding.policy import BCQPolicy
from torch import Tensor

from ding_ext.algorithms.di_engine.actor_critic import ActorCritic, ActorCriticAdapter
from ding_ext.algorithms.registry import describes
from ding_ext.algorithms.settings import TD_SETTINGS, Setting, batch_size, learning_rate
from ding_ext.data.dataset.views import Batch
from ding_ext.patches import Patches

#: Actions to choose the best of: in a target, and when acting.
_TARGET_CANDIDATES, _CANDIDATES = 10, 100
_KL_WEIGHT = 0.5


@describes(BCQPolicy, "bcq")
class BCQ(ActorCritic):
    settings = {
        "learn.batch_size": batch_size(100),
        "learn.lmbda": Setting(0.75, "the lower critic's share of the target", at_least=0, at_most=1),
        "learn.kl_weight": Setting(_KL_WEIGHT, "the weight of the VAE's KL, a mean over its latents", at_least=0),
        "learn.learning_rate_q": learning_rate(1e-3, "the critics"),
        "learn.learning_rate_policy": learning_rate(1e-3, "the actor"),
        "learn.learning_rate_vae": learning_rate(1e-3, "the VAE"),
        **TD_SETTINGS,
        "model.phi": Setting(0.05, "how far the actor may move an action of the VAE", at_least=0),
        "model.actor_head_hidden_size": Setting([256, 256], "layer widths of the actor"),
        "model.critic_head_hidden_size": Setting([256, 256], "layer widths of each critic"),
        "model.vae_hidden_dims": Setting([256, 256], "the VAE's two layer widths"),
    }

    def set_up(self) -> None:
        #: For a config with no `kl_weight`. It is saved, so that a run keeps the weight that it began with.
        self.default_kl_weight = _KL_WEIGHT

    @property
    def kl_weight(self) -> float:
        return self.cfg.learn.get("kl_weight", self.default_kl_weight)

    def vae_losses(self, batch: Batch) -> dict[str, Tensor]:
        output = self.model.forward(batch, mode="compute_vae")
        mean, log_var = output["mu"], output["log_var"]
        reconstruction = self.mean((output["recons_action"] - batch["action"]).square(), batch)
        kl = self.mean((mean.square() + log_var.exp() - 1 - log_var) / 2, batch)
        return {"recons_loss": reconstruction, "kld_loss": kl, "vae_loss": reconstruction + self.kl_weight * kl}

    def critic_losses(self, batch: Batch) -> dict[str, Tensor]:
        policy = self.policy
        values = self._critics(policy._learn_model, batch, batch["action"])
        with torch.no_grad():
            next_obs = batch["next_obs"].repeat_interleave(_TARGET_CANDIDATES, 0)
            candidates = self._propose(policy._target_model, next_obs, self._draw_latents(len(next_obs)))
            low, high = self._critics(policy._target_model, {"obs": next_obs}, candidates).aminmax(dim=0)
            next_value = (policy.lmbda * low + (1 - policy.lmbda) * high).view(-1, _TARGET_CANDIDATES).amax(1)
        target = batch["reward"] + batch["discount"] * next_value
        errors = (values - target).square()
        first, second = (self.mean(error, batch) for error in errors)
        metrics = {"td_error": errors.mean(), "target_q_value": next_value.mean(), **self.priorities(values, target)}
        return {"critic_loss": first, "twin_critic_loss": second, **metrics}

    def actor_loss(self, batch: Batch) -> Tensor:
        obs = batch["obs"]
        return -self.mean(self._first_critic(obs, self._propose(self.model, obs, self._draw_latents(len(obs)))), batch)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return {**self.vae_losses(batch), **self.critic_losses(batch), "actor_loss": self.actor_loss(batch)}

    def update(self, batch: Batch) -> dict[str, Tensor]:
        policy = self.policy
        metrics = self.vae_losses(batch)
        self.step(policy._optimizer_vae, metrics["vae_loss"])
        metrics.update(self.critic_losses(batch))
        self.step(policy._optimizer_q, metrics["critic_loss"] + metrics["twin_critic_loss"])
        metrics["actor_loss"] = self.actor_loss(batch)
        self.step(policy._optimizer_policy, metrics["actor_loss"])
        self._move_targets()
        return metrics

    def act(self, obs: Tensor) -> Tensor:
        """The stock model draws new latents at each call, and fails on one row. Fixed ones make actions repeatable."""
        latents = _fixed_latents(self.policy.latent_dim).to(obs.device)
        chosen = []
        for block in [obs] if torch.compiler.is_compiling() else obs.split(32):  # an export takes any number of rows
            repeated = block.repeat_interleave(_CANDIDATES, 0)
            actions = self._propose(self.model, repeated, latents.repeat(block.shape[0], 1))
            best = self._first_critic(repeated, actions).view(-1, _CANDIDATES, 1).argmax(1, keepdim=True)
            size = actions.shape[-1]
            chosen.append(actions.view(-1, _CANDIDATES, size).gather(1, best.expand(-1, 1, size))[:, 0])
        return torch.cat(chosen)

    def _draw_latents(self, rows: int) -> Tensor:
        return torch.randn(rows, self.policy.latent_dim, device=self.device).clamp(-0.5, 0.5)

    def _propose(self, model: Any, obs: Tensor, latents: Tensor) -> Tensor:
        """Decode actions with the trained VAE, and move them with that model's actor."""
        decoded = self.model.vae.decode_with_obs(latents, obs)["reconstruction_action"]
        return model.forward({"obs": obs, "action": decoded}, mode="compute_actor")["action"]

    def _first_critic(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.model.forward({"obs": obs, "action": action}, mode="compute_critic")["q_value"][0].reshape(-1)


class BCQAdapter(ActorCriticAdapter, of=BCQ):
    anneals_regularisation = False

    def set_up(self) -> None:
        """Mend the TD error under DI-engine's own trainer too, unless a subclass may expect the usual shapes."""
        if not self.overrides("_forward_learn") and not isinstance(self.policy._learn_model, _ColumnValues):
            self.policy._learn_model = _ColumnValues(self.policy._learn_model)

    def stock_columns(self, batch: Batch) -> Batch:
        weight = {"weight": batch["weight"][:, None]} if "weight" in batch else {}
        return {**super().stock_columns(batch), **weight}

    def stock_update(self, batch: Any) -> Any:
        own_class: Any = type(self.policy)
        self.policy.__class__ = _with_mended_update(own_class)
        try:
            return super().stock_update(batch)
        finally:
            self.policy.__class__ = own_class


class _MendedUpdate(BCQPolicy):
    """DI-engine's update, with a TD error for each row, and the KL averaged over the latents as the authors have it.

    DI-engine adds the KL up, and its VAE then ignores the latents.
    """

    def _forward_learn(self, data: Any) -> dict[str, Any]:
        forward = self._model.forward
        scale = self._algorithm.kl_weight / _KL_WEIGHT

        def with_mean_kl(*args: Any, **kwargs: Any) -> dict[str, Any]:
            output = forward(*args, **kwargs)
            if "log_var" in output:
                for name in ("mu", "log_var"):  # a row for each latent, and a gradient for the weight that is set
                    output[name] = output[name].detach().lerp(output[name], scale).reshape(-1, 1)
            return output

        patches = Patches()
        patches.add(self._model, "forward", with_mean_kl)
        patches.add(self, "_learn_model", _ColumnValues(self._learn_model))
        with patches:
            return super()._forward_learn(data)


@cache
def _with_mended_update(policy_class: type) -> type:
    """Put the mends between a subclass and DI-engine's class: its `super()` gets them, and its own code does not."""
    if policy_class is BCQPolicy:
        return _MendedUpdate
    return type(f"Mended{policy_class.__name__}", (policy_class, _MendedUpdate), {})


class _ColumnValues(IModelWrapper):
    """Gives the stock update its values as (B, 1). Its target has that shape, so (B,) would make the error (B, B)."""

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        output = self._model.forward(*args, **kwargs)
        if "q_value" in output:
            output["q_value"] = [value.reshape(-1, 1) for value in output["q_value"]]
        return output


@cache
def _fixed_latents(size: int) -> Tensor:
    return torch.randn(_CANDIDATES, size, generator=torch.Generator().manual_seed(0)).clamp(-0.5, 0.5)
