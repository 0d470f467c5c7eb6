"""A known log, written in random layouts, gives the same transitions."""

from functools import partial
from pathlib import Path

import clinic
import numpy as np
import pytest
from commands import succeed

from ding_ext import FileStream, load_dataset
from ding_ext.data.dataset.views import ViewSpec
from ding_ext.data.sources.file_stream import FileReader
from ding_ext.data.table import joined

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")


def drawn(seed, patients):
    random = np.random.default_rng(seed)
    table = clinic.log(patients, seed, random.integers(3, 9, patients) if seed % 2 else None)
    layout = clinic.Layout.drawn(random)
    print(layout)
    return table, layout.write(table, "log", random)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(60))
def test_any_layout_gives_the_same_transitions_in_memory_and_as_a_stream(seed):
    table, folder = drawn(seed, 24)
    dataset = load_dataset(folder, columns=clinic.COLUMNS)
    assert clinic.transitions(dataset[:]) == clinic.truth(table)
    assert sorted(dataset.episode_returns) == sorted(table.groupby("patient")["reward"].sum())
    stream = FileStream(folder, partial(load_dataset, columns=clinic.COLUMNS), epochs=1, workers=0)
    tables = FileReader(stream, ViewSpec(spec=dataset.log.spec)).tables()
    assert clinic.transitions(joined(list(tables))) == clinic.truth(table)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(0, 16, 2))
def test_the_clinic_trains_to_its_best_from_any_layout(seed):
    _, folder = drawn(seed, 400)
    stream = ["--stream", "--set=offline.stream_workers=0"] * (seed % 4 == 0 and len(list(Path(folder).iterdir())) > 1)
    flags = "--column=obs=day,health", "--column=episode=patient", "--policy=discrete_iql", "--steps=3000"
    succeed("train", "--data", folder, *flags, *stream, "--out=run")
    assert clinic.earned("run") == clinic.BEST
