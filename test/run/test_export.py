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
    [("dt", "a.pt2", "history"), ("bc", "a.zip", ".onnx file"), ("bc", "run/run.json/a.pt2", "run.json")],
)
def test_what_cannot_be_exported_is_refused_with_the_reason(name, target, message):
    pipelines.train(name, 1, save=True, evaluate=False)
    assert message in refuse("export", "run", target) and not Path(target).exists()


def test_a_missing_extra_is_named():
    with mock.patch.dict(sys.modules, onnxscript=None):
        assert "ding-ext[onnx]" in refuse("export", "run", "a.onnx")
