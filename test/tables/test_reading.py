"""What a table's columns mean, as it is read."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import succeed

from ding_ext import OfflineDataset, OfflineError, load_dataset
from ding_ext.data.formats.readers import csv

pytestmark = pytest.mark.filterwarnings("ignore:.*no end flag")
HOURS = pd.date_range("2025-01-12 20:00", periods=8, freq="h").delete([4, 5])
TIMES = {
    "ISO": HOURS.strftime("%Y-%m-%dT%H:%M:%SZ"),
    "zones": [t.tz_localize("UTC").tz_convert(f"Etc/GMT-{i}").isoformat() for i, t in enumerate(HOURS)],
    "day first": HOURS.strftime("%d/%m/%Y %H:%M"),
    "month first": HOURS.strftime("%m/%d/%Y %I:%M %p"),
    "dotted": HOURS.strftime("%d.%m.%Y %H:%M"),
    "named months": HOURS.strftime("%b %d, %Y %H:%M"),
    "timestamps": HOURS,
    "float seconds": [0, 0.1, 0.2, 0.3, 0.6, 0.7],
    "epoch seconds": 1_700_000_000 + 60 * np.array([0, 1, 2, 3, 6, 7]),
}


def read(text, **options):
    Path("log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_dataset("log.csv", **options)


def pairs(dataset):
    return list(zip(dataset[:]["obs"].tolist(), dataset[:]["next_obs"].tolist(), strict=True))


def saved(table, kind):
    if kind == "frame":
        return table
    {"csv": table.to_csv, "parquet": table.to_parquet}[kind]("log", index=False)
    return "log"


@pytest.mark.parametrize("kind", ["csv", "parquet", "frame"])
@pytest.mark.parametrize("spelling", TIMES)
def test_rows_are_sorted_by_time_and_cut_at_a_long_gap(spelling, kind):
    table = pd.DataFrame({"when": TIMES[spelling], "obs": np.arange(6.0), "action": 0, "reward": 1})[::-1]
    with pytest.warns(UserWarning, match="In 1 places the wait"):
        dataset = load_dataset(saved(table, kind), columns={"step": "when"})
    assert pairs(dataset) == [(0, 1), (1, 2), (2, 3), (4, 5)]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2025", "02/02/2025", "03/02/2025"], "'01/02/2025', whose day may come first or second"),
        (["2025-01-01", "soon", "2025-01-03"], "'soon', which is neither a number nor a time"),
        (["2025-01-02", "2025-01-01", "2025-01-02"], "have the same time.*episode=A,B"),
        (["2025-01-02", "", "2025-01-03"], "when has no value at row 1"),
    ],
)
def test_times_that_give_no_order_are_refused(times, message):
    with pytest.raises(OfflineError, match=message):
        read(
            "when,obs,action,reward\n" + "".join(f"{t},{n},0,0\n" for n, t in enumerate(times)),
            columns={"step": "when"},
        )


def test_a_sites_rows_may_lie_in_any_files():
    table = pd.DataFrame(
        {"episode": ["a", "b"] * 4, "when": np.arange(8) // 2 * 60, "obs": range(8), "act": 0, "rew": 0}
    )
    for name, rows in (("1.csv", [6, 1, 2, 5]), ("2.csv", [7, 0, 4, 3])):
        table.iloc[rows].to_csv(name, index=False)
    assert pairs(load_dataset("*.csv", columns={"step": "when"})) == [(0, 2), (2, 4), (4, 6), (1, 3), (3, 5), (5, 7)]


def test_a_cost_is_a_negative_reward_and_is_shown_as_a_cost():
    text = "obs,action,price,done\n0,0,2.5,0\n1,0,4,1\n"
    assert read(text, columns={"cost": "price"})[:]["reward"].tolist() == [-2.5, -4]
    summary = succeed("inspect", "log.csv", "--column", "cost=price", "--json")
    assert (summary["objective"], summary["return_mean"]) == ("cost", 6.5)
    with pytest.raises(OfflineError, match="--column cost=price"):
        read(text, columns={"reward": "-price"})
    with pytest.raises(OfflineError, match="not both"):
        read(text, columns={"reward": "price", "cost": "price"})


def test_an_episode_id_of_two_columns():
    rows = [(env, episode, t, 100 * env + 10 * episode + t) for episode in (0, 1) for t in range(3) for env in (1, 2)]
    text = "env,episode,t,obs,action,reward\n" + "".join(f"{e},{i},{t},{obs},0,0\n" for e, i, t, obs in rows)
    dataset = read(text, columns={"episode": ["env", "episode"]})
    assert len(dataset.episode_lengths) == 4 and all(after == before + 1 for before, after in pairs(dataset))
    with pytest.raises(OfflineError, match="--column episode=A,B"):
        read(text)


@pytest.mark.parametrize("names", ["level,flow,next_level,next_flow", "level,flow,level_next,Flow Next"])
def test_twins_of_the_features_are_the_next_observation(names):
    with pytest.warns(UserWarning, match="next_obs is not the following"):
        dataset = read(f"{names},action,reward\n5,1,6,2,0,0\n1,3,2,4,0,0\n", columns={"obs": ["level", "flow"]})
    assert pairs(dataset) == [([5, 1], [6, 2]), ([1, 3], [2, 4])]
    assert pairs(read("state,state_next,action,reward,done\n5,9,0,0,1\n")) == [(5, 9)]


@pytest.mark.parametrize("kind", ["csv", "parquet", "frame", "json"])
def test_a_last_row_with_no_action_is_the_final_observation(kind):
    table = pd.read_csv(
        io.StringIO("episode,obs,action,reward,done\n0,1,1,5,0\n0,2,,,0\n1,3,0,6,0\n1,4,,,1\n2,7,1,8,1\n")
    )
    Path("log").write_text("\n".join(json.dumps(row.dropna().to_dict()) for _, row in table.iterrows()))
    dataset = load_dataset("log" if kind == "json" else saved(table, kind))
    assert pairs(dataset) == [(1, 2), (3, 4), (7, 7)] and dataset.episode_terminated.tolist() == [False, True, True]
    assert dataset[:]["action"].tolist() == [1, 0, 1] and not dataset[:]["action"].is_floating_point()
    assert dataset.episode_returns.tolist() == [5, 6, 8]


def test_texts_and_gaps_are_read_alike_in_any_blocks(monkeypatch):
    text = "sky,heat,action,reward,done\n" + "sun,1,b,0,0\nRain,,a,0,0\nrain,n/a,b,0,0\n rain,4,b,0,0\n,5,c,0,1\n"
    for lines in (100, 2):
        monkeypatch.setattr(csv, "_MOST_LINES_ABOVE", lines)
        monkeypatch.setattr(csv, "_BLOCK_CHARACTERS", 0)
        with pytest.warns(UserWarning, match="'rain' and 'Rain' count as one"):
            dataset = read(text, columns={"obs": ["sky", "heat"]})
        np.testing.assert_array_equal(dataset[:]["obs"], [[2, 1], [1, np.nan], [1, np.nan], [1, 4], [0, 5]])
        sky, heat = dataset.log.spec.features
        assert (sky.categories, heat.gaps, dataset.log.spec.action.choices) == (
            ("", "rain", "sun"),
            True,
            ("a", "b", "c"),
        )
        assert dataset[:]["action"].tolist() == [1, 0, 1, 1, 2]


def test_a_misspelled_number_is_no_category_and_an_id_is_no_feature():
    with pytest.raises(OfflineError, match=r"obs, at row 2, has '1o'"):
        read("obs,action,reward\n1,0,0\n2,0,0\n1o,0,0\n")
    with pytest.raises(OfflineError, match="over 1,000 different texts"):
        read("obs,action,reward\n" + "".join(f"user{row},0,0\n" for row in range(1001)))


def test_logs_with_other_categories_are_joined_and_converted_by_their_labels():
    first, second = (read(f"obs,action,reward,done\n{a},{a},0,0\n{b},{b},0,1\n") for a, b in ("bc", "ab"))
    succeed("convert", "log.csv", "converted")
    for joined in (OfflineDataset.join([first, second]), OfflineDataset.join([first, load_dataset("converted")])):
        assert joined.log.spec.action.choices == joined.log.spec.features[0].categories == ("a", "b", "c")
        assert joined[:]["obs"].tolist() == joined[:]["action"].tolist() == [1, 2, 0, 1]
        assert joined[:]["next_obs"].tolist() == [2, 2, 1, 1]


MASKS = {
    "labels": (["buy", "sell", "hold"], {"ok": ["buy|hold", "sell; buy", "hold"]}),
    "a list of labels": (["buy", "sell", "hold"], {"ok": [["buy", "hold"], ["sell", "buy"], ["hold"]]}),
    "flags in an order of their own": (["buy", "sell", "hold"], {"ok": [[0, 1, 1], [1, 1, 0], [0, 0, 1]]}),
    "a column each": (["buy", "sell", "hold"], {"ok_sell": [0, 1, 0], "ok_hold": [1, 0, 1], "ok_buy": [1, 1, 0]}),
    "flags": ([0, 2, 1], {"ok": [[True, True, False], [True, False, True], [False, True, False]]}),
    "numbers": ([10, 30, 20], {"ok": [[10, 20], [10, 30], [20]]}),
    "numbered columns": ([-1, 1, 0], {"ok_0": [1, 1, 0], "ok_1": [1, 0, 1], "ok_2": [0, 1, 0]}),
}


@pytest.mark.parametrize("kind", ["csv", "parquet", "frame"])
@pytest.mark.parametrize("form", MASKS)
def test_every_form_of_a_mask(form, kind):
    actions, mask = MASKS[form]
    table = pd.DataFrame({"obs": [0.5, 1, 2], "action": actions, "reward": 0, "done": [0, 0, 1], **mask})
    if form == "numbered columns":  # by name these would be for the actions 0, 1 and 2, which the log lacks
        table = table.rename(columns={"ok_0": "ok_down", "ok_1": "ok_stay", "ok_2": "ok_up"})
    batch = load_dataset(saved(table, kind), columns={"action_mask": "ok"})[:]
    assert batch["action"].tolist() == [0, 2, 1]
    assert batch["action_mask"].tolist() == [[1, 1, 0], [1, 0, 1], [0, 1, 0]]
    assert batch["next_action_mask"][:2].tolist() == [[1, 0, 1], [0, 1, 0]]


def test_flags_that_could_be_for_either_action_are_refused():
    with pytest.raises(OfflineError, match="does not show which is for which of a, b"):
        read('obs,action,reward,action_mask\n0,a,0,"[1,1]"\n0,b,0,"[1,1]"\n')


def test_a_bandit_log_has_one_step_episodes_and_their_probabilities():
    text = "obs,action,reward,propensity_score\n1,0,1,0.25\n2,1,0,0.5\n"
    dataset = read(text, bandit=True)
    assert dataset.episode_lengths.tolist() == [1, 1] and dataset.episode_terminated.all()
    np.testing.assert_allclose(dataset[:]["action_logp"].exp(), [0.25, 0.5])
    with pytest.raises(OfflineError, match="--bandit"):
        read(text, time_limit=1)


@pytest.mark.slow
def test_a_real_bandit_log(public_data):
    columns = "action=item_id", "reward=click", "obs=user_feature,position"
    flags = [word for each in columns for word in ("--column", each)]
    summary = succeed("inspect", public_data / "open_bandit", "--bandit", "--json", *flags)
    assert (summary["episodes"], summary["terminated"], summary["return_mean"]) == (
        10_000,
        10_000,
        pytest.approx(0.0069),
    )
    succeed(
        "train",
        "--data",
        public_data / "open_bandit",
        "--bandit",
        "--policy=discrete_iql",
        "--steps=3",
        "--out=a",
        *flags,
    )
    assert (
        succeed("evaluate", "a", "--json", "--set=offline.estimators=[is]")["estimates"]["is"]["behaviour"] == "logged"
    )


def test_a_row_may_begin_with_a_hash():
    text = "episode,obs,action,reward\n# exported today\n#1001,1,0,1\n#1001,2,0,1\n# one, two, three, four\n#end\n"
    assert pairs(read(text)) == [(1, 2)]


def test_a_point_beside_decimal_commas_is_read_only_where_its_column_shows_what_it_is():
    text = "obs;action;reward;done\n0,5;0;1.250;0\n1,5;0;{};1\n"
    for cell, expected in (("2.000,5", [1250, 2000.5]), ("1.000.000", [1250, 1e6]), ("0.5", [1.25, 0.5])):
        assert read(text.format(cell))[:]["reward"].tolist() == expected
    with pytest.raises(OfflineError, match=r"'1\.250', whose point may mark decimals or thousands"):
        read(text.format("2.500"))


def test_letters_outside_ascii_may_come_late():
    text = "episode,obs,action,reward\n" + "Bob,0,0,0\n" * 8000 + "Zoé,0,0,0\n" * 2 + "Zoë,0,0,0\n" * 2
    for encoding in ("cp1252", "utf-8", "utf-16-le"):
        assert read(text.encode(encoding)).episode_lengths.tolist() == [7999, 1, 1]
    with pytest.raises(OfflineError, match="Save it as UTF-8"):
        read(text.encode("utf-8-sig") + b"Zo\xe9,0,0,0\n")


@pytest.mark.parametrize("other", ["ZOÉ", "Zoe\u0301"])
def test_an_id_in_another_spelling_gets_a_warning(other):
    with pytest.warns(UserWarning, match="spelled alike, but count as two"):
        read(f"episode,obs,action,reward\nZoé,0,0,0\nZoé,0,0,0\n{other},0,0,0\n")


def test_endless_episodes_are_held_out_by_stretches_of_time():
    table = pd.DataFrame({"episode": np.arange(4000) % 2, "when": np.arange(4000) // 2 * 0.5, "obs": np.arange(4000.0)})
    training, held_out = load_dataset(table.assign(action=0, reward=1), columns={"step": "when"}).split(0.2)
    assert len(held_out.episode_lengths) == 8 and not held_out.episode_terminated.any()
    assert sorted(pairs(training) + pairs(held_out)) == [(row, row + 2) for row in range(3998)]


def test_compact_dates_are_dates_and_a_short_year_or_a_bare_clock_is_refused():
    rows = "when,obs,action,reward\n{},2,0,0\n{},1,0,0\n{},0,0,0\n"
    assert pairs(read(rows.format(20240202, 20240201, 20240131), columns={"step": "when"})) == [(0, 1), (1, 2)]
    assert pairs(read(rows.format("9:02", "9:01", "9:00"), columns={"step": "when"})) == [(0, 1), (1, 2)]
    for times, message in ((("24-01-03", "24-01-02", "24-01-01"), "year"), (("0:01", "0:00", "23:59"), "midnight")):
        with pytest.raises(OfflineError, match=message):
            read(rows.format(*times), columns={"step": "when"})


@pytest.mark.parametrize("labels", [("no", "yes"), ("0%", "5%"), ("1", "none")])
def test_labels_that_look_like_flags_or_amounts_stay_labels(labels):
    text = "obs,action,reward,done\n" + "".join(f"0,{label},0,1\n" for label in labels)
    assert read(text).log.spec.action.choices == labels


def test_numbered_mask_columns_go_by_their_names():
    text = "obs,action,reward,done,can_2,can_1,can_0\n0,0,0,1,0,0,1\n0,1,0,1,0,1,1\n0,2,0,1,1,1,0\n"
    batch = read(text, columns={"action_mask": ["can_2", "can_1", "can_0"]})[:]
    assert batch["action_mask"].tolist() == [[1, 0, 0], [1, 1, 0], [0, 1, 1]]


def test_a_row_taken_out_with_a_hash_is_a_comment_and_an_id_with_one_is_not():
    assert pairs(read("obs,action,reward\n1,0,0\n#7,0,0\n2,0,0\n")) == [(1, 2)]
    assert pairs(read("episode,obs,action,reward\n1,1,0,0\n# 2,5,0,0\n# 2,6,0,0\n")) == [(5, 6)]
