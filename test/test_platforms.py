"""What Linux has and another system may lack is taken away, and the code must do without."""

import mmap
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pandas as pd
import psutil
import pytest
import torch
from commands import succeed

from ding_ext import load_dataset
from ding_ext.cli import choose, console
from ding_ext.training.speed import native

TESTS = Path(__file__).parent


def test_a_deadline_without_its_signal_only_calls(monkeypatch):
    monkeypatch.delattr(signal, "SIGURG")
    monkeypatch.delattr(signal, "pthread_kill")
    deadline = runpy.run_path(str(TESTS.parent / "ding_ext/deadline.py"))["Deadline"](1, "It hung")
    assert deadline(max, 1, 2) == 2


def test_a_dataset_larger_than_memory_opens_without_advice_to_the_system(monkeypatch):
    expected = load_dataset(TESTS / "formats/v2/dataset")[:]
    monkeypatch.delattr(mmap, "MADV_RANDOM")
    monkeypatch.delattr(os, "sysconf")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1))
    torch.testing.assert_close(load_dataset(TESTS / "formats/v2/dataset")[:], expected)


def test_cached_frames_are_read_without_preadv(monkeypatch):
    monkeypatch.delattr(os, "preadv")
    shutil.copytree(TESTS / "robots/written/v3", "arm")
    succeed("train", "--data=arm", "--policy=bc", "--steps=1")
    assert any(Path(".cache/ding_ext/frames").iterdir())


def test_a_workbook_is_read_without_resource_limits(monkeypatch):
    pd.DataFrame({"obs": ["a"]}).to_excel("book.xlsx", index=False)
    monkeypatch.setitem(sys.modules, "resource", None)
    runpy.run_path(str(TESTS.parent / "ding_ext/data/formats/sheets.py"))["write_sheets"]("book.xlsx", ".", "1000")
    assert Path("0.csv").read_text("utf-8-sig").split() == ["obs", "a"]


def test_threads_are_counted_without_affinity(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert console.cores() == os.cpu_count()


@pytest.mark.parametrize("policy", [["--policy=bc"], []], ids=["named", "chosen"])
def test_the_command_says_that_another_platform_has_no_kernels(policy, monkeypatch):
    succeed("collect", "Pendulum-v1", "log.hdf5", "--episodes=3")
    monkeypatch.setattr(native, "library", lambda: None)
    monkeypatch.setattr(native, "is_missing", lambda: False)
    monkeypatch.setattr(choose, "run_all", mock.Mock(side_effect=SystemExit(0)))  # no candidate need train
    with mock.patch("ding_ext.training.speed.layers.warn_once") as warn:
        succeed("train", "--data=log.hdf5", "--steps=1", "--device=cpu", "--set=offline.model_steps=2", *policy)
    assert "C kernels are not built" in warn.call_args[0][0] and "x86-64 Linux" in warn.call_args[0][0]
