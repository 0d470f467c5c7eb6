"""Reads a config, in Python or YAML."""

import re
import runpy
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import yaml

from ding_ext.errors import DataError, SettingError, describe
from ding_ext.limits import CONFIG_BYTES, CONFIG_VALUES
from ding_ext.settings import merged, nested

Config = dict[str, Any]
#: Whose defaults fill what a config leaves out: ours, DI-engine's, or none, as a run's own config is complete.
Origin = Literal["ours", "DI-engine", "run"]


class _Loader(yaml.SafeLoader):
    _values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """An alias counts as all that it stands for, as aliases can make a short file endless."""
        before, is_alias = self._values, self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        if is_alias:
            self._values += getattr(node, "size", CONFIG_VALUES.value)  # one that holds itself has none yet
        else:
            self._values += 1
            node.size = self._values - before
        CONFIG_VALUES.check(self._values, "It expands to more than {} values.")
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<" and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1, which PyYAML follows, takes 3e-4 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def parse_value(text: str) -> Any:
    try:
        return None if text == "None" else yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError):
        return text


def assigned(assignments: Iterable[str]) -> Config:
    """The settings of `--set KEY=VALUE`."""
    layers = []
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise SettingError(f"--set takes KEY=VALUE, such as policy.learn.batch_size=128, not {assignment!r}.")
        layers.append(nested(key.strip(), parse_value(value)))
    return merged(*layers)


def read_python(path: Path) -> tuple[Config, bool]:
    """The config, and whether it is a complete one of DI-engine's, with a `create_config`."""
    sys.path.insert(0, str(path.parent.absolute()))
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise SettingError(f"{path} failed to run. {describe(error)}") from None
    if not isinstance(names.get("main_config"), Mapping):
        raise SettingError(f"{path} defines no main_config.")
    creation = {"policy": names.get("create_config", {}).get("policy", {})}
    return merged(creation, names["main_config"]), "create_config" in names


def read_yaml(path: Path) -> Config:
    try:
        CONFIG_BYTES.check(path.stat().st_size, "It has more than {} bytes, which is too many for a config.")
        content = path.read_bytes()
        try:
            found = yaml.load(content, _Loader)  # it knows UTF-8 and UTF-16
        except yaml.reader.ReaderError:
            found = yaml.load(content.decode("cp1252", "replace").rstrip("\x1a"), _Loader)
    except DataError as error:
        raise SettingError(f"{path}: {error}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        hints = {b"\t": " YAML is indented with spaces, not tabs.", b"\xc2\xa0": " The file has no-break spaces in it."}
        hint = "".join(text for character, text in hints.items() if character in content)
        raise SettingError(f"{path}{where} is not valid YAML: {getattr(error, 'problem', error)}.{hint}") from None
    if not isinstance(found, dict):
        raise SettingError(f"{path} must hold a mapping of settings, such as `offline: {{steps: 5000}}`.")
    return undotted(found)


def undotted(config: dict[Any, Any]) -> Config:
    """`learn.batch_size: 64` means what it does after --set. A heading with nothing under it sets nothing."""
    empty_headings = ("policy", "offline", "model", "learn", "collect", "eval")
    return merged(
        *(
            nested(str(key), undotted(value) if isinstance(value, dict) else value)
            for key, value in config.items()
            if value is not None or key not in empty_headings
        )
    )
