"""What the user points at: files, folders, globs, addresses and Minari ids. It imports nothing slow."""

import glob
import os
import re
from collections.abc import Sequence, Set
from pathlib import Path

from ding_ext.data.formats.addresses import Address, hidden, is_address, remember, revealed

Paths = str | os.PathLike[str] | Address | Sequence[str | os.PathLike[str] | Address]
Place = Path | Address


def located(paths: Paths) -> list[Place]:
    """A list keeps its order, and a glob's matches are sorted. No server is asked anything."""
    places: list[Place] = []
    for each in _given(paths):
        places += [each] if isinstance(each, Address) else _located(each)
    return places


def stored_size(place: Place) -> int:
    """It is 0 for a folder, and for a file on the web."""
    if isinstance(place, Address):
        return place.size
    return place.stat().st_size if place.is_file() else 0


def is_journal(path: Path, siblings: Set[Path]) -> bool:
    """Whether it is one of the files that SQLite keeps beside a database."""
    database, _, ending = str(path).rpartition("-")
    return ending in ("wal", "shm", "journal") and Path(database) in siblings


def outermost(matches: Set[Path]) -> list[Path]:
    """Sort a glob's matches, without those that are part of another."""
    own = (each for each in matches if matches.isdisjoint(each.parents) and not is_journal(each, matches))
    return sorted(own, key=natural)


def natural(path: Path) -> list[list[int | str]]:
    """A key that puts day2 before day10."""
    return [
        [int(run) if index % 2 else run for index, run in enumerate(re.split(r"([0-9]+)", part))] for part in path.parts
    ]


def absolute(paths: Paths) -> list[str]:
    """As they are stored: the same from any working folder, and with no secrets. A Minari id stays as it is."""
    given = [each.url if isinstance(each, Address) else os.path.expanduser(each) for each in _given(paths)]
    remember(list(filter(is_address, given)))
    return [hidden(each) if is_address(each) else _absolute(each) for each in given]


def _absolute(text: str) -> str:
    return os.path.abspath(text) if os.path.exists(text) or glob.has_magic(text) else text


def _given(paths: Paths) -> list[str | Address]:
    """SQLAlchemy's address for an SQLite file becomes the file's path."""
    given = [paths] if isinstance(paths, str | os.PathLike | Address) else paths
    sqlite = re.compile(r"^sqlite(?:\+\w+)?:///([^?]*).*")
    return [each if isinstance(each, Address) else sqlite.sub(r"\1", os.fspath(each)) for each in given]


def _located(text: str) -> Sequence[Place]:
    if is_address(text):
        return [revealed(text)]
    path = Path(text).expanduser()
    if text and path.exists():
        return [path]
    if matches := glob.glob(str(path), recursive=True) if glob.has_magic(text) else []:
        return outermost({Path(match) for match in matches})
    if re.fullmatch(r"[\w./-]+-v\d+", text) and not path.is_absolute():
        if (cached := minari_cache() / text).is_dir():
            return [cached]
        raise FileNotFoundError(f"{text} is no file, and no dataset in {minari_cache()}. Try: minari download {text}")
    shown = hidden(text)  # it may be a mistyped address
    raise FileNotFoundError(
        f"No file matches {shown}." if glob.has_magic(text) else f"There is no file or folder {shown!r}."
    )


def minari_cache() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser().absolute()
