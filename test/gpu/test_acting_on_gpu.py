"""An encoder in front, and a policy in memory, on a simulated GPU."""

import numpy as np
import pipelines
import pytest
import samples
from forks import on_simulated_gpus
from simulated_gpu import host

from ding_ext import load_policy


@pytest.mark.parametrize("name", ["td3_bc", "dt"])
@on_simulated_gpus
def test_a_policy_with_an_encoder_is_replayed_and_is_copied_to_the_cpu(name):
    data = samples.spots()
    policy, _ = pipelines.train(name, 6, data=data, save=True)
    assert host.replays
    obs = data[:4]["obs"]
    np.testing.assert_allclose(load_policy(policy).predict(obs), load_policy("run").predict(obs), atol=1e-6)
    assert all(each.is_cuda for each in policy._algorithm.picture_encoder.parameters())
