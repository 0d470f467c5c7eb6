"""Depth cameras in LeRobot's folders: as 16-bit or float pictures, and as videos of 12-bit codes."""

import io
import json
from pathlib import Path

import av
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from commands import succeed
from PIL import Image

from ding_ext import load_dataset, load_policy

DEPTH = "observation.images.depth"
MILLIMETRES = np.random.default_rng(0).integers(0, 65536, (6, 64, 70)).astype(np.uint16)


def write_folder(rows, camera, **columns):
    """Episodes of three frames, each in a table of its own."""
    numbers = {"dtype": "float32", "shape": [1]}
    features = {DEPTH: camera, **dict.fromkeys(["action", "episode_index", "frame_index", "timestamp"], numbers)}
    info = dict(codebase_version="v2.1", total_episodes=rows // 3, chunks_size=1000, fps=10, features=features)
    info.update(data_path="{episode_index}.parquet", video_path="{episode_index}.mp4")
    Path("robot/meta").mkdir(parents=True, exist_ok=True)
    Path("robot/meta/info.json").write_text(json.dumps(info))
    episodes, steps = np.divmod(np.arange(rows), 3)
    table = pd.DataFrame(dict(action=0.5, episode_index=episodes, frame_index=steps, timestamp=steps / 10) | columns)
    for episode, own in table.groupby("episode_index"):
        own.to_parquet(f"robot/{episode}.parquet")


def write_stills(pictures, kind, info=None, **columns):
    cells = []
    for picture in pictures:
        Image.fromarray(picture).save(file := io.BytesIO(), kind)
        cells.append({"bytes": file.getvalue(), "path": "frame"})
    camera = {"dtype": "image", "shape": [*pictures.shape[1:], 1], "info": info}
    write_folder(len(cells), camera, **{DEPTH: cells}, **columns)


@pytest.mark.parametrize(
    ("kind", "stored"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("TIFF", "i4"), ("TIFF", "f4")]
)
def test_a_picture_gives_its_depths_and_the_cache_follows_a_change(kind, stored):
    for depths in (MILLIMETRES.astype(stored), (MILLIMETRES / 7).astype(stored)):
        write_stills(depths, kind)
        data = load_dataset("robot")
        np.testing.assert_array_equal(data[:]["obs"], depths[..., None])
        means = depths.reshape(6, 32, 2, 35, 2, 1).mean((2, 4))
        np.testing.assert_allclose(data.shrunk(32)[:]["obs"], means, rtol=1e-6)


def test_metres_become_millimetres_and_no_reading_is_zero():
    metres = np.full((3, 32, 32), 1.25, np.float32)
    metres[:, 0, :2] = np.nan, np.inf
    write_stills(metres, "TIFF", {"is_depth_map": True})
    assert load_dataset("robot").shrunk(32)[:]["obs"][0, 0, :3, 0].tolist() == [0, 0, 1.25]
    info = Path("robot/meta/info.json")
    info.write_text(info.read_text().replace('"is_depth_map"', '"depth_unit": "m", "is_depth_map"'))
    with pytest.warns(match="read in millimetres"):
        assert load_dataset("robot").shrunk(32)[:]["obs"][0, 0, :3, 0].tolist() == [0, 0, 1250]


@pytest.mark.parametrize("logarithmic", [True, False])
def test_a_video_of_codes_gives_depths(logarithmic):
    metres = np.random.default_rng(0).uniform(0.2, 4, (3, 64, 70))
    spaced = (lambda depth: np.log(depth + 3.5)) if logarithmic else (lambda depth: depth)
    codes = np.rint(4095 * (spaced(metres) - spaced(0.1)) / (spaced(5) - spaced(0.1))).astype(np.uint16)
    info = {"video.depth_min": 0.1, "video.depth_max": 5, "video.shift": 3.5, "video.use_log": logarithmic}
    write_folder(3, {"dtype": "video", "shape": [64, 70, 1], "info": info})
    with av.open("robot/0.mp4", "w") as file:
        options = {"x265-params": "lossless=1:log-level=none"}
        stream = file.add_stream("libx265", 10, width=70, height=64, pix_fmt="gray12le", options=options)
        for frame in codes:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray12le")))
        file.mux(stream.encode())
    np.testing.assert_allclose(load_dataset("robot").shrunk(64)[:]["obs"][..., 0], 1000 * metres, atol=1.5)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "stored", "unit"), [("PNG", "u2", 1000), ("TIFF", "f4", 1)])
def test_a_clone_learns_how_far_a_box_is_and_its_exports_agree(kind, stored, unit):
    distance = np.random.default_rng(0).uniform(0.5, 1.5, 90)
    scenes = np.full((90, 64, 64), 2.0)
    scenes[:, 16:48, 16:48] = distance[:, None, None]
    depths = (scenes * unit).astype(stored)
    write_stills(depths, kind, action=distance - 1)
    succeed("train", "--data=robot", "--policy=bc", "--steps=200", "--set=offline.image_size=32", "--out=run")
    actions = load_policy("run").predict(depths[..., None])
    assert np.abs(actions.reshape(-1) - (distance - 1)).mean() < 0.05
    given = depths[..., None].astype(np.float32)
    succeed("export", "run", "policy.onnx")
    succeed("export", "run", "policy.pt2")
    np.testing.assert_allclose(
        onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": given})[0], actions, atol=1e-4
    )
    np.testing.assert_allclose(torch.export.load("policy.pt2").module()(torch.tensor(given)), actions, atol=1e-4)
