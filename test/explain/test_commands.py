"""explain, the report's tree and inspect --against, on a shop whose rewards are known."""

import html
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import samples
import shops
from commands import call, refuse, succeed
from served import Server

from ding_ext import load_policy
from ding_ext.run.policy_id import policy_id

pytestmark = [pytest.mark.xdist_group("explain"), pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")]
OFFERS, HOSTILE = np.array(["coupon", "none"]), "<b>south"
READING = ("--bandit", "--column", "obs=spend,region,noise", "--column", "action=offer", "--column", "cost=loss")


def mean_loss(rows, offers):
    """A coupon pays for those who spend over 50, and for all in the south."""
    saving = 0.04 * (rows.spend - 50) + 3 * (rows.region == HOSTILE)
    return np.asarray(10 - saving * (offers == "coupon"))


def shop(rows, seed, policy=None, explore=1.0, dearer=0.0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"spend": random.uniform(0, 100, rows).round(2), "noise": random.normal(size=rows).round(3)})
    table["region"] = random.choice(["north", HOSTILE], rows, p=[0.7, 0.3])
    greedy = OFFERS[np.zeros(rows, int)] if policy is None else policy.predict(table)
    offers = np.where(random.random(rows) < explore, random.choice(OFFERS, rows), greedy)
    loss = mean_loss(table, offers) + dearer + random.normal(0, 0.3, rows)
    chance = explore / 2 + (1 - explore) * (offers == greedy)
    return table.assign(offer=offers, loss=loss.round(3), action_prob=chance, sent=1.0 * (offers == "coupon"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("shop")
    shop(3000, 0).to_csv(home / "log.csv", index=False)
    flags = ("--policy", "discrete_linear", "--steps", 200, "--limit", "sent=0.9", "--out", home / "run")
    succeed("train", "--data", home / "log.csv", *READING, *flags)
    return home


def test_a_row_is_explained_in_the_logs_names_and_units(home):
    rows = pd.DataFrame({"region": ["north", HOSTILE, "north", "north"], "spend": [10, 30, 9000, "?!"], "noise": 0})
    rows.to_csv("rows.csv", index=False)
    low, south, huge, bad = succeed("explain", home / "run", "rows.csv", "--json")["rows"]
    assert [low["action"], south["action"]] == ["none", "coupon"] and "spend" in bad["error"]
    assert {each["action"]: each["value"] for each in low["values"]} == pytest.approx(
        {"coupon": 11.6, "none": 10}, abs=0.2
    )
    first = low["reasons"][0]["features"][0]
    assert (first["name"], first["value"], first["switch"]) == (
        "spend",
        10,
        {"at": pytest.approx(50, abs=4), "to": "coupon"},
    )
    assert [south["reasons"][0]["features"][0][key] for key in ("name", "value")] == ["region", HOSTILE]
    assert low["familiar"] and huge["unfamiliar"] == ["spend"]
    log = pd.read_csv(home / "log.csv")
    for case in low["similar"]:
        row = log.iloc[case["episode"]]
        assert (case["action"], case["reward"], row.region) == (row.offer, row.loss, "north") and abs(
            row.spend - 10
        ) < 5
    assert {each["action"]: each["reward"] for each in low["nearby"]} == pytest.approx(
        {"coupon": 11.6, "none": 10}, abs=0.2
    )
    text = succeed("explain", home / "run", "rows.csv", "--row", 2, "--row", 0)
    assert re.findall(r"(?m)^Row .*", text) == ["Row 2: coupon", "Row 0: none"]
    assert "unfamiliar in spend" in text and "expected cost" in text and "it would be coupon" in text


def test_mistakes_are_named(home):
    run, log = home / "run", home / "log.csv"
    assert "at most 1,000 rows" in refuse("explain", run, log)
    assert "no row 3000" in refuse("explain", run, log, "--row", 3000)
    shop(3, 0).drop(columns="spend").to_csv("rows.csv", index=False)
    assert "spend" in refuse("explain", run, "rows.csv")
    assert "no run at" in refuse("inspect", log, "--against", "nowhere")
    assert "go with --against" in refuse("inspect", log, "--checkpoint", "best")


def test_the_reports_tree_and_its_cost_are_true(home):
    succeed("report", home / "run", "--out", "page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    assert HOSTILE not in page and f"region is {html.escape(HOSTILE)}" in page
    text = html.unescape(re.sub(r"\s+", " ", re.sub(r"<[^>]*>", "", page))).replace("\N{MINUS SIGN}", "-")
    threshold = float(re.search(r"spend ≤ ([\d.]+)", text)[1])
    rows = shop(20_000, 1)
    tree = OFFERS[1 * ((rows.spend <= threshold) & (rows.region == "north"))]
    policy = load_policy(home / "run").predict(rows)
    assert float(re.search(r"policy's choice in (\d+)%", text)[1]) == pytest.approx(
        100 * np.mean(tree == policy), abs=2
    )
    true = np.mean(mean_loss(rows, tree) - mean_loss(rows, policy))
    ends = re.search(r"change the cost by \S+ \(95% interval (\S+) to (\S+)\)", text)
    low, high = map(float, ends.groups()) if ends else (0, 0)
    assert low - 0.002 <= true <= high + 0.002 and "cannot show what following" not in text


@pytest.mark.parametrize(
    ("explore", "dearer", "status"), [(0.5, 0, "as promised"), (0.5, 1, "worse"), (0, -1, "better")]
)
def test_the_reward_is_compared_with_the_verdict_allowing_for_exploration(home, explore, dearer, status):
    policy = load_policy(home / "run")
    new = shop(1000, 2, policy, explore, dearer)
    new.to_csv("new.csv", index=False)
    found = succeed("inspect", "new.csv", "--against", home / "run", "--json")["against"]
    reward, true = found["reward"], mean_loss(new, policy.predict(new)).mean() + dearer
    assert found["drift"] == [] and found["unfamiliar"]["share"] < 0.02 and reward["status"] == status
    assert reward["now"]["low"] < true < reward["now"]["high"] < true + 0.2
    assert reward["earned"]["value"] == pytest.approx(new.loss.mean()) and reward["followed"] == pytest.approx(
        1 - explore / 2, abs=0.04
    )
    assert [(each["status"], each["value"]) for each in reward["limits"]] == [("kept", pytest.approx(new.sent.mean()))]


def test_only_the_rows_that_are_new_are_compared(home):
    new = shop(400, 3).assign(spend=lambda rows: rows.spend * 100)
    pd.concat([pd.read_csv(home / "log.csv"), new]).to_csv("grown.csv", index=False)
    text = succeed("inspect", "grown.csv", "--against", home / "run")
    assert "on 700 rows, leaving out the 2,700 that trained it" in text and re.search(
        r"1 feature has drifted.\n  spend ", text
    )


def test_a_run_whose_log_is_gone(home):
    shutil.copytree(home / "run", "run")
    shop(200, 4).assign(spend=lambda rows: rows.spend * 100).to_csv("new.csv", index=False)
    (home / "log.csv").rename(home / "moved.csv")
    try:
        found = succeed("inspect", "new.csv", "--against", "run", "--json")["against"]
        code, _, error = call("explain", "run", "new.csv", "--row", 0)
        moved = succeed("explain", "run", "new.csv", "--row", 0, "--data", home / "moved.csv", "--json")
    finally:
        (home / "moved.csv").rename(home / "log.csv")
    assert (
        found["drift"] is None and "log.csv" in found["warnings"][0] and found["unfamiliar"]["features"]["spend"] > 0.95
    )
    assert code and "--data" in error and len(moved["rows"][0]["similar"]) == 5


@pytest.mark.slow
def test_a_mixed_policy_with_a_history():
    random, count = np.random.default_rng(0), 600
    table = pd.DataFrame({"episode": np.arange(count) // 10, "step": np.arange(count) % 10})
    table = table.assign(heat=random.normal(50, 10, count).round(1), fuel=random.choice(["gas", "oil"], count))
    table = table.assign(flow=(table.fuel == "oil") * 100 + random.uniform(1, 9, count), reward=random.random(count))
    table[::-1].assign(terminated=table.step == 9).to_csv("log.csv", index=False)
    flags = ("--column", "obs=heat", "--column", "action=fuel,flow", "--set", "offline.model_steps=30")
    succeed("train", "--data", "log.csv", "--policy", "iql", "--history", 2, "--steps", 20, "--out", "run", *flags)
    (found,) = succeed("explain", "run", "log.csv", "--row", 3, "--json")["rows"]
    row, policy = table[count - 4 : count - 3], load_policy("run")
    assert [found["action"]] == [pytest.approx(each) for each in policy.predict(row, history=table).to_dict("records")]
    values = {each["name"]: each["value"] for each in found["reasons"][1]["features"]}
    assert (values["heat 2 steps ago"], values["fuel 1 step ago"]) == (table.heat[count - 6], table.fuel[count - 5])
    assert {(each["action"]["fuel"], each["action"]["flow"] > 100) for each in found["values"][1:]} >= {("oil", True)}
    assert found["similar"][0]["step"] == 6 and found["similar"][0]["features"] == values
    assert call("report", "run")[2] == ""
    assert "of the variance in flow" in Path("run/report.html").read_text(encoding="utf-8")


def test_the_rows_may_be_a_logs_transitions():
    samples.write_d4rl("log.hdf5", columns := samples.steps())
    succeed(
        "train", "--data", "log.hdf5", "--policy", "bc", "--steps", 1, "--set", "offline.held_out=0", "--out", "run"
    )
    (found,) = succeed("explain", "run", "log.hdf5", "--row", 35, "--json")["rows"]
    assert found["action"] == pytest.approx(load_policy("run").predict(columns["obs"][35:36])[0], abs=1e-6)
    assert (found["similar"][0]["episode"], found["similar"][0]["step"], found["values"]) == (1, 5, [])


def test_a_served_log_is_checked_on_the_runs_own_decisions(home):
    """The baseline has learned from losses with their sign turned, and makes most of the decisions."""
    shop(500, 5).assign(loss=lambda rows: 20 - rows.loss).to_csv("log.csv", index=False)
    succeed("train", "--data", "log.csv", *READING, "--policy", "discrete_linear", "--steps", 50, "--out", "old")
    rows = shop(2000, 6)[["spend", "region", "noise"]]
    with Server(home / "run", "--baseline=old", "--share=0.3", "--explore=0.4", "--seed=0") as server:
        answers = pd.DataFrame(server.decide(rows.to_dict("records")))
        outcomes = answers[["id"]].assign(loss=mean_loss(rows, answers.action), sent=1 * (answers.action == "coupon"))
        server.report(outcomes.to_dict("records"))
    is_own = answers.policy == policy_id(load_policy(home / "run").actor)
    found = succeed("inspect", "served", "--against", home / "run", "--json")["against"]
    reward, true = found["reward"], mean_loss(rows, load_policy(home / "run").predict(rows)).mean()
    assert (found["drift"], reward["status"], reward["episodes"]) == ([], "as promised", is_own.sum())
    assert reward["earned"]["value"] == pytest.approx(outcomes.loss[is_own].mean())
    assert reward["now"]["low"] < true < reward["now"]["high"] < reward["earned"]["value"]
    assert reward["limits"][0]["value"] == pytest.approx(outcomes.sent[is_own].mean())


@pytest.mark.slow
def test_served_episodes_show_that_repairs_have_become_dearer():
    def choose(rows):
        answers[:] = server.decide(rows.to_dict("records"))
        return [each["action"] for each in answers]

    shops.machine_log(price=0.5).to_parquet("log.parquet")
    flags = "--policy=discrete_iql", "--steps=400", "--set=offline.model_steps=300"
    succeed("train", "--data=log.parquet", *shops.MACHINE, *flags, "--out=run")
    for price, status in ((0.5, "as promised"), (2, "worse")):
        answers = []
        with Server("run", "--explore=0.3", "--seed=0", log=status) as server:
            for _, _, outputs, last in shops.machines(np.random.default_rng(1), 400, price, choose):
                pairs = zip(answers, outputs, strict=True)
                server.report([{"id": each["id"], "reward": output, "terminated": last} for each, output in pairs])
        found = succeed("inspect", status, "--against", "run", "--json")["against"]
        reward = found["reward"]
        assert reward["status"] == status and [each["at_start"] for each in found["drift"]] == [False]
        assert reward["now"]["low"] < shops.machine_value(load_policy("run"), price) < reward["now"]["high"]
