"""The peers' side of harness.peer."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any


def take_turns(work: Callable[[], Any], count: int, warm_up: int = 3) -> None:
    for _ in sys.stdin:
        for _ in range(warm_up):
            work()
        start = time.perf_counter()
        for _ in range(count):
            work()
        print(json.dumps({"seconds": (time.perf_counter() - start) / count}), flush=True)
    os._exit(0)  # DI-engine's fetcher leaves a thread that would keep the process alive
