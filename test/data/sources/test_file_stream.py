"""The stream's rules. A file's name says how many rows it has, and each row holds its file's number and its own."""

import itertools
import os
import sys
import time
import uuid
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import samples
import torch
from hypothesis import given
from hypothesis import strategies as st

from ding_ext import FileStream, OfflineError
from ding_ext.data.dataset.views import ViewSpec
from ding_ext.data.sources.file_stream import FileReader, ShuffleBuffer

sizes = st.lists(st.integers(0, 12), min_size=1, max_size=9).filter(any)
options = st.fixed_dictionaries(
    dict(seed=st.integers(0, 99), group=st.integers(1, 4), held_back=st.sampled_from([0, 0.25, 0.9]))
)


def files(lengths):
    paths = [Path(f"{number}-{rows}") for number, rows in enumerate(lengths)]
    for path in paths:
        path.touch()
    return paths


def read(path):
    number, rows = map(int, path.name.split("-"))
    return {"id": 100 * number + np.arange(rows), "obs": {"pair": np.full((rows, 2), number)}}


def every_row(lengths):
    return [100 * number + row for number, rows in enumerate(lengths) for row in range(rows)]


def ids(tables):
    return [each for table in tables for each in table["id"].tolist()]


def mixer(stream, rank, learners, state=None, reads=None):
    def decode(place):
        ([] if reads is None else reads).append(place)
        return reader.decode(place, learners)

    reader = FileReader(stream)
    return ShuffleBuffer(reader, decode, rank, learners, state)


def rest(mixer):
    return [mixer.take(mixer.fill(3)) for _ in iter(lambda: mixer.fill(1), 0)]


@given(sizes, options, st.integers(1, 3))
def test_each_row_comes_once_a_pass_and_stays_whole(lengths, options, epochs):
    stream = FileStream(files(lengths), read, workers=0, epochs=epochs, **options)
    tables, count = list(stream), sum(lengths)
    assert ids(tables) == ids(stream) and len(ids(tables)) == epochs * count
    assert all(
        sorted(ids(tables)[first : first + count]) == every_row(lengths) for first in range(0, epochs * count, count)
    )
    assert all((table["obs"]["pair"] == table["id"][:, None] // 100).all() for table in tables)
    assert max(len(table["id"]) for table in tables) <= 2 * options["group"] * max(lengths)


@given(sizes, options, st.integers(1, 5))
def test_learners_share_the_files_evenly_and_lose_no_row(lengths, options, learners):
    stream, reads = FileStream(files(lengths), read, workers=0, epochs=2, **options), [[] for _ in range(learners)]
    rows = [each for rank in range(learners) for each in ids(rest(mixer(stream, rank, learners, reads=reads[rank])))]
    assert sorted(rows) == sorted(2 * every_row(lengths)) and np.ptp([len(each) for each in reads]) <= 1


def test_five_files_over_four_ranks():
    stream = FileStream(files([1] * 5), read, workers=0, epochs=1)
    assert [len(ids(rest(mixer(stream, rank, 4)))) for rank in range(4)] == [2, 1, 1, 1]


@given(sizes, options, st.integers(1, 3), st.integers(0, 60))
def test_resuming_is_exact_and_reads_two_groups_at_most(lengths, options, learners, used):
    stream, reads = FileStream(files(lengths), read, workers=0, epochs=3, **options), []
    first = mixer(stream, learners - 1, learners)
    if used := first.fill(used):
        first.take(used)
    first.fill(1)
    again = mixer(stream, learners - 1, learners, first.position, reads)
    again.fill(1)
    assert len(reads) <= 2 * options["group"] and ids(rest(again)) == ids(rest(first))


def test_held_back_rows_mix_with_the_next_group_and_epochs_differ():
    buffers = list(FileStream(files([40] * 3), read, workers=0, epochs=2, group=1, held_back=0.25))
    assert [sorted(Counter(each["id"] // 100).values()) for each in buffers[:3]] == [[30], [10, 30], [10, 40]]
    assert (
        ids(buffers[:3]) != ids(buffers[3:])
        and np.ptp(np.flatnonzero(np.isin(buffers[1]["id"] // 100, buffers[0]["id"] // 100))) > 20
    )


@pytest.mark.slow
def test_the_order_does_not_depend_on_workers_or_timing_and_the_transform_is_built_once_in_each():
    def slow(path):
        time.sleep(int.from_bytes(os.urandom(1), "big") / 20_000)
        return {**read(path), "noise": np.random.rand(int(path.name.split("-")[1]))}

    def make_transform():
        Path(f"built-{uuid.uuid4()}").touch()
        return lambda columns: {**columns, "label": 2 * columns["id"]}

    paths, found = files([5, 1, 9, 4, 7, 3]), []
    for workers in (1, 3):
        stream = FileStream(paths, slow, workers=workers, group=2, make_transform=make_transform)
        found.append(
            [{name: table[name].tolist() for name in ("id", "noise", "label")} for table in itertools.islice(stream, 9)]
        )
    assert found[0] == found[1] and found[0][0]["label"] == [2 * each for each in found[0][0]["id"]]
    assert len(list(Path().glob("built-*"))) == 4 and not workers_alive()


def test_workers_import_torch_only_for_a_reader_that_does_and_then_seed_it():
    def plain(_):
        return {"has_torch": ["torch" in sys.modules]}

    def drawing(_):
        import torch

        return {"noise": torch.rand(1)}

    def first(read):
        with closing(FileReader(FileStream(files([1]), read, workers=1), ViewSpec())) as reader:
            return reader.decode(0).table, reader.task(0).seed

    assert first(plain)[0]["has_torch"].tolist() == [False]
    table, seed = first(drawing)
    assert table["noise"] == torch.rand(1, generator=torch.Generator().manual_seed(seed)).item()


def workers_alive():
    return [child for child in psutil.Process().children() if "sources.decoding" in " ".join(child.cmdline())]


@pytest.mark.parametrize("first", [False, True])
def test_the_augmented_pass(first):
    def augmented(path):
        return {**read(path), "id": -1 - read(path)["id"]}

    found = ids(FileStream(files([2, 3]), read, workers=0, epochs=1, read_augmented=augmented, augmented_first=first))
    assert [each < 0 for each in found] == [first] * 5 + [not first] * 5 and len(set(found)) == 10


def test_our_readers_are_the_default_and_bad_files_are_named_or_skipped():
    Path("logs").mkdir()
    for number in range(3):
        samples.write_d4rl(f"logs/{number}.hdf5", samples.steps([5, 5], seed=number))
    for name in ("cut.hdf5", "page.hdf5"):
        Path("logs", name).write_text("<html>")
    with pytest.raises(OfflineError, match=r"logs/(cut|page).hdf5"):
        list(FileStream("logs", workers=0))
    with pytest.raises(OfflineError, match="one more bad file than the 1"), pytest.warns(UserWarning):
        list(FileStream("logs", workers=0, skip_bad_files=1))
    stream = FileStream("logs", workers=1, epochs=2, skip_bad_files=2)
    with pytest.warns(UserWarning, match="Skipping bad file"):
        rewards = np.concatenate([table["reward"] for table in stream])
    expected = [samples.steps([5, 5], seed=number)["reward"] for number in range(3)]
    assert sorted(rewards) == sorted(np.concatenate(2 * expected)) and len(stream.skipped) == 2


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        (lambda path: os.kill(os.getpid(), 9), r"read .*0-3 was ended by SIGKILL"),
        (lambda path: {"a": np.zeros(2), "b": np.zeros(3)}, r"0-3: Column b has 3 rows"),
        (lambda path: {"a": np.array([0, np.nan])}, r"0-3: Column a has nan at row 1"),
        (lambda path: 1 / 0, r"0-3: ZeroDivisionError"),
        (lambda path: {"a": np.zeros(0)}, "give no rows"),
    ],
)
def test_failures_are_errors_that_name_the_file(reader, message):
    with pytest.raises(OfflineError, match=message):
        list(FileStream(files([3]), reader, workers=1, skip_bad_files=0))
    assert not workers_alive()


def test_a_dead_worker_blames_its_file_and_not_those_queued_behind_it():
    def reader(path):
        return os.kill(os.getpid(), 9) if path.name == "2-5" else read(path)

    with pytest.raises(OfflineError, match=r"read .*2-5 was ended"):
        list(FileStream(files([3, 4, 5, 6, 7, 8]), reader, workers=2))
