"""What a script that comes from DI-engine's own middleware brings along: its seed, and its environments."""

import pickle
import random
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pipelines
import pytest
import samples
import torch
from commands import succeed
from ding.envs import BaseEnvManager, BaseEnvManagerV2, DingEnvWrapper, SubprocessEnvManagerV2
from ding.framework import OfflineRLContext
from pipelines import assert_same_bits, weights

import ding_ext
from ding_ext import OfflineError, OfflineEvaluator, OfflineMemoryDataFetcher, OfflineTrainer, make_policy
from dizoo_examples import pendulum_log


def generators():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def made_and_run(steps=4, then=(), **settings):
    """ReBRAC draws noise in each update."""
    cfg, policy = make_policy("rebrac", samples.dataset(), seed=1, batch_size=8, **settings)
    training = samples.dataset().split(0.1, seed=1)[0]
    parts = [(OfflineMemoryDataFetcher, training), (OfflineTrainer, policy)]
    parts += [(ding_ext.OfflineCheckpointer, policy)] * ("exp_name" in settings)
    pipelines.run(steps, lambda: [*(kind(cfg, given) for kind, given in parts), *then])
    return weights(policy)


def test_make_policys_seed_gives_the_commands_weights_whatever_the_user_has_drawn():
    flags = "--policy=rebrac", "--seed=1", "--steps=4", "--out=command", "--set=policy.learn.batch_size=8"
    succeed("train", "--data", samples.write_d4rl("log.h5", samples.steps()), *flags)
    for _ in range(2):
        torch.rand(1)
        before = generators()
        assert_same_bits(made_and_run(), dict(pipelines.saved("command")["model"]))
        assert generators() == before


def test_a_made_policy_resumes_exactly_and_gives_the_generators_back_after_an_error():
    before = generators()
    with pytest.raises(ZeroDivisionError):
        made_and_run(exp_name="run", checkpoint_every=2, then=[pipelines.crash_at(3)])
    assert generators() == before
    assert_same_bits(made_and_run(exp_name="run", resume=True), made_and_run())
    assert generators() == before


def trained_by_hand():
    cfg, policy = make_policy("rebrac", samples.dataset(), seed=1, batch_size=8)
    fetcher = OfflineMemoryDataFetcher(cfg, samples.dataset().split(0.1, seed=1)[0])
    trainer, ctx = OfflineTrainer(cfg, policy), OfflineRLContext()
    for _ in range(4):
        torch.rand(1)
        before = generators()
        fetcher(ctx)
        trainer(ctx)
        assert generators() == before
    trainer.close()
    return weights(policy)


def test_the_same_when_the_middleware_are_called_by_hand():
    assert_same_bits(trained_by_hand(), trained_by_hand())


def pendulum(gravity=10.0):
    return gymnasium.make("Pendulum-v1", g=gravity, max_episode_steps=15)


def manager(kind, *makers):
    return kind([lambda make=make: DingEnvWrapper(make()) for make in makers], kind.default_config())


def trained_with(middleware, **settings):
    data = samples.dataset(action_size=1)
    cfg, policy = make_policy("rebrac", data, hidden_sizes=[16], batch_size=8, env_actions="as_logged", **settings)
    parts = lambda: [OfflineMemoryDataFetcher(cfg, data), OfflineTrainer(cfg, policy)]  # noqa: E731
    return pipelines.run(4, lambda: [*parts(), middleware(cfg, policy), ding_ext.OfflineCheckpointer(cfg, policy)])


def return_of(policy, env, seed):
    obs, total, truncated = env.reset(seed=seed)[0], 0, False
    while not truncated:
        obs, reward, _, truncated, _ = env.step(policy.predict(obs[None])[0])
        total += reward
    return total


@pytest.mark.parametrize("kind", [None, BaseEnvManager, BaseEnvManagerV2, SubprocessEnvManagerV2])
def test_the_evaluator_plays_a_function_or_each_of_a_managers_in_turn(kind):
    makers = [pendulum] if kind is None else [pendulum, partial(pendulum, 2.0)]
    env = pendulum if kind is None else manager(kind, *makers)
    before = generators()
    ctx = trained_with(partial(OfflineEvaluator, held_out=None, env=env), eval_episodes=3, exp_name="run")
    assert generators() == before
    returns = [return_of(ding_ext.load_policy("run"), makers[seed % len(makers)](), seed) for seed in range(3)]
    assert ctx.eval_value == pytest.approx(np.mean(returns), rel=1e-4)


def test_the_collector_takes_the_same_steps_from_a_manager_as_from_a_function():
    for name, env in {"function": pendulum, "manager": manager(BaseEnvManagerV2, pendulum)}.items():
        trained_with(partial(ding_ext.OnlineCollector, env=env), online_warm_up=20, exp_name=name)
    first, second = (ding_ext.load_dataset(f"{name}/online") for name in ("function", "manager"))
    assert first.episode_lengths.tolist() == second.episode_lengths.tolist() == [15, 5]
    for column in ("obs", "action", "reward", "done"):
        np.testing.assert_allclose(first[:][column], second[:][column], rtol=1e-6)


@pytest.mark.parametrize("wrapper", [gymnasium.Wrapper, DingEnvWrapper])
def test_a_function_that_gives_one_environment_again_and_again_is_refused(wrapper):
    with pytest.raises(OfflineError, match="a new one each time"):
        trained_with(partial(OfflineEvaluator, held_out=None, env=partial(wrapper, pendulum())))


@pytest.mark.slow
def test_the_example_runs_before_and_after(monkeypatch):
    pendulum_log.record(Path("runs/pendulum.hdf5"), episodes=5)
    monkeypatch.setenv("STEPS", "5")
    script = Path(pendulum_log.__file__).with_name("porting.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert re.search(r"(?s)Before: return -\d+.*After: return -\d+", done.stdout), done.stderr
    before = torch.load("runs/before/ckpt/eval.pth.tar", weights_only=False)
    assert before["model"].keys() == pipelines.saved("runs/after")["model"].keys()
