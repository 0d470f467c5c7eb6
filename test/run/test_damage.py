"""A run's folder that was cut short, edited or filled up."""

import json
import os
import random
import resource
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pipelines
import pytest
import samples
import torch
import writers
from commands import call, refuse, succeed
from forks import capped
from pipelines import assert_same_bits, metrics, saved

from ding_ext import OfflineError, load_policy
from ding_ext.export import write
from ding_ext.run import assessment, layout

CADENCES = [f"--set=offline.{name}=2" for name in ("checkpoint_every", "eval_every", "log_every")]
QUICK = ["--set=offline.estimators=[is]"]


def train(out, steps, *flags):
    small = "--set=policy.model.actor_head_hidden_size=8"
    return call("train", "--data=log.h5", "--policy=bc", small, *CADENCES, "--out", out, "--steps", steps, *flags)


@pytest.fixture(autouse=True)
def run():
    samples.write_d4rl("log.h5", samples.steps())
    assert not train("run", 5)[0]
    return Path("run")


def resume(steps=8):
    return call("train", "--out=run", "--resume", "--steps", steps)


OWN_LINES = ["# tried a lower rate", '{"note": "mine"}', "[1]", '{"train_iter": 3, "note": "mine"}']


@pytest.mark.parametrize("cut", [1, 9, 60])
def test_metrics_that_are_cut_or_have_lines_of_ones_own(run, cut):
    path = run / "metrics.jsonl"
    lines = path.read_text().splitlines()
    path.write_text("\n".join([lines[0], *OWN_LINES, *lines[1:]])[:-cut])
    assert not resume()[0] and len(layout.records(run)) == len(lines) + 3
    now = path.read_text().splitlines()
    assert now[: len(lines) + 3] == [lines[0], *OWN_LINES, *lines[1:-1]]
    assert [json.loads(line)["train_iter"] for line in now[len(lines) + 3 :]] == [6, 6, 8, 8]


def test_final_weights_stay_until_later_ones_are_on_disk():
    settings = {"exp_name": "own", "offline.checkpoint_every": 4, "offline.resume": True}
    with pytest.warns(UserWarning, match="Starting afresh"):
        pipelines.train("bc", 5, settings, save=True)
    for crash, names in ((7, ["final", "iteration_4"]), (9, ["iteration_4", "iteration_5", "iteration_8"])):
        with pytest.raises(ZeroDivisionError):
            pipelines.train("bc", 12, settings, save=True, then=pipelines.crash_at(crash))
        assert sorted(path.name[:-8] for path in Path("own/ckpt").glob("[fi]*")) == names


def test_earlier_final_weights_beside_later_ones_are_not_resumed_from(run):
    earlier = (run / "ckpt/final.pth.tar").read_bytes()
    resume(8)
    (run / "ckpt/final.pth.tar").write_bytes(earlier)
    assert "Resuming after update 8" in resume(10)[1]


def test_best_copied_over_final(run):
    shutil.copy(run / "ckpt/best.pth.tar", run / "ckpt/final.pth.tar")
    shutil.copytree(run, "alone", ignore=shutil.ignore_patterns("iteration_*"))
    assert "holds weights alone" in refuse("train", "--out=alone", "--resume", "--steps=8")
    code, _, err = resume()
    assert not code and "Going on from iteration_4" in err
    train("whole", 8)
    assert_same_bits(saved(run)["model"], saved("whole")["model"])


def paths_in(tree, depth):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree[:1]) if isinstance(tree, list) else ():
        yield (key,)
        yield from ((key, *rest) for rest in (paths_in(value, depth - 1) if depth > 1 else ()))


def without(tree, path):
    copy = tree.copy()
    if len(path) > 1:
        copy[path[0]] = without(tree[path[0]], path[1:])
    else:
        del copy[path[0]]
    return copy


def assert_calm(result, place):
    code, _, err = result
    assert not code or err.splitlines()[-1].startswith("error: "), (place, err)
    assert all(line.startswith(("error: ", "warning: ")) for line in err.splitlines()), (place, err)


def test_keys_missing_from_run_json(run):
    whole = json.loads((run / "run.json").read_text())
    for path in paths_in(whole, 4):
        (run / "run.json").write_text(json.dumps(without(whole, path)))
        assert_calm(call("evaluate", run, *QUICK), path)


@pytest.mark.slow
def test_keys_missing_from_a_checkpoint(run):
    whole, refused = saved(run), 0
    for name in ("iteration_2", "iteration_4"):
        (run / f"ckpt/{name}.pth.tar").unlink()
    for path in paths_in(whole["ding_ext"], 5):
        if (len(path) > 2 and path[0] != "progress") or "fingerprint" in path[:-1]:
            continue
        shutil.rmtree("copy", ignore_errors=True)
        shutil.copytree(run, "copy")
        torch.save({"ding_ext": without(whole["ding_ext"], path)}, "copy/ckpt/final.pth.tar")
        try:
            load_policy("copy")
        except OfflineError:
            refused += 1
        assert_calm(call("train", "--out=copy", "--resume", "--steps=6"), path)
    assert refused >= 12


def test_a_damaged_run_gives_a_result_or_one_line(run):
    shutil.copytree(run, "whole", ignore=shutil.ignore_patterns("events.*", "iteration_*", "best.*"))
    for trial in writers.damaged(Path("whole"), 40, random.Random(0)):
        shutil.rmtree(run)
        shutil.copytree("whole", run)
        assert_calm(call("evaluate", run, *QUICK), trial)
        assert_calm(resume(6), trial)


def test_evaluate_all_skips_a_damaged_checkpoint_and_one_that_is_pruned_meanwhile(run, monkeypatch):
    (run / "ckpt/best.pth.tar").write_bytes(b"half")
    listing = assessment.distinct_checkpoints

    def pruning(path):
        return listing(path), (run / "ckpt/iteration_2.pth.tar").unlink()

    monkeypatch.setattr("ding_ext.run.assessment.distinct_checkpoints", lambda path: pruning(path)[0])
    code, out, err = call("evaluate", run, "--all", "--json", *QUICK)
    assert not code and sorted(each["train_iter"] for each in json.loads(out)["checkpoints"]) == [4, 5]
    assert "best is skipped" in err and "iteration_2 is skipped" in err


def test_the_summary_names_the_best_that_the_file_holds(run):
    train("worsening", 4, "--set=offline.best_by=+action_error")
    assert saved("worsening", "best")["ding_ext"]["train_iter"] == 2
    Path("worsening/ckpt/best.pth.tar").write_bytes(b"half")
    out = succeed("train", "--out=worsening", "--resume", "--steps=8")
    assert saved("worsening", "best")["ding_ext"]["train_iter"] == 6 and "best   update 6 " in out
    assert [each["train_iter"] for each in metrics("worsening", "eval")] == [2, 4, 6, 8]


WRITES = {
    "log.hdf5": ["collect", "Pendulum-v1", "--episodes=2"],
    "log.npz": ["collect", "Pendulum-v1", "--episodes=2"],
    "log": ["collect", "Pendulum-v1", "--episodes=2"],
    "policy.pt2": ["export", "run"],
    "policy.onnx": ["export", "run"],
    "converted": ["convert", "log.h5"],
}


@pytest.mark.parametrize("target", WRITES)
def test_a_full_disk_gives_one_line_and_leaves_nothing(target, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # or the limit cuts off the bytecode of a first import

    def write():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return call(*WRITES[target], f"new/folder/{target}")

    before = sorted(os.listdir())
    code, _, err = capped(write, seconds=100, megabytes=4000)
    assert code == 1 and err.count("\n") == 1 and "File too large" in err, err
    assert sorted(os.listdir()) == before


def test_minari_is_not_written_to_a_disk_that_it_would_fill(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    assert "No space left" in refuse("convert", "--format=minari", "log.h5", "new/minari")
    assert not Path("new").exists()


def test_an_export_that_an_older_torch_cannot_make_says_so(run, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.6.0"))
    monkeypatch.setattr(write, "_traced", lambda *_, **__: 1 / 0)
    assert "pip install 'torch>=" in refuse("export", run, "policy.pt2")
