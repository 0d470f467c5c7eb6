"""What streams and iterators take beside mappings of columns, what they are scaled by, and their deadlines."""

import os
import signal
import sqlite3
import threading
import time
from pathlib import Path

import numpy as np
import pipelines
import pytest
import samples
import torch
from ding.utils import set_pkg_seed
from forks import in_forks
from torch.utils.data import DataLoader, TensorDataset

from ding_ext import (
    FileStream,
    OfflineCheckpointer,
    OfflineError,
    OfflineEvaluator,
    OfflineStreamFetcher,
    OfflineTrainer,
    TrainingData,
    load_dataset,
)
from ding_ext.data.sources import file_stream


def batches(source, steps, **offline):
    seen, cfg = [], {"policy": {"learn": {"batch_size": 4}}, "offline": offline}
    pipelines.run(steps, lambda: [OfflineStreamFetcher(cfg, source), lambda ctx: seen.append(ctx.train_data)])
    return seen


def numbered_files(count):
    for number in range(count):
        Path(f"{number}.txt").write_text(str(number))
    return "*.txt"


READS = {
    "tuples": lambda first: [(np.full(3, row, np.float32), row, row % 2 == 0) for row in range(first, first + 6)],
    "lists": lambda first: ([torch.full((3,), float(row)), row, row % 2 == 0] for row in range(first, first + 6)),
    "columns": lambda first: (np.tile(rows := np.arange(first, first + 6), (3, 1)).T * 1.0, rows, rows % 2 == 0),
}


@pytest.mark.parametrize("name", READS)
def test_tuple_rows_give_lists_of_tensors(name):
    stream = FileStream(numbered_files(2), lambda path: READS[name](6 * int(path.stem)), workers=0, epochs=1)
    seen = batches(stream, 10)
    assert len(seen) == 3 and all(type(batch) is list for batch in seen)
    vectors, rows, flags = map(torch.cat, zip(*seen, strict=True))
    assert sorted(rows.tolist()) == list(range(12)) != rows.tolist()
    assert vectors.dtype == torch.float32 and (vectors == rows[:, None]).all() and (flags == (rows % 2 == 0)).all()


def test_a_data_loader_of_tuples_gives_lists_of_tensors():
    loader = DataLoader(TensorDataset(torch.arange(6.0), torch.arange(6)), batch_size=3)
    assert [[part.tolist() for part in batch] for batch in batches(loader, 2)] == [[[0, 1, 2]] * 2, [[3, 4, 5]] * 2]


class Counted:
    def __init__(self, items):
        self.items, self.passes = items, 0

    def __iter__(self):
        self.passes += 1
        return iter(self.items)


@pytest.mark.parametrize("wrap", [lambda source: source, lambda source: TrainingData(iterators=[source])])
def test_one_iterator_feeds_several_modules_as_one_for_each_would(wrap):
    sizes, data = dict(arm=16, cart=8), dict(arm=samples.dataset(), cart=samples.dataset(discrete=True, seed=1))
    own = {name: [data[name][n * size : (n + 1) * size] for n in range(3)] for name, size in sizes.items()}
    joint = [{f"{name}/{key}": values for name in own for key, values in own[name][n].items()} for n in range(3)]

    def train(source, held_out, steps, out, resume=False):
        made = {"arm": pipelines.set_up("iql"), "cart": pipelines.set_up("discrete_cql", data=data["cart"])}
        policies = {name: each[1] for name, each in made.items()}
        cfg = {
            "exp_name": out,
            "offline": {"resume": resume},
            "modules": {name: each[0] for name, each in made.items()},
        }
        set_pkg_seed(0, use_cuda=False)
        ctx = pipelines.run(
            steps,
            lambda: [
                OfflineStreamFetcher(cfg, source),
                OfflineTrainer(cfg, policies),
                OfflineEvaluator(cfg, policies, held_out),
                OfflineCheckpointer(cfg, policies),
            ],
        )
        return {name: pipelines.weights(each) for name, each in policies.items()}, ctx.eval_output["arm/td_error"]

    apart, source = train({name: Counted(each) for name, each in own.items()}, own, 8, "apart"), Counted(joint)
    pipelines.assert_same_bits(train(wrap(source), Counted(joint), 8, "joint"), apart)
    assert source.passes == 3
    train(wrap(source), Counted(joint), 4, "resumed")
    pipelines.assert_same_bits(train(wrap(source), Counted(joint), 8, "resumed", resume=True), apart)
    with pytest.raises(OfflineError, match="'cart': No batch has its columns"):
        train(Counted([{f"arm/{key}": values for key, values in own["arm"][0].items()}]), own, 2, "lacking")


class LikeRay:
    def iter_batches(
        self, *, batch_size, batch_format, prefetch_batches=1, local_shuffle_buffer_size=None, local_shuffle_seed=None
    ):
        yield {"given": np.array([batch_size, prefetch_batches, local_shuffle_buffer_size, local_shuffle_seed])}


def test_rays_own_arguments_are_passed_on_or_refused():
    options = dict(prefetch_batches=3, local_shuffle_buffer_size=50)
    assert batches(LikeRay(), 1, iter_batches_kwargs=options)[0]["given"].tolist() == [4, 3, 50, 0]
    with pytest.raises(OfflineError, match=r"iter_batches_kwargs.*prefetch_blocks"):
        batches(LikeRay(), 1, iter_batches_kwargs=dict(prefetch_blocks=1))
    with pytest.raises(OfflineError, match="is for Ray Data"):
        batches([{"x": np.zeros(4)}], 1, iter_batches_kwargs=options)


def drifting(path):
    day = np.full((50, 1), float(path.stem))
    return dict(obs=day, action=day, day=day)


def test_a_streams_scaling_is_fitted_across_its_files():
    seen = batches(FileStream(numbered_files(100), drifting, workers=0, group=2, epochs=1), 10**4, normalize_obs=True)
    obs, actions = (torch.cat([batch[name] for batch in seen]) for name in ("obs", "action"))
    assert abs(obs.mean()) < 0.05 and abs(obs.std() - 1) < 0.05
    assert (actions.min(), actions.max()) == (-1, 1)


class Hanging:
    def __iter__(self):
        yield {"x": np.zeros(10_000)}
        threading.Event().wait()


def test_an_iterator_or_a_read_that_hangs_gets_a_deadline():
    with pytest.raises(OfflineError, match=r"Hanging gave no batch for 0\.2 s"):
        batches(Hanging(), 2, timeout=0.2)
    with pytest.raises(OfflineError, match=r"0\.txt has gone on for 0\.2 s"):
        batches(FileStream(numbered_files(1), lambda path: time.sleep(1000), workers=0), 1, timeout=0.2)
    assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL
    assert not any(thread.name == "ding_ext-deadline" for thread in threading.enumerate())


def test_an_iterator_stays_in_the_thread_that_its_connection_is_tied_to():
    connection = sqlite3.connect(":memory:")
    rows = ({"x": np.array(connection.execute("select 7").fetchone() * 10_000)} for _ in range(3))
    assert batches(rows, 2)[1]["x"][0] == 7


def suspending(path):
    """Stops the job and its worker for longer than their timeout, as a scheduler or Ctrl-Z would."""
    if path.stem == "1" and not Path("suspended").exists():
        Path("suspended").touch()
        job = int(Path("job").read_text())
        os.kill(job, signal.SIGSTOP)
        time.sleep(6)
        os.kill(job, signal.SIGCONT)
        time.sleep(0.3)
    return {"x": np.zeros(4)}


@pytest.mark.slow
def test_a_job_that_is_suspended_during_a_read_goes_on():
    def job():
        Path("job").write_text(str(os.getpid()))
        stream = FileStream(numbered_files(3), suspending, workers=1, epochs=1)
        reader = file_stream.FileReader(stream)
        reader._start(reader.task(0)._replace(path=Path("0.txt")))()  # the worker has started
        reader.timeout = 4
        return [len(reader.decode(place).table["x"]) for place in range(3)]

    assert in_forks(job) == [[4, 4, 4]] and Path("suspended").exists()


@pytest.mark.parametrize(("read", "started"), [(None, 0), (lambda path: load_dataset(path), 1)])
def test_evaluations_of_a_stream_start_its_workers_once_at_most(read, started, monkeypatch):
    starts, workers = [], file_stream.Workers
    monkeypatch.setattr(file_stream, "Workers", lambda *arguments: starts.append(1) or workers(*arguments))
    cfg, policy, training, _ = pipelines.set_up("bc", {"offline.eval_every": 1})
    stream = FileStream(samples.write_d4rl("log.h5", samples.steps()), read, workers=1)
    fetcher = pipelines.OfflineMemoryDataFetcher
    ctx = pipelines.run(
        3, lambda: [fetcher(cfg, training), OfflineTrainer(cfg, policy), OfflineEvaluator(cfg, policy, stream)]
    )
    assert ctx.last_eval_iter == 3 and len(starts) == started
