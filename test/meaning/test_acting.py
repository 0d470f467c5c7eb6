"""A policy acts in the units, and on the history, that it was trained with."""

from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pipelines
import pytest
import torch
import yaml
from commands import refuse, succeed
from ding.envs import BaseEnvManagerV2, DingEnvWrapper
from ding.framework.middleware import interaction_evaluator
from easydict import EasyDict
from gymnasium import spaces
from learned import trained
from torch import nn

import ding_ext
from ding_ext import Algorithm, OfflineDataset, OfflineError, load_dataset, load_policy, make_policy


class Follow(gymnasium.Env):
    """Ten steps, each of which costs the distance between the action and a target that the observation gives."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def show(self):
        self.target = self.np_random.uniform(-2, 2)
        return np.array([100 + 10 * self.target], np.float32)

    def step(self, action):
        reward, self.time = -abs(float(np.ravel(action)[0]) - self.target), self.time + 1
        return self.show(), reward, False, self.time == 10, {}


gymnasium.register("Follow-v0", Follow, max_episode_steps=10)


def following(unit=1.0):
    """A log of the best actions, which earn 0 where random ones earn about -13."""
    target = np.random.default_rng(0).uniform(-2, 2, (1000, 1))
    ends = np.arange(1000) % 10 == 9
    return dict(obs=100 + 10 * target, action=unit * target, reward=np.zeros(1000), terminated=ends)


def test_a_decision_transformer_earns_the_best_return_of_a_log_with_small_rewards():
    random = np.random.default_rng(0)
    level = random.uniform(0, 0.99, 200).repeat(10)
    columns = dict(obs=random.normal(size=(2000, 2)), action=level[:, None], reward=level / 10)
    log = OfflineDataset.from_arrays(**columns, terminated=np.arange(2000) % 10 == 9)
    policy, earned, reward = trained("dt", log, 400), 0, None
    for _ in range(10):
        reward = policy.predict(random.normal(size=(20, 2)), reward=reward)[:, 0] / 10
        earned += reward.mean()
    assert earned > 0.9


def test_a_script_with_a_fetcher_of_its_own_gets_the_scaling_too():
    log = OfflineDataset.from_arrays(**following())
    cfg, policy = make_policy("bc", log, exp_name="run", learning_rate=0.003)

    def fetch(ctx):
        ctx.train_data = log[np.random.default_rng(ctx.train_iter).integers(len(log), size=64)]

    pipelines.run(300, lambda: [fetch, ding_ext.OfflineTrainer(cfg, policy), ding_ext.OfflineCheckpointer(cfg, policy)])
    np.testing.assert_allclose(load_policy("run").predict([[84.0], [116.0]]), [[-1.6], [1.6]], atol=0.15)


def test_with_neither_our_fetcher_nor_our_trainer_the_scaling_is_refused():
    cfg, policy = make_policy("bc", OfflineDataset.from_arrays(**following()), exp_name="run")
    with pytest.raises(OfflineError, match=r"scal.*OfflineMemoryDataFetcher"):
        pipelines.run(1, lambda: [ding_ext.OfflineCheckpointer(cfg, policy)])


@pytest.mark.parametrize("settings", [{}, {"frame_stack": 2}, {"action_chunk": 2, "chunk_steps": 1}])
def test_di_engines_evaluator_plays_the_policy_in_the_logs_units(settings):
    log = OfflineDataset.from_arrays(**following())
    cfg, policy = make_policy("bc", log, exp_name="run", learning_rate=0.003, **settings)
    cfg.env = EasyDict(n_evaluator_episode=4, stop_value=1)
    cfg.policy.eval.evaluator.eval_freq = 299
    envs = BaseEnvManagerV2(
        [lambda: DingEnvWrapper(gymnasium.make("Follow-v0"))] * 2, BaseEnvManagerV2.default_config()
    )

    def middleware():
        evaluate = interaction_evaluator(cfg, policy.eval_mode, envs)  # before the fetcher, as dizoo's scripts have it
        return [evaluate, ding_ext.OfflineMemoryDataFetcher(cfg, log), ding_ext.OfflineTrainer(cfg, policy)]

    assert pipelines.run(300, middleware).last_eval_value > -1.5


def test_actions_that_look_normalised_wait_for_the_user_to_say_what_they_mean():
    np.savez("log.npz", **following(unit=0.5))
    train = "train", "--data=log.npz", "--policy=bc", "--steps=300", "--env=Follow-v0"
    assert "offline.env_actions=rescaled" in refuse(*train, "--out=unsaid", after_warnings=True)
    returns = {}
    for meaning in ("rescaled", "as_logged"):
        succeed(*train, f"--out={meaning}", f"--set=offline.env_actions={meaning}")
        returns[meaning] = pipelines.metrics(meaning, "eval/")[-1]["eval/episode_return"]
    assert returns["rescaled"] > -1 and returns["as_logged"] == pytest.approx(-5, abs=1)
    succeed("collect", "Follow-v0", "again.npz", "--policy=rescaled", "--episodes=5")
    again = load_dataset("again.npz")
    assert again.episode_returns.mean() > -1 and again[:]["action"].abs().max() <= 1


class Recurrent(nn.Module):
    def __init__(self, obs_shape, action_shape):
        super().__init__()
        self.memory, self.head = nn.GRU(obs_shape, 16, batch_first=True), nn.Linear(16, action_shape)

    def forward(self, windows):
        return self.head(self.memory(windows)[0])


@ding_ext.register_algorithm("recurrent_bc")
class RecurrentBC(Algorithm):
    networks = Recurrent
    batch_spec = Algorithm.BatchSpec(columns=("obs", "action"), window=8)

    def set_up(self):
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.02)

    def losses(self, batch):
        return {"loss": ((self.model(batch["obs"]) - batch["action"]).square()[..., 0] * batch["mask"]).mean()}

    def update(self, batch):
        losses = self.losses(batch)
        self.step(self.optimizer, losses["loss"])
        return losses

    def act(self, obs):
        return self.model(obs)


def echoes():
    """Episodes of 12 steps, whose action is the signal of the step before; at the start, its own."""
    signal = pd.Series(np.random.default_rng(0).uniform(-1, 1, 2400))
    before = signal.groupby(signal.index // 12).shift().fillna(signal)
    sky = np.where(signal.index % 5, "sun", "rain")
    return pd.DataFrame({"signal": signal, "sky": sky, "action": before, "reward": 0.0, "episode": signal.index // 12})


def test_an_algorithm_with_a_window_acts_on_it_in_predict_and_in_its_export():
    echoes().to_csv("log.csv", index=False)
    succeed("train", "--data=log.csv", "--column=obs=signal", "--policy=recurrent_bc", "--steps=200", "--out=run")
    policy, signal = load_policy("run"), np.random.default_rng(1).uniform(-1, 1, (30, 12))
    actions = [policy.predict({"signal": signal[:, step]}, reward=np.zeros(30) if step else None) for step in range(12)]
    assert np.abs(np.stack(actions, 1)[:, 1:] - signal[:, :-1]).mean() < 0.15  # guessing 0 gives 0.5
    np.testing.assert_allclose(policy.predict({"signal": signal[:, -8:]}), actions[-1], atol=1e-6)
    succeed("export", "run", "policy.pt2")
    windows = torch.tensor(signal[:, :8], dtype=torch.float32).index_fill(1, torch.arange(3, 8), torch.inf)
    exported = torch.export.load(Path("policy.pt2")).module()(windows, torch.full((30,), 3))
    np.testing.assert_allclose(exported.detach(), actions[2], atol=1e-5)


def test_stacked_frames_of_a_table_come_by_name():
    policy = trained("bc", load_dataset(echoes(), columns={"obs": ["signal", "sky"]}), 400, frame_stack=2)
    earlier, now = {"signal": [0.7, -0.5], "sky": ["sun", "rain"]}, {"signal": [0.1, 0.2], "sky": ["sun", "Sun "]}
    np.testing.assert_allclose(policy.predict(pd.DataFrame(earlier)), [0.7, -0.5], atol=0.1)  # an episode's start
    continued = policy.predict(now, reward=[0, 0])
    np.testing.assert_allclose(continued, [0.7, -0.5], atol=0.1)
    stacked = pd.DataFrame({name: list(zip(earlier[name], now[name], strict=True)) for name in now})
    np.testing.assert_array_equal(policy.predict(stacked), continued)
    np.testing.assert_array_equal(policy.predict(np.array([[[0.7, 1], [0.1, 1]], [[-0.5, 0], [0.2, 1]]])), continued)
    with pytest.raises(OfflineError, match=r"\[B, 2, 2\]"):
        policy.predict(np.array([[0.7, 1], [0.1, 1]]))


def test_an_actor_keeps_nothing_between_calls():
    actor = trained("dt", OfflineDataset.from_arrays(**{**following(), "reward": np.ones(1000)})).actor
    first, other = np.array([[90.0]]), np.array([[110.0], [95.0]])
    _, state = actor.act(first, None)
    wanted, _ = actor.act(first, state, [1.0])
    actor.act(other, None)
    assert actor.act(first, state, [1.0])[0] == wanted != actor.act(first, None)[0]


def test_starting_from_a_run_imports_no_module_that_its_config_names(monkeypatch):
    log = OfflineDataset.from_arrays(**following())
    trained("bc", log, folder="run")
    Path("planted.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(".")
    config = Path("run/config.yaml")
    stored = yaml.safe_load(config.read_text())
    stored["policy"]["model"]["import_names"] = ["planted"]
    config.write_text(yaml.safe_dump(stored))
    cfg, _ = make_policy("bc", log, init_from="run")
    assert "planted" in config.read_text() and "planted" not in str(cfg) and not Path("ran").exists()
