"""Verdicts on logs of episodes that would mislead a plain model of them. Each truth comes from the log's simulator."""

import json
from pathlib import Path

import clinic
import numpy as np
import pandas as pd
import pytest
from commands import succeed

from ding_ext import OfflineDataset, OfflineError, estimate_return, fit, load_dataset
from ding_ext.estimates.comparison import no_estimate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def played(policy, step, episodes, length, seed=0):
    """A table of `x`, from 0. `policy(x, state)` gives actions and its state, and `step` the next x and the reward."""
    random, x, state, memory, rows = np.random.default_rng(seed), np.zeros(episodes), None, [], []
    for time in range(length):
        action, state = policy(x, state)
        following, reward = step(x, action, memory, random)
        rows.append(dict(episode=np.arange(episodes), step=time, x=x, action=action, reward=reward, next_x=following))
        x = following
    return pd.concat(map(pd.DataFrame, rows)).sort_values(["episode", "step"], ignore_index=True)


def dataset(table):
    last = table.step == table.step.max()
    columns = dict(obs=table[["x"]], next_obs=table[["next_x"]], action=table.action, reward=table.reward)
    columns = {name: values.to_numpy() for name, values in columns.items()}
    return OfflineDataset.from_arrays(**columns, truncated=last.to_numpy(), terminated=np.zeros(len(table)))


def earned(policy, step, length):
    return played(policy, step, 4000, length, seed=1).reward.sum() / 4000


def on_batches(policy):
    return lambda obs, state: policy(obs[:, 0], state)


def delayed_valve(x, action, pending, random):
    """The valve acts five steps late, against a load that drifts. The level is to be held at 1."""
    if not pending:
        pending += [np.zeros(len(x))] * 6
    pending[0] = 0.95 * pending[0] + random.normal(0, 0.05, len(x))
    pending.append(action)
    following = x + (pending.pop(1) + pending[0] - x) / 6
    return following, -np.abs(following - 1)


def controller(gain, noise=0.0):
    random = np.random.default_rng(2)

    def act(x, state):
        integral = (0 if state is None else state) + gain * (1 - x) / 8
        return gain * (1 - x) + integral + random.normal(0, noise, len(x)), integral

    return act


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.002, 0.2])
def test_a_plant_with_a_dead_time_is_judged_rightly_or_not_trusted(noise):
    log = dataset(played(controller(0.3, noise), delayed_valve, 100, 60))
    for gain in (0.15, 0.4, 0.5):
        found = estimate_return(on_batches(controller(gain)), log, discount=1)
        assert found.trusted == (noise > 0.1), found.warnings
        if found.trusted:
            assert found.low < earned(controller(gain), delayed_valve, 60) < found.high
            assert found.improvement.verdict == ("better" if gain > 0.3 else "worse")
        else:
            assert "hardly explored" in found.warnings[0]


def test_a_policy_that_goes_beyond_the_logged_range_is_unclear_with_what_it_would_gain():
    """Speed pays, and a limit may lie anywhere above what the log has seen. Both policies take logged actions."""

    def road(x, action, _, random):
        return 0.8 * x + action + random.normal(0, 0.02, len(x)), np.tanh(x / 3)

    random = np.random.default_rng(1)
    log = dataset(played(lambda x, _: (random.uniform(-1, 1, len(x)), None), road, 100, 30))
    within, beyond = (estimate_return(lambda obs, a=a: np.full(len(obs), a), log).improvement for a in (0.3, 0.9))
    assert (within.verdict, beyond.verdict) == ("better", "unclear")
    assert within.at_risk == 0 and beyond.at_risk > beyond.high
    assert "obs[0] in 8" in beyond.advice[0] and "If nothing changes out there, it gains +" in beyond.advice[0]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_the_best_policy_is_not_called_worse_from_a_few_episodes(seed):
    log = load_dataset(clinic.log(60, seed), columns=clinic.COLUMNS)
    found = estimate_return(lambda rows: np.where(rows.day < clinic.DAYS - 1, "treat", "wait"), log, discount=1)
    assert found.improvement.verdict != "worse" and (not found.trusted or found.low < clinic.BEST < found.high)


def test_a_poor_fit_of_rare_states_is_not_taken_for_a_delayed_effect():
    log = load_dataset(clinic.log(), columns=clinic.COLUMNS)
    found = estimate_return(lambda rows: np.where(rows.day < 5, "treat", "wait"), log, discount=1)
    assert found.improvement.verdict == "better" and found.low < 20 < found.high


def test_departures_from_a_logger_that_never_explores_earn_nothing():
    def noise(x, action, _, random):
        return random.normal(size=len(x)), 1 + x

    log = dataset(played(lambda x, _: (1 * (x > 0), None), noise, 400, 10))
    found = estimate_return(lambda obs: np.ones(len(obs), int), log).improvement
    assert found.verdict == "unclear" and "never takes" in found.advice[0]


def visits(count, chance_of_b, base, seed=0):
    """Episodes of three steps. Action b earns 0.1 less than a, over a base rate. Both may change with the time."""
    random, time = np.random.default_rng(seed), np.linspace(0, 1, count).repeat(3)
    takes_b = random.random(3 * count) < chance_of_b(time)
    table = dict(visit=np.arange(3 * count) // 3, page=np.arange(3 * count) % 3, action=np.where(takes_b, "b", "a"))
    stamps = pd.Timestamp("2025-01-01") + pd.to_timedelta(3600 * table["visit"] + 60 * table["page"], "s")
    reward = base(time) - 0.1 * takes_b + random.normal(0, 0.1, 3 * count)
    return pd.DataFrame(table).assign(time=stamps, reward=reward, done=table["page"] == 2)


def always(label):
    return lambda rows: np.full(len(rows), label)


@pytest.mark.slow
def test_a_roll_out_is_not_credited_with_a_rise_in_the_base_rate():
    table = visits(1500, lambda time: 0.1 + 0.8 * time, lambda time: 1 + time)
    log = load_dataset(table, columns=dict(episode="visit", step="time", obs=["page"]))
    found = estimate_return(always("b"), log, discount=1).improvement
    assert found.verdict == "worse" and found.low < -0.15 < found.high


@pytest.mark.slow
def test_episodes_count_by_their_weights():
    """Nine in ten of the visits that earned little are dropped, and the others weigh ten."""
    table = visits(4000, lambda time: 0.5, lambda time: 1).drop(columns="time")
    is_poor = table.groupby("visit").reward.transform("sum") < 2.85
    table = table.assign(kept=np.where(is_poor, 10, 1))[~is_poor | (table.visit % 10 == 0)]
    log = load_dataset(table, columns=dict(episode="visit", obs=["page"], weight="kept"))
    found = estimate_return(always("b"), log, discount=1)
    assert found.improvement.logged == pytest.approx(2.85, abs=0.02) and found.value == pytest.approx(2.7, abs=0.04)


def stays(episodes, length, seed=0):
    random, day = np.random.default_rng(seed), np.tile(np.arange(length), episodes)
    table = pd.DataFrame(dict(episode=np.arange(episodes).repeat(length), day=day, done=day == length - 1))
    return table.assign(noise=random.normal(0, 0.1, len(day)), coin=random.random(len(day))), random


@pytest.mark.slow
@pytest.mark.parametrize("length", [10, 20, 40])
def test_a_payoff_long_after_its_action_is_credited_or_not_trusted(length):
    """Action a pays 0.1 at once, and b on the first day pays 5 on the last."""
    table = stays(150, length)[0]
    takes_b = table.coin < 0.5
    reward = table.noise + 0.1 * ~takes_b + 5 * table.done * takes_b.groupby(table.episode).transform("first")
    log = load_dataset(table.assign(action=np.where(takes_b, "b", "a"), reward=reward), columns=dict(obs=["day"]))
    found = estimate_return(lambda day: np.where(day == 0, "b", "a"), log, discount=1, against="a").improvement
    assert found.trusted == (length < 32), found.warnings
    assert found.low < 4.9 < found.high if found.trusted else "running total" in found.advice[0]
    assert found.trusted or 4.5 < found.at_risk < 15  # a choice allows for all of the payoff


def test_propensities_that_show_a_hidden_cause_are_heeded():
    """Action b loses 0.2 a step, and is mostly taken when something unlogged adds 2."""
    table, random = stays(400, 8)
    is_good = random.random(len(table)) < 0.5
    takes_b = table.coin < np.where(is_good, 0.8, 0.2)
    logged = dict(action=np.where(takes_b, "b", "a"), action_prob=np.where(takes_b == is_good, 0.8, 0.2))
    log = load_dataset(table.assign(**logged, reward=2 * is_good - 0.2 * takes_b), columns=dict(obs=["day"]))
    found = estimate_return(always("b"), log).improvement
    assert found.verdict == "unclear" and "something that is not logged" in found.advice[0]


def test_a_policy_that_outlives_the_logs_episodes_is_not_judged_by_their_length():
    """Keeping pays 1 and goes on; selling pays 12 and ends."""
    random = np.random.default_rng(0)
    sells = np.append(random.random(799) < 0.5, True)
    table = dict(obs=random.normal(size=800), action=np.where(sells, "sell", "keep"), reward=1 + 11 * sells, done=sells)
    log = load_dataset(pd.DataFrame(table))
    found = estimate_return(always("keep"), log, discount=1).improvement
    assert found.verdict != "worse" and (found.value > 0 or "--horizon" in found.advice[-1])
    assert estimate_return(always("keep"), log, discount=1, horizon=50).value == pytest.approx(50, rel=0.15)


def customers(worth, tiring, seed):
    """100 customers for up to 20 weeks, with no end flag. Mail earns 1, and adds `tiring` to the chance of leaving."""
    random = np.random.default_rng(seed)
    mailed, x = random.integers(0, 2, (100, 20)), random.normal(size=(100, 20))
    leaves = random.random(mailed.shape) < 0.06 + tiring * (mailed - 0.5)
    seen, reward = leaves.cumsum(1) == leaves, worth + mailed + 0.3 * x + 0.5 * random.normal(size=x.shape)
    episode, step = seen.nonzero()
    return pd.DataFrame(dict(episode=episode, step=step, obs=x[seen], action=mailed[seen], reward=reward[seen]))


def test_a_verdict_does_not_rest_on_a_guess_at_how_episodes_end():
    weeks = 0.99 ** np.arange(20)
    assert 7 * weeks @ 0.915 ** np.arange(20) < 6.5 * weeks @ 0.94 ** np.arange(20)  # mailing all loses
    customers(6, 0.05, seed=2).to_csv("log.csv", index=False)
    succeed("convert", "log.csv", "converted")
    stored = load_dataset("converted")
    assert not stored.episode_terminated.any()
    for log in (load_dataset("log.csv"), OfflineDataset.join([stored])):
        found = estimate_return(always(1), log).improvement
        assert found.verdict == "unclear" and found.low > 0 and "--ends" in found.advice[-1]
    assert estimate_return(always(1), load_dataset("log.csv", ends="truncated")).improvement.verdict == "better"
    assert estimate_return(always(1), load_dataset(customers(0, 0, seed=0))).improvement.verdict == "better"


def until(seen, action, reward, **more):
    episode, step = seen.nonzero()
    columns = dict(obs=np.random.default_rng(1).normal(size=seen.shape), action=action, reward=reward, **more)
    return pd.DataFrame(dict(episode=episode, step=step, **{name: each[seen] for name, each in columns.items()}))


def test_the_logs_return_counts_each_step_once_where_most_episodes_are_cut_off_early():
    action = (random := np.random.default_rng(0)).integers(0, 2, (300, 24))
    table = until(np.arange(24) < random.integers(2, 25, (300, 1)), action, 10.0 + action)
    found = estimate_return(always(1), load_dataset(table, ends="truncated"), horizon=24, discount=1).improvement
    assert found.logged == pytest.approx(24 * 10.5, rel=0.01) and 0 < found.low < 12 < found.high


def test_machines_that_fail_only_when_old_are_not_taken_to_fail_when_new():
    """Running hard earns 1.5 more, and from day 50 on it breaks a machine far sooner."""
    random, days = np.random.default_rng(0), np.arange(100)
    hard = random.integers(0, 2, (80, 100))
    fails = random.random(hard.shape) < (days >= 50) * (0.002 + 0.1 * hard)
    log = load_dataset(until(fails.cumsum(1) == fails, hard, 10 + 1.5 * hard, terminated=fails))
    hard_truth, logs_truth = (
        (10 + 1.5 * share) * 0.98**days @ (0.998 - 0.1 * share) ** (days - 50).clip(0) for share in (1, 0.5)
    )
    found = estimate_return(always(1), log, horizon=100, discount=0.98)
    assert found.value == pytest.approx(hard_truth, rel=0.05)
    assert found.improvement.low < hard_truth - logs_truth < found.improvement.high


@pytest.mark.parametrize("dates", [False, True])
def test_a_campaign_that_raises_sales_and_offers_is_not_credited_to_the_offers(dates):
    random = np.random.default_rng(0)
    week = random.integers(0, 52, (600, 1)) + np.arange(10)
    is_special = np.isin(week, [7, 8, 20, 33, 34, 47])
    offer = 1 * (random.random(week.shape) < np.where(is_special, 0.85, 0.25))
    table = until(week < 52, offer, 4 * is_special - 0.3 * offer + random.normal(size=week.shape), week=week)
    table["step"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * table.week, "D") if dates else table.week
    table.drop(columns="week").to_csv("log.csv", index=False)
    succeed("convert", "log.csv", "converted")
    found = estimate_return(always(1), load_dataset("converted"), discount=1).improvement
    assert found.trusted and found.low < -0.3 * 10 * (1 - offer.mean()) < found.high < 0


def test_the_horizon_reaches_a_late_cost_that_the_log_shows_and_no_age_that_it_lacks():
    """Most loans are still open. Lending earns 1 a month, and loses 25 in the twelfth."""
    random, is_last = np.random.default_rng(0), np.tile(np.arange(12) == 11, (800, 1))
    lent, seen = random.integers(0, 2, is_last.shape), np.arange(12) < random.geometric(0.15, (800, 1))
    table = until(seen, lent, lent * np.where(is_last, -25.0, 1), terminated=is_last)
    found = estimate_return(always(1), load_dataset(table), discount=1).improvement
    assert found.objective.horizon == 12 and found.verdict != "better" and found.low < (11 - 25) / 2 < found.high
    fading = until(np.ones_like(seen), lent, lent * (2 - 0.2 * np.arange(12)))
    found = estimate_return(always(1), load_dataset(fading), horizon=36).improvement
    assert found.verdict == "unclear" and "none in the log is over 12 steps" in found.advice[-1]


def test_a_function_gets_a_tables_numbers_as_written_and_may_answer_in_any_order():
    random = np.random.default_rng(0)
    table = pd.DataFrame(dict(dose=random.choice([0.1, 0.2, 0.3], 600), age=random.integers(9, size=600)))
    table["action"] = random.choice(["control", "Promo"], 600)
    table["reward"] = 1.0 * ((table.action == "Promo") == table.dose.isin([0.2, 0.3]))
    log = load_dataset(table, columns=dict(obs=["dose", "age"]), bandit=True)

    def rule(rows):
        return rows.sort_values("age").dose.isin([0.2, 0.3]).map({True: "Promo", False: "control"})

    assert estimate_return(rule, log).value == pytest.approx(1, abs=0.01)
    with pytest.raises(OfflineError, match="sorted in two ways"):
        estimate_return(lambda rows: np.tile([1.0, 0.0], (len(rows), 1)), log)
    with pytest.raises(OfflineError, match=r"given as a DataFrame of dose, age: KeyError"):
        estimate_return(lambda rows: rows["Dose"], log)


@pytest.fixture(scope="module")
def pages():
    table = visits(600, lambda time: 0.5, lambda time: 1).drop(columns="time")
    return load_dataset(table, columns=dict(episode="visit", obs=["page"]))


@pytest.mark.xdist_group("pages")
def test_two_policies_are_compared_in_pairs(pages):
    """One differs from the other on a tenth of its steps. Their own intervals overlap, and the difference is clear."""
    mostly_a = lambda rows: np.tile([0.9, 0.1], (len(rows), 1))  # noqa: E731
    by_name = lambda rows: pd.DataFrame({"b": np.full(len(rows), 0.1), "a": 0.9})  # noqa: E731
    own, other = (estimate_return(each, pages, discount=1) for each in (always("a"), mostly_a))
    assert own.low < other.high and estimate_return(by_name, pages, discount=1).value == other.value
    for policy, against, gain in ((always("a"), mostly_a, 0.03), (mostly_a, "a", -0.03), (always("a"), "b", 0.3)):
        found = estimate_return(policy, pages, discount=1, against=against).improvement
        assert found.low < gain < found.high and found.verdict == ("better" if gain > 0 else "worse")
    assert estimate_return(always("a"), pages, against="a").improvement.verdict == "unclear"


@pytest.mark.xdist_group("pages")
def test_a_policy_may_keep_a_state_of_its_own(pages):
    class FirstOnly:
        def reset(self):
            self.steps = 0

        def __call__(self, rows):
            self.steps += 1
            return np.full(len(rows), "b" if self.steps == 1 else "a")

    def with_state(rows, state):
        return np.full(len(rows), "b" if state is None else "a"), "begun"

    values = [estimate_return(each, pages, discount=1).value for each in (FirstOnly(), with_state)]
    assert values == pytest.approx([2.9, 2.9], abs=0.03)


@pytest.mark.xdist_group("pages")
@pytest.mark.parametrize(
    ("policy", "against", "message"),
    [
        (always("a"), "c", "no action 'c'. It has: a, b"),
        (lambda rows: np.ones((len(rows), 2)), None, "add up to 1"),
        (lambda rows: pd.DataFrame({"a": np.full(len(rows), 0.5), "c": 0.5}), None, "a chance to 'c'"),
        (lambda rows, state: np.full(len(rows), "a"), None, r"\(actions, state\)"),
    ],
)
def test_mistakes_are_named(pages, policy, against, message):
    with pytest.raises(OfflineError, match=message):
        estimate_return(policy, pages, against=against)


def noise_table(episodes, seed):
    """Actions change nothing, and twelve features let a policy learn the noise by heart."""
    random, rows = np.random.default_rng(seed), 2 * episodes
    table = pd.DataFrame(random.normal(size=(rows, 12)), columns=[f"obs_{place}" for place in range(12)])
    more = dict(action=random.integers(2, size=rows), reward=random.normal(1, 1, rows), done=np.arange(rows) % 2)
    return table.assign(**more)


@pytest.mark.slow
def test_the_episodes_that_trained_a_policy_are_left_out():
    old, new = noise_table(500, 0), noise_table(300, 1)
    policy = fit(old, "discrete_iql", steps=1500, held_out=0)
    on_old = estimate_return(policy, load_dataset(old)).improvement
    assert on_old.verdict == "unclear" and "trained on every episode" in on_old.advice[0]
    found = estimate_return(policy, load_dataset(pd.concat([new, old]))).improvement
    assert (found.episodes, found.left_out, found.verdict) == (300, 500, "unclear") and found.low < 0 < found.high


@pytest.mark.slow
def test_the_command_compares_with_a_run_an_action_or_a_function_and_says_what_it_assumes(capsys):
    visits(800, lambda time: 0.5, lambda time: 1).drop(columns="time").to_csv("log.csv", index=False)
    Path("rules.py").write_text("def b_first(rows):\n    return ['b' if page == 0 else 'a' for page in rows]\n")
    flags = "--data=log.csv", "--column=episode=visit", "--column=obs=page", "--steps=300"
    succeed("train", *flags, "--policy=discrete_iql", "--out=new")
    succeed("train", *flags, "--policy=discrete_iql", "--out=same", "--seed=1", "--set=offline.split_seed=0")
    for against, gain in (("b", 0.3), ("rules:b_first", 0.1), ("same:final", 0)):
        found = succeed("evaluate", "new", "--json", "--discount=1", f"--against={against}")["improvement"]
        assert found["low"] <= gain <= found["high"] and found["verdict"] == ("better" if gain else "unclear")
        assert found["baseline"] == pytest.approx(3 - gain, abs=0.04) and against in found["against"]
    found = succeed("evaluate", "new", "--json")
    assert found["estimate"]["episodes"] == 80 and found["improvement"]["hidden_bias"]["overturns"] > 1.1
    said = found["improvement"]["assumes"]
    assert "used only the log's own columns" in said and "would overturn it" in said
    assert said in " ".join(succeed("evaluate", "new").split())
    succeed("report", "new")
    assert json.dumps(said)[1:-1].replace("'", "&#39;") in Path("new/report.html").read_text()


def test_the_piece_after_a_missing_step_is_no_episodes_start(tmp_path):
    """Six days, on each of which b earns 2 and a earns 1. A tenth of the decisions were not logged."""
    table = stays(500, 6)[0]
    is_lost = (np.random.default_rng(1).random(len(table)) < 0.1) & table.day.between(1, 4)
    action = pd.Series(np.where(table.coin < 0.5, "b", "a")).mask(is_lost)
    table = table.assign(action=action, reward=table.noise + 1 + (table.coin < 0.5))
    table.to_csv(tmp_path / "log.csv", index=False)
    succeed("convert", tmp_path / "log.csv", tmp_path / "converted", "--column=obs=day")
    found = estimate_return(always("b"), load_dataset(tmp_path / "converted"), discount=1)
    assert found.improvement.logged == pytest.approx(9, abs=0.15) and found.value == pytest.approx(12, abs=0.3)
    unjudged = no_estimate(load_dataset(tmp_path / "converted"), found.improvement.objective, "")
    assert unjudged.logged == pytest.approx(9, abs=0.15)


def test_a_rival_may_read_fewer_features():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"size": random.normal(size=4000), "town": random.choice(["x", "y"], 4000)})
    table["action"] = random.choice(["a", "b"], 4000)
    table["reward"] = (table.action == "b") * np.where(table.town == "x", 1.0, -0.5)
    quick = dict(policy="discrete_linear", bandit=True, steps=200)
    new, old = (fit(table, **quick, columns={"obs": names}) for names in (["town", "size"], ["size"]))
    log = load_dataset(table, bandit=True, columns={"obs": ["town", "size"]})
    assert estimate_return(new, log, against=old).improvement.value == pytest.approx(0.25, abs=0.06)
