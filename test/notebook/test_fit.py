"""`fit`, and the notebook that shows it."""

import asyncio
import os
import pickle
import random
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium
import matplotlib
import numpy as np
import pandas as pd
import pipelines
import pytest
import samples
import torch
from commands import succeed
from ding.framework import task
from pipelines import assert_same_bits
from worlds import Drift

from ding_ext import OfflineError, fit, load_policy
from dizoo_examples import fares

SMALL = dict(steps=6, batch_size=8, log_every=2, eval_every=3)
OBS = samples.steps()["obs"]


@pytest.fixture(autouse=True)
def nothing_is_left_behind(tmp_path_factory, monkeypatch):
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield
    assert not list(scratch.glob("ding_ext*"))


def noisy(**settings):
    """The actions of a policy whose updates draw noise."""
    return fit(samples.dataset(), "rebrac", **{**SMALL, "hidden_sizes": [16], **settings}).predict(OBS)


def users_state():
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    handlers = [signal.getsignal(number) for number in signal.Signals]
    return pickle.dumps(generators), handlers, torch.get_num_threads(), repr(dict.items(matplotlib.rcParams))


def test_it_gives_the_commands_weights_and_metrics():
    log = samples.write_d4rl("log.h5", samples.steps())
    flags = ["--set=policy.learn.batch_size=8", "--set=offline.log_every=2", "--set=offline.eval_every=3"]
    succeed("train", "--data", log, "--policy=rebrac", "--steps=6", "--seed=3", "--out=command", *flags)
    policy = fit(Path(log), "rebrac", seed=3, out=Path("kept"), **SMALL)
    assert_same_bits(pipelines.saved("kept")["model"], pipelines.saved("command")["model"])
    assert_same_bits(policy.predict(OBS), load_policy("command").predict(OBS))
    history = policy.history.set_index("train_iter")
    assert history.index.tolist() == [2, 3, 4, 6]
    for record in pipelines.metrics("command"):
        assert history.loc[record.pop("train_iter"), list(record)].to_dict() == record
    again = pickle.loads(pickle.dumps(policy))
    assert again.history.equals(policy.history) and (again.predict(OBS) == policy.predict(OBS)).all()


def test_the_seed_alone_fixes_the_result_and_nothing_of_the_users_changes():
    first = noisy()
    random.random(), np.random.random(), torch.rand(1)
    before = users_state()
    assert_same_bits(noisy(), first)
    assert (noisy(seed=1) != first).any()
    fit(samples.dataset(), "bc", env=Drift, eval_episodes=2, **SMALL).plot().savefig("plot.png")
    assert users_state() == before
    assert [path.name for path in Path().iterdir() if not path.name.startswith("played")] == ["plot.png"]


@pytest.mark.slow
def test_with_no_policy_a_log_with_no_rewards_is_cloned_and_no_folder_is_left():
    table = pd.DataFrame({"x": np.linspace(-1, 1, 200)})
    table["move"] = np.where(table.x > 0, "right", "left")
    policy = fit(table, columns={"obs": ["x"], "action": "move"}, bandit=True, steps=200, cuda=False)
    assert list(policy.predict(table.iloc[[0, -1]])) == ["left", "right"] and not list(Path().iterdir())


def test_the_plot_draws_the_history():
    policy = fit(samples.dataset(), "bc", **SMALL)
    (axes,) = policy.plot("total_loss").axes
    for line, column in zip(axes.lines, ("train/total_loss", "eval/total_loss"), strict=True):
        np.testing.assert_array_equal(line.get_xydata(), policy.history[["train_iter", column]].dropna())
    with pytest.raises(OfflineError, match="Did you mean total_loss"):
        policy.plot("total_los")


class Disturbing(Drift):
    def __init__(self, disturb):
        super().__init__()
        self.disturb = disturb

    def reset(self, **options):
        self.disturb()
        return super().reset(**options)


@pytest.mark.parametrize("out", [None, "run"])
def test_after_ctrl_c_it_can_be_called_again_or_resumed(out, capsys):
    expected, before = noisy(), users_state()
    with pytest.raises(KeyboardInterrupt):
        noisy(env=lambda: Disturbing(lambda: signal.raise_signal(signal.SIGINT)), eval_episodes=1, out=out)
    assert users_state() == before
    assert re.search(r"Stopped after update 3\.( It is saved)?", capsys.readouterr().out)[1] == (out and " It is saved")
    assert_same_bits(noisy(out=out, resume=bool(out)), expected)


def test_after_an_error_and_inside_an_event_loop():
    async def cell():
        with pytest.raises(ZeroDivisionError):
            noisy(env=lambda: Disturbing(lambda: 1 / 0))
        return noisy()

    assert_same_bits(asyncio.run(cell()), noisy())


def test_it_leaves_the_users_own_task_running():
    inner = []

    def fit_meanwhile(ctx):
        if ctx.train_iter == 2:
            inner.append(noisy())
            assert task.ctx is ctx

    disturbed, ctx = pipelines.train("rebrac", 4, then=fit_meanwhile, save=True)
    assert ctx.train_iter == pipelines.saved("run")["ding_ext"]["train_iter"] == 4
    assert_same_bits(pipelines.weights(disturbed), pipelines.weights(pipelines.train("rebrac", 4)[0]))
    assert_same_bits(inner, [noisy()])


def test_it_goes_online_in_an_environment_from_a_function():
    settings = dict(online_steps=10, online_warm_up=4, eval_episodes=1, hidden_sizes=[16])
    history = fit(samples.dataset(), "rebrac", env=Drift, **SMALL, **settings).history
    assert history.iloc[-1][["train_iter", "online/env_steps"]].tolist() == [16, 10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": np.zeros(3)}, "not this ndarray"),
        ({"policy": "rebrak"}, "Did you mean rebrac"),
        ({"policy": object()}, "an algorithm's name"),
        ({"policy": None}, "batch_size needs a named policy"),
        ({"expectil": 0.9}, "Did you mean expectile"),
        ({"bandit": True}, "Pass it to load_dataset"),
        ({"stream": True}, "Give the paths"),
        ({"steps": 0}, "steps must be"),
        ({"resume": True}, "out=FOLDER"),
        ({"exp_name": "run"}, "by out="),
        ({"env": gymnasium.make("Pendulum-v1")}, "lambda: gymnasium.make"),
        ({"env": "CartPole-v1"}, "does not match the data"),
    ],
)
def test_mistakes_are_refused(arguments, message):
    with pytest.raises(OfflineError, match=message):
        fit(**{"data": samples.dataset(), "policy": "iql", **SMALL, **arguments})
    assert not list(Path().iterdir())


FIRST_CALL = """
import random, numpy, torch, ding_ext

def draws():
    return random.random(), numpy.random.random(), torch.rand(1).item()

def seed():
    random.seed(5), numpy.random.seed(5), torch.manual_seed(5)

seed()
expected = draws()
seed()
ding_ext.fit("log.h5", "iql", steps=2).plot()
assert draws() == expected
"""


@pytest.mark.slow
def test_the_first_call_imports_di_engine_quietly_and_leaves_the_generators_alone():
    samples.write_d4rl("log.h5", samples.steps())
    done = subprocess.run([sys.executable, "-c", FIRST_CALL], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_the_notebook_runs(monkeypatch):
    import nbclient
    import nbformat
    from traitlets.config import Config

    notebook = nbformat.read(Path(fares.__file__).with_suffix(".ipynb"), as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    monkeypatch.setenv("STEPS", "1000")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(fares.__file__).parents[1]), os.environ["PYTHONPATH"]]))
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    nbclient.NotebookClient(notebook, config=Config({"KernelManager": {"transport": "ipc"}})).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [each.text for each in outputs if each.get("name") == "stderr"] == []
    shown = [each.data for each in outputs if "data" in each]
    assert sum("image/png" in each for each in shown) == 1
    assert sum('<progress value="100" max="100">' in each.get("text/html", "") for each in shown) == 1
    desk, learned = map(int, re.findall(r"\d+", outputs[-1].text))
    assert learned > 1.05 * desk


def test_torchs_modes_in_the_notebook_change_nothing():
    dataset = samples.dataset()
    obs = dataset[:3]["obs"].numpy()
    plain = fit(dataset, "bc", steps=2).predict(obs)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            policy = fit(dataset, "bc", steps=2)
            assert not torch.is_grad_enabled() and torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(policy.predict(obs), plain)
