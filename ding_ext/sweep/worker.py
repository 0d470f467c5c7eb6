"""Runs one `ding-ext` command for a sweep, on one run's folder: python -m ding_ext.sweep.worker RUN ARGUMENT..."""

import os
import runpy
import signal
import sys
import threading
from pathlib import Path

from filelock import FileLock


def _stop_with_the_sweep() -> None:
    """Its end closes our input, however it came about. A run that is stopped saves itself."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    with FileLock(Path(sys.argv.pop(1), ".sweep.lock")):  # the worker of a sweep that was killed may still be saving
        runpy.run_module("ding_ext", run_name="__main__")
