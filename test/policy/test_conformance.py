"""What holds for every policy. test/distributed/test_learners.py runs the same list on two learners."""

import numpy as np
import pipelines
import pytest
import samples
import torch
from ding.framework import OfflineRLContext
from pipelines import POLICIES, assert_same_bits, crash_at, metrics, weights

from ding_ext import OfflineMemoryDataFetcher, OfflineTrainer, load_policy
from ding_ext.policy.access import find, named_parameters, parameters_of
from ding_ext.policy.speed import acceleration, layers, products
from ding_ext.policy.state import capture, stock_state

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


@pytest.mark.parametrize("product", [products.Product, products.OneDnnProduct])
def test_gradients_equal_the_unaccelerated_ones_to_rounding(name, product, monkeypatch):
    monkeypatch.setattr(layers, "best_product", product)
    expected, found = gradients_at_each_step(name, {"offline.accelerate": False}), gradients_at_each_step(name, {})
    assert relative_error(found, expected) < 1e-5
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_bf16_gradients_are_near_and_the_state_stays_fp32(name, monkeypatch):
    monkeypatch.setattr(acceleration, "emulates_bf16", lambda: False)
    expected, found = (gradients_at_each_step(name, {"offline.precision": each}) for each in ("fp32", "bf16"))
    assert relative_error(found, expected) < 0.05
    assert {each.dtype for each in found.values()} == {torch.float32}


def test_acceleration_keeps_the_state_dict_and_leaves_a_stock_policy_behind(name):
    fast, plain = (pipelines.train(name, 6, {"offline.accelerate": each})[0] for each in (True, False))
    torch.testing.assert_close(stock_state(fast), stock_state(plain), rtol=1e-3, atol=2e-4)
    assert all(each.requires_grad for each in named_parameters(fast).values())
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
    actions = agent.predict(obs)
    assert (actions.shape, actions.dtype) == (((40,), np.int64) if discrete else ((40, size), np.float32))
    np.testing.assert_allclose(agent.predict(obs[:1]), actions[:1], atol=1e-5)
    np.testing.assert_array_equal(obs, data[:40]["obs"])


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
