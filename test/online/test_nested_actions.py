"""An environment whose action is a `Dict` or a `Tuple` goes through every command."""

from pathlib import Path

import h5py
import heater
import numpy as np
import onnxruntime
import pytest
from commands import refuse, succeed

from ding_ext import OfflineDataset, fit, load_dataset, load_policy
from ding_ext.acting.collect import Uniform

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")
SMALL = ["--set=policy.model.hidden_sizes=[64,64]", "--set=policy.learn.learning_rate_actor=1e-3"]


def assert_is_the_heaters(log):
    """Each reward is that of the action beside it."""
    batch = {name: values.numpy() for name, values in log[:].items()}
    fuel, power, *vents = batch["action"].T
    wanted = heater.profit(batch["obs"][:, 0], fuel.astype(int), power) - 0.1 * np.square(vents).sum(0)
    np.testing.assert_allclose(batch["reward"], wanted, atol=1e-4)
    return batch


@pytest.mark.parametrize(("env", "target"), [("Heater", "log.hdf5"), ("as_tuple", "log.hdf5"), ("Heater", "log")])
def test_collect_records_each_part_and_the_density(env, target):
    succeed("collect", f"heater:{env}", target, "--episodes=8")
    batch = assert_is_the_heaters(load_dataset(target))
    np.testing.assert_allclose(np.exp(batch["action_logp"]), 1 / (3 * 100 * 2 * 2), rtol=1e-5)


def test_an_environment_with_other_parts_is_refused():
    succeed("collect", "heater:Heater", "log", "--episodes=4")
    said = refuse("train", "--data=log", "--policy=bc", "--env=heater:with_other_parts", after_warnings=True)
    assert "no action's part" in said


@pytest.mark.slow
def test_a_dict_action_is_collected_learned_judged_exported_and_played_online():
    succeed("collect", "heater:Heater", "log.hdf5", "--episodes=400")
    online = ["--online-steps=200", "--env=heater:Heater"]
    succeed("train", "--data=log.hdf5", "--policy=iql", "--steps=800", "--out=run", *SMALL, *online)
    played = assert_is_the_heaters(load_dataset("run/online"))
    assert len(played["reward"]) == 200 and played["reward"].mean() > 0

    result = succeed("evaluate", "run", "--json")
    assert result["estimate"]["high"] > 2 and result["estimate"]["low"] < 3.75  # the log has -3, and the best 3.75
    assert result["improvement"]["verdict"] == "better"
    succeed("report", "run")
    assert "fuel = " in Path("run/report.html").read_text()

    succeed("export", "run", "policy.onnx")
    prices = np.array([[0.05], [0.95]], np.float32)
    wanted, session = load_policy("run").predict(prices), onnxruntime.InferenceSession("policy.onnx")
    assert wanted["fuel"].tolist() == [0, 1]
    np.testing.assert_allclose(np.column_stack(session.run(list(wanted), {"obs": prices})), wanted, atol=1e-3)

    # The policy weighs its own log by 1, and by about 1 under a fitted model of the logger.
    succeed("collect", "heater:Heater", "own.hdf5", "--policy=run", "--explore", "--episodes=600", "--seed=9")
    assert_is_the_heaters(load_dataset("own.hdf5"))
    flags = ["--data=own.hdf5", "--set=offline.eval_mode=exploration", "--set=offline.estimators=[pdis]", "--json"]
    for tolerance in (1e-3, 0.7):
        found = succeed("evaluate", "run", *flags)
        assert found["estimates"]["pdis"]["value"] == pytest.approx(found["logged_return"]["value"], rel=tolerance)
        with h5py.File("own.hdf5", "a") as file:
            file.pop("infos", None)


def test_a_mask_in_the_info_holds_in_play_and_online():
    """The environment asserts that its mask is kept."""
    uniform, random = Uniform("heater:Heater", 0), np.random.default_rng(0)
    obs = random.random((200, 1), np.float32)
    action = uniform.act(obs, None)[0]
    mask = (random.random((200, 3)) < 0.5) | (np.arange(3) == action["fuel"][:, None])
    log = OfflineDataset.from_arrays(
        obs=obs, action=action, reward=1.0 * (action["fuel"] == 0), terminated=np.arange(200) % 5 == 4, action_mask=mask
    )
    fit(log, "iql", steps=20, env="heater:masked", online_steps=40, hidden_sizes=[16], out="run")
    batch = assert_is_the_heaters(load_dataset("run/online"))
    assert not batch["action_mask"][:, 0].all() and (batch["action"][:, 0] == 0).any()
