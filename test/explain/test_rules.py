"""Explanations and trees of policies whose rules are known."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ding_ext import load_dataset, load_policy, make_policy
from ding_ext.acting.actor import Actor
from ding_ext.explain.attribution import Attribution
from ding_ext.explain.cases import Cases
from ding_ext.explain.probe import Probe
from ding_ext.explain.tree import PolicyTree

ROWS, FEATURES = 3000, ["spend", "region", "age", "noise"]
REGIONS, OFFERS = np.array(["north", "south", "west"]), np.array(["big", "none", "small"])


def customers(rows=ROWS, seed=0):
    random = np.random.default_rng(seed)
    table = {
        "spend": random.uniform(0, 100, rows),
        "region": random.choice(REGIONS, rows),
        "age": random.integers(18, 70, rows),
        "noise": random.normal(size=rows),
        "offer": random.choice(OFFERS, rows),
        "price": random.uniform(5, 30, rows),
        "reward": random.random(rows).round(3),
    }
    return pd.DataFrame(table)


def offer(spend, region, age, noise=None):
    """An index into OFFERS, from one into REGIONS."""
    return np.where(spend > 60, np.where(region == 1, 0, 2), np.where(age <= 24, 2, 1))


def probe_of(table, rule, action, policy="bc", columns=None, **settings):
    """The policy follows the rule, which gets the state with its values as the log stores them."""

    class Ruled(Actor):
        def choose(self, state, noise=None):
            actions = np.asarray(rule(state), float)
            return replace(state, action=probe.stored(actions.reshape(len(actions), -1)))

    reading = {"ends": "terminated"} if "step" in table else {"bandit": True}
    log = load_dataset(table, columns={"obs": FEATURES, "action": action, **(columns or {})}, **reading)
    actor = load_policy(make_policy(policy, log, **settings)[1]).actor
    probe = Probe(Ruled(actor.algorithm, actor.processor, actor.settings), log)
    return probe


def reasons_for(probe, **row):
    rows = probe.rows(probe.actor.read(row))
    return Attribution(probe).of(rows[0], probe.actions(rows)[0])


def effects(reason):
    return {each["name"]: each["effect"] for each in reason["features"]}


def rules_of(probe):
    rows = probe.logged(np.arange(len(probe.log)))
    tree = PolicyTree(probe, rows)
    leaves = {frozenset(path): probe.named(node.actions) for path, node, _ in tree.walk(rows) if not node.children}
    return leaves, tree.actions(rows), probe.actions(rows)


@pytest.fixture(scope="module")
def labelled():
    return probe_of(customers(), lambda state: offer(*state.obs.numpy().T), "offer")


def test_effects_are_the_shapley_values_of_the_rule(labelled):
    logged, row = labelled.logged(np.arange(ROWS)), np.array([80, 1, 40, 0])

    def share(known):
        return np.mean(offer(*np.where(np.isin(range(4), known), row, logged).T) == 0)

    exact = np.zeros(4)
    for order in itertools.permutations(range(4)):
        exact[list(order)] += np.diff([share(order[:count]) for count in range(5)]) / math.factorial(4)
    (reason,) = reasons_for(labelled, spend=80, region="south", age=40, noise=0)
    assert effects(reason) == pytest.approx(dict(zip(FEATURES, exact, strict=True)), abs=0.03)
    assert effects(reason)["noise"] == effects(reason)["age"] == 0
    assert reason["chosen"] == "big" and reason["usual"] + sum(effects(reason).values()) == pytest.approx(1)
    switches = {each["name"]: each.get("switch") for each in reason["features"]}
    assert switches["spend"] == {"at": pytest.approx(60, abs=0.3), "to": "none"} and switches["region"]["to"] == "small"


def test_the_tree_finds_the_rule(labelled):
    assert rules_of(labelled)[0] == {
        frozenset({"spend > 60", "region is south"}): ["big"],
        frozenset({"spend > 60", "region is not south"}): ["small"],
        frozenset({"spend ≤ 60", "age ≤ 24"}): ["small"],
        frozenset({"spend ≤ 60", "age > 24"}): ["none"],
    }


def test_similar_cases_are_logged_rows_that_agree_in_what_the_policy_heeds(labelled):
    table = customers()
    (found,) = Cases(labelled).of(labelled.rows(labelled.actor.read(table[7:8])))
    assert found["similar"][0]["episode"] == 7 and found["similar"][0]["distance"] == pytest.approx(0, abs=0.01)
    for case in found["similar"]:
        row = table.iloc[case["episode"]]
        assert (case["action"], case["reward"], case["features"]["age"]) == (row.offer, row.reward, row.age)
        assert row.region == table.region[7] and abs(row.spend - table.spend[7]) < 10
    assert sum(each["rows"] for each in found["nearby"]) == 100


def test_a_mixed_action_is_explained_part_by_part_in_the_logs_units():
    def rule(state):
        spend, region, age, _ = state.obs.numpy().T
        return np.c_[np.where(region == 2, 0, 1), 10 + 0.1 * spend - 0.05 * age]

    table = customers()
    probe = probe_of(table, rule, ["offer", "price"])
    label, number = reasons_for(probe, spend=90, region="west", age=20, noise=3)
    assert effects(label) == pytest.approx({"region": 2 / 3, "spend": 0, "age": 0, "noise": 0}, abs=0.04)
    linear = {"spend": 0.1 * (90 - table.spend.mean()), "age": -0.05 * (20 - table.age.mean()), "region": 0, "noise": 0}
    assert number["part"] == "price" and effects(number) == pytest.approx(linear, abs=0.25)
    leaves, own, policys = rules_of(probe)
    assert len(leaves) <= 8 and (own == policys)[:, 0].all() and abs(own - policys)[:, 1].mean() < 1


def test_a_mask_is_a_reason_and_the_tree_keeps_to_it():
    table = customers()
    table["allowed"] = np.where((table.offer != "big") & (table.noise > 0), "none|small", "big|none|small")

    def rule(state):
        return np.where(state.obs[:, 0] <= 50, 1, np.where(state.mask[:, 0], 0, 2))

    probe = probe_of(table, rule, "offer", columns={"action_mask": "allowed"})
    (reason,) = reasons_for(probe, spend=80, region="west", age=20, noise=0, allowed="none|small")
    assert [each["value"] for each in reason["features"] if each["effect"]] == [["none", "small"], 80]
    leaves, own, policys = rules_of(probe)
    assert len(leaves) == 2 and leaves[frozenset({"spend > 50"})][:2] == ["big", "small"]
    assert (own == policys).mean() > 0.995


def test_gaps_and_times_get_rules_of_their_own():
    table = customers()
    table["spend"] = table.spend.mask(table.reward > 0.7)
    table["age"] = pd.Timestamp("2025-01-06") + pd.to_timedelta(np.arange(ROWS), "h")
    sundays = (table.age[table.age.dt.dayofweek == 6] - pd.Timestamp(0)).dt.total_seconds()

    def rule(state):
        return np.where(state.obs[:, 0].isnan(), 0, np.where(np.isin(state.obs[:, 2], sundays), 1, 2))

    assert rules_of(probe_of(table, rule, "offer"))[0] == {
        frozenset({"spend is missing"}): ["big"],
        frozenset({"spend is known", "age is a Sunday"}): ["none"],
        frozenset({"spend is known", "age is not a Sunday"}): ["small"],
    }


def test_earlier_steps_are_named_by_how_long_ago_they_were():
    table = customers().assign(episode=np.arange(ROWS) // 30, step=np.arange(ROWS) % 30)

    def rule(state):
        spend, last = state.history["obs"][:, -2, 0], state.history["action"][:, -1]
        return np.where((spend > 70) & (last == 1), 0, 2)

    probe = probe_of(table, rule, "offer", offline={"history": 3})
    place = int(np.flatnonzero((table.spend.shift(2) > 70) & (table.offer.shift(1) == "none") & (table.step > 2))[0])
    row, attribution = probe.logged(np.array([place])), Attribution(probe)
    (reason,) = attribution.of(row[0], probe.actions(row)[0])
    moved = {each["name"]: each["value"] for each in reason["features"] if each["effect"]}
    assert moved == {"spend 2 steps ago": pytest.approx(table.spend[place - 2]), "offer 1 step ago": "none"}
    assert list(effects(attribution.of(probe.logged(np.array([30]))[0], np.array([2]))[0])) == FEATURES
    assert rules_of(probe)[0][frozenset({"spend 2 steps ago > 70", "offer 1 step ago is none"})] == ["big"]


def test_similar_cases_have_the_tables_ids():
    table = customers(300).assign(episode=[f"00{900 - row // 3}" for row in range(300)], step=[0, 1, 2] * 100)
    table = table.assign(action="none", reward=np.arange(300.0))
    table.loc[::2, "action"] = "coupon"
    log = load_dataset(table, columns={"obs": ["spend", "region"]}, ends="terminated")
    probe = Probe(load_policy(make_policy("bc", log)[1]).actor, log)
    for case in Cases(probe).of(probe.logged(np.array([7])))[0]["similar"]:
        assert table.set_index(["episode", "step"]).reward[case["id"], case["step"]] == case["reward"]
