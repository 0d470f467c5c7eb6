"""The public surface is what the docs show: every name in them exists, and every public name is in them.

A member of a class is public only if the docs show it. The others serve our own modules.
"""

import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pytest
from ding.entry.cli_ditask import cli_ditask

import ding_ext
from ding_ext.cli.main import commands
from ding_ext.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text().replace("\\\n", "") for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}
#: The first describes our own modules, and the second the flags of the benchmarks' scripts.
MANUAL = "\n".join(text for page, text in PAGES.items() if page.name not in ("architecture.md", "benchmarks.md"))
CODE = "\n".join(re.findall(r"(?s)```.*?```|`[^`]+`", MANUAL))
PUBLIC = {name: getattr(ding_ext, name) for name in ding_ext.__all__}
#: What the docs call instances of our classes.
INSTANCES = {"policy": typing.get_type_hints(ding_ext.fit)["return"], "evaluator": ding_ext.OfflineEvaluator}


def flags_of(command):
    return {flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag.startswith("--")}


FLAGS = {flag for command in commands.commands.values() for flag in flags_of(command)}


def shown(pattern, text=CODE):
    found = set(re.findall(pattern, text))
    assert found, pattern
    return found


def exists(dotted):
    try:
        pkgutil.resolve_name(dotted)
    except (AttributeError, ImportError):
        return False
    return True


def test_every_public_name_is_in_the_docs():
    assert set(PUBLIC) - shown(r"\w+") == set()


def test_every_command_flag_and_setting_is_in_the_docs():
    assert shown(r"ding-ext ([a-z]+)") == set(commands.commands)
    assert FLAGS - shown(r"--[a-z-]+") == set()
    assert set(Settings.model_fields) - shown(r"\w+") == set()


def test_the_python_names_in_the_docs_exist():
    imported = {name for names in shown(r"from ding_ext import (.*)") for name in names.split(", ")}
    members = {name for name in shown(r"\b[A-Z]\w+(?:\.\w+)+") if name.partition(".")[0] in PUBLIC}
    dotted = shown(r"\bding_ext\.(\w+(?:\.\w+)*)") - {"json"}  # ding_ext.json is a file
    assert [name for name in imported | members | dotted if not exists(f"ding_ext.{name}")] == []
    assert {name.partition(".")[0] for name in imported | dotted} - {*PUBLIC, "__all__"} == set()


@pytest.mark.parametrize("instance", INSTANCES)
def test_the_methods_in_the_docs_exist(instance):
    assert [name for name in shown(rf"(?<![\w.]){instance}\.(\w+)\(") if not hasattr(INSTANCES[instance], name)] == []


def test_the_keyword_arguments_in_the_docs_exist():
    unknown = []
    for name, arguments in shown(rf"\b({'|'.join(PUBLIC)})\(([^()]*)"):
        function = PUBLIC[name].__init__ if inspect.isclass(PUBLIC[name]) else PUBLIC[name]
        parameters = inspect.signature(function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            unknown += [(name, keyword) for keyword in re.findall(r"(\w+)=", arguments) if keyword not in parameters]
    assert unknown == []


def test_the_flags_and_settings_in_the_docs_exist():
    for name, line in shown(r"ding-ext ([a-z]+)([^`#|\n]*)"):
        assert set(re.findall(r"--[a-z-]+", line)) <= flags_of(commands.commands[name]), f"ding-ext {name}{line}"
    assert shown(r"`(--[a-z-]+)") - FLAGS - flags_of(cli_ditask) == {"--help"}
    assert shown(r"\boffline\.(\w+)") - set(Settings.model_fields) == set()
