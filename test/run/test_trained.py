import sys
from pathlib import Path

import numpy as np
import pipelines
import pytest
import samples
import torch
from ding.config import compile_config
from ding.model import ContinuousQAC
from ding.policy import CQLPolicy
from easydict import EasyDict

from ding_ext import (
    OfflineCheckpointer,
    OfflineDataset,
    OfflineError,
    OfflineMemoryDataFetcher,
    OfflineTrainer,
    load_policy,
)


def test_a_raw_observation_gets_the_action_that_training_would_give_it():
    columns = samples.steps()
    data = OfflineDataset.from_arrays(**{**columns, "action": 10 + 3 * columns["action"]})
    policy, _ = pipelines.train("td3_bc", 4, {"policy.model.activation": torch.nn.GELU()}, data=data, save=True)
    training, obs = data.split(0.25)[0][:], torch.tensor([[0.5, -4.0, 9.0]])
    seen = (obs - training["obs"].mean(0)) / training["obs"].std(0, correction=0)
    low, high = training["action"].aminmax(dim=0)
    expected = low + (high - low) * (policy._model.compute_actor(seen)["action"].detach() + 1) / 2
    before = torch.get_rng_state()
    np.testing.assert_allclose(load_policy("run").predict(obs.tolist()), expected, rtol=1e-5)
    assert torch.get_rng_state().equal(before)


def test_nested_observations_in_evaluation_and_predict():
    columns = samples.steps()
    nested = {name: {"arm": (columns[name][:, :2], columns[name][:, 2])} for name in ("obs", "next_obs")}
    _, flat_ctx = pipelines.train("iql", 3, {"exp_name": "flat"}, save=True)
    _, ctx = pipelines.train("iql", 3, data=OfflineDataset.from_arrays(**{**columns, **nested}), save=True)
    assert ctx.eval_output == pytest.approx(flat_ctx.eval_output, rel=1e-4)
    np.testing.assert_allclose(
        load_policy("run").predict(nested["obs"]), load_policy("flat").predict(columns["obs"]), atol=1e-5
    )


@pytest.mark.parametrize("name", ["discrete_bc", "discrete_cql"])
def test_stacked_images(name):
    images = np.random.default_rng(0).integers(0, 256, (240, 36, 40, 3), np.uint8)
    data = OfflineDataset.from_arrays(**{**samples.steps(discrete=True), "obs": images, "next_obs": None})
    settings = {"offline.frame_stack": 2, "policy.model.encoder_hidden_size_list": [4, 4, 4, 8]}
    policy, _ = pipelines.train(name, 2, settings, data=data, save=True)
    assert policy.cfg.model.obs_shape == [6, 36, 40]
    assert load_policy("run").predict(images[:6].reshape(3, 2, 36, 40, 3)).shape == (3,)


def test_a_checkpoint_can_be_named():
    pipelines.train("bc", 4, {"offline.checkpoint_every": 2}, save=True)
    places = [("run",), ("run", "iteration_4"), ("run", "iteration_2"), ("run/ckpt/iteration_2.pth.tar",)]
    final, fourth, second, by_path = (load_policy(*place).predict(np.ones((1, 3))).tolist() for place in places)
    assert final == fourth != second == by_path
    with pytest.raises(OfflineError, match="It has: best, final, iteration_2, iteration_4"):
        load_policy("run", "latest")


def test_a_model_of_ones_own_is_asked_for():
    pipelines.train("own", 2, save=True)
    with pytest.raises(OfflineError, match="model is a OwnModel"):
        load_policy("run")


@pytest.mark.parametrize("change", [{}, {"activation": torch.nn.Tanh()}, {"actor_head_layer_num": 2}])
def test_a_stock_model_that_was_passed_is_rebuilt_only_if_the_config_describes_it(change):
    policy_cfg = dict(
        model=dict(obs_shape=3, action_shape=2, action_space="reparameterization"), learn=dict(batch_size=8)
    )
    cfg = compile_config(EasyDict(exp_name="run", policy=policy_cfg), policy=CQLPolicy, seed=0, save_cfg=False)
    model, data = ContinuousQAC(**{**cfg.policy.model, **change}), OfflineDataset.from_arrays(**samples.steps())
    policy = CQLPolicy(cfg.policy, model=model, enable_field=["learn", "eval"])
    middleware = (OfflineMemoryDataFetcher, data), (OfflineTrainer, policy), (OfflineCheckpointer, policy)
    pipelines.run(3, lambda: [kind(cfg, given) for kind, given in middleware])
    if change:
        with pytest.raises(OfflineError, match="ContinuousQAC that the config does not describe"):
            load_policy("run")
    else:
        obs = data[:5]["obs"]
        np.testing.assert_allclose(
            load_policy("run").predict(obs), model.compute_actor(obs)["logit"][0].tanh().detach(), 1e-5
        )


def test_no_module_that_a_checkpoint_names_is_imported(monkeypatch):
    pipelines.train("bc", 1, save=True)
    Path("planted.py").touch()
    monkeypatch.syspath_prepend(".")
    checkpoint = pipelines.saved("run")
    checkpoint["ding_ext"]["config"]["policy"]["model"]["import_names"] = ["planted"]
    torch.save(checkpoint, "model.pth.tar")
    checkpoint["ding_ext"]["policy_class"] = ["planted", "Planted"]
    torch.save(checkpoint, "policy.pth.tar")
    load_policy("model.pth.tar")
    with pytest.raises(OfflineError, match=r"planted\.Planted\. Import it"):
        load_policy("policy.pth.tar")
    assert "planted" not in sys.modules
