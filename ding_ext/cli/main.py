"""The commands and their flags."""

from __future__ import annotations

import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ding_ext.algorithms import BUILT_IN
from ding_ext.cli import console, options
from ding_ext.data.formats.addresses import SCHEME, hidden, remember
from ding_ext.data.formats.paths import located
from ding_ext.errors import SettingError

if TYPE_CHECKING:
    from ding_ext.run.assessment import Assessor


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="ding-ext")
def commands() -> None:
    """Offline reinforcement learning with DI-engine."""


@commands.command()
@click.argument("config", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@options.log
@click.option(
    "--mix", metavar="A,B", callback=options.shares, help="Each --data's share of every batch, such as 0.5,0.5."
)
@click.option("--policy", metavar="TYPE", help=f"{', '.join(BUILT_IN)}, or your own.  [default: it chooses]")
@options.imports
@click.option("--env", metavar="ID", help="A Gymnasium id or module:function, to play episodes when evaluating.")
@click.option("--steps", type=click.IntRange(1), metavar="N", help="Updates to make.  [default: 10000, or POLICY's]")
@click.option("--history", type=click.IntRange(0), metavar="N", help="The policy also sees its last N steps.")
@click.option("--online-steps", type=click.IntRange(1), metavar="N", help="Then learn from N steps taken in --env.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", help="The random seed.  [default: 0]")
@click.option(
    "--out", metavar="RUN", type=options.LocalPath(), help="The run's folder.  [default: runs/POLICY-DATA-seedN]"
)
@options.device
@click.option("--learners", type=click.IntRange(1), metavar="N", default=1, help="Learner processes.")
@click.option("--evaluators", type=click.IntRange(0), metavar="N", default=0, help="Evaluator processes.")
@click.option("--fetchers", type=click.IntRange(0), metavar="N", default=0, help="Fetcher processes.")
@click.option("--collectors", type=click.IntRange(0), metavar="N", default=0, help="Processes that take online steps.")
@click.option("--stream", is_flag=True, help="Read the files as they are needed, for logs too large to load.")
@click.option("--resume", is_flag=True, help="Go on from the run's newest checkpoint.")
@click.option("--init-from", metavar="RUN[:CHECKPOINT]", help="Start a new run from that one's weights and spec.")
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Any setting, such as policy.nstep=3.")
@options.reading
def train(learners: int, evaluators: int, fetchers: int, collectors: int, **flags: Any) -> None:
    """Train a policy on a log.

    With --data alone it tries a few policies, and keeps the best. CONFIG is a DI-engine config, in Python or YAML.
    """
    from ding_ext.cli.request import Request
    from ding_ext.cli.start import start

    counts = {"learners": learners, "evaluators": evaluators, "fetchers": fetchers, "collectors": collectors}
    start(Request.of(**flags), counts)


@commands.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("target", type=options.PATH)
@click.option(
    "--format",
    "kind",
    type=click.Choice(["ding_ext", "minari"]),
    default="ding_ext",
    show_default=True,
    help="The format to write.",
)
@options.reading
def convert(sources: tuple[str, ...], target: Path, kind: str, reading: dict[str, Any], trust_pickle: bool) -> None:
    """Write a log as a new folder.

    Our own format is memory-mapped: it opens at once, may be larger than memory, and processes share one copy.
    """
    located(sources)
    from ding_ext.data.formats.convert import convert

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the draft is removed
    written = convert(sources, target, kind == "minari", **reading, trust_pickle=trust_pickle)
    print(console.printable(f"Wrote {written} to {target}."))


@commands.command()
@click.argument("policy", required=False)
@options.importing
def settings(policy: str | None) -> None:
    """List the algorithms and the settings of every run, or with POLICY its own settings."""
    console.import_di_engine()
    from ding_ext.cli.settings import show

    show(policy)


def _assessor(runs: Sequence[Path], flags: dict[str, Any], sweeps: bool = False) -> Assessor:
    """Take the flags that say how to score runs. Mistakes are refused before the slow imports."""
    from ding_ext.cli.request import evaluation_settings
    from ding_ext.run import layout

    overrides = evaluation_settings(
        flags.pop("assignments", ()), *(flags.pop(name, None) for name in ("horizon", "discount"))
    )
    for run in runs:
        if not (sweeps and (run / layout.SWEEP).exists()):
            layout.described(run)
    data, reading = flags.pop("data"), flags.pop("reading")
    if reading.keys() - {"limits"} and not data:
        raise SettingError("The options for reading a log go with --data.")
    located(data)
    console.limit_threads(1)
    console.import_di_engine()
    from ding_ext.run.assessment import Assessor
    from ding_ext.run.baselines import module_in_name
    from ding_ext.run.logs import RunLogs

    if (against := flags.pop("against", None)) and (module := module_in_name(against)):
        console.import_own([module])
    logs = RunLogs(flags.pop("trust_pickle"), data, reading)
    return Assessor(logs, overrides, console.uses_cuda(flags.pop("device", "cpu")), against=against)


@commands.command()
@click.argument("run", type=options.PATH)
@options.other_log
@options.checkpoint
@click.option("--all", "every", is_flag=True, help="Rank all the run's checkpoints.")
@click.option("--by", metavar="METRIC", help="What to rank them by, such as fqe or td_error.")
@options.against
@click.option("--verbose", is_flag=True, help="Also print the single estimates and the held-out metrics.")
@options.as_json
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Such as offline.eval_mode=exploration.")
@options.objective
@options.device
@options.of_run
@options.reading
def evaluate(run: Path, **flags: Any) -> None:
    """Say whether a trained policy beats its log, with no environment."""
    assessor = _assessor([run], flags)
    from ding_ext.cli.evaluate import evaluate

    evaluate(run, assessor, **flags)


@commands.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--against", type=options.PATH, metavar="RUN", help="Also check for drift, and the reward against its verdict."
)
@options.checkpoint
@options.as_json
@options.of_run
@options.reading
def inspect(paths: tuple[str, ...], **flags: Any) -> None:
    """Say what a log holds, and what looks wrong in it."""
    located(paths)
    console.limit_threads(1)
    from ding_ext.cli.inspect import inspect

    inspect(paths, **flags)


@commands.command()
@click.argument("run", type=options.PATH)
@click.argument("rows")
@click.option("--row", "chosen", type=click.IntRange(0), multiple=True, metavar="N", help="From 0.  [default: all]")
@click.option("--data", metavar="PATH", multiple=True, help="The log to compare with.  [default: the run's]")
@options.checkpoint
@options.as_json
@options.of_run
@options.reading
def explain(run: Path, rows: str, **flags: Any) -> None:
    """Say why a policy chooses what it does for the rows of a table."""
    located([rows])
    logs = _assessor([run], flags).logs
    from ding_ext.cli.explain import explain

    explain(run, rows, logs, **flags)


@commands.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=options.PATH)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="[default: report.html in the first RUN]")
@options.other_log
@options.against
@options.objective
@options.device
@options.importing
@options.reading
def report(runs: tuple[Path, ...], out: Path | None, **flags: Any) -> None:
    """Write one HTML page with the verdict, what the policy would do, and the curves.

    Several runs, or a sweep's folder, give a ranked table.
    """
    assessor = _assessor(runs, flags, sweeps=True)
    from ding_ext.cli.report import report

    report(runs, out, assessor)


@commands.command()
@options.log
@click.option("--policy", "policies", metavar="A,B", multiple=True, help="[default: a small grid for this kind of log]")
@click.option("--grid", metavar="[POLICY:]KEY=A,B", multiple=True, help="Values to try, such as expectile=0.7,0.9.")
@click.option("--seeds", type=click.IntRange(1), metavar="N", help="Runs of each, seeded 0 to N-1.  [default: 1]")
@click.option("--steps", type=click.IntRange(1), metavar="N", help="Updates in each run.  [default: its policy's]")
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="A setting of every run.")
@click.option("--all", "every", is_flag=True, help="Rank all the runs' checkpoints, and not only the final ones.")
@click.option("--env", metavar="ID", help="A Gymnasium id or module:function, to play the best candidates in.")
@click.option("--benchmark", is_flag=True, help="Play every run in --env as it trains, and estimate nothing.")
@click.option(
    "--episodes",
    type=click.IntRange(1),
    metavar="N",
    help="To play in all, or in each evaluation of a benchmark.  [default: 5 for each candidate, or 10]",
)
@options.objective
@click.option("--out", metavar="FOLDER", type=options.PATH, help="[default: runs/sweep-DATA]")
@click.option("--resume", is_flag=True, help="Go on with the sweep in --out, without giving its flags again.")
@click.option("--jobs", type=click.IntRange(1), metavar="N", help="Runs at a time.  [default: the cores or GPUs]")
@options.as_json
@options.imports
@options.device
@options.reading
def sweep(**flags: Any) -> None:
    """Train many policies on a log, rank them and name one.

    After a kill, the same command goes on where it stopped.
    """
    located(flags["data"])
    from ding_ext.cli.sweep import sweep

    sweep(**flags)


@commands.command()
@click.argument("env")
@click.argument("target", type=options.PATH)
@click.option("--episodes", type=click.IntRange(1), metavar="N", help="Episodes to record.  [default: 100]")
@click.option("--steps", type=click.IntRange(1), metavar="N", help="Record exactly N steps instead.")
@click.option("--policy", "run", type=options.PATH, metavar="RUN", help="A trained policy.  [default: random actions]")
@options.checkpoint
@click.option("--noise", type=float, help="The chance of a random action, or a Gaussian's spread.")
@click.option("--explore", is_flag=True, help="Draw from the policy's own distribution.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", default=0, help="The random seed.")
@options.of_run
def collect(**flags: Any) -> None:
    """Record a log from a Gymnasium environment, with its action probabilities.

    TARGET is a new .hdf5 or .npz file, or else a new folder in our own format.
    """
    from ding_ext.run.layout import described

    console.limit_threads(1)
    if flags["run"] is not None and not flags["run"].is_file():
        described(flags["run"])
    from ding_ext.cli.collect import collect

    collect(**flags)


@commands.command()
@click.argument("run", type=options.PATH)
@click.argument("target", type=options.PATH)
@click.option("--details", is_flag=True, help="Also give `familiar` and values, after the action.")
@options.checkpoint
@options.of_run
def export(**flags: Any) -> None:
    """Write the greedy policy, scaling included, to run without DI-engine.

    TARGET is a new .onnx file, or a .pt2 file for torch.export.load.
    """
    from ding_ext.cli.export import export

    export(**flags)


@commands.command()
@click.argument("run", type=options.PATH)
@click.argument("source", metavar="IN")
@click.argument("target", metavar="OUT", type=options.PATH)
@options.deciding
@click.option("--episode", metavar="COLUMN", help="Rows with one id here get one policy.  [default: the log's column]")
@click.option("--keep", metavar="A,B", multiple=True, help="Columns to copy, or *.  [default: all but the features]")
@click.option("--subset", metavar="NAME", help="A workbook's sheet.")
@click.option("--query", metavar="SQL", help="A database's table, or a SELECT statement.")
@options.checkpoint
@options.of_run
def predict(**flags: Any) -> None:
    """Decide for each row of a table, of any size.

    OUT is a new .csv, .tsv, .jsonl or .parquet file, with each row's ids, action and propensity.
    """
    from ding_ext.cli.predict import predict

    predict(**flags)


@commands.command()
@click.argument("run", type=options.PATH)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs DING_EXT_TOKEN.")
@click.option("--log", type=options.PATH, metavar="FOLDER", help="Where decisions go.  [default: runs/served-RUN]")
@options.deciding
@options.checkpoint
@options.of_run
def serve(**flags: Any) -> None:
    """Decide over HTTP, and log decisions and outcomes for the next policy."""
    from ding_ext.cli.serve import serve

    serve(**flags)


def _hide_secrets() -> None:
    """Take them out of the arguments, which click quotes in its messages and Weights & Biases records."""
    found = {index: re.fullmatch(rf"((?:[\w.-]+=)*)({SCHEME}.*)", each) for index, each in enumerate(sys.argv)}
    remember([match[2] for match in found.values() if match])
    for index, match in found.items():
        if match:
            sys.argv[index] = match[1] + hidden(match[2])


def main() -> None:
    console.show_warnings()
    try:
        _hide_secrets()
        commands.main(prog_name="ding-ext", standalone_mode=False)
    except click.ClickException as error:
        # With no arguments click raises its help as an error.
        console.say("error", error.format_message().replace("\n\t", " ")) if len(sys.argv) > 1 else error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except console.EXPECTED as error:
        console.say("error", console.message_of(error))
        sys.exit(console.exit_code(error))
