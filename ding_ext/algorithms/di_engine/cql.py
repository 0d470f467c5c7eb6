"""Conservative Q-learning (Kumar, Zhou, Tucker and Levine, 2020): SAC, with low values for unlogged actions."""

import math
from typing import Any

import torch
from ding.policy import CQLPolicy as StockCQLPolicy
from torch import Tensor

from ding_ext.algorithms.adapter import builder_of
from ding_ext.algorithms.di_engine.actor_critic import SAC, SAC_SETTINGS, SACAdapter
from ding_ext.algorithms.losses import with_total
from ding_ext.algorithms.registry import describes
from ding_ext.algorithms.settings import ModelDefault, Setting
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import SettingError
from ding_ext.protocols import Config
from ding_ext.settings import lookup


class CQLPolicy(StockCQLPolicy):
    """DI-engine's CQL, with a Lagrange mode that starts."""

    config: dict[str, Any] = {}

    def _init_learn(self) -> None:
        builder_of(CQL).check(self._cfg)
        self._lagrange_thresh = self._cfg.learn.lagrange_thresh  # the stock class reads it one line before it sets it
        super()._init_learn()


@describes(StockCQLPolicy, "cql", subclass=CQLPolicy)
class CQL(SAC):
    settings = {
        **SAC_SETTINGS,
        "learn.min_q_weight": Setting(5.0, "the weight of the conservative penalty", at_least=0),
        "learn.num_actions": Setting(4, "actions of each kind that the penalty samples; the paper has 10", at_least=1),
        "learn.with_lagrange": Setting(False, "tune the penalty's weight so that it stays at its threshold"),
        "learn.lagrange_thresh": Setting(-1.0, "that threshold, which must then be positive"),
        "learn.alpha": Setting(0.2, "the first temperature", at_least=0),
        "learn.with_q_entropy": Setting(False, "add the entropy to the target"),
        "model.critic_head_layer_num": ModelDefault(1, "each critic's hidden layers after its first", at_least=0),
    }

    def critic_losses(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Return the metrics, and the (2,) penalties, less their threshold in Lagrange mode."""
        policy, count = self.policy, self.policy._num_actions
        values = self._critics(policy._learn_model, batch, batch["action"])
        with torch.no_grad():
            next_gaussian = self._gaussian(batch["next_obs"])
            next_value = self._next_value(batch, next_gaussian)
            # The penalty's log-sum-exp over all actions is estimated by importance sampling from three proposals.
            proposals = [
                self._sample(*(part.repeat_interleave(count, 0) for part in gaussian))
                for gaussian in (self._gaussian(batch["obs"]), next_gaussian)
            ]
            uniform = torch.empty_like(proposals[0][0]).uniform_(-1, 1)
            proposals.append((uniform, uniform.new_full((), uniform.shape[1] * math.log(0.5))))
        target = batch["reward"] + batch["discount"] * next_value
        errors = (values - target).square()

        repeated = {"obs": batch["obs"].repeat_interleave(count, 0)}
        sampled = [
            (self._critics(policy._learn_model, repeated, action) - log_density).view(2, -1, count)
            for action, log_density in proposals
        ]
        gaps = policy._min_q_weight * (torch.cat(sampled, 2).logsumexp(2) - values)
        if policy._with_lagrange:
            gaps = gaps - policy.target_action_gap
        penalties = torch.stack([self.mean(self.pull(gap, batch), batch) for gap in gaps])
        weighted = self._multiplier().detach() * penalties if policy._with_lagrange else penalties
        metrics = {"priority": errors.mean(0), "td_error": errors.mean(), "target_q_value": next_value.mean()}
        for name, error, penalty in zip(("critic_loss", "twin_critic_loss"), errors, weighted, strict=True):
            metrics[name] = self.mean(error, batch) + penalty
        return {**metrics, **self.priorities(values, target)}, penalties.detach()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return with_total({**self.critic_losses(batch)[0], **self._actor_losses(batch)})

    def update(self, batch: Batch) -> dict[str, Tensor]:
        policy = self.policy
        metrics, penalties = self.critic_losses(batch)
        self.step(policy._optimizer_q, metrics["critic_loss"] + metrics["twin_critic_loss"])
        if policy._with_lagrange:
            self.step(policy.alpha_prime_optimizer, -self._multiplier() * penalties.mean())
        return with_total({**metrics, **self._update_actor(batch)})

    def _multiplier(self) -> Tensor:
        return self.policy.log_alpha_prime.exp().clamp(0, 1e6)


class CQLAdapter(SACAdapter, of=CQL):
    update_methods = ("_forward_learn", "_get_policy_actions", "_get_q_value")

    def check(self, cfg: Config) -> None:
        super().check(cfg)
        if lookup(cfg, "learn.with_lagrange") and lookup(cfg, "learn.lagrange_thresh", default=0) <= 0:
            raise SettingError("policy.learn.with_lagrange needs a positive policy.learn.lagrange_thresh.")

    def set_up(self) -> None:
        if not self.overrides("_forward_learn") and not self.policy._twin_critic:
            raise SettingError(
                "DI-engine's CQL takes rows for critics without policy.model.twin_critic. Set it to True."
            )

    def declares_update(self) -> bool:
        return super().declares_update() and self.policy._min_q_version == 3
