"""How rows become episodes: ids and steps outrank flags, and flags outrank what can be inferred."""

from pathlib import Path

import clinic
import gymnasium
import numpy as np
import pandas as pd
import pytest
from clinic import COLUMNS, transitions, truth
from commands import succeed

from ding_ext import OfflineError, load_dataset
from ding_ext.data.formats.load import load

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")
CLINIC = clinic.log(40)
FEATURES = {"obs": ["day", "health"]}


def read(table, columns=COLUMNS, **reading):
    table.to_csv("log.csv", index=False)
    return load_dataset("log.csv", columns=columns, **reading)


def pairs(dataset):
    return sorted(zip(dataset[:]["obs"].tolist(), dataset[:]["next_obs"].tolist(), strict=True))


def series(times, name="when", **more):
    return pd.DataFrame({name: times, "obs": np.arange(float(len(times))), "action": 0, "reward": 1.0, **more})


def in_a_row(count):
    return [(row, row + 1) for row in range(count - 1)]


def played(name, episodes, most=lambda _: 1000):
    env, rows = gymnasium.make(name), []
    env.action_space.seed(0)
    for episode in range(episodes):
        obs, ended = env.reset(seed=episode)[0], False
        for _ in range(most(episode)):
            following, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
            rows.append(dict(episode=episode, obs=obs, action=action, reward=reward, done=terminated or truncated))
            obs, ended = following, terminated or truncated
            if ended:
                break
    return pd.DataFrame(rows)


@pytest.mark.parametrize("place", [0, 3, 7])
@pytest.mark.parametrize("order", ["appended", "in place", "shuffled"])
def test_two_different_rows_at_one_step_are_refused(order, place):
    table = pd.concat([CLINIC, CLINIC.iloc[[16 + place]].assign(health=99)])
    table = {"appended": table, "in place": table.sort_index(), "shuffled": table.sample(frac=1, random_state=0)}[order]
    with pytest.raises(OfflineError, match="of episode 2 differ, and have the same step in column step"):
        read(table)


@pytest.mark.parametrize("without", [[], ["step"], ["patient"], ["patient", "step"]])
def test_an_export_that_is_appended_twice_counts_once(without):
    columns = FEATURES if "patient" in without else COLUMNS
    assert transitions(read(pd.concat([CLINIC, CLINIC]).drop(columns=without), columns)[:]) == truth(CLINIC)


def test_exports_that_overlap_count_each_episode_once():
    table = pd.concat([CLINIC[:200], CLINIC[120:]]).drop(columns="step")
    assert transitions(read(table)[:]) == truth(CLINIC)


def test_equal_episodes_of_a_small_world_are_no_copies():
    table = clinic.log(400).drop(columns="patient")
    assert len(read(table, FEATURES).episode_lengths) == len(read(table.drop(columns="step"), FEATURES)) / 8 == 400


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("without", [[], ["done"]])
def test_steps_that_start_again_begin_an_episode(without, newest_first):
    """With no ids, or with ids that are environments'."""
    table = CLINIC.drop(columns=without).assign(patient=CLINIC["patient"] % 3)[:: -1 if newest_first else 1]
    assert transitions(read(table)[:]) == truth(CLINIC)
    assert transitions(read(table.drop(columns="patient"), FEATURES)[:]) == truth(CLINIC)


@pytest.mark.parametrize("ids", [{}, {"episode": 1}])
@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("step", [0, 5, 10]),
        ("t", [0, 5, 10]),
        ("timestamp", [1.7e9, 1.7e9 + 1.5, 1.7e9 + 4]),
        ("timestamp", [30, 40, 50]),
    ],
)
def test_rows_that_are_newest_first_are_sorted(name, steps, ids):
    assert pairs(read(series(steps, name, **ids)[::-1], {})) == in_a_row(3)


@pytest.mark.parametrize("heat", [[21, 20, 22], [22, 21, 20], [20.5, 19.5, 25]])
def test_a_temperature_called_t_is_no_step(heat):
    dataset = read(series(heat, "t", episode=0), {})
    assert pairs(dataset) == in_a_row(3) and dataset.log.roles["t"] == "unused"


@pytest.mark.parametrize("ids", [{}, {"episode": "plant"}])
@pytest.mark.parametrize("every", ["15min", "h"])
@pytest.mark.parametrize("start", ["2025-03-27", "2025-10-23"])
def test_local_times_across_a_change_of_the_clocks(start, every, ids):
    times = pd.date_range(start, periods=500, freq=every, tz="Europe/Berlin")
    local, columns = series(times.tz_localize(None), **ids), {"step": "when"}
    assert pairs(read(local, columns)) == pairs(read(local[::-1], columns)) == in_a_row(500)
    assert pairs(read(series(times, **ids).sample(frac=1, random_state=0), columns)) == in_a_row(500)
    if start == "2025-10-23":
        with pytest.raises(OfflineError, match="give their zone"):
            read(local.sample(frac=1, random_state=0), columns)


@pytest.mark.parametrize("ids", [{}, {"episode": "shop"}])
@pytest.mark.parametrize("days", [8, 300])
def test_no_friday_is_lost_from_working_days(days, ids):
    assert pairs(read(series(pd.bdate_range("2025-01-06", periods=days), **ids), {"step": "when"})) == in_a_row(days)


def test_only_an_endless_log_is_cut_and_only_at_its_outages():
    times = pd.date_range("2025-01-01", periods=900, freq="h").delete([100, *range(400, 430)])
    assert pairs(read(series(times, episode="a"), {"step": "when"})) == [*in_a_row(399), *in_a_row(869)[399:]]
    stays = series(times[380:420], episode=np.arange(40) // 8)
    assert len(read(stays, {"step": "when"}).episode_lengths) == 5


def test_months_and_a_date_beside_a_time_of_day():
    assert pairs(read(series([202411, 202412, 202501, 202502]), {"step": "when"})) == in_a_row(4)
    table = series(["2025-01-01", "2025-01-01", "2025-01-02"], clock=["22:00", "23:00", "00:00"])
    assert pairs(read(table.iloc[[1, 2, 0]], {"step": ["when", "clock"]})) == in_a_row(3)


@pytest.mark.parametrize("without", [[], ["step"], ["done"]])
def test_a_file_for_each_day(without):
    for day, rows in CLINIC.groupby("day"):
        rows.drop(columns=without).to_csv(f"day{day}.csv", index=False)
    assert transitions(load_dataset("day*.csv", columns=COLUMNS)[:]) == truth(CLINIC)


def test_an_endless_log_runs_on_from_file_to_file():
    table = series(pd.date_range("2025-01-01", periods=72, freq="h"), "timestamp")
    for name, rows in zip("cab", np.split(np.arange(72), 3), strict=True):
        table.iloc[rows].to_csv(f"{name}.csv", index=False)
    assert pairs(load_dataset("*.csv")) == in_a_row(72)


@pytest.mark.parametrize("step", ["step", "timestamp"])
def test_ids_that_count_from_zero_in_each_file(step):
    table = CLINIC.assign(timestamp=1.7e9 + 60 * np.arange(len(CLINIC)))[["patient", step, *FEATURES["obs"]]]
    table = table.assign(patient=CLINIC["patient"] % 10, **CLINIC[["action", "reward", "done"]])
    for number in range(4):
        table[80 * number : 80 * number + 80].to_csv(f"{number}.csv", index=False)
    assert transitions(load_dataset("*.csv", columns=COLUMNS)[:]) == truth(CLINIC)


@pytest.mark.parametrize("without", [[], ["step"], ["patient", "step"]])
@pytest.mark.parametrize("form", ["outcome", "bare outcome", "lagged", "zeros", "repeats"])
def test_rows_that_are_no_decisions(form, without):
    table = clinic.ROWS[form](CLINIC) if form in clinic.ROWS else clinic.padded(CLINIC, form)
    dataset = read(table.drop(columns=without), FEATURES if "patient" in without else COLUMNS)
    assert transitions(dataset[:]) == truth(CLINIC) and dataset.log.reward_share == 1


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_a_final_row_needs_no_step(order):
    table = clinic.with_outcome_rows(CLINIC)
    table["step"] = table["step"].where(table["action"].notna())
    assert transitions(read(table[order], {**COLUMNS, "step": "step"})[:]) == truth(CLINIC)


@pytest.mark.parametrize("marks", [("is_first", "is_terminal"), ("is_first", "is_last", "is_terminal"), ("discount",)])
def test_dreamers_episodes_are_shifted_by_a_row(marks):
    Path("log").mkdir()
    for patient, rows in clinic.lagged(CLINIC).groupby("patient"):
        flags = dict(
            is_first=rows["step"] == 0, is_last=rows["done"], is_terminal=rows["done"], discount=1.0 - rows["done"]
        )
        actions = np.stack([rows["action"] == "treat", rows["action"] == "wait"], 1).astype("f4")
        own = {name: flags[name] for name in marks}
        np.savez(f"log/{patient}", obs=rows[["day", "health"]], action=actions, reward=rows["reward"].fillna(0), **own)
    batch = load_dataset("log")[:]
    assert transitions({**batch, "action": batch["action"].argmax(1)}) == truth(CLINIC)


def test_the_user_says_that_rows_hold_what_led_to_them():
    table = clinic.lagged(CLINIC).fillna({"action": "wait", "reward": 0})
    assert transitions(read(table, lagged=True)[:]) == truth(CLINIC)


def test_a_decision_that_was_not_logged_cuts_its_episode_and_its_reward_is_named():
    table = series(range(5), "step", episode=0).assign(action=[0, 1, None, 0, 1], reward=[1, 1, 7, 1, 1])
    table.to_csv("log.csv", index=False)
    loaded = load("log.csv")
    assert pairs(loaded.dataset) == [(0, 1), (1, 2), (3, 4)] and loaded.dataset.log.reward_share == pytest.approx(
        3 / 11
    )
    assert any("7 in all" in note for note in loaded.notes)


@pytest.mark.parametrize("most", [lambda _: 200, lambda episode: 20 + 7 * episode % 61])
def test_episodes_that_were_merely_cut_still_bootstrap(most):
    table = played("Pendulum-v1", 30, most).drop(columns="done")
    dataset = load_dataset(table)
    assert not dataset.episode_terminated.any() and len(dataset) == len(table) - 30
    assert load_dataset(table, ends="terminated").episode_terminated.all()


def test_episodes_that_end_by_falling_terminate_with_no_flag():
    table = played("CartPole-v1", 60).drop(columns="done")
    assert load_dataset(table).episode_terminated.all()
    assert not load_dataset(table, ends="truncated").episode_terminated.any()


def customers(seed, chance_to_leave, count=1500):
    """Each is followed for a random number of weeks, and may leave sooner. Mail tires them. No column says who left."""
    random, weeks = np.random.default_rng(seed), 12
    mailed, size = random.integers(0, 2, (count, weeks)), random.normal(size=(count, 1)).repeat(weeks, 1)
    fatigue = 0.3 * (mailed.cumsum(1) - mailed) + random.normal(size=mailed.shape)
    leaves = random.random(mailed.shape) < chance_to_leave(mailed, fatigue)
    seen = (leaves.cumsum(1) == leaves) & (np.arange(weeks) < random.integers(3, weeks + 4, (count, 1)))
    episode, step = seen.nonzero()
    columns = {
        "obs_0": fatigue,
        "obs_1": size,
        "action": mailed,
        "reward": mailed + size + random.normal(size=size.shape),
    }
    return pd.DataFrame({"episode": episode, "step": step, **{name: each[seen] for name, each in columns.items()}})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "chance",
    [lambda mailed, _: 0.03 + 0.12 * mailed, lambda _, fatigue: 0.03 + 0.15 * (fatigue > 1)],
    ids=["act", "obs"],
)
def test_stops_that_a_policy_can_sway_are_terminal_though_chance_hides_most_of_that(chance, seed):
    dataset = load_dataset(table := customers(seed, chance))
    assert dataset.episode_terminated.all() and len(dataset) == len(table)


@pytest.mark.parametrize("calendar", ["months by number", "a mistyped date", "two exports"])
def test_a_campaign_just_before_the_log_was_taken_ends_no_episode(calendar):
    random = np.random.default_rng(0)
    episode, month = (np.arange(24) >= random.integers(0, 23, (400, 1))).nonzero()
    mailed = random.random(len(month)) < np.where(month == 23, 0.85, 0.4)
    month += {"months by number": 0, "a mistyped date": 2 * (episode == 0) * (month == 23)}.get(
        calendar, episode % 2 * 2
    )
    step = month if calendar == "months by number" else (np.datetime64("2021-01") + month).astype("datetime64[ns]")
    columns = dict(obs=random.normal(size=len(month)), action=mailed * 1, reward=random.normal(size=len(month)))
    assert not load_dataset(pd.DataFrame(dict(episode=episode, step=step, **columns))).episode_terminated.any()


def test_new_customers_who_differ_from_old_ones_have_not_left():
    """The step is a customer's tenure, and all are still active when the log is taken."""
    random = np.random.default_rng(0)
    joined = random.integers(-40, 24, 500)
    episode, month = (np.arange(24) >= joined[:, None]).nonzero()
    step, noise = month - joined[episode], random.normal(size=(2, len(month)))
    columns = dict(obs=noise[0], action=random.integers(0, 2, len(month)), reward=3 * (step < 12) + noise[1])
    assert not load_dataset(pd.DataFrame(dict(episode=episode, step=step, **columns))).episode_terminated.any()


@pytest.mark.parametrize("seed", range(6))
def test_stops_by_chance_alone_are_cut_off(seed):
    table = customers(seed, lambda *_: 0.08)
    assert not load_dataset(table).episode_terminated.any()
    few_go_on = table[(table["step"] < 2) | (table["episode"] < 3)]
    assert not load_dataset(few_go_on).episode_terminated.any()


def test_those_whose_next_row_was_not_yet_due_have_not_left():
    table = customers(0, lambda *_: 0)
    weeks_ago = table.groupby("episode")["step"].transform("max") - table.pop("step")
    table["date"] = pd.Timestamp("2025-06-30") - pd.to_timedelta(7 * weeks_ago + table["episode"] % 7, "D")
    assert not load_dataset(table.assign(obs_1=-weeks_ago + table["obs_1"])).episode_terminated.any()


def test_a_flag_in_another_language_is_refused_with_the_spellings_that_are_read():
    with pytest.raises(OfflineError, match=r"'nein'.*A flag is 1 or 0, true or false, or yes or no"):
        load_dataset(series([0, 1, 2], "step", left=["nein", "nein", "ja"]), columns={"terminated": "left"})


def test_weather_that_all_sites_share_counts_no_steps():
    weather = np.tile(np.random.default_rng(0).normal(size=30), 10)
    table = series(np.tile(np.arange(30), 10), "step", episode=np.arange(300) // 30).assign(obs=weather)
    assert not load_dataset(table).episode_terminated.any()
    assert not load_dataset(table.assign(done=table["step"] == 29)).episode_terminated.any()


@pytest.mark.parametrize("patients", [2, 40])
def test_done_at_the_longest_length_is_a_time_limit_unless_a_feature_counts_the_steps(patients):
    table = clinic.log(patients, seed=1)
    assert read(table).episode_terminated.all()
    noisy = table.assign(health=np.random.default_rng(0).normal(size=len(table)))
    batch = read(noisy, {**COLUMNS, "obs": "health"})[:]
    assert not batch["done"].any() and batch["reward"].tolist() == table["reward"].tolist()


def test_a_payoff_at_a_truncated_end_is_learned():
    batch = read(CLINIC.rename(columns={"done": "truncated"}))[:]
    assert not batch["done"].any() and batch["reward"].tolist() == CLINIC["reward"].tolist()


def test_ids_hold_where_next_observations_differ():
    noise = np.random.default_rng(0).random(len(CLINIC)) < 0.25
    following = dict(next_day=CLINIC["day"] + 1, next_health=CLINIC["health"] + (CLINIC["action"] == "treat") + noise)
    assert read(CLINIC.assign(**following)).episode_lengths.tolist() == [8] * 40


def test_a_terminal_row_needs_no_next_observation():
    table = pd.DataFrame(dict(obs=[[0, 1], [1, 1]], next_obs=[[1, 1], None], action=0, reward=1, done=[0, 1]))
    assert pairs(load_dataset(table)) == [([0, 1], [1, 1]), ([1, 1], [1, 1])]


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("name", ["not_terminal", "not_done", "discount", "masks"])
def test_flags_that_are_zero_at_a_terminal_state(name, ids):
    table = CLINIC.assign(**{name: 1.0 - CLINIC["done"]}).drop(columns=["done", "step"] + ["patient"] * (not ids))
    assert transitions(read(table, COLUMNS if ids else FEATURES)[:]) == truth(CLINIC)


@pytest.mark.parametrize("levels", [[0, 1], [0, 0.1, 0.2]])
def test_a_shops_discount_ends_nothing(levels):
    dataset = read(CLINIC.assign(discount=np.random.default_rng(0).choice(levels, len(CLINIC))))
    assert transitions(dataset[:]) == truth(CLINIC) and dataset.log.roles["discount"] == "unused"


@pytest.mark.parametrize("name", ["timeout", "done"])
def test_flags_that_contradict_the_ids_are_refused_until_the_user_says(name):
    table = CLINIC.rename(columns={"done": "terminated"})
    table[name] = np.random.default_rng(0).random(len(table)) < 0.4
    with pytest.raises(OfflineError, match=f"Column {name} is set inside episodes.*--column unused={name}"):
        read(table)
    assert transitions(read(table, {**COLUMNS, "unused": name})[:]) == truth(CLINIC)


def test_a_mapped_flag_parts_an_id():
    table = CLINIC.assign(patient=CLINIC["patient"] // 10).drop(columns="step")
    assert transitions(read(table, {**COLUMNS, "done": "done"})[:]) == truth(CLINIC)


@pytest.mark.slow
def test_a_stream_of_daily_files_trains_resumes_and_is_evaluated():
    folder = clinic.Layout(files="by day", ends="none").write(CLINIC, "log", np.random.default_rng(0))
    flags = "--data", folder, "--column=obs=day,health", "--column=episode=patient", "--stream", "--out=run"
    succeed("train", *flags, "--policy=discrete_iql", "--steps=4")
    assert "Resuming after update 4" in succeed("train", "--resume", "--out=run", "--steps=6")
    assert succeed("evaluate", "run", "--json", "--set=offline.fqe_steps=2", "--set=offline.model_steps=2")


def test_a_flag_on_all_of_an_ids_rows_says_how_it_ended():
    assert transitions(read(CLINIC.assign(done=True))[:]) == truth(CLINIC)
    dataset = read(
        CLINIC.drop(columns="done").assign(terminated=CLINIC["patient"] % 2, truncated=1 - CLINIC["patient"] % 2)
    )
    assert dataset.episode_terminated.tolist() == [False, True] * 20 and len(dataset) == len(CLINIC)


@pytest.mark.parametrize("cell", ["", "5?"])
def test_one_bad_step_is_refused_unless_the_rows_are_in_order(cell):
    table = CLINIC.drop(columns="done").assign(step=CLINIC["step"].astype(str).mask(CLINIC.index == 5, cell))
    assert transitions(read(table)[:]) == truth(CLINIC)
    with pytest.raises(OfflineError, match="no step or time at row 314"):
        read(table[::-1])


WHEN = pd.date_range("2025-10-25 22:00", periods=6, freq="h", tz="Europe/Berlin")
NAMED_STEPS = {
    "zones by name": {"timestamp": WHEN.strftime("%Y-%m-%d %H:%M:%S %Z")},
    "a date and a time": {"date": WHEN.tz_convert("UTC").date, "time": WHEN.tz_convert("UTC").strftime("%H:%M")},
    "words": {"step": [f"step_{number}" for number in range(7, 13)]},
    "months": {"date": pd.date_range("2024-10-01", periods=6, freq="MS").strftime("%b-%y")},
    "nanoseconds": {"timestamp": 17 * 10**17 + 7 * np.arange(6)},
}


@pytest.mark.parametrize("form", NAMED_STEPS)
def test_steps_as_people_write_them(form):
    table = series(range(6), episode=0).drop(columns="when").assign(**NAMED_STEPS[form])
    assert pairs(read(table.iloc[[3, 0, 5, 1, 4, 2]], {})) == in_a_row(6)


def test_a_day_and_a_step_within_it():
    table = series([0, 0, 1, 1, 2], "day", slot=[0, 1, 0, 1, 0], episode=0)
    assert pairs(read(table.iloc[[3, 0, 4, 1, 2]], {"step": ["day", "slot"]})) == in_a_row(5)


def test_a_steps_length_orders_nothing():
    assert pairs(read(series([0.021, 0.019, 0.02, 0.023], "timestep", episode=0), {})) == in_a_row(4)


@pytest.mark.parametrize("without", [["step"], ["patient", "step"]])
def test_files_that_overlap_count_each_row_once(without):
    table = CLINIC.drop(columns=without)
    table[:160].to_csv("1.csv", index=False)
    table[123:].to_csv("2.csv", index=False)
    assert transitions(load_dataset("*.csv", columns=FEATURES if "patient" in without else COLUMNS)[:]) == truth(CLINIC)


def test_a_next_observation_that_is_missing():
    table = series(range(4), "step", episode=0, next_obs=[1, None, 3, None], truncated=[0, 0, 0, 1])
    assert pairs(read(table, {})) == in_a_row(4)


def test_doubts_about_a_layout_name_the_flag_that_settles_them():
    with pytest.warns(UserWarning, match="pass --lagged"):
        read(clinic.lagged(CLINIC).fillna({"action": "start", "reward": 0}))
    with pytest.warns(UserWarning, match="--column episode=patient"):
        read(CLINIC, FEATURES)


def test_a_literal_reading_infers_nothing():
    assert not read(CLINIC.drop(columns="done"), literal=True).episode_terminated.any()
    assert read(CLINIC.assign(health=0), {**COLUMNS, "obs": "health"}, literal=True).episode_terminated.all()
    assert len(read(CLINIC[CLINIC["step"] != 3], literal=True).episode_lengths) == 80
    assert read(CLINIC.assign(weight=2), literal=True)[:]["weight"].tolist() == [2] * len(CLINIC)


@pytest.mark.parametrize("reading", [{"bandit": True}, {}])
def test_no_reward_moves_between_rows_that_stand_alone(reading):
    table = pd.DataFrame({"obs": np.arange(200.0), "action": ["a", "b"] * 100, "reward": np.arange(1.0, 201)})
    table = table if reading else table.assign(terminated=True)
    blank = table.assign(action=table.action.mask(table.index == 7))
    with pytest.warns(UserWarning, match="1 rows have no action, first at row 7"):
        assert load_dataset(blank, **reading)[:]["reward"].tolist() == table.reward.drop(7).tolist()
    with pytest.raises(OfflineError, match="write a label there"):
        load_dataset(table.assign(action=table.action.mask(table.index % 3 == 1)), **reading)
    total = pd.concat([table, table[:1].assign(obs=np.nan, action=None, reward=table.reward.sum())])
    with pytest.warns(UserWarning, match="holds the total"):
        assert load_dataset(total, **reading)[:]["reward"].tolist() == table.reward.tolist()
