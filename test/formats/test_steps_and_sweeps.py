"""Stored online steps and sweeps must go on opening. Run this file to write the fixtures of a new version."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import samples
from commands import succeed

from ding_ext import load_dataset
from ding_ext.data.formats import journal
from ding_ext.sweep import plan

HERE = Path(__file__).parent


@pytest.mark.parametrize("folder", sorted(HERE.glob("steps-*")), ids=lambda path: path.name)
def test_the_steps_open_whole(folder):
    rows, expected = load_dataset(folder / "online")[:], np.load(folder / "expected.npz")
    for name, values in expected.items():
        np.testing.assert_array_equal(rows[name], values, strict=True)


@pytest.mark.parametrize("folder", sorted(HERE.glob("sweep-*")), ids=lambda path: path.name)
def test_the_sweep_keeps_its_runs_its_episodes_and_its_choice(folder):
    found = plan.Plan.at(folder)
    assert [(each.policy, each.seed) for each in found.trials] == [("bc", 0), ("bc", 1)]
    assert found.played == json.loads((folder / "sweep.json").read_text())["played"] != {} and found.chosen


def test_the_current_versions_have_a_fixture():
    assert (HERE / f"steps-{journal.VERSION}").is_dir() and (HERE / f"sweep-{plan.VERSION}").is_dir()


def write(target):
    """From an empty working folder: PYTHONPATH=REPO/test python REPO/test/formats/test_steps_and_sweeps.py sweep-2"""
    samples.write_d4rl("log.hdf5", samples.steps())
    flags = "--data=log.hdf5", "--steps=1", "--env=worlds:Drift", "--out=out", "--set=offline.fqe_steps=2"
    target.mkdir()
    if target.name.startswith("steps"):
        succeed("train", *flags, "--policy=rebrac", "--online-steps=20")
        shutil.copytree("out/online", target / "online", ignore=shutil.ignore_patterns(".lock"))
        np.savez(target / "expected.npz", **load_dataset("out/online")[:])
    else:
        succeed("sweep", *flags, "--policy=bc", "--seeds=2", "--episodes=3", "--set=offline.model_steps=2")
        (target / "sweep.json").write_text(Path("out/sweep.json").read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    write(HERE / sys.argv[1])
