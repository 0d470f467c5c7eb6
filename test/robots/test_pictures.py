"""Pictures beside a state."""

import numpy as np
import onnxruntime
import pipelines
import pytest
import torch
from commands import succeed
from ding.utils import MODEL_REGISTRY
from samples import spots
from torch import nn

from ding_ext import load_policy
from ding_ext.algorithms.encoders import shifted
from ding_ext.spec import images


@pytest.mark.parametrize("name", ["bc", "iql", "rebrac", "flow_bc", "fql"])
def test_a_run_with_pictures_and_a_history_resumes_exactly(name):
    settings, data = {"offline.checkpoint_every": 3, "offline.frame_stack": 2, "offline.action_chunk": 2}, spots()
    undisturbed, _ = pipelines.train(name, 6, {**settings, "exp_name": "undisturbed"}, data=data, save=True)
    with pytest.raises(ZeroDivisionError):
        pipelines.train(name, 6, settings, data=data, save=True, evaluate=False, then=pipelines.crash_at(5))
    resumed, _ = pipelines.train(name, 6, {**settings, "offline.resume": True}, data=data, save=True, evaluate=False)
    pipelines.assert_same_bits(after := pipelines.weights(resumed), pipelines.weights(undisturbed))
    before = pipelines.weights(pipelines.set_up(name, settings, data)[1])
    assert not torch.equal(*(each["image_encoder.parts.0.body.0.weight"] for each in (before, after)))


@pytest.mark.slow
def test_it_learns_from_both_parts_and_its_export_takes_whole_pictures():
    data = spots(64)
    pipelines.train("bc", 200, {"offline.image_size": 32, "policy.model.shift": 1}, data=data, save=True)
    rows = data[:]
    actions = load_policy("run").predict(rows["obs"])
    assert (np.abs(actions - rows["action"].numpy()).mean(0) < 0.15).all()
    succeed("export", "run", "policy.onnx")
    given = {f"obs/{name}": part.float().numpy() for name, part in rows["obs"].items()}
    np.testing.assert_allclose(onnxruntime.InferenceSession("policy.onnx").run(None, given)[0], actions, atol=1e-4)


def test_a_users_encoder_gets_each_picture():
    seen = []

    @MODEL_REGISTRY.register("mean_colour", force_overwrite=True)
    class MeanColour(nn.Linear):
        def __init__(self, key, shape):
            seen.append((key, shape))
            super().__init__(shape[0], 4)

        def forward(self, pictures):
            return super().forward(pictures.mean((2, 3)))

    policy, _ = pipelines.train("iql", 4, {"policy.model.encoder": "mean_colour"}, data=spots())
    assert set(seen) == {("camera", (3, 32, 32))} and policy._model.obs_size == 5


def test_a_shift_is_a_crop_of_the_picture_padded_with_its_edge():
    torch.manual_seed(0)
    pictures, offsets = torch.rand(200, 2, 6, 7), set()
    for moved, padded in zip(shifted(pictures, 1), nn.functional.pad(pictures, [1] * 4, "replicate"), strict=True):
        crops = [(top, left) for top in range(3) for left in range(3)]
        (offset,) = [
            (top, left) for top, left in crops if torch.equal(padded[:, top : top + 6, left : left + 7], moved)
        ]
        offsets.add(offset)
    assert len(offsets) == 9


@pytest.mark.parametrize("factor", [2, 5, 17])
def test_shrinking_is_average_pooling(factor):
    pictures = np.random.default_rng(0).integers(200, 256, (2, 36, 41, 3), np.uint8)
    pooled = nn.functional.avg_pool2d(torch.tensor(pictures).permute(0, 3, 1, 2).float(), factor).permute(0, 2, 3, 1)
    np.testing.assert_allclose(images.shrunk(pictures, factor), pooled, atol=0.501)
