"""Verdicts and `estimate_return` against problems whose returns are known exactly."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pipelines
import pytest
import samples
import torch
from commands import succeed
from forks import capped

from ding_ext import OfflineDataset, OfflineError, estimate_return, load_dataset, load_policy
from ding_ext.data.dataset.scaling import Processor
from ding_ext.estimates.comparison import Comparison, in_episodes
from ding_ext.estimates.dynamics import MEMBERS
from ding_ext.estimates.objective import Objective, logged_returns
from ding_ext.estimates.rollouts import Simulator
from ding_ext.estimates.verdict import Check, Gain, checked, combined, verdict_of
from ding_ext.settings import Settings
from dizoo_examples import fares

COLUMNS = dict(episode="trip", step="date", action="fare", reward="revenue", action_mask="on_sale")
COLUMNS["obs"] = ["route", "days_left", "seats_left", "rival_fare"]


def judge(dataset, policy, objective=None, **settings):
    comparison = Comparison(dataset, Settings(**{"fqe_steps": 500, **settings}), torch.device("cpu"))
    with torch.no_grad():
        return comparison.judge(policy, objective or Objective.of(dataset, None, None, 0.99))[0]


def drift(episodes, length, seed=0, actions=(-1, 1)):
    """x' = x / 2 + a and r = x, from x = 0. The log's actions are uniform."""
    action, obs = np.random.default_rng(seed).uniform(*actions, (episodes, length)), np.zeros((episodes, length + 1))
    for step in range(length):
        obs[:, step + 1] = obs[:, step] / 2 + action[:, step]
    flat = dict(obs=obs[:, :-1], next_obs=obs[:, 1:], action=action)
    flat = {name: values.reshape(-1, 1).astype(np.float32) for name, values in flat.items()}
    ends = np.arange(1, episodes * length + 1) % length == 0
    return OfflineDataset.from_arrays(**flat, reward=flat["obs"][:, 0], truncated=ends, terminated=0 * ends)


def test_rules_on_a_table_get_its_columns_and_the_right_verdicts():
    log = load_dataset(fares.make_log(1000), columns=COLUMNS)
    comparison = Comparison(log, Settings(fqe_steps=500), torch.device("cpu"))
    logged, names = fares.revenue(fares.desk), fares.FARES.index.to_numpy()
    rules = {
        "better": lambda rows: np.where(rows.route == "capital", "peak", "standard"),
        "worse": lambda rows: np.where(rows.on_sale.str.contains("saver"), "saver", "premium"),
    }
    for verdict, rule in rules.items():
        with torch.no_grad():
            found = comparison.judge(rule, Objective(20, fares.DISCOUNT))[0]
        gain = fares.revenue(lambda rows, rule=rule: rule(rows)[:, None] == names) - logged
        assert found.verdict == verdict and found.improvement.low < gain < found.improvement.high
    assert found.departures["actions"] == sorted(names) and np.sum(found.departures["pairs"]) == pytest.approx(
        1, abs=0.01
    )
    assert found.departures["features"][0]["name"] == "days_left"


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
    assert found.verdict == "unclear" and "more varied actions" in found.advice[0] and found.share_outside > 0.9


def test_a_log_whose_observations_hide_the_state_is_not_trusted():
    """Only the first step pays, and nothing in an observation says which step it is."""
    random, first = np.random.default_rng(0), np.arange(4000) % 20 == 0
    columns = dict(obs=np.zeros((4000, 1)), next_obs=np.zeros((4000, 1)), action=random.integers(2, size=4000))
    log = OfflineDataset.from_arrays(**columns, reward=1.0 * first, truncated=np.roll(first, -1), terminated=0 * first)
    found = judge(log, lambda obs: np.ones(len(obs), int), Objective(20, 0.5))
    assert found.verdict == "unclear" and "Logging more features" in found.advice[0]


def test_a_log_that_two_policies_wrote_passes_the_check():
    """One starts a machine at once, and one never does. A clone of both starts it on 1 idle step in 21."""
    steps, action = np.arange(8000) % 20, np.arange(8000) // 20 % 2
    running = 1.0 * action * (steps > 0)
    columns = dict(obs=running[:, None], next_obs=1.0 * action[:, None], action=action, reward=running)
    log = OfflineDataset.from_arrays(**columns, truncated=steps == 19, terminated=0 * steps)
    found, truth = judge(log, lambda obs: np.ones(len(obs), int), Objective(20, 0.8)), (0.8 ** np.arange(1, 20)).sum()
    assert found.checks["model"] == pytest.approx(truth / 2, rel=0.1)
    assert found.verdict == "better" and found.policy.low < truth < found.policy.high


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


def test_a_failed_check_or_a_contradiction_makes_it_unclear():
    members, good, bad = np.array([10.0, 10.5, 9.5, 10]), Check(0.1, 0.2, True), Check(3, 0.2, False)
    assert verdict_of(checked(members, 0, good, "").estimate()) == "better"
    assert verdict_of(checked(members, 0, bad, "").estimate()) == "unclear"
    assert verdict_of(combined(Gain(10, 1, 1), Gain(-5, 1, 1), 0).estimate()) == "unclear"
    assert combined(Gain(10, 1, 1), Gain(3, 1, 1), 0).below > 1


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


def test_steps_in_doubt_count_as_the_logs_worst_episodes_until_the_models_agree_again():
    """The models are replaced by one that pays 1 a step, and whose members are far apart on the third step alone."""

    class Scripted:
        steps = 0

        def behave(self, state, mask, choices, returns):
            return None

        def step(self, state, action, noise, compare):
            self.steps += 1
            ones = torch.ones(MEMBERS)
            apart = ones * 1e4 * (self.steps == 3)
            return SimpleNamespace(following=state, reward=ones, ending=0 * ones, disagreement=apart)

    def played(terminal):
        ends, obs = np.arange(50) % 10 == 9, np.random.default_rng(0).normal(size=(51, 1))
        columns = dict(obs=obs[:-1], next_obs=obs[1:], action=np.arange(50) % 2, reward=np.full(50, 0.25))
        log = OfflineDataset.from_arrays(**columns, terminated=ends & terminal, truncated=ends & ~terminal)
        simulator = Simulator(log, Processor.fit(log, Settings()), 2, torch.device("cpu"))
        simulator.dynamics = Scripted()
        return simulator.play(None, np.arange(MEMBERS), np.ones(10), 10, lambda: None)

    endless, ending, doubt = played(np.False_), played(np.True_), (0.95 ** np.arange(8)).sum()
    assert endless.returns.tolist() == ending.returns.tolist() == [10] * MEMBERS
    assert endless.cautious == pytest.approx(10 - 0.75 * doubt) and endless.doubted == pytest.approx(doubt / 10)
    assert ending.cautious == pytest.approx(2) and ending.doubted == pytest.approx(0.8)
