"""What each released format version wrote must go on opening. Run this file to write the fixtures of a new version."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pipelines
import pytest
import samples
import torch
from commands import refuse, succeed

import ding_ext
from ding_ext.data.formats import folder
from ding_ext.run import checkpoint, layout

HERE = Path(__file__).parent
COLUMNS = {**samples.steps([4] * 4), "action": 3 * samples.steps([4] * 4)["action"]}
TINY = {"policy.model.hidden_sizes": [2], "policy.learn.batch_size": 4, "offline.fqe_steps": 2}


def train_modules(steps):
    """Two policies, on a stream and on an iterator."""
    made = {name: pipelines.set_up("iql", TINY, seed=seed) for seed, name in enumerate("ab")}
    cfg = {**made["a"][0], "exp_name": "modules", "offline": {"resume": Path("modules").exists()}}
    data = {"a": ding_ext.FileStream("dataset", workers=0), "b": samples.episodes_of(COLUMNS)}
    policies = {name: each[1] for name, each in made.items()}
    parts = (
        (ding_ext.OfflineStreamFetcher, data),
        (ding_ext.OfflineTrainer, policies),
        (ding_ext.OfflineCheckpointer, policies),
    )
    pipelines.run(steps, lambda: [part(cfg, given) for part, given in parts])


def actions():
    agents = ding_ext.load_policy("run"), ding_ext.load_policy("modules", module="a")
    return [agent.predict(COLUMNS["obs"][:2]).tolist() for agent in agents]


def train_on():
    succeed("train", "--resume", "--out", "run", "--steps", 6)
    train_modules(6)


@pytest.fixture(params=sorted(HERE.glob("v[0-9]*")), ids=lambda path: path.name)
def expected(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_the_dataset_opens_whole(expected):
    samples.assert_holds(ding_ext.load_dataset("dataset"), COLUMNS)


def test_the_runs_act_are_reported_and_train_on(expected):
    np.testing.assert_allclose(actions(), expected["at 3"], atol=1e-5)
    assert succeed("evaluate", "run", "--json")["train_iter"] == 3 and "Wrote" in succeed("report", "run", "modules")
    train_on()
    np.testing.assert_allclose(actions(), expected["at 6"], atol=1e-5)
    assert not np.allclose(expected["at 3"], expected["at 6"], atol=1e-4)


def test_newer_versions_are_refused_by_name(expected):
    for path, command in (("run/run.json", ["evaluate", "run"]), ("dataset/ding_ext.json", ["inspect", "dataset"])):
        Path(path).write_text(json.dumps({**json.loads(Path(path).read_text()), "version": 99}))
        assert "format 99" in refuse(*command)
    saved = pipelines.saved("run")
    torch.save({**saved, "ding_ext": {**saved["ding_ext"], "version": 99}}, "newer.pth.tar")
    with pytest.raises(ding_ext.OfflineError, match="checkpoint format 99"):
        ding_ext.load_policy("newer.pth.tar")


def test_the_current_versions_have_a_fixture():
    def versions(path):
        marked = (
            json.loads((path / name).read_text())["version"] for name in ("dataset/ding_ext.json", "run/run.json")
        )
        return *marked, pipelines.saved(path / "run")["ding_ext"]["version"]

    assert (folder.VERSION, layout.VERSION, checkpoint.VERSION) in map(versions, HERE.glob("v[0-9]*"))


def write(target):
    """From an empty working folder: PYTHONPATH=REPO/test python REPO/test/formats/test_formats.py v3"""
    np.savez("log.npz", **COLUMNS)
    succeed("convert", "log.npz", "dataset")
    succeed(
        "train",
        "--data=dataset",
        "--policy=iql",
        "--steps=3",
        "--out=run",
        *(f"--set={k}={v}" for k, v in TINY.items()),
    )
    train_modules(3)
    here = f"{Path.cwd()}/"
    for path in (Path("run/run.json"), Path("run/config.yaml")):  # so that the fixture opens from any folder
        path.write_text(path.read_text().replace(here, ""))
    for path in Path("run/ckpt").iterdir():
        saved = torch.load(path)
        saved["ding_ext"]["config"]["policy"]["collect"]["data_path"] = "dataset"
        checkpoint.write(path, saved)
    shutil.copytree(".", target, ignore=shutil.ignore_patterns("log.npz", "events.*", ".lock"))
    before = actions()
    train_on()
    (target / "expected.json").write_text(json.dumps({"at 3": before, "at 6": actions()}) + "\n")


if __name__ == "__main__":
    write(HERE / sys.argv[1])
