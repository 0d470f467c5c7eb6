"""What holds for every policy. test/distributed/test_learners.py runs the same list on two learners."""

import copy
import pickle

import numpy as np
import pipelines
import pytest
import samples
import torch
from ding.framework import OfflineRLContext
from pipelines import POLICIES, assert_same_bits, crash_at, metrics, weights

from ding_ext import OfflineDataset, OfflineMemoryDataFetcher, OfflineTrainer, load_policy
from ding_ext.algorithms.adapter import (
    adapter_of,
)
from ding_ext.algorithms.engine import parameters_of
from ding_ext.algorithms.registry import algorithm_of
from ding_ext.errors import DataError
from ding_ext.training.speed import layers, native, replay
from ding_ext.training.state import capture, stock_state
from ding_ext.training.traversal import find, named_parameters

pytestmark = pytest.mark.parametrize("name", POLICIES)


def whole_state(policy):
    """Every tensor and number, with where it is."""
    leaves = torch.utils._pytree.tree_flatten_with_path(capture(policy))[0]
    return {str(path): leaf.tolist() if torch.is_tensor(leaf) else leaf for path, leaf in leaves}


def gradients_at_each_step(name, settings, steps=2, batch_size=300):
    """With a learning rate of 0 the weights stay, and the first moments show the gradients that each step saw."""
    key = "policy.batch_size" if "dt" in name else "policy.learn.batch_size"
    cfg, policy, training, _ = pipelines.set_up(name, {key: batch_size, **settings})
    for optimizer in find(policy, torch.optim.Optimizer).values():
        for group in optimizer.param_groups:
            group["lr"] = 0.0
    pipelines.run(steps, lambda: [OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy)])
    return {
        f"{path} {index}": state["exp_avg"] if "exp_avg" in state else state["square_avg"].sqrt()
        for path, optimizer in find(policy, torch.optim.Optimizer).items()
        for index, state in enumerate(optimizer.state.get(each) for each in parameters_of(optimizer))
        if state
    }


def relative_error(found, expected):
    assert list(found) == list(expected)
    found, expected = (torch.cat([each.flatten() for each in side.values()]) for side in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


@pytest.fixture(params=["C kernels", "MKL", "oneDNN"])
def backend(request, monkeypatch):
    if request.param != "C kernels":
        linear = layers.onednn_linear if request.param == "oneDNN" else torch.nn.functional.linear
        monkeypatch.setattr(native, "library", lambda: None)
        monkeypatch.setattr(layers, "best_linear", lambda: linear)


def outputs_and_policy(name, steps, settings=None, **options):
    outputs = []
    policy, _ = pipelines.train(
        name, steps, settings, evaluate=False, then=lambda ctx: outputs.append(ctx.train_output), **options
    )
    return outputs, policy


def test_replaying_gives_autograds_bits(name, backend, monkeypatch):
    outputs, policy = outputs_and_policy(name, 25)
    monkeypatch.setattr(replay, "_all_ask", lambda _: False)
    expected, unrecorded = outputs_and_policy(name, 25)
    assert outputs == expected and whole_state(policy) == whole_state(unrecorded)


def test_the_declared_update_is_the_stock_one_over_many_steps(name):
    (outputs, ours), (expected, stock) = (
        outputs_and_policy(name, 20, {"offline.accelerate": each}) for each in (True, False)
    )
    for found, wanted in zip(outputs, expected, strict=True):
        wanted = {key: np.squeeze(value) for key, value in wanted.items() if not key.endswith("_time")}
        assert set(found) == set(wanted)
        for key in wanted:
            np.testing.assert_allclose(found[key], wanted[key], rtol=2e-3, atol=2e-4, err_msg=key)
    torch.testing.assert_close(weights(ours), weights(stock), rtol=1e-3, atol=1e-3)


@pytest.mark.sampled
def test_gradients_equal_the_unaccelerated_ones_to_rounding(name, backend):
    expected, found = gradients_at_each_step(name, {"offline.accelerate": False}), gradients_at_each_step(name, {})
    assert relative_error(found, expected) < 1e-5
    for key, wanted in expected.items():  # a sum that nearly cancels keeps the rounding of its largest terms
        torch.testing.assert_close(found[key], wanted, rtol=1e-3, atol=max(1e-6, 1e-5 * wanted.abs().max().item()))


@pytest.mark.sampled
def test_bf16_gradients_are_near_and_the_state_stays_fp32(name, monkeypatch):
    monkeypatch.setattr(layers, "emulates_bf16", lambda: False)
    expected, found = (gradients_at_each_step(name, {"offline.precision": each}) for each in ("fp32", "bf16"))
    assert relative_error(found, expected) < 0.05
    assert {each.dtype for each in found.values()} == {torch.float32}


def test_acceleration_keeps_the_state_dict_and_leaves_a_stock_policy_behind(name):
    fast, plain = (pipelines.train(name, 6, {"offline.accelerate": each})[0] for each in (True, False))
    torch.testing.assert_close(*(stock_state(algorithm_of(each)) for each in (fast, plain)), rtol=1e-3, atol=2e-4)
    trained = [
        [path for path, value in named_parameters(each).items() if value.requires_grad] for each in (fast, plain)
    ]
    assert trained[0] == trained[1] != []
    for kind in (torch.nn.Module, torch.optim.Optimizer):
        assert [set(vars(each)) for each in find(fast, kind).values()] == [
            set(vars(each)) for each in find(plain, kind).values()
        ]


def test_evaluation_has_no_side_effects(name):
    states = []
    for evaluate in (True, False):
        policy, _ = pipelines.train(name, 7, {"offline.eval_every": 1}, evaluate=evaluate)
        states.append((whole_state(policy), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()))
    assert states[0] == states[1]


def test_resuming_is_exact(name):
    settings = {"offline.checkpoint_every": 5, "offline.eval_every": 4, "offline.log_every": 2}
    undisturbed, _ = pipelines.train(name, 14, {**settings, "exp_name": "undisturbed"}, save=True)
    with pytest.raises(ZeroDivisionError):
        pipelines.train(name, 14, settings, save=True, then=crash_at(8))
    resumed, _ = pipelines.train(name, 14, {**settings, "offline.resume": True}, save=True)
    assert_same_bits(weights(resumed), weights(undisturbed))
    assert whole_state(resumed) == whole_state(undisturbed)
    assert metrics("run", "eval") == metrics("undisturbed", "eval")


def test_it_trains_and_predicts_with_one_action_dimension_and_one_row(name):
    discrete, size = POLICIES[name][1], 2 if name == "own" else 1
    key = "policy.batch_size" if "dt" in name else "policy.learn.batch_size"
    data = samples.dataset(discrete=discrete, action_size=size)
    pipelines.train(name, 2, {key: size}, data=data, save=True)
    agent, obs = load_policy("run", model=pipelines.OwnModel() if name == "own" else None), data[:40]["obs"].numpy()
    noise = np.linspace(-2, 2, 40) if adapter_of(agent.actor.algorithm).noise_size else None
    actions = agent.predict(obs, noise=noise)
    assert (actions.shape, actions.dtype) == (((40,), np.int64) if discrete else ((40, size), np.float32))
    np.testing.assert_allclose(
        agent.predict(obs[:1], noise=None if noise is None else noise[:1]), actions[:1], atol=1e-5
    )
    np.testing.assert_array_equal(obs, data[:40]["obs"])
    for other in (copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))):
        np.testing.assert_array_equal(other.predict(obs, noise=noise), actions)
        assert other.actor.algorithm.model is not agent.actor.algorithm.model


def test_nothing_is_broadcast_to_batch_by_batch(name):
    cfg, policy, training, _ = pipelines.set_up(name)
    ctx = OfflineRLContext()
    OfflineMemoryDataFetcher(cfg, training)(ctx)
    shapes = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            shapes.append(getattr(result, "shape", ()))
            return result

    with Watch():
        OfflineTrainer(cfg, policy)(ctx)
    assert len(shapes) > 10 and (16, 16) not in shapes


@pytest.mark.sampled
@pytest.mark.parametrize("accelerate", [True, False])
def test_rows_count_by_their_weight(name, accelerate):
    if name == "own":
        with pytest.warns(UserWarning, match="own _forward_learn, so the weight column counts only where"):
            pipelines.train(name, 1, data=OfflineDataset.from_arrays(**samples.steps(), weight=np.ones(240)))
        return
    columns = samples.steps([30] * 8, discrete=POLICIES[name][1])
    weight = np.repeat([2.0, 0, 0.5, 0, 1, 0, 1, 0], 30)
    settings = {"offline.accelerate": accelerate, **pipelines.UNSCALED}
    settings.update({"policy.wt_decay": 0, "policy.rtg_scale": 1} if "dt" in name else {})
    settings.update({"policy.learn.weight_decay": 0} if name == "discrete_iql" else {})

    def trained(weight, **changed):
        data = OfflineDataset.from_arrays(**{**columns, **changed}, weight=weight)
        return weights(pipelines.train(name, 4, settings, data=data, evaluate=False)[0])

    spoiled = {key: columns[key].copy() for key in ("obs", "action", "reward", "next_obs")}
    for values in spoiled.values():
        values[weight == 0] = 1 - values[weight == 0] if values.dtype.kind == "i" else -values[weight == 0]
    assert_same_bits(trained(weight, **spoiled), trained(weight))
    if "svg" in name:
        with pytest.raises(DataError, match="All weights are 0"):
            trained(0 * weight)
    else:
        assert_same_bits(trained(0 * weight), weights(pipelines.set_up(name, settings)[1]))
    assert relative_error(trained(weight), trained(1.0 * (weight > 0))) > 1e-6
