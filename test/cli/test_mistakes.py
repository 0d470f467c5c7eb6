"""Every command answers a missing file, a wrong type and an unwritable folder in a line or two."""

from pathlib import Path

import pipelines
import pytest
import samples
from commands import refuse

MISTAKES = {
    "train --data gone.h5 --policy bc": "gone.h5",
    "train --data page.html --policy bc": "page.html",
    "train --data log.h5 --policy bc --steps many": "--steps",
    "train --data log.h5 --policy bc --out page.html/run": "page.html",
    "train --data log.h5 --policy bc --stream": "whole files",
    "train --data log.h5 --policy bc --set offline.stream_group=2": "--stream",
    "inspect gone.h5": "gone.h5",
    "inspect page.html": "HTML",
    "convert gone.h5 new": "gone.h5",
    "convert page.html new": "HTML",
    "convert log.h5 page.html/new": "page.html",
    "collect CartPole-v1 page.html/new": "page.html",
    "collect CartPole-v1 new.csv": ".csv",
    "collect CartPole-v1 new --policy gone": "gone",
    "collect CartPole-v1 new --policy log.h5": "log.h5",
    "collect CartPole-v1 new --noise 0.1": "--policy",
    "collect CartPole-v1 new --policy run --noise nan": "noise",
    "evaluate gone": "gone",
    "evaluate log.h5": "not a run",
    "evaluate run": "--data",
    "evaluate run --data page.html": "HTML",
    "evaluate run --data log.h5 --set offline.fqe_steps=few": "fqe_steps",
    "evaluate run --import gone": "gone",
    "report run gone": "gone",
    "report log.h5": "not a run",
    "report run --out page.html/report.html": "page.html",
    "export gone a.pt2": "gone",
    "export log.h5 a.pt2": "log.h5",
    "export run page.html/a.pt2": "page.html",
}


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_is_named(command):
    samples.write_d4rl("log.h5", samples.steps())
    Path("page.html").write_text("<!DOCTYPE html><html>Not found</html>")
    if "run" in command.split():
        pipelines.train("bc", 1, save=True)
    assert MISTAKES[command] in refuse(*command.split())
    assert not list(Path().rglob("*.partial")) and not Path("new").exists()
