"""Streams, iterators and TrainingData through the middleware, in one process."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pipelines
import pytest
import samples
import torch
from commands import refuse, succeed
from hypothesis import given
from hypothesis import strategies as st
from pipelines import assert_same_bits, metrics, saved

import ding_ext
from ding_ext import FileStream, OfflineEvaluator, OfflineMemoryDataFetcher, OfflineStreamFetcher, TrainingData
from ding_ext.data.sources.stream import handovers


def config(batch_size, **offline):
    return {"policy": {"learn": {"batch_size": batch_size}}, "offline": offline}


def drawn(fetcher, cfg, data, steps=1000):
    seen = []
    pipelines.run(steps, lambda: [fetcher(cfg, data), lambda ctx: seen.append(ctx.train_data)])
    return seen


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.integers(1, 6))
def test_learners_with_unequal_shares_take_the_same_steps_and_use_every_row(left, size):
    left[0] += len(left)
    last = False
    while not last:
        sizes, moves, last = handovers([min(rows, (size + 1) * len(left)) for rows in left], size)
        for giver, taker, rows in moves:
            left[giver], left[taker] = left[giver] - rows, left[taker] + rows
        left = [rows - used for rows, used in zip(left, sizes, strict=True)]
        assert min(left) >= 0 and min(sizes) >= 1 and (set(sizes) == {size} or (last and max(sizes) <= size + 1))
    assert not any(left)


@pytest.mark.parametrize(("size", "expected"), [(1, [1, 1, 1, 1]), (3, [3, 1]), (9, [4])])
def test_one_epoch_of_four_rows_ends_the_job(size, expected):
    Path("file").touch()
    stream = FileStream("file", lambda _: {"row": np.arange(4)}, epochs=1, workers=0)
    seen = drawn(OfflineStreamFetcher, config(size, prefetch=2), stream)
    assert [len(each["row"]) for each in seen] == expected and sorted(torch.cat([each["row"] for each in seen])) == [
        0,
        1,
        2,
        3,
    ]


def test_an_iterator_goes_on_where_it_stopped_with_keys_nested_again():
    batches = [
        {"obs/arm": np.full((2, 3), number, float), "obs/eye": np.ones(2, np.uint8), "action": [[1], [0]]}
        for number in range(3)
    ]
    for source in (batches, Batches(batches), TrainingData(iterators=[batches])):
        seen = drawn(OfflineStreamFetcher, config(2), source, steps=7)
        assert [each["obs"]["arm"][0, 0] for each in seen] == [0, 1, 2, 0, 1, 2, 0]
        assert seen[0]["obs"]["eye"].dtype == torch.float32 and seen[0]["action"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no batches"),
        (Batches([{"x": []}]), "no batches"),
        (iter([{"x": [1]}]), "iterated again"),
        ([{"x": 1}], "not single rows"),
        ("logs", "FileStream"),
    ],
)
def test_an_empty_or_wrong_source_is_an_error(source, message):
    with pytest.raises(ding_ext.OfflineError, match=message):
        drawn(OfflineStreamFetcher, config(2), source)


def test_minibatches_end_the_job():
    data = TrainingData(batch={"row": np.arange(5)})
    assert len(drawn(OfflineMemoryDataFetcher, config(9), data.minibatches(2, epochs=3))) == 8
    assert [each["row"].tolist() for each in drawn(OfflineMemoryDataFetcher, config(9), data.minibatches())] == [
        [0, 1, 2, 3, 4]
    ]


def sources():
    """The same eight episodes in each form, with the fetcher for it."""
    columns = samples.steps()
    episodes = samples.episodes_of(columns)
    for number, episode in enumerate(episodes):
        np.savez(f"log{number}.npz", **episode)
    with ThreadPoolExecutor() as pool:
        refs = [pool.submit(dict, each) for each in episodes]
    return {
        "stream": (OfflineStreamFetcher, FileStream("log*.npz", group=3, workers=0)),
        "columns": (OfflineStreamFetcher, FileStream("log*.npz", lambda path: dict(np.load(path)), group=3, workers=0)),
        "iterator": (OfflineStreamFetcher, Batches(episodes)),
        "batch": (OfflineMemoryDataFetcher, TrainingData(batch=columns)),
        "episodes": (OfflineMemoryDataFetcher, TrainingData(episode_refs=refs)),
    }


@pytest.mark.parametrize("kind", ["stream", "columns", "iterator", "batch", "episodes"])
def test_each_source_trains_resumes_exactly_and_evaluates_as_a_dataset_does(kind):
    def train(out, *more):
        settings = {
            "offline.checkpoint_every": 7,
            "offline.eval_every": 5,
            "offline.eval_batches": 2,
            "offline.eval_batch_size": 50,
        }
        cfg, policy, *_ = pipelines.set_up(
            "td3_bc", {"exp_name": out, "offline.resume": Path(out).exists(), **settings}
        )
        fetcher, data = sources()[kind]
        parts = [
            (fetcher, data),
            (ding_ext.OfflineTrainer, policy),
            (OfflineEvaluator, policy, data),
            (ding_ext.OfflineCheckpointer, policy),
        ]
        pipelines.run(24, lambda: [*(part(cfg, *given) for part, *given in parts), *more])

    train("whole")
    with pytest.raises(ZeroDivisionError):
        train("broken", pipelines.crash_at(18))
    train("broken")
    assert_same_bits(saved("whole")["model"], saved("broken")["model"])
    assert metrics("whole") == metrics("broken")
    centre = saved("whole")["ding_ext"]["scaler"]["obs_scales"]["obs"][0]
    assert centre == pytest.approx(samples.steps()["obs"].mean(0), abs=0.6)

    cfg, policy, *_ = pipelines.set_up(
        "td3_bc", {"offline.metrics": ["td_error", "action_error"], "offline.eval_batch_size": 50}
    )
    expected = OfflineEvaluator(cfg, policy, samples.dataset()).evaluate()
    assert OfflineEvaluator(cfg, policy, sources()[kind][1]).evaluate() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("iql", {"policy.nstep": 3, "offline.frame_stack": 2}),
        ("iql", {"offline.history": 3}),
        ("dt", {"offline.reward_scale": 2}),
    ],
)
def test_a_stream_has_the_views_of_the_dataset(name, settings):
    cfg, found = pipelines.set_up(name, {**pipelines.UNSCALED, **settings})[0], []
    stream = sources()["stream"][1]
    for fetcher, data in ((OfflineStreamFetcher, stream), (OfflineMemoryDataFetcher, samples.dataset())):
        batches = [
            each if isinstance(each, list) else [each[key] for key in sorted(set(each.keys()) - {"index"})]
            for each in drawn(fetcher, cfg, data, 15)
        ]
        found.append(
            sorted(torch.cat([torch.cat([part.reshape(16, -1) for part in each], 1) for each in batches]).tolist())
        )
    assert found[0] == found[1]
    with pytest.raises(ding_ext.OfflineError, match="need episodes"):
        drawn(OfflineStreamFetcher, cfg, sources()["columns"][1])


def test_the_command_streams_a_folder():
    sources()
    Path("log9.npz").write_text("cut off")
    flags = ["train", "--data", ".", "--stream", "--policy", "iql", "--set", "offline.stream_workers=0"]
    assert "log9.npz" in refuse(*flags, "--out", "../refused")
    flags += ["--set", "offline.skip_bad_files=1", "--set", "offline.stream_epochs=3", "--out", "../streamed"]
    assert "a stream of 8 files, with 1 held out" in succeed(*flags)
    assert saved("../streamed")["ding_ext"]["progress"]["counters"]["trained_env_step"] == 3 * 7 * 30
    assert "td_error" in succeed("evaluate", "../streamed", "--json", "--set", "offline.fqe_steps=1")["metrics"]


def test_a_shuffling_data_loader_resumes_exactly_and_as_held_out_data_changes_nothing():
    def train(out, *more, evaluate=False):
        settings = {"exp_name": out, "offline.checkpoint_every": 4, "offline.eval_every": 2}
        cfg, policy, training, held_out = pipelines.set_up("td3_bc", {**settings, "offline.resume": Path(out).exists()})
        training, held_out = (torch.utils.data.DataLoader(each, 40, shuffle=True) for each in (training, held_out))
        parts = [
            (OfflineStreamFetcher, training),
            (ding_ext.OfflineTrainer, policy),
            (ding_ext.OfflineCheckpointer, policy),
        ]
        parts += [(OfflineEvaluator, policy, held_out)] * evaluate
        pipelines.run(12, lambda: [*(part(cfg, *given) for part, *given in parts), *more])

    train("whole"), train("scored", evaluate=True)
    with pytest.raises(ZeroDivisionError):
        train("broken", pipelines.crash_at(10))
    train("broken")
    for other in ("scored", "broken"):
        assert_same_bits(saved("whole")["model"], saved(other)["model"])


@pytest.mark.parametrize(("n_step", "rewards"), [(1, {10}), (3, {10, 15, 17.5})])
def test_rewards_that_a_transform_labels_are_scaled_and_added_up(n_step, rewards):
    sources()
    stream = FileStream("log*.npz", workers=0, make_transform=lambda: lambda rows: {**rows, "reward": np.ones(30)})
    cfg = {"policy": {"batch_size": 240, "nstep": n_step, "discount_factor": 0.5}, "offline": {"reward_scale": 10}}
    assert set(drawn(OfflineStreamFetcher, cfg, stream, 1)[0]["reward"].reshape(240, -1)[:, 0].tolist()) == rewards


def test_rows_unlike_those_that_scaling_was_fitted_on():
    batches = [{"obs": np.full((10_000, 1), size), "action": np.linspace(-size, size, 10_000)} for size in (1.0, 4.0)]
    with pytest.warns(UserWarning, match="4 times as far out"):
        seen = drawn(OfflineStreamFetcher, config(1, normalize_obs=True), batches, 2)
    assert seen[1]["obs"].max() == 3


def test_a_list_of_batches_can_be_held_out_and_missing_columns_are_named():
    cfg, policy, *_ = pipelines.set_up("td3_bc", {"offline.metrics": ["td_error"]})
    batches = samples.episodes_of(samples.steps())
    assert OfflineEvaluator(cfg, policy, batches).evaluate() == pytest.approx(
        OfflineEvaluator(cfg, policy, samples.dataset()).evaluate()
    )
    del batches[0]["next_obs"]
    with pytest.raises(ding_ext.OfflineError, match="needs a column next_obs"):
        pipelines.run(1, lambda: [OfflineStreamFetcher(cfg, batches[:1]), ding_ext.OfflineTrainer(cfg, policy)])


def test_a_stream_does_not_resume_with_other_rewards():
    sources()
    flags = ["train", "--data=log*.npz", "--stream", "--policy=iql", "--out=run", "--set=offline.stream_workers=0"]
    succeed(*flags, "--steps=1")
    assert "offline.reward_scale" in refuse(*flags, "--resume", "--set=offline.reward_scale=9")
