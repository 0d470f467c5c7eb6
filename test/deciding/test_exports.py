"""An export gives `familiar` and values as the policy does."""

import numpy as np
import onnxruntime
import pipelines
import pytest
import samples
import shop
import torch
from commands import succeed

from ding_ext import load_policy


@pytest.mark.slow
def test_onnx_gives_familiar_and_each_actions_value_after_the_action():
    policy = shop.fit(shop.log(600), "discrete_iql", 10, out="run")
    assert "familiar, action_values" in succeed("export", "run", "policy.onnx")
    rows = shop.customers(20, 1)
    rows.loc[0, "spend"], rows.loc[1, "region"], rows.loc[2, "visits"] = 9000, "south", np.nan
    feed = {name: rows[name].to_numpy(object if name == "region" else np.float32) for name in shop.FEATURES}
    feed["action_mask"] = np.stack([rows["allowed"].str.contains(offer) for offer in shop.OFFERS], 1)
    actions, familiar, values = onnxruntime.InferenceSession("policy.onnx").run(None, feed)
    assert familiar.tolist() == policy.decide(rows)["familiar"].tolist() == [False] * 3 + [True] * 17
    with pytest.warns():
        assert actions.tolist() == policy.predict(rows).tolist()
        np.testing.assert_allclose(values, policy.action_values(rows), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["td3_bc", "iql", "edac"])
def test_a_program_gives_familiar_and_its_actions_value_on_request(name):
    pipelines.train(name, 2, save=True, evaluate=False)
    succeed("export", "run", "policy.pt2", "--details")
    obs, policy = torch.tensor(samples.steps()["obs"][:5]), load_policy("run")
    obs[0] *= 1000
    actions, familiar, value = torch.export.load("policy.pt2").module()(obs)
    assert familiar.tolist() == [False, True, True, True, True]
    np.testing.assert_allclose(value, policy.q_values(obs, actions.numpy()), rtol=1e-3, atol=1e-4)
