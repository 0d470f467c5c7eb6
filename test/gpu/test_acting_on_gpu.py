"""An encoder in front, and a policy in memory, on a simulated GPU."""

import heater
import numpy as np
import pipelines
import pytest
import samples
from forks import on_simulated_gpus
from simulated_gpu import host

from ding_ext import load_dataset, load_policy


@pytest.mark.parametrize("name", ["td3_bc", "dt"])
@on_simulated_gpus
def test_a_policy_with_an_encoder_is_replayed_and_is_copied_to_the_cpu(name):
    data = samples.spots()
    policy, _ = pipelines.train(name, 6, data=data, save=True)
    assert host.replays
    obs = data[:4]["obs"]
    np.testing.assert_allclose(load_policy(policy).predict(obs), load_policy("run").predict(obs), atol=1e-6)
    assert all(each.is_cuda for each in policy._algorithm.picture_encoder.parameters())


@pytest.mark.parametrize("name", ["bc", "iql"])
@on_simulated_gpus
def test_a_masked_mixed_action_is_replayed(name):
    table = heater.table(200).assign(may=lambda rows: rows["fuel"] + "|wood")
    data = load_dataset(table, columns={**heater.COLUMNS, "action_mask": "may"}, bandit=True)
    pipelines.train(name, 6, data=data, save=True)
    assert host.replays
    chosen = load_policy("run").predict(table)["fuel"]
    assert ((chosen == table["fuel"]) | (chosen == "wood")).all()
