"""No command replaces a file of the user's, and none leaves a draft for good."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import samples
from commands import refuse, succeed

from ding_ext.atomic import atomically

TRAIN = ["train", "--data=log.h5", "--policy=rebrac", "--steps=1", "--set=offline.fqe_steps=2"]
TRAIN += ["--set=offline.model_steps=2", "--set=policy.model.hidden_sizes=[8]"]
MINE = '{"version": 1, "name": "ding_ext run"}\n'
#: Begins to write the file that it is given, says so, and waits.
WRITER = """
import sys, pathlib
from ding_ext.atomic import atomically
with atomically(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def log():
    samples.write_d4rl("log.h5", samples.steps())


def put(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(MINE)


def tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("resume", [[], ["--resume"]])
@pytest.mark.parametrize(
    "names",
    ["run.json config.yaml", "run.json", "config.yaml", "metrics.jsonl", "ckpt/final.pth.tar", ".assessed.json"],
)
def test_train_leaves_a_folder_with_one_of_its_names_as_it_is(names, resume):
    for name in names.split():
        put(f"mine/{name}")
    before = tree()
    assert names.split()[0] in refuse(*TRAIN, "--out=mine", *resume)
    assert tree() == before


def test_train_shares_a_folder_with_other_files():
    for name in ("notes.txt", ".lock", ".my.download.partial/data", "online/ding_ext.json"):
        put(f"mine/{name}")
    before = tree()
    said = refuse(*TRAIN, "--out=mine", "--env=worlds:Drift", "--online-steps=5", after_warnings=True)
    assert "online/ding_ext.json" in said
    succeed(*TRAIN, "--out=mine")
    assert before.items() <= tree().items()


def test_a_report_replaces_only_a_report():
    succeed(*TRAIN, "--out=run")
    Path("page.html").write_text("<!doctype html><title>Notes on ding_ext</title>")
    put("run/report.html")
    put("run/.assessed.json")
    before = tree()
    for flags in (["--out=log.h5"], ["--out=page.html"], ["--out=run/config.yaml"], []):
        assert "not a ding_ext report" in refuse("report", "run", *flags)
    succeed("report", "run", "--out=new.html", "--horizon=3")
    succeed("report", "run", "--out=new.html", "--horizon=2")
    assert "over 2 steps" in Path("new.html").read_text() and before.items() <= tree().items()


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("convert log.h5 mine", "mine/notes.txt"),
        ("convert log.h5 mine", "mine"),
        ("collect Pendulum-v1 mine.npz", "mine.npz"),
        ("export run mine.pt2", "mine.pt2"),
        ("sweep --data=log.h5 --out=mine", "mine/sweep.json"),
        ("sweep --data=log.h5 --out=mine", "mine/report.html"),
    ],
)
def test_the_other_commands(command, name):
    if "run" in command:
        succeed(*TRAIN, "--out=run")
    put(name)
    before = tree()
    assert "mine" in refuse(*command.split()) and tree() == before


def writer(target):
    process = subprocess.Popen([sys.executable, "-c", WRITER, target], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


@pytest.mark.parametrize(
    ("command", "target"),
    [("convert log.h5 new", "new"), ("export run new.pt2", "new.pt2"), ("evaluate run", "run/.assessed.json")],
)
def test_a_killed_writers_draft_is_removed_and_a_live_ones_is_not(command, target):
    succeed(*TRAIN, "--out=run")
    if "evaluate" in command:
        succeed(*command.split())  # so that the next has nothing to write
    other = Path(target).with_name("other")
    with writer(other) as live, writer(target) as killed:
        killed.send_signal(signal.SIGKILL)
        killed.wait()
        assert len(list(other.parent.glob(".*.partial"))) == 2
        succeed(*command.split())
        assert [path.name.split(".")[1] for path in other.parent.glob(".*.partial")] == ["other"]
    assert not live.returncode and other.read_text() == "half" and not list(Path().rglob("*.partial*"))


def test_two_drafts_of_one_process_and_one_with_no_lock():
    put(".first.a1b2c3d4.partial/first")
    with atomically(Path("first")) as first:
        first.write_text("1")
        with atomically(Path("second")) as second:
            second.write_text("2")
    assert sorted(os.listdir()) == ["first", "log.h5", "second"]
