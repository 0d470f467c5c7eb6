"""A table of one's own, however it is spelled."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import samples
import writers

from ding_ext import OfflineError, load_dataset

CSV = "obs_0,obs_1,action,reward,done\n0.5,1,0,1000.25,0\n-1.5,2,1,-2,1\n"
EXPECTED = dict(obs=[[0.5, 1], [-1.5, 2]], action=[0, 1], reward=[1000.25, -2], done=[False, True])
ROWS = [{name: values[row] for name, values in EXPECTED.items()} for row in (0, 1)]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
SPELLINGS = {
    "semicolons and decimal commas": CSV.replace(",", ";").replace(".", ",").replace("1000", "1.000"),
    "tabs": CSV.replace(",", "\t"),
    "spaces": CSV.replace(",", "   "),
    "padding": CSV.replace(",", " , "),
    "capitals": CSV.upper().replace("OBS_", "Obs "),
    "BOM and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "UTF-16": CSV.encode("utf-16"),
    "title": "Robot log, day 3\nsep=,\n\n" + CSV,
    "Windows title": ("Journal d'été\n" + CSV).encode("cp1252"),
    "empty rows": CSV.replace("\n", "\n,,,,\n\n"),
    "trailing separators": CSV.replace("0\n", "0,\n").replace("1\n", "1,\n"),
    "an accountant's minus": CSV.replace("-1.5", "(1.5)").replace("-2", "2-"),
    "full-width digits": CSV.replace("0.5", "\uff10\uff0e\uff15"),
    "words for flags": CSV.replace("0\n", "False\n").replace("1\n", "TRUE\n"),
    "thousands": CSV.replace("1000.25", '"1,000.25"'),
    "whole numbers with a point": CSV.replace(",0,", ",0.0,").replace(",1,-2", ",1.0,-2"),
    "header again": CSV.replace("\n-1.5", "\n" + CSV.split()[0] + "\n-1.5"),
    "lists in cells": 'obs,action,reward,done\n"[0.5, 1]",0,1000.25,0\n"[-1.5\n  2.]",1,-2,1\n',
    "JSON Lines": JSON_LINES,
    "JSON with a BOM and gaps": "\ufeff\n" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "JSON in other case, with text for numbers": JSON_LINES.replace("reward", "Reward", 1).replace("-2", '"-2"'),
    "JSON with a flag only where it is set": JSON_LINES.replace(', "done": false', ""),
    "an indented JSON list": json.dumps(ROWS, indent=2),
    "a JSON episode on a line": json.dumps({**EXPECTED, "done": True, "episode": 7}),
}


def write(content):
    Path("log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "log"


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_read_alike(spelling):
    batch = load_dataset(write(SPELLINGS[spelling]))[:]
    assert {name: batch[name].tolist() for name in EXPECTED} == EXPECTED
    assert not batch["action"].is_floating_point() and batch["obs"].is_floating_point()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("-2", ""), "reward, at row 1, has no value"),
        (CSV.replace("-2", "n/a"), "reward, at row 1, has 'n/a'"),
        (CSV.replace("1000.25", '"1,000"'), "'1,000', whose comma may mark decimals or thousands"),
        (CSV + "1,2\n", "'1,2' has 2 cells, and the header has 5"),
        (CSV.replace("action", "choice"), "--column action=NAME"),
        (CSV.replace("obs_1", "obs_2"), "with a gap"),
        (CSV.replace("obs_1", "state"), "could be the obs"),
        (JSON_LINES[:-9], "Line 2 is not valid JSON"),
        (JSON_LINES.replace('"reward": -2, ', ""), "Line 2 has no reward"),
        (JSON_LINES.replace("[-1.5, 2]", "[-1.5]"), "obs has 1 values at row 1, and 2 before"),
        (CSV.replace("done", "action_prob"), "probability 0"),
    ],
)
def test_what_cannot_be_read_is_placed(content, message):
    with pytest.raises(OfflineError, match=message):
        load_dataset(write(content))


def test_a_column_mapping():
    path = write(CSV.replace("obs_0,obs_1,action,reward,done", "Y,X,Choice,Net profit,state"))
    columns = {"obs": ["x", "y"], "action": "choice", "reward": "net_profit", "terminated": "state"}
    assert load_dataset(path, columns=columns)[:]["obs"].tolist() == [[1, 0.5], [2, -1.5]]
    with pytest.raises(OfflineError, match=r"no column 'Net profti' for the reward\. Did you mean Net profit"):
        load_dataset(path, columns={**columns, "reward": "Net profti"})


def test_vector_parts_go_by_their_numbers():
    columns = samples.steps([3, 2], obs_size=12)
    table = writers.spread(writers.frame(columns))
    table[sorted(table)].to_csv("log", index=False)
    samples.assert_holds(load_dataset("log"), columns)


@pytest.mark.parametrize("save", [pd.DataFrame.to_parquet, pd.DataFrame.to_feather])
def test_interleaved_episodes_are_sorted_by_id_and_step(save):
    columns = samples.steps([4, 3, 5])
    table = writers.frame(columns)
    table = table.assign(step=table.groupby("episode").cumcount(), episode=table["episode"].map("zyx".__getitem__))
    save(
        table.sort_values("step", kind="stable", key=lambda step: (step != 0) * (9 - step)).reset_index(drop=True),
        "log",
    )
    samples.assert_holds(load_dataset("log"), columns)


def test_no_window_holds_rows_of_two_episode_ids():
    path = write("episode,obs,next_obs,action,reward\n0,5,6,0,1\n1,6,7,0,1\n1,7,8,0,1\n")
    batch = load_dataset(path).windows(2)[:]
    assert (batch["obs"].tolist(), batch["mask"].tolist()) == ([[5, 0], [6, 7], [7, 0]], [[1, 0], [1, 1], [1, 0]])


def test_an_id_holds_across_missing_steps_which_are_named():
    path = write("episode,t,obs,action,reward\n" + "".join(f"0,{t},{t},0,0\n" for t in (*range(20), 25, 26)))
    with pytest.warns(UserWarning, match="step number skips in 1 places"):
        assert load_dataset(path)[:]["next_obs"].tolist() == [*range(1, 20), 25, 26]


@pytest.mark.parametrize(("name", "value"), [("action_prob", 0.5), ("action_logp", math.log(0.5))])
def test_a_probability_and_its_logarithm_give_one_importance_weight(name, value):
    batch = load_dataset(write(f"obs,action,reward,done,{name}\n0,0,0,1,{value}\n"))[:]
    assert np.exp(math.log(0.2) - batch["action_logp"].item()) == pytest.approx(0.4)


def test_done_beside_a_time_limit_flag_is_not_terminal_there():
    path = write("obs,action,reward,done,timeout\n0,0,0,0,0\n1,0,0,1,1\n2,0,0,1,0\n")
    assert load_dataset(path).episode_terminated.tolist() == [False, True]


def test_further_numeric_columns_are_kept_and_others_are_reported():
    with pytest.warns(UserWarning, match="Column note is left out"):
        batch = load_dataset(write("obs,action,reward,done,Cost,note\n0,0,0,1,2.5,fine\n"))[:]
    assert batch["cost"].tolist() == [2.5] and "note" not in batch


def test_nested_json_observations_keep_their_structure():
    rows = [{**row, "obs": {"arm": {"angle": row["obs"]}, "lit": True}} for row in ROWS]
    obs = load_dataset(write("\n".join(map(json.dumps, rows))))[:]["obs"]
    assert (obs["arm"]["angle"].tolist(), obs["lit"].tolist()) == (EXPECTED["obs"], [1, 1])
