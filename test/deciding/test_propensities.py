"""Propensities are compared with the frequencies of 100,000 draws."""

from itertools import pairwise

import heater
import numpy as np
import pandas as pd
import pytest
import shop

from ding_ext import OfflineError
from ding_ext.acting.deciding.decider import Decider

DRAWS = 100_000


@pytest.fixture(scope="module")
def offers():
    return shop.fit(shop.log())


@pytest.fixture(scope="module")
def older():
    """It knows no gift, has an offer of its own, and reads fewer columns."""
    log = shop.log(600).replace({"offer": {"gift": "call"}})
    return shop.fit(log, "bc", 20, {"obs": ["visits", "spend"], "action": "offer", "reward": "profit"})


@pytest.fixture(scope="module")
def heating():
    return shop.fit(heater.table(600), "iql", 5, heater.COLUMNS)


def repeated(rows):
    return rows.iloc[np.arange(DRAWS) % len(rows)].reset_index(drop=True)


def assert_frequencies(decisions, by):
    """Within each group of equal rows, each action has one propensity, and comes that often."""
    for _, own in decisions.groupby(by):
        found = own.groupby("offer")["propensity"].agg(["min", "max", "size"])
        np.testing.assert_allclose(found["min"], found["max"], rtol=1e-12)
        assert found["min"].sum() == pytest.approx(1)
        error = np.sqrt(found["min"] * (1 - found["min"]).clip(0) / len(own))
        assert (abs(found["size"] / len(own) - found["min"]) <= 4.5 * error + 1e-12).all()


def assert_density(numbers, propensity, edges, total):
    """The mean of 1 / density over the draws in a bin, counting the others as 0, is the bin's width."""
    for low, high in pairwise(edges):
        terms = np.append(((numbers >= low) & (numbers < high)) / propensity, np.zeros(total - len(numbers)))
        assert abs(terms.mean() - (high - low)) < 4.5 * terms.std() / total**0.5 < 0.25 * (high - low)


def test_with_no_exploration_it_is_predict(offers):
    rows = shop.customers(200, 5).set_index("customer")
    found = offers.decide(rows, fallback="policy")
    assert list(found.columns) == ["offer", "propensity", "familiar", "error"] and found.index.equals(rows.index)
    assert found["offer"].tolist() == offers.predict(rows).tolist()
    assert (found["propensity"] == 1).all() and found["error"].isna().all()


@pytest.mark.parametrize("fallback", ["clone", "gift"])
def test_labels_with_masks_and_unfamiliar_rows(offers, fallback):
    rows = shop.customers(10, 3).assign(
        allowed=["coupon|gift|none", "coupon|none", "gift|none", "none", "gift|coupon"] * 2
    )
    rows.loc[5:, "spend"] *= 100
    found = offers.decide(rows := repeated(rows), explore=0.3, seed=0, fallback=fallback)
    assert_frequencies(found, rows["customer"])
    for allowed, taken in found[found["familiar"]].groupby(rows["allowed"])["offer"]:
        assert set(taken) == set(allowed.split("|"))
    assert set(found["offer"][rows["allowed"] == "coupon|none"]) == {"coupon", "none"}
    assert found["propensity"][0] in (pytest.approx(0.8), pytest.approx(0.1))


def test_a_seed_repeats_the_draws_and_none_does_not(offers):
    rows = shop.customers(100)
    first, again, other = (offers.decide(rows, 0.5, seed) for seed in (1, 1, 2))
    assert first.equals(again) and not first.equals(other)
    assert not offers.decide(rows, 0.5).equals(offers.decide(rows, 0.5))


@pytest.mark.parametrize("explore", [0, 0.2])
@pytest.mark.parametrize("episode", [None, "visit"])
def test_a_baselines_share(offers, older, explore, episode):
    rows = repeated(shop.customers(5, 4)).assign(visit=np.arange(DRAWS))
    found = offers.decide(rows, explore, 0, baseline=older, share=0.1, episode=episode)
    assert found["baseline"].mean() == pytest.approx(0.9, abs=0.005) and "call" in set(found["offer"])
    assert_frequencies(found, rows["customer"])


@pytest.mark.slow
def test_an_episode_keeps_its_policy_and_its_propensities_multiply_to_its_probability(older):
    log = shop.log(600).assign(customer=np.arange(600) // 3)
    chained = shop.fit(log, "discrete_iql", 3, {**shop.COLUMNS, "episode": "customer"}, bandit=False, ends="terminated")
    rows = repeated(shop.customers(2, 4)).assign(customer=np.arange(DRAWS) // 2)
    found = chained.decide(rows, 0.4, 0, baseline=older, share=0.3)
    first, second = (found[step::2].reset_index() for step in (0, 1))
    assert first["baseline"].equals(second["baseline"])
    both = pd.DataFrame({"offer": first["offer"] + second["offer"]})
    assert_frequencies(both.assign(propensity=first["propensity"] * second["propensity"]), np.zeros(len(both)))

    decider = Decider(chained.actor, 0.4, baseline=older.actor, share=0.3, seed=1)  # as a server does, step by step
    steps = rows[:2].to_dict("records")
    chances = dict(zip(both["offer"], first["propensity"] * second["propensity"], strict=True))
    for episode in range(20):
        one = decider.decide(steps[:1], episodes=[episode])
        two = decider.decide(steps[1:], episodes=[str(episode)], evidence=one.evidence)
        assert one.from_baseline[0] == two.from_baseline[0] == first["baseline"][episode]
        assert one.propensity[0] * two.propensity[0] == pytest.approx(chances[one.actions()[0] + two.actions()[0]])


@pytest.mark.slow
def test_numbers_have_a_density_in_the_logs_units_and_keep_to_its_range():
    columns = {**heater.COLUMNS, "action": "power"}
    wide, narrow = heater.table(600), heater.table(600).eval("power = 40 + power / 4")
    policy, baseline = (shop.fit(each, "iql", 3, columns) for each in (wide, narrow))
    rows, low, high = repeated(wide[:1]), wide["power"].min(), wide["power"].max()
    for more in ({}, {"baseline": baseline, "share": 0.5}):
        found = policy.decide(rows, 0.3, 0, **more)
        assert low - 1e-4 <= found["power"].min() and found["power"].max() <= high + 1e-4
        assert_density(found["power"], found["propensity"], np.linspace(low, high, 11), DRAWS)


def test_mixed_actions_with_a_mask_and_a_baseline(heating):
    log = heater.table(600, 1).assign(allowed=lambda rows: rows["fuel"] + "|gas")
    masked = shop.fit(log, "iql", 3, {**heater.COLUMNS, "action": ["power", "fuel"], "action_mask": "allowed"})
    rows = repeated(log[:1]).assign(allowed="gas|wood")
    edges = np.linspace(20, 80, 4)
    alone, mixture = masked.decide(rows, 0.5, 0), masked.decide(rows, 0.5, 0, baseline=heating, share=0.5)
    assert set(alone["fuel"]) == {"gas", "wood"} and set(mixture["fuel"]) == set(heater.FUELS)
    for found in (alone, mixture):
        for _, own in found.groupby("fuel"):
            assert_density(own["power"], own["propensity"], edges, DRAWS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"explore": 1.5}, "between 0 and 1"),
        ({"explore": float("nan")}, "between 0 and 1"),
        ({"share": 0.5}, "needs a baseline"),
        ({"seed": -1}, "seed"),
        ({"fallback": "cupon"}, "It has: coupon, gift, none"),
    ],
)
def test_wrong_settings_are_refused(offers, arguments, message):
    with pytest.raises(OfflineError, match=message):
        offers.decide(shop.customers(1), **arguments)


def test_a_baseline_with_other_actions_is_refused(offers, heating):
    with pytest.raises(OfflineError, match="different kinds of action"):
        offers.decide(shop.customers(1), baseline=heating, share=0.5)
