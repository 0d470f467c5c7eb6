"""Every kind of policy is explained as `predict` acts, and valued as `q_values` values."""

import json

import numpy as np
import pipelines
import pytest
import samples

from ding_ext import OfflineDataset, load_policy
from ding_ext.explain.attribution import Attribution
from ding_ext.explain.cases import Cases
from ding_ext.explain.probe import Probe
from ding_ext.explain.values import Values


def several_labels():
    columns = samples.steps()
    return OfflineDataset.from_arrays(**{**columns, "action": (columns["action"] > 0) * 3})


@pytest.mark.parametrize(
    ("name", "settings", "log"),
    [
        ("iql", {}, samples.dataset),
        ("discrete_bc", {}, lambda: samples.dataset(discrete=True)),
        ("discrete_iql", {}, several_labels),
        ("discrete_dt", {}, lambda: samples.dataset(discrete=True)),
        ("fql", {}, samples.dataset),
        ("rebrac", {"offline.action_chunk": 2, "offline.frame_stack": 2}, samples.dataset),
        ("bc", {}, samples.spots),
    ],
)
def test_a_logged_row(name, settings, log):
    pipelines.train(name, 1, settings, data=(data := log()), save=True, evaluate=False)
    policy = load_policy("run")
    probe = Probe(policy.actor, data)
    start = data.episode_lengths[:1]
    rows, obs = probe.logged(start), data.stack_frames(settings.get("offline.frame_stack", 1))[start]["obs"]
    action = probe.actions(rows)[0]
    values, reasons, (cases,) = (
        Values(probe).of(rows[0], action),
        Attribution(probe).of(rows[0], action),
        Cases(probe).of(rows),
    )
    json.dumps([values, reasons, cases], allow_nan=False)

    expected = policy.predict(obs, **{"noise": np.zeros((1, 2))} if name == "fql" else {})
    np.testing.assert_allclose(probe.named(action[None]), expected[:, 0] if policy.chunk_steps else expected, atol=1e-6)
    for reason in reasons:
        total = reason["usual"] + sum(each["effect"] for each in reason["features"])
        assert total == pytest.approx(1 if reason["kind"] == "label" else reason["chosen"], abs=1e-4)
    nearest = cases["similar"][0]
    assert (nearest["episode"], nearest["step"]) == (1, 0) and nearest["return"] == pytest.approx(
        data.episode_returns[1]
    )
    assert bool(values) == (name in ("iql", "discrete_bc", "discrete_iql", "fql"))
    for each in values:
        if name == "discrete_bc":
            assert each["probability"] == pytest.approx(np.exp(policy.action_values(obs)[0, each["action"]]))
        else:
            assert each["value"] == pytest.approx(policy.q_values(obs, [each["action"]])[0], abs=1e-5)
    assert sum(each["chosen"] for each in values) == bool(values)
