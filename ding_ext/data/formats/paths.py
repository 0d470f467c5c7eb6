"""What the user points at: files, folders, globs and Minari ids. It imports nothing slow."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def located(paths: Paths) -> list[Path]:
    """A list keeps its order, and a glob's matches are sorted."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    return [path for each in given for path in _located(os.fspath(each))]


def natural(path: Path) -> list[list[int | str]]:
    """A key that puts day2 before day10."""
    return [
        [int(run) if index % 2 else run for index, run in enumerate(re.split(r"([0-9]+)", part))] for part in path.parts
    ]


def absolute(paths: Paths) -> list[str]:
    """The same from any working folder. A Minari id is not a path, and stays."""
    given = [os.path.expanduser(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    return [os.path.abspath(each) if os.path.exists(each) or glob.has_magic(each) else each for each in given]


def _located(text: str) -> list[Path]:
    path = Path(text).expanduser()
    if text and path.exists():
        return [path]
    if matches := glob.glob(str(path), recursive=True) if glob.has_magic(text) else []:
        found = {Path(match) for match in matches}
        return sorted((each for each in found if not found.intersection(each.parents)), key=natural)
    if re.fullmatch(r"[\w./-]+-v\d+", text) and not path.is_absolute():
        if (cached := minari_cache() / text).is_dir():
            return [cached]
        raise FileNotFoundError(f"{text} is no file, and no dataset in {minari_cache()}. Try: minari download {text}")
    raise FileNotFoundError(
        f"No file matches {text}." if glob.has_magic(text) else f"There is no file or folder {text!r}."
    )


def minari_cache() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser().absolute()
