"""Errors whose message is meant for the user. The command line prints them without a traceback."""

import difflib
import warnings
from collections.abc import Iterable


class OfflineError(Exception):
    """The base of every error that ding_ext raises on purpose."""


class DataError(OfflineError, ValueError):
    """A log cannot be read, or does not hold what is needed."""


class SettingError(OfflineError, ValueError):
    """A setting or an argument is wrong."""


class StorageError(OfflineError, RuntimeError):
    """A server did not give the log. That says nothing about the log itself, so a stream does not skip it."""


class RunError(OfflineError, RuntimeError):
    """Training cannot go on, or a run's folder cannot be used."""


class JobError(OfflineError, RuntimeError):
    """The processes of a job did not meet, disagree, or lost one of their number."""


class Interrupted(OfflineError):
    """A signal, or the loss of the launcher, stopped the run at the end of a step."""

    def __init__(self, reason: str, train_iter: int, saved: bool) -> None:
        super().__init__(reason, train_iter, saved)
        self.reason = reason

    def __str__(self) -> str:
        reason, train_iter, saved = self.args
        outcome = "It is saved: go on with --resume (offline.resume)." if saved else "There is no OfflineCheckpointer."
        return f"Stopped by {reason} after update {train_iter}. {outcome}"


class OfflineWarning(UserWarning):
    """Something looks wrong, and the work goes on."""


def warn(message: str) -> None:
    warnings.warn(message, OfflineWarning, stacklevel=3)


def warn_once(message: str) -> None:
    """From one place, so that Python shows it once though several parts of a job say it."""
    warnings.warn(message, OfflineWarning, stacklevel=1)


def suggestion(name: str, known: Iterable[str], likeness: float = 0.5) -> str:
    """A sentence that offers the nearest known name, or nothing when none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=likeness)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def describe(error: BaseException) -> str:
    """The cause in one phrase, with the type where the text alone would not say it."""
    if isinstance(error, OfflineError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
