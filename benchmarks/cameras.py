"""The learner's wait for frames, and its memory at ten times the episodes: python benchmarks/cameras.py FOLDER

FOLDER is in LeRobot's version 2. Its episodes are copied to make the longer log. Linux only.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import harness
import pandas as pd

UPDATES = 200


def repeat(source: Path, target: Path, times: int) -> None:
    info, tables = json.loads((source / "meta/info.json").read_text()), sorted(source.glob("data/*/*.parquet")) * times
    cameras = [key for key in info["features"] if any(source.glob(f"videos/*/{key}"))]
    info["features"] = {
        key: each for key, each in info["features"].items() if each["dtype"] != "video" or key in cameras
    }
    (target / "meta").mkdir(parents=True)
    (target / "meta/info.json").write_text(json.dumps({**info, "total_episodes": len(tables)}))

    def place(root: Path, kind: str, episode: int, key: str = "") -> Path:
        return root / info[kind].format(
            episode_chunk=episode // info["chunks_size"], episode_index=episode, video_key=key
        )

    for episode, path in enumerate(tables):
        rows, table = pd.read_parquet(path), place(target, "data_path", episode)
        table.parent.mkdir(parents=True, exist_ok=True)
        rows.assign(episode_index=episode).to_parquet(table)
        for key in cameras:
            (video := place(target, "video_path", episode, key)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(place(source, "video_path", int(rows.episode_index.iloc[0]), key), video)


def measured(folder: Path) -> str:
    harness.quiet_single_thread()
    from ding.framework import OfflineRLContext, task

    import ding_ext

    began, marks, held = time.perf_counter(), [], []

    def mark(_: Any) -> None:
        marks.append(time.perf_counter())

    def note_memory(_: Any) -> None:
        held.append(int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) / 1000)

    data = ding_ext.load_dataset(folder)
    cfg, policy = ding_ext.make_policy("flow_bc", data, exp_name=str(folder / "run"), action_chunk=16)
    with task.start(ctx=OfflineRLContext()):
        fetcher, trainer = ding_ext.OfflineMemoryDataFetcher(cfg, data), ding_ext.OfflineTrainer(cfg, policy)
        for each in (mark, fetcher, mark, trainer, note_memory):
            task.use(each)
        task.run(max_step=UPDATES + 1)
    waited, whole = sum(marks[3::2]) - sum(marks[2::2]), time.perf_counter() - marks[2]
    cells = f"{len(data):,}", f"{marks[1] - began:.0f}", f"{whole / UPDATES * 1e3:.0f}", f"{waited / whole:.1%}"
    return f"| {' | '.join(cells)} | {max(held):,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    source = parser.parse_args().folder
    print(
        "| Frames | Seconds to the first batch | ms an update | Waiting | MB beside mapped files |\n" + "|---" * 5 + "|"
    )
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as work:
            os.environ["XDG_CACHE_HOME"] = work
            repeat(source, Path(work, "log"), times)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                print(process.submit(measured, Path(work, "log")).result(), flush=True)


if __name__ == "__main__":
    main()
