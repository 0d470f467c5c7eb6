"""LeRobot's folders. `written/` has one of version 3 that LeRobot 0.4.4 wrote, with its rows and frames in order."""

import json
import random
import shutil
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from commands import succeed

from ding_ext import OfflineError, load_dataset, load_policy

WRITTEN, CAMERA = Path(__file__).with_name("written"), "observation.images.top"


def write_version_2(root, lengths=(12, 7, 9)):
    """A frame's grey level is five times its row's number, which is also its state."""
    joints = {"dtype": "float32", "shape": [2], "names": {"motors": ["hip", "knee"]}}
    features = {"observation.state": joints, "action": joints, CAMERA: {"dtype": "video", "shape": [32, 48, 3]}}
    features.update({name: {"dtype": "int64", "shape": [1]} for name in ("episode_index", "frame_index", "timestamp")})
    info = dict(codebase_version="v2.1", total_episodes=len(lengths), chunks_size=2, fps=10, features=features)
    info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    Path(root, "meta").mkdir(parents=True)
    Path(root, "meta/info.json").write_text(json.dumps(info))
    for episode, rows in enumerate(np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])):
        place = dict(episode_chunk=episode // 2, episode_index=episode, video_key=CAMERA)
        table, video = (Path(root, info[name].format(**place)) for name in ("data_path", "video_path"))
        for path in (table, video):
            path.parent.mkdir(parents=True, exist_ok=True)
        steps, state = rows - rows[0], [[row, -row] for row in rows.astype("f4")]
        columns = dict(action=state, episode_index=episode, frame_index=steps, timestamp=(steps + 2) / 10)
        pd.DataFrame({"observation.state": state, **columns}).to_parquet(table)
        with av.open(video, "w") as file:
            stream = file.add_stream("libx264", 10, width=48, height=32, options={"g": "4", "qp": "0"})
            for level in [255, 255, *(5 * rows)]:  # the camera began two frames early
                file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 48, 3), level, np.uint8))))
            file.mux(stream.encode())


def test_frames_are_matched_by_their_timestamps_in_any_order():
    write_version_2("robot")
    data, rows = load_dataset("robot"), np.random.default_rng(0).permutation(28)
    assert data.episode_lengths.tolist() == [12, 7, 9]
    for source, shape in ((data, (32, 48, 3)), (data.shrunk(16), (16, 24, 3))):
        obs = source[rows]["obs"]
        assert obs[CAMERA].shape[1:] == shape and obs["observation.state"][:, 0].tolist() == rows.tolist()
        np.testing.assert_allclose(obs[CAMERA].float().mean((1, 2, 3)), 5 * rows, atol=2)


def test_a_folder_that_lerobot_wrote_reads_back_equal():
    data, expected = load_dataset(WRITTEN / "v3"), np.load(WRITTEN / "v3.npz")
    rows = data[:]
    assert data.episode_lengths.tolist() == np.bincount(expected["episode_index"]).tolist()
    np.testing.assert_array_equal(rows["action"], expected["action"])
    assert set(rows["obs"]) == {"observation.state", CAMERA, "observation.images.wrist", "task_index"}
    for key, values in rows["obs"].items():
        np.testing.assert_array_equal(values.reshape(expected[key].shape), expected[key], err_msg=key)
    assert all(text in succeed("inspect", WRITTEN / "v3") for text in ("elbow", "Lift the cube"))


def test_the_command_trains_on_cameras_and_the_policy_takes_their_frames():
    write_version_2("robot")
    out = succeed("train", "--data=robot", "--policy=flow_bc", "--set=offline.action_chunk=3", "--steps=3", "--out=run")
    assert "hip, knee" in out and load_policy("run").predict(load_dataset("robot")[:2]["obs"]).shape == (2, 3, 2)
    assert "Finished at update 4" in succeed("train", "--resume", "--out=run", "--steps=4")


@pytest.mark.filterwarnings("ignore:.*next.done")
@pytest.mark.parametrize(
    ("lengths", "flags", "terminal"),
    [
        ((4, 3, 5), dict(done=[1, 1, 1], truncated=[0, 1, 1]), [1, 0, 0]),
        ((4, 4, 4), dict(done=[1, 1, 1], truncated=[0, 1, 1], success=[0, 1, 0]), [1, 1, 0]),
        ((4, 3, 5), dict(truncated=[1, 1, 0]), [0, 0, 0]),
        ((4, 4, 4), dict(done=[1, 1, 1], terminated=[0, 1, 0], success=[1, 0, 0]), [0, 1, 0]),
        ((4, 3, 5), dict(done=[1, 1, 1], success=[0, 0, 1]), [0, 0, 1]),
        ((4, 3, 5), dict(done=[1, 1, 0]), [1, 1, 0]),
        ((4, 4, 4), dict(done=[1, 1, 1]), [0, 0, 0]),
        ((4, 4, 2), dict(done=[1, 1, 0]), [0, 0, 0]),
        ((4, 3, 5), {}, [0, 0, 0]),
    ],
)
def test_flags_say_how_episodes_end_and_every_reward_is_learned(lengths, flags, terminal):
    write_version_2("robot", lengths)
    at_end = {f"next.{name}": values for name, values in {**flags, "reward": [0, 2, 3]}.items()}
    info = json.loads(Path("robot/meta/info.json").read_text())
    info["features"].update({name: {"dtype": "int64", "shape": [1]} for name in at_end})
    Path("robot/meta/info.json").write_text(json.dumps(info))
    for episode, path in enumerate(sorted(Path("robot/data").glob("*/*"))):
        columns = {name: [0] * (lengths[episode] - 1) + [values[episode]] for name, values in at_end.items()}
        pd.read_parquet(path).assign(**columns).to_parquet(path)
    data = load_dataset("robot", columns={"obs": "observation.state"})
    rows = data[:]
    assert data.episode_lengths.tolist() == [lengths[0] - 1 + terminal[0], *lengths[1:]]
    assert rows["done"][data.episode_lengths.cumsum() - 1].tolist() == terminal
    assert rows["reward"].sum() == 5
    assert rows["next_obs"][-1, 0] == sum(lengths) - 1


def test_a_partly_downloaded_folder_says_what_it_lacks():
    write_version_2("robot")
    Path("robot/data/chunk-000/episode_000000.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    Path(f"robot/videos/chunk-001/{CAMERA}/episode_000002.mp4").unlink()
    with pytest.warns(match="2 of the dataset's 3 episodes"), pytest.warns(match="1 episodes lack their video"):
        assert load_dataset("robot").episode_lengths.tolist() == [7]
    shutil.rmtree("robot/videos")
    with pytest.warns(match="2 of the dataset's 3 episodes"):
        assert load_dataset("robot", columns={"obs": "observation.state"})[:]["obs"].shape == (16, 2)
    with pytest.raises(OfflineError, match=f"No video of {CAMERA}"):
        load_dataset("robot", columns={"obs": CAMERA})


def test_a_folder_cannot_name_files_outside_it():
    write_version_2("robot")
    path = Path("robot/meta/info.json")
    path.write_text(path.read_text().replace('"data/', '"../data/'))
    with pytest.raises(OfflineError, match="outside the dataset"):
        load_dataset("robot")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_cut_or_changed_files_give_a_dataset_or_one_error():
    write_version_2("v2")
    shutil.copytree(WRITTEN / "v3", "v3")
    chance, outcomes = random.Random(0), set()
    for path in sorted(each for each in Path().glob("v?/**/*") if each.is_file()) * 6:
        changed = bytearray(content := path.read_bytes())
        changed[chance.randrange(len(content))] ^= chance.randrange(1, 256)
        path.write_bytes(changed[: chance.choice([None, chance.randrange(len(content))])])
        try:
            outcomes.add(len(load_dataset(path.parts[0])[:]["action"]) > 0)
        except OfflineError:
            outcomes.add("refused")
        path.write_bytes(content)
    assert outcomes == {True, "refused"}


def test_a_real_robots_frames_are_those_of_another_decoder(public_data):
    cv2 = pytest.importorskip("cv2")
    with pytest.warns(match="2 of the dataset's 100 episodes"):
        data = load_dataset(public_data / "lerobot/g1", columns={"obs": "observation.images.cam_high"})
    assert data.episode_lengths.tolist() == [393, 343]
    video = cv2.VideoCapture(str(next(public_data.glob("lerobot/g1/videos/*/*/episode_000002.mp4"))))
    frames = [video.read()[1][..., ::-1].astype(int) for _ in range(40)]
    for step in (38, 3, 20):
        errors = [np.abs(data[[393 + step]]["obs"][0].numpy() - frames[step + off]).mean() for off in (0, -1, 1)]
        assert errors[0] < 1 and errors[0] < min(errors[1:])
