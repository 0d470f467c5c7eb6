"""Finding files, unpacking them, and saying what is wrong with those that are not logs."""

import gzip
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import samples
from writers import WRITERS

from ding_ext import OfflineError, load_dataset
from ding_ext.data.formats.load import load

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")


@pytest.mark.parametrize(
    ("path", "episodes", "transitions", "terminated", "mean_return"),
    [
        ("d3rlpy/pendulum_replay.h5", 500, 99_000, 0, -180.48),
        ("d3rlpy/cartpole_replay.h5", 1582, 99_732, 1448, 63.13),
        ("minari/door-human-v2", 25, 6729, 0, 802.81),
        ("rllib/cartpole_small.json", 3, 102, 3, 34.0),
        ("rllib/cartpole_parquet", 21, 4137, 21, 197.0),
        ("rllib/pendulum_medium.zip", 50, 10_000, 0, -524.30),
        ("imitation/pendulum.npz", 56, 11_200, 0, -189.40),
        ("neorl2/DMSD.npz", 1000, 100_000, 0, 494.45),
        ("neorl2/SafetyHalfCheetah.npz", 18, 18_000, 0, 1769.31),
        ("d4rl/hopper_medium_9k.npz", 21, 9013, 21, 1327.38),
        ("d4rl/hopper_medium_replay_8k.npz", 50, 8491, 42, 444.90),
        ("reagent/dqn_workflow.zip", 18, 323, 18, 17.94),
        ("stable_baselines/pendulum.npz", 100, 19_900, 0, -149.87),
    ],
)
def test_public_logs(public_data, path, episodes, transitions, terminated, mean_return):
    dataset = load_dataset(public_data / path)
    assert (len(dataset.episode_returns), len(dataset)) == (episodes, transitions)
    assert dataset.episode_terminated.sum() == terminated
    assert dataset.episode_returns.mean() == pytest.approx(mean_return, abs=0.005)
    assert ("action_logp" in dataset[[0]]) == path.startswith(("rllib", "reagent"))


@pytest.mark.parametrize("wrapping", ["none", "gzip", "zip"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_format_is_known_by_its_content(name, wrapping):
    columns, path = samples.steps([4, 3, 5, 2]), Path("log.bin")
    WRITERS[name](path, columns)
    if wrapping == "gzip":
        path.write_bytes(gzip.compress(path.read_bytes()))
    if wrapping == "zip":
        with zipfile.ZipFile("packed", "w") as archive:
            archive.write(path, "logs/log.bin")
            archive.writestr("__MACOSX/.log.bin", b"\0\5")
        path = Path("packed")
    loaded = load(path)
    assert loaded.format == name
    samples.assert_holds(loaded.dataset, columns)


@pytest.mark.parametrize(
    ("path", "columns", "rows", "mean_reward"),
    [
        ("hillstrom/hillstrom.csv.gz", "action=segment reward=visit obs=recency,history,zip_code", 64_000, 0.1468),
        (
            "vowpal_wabbit/dsjson_cb.json",
            "action=a.0 cost=_label_cost action_prob=_label_probability obs=c.FromUrl.weather,c.FromUrl.0.name",
            23,
            0.522,
        ),
        ("vowpal_wabbit/dsjson_cb.json", "action=_label_Action cost=_label_cost obs=c.FromUrl", 23, 0.522),
        ("vowpal_wabbit/cats_room_temp.json", "action=_label_ca.action cost=_label_ca.cost obs=c", 100, -5.487),
    ],
)
def test_public_bandit_logs(public_data, path, columns, rows, mean_reward):
    mapping = {role: names.split(",") for role, names in (each.split("=") for each in columns.split())}
    dataset = load_dataset(public_data / path, columns=mapping, bandit=True)
    assert (len(dataset), dataset.episode_terminated.sum()) == (rows, rows)
    assert dataset.episode_returns.mean() == pytest.approx(mean_reward, abs=0.0005)


def test_the_other_public_logs(public_data):
    columns = dict(action="item_id", reward="click", obs=[f"user_feature_{index}" for index in range(4)])
    clicks = load_dataset(public_data / "open_bandit/bts_men.csv.gz", columns=columns, bandit=True)
    assert (len(clicks), clicks.episode_terminated.sum()) == (10_000, 10_000)
    assert clicks.episode_returns.mean() == pytest.approx(0.0069)
    pushes = load_dataset(public_data / "pusht/pusht_human.npz")
    assert (len(pushes.episode_returns), pushes.log.starts[-1], pushes.episode_terminated.sum()) == (206, 25_650, 0)


@pytest.mark.parametrize(
    ("content", "seems"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html><body>404, not found, sorry</body></html>", "HTML"),
        (gzip.compress(b"%PDF-1.4 and so on"), "gzip of what seems to be a PDF"),
        (gzip.compress(b"obs,action,reward\n" * 1000)[:-20], "gzip file that is cut off"),
        (b"PK\x03\x04 and no more", "zip file that is cut off"),
        (b"\x89HDF\r\n\x1a\n" + bytes(100), "HDF5, but is cut off or damaged"),
        (b"", "empty file"),
        (b"Dear reader\n", "plain text"),
        (b'{"obs": ' + b"[" * 100_000, "nests too deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_log_is_named_for_what_it_seems(content, seems):
    Path("log.hdf5").write_bytes(content)
    with pytest.raises(OfflineError, match=rf"log\.hdf5.*{seems}"):
        load_dataset("log.hdf5")


@pytest.mark.parametrize("name", ["D4RL HDF5", "CSV table", "RLlib Parquet"])
@pytest.mark.parametrize("path", ["logs", "logs/day*", ["logs/day1", "logs/day2", "logs/day10"]])
def test_several_files_come_in_natural_order_though_each_counts_episodes_from_zero(name, path):
    Path("logs").mkdir()
    Path("logs/README.md").write_text("about, these, logs")
    days = [samples.steps([3, 2], seed=day) for day in (1, 2, 10)]
    for day, columns in zip((1, 2, 10), days, strict=True):
        WRITERS[name](Path(f"logs/day{day}"), columns)
    samples.assert_holds(load_dataset(path), {key: np.concatenate([day[key] for day in days]) for key in days[0]})


def test_an_episode_never_runs_from_one_files_end_into_an_unrelated_file():
    for name, start in (("a.csv", 0), ("b.csv", 10)):
        Path(name).write_text(f"episode,obs,action,reward\n0,{start},0,1\n0,{start + 1},0,1\n")
    batch = load_dataset("*.csv")[:]
    assert (batch["obs"].tolist(), batch["next_obs"].tolist()) == ([0, 10], [1, 11])


def test_files_that_do_not_match_are_both_named():
    samples.write_d4rl("a.h5", samples.steps())
    samples.write_d4rl("b.h5", samples.steps(obs_size=4))
    with pytest.raises(OfflineError, match=r"obs is float32\[3\] in a.h5 and float32\[4\] in b.h5"):
        load_dataset("*.h5")


@pytest.mark.parametrize("path", ["nothing.h5", "*.nothing", "D4RL/door/human-v2", ""])
def test_a_missing_file(path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "cache")
    with pytest.raises(FileNotFoundError):
        load_dataset(path)


def test_limits_on_unpacking(monkeypatch):
    content = b"obs,action,reward,done\n" + b"0,0,0,1\n" * 500_000
    monkeypatch.setenv("DING_EXT_MAX_BYTES", "1000")
    Path("log").write_bytes(content)
    Path("bomb.gz").write_bytes(gzip.compress(content))
    shutil.make_archive("bomb", "zip", base_dir="log")
    for path in ("bomb.gz", "bomb.zip"):
        with pytest.raises(OfflineError, match="unpacks to more than"):
            load_dataset(path)
    Path("deep").write_bytes(gzip.compress(gzip.compress(gzip.compress(gzip.compress(content[:100])))))
    with pytest.raises(OfflineError, match="more than 3 deep"):
        load_dataset("deep")


def test_limits_on_hdf5():
    for path in ("huge.h5", "circle.h5"):
        samples.write_hdf5(path, actions=[0], rewards=[0], terminals=[1])
    with h5py.File("huge.h5", "a") as huge, h5py.File("circle.h5", "a") as circle:
        huge.create_dataset("observations", (10**11, 3), "f4", chunks=True)
        group = circle.create_group("observations")
        group["again"] = group
    with pytest.raises(OfflineError, match="far more than the file can hold"):
        load_dataset("huge.h5")
    with pytest.raises(OfflineError, match="nest more than 16 deep"):
        load_dataset("circle.h5")
