"""What is learned from a served log is what the clients saw."""

import json
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import samples
import shops
from commands import refuse, succeed
from served import Server, query, read

from ding_ext import load_policy
from ding_ext.errors import DataError
from ding_ext.run.policy_id import policy_id

ROW = {"segment": "new", "basket": 30}
QUICK = "--steps=2", "--set=offline.accelerate=false"

FEW = "--set=offline.fqe_steps=2"
SHOP_COLUMNS = {"obs": ["segment", "basket"], "action": "offer", "reward": "profit"}


def trip(name, days_left, **more):
    row = {"route": "capital", "days_left": days_left, "seats_left": 9, "rival_fare": 30, "on_sale": "peak|standard"}
    return {**row, "trip": name, **more}


def labels_of(dataset):
    return np.array(dataset.log.spec.action.choices)[dataset[:]["action"]].tolist()


def test_outcomes_come_late_twice_out_of_order_or_never(shop_run):
    rows = shops.visitors(np.random.default_rng(0), 40)
    with Server(shop_run, "--explore=0.5") as server:
        answers = server.decide(rows.to_dict("records"))
        with pytest.raises(DataError, match="None of its 40 decisions has an outcome"):
            read("served")
        outcomes = [{"id": each["id"], "reward": number + 1} for number, each in enumerate(answers)][:30]
        server.report(outcomes[:9:-1])
    with Server(shop_run) as server:
        assert server.report(outcomes[:15]) == ["accepted"] * 10 + ["duplicate"] * 5
        assert server.report([{"id": answers[place]["id"], "refund": 1} for place in (0, 39)]) == [
            "accepted",
            "refused",
        ]
        dataset, notes = read("served")
        assert "10 of 40 decisions" in succeed("inspect", "served") and "--missing-reward 0" in notes
    found = dataset[:]
    assert found["reward"].tolist() == list(range(1, 31)) and found["done"].all()
    assert labels_of(dataset) == [each["action"] for each in answers[:30]]
    np.testing.assert_allclose(found["action_logp"].exp(), [each["propensity"] for each in answers[:30]], rtol=1e-6)
    np.testing.assert_allclose(found["obs"], np.c_[rows.segment == "regular", rows.basket][:30], rtol=1e-6)
    assert set(found["policy_id"].tolist()) == {int(policy_id(load_policy(shop_run).actor), 16)}
    assert dataset.log.times.tolist() == [time for (time,) in query("served", "SELECT time FROM decisions LIMIT 30")]
    assert read("served", missing_reward=0)[0][:]["reward"].tolist() == [*range(1, 31), *[0] * 10]
    assert succeed("inspect", "served", "--missing-reward=-1", "--json")["return_mean"] == pytest.approx(
        (465 - 10) / 40
    )
    assert "is for a served log" in refuse(
        "inspect", shop_run.parent / "log.parquet", *shops.SHOP, "--missing-reward=0"
    )


def test_no_spelling_of_a_row_makes_the_log_unreadable_and_equal_rows_are_no_copies(shop_run):
    spelled = [
        {"Segment": "NEW ", "BASKET": "30"},
        {"segment": "new", "basket": True},
        {"Segment": "staff", "basket": None},
    ]
    spelled += [{"segment": 7, "basket": 10**30, "reward": "x", "action": {}}, {**ROW, "basket": float("nan")}]
    with Server(shop_run) as server:
        answers = server.decide([*spelled, *({**ROW, "segment": f"junk {each}"} for each in range(1100))])
        server.report([{"id": each["id"], "reward": 1} for each in answers])
    dataset, notes = read("served")
    segments, baskets = dataset[:5]["obs"].T
    assert [dataset.log.spec.features[0].categories[int(each)] for each in segments] == [
        "new",
        "new",
        "staff",
        "7",
        "new",
    ]
    np.testing.assert_allclose(baskets, [30, 1, np.nan, 1e30, np.nan], rtol=1e-6)
    assert len(dataset) == 1105 and "over 1,000 texts" in notes
    with Server(shop_run, log="again") as server:
        answers = server.decide([{**ROW, "basket": 20 + each % 20, "city": "ab"[each % 2]} for each in range(40)])
        server.report([{"id": each["id"], "reward": 1} for each in answers])
    assert len(read("again")[0]) == 40
    assert read("again", columns={"obs": ["basket", "city"]})[0][:]["obs"][:, 1].tolist() == [0, 1] * 20


def test_episodes_follow_their_names_their_ends_and_their_missing_outcomes(fares_run):
    rows = [trip("a", 9), trip(7, 19), trip("a", 8), trip("7", 18), trip(7.0, 17), trip("a", 7), trip(7, 16)]
    rows += [trip("a", 5, on_sale=["premium"]), trip("b", 3), trip("b", 2), trip(None, 1)]
    with Server(fares_run, "--explore=1") as server:
        ids = [each["id"] for each in server.decide(rows)]
        outcomes = [{"id": each, "reward": row["days_left"]} for each, row in zip(ids, rows, strict=True)]
        server.report([each for each in outcomes[::-1] if each["reward"] != 17])
        server.report([{"id": ids[5], "terminated": True}, {"id": ids[6], "terminated": 1, "truncated": False}])
        server.report([{"id": ids[7], "truncated": True, "next_obs": trip("a", 4, on_sale="peak")}])
    dataset, notes = read("served")
    found, choices = dataset[:], np.array(dataset.log.spec.action.choices)
    following = np.where(found["done"], 0, found["next_obs"][:, 1]).tolist()
    steps = [(9, 8), (8, 7), (7, 0), (19, 18), (18, 17), (16, 0), (5, 4), (3, 2)]
    assert list(zip(found["obs"][:, 1].tolist(), following, strict=True)) == steps
    assert found["reward"].tolist() == [now for now, _ in steps] and labels_of(dataset)[6] == "premium"
    assert [choices[found[name][6].bool()].tolist() for name in ("action_mask", "next_action_mask")] == [
        ["premium"],
        ["peak"],
    ]
    assert (
        "1 of 11 decisions" in notes
        and "cuts episodes in 1 places" in notes
        and "1 decisions in served name no" in notes
    )
    assert "of the logged reward reaches no transition" in notes and dataset.log.offsets.tolist() == [0, 0, 3, 0, 0, 0]
    assert read("served", missing_reward=0)[0].episode_lengths.tolist() == [3, 4, 1, 1, 0]


@pytest.mark.slow
def test_a_run_keeps_to_the_log_as_it_stood(shop_run):
    def visit(count):
        answers = server.decide(shops.visitors(random, count).to_dict("records"))
        return [{"id": each["id"], "reward": random.normal()} for each in answers]

    random = np.random.default_rng(0)
    with Server(shop_run, "--explore=0.5") as server:
        outcomes = visit(150)
        server.report(outcomes[::2] + outcomes[1:50:2])
        succeed("train", "--data=served", "--policy=discrete_linear", "--out=second", *QUICK)
        server.report(outcomes + visit(50))
        succeed("train", "--data=served", "--out=second", "--resume", "--steps=4")
        then, now = (
            succeed("evaluate", "second", *data, "--json", FEW)["estimate"] for data in ([], ["--data=served"])
        )
        assert [each["episodes"] + each["episodes_left_out"] for each in (then, now)] == [100, 200]
        assert "180 transitions" in succeed("train", "second/config.yaml", "--data=served", "--out=third", *QUICK)
    assert len(read("served", shop_run.parent / "log.parquet", bandit=True, columns=SHOP_COLUMNS)[0]) == 1200


def test_a_baseline_keeps_its_share_of_episodes_across_a_restart(fares_run, trained):
    table = pd.read_parquet(fares_run.parent / "log.parquet").assign(fare="peak").head(100)
    table = pd.concat(
        [table, table.head(4).assign(fare=["saver", "standard", "premium", "peak"], trip=999, days_left=9)]
    )
    columns = "action=fare", "reward=revenue", "obs=route,days_left"
    baseline = trained(
        table[["route", "days_left", "fare", "revenue"]],
        *(f"--column={each}" for each in columns),
        "--bandit",
        "--policy=bc",
    )
    arms = []
    for days_left in (9, 8):
        with Server(fares_run, "--baseline", baseline, "--share=0.25", "--explore=0.2") as server:
            answers = server.decide(
                [trip(each, days_left, on_sale="peak|standard|saver|premium") for each in range(400)]
            )
            arms.append([each["policy"] for each in answers])
    own = np.array(arms[0]) == policy_id(load_policy(fares_run).actor)
    assert arms[0] == arms[1] and 0.18 < own.mean() < 0.32
    # The product of an episode's propensities is its probability under the mixture.
    logged = query("served", "SELECT features, action, propensity FROM decisions")
    rows, taken = ([json.loads(each[place]) for each in logged] for place in (0, 1))
    chances = [
        np.where(load_policy(run).predict(rows) == taken, 0.85, 0.05).reshape(2, 400).prod(0)
        for run in (fares_run, baseline)
    ]
    np.testing.assert_allclose(
        np.reshape([each[2] for each in logged], (2, 400)).prod(0), np.dot([0.25, 0.75], chances)
    )


def test_mixed_actions_costs_times_and_limits_go_round(trained):
    random, count = np.random.default_rng(0), 200
    table = pd.DataFrame(
        {"at": pd.date_range("2025-01-01", periods=count, freq="5h"), "cold": random.random(count) < 0.5}
    )
    table = table.assign(
        fuel=random.choice(["gas", "oil"], count), power=random.uniform(0, 9, count), can_gas=1, can_oil=1
    )
    table = table.assign(bill=random.uniform(0, 5, count), smoke=random.random(count))
    columns = "obs=at,cold", "action=fuel,power", "cost=bill", "action_mask=can_gas,can_oil"
    run = trained(table, *(f"--column={each}" for each in columns), "--bandit", "--limit=smoke=0.4", "--policy=bc")
    rows = [
        {"at": f"2025-03-{day + 1:02}T09:00+02:00", "cold": day % 2, "can_gas": day > 4, "can_oil": 1}
        for day in range(30)
    ]
    with Server(run, "--explore=0.5", "--seed=0") as server:
        answers = server.decide(rows)
        server.report(
            [{"id": each["id"], ("bill", "cost", "reward")[day % 3]: day} for day, each in enumerate(answers)]
        )
        server.report([{"id": each["id"], "smoke": day / 10} for day, each in enumerate(answers[:-2])])
        example = server.get("/openapi.json")[1]["paths"]["/decide"]["post"]["requestBody"]["content"][
            "application/json"
        ]
        assert server.decide(**example["example"])[0]["action"].keys() == {"fuel", "power"}
    dataset, notes = read("served")
    found, spec = dataset[:], dataset.log.spec
    assert "3 of 31 decisions in served lack an outcome with reward and smoke" in notes
    assert (
        spec.objective.cost
        and spec.objective.bounds == {"smoke": 0.4}
        and [each.kind for each in spec.features] == ["time", "flag"]
    )
    assert found["reward"].tolist() == [day if day % 3 == 2 else -day for day in range(28)]
    np.testing.assert_allclose(found["limited"][:, 0], np.arange(28) / 10, rtol=1e-6)
    assert found["obs"][0, 0] == pd.Timestamp("2025-03-01 09:00").timestamp()
    taken = pd.DataFrame([each["action"] for each in answers[:28]])
    np.testing.assert_allclose(found["action"], np.c_[taken.fuel == "oil", taken.power], rtol=1e-6)
    assert found["action_mask"].tolist() == [[day > 4, True] for day in range(28)] and found["action"][:5, 0].all()
    succeed("train", "--data=served", "--policy=bc", "--out=second", *QUICK)
    assert set(load_policy("second").predict(rows[:5]).fuel) == {"oil"}


def test_flags_keep_their_actions_though_the_log_takes_only_one(trained):
    random = np.random.default_rng(0)
    flags = random.permuted(np.tile([0, 1, 1], (200, 1)), axis=1)
    taken = np.array(["low", "high", "off"])[(flags * random.random((200, 3))).argmax(1)]
    run = trained(
        pd.DataFrame({"obs": random.random(200), "action": taken, "reward": 1.0, "action_mask": list(flags)}),
        "--bandit",
        "--policy=bc",
    )
    with Server(run) as server:
        answers = server.decide([{"obs": 0.5, "action_mask": [0, 0, 1]}, {"obs": 0.5, "action_mask": ["low"]}])
        server.report([{"id": each["id"], "reward": 1} for each in answers])
    dataset = read("served")[0]
    assert labels_of(dataset) == ["off", "low"] and dataset.log.spec.mask.order == (0, 2)
    assert dataset[:]["action_mask"].tolist() == [[False, True], [True, False]]


def test_a_history_is_brought_or_taken_from_the_log(trained):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"batch": np.arange(200) // 10, "heat": random.normal(size=200), "gas": random.normal(size=200)}
    )
    columns = "obs=heat", "action=gas", "episode=batch"
    run = trained(table.assign(reward=1.0), *(f"--column={each}" for each in columns), "--history=2", "--policy=bc")
    policy, rows, earlier = load_policy(run), [{"batch": "x", "heat": heat} for heat in (0.1, -0.7, 0.9, 0.4)], []
    for row in rows:
        earlier.append({**row, "gas": float(np.ravel(policy.predict([row], history=earlier))[0])})
    fresh = float(np.ravel(policy.predict(rows[3:]))[0])
    assert abs(fresh - earlier[3]["gas"]) > 1e-4

    def gas(given, **more):
        return [each["action"] for each in server.decide(given, **more)]

    with Server(run) as server:
        assert gas(rows[:3]) == pytest.approx([each["gas"] for each in earlier[:3]], abs=1e-5)
    with Server(run) as server:
        (last,) = server.decide(rows[3:])
        brought = [{"heat": 0.4, "history": earlier[:3]}, {"heat": 0.4, "history": []}]
        assert [last["action"], *gas(brought)] == pytest.approx([earlier[3]["gas"]] * 2 + [fresh], abs=1e-5)
        assert "error" in server.decide([{"heat": 0.4, "history": [{"heat": "x"}]}, {"heat": 0}])[0]
        server.report([{"id": last["id"], "terminated": True}])
        assert gas(rows[3:]) + gas(rows[3:], history=earlier[:3]) == pytest.approx([fresh, earlier[3]["gas"]], abs=1e-5)
        assert "100 steps of one episode" in server.decide(rows[:1] * 101)[-1]["error"]
    assert "action_logp" not in read("served", missing_reward=0)[0][:]  # a number that is not explored has no density


def test_a_policy_of_arrays_is_served_too(shop_run):
    samples.write_d4rl("log.hdf5", steps := samples.steps())
    succeed("train", "--data=log.hdf5", "--policy=bc", "--out=first", *QUICK)
    obs = np.asarray(steps["obs"][:6], np.float32)
    with Server("first", "--explore=0.1") as server:
        answers = server.decide([{"obs": each, "episode": 1} for each in obs.tolist()])
        server.report([{"id": each["id"], "reward": 1} for each in answers])
    found = read("served")[0][:]
    assert (found["obs"].tolist(), found["next_obs"].tolist()) == (obs[:-1].tolist(), obs[1:].tolist())
    np.testing.assert_allclose(found["action"], [each["action"] for each in answers[:-1]], rtol=1e-6)
    with pytest.raises(RuntimeError, match="logs a policy with another action"):
        Server(shop_run)


@pytest.mark.parametrize(
    "change, cause",
    [
        ("PRAGMA user_version = 2", "has served log format 2"),
        ("PRAGMA application_id = 0", "not written by ding-ext serve"),
        ("CREATE VIEW mine AS SELECT 1", "has a view"),
        ("UPDATE decisions SET features = '{'", "damaged"),
    ],
)
def test_a_newer_or_damaged_log_is_refused(change, cause):
    shutil.copytree(Path(__file__).parents[1] / "formats/served-1/served", "served")
    sqlite3.connect("served/served.sqlite", isolation_level=None).execute(change).connection.close()
    assert cause in refuse("inspect", "served")


def test_a_seed_gives_new_draws_after_a_restart(shop_run):
    draws = []
    for log in ("first", "first", "second"):
        with Server(shop_run, "--explore=1", "--seed=0", log=log) as server:
            draws.append([each["action"] for each in server.decide([ROW] * 50)])
    assert draws[0] == draws[2] != draws[1]
