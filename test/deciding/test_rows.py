"""A bad row gets its own error, an unfamiliar one the fallback, and every way to pass rows gives the same."""

import pickle
import shutil
import warnings
from pathlib import Path

import heater
import numpy as np
import pandas as pd
import pipelines
import pyarrow as pa
import pytest
import samples
import shop
import torch

from ding_ext import OfflineDataset, OfflineError, load_policy
from ding_ext.acting.deciding.decider import Decider
from ding_ext.acting.deciding.tracing import traced

BAD = [
    ({"spend": "lots"}, "spend has 'lots', which is not a number"),
    ({"spend": float("inf")}, "spend has inf"),
    ({"visits": 1e39}, "visits has"),
    ({"visits": 10**400}, "visits has"),
    ({"age": [1, 2]}, "age has"),
    ({"age": {"years": 3}}, "age has"),
    ({"spend": "\ud800"}, "spend has"),
    ({"allowed": "voucher"}, "allows none"),
    ({"allowed": None}, "allows none"),
    ({"allowed": "1|0"}, "2 flags"),
]


@pytest.fixture(scope="module")
def policy():
    return shop.fit(shop.log())


def in_cents(rows):
    return rows.assign(spend=rows["spend"] * 100)


@pytest.mark.parametrize("form", [list, lambda records: pd.DataFrame(records, dtype=object)])
def test_bad_rows_get_their_own_errors_and_leave_the_rest_alone(policy, form):
    good = shop.customers(3 * len(BAD), 7)
    records, wanted = good.to_dict("records"), policy.decide(good)
    for place, (change, _) in enumerate(BAD):
        records[3 * place].update(change)
    found, is_bad = policy.decide(form(records)), np.arange(len(good)) % 3 == 0
    assert found[~is_bad].equals(wanted[~is_bad])
    assert found[is_bad][["offer", "propensity"]].isna().all(axis=None) and not found["familiar"][is_bad].any()
    for record, error, (_, message) in zip(records[::3], found["error"][is_bad], BAD, strict=True):
        assert message in error and message in policy.decide([record])["error"][0]


def test_a_missing_key_is_a_rows_error_and_a_missing_column_is_the_calls(policy):
    row = shop.customers(1).to_dict("records")[0]
    rows = [{name: cell for name, cell in row.items() if name != lacking} for lacking in ("spend", "age", "allowed")]
    found = policy.decide([*rows, 3])["error"].fillna("").tolist()
    assert found[:3] == ["The row has no spend.", "", "The row has no mask: allowed."] and "a dict" in found[3]
    with pytest.raises(OfflineError, match=r"needs a column spend\. Did you mean spent"):
        policy.decide(shop.customers(2).rename(columns={"spend": "spent"}))


def test_every_form_of_rows_gives_the_same(policy):
    rows = shop.customers(40, 2)
    rows.loc[:4, "region"], rows.loc[5:9, "region"] = " NORTH", "south"
    wanted, lists = policy.decide(rows), rows.assign(allowed=rows["allowed"].str.split("|"))
    assert wanted["familiar"][:10].tolist() == [True] * 5 + [False] * 5
    forms = [
        rows.astype(object).where(rows.notna(), None).to_dict("records"),
        lists.to_dict("records"),
        rows.rename(columns=str.upper).to_dict("records"),
        rows.map(str),
        pa.table(lists),
    ]
    whole = policy.actor.read(rows[10:])
    arrays = [{"obs": obs, "allowed": cell} for obs, cell in zip(whole.obs.tolist(), rows["allowed"][10:], strict=True)]
    assert policy.decide(arrays)["offer"].tolist() == wanted["offer"][10:].tolist()
    assert policy.decide(pd.DataFrame(arrays[:3]))["offer"].tolist() == wanted["offer"][10:13].tolist()
    assert all(policy.decide(each).equals(wanted) for each in forms)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert policy.decide(rows.to_dict("list")).equals(wanted)
    assert list(policy.decide(rows[:0], 0.1).columns) == list(policy.decide([]).columns) == list(wanted.columns)
    assert pickle.loads(pickle.dumps(policy)).decide(rows).equals(wanted)


@pytest.mark.parametrize("name", ["discrete_iql", "iql"])
def test_one_row_at_a_time_is_traced_and_gives_the_same(name):
    log = shop.log(300) if name == "discrete_iql" else heater.table(300)
    log["at"] = pd.date_range("2025-03-01", periods=300, freq="37min").strftime("%Y-%m-%dT%H:%M:%S+02:00")
    columns = shop.COLUMNS if name == "discrete_iql" else heater.COLUMNS
    policy = shop.fit(log, name, 10, {**columns, "obs": [*columns["obs"], "at"]})
    assert traced(policy.actor) is not None
    decider, rows = Decider(policy.actor), log[:40].dropna()
    decider.warm_up()
    whole = decider.decide(rows)
    single = [decider.decide([row]) for row in rows.to_dict("records")]
    assert torch.cat([each.observation.obs for each in single]).equal(whole.observation.obs)
    np.testing.assert_allclose(np.concatenate([each.chosen for each in single]), whole.chosen, rtol=1e-5)


def test_an_unfamiliar_row_gets_what_the_log_would_do_unless_another_fallback_is_named(policy):
    rows = in_cents(shop.customers(500, 9))
    found, own, usual = policy.decide(rows), policy.predict(rows), shop.usual_offer(rows)
    assert not found["familiar"].any() and np.mean(own == usual) < 0.6
    assert np.mean(found["offer"] == usual) > 0.95
    assert (policy.decide(rows, fallback="policy")["offer"] == own).all()
    gifts = policy.decide(rows, 0.5, fallback="gift")[rows["allowed"].str.contains("gift")]
    assert (gifts["offer"] == "gift").all() and (gifts["propensity"] == 1).all()
    assert set(policy.decide(rows, fallback="error")["error"]) == {"The log has seen nothing like its spend."}


def test_the_clone_of_a_controller_follows_it_and_keeps_to_the_logged_range():
    random = np.random.default_rng(0)
    obs = random.normal(size=(2000, 4)).astype(np.float32)

    def control(obs):
        return np.c_[5 * obs[:, 0] - 3 * obs[:, 1], 10 * (obs[:, 2] > 0)]

    action = (control(obs) + random.normal(size=(2000, 2))).astype(np.float32)
    data = OfflineDataset.from_arrays(obs=obs, action=action, reward=obs[:, 0], terminated=np.arange(2000) % 20 == 19)
    pipelines.train("td3_bc", 1, data=data, save=True, evaluate=False)
    rows = random.normal(size=(300, 4)) + np.array([0, 0, 0, 50])
    rows[0, 0], rows[1, 1] = 1e30, np.nan
    found = load_policy("run").decide(rows)
    assert not found["familiar"].any() and found["error"].notna().tolist() == [False, True] + [False] * 298
    assert action[:, 0].min() <= found["action_0"][0] <= action[:, 0].max()
    assert np.abs(found[["action_0", "action_1"]] - control(rows))[2:].mean().max() < 0.4
    records = load_policy("run").decide([{"obs": row.tolist()} for row in rows[2:]])
    np.testing.assert_allclose(records["action_0"], found["action_0"][2:], rtol=1e-4)


def test_a_run_needs_no_log_and_an_older_one_goes_by_its_log_or_else_its_scaling():
    shop.log().to_csv("log.csv")
    shop.fit("log.csv", out="run", held_out=0.1)
    rows = in_cents(shop.customers(50, 9))
    Path("log.csv").rename("away.csv")
    wanted = load_policy("run").decide(rows)
    assert np.mean(wanted["offer"] == shop.usual_offer(rows)) > 0.9

    shutil.copytree("run", "older")
    saved = pipelines.saved("older")
    del saved["ding_ext"]["reference"]
    torch.save(saved, "older/ckpt/final.pth.tar")
    with pytest.warns(match="holds no clone"):
        found = (older := load_policy("older")).decide(rows)
    assert not found["familiar"].any() and (found["offer"] == older.predict(rows)).all()
    assert older.decide(shop.customers(50))["familiar"].all()
    Path("away.csv").rename("log.csv")
    assert load_policy("older").decide(rows).equals(wanted)


def test_a_run_from_anothers_weights_knows_both_logs():
    log = shop.log(400)
    shop.fit(log, steps=2, out="first")
    second = shop.fit(log.assign(spend=log["spend"] + 500), steps=2, init_from="first")
    assert second.decide(log[:3].assign(spend=[50, 650, 5000]))["familiar"].tolist() == [True, True, False]


def test_nested_observations_and_a_policy_that_cannot_decide():
    columns = samples.steps()
    nested = {name: {"arm": columns[name][:, :2], "grip": columns[name][:, 2]} for name in ("obs", "next_obs")}
    pipelines.train("iql", 1, data=OfflineDataset.from_arrays(**{**columns, **nested}), save=True, evaluate=False)
    rows = [{"arm": [0.0, 0.0], "grip": 0.0}, {"obs": {"arm": [0.0, 900.0], "grip": 0.0}}, {"arm": [0.0], "grip": 0.0}]
    found = load_policy("run").decide(rows)
    assert found["familiar"].tolist() == [True, False, False] and found["error"].notna().tolist() == [
        False,
        False,
        True,
    ]
    pipelines.train("dt", 1, {"exp_name": "dt"}, save=True, evaluate=False)
    with pytest.raises(OfflineError, match="keeps a state"):
        load_policy("dt").decide(columns["obs"])


ODD_LOGS = {
    "no features": (lambda log: log, {"action": "offer", "reward": "profit"}),
    "three rows": (lambda log: log.drop_duplicates("offer"), {**shop.COLUMNS, "obs": ["spend", "region"]}),
    "huge and constant": (lambda log: log.assign(spend=log["spend"] * 1e30, visits=3), shop.COLUMNS),
    "two labels": (
        lambda log: log.assign(size=log["visits"] % 2 + 1),
        {"obs": ["spend"], "action": ["offer", "size"], "reward": "profit"},
    ),
}


@pytest.mark.parametrize("kind", ODD_LOGS)
def test_odd_logs_decide_as_they_predict_and_fall_back_to_a_logged_action(kind):
    change, columns = ODD_LOGS[kind]
    policy = shop.fit(log := change(shop.log(200)), steps=2, columns=columns)
    found, wanted = policy.decide(log), pd.DataFrame(policy.predict(log))
    assert found["familiar"].all() and found.iloc[:, :-3].to_numpy().tolist() == wanted.to_numpy().tolist()
    strange = policy.decide(log.assign(spend=-5.0), 0.5)
    assert set(strange["offer"]) <= set(log["offer"]) and strange["familiar"].all() == (kind == "no features")


def test_a_record_is_read_as_it_is_alone_whatever_stands_beside_it(policy):
    (row,) = shop.customers(1, 7).to_dict("records")
    texts = [name for name, cell in row.items() if isinstance(cell, str)]
    changes = [{}, {"spend": "1,250"}, {"spend": 700.5}, *({name: [row[name]]} for name in texts)]
    records = [{**row, **change} for change in changes]
    together, alone = policy.decide(records), pd.concat([policy.decide([each]) for each in records])
    for name in ("offer", "error"):
        assert together[name].fillna("").tolist() == alone[name].fillna("").tolist()
