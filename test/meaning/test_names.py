"""Files, logs and runs are matched by the names of their columns, never by their places."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import succeed

from ding_ext import OfflineDataset, OfflineError, load_dataset, load_policy

PRICE, STOCK = np.arange(6) + 0.5, np.arange(6) + 100.5
LOG = pd.DataFrame({"obs.price": PRICE, "obs.stock": STOCK, "obs.sky": [*"abcabc"], "action": ["buy", "hold"] * 3})
LOG = LOG.assign(can_buy=[True, False] * 3, can_hold=True, reward=1.0, terminated=True)
WRITERS = {"csv": lambda frame, path: frame.to_csv(path, index=False), "parquet": pd.DataFrame.to_parquet}


def written(*frames, suffixes=("csv", "csv")):
    paths = [f"day{day}.{suffix}" for day, suffix in enumerate(suffixes)]
    for frame, path, suffix in zip(frames, paths, suffixes, strict=True):
        WRITERS[suffix](frame, path)
    return paths


@pytest.mark.parametrize("suffixes", [("csv", "csv"), ("parquet", "parquet"), ("csv", "parquet")])
@pytest.mark.parametrize("with_text", [False, True])
def test_two_files_may_order_and_spell_their_columns_differently(suffixes, with_text):
    first = LOG if with_text else LOG.drop(columns="obs.sky")
    second = first[first.columns[::-1]].rename(columns=str.upper)
    rows = load_dataset(written(first, second, suffixes=suffixes), columns={"action_mask": "can"})[:]
    np.testing.assert_array_equal(rows["obs"].T, np.tile([PRICE, STOCK, [0, 1, 2] * 2][: 2 + with_text], 2))
    assert rows["action_mask"].tolist() == [[True, True], [False, True]] * 6


@pytest.mark.parametrize("suffixes", [("csv", "csv"), ("csv", "parquet")])
@pytest.mark.parametrize(("old", "new", "cause"), [("reward", "cost", "cost"), ("obs.stock", "obs.level", "obs.stock")])
def test_a_file_with_another_column_in_the_same_place_is_refused(suffixes, old, new, cause):
    plain = LOG.drop(columns="obs.sky").assign(action=0.5)
    with pytest.raises(OfflineError, match=f"day1.*{cause}"):
        load_dataset(written(plain, plain.rename(columns={old: new}), suffixes=suffixes))


def test_joined_tables_match_the_parts_of_their_actions():
    log = pd.DataFrame({"obs": PRICE, "heat": PRICE, "fan": STOCK, "reward": 1.0, "terminated": True})
    parts = [load_dataset(log, columns={"action": names}) for names in (["heat", "fan"], ["fan", "heat"])]
    np.testing.assert_array_equal(OfflineDataset.join(parts)[:]["action"].T, np.tile([PRICE, STOCK], 2))


def write_robot(root, joints, tasks=("push", "pull")):
    """The lift stays near 10, and the wrist near -1. Each is commanded to where it is. Episode 0 is of pushing."""
    named = {"dtype": "float32", "shape": [2], "names": joints}
    counters = {name: {"dtype": "int64", "shape": [1]} for name in ("episode_index", "frame_index", "task_index")}
    info = dict(codebase_version="v2.1", total_episodes=2, chunks_size=9, fps=10, data_path="{episode_index}.parquet")
    Path(root, "meta").mkdir(parents=True)
    info["features"] = {"observation.state": named, "action": named, **counters}
    Path(root, "meta/info.json").write_text(json.dumps(info))
    lines = (json.dumps({"task_index": index, "task": task}) for index, task in enumerate(tasks))
    Path(root, "meta/tasks.jsonl").write_text("\n".join(lines))
    for episode, task in enumerate(("push", "pull")):
        moves = np.random.default_rng(episode).uniform(-0.5, 0.5, (2, 50))
        state = pd.DataFrame({"lift": 10 + moves[0], "wrist": -1 + moves[1]})[joints].to_numpy("f4").tolist()
        counts = dict(episode_index=episode, frame_index=range(50), task_index=tasks.index(task))
        pd.DataFrame({"observation.state": state, "action": state, **counts}).to_parquet(f"{root}/{episode}.parquet")


def test_two_robots_joints_and_tasks_are_joined_by_name():
    write_robot("one", ["lift", "wrist"])
    write_robot("two", ["wrist", "lift"], ("pull", "push"))
    for data in (load_dataset(["one", "two"]), OfflineDataset.join([load_dataset("one"), load_dataset("two")])):
        rows = data[:]
        for values in (rows["action"], *rows["obs"].values(), *rows["next_obs"].values()):
            assert values[100:].tolist() == values[:100].tolist()
    write_robot("three", ["lift", "wrist"])
    info = Path("three/meta/info.json")
    info.write_text(info.read_text().replace("wrist", "elbow"))
    with pytest.raises(OfflineError, match="wrist"):
        load_dataset(["one", "three"])


def test_a_run_goes_on_with_a_robot_whose_joints_are_in_another_order():
    write_robot("one", ["lift", "wrist"])
    write_robot("two", ["wrist", "lift"])
    usual = "--column=obs=observation.state", "--steps=150", "--set=offline.held_out=0"
    succeed("train", "--data=one", "--policy=bc", "--out=first", *usual)
    succeed("train", "--data=two", "--init-from=first", "--out=second", *usual)
    np.testing.assert_allclose(load_policy("second").predict([[10.2, -1.3]]), [[10.2, -1.3]], atol=0.1)
