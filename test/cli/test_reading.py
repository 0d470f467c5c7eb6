"""Every command reads a further log as the run read its own, but for what the command line changes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from commands import refuse, succeed

import ding_ext

COLUMNS = {"obs": ["x", "y"], "action": "choice", "reward": "profit"}
READING = ["--column=obs=x,y", "--column=action=choice", "--column=reward=profit", "--time-limit=4"]
QUICK = ["--set=offline.estimators=[is]", "--discount=1"]


def write_log(path, **columns):
    """Ten episodes of four steps, which only the time limit tells apart. Each column of numbers has its own value."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 41))
    table = {"x": x[:-1], "y": y[:-1], "x_next": x[1:], "y_next": y[1:], "choice": random.integers(2, size=40)}
    pd.DataFrame({**table, "profit": 1.0, "reward": 100.0, "margin": 7.0, **columns}).to_csv(path, index=False)


@pytest.fixture(autouse=True)
def run():
    write_log("log.csv")
    write_log("new.csv", profit=2.0)
    succeed("train", "--data=log.csv", "--policy=bc", "--steps=2", "--out=run", *READING)


def logged(*flags, run="run", data="new.csv"):
    """The number of episodes that `evaluate` found, and their mean return."""
    found = succeed("evaluate", run, "--data", data, "--json", *QUICK, *flags)
    return found["estimate"]["episodes"], found["estimate"]["log"]


def test_evaluate_changes_only_what_is_named():
    assert logged() == (10, 4 * 2)
    assert logged("--column=reward=margin") == (10, 4 * 7)
    assert logged("--column=action=choice") == (10, 4 * 2)
    assert logged("--time-limit=5") == (8, 5 * 2)
    as_cost = refuse("evaluate", "run", "--data=new.csv", "--column=cost=margin", after_warnings=True)
    assert "margin as a cost" in as_cost


def test_no_other_column_stands_in_for_the_runs():
    write_log("blank.csv", profit=np.nan)
    pd.read_csv("new.csv").drop(columns="profit").to_csv("lacking.csv", index=False)
    for log in ("blank.csv", "lacking.csv"):
        assert "profit" in refuse("evaluate", "run", "--data", log, *QUICK, after_warnings=True)


def test_a_converted_log_has_been_read_already():
    succeed("convert", "new.csv", "converted", *READING)
    assert logged(data="converted") == (10, 4 * 2)
    succeed("train", "--data=converted", "--init-from=run", "--steps=1", "--out=next")


def test_a_script_read_its_log_by_its_call_of_load_dataset():
    from ding.framework import OfflineRLContext, task

    log = ding_ext.load_dataset("log.csv", columns=COLUMNS, time_limit=4)
    training, held_out = log.split(0.2)
    cfg, policy = ding_ext.make_policy("bc", log, exp_name="script")
    with task.start(ctx=OfflineRLContext()):
        task.use(ding_ext.OfflineMemoryDataFetcher(cfg, training))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        task.use(ding_ext.OfflineEvaluator(cfg, policy, held_out))
        task.use(ding_ext.OfflineCheckpointer(cfg, policy))
        task.run(max_step=1)
    assert logged(run="script") == (10, 4 * 2)


def test_a_report_reads_the_log_for_each_run_in_that_runs_way():
    flags = [flag.replace("profit", "margin") for flag in READING]
    quick = "--set=offline.fqe_steps=2", "--set=offline.model_steps=2", "--steps=1", "--policy=bc", "--data=log.csv"
    succeed("train", *quick, "--out=profit", *READING)
    succeed("train", *quick, "--out=margin", *flags)
    succeed("report", "profit", "margin", "--data=new.csv", "--discount=1", "--out=page.html")
    page = Path("page.html").read_text()
    assert "The log</td><td>8<" in page and "The log</td><td>28<" in page


@pytest.mark.parametrize(("flags", "earned"), [([], 8), (["--column=reward=margin"], 28)])
def test_init_from(flags, earned):
    succeed("train", "--data=new.csv", "--init-from=run", "--steps=1", "--out=next", *flags)
    assert json.loads(Path("next/run.json").read_text())["training"][""]["returns"] == [earned] * 9


def test_a_config_file_on_resuming_is_laid_over_the_stored_settings():
    Path("more.yaml").write_text("offline: {steps: 4}")
    assert "Resuming after update 2" in succeed("train", "more.yaml", "--resume", "--out=run")
    offline = yaml.safe_load(Path("run/config.yaml").read_text())["offline"]
    assert (offline["columns"], offline["time_limit"], offline["steps"]) == (COLUMNS, 4, 4)
    Path("more.yaml").write_text("policy: {learn: {batchsize: 4}}")
    assert "batch_size" in refuse("train", "more.yaml", "--resume", "--out=run", after_warnings=True)


@pytest.mark.parametrize(
    "flags", [["--set=offline.init_from=run"], [f"--set=offline.columns={COLUMNS}", "--set=offline.time_limit=4"]]
)
def test_a_sweep_plans_by_the_log_as_its_runs_will_read_it(flags, monkeypatch):
    monkeypatch.setattr("ding_ext.cli.sweep._carry_out", lambda *_: None)
    succeed("sweep", "--data=new.csv", "--out=sweep", "--env=CartPole-v1", "--set=offline.horizon=20", *flags)
    plan = json.loads(Path("sweep/sweep.json").read_text())
    assert "discrete_iql" in {trial["policy"] for trial in plan["trials"]} and plan["horizon"] == 20
