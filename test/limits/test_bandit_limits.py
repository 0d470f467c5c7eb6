"""Limits on bandit logs, against simulators whose truth is known."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from bandits import always, features, flips, log_of
from commands import call, refuse, succeed

from ding_ext import estimate_return, fit, load_dataset, load_policy
from ding_ext.algorithms.prices import Plan, best_prices
from ding_ext.errors import OfflineWarning
from ding_ext.report.limits import none_keeps

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")
COLUMNS = {"obs": ["x", "z"]}
FRESH = features(np.random.default_rng(99), 40_000)


def offers(seed, rows=6000):
    """A mailing earns x + 1, so the best 30% are those with x over 0.524. Its spend is drawn, with a mean of 1."""
    random = np.random.default_rng(seed)
    table = features(random, rows).assign(action=random.choice(["mail", "none"], rows))
    mailed = 1 * (table.action == "mail")
    reward = mailed * (table.x + 1) + random.normal(size=rows)
    return table.assign(reward=reward, mailed=mailed, spend=mailed * 2 * flips(random, np.full(rows, 0.5)))


def trained(table, policy="discrete_linear", steps=200, **settings):
    return fit(table, policy, steps=steps, bandit=True, columns=COLUMNS, **settings)


def test_prices_solve_a_linear_programme_with_ties():
    """Two arms with constant effects, each under its own limit, outbid each other at any single price."""
    values = torch.tensor([0.0, 1.0, 0.9]) + 1e-3 * torch.rand(4000, 3, generator=torch.Generator().manual_seed(0))
    uses = torch.tensor([[0.0, 0], [1, 0], [0, 1]]) - torch.tensor([0.1, 0.25])

    def plan_at(prices):
        chosen = (values - uses @ prices).argmax(1)
        return Plan(values.gather(1, chosen[:, None])[:, 0], torch.ones(4000), uses[chosen])

    found = best_prices(plan_at, torch.zeros(4000, 2), torch.ones(4000), margin=0)
    assert found.prices.tolist() == pytest.approx([1, 0.9], abs=2e-3)
    assert (found.use <= 1e-6).all() and (found.use > -0.005).all()


@pytest.mark.parametrize(
    ("policy", "settings"),
    [("discrete_linear", {}), ("discrete_linear", {"shrinkage": np.inf}), ("discrete_iql", {"steps": 300})],
)
def test_the_budget_goes_to_the_best_rows_and_a_constant_effect_still_uses_it(policy, settings):
    mailed = trained(offers(0), policy, limits={"mailed": 0.3}, **settings).predict(FRESH) == "mail"
    assert 0.26 < mailed.mean() < 0.3
    if "shrinkage" not in settings:
        assert FRESH.x[mailed].sum() > 0.95 * np.sort(FRESH.x)[-mailed.sum() :].sum()


def test_a_limit_that_does_not_bind_changes_nothing_and_one_of_0_is_kept():
    table = offers(1, 2000)
    free, loose, none = (
        trained(table, steps=60, limits=each).predict(FRESH) for each in ({}, {"spend": 5}, {"spend": 0})
    )
    assert (free == loose).all() and (free == "mail").mean() > 0.5 and (none == "none").all()


def test_a_continuous_action_keeps_its_budget():
    """A discount earns d (1 + x / 2) - d² / 2. With a mean of 0.6 at most, the best is 0.6 + x / 2."""
    random = np.random.default_rng(0)
    table = features(random, 6000).assign(action=random.normal(0.8, 0.6, 6000))
    table["reward"] = table.action * (1 + table.x / 2) - table.action**2 / 2 + random.normal(0, 0.3, 6000)
    policy = trained(table, "linear", steps=300, limits={"action": 0.6})
    given = policy.predict(FRESH).reshape(-1)
    assert 0.55 < given.mean() < 0.6 and np.corrcoef(given, FRESH.x)[0, 1] > 0.95
    (limit,) = estimate_return(policy, load_dataset(table, bandit=True, columns=COLUMNS)).limits
    assert limit.low < given.mean() < limit.high


def test_estimates_hold_the_truth_and_decide_the_verdict():
    log = log_of(offers(2))

    def judged(policy, **limits):
        return estimate_return(policy, log, limits=limits).improvement

    def upper_half(rows):
        return np.where(rows.x > 0, "mail", "none")

    kept, near, broken = (judged(upper_half, spend=most) for most in (0.6, 0.5, 0.3))
    assert kept.limits[0].low < 0.5 < kept.limits[0].high < 0.55
    assert [each.limits[0].status for each in (kept, near, broken)] == ["kept", "unclear", "broken"]
    assert [each.verdict for each in (kept, near, broken)] == ["better", "unclear", "unclear"]
    assert kept.limit_rank < near.limit_rank < broken.limit_rank
    assert judged(always("mail"), spend=0.6).verdict == "worse"  # it earns more, and goes further over than the log
    assert judged(always("none"), spend=0.6).verdict == "worse"
    assert judged(always("none"), spend=0.3).verdict == "unclear"  # the log earns more only by breaking the limit
    assert kept.best_constant is None and judged(upper_half, spend=2).best_constant.name == "mail"
    assert none_keeps([kept, broken]) == ""
    assert re.match(
        r"No candidate credibly keeps spend at or under 0.3. The nearest comes to 0.[45]", none_keeps([broken])
    )


def test_a_column_of_zeros_keeps_a_policy_to_what_the_log_has_seen():
    table = offers(3).assign(harm=0)
    log = log_of(table[(table.x < 1) | (table.action == "none")])
    within, beyond = (
        estimate_return(lambda rows, end=end: np.where(rows.x < end, "mail", "none"), log, limits={"harm": 0}).limits[0]
        for end in (0.5, 9)
    )
    assert within.status == "kept" and beyond.status == "unclear" and beyond.high > 0.05


def test_what_does_not_keep_a_limit_says_so():
    table = offers(4, 500)
    with pytest.warns(OfflineWarning, match="bc does not learn to keep the limit on spend"):
        trained(table, "bc", steps=2, limits={"spend": 0.3})
    with pytest.warns(OfflineWarning, match=r"stays 0.3 under the limit of 0.3 on mailed"):
        fit(table, "discrete_linear", steps=50, bandit=True, limits={"mailed": 0.3})


@pytest.mark.slow
def test_the_commands(tmp_path):
    offers(5).rename(columns={"spend": "<b>spend"}).to_csv("log.csv", index=False)
    train = "train", "--data=log.csv", "--bandit", "--column=obs=x,z", "--policy=discrete_linear"
    succeed(*train, "--steps=150", "--limit=mailed=45%", "--out=run")
    share = (load_policy("run").predict(FRESH) == "mail").mean()
    found = succeed("evaluate", "run", "--json", "--set=offline.estimators=[]", "--set=offline.fqe_steps=1")
    limit = found["limits"]["mailed"]
    assert limit["low"] < share < limit["high"] <= limit["most"] == 0.45 and found["improvement"]["verdict"] == "better"

    printed = succeed("evaluate", "run", "--limit", "<b>spend=0.2")
    assert (
        "Verdict: unclear" in printed and "0.45 on mailed is kept" in printed and "0.2 on <b>spend is broken" in printed
    )
    succeed("report", "run", "--limit", "<b>spend=0.2")
    page = (tmp_path / "run/report.html").read_text()
    assert "Return against &lt;b&gt;spend" in page and "<b>spend" not in page and "at other prices" in page

    offers(6).drop(columns="mailed").to_csv("later.csv", index=False)
    printed = succeed("evaluate", "run", "--data=later.csv")
    assert "Verdict: unclear" in printed and "on mailed cannot be judged. The log has no column 'mailed'" in printed
    assert "no column 'mailed'" in refuse("evaluate", "run", "--data=later.csv", "--limit=mailed=1")
    for flag in ("mailed", "mailed=x", "=1", "mailed>=1", "mailed=nan"):
        assert call(*train, "--limit", flag)[0] == 2


@pytest.mark.slow
def test_resuming_exports_and_a_new_limit_from_old_weights():
    offers(7, 2000).to_csv("log.csv", index=False)
    train = "train", "--data=log.csv", "--bandit", "--column=obs=x,z", "--policy=discrete_iql", "--limit=spend=0.3"
    succeed(*train, "--steps=200", "--out=whole")
    succeed(*train, "--steps=100", "--out=parts")
    succeed(*train, "--steps=200", "--out=parts", "--resume")
    whole, parts = (load_policy(each).action_values(FRESH) for each in ("whole", "parts"))
    np.testing.assert_array_equal(whole, parts)
    succeed("export", "whole", "policy.pt2")
    succeed("export", "whole", "policy.onnx")
    succeed("train", "--data=log.csv", "--init-from=whole", "--limit=mailed=0.1", "--steps=20", "--out=tighter")
    assert 0.05 < (load_policy("tighter").predict(FRESH) == "mail").mean() < 0.1


@pytest.mark.slow
def test_a_baseline_and_a_policy_with_a_state_are_held_to_the_mask():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"episode": np.arange(600) // 6, "obs": random.normal(size=600)})
    table["action"] = np.where(table.index % 6 == 0, random.choice(["a", "b"], 600), "a")
    table = table.assign(obs2=table.index % 6, reward=random.normal(size=600), terminated=table.index % 6 == 5)
    table["allowed"] = np.where(table.obs2 == 0, "a|b", "a")
    log = load_dataset(table, columns={"obs": ["obs", "obs2"], "action_mask": "allowed"})

    def later_b(rows, state):
        return np.full(len(rows), "a" if state is None else "b"), 1

    def warnings(policy, against=None):
        return " ".join(estimate_return(policy, log, against=against).improvement.warnings)

    assert "the policy takes an action that the mask forbids" in warnings(later_b)
    assert "the baseline takes an action that the mask forbids" in warnings(always("a"), "b")
    assert "mask" not in warnings(always("a"), lambda rows, state: (always("a")(rows), 1))


@pytest.mark.slow
def test_a_sweep_and_a_choice_take_the_limits_and_say_when_none_is_kept():
    offers(8, 1500).to_csv("log.csv", index=False)
    flags = "--data=log.csv", "--bandit", "--column=obs=x,z", "--steps=60", "--set=offline.fqe_steps=1"
    succeed("sweep", *flags, "--policy=discrete_linear", "--limit=mailed=0.3", "--out=sweep")
    assert 0.1 < (load_policy("sweep/discrete_linear-seed0").predict(FRESH) == "mail").mean() < 0.3
    printed = succeed("train", *flags, "--limit=mailed=-1", "--out=run")
    assert "No candidate credibly keeps mailed at or under -1. The nearest comes to" in printed
