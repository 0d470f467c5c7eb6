"""Logs of one-step decisions whose truth is known."""

from functools import partial

import numpy as np
import pandas as pd

from ding_ext import load_dataset

HILLSTROM = dict(action="segment", reward="visit")
HILLSTROM["obs"] = ["recency", "history_segment", "history", "mens", "womens", "zip_code", "newbie", "channel"]


def log_of(table, **columns):
    """Its features are the columns of one letter."""
    return load_dataset(table, bandit=True, columns={"obs": [name for name in table if len(name) == 1], **columns})


def features(random, rows, names="xz"):
    return pd.DataFrame(random.normal(size=(rows, len(names))), columns=list(names))


def flips(random, chances):
    return 1.0 * (random.random(len(chances)) < chances)


def always(action):
    return lambda rows: np.full(len(rows), action)


def roll_out(rows=6000):
    """The new arm earns 20% less, and goes from 10% to 90% while the base rate triples. Also give its true gain."""
    random, progress = np.random.default_rng(0), np.arange(rows) * 50 // rows / 49
    share, base = 0.1 + 0.8 * progress, 0.2 + 0.4 * progress
    new = flips(random, share) == 1
    table = features(random, rows).assign(
        date=pd.Timestamp("2025-01-01") + pd.to_timedelta((49 * progress).round(), "D"),
        action=np.where(new, "new", "old"),
        reward=flips(random, base * np.where(new, 0.8, 1)),
    )
    assert table.reward[new].mean() > table.reward[~new].mean()
    return table, float(np.mean(-0.2 * base * (1 - share)))


def sales(dated, rows=5000):
    """Rewards are higher on sale days, when the logger favours the worse arm. With dates those are the weekends."""
    random, day = np.random.default_rng(0), np.arange(rows) * 120 // rows
    on_sale = day % 7 >= 5 if dated else (random.random(120) < 0.3)[day]
    new = flips(random, np.where(on_sale, 0.8, 0.2)) == 1
    table = features(random, rows).assign(
        date=pd.Timestamp("2025-01-06") + pd.to_timedelta(day, "D") if dated else day,
        action=np.where(new, "new", "old"),
        reward=2 * on_sale - 0.4 * new + random.normal(0, 1.5, rows),
    )
    return table, float(-0.4 * np.mean(~new))


#: Logs in which time flatters the arm "new", each with that arm's true gain over the log.
DRIFTS = {"roll-out": roll_out, "weekends": partial(sales, True), "sales": partial(sales, False)}


def hillstrom_split(public_data, seed):
    table = pd.read_csv(public_data / "hillstrom/hillstrom.csv.gz").sample(frac=1, random_state=seed)
    return table[:44_800], table[44_800:]
