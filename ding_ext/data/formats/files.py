"""From paths to the files that readers get: through folders, gzip and zip."""

import gzip
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ding_ext import limits
from ding_ext.data.formats import folder
from ding_ext.data.formats.paths import Paths, located, natural
from ding_ext.data.formats.readers import lerobot, minari
from ding_ext.data.formats.readers.base import HEAD_BYTES, LogFile
from ding_ext.data.formats.sniff import may_be_a_log, seems_to_be
from ding_ext.errors import DataError, describe

#: In a folder or an archive these are passed over. Any other file there must be a log.
_NOT_LOGS = re.compile(
    r"^[._~]|^(readme|licen[cs]e|notice|thumbs\.db|desktop\.ini)|\.(md|rst|pdf|png|jpe?g|gif|mp4|py|ipynb|ya?ml|toml|crc)$",
    re.IGNORECASE,
)
#: What Hugging Face's `datasets`, and so `imitation`, saves beside its Arrow files.
_OF_ARROW = ("dataset_info.json", "state.json")


def log_files(paths: Paths, scratch: Path | None = None) -> Iterator[LogFile]:
    """An unpacked file lasts until the next is asked for. A list keeps its order; a folder or glob is sorted."""
    for path in located(paths):
        yield from _expanded(LogFile(path, str(path)), _Budget(path, scratch), depth=0)


def listed(paths: Paths) -> list[Path]:
    """The logs that these name, with none opened. A dataset that is a folder counts as one."""
    return [log.absolute() for path in located(paths) for log in _logs_in(path)]


def _logs_in(path: Path) -> list[Path]:
    if not path.is_dir() or _is_one_log(path):
        return [path]
    return [log for child in _children(path) for log in _logs_in(child)]


def _is_one_log(path: Path) -> bool:
    return folder.is_ours(path) or lerobot.is_dataset(path) or bool(minari.data_folder(path))


def _children(path: Path) -> Iterator[Path]:
    for child in sorted(path.iterdir(), key=natural):
        circular = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
        describes_arrow = child.name in _OF_ARROW and any(path.glob("*.arrow"))
        if not (_NOT_LOGS.search(child.name) or circular or describes_arrow):
            yield child


class _Budget:
    def __init__(self, path: Path, scratch: Path | None) -> None:
        self.scratch, self.size, self._name, self._spent = scratch, path.stat().st_size, path, 0

    def spend(self, size: int) -> None:
        self._spent += size
        what = f"{self._name} unpacks to more than {{}} bytes."
        limits.BYTES.check(self._spent, what, limits.ARCHIVE_EXPANSION * self.size)


def _expanded(source: LogFile, budget: _Budget, depth: int) -> Iterator[LogFile]:
    if source.path.is_dir():
        if _is_one_log(source.path):
            yield source
            return
        for path in _children(source.path):
            inner = budget if depth else _Budget(path, budget.scratch)
            yield from _expanded(LogFile(path, f"{source.name}/{path.name}", source.packed_size), inner, depth)
    elif not source.path.is_file():
        raise DataError(f"{source.name} is not a regular file. Save its content to one first.")
    elif source.head.startswith(b"\x1f\x8b") or _is_archive(source):
        limits.ARCHIVE_DEPTH.check(depth + 1, f"{source.name} is an archive more than {{}} deep.")
        with tempfile.TemporaryDirectory(prefix="ding_ext-", dir=budget.scratch) as scratch:
            unpacked = LogFile(_unpack(source, Path(scratch), budget), source.name, budget.size)
            yield from _expanded(unpacked, budget, depth + 1)
    else:
        yield source


def _is_archive(source: LogFile) -> bool:
    """npz files and those of torch.save are zips too, and have readers of their own."""
    names = source.zip_names
    ours = names and (all(name.endswith(".npy") for name in names) or any(name.endswith("/data.pkl") for name in names))
    return source.head.startswith(b"PK\x03\x04") and not ours and "[Content_Types].xml" not in names


def _unpack(source: LogFile, scratch: Path, budget: _Budget) -> Path:
    kind = "zip" if source.head.startswith(b"PK") else "gzip"
    try:
        if kind == "gzip":
            with gzip.open(source.path) as packed:
                head = packed.read(HEAD_BYTES)
                if not may_be_a_log(head):
                    raise DataError(f"{source.name} is gzip of what seems to be {seems_to_be(head)}, not of a log.")
                packed.seek(0)
                _copy(packed, scratch / "unpacked", budget)
            return scratch / "unpacked"
        with zipfile.ZipFile(source.path) as archive:
            members = archive.infolist()
            limits.FILES.check(len(members), f"{source.name} holds more than {{}} files.")
            budget.spend(sum(member.file_size for member in members))  # zipfile reads no more than is declared
            archive.extractall(scratch)
        return scratch
    except DataError:
        raise
    except (EOFError, zlib.error, zipfile.BadZipFile, gzip.BadGzipFile, ValueError) as error:
        raise DataError(f"{source.name} seems to be a {kind} file that is cut off or damaged ({error}).") from None
    except Exception as error:
        raise DataError(f"{source.name} cannot be unpacked. {describe(error)}") from None


def _copy(packed: IO[bytes] | gzip.GzipFile, target: Path, budget: _Budget) -> None:
    with target.open("wb") as out:
        while block := packed.read(1 << 22):
            budget.spend(len(block))
            out.write(block)
