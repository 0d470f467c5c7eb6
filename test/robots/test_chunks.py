"""Chunks of actions, and policies that draw them from noise."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pipelines
import pytest
import samples
import torch
from commands import refuse, succeed
from worlds import Drift

from ding_ext import (
    OfflineCheckpointer,
    OfflineDataset,
    OfflineMemoryDataFetcher,
    OfflineTrainer,
    OnlineCollector,
    load_dataset,
    load_policy,
    make_policy,
)


def test_a_chunk_stays_in_its_episode_and_has_the_matching_target():
    columns, seen = samples.steps((9, 4, 1, 12, 7, 2, 3, 5)), []
    settings = {**pipelines.UNSCALED, "offline.action_chunk": 3, "policy.learn.discount_factor": 0.5}
    data = OfflineDataset.from_arrays(**columns)
    pipelines.train("rebrac", 6, settings, data=data, then=lambda ctx: seen.append(ctx.train_data.json()))
    ends = np.flatnonzero(columns["terminated"] | columns["truncated"])
    for batch in seen:
        for place, row in enumerate(batch["row"].tolist()):
            rows = np.arange(row, min(row + 2, ends[ends >= row][0]) + 1)
            padded = np.pad(rows, (0, 3 - len(rows)), "edge")
            np.testing.assert_array_equal(batch["action"][place].flatten(), columns["action"][padded].flatten())
            np.testing.assert_array_equal(batch["next_obs"][place], columns["next_obs"][rows[-1]])
            assert batch["reward"][place].sum() == pytest.approx(
                columns["reward"][rows] @ 0.5 ** (rows - row), abs=1e-6
            )
            assert batch["value_gamma"][place] == 0.5 ** len(rows)
            assert batch["done"][place] == columns["terminated"][rows[-1]]


def test_play_runs_a_set_number_of_each_chunks_actions():
    pipelines.train("bc", 3, {"offline.action_chunk": 4, "offline.chunk_steps": 3}, save=True)
    agent = load_policy("run")
    steps = [step for _, step in agent.actor.play("worlds:Drift", [3])]
    assert agent.chunk_steps == 3 and len(steps) > 3
    for time, step in enumerate(steps):
        chunk = agent.predict(steps[time - time % 3]["obs"][None])
        assert chunk.shape == (1, 4, 2)
        np.testing.assert_allclose(step["action"], chunk[0, time % 3].clip(-1, 1), atol=1e-6)


def round_an_obstacle():
    """From the origin to (1, 0), above or below a disc between them. The first sideways move decides."""
    random, rows = np.random.default_rng(0), []
    for episode in range(200):
        path = np.column_stack([np.linspace(0, 1, 9), (-1) ** episode * 0.4 * np.sin(np.linspace(0, np.pi, 9))])
        path += random.normal(0, 0.005, path.shape)
        rows += [(path[step], path[step + 1] - path[step], path[step + 1], step == 7) for step in range(8)]
    obs, action, following, last = map(np.array, zip(*rows, strict=True))
    return OfflineDataset.from_arrays(obs=obs, action=action, reward=last, next_obs=following, terminated=last)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "settings"), [("bc", {}), ("flow_bc", {}), ("fql", {"alpha": 10, "learning_rate": 0.005})]
)
def test_flows_take_both_ways_round_an_obstacle_and_regression_takes_neither(name, settings):
    data, small = round_an_obstacle(), {"bc": {}, "flow_bc": {"width": 64}, "fql": {"hidden_sizes": [64, 64]}}[name]
    cfg, policy = make_policy(name, data, exp_name="run", action_chunk=4, batch_size=128, **small, **settings)
    stages = OfflineMemoryDataFetcher, OfflineTrainer, OfflineCheckpointer
    pipelines.run(1200, lambda: [each(cfg, policy if index else data) for index, each in enumerate(stages)])
    halfway = load_policy("run").predict(np.zeros((200, 2))).sum(1)
    above, below = (halfway[:, 1] > 0.25).mean(), (halfway[:, 1] < -0.25).mean()
    assert halfway[:, 0].mean() == pytest.approx(0.5, abs=0.05)
    assert (above == below == 0) if name == "bc" else (min(above, below) > 0.25 and above + below > 0.6), (
        above,
        below,
    )


@pytest.mark.slow
def test_an_exported_chunked_flow_gives_the_same_actions_without_us():
    pipelines.train("flow_bc", 3, {"offline.action_chunk": 4, "policy.learn.flow_steps": 2}, save=True)
    random = np.random.default_rng(0)
    obs, noise = random.normal(size=(5, 3)).astype("f4"), random.normal(size=(5, 8)).astype("f4")
    expected = load_policy("run").predict(obs, noise=noise)
    succeed("export", "run", "policy.onnx"), succeed("export", "run", "policy.pt2")
    (found,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": obs, "noise": noise})
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.savez("inputs.npz", obs=obs, noise=noise)
    script = (
        "import sys, numpy, torch; sys.modules.update(ding=None, ding_ext=None);"
        "given = map(torch.tensor, numpy.load('inputs.npz').values());"
        "print(torch.export.load('policy.pt2').module()(*given).tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-5)


def test_chunked_fql_goes_online_and_resumes_within_a_chunk():
    def train(folder, then=None, **more):
        offline = dict(action_chunk=3, online_after=2, online_steps=30, online_warm_up=5, checkpoint_every=10, **more)
        settings = {"exp_name": folder, **{f"offline.{name}": value for name, value in offline.items()}}
        cfg, policy, training, _ = pipelines.set_up("fql", settings)

        def middleware():
            yield from (OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy))
            yield from (OnlineCollector(cfg, policy, Drift()), OfflineCheckpointer(cfg, policy), *filter(None, [then]))

        pipelines.run(1000, middleware)
        return pipelines.weights(policy)

    with pytest.raises(ZeroDivisionError):
        train("crashed", pipelines.crash_at(16))
    pipelines.assert_same_bits(train("run"), train("crashed", resume=True))
    assert load_dataset("run/online")[:]["action"].shape == (30, 2)


def test_demonstrations_are_scored_by_their_match_and_get_no_verdict():
    columns = samples.steps()
    np.savez("log.npz", **{name: columns[name] for name in ("obs", "action", "next_obs", "terminated", "truncated")})
    flags = "--data=log.npz", "--policy=flow_bc", "--set=offline.action_chunk=2", "--steps=3", "--out=run"
    assert "energy score" in succeed("train", *flags)
    assert "cannot be judged" in succeed("evaluate", "run")
    succeed("report", "run")
    assert "cannot be judged" in Path("run/report.html").read_text()


def test_the_energy_score_is_the_distance_to_the_log_less_half_that_between_draws():
    _, ctx = pipelines.train("flow_bc", 2, data=(data := samples.dataset(lengths=(400,) * 8)), save=True)
    rows, agent = data.split(0.25)[1][:], load_policy("run")
    first, second = (torch.tensor(agent.predict(rows["obs"])) for _ in range(2))
    expected = ((first - rows["action"]).norm(dim=1).mean() - (first - second).norm(dim=1).mean() / 2) / 2**0.5
    assert ctx.eval_output["energy_score"] == pytest.approx(float(expected), rel=0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--policy=bc --set=offline.chunk_steps=2", "needs an offline.action_chunk"),
        ("--policy=iql --set=offline.action_chunk=2 --set=policy.nstep=2", "Leave policy.nstep at 1"),
        ("--policy=dt --set=offline.action_chunk=2", "reads single rows"),
        ("--policy=iql --set=policy.model.shift=2", "are for pictures"),
    ],
)
def test_mistakes_are_named(flags, message):
    samples.write_d4rl("log.hdf5", samples.steps())
    assert message in refuse("train", "--data=log.hdf5", "--steps=1", *flags.split(), after_warnings=True)


@pytest.mark.parametrize(
    ("action", "choices"),
    [
        (np.random.default_rng(0).integers(512, size=(12_000, 2)), 0),
        (np.arange(12_000)[:, None], 0),
        (np.arange(12_000)[:, None] % 3, 3),
        (np.eye(4)[np.arange(12_000) % 4], 4),
    ],
    ids=["pixels", "counts", "levels", "one-hot"],
)
def test_floats_that_are_whole_are_amounts_unless_they_are_few_or_one_hot(action, choices):
    ends, obs = np.isin(np.arange(12_000), [4000, 11_999]), np.arange(12_000.0)[:, None]
    log = OfflineDataset.from_arrays(obs=obs, action=action.astype(np.float32), reward=obs[:, 0], terminated=ends)
    policy = make_policy("bc", log)[0].policy
    assert (policy.continuous, policy.model.action_shape) == (not choices, choices or action.shape[1])
