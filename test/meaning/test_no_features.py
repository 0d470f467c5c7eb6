"""A bandit log with no features trains to its best arm, and nobody passes a column for that."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pipelines
import pyarrow as pa
import pytest
import torch
from commands import succeed

from ding_ext import OfflineError, estimate_return, load_dataset, load_policy
from ding_ext.data.dataset.offline import whole
from ding_ext.spec.features import Constant

RATES = {"a": 0.1, "b": 0.6, "c": 0.3}


def featureless(**columns):
    log = load_dataset(pd.DataFrame({"obs": np.float32(0), **columns}), bandit=True).log
    return whole(replace(log, spec=replace(log.spec, features=(Constant("constant"),), table=True)))


def arms(**columns):
    """The worst arm is the most common."""
    random = np.random.default_rng(0)
    arm = random.choice(list(RATES), 1500, p=[0.5, 0.25, 0.25])
    return featureless(action=arm, reward=1.0 * (random.random(1500) < [RATES[each] for each in arm]), **columns)


def trained(name, data, steps=400):
    decay = {"policy.learn.actor_decay_steps": steps} if name == "iql" else {}
    pipelines.train(name, steps, {"policy.learn.batch_size": 128, **decay}, data=data, save=True)
    return load_policy("run")


@pytest.mark.parametrize(("name", "arm"), [("discrete_iql", "b"), ("discrete_bc", "a")])
def test_any_rows_get_the_same_arm(name, arm):
    policy = trained(name, arms())
    two = {"user": ["x", "y"], "constant": ["p", "q"]}
    for given in (pd.DataFrame(index=[5, 6]), pd.DataFrame(two), pa.table(two), two, [{}, {}], [{"user": 1}, {}]):
        assert policy.predict(given).tolist() == [arm, arm]
        assert policy.action_values(given).shape == (2, 3)
    for given in ({}, {"user": "x"}, {"user": {"age": 3, "sex": "F"}}, {"user": "x", "seen": [1, 2, 3]}):
        assert policy.predict(given).tolist() == [arm]


def test_a_mask_still_holds():
    policy = trained("discrete_iql", arms(action_mask="a|b|c"))
    assert policy.predict([{"action_mask": "a|c"}, {"action_mask": "a|b"}]).tolist() == ["c", "b"]
    assert policy.predict({"action_mask": ["a", "c"]}).tolist() == ["c"]
    assert policy.predict({"action_mask": np.array([[1, 0, 1], [1, 1, 0]], bool)}).tolist() == ["c", "b"]


def test_a_continuous_action_moves_to_the_best_dose():
    dose = np.random.default_rng(0).uniform(0, 10, 1500)
    policy = trained("iql", featureless(action=dose, reward=-np.abs(dose - 8)), 800)
    assert abs(policy.predict({}).item() - 8) < 1


@pytest.mark.slow
def test_exports_and_estimates():
    data = arms()
    policy = trained("discrete_iql", data)
    succeed("export", "run", "policy.onnx")
    succeed("export", "run", "policy.pt2")
    session = onnxruntime.InferenceSession("policy.onnx")
    assert session.run(None, {"obs": np.zeros(2, np.float32)})[0].tolist() == ["b", "b"]
    assert torch.export.load("policy.pt2").module()(torch.zeros(2)).tolist() == [1, 1]
    for candidate, arm in ((policy, "b"), (lambda rows: ["c"] * len(rows), "c")):
        found = estimate_return(candidate, data)
        assert found.low < RATES[arm] < found.high < found.low + 0.25


def test_a_policy_with_a_feature_refuses_a_log_with_none():
    data = arms()
    policy = trained(
        "discrete_bc",
        load_dataset(
            pd.DataFrame({"obs": np.arange(60.0), "action": list("abc") * 20, "reward": np.arange(60.0)}), bandit=True
        ),
        2,
    )
    with pytest.raises(OfflineError, match="holds nothing in this log"):
        estimate_return(policy, data)
