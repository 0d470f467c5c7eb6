"""The flags that several commands share, and how their values are read."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ding_ext.cli import console
from ding_ext.data.formats.addresses import is_address


def _mapping(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str | list[str]]:
    mapping: dict[str, str | list[str]] = {}
    for pair in pairs:
        role, _equals, names = pair.partition("=")
        if role.strip() in mapping:
            raise click.BadParameter(f"{role.strip()} is mapped twice. List several columns as {role.strip()}=A,B.")
        if not names:
            raise click.BadParameter(f"{pair!r} is not ROLE=NAME, such as reward=profit or obs=x,y,speed.")
        mapping[role.strip()] = [name.strip() for name in names.split(",")] if "," in names else names.strip()
    return mapping


def _limits(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, float]:
    limits: dict[str, float] = {}
    for pair in pairs:
        name, _equals, most = (each.strip() for each in pair.rpartition("="))
        if name.endswith(">"):
            raise click.BadParameter(f"{pair!r} is a least value. Limit a column that has the opposite sign.")
        try:
            value = float(most[:-1]) / 100 if most.endswith("%") else float(most)
        except ValueError:
            value = math.nan
        if not (name := name.removesuffix("<").strip()) or not math.isfinite(value):
            raise click.BadParameter(f"{pair!r} is not COLUMN=MOST, such as too_hot=0.01.")
        if name in limits:
            raise click.BadParameter(f"{name} is limited twice.")
        limits[name] = value
    return limits


def shares(_: click.Context, __: click.Parameter, text: str | None) -> list[float] | None:
    """As proportions, so that 80%,20% and 4:1 are 0.8,0.2."""
    try:
        return None if text is None else [float(each) for each in re.split(r"[%\s]*[,;:]", text.strip(" %[]"))]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of shares, such as 0.5,0.5.") from None


def reading(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets `trust_pickle`, and as `reading` those of the other settings that the user has given."""

    @click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="ROLE=NAME",
        callback=_mapping,
        help="Say which of a table's columns is which, such as obs=x,y,speed, cost=price or action_mask=allowed.",
    )
    @click.option(
        "--limit",
        "limits",
        multiple=True,
        metavar="COLUMN=MOST",
        callback=_limits,
        help="The column's mean a step is to stay at or under MOST, such as too_hot=0.01.",
    )
    @click.option("--time-limit", type=click.IntRange(1), metavar="N", help="Episodes of N steps are truncated.")
    @click.option("--discrete/--continuous", default=None, help="The kind of action, if its type misleads.")
    @click.option("--subset", metavar="NAME", help="A workbook's sheet, a robomimic split, or an RLlib log's policy.")
    @click.option("--query", metavar="SQL", help="A database's table, or a SELECT statement.")
    @click.option(
        "--ends", type=click.Choice(["terminated", "truncated"]), help="How episodes end, where the log does not say."
    )
    @click.option("--lagged/--not-lagged", default=None, help="Each row holds the action and reward that led to it.")
    @click.option("--bandit", flag_value=True, default=None, help="Each row is a decision of its own.")
    @click.option("--missing-reward", type=float, metavar="R", help="The reward of a served decision with no outcome.")
    @click.option("--trust-pickle", is_flag=True, help="Let a pickle run its code, and HDF5 open other files.")
    @functools.wraps(command)
    def gathered(**flags: Any) -> None:
        from ding_ext.settings import Reading

        given = {name: flags.pop(name, None) for name in Reading.model_fields}
        command(reading={name: value for name, value in given.items() if value not in (None, {})}, **flags)

    return gathered


class LocalPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if is_address(str(value)):
            self.fail(f"{value} is an address. Only logs are read from one; name a path on this machine.", param, ctx)
        return super().convert(value, param, ctx)


PATH = LocalPath(path_type=Path)
log = click.option("--data", metavar="PATH", multiple=True, help="The log: a file, folder, glob, address or Minari id.")
other_log = click.option(
    "--data", metavar="PATH", multiple=True, help="A log to score on, read as the run's.  [default: held-out episodes]"
)
imports = click.option(
    "--import", "imports", multiple=True, metavar="MODULE", help="A Python module that the run may import."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
device = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"], case_sensitive=False),
    default="auto",
    help="auto (the default) takes a GPU if there is one.",
)


importing = click.option(
    "--import",
    multiple=True,
    metavar="MODULE",
    expose_value=False,
    callback=lambda _, __, names: console.import_own(names),
    help="A Python module that defines the policy.",
)


def of_run(command: Callable[..., None]) -> Callable[..., None]:
    return click.option("--module", metavar="ID", help="One of a run's several policies.")(importing(command))


against = click.option(
    "--against",
    metavar="RUN|ACTION|MODULE:FUNCTION",
    help="Compare with another run, a constant action or a function.  [default: the log]",
)

checkpoint = click.option(
    "--checkpoint", metavar="NAME", default="final", help="Which checkpoint: final (the default), best, or iteration_N."
)


def objective(command: Callable[..., None]) -> Callable[..., None]:
    steps = click.option(
        "--horizon", type=click.IntRange(1), metavar="N", help="Steps to count.  [default: an episode's]"
    )
    usual = "The discount factor.  [default: the policy's; 1 for episodes of over 300 steps]"
    return steps(click.option("--discount", type=click.FloatRange(0, 1), metavar="G", help=usual)(command))


def deciding(command: Callable[..., None]) -> Callable[..., None]:
    chance = click.FloatRange(0, 1)
    for option in (
        click.option("--share", type=chance, metavar="S", help="RUN's share of the rows or episodes."),
        click.option("--baseline", metavar="RUN[:CHECKPOINT]", help="Another policy, which decides all but --share."),
        click.option("--fallback", default="clone", help="For unfamiliar rows: clone, policy, error or an action."),
        click.option("--seed", type=click.IntRange(0), metavar="N", help="Repeats the draws.  [default: new ones]"),
        click.option("--explore", type=chance, metavar="P", default=0.0, help="The chance of a random action."),
    ):
        command = option(command)
    return command
