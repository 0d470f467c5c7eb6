"""Served logs must go on opening. Run this file to write the fixture of a new version."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import succeed
from served import Server, query, read

from ding_ext.data.formats import served
from dizoo_examples import fares

HERE = Path(__file__).parent


@pytest.mark.parametrize("folder", sorted(HERE.glob("served-*")), ids=lambda path: path.name)
def test_the_log_opens_whole(folder):
    shutil.copytree(folder / "served", "served")
    dataset, notes = read("served")
    for name, values in np.load(folder / "expected.npz").items():
        np.testing.assert_array_equal(dataset[:][name], values, strict=True)
    assert "1 of 6 decisions" in notes and dataset[:]["reward"].tolist() == [0, 2, 4, 1, 5]
    assert b"ding_ext" not in (folder / "served" / served.DATABASE).read_bytes()


def test_the_current_version_has_a_fixture():
    assert (HERE / f"served-{served.VERSION}").is_dir()


def write(target):
    """From an empty working folder: PYTHONPATH=REPO/test python REPO/test/formats/test_served_logs.py served-2"""
    fares.make_log(30).to_csv("log.csv", index=False)
    columns = "episode=trip", "step=date", "action=fare", "reward=revenue", "action_mask=on_sale"
    columns += ("obs=route,days_left,seats_left,rival_fare",)
    succeed(
        "train", "--data=log.csv", "--policy=bc", "--steps=1", "--out=run", *(f"--column={each}" for each in columns)
    )
    row = {"route": "capital", "seats_left": 9, "rival_fare": 30, "on_sale": "peak|standard"}
    with Server("run", "--explore=0.5", "--seed=0") as server:
        rows = [{**row, "trip": step % 2, "days_left": 9 - step // 2} for step in range(6)]
        answers = server.post("/decide", {"rows": rows}, **{"Idempotency-Key": "1"})[1]["decisions"]
        outcomes = [{"id": each["id"], "reward": step, "sold": step % 3} for step, each in enumerate(answers)]
        outcomes[4].update(terminated=True)
        outcomes[5].update(truncated=True, next_obs={**row, "days_left": 6})
        server.report(outcomes[:3] + outcomes[4:])
        server.process.terminate()
        server.process.join()
    query("served", "VACUUM")
    shutil.copytree("served", target / "served", ignore=shutil.ignore_patterns(".lock"))
    np.savez(target / "expected.npz", **read("served")[0][:])


if __name__ == "__main__":
    write(HERE / sys.argv[1])
