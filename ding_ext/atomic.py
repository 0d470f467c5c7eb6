"""Files and folders that appear whole or not at all, and locks that give a folder one writer."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from ding_ext.errors import RunError, SettingError

LOCK = ".lock"
#: A writer holds this lock in its draft's folder.
_DRAFT_LOCK = ".ding_ext.lock"


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """Give a path to write a file or folder at; it is synced and takes the target's name if the block succeeds."""
    with _made(target.parent), _named(target):
        remove_drafts(target.parent)
        scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", suffix=".partial-new", dir=target.parent))
        try:
            with FileLock(scratch / _DRAFT_LOCK):
                # It gets the name that `remove_drafts` looks for only once it is locked.
                scratch = scratch.rename(scratch.with_suffix(".partial"))
                draft = scratch / target.name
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


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ding_ext", kind)


def require_writable(folder: Path) -> None:
    """Fail now rather than after the work that is to be written there."""
    with _made(folder):
        remove_drafts(folder)
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(folder)) from None


def require_new(target: Path) -> None:
    if target.exists() or target.is_symlink():
        raise SettingError(f"{target} exists already. Name a new one.")
    require_writable(target.absolute().parent)


def remove_drafts(folder: Path) -> None:
    """Remove the drafts that killed writers left in a folder. A live writer holds its draft's lock."""
    for scratch in folder.glob(".*.????????.partial"):
        with suppress(OSError):  # which includes a lock that is held
            if _is_draft(scratch):
                with FileLock(scratch / _DRAFT_LOCK, timeout=0):
                    pass
                shutil.rmtree(scratch)


def _is_draft(scratch: Path) -> bool:
    """One with no lock file holds nothing but its target, and temporary folders."""
    target = scratch.name[1:].rsplit(".", 2)[0]
    names = os.listdir(scratch)
    return _DRAFT_LOCK in names or all(name == target or name.startswith("tmp") for name in names)


def lock_folder(folder: Path, writer: str = "job") -> BaseFileLock:
    """Make this process the folder's one writer, until it releases the lock or ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise RunError(f"Another {writer} is writing to {folder}.") from None
    return lock


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
