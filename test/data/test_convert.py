import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import samples
import torch
from writers import WRITERS

from ding_ext import OfflineDataset, OfflineError, load_dataset
from ding_ext.data.episodes import columns as column_module
from ding_ext.data.formats import folder
from ding_ext.data.formats.convert import convert

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")


def size_of(path):
    return sum(file.stat().st_size for file in Path(path).iterdir())


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_converts_block_by_block(name, monkeypatch):
    monkeypatch.setattr(column_module, "BLOCK_BYTES", 200)
    columns = samples.steps([4, 7, 5, 2])
    WRITERS[name](Path("log"), columns)
    convert("log", Path("converted"), to_minari=False)
    samples.assert_holds(load_dataset("converted"), columns)
    assert sorted(path.name for path in Path().iterdir()) == ["converted", "log"]


@pytest.mark.parametrize("order", ["in order", "shuffled", "no next observations"])
def test_nested_observations_and_further_columns_come_back(order):
    columns = samples.steps()
    rows = np.random.default_rng(0).permutation(240) if order == "shuffled" else np.arange(240)
    columns = {name: values[rows] for name, values in columns.items()}
    for name in ("obs", "next_obs"):
        columns[name] = {"../x": (columns[name], columns[name] > 0), "image": (columns[name] * 9).astype(np.uint8)}
    if order == "no next observations":
        del columns["next_obs"]
    dataset = OfflineDataset.from_arrays(**columns)
    folder.write(dataset, Path("converted"), [])
    torch.testing.assert_close(load_dataset("converted")[:], dataset[:], rtol=0, atol=0)
    assert load_dataset("converted").episode_returns.tolist() == dataset.episode_returns.tolist()


def test_observations_are_stored_once_and_are_neither_loaded_nor_held_whole(monkeypatch):
    monkeypatch.setattr(column_module, "BLOCK_BYTES", 1 << 18)
    columns = samples.steps([500] * 8, obs_size=1000)
    samples.write_d4rl("log", columns)
    tracemalloc.start()
    convert("log", Path("converted"), to_minari=False)
    load_dataset("converted").split(0.5)[0][[0, 1]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size_of("converted") < 1.02 * columns["obs"].nbytes
    assert peak < 0.2 * columns["obs"].nbytes


def test_rows_that_are_in_order_take_little_memory_each(monkeypatch):
    monkeypatch.setattr(column_module, "BLOCK_BYTES", 1 << 18)
    samples.write_d4rl("log", samples.steps([5000] * 100))
    tracemalloc.start()
    convert("log", Path("converted"), to_minari=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / 500_000 < 24


def test_a_failure_leaves_nothing_and_a_target_is_never_replaced():
    columns = samples.steps()
    columns["reward"][-1] = np.nan
    samples.write_d4rl("log", columns)
    with pytest.raises(OfflineError, match="row 239"):
        convert("log", Path("converted"), to_minari=False)
    assert [path.name for path in Path().iterdir()] == ["log"]
    with pytest.raises(OfflineError, match="exists already"):
        convert("log", Path("log"), to_minari=False)


def test_a_damaged_or_newer_folder_is_refused():
    folder.write(samples.dataset(), Path("converted"), [])
    Path("converted/0.npy").write_bytes(Path("converted/0.npy").read_bytes()[:-4])
    with pytest.raises(OfflineError, match=r"converted.*cut off or damaged"):
        load_dataset("converted")
    Path("converted/ding_ext.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(OfflineError, match="dataset format 3, and this ding_ext reads up to 2"):
        load_dataset("converted")
