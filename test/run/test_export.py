import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pipelines
import pytest
import samples
import torch
from commands import refuse, succeed

from ding_ext import OfflineDataset, load_policy

#: It runs each file on its observations, in a process that cannot import DI-engine or us.
ALONE = """
import sys
sys.modules.update(ding=None, ding_ext=None, treetensor=None)
import onnxruntime, torch
from torch.utils._pytree import tree_leaves
found = {}
for path, batches in torch.load("observations.pt").items():
    if path.endswith(".pt2"):
        found[path] = [*map(torch.export.load(path).module(), batches)]
    else:
        session = onnxruntime.InferenceSession(path)
        feeds = ({i.name: leaf.numpy() for i, leaf in zip(session.get_inputs(), tree_leaves(obs))} for obs in batches)
        found[path] = [torch.tensor(session.run(["action"], feed)[0]) for feed in feeds]
torch.save(found, "actions.pt")
"""


def logs():
    one = samples.steps(action_size=1)
    yield from ((name, samples.dataset(discrete="discrete" in name)) for name in ("discrete_bc", "discrete_cql"))
    yield from (
        (name, {**samples.steps(), "action": 3 * samples.steps()["action"] + 1}) for name in ("cql", "edac", "bcq")
    )
    yield "td3_bc", {**one, "action": 2 * one["action"]}
    yield (
        "iql",
        {**one, **{key: {"arm": one[key], "pair": (one[key][:, 0], 9 * one[key])} for key in ("obs", "next_obs")}},
    )
    yield "bc", one


@pytest.mark.slow
def test_exported_policies_act_as_load_policy_does_without_us():
    observations, expected = {}, {}
    for name, data in logs():
        data = OfflineDataset.from_arrays(**data) if isinstance(data, dict) else data
        pipelines.train(name, 3, {"exp_name": name}, data=data, save=True, evaluate=False)
        for path in (f"{name}.pt2", f"{name}.onnx"):
            assert "batch" in succeed("export", name, path)
            observations[path] = [data[:size]["obs"] for size in (1, 2, 70)]
            expected[path] = [torch.tensor(load_policy(name).predict(obs)) for obs in observations[path]]
    torch.save(observations, "observations.pt")
    subprocess.run([sys.executable, "-c", ALONE], check=True)
    found = torch.load("actions.pt")
    # BCQ takes the best of 100 candidates, so another runtime's rounding may break a near tie the other way.
    ours, theirs = (torch.cat(each.pop("bcq.onnx")) for each in (expected, found))
    assert ((ours - theirs).abs().amax(1) > 1e-4).sum() <= 2
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert np.ptp(expected["cql.onnx"][2].numpy()) > 0.01


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [("bc", "a.zip", ".onnx file"), ("bc", "run/run.json/a.pt2", "run.json")],
)
def test_what_cannot_be_exported_is_refused_with_the_reason(name, target, message):
    pipelines.train(name, 1, save=True, evaluate=False)
    assert message in refuse("export", "run", target) and not Path(target).exists()


def test_a_missing_extra_is_named():
    with mock.patch.dict(sys.modules, onnxscript=None):
        assert "ding-ext[onnx]" in refuse("export", "run", "a.onnx")


@pytest.mark.parametrize(("name", "target"), [("dt", "a.pt2"), ("discrete_dt", "a.onnx")])
def test_an_exported_decision_transformer_follows_its_description_through_an_episode(name, target):
    import onnxruntime

    columns = samples.steps(discrete=name != "dt")
    data = OfflineDataset.from_arrays(**{**columns, "action": columns["action"] * (3 if name == "dt" else 1)})
    pipelines.train(name, 30, data=data, save=True, evaluate=False)
    assert "return_to_go" in succeed("export", "run", target)
    if name == "dt":
        module = torch.export.load(target, extra_files=(files := {"ding_ext.json": ""})).module()
        described, run = json.loads(files["ding_ext.json"]), lambda feed: module(*map(torch.tensor, feed.values()))
    else:
        session = onnxruntime.InferenceSession(target)
        described = json.loads(session.get_modelmeta().custom_metadata_map["ding_ext"])
        run = lambda feed: session.run(None, feed)[0]  # noqa: E731
    policy, history, random = load_policy("run"), described["history"], np.random.default_rng(0)
    steps = {each["name"]: np.zeros((40, 9, *each["shape"][1:]), each["type"]) for each in described["inputs"][:-1]}
    to_go, reward = np.full(40, history["target_return"]), None
    for step in range(9):  # past the window of 4
        steps["obs"][:, step], steps["timestep"][:, step] = random.normal(1, 2, (40, 3)), step
        steps["return_to_go"][:, step], first = to_go, max(step - 3, 0)
        feed = {key: values[:, first : first + 4].copy() for key, values in steps.items()}
        steps["past_action"][:, step] = run({**feed, "length": np.full(40, step - first + 1)})
        expected = policy.predict(steps["obs"][:, step], reward=reward)
        np.testing.assert_allclose(steps["past_action"][:, step], expected, atol=1e-4)
        reward = random.normal(size=40)
        to_go = to_go - (reward * history["reward_scale"] + history["reward_shift"])
    assert np.ptp(steps["past_action"]) > 0.1
