"""What a user sees before the slow imports, and what those print."""

import subprocess
import sys

import pipelines
import pytest
import samples

#: Runs the command with torch made impossible to import.
WITH_NO_TORCH = "import sys; sys.modules['torch'] = None; from ding_ext.cli.main import main; main()"


def run(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --data gone.h5 --policy bc", "gone.h5"),
        ("train --data log.h5 --policy bc --device tpu", "--device"),
        ("train --data log.h5 --policy bc --set offline.setps=3", "offline.steps"),
        ("inspect gone.h5", "gone.h5"),
        ("convert gone.h5 new", "gone.h5"),
        ("evaluate gone", "gone"),
        ("export gone a.pt2", "gone"),
        ("collect CartPole-v1 new --policy gone", "gone"),
    ],
)
def test_a_mistake_is_refused_before_torch_is_imported(command, cause):
    samples.write_d4rl("log.h5", samples.steps())
    said = run(WITH_NO_TORCH, *command.split()).stderr
    assert said.startswith("error: ") and cause in said


def test_train_speaks_before_torch_is_imported():
    samples.write_d4rl("log.h5", samples.steps())
    ended = run(WITH_NO_TORCH, "train", "--data", "log.h5", "--policy", "bc", "--out", "run")
    assert ended.stdout == "Loading DI-engine and the log, for the run in run.\n" and "torch" in ended.stderr


@pytest.mark.slow
def test_load_policy_prints_nothing_and_leaves_logging_on():
    pipelines.train("iql", 1, save=True)
    use = "import ding_ext, logging; ding_ext.load_policy('run').predict([[0, 0, 0]]); logging.warning('mine')"
    ended = run(use)
    assert not ended.returncode and len((ended.stdout + ended.stderr).splitlines()) == 1 and "mine" in ended.stderr
