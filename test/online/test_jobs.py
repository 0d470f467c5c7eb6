"""Learning online in jobs that are killed, with every step counted."""

import os
import random
import shutil
import signal
import time
from pathlib import Path

import jobs
import numpy as np
import pipelines
import pytest
import samples
import worlds

from ding_ext import load_dataset
from ding_ext.data.formats import journal


def start(*flags, out="run", steps=900):
    shutil.copy(worlds.__file__, ".")
    for name in ("log", "other"):
        np.savez(f"{name}.npz", **samples.steps(seed=len(name)))
    settings = dict(online_warm_up=20, checkpoint_every=40, online_sync_every=10, online_updates=0.5, eval_every=9999)
    flags += tuple(f"--set=offline.{name}={value}" for name, value in settings.items())
    small = "--policy=rebrac", "--set=policy.model.hidden_sizes=[16]", "--set=policy.learn.batch_size=16", "--steps=10"
    return jobs.ding_ext(
        "train", "--data=log.npz", *small, f"--online-steps={steps}", f"--out={out}", "--resume", *flags
    )


def steps_stored(out="run"):
    records = journal.records_in(Path(out, "online", journal.STEPS), [])
    return np.zeros(0) if records is None else records


def wait_for_steps(command, count, chance, out="run"):
    command.wait_until(lambda: len(steps_stored(out)) >= count)
    time.sleep(chance.random() / 20)


@pytest.mark.slow
def test_one_process_ends_on_the_same_bits_after_kills():
    flags, chance = ["--set=offline.online_env=worlds:Drift"], random.Random(0)
    for count in (100, 300):
        with start(*flags) as command:
            wait_for_steps(command, count, chance)
            command.process.send_signal(signal.SIGKILL)
            command.wait()
        assert len(steps_stored()) < 900
    for out in ("run", "undisturbed"):
        with start(*flags, out=out) as command:
            assert command.wait() == 0, command.output
    pipelines.assert_same_bits(pipelines.saved("run")["model"], pipelines.saved("undisturbed")["model"])
    assert steps_stored().tobytes() == steps_stored("undisturbed").tobytes()


def test_no_step_is_lost_or_counted_twice_when_a_learner_or_a_collector_is_killed():
    flags, chance, cut_short = ["--set=offline.online_env=worlds:rig", "--collectors=2"], random.Random(0), 0
    for victim, count in (("collector", 100), ("learner", 350)):
        with start(*flags, steps=1500) as command:
            wait_for_steps(command, len(steps_stored()) + count, chance)
            playing = {int(path.name.partition("-")[2]) for path in Path().glob("played-*")}
            nodes = sorted(each.pid for each in command.alive() if each.ppid() == command.process.pid)
            os.kill(next(pid for pid in nodes if (pid in playing) == (victim == "collector")), signal.SIGKILL)
            assert command.wait() and f"({victim}) died" in command.output, command.output
        cut_short += victim == "collector"
    with start(*flags, steps=1500) as command:
        assert command.wait() == 0, command.output
    records, stored = steps_stored(), load_dataset("run/online")[:]["reward"].numpy()
    assert len(records) == len(stored) == 1500 and pipelines.saved("run")["ding_ext"]["train_iter"] == 760
    assert np.isin(stored, np.concatenate(worlds.played())).all() and not list(Path("run/online").glob("unsent*"))
    # A collector that is killed between a step and the write of it takes that one step with it.
    assert all(np.isin(each[:-1], stored).all() for each in worlds.played())
    assert 0 <= sum(map(len, worlds.played())) - 1500 <= cut_short
    assert not (records["weights"] % 10).any() and len(set(records["weights"])) > 10
    assert pipelines.metrics("run", "online/env_steps")[-1]["online/env_steps"] == 1500


@pytest.mark.parametrize("roles", ["--learners=2", "--fetchers=1"])
@pytest.mark.slow
def test_a_mix_goes_online_with_other_roles(roles):
    flags = "--set=offline.online_env=worlds:Drift", "--data=other.npz", "--mix=1,1"
    for out, own in (("run", [roles]), ("resumed", [roles] * (roles == "--learners=2"))):
        for steps in (80,) if out == "run" else (50, 80):
            with start(*flags, *own, out=out, steps=steps) as command:
                assert command.wait() == 0, command.output
    pipelines.assert_same_bits(pipelines.saved("run")["model"], pipelines.saved("resumed")["model"])
    assert len(steps_stored()) == 80
