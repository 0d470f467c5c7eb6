"""`ding-ext predict` gives for a file what `decide` gives for its rows."""

import csv
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shop
from commands import call, refuse, succeed

from ding_ext import load_dataset, load_policy
from ding_ext.acting.deciding import files
from ding_ext.data.formats import batches

HISTORY_COLUMNS = {"obs": ["level", "mode"], "action": "flow", "reward": "profit", "episode": "tank", "step": "t"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    shop.fit(shop.log(600), steps=30, out=(folder := tmp_path_factory.mktemp("shop") / "run"))
    return folder


def tanks(count, seed=0):
    random, rows = np.random.default_rng(seed), count * 12
    table = pd.DataFrame({"tank": np.arange(rows) // 12, "t": np.arange(rows) % 12, "level": random.random(rows)})
    return table.assign(mode=random.choice(["a", "b"], rows), flow=random.random(rows) * 5, profit=random.random(rows))


@pytest.fixture(scope="module")
def remembering(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tanks") / "run"
    shop.fit(tanks(30), "iql", 3, HISTORY_COLUMNS, bandit=False, ends="truncated", history=3, out=folder)
    return folder


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "_CELLS", 16 * 17)


def written(name="out.csv"):
    with open(name, newline="", encoding="utf-8") as file:
        return pd.DataFrame(csv.DictReader(file))


def write_database(rows, name):
    with closing(sqlite3.connect(name)) as connection:
        rows.to_sql("customers", connection, index=False)


WRITERS = {
    "in.csv": lambda rows, name: rows.to_csv(name, index=False),
    "in.csv.gz": lambda rows, name: rows.to_csv(name, index=False),
    "german.csv": lambda rows, name: rows.to_csv(name, index=False, sep=";", decimal=",", encoding="utf-16"),
    "in.jsonl": lambda rows, name: rows.to_json(name, orient="records", lines=True),
    "in.parquet": lambda rows, name: rows.to_parquet(name, row_group_size=30),
    "in.arrow": lambda rows, name: rows.to_feather(name),
    "in.xlsx": lambda rows, name: rows.to_excel(name, index=False),
    "in.db": write_database,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_decisions_with_their_ids(run, name, small_batches):
    rows = shop.customers(100, 3)
    rows.loc[90:, "spend"] *= 100
    WRITERS[name](rows, name)
    assert "rows are unlike the log's, in spend" in succeed("predict", run, name, "out.csv")
    found, wanted = written(), load_policy(run).decide(rows)
    assert list(found.columns) == ["customer", "offer", "propensity", "familiar", "error"]
    assert found["customer"].tolist() == rows["customer"].tolist() and found["offer"].tolist() == list(wanted["offer"])
    assert (found["familiar"] == "true").tolist() == wanted["familiar"].tolist()


def test_explored_decisions_with_their_outcomes_are_a_log(run, small_batches):
    shop.customers(100, 3).to_parquet("in.parquet")
    for name in ("out.parquet", "out.jsonl"):
        succeed("predict", run, "in.parquet", name, "--explore", 0.3, "--seed", 1, "--keep", "*")
    found = pd.read_parquet("out.parquet")
    assert [json.loads(line)["offer"] for line in Path("out.jsonl").read_text().splitlines()] == list(found["offer"])
    log = load_dataset(found.assign(profit=1.0), columns=shop.COLUMNS, bandit=True)
    np.testing.assert_allclose(log[:]["action_logp"].exp(), found["propensity"], rtol=1e-6)


def test_bad_lines_get_errors_in_their_places(run):
    rows = shop.customers(6).astype({"spend": object})
    rows.loc[1, "spend"] = "12 kg"
    lines = rows.to_csv(index=False).splitlines()
    Path("in.csv").write_text("\n".join([*lines[:4], lines[4] + ",9", "", lines[5][:9], lines[6]]))
    code, _, said = call("predict", run, "in.csv", "out.csv")
    assert not code and "3 of 6 rows have an error" in said and "Row 2: spend has '12 kg'" in said
    found = written()
    assert found["customer"].tolist() == rows["customer"].tolist()
    assert (found["offer"] == "").tolist() == (found["error"] != "").tolist() == [False, True, False, True, True, False]

    lines = shop.customers(3).to_json(orient="records", lines=True).splitlines()
    Path("in.jsonl").write_text("\n".join([lines[0], lines[1][:30], lines[2]]))
    succeed("predict", run, "in.jsonl", "other.csv")
    assert [error[:24] for error in written("other.csv")["error"]] == ["", "Line 2 is not valid JSON", ""]


def test_a_spreadsheet_runs_none_of_the_text(run):
    ids = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", " =1", "a;=2", 'say "hi", twice', "-5.5", "A-7"]
    shop.customers(len(ids)).assign(**{"=note": ids}).to_parquet("in.parquet")
    succeed("predict", run, "in.parquet", "out.csv")
    assert written()["'=note"].tolist() == [*(f"'{each}" for each in ids[:5]), "a;'=2", *ids[6:]]
    succeed("predict", run, "in.parquet", "out.parquet")
    assert pd.read_parquet("out.parquet")["=note"].tolist() == ids


def test_mistakes_leave_no_file_and_overwrite_none(run):
    rows = shop.customers(3)
    rows.to_csv("in.csv", index=False)
    rows.drop(columns="visits").to_csv("less.csv", index=False)
    rows.assign(visits="many").to_csv("words.csv", index=False)
    assert "exists already" in refuse("predict", run, "less.csv", "in.csv")
    assert "needs a column visits" in refuse("predict", run, "less.csv", "out.csv")
    assert "No row of words.csv" in refuse("predict", run, "words.csv", "out.csv")
    assert ".parquet file" in refuse("predict", run, "in.csv", "out.xlsx")
    assert "Did you mean customer" in refuse("predict", run, "in.csv", "out.csv", "--keep", "costumer")
    assert sorted(each.name for each in Path().glob("*.*") if each.is_file()) == ["in.csv", "less.csv", "words.csv"]
    rows[:0].to_csv("none.csv", index=False)
    succeed("predict", run, "none.csv", "out.csv")
    assert Path("out.csv").read_text() == '"customer","offer","propensity","familiar","error"\n'


@pytest.mark.parametrize("order", [["tank", "t"], ["t", "tank"]])
def test_a_history_reaches_across_batches(remembering, small_batches, order):
    rows = tanks(5, 1).sort_values(order)
    rows.to_csv("in.csv", index=False)
    succeed("predict", remembering, "in.csv", "out.csv", "--fallback", "policy")
    policy, found = load_policy(remembering), written()
    wanted = policy.predict(rows, history=rows)
    np.testing.assert_allclose(found["flow"].astype(float), wanted, rtol=1e-5)
    assert np.mean(np.abs(policy.predict(rows) - wanted) > 1e-4) > 0.8 and list(found.columns[:2]) == ["tank", "t"]


def test_a_history_that_cannot_be_carried_is_refused(remembering, small_batches, monkeypatch):
    tanks(5)[::-1].to_csv("reversed.csv", index=False)
    assert "Sort the table by t" in refuse("predict", remembering, "reversed.csv", "out.csv")
    monkeypatch.setattr(files, "_MOST_CARRIED", 1)
    tanks(30).sort_values("t").to_csv("wide.csv", index=False)
    assert "Sort the table by episode" in refuse("predict", remembering, "wide.csv", "out.csv")


def test_a_bad_row_in_a_history_is_an_outage(remembering):
    policy, rows = load_policy(remembering), tanks(3, 2)
    broken = rows.astype(object)
    broken.loc[4, "level"], broken.loc[16, "flow"], broken.loc[35, "t"] = "?!", "much", "soon"
    found = policy.decide(broken, history=broken, fallback="policy")
    assert found.index[found["error"].notna()].tolist() == [4, 35]
    cut = rows.assign(tank=rows["tank"] * 2 + ((rows["t"] > 4) & (rows["tank"] < 2)))
    np.testing.assert_allclose(found["flow"].drop([4, 35]), np.delete(policy.predict(cut, history=cut), [4, 35]), 1e-5)

    records = broken.to_dict("records")
    each = policy.decide([records[3], records[5]], history=[records[:3], records[:5]], fallback="policy")
    assert each["flow"][0] == pytest.approx(found["flow"][3]) and "history" in each["error"][1]


def test_an_episodes_propensities_do_not_depend_on_the_batches(remembering, monkeypatch):
    shop.fit(tanks(20, 5), "iql", 1, HISTORY_COLUMNS, bandit=False, ends="truncated", out="old")
    tanks(5, 1).sort_values("t").to_csv("in.csv", index=False)
    succeed("predict", remembering, "in.csv", "whole.csv", "--baseline", "old", "--share", 0.5)
    monkeypatch.setattr(batches, "_CELLS", 16 * 7)
    succeed("predict", remembering, "in.csv", "out.csv", "--baseline", "old", "--share", 0.5)
    found, whole = written(), written("whole.csv")
    assert found["propensity"].astype(float).tolist() == [0.5] * 5 + [1] * 55
    assert found[["tank", "baseline"]].equals(whole[["tank", "baseline"]]) and found["baseline"].nunique() == 2


def test_a_small_file_may_be_in_any_order_and_keeps_columns_named_as_ours(remembering):
    rows = tanks(40, 1).sample(frac=1, random_state=0).assign(error="first", input_error="second")
    rows.to_csv("in.csv", index=False)
    succeed("predict", remembering, "in.csv", "out.csv", "--fallback", "policy")
    found, wanted = written(), load_policy(remembering).predict(rows, history=rows)
    np.testing.assert_allclose(found["flow"].astype(float), wanted, rtol=1e-5)
    assert {"first", "second"} <= set(found.iloc[0])
