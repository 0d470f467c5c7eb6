"""Verdicts and `estimate_return` against problems whose returns are known exactly."""

import numpy as np
import pandas as pd
import pipelines
import pytest
import samples
import torch
from commands import succeed
from forks import capped

from ding_ext import OfflineDataset, OfflineError, estimate_return, load_dataset, load_policy
from ding_ext.estimates.comparison import Comparison, in_episodes, quietly
from ding_ext.estimates.objective import Objective, logged_returns
from ding_ext.settings import Settings
from dizoo_examples import fares

COLUMNS = dict(episode="trip", step="date", action="fare", reward="revenue", action_mask="on_sale")
COLUMNS["obs"] = ["route", "days_left", "seats_left", "rival_fare"]


def judge(dataset, policy, objective=None, **settings):
    comparison = Comparison(dataset, Settings(**{"model_steps": 200, **settings}), torch.device("cpu"), quietly, None)
    return comparison.judge(policy, objective or Objective.of(dataset, None, None, 0.99))


def drift(episodes, length, actions=(-1, 1), obs_unit=1, reward_unit=1, wild=None):
    """x' = x / 2 + a and r = x, from x = 0. The log's actions are uniform. Eight readings of x may be `wild`."""
    random = np.random.default_rng(0)
    action, obs = random.uniform(*actions, (episodes, length)), np.zeros((episodes, length + 1))
    for step in range(length):
        obs[:, step + 1] = obs[:, step] / 2 + action[:, step]
    reward, obs = obs[:, :-1].ravel() * reward_unit, obs * obs_unit
    if wild is not None:
        obs[random.integers(episodes, size=8), random.integers(length, size=8)] = wild
    flat = dict(obs=obs[:, :-1], next_obs=obs[:, 1:], action=action)
    flat = {name: values.reshape(-1, 1).astype(np.float32) for name, values in flat.items()}
    ends = np.arange(1, episodes * length + 1) % length == 0
    return OfflineDataset.from_arrays(**flat, reward=reward, truncated=ends, terminated=0 * ends)


def test_rules_on_a_table_get_its_columns_and_the_right_verdicts():
    log = load_dataset(fares.make_log(1000), columns=COLUMNS)
    comparison = Comparison(log, Settings(model_steps=300), torch.device("cpu"), quietly, None)
    logged, names = fares.revenue(fares.desk), fares.FARES.index.to_numpy()
    rules = {
        "better": lambda rows: np.where(rows.route == "capital", "peak", "standard"),
        "worse": lambda rows: np.where(rows.on_sale.str.contains("saver"), "saver", "premium"),
    }
    for verdict, rule in rules.items():
        found = comparison.judge(rule, Objective(20, fares.DISCOUNT))
        gain = fares.revenue(lambda rows, rule=rule: rule(rows)[:, None] == names) - logged
        assert found.verdict == verdict and found.low < gain < found.high
    assert found.divergence["actions"] == sorted(names) and np.sum(found.divergence["pairs"]) == pytest.approx(
        1, abs=0.01
    )
    assert found.divergence["features"][0]["name"] == "days_left"


@pytest.mark.slow
def test_any_function_at_any_horizon_and_discount():
    log = drift(100, 20)
    for horizon, discount in ((None, 1), (100, 0.9)):
        steps = np.arange(horizon or 20)
        truth = (discount**steps * (1 - 0.5**steps)).sum()
        found = estimate_return(lambda obs: np.full(len(obs), 0.5), log, horizon=horizon, discount=discount)
        assert found.trusted and found.low < truth < found.high and found.value == pytest.approx(truth, rel=0.1)


def test_a_policy_that_leaves_the_log_is_not_called_better():
    found = judge(drift(100, 20, actions=(-0.1, 0.1)), lambda obs: np.ones(len(obs)))
    assert found.verdict == "unclear" and "more varied actions" in found.advice[-1] and found.share_outside > 0.9


def test_what_the_observations_hide_is_taken_from_the_history():
    """Only the first step pays, and nothing in an observation says which step it is."""
    random, first = np.random.default_rng(0), np.arange(4000) % 20 == 0
    columns = dict(obs=np.zeros((4000, 1)), next_obs=np.zeros((4000, 1)), action=random.integers(2, size=4000))
    log = OfflineDataset.from_arrays(**columns, reward=1.0 * first, truncated=np.roll(first, -1), terminated=0 * first)
    found = judge(log, lambda obs: np.ones(len(obs), int), Objective(20, 0.5))
    assert found.trusted and found.policy.value == pytest.approx(1, abs=0.05)


def test_models_that_miss_the_logs_own_return_are_not_trusted():
    """The same log with episodes too long for any history: only step 40 pays."""
    random, steps = np.random.default_rng(0), np.arange(4000) % 200
    columns = dict(obs=np.zeros((4000, 1)), next_obs=np.zeros((4000, 1)), action=random.integers(2, size=4000))
    log = OfflineDataset.from_arrays(
        **columns, reward=1.0 * (steps == 40), truncated=steps == 199, terminated=0 * steps
    )
    found = judge(log, lambda obs: np.ones(len(obs), int), Objective(45, 1.0), model_steps=100)
    assert found.verdict == "unclear" and "Logging more features" in found.advice[0]


def test_a_log_that_two_policies_wrote_passes_the_check():
    """One starts a machine at once, and one never does. A clone of both starts it on 1 idle step in 21."""
    steps, action = np.arange(8000) % 20, np.arange(8000) // 20 % 2
    running = 1.0 * action * (steps > 0)
    columns = dict(obs=running[:, None], next_obs=1.0 * action[:, None], action=action, reward=running)
    log = OfflineDataset.from_arrays(**columns, truncated=steps == 19, terminated=0 * steps)
    found, truth = judge(log, lambda obs: np.ones(len(obs), int), Objective(20, 0.8)), (0.8 ** np.arange(1, 20)).sum()
    assert found.checks["model"] == pytest.approx(truth / 2, rel=0.1)
    assert found.verdict == "better" and found.policy.low < truth < found.policy.high, found.advice


def test_a_bandit_log_gets_the_doubly_robust_estimate():
    random = np.random.default_rng(0)
    context, action = random.integers(2, size=6000), (random.random(6000) < 0.8).astype(int)
    table = pd.DataFrame({"obs": context * 1.0, "action": action, "propensity": np.where(action, 0.8, 0.2)})
    log = load_dataset(table.assign(reward=1.0 * (random.random(6000) < 0.1 + 0.2 * (context == action))), bandit=True)
    found = judge(log, lambda obs: obs.reshape(-1).astype(int))
    assert (
        list(found.by_estimator) == ["dr"] and found.verdict == "better" and found.policy.low < 0.3 < found.policy.high
    )


@pytest.mark.slow
def test_a_reward_that_comes_only_at_the_end_bounds_the_estimate():
    random, last = np.random.default_rng(0), np.arange(20_000) % 5 == 4
    obs, action = (np.arange(20_000) % 5.0)[:, None], random.integers(2, size=20_000)
    reward = 1.0 * last * (random.random(20_000) < 0.025)
    log = OfflineDataset.from_arrays(obs=obs, action=action, reward=reward, terminated=last)
    found = judge(log, lambda obs: np.ones(len(obs), int), Objective(5, 1.0))
    assert found.verdict == "unclear" and all(
        each.low < 0.025 < each.high < 0.06 for each in found.by_estimator.values()
    )


@pytest.mark.parametrize("name", ["dt", "discrete_dt"])
def test_decision_transformer_is_played_in_the_models(name):
    ends, action = np.arange(240) % 8 == 7, np.arange(240) % 2
    obs = np.random.default_rng(0).normal(size=(2, 240, 3)).astype(np.float32)
    columns = dict(obs=obs[0], next_obs=obs[1], action=action[:, None] - 0.5 if name == "dt" else action)
    log = OfflineDataset.from_arrays(**columns, reward=np.ones(240), truncated=ends, terminated=0 * ends)
    pipelines.train(name, 3, data=log, save=True, evaluate=False)
    found = estimate_return(load_policy("run"), log, horizon=3, discount=1)
    assert found.value == pytest.approx(3, abs=0.2)


def test_a_few_endless_episodes_are_judged_by_stretches_of_time():
    log = in_episodes(drift(2, 8000), None)
    objective = Objective.of(log, None, None, 0.99)
    assert (
        len(log.episode_lengths) >= 20 and objective.horizon <= log.episode_lengths.max() and objective.discount == 0.99
    )


def test_an_episode_that_was_cut_off_does_not_lower_the_logs_return():
    ends = np.isin(np.arange(34), [9, 19, 29, 33])
    log = OfflineDataset.from_arrays(
        obs=np.zeros(34),
        next_obs=np.zeros(34),
        action=np.zeros(34),
        reward=np.ones(34),
        truncated=ends,
        terminated=0 * ends,
    )
    assert logged_returns(log, Objective.of(log, None, 1, 1)).tolist() == [10] * 4


def test_copies_of_an_episode_stay_on_one_side_of_a_split():
    samples.write_d4rl("log.h5", samples.steps())
    for log in (OfflineDataset.join([samples.dataset() for _ in range(3)]), load_dataset(["log.h5"] * 3)):
        for seed in range(5):
            training, held_out = ({*part[:]["reward"].tolist()} for part in log.split(0.25, seed))
            assert not training & held_out and (len(log), len(held_out)) == (720, 60)


@pytest.mark.sampled
@pytest.mark.parametrize("reading", [1e6, -9999])
def test_a_few_wild_readings_do_not_change_the_verdict(reading):
    log = drift(200, 20, wild=reading)
    found = judge(log, lambda obs: np.full(len(obs), 0.5), Objective(20, 1))
    truth = (1 - 0.5 ** np.arange(20)).sum()
    assert found.verdict == "better" and found.policy.low < truth < found.policy.high
    assert found.policy.value == pytest.approx(truth, rel=0.15)


def test_units_do_not_change_the_verdict():
    def judged(obs_unit, reward_unit):
        log = drift(100, 10, obs_unit=obs_unit, reward_unit=reward_unit)
        found = judge(log, lambda obs: (0.5 - obs / obs_unit / 4).clip(-1, 1), model_steps=150)
        assert found.verdict == "better"
        figures = found.value, found.low, found.high
        return [each / reward_unit for each in figures]

    plain = judged(1, 1)
    assert judged(1e-6, 1e5) == pytest.approx(plain, rel=0.05)
    assert judged(3e5, 1e-7) == pytest.approx(plain, rel=0.05)


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (lambda obs: np.zeros(3), {}, r"shape \(3,\)"),
        (lambda obs: np.full(len(obs), np.nan), {}, "nan"),
        ("runs/first", {}, "load_policy"),
        (lambda obs: obs, {"horizon": 0}, "horizon"),
        (lambda obs: obs, {"horizon": 10**9}, "at most"),
        (lambda obs: obs, {"discount": 1.5}, "between 0 and 1"),
    ],
)
def test_mistakes_are_named(policy, options, message):
    with pytest.raises(OfflineError, match=message):
        estimate_return(policy, drift(10, 5), **options)


@pytest.mark.slow
def test_a_thousand_actions_take_little_memory():
    random, rows = np.random.default_rng(0), 300_000
    columns = dict(obs=random.normal(size=(rows, 4)).astype(np.float32), action=random.integers(1000, size=rows))
    np.savez("log.npz", **columns, reward=random.random(rows), done=np.arange(rows) % 10 == 9)
    quick = "--set=offline.fqe_steps=20", "--set=offline.model_steps=5", "--set=offline.eval_batches=1"
    succeed(
        "train",
        "--data=log.npz",
        "--policy=bc",
        "--out=run",
        "--steps=1",
        "--set=policy.model.encoder_hidden_size_list=[8]",
        *quick,
    )
    found = capped(lambda: succeed("evaluate", "run", "--json", "--horizon=2"), seconds=120)
    assert found["improvement"]["verdict"] == "unclear"
