"""Few held-out rows are flagged, and nearly all that a wrong unit puts outside the log's range."""

import numpy as np
import pandas as pd
import pytest

from ding_ext import load_dataset
from ding_ext.models.ranges import Ranges

ROWS = 4000


def columns_of(kind, random):
    def numbered(values):
        return {f"x{place}": column for place, column in enumerate(values.T)}

    gaps = random.random((ROWS, 30)) < np.geomspace(1e-4, 0.3, 30)
    return {
        "narrow": lambda: {},
        "wide": lambda: numbered(random.normal(20, 3, (ROWS, 200))),
        "heavy tails": lambda: numbered(random.pareto(1.2, (ROWS, 12))),
        "sparse": lambda: numbered(random.poisson(np.geomspace(1e-4, 1, 200), (ROWS, 200))),
        "categories": lambda: {"town": np.char.add("t", random.zipf(1.5, ROWS).astype(str))},
        "gaps": lambda: numbered(np.where(gaps, np.nan, random.normal(size=(ROWS, 30)))),
    }[kind]()


def log_of(columns):
    table = pd.DataFrame(columns).assign(action=np.arange(ROWS) % 2, reward=np.arange(ROWS) % 3)
    return load_dataset(table, bandit=True, columns={"obs": list(columns)})


def values_of(ranges, dataset):
    return ranges.values(dataset[:]["obs"])


@pytest.mark.parametrize("kind", ["narrow", "wide", "heavy tails", "sparse", "categories", "gaps"])
def test_wrong_units_are_flagged_and_held_out_rows_are_not(kind):
    random = np.random.default_rng(0)
    known = {"spend": random.gamma(4, 20, ROWS), "celsius": random.uniform(-5, 35, ROWS)}
    training, held_out = log_of({**known, **columns_of(kind, random)}).split(0.4)
    ranges = Ranges.fit(training)
    seen, fresh = values_of(ranges, training), values_of(ranges, held_out)
    assert ranges.outside(fresh).any(1).mean() <= 0.02
    assert ranges.familiar(held_out[:]["obs"]).tolist() == (~ranges.outside(fresh).any(1)).tolist()
    for place, factor, offset in ((0, 100, 0), (0, 0.001, 0), (1, 1.8, 32)):
        wrong = fresh.copy()
        wrong[:, place] = wrong[:, place] * factor + offset
        outside = (wrong[:, place] < seen[:, place].min()) | (wrong[:, place] > seen[:, place].max())
        assert ranges.outside(wrong)[outside, place].mean() >= 0.95


def test_time_moves_on_but_not_into_another_unit():
    seconds = 1.7e9 + 600 * np.arange(ROWS)
    columns = {"at": pd.to_datetime(seconds, unit="s"), "batch": np.arange(ROWS) // 144, "unix": seconds[::-1]}
    ranges = Ranges.fit(log_of({**columns, "x": np.arange(ROWS) % 7, "week": np.arange(ROWS) % 9}))
    later, in_other_units = [1.75e9, 200, 1.75e9, 3, 20], [1.75e9, 24 * 200, 1.75e12, 7, 7 * 20]
    assert ranges.outside(np.array([later, in_other_units])).tolist() == [[False] * 5, [False] + [True] * 4]


def test_a_new_label_or_gap_is_flagged_only_where_the_log_had_none():
    random = np.random.default_rng(0)
    labels = {"plan": random.choice(["a", "b"], ROWS), "town": np.char.add("t", random.zipf(1.5, ROWS).astype(str))}
    ranges = Ranges.fit(log_of({**labels, "full": random.random(ROWS), "gappy": np.tile([1, 2, 3, np.nan], ROWS // 4)}))
    assert ranges.outside(np.array([[-1, -1, np.nan, np.nan]])).tolist() == [[True, False, True, False]]


@pytest.mark.parametrize("name", ["minari/door-human-v2", "neorl2/DMSD.npz", "d4rl/hopper_medium_replay_8k.npz"])
def test_public_logs(public_data, name):
    training, held_out = load_dataset(public_data / name).split(0.2)
    ranges = Ranges.fit(training)
    seen, fresh = values_of(ranges, training), values_of(ranges, held_out)
    assert ranges.outside(fresh).any(1).mean() <= 0.02
    outside = (100 * fresh < seen.min(0)) | (100 * fresh > seen.max(0))
    assert ranges.outside(100 * fresh)[outside].mean() >= 0.95
