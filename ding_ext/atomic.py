"""Files and folders that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ding_ext.errors import SettingError


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """Give a path to write a file or folder at; it is synced and takes the target's name if the block succeeds."""
    with _made(target.parent), _named(target):
        scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", suffix=".partial", dir=target.parent))
        draft = scratch / target.name
        try:
            yield draft
            for path in [*draft.rglob("*"), draft]:
                _sync(path)
            os.replace(draft, target)
            _sync(target.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _made(folder: Path) -> Iterator[None]:
    """Make the folder and those above it. Those that were new and are empty afterwards are removed again."""
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for each in new:
            with suppress(OSError):
                each.rmdir()


@contextmanager
def _named(target: Path) -> Iterator[None]:
    """Report a failure to write under the name that the user knows."""
    try:
        yield
    except OSError as error:
        if error.errno is None or not (error.filename is None or ".partial" in str(error.filename)):
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(target)) from None


def require_writable(folder: Path) -> None:
    """Fail now rather than after the work that is to be written there."""
    with _made(folder):
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(folder)) from None


def require_new(target: Path) -> None:
    if target.exists() or target.is_symlink():
        raise SettingError(f"{target} exists already. Name a new one.")
    require_writable(target.absolute().parent)


def remove_drafts(folder: Path) -> None:
    """Remove what killed writers left behind. The caller must be the folder's only writer."""
    for scratch in folder.glob(".*.partial"):
        shutil.rmtree(scratch, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
