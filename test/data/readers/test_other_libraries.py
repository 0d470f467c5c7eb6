"""Files that other libraries wrote themselves, by scripts/write_sample_logs.py, and more of their kinds."""

import collections
import json
import pickle
import shutil
from pathlib import Path

import msgpack
import numpy as np
import pandas as pd
import pytest
import samples
import torch
import writers
from commands import succeed
from ding.rl_utils import get_nstep_return_data
from ding.utils.data import offline_data_save_type

from ding_ext import OfflineError, load_dataset
from ding_ext.data.formats.load import load

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")
EXPECTED = json.loads((writers.WRITTEN / "expected.json").read_text())
COLUMNS = samples.steps([4, 3, 5, 2], discrete=True)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_librarys_own_file_has_its_episodes_and_returns(name):
    expected, dataset = EXPECTED[name], load_dataset(writers.WRITTEN / name)
    assert sorted(dataset.episode_returns) == pytest.approx(expected["returns"], abs=1e-4)
    found = dict(transitions=len(dataset), terminated=dataset.episode_terminated.sum())
    found["action_sum"] = float(dataset[:]["action"].sum())
    assert {key: found[key] for key in found if key in expected} == pytest.approx(
        {key: expected[key] for key in found if key in expected}, abs=1e-4
    )
    succeed("convert", writers.WRITTEN / name, "converted")
    torch.testing.assert_close(load_dataset("converted")[:], dataset[:], rtol=0, atol=0)


def test_the_docs_name_the_versions_that_wrote_them():
    page = (Path(__file__).parents[3] / "docs/reference/formats.md").read_text()
    assert all(each["writer"].split()[1] in page for each in EXPECTED.values())


def test_imitation_sets_terminal_at_a_time_limit_too():
    cartpole = load_dataset(writers.WRITTEN / "imitation_cartpole")
    fell = cartpole[cartpole.episode_lengths.cumsum() - 1]["next_obs"][:, 2].abs() > np.radians(12)
    assert cartpole.episode_terminated.tolist() == fell.tolist() and 0 < fell.sum() < len(fell)
    assert not load_dataset(writers.WRITTEN / "imitation.pkl").episode_terminated.any()


@pytest.mark.parametrize("name", ["sb3_sac.pkl", "sb3_dqn.pkl", "imitation.pkl"])
def test_a_trusted_pickle_needs_its_library_no_more_than_another(name):
    torch.testing.assert_close(*(load_dataset(writers.WRITTEN / name, trust_pickle=trust)[:] for trust in (0, 1)))


def test_rllibs_continuous_actions_are_said_to_be_normalised():
    assert any("normalised" in note for note in load(writers.WRITTEN / "rllib_chunks_pendulum").notes)
    assert not load(writers.WRITTEN / "rllib_episodes").notes


def test_rllibs_chunks_join_in_any_order_and_are_cut_where_one_is_missing():
    source = sorted((writers.WRITTEN / "rllib_chunks_pendulum").rglob("*.parquet"))[-1]
    items = pd.read_parquet(source)["item"]
    pd.DataFrame({"item": items[::-1]}).to_parquet("reversed")
    batch = load_dataset("reversed")[:]
    assert len(batch["obs"]) == 60 and (batch["next_obs"][:29] == batch["obs"][1:30]).all()
    later = [msgpack.unpackb(each) for each in items if msgpack.unpackb(each)["t_started"]]
    moved = [msgpack.packb({**each, "t_started": 16}) for each in later]
    pd.DataFrame({"item": [*items[:2], *moved]}).to_parquet("gap")
    assert load_dataset("gap").episode_lengths.tolist() == [15] * 4


def test_a_pickle_inside_rllibs_episodes_runs_no_code():
    state = msgpack.unpackb(pd.read_parquet(next(writers.WRITTEN.glob("rllib_episodes/*/*/*")))["item"][0])
    state["actions"]["data"] = {b"nd": True, b"kind": b"O", b"data": pickle.dumps(shutil.rmtree)}
    pd.DataFrame({"item": [msgpack.packb(state)]}).to_parquet("log")
    with pytest.raises(OfflineError, match=r"asks for shutil\.rmtree"):
        load_dataset("log")


Transition = collections.namedtuple("Transition", "state action next_state reward")
ROWS = list(
    zip(*(COLUMNS[name] for name in ("obs", "action", "reward", "next_obs", "terminated", "truncated")), strict=True)
)
TUPLES = {
    "list": lambda: [row[:5] for row in ROWS],
    "deque": lambda: collections.deque((row[:5] for row in ROWS), maxlen=100),
    "lists": lambda: [[s.tolist(), int(a), float(r), t.tolist(), bool(d)] for s, a, r, t, d, _ in ROWS],
    "two flags": lambda: ROWS,
    "with infos": lambda: [(*row[:5], {}) for row in ROWS],
    "done first": lambda: [(s, a, r, d, t) for s, a, r, t, d, _ in ROWS],
    "reward last": lambda: [(s, a, t, r, d) for s, a, r, t, d, _ in ROWS],
    "tensors": lambda: [tuple(map(torch.tensor, row[:5])) for row in ROWS],
    "ring": lambda: [*(row[:5] for row in ROWS), None, None],
    "objects": lambda: np.array([row[:5] for row in ROWS], object),
    "episodes": lambda: [ROWS[:4], ROWS[4:7], ROWS[7:12], ROWS[12:]],
}


@pytest.mark.parametrize("form", TUPLES)
def test_pickled_tuples(form):
    Path("log").write_bytes(pickle.dumps(TUPLES[form]()))
    samples.assert_holds(load_dataset("log"), COLUMNS)


def test_named_tuples_with_none_after_a_terminal_state_and_flags_that_mean_not_done():
    rows = [(s, a, None if d else t, r) for s, a, r, t, d, _ in ROWS]
    named = pickle.dumps([Transition(*row) for row in rows])
    Path("named").write_bytes(named)
    Path("masks").write_bytes(pickle.dumps([(s, a, r, t, float(not (d or limit))) for s, a, r, t, d, limit in ROWS]))
    assert load_dataset("named")[:]["done"].tolist() == COLUMNS["terminated"].tolist()
    assert load_dataset("masks")[:]["done"].tolist() == (COLUMNS["terminated"] | COLUMNS["truncated"]).tolist()


def n_step_rows(columns, n, runs):
    """As DI-engine's collector makes them, from runs of at most that many steps."""
    rows = []
    for episode in samples.episodes_of(columns):
        steps = [
            {**row, "reward": row["reward"][None], "done": bool(row["done"])} for row in writers.transitions(episode)
        ]
        for start in range(0, len(steps), runs):
            rows += get_nstep_return_data(collections.deque(steps[start : start + runs]), n)
    return rows


@pytest.mark.parametrize("kind", ["naive", "hdf5"])
@pytest.mark.parametrize(("n", "runs", "constant"), [(3, 100, False), (3, 4, False), (5, 100, True), (2, 7, True)])
def test_di_engines_n_step_rows_are_undone(kind, n, runs, constant):
    columns = samples.steps([9, 1, 2, 12, 3, 8], discrete=True)
    columns["reward"][: 1000 * constant] = 1
    offline_data_save_type(n_step_rows(columns, n, runs), "log.pkl", data_type=kind)
    samples.assert_holds(load_dataset("log.pkl" if kind == "naive" else "log_demos.hdf5"), columns)


def test_n_step_rows_give_the_same_targets_again_and_train():
    columns = samples.steps([20, 9, 12, 30], discrete=True)
    rows = n_step_rows(columns, 3, 100)[:-10]  # the collector stops at its number of samples
    offline_data_save_type(rows, "log.pkl", data_type="hdf5")
    batch = load_dataset("log_demos.hdf5").n_step(3, 0.5)[:-2]
    rows = rows[: len(batch["reward"])]
    assert len(rows) == 58
    torch.testing.assert_close(batch["reward"], torch.stack([row["reward"] for row in rows]) @ 0.5 ** torch.arange(3))
    torch.testing.assert_close(batch["next_obs"], torch.stack([row["next_obs"] for row in rows]))
    assert batch["done"].tolist() == [row["done"] for row in rows]
    succeed("train", "--data=log_demos.hdf5", "--policy=discrete_cql", "--set=policy.nstep=3", "--steps=2")


def test_several_rewards_that_are_no_n_step_rows_are_refused():
    columns = samples.steps()
    samples.write_d4rl("log", {**columns, "reward": np.random.default_rng(0).normal(size=(240, 3))})
    with pytest.raises(OfflineError, match="needs one value a row"):
        load_dataset("log")


@pytest.mark.parametrize("name", ["imitation", "stable_baselines"])
@pytest.mark.slow
def test_bc_plays_as_well_as_a_public_log(public_data, name):
    path = public_data / name / "pendulum.npz"
    succeed("train", "--data", path, "--policy=bc", "--out=run")
    played = succeed("collect", "Pendulum-v1", "played", "--policy=run") and load_dataset("played")
    assert played.episode_returns.mean() > load_dataset(path).episode_returns.mean() - 50
