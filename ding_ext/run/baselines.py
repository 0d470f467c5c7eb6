"""What `--against` names: another run, a function, or a constant action."""

import importlib
import re
from pathlib import Path
from typing import Any

from ding_ext.errors import SettingError
from ding_ext.run.trained import load_policy
from ding_ext.settings import source_of


def baseline_named(text: str) -> tuple[Any, str]:
    """Return it as `Comparison.judge` takes it, and its name in a sentence."""
    if any(Path(each, "config.yaml").expanduser().is_file() for each in (text, text.rpartition(":")[0] or text)):
        return load_policy(*source_of(text)).actor, f"the run {text}"
    if Path(text).expanduser().is_file() and text.endswith(".pth.tar"):
        return load_policy(text).actor, f"the checkpoint {text}"
    if (module := module_in_name(text)) is None:
        return text, f"always {text}"
    function = getattr(importlib.import_module(module), name := text.rpartition(":")[2], None)
    if not callable(function):
        raise SettingError(f"The module {module} has no function {name}.")
    function = function() if isinstance(function, type) else function
    return getattr(function, "predict", function), text


def module_in_name(text: str) -> str | None:
    """The module of MODULE:FUNCTION, unless it is RUN:CHECKPOINT."""
    match = re.fullmatch(r"([A-Za-z_][\w.]*?)(?:\.py)?:[A-Za-z_]\w*", text)
    return match[1] if match and not Path(match[1], "config.yaml").is_file() else None
