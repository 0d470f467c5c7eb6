"""What release 119fac9 stored opens, acts and resumes as it did with that release.

scripts/write_release_fixtures.py wrote the fixtures with that release. Never write them again. These tests use only
the documented names and files.
"""

import json
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from commands import succeed
from ding.framework import OfflineRLContext, task

import ding_ext

STORED = Path(__file__).with_name("119fac9")
EXPECTED = json.loads((STORED / "expected.json").read_text())
RUNS = EXPECTED["runs"]
TRANSFORMERS = ("dt", "discrete_dt")
#: A softmax cancels these biases, so their gradient is rounding error, which Adam scales up.
NOISE = ("attention.k_net.bias", "maps.bias")
QUICK_ESTIMATES = ("--set=offline.fqe_steps=2", "--set=offline.model_steps=2")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("119fac9")
    with tarfile.open(STORED / "stored.tar.xz") as packed:
        packed.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def stored_files(unpacked, tmp_path, request):
    """A copy of the logs, and of the run or sweep that the test's parameter `name` names."""
    for folder in ("logs", request.node.callspec.params["name"]):
        shutil.copytree(unpacked / folder, tmp_path / folder, dirs_exist_ok=True)


def in_form(obs, form):
    parts = obs[:, :2], obs[:, 2:]
    return {"dict": {"joints": parts[0], "grip": parts[1]}, "tuple": parts, "iterator": obs}[form]


def observations(name):
    rows = RUNS[name]["rows"]
    if isinstance(rows, str):
        return np.load(rows)["obs"][:12]
    if isinstance(rows[0], dict):
        return rows
    obs = np.array(rows, "f4")
    return in_form(obs, RUNS[name]["script"]["form"]) if "script" in RUNS[name] else obs


def assert_same(found, expected, tolerance):
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
    else:
        assert found.tolist() == expected.tolist()


def assert_answers(name, checkpoint, calls, tolerance):
    policy = ding_ext.load_policy(name, checkpoint)
    assert np.array(policy.actions).tolist() == RUNS[name]["actions"]
    for call in calls:
        found = getattr(policy, call["method"])(observations(name), **call["keywords"])
        assert_same(found, call["result"], tolerance)


def assert_weights(run, expected, tolerance=1e-4):
    """The fixtures hold up to eight values of each tensor."""
    model = torch.load(Path(run, "ckpt/final.pth.tar"), weights_only=True)["model"]
    assert model.keys() == expected.keys()
    for key, tensor in model.items():
        sample = tensor.flatten()[:: -(-tensor.numel() // 8)]
        if not key.endswith(NOISE):
            np.testing.assert_allclose(sample, expected[key], atol=tolerance, err_msg=key)


def assert_transitions(path, expected, tolerance):
    rows = ding_ext.load_dataset(path)[:]
    for column, values in expected.items():
        assert_same(rows[column], values, tolerance)


def resume_by_script(name, form, settings, steps):
    columns = dict(np.load("logs/continuous.npz"))
    columns.update({key: in_form(columns[key], form) for key in ("obs", "next_obs")})
    dataset = ding_ext.OfflineDataset.from_arrays(**columns)
    cfg, policy = ding_ext.make_policy("iql", dataset, exp_name=name, resume=True, **settings)
    with task.start(ctx=OfflineRLContext()):
        if form == "iterator":
            batches = [{key: values[row : row + 8] for key, values in columns.items()} for row in range(0, 40, 8)]
            task.use(ding_ext.OfflineStreamFetcher(cfg, batches))
        else:
            task.use(ding_ext.OfflineMemoryDataFetcher(cfg, dataset))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        task.use(ding_ext.OfflineCheckpointer(cfg, policy))
        task.run(max_step=steps)


def resume(name, *flags):
    """Starting afresh would reach the same weights, so also check that the stored updates are not made again."""
    train, updates = ding_ext.OfflineTrainer.__call__, []

    def counted(trainer, ctx):
        updates.append(ctx.train_iter)
        return train(trainer, ctx)

    with mock.patch.object(ding_ext.OfflineTrainer, "__call__", counted):
        if "script" in RUNS[name]:
            resume_by_script(name, **RUNS[name]["script"])
        else:
            succeed("train", "--resume", "--out", name, *RUNS[name]["flags"], *flags)
    assert updates[-1] >= 5 and not {1, 2} & set(updates)


@pytest.mark.parametrize("name", [name for name in RUNS if name not in TRANSFORMERS])
def test_a_run_acts_as_it_did(name):
    assert_answers(name, RUNS[name]["checkpoint"], RUNS[name]["stored"], 1e-5)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_decision_transformer_is_prompted_in_the_unit_that_it_trained_in(name):
    """The release prompted with raw returns. The expected actions are its own, for prompts that were scaled."""
    assert_answers(name, RUNS[name]["checkpoint"], RUNS[name]["stored"], 1e-5)
    resume(name)
    assert_answers(name, "final", RUNS[name]["resumed"], 1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_what_the_release_reached(name):
    resume(name)
    assert_weights(name, RUNS[name]["weights"])
    if name not in TRANSFORMERS:
        assert_answers(name, "final", RUNS[name]["resumed"], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RUNS if "flags" in RUNS[name]])
def test_a_run_resumes_alike_without_the_speed_ups(name):
    resume(name, "--set=offline.accelerate=false")
    assert_weights(name, RUNS[name]["weights"])


@pytest.mark.parametrize(("name", "path"), [("converted", "logs/clinic"), ("online", "online/online")])
def test_a_converted_dataset_and_online_steps_hold_the_same_transitions(name, path):
    assert_transitions(path, EXPECTED["datasets"][path], 0)


@pytest.mark.parametrize("name", ["online"])
def test_an_online_run_goes_on_with_its_episode(name):
    resume(name)
    assert_transitions("online/online", RUNS[name]["steps"], 1e-3)


@pytest.mark.parametrize("name", EXPECTED["evaluated"])
def test_a_run_is_scored_on_the_episodes_that_it_held_out(name):
    found = succeed("evaluate", name, "--json", *QUICK_ESTIMATES)
    expected = dict(EXPECTED["evaluated"][name])
    metrics = expected.pop("metrics")
    assert {key: found[key] for key in expected} == expected
    assert {key: found["metrics"][key] for key in metrics} == pytest.approx(metrics, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "shown"), [("sweep", "learning_rate_actor=0.003"), pytest.param("table", "fever", marks=pytest.mark.slow)]
)
def test_a_report_is_written(name, shown):
    succeed("report", name, "--out=page.html")
    assert shown in Path("page.html").read_text()


@pytest.mark.parametrize("name", ["table"])
def test_a_new_run_starts_from_a_stored_one(name):
    frozen = ("--steps=1", "--set=policy.learn.learning_rate=0")
    succeed("train", "--data=logs/next-month.csv", "--init-from", name, "--out=new", *frozen)
    found = ding_ext.load_policy("new").predict(observations(name))
    assert found.tolist() == RUNS[name]["stored"][0]["result"]


@pytest.mark.parametrize(
    "name",
    [
        "iql",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("discrete_cql", "pictures", "frame_stack")),
    ],
)
def test_a_run_is_exported_for_torch(name):
    succeed("export", name, "policy.pt2", "--checkpoint", RUNS[name]["checkpoint"])
    found = torch.export.load("policy.pt2").module()(torch.tensor(observations(name), dtype=torch.float32))
    assert_same(found.detach(), RUNS[name]["stored"][0]["result"], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table"])
def test_a_run_on_a_table_is_exported_for_onnx(name):
    succeed("export", name, "policy.onnx")
    rows = pd.DataFrame(observations(name))
    inputs = {column: rows[column].to_numpy("f4") for column in ("age", "smoker", "fever")}
    inputs["ward"] = rows["ward"].to_numpy(object)
    inputs["action_mask"] = np.array([[dose in each for dose in RUNS[name]["actions"]] for each in rows["allowed"]])
    (found,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], inputs)
    assert found.tolist() == RUNS[name]["stored"][0]["result"]


def played_in(sweep):
    return json.loads(Path(sweep, "sweep.json").read_text())["played"]


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED["sweeps"])
def test_a_sweep_resumes(name):
    expected, stored = EXPECTED["sweeps"][name], played_in(name)
    assert not succeed("sweep", "--resume", "--out", name, "--json", *expected["flags"])["failed"]
    for run, weights in expected["weights"].items():
        assert_weights(Path(name, run), weights, 1e-3)

    # Which candidate is played next depends on the estimates, which may improve.
    played = played_in(name)
    assert sum(map(len, played.values())) == sum(map(len, expected["played"].values()))
    for candidate, returns in stored.items():
        assert played[candidate][: len(returns)] == returns
    for candidate, returns in expected["played"].items():
        shared = min(len(returns), len(played[candidate]))
        assert played[candidate][:shared] == pytest.approx(returns[:shared], rel=1e-3)
