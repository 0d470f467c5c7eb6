"""One rule for where episodes end, in every format; and logs that lack a part."""

import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pipelines
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import samples
import torch
import writers
from commands import refuse, succeed

from ding_ext import OfflineDataset, OfflineError, load_dataset, make_policy
from ding_ext.data.formats.load import load

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")
COLUMNS = samples.steps([4, 3, 5, 2])


def maze():
    """20 episodes of 40 steps. Most reach the goal, where every step is flagged, and some leave it again."""
    columns, step, episode = samples.steps([40] * 20), np.tile(np.arange(40), 20), np.arange(800) // 40
    at_goal = (step >= 15 + episode) & (episode % 5 > 0) & ((step < 36) | (episode % 2 == 0))
    return {**columns, "reward": at_goal.astype(np.float32), "terminated": at_goal, "truncated": step == 39}


def by_episode(columns):
    return [{name: values[start : start + 40] for name, values in columns.items()} for start in range(0, 800, 40)]


def robomimic(path, columns):
    names = dict(obs="obs", next_obs="next_obs", actions="action", rewards="reward", dones="terminated")
    episodes = enumerate(by_episode(columns))
    samples.write_hdf5(path, **{f"data/demo_{n}/{key}": each[names[key]] for n, each in episodes for key in names})


def minari(path, columns):
    with h5py.File(path, "w") as file:
        for number, each in enumerate(by_episode(columns)):
            file[f"episode_{number}/observations"] = np.concatenate([each["obs"], each["next_obs"][-1:]])
            for theirs, ours in dict(actions="action", rewards="reward", terminations="terminated").items():
                file[f"episode_{number}/{theirs}"] = each[ours]


def with_ids(path, columns):
    writers.frame(columns).assign(episode=np.arange(800) // 40).drop(columns="truncated").to_parquet(path)


MAZES = {
    "D4RL": samples.write_d4rl,
    "npz": writers.npz,
    "ids": with_ids,
    "CSV": lambda path, columns: writers.spread(writers.frame(columns).drop(columns="episode")).to_csv(path),
    "pickled episodes": lambda path, columns: path.write_bytes(pickle.dumps(by_episode(columns))),
    "robomimic": robomimic,
    "Minari": minari,
}


@pytest.mark.parametrize("name", MAZES)
def test_flags_at_a_goal_are_terminal_and_end_no_episode(name):
    columns = maze()
    MAZES[name](Path("log"), columns)
    succeed("convert", "log", "converted")
    for dataset in map(load_dataset, ("log", "converted")):
        assert dataset.episode_lengths.tolist() == [40] * 20
        assert dataset.episode_returns.tolist() == columns["reward"].reshape(20, 40).sum(1).tolist()
        assert dataset[:]["done"].tolist() == columns["terminated"].tolist()
        np.testing.assert_array_equal(dataset[:]["next_obs"], columns["next_obs"])


def test_a_maze_with_no_next_observations_keeps_its_splits_windows_and_targets_apart():
    columns = maze()
    del columns["next_obs"]
    samples.write_d4rl("log", columns)
    dataset = load_dataset("log")
    assert len(dataset) == 800 - (columns["truncated"] & ~columns["terminated"]).sum()
    assert [len(part.episode_lengths) for part in dataset.split(0.25)] == [15, 5]
    second = int(dataset.episode_lengths[0])  # it reaches the goal at its step 16
    assert dataset.windows(30)[second]["mask"].all()
    targets = dataset.n_step(5, 0.5)[second + 14]
    assert (targets["reward"], targets["done"], targets["value_gamma"]) == (0.25, True, 0.125)


@pytest.mark.parametrize("with_next", [False, True])
@pytest.mark.parametrize(
    "lengths", [[1] * 40 + [20] * 9, np.random.default_rng(0).geometric(0.6, 200).tolist() + [20] * 2]
)
def test_episodes_of_one_step_are_not_taken_for_a_goal(lengths, with_next):
    columns = samples.steps(lengths)
    ends = columns["terminated"] | columns["truncated"]
    columns["truncated"] = np.repeat(np.array(lengths) == 20, lengths) & ends
    columns.update(terminated=ends & ~columns["truncated"], next_obs=columns["next_obs"] if with_next else None)
    assert len(OfflineDataset.from_arrays(**columns).episode_lengths) == len(lengths)


def rlds_episodes(junk=0.0):
    for each in samples.episodes_of(COLUMNS):
        count, obs = len(each["action"]), [*each["obs"].tolist(), each["next_obs"][-1].tolist()]
        actions, rewards = [*each["action"].tolist(), [junk, junk]], [*each["reward"].tolist(), junk]
        yield [
            dict(observation=obs[step], action=actions[step], reward=rewards[step], discount=1.0, is_first=step == 0)
            | dict(is_last=step == count, is_terminal=step == count and bool(each["terminated"][-1]))
            for step in range(count + 1)
        ]


def rlds_table(junk=0.0):
    return pd.DataFrame([step for episode in rlds_episodes(junk) for step in episode])


def arrays_of(table):
    return {name: np.array(values.tolist()) for name, values in table.items()}


def with_last_observations():
    names = dict(observations="obs", actions="action", rewards="reward", terminations="terminated")
    for each in samples.episodes_of(COLUMNS):
        each["obs"] = np.concatenate([each["obs"], each["next_obs"][-1:]])
        yield {theirs: each[ours].tolist() for theirs, ours in names.items()}


def arrow_stream(path, table):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)


def npz_files(path):
    path.mkdir()
    for number, each in enumerate(with_last_observations()):
        np.savez(path / f"{number}.npz", **each)


def flat_arrays():
    obs = np.concatenate([each["observations"] for each in with_last_observations()])
    return dict(obs=obs, **{name: COLUMNS[name] for name in ("action", "reward", "terminated", "truncated")})


def lines(records):
    return "".join(json.dumps(each) + "\n" for each in records)


LAST_OBSERVATIONS = {
    "RLDS Parquet": lambda path: rlds_table(7.0).to_parquet(path),
    "RLDS CSV": lambda path: writers.spread(rlds_table()).to_csv(path),
    "RLDS JSON": lambda path: rlds_table().to_json(path, orient="records", lines=True, double_precision=15),
    "RLDS HDF5": lambda path: samples.write_hdf5(path, **arrays_of(rlds_table(np.nan))),
    "RLDS nested Parquet": lambda path: pq.write_table(pa.table({"steps": list(rlds_episodes())}), path),
    "RLDS nested JSON": lambda path: path.write_text(lines({"steps": each} for each in rlds_episodes())),
    "Arrow episodes": lambda path: arrow_stream(path, pa.Table.from_pylist(list(with_last_observations()))),
    "Parquet episodes": lambda path: pd.DataFrame(with_last_observations()).to_parquet(path),
    "JSON episodes": lambda path: path.write_text(lines(with_last_observations())),
    "pickled episodes": lambda path: path.write_bytes(pickle.dumps(list(with_last_observations()))),
    "an npz for each": npz_files,
    "flat HDF5": lambda path: samples.write_hdf5(path, **flat_arrays()),
}


@pytest.mark.parametrize("name", LAST_OBSERVATIONS)
def test_an_episodes_last_observation_is_no_step(name):
    LAST_OBSERVATIONS[name](Path("log"))
    succeed("convert", "log", "converted")
    for dataset in map(load_dataset, ("log", "converted")):
        samples.assert_holds(dataset, COLUMNS)
        assert dataset.episode_returns == pytest.approx(
            [e["reward"].sum() for e in samples.episodes_of(COLUMNS)], abs=1e-6
        )


def test_a_reward_on_a_last_rlds_row_is_not_dropped_silently():
    assert any("`is_last` rows have a reward" in note for note in load(rlds_table(1.0)).notes)
    assert not load(rlds_table()).notes


def test_starts_alone_give_episodes():
    starts = np.isin(np.arange(14), [0, 4, 7, 12])
    np.savez("log.npz", **{name: COLUMNS[name] for name in ("obs", "action", "reward")}, episode_starts=starts)
    loaded = load("log.npz")
    assert loaded.dataset.episode_lengths.tolist() == [3, 2, 4, 1] and not loaded.dataset.episode_terminated.any()
    assert "--ends terminated" in loaded.notes[0]


def without_rewards(columns):
    return writers.frame(columns).drop(columns="reward")


NO_REWARDS = {
    "CSV": lambda path, columns: writers.spread(without_rewards(columns)).to_csv(path),
    "Parquet": lambda path, columns: without_rewards(columns).to_parquet(path),
    "JSON": lambda path, columns: without_rewards(columns).to_json(path, orient="records", lines=True),
    "HDF5": lambda path, columns: samples.write_hdf5(path, **arrays_of(without_rewards(columns))),
    "pickle": lambda path, columns: path.write_bytes(pickle.dumps(without_rewards(columns).to_dict("records"))),
    "pickled episodes": lambda path, columns: path.write_bytes(
        pickle.dumps([{name: each[name] for name in ("obs", "action")} for each in samples.episodes_of(columns)])
    ),
}


@pytest.mark.parametrize("name", NO_REWARDS)
def test_a_log_with_no_reward_is_read_and_only_what_needs_rewards_refuses(name):
    NO_REWARDS[name](Path("log"), samples.steps())
    succeed("convert", "log", "converted")
    assert len(load_dataset("log").episode_lengths) == 8 and "Returns" not in succeed("inspect", "log")
    for policy in ("iql", "dt"):
        assert "--column reward=NAME" in refuse("train", "--data=converted", "--policy", policy, after_warnings=True)


def test_cloning_a_log_with_no_reward_from_end_to_end():
    NO_REWARDS["CSV"](Path("log"), samples.steps())
    assert "return" not in succeed("train", "--data=log", "--policy=bc", "--steps=3", "--out=run")
    assert "no rewards" in succeed("evaluate", "run") and succeed("report", "run")
    assert "no rewards" in refuse(
        "train", "--data=log", "--policy=bc", "--set=offline.keep_best=0.5", after_warnings=True
    )
    cfg, policy = make_policy("iql", samples.dataset())
    fetcher, trainer = pipelines.OfflineMemoryDataFetcher, pipelines.OfflineTrainer
    with pytest.raises(OfflineError, match="no rewards"):
        pipelines.run(1, lambda: [fetcher(cfg, load_dataset("log")), trainer(cfg, policy)])


def test_robomimic_warns_of_dones_at_every_end_and_takes_the_keys_that_are_chosen():
    keys = {"arm": np.ones((4, 3)), "camera": np.zeros((4, 8, 8, 3), np.uint8), "grip": np.ones((4, 1))}
    demo = {f"{group}/{key}": values for group in ("obs", "next_obs") for key, values in keys.items()}
    demo.update(actions=np.zeros((4, 2)), rewards=np.zeros(4), dones=[0, 0, 0, 1])
    samples.write_hdf5("log", **{f"data/demo_{n}/{key}": values for n in range(2) for key, values in demo.items()})
    loaded = load("log", columns={"obs": ["grip", "arm"]})
    assert list(loaded.dataset[[0]]["obs"]) == ["grip", "arm"]
    assert any("at a time limit too" in note for note in loaded.notes)
    with pytest.raises(OfflineError, match="Did you mean arm"):
        load_dataset("log", columns={"obs": "arms"})
    with pytest.raises(OfflineError, match="says itself what its columns are"):
        load_dataset(writers.WRITTEN / "d3rlpy_2.h5", columns={"obs": "arm"})


@pytest.mark.parametrize("column", ["action_logp", "temperature"])
def test_a_column_that_only_later_files_have_is_named(column):
    writers.frame(samples.steps([14], seed=1)).to_parquet("a.parquet")
    writers.frame(COLUMNS).assign(**{column: -1.0}).to_parquet("b.parquet")
    loaded = load("*.parquet")
    assert loaded.notes == [f"Column {column} is left out, as a.parquet lacks it."]
    torch.testing.assert_close(loaded.dataset[:14], load_dataset("a.parquet")[:])
