"""Inputs that could be read in two ways are read as the docs say, or refused."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from commands import refuse, succeed
from learned import trained

from ding_ext import OfflineError, estimate_return, load_dataset

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")
X = np.linspace(-1, 1, 300)


def decisions(rows, **columns):
    return load_dataset(pd.DataFrame({"x": X, "reward": 1.0, **rows}), columns={"obs": "x", **columns}, bandit=True)


def allowed(policy, **row):
    values = policy.action_values([{"x": 0.5, **row}])[0]
    return [action for action, value in zip(policy.actions, values, strict=True) if value > -np.inf]


def test_a_mask_may_be_a_dict_of_flags():
    rows = {"action": ["high", "low", "off"] * 100, "may": [{"off": True, "low": True, "high": True}] * 300}
    policy, only_off = trained("discrete_bc", decisions(rows, action_mask="may")), {"off": 1, "low": False, "high": 0}
    assert allowed(policy, may=only_off) == allowed(policy, action_mask=only_off) == ["off"]
    for given in (
        {"x": 0.5, "may": only_off},
        {"x": X, "may": only_off},
        pd.DataFrame({"x": X, "may": [only_off] * 300}),
    ):
        assert set(policy.predict(given)) == {"off"}
    assert set(policy.predict(pd.DataFrame({"x": X, "may": "off"}).to_dict())) == {"off"}


def test_a_cell_of_a_mask_is_read_whatever_the_other_rows_hold():
    never_zero = decisions({"action": [1, 2, 2] * 100, "may": ["0|1", "0|2", "1|2"] * 100}, action_mask="may")
    assert allowed(trained("discrete_bc", never_zero), may="0|1") == [1]
    policy = trained(
        "discrete_bc", decisions({"action": [0, 1, 0] * 100, "may": ["0", "1", "0|1"] * 100}, action_mask="may")
    )
    assert allowed(policy, may="0|1") == allowed(policy, may=[0, 1]) == [0, 1]
    assert allowed(policy, action_mask=[0, 1]) == allowed(policy, may=[False, True]) == [1]
    assert policy.predict({"obs": np.zeros(2), "action_mask": np.array([[0, 1], [1, 0]])}).tolist() == [1, 0]


def test_the_columns_of_a_functions_actions_are_matched_by_name():
    left, right = np.random.default_rng(0).random((2, 300))
    log = decisions({"left": left, "right": right, "reward": left - right}, action=["left", "right"])
    found = estimate_return(lambda x: pd.DataFrame({"right": np.full(len(x), 0.2), "left": 0.8}), log)
    assert found.value == pytest.approx(0.6, abs=0.15)


def test_a_time_needs_its_date_and_comes_in_seconds():
    times = pd.Series(pd.date_range("2025-01-06", periods=300, freq="5h"))
    log = decisions({"at": times, "action": np.where(times.dt.hour < 12, "early", "late")}, obs=["at", "x"])
    policy, rows = trained("discrete_bc", log, 40, "run"), pd.DataFrame({"at": times, "x": 0.0})
    seconds = (times - pd.Timestamp(0)).dt.total_seconds()
    for same in (seconds, seconds.astype(int), times.dt.to_period("h")):
        np.testing.assert_array_equal(policy.action_values(rows.assign(at=same)), policy.action_values(rows))
    for wrong in (1000 * seconds, (1e9 * seconds).astype(int), "12:00", times.dt.time):
        with pytest.raises(OfflineError, match=r"at has .* seconds since 1970"):
            policy.predict(rows.assign(at=wrong))
    succeed("export", "run", "policy.onnx")
    with pytest.raises(Exception, match="not in seconds"):
        onnxruntime.InferenceSession("policy.onnx").run(None, {"at": 1000 * seconds.to_numpy(), "x": X})


def test_a_run_does_not_go_on_with_actions_that_it_cannot_reach():
    for name, offset in (("first", 0), ("near", 0.05), ("far", 1)):
        pd.DataFrame({"obs": X, "action": 1000 * (X + offset) + 0.5, "reward": 1.0}).to_csv(f"{name}.csv", index=False)
    usual = "train", "--bandit", "--steps=2", "--set=offline.held_out=0"
    succeed(*usual, "--data=first.csv", "--policy=bc", "--out=first")
    succeed(*usual, "--data=near.csv", "--init-from=first", "--out=near")
    assert "0.5 to 2000" in refuse(*usual, "--data=far.csv", "--init-from=first", "--out=far", after_warnings=True)


@pytest.mark.parametrize("column", ["action", "reward"])
def test_wild_values_that_are_too_many_to_leave_out_are_named(column):
    log = pd.DataFrame({"obs": X, "action": 20 + X, "reward": X})
    log.loc[:11, column] = -9999
    log.to_csv("log.csv", index=False)
    assert f"{column} has 12 outliers" in succeed("inspect", "log.csv", "--bandit")


@pytest.mark.slow
def test_a_decision_transformer_with_one_number_as_its_action_is_exported():
    log = load_dataset(pd.DataFrame({"obs": X, "action": 400 + X, "reward": X, "episode": np.arange(300) // 10}))
    trained("dt", log, folder="run", reward_scale=0.01, reward_shift=-2)
    printed = succeed("export", "run", "policy.onnx")
    assert Path("policy.onnx").exists() and "(batch, 4)\n  return_to_go" in printed and "* 0.01 + -2 off" in printed
