"""A module that a stored run or sweep names is imported only if the command line names it too."""

import json
import sys
from pathlib import Path

import pytest
import samples
import torch
import yaml
from commands import call, refuse, succeed

from ding_ext.settings import merged, nested

PLANTED = "import pathlib\nfrom worlds import Drift\n\npathlib.Path('ran').touch()\n"
SETTINGS = [
    ("policy.import_names", ["planted"]),
    ("policy.import_names", {"planted": 1}),
    ("policy.model.import_names", ["planted"]),
    ("offline.env", "planted:Drift"),
    ("offline.env", b"planted:Drift"),
    ("offline.env", "planted:Pendulum-v1"),
    ("offline.online_env", "planted:Drift"),
]


@pytest.fixture(autouse=True)
def run(monkeypatch):
    samples.write_d4rl("log.h5", samples.steps())
    quick = "--set=offline.fqe_steps=2", "--set=offline.model_steps=2", "--set=offline.eval_episodes=1"
    succeed("train", "--data=log.h5", "--policy=bc", "--steps=1", "--out=run", *quick)
    Path("planted.py").write_text(PLANTED)
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])
    yield
    sys.modules.pop("planted", None)


def plant(*settings):
    layers = [nested(name, value) for name, value in settings]
    config = Path("run/config.yaml")
    config.write_text(yaml.safe_dump(merged(yaml.safe_load(config.read_text()), *layers)))
    checkpoint = torch.load("run/ckpt/final.pth.tar")
    checkpoint["ding_ext"]["config"] = merged(checkpoint["ding_ext"]["config"], *layers)
    torch.save(checkpoint, "run/ckpt/final.pth.tar")


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_train_asks_for_the_import(setting):
    plant(setting)
    assert "--import planted" in refuse("train", "--resume", "--out=run", "--steps=2")
    assert "--import planted" in refuse("train", "run/config.yaml", "--out=again")
    code, _, said = call("train", "--init-from=run", "--data=log.h5", "--out=next", "--steps=1")
    assert "--import planted" in said if setting[0].startswith("policy") else not code  # an env is not inherited
    assert not Path("ran").exists()


@pytest.mark.parametrize("flag", ["--import=planted", "--env=planted:Drift"])
def test_a_module_that_the_command_names_runs(flag):
    plant(("offline.env", "planted:Drift"))
    assert "return" in succeed("train", "--resume", "--out=run", "--steps=2", flag) and Path("ran").exists()


def test_the_commands_that_do_not_train_import_nothing():
    plant(SETTINGS[0], SETTINGS[2], SETTINGS[3], SETTINGS[6])
    succeed("evaluate", "run")
    succeed("report", "run")
    succeed("export", "run", "policy.pt2")
    succeed("collect", "worlds:Drift", "log", "--policy=run", "--episodes=1")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"imports": ["planted"]}, "--import planted"),
        ({"env": "planted:Drift"}, "--import planted"),
        ({"flags": ["--set=offline.env=planted:Drift"]}, "--import planted"),
        ({"settings": {"policy.import_names": "[planted]"}}, "--import planted"),
        ({"flags": ["--trust-pickle"]}, "add: --trust-pickle"),
        ({"flags": ["--import=planted"]}, "damaged"),
        ({"flags": ["planted.py"]}, "damaged"),
    ],
    ids=str,
)
def test_a_stored_sweep(change, message):
    trial = {"name": "bc-seed0", "policy": "bc", "seed": 0, "settings": change.get("settings", {})}
    Path("sweep").mkdir()
    Path("sweep/sweep.json").write_text(json.dumps({"version": 1, "trials": [trial], "flags": [], **change}))
    assert message in refuse("sweep", "--resume", "--out=sweep") and not Path("ran").exists()
