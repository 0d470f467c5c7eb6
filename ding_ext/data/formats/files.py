"""From paths and addresses to the files that readers get: through folders, downloads and archives."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from ding_ext import limits
from ding_ext.atomic import atomically, cache_folder
from ding_ext.data.formats import folder, remote, served
from ding_ext.data.formats.addresses import STORES, Address
from ding_ext.data.formats.archives import Budget, is_packed, unpack
from ding_ext.data.formats.paths import Paths, Place, is_journal, located, natural, outermost
from ding_ext.data.formats.readers import lerobot, minari
from ding_ext.data.formats.readers.base import LogFile
from ding_ext.errors import DataError

#: In a folder or an archive these are passed over. Any other file there must be a log.
_NOT_LOGS = re.compile(
    r"^[._~]|^(readme|licen[cs]e|notice|thumbs\.db|desktop\.ini)|\.(md|rst|pdf|png|jpe?g|gif|mp4|py|ipynb|ya?ml|toml|crc)$",
    re.IGNORECASE,
)
#: What Hugging Face's `datasets`, and so `imitation`, saves beside its Arrow files.
_OF_ARROW = ("dataset_info.json", "state.json")
_OF_LEROBOT = "meta/info.json"


def log_files(paths: Paths, scratch: Path | None = None) -> Iterator[LogFile]:
    """A fetched or unpacked file lasts until the next is asked for. A list keeps its order; a folder is sorted."""
    for place in located(paths):
        if isinstance(place, Path):
            yield from _expanded(LogFile(place, str(place)), scratch)
        elif place.scheme not in STORES:
            yield LogFile(Path(os.devnull), str(place), database=place)
        else:
            for address in _logs_at(place):
                with fetched(address, scratch) as path:
                    yield from _expanded(LogFile(path, str(address)), scratch)


def places_of_logs(paths: Paths) -> list[Place]:
    """The logs that these name, with none opened. A dataset that is a folder counts as one, as does a database."""
    found: list[Place] = []
    for place in located(paths):
        found += _logs_in(place.absolute()) if isinstance(place, Path) else _logs_at(place)
    return found


def is_converted(path: str) -> bool:
    (place, *_) = located(path)
    if isinstance(place, Path):
        return folder.is_ours(place)
    return place.scheme in STORES and folder.MANIFEST in remote.files_under(remote.matches(place)[0])


@contextmanager
def fetched(place: Place, scratch: Path | None = None) -> Iterator[Path]:
    """Give one log as a local file or folder of the same name."""
    if isinstance(place, Path):
        yield place
        return
    files = remote.files_under(place)
    if _OF_LEROBOT in files:  # its videos are read as training goes on, so they must last
        yield _cached(files)
        return
    with tempfile.TemporaryDirectory(prefix="ding_ext-", dir=scratch) as temporary:
        target = Path(temporary, place.name.strip(".")[-100:] or "log")
        for name, file in files.items():
            remote.download(file, target / name)
        yield target


def _cached(files: dict[str, Address]) -> Path:
    listing = repr([(file, file.size, file.version) for file in files.values()])
    target = cache_folder("datasets") / hashlib.sha256(listing.encode()).hexdigest()[:32]
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            with atomically(target) as draft:
                for name, file in files.items():
                    remote.download(file, draft / name)
    return target


def _logs_at(address: Address) -> list[Address]:
    if address.scheme not in STORES:
        return [address]
    matches = {Path(each.url): each for each in remote.matches(address)}
    return [log for path in outermost(set(matches)) for log in _logs_under(matches[path])]


def _logs_under(prefix: Address) -> list[Address]:
    """The rules for folders are applied to an outline of the prefix, made of empty files."""
    files = remote.files_under(prefix)
    if "" in files:
        return [files[""]]
    with tempfile.TemporaryDirectory(prefix="ding_ext-") as outline:
        by_path = {Path(outline, name): file for name, file in files.items()}
        for path in by_path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        logs = _logs_in(Path(outline))
    root = prefix.url.rstrip("/")
    return [by_path.get(log) or Address(root + str(log).removeprefix(outline)) for log in logs]


def _logs_in(path: Path) -> list[Path]:
    if not path.is_dir() or _is_one_log(path):
        return [path]
    return [log for child in _children(path) for log in _logs_in(child)]


def _is_one_log(path: Path) -> bool:
    return folder.is_ours(path) or served.is_served(path) or lerobot.is_dataset(path) or bool(minari.data_folder(path))


def _children(path: Path) -> Iterator[Path]:
    children = set(path.iterdir())
    for child in sorted(children, key=natural):
        circular = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
        describes_arrow = child.name in _OF_ARROW and any(path.glob("*.arrow"))
        if not (_NOT_LOGS.search(child.name) or circular or describes_arrow or is_journal(child, children)):
            yield child


def _expanded(source: LogFile, scratch: Path | None, budget: Budget | None = None, depth: int = 0) -> Iterator[LogFile]:
    if source.path.is_dir():
        if _is_one_log(source.path):
            yield source
            return
        for path in _children(source.path):
            yield from _expanded(
                LogFile(path, f"{source.name}/{path.name}", source.packed_size), scratch, budget, depth
            )
    elif not source.path.is_file():
        raise DataError(f"{source.name} is not a regular file. Save its content to one first.")
    elif is_packed(source):
        limits.ARCHIVE_DEPTH.check(depth + 1, f"{source.name} is an archive more than {{}} deep.")
        budget = budget or Budget(source)
        with tempfile.TemporaryDirectory(prefix="ding_ext-", dir=scratch) as temporary:
            unpacked = LogFile(unpack(source, Path(temporary), budget), source.name, budget.size)
            yield from _expanded(unpacked, scratch, budget, depth + 1)
    else:
        yield source
