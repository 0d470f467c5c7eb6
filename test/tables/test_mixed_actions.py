"""Actions of labels and numbers: how they are read, learned, refused and given back."""

import json

import heater
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from commands import refuse, succeed
from learned import trained

from ding_ext import OfflineDataset, load_dataset, load_policy, make_policy
from ding_ext.algorithms.distributions import MixedPolicy, NoisyParts
from ding_ext.data.dataset.fitting import action_kind
from ding_ext.errors import DataError, SettingError
from ding_ext.models.mixed import MixedActor
from ding_ext.spec.parts import columns_of

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")
FLAGS = ["--bandit", "--column=obs=price,site", "--column=action=fuel,power", "--column=reward=profit"]


def log_of(table, **columns):
    return load_dataset(table, columns={**heater.COLUMNS, **columns}, bandit=True)


def actions_in(dataset):
    return pd.DataFrame(columns_of(dataset.log.spec.action, dataset[:]["action"].numpy()))


def assert_has_actions_of(dataset, table):
    found = actions_in(dataset)
    assert found["fuel"].tolist() == table["fuel"].tolist()
    np.testing.assert_allclose(found["power"], table["power"], rtol=1e-6)


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl"])
def test_files_with_other_labels_and_orders_are_one_log_which_converts(kind):
    table = heater.table(60).sort_values("fuel", ascending=False, ignore_index=True)
    write = {
        "csv": lambda rows, name: rows.to_csv(name, index=False),
        "parquet": pd.DataFrame.to_parquet,
        "jsonl": lambda rows, name: rows.to_json(name, orient="records", lines=True),
    }[kind]
    write(table[:20], f"day1.{kind}")
    write(table[20:].iloc[:, ::-1], f"day2.{kind}")
    assert_has_actions_of(log_of(f"day*.{kind}"), table)
    succeed("convert", f"day*.{kind}", "converted", *FLAGS)
    assert_has_actions_of(load_dataset("converted"), table)
    assert_has_actions_of(
        OfflineDataset.join([log_of(table[:20]), log_of(table[20:], action=["power", "fuel"])]), table
    )


def test_a_nested_action_may_hold_a_text_and_a_list():
    rows = [{"obs": n, "reward": 1, "action": {"tool": "ab"[n % 2], "push": [n / 2, -n / 4]}} for n in range(8)]
    with open("log.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    found = actions_in(load_dataset("log.jsonl", bandit=True))
    assert found.iloc[3].to_dict() == {"action.push.0": 1.5, "action.push.1": -0.75, "action.tool": "b"}


def test_inspect_shows_each_part():
    table = heater.table(200)
    table.to_csv("log.csv", index=False)
    shown = succeed("inspect", "log.csv", *FLAGS)
    assert f"gas: {(table['fuel'] == 'gas').mean():.1%}" in shown
    assert "part of the action, one of 3: electric, gas, wood" in shown
    assert f"{table['fuel'][0]}, {table['power'][0]:.6g}" in shown


@pytest.mark.parametrize("part", ["fuel", "power"])
def test_a_part_with_no_value_is_refused(part):
    table = heater.table(20)
    table.loc[7, part] = None
    table.to_csv("log.csv", index=False)
    assert f"Column {part}" in (said := refuse("inspect", "log.csv", *FLAGS)) and "row 7" in said


@pytest.mark.parametrize("name", ["rebrac", "discrete_iql", "dt"])
def test_other_algorithms_say_which_to_use(name):
    with pytest.raises(SettingError, match=r"labels \(fuel\).* These can: bc, .*iql"):
        trained(name, log_of(heater.table(50)))


def test_a_clone_gives_the_numbers_that_go_with_its_label():
    """Either fuel is about as likely, and the mean power of both is one that neither is ever given."""
    table = heater.table(1000)
    table["fuel"] = np.where(np.arange(1000) % 5 < 3, "gas", "wood")
    table["power"] = np.where(table["fuel"] == "gas", 80, 20) + table["power"] / 50
    found = trained("bc", log_of(table), 200, batch_size=128).predict(table)
    assert (found["fuel"] == "gas").mean() > 0.9
    assert found["power"][found["fuel"] == "gas"].min() > 72


@pytest.mark.slow
def test_iql_finds_the_best_label_and_its_number():
    table, fresh = heater.table(4000), heater.table(1000, seed=1)
    policy = trained("iql", log_of(table), 1500, batch_size=256, actor_decay_steps=1500, learning_rate_actor=1e-3)
    logged, best = heater.worth(fresh, fresh), heater.worth(fresh, heater.best(fresh))
    assert heater.worth(fresh, policy.predict(fresh)) > logged + 0.85 * (best - logged)
    truth = heater.profit(fresh["price"], heater.FUELS.searchsorted(fresh["fuel"]), fresh["power"])
    assert np.abs(policy.q_values(fresh, fresh) - truth).mean() < 0.1
    with pytest.raises(DataError, match="'coal' as its fuel"):
        policy.q_values(fresh, fresh.assign(fuel="coal"))


@pytest.mark.parametrize("name", ["bc", "rebrac", "td3_bc"])
@pytest.mark.parametrize("named", [True, False])
def test_a_switch_among_numbers_comes_back_as_0_or_1_in_an_array(name, named):
    table = heater.table(200).assign(valve=np.arange(200) % 5 < 2)
    given = table[["price"]].to_numpy()
    arrays = dict(obs=given, action=table[["valve", "power"]].to_numpy(float), reward=table["profit"].to_numpy())
    log = OfflineDataset.from_arrays(**arrays, terminated=np.ones(200, bool))
    found = trained(name, log_of(table, obs=["price"], action=["valve", "power"]) if named else log).predict(given)
    assert isinstance(found, np.ndarray) and found.shape == (200, 2)
    assert set(found[:, 0]) <= {0, 1} and (found[:, 1] % 1).any()


def test_a_policy_that_knows_a_switch_as_a_number_reads_a_log_that_spells_it():
    table = heater.table(40).assign(valve=lambda rows: 1 * (rows["price"] > 0.5))
    spec = trained("td3_bc", log_of(table, action=["valve", "power"]), 1).actor.processor.spec
    spelled = log_of(table.assign(valve=np.where(table["valve"], "yes", "no")), action=["power", "valve"])
    np.testing.assert_allclose(spelled.recoded(spec)[:]["action"], table[["valve", "power"]], rtol=1e-6)
    with pytest.raises(DataError, match="valve is text in one log"):
        log_of(table.assign(valve=table["fuel"]), action=["power", "valve"]).recoded(spec)


def test_codes_are_labels_if_they_are_few_or_named_and_not_said_to_be_amounts():
    table = heater.table(400).assign(gear=np.arange(400) % 3 * 5, recipe=np.arange(400) % 40 + 8)

    def labels(**columns):
        return trained("bc", log_of(table, **columns), 1).actor.processor.spec.action.labels

    assert labels(action=["gear", "power"]) == ((0, 5, 10), ())
    assert labels(action=["recipe", "power"]) == ()
    assert labels(action=["recipe", "power"], category="recipe") == (tuple(range(8, 48)), ())
    assert action_kind(log_of(table, action=["gear", "power"]).log, discrete=False) == "continuous"


def test_few_combinations_are_listed_and_many_are_chosen_part_by_part():
    table = heater.table(300).assign(tone=lambda rows: np.where(rows["fuel"] == "gas", "loud", "soft"))
    log = log_of(table, action=["fuel", "tone"])
    assert action_kind(log.log) == "discrete"
    policy = trained("discrete_linear", log)
    assert policy.actions == [("electric", "soft"), ("gas", "loud"), ("wood", "soft")]
    assert set(policy.predict(table).itertuples(index=False, name=None)) <= set(policy.actions)

    random = np.random.default_rng(0)
    obs = random.normal(size=(12_000, 20)).astype(np.float32)
    switches = (obs > 0) ^ (random.random(obs.shape) < 0.1)
    many = OfflineDataset.from_arrays(obs=obs, action=switches, terminated=np.ones(len(obs), bool))
    assert action_kind(many.log) == "mixed"
    found = trained("bc", many, 150, batch_size=128, learning_rate=0.005).predict(obs[:200])
    assert found.dtype == np.int64 and (found == (obs[:200] > 0)).mean() > 0.9


def test_a_mask_that_fits_two_parts_goes_by_its_name_or_is_refused():
    table = heater.table(40).assign(spare=lambda rows: rows["fuel"], allowed="electric|gas|wood")
    with pytest.raises(DataError, match="which of fuel, spare, power"):
        log_of(table, action=["fuel", "spare", "power"], action_mask="allowed")
    renamed = table.rename(columns={"allowed": "spare_allowed"})
    assert log_of(renamed, action=["fuel", "spare", "power"], action_mask="spare_allowed").log.spec.action.masked == 1


@pytest.mark.slow
def test_a_stream_trains_a_mixed_policy():
    table = heater.table(400)
    for day in range(4):
        table[100 * day : 100 * day + 100].to_csv(f"day{day}.csv", index=False)
    succeed("train", "--data=day*.csv", "--stream", *FLAGS, "--policy=iql", "--steps=10", "--out=run")
    assert load_policy("run").predict(table)["fuel"].isin(heater.FUELS).all()


@pytest.mark.parametrize("noise", [None, 0.4])
def test_draws_have_the_density_that_is_stated(noise):
    """Their inverse densities average to the size of what they cover: 2 allowed labels, 2 labels, and [-1, 1]."""
    torch.manual_seed(0)
    mask = torch.tensor([True, False, True]).expand(40_000, 3)
    policy = MixedPolicy(MixedActor(2, [8], [3, 2], 6).requires_grad_(False), torch.ones(len(mask), 2), mask)
    distribution = policy if noise is None else NoisyParts(policy.mode(), [3, 2], noise, 1.0, mask)
    drawn = distribution.sample()
    assert not drawn[:, 1].any()
    assert float((-distribution.log_prob(drawn)).exp().mean()) == pytest.approx(2 * 2 * 2, rel=0.05)


@pytest.mark.parametrize("name", ["bc", "iql"])
def test_a_replayed_update_learns_what_autograd_does(name):
    table = heater.table(200).assign(may=lambda rows: rows["fuel"] + "|wood")
    fast, plain = (trained(name, log_of(table, action_mask="may"), 12, accelerate=each) for each in (True, False))
    pd.testing.assert_frame_equal(fast.predict(table), plain.predict(table), atol=1e-2)
    weights = (each.actor.algorithm.model.actor.logits[0].weight for each in (fast, plain))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_a_clone_learns_its_labels_through_its_own_learn_mode():
    """That is what DI-engine's trainer calls."""
    _, policy = make_policy("bc", log_of(heater.table(50)), actor_head_hidden_size=16)
    rows = [{"obs": torch.zeros(3), "action": torch.tensor([0.0, 0.0, 1.0, 0.5])}] * 4
    first, *_, last = (policy.learn_mode.forward(rows)["total_loss"] for _ in range(5))
    assert last < first and policy._model.actor.logits[0].bias.grad[2] < 0


@pytest.mark.slow
def test_an_export_rounds_a_switch_too():
    table = heater.table(200).assign(valve=lambda rows: 1 * (rows["price"] > 0.5))
    policy = trained("td3_bc", log_of(table, obs=["price"], action=["valve", "power"]), 60, "run")
    succeed("export", "run", "policy.onnx")
    prices = table[["price"]].to_numpy(np.float32)
    found = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": prices})[0]
    assert set(found[:, 0]) == {0, 1}
    np.testing.assert_allclose(found, policy.predict(prices), atol=1e-3)
