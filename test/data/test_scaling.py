import numpy as np
import pytest
import samples
import torch

from ding_ext import OfflineDataset, OfflineError
from ding_ext.data.dataset.scaling import fit_processor
from ding_ext.settings import Settings
from ding_ext.spec.inputs import read


def with_columns(**changes):
    return OfflineDataset.from_arrays(**{**samples.steps(), "next_obs": None, **changes})


def test_it_is_fitted_on_the_training_part_alone():
    columns = samples.steps()
    columns["obs"] += 1e4
    training, held_out = with_columns(obs=columns["obs"], action=3 * columns["action"] + 1).split(0.5)
    processor, raw = fit_processor(training, Settings(normalize_obs=True)), training[:]["obs"].double().numpy()
    expected = (held_out[:]["obs"].numpy() - raw.mean(0)) / raw.std(0)
    np.testing.assert_allclose(processor.batch(held_out[:])["obs"], expected, atol=1e-3)
    actions = processor.batch(training[:])["action"]
    np.testing.assert_allclose([actions.amin(0).tolist(), actions.amax(0).tolist()], [[-1, -1], [1, 1]], atol=1e-6)
    torch.testing.assert_close(processor.actions.decode(actions), training[:]["action"])


def test_by_default_a_log_that_a_policy_can_take_is_left_alone():
    dataset = samples.dataset()
    batch = fit_processor(dataset, Settings()).batch(dataset[:])
    assert batch["obs"].equal(dataset[:]["obs"]) and batch["action"].equal(dataset[:]["action"])


def test_a_constant_action_comes_back_as_that_constant():
    dataset = with_columns(action=np.stack([np.full(240, 5.0), np.linspace(-3, 3, 240)], axis=1))
    processor = fit_processor(dataset, Settings())
    assert processor.batch(dataset[:])["action"].isfinite().all()
    assert processor.actions.decode(torch.tensor([[0.7, 0.0]]))[0, 0] == 5


def test_images_become_floats_in_the_batch_and_masks_stay_masks():
    images = np.random.default_rng(0).integers(0, 256, (240, 5, 6, 3), np.uint8)
    dataset = with_columns(obs={"image": images, "action_mask": np.eye(240, 2)}).stack_frames(2)
    assert dataset[[1]]["obs"]["image"].dtype == torch.uint8
    processor = fit_processor(dataset, Settings(normalize_obs=True, obs_layout="channels_first"))
    obs = processor.batch(dataset[[1]])["obs"]
    np.testing.assert_allclose(obs["image"][0], np.concatenate(images[:2].transpose(0, 3, 1, 2)) / 255, atol=1e-7)
    assert obs["action_mask"].tolist() == [[[1, 0], [0, 1]]]


def test_a_flat_layout_keeps_the_logs_order_whatever_the_callers():
    processor = fit_processor(
        with_columns(obs={"b": np.ones((240, 2)), "a": np.zeros(240)}), Settings(obs_layout="flat")
    )
    assert processor(read({"a": [3], "b": [[1, 2]]}, processor, []).obs).tolist() == [[1, 2, 3]]
    with pytest.raises(OfflineError, match=r"obs/b \[B, 2\], obs/a \[B\], but is given obs \[3\]"):
        read([1, 2, 3], processor, [])
