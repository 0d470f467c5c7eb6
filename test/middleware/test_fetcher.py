import random
import subprocess
import sys
import threading
import time

import numpy as np
import pipelines
import pytest
import samples
import torch
import treetensor.torch as ttorch
from ding.framework import OfflineRLContext
from ding.framework.middleware import trainer
from ding.utils import set_pkg_seed
from easydict import EasyDict
from hypothesis import given
from hypothesis import strategies as st

from ding_ext import OfflineDataset, OfflineError, OfflineMemoryDataFetcher


def config(batch_size, **offline):
    return EasyDict(policy=dict(cuda=False, learn=dict(batch_size=batch_size)), offline=offline)


def draw(cfg, dataset, steps, pick=lambda ctx: ctx.train_data):
    drawn = []
    pipelines.run(steps, lambda: [OfflineMemoryDataFetcher(cfg, dataset), lambda ctx: drawn.append(pick(ctx))])
    return drawn


class Rows:
    def __init__(self, size, row):
        self.size, self.row = size, row

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.row(index)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=3), st.integers(1, 70), st.booleans())
def test_each_row_comes_once_an_epoch_and_the_counters_say_so(lengths, batch_size, map_style):
    size = sum(lengths)
    dataset = Rows(size, lambda row: {"row": row}) if map_style else samples.dataset(lengths=lengths)
    steps = -(-3 * size // batch_size)
    drawn = draw(
        config(batch_size), dataset, steps, lambda ctx: (ctx.train_data.row, ctx.train_epoch, ctx.trained_env_step)
    )
    rows = torch.cat([batch for batch, _, _ in drawn]).tolist()
    assert [sorted(rows[epoch * size :][:size]) for epoch in range(3)] == [list(range(size))] * 3
    assert [counters for _, *counters in drawn] == [
        [step * batch_size // size, (step + 1) * batch_size] for step in range(steps)
    ]


def test_four_rows_with_a_prefetch_of_two_make_an_epoch_of_four_batches():
    epochs = draw(config(1, prefetch=2), Rows(4, lambda row: {"row": row}), 5, lambda ctx: ctx.train_epoch)
    assert epochs == [0, 0, 0, 0, 1]


def test_the_order_follows_the_seed_and_the_top_level_batch_size_wins():
    def rows(seed):
        return draw(EasyDict(seed=seed, policy=dict(batch_size=9, learn=dict(batch_size=2))), samples.dataset(), 1)[
            0
        ].row.tolist()

    assert rows(0) == rows(0) != rows(1) and len(rows(0)) == 9


@pytest.mark.parametrize("action_size", [1, 2])
@pytest.mark.parametrize("name", ["bc", "discrete_bc", "td3_bc", "cql", "discrete_cql", "edac"])
def test_the_stock_trainer_ends_on_the_same_weights_as_from_lists_of_rows(name, action_size):
    data = samples.dataset(discrete=pipelines.POLICIES[name][1], action_size=action_size)
    cfg, ours, training, _ = pipelines.set_up(name, pipelines.UNSCALED, data)
    theirs, order = pipelines.set_up(name, data=data)[1], []
    set_pkg_seed(0, use_cuda=False)
    note = lambda ctx: order.append(ctx.train_data.row)  # noqa: E731
    pipelines.run(20, lambda: [OfflineMemoryDataFetcher(cfg, training), note, trainer(cfg, ours.learn_mode)])
    set_pkg_seed(0, use_cuda=False)
    for rows in order:
        theirs.learn_mode.forward([{**row, "action": row["action"].squeeze()} for row in map(data.__getitem__, rows)])
    pipelines.assert_same_bits(pipelines.weights(ours), pipelines.weights(theirs))


def test_changing_a_batch_in_place_harms_nothing_else():
    def vandalise(ctx):
        seen = ctx.train_data.obs.clone(), ctx.train_data.row.clone()
        ctx.train_data.obs.zero_()
        return seen

    dataset = samples.dataset()
    for obs, rows in draw(config(50), dataset, 80, vandalise):
        assert obs.tolist() == samples.steps()["obs"][rows].tolist()
    first, second = draw(config(4), dataset, 2)
    loss = (torch.ones(1, requires_grad=True) * first.obs).sum()
    second.obs.zero_()
    loss.backward()  # autograd would refuse if the two shared a version counter


def test_nested_observations_keep_their_structure():
    columns = samples.steps()
    nested = {name: {"arm": (columns[name], columns[name][:, 0])} for name in ("obs", "next_obs")}
    batch = draw(config(5), OfflineDataset.from_arrays(**{**columns, **nested}), 2)[1]
    assert isinstance(batch, ttorch.Tensor)
    assert [part.tolist() for part in batch.next_obs.arm] == [
        part[batch.row].tolist() for part in nested["next_obs"]["arm"]
    ]


def test_n_step_batches_are_in_di_engines_form():
    cfg, dataset = config(7), samples.dataset()
    cfg.policy.update(nstep=3, discount_factor=0.5)
    batch = draw(cfg, dataset, 1)[0]
    expected = dataset.n_step(3, 0.5)[batch.row]
    assert (batch.reward @ torch.tensor([1, 0.5, 0.25])).equal(expected["reward"])
    assert batch.value_gamma.equal(expected["value_gamma"])


def test_views_are_served_like_any_dataset():
    view = OfflineDataset.join([samples.dataset()] * 2).stack_frames(2).windows(3)
    batch = draw(config(6), view, 3)[2]
    assert batch.obs.equal(view[batch.row[:, 0]]["obs"]) and batch.mask.shape == (6, 3)


def test_tuple_rows_give_a_list_and_are_read_afresh():
    batches = draw(config(3), Rows(3, lambda row: (torch.tensor([row]), torch.rand(2))), 2)
    assert [type(batch) for batch in batches] == [list, list]
    assert [part.shape for part in batches[0]] == [(3, 1), (3, 2)]
    assert len(torch.cat([batch[1] for batch in batches]).unique()) == 12


def test_prefetching_is_bounded_and_its_thread_ends_with_the_task():
    reads, before = [], threading.active_count()
    draw(config(2, prefetch=3), Rows(100, lambda row: reads.append(row) or {"row": row}), 1, lambda _: time.sleep(0.3))
    assert len(reads) == 2 * (1 + 3 + 1)  # the one served, those queued, and the one that waits for room
    assert threading.active_count() <= before


@pytest.mark.parametrize("error", [KeyError("row 3 is gone"), SystemExit(3)])
def test_a_datasets_exception_reaches_the_caller(error):
    def row(index):
        if index == 3:
            raise error
        return {"row": index}

    with pytest.raises(type(error)) as caught:
        draw(config(2), Rows(8, row), 10)
    assert caught.value is error


def test_a_dataset_that_hangs_meets_a_deadline_and_the_process_exits():
    script = """if True:
        import time
        from ding.framework import OfflineRLContext
        from ding_ext import OfflineMemoryDataFetcher
        class Stuck(list):
            def __getitem__(self, row): time.sleep(1000)
        cfg = dict(policy=dict(batch_size=1), offline=dict(timeout=0.2))
        OfflineMemoryDataFetcher(cfg, Stuck([1]))(OfflineRLContext())
    """
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert ended.returncode == 1 and "gave no batch for 0.2 s" in ended.stderr


def test_it_can_be_called_by_hand_and_draws_on_no_global_generator():
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    fetcher, ctx = OfflineMemoryDataFetcher(config(4), samples.dataset()), OfflineRLContext()
    fetcher(ctx), fetcher(ctx)
    assert ctx.trained_env_step == 8
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_with_no_gpu_it_says_so_once():
    cfg = config(4)
    cfg.policy.cuda = True
    with pytest.warns(UserWarning, match="no GPU") as caught:
        assert draw(cfg, samples.dataset(), 200)[-1].obs.is_cpu
    assert len(caught) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("share", [0.5, 0], ids=["resident", "uploaded"])
def test_a_gpu_gets_the_cpus_batches(share, monkeypatch):
    monkeypatch.setattr("ding_ext.data.sources.dataset._GPU_SHARE", share)
    cfg = config(8)
    expected = draw(cfg, samples.dataset(), 200)
    cfg.policy.cuda = True
    for found, wanted in zip(draw(cfg, samples.dataset(), 200), expected, strict=True):
        assert found.obs.is_cuda and found.obs.cpu().equal(wanted.obs)


@pytest.mark.parametrize(
    ("cfg", "dataset", "message"),
    [
        (config(0), [1], "batch_size must be a whole number"),
        (config(1), [], "no rows"),
        (config(1), "log.hdf5", "load_dataset"),
        (config(1, normalise_obs=True), [1], "Did you mean offline.normalize_obs"),
        (config(1, precision="fp16"), [1], "offline.precision is 'fp16'"),
    ],
)
def test_bad_arguments(cfg, dataset, message):
    with pytest.raises(OfflineError, match=message):
        OfflineMemoryDataFetcher(cfg, dataset)
