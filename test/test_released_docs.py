"""The Python and the commands in the docs of release 119fac9 still run.

scripts/write_release_fixtures.py took the blocks from that release. Each page runs in a process of its own, as its
blocks register names. The launchers' lines for several hosts hold nothing of ours, and are left out.
"""

import ast
import importlib
import inspect
import json
import runpy
import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
from commands import call, succeed
from jobs import BIN, Command

import ding_ext

TESTS = Path(__file__).parent
PAGES = json.loads((TESTS / "formats/119fac9/docs.json").read_text())
FARES = ["python", "-m", "dizoo_examples.fares"]

QUICK = "--steps=3 --set=offline.fqe_steps=2 --set=offline.model_steps=2 --set=offline.eval_episodes=1"
#: The values that replace the docs' own, so that a command takes seconds.
SMALLER = {
    "train": {"--online-steps": "12"},
    "collect": {"--episodes": "3", "--steps": "400"},
    "sweep": {"--seeds": "1", "--episodes": "6"},
}

PENDULUM = "ding-ext collect Pendulum-v1 runs/pendulum.hdf5"
HOPPER = "ding-ext collect Hopper-v5 hopper-mixed.hdf5"
TRAIN = "ding-ext train --data runs/pendulum.hdf5 --policy iql --out runs/"
#: What makes the files that a page takes for granted. Any other page needs the Pendulum log alone.
PREPARATIONS = {
    "README.md": [HOPPER],
    "evaluation.md": [
        PENDULUM,
        "ding-ext collect Pendulum-v1 other.hdf5 --seed 1",
        *(TRAIN + run for run in ("first", "second", "pendulum")),
    ],
    "middleware.md": [PENDULUM, TRAIN + "pendulum"],
    "online.md": [
        PENDULUM,
        HOPPER,
        "ding-ext collect Pendulum-v1 demonstrations.hdf5 --seed 1",
        "ding-ext collect Pendulum-v1 everything_else/first.hdf5 --seed 2",
        TRAIN + "first",
    ],
    "tables.md": ["python -m dizoo_examples.fares next-month.csv"],
}
#: The script around distributed.md's fragment.
ENTRY = """
from ding.framework import OfflineRLContext, task
from ding_ext import *

def main():
    dataset = load_dataset("runs/pendulum.hdf5")
    cfg, policy = make_policy("iql", dataset, exp_name="runs/entry")
    train, held_out = dataset.split(0.3)
{}
"""


def source_of(block):
    code = "\n".join(block["lines"]).replace("max_step=10_000", "max_step=3")
    return ENTRY.format(textwrap.indent(code, "    ")) if block["kind"] == "fragment" else code


def commands_in(block):
    lines = source_of(block).replace("\\\n", "").splitlines() if block["kind"] == "sh" else []
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def commands_of(page):
    return [words for block in PAGES[page] for words in commands_in(block)]


def is_ours(words):
    return words[0] == "ding-ext" or words[:3] == FARES


def cut_down(arguments):
    """The arguments of `ding-ext`, with fewer steps and episodes, and a file in place of LOG."""
    log = "hopper-mixed.hdf5" if "Hopper-v5" in arguments else "runs/pendulum.hdf5"
    arguments = [log if word == "LOG" else word for word in arguments]
    for flag, value in SMALLER.get(arguments[0], {}).items():
        if flag in arguments:
            arguments[arguments.index(flag) + 1] = value
    if arguments[0] in ("train", "sweep"):
        arguments += QUICK.split()  # of two --steps, the last counts
    if "--online-steps" in arguments:
        arguments.append("--set=offline.online_warm_up=8")
    if arguments[0] == "collect" and not {"--episodes", "--steps"} & set(arguments):
        arguments.append("--episodes=6")
    return arguments


def run_command(words):
    print("$", *words, flush=True)
    if words[:3] == FARES:
        with mock.patch.object(sys, "argv", words[2:]):
            runpy.run_module(words[2], run_name="__main__")
        return
    succeed(*cut_down(words[1:]))
    if words[1] == "train" and "--out" in words:
        ding_ext.load_policy(words[words.index("--out") + 1])


def run_page(page):
    """In an empty working folder."""
    sys.path.insert(0, str(Path.cwd()))
    shutil.copytree(TESTS / "robots/written/v3", "my_lerobot_folder")
    for line in PREPARATIONS.get(page, [PENDULUM]):
        run_command(line.split())
    sweeps = commands_of("sweeps.md")
    for number, block in enumerate(PAGES[page]):
        if block["kind"] == "python":
            module = "mine" if page == "algorithms.md" else f"block_{number}"
            Path(f"{module}.py").write_text(source_of(block))
            importlib.invalidate_caches()
            importlib.import_module(module)
        for words in filter(is_ours, commands_in(block)):
            if page == "sweeps.md" or words not in sweeps:  # a sweep takes a minute, so each runs once
                run_command(words)


def imported_by(tree):
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            exec(ast.unparse(node), names)
    return names


def calls_of_ours(source):
    """Each call of a name that comes from ding_ext, with what that name is today."""
    tree = ast.parse(source)
    names = imported_by(tree)
    ours = {"ding_ext", *ding_ext.__all__} & set(names)
    for node in (each for each in ast.walk(tree) if isinstance(each, ast.Call)):
        dotted = ast.unparse(node.func)
        if dotted.partition(".")[0] in ours and "(" not in dotted:
            yield node, eval(dotted, names)


@pytest.mark.parametrize("page", [page for page in PAGES if any(block["kind"] != "sh" for block in PAGES[page])])
def test_the_imports_resolve_and_the_calls_bind(page):
    calls = [each for block in PAGES[page] if block["kind"] != "sh" for each in calls_of_ours(source_of(block))]
    assert calls
    for node, function in calls:
        inspect.signature(function).bind(*node.args, **{keyword.arg: keyword.value for keyword in node.keywords})


def test_the_commands_and_their_flags_exist():
    """An unknown command or flag is refused before --help is answered."""
    commands = [words for page in PAGES for words in commands_of(page) if words[0] == "ding-ext"]
    assert len(commands) == 39
    for words in commands:
        code, out, err = call(*words[1:], "--help")
        assert not code and f"Usage: ding-ext {words[1]}" in out, err


def test_the_mahjong_example_takes_its_arguments(monkeypatch, capsys):
    *_, words = commands_of("mahjong.md")
    monkeypatch.setattr(sys, "argv", [*words[2:], "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(words[2], run_name="__main__")
    assert "[logs]" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page not in ("gpu.md", "mahjong.md")])
def test_a_page_runs(page):
    with Command(sys.executable, __file__, page) as command:
        assert command.wait(550) == 0, command.output


@pytest.mark.slow
def test_the_distributed_pipeline_runs_under_ditask():
    run_command(PENDULUM.split())
    (fragment,) = (block for block in PAGES["distributed.md"] if block["kind"] == "fragment")
    Path("entry.py").write_text(source_of(fragment))
    (words,) = (words for words in commands_of("distributed.md") if "ipc" in words)
    with Command(BIN / "ditask", *words[words.index("ditask") + 1 :]) as command:
        assert command.wait(550) == 0, command.output
    assert ding_ext.load_policy("runs/entry").predict([[1.0, 0.0, 0.0]]).shape == (1, 1)


if __name__ == "__main__":
    run_page(sys.argv[1])
