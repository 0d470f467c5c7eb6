"""From a table to a policy that takes its columns, and gives its labels."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pipelines
import pytest
import samples
import torch
from commands import call, refuse, succeed
from hypothesis import given, settings
from hypothesis import strategies as st

import ding_ext
from ding_ext import OfflineDataset, OfflineError, load_dataset, load_policy, make_policy
from ding_ext.acting.actor import Actor, Exploration
from dizoo_examples import fares

FEATURES = ["route", "days_left", "seats_left", "rival_fare"]
COLUMNS = dict(episode="trip", step="date", action="fare", reward="revenue", action_mask="on_sale", obs=FEATURES)
FLAGS = [f"--column={role}={','.join(np.atleast_1d(names))}" for role, names in COLUMNS.items()]
LOG = fares.make_log(60)
SMALL = {
    "discrete_iql": dict(hidden_sizes=[16]),
    "discrete_cql": dict(encoder_hidden_size_list=[16]),
    "bc": dict(encoder_hidden_size_list=[16], actor_head_hidden_size=16),
    "dt": dict(h_dim=8, n_blocks=1, context_len=2),
    "td3_bc": dict(actor_head_hidden_size=16, critic_head_hidden_size=16),
    "iql": dict(hidden_sizes=[16]),
}


def trained(name, dataset, steps=4, **own):
    """The loaded policy, after that many updates with the command's defaults on a small model."""
    discrete = name != "bc" or own.pop("discrete", True)
    unused = "actor_head_hidden_size" if discrete else "encoder_hidden_size_list"
    small = {key: value for key, value in SMALL[name].items() if name != "bc" or key != unused}
    folder = f"run{len(list(Path().glob('run*')))}"
    cfg, policy = make_policy(name, dataset, exp_name=folder, **{"batch_size": 32, **small, **own})
    torch.manual_seed(0)
    parts = (ding_ext.OfflineMemoryDataFetcher, dataset), (ding_ext.OfflineTrainer, policy)
    pipelines.run(steps, lambda: [part(cfg, each) for part, each in (*parts, (ding_ext.OfflineCheckpointer, policy))])
    return load_policy(folder)


def one_step(obs, action, reward=None, **more):
    reward = np.zeros(len(action)) if reward is None else reward
    return OfflineDataset.from_arrays(obs=obs, action=action, reward=reward, terminated=np.ones(len(action)), **more)


@pytest.mark.slow
def test_the_defaults_close_most_of_the_gap_to_the_optimum():
    fares.make_log().to_csv("fares.csv", index=False)
    succeed("train", "--data=fares.csv", "--policy=discrete_iql", "--out=run", "--set=offline.eval_every=99999", *FLAGS)
    logged, best = fares.revenue(fares.desk), fares.revenue(None)
    assert (fares.revenue_of_run("run") - logged) / (best - logged) > 0.7


def test_the_exact_revenue_is_that_of_the_simulated_log():
    log = fares.make_log(4000, seed=1)
    earned = (log.revenue * fares.DISCOUNT ** (fares.DAYS - log.days_left)).groupby(log.trip).sum()
    assert abs(earned.mean() - fares.revenue(fares.desk)) < 3 * earned.sem()


@settings(max_examples=6)
@given(st.integers(0, 99), st.sampled_from([1e-6, 1e-2, 1e5]), st.sampled_from(["seats_left", "rival_fare", "revenue"]))
def test_the_order_of_rows_and_columns_and_a_unit_change_nothing(seed, unit, column):
    other = LOG.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)
    other[column] = other[column] * unit
    first, second = (trained("discrete_iql", load_dataset(each, columns=COLUMNS), 12) for each in (LOG, other))
    found = second.action_values(other.sort_index()) / (unit if column == "revenue" else 1)
    np.testing.assert_allclose(found, first.action_values(LOG), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("name", ["td3_bc", "iql"])
def test_continuous_learning_does_not_depend_on_any_unit(name):
    columns = samples.steps()
    other = {**columns, "action": 1e-3 * columns["action"], "reward": 1e4 * columns["reward"]}
    other.update({key: 1e-6 * columns[key] for key in ("obs", "next_obs")})
    first, second = (trained(name, OfflineDataset.from_arrays(**each), 20) for each in (columns, other))
    np.testing.assert_allclose(1e3 * second.predict(other["obs"]), first.predict(columns["obs"]), atol=1e-3)


def test_actions_stay_in_their_logged_range():
    columns = samples.steps()
    policy = trained("iql", OfflineDataset.from_arrays(**{**columns, "action": np.abs(columns["action"])}))
    assert policy.predict(100 * columns["obs"]).min() >= 0


SIGNAL = np.arange(400) % 2
OBSERVATIONS = {
    "epoch seconds": (1.7e9 + np.arange(400.0) // 2, np.arange(400) // 200),
    "small codes": (np.multiply.outer(SIGNAL + 1, np.ones((2, 2))).astype(np.uint8), SIGNAL),
    "a state's id": (np.arange(400) % 40, np.arange(400) % 40 % 3 % 2),
}


@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_observations_are_learned_as_in_any_other_unit(kind):
    obs, actions = OBSERVATIONS[kind]
    assert (trained("bc", one_step(obs, actions), 150, learning_rate=0.01).predict(obs) == actions).mean() > 0.97


def test_a_feature_that_never_changed_has_no_say():
    obs = np.stack([np.linspace(-1, 1, 99), np.full(99, 20.0)], 1)
    policy = trained("bc", one_step(obs, 0.4 * obs[:, :1]), discrete=False)
    np.testing.assert_array_equal(policy.predict(obs + np.array([0, 0.1])), policy.predict(obs))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "labels",
    [
        ["buy", "hold", "sell"],
        [-1, 0, 1],
        [1, 2, 3],
        [250_001, 250_007, 250_100],
        [0, 1, 10**6],
        [[0, 2], [1, 0], [1, 1]],
        [[False, False], [False, True], [True, True]],
        [[0.0, 0, 1], [0, 1, 0], [1, 0, 0]],
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["bc", "discrete_iql", "discrete_cql"])
def test_actions_come_back_as_they_were_logged(name, labels):
    which = np.arange(90) % 3
    table = pd.DataFrame({"obs": which + 0.5, "action": [labels[each] for each in which], "reward": 1, "done": 1})
    table.to_csv("log.csv", index=False)
    policy = trained(name, load_dataset("log.csv" if name == "bc" else table), 60, learning_rate=0.03)
    assert policy.predict(table[:3]).tolist() == labels and policy.action_values(table[:3]).shape == (3, 3)


class Shifted(gymnasium.Env):
    """Its actions are 1, 2 and 3, and the one that pays most is never allowed."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {"action_mask": np.array([1, 1, 0], np.int8)}

    def step(self, action):
        assert action in self.action_space
        return np.zeros(1, np.float32), float(action), True, False, {}


gymnasium.register("Shifted-v0", Shifted)


def test_play_keeps_to_the_environments_actions_and_its_mask():
    succeed("collect", "Shifted-v0", "log.npz", "--episodes=60")
    log = {**np.load("log.npz"), "action_mask": np.ones((60, 3), bool)}
    np.savez("masked.npz", **log)
    for data, earned in (("log.npz", 3), ("masked.npz", 2)):
        succeed("train", "--data", data, "--policy=discrete_iql", "--env=Shifted-v0", "--steps=60", "--out", data[:3])
        assert pipelines.metrics(data[:3], "eval")[-1]["eval/episode_return"] == earned


def tempting(in_obs):
    """Two steps. At the second, action 1 pays 10, but is allowed only in the episodes that began with action 0."""
    random = np.random.default_rng(0)
    first, second = random.integers(0, 2, (2, 300))
    second *= 1 - first
    masks = np.stack([np.ones((300, 2)), np.stack([np.ones(300), 1 - first], 1)], 1).reshape(600, 2)
    obs = np.tile([[0.0], [1]], (300, 1))
    columns = dict(obs={"step": obs, "action_mask": masks}) if in_obs else dict(obs=obs, action_mask=masks)
    action, reward = np.stack([first, second], 1).ravel(), np.stack([first, 10 * second], 1).ravel()
    return OfflineDataset.from_arrays(**columns, action=action, reward=reward, terminated=obs[:, 0]), columns


@pytest.mark.parametrize("accelerate", [True, False])
def test_the_mask_holds_in_targets(accelerate):
    """The observation does not show the mask, so a target that ignored it would value action 1 at 11."""
    own = dict(min_q_weight=0.0, target_update_freq=20, learning_rate=0.01, num_quantiles=1, accelerate=accelerate)
    dataset, columns = tempting(in_obs=False)
    values = trained("discrete_cql", dataset, 200, **own).action_values(
        {key: each[:1] for key, each in columns.items()}
    )
    np.testing.assert_allclose(values[0], [9.9, 1], atol=0.7)


@pytest.mark.sampled
@pytest.mark.parametrize("in_obs", [True, False])
@pytest.mark.parametrize("name", ["bc", "discrete_iql", "discrete_cql", "dt"])
def test_no_action_is_illegal(name, in_obs):
    dataset, columns = tempting(in_obs)
    policy, only = trained(name, dataset), np.arange(600) % 3 % 2
    given = {**(columns["obs"] if in_obs else columns), "action_mask": np.eye(2)[only]}
    assert (policy.predict(given) == only).all()
    own = policy.actor
    assert (Actor(own.algorithm, own.processor, own.settings, Exploration(0.9)).act(given, None)[0] == only).all()
    if name != "dt":
        assert (np.isneginf(policy.action_values(given)) == ~np.eye(2, dtype=bool)[only]).all()
        succeed("export", "run0", "policy.pt2")
        inputs = {key: torch.tensor(each).float() for key, each in given.items()}
        arguments = [inputs] if in_obs else [inputs["obs"], inputs["action_mask"].bool()]
        assert (torch.export.load("policy.pt2").module()(*arguments).numpy() == only).all()


def test_estimates_keep_to_the_mask_and_costs_are_reported_as_costs():
    """Only the dear action is ever allowed where the observation is 1, though the policy would rather not take it."""
    dear = np.arange(400) % 2
    table = pd.DataFrame({"obs": 0.5, "action": np.where(dear, "dear", "cheap"), "bill": 1 + 9 * dear, "propensity": 1})
    table.assign(allowed=table.action).to_csv("log.csv", index=False)
    flags = "--bandit", "--column=cost=bill", "--column=action_mask=allowed", "--policy=discrete_iql", "--out=run"
    out = succeed("train", "--data=log.csv", "--steps=20", "--set=offline.fqe_steps=50", *flags)
    assert "the cost, to minimise" in out and "cost 5.5 a step" in out
    found = succeed("evaluate", "run", "--json", "--data=log.csv", "--set=offline.estimators=[is]")
    assert found["objective"] == "cost" and found["metrics"]["action_match"] == 1
    assert found["estimates"]["is"]["value"] == pytest.approx(found["logged_return"]["value"])  # of the 40 held out
    assert found["estimates"]["is"]["low"] < 5.5 < found["estimates"]["is"]["high"]
    assert "Cost of one step" in succeed("evaluate", "run") and succeed("report", "run")
    assert "Saving over the log" in Path("run/report.html").read_text()


@pytest.fixture
def policy():
    return trained("discrete_iql", load_dataset(LOG, columns=COLUMNS), 30)


def test_predict_takes_columns_by_name(policy):
    expected = policy.predict(LOG)
    assert {"saver"} < set(expected) <= set(policy.actions) == set(fares.FARES.index)
    assert (np.array(policy.actions)[policy.action_values(LOG).argmax(1)] == expected).all()
    shouted = LOG.rename(columns=str.upper).assign(ROUTE=LOG.route.str.title())
    lists = LOG.assign(on_sale=LOG.on_sale.str.split("|"))
    for rows in (LOG[LOG.columns[::-1]], LOG.to_dict("list"), LOG.to_dict("records"), shouted, lists):
        assert (policy.predict(rows) == expected).all()
    assert policy.predict(LOG.iloc[7]).tolist() == policy.predict(LOG.iloc[7].to_dict()).tolist() == [expected[7]]
    with pytest.warns(UserWarning, match="route has 'moon', which the policy has never seen"):
        assert set(policy.predict(LOG.assign(route="moon"))) <= set(policy.actions)
    with pytest.warns(UserWarning, match="days_left has gaps"):
        filled = policy.action_values(LOG.assign(days_left=None))
    np.testing.assert_allclose(filled, policy.action_values(LOG.assign(days_left=LOG.days_left.mean())), atol=0.05)
    mistakes = {
        "needs a column seats_left": LOG.drop(columns="seats_left"),
        "needs a column on_sale": LOG.drop(columns="on_sale"),
        "rival_fare has inf": LOG.assign(rival_fare=np.inf),
        "Row 0 allows none": LOG.assign(on_sale="free"),
        "seats_left, at row 0, has 'many'": LOG.assign(seats_left="many"),
    }
    for message, rows in mistakes.items():
        with pytest.raises(OfflineError, match=message):
            policy.predict(rows)


#: A service, which knows the file's own description and nothing of ours.
SERVICE = """
import json, sys
sys.modules.update(ding=None, ding_ext=None, torch=None)
import numpy as np, onnxruntime, pandas as pd
session, rows = onnxruntime.InferenceSession("policy.onnx"), pd.read_csv("rows.csv")
*features, mask = json.loads(session.get_modelmeta().custom_metadata_map["ding_ext"])["inputs"]
feed = {each["name"]: rows[each["name"]].to_numpy(each["type"].replace("string", "object")) for each in features}
feed[mask["name"]] = np.array([[label in cell.split("|") for label in mask["actions"]] for cell in rows.on_sale])
print(json.dumps(session.run(["action"], feed)[0].tolist()))
"""


@pytest.mark.filterwarnings("ignore:route has")
def test_the_onnx_export_takes_text_and_gaps_without_us(policy):
    rows = pd.concat([LOG, LOG[:9].assign(route="moon"), LOG[:9].assign(route="Capital")])
    rows.to_csv("rows.csv")
    assert rows.rival_fare.isna().any() and "NaN for a gap" in succeed("export", "run0", "policy.onnx")
    served = subprocess.run([sys.executable, "-c", SERVICE], capture_output=True, text=True, check=True).stdout
    assert json.loads(served) == policy.predict(rows).tolist()


def next_month():
    later = fares.make_log(30, seed=5)
    return later.assign(route=later.route.replace("airport", "harbour"), seats_left=later.seats_left * 3, revenue=7)


def test_init_from_keeps_the_weights_and_the_schema_and_takes_new_settings():
    LOG.to_csv("first.csv", index=False), next_month().to_csv("second.csv", index=False)
    model = "--set=policy.model.hidden_sizes=[8]"
    succeed("train", "--data=first.csv", "--policy=discrete_iql", "--steps=30", "--out=first", model, *FLAGS)
    still = "--set=policy.learn.learning_rate=1e-12", "--set=policy.learn.average_rate=1e-12"
    code, out, err = call("train", "--data=second.csv", "--init-from=first", "--steps=2", "--out=second", *still)
    assert not code and "first:final" in out and err.count("route has 'harbour', which the policy has never seen") == 1
    before, after = (load_policy(run).actor.algorithm for run in ("first", "second"))
    torch.testing.assert_close(after.model.state_dict(), before.model.state_dict())
    torch.testing.assert_close(
        *(load_policy(run).actor.processor.obs_scales for run in ("first", "second")), rtol=0, atol=0
    )
    assert after.cfg.schema == before.cfg.schema and after.updates == 2
    Path("first").rename("gone")
    assert "update 3" in succeed("train", "--resume", "--out=second", "--steps=3")
    assert "no checkpoint named 'latest'" in refuse("train", "--data=second.csv", "--init-from=gone:latest")
    assert "is a run of discrete_iql" in refuse("train", "--data=second.csv", "--init-from=gone", "--policy=bc")
    next_month().replace("peak", "free", regex=True).to_csv("third.csv", index=False)
    code, _, err = call("train", "--data=third.csv", "--init-from=gone")
    assert code and "error: The log has the action 'free'" in err


def test_a_loaded_policy_trains_on_at_its_own_rates_with_the_runs_scaling():
    obs = samples.steps()["obs"]
    expected = trained("td3_bc", samples.dataset(), 20).predict(obs)
    other = {**samples.steps(seed=1), "next_obs": None}
    dataset = OfflineDataset.from_arrays(**{**other, "obs": 5 * other["obs"] + 3, "action": other["action"] / 4})
    rates = dict(learning_rate_actor=1e-12, learning_rate_critic=1e-12, alpha=7.0)
    cfg, policy = make_policy("td3_bc", dataset, exp_name="again", **rates, **SMALL["td3_bc"])
    load_policy("run0", policy=policy)
    parts = (ding_ext.OfflineMemoryDataFetcher, dataset), (ding_ext.OfflineTrainer, policy)
    pipelines.run(2, lambda: [part(cfg, each) for part, each in (*parts, (ding_ext.OfflineCheckpointer, policy))])
    np.testing.assert_allclose(load_policy("again").predict(obs), expected, atol=1e-6)
    assert (policy._optimizer_actor.param_groups[0]["lr"], policy._alpha) == (1e-12, 7.0)


def test_a_stream_has_the_schema_that_memory_has():
    for part, rows in LOG.groupby(LOG.route):  # each file has another category, and so other codes
        rows.to_csv(f"{part}.csv", index=False)
    common = "train", "--data=*.csv", "--policy=bc", "--steps=40", "--set=offline.held_out=0", *FLAGS
    succeed(*common, "--out=memory")
    succeed(*common, "--out=stream", "--stream", "--set=offline.stream_workers=0")
    memory, stream = (load_policy(run) for run in ("memory", "stream"))
    assert memory.actor.processor.spec == stream.actor.processor.spec
    torch.testing.assert_close(stream.actor.processor.obs_scales, memory.actor.processor.obs_scales)
    assert (stream.predict(LOG) == memory.predict(LOG)).mean() > 0.9


def test_train_warns_of_what_inspect_does():
    columns = {"level": np.arange(400.0), "site": 3, "action": [0, 1] * 199 + [10**6, 0], "reward": 2}
    pd.DataFrame({**columns, "episode": np.arange(400) // 20}).to_csv("log.csv", index=False)
    code, _, err = call("train", "--data=log.csv", "--column=obs=level,site", "--policy=discrete_iql", "--steps=1")
    shown = succeed("inspect", "log.csv", "--column=obs=level,site")
    for doubt in ("Column site never changes", "Every reward is 2", "Action 1000000 is taken fewer than 10 times"):
        assert not code and doubt in err and doubt in shown


def test_features_whose_names_differ_in_punctuation_alone_stay_two():
    table = pd.DataFrame(
        {"load": 0.5, "load %": [0.0, 1] * 20, "day": "Mon", "action": [0, 1] * 20, "reward": 0, "done": 1}
    )
    policy = trained("bc", load_dataset(table, columns={"obs": ["load %", "load", "day"]}), 60, learning_rate=0.03)
    assert policy.predict(table).tolist() == policy.predict(table.to_dict()).tolist() == [0, 1] * 20
    assert policy.predict({"load": 0.5, "load %": [1, 0], "day": "Mon"}).tolist() == [1, 0]
    for rows in (table.drop(columns="load %"), table.rename(columns="x {}".format)):
        with pytest.raises(OfflineError, match="needs a column load %"):
            policy.predict(rows)


def test_a_mask_in_columns_and_one_of_flags_each_have_their_own_order():
    table = pd.DataFrame({"obs": 0.5, "action": ["on", "off"], "reward": 0, "done": 1, "can_on": 1, "can_off": 1})
    policy = trained("bc", load_dataset(table, columns={"action_mask": ["can_on", "can_off"]}))
    assert policy.predict(table.assign(can_on=[1, 0], can_off=[0, 1])).tolist() == ["on", "off"]
    assert policy.predict({"obs": [0.5, 0.5], "action_mask": np.eye(2)}).tolist() == policy.actions == ["off", "on"]
    with pytest.raises(OfflineError, match="can_on needs a flag in every row"):
        policy.predict(table.assign(can_on=np.nan))


@pytest.mark.filterwarnings("ignore:.*(never takes|has gaps)")
@pytest.mark.parametrize("labels", [["a", "b", "c"], [0, 1, 2]])
def test_a_later_log_may_lack_an_action_and_have_gaps_but_not_turn_a_cost_into_a_reward(labels):
    allowed = "|".join(map(str, labels))
    table = pd.DataFrame({"obs": np.arange(9) / 2, "action": labels * 3, "bill": 1, "done": 1, "action_mask": allowed})
    trained("discrete_iql", load_dataset(table, columns={"cost": "bill"}))
    table = table[table.action != labels[1]].assign(obs=[np.nan, 1, 2, 3, 4, 5])
    later = load_dataset(table, columns={"cost": "bill"})
    policy = trained("discrete_iql", later, init_from="run0")
    assert policy.actions == labels and later.recoded(policy.actor.processor.spec)[:]["action_mask"].all()
    assert trained("discrete_iql", later).actions == labels[::2]
    with pytest.raises(OfflineError, match="has bill as a reward, and the policy was trained on a cost"):
        trained("discrete_iql", load_dataset(table, columns={"reward": "bill"}), init_from="run0")
