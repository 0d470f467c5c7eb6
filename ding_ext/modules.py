"""Several policies in one job, each under a module id. A single policy is the one module with no name."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ding_ext.errors import DataError, SettingError, suggestion
from ding_ext.protocols import Config
from ding_ext.settings import merged

SOLE = ""


def by_module(given: Any, what: str) -> dict[str, Any]:
    """In the order of the ids, so that processes which list them differently still work alike."""
    if not isinstance(given, Mapping) or any(hasattr(value, "shape") for value in given.values()):
        return {SOLE: given}
    if not given:
        raise SettingError(f"The mapping from module id to {what} is empty.")
    for module, value in given.items():
        if not isinstance(module, str) or not module or "/" in module:
            raise SettingError(f"A module id is a name with no slash in it, not {module!r}.")
        if value is None or (isinstance(value, list | tuple) and not value):
            raise SettingError(f"Module {module!r} has no {what}.")
    return dict(sorted(given.items()))


def require_known(modules: Collection[str], known: Collection[str], what: str, lacking: str) -> None:
    if (SOLE in modules) != (SOLE in known) and modules:
        raise SettingError(f"Give both {what} and {lacking} as mappings from module id, or neither.")
    if unknown := [module for module in modules if module not in known]:
        raise SettingError(f"Module {unknown[0]!r} has {what}, but no {lacking}.{suggestion(unknown[0], known)}")


@contextmanager
def blamed(module: str) -> Iterator[None]:
    try:
        yield
    except (DataError, SettingError) as error:
        if module == SOLE:
            raise
        raise type(error)(f"Module {module!r}: {error}") from None


def config_for(cfg: Config, module: str) -> Mapping[str, Any]:
    """`cfg.modules[module]` overrides the job's config; its `policy` replaces the job's whole."""
    own = (cfg.get("modules") or {}).get(module)
    return cfg if own is None else {**cfg, **own, **merged(*({"offline": c.get("offline") or {}} for c in (cfg, own)))}


def prefixed(module: str, metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{module}/{name}" if module else name: value for name, value in metrics.items()}


def within_module(setting: str) -> str:
    """`modules.ID.policy.x` as `policy.x`."""
    return re.sub(r"^modules\..+?\.(?=policy\.|offline\.)", "", setting)
