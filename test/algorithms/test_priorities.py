"""Every critic gives each row's absolute TD error when it is asked to."""

import numpy as np
import pipelines
import pytest
import torch

from ding_ext import OfflineMemoryDataFetcher, OfflineTrainer
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.batches import of_action
from ding_ext.algorithms.registry import algorithm_of
from ding_ext.training.outputs import scalars

CRITICS = ["td3_bc", "rebrac", "iql", "awac", "cql", "discrete_cql", "discrete_iql", "bcq", "edac", "fql"]


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("name", CRITICS)
def test_with_no_discount_the_priority_is_the_critics_distance_from_the_reward(name, accelerate):
    discount = "policy.discount_factor" if name == "discrete_cql" else "policy.learn.discount_factor"
    cfg, policy, training, _ = pipelines.set_up(name, {discount: 0.0, "offline.accelerate": accelerate})
    algorithm, expected, found = algorithm_of(policy), [], []

    @torch.no_grad()
    def foresee(ctx):
        adapter_of(algorithm).wants_priorities = True
        batch = adapter_of(algorithm).batch(ctx.train_data)
        if name == "discrete_iql":  # its q_values are those of averaged weights
            values = of_action(algorithm.model.q_table(batch["obs"]), batch["action"])
        else:
            values = algorithm.q_values(batch["obs"], batch["action"])
        expected.append((values - batch["reward"]).abs().view(-1, 16).mean(0).numpy())

    def note(ctx):
        found.append(ctx.train_output["priority"])
        assert "priority" not in scalars(ctx.train_output)

    pipelines.run(4, lambda: [OfflineMemoryDataFetcher(cfg, training), foresee, OfflineTrainer(cfg, policy), note])
    np.testing.assert_allclose(np.array(found), np.array(expected), atol=1e-5)
