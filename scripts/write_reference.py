"""Writes the pages of docs/reference that come from the code: the API, the commands and the settings.

    python scripts/write_reference.py

A test fails while the committed pages differ from what this writes.
"""

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

import ding_ext
from ding_ext import settings
from ding_ext.acting.agent import Agent
from ding_ext.algorithms import BUILT_IN
from ding_ext.algorithms.adapter import builder_of
from ding_ext.algorithms.registry import entry_named
from ding_ext.cli.main import commands
from ding_ext.cli.settings import shown
from ding_ext.notebook.fitted import FittedAgent

FOLDER = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- Written by scripts/write_reference.py. Change the code, and run that. -->"

#: A name that is added to `ding_ext.__all__` and not here is listed under "Other names".
SECTIONS = {
    "Training and judging": "fit make_policy load_policy estimate_return",
    "Data": "load_dataset OfflineDataset FileStream TrainingData PrioritisedSampler",
    "Middleware": "OfflineMemoryDataFetcher OfflineStreamFetcher OfflineTrainer OfflineEvaluator OfflineCheckpointer "
    "OnlineCollector offline_job",
    "Algorithms": "register_algorithm Algorithm Schedule",
}
#: The public members of each class. The others serve our own modules.
MEMBERS = {
    "load_policy": (Agent, "predict decide action_values q_values initial_state actions chunk_steps"),
    "fit": (FittedAgent, "plot"),
    "OfflineDataset": (
        ding_ext.OfflineDataset,
        "from_arrays join split best_episodes n_step stack_frames windows scale_rewards with_rewards with_weights "
        "with_limits episode_returns episode_lengths episode_terminated episode_times row_weights episode_weights",
    ),
    "TrainingData": (ding_ext.TrainingData, "shard minibatches lost"),
    "OfflineEvaluator": (ding_ext.OfflineEvaluator, "evaluate counters state_dict load_state_dict"),
    "Algorithm": (
        ding_ext.Algorithm,
        "set_up losses update act q_values action_values distribution schedule initial_state remember "
        "step follow mean pull priorities every after updates unrolled ensemble",
    ),
}
#: Users never call these classes themselves.
NOT_CALLED = ("Algorithm", "OfflineDataset")
#: The sections of `Settings`, and where each is explained.
GROUPS = {
    settings.Processing: "[Scaling](tables.md#scaling)",
    settings.Reading: "[Tables and episodes](tables.md)",
    settings.Splitting: "[Datasets](datasets.md)",
    settings.Streaming: "[File streams](datasets.md#file-streams)",
    settings.Scoring: "[Estimates](estimates.md)",
    settings.Online: "[Learning online](online.md)",
}
#: A flag or a setting that this many commands or algorithms have is listed once.
SHARED_BY = 4
SIGNS = {
    "a whole number": "int",
    "a number": "float",
    ", at least": " ≥",
    ", above": " >",
    " and at most": ", ≤",
    " and below": ", <",
}

#: A term, and what it means.
Row = tuple[str, str]


def bullets(rows: Iterable[Row]) -> str:
    return "\n".join(f"- {term}: {text}" if text else f"- {term}" for term, text in rows)


def paragraphs(text: str | None) -> list[str]:
    """Each on one line."""
    return [" ".join(each.split()) for each in inspect.cleandoc(text or "").split("\n\n") if each]


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def call_of(name: str, target: Any) -> str:
    """The signature with no annotations, some of which fill several lines."""
    if isinstance(target, property):
        return f"`{name}`"
    found = inspect.signature(target.__init__ if inspect.isclass(target) else target)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return f"`{name}{inspect.Signature(parameters)}`".replace("=Ellipsis", "=...")


def entry(name: str) -> Iterator[str]:
    target = getattr(ding_ext, name)
    first, *rest = paragraphs(re.sub(r"docs/reference/(\w+\.md)", r"[\1](\1)", target.__doc__))
    yield f"### {name}"
    yield first if name in NOT_CALLED else f"{call_of(name, target)}: {first}"
    yield from rest
    if name in MEMBERS:
        owner, names = MEMBERS[name]
        members = {each: getattr(owner, each) for each in names.split()}
        if owner is not target:
            yield "The result has:"
        yield bullets((call_of(each, member), " ".join(paragraphs(member.__doc__))) for each, member in members.items())


def api() -> Iterator[str]:
    yield "# API"
    yield "Import every name from `ding_ext`. The package is typed, so an editor shows the annotations."
    for title, names in SECTIONS.items():
        yield f"## {title}"
        for name in names.split():
            yield from entry(name)
    others = [name for name in ding_ext.__all__ if name not in " ".join(SECTIONS.values()).split()]
    policies = [name for name in others if name.endswith("Policy")]
    yield "## Other names"
    yield f"{listed(policies)} are DI-engine [policies](policies.md), and take `(cfg, model=None, enable_field=None)`."
    for name in others:
        if name not in policies:
            yield f"`{name}`: {' '.join(paragraphs(getattr(ding_ext, name).__doc__))}"


def flag_row(option: click.Option) -> Row:
    flag, _ = option.get_help_record(click.Context(commands)) or ("", "")
    text = option.help or ""
    if type(option.default) in (int, float, str) and "default" not in text:
        text += f" [default: {option.default}]"
    return f"`{flag}`", re.sub(r"\s*\[default: (.*?)\]", r" Default: \1.", text).strip()


def flag_rows(command: click.Command) -> list[Row]:
    return [flag_row(each) for each in command.params if isinstance(each, click.Option)]


def command_line() -> Iterator[str]:
    flags = {name: flag_rows(command) for name, command in commands.commands.items()}
    counts = Counter(row for rows in flags.values() for row in rows)
    reading = [row for row in flags["convert"] if counts[row] > 1]
    shared = [row for row, count in counts.items() if count >= SHARED_BY and row not in reading]
    yield "# Commands"
    yield "Each command's `--help` gives the same. A `RUN` is the folder that training writes."
    for name, command in commands.commands.items():
        usage = " ".join([name, *command.collect_usage_pieces(click.Context(command))])
        listed_below = [*shared, *reading] if set(reading) <= set(flags[name]) else shared
        rows = [row for row in flags[name] if row not in listed_below]
        if names := [row[0].strip("`").split()[0] for row in flags[name] if row in shared]:
            rows.append(("[Shared flags](#shared-flags)", listed(names)))
        if listed_below is not shared:
            rows.append(("The [flags for reading a log](#flags-for-reading-a-log)", ""))
        yield f"## {name}"
        yield f"`ding-ext {usage}`: {' '.join(paragraphs(command.help))}"
        yield bullets(rows)
    yield "## Shared flags"
    yield bullets(shared)
    yield "## Flags for reading a log"
    yield bullets(reading)


def offline_list(names: Iterable[str]) -> str:
    fields = {name: settings.Settings.model_fields[name] for name in names}
    return bullets((f"`{name}` = {shown(field.default)}", field.description or "") for name, field in fields.items())


def policy_rows(name: str) -> list[Row]:
    rows = []
    for key, each in entry_named(name).algorithm.settings.items():
        allowed = each.allowed
        for words, sign in SIGNS.items():
            allowed = allowed.replace(words, sign)
        rows.append((f"`{key}` = {shown(each.default)} ({allowed})", each.help))
    return rows


def all_settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        "Each is given with its default. Change one with `--set offline.eval_every=500` or "
        "`--set policy.learn.batch_size=64`, or by its last name in `fit` and `make_policy`. "
        "[Configs](configs.md) says where the command's defaults differ from a script's."
    )
    yield "## Under offline"
    grouped = {name for group in GROUPS for name in group.model_fields}
    yield offline_list(name for name in settings.Settings.model_fields if name not in grouped)
    for group, page in GROUPS.items():
        yield f"### {group.__name__}"
        yield f"{paragraphs(group.__doc__)[0]} See {page}."
        yield offline_list(group.model_fields)

    rows = {name: policy_rows(name) for name in BUILT_IN}
    counts = Counter(row for each in rows.values() for row in each)
    yield "## Under policy"
    yield "DI-engine's further settings for a policy can be set too. Several [policies](policies.md) share these:"
    yield bullets(row for row, count in counts.items() if count >= SHARED_BY)
    for name in BUILT_IN:
        own = [row for row in rows[name] if counts[row] < SHARED_BY]
        if shared := [row[0].split()[0] for row in rows[name] if row not in own]:
            own.append(("Shared", ", ".join(shared)))
        if defaults := builder_of(entry_named(name).algorithm).offline_defaults:
            own.append(("It also sets", listed(f"offline.{key}={shown(value)}" for key, value in defaults.items())))
        yield f"### {name}"
        yield bullets(own)


def pages() -> dict[str, str]:
    parts = {"api.md": api(), "commands.md": command_line(), "settings.md": all_settings()}
    return {name: "\n\n".join([NOTICE, *filter(None, each)]) + "\n" for name, each in parts.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        (FOLDER / page).write_text(text, encoding="utf-8")
