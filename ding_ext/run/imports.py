"""A module that a stored run or sweep names is imported only if the user names it too."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ding_ext.errors import SettingError
from ding_ext.settings import lookup

#: DI-engine writes these packages' modules into every config's `import_names`, to register stock models.
_STOCK = ("ding.model.", "ding.policy.", "ding_ext.algorithms.")


def modules_named(cfg: Mapping[str, Any]) -> Iterator[str]:
    """The Python modules that training with this config would import, apart from the stock ones."""
    yield from (name for name in _import_names(cfg.get("policy")) if not name.startswith(_STOCK))
    for setting in ("offline.env", "offline.online_env"):
        if isinstance(env := lookup(cfg, setting), str | bytes):
            module, colon, _ = os.fsdecode(env).partition(":")
            if colon:
                yield module


def _import_names(section: Any) -> Iterator[str]:
    for key, value in section.items() if isinstance(section, Mapping) else ():
        if key == "import_names" and value:
            yield from map(str, value if isinstance(value, list | tuple | Mapping) else [value])
        else:
            yield from _import_names(value)


def require_trusted(configs: Iterable[Mapping[str, Any]], trusted: Collection[str], source: Path) -> None:
    """Refuse settings from the file `source` that would import a module which the user has not named."""
    named = dict.fromkeys(name for cfg in configs for name in modules_named(cfg))
    if untrusted := [name for name in named if name not in trusted]:
        flags = " ".join(f"--import {name}" for name in untrusted)
        raise SettingError(f"{source} names Python code to run. If you trust it, add: {flags}")
