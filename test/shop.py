"""A shop's log of offers, whose logging policy and best policy are known and differ."""

import numpy as np
import pandas as pd

import ding_ext

OFFERS = np.array(["coupon", "gift", "none"])
FEATURES = ["spend", "visits", "region", "age"]
COLUMNS = {"obs": FEATURES, "action": "offer", "reward": "profit", "action_mask": "allowed"}


def customers(rows, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "customer": [f"{index:07}" for index in range(rows)],
            "spend": random.uniform(10, 200, rows).round(2),
            "visits": random.integers(0, 10, rows),
            "region": random.choice(["east", "north", "west"], rows),
            "age": np.where(random.random(rows) < 0.1, np.nan, random.integers(18, 80, rows)),
            "allowed": random.choice(["coupon|gift|none", "coupon|none", "gift|none"], rows, p=[0.6, 0.2, 0.2]),
        }
    )


def usual_offer(rows):
    """What the logging policy does when it does not explore."""
    wanted = np.where(rows["visits"] >= 5, "gift", "coupon")
    return np.array([offer if offer in cell else "none" for offer, cell in zip(wanted, rows["allowed"], strict=True)])


def log(rows=3000, seed=0):
    """A coupon pays for frequent visitors, and a gift for the others: the opposite of the usual offer."""
    table, random = customers(rows, seed), np.random.default_rng(seed + 1)
    at_random = [random.choice(cell.split("|")) for cell in table["allowed"]]
    offer = np.where(random.random(rows) < 0.4, at_random, usual_offer(table))
    pays = offer == np.where(table["visits"] >= 5, "coupon", "gift")
    return table.assign(offer=offer, profit=pays + random.normal(0, 0.1, rows))


def fit(table, policy="discrete_linear", steps=60, columns=COLUMNS, **settings):
    return ding_ext.fit(table, policy, steps=steps, columns=columns, **{"bandit": True, "held_out": 0, **settings})
