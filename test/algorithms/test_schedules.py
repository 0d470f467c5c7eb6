"""Settings that follow a schedule, or are changed in the config during a run."""

import copy
import math
import pickle
from pathlib import Path

import numpy as np
import pipelines
import pytest
import samples
import torch
from commands import refuse, succeed
from pipelines import POLICIES, assert_same_bits, crash_at, saved, weights

import ding_ext
from ding_ext import Algorithm, OfflineMemoryDataFetcher, OfflineTrainer, Schedule
from ding_ext.algorithms.registry import entry_named
from ding_ext.algorithms.settings import put
from ding_ext.errors import SettingError
from ding_ext.settings import lookup
from dizoo_examples.awac import AWAC


@pytest.mark.parametrize(
    ("curve", "between"),
    [("linear", 3.25), ("cosine", 4 - 3 * (1 - math.sqrt(0.5)) / 2), ("geometric", 4 / 4**0.25), ("step", 4)],
)
def test_the_curves(curve, between):
    schedule = Schedule({30: 1, 10: 4, 40: 2}, curve)
    assert [schedule(updates) for updates in (0, 10, 15, 30, 40, 99)] == pytest.approx([4, 4, between, 1, 2, 2])


#: What makes a setting matter in a few updates, or lets it change.
BASE = {
    "td3_bc": {"learn.grad_clip": 0.01},
    "stock_td3_bc": {},
    "bc": {"learn.weight_decay": 0.1},
    "rebrac": {"learn.noise_clip": 0.1},
    "iql": {"learn.max_weight": 1.0},
    "awac": {"learn.max_weight": 1.0},
    "cql": {},
    "lagrange_cql": {"learn.auto_alpha": False},
    "discrete_cql": {},
    "discrete_iql": {},
    "bcq": {},
    "edac": {},
    "flow_bc": {"learn.weight_decay": 0.1},
    "fql": {},
    "svg": {},
    "dt": {},
}
NAMES = [pytest.param(name, marks=[] if name in ("td3_bc", "iql", "dt") else pytest.mark.slow) for name in BASE]
FIXED = {"batch_size", "nstep", "rtg_scale", "warmup_steps", "ensemble_updates"}


def changeable(name, cfg):
    """Every numeric setting that is in use, with its value."""
    found = {}
    for key, setting in entry_named(POLICIES[name][0]).algorithm.settings.items():
        last, value = key.rpartition(".")[2], lookup(cfg.policy, key)
        unused = {"alpha"} if lookup(cfg.policy, "learn.auto_alpha") else {"learning_rate_alpha"}
        unused |= set() if lookup(cfg.policy, "learn.with_lagrange") else {"lagrange_thresh"}
        is_numeric = (setting.is_real or setting.is_whole) and value is not None
        if is_numeric and last not in FIXED | unused and (last == "phi" or not key.startswith("model.")):
            found[key] = value
    return found


def full(settings):
    return {f"policy.{key}": value for key, value in settings.items()}


def trained(name, settings, steps=6, change=None, **options):
    cfg, policy, training, _ = pipelines.set_up(name, {**full({**BASE.get(name, {}), **settings}), **options})
    meddle = lambda ctx: change and change(cfg, ctx.train_iter)  # noqa: E731
    pipelines.run(steps, lambda: [OfflineMemoryDataFetcher(cfg, training), meddle, OfflineTrainer(cfg, policy)])
    return weights(policy)


def other(value):
    return value + 1 if isinstance(value, int) else 0.6 * value


@pytest.mark.parametrize("accelerate", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NAMES)
def test_a_change_in_the_config_trains_as_a_policy_that_was_built_with_it(name, accelerate):
    now = changeable(name, pipelines.set_up(name, full(BASE[name]))[0])
    wanted = {key: other(value) for key, value in now.items()}

    def change(cfg, _):
        for key, value in wanted.items():
            put(cfg.policy, key, value)

    options = {"offline.accelerate": accelerate}
    assert_same_bits(trained(name, {}, change=change, **options), trained(name, wanted, **options))


@pytest.mark.parametrize("name", NAMES)
def test_every_float_can_follow_a_schedule_at_once_and_the_update_is_still_replayed(name, monkeypatch):
    now = changeable(name, pipelines.set_up(name, full(BASE[name]))[0])
    ends = {key: (value, other(value)) for key, value in now.items() if isinstance(value, float)}

    def by_hand(cfg, updates):
        for key, (start, end) in ends.items():
            put(cfg.policy, key, float(np.interp(updates, [0, 8], [start, end])))

    expected = trained(name, {}, 8, by_hand)
    backward, passes = torch.autograd.backward, []
    monkeypatch.setattr(torch.autograd, "backward", lambda *a, **k: passes.append(1) or backward(*a, **k))
    schedules = {key: Schedule({0: start, 8: end}) for key, (start, end) in ends.items()}
    counts = []
    found = trained(name, schedules, 8, lambda *_: counts.append(len(passes)))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
    assert counts[-1] == len(passes)


def test_a_schedule_under_di_engines_own_update_equals_setting_its_attributes():
    cfg, stock, training, _ = pipelines.set_up("stock_td3_bc")

    def step(ctx):
        stock._alpha = 2.5 + stock._forward_learn_cnt
        stock._optimizer_actor.param_groups[0]["lr"] = 0.01 if stock._forward_learn_cnt < 3 else 0.001
        stock.learn_mode.forward(ctx.train_data)

    pipelines.run(6, lambda: [OfflineMemoryDataFetcher(cfg, training), step])
    settings = {"learn.alpha": Schedule({0: 2.5, 8: 10.5}), "learn.learning_rate_actor": "step 0:0.01 3:1e-3"}
    assert_same_bits(trained("stock_td3_bc", settings, **{"offline.accelerate": False}), weights(stock))


@pytest.mark.parametrize("name", ["td3_bc", "dt", "own"])
def test_resuming_is_exact_with_schedules_and_with_changes_by_hand(name):
    scheduled, changed = {
        "td3_bc": (
            {"learn.alpha": "cosine 0:2.5 9:0", "learn.actor_update_freq": "linear 0:1 9:3"},
            "learn.noise_sigma",
        ),
        "dt": ({"learning_rate": "geometric 0:0.01 9:0.001"}, "clip_grad_norm_p"),
        "own": ({}, "learn.learning_rate"),
    }[name]

    def train(crash=None, **settings):
        given = {**full(scheduled), "offline.checkpoint_every": 4, **settings}
        cfg, policy, training, _ = pipelines.set_up(name, given)
        change = lambda ctx: ctx.train_iter == 2 and put(cfg.policy, changed, Schedule({0: 0.5, 9: 0.1}))  # noqa: E731
        parts = (OfflineMemoryDataFetcher, training), (OfflineTrainer, policy), (ding_ext.OfflineCheckpointer, policy)
        pipelines.run(10, lambda: [*(kind(cfg, each) for kind, each in parts), change, crash_at(crash)])
        return weights(policy)

    if name == "own":
        with pytest.raises(SettingError, match=r"learning_rate cannot.*a torch scheduler sets that rate"):
            train()
        return
    undisturbed = train(exp_name="undisturbed")
    with pytest.raises(ZeroDivisionError):
        train(crash=6)
    assert_same_bits(train(**{"offline.resume": True}), undisturbed)


@pytest.mark.slow
def test_the_command_takes_a_schedule_stores_it_and_a_loaded_policy_has_its_last_value():
    samples.write_d4rl("log.h5", samples.steps([12] * 20))
    flags = "train", "--data=log.h5", "--policy=rebrac", "--set=policy.model.hidden_sizes=[8]"
    flags += "--set=policy.learn.actor_beta=linear 0:1 8:0.2", "--set=policy.learn.discount_factor=step 0:0.5 2:0.9"
    succeed(*flags, "--steps=6", "--out=whole")
    succeed(*flags, "--steps=3", "--out=run")
    succeed("train", "--resume", "--out=run", "--steps=6")
    assert_same_bits(saved("run")["model"], saved("whole")["model"])
    assert "actor_beta: linear 0:1.0 8:0.2" in Path("run/config.yaml").read_text()
    agent = ding_ext.load_policy("run")
    for each in (agent, copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))):
        assert each.actor.algorithm.cfg.learn.actor_beta == pytest.approx(0.4)
    assert "Write each point once" in refuse(*flags, "--set=policy.learn.noise_clip=linear 0:1 8", "--out=bad")


@ding_ext.register_algorithm("deriving")
class Deriving(AWAC):
    settings = {**AWAC.settings, "learn.kept": Algorithm.Setting(1.0, "copied by set_up")}

    def set_up(self):
        super().set_up()
        self.sharpness = 1 / self.cfg.learn.temperature
        self.kept = self.cfg["learn"].get("kept")


def test_what_set_up_copies_follows_the_schedule():
    cfg, policy = ding_ext.make_policy("deriving", samples.dataset(), kept=Schedule({0: 0, 4: 2}), batch_size=8)
    pipelines.run(3, lambda: [OfflineMemoryDataFetcher(cfg, samples.dataset()), OfflineTrainer(cfg, policy)])
    assert policy._algorithm.kept == cfg.policy.learn.kept == 1.5


@pytest.mark.parametrize(
    ("name", "key", "others", "reason"),
    [
        ("rebrac", "learn.batch_size", {}, "batches are made with it"),
        ("td3_bc", "model.actor_head_hidden_size", {}, "the model is built from it"),
        ("iql", "learn.discount_factor", {"nstep": 2}, "several steps"),
        ("cql", "learn.alpha", {}, "first temperature"),
        ("dt", "warmup_steps", {}, "only when it is built"),
        ("svg", "learn.ensemble_updates", {}, "fitted before the first update"),
        ("deriving", "learn.temperature", {}, "set_up has built something from it"),
    ],
)
def test_what_cannot_change_is_refused(name, key, others, reason, monkeypatch):
    monkeypatch.setitem(POLICIES, "deriving", ("deriving", False, {}))
    with pytest.raises(SettingError, match=f"policy.{key} cannot follow a schedule.*{reason}"):
        trained(name, {**others, key: Schedule({0: 1, 5: 1})})
    value = 0.5 if isinstance(lookup(pipelines.set_up(name)[0].policy, key), float) else 8
    with pytest.raises(SettingError, match=f"policy.{key} cannot.*change during a run.*{reason}"):
        trained(name, others, change=lambda cfg, updates: updates == 2 and put(cfg.policy, key, value))


def test_bounds_hold_for_every_point_and_every_change():
    with pytest.raises(SettingError, match=r"expectile must be a number, above 0 and below 1, not 1\.5"):
        trained("iql", {"learn.expectile": Schedule({0: 0.5, 1000: 1.5})})
    with pytest.raises(SettingError, match="alpha must be a number, at least 0, not -1"):
        trained("td3_bc", {}, change=lambda cfg, _: put(cfg.policy, "learn.alpha", -1))
    for points, curve in (({}, "linear"), ({-1: 1}, "linear"), ({0: math.nan}, "linear"), ({0: 0}, "geometric")):
        with pytest.raises(SettingError, match="schedule"):
            Schedule(points, curve)


@pytest.mark.parametrize("name", ["td3", "dqn"])
def test_a_policy_with_no_declared_update_follows_a_schedule(name, monkeypatch):
    monkeypatch.setitem(POLICIES, name, (name, name == "dqn", {}))
    key = "learn.learning_rate" if name == "dqn" else "learn.learning_rate_critic"
    stopped = trained(name, {key: Schedule({0: 0.01, 3: 0}, "step")}, steps=6)
    expected = trained(name, {key: 0.01}, steps=3)
    assert_same_bits(*({key: each[key] for key in each if "actor" not in key} for each in (stopped, expected)))


@pytest.mark.slow
def test_a_scheduled_setting_that_acting_reads_is_the_same_when_loaded_and_exported():
    schedule = {"policy.learn.inverse_temperature": Schedule({0: 100, 4: 0.01})}
    policy, _ = pipelines.train("discrete_iql", 4, {**schedule, **pipelines.UNSCALED}, save=True)
    obs = samples.dataset(discrete=True)[:200]["obs"]
    np.testing.assert_array_equal(ding_ext.load_policy("run").predict(obs.numpy()), policy._algorithm.act(obs))
    succeed("export", "run", "policy.pt2")
    assert_same_bits(torch.export.load("policy.pt2").module()(obs), policy._algorithm.act(obs))
