import copy
import math
from collections import Counter
from concurrent.futures import Future

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ding_ext import OfflineError, TrainingData
from ding_ext.data.dataset.views import View, ViewSpec
from ding_ext.data.sources.training_data import transitions_in

lengths = st.lists(st.integers(1, 9), min_size=1, max_size=7)
shards = st.integers(1, 6)


def future(value=None, error=None):
    made = Future()
    made.set_exception(error) if error else made.set_result(value)
    return made


def episodes(lengths):
    """Observations count up from 100 times the episode's number. Odd episodes terminate."""
    return [
        dict(obs=100.0 * n + np.arange(size + 1), action=np.zeros(size, int), reward=np.ones(size), terminated=n % 2)
        for n, size in enumerate(lengths)
    ]


@pytest.mark.parametrize(
    "content",
    [
        {},
        dict(batch={"x": [1]}, episodes=[]),
        dict(batch=[1, 2]),
        dict(batches={"x": [1]}),
        dict(batch_refs=[{"x": [1]}]),
        dict(episodes=[{"obs": [1]}]),
        dict(episodes=[dict(obs=[1], action=[1], reward=[1])]),
        dict(iterators=[3]),
        dict(batch={"x": [1, 2], "seq_lens": [3]}),
    ],
)
def test_anything_else_is_refused(content):
    with pytest.raises(OfflineError):
        TrainingData(**content)


@given(st.integers(1, 30), shards)
def test_rows_batches_and_references_are_shared_evenly(count, n):
    batches = [{"x": np.array([row])} for row in range(count)]
    for found in (
        [shard.batch["x"].tolist() for shard in TrainingData(batch={"x": np.arange(count)}).shard(n)],
        [[each["x"][0] for each in shard.batches] for shard in TrainingData(batches=batches).shard(n)],
        [
            [each.result() for each in shard.batch_refs]
            for shard in TrainingData(batch_refs=[*map(future, range(count))]).shard(n)
        ],
    ):
        assert [row for part in found for row in part] == list(range(count))
        assert len(found) == n and np.ptp([len(part) for part in found]) <= 1


def test_five_rows_over_four_ranks():
    assert [len(shard.batch["x"]) for shard in TrainingData(batch={"x": np.arange(5)}).shard(4)] == [2, 1, 1, 1]


@given(lengths, shards, st.integers(0, 3))
def test_episodes_are_cut_into_equal_steps_with_a_look_back_and_not_changed(lengths, n, lookback):
    given = episodes(lengths)
    before, parts = copy.deepcopy(given), TrainingData(episodes=given).shard(n, lookback)
    np.testing.assert_equal(given, before)
    pieces = [piece for shard in parts for piece in shard.episodes]
    assert np.ptp([sum(len(piece["obs"]) for piece in shard.episodes) for shard in parts]) <= 1
    assert [obs for piece in pieces for obs in piece["obs"]] == [obs for each in given for obs in each["obs"][:-1]]
    for piece in pieces:
        number, step = divmod(int(piece["obs"][0]), 100)
        earlier = piece["lookback"]["obs"].tolist() if "lookback" in piece else []
        assert earlier == given[number]["obs"][max(step - lookback, 0) : step].tolist()
        ends = number % 2 == 1 and step + len(piece["obs"]) == lengths[number]
        assert (piece["next_obs"] == piece["obs"] + 1).all() and piece["terminated"].sum() == ends != piece[
            "truncated"
        ][-1]


@given(lengths, shards)
def test_the_look_back_gives_cut_episodes_the_frame_stacks_of_whole_ones(lengths, n):
    parts = [shard for half in TrainingData(episodes=episodes(lengths)).shard(2, 2) for shard in half.shard(n, 2)]
    found = [transitions_in(shard.episodes, ViewSpec(View(frames=3)))["obs"] for shard in parts if shard.episodes]
    expected = [
        [100 * e + max(t - back, 0) for back in (2, 1, 0)] for e, size in enumerate(lengths) for t in range(size)
    ]
    assert np.concatenate(found).tolist() == expected


@given(st.integers(1, 20), st.integers(1, 12), st.integers(1, 4))
def test_minibatches_are_full_and_cover_each_epoch(count, size, epochs):
    data = TrainingData(batch={"x": np.arange(count)})
    found = [batch["x"].tolist() for batch in data.minibatches(size, epochs=epochs)]
    rows = [row for batch in found for row in batch]
    assert len(found) == math.ceil(epochs * count / size) and {len(batch) for batch in found} == {size}
    assert all(sorted(rows[first : first + count]) == list(range(count)) for first in range(0, epochs * count, count))
    assert count < 8 or epochs == 1 or rows[:count] != rows[count : 2 * count]
    assert len(list(data.minibatches(size, total=7))) == 7
    assert [batch["x"].tolist() for batch in data.minibatches()] == [list(range(count))]


@given(lengths, shards, st.integers(1, 5))
def test_all_shards_get_the_same_number_of_minibatches(lengths, n, size):
    batches = [{"x": np.arange(length)} for length in lengths]
    for content in (dict(batches=batches), dict(episode_refs=[*map(future, episodes(lengths))])):
        counts = {len(list(shard.minibatches(size, epochs=2))) for shard in TrainingData(**content).shard(n)}
        assert len(counts) == 1 and min(counts) >= 1


@given(lengths, shards, st.integers(1, 12))
def test_sequences_stay_together(lengths, n, size):
    data = TrainingData(batch={"of": np.repeat(np.arange(len(lengths)), lengths), "seq_lens": lengths})
    assert [each for shard in data.shard(n) for each in shard.batch["seq_lens"]] == lengths
    seen = Counter()
    for batch in data.minibatches(size, epochs=2):
        assert size <= len(batch["of"]) < size + batch["seq_lens"][-1]
        for sequence in np.split(batch["of"], batch["seq_lens"].cumsum()[:-1]):
            assert sequence.tolist() == [sequence[0]] * lengths[sequence[0]]
            seen[sequence[0]] += 1
    assert len(seen) == len(lengths) and min(seen.values()) >= 2


def test_lost_references_are_skipped_and_counted_but_not_all():
    pending, lost = Future(), future(error=RuntimeError("node died"))
    data = TrainingData(batch_refs=[pending, lost, future([{"x": [2]}, {"x": [3]}])])
    data.shard(2)  # it resolves nothing, or it would wait here
    pending.set_result({"x": [1]})
    with pytest.warns(UserWarning, match="1 of 3"):
        assert [batch["x"].tolist() for batch in data.minibatches()] == [[1, 2, 3]] and data.lost == 1
    with pytest.warns(UserWarning, match="lost"):
        assert [len(list(shard.minibatches(1))) for shard in TrainingData(batch_refs=[pending, lost]).shard(2)] == [
            1,
            1,
        ]
    with pytest.raises(OfflineError, match=r"All 2 .* node died"), pytest.warns(UserWarning):
        list(TrainingData(batch_refs=[lost, lost]).minibatches())
