"""The policies' mathematics, against values worked out by hand."""

import math
from itertools import pairwise
from pathlib import Path

import numpy as np
import pipelines
import pytest
import samples
import torch
from ding.framework import OfflineRLContext

from ding_ext import (
    FileStream,
    OfflineDataset,
    OfflineError,
    OfflineMemoryDataFetcher,
    OfflineStreamFetcher,
    OfflineTrainer,
    TrainingData,
    load_policy,
)
from ding_ext.config.files import read_yaml
from ding_ext.config.plain import flatten
from ding_ext.training.traversal import find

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
    settings = {**settings, **discount, "policy.nstep": n, **pipelines.UNSCALED}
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
    policy, _ = pipelines.train("dt", 3, pipelines.UNSCALED, save=True)
    agent, obs, rewards = load_policy("run"), torch.randn(7, 3), torch.randn(7)
    actions = [agent.predict(obs[:1], target_return=9.0)]
    actions += [agent.predict(obs[t : t + 1], reward=rewards[t - 1 : t]) for t in range(1, 7)]
    actions, to_go = torch.tensor(np.concatenate(actions)), (9 - rewards.cumsum(0) + rewards) / policy.rtg_scale
    expected = policy._model.eval()(torch.arange(3, 7)[None], obs[None, 3:], actions[None, 3:], to_go[None, 3:, None])[
        1
    ]
    torch.testing.assert_close(actions[-1], expected[0, -1])


def test_rebracs_losses_are_the_papers():
    columns = samples.steps([5] * 4)
    settings = {"learn.actor_beta": 0.3, "learn.critic_beta": 0.7, "learn.noise_sigma": 0, "learn.actor_update_freq": 1}
    settings = {f"policy.{key}": value for key, value in {**settings, "learn.learning_rate_critic": 0}.items()}
    settings.update({**pipelines.UNSCALED, "policy.learn.batch_size": 20})
    data = OfflineDataset.from_arrays(**columns)
    cfg, policy, _, _ = pipelines.set_up("rebrac", settings, data)
    model, target = policy._model, policy._algorithm.target_model
    critic_loss, penalties, values = 0, [], []
    with torch.no_grad():
        for parameter in (*model.parameters(), *target.parameters()):
            parameter.normal_(0, 0.2)
        for index, row in enumerate(data[[index]] for index in range(20)):
            following = target.actor(row["next_obs"])
            future = min(target.critic(row["next_obs"], following)).item()
            if index % 5 < 4:  # the log has no action after an episode's last
                future -= 0.7 * (following - data[index + 1]["action"]).square().sum().item()
            wanted = row["reward"].item() + 0.99 * (not row["done"]) * future
            critic_loss += sum((value.item() - wanted) ** 2 for value in model.critic(row["obs"], row["action"])) / 20
            penalties.append((model.actor(row["obs"]) - row["action"]).square().sum().item())
            values.append(min(model.critic(row["obs"], model.actor(row["obs"]))).item())
    ctx = pipelines.run(1, lambda: [OfflineMemoryDataFetcher(cfg, data), OfflineTrainer(cfg, policy)])
    actor_loss = 0.3 * np.mean(penalties) - np.mean(values) / np.abs(values).mean()
    assert (ctx.train_output["critic_loss"], ctx.train_output["actor_loss"]) == pytest.approx(
        (critic_loss, actor_loss), rel=1e-4
    )


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("source", ["memory", "episodes", "stream"])
def test_the_next_action_is_the_logged_one_in_the_policys_units_from_every_source(source, n):
    columns = samples.steps([4] * 6)
    columns["action"] = 5 + 3 * columns["action"]
    np.savez("log.npz", **columns)
    fetcher, data = {
        "memory": (OfflineMemoryDataFetcher, OfflineDataset.from_arrays(**columns)),
        "episodes": (OfflineMemoryDataFetcher, TrainingData(episodes=samples.episodes_of(columns))),
        "stream": (OfflineStreamFetcher, FileStream("log.npz", workers=0)),
    }[source]
    cfg = pipelines.set_up("rebrac", {"policy.nstep": n, "policy.learn.batch_size": 24})[0]
    batch = pipelines.run(1, lambda: [fetcher(cfg, data)]).train_data
    action, following, known = (
        batch[name][batch.row.argsort()] for name in ("action", "next_action", "next_action_known")
    )
    assert known.tolist() == [row % 4 + n < 4 for row in range(24)] and action.abs().max() <= 1.001
    assert following[known > 0].equal(action.roll(-n, 0)[known > 0])


def test_rows_that_know_no_next_action_serve_rebrac_only_without_its_penalty():
    def train(beta):
        cfg, policy, _, _ = pipelines.set_up("rebrac", {"policy.learn.critic_beta": beta})
        return pipelines.run(2, lambda: [OfflineStreamFetcher(cfg, [samples.steps()]), OfflineTrainer(cfg, policy)])

    assert train(0).train_iter == 2
    with pytest.raises(OfflineError, match="next actions need episodes"):
        train(0.01)


@pytest.mark.parametrize("accelerate", [True, False])
def test_bcq_proposes_both_of_two_logged_actions(accelerate):
    columns = samples.steps([50] * 8, action_size=1)
    columns["action"] = np.where(np.random.default_rng(0).random((400, 1)) < 0.5, -0.8, 0.8).astype(np.float32)
    settings = {"offline.accelerate": accelerate, "policy.learn.batch_size": 64, "policy.learn.learning_rate_vae": 3e-3}
    settings.update({f"policy.model.{part}_head_hidden_size": [4] for part in ("actor", "critic")})
    policy, _ = pipelines.train("bcq", 400, settings, data=OfflineDataset.from_arrays(**columns), evaluate=False)
    latents = torch.randn(2000, 2).clamp(-0.5, 0.5)
    proposed = policy._model.vae.decode_with_obs(latents, torch.randn(2000, 3))["reconstruction_action"]
    assert (proposed < -0.5).float().mean() > 0.15 and (proposed > 0.5).float().mean() > 0.15


@pytest.mark.parametrize("accelerate", [True, False])
def test_td3_bcs_published_config_moves_targets_every_second_update_and_does_not_clip(accelerate):
    published = read_yaml(Path(__file__).parents[2] / "config/d4rl_td3_bc.yaml")["policy"]
    settings = {**flatten({"policy": published}), "offline.accelerate": accelerate, "offline.reward_scale": 100}
    cfg, policy, training, _ = pipelines.set_up("td3_bc", settings)
    target, critic = policy._target_model.critic[1][0][0].weight, policy._model.critic[1][0][0].weight
    history = [(target.detach().clone(), None)]

    def note(ctx):
        history.append((target.detach().clone(), critic.detach().clone()))
        if ctx.train_iter == 1:  # Adam's first moment is a tenth of the first gradient
            moments = [state["exp_avg"].flatten() for state in policy._optimizer_critic.state.values()]
            assert 10 * torch.cat(moments).norm() > 5

    pipelines.run(4, lambda: [OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy), note])
    for update, ((before, _), (after, trained)) in enumerate(pairwise(history), 1):
        expected = before if update % 2 else 0.995 * before + 0.005 * trained
        torch.testing.assert_close(after, expected, rtol=0, atol=1e-7)
