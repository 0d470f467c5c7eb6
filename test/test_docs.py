"""The docs' code runs, and the examples do what they say."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from commands import succeed
from jobs import BIN, Command
from pipelines import saved

from ding_ext.algorithms import BUILT_IN
from ding_ext.algorithms.registry import named_algorithms
from ding_ext.cli.settings import shown
from ding_ext.settings import Settings
from dizoo_examples import fares

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "dizoo_examples"


@pytest.fixture
def pendulum_log():
    runpy.run_path(str(EXAMPLES / "pendulum_log.py"))["record"](Path("runs/pendulum.hdf5"), episodes=3)


def test_every_setting_is_documented():
    own = (ROOT / "docs/settings.md").read_text().partition("## What DI-engine")[0]
    assert sorted(re.findall(r"(?m)^\| `(\w+)`", own)) == sorted(Settings.model_fields)


def settings_table(name):
    """As docs/policies.md has it."""
    settings = named_algorithms()[name].settings
    rows = [f"| `{key}` | {shown(each.default)} | {each.allowed} | {each.help} |" for key, each in settings.items()]
    return "\n".join([f"### {name}", "", "| Setting | Default | Takes | Meaning |", "|---|---|---|---|", *rows, ""])


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_algorithms_settings_are_documented(name):
    assert settings_table(name) in (ROOT / "docs/policies.md").read_text(), settings_table(name)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, heading in re.findall(r"\]\(([^)#:]+)(?:#([^)]*))?\)", page.read_text()):
            assert (page.parent / path).exists(), (page, path)
            assert not heading or f"#-{heading}\n" in (page.parent / path).read_text().lower().replace(" ", "-")


def test_python_in_the_docs_runs(pendulum_log):
    fares.make_log(50).to_csv("runs/fares.csv", index=False)
    walk = (ROOT / "docs/tables.md").read_text().replace("\\\n", "")
    out = succeed(*re.findall(r"ding-ext (train --data runs/fares.csv .*)", walk)[0].split(), "--steps=3")
    assert re.findall(r"(?s)```text\n(.*?)```", walk)[0] in out
    succeed(*re.findall(r"ding-ext (export .*)", walk)[0].split())
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text()):
            exec(code.replace("max_step=10_000", "max_step=3"), {"__name__": "__main__"})
    assert saved("runs/pendulum")["ding_ext"]["train_iter"] == 3


@pytest.mark.filterwarnings("ignore:.*Starting afresh")
def test_the_single_process_example(pendulum_log, monkeypatch, capsys):
    monkeypatch.setenv("STEPS", "3")
    runpy.run_path(str(EXAMPLES / "pendulum_td3_bc.py"), run_name="__main__")
    assert "update 3: return -" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*Starting afresh")
def test_the_streamed_and_the_two_policy_examples(pendulum_log, monkeypatch, capsys):
    for day in range(3):
        succeed("collect", "Pendulum-v1", f"runs/days/day{day}.hdf5", "--episodes", 2, "--seed", day)
    succeed("collect", "CartPole-v1", "runs/cartpole.hdf5", "--episodes", 5)
    for name in ("EPOCHS", "STEPS"):
        monkeypatch.setenv(name, "2")
    for name in ("pendulum_stream.py", "two_policies.py"):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert re.search(
        r"After 1,600 rows the policy returns -.*\npendulum returns -.*\ncartpole returns", capsys.readouterr().out
    )


def test_the_distributed_example(pendulum_log):
    flags = "--main pendulum_distributed.main --parallel-workers 3 --topology star --protocol ipc"
    with Command(BIN / "ditask", "--package", EXAMPLES, *flags.split(), STEPS="3") as command:
        assert command.wait() == 0 and command.output.count("The final weights return -") == 1, command.output


def test_help_and_reading_start_without_di_engine(pendulum_log):
    for arguments, absent in ((["--help"], "torch"), (["inspect", "runs/pendulum.hdf5"], "ding")):
        command = [sys.executable, "-X", "importtime", "-m", "ding_ext", *arguments]
        imported = re.findall(
            r"\| +(\S+)\n", subprocess.run(command, capture_output=True, text=True, check=True).stderr
        )
        assert "click" in imported and absent not in imported


@pytest.mark.slow
def test_the_plants_walk_through(monkeypatch, capsys):
    said = {}
    for block in re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/plants.md").read_text().replace("\\\n", "")):
        for program, *arguments in map(str.split, block.splitlines()):
            if program == "ding-ext":
                said[arguments[0]] = succeed(*arguments)
            else:
                monkeypatch.setattr(sys, "argv", arguments[1:])
                runpy.run_path(str(ROOT / f"{arguments[1].replace('.', '/')}.py"), run_name="__main__")
    assert "Verdict: better" in said["train"] and "Verdict: better" in said["evaluate"]
    operators, own, engineer = map(ast.literal_eval, re.findall(r"{.*}", capsys.readouterr().out))
    assert own["too_wet"] <= 0.02 < operators["too_wet"]
    assert own["profit"] - operators["profit"] > 0.7 * (engineer["profit"] - operators["profit"])
