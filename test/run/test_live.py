"""`load_policy` on a policy that is still in memory."""

import pickle

import numpy as np
import pipelines
import pytest
import samples
import torch

from ding_ext import OfflineError, OfflineMemoryDataFetcher, OfflineTrainer, load_policy, make_policy

OBS = samples.steps()["obs"][:9]


@pytest.mark.parametrize("name", ["td3_bc", "cql", "discrete_cql", "dt", "flow_bc", "own"])
def test_a_trained_policy_acts_as_its_run_does(name):
    policy, _ = pipelines.train(name, 2, evaluate=False, save=True)
    stored = load_policy("run", model=pipelines.OwnModel() if name == "own" else None)
    live = pickle.loads(pickle.dumps(load_policy(policy.learn_mode)))
    np.testing.assert_array_equal(live.predict(OBS), stored.predict(OBS))
    assert policy._model.training


def test_it_is_a_copy_and_taking_it_leaves_training_as_it_was():
    data, taken = samples.dataset(), []
    (cfg, policy), (same_cfg, undisturbed) = (make_policy("bc", data, batch_size=16) for _ in range(2))
    untrained = load_policy(policy)
    before = untrained.predict(OBS)

    def take(ctx):
        taken.append(load_policy(policy))

    pipelines.run(3, lambda: [OfflineMemoryDataFetcher(cfg, data), OfflineTrainer(cfg, policy), take])
    pipelines.run(3, lambda: [OfflineMemoryDataFetcher(same_cfg, data), OfflineTrainer(same_cfg, undisturbed)])
    pipelines.assert_same_bits(pipelines.weights(policy), pipelines.weights(undisturbed))
    np.testing.assert_array_equal(untrained.predict(OBS), before)
    assert len({each.predict(OBS).tobytes() for each in (untrained, *taken)}) == 4
    torch.testing.assert_close(untrained.actor.processor.obs_scales, taken[0].actor.processor.obs_scales)


def test_a_policy_that_took_a_runs_weights_has_its_scaling():
    pipelines.train("iql", 2, evaluate=False, save=True)
    policy = pipelines.set_up("iql")[1]
    stored = load_policy("run", policy=policy)
    np.testing.assert_array_equal(load_policy(policy).predict(OBS), stored.predict(OBS))


def test_what_is_not_known_or_cannot_apply_is_said():
    policy = pipelines.set_up("bc")[1]
    with pytest.warns(match="no scaling is known"):
        actions = load_policy(policy).predict(OBS)
    np.testing.assert_array_equal(actions, policy._model(torch.tensor(OBS))["action"].detach())
    with pytest.raises(OfflineError, match="Pass it alone"):
        load_policy(policy, "best")
    with pytest.raises(OfflineError, match="not a int"):
        load_policy(3)
