"""Pictures under the algorithms whose networks take a vector."""

import numpy as np
import pipelines
import pytest
import samples
import torch
from commands import succeed
from ding.framework.middleware import trainer
from ding.utils import MODEL_REGISTRY
from torch import nn

from ding_ext import (
    OfflineCheckpointer,
    OfflineDataset,
    OfflineError,
    OfflineMemoryDataFetcher,
    OfflineTrainer,
    load_policy,
    make_policy,
    register_algorithm,
)
from ding_ext.algorithms.registry import algorithm_of
from ding_ext.training.state import capture
from dizoo_examples.recurrent import Recurrent

NAMES = ["td3_bc", "cql", "edac", "bcq", "awac", "discrete_iql", "discrete_cql", "dt", "discrete_dt"]


def spots(discrete=False, alone=False, side=32):
    """With `alone` the observation is the picture. The discrete action says which half its spot is in."""
    columns, rows = samples.steps(), samples.spots(side)[:]
    action = rows["action"][:, :1].numpy()
    obs = {name: part.numpy() for name, part in rows["obs"].items()}
    ends = np.isin(len(action) - np.arange(len(action)), [1, 20, 45, 60, 90, 140])
    return OfflineDataset.from_arrays(
        obs=obs["camera"] if alone else obs,
        action=(action[:, 0] > 0).astype(np.int64) if discrete else action,
        reward=columns["reward"][: len(action)],
        terminated=ends,
    )


def first_convolution(policy):
    holders = nn.ModuleList([policy._model, getattr(algorithm_of(policy), "picture_encoder", nn.Identity())])
    return next(layer.weight for layer in holders.modules() if isinstance(layer, nn.Conv2d))


def fit(name, data, steps, **settings):
    cfg, policy = make_policy(name, data, batch_size=8, **{"exp_name": "run", **settings})
    stages = OfflineMemoryDataFetcher, OfflineTrainer, OfflineCheckpointer
    pipelines.run(steps, lambda: [stage(cfg, policy if index else data) for index, stage in enumerate(stages)])
    return policy


@pytest.mark.sampled
@pytest.mark.parametrize("name", NAMES)
def test_each_algorithm_trains_a_convolutional_encoder_and_predicts(name):
    data = spots("discrete" in name, alone=name in ("cql", "discrete_iql", "dt"))
    policy, ctx = pipelines.train(name, 3, data=data, save=True)
    assert not torch.equal(first_convolution(policy), first_convolution(pipelines.set_up(name, data=data)[1]))
    assert max(each.numel() for each in policy._model.parameters() if each.shape[0] < 4096 and each.ndim == 2) < 50_000
    assert np.isfinite(ctx.eval_output["action_match" if "discrete" in name else "action_error"])
    obs = data[:5]["obs"]
    np.testing.assert_array_equal(load_policy("run").predict(obs), load_policy(policy).predict(obs))


@pytest.mark.parametrize(
    ("name", "path"),
    [("discrete_iql", "a.pt2")]
    + [
        pytest.param(name, path, marks=pytest.mark.slow)
        for name in [*NAMES, "recurrent"]
        for path in ("b.pt2", "b.onnx")
    ],
)
def test_each_algorithm_exports(name, path):
    """The command keeps a file only if it acts as the policy does."""
    data = spots("discrete" in name, side=64)
    if name == "recurrent":
        fit(name, data, 1, image_size=32)
    else:
        pipelines.train(name, 1, {"offline.image_size": 32}, data=data, save=True, evaluate=False)
    assert "64, 64, 3)" in succeed("export", "run", path)


@pytest.mark.parametrize("name", ["td3_bc", "dt"])
def test_it_resumes_exactly(name):
    settings, data = {"offline.checkpoint_every": 2, "offline.frame_stack": 2}, spots()
    options = dict(data=data, save=True, evaluate=False)
    undisturbed, _ = pipelines.train(name, 5, {**settings, "exp_name": "undisturbed"}, **options)
    with pytest.raises(ZeroDivisionError):
        pipelines.train(name, 5, settings, then=pipelines.crash_at(3), **options)
    resumed, _ = pipelines.train(name, 5, {**settings, "offline.resume": True}, **options)
    pipelines.assert_same_bits(capture(resumed)["weights"], capture(undisturbed)["weights"])


@pytest.mark.parametrize("accelerate", [True, False])
def test_the_encoders_gradient_is_that_of_the_critics_loss(accelerate):
    settings = {"policy.model.shift": 0, "policy.learn.noise_sigma": 0.0, "offline.accelerate": accelerate}
    settings["policy.learn.actor_update_freq"] = 1
    policy, ctx = pipelines.train("td3_bc", 1, settings, data=spots(), evaluate=False)
    fresh, batch = pipelines.set_up("td3_bc", settings, spots())[1], ctx.train_data.json()
    encoder, model = algorithm_of(fresh).picture_encoder, fresh._model
    with torch.no_grad():
        following = {"obs": encoder(batch["next_obs"])}
        following["action"] = model.compute_actor(following["obs"])["action"]
        target = batch["reward"] + 0.99 * (1 - batch["done"]) * torch.minimum(
            *model.compute_critic(following)["q_value"]
        )
    values = model.compute_critic({"obs": encoder(batch["obs"]), "action": batch["action"]})["q_value"]
    sum((value - target).square().mean() for value in values).backward()
    torch.testing.assert_close(first_convolution(policy).grad, first_convolution(fresh).grad, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["bc", "discrete_cql"])
def test_a_picture_too_small_for_di_engines_encoder_gets_ours(name):
    data = spots(True, alone=True)
    assert not torch.equal(first_convolution(fit(name, data, 1)), first_convolution(make_policy(name, data)[1]))
    assert load_policy("run").predict(data[:3]["obs"]).shape == (3,)


def test_a_recurrent_algorithm_trains_it_too():
    policy, untrained = fit("recurrent", spots(), 1), make_policy("recurrent", spots())[1]
    assert not torch.equal(first_convolution(policy), first_convolution(untrained))
    assert load_policy("run").predict(spots()[:3]["obs"], state=None)[1].shape == (3, 64)


def test_an_update_that_calls_backward_itself_trains_it_too():
    @register_algorithm("by_hand")
    class ByHand(Recurrent):
        def update(self, batch):
            losses = self.losses(batch)
            losses["total_loss"].backward()
            self.optimizer.step()
            return losses

    by_hand, by_step = (
        first_convolution(fit(name, spots(), 1, exp_name=name)).grad for name in ("by_hand", "recurrent")
    )
    torch.testing.assert_close(by_hand / by_hand.norm(), by_step / by_step.norm())  # the second is clipped


def test_di_engines_own_trainer_trains_it_too():
    data = spots()
    cfg, policy = make_policy("td3_bc", data, batch_size=8, shift=1)
    before = first_convolution(policy).clone()
    pipelines.run(1, lambda: [OfflineMemoryDataFetcher(cfg, data), trainer(cfg, policy.learn_mode)])
    assert not torch.equal(first_convolution(policy), before)


def test_an_encoder_of_ones_own_may_give_any_size():
    @MODEL_REGISTRY.register("coarse", force_overwrite=True)
    class Coarse(nn.Conv2d):
        def __init__(self, key, shape):
            super().__init__(shape[0], 5, 16, 16)

    assert first_convolution(fit("discrete_iql", spots(True), 1, encoder="coarse")).grad.shape == (5, 3, 16, 16)
    assert load_policy("run").action_values(spots()[:3]["obs"]).shape == (3, 2)
    with pytest.raises(OfflineError, match="shift must be"):
        make_policy("cql", spots(), shift=-1)


def test_a_run_that_flattened_its_pictures_stays_flat():
    data = spots(True)
    fit("discrete_iql", data, 1, obs_layout="flat")
    assert fit("discrete_iql", data, 2, resume=True).cfg.model.obs_shape == 32 * 32 * 3 + 1
    assert load_policy("run").predict(data[:3]["obs"]).shape == (3,)
