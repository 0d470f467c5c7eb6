"""Times contenders side by side. They take turns, so that a machine whose speed drifts treats all alike."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
#: One turn: it does some work, and gives the seconds that one item took.
Turn = Callable[[], float]


def peer_command(script: str, *arguments: Any) -> list[str]:
    python = Path(os.environ.get("PEERS", HERE.parent / ".peers")) / "bin" / "python"
    if not python.exists():
        sys.exit("d3rlpy and TorchRL run from an environment of their own. Build it with `make peers`.")
    return [str(python), str(HERE / "peers" / script), *map(str, arguments)]


@contextmanager
def peer(script: str, *arguments: Any) -> Iterator[Turn]:
    """A contender in the peers' environment. It sets itself up, then takes a turn for each line that it reads."""
    pipes: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(peer_command(script, *arguments), **pipes) as process:

        def turn() -> float:
            print(file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith('{"seconds"'):
                    return json.loads(line)["seconds"]
            raise RuntimeError(f"{script} has ended.")

        turn()
        yield turn


def repeated(work: Callable[[], Any], count: int) -> Turn:
    def turn() -> float:
        start = time.perf_counter()
        for _ in range(count):
            work()
        return (time.perf_counter() - start) / count

    return turn


def through_task(middleware: Callable[[], list[Any]], steps: int, warm_up: int) -> Turn:
    """Steps of `task.run`, after the first few."""
    from ding.framework import OfflineRLContext, task

    def turn() -> float:
        with task.start(ctx=OfflineRLContext()):
            for each in middleware():
                task.use(each)
            if warm_up:
                task.run(max_step=warm_up)
                task.finish = False
            start = time.perf_counter()
            task.run(max_step=steps)
            return (time.perf_counter() - start) / steps

    return turn


def compare(contenders: Mapping[str, Turn], rounds: int) -> dict[str, float]:
    """The median of each contender's turns."""
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, turn in contenders.items():
            turns[name].append(turn())
    return {name: statistics.median(seconds) for name, seconds in turns.items()}


def print_table(title: str, seconds: Mapping[str, float], unit: str, against: str = "ours") -> None:
    scale = {"µs": 1e6, "ms": 1e3, "s": 1}[unit]
    print(f"\n| {title} | {unit} | a second | time, against {against} |\n|---|---|---|---|")
    for name, each in seconds.items():
        print(f"| {name} | {each * scale:,.2f} | {1 / each:,.1f} | {each / seconds[against]:.2f} |", flush=True)


def quiet_single_thread() -> None:
    os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="disabled")
    from ding_ext.cli.console import import_di_engine

    import_di_engine()
