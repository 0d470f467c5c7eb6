"""`ding-ext train` and `fit` with no policy named, and the rule by which they and sweeps choose."""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import clinic
import jobs
import numpy as np
import pandas as pd
import pipelines
import pytest
import samples
from commands import refuse, succeed

from ding_ext import fit, load_policy
from ding_ext.algorithms.grids import options_for
from ding_ext.estimates.objective import Objective
from ding_ext.estimates.results import Estimate, Improvement
from ding_ext.run.assessment import Assessment, Assessor
from ding_ext.settings import Settings
from ding_ext.sweep.candidates import chosen_first
from ding_ext.sweep.halving import promote, trials_for
from ding_ext.sweep.plan import Plan, Trial

LOGGED = 100.0


def assessed(name, gain, margin, trusted=True, at_risk=None):
    doubts = [] if trusted else ["It leaves the logged range."]
    policy = Estimate(warnings=doubts).with_margins(LOGGED + gain, margin, margin)
    result = Improvement(objective=Objective(10, 1.0), episodes=50, logged=LOGGED, policy=policy, warnings=doubts)
    result = replace(result.with_margins(gain, margin, margin), at_risk=at_risk)
    return Assessment(Path(name), ["final"], {}, 1, {}, {}, Estimate(), result, False, "log", 5)


class Paired(Assessor):
    """Its paired comparisons have the challenger's own margins."""

    def assess(self, run, module, data, checkpoint):
        own, other = (self.overrides[name] for name in (run.name, self.against.partition(":")[0]))
        value, *margins = own.result.margins
        return [replace(own, result=own.result.with_margins(value - other.result.value, *margins))]


def assessor_of(candidates):
    return Paired(SimpleNamespace(of=lambda *_: None), {each.run.name: each for each in candidates}, False)


@pytest.mark.parametrize(
    ("clone", "others", "winner"),
    [
        ((0, 2), {"proven": (20, 10), "small": (3, 2)}, "proven"),
        ((0, 2), {"doubtful": (500, 10, False)}, "bc"),
        ((-50, 2, False), {"doubtful": (500, 10, False)}, "bc"),
        ((0, 2), {"doubtful": (500, 10, False), "small": (3, 2)}, "small"),
        ((0, 2), {"seldom beyond": (50, 10, False, 20), "small": (10, 2)}, "seldom beyond"),
        ((0, 2), {"often beyond": (50, 10, False, 45), "small": (10, 2)}, "small"),
        ((0, 2), {"probable": (4, 6)}, "probable"),
        ((0, 2), {"noise": (1, 6)}, "bc"),
        ((0, 2), {"gamble": (40, 70)}, "bc"),
        ((0, 2), {"wide": (30, 35), "narrow": (25, 5)}, "narrow"),
        ((-60, 5), {"level with the log": (-2, 10)}, "level with the log"),
        ((40, 5), {"above the log": (20, 5)}, "bc"),
    ],
)
def test_the_clone_wins_unless_another_is_credibly_better(clone, others, winner):
    names = {name.replace(" ", "_"): found for name, found in {**others, "bc": clone}.items()}
    candidates = [assessed(name, *found) for name, found in names.items()]
    plan = Plan(trials=[Trial(name=name, policy=name, settings={}, seed=0) for name in names], flags=[])
    order, _ = chosen_first(plan, candidates, assessor_of(candidates))
    assert order[0].run.name == winner.replace(" ", "_") and len(order) == len(candidates)


@pytest.mark.parametrize(("rival", "goes_on"), [((-38, 20), 0), ((10, 20), 1), ((90, 20, False), 0), (None, 0)])
def test_a_slow_starter_goes_on_unless_its_rival_is_credibly_better(rival, goes_on):
    options = [each for each in options_for("continuous", True, False, False) if each.races]
    plan = Plan(trials=trials_for(options, Settings(), 0, 100_000), flags=[], chooses=True)
    assert [(each.steps, each.full_steps) for each in plan.trials] == [(7500, 30_000)] * 2
    looks = [
        assessed(trial.name, *found) for trial, found in zip(plan.trials, [(-40, 20), rival], strict=True) if found
    ]
    scored, failed = {each.run.name: [each] for each in looks}, [] if rival else [plan.trials[1].name]
    assert not promote(plan, dict(list(scored.items())[:1]), [], assessor_of(looks)) and plan.trials[0].steps == 7500
    promote(plan, scored, failed, assessor_of(looks))
    assert [each.steps for each in Plan.at(Path()).trials] == [[30_000, 7500], [7500, 30_000]][goes_on]


@pytest.mark.parametrize(("steps", "rows"), [(None, 3000), (None, 20_000), (50, 10**6), (90_000, 10**6)])
def test_the_longest_candidate_goes_by_the_log_or_by_steps(steps, rows):
    settings = Settings(steps=steps) if steps else Settings()
    trials = trials_for(options_for("continuous", True, False, False), settings, 0, rows)
    assert max(each.full_steps or each.steps for each in trials) == (steps or max(rows, 10_000))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set=policy.learn.batch_size=8", "policy.learn.batch_size needs a named policy"),
        ("--set=offline.best_by=td_error", "offline.best_by needs a named policy"),
        ("--env=Pendulum-v1 --online-steps=5", "offline.online_steps needs a named policy"),
        ("--learners=2", "Name one"),
        ("--set=offline.held_out=0", "held-out episodes"),
        ("--env=CartPole-v1", "does not match the data"),
    ],
)
def test_mistakes_are_refused_before_any_run(flags, message):
    log = samples.write_d4rl("log.h5", samples.steps())
    assert message in refuse("train", "--data", log, *flags.split(), after_warnings=True) and not Path("runs").exists()


@pytest.mark.slow
def test_the_choice_is_an_ordinary_run_and_the_same_after_a_kill_on_one_core(monkeypatch):
    clinic.log().to_csv("log.csv", index=False)
    flags = ["train", "--data=log.csv", "--column=obs=day,health", "--column=episode=patient", "--steps=600"]
    said = succeed(*flags, "--out=run")
    assert clinic.earned("run") > 20 and "goes no further" in said
    plan = json.loads(Path("run/candidates/sweep.json").read_text())
    assert sorted(each["steps"] for each in plan["trials"] if each["policy"] == "discrete_iql") == [150, 600]

    found = succeed("evaluate", "run", "--json")["improvement"]
    name, _, update = plan["chosen"].partition(":")
    checkpoint = "final" if plan["trained"][name] == int(update) else f"iteration_{update}"
    alone = succeed("evaluate", f"run/candidates/{name}", f"--checkpoint={checkpoint}", "--json")["improvement"]
    assert found["verdict"] == "better" and found["value"] == alone["value"] and found["low"] < alone["low"]
    succeed("report", "run")
    for text in (said, Path("run/report.html").read_text()):
        assert f"having chosen the best of {found['candidates']}." in text
    succeed("export", "run", "policy.pt2")
    succeed("train", "--data=log.csv", "--init-from=run", "--steps=1", "--out=next")
    assert "already holds a run" in refuse(*flags, "--out=run")

    with jobs.ding_ext(*flags, "--out=killed") as command:
        command.wait_until(lambda: list(Path("killed").glob("candidates/*/ckpt/iteration_300*")))
        command.process.send_signal(signal.SIGKILL)
        command.wait()
    assert "other flags" in refuse(*flags, "--out=killed", "--seed=1")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert "1 at a time" in succeed("train", "--resume", "--out=killed")
    pipelines.assert_same_bits(*(pipelines.saved(run)["model"] for run in ("run", "killed")))
    succeed("train", "--resume", "--out=killed", f"--steps={int(update) + 2}")
    assert pipelines.saved("killed")["ding_ext"]["train_iter"] == int(update) + 2


@pytest.mark.slow
def test_fit_chooses_for_a_frame_and_keeps_no_copy_of_it():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.normal(size=3000), "arm": random.choice(["up", "down"], 3000)})
    table["gain"] = table.x * np.where(table.arm == "up", 1, -1) + random.normal(size=3000)
    settings = dict(columns={"obs": ["x"], "action": "arm", "reward": "gain"}, bandit=True, out="run")
    policy = fit(table, steps=500, **settings)
    rows = pd.DataFrame({"x": [-1.5, 1.5]})
    assert list(policy.predict(rows)) == list(load_policy("run").predict(rows)) == ["down", "up"]
    assert len(policy.history) and not list(Path("run").rglob("*.npy"))
    table.to_csv("log.csv", index=False)
    assert succeed("evaluate", "run", "--data=log.csv", "--json")["improvement"]["candidates"] > 1
    assert list(fit(table, resume=True, **settings).predict(rows)) == ["down", "up"]


@pytest.mark.slow
def test_on_a_stream_the_episodes_that_are_played_decide():
    for seed in range(3):
        succeed("collect", "Pendulum-v1", f"part{seed}.npz", "--episodes=2", f"--seed={seed}")
    quick = [f"--set=offline.{each}" for each in ("model_steps=2", "horizon=5", "eval_episodes=1")]
    said = succeed("train", "--data=part*.npz", "--stream", "--steps=5", "--env=Pendulum-v1", "--out=run", *quick)
    plan = json.loads(Path("run/candidates/sweep.json").read_text())
    assert "most in the environment" in said and "failed" not in said and sum(map(len, plan["played"].values())) == 4
    earned = sum(step["reward"] for _, step in load_policy("run").actor.play("Pendulum-v1", [0]))
    assert plan["played"][plan["chosen"]][0] == pytest.approx(earned)
