"""A policy with `offline.history` sees the same earlier steps on every path."""

import warnings

import numpy as np
import pandas as pd
import pipelines
import pytest
import samples
import torch
from commands import succeed
from ding.framework import OfflineRLContext, task
from learned import trained

from ding_ext import (
    OfflineDataset,
    OfflineEvaluator,
    OfflineMemoryDataFetcher,
    TrainingData,
    load_dataset,
    load_policy,
    make_policy,
)
from ding_ext.acting.earlier_rows import history_of
from ding_ext.algorithms.acting import values_of
from ding_ext.data.dataset.fitting import with_choices
from ding_ext.data.dataset.scaling import fit_processor
from ding_ext.data.dataset.views import View, ViewSpec
from ding_ext.errors import DataError, SettingError
from ding_ext.estimates.comparison import history_length
from ding_ext.settings import Settings
from ding_ext.spec.inputs import read
from ding_ext.spec.processor import Processor
from ding_ext.training.batches import BatchBuilder
from ding_ext.tree import map_tree, slice_rows, stack_rows

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")


def by_hand(values, first, end, steps):
    """The rows from `first` up to `end`, the last `steps` of them, after zeros."""
    kept = list(values[first:end])[-steps:]
    return np.array([np.zeros_like(values[0])] * (steps - len(kept)) + kept)


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("discrete", [False, True])
def test_a_history_is_the_earlier_steps_of_the_same_episode(discrete, n_step):
    lengths = 7, 1, 2, 9
    columns = samples.steps(lengths, discrete)
    batch = samples.dataset(lengths=lengths, discrete=discrete).n_step(n_step, 0.9).with_view(history=4)[:]
    ends = np.cumsum(lengths).repeat(lengths)
    for row, (first, end) in enumerate(zip(ends - np.repeat(lengths, lengths), ends, strict=True)):
        for name, until in (("history", row), ("next_history", min(row + n_step, end))):
            assert batch[name]["length"][row] == min(until - first, 4)
            for key in ("obs", "action"):
                np.testing.assert_array_equal(batch[name][key][row], by_hand(columns[key], first, until, 4))


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("discrete", [False, True])
def test_pushing_a_step_gives_the_next_rows_inputs_and_a_start_is_all_zeros(discrete, steps):
    data = samples.dataset(lengths=(5, 6), discrete=discrete).with_view(history=steps)
    processor = fit_processor(data, Settings(history=steps, normalize_obs=True, scale_actions=True))
    batch = processor.batch(data[:])
    assert batch["obs"].shape == (11, 3 + steps * (3 + 2 + 1)) and "history" not in batch
    assert not batch["obs"][[0, 5], 3:].any()
    assert batch["obs"][:, 8].tolist() == [0, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1]
    torch.testing.assert_close(batch["obs"][1:5, 3:6], batch["obs"][:4, :3])
    pushed = processor.pushed(batch["obs"], batch["action"], processor(data[:]["next_obs"]))
    torch.testing.assert_close(pushed, batch["next_obs"])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "iql" else pytest.mark.slow)
        for name, (kind, _, _) in pipelines.POLICIES.items()
        if kind not in ("dt", "own")
    ],
)
def test_every_algorithm_trains_and_is_evaluated_on_it(name):
    policy, _ = pipelines.train(name, 3, {"offline.history": 2, "offline.eval_every": 3}, save=True)
    assert policy.cfg.model.obs_shape == 3 + 2 * (3 + 2 + 1)
    assert np.isfinite(pipelines.metrics("run", "eval")[-1]["eval/value"])


def test_shards_of_an_episode_keep_its_history():
    columns, wanted = samples.steps((11, 7)), ViewSpec(View(history=3))
    shards = [TrainingData(episodes=samples.episodes_of(columns)).shard_table(rank, 3, wanted) for rank in range(3)]
    whole = samples.dataset(lengths=(11, 7)).viewed(wanted)[:]
    assert_equal(stack_rows([map_tree(torch.tensor, each["history"]) for each in shards], torch.cat), whole["history"])


def table(episodes=4, length=130, seed=0):
    """Rows of several units, interleaved, with a text feature, a gap and a text action. `y` numbers them."""
    random, count = np.random.default_rng(seed), episodes * length
    steps = np.arange(count) // episodes
    return pd.DataFrame(
        {
            "unit": [f"u{each % episodes}" for each in range(count)],
            "at": pd.Timestamp("2025-01-20") + pd.to_timedelta(steps, "h"),
            "x": np.where(random.random(count) < 0.1, np.nan, random.normal(size=count)),
            "y": np.arange(count) * 1.0,
            "load": random.choice(["tiles", "bricks"], count),
            "mode": random.choice(["low", "high", "off"], count),
            "gain": random.normal(size=count),
        }
    )


def one_after_another(rows):
    return rows.sort_values(["unit", "at"], ignore_index=True)


def with_ends(rows, flag="terminated"):
    rows = one_after_another(rows)
    return rows.assign(**{flag: rows.index % 13 == 12})


def counted(rows):
    return rows.assign(at=rows.index % 13)


#: How a table may be laid out, and the columns that differ from the usual.
LAYOUTS = {
    "interleaved": (lambda rows: rows, {}),
    "shuffled": (lambda rows: rows.sample(frac=1, random_state=0), {}),
    "days first": (lambda rows: rows.assign(at=rows["at"].dt.strftime("%d/%m/%Y %H:%M")), {}),
    "nanoseconds": (lambda rows: rows.assign(at=rows["at"].astype("int64")), {}),
    "a date and a time": (
        lambda rows: rows.assign(day=rows["at"].dt.strftime("%Y-%m-%d"), at=rows["at"].dt.strftime("%H:%M")),
        {"step": ["day", "at"]},
    ),
    "two ids": (lambda rows: rows.assign(site=rows.index % 2, unit=rows.index % 4 // 2), {"episode": ["site", "unit"]}),
    "an outage": (lambda rows: rows[~rows.index.isin(range(200, 240)) & (rows.index != 301)], {}),
    "no action": (lambda rows: rows.assign(mode=rows["mode"].where(rows.index % 57 != 56)), {}),
    "no step": (lambda rows: rows.drop(columns="at"), {"step": None}),
    "one series": (lambda rows: rows[rows["unit"] == "u1"].drop(columns="unit")[::-1], {"episode": None}),
    "flags in an id": (with_ends, {"terminated": "terminated"}),
    "flags alone": (lambda rows: with_ends(rows).drop(columns=["unit", "at"]), {"episode": None, "step": None}),
    "steps that restart": (lambda rows: counted(one_after_another(rows)), {}),
    "steps and no id": (lambda rows: counted(with_ends(rows, "truncated")).drop(columns="unit"), {"episode": None}),
    "lagged": (lambda rows: rows.assign(mode=rows["mode"].where(rows.index > 3)), {}),
    "numbers": (lambda rows: rows.assign(mode=rows["gain"] * 3, turn=rows["y"] / 7), {"action": ["mode", "turn"]}),
    "mixed": (lambda rows: rows.assign(power=rows["gain"] * 3), {"action": ["power", "mode"]}),
    "two labels": (lambda rows: rows.assign(gear=rows.index % 2 + 4), {"action": ["mode", "gear"]}),
    "whole numbers": (lambda rows: rows.assign(mode=rows.index % 3 * 5 + 5), {}),
}
COLUMNS = {"episode": "unit", "step": "at", "obs": ["y", "x", "load"], "action": "mode", "reward": "gain"}


def found(rows, earlier, processor):
    labels = list(processor.spec.action.choices or range(processor.spec.history.labels))
    return history_of(rows, read(rows, processor, labels).obs, earlier, processor, labels)


def assert_equal(first, second):
    map_tree(lambda one, other: np.testing.assert_array_equal(one.float(), other.float()), first, second)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_history_that_is_found_in_a_table_is_the_one_that_was_trained_on(layout):
    change, columns = LAYOUTS[layout]
    rows = change(table()).reset_index(drop=True)
    data = load_dataset(rows, columns={role: name for role, name in {**COLUMNS, **columns}.items() if name})
    if data.log.columns["action"].dtype.kind != "f":
        data = data.recoded(with_choices(data.log.spec, data.log, None))
    processor = Processor.from_state(fit_processor(data, Settings(history=3)).state())
    batch = data.with_view(history=3)[:]
    places = pd.Index(rows["y"]).get_indexer(batch["obs"][:, 0].numpy())
    assert set(batch["history"]["length"].tolist()) == {0, 1, 2, 3}
    assert_equal(slice_rows(found(rows, rows, processor), places), batch["history"])

    is_sorted = "at" in rows and processor.spec.history.distinct_steps
    for index in np.random.default_rng(0).choice(len(places), 6):
        place = places[index]
        earlier = pd.concat([rows, rows[::3]]).sample(frac=1, random_state=0) if is_sorted else rows[:place]
        own = found(rows.iloc[place].to_dict(), earlier.to_dict("records") if index % 2 else earlier, processor)
        assert_equal(own, slice_rows(batch["history"], [index]))


def test_a_history_that_is_stale_or_has_its_ids_in_another_case_gets_a_warning():
    rows = table()
    processor = fit_processor(load_dataset(rows, columns=COLUMNS), Settings(history=3))
    now, earlier = rows[-4:], rows[:-4]
    for given, message in ((earlier[:40], "long after"), (earlier.assign(unit=earlier["unit"].str.upper()), "alike")):
        with pytest.warns(UserWarning, match=message):
            assert not found(now, given, processor)["length"].any()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert found(now.assign(unit=["u0", "new", "u2", "u3"]), earlier, processor)["length"].tolist() == [3, 0, 3, 3]


def test_a_history_that_cannot_be_read_is_refused_by_name():
    rows = table(length=8)
    processor = fit_processor(load_dataset(rows, columns=COLUMNS), Settings(history=3))
    now, earlier = rows[-4:], rows[:-4]
    mistakes = {
        "Give the history the column unit": (now, earlier.drop(columns="unit")),
        "Give the rows the column unit": (now.drop(columns="unit"), earlier),
        "needs a column mode": (now, earlier.drop(columns="mode")),
        "needs a column load": (now, earlier.drop(columns="load")),
        "no action 'warm'": (now, earlier.assign(mode="warm")),
        "x has inf": (now, earlier.assign(x=np.inf)),
        "Column at needs one value": (now, earlier.assign(at=earlier["at"].where(earlier.index > 0))),
        "columns' names": (now, np.zeros((3, 3))),
    }
    for message, given in mistakes.items():
        with pytest.raises(DataError, match=f"The history cannot be read.*{message}"):
            found(*given, processor)
    assert found(now.assign(unit=["u0", "new", "u2", "u3"]), earlier[-7:], processor)["length"].tolist() == [1, 0, 2, 2]
    assert not found(now, earlier[:0].to_dict("list"), processor)["length"].any()
    records = earlier.drop(columns=["unit", "at"]).to_dict("records")
    matched = found(now, [records[:5], [], records[7:8], records[5:7]], processor)
    assert matched["obs"][..., 0].tolist() == [[2, 3, 4], [0, 0, 0], [0, 0, 7], [0, 5, 6]]


def test_predict_keeps_no_state_and_takes_arrays():
    data = samples.dataset(lengths=(9, 9))
    policy, batch = trained("iql", data, history=3), data.with_view(history=3)[:]
    wanted = policy.predict(batch["obs"], history=batch["history"])
    first = {name: batch[name][:5].numpy() for name in ("obs", "action")}
    for history in (first, {name: values[None] for name, values in first.items()}):
        np.testing.assert_allclose(policy.predict(batch["obs"][5:6], history=history), wanted[5:6], atol=1e-6)
    at_start = policy.predict(batch["obs"])
    assert np.flatnonzero(np.isclose(at_start, wanted, atol=1e-6).all(1)).tolist() == [0, 9]
    np.testing.assert_array_equal(policy.predict(batch["obs"], history=[]), at_start)
    with torch.no_grad():
        seen = policy.actor.processor.batch(data.with_view(history=3)[:])
        values = values_of(policy.actor.algorithm, seen["obs"], seen["action"]).numpy()
    own = policy.q_values(batch["obs"], batch["action"], history=batch["history"])
    assert np.corrcoef(own, values)[0, 1] == pytest.approx(1)
    with pytest.raises(DataError, match="one row at a time"):
        policy.predict(batch["obs"], history=first)

    plain = trained("iql", data, 1)
    np.testing.assert_array_equal(plain.predict(batch["obs"], history="anything"), plain.predict(batch["obs"]))


@pytest.mark.slow
def test_nested_observations_and_chunks_keep_their_history_in_play_and_in_an_export():
    columns = samples.steps()
    for name in ("obs", "next_obs"):
        columns[name] = {"arm": columns[name][:, :2], "speed": columns[name][:, 2]}
    data = OfflineDataset.from_arrays(**columns)
    policy = trained("bc", data, 4, "run", history=2, action_chunk=3)
    state, taken, obs = None, [], slice_rows(columns["obs"], np.arange(4)[:, None])
    for step in range(4):
        action, state = policy.actor.act(slice_rows(obs, step), state)
        taken.append(action)
    history = {"obs": slice_rows(columns["obs"], np.arange(1, 3)[None]), "action": np.stack(taken[1:3], 1)}
    chunk = policy.predict(slice_rows(obs, 3), history=history)
    np.testing.assert_allclose(chunk[:, 0], taken[3], atol=1e-6)

    succeed("export", "run", "policy.pt2")
    inputs = slice_rows(obs, 3), *history["obs"].values(), history["action"], np.array([2])
    exported = torch.export.load("policy.pt2").module()(*map_tree(torch.tensor, inputs))
    np.testing.assert_allclose(exported.detach(), chunk, atol=1e-5)


def test_a_reference_policy_is_compared_on_its_own_history():
    data = samples.dataset()
    cfg, policy = make_policy("iql", data, history=2, exp_name="run")
    reference = load_policy(policy)
    with task.start(ctx=OfflineRLContext()):
        OfflineMemoryDataFetcher(cfg, data)
        assert OfflineEvaluator(cfg, policy, data, reference=reference).evaluate()["policy_distance"] < 1e-10


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [("iql", {"frame_stack": 2}, "no frames"), ("dt", {}, "window of its own")],
)
def test_a_second_kind_of_memory_is_refused(name, settings, message):
    with pytest.raises(SettingError, match=message):
        cfg, _ = make_policy(name, samples.dataset(), history=2, **settings)
        BatchBuilder(cfg)


def driven(dead_time, seed=0):
    """A level that follows random actions that many steps late, beside a swing that no linear model fits."""
    random = np.random.default_rng(seed)
    actions, states = random.uniform(-1, 1, (60, 60)), random.normal(0, 0.2, (61, 60, 2))
    for step in range(60):
        level, swing = states[step].T
        arriving = actions[step - dead_time] * (step >= dead_time)
        states[step + 1] += np.column_stack([0.9 * level + arriving, np.sin(2 * swing) + level / 2])
    obs, next_obs = (part.swapaxes(0, 1).reshape(-1, 2) for part in (states[:-1], states[1:]))
    last = np.arange(len(obs)) % 60 == 59
    columns = dict(obs=obs, next_obs=next_obs, action=actions.T.reshape(-1, 1), reward=-np.square(next_obs[:, 0]))
    return OfflineDataset.from_arrays(**columns, terminated=last & False, truncated=last)


@pytest.mark.parametrize(("dead_time", "length"), [(0, 0), (5, 6)])
def test_the_chosen_length_is_the_least_tried_that_covers_the_dead_time(dead_time, length):
    assert history_length(driven(dead_time)) == length
