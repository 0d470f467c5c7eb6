"""When episodes were logged, and how much their rows count."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import samples
import torch
from commands import succeed

from ding_ext import OfflineDataset, load_dataset, make_policy
from ding_ext.data.dataset.mixing import alike
from ding_ext.data.dataset.scaling import fit_on_table, fit_processor
from ding_ext.data.dataset.summary import summarise
from ding_ext.data.dataset.views import View, ViewSpec
from ding_ext.run import layout
from ding_ext.settings import Settings
from ding_ext.spec.spec import from_json

DAYS = np.array([3, 1, 1, 7, 5, 2])
DATES = pd.Timestamp("2025-03-01") + pd.to_timedelta(DAYS, "D")
SECONDS = 1740787200 + 86400.0 * DAYS


def bandit(mapped=None, **columns):
    table = pd.DataFrame({"x": np.arange(6.0), "action": [0, 1] * 3, "reward": 1.0, **columns})
    return load_dataset(table, bandit=True, columns={"obs": "x", **(mapped or {})})


def times_by_x(dataset):
    return dataset.episode_times[dataset[:]["obs"].reshape(len(dataset), -1)[:, 0].argsort()].tolist()


@pytest.mark.parametrize(
    ("name", "values", "mapped", "expected"),
    [
        ("sent", DATES, {"step": "sent"}, SECONDS),
        ("sent", DAYS, {"step": "sent"}, DAYS),
        ("sent", DATES, {"obs": ["x", "sent"]}, SECONDS),
        ("timestamp", SECONDS, {"obs": ["x", "timestamp"]}, SECONDS),
        ("timestamp", DATES.astype("int64"), None, DATES.astype("int64")),
        ("Date", DATES.strftime("%d.%m.%Y"), None, SECONDS),
        ("sequence_number", DAYS, None, DAYS),
        ("day", np.sort(DAYS), None, np.sort(DAYS)),
    ],
)
def test_a_bandit_log_keeps_its_times(name, values, mapped, expected):
    assert times_by_x(bandit(mapped, **{name: values})) == list(expected)


@pytest.mark.filterwarnings("error")
def test_what_is_no_time_and_what_times_leave_alone():
    for columns in ({}, {"time": DAYS * 0.7}, {"t": [0, 1] * 3}, {"step": 0}):
        assert bandit(**columns).episode_times is None
    assert samples.dataset().episode_times is None
    for columns in ({"timestamp": DATES}, {"timestamp": SECONDS}, {"timestep": DAYS}):
        dated = bandit(**columns)
        assert dated[:]["obs"].tolist() == list(range(6)) and not dated.log.spec.timed
        assert dated[:].keys() - bandit()[:].keys() == {name for name in columns if columns[name] is not DATES}
    assert bandit(timestamp=DATES).fingerprint() == bandit().fingerprint()


def visits(first=0):
    """The feature is the day, and each patient begins on the day of their number."""
    patient, step = np.repeat(np.arange(first, first + 6), 3), np.tile(np.arange(3), 6)
    table = pd.DataFrame({"episode": patient, "obs": patient + step + 0.0, "action": step, "reward": 1.0})
    return table.assign(terminated=step == 2, date=pd.to_datetime(20_000 + patient + step, unit="D"))


def assert_dated_by_obs(dataset, unit=86_400):
    firsts = dataset.episode_lengths.cumsum() - dataset.episode_lengths
    np.testing.assert_array_equal(dataset.episode_times, 20_000 * 86_400 + unit * dataset[firsts]["obs"].double())


def test_times_follow_their_episodes():
    visits().sample(frac=1, random_state=0).to_csv("a.csv", index=False)
    visits(10).to_parquet("b.parquet")
    succeed("convert", "a.csv", "converted")
    both = load_dataset(["a.csv", "b.parquet"])
    joined = OfflineDataset.join([load_dataset("b.parquet"), load_dataset("converted")])
    for dataset in (both, *both.split(0.3), joined, both.recoded(both.log.spec.with_choices([2, 1, 0]))):
        assert_dated_by_obs(dataset)
    counted = visits().assign(step=np.tile(np.arange(3), 6)).drop(columns="date")
    assert load_dataset(counted).episode_times is None
    assert (
        load_dataset(counted.rename(columns={"step": "timestamp"}).assign(timestamp=counted["step"] / 30)).episode_times
        is None
    )
    assert OfflineDataset.join([load_dataset(visits()), load_dataset(counted)]).episode_times is None


def test_each_stretch_has_its_own_time():
    hours = np.arange(1000)
    table = pd.DataFrame({"obs": hours + 0.0, "action": hours % 2, "reward": 1.0})
    stretches = load_dataset(table.assign(time=pd.to_datetime(20_000 * 24 + hours, unit="h"))).in_stretches()
    assert len(stretches.episode_times) == 10
    assert_dated_by_obs(stretches, 3600)


def test_the_view_ranks_times_within_the_whole_log_or_mix():
    wanted, log = ViewSpec(View(time=True)), bandit(date=DATES)
    ranks = (pd.Series(DAYS).rank().to_numpy() - 3.5) / 2.5
    for part in (log, *log.split(0.5)):
        batch = part.viewed(wanted)[:]
        np.testing.assert_allclose(batch["time"], ranks[batch["obs"].long()], atol=1e-6)
    assert bandit().viewed(wanted)[:]["time"].tolist() == [0] * 6
    assert log.viewed(wanted).fingerprint() == log.fingerprint()
    assert wanted.of_table({"action": np.ones(3)})["time"].tolist() == [0] * 3
    early, late = (
        each.viewed(wanted).windows(2)[:]["time"] for each in alike([load_dataset(visits(n)) for n in (0, 9)])
    )
    assert early.shape == (18, 2) and early.min() == -1 and early.max() < 0 < late.min() and late.max() == 1


def clicks(rows=4000):
    random = np.random.default_rng(0)
    click = random.random(rows) < 0.05
    table = pd.DataFrame({"x": random.normal(3 * click), "y": random.normal(size=rows), "reward": click + 0.0})
    return table.assign(y=table["y"].mask(table.index % 7 == 0), action=random.integers(0, 2, rows))


def figures(table, name):
    """The scaling, and the mean return as `inspect`, `train` and the report give it."""
    table.to_csv(f"{name}.csv", index=False)
    flags = ["--bandit", "--column=obs=x,y", *["--column=weight=w"] * ("w" in table)]
    log = load_dataset(
        f"{name}.csv", bandit=True, columns={"obs": ["x", "y"], **({"weight": "w"} if "w" in table else {})}
    )
    more = "--policy=discrete_iql", "--steps=1", "--set=offline.held_out=0", f"--out={name}"
    said = succeed("train", f"--data={name}.csv", *flags, *more).partition("log    reward ")[2].split()[0]
    objective, summary = from_json(make_policy("discrete_iql", log)[0].policy.schema).objective, summarise(log)
    settings, rows = Settings(normalize_obs=True), {key: values.numpy() for key, values in log[:].items()}
    scales = [each.obs_scales["obs"][:2] for each in (fit_processor(log, settings), fit_on_table(rows, settings))]
    torch.testing.assert_close(*scales)
    reported = np.mean(layout.described(Path(name)).training[""].returns)
    returns = [summary["return_mean"], summary["return_std"], float(said), reported]
    return [*returns, objective.scale, objective.shift, *torch.cat(scales[0]).tolist()]


def test_whole_weights_are_as_repeated_rows():
    table = clicks(500)
    weights = np.random.default_rng(1).integers(0, 4, 500) + 5 * table["reward"].astype(int)
    repeated = figures(table.loc[table.index.repeat(weights)], "repeated")
    assert figures(table.assign(w=weights), "weighted") == pytest.approx(repeated, rel=1e-4)


def test_a_thinned_log_has_the_mean_of_the_whole():
    table = clicks()
    misses = table[table["reward"] == 0]
    thinned = pd.concat(
        [table[table["reward"] > 0].assign(w=1), misses[::10].assign(w=len(misses) / len(misses[::10]))]
    )
    log = load_dataset(thinned, bandit=True, columns={"obs": "x", "weight": "w"})
    assert summarise(log)["return_mean"] == pytest.approx(table["reward"].mean())


def test_weights_by_row_and_by_episode():
    log = samples.dataset(lengths=(2, 3, 4))
    assert log.row_weights.tolist() == [1] * 9 and log.episode_weights.tolist() == [1] * 3
    part = OfflineDataset(log.with_weights(np.arange(9)).log, np.array([2, 0]))
    assert part.row_weights.tolist() == [5, 6, 7, 8, 0, 1] and part.episode_weights.tolist() == [6.5, 0.5]
