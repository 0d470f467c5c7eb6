"""How the command speaks: a line for a user's mistake, and none of the libraries' chatter."""

import contextlib
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from ding_ext.errors import Interrupted, OfflineError, OfflineWarning, SettingError
from ding_ext.quiet import import_quietly

#: Anything else is a fault in some code, and keeps its traceback.
EXPECTED = (OfflineError, OSError)
#: More threads than this only slow networks of the usual size.
_MOST_THREADS = 8
#: torch warns of two broadcasts that DI-engine means: quantile against quantile, and one target for an ensemble.
MEANT_BROADCASTS = (
    r"Using a target size \(torch.Size\(\[(\d+), (\d+), 1\]\)\).*\[\1, 1, \2\]",
    r"Using a target size \(torch.Size\(\[(\d+)\]\)\).*\[(?!\1,)\d+, \1\]",
)


def printable(text: object) -> str:
    """As one line. Names from users' files must not act on the terminal, nor start a line of their own."""
    controls = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\ud800-\udfff]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], str(text))


def print_lines(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)), flush=True)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def say(kind: str, text: object) -> None:
    print(f"{kind}: {printable(text)}", file=sys.stderr, flush=True)


def message_of(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error)


def exit_code(error: BaseException) -> int:
    """A shell's convention for signals, so that a scheduler can tell them from failures."""
    if isinstance(error, Interrupted) and error.reason in signal.Signals.__members__:
        return 128 + signal.Signals[error.reason]
    return 1


def show_warnings(shown: bool = True) -> None:
    say_once = lru_cache(1024)(say)  # Python forgets what it has shown whenever a library touches the filters

    def show(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        if shown and not issubclass(category, DeprecationWarning | FutureWarning):
            say_once("warning", re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message)))  # Gymnasium colours its own

    warnings.showwarning = show
    warnings.simplefilter("default", OfflineWarning)
    for pattern in MEANT_BROADCASTS:
        warnings.filterwarnings("ignore", pattern)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def limit_threads(processes: int) -> None:
    """Share the cores out, unless the user has. Call it before torch is imported."""
    os.environ.setdefault("OMP_NUM_THREADS", str(min(max(cores() // processes, 1), _MOST_THREADS)))


def uses_cuda(device: str) -> bool:
    import torch

    from ding_ext.gpu import gpu_fault, gpu_works

    if device == "cuda" and (fault := gpu_fault()) is not None:
        raise SettingError(f"--device cuda cannot be used. {fault}")
    if device == "cuda" and not torch.cuda.is_available():
        why = "This build of torch has no CUDA" if torch.version.cuda is None else "torch finds no GPU on this host"
        raise SettingError(f"--device cuda needs a GPU. {why}. Use --device cpu or auto.")
    return device != "cpu" and gpu_works()


def device_name(cuda: bool) -> str:
    import torch

    if cuda:
        return f"cuda:{torch.cuda.current_device()}"
    threads = torch.get_num_threads()
    return f"the CPU ({threads} thread{'s' * (threads > 1)})"


def import_own(names: Sequence[str]) -> None:
    """Import users' modules, from the working folder too."""
    if names:
        import_di_engine()
        from ding_ext.configure.build import import_all

        if os.getcwd() not in sys.path and not all(str(name).startswith("ding.") for name in names):
            sys.path.append(os.getcwd())
        import_all(names)


def import_di_engine() -> None:
    """It takes seconds, so a terminal is told why."""
    with contextlib.ExitStack() as after:
        if sys.stderr.isatty() and "ding" not in sys.modules:
            print("Loading DI-engine...", end="\r", file=sys.stderr, flush=True)
            after.callback(print, "\x1b[K", end="", file=sys.stderr, flush=True)
        import_quietly()
    logging.disable(logging.INFO)
