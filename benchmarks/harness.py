"""Times contenders side by side. They take turns, so that a machine whose speed drifts treats all alike."""

import ctypes
import gc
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

import numpy as np

HERE = Path(__file__).parent
#: One turn: it does some work, and gives the seconds that one item took.
Turn = Callable[[], float]


def peer_command(script: str, *arguments: Any, here: bool = False) -> list[str]:
    python = Path(sys.executable) if here else Path(os.environ.get("PEERS", HERE.parent / ".peers")) / "bin" / "python"
    if not python.exists():
        sys.exit("d3rlpy and TorchRL run from an environment of their own. Build it with `make peers`.")
    return [str(python), str(HERE / "peers" / script), *map(str, arguments)]


@contextmanager
def peer(script: str, *arguments: Any, here: bool = False) -> Iterator[Turn]:
    """A contender in the peers' environment, or with `here` in ours. It takes a turn for each line that it reads."""
    pipes: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    with subprocess.Popen(peer_command(script, *arguments, here=here), **pipes) as process:

        def turn() -> float:
            print(file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith('{"seconds"'):
                    return json.loads(line)["seconds"]
            raise RuntimeError(f"{script} has ended. Run it by hand to see why.")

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
            marks = [time.perf_counter()]
            if warm_up:  # a middleware of its own, which a turn with no warm-up is spared
                task.use(lambda ctx: ctx.total_step < warm_up and marks.append(time.perf_counter()))
            task.run(max_step=warm_up + steps)
            return (time.perf_counter() - marks[-1]) / steps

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


def kept(results: Path, key: Any, work: Callable[..., Any], *arguments: Any) -> Any:
    """The result that a JSON file has under this key, worked out first if it has none."""
    known = json.loads(results.read_text()) if results.exists() else {}
    if str(key) not in known:
        known[str(key)] = work(*arguments)
        results.write_text(json.dumps(known, indent=1))
    return known[str(key)]


def quiet_single_thread() -> None:
    os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="disabled")
    from ding_ext.cli.console import import_di_engine

    import_di_engine()


def extra_memory(work: Callable[[], Any]) -> int:
    """How far the work lifts this process's resident memory at its peak, in bytes. Linux only."""

    def status(name: str) -> int:
        return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) * 1024

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the work would hide in memory that was freed earlier
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


class Rows:
    """Columns as the map-style dataset of dicts that DI-engine's fetchers take."""

    def __init__(self, columns: Mapping[str, Any], next_action: bool = False) -> None:
        self._columns = {name: columns[name] for name in ("obs", "action", "reward", "next_obs")}
        self._columns["done"] = columns["terminated"]
        if next_action:
            self._columns["next_action"] = np.roll(columns["action"], -1, 0)

    def __len__(self) -> int:
        return len(self._columns["obs"])

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: values[row] for name, values in self._columns.items()}
