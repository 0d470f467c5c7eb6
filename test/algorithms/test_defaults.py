"""Defaults that follow from the log, or from what an algorithm learns."""

from pathlib import Path

import numpy as np
import pipelines
import pytest
import samples
import torch

from ding_ext import OfflineDataset, fit, make_policy
from ding_ext.data.dataset.variety import unexplained_share
from ding_ext.run.migration import upgraded


def logged(noise, unit=1.0):
    """A wavy controller's actions, whose own variance is 0.37, with noise."""
    columns = samples.steps(lengths=(100,) * 20)
    signal = np.sin(columns["obs"][:, :2] / 2)
    action = unit * (signal + np.random.default_rng(1).normal(0, noise, signal.shape))
    return OfflineDataset.from_arrays(**{**columns, "action": action.astype(np.float32)})


@pytest.mark.parametrize("noise", [0.2, 0.7, 3.0])
def test_the_unexplained_share_is_that_of_the_noise(noise):
    assert unexplained_share(logged(noise)) == pytest.approx(noise**2 / (noise**2 + 0.37), rel=0.2)


def by_exploration(name, setting):
    logs = logged(3.0), logged(0.2), logged(0.2, unit=1000), logged(0.0)
    return [make_policy(name, log)[0].policy.learn[setting] for log in logs]


def test_rebrac_keeps_nearer_to_a_logger_that_explores_less_in_any_unit():
    varied, narrow, rescaled, exact = by_exploration("rebrac", "actor_beta")
    assert varied == 0.03 and 0.1 < narrow == rescaled < 0.2 and exact > 0.5


def test_svg_keeps_nearer_to_a_logger_that_explores_less_in_any_unit():
    varied, narrow, rescaled, exact = by_exploration("svg", "clone_weight")
    assert varied == 0.2 and 1.5 < narrow == rescaled < 3 and exact == 5


@pytest.mark.parametrize(("mean", "std", "scale"), [(0, 2, 1), (3, 0.8, 3.1), (3000, 800, 3.1), (1, 0, 5)])
def test_iqls_advantages_go_by_the_rewards_spread(mean, std, scale):
    columns = samples.steps()
    columns["reward"] = np.resize(np.float32([mean - std, mean + std]), len(columns["reward"]))
    log = OfflineDataset.from_arrays(**columns)
    assert make_policy("iql", log)[0].policy.learn.advantage_scale == scale
    assert make_policy("iql", log, reward_scale=1)[0].policy.learn.advantage_scale == 1


@pytest.mark.parametrize(("settings", "next_value"), [({}, 2.0), ({"q_agg": "min"}, 1.0)])
def test_fqls_target_joins_the_critics(settings, next_value):
    algorithm = make_policy("fql", samples.dataset(), **settings)[1]._algorithm
    algorithm.target_critic.forward = lambda obs, action: (torch.ones(len(obs)), torch.full((len(obs),), 3.0))
    algorithm.model.critic.forward = lambda obs, action: torch.zeros(2, len(obs))
    batch = {**samples.dataset()[:4], "reward": torch.zeros(4), "discount": torch.ones(4)}
    assert algorithm.critic_and_flow_losses(batch)["critic_loss"].item() == pytest.approx(2 * next_value**2)


def test_a_stored_run_keeps_its_target_and_its_fading():
    config = {"policy": {"type": "fql", "learn": {}, "schema": ""}, "offline": {"online_steps": 5}}
    upgraded({"version": 2, "config": config, "state": {"objects": {}}})
    assert (config["policy"]["learn"]["q_agg"], config["offline"]["online_pull"]) == ("min", 0.1)


@pytest.mark.parametrize("best_by", [None, "action_error"])
def test_best_does_not_go_by_imitation_unless_it_is_asked_to(best_by):
    settings = dict(steps=12, eval_every=2, batch_size=8, hidden_sizes=[16], actor_beta=0, learning_rate_actor=0.1)
    errors = fit(samples.dataset(), "rebrac", out="run", best_by=best_by, **settings).history.set_index("train_iter")
    most_alike = errors["eval/action_error"].idxmin()
    assert most_alike < 12
    assert pipelines.saved(Path("run"), "best")["ding_ext"]["train_iter"] == (most_alike if best_by else 12)
