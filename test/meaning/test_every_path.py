"""Training, `predict`, play, the estimates' rollouts and both exports mean the same by a row."""

import json
from pathlib import Path

import drawn_tables
import gymnasium
import numpy as np
import onnxruntime
import pandas as pd
import pipelines
import pytest
import torch
from commands import succeed
from learned import trained

from ding_ext import OfflineError, load_dataset, load_policy
from ding_ext.acting.play import Environments
from ding_ext.acting.rollout import rollout
from ding_ext.algorithms.acting import greedy
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.config.files import read_yaml
from ding_ext.data.dataset.fitting import with_actions
from ding_ext.data.dataset.scaling import fit_processor
from ding_ext.estimates.candidates import Trained
from ding_ext.settings import Settings
from ding_ext.spec.inputs import Observation
from ding_ext.training.batches import BatchBuilder

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")
ALGORITHMS = [name for name in pipelines.POLICIES if name not in ("own", "stock_td3_bc", "lagrange_cql")]
DISCRETE = [name for name in ALGORITHMS if pipelines.POLICIES[name][1]]
QUICK = {("discrete_iql", 5), ("dt", 11)}
CASES = [*((name, seed) for seed, name in enumerate(ALGORITHMS)), *(("discrete_iql", seed) for seed in range(1, 7))]
CASES = [*dict.fromkeys([*CASES, *QUICK, ("discrete_dt", 3), ("discrete_bc", 6), ("discrete_cql", 9)])]
HISTORY = 3


class OneRow(gymnasium.Env):
    """It shows a row's columns, and ends."""

    def __init__(self, row, action_space):
        self.row, self.action_space = row, action_space

    def reset(self, *, seed=None, options=None):
        return self.row, {}

    def step(self, action):
        return self.row, 0.0, True, False, {}


def noise_for(policy, rows):
    """What a newly loaded flow policy draws first."""
    size = adapter_of(policy.actor.algorithm).noise_size
    return torch.randn(rows, size, generator=torch.Generator().manual_seed(0)) if size else None


def as_log(table, rows, policy, **columns):
    """Each row is an episode, which earns the return that a Decision Transformer aims at."""
    rows = rows.assign(run=np.arange(len(rows)), gain=policy.actor.greedy.target_return or 0.0, terminated=True)
    return load_dataset(rows, columns={**table.columns, **columns})


def by_training(table, rows):
    policy, build = load_policy("run"), BatchBuilder(read_yaml(Path("run/config.yaml")))
    algorithm, processor = policy.actor.algorithm, policy.actor.processor
    adapter, stored = adapter_of(algorithm), as_log(table, rows, policy).viewed(build.wanted)[:]
    mask, batch = stored.get("action_mask"), adapter.batch(build(stored, processor))
    with torch.no_grad():
        if adapter.window:
            scores = algorithm.predict(batch)[:, 0]
            scores = scores if mask is None else scores.masked_fill(mask[:, 0] == 0, -torch.inf)
            actions = scores.argmax(1) if adapter.discrete else scores
        elif adapter.noise_size:
            actions = adapter.act_with_noise(batch["obs"], noise_for(policy, len(rows)))
        else:
            actions = greedy(algorithm, batch["obs"], mask)
    return processor.actions.logged(
        (processor.actions.decode(actions) if actions.is_floating_point() else actions).numpy()
    )


def space_of(labels, shape=()):
    return gymnasium.spaces.Discrete(len(labels)) if labels else gymnasium.spaces.Box(-np.inf, np.inf, shape)


def by_playing(table, rows):
    space, parts = space_of(table.actions, (len(table.columns["action"]),)), list(table.parts or ())
    if parts:  # a Dict sorts its keys, which the log's columns are not
        space = gymnasium.spaces.Dict({name: space_of(labels) for name, labels in table.parts.items()})
    rows = rows.apply(lambda column: column.astype(str) if column.dtype.kind == "M" else column)
    world = Environments([OneRow(row, space) for row in rows.to_dict("records")], range(len(rows)), False, parts)
    list(rollout(load_policy("run").actor, world))
    return (pd.DataFrame if parts else np.array)([step["action"] for step in world.steps.values()])


def by_estimating(table, rows):
    """In the codes of a log of these rows, which are not the policy's."""
    policy = load_policy("run")
    log = as_log(table, rows, policy)
    if table.parts:
        log = as_log(table, rows, policy, action=list(reversed(table.parts)))
        log = log.recoded(with_actions(log.log.spec, log.log, "continuous", takes_mixed=True))
    processor, stored = fit_processor(log, Settings(scale_actions=True)), log[:]
    labels = list(log.log.spec.action.choices or sorted(table.actions * processor.actions.discrete))
    observation = Observation(stored["obs"], stored.get("action_mask"))
    actions, _ = Trained(policy.actor, processor, labels).act(observation, None)
    if table.parts:
        return processor.actions.logged(actions.numpy())
    return np.array(labels)[actions] if labels else actions.numpy()


def numbers_of(column):
    return (column - np.datetime64(0, "s")).dt.total_seconds() if column.dtype.kind == "M" else column.astype(float)


def inputs_for(description, table, rows, allowed):
    """From the file's own description, as a service would make them."""
    values = []
    for each in description["inputs"]:
        name, shape = each["name"], (len(rows), *each["shape"])
        if name.startswith("past_") and description["inputs"][-1]["name"] == "past_length":
            found = past_input(each, description, table, rows)
        elif "columns" in each:
            columns = [
                [[*known, label].index(label) for label in table.clean[column["name"]]]
                if (known := column.get("categories"))
                else numbers_of(rows[column["name"]])
                for column in each["columns"]
            ]
            found = np.stack(columns, 1)
            found = found[:, None].repeat(shape[1], 1) if len(shape) == 3 else found
        elif name == "action_mask":
            found = allowed[:, [table.actions.index(action) for action in each["actions"]]]
        elif name in table.columns["obs"]:
            found = rows[name] if each["type"] == "string" else numbers_of(rows[name])
        elif name == "noise":
            found = noise_for(load_policy("run"), len(rows))
        else:
            first_step = {"return_to_go": description["history"]["target_return"], "length": 1}
            found = np.full(shape, first_step.get(name, 0))
        values.append(np.array(found, object if each["type"] == "string" else each["type"]))
    return values


def past_input(each, description, table, rows):
    """The rows are whole episodes, one after another. Padding is the other episodes' rows, which must not count."""
    name, places, length = each["name"].removeprefix("past_"), np.arange(len(rows)), HISTORY
    if name == "length":
        return np.minimum(places % drawn_tables.EPISODE, length)
    is_feature = name == "obs" or (name in table.columns["obs"] and each is not description["inputs"][-2])
    if is_feature:
        present = inputs_for({"inputs": [{**each, "name": name, "shape": each["shape"][1:]}]}, table, rows, None)[0]
    else:
        names = [name] if name in (table.parts or ()) else np.ravel(table.columns["action"])
        columns = each.get("columns") or [{**each, "name": name} for name in names]
        cells = [rows[column["name"]] for column in columns]
        for place, column in enumerate(columns):
            if each["type"] != "string" and isinstance(column.get("labels", [0])[0], str):
                cells[place] = cells[place].map(column["labels"].index)
        present = np.stack(cells, 1).reshape(len(rows), *each["shape"][1:])
    return present[places[:, None] + np.arange(-length, 0)]


def by_onnx(table, rows, allowed):
    session = onnxruntime.InferenceSession("policy.onnx")
    description = json.loads(session.get_modelmeta().custom_metadata_map["ding_ext"])
    names = [each["name"] for each in description["inputs"]]
    outputs = session.run(None, dict(zip(names, inputs_for(description, table, rows, allowed), strict=True)))
    if table.parts:
        parts = zip(description["output"]["parts"], outputs, strict=False)
        return pd.DataFrame({each["name"]: values for each, values in parts})
    return outputs[0]


def by_program(table, rows, allowed):
    extra = {"ding_ext.json": ""}
    module = torch.export.load("policy.pt2", extra_files=extra).module()
    description = json.loads(extra["ding_ext.json"])
    actions = module(*map(torch.from_numpy, inputs_for(description, table, rows, allowed))).detach().numpy()
    if table.parts:
        found = {}
        for column, values in zip(description["output"]["columns"], actions.T, strict=True):
            is_text = isinstance(column.get("labels", [0])[0], str)
            found[column["name"]] = np.array(column["labels"])[values.astype(int)] if is_text else values
        return pd.DataFrame(found)
    return np.array(labels)[actions] if (labels := description["output"].get("labels")) else actions


def assert_same(found, wanted, table, path, tolerance=1e-3):
    if table.parts:
        for name, labels in table.parts.items():
            if labels:
                assert found[name].tolist() == wanted[name].tolist(), (path, name)
            else:
                atol = tolerance * np.ptp(table.log[name].to_numpy())
                np.testing.assert_allclose(found[name].astype(float), wanted[name], atol=atol, err_msg=path)
    elif table.actions:
        assert found.tolist() == wanted.tolist(), path
    else:
        spread = np.ptp(table.log[table.columns["action"]].to_numpy(), axis=0)
        np.testing.assert_allclose(found / spread, wanted / spread, atol=tolerance, err_msg=path)


@pytest.mark.parametrize(
    ("name", "seed"), [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in sorted(CASES)]
)
def test_every_path_gives_the_same_action_or_the_same_refusal(name, seed):
    table = drawn_tables.draw(seed, name in DISCRETE)
    policy = trained(name, load_dataset(table.log, columns=table.columns, discrete=bool(table.actions)), 30, "run")
    assert_one_meaning(table, policy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seed"),
    [
        ("iql", 1),
        ("bc", 0),
        ("bc", 2),
        ("iql", 4),
        ("discrete_iql", 4),
        ("bc", 5),
        ("iql", 7),
        ("linear", 1),
        ("linear", 2),
        ("linear", 7),
    ],
)
def test_every_path_gives_the_same_parts_of_a_mixed_action(name, seed):
    table = drawn_tables.draw_mixed(seed)
    policy = trained(name, load_dataset(table.log, columns=table.columns), 30, "run")
    wanted = policy.predict(table.clean)
    assert list(wanted) == table.columns["action"]
    assert all(wanted[part].isin(labels).all() for part, labels in table.parts.items() if labels)
    assert_one_meaning(table, policy)


def assert_one_meaning(table, policy):
    for suffix in ("onnx", "pt2"):
        succeed("export", "run", f"policy.{suffix}")
    paths = {
        "predict": lambda rows, _: load_policy("run").predict(rows),
        "play": lambda rows, _: by_playing(table, rows),
        "ONNX": lambda rows, allowed: by_onnx(table, rows, allowed),
        ".pt2": lambda rows, allowed: by_program(table, rows, allowed),
        "training": lambda rows, _: by_training(table, rows),
        "estimates": lambda rows, _: by_estimating(table, rows),
    }
    wanted = policy.predict(table.clean)
    assert len(pd.DataFrame(wanted).drop_duplicates()) > 1
    if table.allowed is not None:
        moves = wanted["move"] if table.parts else wanted
        assert all(row[table.actions.index(action)] for row, action in zip(table.allowed, moves, strict=True))
    for path, act in paths.items():
        found = act(table.untidy, table.allowed)
        assert_same(found if table.parts else found.reshape(wanted.shape), wanted, table, path)

    refusals = OfflineError, RuntimeError, onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument
    infinite = table.untidy.copy()
    infinite.loc[5, table.columns["obs"][0]] = np.inf
    for act in paths.values():
        with pytest.raises(refusals, match="inf"):
            act(infinite, table.allowed)
    if table.allowed is not None:  # a log may have such a row, as no action is asked for there
        stuck, allowed = table.untidy.copy(), table.allowed & (np.arange(len(table.allowed)) != 7)[:, None]
        drawn_tables.add_mask(stuck, "list" if "may" in stuck else "columns", allowed, table.actions)
        for path in ("predict", "play", "ONNX", ".pt2"):
            with pytest.raises(refusals, match="allows no"):
                paths[path](stuck, allowed)


class Episode(OneRow):
    """It shows these rows in turn, whatever is done."""

    def reset(self, *, seed=None, options=None):
        self.rows = iter(self.row)
        return next(self.rows), {}

    def step(self, action):
        following = next(self.rows, None)
        return following or self.row[0], 0.0, following is None, False, {}


def with_own_actions(table, policy):
    """The later rows as episodes that the policy has played, one step at a time through `predict`."""
    rows, played = table.untidy.assign(gain=0.0, terminated=table.untidy.index % 8 == 7), []
    for step in range(drawn_tables.EPISODE):
        now = rows[step :: drawn_tables.EPISODE]
        actions = pd.DataFrame(policy.predict(now, history=pd.concat(played) if played else None))
        played.append(
            now.assign(**dict(zip(np.ravel(table.columns["action"]), actions.T.values.tolist(), strict=True)))
        )
    return pd.concat(played).sort_index()


def history_paths(table, rows, policy):
    """What each path gives for these episodes, as an array or a DataFrame."""
    actor, actions, steps = policy.actor, policy.actor.processor.actions, drawn_tables.EPISODE
    log, build = load_dataset(rows, columns=table.columns), BatchBuilder(read_yaml(Path("run/config.yaml")))
    yield "predict", policy.predict(rows, history=rows)
    yield "ONNX", by_onnx(table, rows, table.allowed)
    yield ".pt2", by_program(table, rows, table.allowed)

    stored = log.viewed(build.wanted)[:]
    mask, batch = stored.get("action_mask"), adapter_of(actor.algorithm).batch(build(stored, actor.processor))
    with torch.no_grad():
        chosen = greedy(actor.algorithm, batch["obs"], mask)
    yield "training", actions.logged((actions.decode(chosen) if chosen.is_floating_point() else chosen).numpy())

    space, parts = space_of(table.actions, (len(table.columns["action"]),)), list(table.parts or ())
    space = gymnasium.spaces.Dict({name: space_of(table.parts[name]) for name in parts}) if parts else space
    shown = table.untidy.apply(lambda column: column.astype(str) if column.dtype.kind == "M" else column)
    envs = [Episode(episode.to_dict("records"), space) for _, episode in shown.groupby("run")]
    world = Environments(envs, range(len(envs)), False, parts)
    played = [dict(world.steps) for _ in rollout(actor, world)]
    taken = [step[episode]["action"] for episode in range(len(envs)) for step in played]
    yield "play", (pd.DataFrame if parts else np.array)(taken)

    # The estimates hold these rows in codes of their own.
    log = log.recoded(with_actions(log.log.spec, log.log, "both" if table.actions else "continuous", takes_mixed=True))
    processor, stored = fit_processor(log, Settings(scale_actions=True)), log[:]
    labels = list(log.log.spec.action.choices or sorted(table.actions * processor.actions.discrete))
    candidate, mask, state, taken = Trained(actor, processor, labels), stored.get("action_mask"), None, []
    history = candidate.history_at(log, np.arange(len(log)))
    scored = candidate.act(Observation(stored["obs"], mask, history=history), None)[0]
    for step in range(steps):
        seen = Observation(stored["obs"][step::steps], None if mask is None else mask[step::steps])
        action, state = candidate.act(seen, state)
        taken.append(action)
    for path, found in (("logged rows", scored), ("rollouts", torch.stack(taken, 1).flatten(0, 1))):
        yield path, np.array(labels)[found] if labels and not parts else processor.actions.logged(found.numpy())


@pytest.mark.parametrize(
    ("name", "seed", "mixed"),
    [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            *(("discrete_iql", seed, False) for seed in (3, 2)),
            ("iql", 3, False),
            *((name, seed, True) for name, seed in (("iql", 1), ("discrete_iql", 4))),
        ]
    ],
)
def test_every_path_sees_the_same_history(name, seed, mixed):
    table = drawn_tables.draw_mixed(seed) if mixed else drawn_tables.draw(seed, name in DISCRETE)
    discrete = None if mixed else bool(table.actions)
    policy = trained(
        name, load_dataset(table.log, columns=table.columns, discrete=discrete), 30, "run", history=HISTORY
    )
    for suffix in ("onnx", "pt2"):
        assert "past_length" in succeed("export", "run", f"policy.{suffix}")
    rows = with_own_actions(table, policy)
    wanted = rows[table.columns["action"]] if mixed else rows[table.columns["action"]].to_numpy()
    assert (np.array(policy.predict(rows)) != np.array(wanted)).any()
    for path, found in history_paths(table, rows, policy):
        assert_same(found if mixed else found.reshape(wanted.shape), wanted, table, path)

    move = rows["move"].astype(object)
    move[2] = np.inf if move[2] not in table.actions else "wait" if isinstance(move[2], str) else 77
    rows = rows.assign(move=move)
    with pytest.raises(OfflineError, match="history"):
        policy.predict(rows, history=rows)
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, match="does not know"):
        by_onnx(table, rows, table.allowed)


@pytest.mark.sampled
@pytest.mark.parametrize(("seed", "name"), list(enumerate(ALGORITHMS)))
def test_no_decision_depends_on_the_unit_of_a_feature_an_action_or_the_reward(seed, name):
    table, random = drawn_tables.draw(seed, name in DISCRETE), np.random.default_rng(seed)
    measured = [column for column in table.log if table.log[column].dtype.kind == "f" or column.startswith("whole")]
    units = {column: 10 ** random.uniform(-5, 5) for column in measured}

    def rescaled(rows):
        return rows.assign(**{column: rows[column] * unit for column, unit in units.items()})

    first, second = (
        trained(name, load_dataset(log, columns=table.columns, discrete=bool(table.actions)), 6)
        for log in (table.log, rescaled(table.log))
    )
    found = second.predict(rescaled(table.clean))
    found = found if table.actions else found / [units[column] for column in table.columns["action"]]
    assert_same(found, first.predict(table.clean), table, name, tolerance=5e-3)
