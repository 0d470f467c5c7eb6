"""Decisions a second from mjai logs through the stream, with one worker and two: python benchmarks/mahjong.py"""

import tempfile
import time
from functools import partial
from pathlib import Path

import harness

from ding_ext import FileStream
from dizoo_examples.mahjong.labels import Labeller
from dizoo_examples.mahjong.logs import read_decisions
from dizoo_examples.mahjong.table import write_teacher_games

GAMES = 200


def streamed(logs: Path, workers: int) -> float:
    began = time.perf_counter()
    stream = FileStream(logs, read_decisions, make_transform=partial(Labeller, None), epochs=1, workers=workers)
    decisions = sum(len(table["action"]) for table in stream)
    return (time.perf_counter() - began) / decisions


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_teacher_games(Path(folder), GAMES)
        contenders = {"one worker": partial(streamed, Path(folder), 1), "two": partial(streamed, Path(folder), 2)}
        harness.print_table("a decision", harness.compare(contenders, rounds=5), "µs", against="two")
