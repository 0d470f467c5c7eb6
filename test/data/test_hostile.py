"""Files that are made to harm, or are damaged. Each is read in a fork, under a cap on memory and time."""

import json
import pickle
import random
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import samples
import torch
import writers
from commands import call, succeed
from forks import capped

from ding_ext import OfflineError, load_dataset

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")
SECRET = np.arange(12, dtype=np.float32).reshape(4, 3)


def linked(how, layout):
    """A log of four steps, whose observations lie in the file `secret`."""
    usual = dict(actions=np.zeros((4, 1)), rewards=np.ones(4))
    place = "data/demo_0/" * (layout == "robomimic")
    samples.write_hdf5("log", **{place + name: values for name, values in usual.items()})
    name = place + "obs"
    samples.write_hdf5("secret", x=SECRET, **{"group/x": SECRET}) if how != "storage" else SECRET.tofile("secret")
    with h5py.File("log", "a") as file:
        if how == "storage":
            file.create_dataset(name, (4, 3), "f4", external=[("secret", 0, 48)])
        elif how == "link":
            file[name] = h5py.ExternalLink("secret", "x")
        elif how == "soft link":
            file["elsewhere"], file[name] = h5py.ExternalLink("secret", "group"), h5py.SoftLink("/elsewhere/x")
        else:
            virtual = h5py.VirtualLayout((4, 3), "f4")
            virtual[:] = h5py.VirtualSource("secret", "x", (4, 3))
            file.create_virtual_dataset(name, virtual)


@pytest.mark.parametrize("layout", ["flat", "robomimic"])
@pytest.mark.parametrize("how", ["storage", "link", "soft link", "virtual"])
def test_hdf5_opens_no_other_file_unless_it_is_trusted(how, layout):
    linked(how, layout)
    with pytest.raises(OfflineError, match=r"takes its data from another file.*--trust-pickle"):
        load_dataset("log")
    np.testing.assert_array_equal(load_dataset("log", trust_pickle=True)[:]["obs"], SECRET[:3])
    Path("secret").unlink()
    with pytest.raises(OfflineError, match="secret, which is missing"):
        load_dataset("log", trust_pickle=True)


def many_arrays():
    with h5py.File("log", "w") as file:
        file["actions"], file["rewards"] = [0], [0]
        for index in range(100):
            file.create_dataset(f"observations/{index}", (250_000_000,), "f4", chunks=True)


def shared_children():
    with h5py.File("log", "w") as file:
        file["actions"], file["rewards"], file["level_0"] = [0], [0], [0.0]
        for level in range(1, 13):
            for index in range(8):
                file[f"level_{level}/{index}"] = file[f"level_{level - 1}"]
        file["observations"] = file["level_12"]


def shared_lists():
    value = [0.0] * 100
    for _ in range(8):
        value = [value] * 100
    Path("log").write_bytes(pickle.dumps(dict(obs=value, action=[0], reward=[0])))


def repeated_number():
    torch.save(dict(obs=torch.zeros(1).expand(10**6, 10**6), action=torch.zeros(1), reward=torch.zeros(1)), "log")


def npz_of_zeros():
    with zipfile.ZipFile("log", "w", zipfile.ZIP_BZIP2) as archive:
        for name in ("obs", "action"):
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, np.zeros(3 << 20))


def new_keys():
    rows = ({"obs": 0, "action": 0, "reward": 0, f"key_{row}": 1} for row in range(20_000))
    Path("log").write_text("".join(json.dumps(row) + "\n" for row in rows))


def wide_table():
    Path("log").write_text(",".join(["obs", "action", *(f"c{index}" for index in range(20_000))]) + "\n")


HOSTILE = {
    many_arrays: ("DING_EXT_MAX_BYTES", None),
    shared_children: ("DING_EXT_MAX_OBJECTS", None),
    shared_lists: ("DING_EXT_MAX_OBJECTS", None),
    repeated_number: ("DING_EXT_MAX_BYTES", None),
    new_keys: ("DING_EXT_MAX_SPARSE_KEYS", None),
    npz_of_zeros: ("DING_EXT_MAX_BYTES", 1 << 20),
    wide_table: ("DING_EXT_MAX_COLUMNS", 10_000),
}


@pytest.mark.parametrize("write", HOSTILE, ids=lambda write: write.__name__)
def test_a_file_past_a_limit_is_refused_at_once(write, monkeypatch):
    write()
    variable, lowered = HOSTILE[write]
    if lowered:  # or the file would take long to write
        monkeypatch.setenv(variable, str(lowered))
    code, _, err = capped(lambda: call("inspect", "log"), seconds=5, megabytes=500)
    assert code == 1 and err.count("\n") == 1 and f"raise {variable}" in err, err


def test_a_limit_can_be_raised(monkeypatch):
    obs = np.ones((2, 1))
    for _ in range(25):
        obs = {"inner": obs}
    Path("log").write_bytes(pickle.dumps(dict(obs=obs, action=[0, 1], reward=[0, 1])))
    with pytest.raises(OfflineError, match=r"more than 16 deep\. If that is right, raise DING_EXT_MAX_DEPTH"):
        load_dataset("log")
    monkeypatch.setenv("DING_EXT_MAX_DEPTH", "30")
    assert len(load_dataset("log")) == 1


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x02]r\xff\xff\xff\x7f.",
        b"\x80\x05\x96" + bytes([0, 0, 0, 0, 2, 0, 0, 0]),
        b"\x80\x02})" + b"\x85" * 10**6 + b"Ns.",
    ],
    ids=["a far place in the memo", "a long bytearray", "a deep key"],
)
def test_a_small_pickle_takes_little(content):
    Path("log").write_bytes(content)
    code, _, err = capped(lambda: call("inspect", "log"), seconds=10, megabytes=500)
    assert code == 1 and err.count("\n") == 1 and "does not fit" not in err, err


CONFIGS = {
    "long": lambda: "policy: {type: bc}\nnotes: [" + "1, " * 7_000_000 + "]",
    "aliases": lambda: "a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30)),
    "merges": lambda: (
        "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1}, ' * 9}]}}\n" for n in range(1, 30))
    ),
    "itself": lambda: "a: &a [*a]",
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_past_a_limit_is_refused_at_once(name):
    Path("config.yaml").write_text(CONFIGS[name]())
    code, _, err = capped(lambda: call("train", "config.yaml"), seconds=5, megabytes=500)
    assert code == 1 and err.count("\n") == 1 and "raise DING_EXT_MAX_CONFIG_" in err, err


LONG_IDS = {
    "CSV": lambda table: table.to_csv("log"),
    "Parquet": lambda table: table.to_parquet("log"),
    "JSON": lambda table: table.to_json("log", orient="records", lines=True),
    "pickle": lambda table: Path("log").write_bytes(pickle.dumps(table.to_dict("list"))),
    "RLlib": lambda table: Path("log").write_text(json.dumps({"type": "SampleBatch", **table.to_dict("list")})),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", LONG_IDS)
def test_one_long_episode_id_costs_no_more_than_itself(name):
    ids = ["x" * 10_000] * 10 + [f"run {row // 10}" for row in range(10, 20_000)]
    LONG_IDS[name](pd.DataFrame(dict(obs=np.arange(20_000.0), action=1, reward=1.0, eps_id=ids)))
    assert capped(lambda: len(load_dataset("log").episode_lengths), megabytes=500) == 2000


def test_a_newline_in_a_name_stays_text():
    forged = "x\nerror: forged"
    writers.frame(samples.steps()).assign(**{forged: "text", f"{forged} 2": 1.0}).to_parquet("log")
    code, out, err = call("train", "--data=log", "--policy=bc", "--steps=2", "--out", forged)
    mapped = call("inspect", "log", "--column", f"obs=obs,{forged} 2")
    said = [
        out,
        err,
        *call("evaluate", forged, "--set=offline.estimators=[is]")[1:],
        *mapped[1:],
        *call("train", "--data=log", "--policy=bc", "--out", forged)[1:],
    ]
    assert not code and "x\\nerror: forged" in out and "Not used: x\\nerror: forged" in out.replace("row, ", "")
    assert not any(line.startswith("error: forged") for text in said for line in text.splitlines())


def copy_of(name):
    source = writers.WRITTEN / name
    return lambda path: shutil.copytree(source, path) if source.is_dir() else shutil.copy(source, path)


def converted(*flags):
    return lambda path: succeed("convert", samples.write_d4rl("source", samples.steps([4, 3])), path, *flags)


def packed(kind):
    def write(path):
        writers.WRITERS["CSV table"](Path("inner"), samples.steps([4, 3]))
        Path(shutil.make_archive("packed", kind, base_dir="inner")).rename(path)

    return write


LIBRARIES = [
    "d3rlpy_1.h5",
    "d3rlpy_2.h5",
    "imitation.pkl",
    "imitation_pendulum",
    "sb3_sac_dict.pkl",
    "sb3_dqn_lean.pkl",
]
FORMATS = {
    **{name: lambda path, write=write: write(path, samples.steps([4, 3])) for name, write in writers.WRITERS.items()},
    **{name: copy_of(name) for name in [*LIBRARIES, "rllib_chunks_pendulum", "rllib_columns", "rllib_columns_json"]},
    "torch.save": lambda path: torch.save(writers.transitions(samples.steps([2, 2])), path),
    "Feather": lambda path: writers.frame(samples.steps([4, 3])).to_feather(path),
    "zip": packed("zip"),
    "converted": converted(),
    "Minari": converted("--format=minari"),
}


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_log_gives_a_dataset_or_one_line(name):
    FORMATS[name](Path("log"))

    def trials():
        refused = 0
        for trial in writers.damaged(Path("log"), 60, random.Random(0)):
            code, _, err = call("inspect", "log")
            assert not code or (err.startswith("error: ") and err.count("\n") == 1 and "log" in err), (trial, err)
            refused += bool(code)
        return refused

    assert capped(trials, seconds=60) >= 10
