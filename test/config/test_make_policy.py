"""A config and a policy from a log and a name, and the bounds on settings."""

from pathlib import Path

import numpy as np
import pipelines
import pytest
import samples
import torch
import yaml
from commands import call, refuse, succeed
from ding.config import compile_config
from ding.model import ContinuousQAC
from ding.policy import TD3BCPolicy
from ding.utils import MODEL_REGISTRY
from easydict import EasyDict
from pipelines import assert_same_bits, metrics, saved

import ding_ext
from ding_ext import OfflineError, make_policy
from ding_ext.algorithms import BUILT_IN
from ding_ext.algorithms.registry import named_algorithms
from ding_ext.config.plain import encode
from ding_ext.settings import Settings


def log(**options):
    return samples.write_d4rl("log.h5", samples.steps(**{"lengths": [6] * 8, **options}))


def test_a_script_gets_the_commands_config_and_weights():
    flags = ["--set=policy.learn.expectile=0.9", "--set=policy.learn.batch_size=8", "--set=offline.eval_every=2"]
    succeed("train", "--data", log(), "--policy", "iql", "--seed", 3, "--steps", 4, "--out", "command", *flags)
    data, before = ding_ext.load_dataset("log.h5"), torch.get_rng_state()
    cfg, policy = make_policy("iql", data, seed=3, expectile=0.9, learn=dict(batch_size=8), eval_every=2, steps=4)
    assert torch.get_rng_state().equal(before)
    stored = yaml.safe_load(Path("command/config.yaml").read_text())
    del stored["policy"]["collect"]["data_path"]
    assert encode(cfg) == {**stored, "exp_name": "runs/iql-seed3"}
    training = data.split(0.1, seed=3)[0]
    pipelines.run(4, lambda: [ding_ext.OfflineMemoryDataFetcher(cfg, training), ding_ext.OfflineTrainer(cfg, policy)])
    assert_same_bits(pipelines.weights(policy), dict(saved("command")["model"]))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("iql", {"expectil": 0.9}, "Did you mean expectile"),
        ("iql", {"time_limit": 5}, "Pass it to load_dataset"),
        ("iql", {"learning_rate_critic": -1}, "policy.learn.learning_rate_critic must be a number, at least 0, not -1"),
        ("iql", {"expectile": 5}, "policy.learn.expectile must be a number, above 0 and below 1, not 5"),
        ("iql", {"hidden_sizes": [64, 0]}, "policy.model.hidden_sizes must be"),
        ("iql", {"seed": 2**32}, "seed must be below"),
        ("dt", {"n_heads": 7}, "policy.model.n_heads is 7"),
        ("cql", {"num_actions": 0}, "policy.learn.num_actions must be"),
        ("cql", {"with_lagrange": True}, "positive policy.learn.lagrange_thresh"),
        ("edac", {"ensemble_num": 1}, "ensemble_num must be 2 or more"),
        ("bc", {"optimizer": "Lion"}, "one of Adam, SGD"),
        ("discrete_cql", {}, "These can: bc, td3_bc"),
        ("rebrak", {}, "Did you mean rebrac"),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, settings, message):
    with pytest.raises(OfflineError, match=message):
        make_policy(name, samples.dataset(), **settings)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_declared_setting_refuses_text_and_what_is_past_its_bounds(name):
    for key, setting in named_algorithms()[name].settings.items():
        data = samples.dataset(discrete=name.startswith("discrete_") or "for discrete actions" in setting.help)
        data, text = samples.spots() if "for pictures" in setting.help else data, ["much"] * (setting.kind is not str)
        low = [bound - 1 for bound in (setting.above, setting.at_least) if bound is not None]
        for value in (*text, float("nan"), *low, *(bound + 1 for bound in (setting.below, setting.at_most) if bound)):
            with pytest.raises(OfflineError, match=f"policy.{key} must be"):
                make_policy(name, data, policy=pipelines.nested(key, value))


def test_each_choice_of_bcs_optimiser_builds():
    for name in ("SGD", "Adam"):
        assert type(make_policy("bc", samples.dataset(), optimizer=name)[1]._optimizer).__name__ == name


def test_the_bounds_hold_for_the_command_and_for_a_policy_built_by_hand():
    assert "seed must be below" in refuse("train", "--data", log(), "--policy", "iql", "--set=seed=4294967296")
    model = dict(obs_shape=3, action_shape=2)
    cfg = compile_config(
        EasyDict(policy=dict(model=model, learn=dict(expectile=5))), policy=ding_ext.IQLPolicy, save_cfg=False
    )
    with pytest.raises(OfflineError, match=r"policy\.learn\.expectile must be"):
        ding_ext.IQLPolicy(cfg.policy)
    cfg = compile_config(EasyDict(policy=dict(model=model, learn=dict(alpha=-1))), policy=TD3BCPolicy, save_cfg=False)
    with pytest.raises(OfflineError, match=r"policy\.learn\.alpha must be"):
        ding_ext.OfflineTrainer(cfg, TD3BCPolicy(cfg.policy, enable_field=["learn", "eval"]))


def test_a_model_of_ones_own_keeps_its_own_meaning_and_defaults():
    @MODEL_REGISTRY.register("deeper")
    class Deeper(ContinuousQAC):
        def __init__(self, obs_shape, action_shape, actor_head_hidden_size, actor_head_layer_num=3, **others):
            super().__init__(
                obs_shape, action_shape, "regression", True, actor_head_hidden_size[0], actor_head_layer_num
            )

    cfg, policy = make_policy("td3_bc", samples.dataset(), model=dict(type="deeper", actor_head_hidden_size=[8]))
    ding_ext.OfflineTrainer(cfg, policy)
    assert sum(isinstance(layer, torch.nn.Linear) for layer in policy._model.actor.modules()) == 5


def test_di_engines_own_settings_are_used_refused_or_said_to_have_no_effect():
    flags = ["train", "--data", log(), "--policy", "td3_bc", "--set=policy.learn.batch_size=4"]
    theirs = ["eval.evaluator.eval_freq=2", "learn.learner.train_iterations=5", "random_collect_size=9"]
    code, _, errors = call(*flags, "--out", "run", *(f"--set=policy.{each}" for each in theirs))
    assert not code and errors.count("\n") == 1 and "policy.random_collect_size is for DI-engine's online" in errors
    assert [line["train_iter"] for line in metrics("run", "eval")] == [2, 4, 5]
    assert "offline.resume" in refuse(*flags, "--set=policy.learn.learner.hook.load_ckpt_before_run=old.pth.tar")


def test_the_same_in_a_script():
    cfg, policy, training, held_out = pipelines.set_up("td3_bc")
    cfg.policy.eval.evaluator.eval_freq, scored = 3, []
    parts = [(ding_ext.OfflineMemoryDataFetcher, training), (ding_ext.OfflineTrainer, policy)]
    parts.append((ding_ext.OfflineEvaluator, policy, held_out))
    note = lambda ctx: ctx.eval_output and scored.append(ctx.train_iter)  # noqa: E731
    pipelines.run(7, lambda: [*(kind(cfg, *given) for kind, *given in parts), note])
    assert scored == [3, 6, 7]
    cfg.policy.learn.learner.hook.load_ckpt_before_run = "old.pth.tar"
    with pytest.raises(OfflineError, match=r"offline\.resume"):
        ding_ext.OfflineTrainer(cfg, policy)


def test_keep_best_is_refused_where_there_are_no_whole_episodes():
    episodes, rows = samples.episodes_of(samples.steps()), list(samples.dataset())
    cfg = {"policy": {"batch_size": 4}, "offline": {"keep_best": 0.5}}
    memory, stream = ding_ext.OfflineMemoryDataFetcher, ding_ext.OfflineStreamFetcher
    for fetcher, data in ((memory, ding_ext.TrainingData(episodes=episodes)), (memory, rows), (stream, episodes)):
        with pytest.raises(OfflineError, match=r"offline\.keep_best needs"):
            fetcher(cfg, data)


def test_the_command_lists_every_setting_with_its_help():
    overview = succeed("settings")
    assert all(
        f"offline.{name} = " in overview and field.description in overview
        for name, field in Settings.model_fields.items()
    )
    for name in BUILT_IN:
        listing, settings = succeed("settings", name), named_algorithms()[name].settings
        assert name in overview and all(
            f"policy.{key} = " in listing and each.help in listing for key, each in settings.items()
        )


def test_a_decision_transformer_is_sized_for_a_long_episode():
    data = samples.dataset(lengths=[5000, 5000])
    policy, ctx = pipelines.train("dt", 8, {"offline.eval_batches": 1}, data=data)
    assert policy._model.embed_timestep.num_embeddings == 5000 and np.isfinite(ctx.train_output["total_loss"])
    for accelerate in (True, False):  # as when a stream's first files, or a model of the user's own, are shorter
        settings = {"policy.model.max_timestep": 100, "offline.accelerate": accelerate}
        assert pipelines.train("dt", 2, settings, data=data, evaluate=False)[1].train_iter == 2
