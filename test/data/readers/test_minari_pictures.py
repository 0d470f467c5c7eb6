"""Pictures of any layout keep their values in Minari's format."""

from pathlib import Path

import minari
import numpy as np
import pytest
import torch

from ding_ext import load_dataset
from ding_ext.data.formats.convert import convert


@pytest.mark.parametrize(
    "shape", [(84, 84, 4), (4, 84, 84), (32, 40), (32, 32, 1), (32, 32, 2), (32, 32, 3), (32, 32, 9), (2, 32, 32, 3)]
)
def test_minari_and_we_read_back_the_same_pixels(shape):
    frames = np.random.default_rng(0).integers(0, 256, (6, *shape), np.uint8)
    frames.reshape(-1)[:3] = 0xFF, 0xD8, 0xFF  # as a JPEG file begins
    steps = np.arange(5)
    np.savez("log.npz", obs=frames[:-1], next_obs=frames[1:], action=steps, reward=steps, terminated=steps == 4)
    convert("log.npz", Path("copy"), to_minari=True)
    theirs = minari.MinariDataset("copy/data")
    np.testing.assert_array_equal(theirs[0].observations, frames)
    assert theirs.observation_space.contains(theirs[0].observations[0])
    ours = load_dataset("copy")[:]
    torch.testing.assert_close((ours["obs"], ours["next_obs"]), (torch.tensor(frames[:-1]), torch.tensor(frames[1:])))
