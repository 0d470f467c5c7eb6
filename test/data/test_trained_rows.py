"""Which episodes trained a policy. The truth is each row's number, which the code never sees."""

import io

import numpy as np
import pandas as pd
import pytest
import samples

from ding_ext import OfflineDataset, load_dataset
from ding_ext.data.dataset import trained_rows
from ding_ext.data.dataset.hashes import Hashes
from ding_ext.data.dataset.trained_rows import TrainedRows

ROWS = 3000
#: The features of each kind of bandit log. With categories, contents run from common to unique, as on Hillstrom.
FEATURES = {
    "continuous": lambda random, rows: random.normal(size=(rows, 3)),
    "categories": lambda random, rows: random.geometric(0.4, (rows, 4)),
    "few categories": lambda random, rows: random.integers(0, 5, (rows, 2)),
    "none": lambda random, rows: np.zeros((rows, 1)),
}


def draw(kind, random, rows=ROWS, first=0):
    action = random.integers(0, 2, rows)
    columns = {"obs": FEATURES[kind](random, rows).astype("f4"), "action": action, "row": first + np.arange(rows)}
    return {**columns, "reward": (random.random(rows) < 0.1 + 0.05 * action).astype("f4")}


def bandit(*parts, rows=slice(None)):
    columns = {name: np.concatenate([part[name] for part in parts])[rows] for name in parts[0]}
    return OfflineDataset.from_arrays(**columns, terminated=np.ones(len(columns["row"]), bool))


def known(*datasets):
    rows = TrainedRows(datasets[0].log.spec)
    for dataset in datasets:
        rows = rows.including(dataset)
    return TrainedRows.from_state(rows.state())


def truly_fresh(dataset, *trained):
    unseen = ~np.isin(dataset[:]["row"], np.concatenate([each[:]["row"] for each in trained]))
    return np.logical_and.reduceat(unseen, dataset.episode_lengths.cumsum() - dataset.episode_lengths)


def contents(dataset, chosen):
    batch = dataset[np.flatnonzero(chosen)]
    return sorted(map(tuple, np.column_stack([batch[name] for name in ("obs", "action", "reward")]).tolist()))


def trial(kind, seed):
    random = np.random.default_rng(seed)
    old, new = draw(kind, random), draw(kind, random, first=ROWS)
    return random, old, new, *bandit(old).split(0.2, seed)


@pytest.mark.parametrize("kind", FEATURES)
def test_rows_in_their_logged_order_are_known_exactly(kind):
    _, old, new, train, held_out = trial(kind, 0)
    rows = known(train)
    logs = [train, held_out, bandit(old), bandit(new), bandit(old, new), bandit(new, old), bandit(old, new, old)]
    for log in [*logs, bandit(old, rows=slice(500, 900)), bandit(old, new, rows=slice(2000, 5000))]:
        np.testing.assert_array_equal(rows.fresh(log), truly_fresh(log, train))


@pytest.mark.parametrize("kind", FEATURES)
def test_shuffled_rows_leave_the_same_contents_fresh(kind):
    random, old, new, train, held_out = trial(kind, 1)
    rows, logs = known(train), [bandit(old, rows=random.permutation(ROWS))]
    logs += [bandit(old, rows=random.permutation(part.episode_numbers)) for part in (train, held_out)]
    if kind in ("continuous", "categories"):  # with fewer contents, this is just what a new log looks like
        logs.append(bandit(old, new, rows=random.permutation(2 * ROWS)))
    for log in logs:
        assert contents(log, rows.fresh(log)) == contents(log, truly_fresh(log, train))


@pytest.mark.parametrize("kind", FEATURES)
def test_a_new_log_is_all_fresh_whatever_its_size_and_drift(kind):
    for seed in range(8):
        random, *_, train, _ = trial(kind, seed)
        rows, new = known(train), draw(kind, random, 4 * ROWS)
        common = np.flatnonzero(new["obs"].sum(1) <= np.median(new["obs"].sum(1)))
        by_arm = np.argsort(new["action"][:ROWS], kind="stable")
        for chosen in (slice(100), slice(ROWS), slice(None), common, by_arm, np.flatnonzero(new["action"])):
            assert rows.fresh(bandit(new, rows=chosen)).all()


@pytest.mark.parametrize("kind", ["continuous", "categories"])
@pytest.mark.parametrize("among_new", [False, True])
def test_a_shuffled_sample_of_the_log_gives_an_unbiased_mean(kind, among_new):
    """The policy here repeats the rewarded rows that trained it, so a leak shows as well as a selection."""
    rewards, echoes, sizes = [], [], []
    for seed in range(20):
        random, old, new, train, _ = trial(kind, seed)
        log = bandit(old, new, rows=random.permutation(ROWS * (1 + among_new))[: ROWS * 2 // 3])
        fresh, truth = known(train).fresh(log), truly_fresh(log, train)
        paid = set(contents(train, train[:]["reward"] > 0))
        rewards += log[:]["reward"][fresh].tolist()
        echoes.append([sum(each in paid for each in contents(log, chosen)) for chosen in (fresh, truth)])
        sizes.append([fresh.sum(), truth.sum()])
    assert abs(np.mean(rewards) - 0.125) < 3 * np.std(rewards) / np.sqrt(len(rewards))
    (found, true), (kept, there) = np.sum(echoes, 0), np.sum(sizes, 0)
    assert found <= true + 3 * np.sqrt(2 * true)
    assert kept > (0.15 if among_new and kind == "categories" else 0.95) * there


def test_a_log_that_was_filtered_or_has_lost_a_few_rows():
    random, old, new, *_ = trial("none", 0)
    old["obs"], new["obs"] = random.integers(0, 10, (2, ROWS, 2))
    train = bandit(old).split(0.2)[0]
    rows = known(train)
    north = bandit(old, new, rows=random.permutation(np.flatnonzero(np.r_[old["obs"], new["obs"]][:, 0] < 6)))
    assert contents(north, rows.fresh(north)) == contents(north, truly_fresh(north, train))
    thinned = bandit(old, new, rows=random.random(2 * ROWS) > 0.005)
    found, truth = rows.fresh(thinned), truly_fresh(thinned, train)
    assert (found <= truth).all() and found.sum() > 0.9 * truth.sum()


def table(random, rows=1200, first=0):
    return pd.DataFrame(
        {
            "spend": random.normal(size=rows).round(6),
            "zone": random.choice(["north", "south", "west"], rows),
            "action": random.choice(["mail", "none"], rows),
            "reward": (random.random(rows) < 0.2).astype(int),
            "row": first + np.arange(rows),
            "date": pd.Timestamp("2025-01-01") + pd.to_timedelta((first + np.arange(rows)) // 100, "D"),
        }
    )


def read(log, *features, **more):
    return load_dataset(log, bandit=True, columns={**({"obs": list(features)} if features else {}), **more})


@pytest.mark.filterwarnings("ignore:zone has")
def test_another_format_order_of_columns_and_set_of_categories():
    random = np.random.default_rng(0)
    old, new = table(random), table(random, first=1200).replace("south", "east")
    old.to_csv("old.csv", index=False)
    train = read("old.csv", "spend", "zone").split(0.2)[0]
    both = pd.concat([old, new]).sample(frac=0.8, random_state=0).iloc[:, ::-1]
    both.to_parquet("both.parquet")
    for log in (read("both.parquet", "zone", "spend"), read(both.drop(columns="date"), "zone", "spend")):
        np.testing.assert_array_equal(known(train).fresh(log), truly_fresh(log, train))


@pytest.mark.filterwarnings("ignore:No column is a feature")
def test_times_tell_apart_what_content_cannot():
    random = np.random.default_rng(0)
    old, new = table(random), table(random, first=1200)
    train = read(old).split(0.2)[0]
    rows, window = known(train), read(pd.concat([old[600:], new]).sample(frac=1, random_state=0))
    assert contents(window, rows.fresh(window)) == contents(window, truly_fresh(window, train))
    assert rows.fresh(read(table(random))).all()  # another site, on the same dates
    numbered = known(read(old, step="row"))
    assert numbered.fresh(read(table(random), step="row")).all()
    assert not numbered.fresh(read(old.sample(300, random_state=0), step="row")).any()


def test_customers_who_come_again_are_not_chosen_by_their_outcome():
    random = np.random.default_rng(0)
    old = table(random)
    again = table(random, first=1200).assign(spend=old["spend"], action=old["action"])
    assert known(read(old, "spend")).fresh(read(again, "spend")).all()
    undated = [read(each, "spend", unused="date") for each in (old, again)]
    assert not known(undated[0]).fresh(undated[1]).any()


def exported(log, float_format):
    return pd.read_csv(io.StringIO(log.to_csv(index=False, float_format=float_format)))


def numeric(random, features, rows=1000, first=0):
    """The features differ in scale, and have gaps and an outlier."""
    values = random.normal(size=(rows, features)) * np.geomspace(1, 1000, features)
    values[random.random(rows) < 0.1, 1:2], values[0, 0] = np.nan, 1e9
    log = table(random, rows, first).drop(columns=["spend", "date"])
    return log.join(pd.DataFrame(values).add_prefix("x")), ["zone", *(f"x{each}" for each in range(features))]


@pytest.mark.parametrize("float_format", ["%.6f", "%.6g", "%.4f"])
@pytest.mark.parametrize("features", [3, 20])
def test_rows_that_come_back_rounded(float_format, features):
    random = np.random.default_rng(0)
    (old, names), (new, _) = numeric(random, features), numeric(random, features, first=1000)
    train, both = read(old, *names).split(0.2)[0], pd.concat([old, new])
    rows = known(train)
    for part in (old, new, both.sample(frac=0.5, random_state=0), pd.concat([new, old[:10]])):
        log = read(exported(part, float_format), *names)
        np.testing.assert_array_equal(rows.fresh(log), truly_fresh(log, train))
    again = exported(old.assign(action=new["action"], reward=new["reward"]), float_format)
    np.testing.assert_array_equal(rows.fresh(read(again, *names)), truly_fresh(read(old, *names), train))


def test_rounded_episodes_also_from_a_sample_of_a_huge_log(monkeypatch):
    random = np.random.default_rng(0)
    obs, action, row = random.normal(size=(8000, 4)), random.uniform(-1, 1, (8000, 2)), np.arange(8000)
    ends = (random.random(8000) < 0.05) | (row % 4000 == 3999)
    columns = {"obs": obs, "action": action, "reward": obs[:, 0], "terminated": ends, "row": row}
    train = OfflineDataset.from_arrays(**{name: values[:4000] for name, values in columns.items()}).split(0.2)[0]
    log = OfflineDataset.from_arrays(**{**columns, **{k: columns[k].round(3) for k in ("obs", "action", "reward")}})
    np.testing.assert_array_equal(known(train).fresh(log), truly_fresh(log, train))
    monkeypatch.setattr(trained_rows, "_MOST_EPISODES", 100)
    found = known(train).fresh(log)
    assert found.any() and (found <= truly_fresh(log, train)).all()


def test_new_rows_in_tight_clusters_are_not_taken_for_rounded_ones():
    random = np.random.default_rng(0)
    old, new = (draw("categories", random, first=first) for first in (0, ROWS))
    for log in (old, new):
        log["obs"] = np.c_[log["obs"], random.integers(0, 2, ROWS) + random.normal(0, 5e-4, ROWS)]
    assert known(bandit(old)).fresh(bandit(new)).mean() > 0.99


def episodes(random, count, first=0):
    """A chain of five states, in which short episodes recur."""
    lengths = random.geometric(0.3, count)
    rows = lengths.sum()
    columns = {"obs": random.integers(0, 5, (rows, 1)), "action": random.integers(0, 2, rows)}
    columns["obs"][lengths.cumsum() - lengths] = 0
    last = np.isin(np.arange(rows), lengths.cumsum() - 1)
    reward = last * (random.random(rows) < 0.5)
    return OfflineDataset.from_arrays(**columns, reward=reward, terminated=last, row=first + np.arange(rows))


def test_episodes_of_a_small_world():
    for seed in range(5):
        random = np.random.default_rng(seed)
        old, new = episodes(random, 400), episodes(random, 400, first=10_000)
        train, both = old.split(0.2)[0], OfflineDataset.join([old, new])
        spans = np.split(np.arange(len(both)), both.episode_lengths.cumsum()[:-1])
        batch = both[np.concatenate([spans[episode] for episode in random.permutation(800)])]
        rows, shuffled = known(train), OfflineDataset.from_arrays(terminated=batch.pop("done"), **batch)
        assert rows.fresh(new).all()
        np.testing.assert_array_equal(rows.fresh(both), truly_fresh(both, train))
        returns = [
            sorted(shuffled.episode_returns[each]) for each in (rows.fresh(shuffled), truly_fresh(shuffled, train))
        ]
        assert returns[0] == returns[1]


@pytest.mark.parametrize("states", [None, 4])
def test_an_endless_log_that_has_grown_is_cut_elsewhere(states):
    random, size = np.random.default_rng(0), 50_000
    obs = random.normal(size=(size, 2)) if states is None else random.integers(0, states, (size, 1))
    columns = {"obs": obs, "action": random.integers(0, 2, size), "reward": obs[:, 0], "row": np.arange(size)}
    columns.update(terminated=np.zeros(size, bool), truncated=np.zeros(size, bool))
    old, grown = (OfflineDataset.from_arrays(**{k: v[:end] for k, v in columns.items()}) for end in (21_000, size))
    train, log = old.split(0.5)[0], grown.in_stretches()
    found, truth = known(train).fresh(log), truly_fresh(log, train)
    assert (found == truth).all() if states is None else (found >= truth).all() and (found > truth).sum() <= 3
    assert not known(train).fresh(grown).any()


def test_changed_rewards_copies_and_episodes_that_were_passed_over():
    log = samples.dataset()
    train, held_out = log.split(0.25)
    rows, twice = known(train.scale_rewards(3, 1).best_episodes(0.5)), OfflineDataset.join([log, log])
    np.testing.assert_array_equal(rows.fresh(twice), truly_fresh(twice, train))
    _, old, _, train, _ = trial("none", 0)
    np.testing.assert_array_equal(
        known(train.scale_rewards(3).best_episodes(0.1)).fresh(bandit(old)), truly_fresh(bandit(old), train)
    )
    assert rows.fresh(held_out).all()


@pytest.mark.parametrize("kind", FEATURES)
def test_a_later_log_that_holds_the_earlier_one_is_stored_once(kind):
    _, old, new, first, _ = trial(kind, 0)
    log = bandit(old, new)
    second = log.split(0.5, seed=1)[0]
    rows = known(first, second, second)
    np.testing.assert_array_equal(rows.fresh(log), truly_fresh(log, first, second))
    assert sum(each["hashes"].nbytes for each in rows.state()["logs"]) == 8 * 2 * ROWS


def test_of_a_huge_log_a_sample_is_kept(monkeypatch):
    monkeypatch.setattr(trained_rows, "_MOST_EPISODES", 1000)
    _, old, new, train, _ = trial("continuous", 0)
    rows, log = known(train), bandit(old, new)
    assert rows.state()["logs"][0]["hashes"].shape == (2, 1001)
    assert rows.fresh(bandit(new)).all()
    assert (rows.fresh(log) <= truly_fresh(log, train)).all() and rows.fresh(log).sum() > 1000


def test_the_hashes_are_those_that_checkpoints_hold():
    log = OfflineDataset.from_arrays(obs=[[0.5, 1], [2, 3]], action=[1, 0], reward=[0, 1.5], terminated=[0, 1]).log
    found = Hashes.of(log, np.arange(1))
    assert [found.contents[0], found.starts[0], found.rows[1]] == [1019312644, 480305346, 169665120822808874]
