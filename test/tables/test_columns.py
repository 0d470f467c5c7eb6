"""Which column is which, and what its cells hold."""

import json
from pathlib import Path

import clinic
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import succeed

from ding_ext import OfflineError, load_dataset, load_policy
from ding_ext.data.formats.readers import csv, json_lines

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")
RANDOM = np.random.default_rng(0)


def read(text, **reading):
    Path("log").write_text(text)
    return load_dataset("log", bandit=True, **reading)


def lines(records):
    return "".join(json.dumps(each) + "\n" for each in records)


@pytest.fixture(params=["one block", "a block a row"])
def any_blocks(request, monkeypatch):
    if request.param == "a block a row":
        monkeypatch.setattr(csv, "_MOST_LINES_ABOVE", 2)
        monkeypatch.setattr(csv, "_BLOCK_CHARACTERS", 0)
        monkeypatch.setattr(json_lines, "_RECORDS_A_BLOCK", 1)


def test_a_column_weighs_the_losses_only_when_it_is_mapped():
    text = "obs,action,reward,Weight,share\n0,0,1,82,2\n1,1,0,-3,0.5\n"
    assert "weight" not in read(text)[:] and read(text).log.roles["Weight"] == "unused"
    assert read(text, columns={"weight": "share"})[:]["weight"].tolist() == [2, 0.5]
    with pytest.raises(OfflineError, match=r"-3\.0 at row 1, but a row's weight cannot be negative"):
        read(text, columns={"weight": "Weight"})


def test_an_everyday_name_counts_only_if_no_other_column_could_have_its_role():
    with pytest.raises(OfflineError, match="--column cost=cost, or --column reward=profit"):
        read("obs,action,profit,cost\n0,0,5,1\n")
    with pytest.raises(OfflineError, match="--column obs=state, or --column obs=state,age,income"):
        read("state,age,income,action,reward\nCA,30,5,0,1\nNY,40,6,1,0\n")
    dataset = read("user_id,state,action,cost\n7,CA,0,1\n8,NY,1,3\n")
    assert dataset[:]["reward"].tolist() == [-1, -3] and dataset.log.roles == {"user_id": "unused"}


@pytest.mark.parametrize(
    "columns", [{"obs": ["x", "reward"]}, {"obs": ["x", "action"]}, {"obs": ["x", "y"], "reward": "y"}]
)
def test_the_reward_and_the_action_are_no_features(columns):
    with pytest.raises(OfflineError, match="cannot be a feature too"):
        read("x,y,action,reward\n0,0,0,0\n", columns=columns)


@pytest.mark.parametrize("names", ["obs.x_next,obs.y_next", "obs.next_x,obs.next_y", "next_obs.x,next_obs.y"])
def test_the_future_among_nested_names_is_the_next_observation(names):
    Path("log").write_text(f"obs.x,obs.y,{names},action,reward,truncated\n1,2,3,4,0,0,1\n")
    batch = load_dataset("log")[:]
    assert (batch["obs"].tolist(), batch["next_obs"].tolist()) == ([[1, 2]], [[3, 4]])


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!"])
def test_a_spreadsheets_error_in_the_first_cell_is_a_gap(error, any_blocks):
    dataset = read(f"obs,action,reward\n1,0,1\n{error},0,2\n3,0,3\n")
    np.testing.assert_array_equal(dataset[:]["obs"], [1, np.nan, 3])


@pytest.mark.parametrize(
    "text",
    [
        "obs;action;reward\n1;a;950\n2;b;1.250\n",
        "obs;action;reward\n0.5;a;950\n2;b;1.250\n",
        'obs,action,reward\n"1,2",a,"1,250"\n"1,3",b,"2,500"\n',
    ],
)
def test_a_mark_that_its_own_column_leaves_in_doubt_is_refused(text, any_blocks):
    with pytest.raises(OfflineError, match="may mark decimals or thousands"):
        read(text)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["950", "1.250", "2.000,5"], [950, 1250, 2000.5]),
        (["950", "1.250", "0.5"], [950, 1.25, 0.5]),
        (["1,250", "7", "1,000,000"], [1250, 7, 1e6]),
        (["1,250", "7", "0,5"], [1.25, 7, 0.5]),
    ],
)
@pytest.mark.parametrize("separator", ";\t")
def test_a_late_cell_shows_what_its_columns_marks_are(separator, cells, numbers, any_blocks):
    text = "obs;action;reward\n" + "".join(f"{cell};0;{cell}\n" for cell in cells)
    batch = read(text.replace(";", separator))[:]
    assert batch["reward"].tolist() == batch["obs"].tolist() == numbers


def test_actions_that_differ_by_their_zeros_are_two(any_blocks):
    assert read("obs,action,reward\n0,01,0\n0,2,0\n0,001,0\n").log.spec.action.choices == ("001", "01", "2")
    assert read("obs,action,reward\n0,01,0\n0,02,0\n0,1.0,0\n")[:]["action"].tolist() == [1, 2, 1]


@pytest.mark.parametrize("first", ["F", None])
def test_text_that_comes_late_makes_a_category(first):
    records = [{"sex": first if row < 3000 else "M", "action": 0, "reward": row} for row in range(5000)]
    dataset = read(lines(records), columns={"obs": "sex"})
    assert dataset.log.spec.features[0].categories == (first or "", "M")
    assert dataset[:]["obs"].tolist() == [0] * 3000 + [1] * 2000


@pytest.mark.parametrize(
    "cells",
    [
        ["$1,200.50", "-$3.00", "$0.00", "$7"],
        [" $ 1,200.50 ", " $ (3.00)", " $ -   ", " $ 7.00 "],
        ["£1200.5", "(£3)", "0", "£7"],
        ["1.200,50\xa0€", "-3,00 €", "- €", "7€"],
        ["R$ 1.200,50", "-R$ 3,00", "R$ 0,00", "R$ 7"],
        ["₹1,200.50", "₹-3", "₹0", "₹7"],
    ],
)
def test_amounts_of_money_are_numbers(cells, any_blocks):
    batch = read("obs;action;reward\n" + "".join(f"{cell};0;{cell}\n" for cell in cells))[:]
    assert batch["reward"].tolist() == batch["obs"].tolist() == [1200.5, -3, 0, 7]


@pytest.mark.parametrize("row", ["{};0;1", "1;0;{}"])
def test_two_currencies_are_not_added_up(row, any_blocks):
    with pytest.raises(OfflineError, match=r"has amounts in \$ and €"):
        read("obs;action;reward\n" + "\n".join(row.format(f"{sign}{n}.50") for sign in "$€" for n in range(50)))


def test_money_with_three_digits_after_a_point_is_in_doubt(any_blocks):
    with pytest.raises(OfflineError, match="may mark decimals or thousands"):
        read("obs,action,reward\n0,0,237 €\n0,0,7.207 €\n")
    assert read("obs,action,reward\n0,0,$1.250\n0,0,$0.875\n")[:]["reward"].tolist() == [1.25, 0.875]


@pytest.mark.parametrize("cell", ["{}.5 kg", "CHF {}.50", "1 {:03}.50 kr"])
def test_amounts_with_a_unit_are_no_category(cell):
    with pytest.raises(OfflineError, match=f"'{cell.format(0)}', which is not a number. Save it with no unit"):
        read("obs,action,reward\n" + "".join(f"{cell.format(row)},0,0\n" for row in range(100)))


@pytest.mark.slow
def test_twenty_thousand_columns(monkeypatch):
    values = RANDOM.integers(0, 1000, (3, 20_000))
    pd.DataFrame(values).add_prefix("obs_").assign(action=0, reward=1).to_csv("log", index=False)
    assert load_dataset("log", bandit=True)[:]["obs"].tolist() == values.tolist()
    monkeypatch.setenv("DING_EXT_MAX_COLUMNS", "10000")
    with pytest.raises(OfflineError, match="more than 10,000 columns"):
        load_dataset("log")


def test_a_bandit_with_no_features_learns_the_best_arm():
    arms = RANDOM.choice(["a", "b", "c"], 1500)
    table = pd.DataFrame({"arm": arms, "sale": RANDOM.random(1500) < np.where(arms == "b", 0.5, 0.2)})
    table.to_csv("log.csv", index=False)
    flags = "--bandit", "--column=action=arm", "--column=reward=sale", "--policy=discrete_iql", "--steps=300"
    succeed("train", "--data=log.csv", *flags, "--out=run")
    assert list(load_policy("run").predict([{}, {"any": 1}])) == ["b", "b"]


NESTED = [
    {"user": {"age": 30, "tags": [{"plan": "a"}]}, "label": {"arm": 1, "cost": 2}},
    {"user": {"age": 40, "new": 1, "tags": [{"plan": "b"}]}, "label": {"arm": 0, "cost": 3}, "late": 5},
]
NESTED_FORMS = {
    "JSON Lines": lambda: Path("log").write_text(lines(NESTED)),
    "Parquet": lambda: pd.DataFrame(NESTED).to_parquet("log"),
    "JSON in cells": lambda: pd.DataFrame(NESTED).map(json.dumps).to_csv("log", index=False),
}


@pytest.mark.parametrize("form", NESTED_FORMS)
@pytest.mark.parametrize("features", [["user.age", "user.new", "user.tags.plan", "late"], ["user", "late"]])
def test_nested_fields_and_keys_that_come_and_go(features, form, any_blocks):
    NESTED_FORMS[form]()
    batch = load_dataset("log", bandit=True, columns={"obs": features, "action": "label.arm", "cost": "label.cost"})[:]
    np.testing.assert_array_equal(batch["obs"], [[30, np.nan, 0, np.nan], [40, 1, 1, 5]])
    assert (batch["action"].tolist(), batch["reward"].tolist()) == ([1, 0], [-2, -3])


def test_a_misspelled_field_is_refused():
    with pytest.raises(OfflineError, match=r"no column 'label\.amr'"):
        read(lines(NESTED), columns={"obs": "user.age", "action": "label.amr"})
    with pytest.raises(OfflineError, match=r"user\.aeg has no value in any row"):
        read(lines(NESTED), columns={"obs": "user.aeg", "action": "label.arm"})


def test_an_action_and_features_by_their_ids():
    records = [{"obs": {"1": 0.5, "2": row}, "action": {"3": 0.88 - row}, "reward": 0} for row in range(2)]
    assert read(lines(records))[:]["action"].tolist() == pytest.approx([0.88, -0.12])
    maps = {
        name: pa.array([[*each[name].items()] for each in records], pa.map_(pa.string(), pa.float64()))
        for name in ("obs", "action")
    }
    pq.write_table(pa.table({**maps, "reward": [0, 0]}), "log")
    batch = load_dataset("log", bandit=True)[:]
    assert batch["action"].tolist() == pytest.approx([0.88, -0.12]) and batch["obs"].tolist() == [[0.5, 0], [0.5, 1]]


def test_parquets_string_views():
    table = pa.Table.from_pandas(clinic.log(5).astype({"patient": str}))
    views = [
        column.cast(pa.string_view())
        if pa.types.is_large_string(column.type) or pa.types.is_string(column.type)
        else column
        for column in table.columns
    ]
    pq.write_table(pa.table(views, table.column_names), "log")
    assert clinic.transitions(load_dataset("log", columns=clinic.COLUMNS)[:]) == clinic.truth(clinic.log(5))


@pytest.mark.parametrize("keys", [["patient"], ["step", "action"], ["day", "patient"]])
def test_hives_folders_are_columns(keys):
    clinic.log(6).to_parquet("log", partition_cols=keys)
    assert clinic.transitions(load_dataset("log", columns=clinic.COLUMNS)[:]) == clinic.truth(clinic.log(6))


def inspected(table, *flags):
    table.to_csv("log.csv", index=False)
    return succeed("inspect", "log.csv", *flags)


def test_inspect_shows_roles_and_an_episode_as_it_is_learned():
    table = clinic.with_outcome_rows(clinic.log(100)).assign(ward="east")
    flags = "--column=obs=day,health", "--column=episode=patient"
    shown = [" ".join(line.split()) for line in inspected(table, *flags).splitlines()]
    first = clinic.log(1)
    assert f"action {first['action'][0]} {first['action'][7]}" in shown
    assert f"reward {first['reward'][0] + 0:g} {first['reward'][7]:g}" in shown and "day 0 -> 1 7" in shown
    assert {"patient the episode's id", "Not used: ward", "then goes on terminal", "Nothing looks wrong."} <= set(shown)
    assert "Reward 100% of what is logged reaches a transition" in shown


def bandit(rows=2000):
    x, noise = RANDOM.normal(size=(2, rows))
    action = RANDOM.integers(0, 2, rows)
    return pd.DataFrame({"x": x, "y": noise, "action": action, "reward": RANDOM.random(rows) < 0.1 + 0.1 * action})


FLAWS = {
    "gives the reward away": lambda table: table.assign(y=table["reward"] * (RANDOM.random(len(table)) < 0.3) * 20.0),
    "never explores": lambda table: table.assign(action=(table["x"] > 0).astype(int)),
    "is a copy of y": lambda table: table.assign(action=table["y"]),
    "exact copies": lambda table: pd.concat([table, table[:300]]),
    "outlier": lambda table: table.assign(x=table["x"].mask(table.index < 3, -9999)),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_inspect_names_what_is_wrong_and_nothing_else(flaw):
    flags = "--bandit", "--column=obs=x,y"
    assert "Nothing looks wrong." in inspected(bandit(), *flags)
    warnings = inspected(FLAWS[flaw](bandit()), *flags).partition("Warnings\n")[2]
    assert flaw in warnings and warnings.count("  - ") == 1


def test_inspect_names_a_feature_that_knows_its_episodes_outcome():
    table = clinic.log(100)
    table["discharge"] = table.groupby("patient")["reward"].transform("sum")
    shown = inspected(table, "--column=obs=day,health,discharge", "--column=episode=patient")
    assert "discharge gives its episode's return away" in shown


def test_train_lists_the_columns_that_it_does_not_use():
    bandit().to_csv("log.csv", index=False)
    flags = "--data=log.csv", "--bandit", "--policy=bc", "--steps=1"
    assert "Not used: y" in succeed("train", *flags, "--column=obs=x")


def test_rows_between_two_stray_quotes_are_not_swallowed():
    with pytest.raises(OfflineError, match="Is a quote open"):
        read('obs,action,reward,note\n0,0,0,"12 pipe\n1,0,0,x\n2,0,0,x\n3,0,0,"12 pipe\n')


def test_printed_tensors_are_numbers():
    text = 'obs,action,reward\n"tensor([1., 2.])",0,0\n"tensor([3., 4.], device=\'cuda:0\')",0,0\n'
    assert read(text)[:]["obs"].tolist() == [[1, 2], [3, 4]]


SAVED = {
    **{
        each: lambda table, each=each: table.to_json("log", orient=each)
        for each in ("columns", "index", "split", "table")
    },
    "flags only where set": lambda table: table.assign(done=table["done"].map({True: 1})).to_csv("log"),
    "merged ids": lambda table: table.set_index(["patient", "step"]).to_excel("log.xlsx", startrow=2, startcol=1),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_pandas_saves_it(form):
    SAVED[form](clinic.log(6))
    assert clinic.transitions(load_dataset("log*", columns=clinic.COLUMNS)[:]) == clinic.truth(clinic.log(6))
