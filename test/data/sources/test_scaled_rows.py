"""Data that is not an OfflineDataset is scaled as the config asks, or refused. The truth is worked out with numpy."""

import h5py
import numpy as np
import pipelines
import pytest
import samples
import torch
from commands import succeed
from ding.utils.data import create_dataset
from ding.utils.data.dataset import D4RLDataset
from easydict import EasyDict
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from ding_ext import (
    OfflineCheckpointer,
    OfflineError,
    OfflineMemoryDataFetcher,
    OfflineStreamFetcher,
    OfflineTrainer,
    load_policy,
)
from ding_ext.evaluation.held_out import held_out_of
from ding_ext.spec.processor import Processor
from ding_ext.training.batches import BatchBuilder


def columns(seed=0):
    """Observations far from standard, and actions that leave [-1, 1]."""
    steps = samples.steps(seed=seed)
    obs, next_obs = ((steps[name] * [1, 10, 100] + 50).astype(np.float32) for name in ("obs", "next_obs"))
    named = {name: steps[name] for name in ("reward", "row")}
    return {**named, "obs": obs, "next_obs": next_obs, "action": 3 * steps["action"], "done": steps["terminated"]}


def rows_of(table):
    return [{name: values[row] for name, values in table.items()} for row in range(len(table["row"]))]


def first_batch(fetcher, data, **offline):
    cfg = {"policy": {"batch_size": 50}, "offline": offline}
    return pipelines.run(1, lambda: [fetcher(cfg, data)]).train_data


def train(name, data, steps, settings, fetcher=OfflineMemoryDataFetcher):
    cfg, policy, *_ = pipelines.set_up(name, settings)
    ctx = pipelines.run(
        steps, lambda: [fetcher(cfg, data), OfflineTrainer(cfg, policy), OfflineCheckpointer(cfg, policy)]
    )
    return policy, ctx.train_data


def held_out_batch(data):
    """All of the data, as the evaluator of the stored run gives it to the policy."""
    stored = pipelines.saved("run")["ding_ext"]
    build = BatchBuilder(stored["config"])
    _, held = next(held_out_of(data, 1000, build.wanted, 60).batches(0, None))
    return held.for_policy(build, Processor.from_state(stored["scaler"]), torch.device("cpu"))


class LikeRay:
    def __init__(self, batch):
        self.batch = batch

    def iter_batches(self, **_):
        yield self.batch


@pytest.mark.parametrize("kind", ["map-style", "iterator", "ray"])
def test_named_columns_are_scaled(kind):
    table = columns()
    fetcher = OfflineMemoryDataFetcher if kind == "map-style" else OfflineStreamFetcher
    data = {"map-style": rows_of(table), "iterator": [table], "ray": LikeRay(table)}[kind]
    batch = first_batch(fetcher, data, normalize_obs=True, scale_actions=True, reward_scale=2)
    obs, action, rows = table["obs"], table["action"], batch["row"]
    np.testing.assert_allclose(batch["next_obs"], (table["next_obs"][rows] - obs.mean(0)) / obs.std(0), atol=1e-4)
    np.testing.assert_allclose(batch["action"], 2 * (action[rows] - action.min(0)) / np.ptp(action, 0) - 1, atol=1e-5)
    np.testing.assert_allclose(batch["reward"], 2 * table["reward"][rows])


@pytest.mark.parametrize("setting", ["normalize_obs", "scale_actions"])
def test_rows_that_cannot_be_scaled_are_refused(setting):
    tuples = TensorDataset(torch.ones(8, 3), torch.ones(8, 2))
    misnamed = {"state": np.ones((8, 3)), "action": np.ones((8, 2))}
    for fetcher, data, reason in [
        (OfflineMemoryDataFetcher, tuples, "are tuples"),
        (OfflineStreamFetcher, DataLoader(tuples, 4), "are tuples"),
        (OfflineStreamFetcher, LikeRay(misnamed), "do not have both"),
    ]:
        with pytest.raises(OfflineError, match=f"offline.{setting} needs .* {reason}"):
            first_batch(fetcher, data, **{setting: True})


def test_a_map_style_dataset_is_left_alone_unless_asked_and_says_that_its_actions_are_out_of_reach():
    table = columns()
    with pytest.warns(UserWarning, match="Set offline.scale_actions"):
        batch = first_batch(OfflineMemoryDataFetcher, rows_of(table))
    assert batch["action"].tolist() == table["action"][batch["row"]].tolist()


def test_a_scaled_map_style_dataset_resumes_exactly_and_its_held_out_rows_are_scaled_alike():
    table, other = columns(), columns(seed=1)
    whole = train("td3_bc", rows_of(table), 8, {"exp_name": "whole"})[0]
    train("td3_bc", rows_of(table), 4, {})
    resumed = train("td3_bc", rows_of(table), 8, {"offline.resume": True})[0]
    pipelines.assert_same_bits(pipelines.weights(whole), pipelines.weights(resumed))
    expected = (other["obs"] - table["obs"].mean(0)) / table["obs"].std(0)
    np.testing.assert_allclose(held_out_batch(rows_of(other))["obs"], expected, atol=1e-4)
    with pytest.raises(OfflineError, match="tuples cannot be scaled"):
        held_out_batch(TensorDataset(torch.ones(8, 3)))


def stock_dataset(kind, table, normalised=True):
    if kind == "d4rl":  # its constructor needs the d4rl package, so this takes the constructor's steps
        names = dict(observations="obs", next_observations="next_obs", actions="action", rewards="reward")
        arrays = {"terminals": table["done"], **{theirs: table[ours] for theirs, ours in names.items()}}
        dataset = D4RLDataset.__new__(D4RLDataset)
        dataset._data = []
        dataset._cal_statistics(arrays, None, add_action_buffer=False)
        dataset._load_d4rl(dataset._normalize_states(arrays) if normalised else arrays)
        return dataset
    with h5py.File("log.h5", "w") as file:
        file.update(table)
    norm_obs = dict(use_norm=normalised, offline_stats=dict(use_offline_stats=True))
    cfg = dict(env=dict(norm_obs=norm_obs), policy=dict(collect=dict(data_type="hdf5", data_path="log.h5")))
    return create_dataset(EasyDict(cfg))


@pytest.mark.parametrize("normalize_obs", [False, True])
@pytest.mark.parametrize("kind", ["hdf5", "d4rl", "subset", "loader"])
def test_di_engines_statistics_are_applied_once_in_training_and_again_in_acting(kind, normalize_obs):
    table = columns()
    mean, std = table["obs"].mean(0), table["obs"].std(0) + 1e-3
    data = stock_dataset(kind, table)
    data = {"subset": Subset(data, range(40)), "loader": DataLoader(data, 16)}.get(kind, data)
    settings = {"offline.normalize_obs": normalize_obs, "offline.scale_actions": False}
    policy, batch = train(
        "bc", data, 3, settings, OfflineStreamFetcher if kind == "loader" else OfflineMemoryDataFetcher
    )
    normalised = (table["obs"] - mean) / std
    assert set(map(tuple, batch["obs"].tolist())) <= set(map(tuple, normalised.tolist()))
    expected = policy._model(torch.tensor(normalised))["action"].detach()
    np.testing.assert_allclose(load_policy("run").predict(table["obs"]), expected, atol=1e-5)
    other = columns(seed=1)
    held = held_out_batch(stock_dataset(kind, other))
    np.testing.assert_allclose(held["obs"], (other["obs"] - mean) / std, atol=1e-4)
    if kind == "hdf5" and not normalize_obs:
        succeed("export", "run", "policy.pt2")
        exported = torch.export.load("policy.pt2").module()(torch.tensor(table["obs"]))
        np.testing.assert_allclose(exported.detach(), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["hdf5", "d4rl"])
def test_statistics_that_di_engine_has_not_applied_are_not_adopted(kind):
    table = columns()
    settings = {"offline.normalize_obs": False, "offline.scale_actions": False}
    policy, _ = train("bc", stock_dataset(kind, table, normalised=False), 1, settings)
    expected = policy._model(torch.tensor(table["obs"]))["action"].detach()
    np.testing.assert_allclose(load_policy("run").predict(table["obs"]), expected, atol=1e-5)


def test_the_trajectory_datasets_statistics_are_adopted():
    table = columns()
    with h5py.File("log.hdf5", "w") as file:
        file.update(observations=table["obs"], actions=table["action"] / 3, rewards=table["reward"])
        file.update(terminals=table["row"] % 30 == 29, timeouts=np.zeros(len(table["row"]), bool))
    options = dict(data_dir_prefix="log.hdf5", rtg_scale=1, context_len=4, env_type="mujoco")
    data = create_dataset(EasyDict(dataset=options, policy=dict(collect=dict(data_type="d4rl_trajectory"))))
    policy, batch = train("dt", data, 3, {"offline.scale_actions": False, "policy.rtg_target": 0.0})
    normalised = (table["obs"] - table["obs"].mean(0)) / (table["obs"].std(0) + 1e-6)
    for states in (batch[1], held_out_batch(data)[1]):
        assert np.abs(states.numpy().reshape(-1, 1, 3) - normalised).sum(2).min(1).max() < 1e-4
    first_steps = (
        torch.zeros(5, 1).long(),
        torch.tensor(normalised[:5, None]),
        torch.zeros(5, 1, 2),
        torch.zeros(5, 1, 1),
    )
    expected = policy._model.eval()(*first_steps)[1][:, 0].detach()
    np.testing.assert_allclose(load_policy("run").predict(table["obs"][:5]), expected, atol=1e-5)


def test_datasets_that_were_normalised_apart_are_not_joined():
    data = stock_dataset("hdf5", columns())
    with pytest.raises(OfflineError, match="normalised each of these"):
        first_batch(OfflineMemoryDataFetcher, ConcatDataset([data, data]))
    with pytest.raises(OfflineError, match="cannot share a batch"):
        first_batch(OfflineStreamFetcher, [DataLoader(data, 8), samples.dataset()], mix=[1, 1])
