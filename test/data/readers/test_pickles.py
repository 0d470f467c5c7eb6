import io
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import samples
import torch
import writers
from ding.framework import OnlineRLContext, task
from ding.framework.middleware import offline_data_saver
from ding.utils.data import offline_data_save_type

from ding_ext import OfflineError, load_dataset
from ding_ext.algorithms.batches import treetensor

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")
COLUMNS = samples.steps([4, 3, 5, 2], discrete=True)


def as_collected():
    """DI-engine's collectors give rewards and discrete actions the shape (1,)."""
    return [
        {**row, "action": row["action"][None], "reward": row["reward"][None], "done": bool(row["done"])}
        for row in writers.transitions(COLUMNS)
    ]


@pytest.mark.parametrize(("kind", "path"), [("naive", "log.pkl"), ("hdf5", "log_demos.hdf5")])
def test_di_engines_savers(kind, path):
    offline_data_save_type(as_collected(), "log.pkl", data_type=kind)
    samples.assert_holds(load_dataset(path), COLUMNS)


@pytest.mark.parametrize("trust", [False, True])
def test_di_engines_middleware_that_saves_treetensors(trust):
    ctx = OnlineRLContext()
    ctx.trajectories = [treetensor(row) for row in as_collected()]
    with task.start(ctx=ctx):
        task.use(offline_data_saver("log.pkl", data_type="naive"))
        task.run(max_step=1)
    samples.assert_holds(load_dataset("log.pkl", trust_pickle=trust), COLUMNS)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("form", ["dicts", "lists"])
def test_episodes_for_decision_transformer(form, protocol):
    names = dict(
        observations="obs", next_observations="next_obs", actions="action", rewards="reward", terminals="terminated"
    )
    episodes = samples.episodes_of(COLUMNS)
    dicts = [{theirs: episode[ours] for theirs, ours in names.items()} for episode in episodes]
    Path("log").write_bytes(
        pickle.dumps(dicts if form == "dicts" else list(map(writers.transitions, episodes)), protocol)
    )
    samples.assert_holds(load_dataset("log"), COLUMNS)


def test_torch_save_with_dict_observations():
    rows = [{**row, "obs": {"x": row["obs"]}, "next_obs": {"x": row["next_obs"]}} for row in as_collected()]
    torch.save(rows, "log")
    assert load_dataset("log")[:]["next_obs"]["x"].tolist() == COLUMNS["next_obs"].tolist()


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class HiddenInAStorage:
    def __reduce__(self):
        return torch.storage._load_from_bytes, (pickle.dumps(MakesAFolder(), 2),)


def saved_by(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


CARRIERS = {
    "pickle": lambda: pickle.dumps([MakesAFolder()]),
    "storage": lambda: pickle.dumps([HiddenInAStorage()]),
    "torch.save": lambda: saved_by(lambda file: torch.save([MakesAFolder()], file)),
    "npz": lambda: saved_by(lambda file: np.savez(file, obs=[MakesAFolder()], action=[0], reward=[0])),
    "rllib": lambda: json.dumps(
        dict(type="SampleBatch", obs=writers.packed(MakesAFolder()), actions=[0], rewards=[0])
    ).encode(),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_no_file_runs_code_unless_it_is_trusted(carrier):
    Path("log").write_bytes(CARRIERS[carrier]())
    with pytest.raises(OfflineError, match=r"asks for \w+\.mkdir.*--trust-pickle"):
        load_dataset("log")
    assert not Path("ran").exists()
    with pytest.raises(OfflineError):
        load_dataset("log", trust_pickle=True)
    assert Path("ran").exists()
