"""Drift between logs whose sources are known."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from ding_ext import load_dataset
from ding_ext.explain.drift import drift_between

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")


def customers(seed, rows=600):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "spend": random.lognormal(3, 0.6, rows),
            "celsius": random.normal(15, 5, rows),
            "visits": random.poisson(3, rows),
            "region": random.choice(["north", "south", "west"], rows, p=[0.5, 0.3, 0.2]),
            "action": random.choice(["a", "b"], rows),
            "reward": random.random(rows),
        }
    )


def log_of(table):
    features = [name for name in table if name not in ("episode", "step", "action", "reward")]
    return load_dataset(
        table, columns={"obs": features}, **{"ends": "terminated"} if "step" in table else {"bandit": True}
    )


def found(old, new):
    return {each.feature: each for each in drift_between(log_of(old), log_of(new))}


@pytest.mark.parametrize(
    ("feature", "change", "kind", "words"),
    [
        ("spend", lambda rows: rows.spend * 100, "unit", "about 100 times"),
        ("spend", lambda rows: rows.spend / 100, "unit", "about 0.01 times"),
        ("celsius", lambda rows: rows.celsius * 1.8 + 32, "unit", "about 1.8 times what it was, plus 32"),
        ("celsius", lambda rows: rows.celsius + 2, "distribution", "is at most"),
        ("celsius", lambda rows: rows.celsius.mask(rows.index < 30, -999), "range", "5% of rows are outside"),
        ("visits", lambda rows: rows.visits.mask(rows.index < 3), "gaps", "0.5% of rows have a gap"),
        ("region", lambda rows: rows.region.mask(rows.index < 3, "east"), "category", "never seen: east."),
        ("region", lambda rows: rows.region.mask(rows.index < 6), "gaps", "1% of rows have a gap"),
        ("region", lambda rows: rows.region.replace("north", "west"), "distribution", "of rows, and was in"),
        ("visits", lambda rows: np.where(rows.visits > 3, "many", "few"), "type", "holds text, and held numbers"),
    ],
)
def test_the_changed_feature_alone_is_named_with_its_fault(feature, change, kind, words):
    drifts = found(
        customers(0), customers(0).sample(frac=1, random_state=0, ignore_index=True).assign(**{feature: change})
    )
    assert list(drifts) == [feature] and drifts[feature].kind == kind and words in drifts[feature].detail


def test_features_are_matched_by_name():
    new = customers(1).drop(columns="visits").rename(columns={"spend": "Spend"}).assign(extra=1.0).iloc[:, ::-1]
    assert {name: each.kind for name, each in found(customers(0), new).items()} == {"visits": "missing"}


def test_new_labels_are_usual_among_many_rare_ones():
    def log(seed, first=0):
        towns = first + np.random.default_rng(seed).zipf(1.6, 600)
        return customers(seed).assign(town=[f"town {each}" for each in towns])

    assert set(log(1).town) - set(log(0).town) and not found(log(0), log(1))
    assert found(log(0), log(1, first=10_000))["town"].kind == "category"


def episodes(seed, count, features=20, slope=0.0, length=20):
    """Each episode has its own level of each feature, so its rows say little more than one would."""
    random, step = np.random.default_rng(seed), np.tile(np.arange(length), count)
    values = random.normal(size=(count, features)).repeat(length, 0) + random.normal(0, 0.2, (len(step), features))
    table = pd.DataFrame(values, columns=[f"x{place}" for place in range(features)])
    steps = dict(episode=np.arange(count).repeat(length), step=step, action=step % 2, reward=values[:, 0])
    return table.assign(x0=table.x0 + slope * step, **steps)


def test_correlated_rows_and_many_features_raise_few_alarms():
    """A Kolmogorov-Smirnov test of the rows, with Bonferroni's correction, raises one in every pair."""
    logs = [log_of(episodes(seed, 30)) for seed in range(11)]
    assert sum(bool(drift_between(*pair)) for pair in pairwise(logs)) <= 1


def test_a_change_within_episodes_is_told_from_one_at_their_starts():
    old, new = episodes(0, 100, 3), episodes(1, 100, 3, slope=0.1)
    drifts = found(old, new.assign(x1=new.x1 + 1))
    assert {name: each.at_start for name, each in drifts.items()} == {"x0": False, "x1": True}


def test_later_dates_and_passing_weather_are_no_drift_but_another_time_zone_is():
    def log(seed, start, hours=0):
        random, day = np.random.default_rng(seed), np.arange(2000) // 40
        clock = pd.to_timedelta(24 * day + random.uniform(8, 18, 2000) + hours, "h")
        return customers(seed, 2000).assign(celsius=random.normal(15, 5, 50)[day], at=pd.Timestamp(start) + clock)

    assert not found(log(0, "2025-01-01"), log(1, "2025-06-01"))
    assert "Its hour" in found(log(0, "2025-01-01"), log(1, "2025-06-01", hours=2))["at"].detail


def test_unfinished_episodes_are_compared_with_the_same_steps():
    old, new = (episodes(seed, 100, 3, slope=0.3) for seed in (0, 1))
    logs = [load_dataset(each, columns={"obs": ["x0", "x1"]}, ends="truncated") for each in (old, new[new.step < 3])]
    assert not drift_between(*logs)
