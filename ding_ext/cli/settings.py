"""What `ding-ext settings` prints."""

import json
from collections.abc import Iterator
from typing import Any

from ding_ext.algorithms.adapter import builder_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.registry import entry_named, learns_mixed, named_algorithms
from ding_ext.cli.console import print_lines
from ding_ext.settings import Settings


def show(name: str | None) -> None:
    print_lines(_overview() if name is None else _of_algorithm(name, entry_named(name).algorithm))


def _overview() -> Iterator[str]:
    yield "Algorithms, and their actions. For the settings of one: ding-ext settings NAME"
    for name, algorithm in named_algorithms().items():
        yield f"  {name:<14}{algorithm.actions}{', mixed' if learns_mixed(algorithm) else ''}"
    yield ""
    yield "Settings of every run, with their defaults in a script. Change one with --set NAME=VALUE."
    for name, field in Settings.model_fields.items():
        yield f"  offline.{name} = {shown(field.default)}"
        yield f"      {field.description}"


def _of_algorithm(name: str, algorithm: type[Algorithm]) -> Iterator[str]:
    if not algorithm.settings:
        yield f"{name} declares no settings. Those in its class's `config` can be set under `policy`."
        return
    yield f"Settings of {name}, with the command's defaults. Change one with --set NAME=VALUE."
    for key, setting in algorithm.settings.items():
        yield f"  policy.{key} = {shown(setting.default)}  ({setting.allowed})"
        yield f"      {setting.help}"
    for key, default in builder_of(algorithm).offline_defaults.items():
        yield f"  offline.{key} = {shown(default)}"
        yield f"      {Settings.model_fields[key].description}"


def shown(default: Any) -> str:
    return "from the log" if callable(default) else "None" if default is None else json.dumps(default, default=repr)
