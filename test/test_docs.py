"""The docs' code runs, and the examples do what they say."""

import ast
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from commands import succeed
from guides import BLOCK, ROOT, Reader
from jobs import BIN, Command
from markdown.extensions.toc import slugify

DOCS, EXAMPLES = ROOT / "docs", ROOT / "dizoo_examples"
PAGES = sorted(
    page.relative_to(ROOT).as_posix()
    for page in [ROOT / "README.md", *DOCS.glob("*/*.md"), DOCS / "install.md"]
    if any(not note and kind in ("sh", "python") for note, kind, _ in BLOCK.findall(page.read_text("utf-8")))
)
#: These choose a policy, sweep or start a job. The plant's choice is tested at full size, below.
PAGES_THAT_FORK = [f"docs/guides/{name}.md" for name in ("first-run", "better", "algorithm", "processes")]


@pytest.fixture
def pendulum_log():
    runpy.run_path(str(EXAMPLES / "pendulum_log.py"))["record"](Path("runs/pendulum.hdf5"), episodes=3)


def test_the_generated_reference_is_current():
    for name, text in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["pages"]().items():
        assert (DOCS / "reference" / name).read_text("utf-8") == text, "Run python scripts/write_reference.py"


def test_the_site_builds_with_no_broken_link_or_anchor():
    command = [
        sys.executable,
        "-m",
        "mkdocs",
        "build",
        "--strict",
        "-f",
        ROOT / "mkdocs.yml",
        "-d",
        Path.cwd() / "site",
    ]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_into_the_docs_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]*))?\)", (ROOT / page).read_text("utf-8")):
        headings = re.findall(r"(?m)^#+ (.*)", (ROOT / path).read_text("utf-8"))
        assert not anchor or anchor in [slugify(heading, "-") for heading in headings], (path, anchor)


def test_the_pages_that_the_code_names_exist():
    files = [file for folder in ("ding_ext", "dizoo_examples", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.filterwarnings("ignore:.*Starting afresh")
@pytest.mark.parametrize(
    ("page", "forks"),
    [
        *((page, False) for page in PAGES),
        *(pytest.param(page, True, marks=pytest.mark.slow) for page in PAGES_THAT_FORK),
    ],
)
def test_a_page_runs(page, forks):
    with Reader(forks) as reader:
        reader.follow(ROOT / page)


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
    for block in re.findall(r"(?s)```sh\n(.*?)```", (DOCS / "guides/plant.md").read_text().replace("\\\n", "")):
        for program, *arguments in (shlex.split(line, comments=True) for line in block.splitlines()):
            if program == "ding-ext":
                said[arguments[0]] = succeed(*arguments)
            else:
                monkeypatch.setattr(sys, "argv", arguments[1:])
                runpy.run_path(str(ROOT / f"{arguments[1].replace('.', '/')}.py"), run_name="__main__")
    assert "Verdict: better" in said["train"] and "Verdict: better" in said["evaluate"]
    operators, own, engineer = map(ast.literal_eval, re.findall(r"{.*}", capsys.readouterr().out))
    assert own["too_wet"] <= 0.02 < operators["too_wet"]
    assert own["profit"] - operators["profit"] > 0.7 * (engineer["profit"] - operators["profit"])
