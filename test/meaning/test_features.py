"""Each kind of feature teaches the policy what it should, and a few wild values do not."""

import unicodedata

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
import torch
from commands import succeed
from hypothesis import given
from hypothesis import strategies as st
from learned import trained
from onnx import TensorProto, helper

from ding_ext import OfflineError, estimate_return, load_dataset
from ding_ext.errors import OfflineWarning
from ding_ext.export.spellings import pattern_of
from ding_ext.spec.features import Category, Time


def decisions(rows, obs, **columns):
    return load_dataset(pd.DataFrame({"reward": 1.0, **rows}), columns={"obs": obs, **columns}, bandit=True)


def cloned(dataset, steps=300, **settings):
    return trained("discrete_bc", dataset, steps, learning_rate=0.01, batch_size=128, **settings)


def stamps(start, count, seed):
    minutes = np.random.default_rng(seed).integers(60 * 24 * 90, size=count)
    return pd.Series(pd.Timestamp(start) + pd.to_timedelta(minutes, "min"))


def seconds(times):
    return (times - pd.Timestamp(0)).dt.total_seconds()


def in_office_hours(times):
    return np.where((times.dt.weekday < 5) & times.dt.hour.between(9, 16), "heat", "rest")


def test_a_time_stamp_gives_the_time_of_day_and_the_weekday():
    logged, next_year = stamps("2025-01-01", 3000, 0), stamps("2026-06-01", 500, 1)
    policy = cloned(decisions({"at": logged.astype(str), "action": in_office_hours(logged)}, "at"))
    assert (policy.predict({"at": next_year}) == in_office_hours(next_year)).mean() > 0.98


@pytest.mark.slow
def test_the_learned_models_know_the_time_of_day():
    """Heating earns 1 from 9 to 17 and costs 1 otherwise, so heating just then earns 8 a day."""
    times = pd.Series(pd.date_range("2025-01-06", periods=24 * 200, freq="h"))
    heat = np.random.default_rng(0).integers(2, size=len(times))
    reward = heat * np.where(times.dt.hour.between(9, 16), 1.0, -1.0)
    log = pd.DataFrame({"at": times, "action": heat, "reward": reward, "done": times.dt.hour == 23})
    dataset = load_dataset(log, columns={"obs": "at"})
    found = estimate_return(lambda rows: rows["at"].dt.hour.between(9, 16).astype(int), dataset, discount=1)
    assert found.value == pytest.approx(8, abs=1.5) and found.low < 8 < found.high


SPELLINGS = {
    "typed": lambda times: times,
    "typed, with a zone": lambda times: times.dt.tz_localize("Asia/Tokyo"),
    "ISO": lambda times: times.dt.strftime("%Y-%m-%dT%H:%M:%S"),
    "with an offset": lambda times: times.dt.strftime("%Y-%m-%d %H:%M:%S-05:00"),
    "German": lambda times: times.dt.strftime("%d.%m.%Y %H:%M"),
    "British": lambda times: times.dt.strftime(" %d/%m/%Y %H:%M"),
    "American": lambda times: times.dt.strftime("%m/%d/%Y %I:%M %p"),
    "in words": lambda times: times.dt.strftime("%d %b %Y %H:%M"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_time_is_read_by_the_local_clock_however_it_is_spelled(spelling):
    times = stamps("2025-01-01", 50, 0)
    cells = SPELLINGS[spelling](times).where(times.index != 3)
    found = decisions({"at": cells, "action": np.arange(50) % 2}, "at")[:]["obs"]
    np.testing.assert_array_equal(found, seconds(times).where(times.index != 3))


def test_the_inputs_of_a_time_are_those_that_pandas_gives():
    times = stamps("1969-11-01", 400, 2)
    inputs = Time.encoder([Time("at")])(torch.tensor(seconds(times).to_numpy())[:, None]).numpy()
    day = (times - times.dt.normalize()).dt.total_seconds() / 86_400
    np.testing.assert_allclose(inputs[:, [0, 4]].T, [np.sin(2 * np.pi * day), np.cos(2 * np.pi * day)], atol=1e-5)
    np.testing.assert_array_equal(inputs[:, 8:], np.eye(7)[(times.dt.weekday - 3) % 7])  # 1970 began on a Thursday


def test_a_later_date_is_read_in_the_order_that_the_log_showed():
    logged = stamps("2025-01-01", 1500, 0).dt.normalize()
    weekend = np.where(logged.dt.weekday > 4, "shut", "open")
    policy = cloned(decisions({"day": logged.dt.strftime("%d/%m/%Y"), "action": weekend}, "day"), 60)
    assert policy.predict({"day": ["03/01/2026", "01/04/2026"]}).tolist() == ["shut", "open"]  # a Saturday, a Wednesday
    with pytest.raises(OfflineError, match="first or second"):
        decisions({"day": ["03/01/2026", "01/04/2026"], "action": [0, 1]}, "day")


def test_a_stray_word_among_dates_is_refused():
    with pytest.raises(OfflineError, match="'Total', which is neither"):
        decisions({"day": ["2025-01-02", "2025-01-03", "Total"], "action": [0, 1, 0]}, "day")


def test_numbers_and_dates_can_be_named_as_categories():
    rows = {"zone": [7, 30, 7], "day": ["2025-01-02", "2025-01-01", "2025-01-01"], "action": [0, 1, 0]}
    features = decisions(rows, ["zone", "day"], category=["zone", "day"]).log.spec.features
    assert [each.categories for each in features] == [("30", "7"), ("2025-01-01", "2025-01-02")]


def test_a_whole_number_that_the_log_lacks_acts_like_its_neighbours():
    stock = np.random.default_rng(0).choice([0, 5, 10, *range(20, 60, 2)], 2000)
    policy = cloned(decisions({"stock": stock, "action": np.where(stock <= 10, "reorder", "hold")}, "stock"), 100)
    with pytest.warns(OfflineWarning, match="stock has 6"):
        assert policy.predict({"stock": [6, 5, 10, -1, 33, 99]}).tolist() == ["reorder"] * 4 + ["hold"] * 2


@pytest.mark.slow
def test_a_lone_number_acts_the_same_in_any_unit_and_in_onnx():
    stock, later = np.random.default_rng(0).choice([0, 5, 10, 20, 30], 400), np.append(np.arange(-5.0, 40), np.nan)
    logs = (decisions({"stock": unit * stock, "action": stock % 20 // 5}, "stock") for unit in (1, 0.037))
    whole, scaled = (cloned(log, 40, folder=folder) for log, folder in zip(logs, ("whole", "scaled"), strict=True))
    succeed("export", "whole", "policy.onnx")
    with pytest.warns(OfflineWarning):
        wanted = whole.predict(later)
        np.testing.assert_allclose(scaled.action_values(0.037 * later), whole.action_values(later), atol=1e-2)
    (found,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": later.astype(np.float32)})
    assert found.tolist() == wanted.tolist() and len(set(wanted)) == 3


def test_the_cells_of_a_grid_each_learn_their_own_action():
    moves, cells = np.random.default_rng(0).integers(4, size=64), np.arange(2000) % 64
    policy = cloned(decisions({"cell": cells, "action": moves[cells]}, "cell"))
    assert policy.predict({"cell": np.arange(64)}).tolist() == moves.tolist()


@pytest.mark.parametrize(("wild", "count"), [(1e6, 8), (-9999, 8), (-9999, 500)])
def test_a_few_wild_readings_do_not_ruin_the_scaling(wild, count):
    heat, load = np.random.default_rng(0).normal(20, 3, (2, 4000))
    rows = {
        "heat": np.where(np.arange(4000) % (4000 // count), heat, wild),
        "load": load,
        "action": (heat > 20).astype(int),
    }
    policy = cloned(decisions(rows, ["heat", "load"]), 100)
    assert (policy.predict({"heat": heat, "load": load}) == rows["action"]).mean() > 0.95
    pd.DataFrame(rows).to_csv("log.csv", index=False)
    warnings = succeed("inspect", "log.csv", "--bandit", "--column=obs=heat,load", "--json")["warnings"]
    assert [each.partition(", where")[0] for each in warnings if "outlier" in each] == [
        f"Column heat has {count} outliers, as far out as {wild:g}"
    ]


def test_one_wild_reward_does_not_decide_the_policy():
    random = np.random.default_rng(0)
    signal, action = random.normal(size=3000), random.integers(2, size=3000)
    reward = (action == (signal > 0)).astype(float)
    reward[np.flatnonzero(reward == 0)[0]] = 99_999
    rows = {"signal": signal, "action": action, "reward": reward}
    with pytest.warns(OfflineWarning, match="reward has an outlier, 99999.*leaves out about 9999"):
        policy = trained("discrete_iql", decisions(rows, "signal"), 400, batch_size=128)
    assert (policy.predict({"signal": signal}) == (signal > 0)).mean() > 0.95
    pd.DataFrame(rows).to_csv("log.csv", index=False)
    assert "reward has an outlier, 99999" in succeed("inspect", "log.csv", "--bandit", "--column=obs=signal")


def test_the_rare_reward_of_a_goal_is_no_outlier():
    steps = np.arange(3000)
    reward = np.where(steps % 1000 == 9, 1e5, -np.random.default_rng(0).random(3000))
    log = pd.DataFrame({"obs": steps / 7, "action": steps % 2, "reward": reward, "done": steps % 10 == 9})
    assert trained("discrete_iql", load_dataset(log)).actor.processor.spec.objective.outliers == ()


def test_one_wild_action_does_not_widen_the_range():
    signal = np.random.default_rng(0).uniform(-1, 1, 2000)
    rows = {"signal": signal, "action": np.where(np.arange(2000) == 5, -9999, 50 + 10 * signal)}
    policy = trained("bc", decisions(rows, "signal"), 300, learning_rate=0.003, batch_size=128)
    assert np.abs(policy.predict({"signal": signal}) - (50 + 10 * signal)).mean() < 1


PIECES = st.sampled_from(
    [*"aAsSß\u017fiIİ\u0131fﬁﬃ1.…①eéÉêệ\u0323\u0302\u0301\u03c3ςΣ한하\u1112\u1161\u11ab(|\\ \u00a0\u3000", "ss", "st"]
)


@given(st.lists(PIECES, min_size=1, max_size=6).map("".join), st.data())
def test_onnx_matches_just_the_spellings_that_predict_does(label, data):
    forms = [unicodedata.normalize(form, label) for form in ("NFC", "NFD", "NFKC", "NFKD")]
    texts = [change(form) for form in forms for change in (str, str.upper, str.lower, "' {}. ".format, "{}..".format)]
    texts += [label[1:], label[:-1], label[::-1], "", *data.draw(st.lists(st.lists(PIECES, max_size=3).map("".join)))]
    node = helper.make_node("RegexFullMatch", ["text"], ["matches"], pattern=pattern_of(label))
    ends = [
        [helper.make_tensor_value_info(*each, None)]
        for each in (("text", TensorProto.STRING), ("matches", TensorProto.BOOL))
    ]
    model = helper.make_model(
        helper.make_graph([node], "match", *ends), opset_imports=[helper.make_opsetid("", 20)], ir_version=9
    )
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"text": np.array(texts, object)})
    with pytest.warns(OfflineWarning):
        wanted = Category("text", categories=(label,)).read(pa.array([*texts, "none of them"]))[:-1] == 0
    assert dict(zip(texts, found.tolist(), strict=True)) == dict(zip(texts, wanted.tolist(), strict=True))
