"""A loaded policy's values of given actions."""

import numpy as np
import pipelines
import pytest
import samples
import torch

from ding_ext import OfflineDataset, OfflineError, load_policy
from ding_ext.algorithms.registry import algorithm_of


@pytest.mark.parametrize("name", ["td3_bc", "iql", "rebrac", "awac", "cql", "bcq", "edac", "fql"])
def test_they_are_the_critics_mean_in_the_logs_units(name):
    columns = samples.steps(action_size=1 if name == "td3_bc" else 2)
    obs, action = columns["obs"], 10 + 3 * columns["action"]
    data = OfflineDataset.from_arrays(**{**columns, "action": action})
    policy, _ = pipelines.train(name, 1, {"offline.reward_scale": 4.0}, data=data, save=True, evaluate=False)
    training = data.split(0.25)[0][:]
    seen = (torch.tensor(obs) - training["obs"].mean(0)) / training["obs"].std(0, correction=0)
    low, high = training["action"].aminmax(dim=0)
    values = algorithm_of(policy).q_values(seen, 2 * (torch.tensor(action) - low) / (high - low) - 1)
    expected = values.detach().reshape(-1, len(obs)).mean(0) / 4
    for rows in (1, len(obs)):
        np.testing.assert_allclose(load_policy("run").q_values(obs[:rows], action[:rows]), expected[:rows], atol=1e-5)


def test_a_critic_of_one_step_episodes_gives_the_logged_reward():
    random = np.random.default_rng(0)
    obs, action = random.normal(size=(400, 1)).astype("f4"), random.uniform(50, 70, (400, 1)).astype("f4")
    reward = 100 * (action - 60)[:, 0] + 300
    data = OfflineDataset.from_arrays(obs=obs, action=action, reward=reward, terminated=np.ones(400, bool))
    pipelines.train("rebrac", 200, data=data, save=True, evaluate=False)
    found = load_policy("run").q_values([[0.0]] * 3, [55, 60, 65])
    np.testing.assert_allclose(found, [-200, 300, 800], atol=120)


def test_a_chunk_is_valued_whole():
    pipelines.train("rebrac", 1, {"offline.action_chunk": 3}, save=True, evaluate=False)
    agent, obs = load_policy("run"), samples.steps()["obs"][:4]
    assert agent.q_values(obs, agent.predict(obs)).shape == (4,)
    with pytest.raises(OfflineError, match=r"shape \[4, 3, 2\]"):
        agent.q_values(obs, agent.predict(obs)[:, 0])


def test_discrete_ones_agree_with_action_values():
    columns = samples.steps(discrete=True)
    data = OfflineDataset.from_arrays(**{**columns, "action": 5 + 2 * columns["action"]})
    pipelines.train("discrete_cql", 1, data=data, save=True, evaluate=False)
    agent, obs = load_policy("run"), columns["obs"][:2]
    places = [agent.actions.index(action) for action in (7, 5)]
    np.testing.assert_allclose(agent.q_values(obs, [7, 5]), agent.action_values(obs)[[0, 1], places])
    with pytest.raises(OfflineError, match="no action 9"):
        agent.q_values(obs, [5, 9])


@pytest.mark.parametrize("name", ["bc", "flow_bc", "dt"])
def test_a_policy_with_no_critic_says_so(name):
    pipelines.train(name, 1, save=True, evaluate=False)
    with pytest.raises(OfflineError, match="has no critic"):
        load_policy("run").q_values(np.zeros((2, 3)), np.zeros((2, 2)))
