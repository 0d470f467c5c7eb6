"""The time of a logged one-row decision, beside an empty endpoint on the same FastAPI and uvicorn.

    python benchmarks/serving.py [REQUESTS]

Both servers get the same bytes over loopback, by turns. The client is a bare socket, so that its own time hides little.
"""

import contextlib
import io
import json
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import quiet_single_thread

_WARM_UP = 200


def problems() -> Iterator[tuple[str, pd.DataFrame, list[str], dict[str, Any]]]:
    """Each with its log, the columns that a row has, and the arguments of `fit`."""
    from dizoo_examples import fares

    random = np.random.default_rng(0)
    shop = pd.DataFrame({"segment": random.choice(["new", "regular"], 2000), "basket": random.uniform(10, 90, 2000)})
    shop = shop.assign(action=random.choice(["coupon", "none", "shipping"], 2000), reward=random.random(2000))
    features = ["segment", "basket"]
    yield (
        "a bandit, discrete_linear",
        shop,
        features,
        dict(policy="discrete_linear", columns={"obs": features}, bandit=True),
    )
    features = ["route", "days_left", "seats_left", "rival_fare"]
    roles = dict(obs=features, episode="trip", step="date", action="fare", reward="revenue", action_mask="on_sale")
    title = "episodes with a mask, discrete_iql"
    yield title, fares.make_log(100), [*features, "on_sale", "trip"], dict(policy="discrete_iql", columns=roles)
    names = [*(f"obs_{index}" for index in range(17)), *(f"action_{index}" for index in range(6)), "reward"]
    robot = pd.DataFrame(random.uniform(-1, 1, (2000, len(names))), columns=names).assign(
        episode=np.arange(2000) // 100
    )
    yield "17 numbers to 6, rebrac", robot, [*names[:17], "episode"], dict(policy="rebrac")


def serve_nothing() -> None:
    from fastapi import FastAPI

    from ding_ext.cli.serve import bound, run_server

    app = FastAPI()

    @app.post("/decide")
    async def empty():  # type: ignore[no-untyped-def]
        return {}

    run_server(app, bound("127.0.0.1", 0))


def serve_run(folder: Path) -> None:
    from ding_ext.cli.main import commands

    arguments = ["serve", str(folder / "run"), "--port=0", f"--log={folder / 'served'}", "--explore=0.1"]
    commands.main(arguments, standalone_mode=False)


@contextlib.contextmanager
def connected(serve: Callable[[], None]) -> Iterator[tuple[socket.socket, int]]:
    """A connection to a server in a fork, and that one's process id."""
    inbox, outbox = os.pipe()

    def run() -> None:
        sys.stdout = open(outbox, "w")  # noqa: SIM115
        serve()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    os.close(outbox)
    try:
        with open(inbox) as lines:
            port = next(int(match[1]) for line in lines if (match := re.search(r"127\.0\.0\.1:(\d+)", line)))
        with socket.create_connection(("127.0.0.1", port), 60) as connection:
            yield connection, process.pid or 0
    finally:
        process.terminate()
        process.join()


def seconds_for(connection: socket.socket, request: bytes) -> float:
    start, answer = time.perf_counter(), b""
    connection.sendall(request)
    while not answer.endswith(b"}"):
        answer += connection.recv(1 << 16) or sys.exit("The server has gone.")
    seconds = time.perf_counter() - start
    assert answer.startswith(b"HTTP/1.1 200"), answer
    return seconds


def busy_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def measure(folder: Path, rows: list[dict[str, Any]], count: int) -> np.ndarray:
    """(2, 3): for the empty endpoint and for ours, the median, the 99th percentile and the server's processor time."""
    head = b"POST /decide HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    bodies = (json.dumps({"rows": [row]}).encode() for row in rows)
    requests, random = [head % len(body) + body for body in bodies], np.random.default_rng(0)
    with connected(lambda: serve_run(folder)) as ours, connected(serve_nothing) as empty:
        servers, seconds = (empty, ours), np.zeros((2, _WARM_UP + count))
        for turn in range(_WARM_UP + count):
            if turn == _WARM_UP:
                before = np.array([busy_seconds(pid) for _, pid in servers])
            for which in random.permutation(2):
                seconds[which, turn] = seconds_for(servers[which][0], requests[turn % len(requests)])
        busy = np.array([busy_seconds(pid) for _, pid in servers]) - before
    return np.c_[np.percentile(seconds[:, _WARM_UP:], [50, 99], axis=1).T, busy / count]


def main(count: int) -> None:
    quiet_single_thread()
    from ding_ext import fit

    print("| µs, ours / empty | median | 99th percentile | the server's processor time |\n|---|---|---|---|")
    for title, log, columns, arguments in problems():
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.redirect_stdout(io.StringIO()):
                fit(log, steps=2, out=Path(folder, "run"), accelerate=False, **arguments)
            rows = json.loads(log[columns].to_json(orient="records"))
            found = measure(Path(folder), rows, count) * 1e6
        cells = (f"{ours:,.0f} / {empty:,.0f} = {ours / empty:.2f}" for empty, ours in found.T)
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
