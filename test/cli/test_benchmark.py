"""`ding-ext sweep --benchmark`, and its report."""

import csv
import itertools
import json
import signal
from pathlib import Path

import gymnasium
import jobs
import numpy as np
import pandas as pd
import pipelines
import psutil
import pytest
from commands import refuse, succeed

from ding_ext import load_policy
from ding_ext.sweep.plan import Plan, Trial
from ding_ext.sweep.results import summary

CARTS = "import gymnasium\n\ndef short():\n    return gymnasium.make('CartPole-v1', max_episode_steps=40)\n"


def stored(returns, env="Pendulum-v1", horizon=200, folder="sweep"):
    """A benchmark whose runs logged these returns, by policy and then seed, every 10 updates. None has not finished."""
    trials = []
    for (number, policy), seed in itertools.product(enumerate(returns), range(max(map(len, returns.values())))):
        trials.append(Trial(name=f"run{number}-{seed}", policy=policy, settings={}, seed=seed))
        run = Path(folder, trials[-1].name)
        (run / "ckpt").mkdir(parents=True)
        if (played := returns[policy][seed]) is not None:
            (run / "ckpt/final.pth.tar").touch()
        records = [{"train_iter": 10 * n, "eval/episode_return": each} for n, each in enumerate(played or [99], 1)]
        (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, records)))
    Plan(folder=Path(folder), trials=trials, flags=[], env=env, horizon=horizon, benchmark=True).save()


def test_the_intervals_are_those_of_every_possible_resample():
    returns = np.array([1.0, 2, 4, 8, 16, 100])
    resamples = np.sort(list(itertools.product(returns, repeat=6)))
    found = summary(returns)
    assert (found["mean"], found["iqm"]) == (131 / 6, 7.5)
    for name, values in {"mean": resamples.mean(1), "iqm": resamples[:, 1:5].mean(1)}.items():
        for end, share in {"low": 0.025, "high": 0.975}.items():
            assert np.quantile(values, share - 0.006) <= found[f"{name}_{end}"] <= np.quantile(values, share + 0.006)


def test_the_tables_hold_final_returns_and_leave_out_runs_that_have_not_finished():
    stored({"bc": [[9, 1], [9, 2], [9, 3], [30]], "iql": [[0, 3234.3], None, None, None]}, "Hopper-v5", 1000)
    succeed("report", "sweep")
    results, curves, returns = (pd.read_csv(f"sweep/report-{name}.csv") for name in ("results", "curves", "returns"))
    assert results[["policy", "seeds", "mean", "iqm"]].values.tolist() == [
        ["iql", 1, 3234.3, 3234.3],
        ["bc", 4, 9, 2.5],
    ]
    assert results.score_mean[0] == pytest.approx(100) and results.mean_low.isna().tolist() == [True, False]
    assert curves[curves.policy == "bc"][["update", "mean", "iqm"]].values.tolist() == [[10, 14.25, 9]]
    assert len(returns) == 9 and returns.iloc[-1].tolist() == ["sweep", "bc", 3, 10, 30]
    assert "left out: run1-1, run1-2, run1-3" in Path("sweep/report.html").read_text()


def test_names_stay_text_and_no_file_of_the_users_is_replaced():
    names = ["=1+1", " @x", "-2", 'a;"+3', "<b>"]
    stored({name: [[-place]] for place, name in enumerate(names, 1)}, folder="+sweep")
    for _ in range(2):
        succeed("report", "+sweep", "--out=page.html")
    with open("page-results.csv", newline="") as file:
        rows = list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))[1:]
    assert [row[1] for row in rows] == ["'=1+1", "' @x", "'-2", "a;'\"+3", "<b>"]
    assert rows[0][:4] == ["'+sweep", "'=1+1", 1, -1] and "<b>" not in Path("page.html").read_text()
    Path("page-curves.csv").write_text("mine")
    assert "page-curves.csv exists" in refuse("report", "+sweep", "--out=page.html")
    assert Path("page-curves.csv").read_text() == "mine"
    assert "estimates nothing" in refuse("report", "+sweep", "--horizon=5")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--benchmark", "--env"),
        ("--benchmark --env=CartPole-v1 --discount=0.9", "undiscounted"),
        ("--benchmark --env=CartPole-v1 --set=offline.horizon=9", "undiscounted"),
        ("--benchmark --env=CartPole-v1 --episodes=2 --set=offline.eval_episodes=3", "already sets"),
        ("--policy=bc --grid=horizon=10,20", "one offline.horizon"),
    ],
)
def test_mistakes_are_refused_before_any_run(flags, message):
    succeed("collect", "CartPole-v1", "log.npz", "--episodes", 3)
    assert message in refuse("sweep", "--data=log.npz", *flags.split()) and not Path("runs").exists()


def return_of(policy, seed):
    env, steps, over = gymnasium.make("CartPole-v1", max_episode_steps=40), 0, False
    obs = env.reset(seed=seed)[0]
    while not over:
        obs, _, *ends, _ = env.step(policy.predict(obs[None])[0])
        steps, over = steps + 1, any(ends)
    return steps


@pytest.mark.slow
def test_every_run_plays_the_same_episodes_and_a_benchmark_outlives_its_worker():
    Path("short_carts.py").write_text(CARTS)
    succeed("collect", "CartPole-v1", "log.npz", "--episodes", 20)
    shared = ["--data=log.npz", "--policy=bc", "--steps=600", "--set=offline.eval_every=200"]
    flags = ["sweep", *shared, "--env=short_carts:short", "--benchmark", "--episodes=3", "--out=sweep", "--jobs=2"]
    with jobs.ding_ext(*flags, "--seeds=2") as command:
        command.wait_until(lambda: list(Path("sweep").glob("*/metrics.jsonl")))
        (worker,) = psutil.Process(command.process.pid).children()
        worker.send_signal(signal.SIGKILL)
        assert command.wait() == 1 and "give the same command again" in command.output
    found = succeed(*flags, "--seeds=3", "--json")
    policies = [load_policy(f"sweep/bc-seed{seed}") for seed in range(3)]
    finals = [np.mean([return_of(policy, seed) for seed in range(3)]) for policy in policies]
    assert found["results"][0]["mean"] == pytest.approx(np.mean(finals))
    returns = pd.read_csv("sweep/report-returns.csv")
    assert returns["update"].tolist() == [200, 400, 600] * 3
    assert returns["return"][2::3].tolist() == pytest.approx(finals)
    assert not [*Path("sweep").rglob(".models.npz"), *Path("sweep").rglob(".assessed.json")]
    succeed("train", *shared, "--seed=1", "--set=offline.held_out=0", "--out=alone")
    pipelines.assert_same_bits(*(pipelines.saved(run)["model"] for run in ("alone", "sweep/bc-seed1")))
    assert "Interquartile mean" in succeed("sweep", "--resume", "--out=sweep", "--import=short_carts")
    assert "begin a new one" in refuse("sweep", "--resume", "--out=sweep", "--import=short_carts", "--episodes=5")
