"""The policies' mathematics, against values worked out by hand."""

import math

import numpy as np
import pipelines
import pytest
import samples
import torch
from ding.framework import OfflineRLContext

from ding_ext import OfflineDataset, OfflineMemoryDataFetcher, OfflineTrainer, load_policy
from ding_ext.policy.access import find

GAMMA = 0.5


def chain():
    """The observation is the state's value: rewards are whatever makes that true, to a terminal or a time limit."""
    columns = samples.steps([6] * 8, action_size=1, obs_size=1)
    columns["obs"], columns["next_obs"] = np.abs(columns["obs"]), np.abs(columns["next_obs"])
    columns["reward"] = columns["obs"][:, 0] - GAMMA * ~columns["terminated"] * columns["next_obs"][:, 0]
    return columns


def make_perfect(critic):
    """Every layer passes its first input to its first output, and the last layer to all of its outputs."""
    layers = [layer for layer in critic.modules() if isinstance(layer, torch.nn.Linear | torch.nn.Conv1d)]
    for layer in layers:
        layer.weight.data.zero_(), layer.bias.data.zero_()
        per_group = len(layer.weight) // getattr(layer, "groups", 1)
        layer.weight.data[:: 1 if layer is layers[-1] else per_group, 0] = 1


CRITICS = {
    "td3_bc": ({}, lambda model: model.critic_head, "critic_loss"),
    "cql": ({"policy.learn.min_q_weight": 0}, lambda model: model.critic_head, "critic_loss"),
    "bcq": ({}, lambda model: model.critic, "critic_loss"),
    "edac": (
        {"policy.learn.eta": 0, "policy.learn.with_q_entropy": False},
        lambda model: [model.critic],
        "critic_loss",
    ),
    "iql": (
        {},
        lambda model: (
            [model.critic.first, model.critic.second, model.value]
            if hasattr(model, "value")
            else [model.first, model.second]
        ),
        "critic_loss",
    ),
    "discrete_cql": ({"policy.learn.min_q_weight": 0}, lambda model: [model], "total_loss"),
}


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("name", CRITICS)
def test_a_perfect_critic_has_zero_td_loss_and_a_wrong_reward_shows(name, n, offset):
    settings, critics_of, loss = CRITICS[name]
    columns, discrete = chain(), name == "discrete_cql"
    columns.update(reward=columns["reward"] + offset, action=columns["row"] % 2 if discrete else columns["action"])
    discount = {"policy.discount_factor" if discrete else "policy.learn.discount_factor": GAMMA}
    settings = {**settings, **discount, "policy.nstep": n, "offline.normalize_obs": False}
    cfg, policy, training, _ = pipelines.set_up(name, settings, OfflineDataset.from_arrays(**columns))
    for model in find(policy, torch.nn.Module).values():  # the target networks too
        for critic in critics_of(model):
            make_perfect(critic)
    ctx = pipelines.run(1, lambda: [OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy)])
    assert ctx.train_output[loss] > 0.4 if offset else ctx.train_output[loss] < 1e-10


def test_iqls_losses_are_the_papers():
    cfg, policy, training, _ = pipelines.set_up("iql", {"policy.learn.inverse_temperature": 50.0})
    model, expected = policy._model, np.zeros(3)
    with torch.no_grad():
        model.log_std.copy_(torch.tensor([-1.0, 0.5]))
        for row in map(training.__getitem__, ([index] for index in range(50, 70))):
            q_values = [value.item() for value in model.critic(row["obs"], row["action"])]
            advantage = min(q_values) - model.value(row["obs"]).item()
            target = row["reward"].item() + 0.99 * (not row["done"]) * model.value(row["next_obs"]).item()
            gaussian = torch.distributions.Normal(model.actor(row["obs"]).tanh(), model.log_std.exp())
            expected += (
                abs(0.7 - (advantage < 0)) * advantage**2,
                sum((value - target) ** 2 for value in q_values),
                -min(math.exp(50 * advantage), 100) * gaussian.log_prob(row["action"]).sum().item(),
            )
    ctx = OfflineRLContext(train_data=training[50:70])
    OfflineTrainer(cfg, policy)(ctx)
    assert [ctx.train_output[f"{part}_loss"] for part in ("value", "critic", "actor")] == pytest.approx(
        expected / 20, rel=1e-4
    )


@pytest.mark.parametrize(("threshold", "direction"), [(1e-3, 1), (1e3, -1)])
def test_cqls_multiplier_rises_only_while_the_penalty_is_over_its_threshold(threshold, direction):
    policy, _ = pipelines.train("lagrange_cql", 3, {"policy.learn.lagrange_thresh": threshold})
    assert policy.log_alpha_prime.sign() == direction


def test_decision_transformer_plays_on_the_windows_that_it_trained_on():
    policy, _ = pipelines.train("dt", 3, {"offline.normalize_obs": False}, save=True)
    agent, obs, rewards = load_policy("run"), torch.randn(7, 3), torch.randn(7)
    actions = [agent.predict(obs[:1], target_return=9.0)]
    actions += [agent.predict(obs[t : t + 1], reward=rewards[t - 1 : t]) for t in range(1, 7)]
    actions, to_go = torch.tensor(np.concatenate(actions)), (9 - rewards.cumsum(0) + rewards) / policy.rtg_scale
    expected = policy._model.eval()(torch.arange(3, 7)[None], obs[None, 3:], actions[None, 3:], to_go[None, 3:, None])[
        1
    ]
    torch.testing.assert_close(actions[-1], expected[0, -1])
