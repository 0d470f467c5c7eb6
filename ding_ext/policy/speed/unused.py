"""Skips what DI-engine's updates compute twice, or compute and never read."""

from __future__ import annotations

from typing import Any

import torch
from ding.model import ContinuousQAC
from ding.model.template.vae import VanillaVAE
from ding.policy import BCQPolicy, CQLPolicy, TD3BCPolicy
from torch import nn

from ding_ext.policy.shadows import Shadows, do_nothing


def shadow_unused_work(policy: Any, shadows: Shadows) -> None:
    model = policy._model
    # A layer with noise or batch statistics makes every pass count.
    if any(
        isinstance(part, nn.modules.batchnorm._NormBase | nn.modules.dropout._DropoutNd) for part in model.modules()
    ):
        return
    if isinstance(policy, TD3BCPolicy) and type(model) is ContinuousQAC and model.twin_critic:
        _skip_second_critic(model.critic_head[1], shadows)
    if isinstance(policy, CQLPolicy) and type(model) is ContinuousQAC:
        _sample_from_one_pass(policy, shadows)
    if isinstance(policy, BCQPolicy) and type(getattr(model, "vae", None)) is VanillaVAE:
        # The VAE also predicts the next observation, which no loss of BCQ reads.
        shadows.add(model.vae.decode_prediction_head_layer1, "forward", do_nothing)
        shadows.add(model.vae.decode_prediction_head_layer2, "forward", do_nothing)


def _skip_second_critic(critic: nn.Module, shadows: Shadows) -> None:
    """TD3+BC's actor loss runs both critics and reads the first. That is the one pass whose inputs carry gradients."""
    forward, weight = shadows.latest(critic, "forward"), next(critic.parameters())

    def unless_for_actor(inputs: torch.Tensor) -> Any:
        return {"pred": None} if inputs.requires_grad and not weight.requires_grad else forward(inputs)

    if weight.requires_grad:
        shadows.add(critic, "forward", unless_for_actor)


def _sample_from_one_pass(policy: Any, shadows: Shadows) -> None:
    """CQL repeats each observation ten times and runs the actor on every copy; it is enough to repeat the answer."""
    stock, model = policy._get_policy_actions, policy._model

    def sample(data: dict[str, torch.Tensor], num_actions: int = 10, epsilon: float = 1e-6) -> Any:
        logit = [part.repeat_interleave(num_actions, 0) for part in model.compute_actor(data["obs"])["logit"]]
        answered = Shadows()
        answered.add(model, "compute_actor", lambda _: {"logit": logit})
        with answered:
            return stock(data, num_actions, epsilon)

    if type(policy)._get_policy_actions is CQLPolicy._get_policy_actions:
        shadows.add(policy, "_get_policy_actions", sample)
