"""What `discrete_linear` and `discrete_iql` learn from one-step decisions, and `discrete_cql`'s defaults."""

import numpy as np
import pandas as pd
import pytest
from bandits import DRIFTS, HILLSTROM, features, flips, hillstrom_split, log_of, roll_out
from commands import succeed
from pipelines import assert_same_bits, saved
from sklearn.linear_model import Ridge

from ding_ext import OfflineDataset, fit, load_dataset, load_policy, make_policy

SMALL = {"discrete_linear": dict(steps=200), "discrete_iql": dict(steps=800, hidden_sizes=[32, 32])}


@pytest.mark.parametrize("drift", ["roll-out", pytest.param("sales", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SMALL)
def test_drift_does_not_teach_the_worse_arm(name, drift):
    table, _ = DRIFTS[drift]()
    policy = fit(log_of(table, step="date"), name, **SMALL[name])
    assert np.mean(policy.predict(table[["x", "z"]]) == "old") > 0.9


def test_the_linear_policy_is_a_ridge_regression():
    random = np.random.default_rng(0)
    obs, action = random.normal(size=(2000, 3)), random.integers(2, size=2000)
    reward, weight = obs[:, 0] + action * (obs[:, 1] + 0.2) + random.normal(size=2000), 1.0 + (obs[:, 2] > 0)
    obs, weight = (obs - obs.mean(0)) / obs.std(0), weight / weight.mean()
    log = OfflineDataset.from_arrays(obs=obs, action=action, reward=reward, terminated=action >= 0, weight=weight)
    policy = fit(log, "discrete_linear", steps=300, shrinkage=500, caution=0, held_out=0)

    def design(taken):
        """Columns that are scaled up go all but free."""
        arms = np.eye(2)[taken]
        return np.column_stack([1e3 * obs, 1e3 * arms, obs * arms[:, :1], obs * arms[:, 1:]])

    ridge = Ridge(500, fit_intercept=False).fit(design(action), reward, weight)
    gaps = ridge.predict(design(0 * action + 1)) - ridge.predict(design(0 * action))
    np.testing.assert_allclose(np.diff(policy.action_values(obs))[:, 0], gaps, atol=0.04)


def test_infinite_shrinkage_takes_the_best_allowed_arm_and_resumes():
    """c is best, but is logged where rewards are low, and is not always allowed. d was lucky once."""
    random = np.random.default_rng(0)
    table = features(random, 1500)
    table["allowed"] = np.where(table.z > -1, "a|b|c|d", "a|b|d")
    is_c = (table.z > -1) & (flips(random, np.where(table.x < 0, 0.6, 0.1)) == 1)
    table["action"] = np.where(is_c, "c", random.choice(["a", "b"], 1500))
    table["reward"] = 2 * table.x + table.action.map({"a": 0, "b": 0.5, "c": 1}) + random.normal(size=1500)
    table.loc[0, ["action", "reward"]] = "d", 2 * table.x[0] + 1.5
    table["date"] = roll_out(1500)[0].date
    table.to_csv("log.csv", index=False)
    flags = "train", "--data=log.csv", "--bandit", "--column=obs=x,z", "--column=action_mask=allowed"
    flags += "--column=step=date", "--policy=discrete_linear", "--set=policy.learn.shrinkage=.inf"
    succeed(*flags, "--set=offline.held_out=0", "--steps=300", "--out=whole")
    succeed(*flags, "--set=offline.held_out=0", "--steps=100", "--out=resumed")
    succeed("train", "--resume", "--steps=300", "--out=resumed")
    assert_same_bits(saved("resumed")["model"], saved("whole")["model"])
    assert (load_policy("resumed").predict(table) == np.where(table.z > -1, "c", "b")).all()


@pytest.mark.slow
def test_discrete_iql_finds_what_is_not_linear_and_not_the_noise():
    random = np.random.default_rng(0)
    table = features(random, 5000, "abcdefghij").assign(action=random.integers(2, size=5000))
    table["reward"] = flips(random, 0.3 + 0.2 * table.action * np.sign(table.a * table.b))
    fresh = features(random, 5000, "abcdefghij")
    policy = fit(log_of(table), "discrete_iql", steps=4000)
    assert np.mean(policy.predict(fresh) == (fresh.a * fresh.b > 0)) > 0.75


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("discrete_linear", None), ("discrete_iql", 3000)])
def test_on_hillstrom_it_is_level_with_the_best_e_mail(public_data, name, steps):
    gains = []
    for seed in range(3):
        training, fresh = hillstrom_split(public_data, seed)
        taken = fit(training, name, steps=steps, columns=HILLSTROM, bandit=True).predict(fresh)
        gains.append(np.mean(3 * fresh.visit * (1.0 * (fresh.segment == taken) - (fresh.segment == "Mens E-Mail"))))
    assert np.mean(gains) > -0.003


def test_discrete_cqls_caution_grows_by_degrees_with_the_delay_of_rewards():
    def weight(length, delay):
        rows = np.arange(2000)
        ends = {"terminated": np.full(2000, length == 1), "truncated": (rows + 1) % length == 0}
        log = OfflineDataset.from_arrays(obs=rows[:, None] / 7, action=rows % 2, reward=rows % delay == 0, **ends)
        return make_policy("discrete_cql", log)[0].policy.learn.min_q_weight

    assert weight(100, 3) == weight(1, 100) == 0.1 and weight(100, 100) == 64
    assert 0.1 < weight(100, 11) < 0.2 < weight(100, 20) < weight(100, 40) < 64


@pytest.mark.parametrize(("shrinkage", "slope"), [(100, 4), (float("inf"), 0)])
def test_the_linear_policy_finds_the_best_dose(shrinkage, slope):
    """The best dose is 53 + 4 z. The logger gives more where x is high, which earns more anyway."""
    random = np.random.default_rng(0)
    table = features(random, 4000)
    table["action"] = 50 + 3 * table.x + random.normal(0, 8, 4000)
    table["reward"] = 3 * table.x - ((table.action - 53 - 4 * table.z) / 8) ** 2 + random.normal(0, 0.5, 4000)
    policy = fit(log_of(table), "linear", shrinkage=shrinkage)
    usual = table[["x", "z"]].clip(-1, 1)
    assert np.abs(policy.predict(usual).ravel() - 53 - slope * usual.z).mean() < 1


@pytest.mark.parametrize("shrinkage", [100, float("inf")])
def test_the_linear_policy_finds_the_best_label_and_its_number(shrinkage):
    """A call is best where z is high, and on average. It is logged where x is low, which earns less anyway."""
    random = np.random.default_rng(0)
    table = features(random, 4000)
    is_call = flips(random, np.where(table.x < 0, 0.7, 0.2)) == 1
    table["channel"] = np.where(is_call, "call", random.choice(["mail", "text"], 4000))
    table["discount"] = 20 + 10 * is_call + random.normal(0, 4, 4000)
    miss = (table.discount - np.where(is_call, 27, 23)) / 4
    effect = table.channel.map({"call": 0.5, "mail": 0, "text": -0.5}) + is_call * table.z
    table["reward"] = 2 * table.x + effect - miss**2 / 2 + random.normal(0, 0.5, 4000)
    log = load_dataset(table, columns={"obs": ["x", "z"], "action": ["channel", "discount"]}, bandit=True)
    taken = pd.DataFrame(fit(log, "linear", shrinkage=shrinkage).predict(table[["x", "z"]]))
    calls = table.z > -0.5 if shrinkage == 100 else table.z > -np.inf
    assert np.mean(taken.channel == np.where(calls, "call", "mail")) > 0.9
    assert np.abs(taken.discount - np.where(taken.channel == "call", 27, 23)).mean() < 1
