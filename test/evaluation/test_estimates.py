"""The estimators against dynamic programming, on a chain of five states with two actions."""

import math
from dataclasses import replace

import numpy as np
import pipelines
import pytest
import samples
import torch

from ding_ext import OfflineDataset
from ding_ext.acting.actor import Actor
from ding_ext.algorithms.registry import algorithm_of
from ding_ext.estimates import estimators_of, why_no_estimates
from ding_ext.estimates.estimators import Estimators
from ding_ext.estimates.objective import Objective
from ding_ext.estimates.results import bootstrap_mean, logged_return
from ding_ext.estimates.transitions import Transitions
from ding_ext.estimates.weighting import Weighted
from ding_ext.settings import ESTIMATORS, Settings
from ding_ext.spec.processor import Processor

GAMMA, STATES = 0.9, 5
_random = np.random.default_rng(7)
MOVES = _random.dirichlet(np.ones(STATES) * 0.5, (STATES, 2))
REWARDS = _random.uniform(0, 0.5, (STATES, 2)) + np.array([0, 1.0])
LOGGING = np.tile([0.55, 0.45], (STATES, 1))
TARGET = np.array([[0.3, 0.7], [0.4, 0.6], [0.25, 0.75], [0.5, 0.5], [0.35, 0.65]])


def q_table(policy, ending=0.3):
    chain = (1 - ending) * np.einsum("sat,tb->satb", MOVES, policy).reshape(2 * STATES, -1)
    return np.linalg.solve(np.eye(2 * STATES) - GAMMA * chain, REWARDS.ravel()).reshape(STATES, 2)


def true_value(policy, ending=0.3):
    return (policy * q_table(policy, ending)).sum(1).mean()


def episodes(count, seed, target=TARGET, ending=0.3, limit=1000):
    random = np.random.default_rng(seed)
    lengths = random.geometric(ending, count) if ending else np.full(count, limit + 1)
    state, steps = random.integers(STATES, size=count), []
    for _ in range(min(lengths.max(), limit)):
        action = (random.random(count) < LOGGING[state, 1]).astype(int)
        following = (random.random((count, 1)) > MOVES[state, action].cumsum(1)).sum(1)
        steps.append((state, action, following))
        state = following
    clock = np.arange(len(steps))
    inside, last = clock < lengths[:, None], clock == lengths[:, None] - 1
    state, action, following = (np.array(each).T[inside] for each in zip(*steps, strict=True))
    columns = dict(obs=np.eye(STATES)[state], next_obs=np.eye(STATES)[following], done=last[inside])
    columns.update(reward=REWARDS[state, action] + random.normal(0, 0.1, len(state)))
    columns.update(choice=target[state], next_choice=target[following])
    columns.update(log_prob=np.log(target[state, action]), logged_log_prob=np.log(LOGGING[state, action]))
    floats = {name: torch.tensor(values, dtype=torch.float32) for name, values in columns.items()}
    return Transitions(action=torch.tensor(action), lengths=torch.tensor(inside.sum(1)), **floats)


def estimators(data, steps=600):
    return Estimators(data, data, GAMMA, steps, seed=0)


@pytest.mark.parametrize("behaviour", ["logged", "fitted"])
@pytest.mark.slow
def test_every_estimator_converges_on_the_true_value(behaviour):
    assert true_value(TARGET) - true_value(LOGGING) > 0.4
    errors = {}
    for count in (50, 10_000):
        data = episodes(count, seed=1)
        found = estimators(data if behaviour == "logged" else replace(data, logged_log_prob=None))
        results = {name: found.estimate(name) for name in ESTIMATORS}
        errors[count] = [abs(each.value - true_value(TARGET)) for each in results.values()]
    assert max(errors[10_000]) < 0.04 * true_value(TARGET) and np.mean(errors[10_000]) < np.mean(errors[50]) / 2
    assert all(each.trusted and each.leaves_out for each in results.values())
    assert {each.behaviour for each in results.values()} == {None, behaviour}


@pytest.mark.slow
def test_intervals_cover_the_true_value():
    """The doubly robust ones get a model that is wrong on purpose."""
    model = torch.tensor(0.7 * q_table(LOGGING) + _random.normal(0, 0.2, (STATES, 2)), dtype=torch.float32)
    covered = np.zeros(6)
    for trial in range(200):
        data = episodes(300, seed=100 + trial)
        weighted = Weighted(data.padded(data.log_prob - data.logged_log_prob), data.padded(data.reward), GAMMA)
        now, following = data.obs @ model, data.next_obs @ model
        values = now.gather(1, data.action[:, None])[:, 0], (now * data.choice).sum(1)
        values = [data.padded(each) for each in (*values, (following * data.next_choice).sum(1) * (1 - data.done))]
        each = [
            estimator
            for normalised in (False, True)
            for estimator in (
                weighted.trajectory(normalised),
                weighted.per_decision(normalised),
                weighted.doubly_robust(*values, normalised),
            )
        ]
        covered += [one.low <= true_value(TARGET) <= one.high for one in (bootstrap_mean(one, trial) for one in each)]
    print("covered of 200 (is, pdis, dr, wis, wpdis, wdr):", covered)
    assert (covered >= 180).all() and (covered < 200).all()


def test_with_the_logging_policy_as_the_target_every_weight_is_1():
    data = episodes(40, seed=2, target=LOGGING)
    found = estimators(data)
    assert not found._weighted.log_weights.any()
    returns = [
        sum(GAMMA**t * r for t, r in enumerate(each.tolist())) for each in data.reward.split(data.lengths.tolist())
    ]
    for name in ("is", "wis", "pdis", "wpdis"):
        assert (found.estimate(name).value, found.estimate(name).effective_episodes) == pytest.approx(
            (np.mean(returns), 40)
        )


def test_fqe_bootstraps_through_time_limits():
    found = estimators(episodes(3000, seed=3, ending=0, limit=3), steps=1500).estimate("fqe")
    assert found.value == pytest.approx(true_value(TARGET, ending=0), rel=0.04) and found.value > 8


def test_fqe_with_continuous_actions():
    """x' = x / 2 + a, r = -x^2 - a^2 and a = -x / 4, so that V(x) = -x^2 (17 / 16) / (1 - gamma / 16)."""
    torch.manual_seed(0)
    obs, action = torch.rand(6000, 1) * 2 - 1, torch.rand(6000, 1) - 0.5
    following, reward = obs / 2 + action, -(obs**2 + action**2)[:, 0]
    ones = torch.ones(6000, dtype=torch.long)
    data = Transitions(obs, following, action, reward, 0 * reward, ones, -obs[:, None] / 4, -following[:, None] / 4)
    found = estimators(data, steps=2000)
    assert found.estimate("fqe").value == pytest.approx(-17 / 16 / 3 / (1 - GAMMA / 16), abs=0.25)  # 2% of the range
    assert "no probability" in found.estimate("wis").warnings[0]


def test_weights_beyond_the_range_of_floats():
    ratios = torch.tensor([[1.0], [0.999], [-1.0]], dtype=torch.float64).expand(3, 2000)
    weighted = Weighted(ratios, torch.tensor([[1.0], [2.0], [9.0]], dtype=torch.float64).expand(3, 2000), 1.0)
    second = math.exp(-2) / (1 + math.exp(-2))
    assert float(weighted.trajectory(True).mean()) == pytest.approx(2000 * (1 + second))


def test_what_the_log_cannot_support_is_said():
    long = estimators(episodes(30, seed=4, target=np.tile([0.02, 0.98], (STATES, 1)), ending=0.02))
    assert all("effective sample size" in long.estimate(name).warnings[0] for name in ("is", "wis", "wpdis", "wdr"))
    data = episodes(300, seed=5)
    assert "never takes" in estimators(replace(data, action=0 * data.action)).estimate("fqe").warnings[-1]
    assert "not settled" in estimators(data, steps=20).estimate("fqe").warnings[0]
    uncovered = replace(
        data, log_prob=data.logged_log_prob.masked_fill(torch.arange(len(data.obs)) % 2 == 0, -torch.inf)
    )
    assert all(
        "does not cover" in estimators(uncovered, 1).estimate(name).warnings[0] for name in ("is", "wis", "wpdis")
    )
    endless = replace(data, done=0 * data.done)
    assert Estimators(endless, endless, 1.0, 100, 0).estimate("fqe").value is None


@pytest.mark.parametrize("column", ["action_prob", "action_logp"])
def test_a_probability_of_02_over_one_of_05_is_a_weight_of_04(column):
    from ding_ext import load_dataset

    logged = {column: np.full(20, 0.5 if column == "action_prob" else np.log(0.5))}
    np.savez("log.npz", obs=np.ones((20, 3)), action=np.ones(20, int), reward=np.ones(20), done=np.ones(20), **logged)
    policy = pipelines.set_up("discrete_bc")[1]
    last = [module for module in policy._model.modules() if isinstance(module, torch.nn.Linear)][-1]
    last.weight.data.zero_(), last.bias.data.copy_(torch.tensor([0.8, 0.2]).log())
    actor = Actor(algorithm_of(policy), Processor(), Settings(eval_mode="exploration"))
    found = estimators_of(actor, load_dataset("log.npz"), None, 1.0, 0, lambda: None).estimate("is")
    assert found.value == pytest.approx(0.4) and found.behaviour == "logged"


def test_the_logs_own_return():
    flags = dict(terminated=[0, 0, 1, 0, 1], obs=np.zeros(5), action=np.zeros(5))
    found = logged_return(OfflineDataset.from_arrays(reward=[1, 1, 1, 4, 2], **flags), Objective(3, 0.5))
    assert (found.value, found.low, found.high) == ((1.75 + 5) / 2, 1.75, 5)


def test_fqe_refuses_decision_transformer_in_words():
    assert "history" in why_no_estimates(algorithm_of(pipelines.set_up("dt")[1]), samples.dataset(), Settings())
