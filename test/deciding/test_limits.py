"""Exploring keeps a limit that the policy keeps, and its propensities stay true."""

import numpy as np
import pandas as pd
import pytest
import shop

COSTS = {"coupon": 2.0, "gift": 9.0, "none": 0.0}


def test_random_offers_cost_no_more_than_the_budget_and_each_is_still_tried():
    log = shop.log().assign(cost_of_offer=lambda rows: rows["offer"].map(COSTS) * rows["spend"] / 105)
    policy = shop.fit(log, limits={"cost_of_offer": 1.0})
    rows = shop.customers(50_000, 3)
    found = policy.decide(rows, explore=1.0, seed=0)
    assert (found["offer"].map(COSTS) * rows["spend"] / 105).mean() == pytest.approx(1.0, abs=0.06)
    for allowed, own in found.groupby(rows["allowed"]):
        shares = own["offer"].value_counts(normalize=True)
        assert set(shares.index) == set(allowed.split("|"))
        np.testing.assert_allclose(own["propensity"], own["offer"].map(shares), atol=0.012)
    stuck = policy.decide(rows[:100].assign(allowed="coupon|gift"), explore=1.0, fallback="policy")
    assert (stuck["propensity"] == 1).all()  # both cost too much, so it does not explore


@pytest.mark.slow
def test_a_number_whose_cost_comes_late():
    def play(power):
        """The heat follows the square of the power, two steps later."""
        heat = np.zeros_like(power)
        heat[:, 2:] = power[:, :-2] ** 2
        return heat

    random = np.random.default_rng(0)
    power = random.uniform(0, 10, (100, 40))
    log = pd.DataFrame({"episode": np.arange(4000) // 40, "x": random.random(4000), "power": power.ravel()})
    log = log.assign(heat=play(power).ravel(), profit=log["power"])
    columns = {"obs": ["x"], "action": "power", "reward": "profit"}
    settings = {"bandit": False, "ends": "truncated", "limits": {"heat": 12.0}, "limit_price": 1.0}
    found = shop.fit(log, "iql", 1, columns, **settings).decide(pd.DataFrame({"x": np.full(40_000, 0.5)}), 1.0, 0)
    assert play(found["power"].to_numpy(float).reshape(-1, 40)).mean() == pytest.approx(12, abs=1.5)
    widths = (1 / found["propensity"]).groupby(found["power"] // 2.5).sum() / len(found)
    np.testing.assert_allclose(widths, [2.5] * 4, rtol=0.08)
