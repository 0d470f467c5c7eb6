"""Unpacks compressed files and archives, within the limits."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from ding_ext import limits
from ding_ext.data.formats.readers.base import HEAD_BYTES, LogFile
from ding_ext.data.formats.sniff import may_be_a_log, packing_of, seems_to_be
from ding_ext.errors import DataError, describe

_OPENERS: dict[str, Callable[[Path], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda path: pa.input_stream(path, compression="zstd"),
}
_DAMAGE = (EOFError, OSError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.ReadError)


class Budget:
    """What one file may unpack to, with the archives inside it."""

    def __init__(self, source: LogFile) -> None:
        self.size = source.path.stat().st_size
        self._name = source.name
        self._spent = 0

    def spend(self, size: int) -> None:
        self._spent += size
        what = f"{self._name} unpacks to more than {{}} bytes."
        limits.BYTES.check(self._spent, what, limits.ARCHIVE_EXPANSION * self.size)


def is_packed(source: LogFile) -> bool:
    """Workbooks, npz files and those of torch.save are zips too, and have readers of their own."""
    names = source.zip_names
    ours = names and (all(name.endswith(".npy") for name in names) or any(name.endswith("/data.pkl") for name in names))
    is_document = "[Content_Types].xml" in names or "content.xml" in names
    return packing_of(source.head) is not None and not ours and not is_document


def unpack(source: LogFile, scratch: Path, budget: Budget) -> Path:
    """Return the file or folder that it holds."""
    kind = packing_of(source.head)
    try:
        if kind in _OPENERS:
            return _decompress(source, kind, scratch / "unpacked", budget)
        (_unzip if kind == "zip" else _untar)(source, scratch, budget)
        return scratch
    except DataError:
        raise
    except Exception as error:
        if isinstance(error, _DAMAGE) and not getattr(error, "errno", None):
            raise DataError(f"{source.name} seems to be a {kind} file that is cut off or damaged ({error}).") from None
        raise DataError(f"{source.name} cannot be unpacked. {describe(error)}") from None


def _decompress(source: LogFile, kind: str, target: Path, budget: Budget) -> Path:
    with _OPENERS[kind](source.path) as packed, target.open("wb") as out:
        block = packed.read(HEAD_BYTES)
        if not may_be_a_log(block):
            raise DataError(f"{source.name} is {kind} of what seems to be {seems_to_be(block)}, not of a log.")
        while block:
            budget.spend(len(block))
            out.write(block)
            block = packed.read(1 << 22)
    return target


def _unzip(source: LogFile, scratch: Path, budget: Budget) -> None:
    with zipfile.ZipFile(source.path) as archive:
        members = archive.infolist()
        limits.FILES.check(len(members), f"{source.name} holds more than {{}} files.")
        budget.spend(sum(member.file_size for member in members))  # zipfile reads no more than is declared
        archive.extractall(scratch)


def _untar(source: LogFile, scratch: Path, budget: Budget) -> None:
    with source.path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            limits.FILES.check(count, f"{source.name} holds more than {{}} files.")
            if not (member.isfile() or member.isdir()):
                raise DataError(f"{source.name} holds {member.name}, which is a link or a device. Pack files alone.")
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end
            raise EOFError("its end is not marked")
        budget.spend(max(sum(member.size for member in archive) - archive.offset, 0))  # only sparse files add any
        archive.extractall(scratch, filter="data")
