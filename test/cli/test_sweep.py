"""`ding-ext sweep`, and the bandit that spends its episodes."""

import json
import signal
from pathlib import Path

import jobs
import numpy as np
import pipelines
import pytest
from commands import refuse, succeed

from ding_ext import load_policy
from ding_ext.estimates.results import Estimate
from ding_ext.sweep.candidates import beliefs, next_to_play

FACTORY = "import gymnasium\n\ndef short():\n    return gymnasium.make('CartPole-v1', max_episode_steps=40)\n"


@pytest.mark.slow
def test_a_sweep_outlives_a_kill_and_a_failed_run_and_spends_its_episodes():
    Path("carts.py").write_text(FACTORY)
    succeed("collect", "carts:short", "log.npz", "--episodes", 40)
    settings = dict(fqe_steps=50, model_steps=20, checkpoint_every=100)
    shared = ["--data=log.npz", "--policy=bc", "--steps=1500", *(f"--set=offline.{k}={v}" for k, v in settings.items())]
    flags = ["sweep", *shared, "--grid=learning_rate=0.001,0.01,-1", "--out=sweep", "--jobs=2"]
    flags += ["--env=carts:short", "--episodes=7", "--discount=1"]
    with jobs.ding_ext(*flags) as command:
        command.wait_until(lambda: list(Path("sweep").glob("*/ckpt/iteration_*")))
        assert "Another sweep" in refuse(*flags)
        command.process.send_signal(signal.SIGKILL)
        command.wait()  # none of its runs is left
    found = succeed("sweep", "--resume", "--out=sweep", "--import=carts", "--jobs=2", "--json")
    assert list(found["failed"]) == ["bc-learning_rate=-1-seed0"] and "learning_rate" in str(*found["failed"].values())
    assert len(found["ranking"]) == 2 and sum(len(each["played"]) for each in found["ranking"]) == 7
    chosen = found["chosen"]
    actor = load_policy(chosen["run"]).actor
    episodes = [list(actor.play("carts:short", [seed])) for seed in range(len(chosen["played"]))]
    assert chosen["played"] == [sum(step["reward"] for _, step in episode) for episode in episodes]
    succeed("train", *shared, "--set=policy.learn.learning_rate=0.01", "--out=alone")
    runs = "alone", "sweep/bc-learning_rate=0.01-seed0"
    pipelines.assert_same_bits(*(pipelines.saved(run)["model"] for run in runs))
    assert "Ranking" in Path("sweep/report.html").read_text() and not list(Path("sweep").glob("*/.models.npz"))
    assert "other flags" in refuse(*flags, "--steps=5")
    plan = json.loads(Path("sweep/sweep.json").read_text())
    Path("sweep/sweep.json").write_text(json.dumps({**plan, "version": 99}))
    assert "sweep format 99" in refuse("report", "sweep")


@pytest.mark.slow
def test_a_horizon_among_the_settings_counts_and_the_runs_share_one_import(monkeypatch, capfd):
    succeed("collect", "Pendulum-v1", "log.npz", "--episodes", 10)
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    settings = [f"--set=offline.{each}" for each in ("horizon=20", "discount=1", "fqe_steps=2", "model_steps=2")]
    flags = "--data=log.npz", "--policy=bc", "--steps=1", "--seeds=2", "--env=Pendulum-v1", "--episodes=2"
    chosen = succeed("sweep", *flags, *settings, "--out=sweep", "--json")["chosen"]
    rewards = [step["reward"] for _, step in load_policy(chosen["run"]).actor.play("Pendulum-v1", [0])]
    assert chosen["horizon"] == 20 and chosen["played"][0] == pytest.approx(sum(rewards[:20]))
    outputs = [capfd.readouterr().err, *(path.read_text() for path in Path("sweep").glob("*/output.txt"))]
    assert [" ding.policy.cql\n" in each for each in outputs] == [True, False, False]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid=expectile", "KEY=A,B"),
        ("--policy=bc --grid=expectile=1,2", "expectile is no setting of bc"),
        ("--policy=nothing", "nothing"),
        ("--episodes=5", "--env"),
        ("--env=os:nothing", "no function nothing"),
        ("--env=os:getcwd", "not a Gymnasium environment"),
        ("--seeds=999", "over 1,000 runs"),
        ("--out=.", "holds no sweep"),
    ],
)
def test_mistakes_are_refused_before_any_run(flags, message):
    succeed("collect", "CartPole-v1", "log.npz", "--episodes", 3)
    assert message in refuse("sweep", "--data=log.npz", *flags.split()) and not Path("runs").exists()


@pytest.mark.parametrize("priors", ["near", "reversed", "none"])
@pytest.mark.slow
def test_the_bandit_finds_the_best_more_often_than_equal_shares_do(priors):
    random, means, wins, evenly = np.random.default_rng(0), np.array([0, 1, 2, 3, 4, 5, 6, 7, 9, 10.0]), 0, 0
    for _ in range(150):
        guesses = {"near": means + random.normal(0, 1, 10), "reversed": -means, "none": [None] * 10}[priors]
        known = [Estimate(warnings=["?"]) if each is None else Estimate(each, each - 2, each + 2) for each in guesses]
        played = [[] for _ in means]
        for _ in range(50):
            played[index := next_to_play(known, played)].append(random.normal(means[index], 2))
        wins += np.subtract(*beliefs(known, played)).argmax() == 9
        evenly += random.normal(means, 2, (5, 10)).mean(0).argmax() == 9
    assert wins > evenly
