"""A stored run of a model-based algorithm holds its ensemble. Run this file to write the fixture of a new version."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from commands import succeed

import ding_ext
from ding_ext.models.dynamics import Dynamics
from ding_ext.run import checkpoint

HERE = Path(__file__).parent
TINY = {"model.hidden_sizes": [4], "learn.cloning_updates": 1, "learn.rollouts": 8, "learn.ensemble_updates": 20}


def write_log():
    """A number, a number with gaps, a category and a terminal state: each has outputs of its own in the ensemble."""
    random, rows = np.random.default_rng(0), np.arange(200)
    valve = random.uniform(-1, 1, 200)
    log = pd.DataFrame({"level": valve.cumsum() - valve, "gauge": random.normal(size=200)})
    log = log.assign(gauge=log.gauge.mask(rows % 7 == 0), shift=random.choice(["day", "night"], 200))
    log = log.assign(action=valve, reward=-log.level.abs(), episode=rows // 10, terminated=rows % 10 == 9)
    log.assign(truncated=False).to_csv("log.csv", index=False)
    return log[["level", "gauge", "shift"]][:4]


def train_on(rows):
    succeed("train", "--resume", "--out", "run", "--steps", 6)
    return ding_ext.load_policy("run").predict(rows).ravel().tolist()


@pytest.mark.parametrize("fixture", sorted(HERE.glob("svg-*")), ids=lambda path: path.name)
def test_a_run_trains_on_in_its_stored_ensemble(fixture, monkeypatch):
    shutil.copytree(fixture, ".", dirs_exist_ok=True)
    monkeypatch.delattr(Dynamics, "fit")
    rows, expected = write_log(), json.loads(Path("expected.json").read_text())
    assert not np.allclose(ding_ext.load_policy("run").predict(rows).ravel(), expected, atol=1e-3)
    np.testing.assert_allclose(train_on(rows), expected, atol=1e-4)


def write(target):
    """From an empty working folder: PYTHONPATH=REPO/test python REPO/test/formats/test_ensembles.py svg-3"""
    rows, settings = write_log(), [f"--set=policy.{name}={value}" for name, value in TINY.items()]
    flags = "--column=obs=level,gauge,shift", "--set=offline.held_out=0", *settings
    succeed("train", "--data=log.csv", "--policy=svg", "--steps=3", "--out=run", *flags)
    for path in (Path("run/run.json"), Path("run/config.yaml")):  # so that the fixture opens from any folder
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    saved = torch.load(path := Path("run/ckpt/final.pth.tar"))
    saved["ding_ext"]["config"]["policy"]["collect"]["data_path"] = "log.csv"
    checkpoint.write(path, saved)
    shutil.copytree("run", target / "run", ignore=shutil.ignore_patterns("events.*", ".lock"))
    (target / "expected.json").write_text(json.dumps(train_on(rows)) + "\n")


if __name__ == "__main__":
    write(HERE / sys.argv[1])
