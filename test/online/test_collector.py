"""Learning online in one process."""

import json
import random
import signal
from pathlib import Path

import gym
import gymnasium
import numpy as np
import pandas as pd
import pipelines
import pytest
import samples
import torch
import worlds
from commands import refuse, succeed
from ding.envs import BaseEnv, BaseEnvTimestep, DingEnvWrapper
from worlds import Drift

from ding_ext import (
    OfflineCheckpointer,
    OfflineError,
    OfflineMemoryDataFetcher,
    OfflineTrainer,
    OnlineCollector,
    load_dataset,
    load_policy,
    make_policy,
)
from ding_ext.acting.actor import Actor
from ding_ext.acting.environments import as_gymnasium
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.data.dataset.views import View, ViewSpec
from ding_ext.data.formats import journal
from ding_ext.online.buffer import ReplayBuffer
from ding_ext.tree import stack_rows

QUICK = dict(online_after=4, online_steps=60, online_warm_up=5, online_fade=40, checkpoint_every=20)


def train(name, env, then=None, steps=10**6, settings=None, data=None, **offline):
    settings = {**{f"offline.{key}": value for key, value in {**QUICK, **offline}.items()}, **(settings or {})}
    cfg, policy, training, _ = pipelines.set_up(name, settings, data)

    def middleware():
        yield from (OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy))
        yield from (OnlineCollector(cfg, policy, env), OfflineCheckpointer(cfg, policy), *filter(None, [then]))

    return policy, pipelines.run(steps, middleware)


def stored(run="run"):
    return load_dataset(Path(run, "online"))


@pytest.mark.parametrize(("ratio", "updates"), [(1, 60), (3, 180), (0.25, 15)])
def test_batches_are_half_log_and_half_steps_at_the_asked_ratio(ratio, updates):
    seen = []
    note = lambda ctx: seen.append((getattr(ctx, "env_step", 0), ctx.train_data.json()))  # noqa: E731
    _, ctx = train("td3_bc", Drift(), note, settings=pipelines.UNSCALED, online_updates=ratio)
    (played,), log = worlds.played(), samples.steps()["reward"]
    assert (ctx.train_iter, ctx.env_step, len(played)) == (4 + updates, 60, 60)
    np.testing.assert_array_equal(stored()[:]["reward"], played)
    assert [steps for steps, _ in seen[4:]] == [max(np.ceil(each / ratio), 5) for each in range(1, updates + 1)]
    for steps, batch in seen[4:]:
        assert np.isin(batch["reward"][:8], log).all() and np.isin(batch["reward"][8:], played[:steps]).all()
        assert batch["online_pull"].tolist() == pytest.approx([1 - 0.9 * min(steps / 40, 1)] * 16)
    drawn = np.concatenate([batch["reward"][: 8 if steps else 16] for steps, batch in seen])
    assert len(set(drawn[:180])) == 180  # the log's first epoch goes on across the switch
    logged = [each["online/episode_return"] for each in pipelines.metrics("run", "online/episode_return")]
    assert logged == pytest.approx(stored().episode_returns[: ctx.env_episode])


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["rebrac", "iql", "cql", "discrete_iql", "discrete_cql", "bcq", "edac", "awac"])
def test_a_crashed_run_ends_on_the_same_bits(name):
    discrete, crash = pipelines.POLICIES[name][1], random.Random(name).randint(5, 43)
    policy, _ = train(name, Drift(discrete), online_steps=40, online_buffer=25)
    options = dict(settings={"exp_name": "crashed"}, online_steps=40, online_buffer=25)
    with pytest.raises(ZeroDivisionError):
        train(name, Drift(discrete), pipelines.crash_at(crash), **options)
    with Path("crashed/online/steps.bin").open("ab") as file:
        file.write(b"half a step")
    resumed, _ = train(name, Drift(discrete), resume=True, **options)
    pipelines.assert_same_bits(pipelines.weights(policy), pipelines.weights(resumed))
    assert Path("run/online/steps.bin").read_bytes() == Path("crashed/online/steps.bin").read_bytes()
    assert pipelines.metrics("run", "online") == pipelines.metrics("crashed", "online")


@pytest.mark.parametrize("starts_alike", [False, True])
def test_a_rig_is_never_asked_for_a_stored_step_again(starts_alike):
    class Rig(Drift):
        def reset(self, **_):
            super().reset()
            self.state *= not starts_alike
            return self.state, {}

    with pytest.raises(ZeroDivisionError):
        train("rebrac", Rig(), pipelines.crash_at(35))
    train("rebrac", Rig(), resume=True)
    np.testing.assert_array_equal(stored()[:]["reward"], *worlds.played())
    assert len(stored()) == 60
    with pytest.warns(match="has taken its 60 online steps"):
        train("rebrac", Rig(), resume=True)
    assert train("rebrac", Rig(), resume=True, online_steps=70)[1].env_step == len(stored()) == 70


@pytest.mark.parametrize(
    "view",
    [View(), View(frames=3), View(n_step=3, gamma=0.9, next_action=True), View(history=3, n_step=2, gamma=0.9)],
    ids=str,
)
def test_the_buffer_gives_the_rows_that_a_dataset_would(view):
    columns = samples.steps((9, 4, 1, 12, 7))
    episode = np.repeat(np.arange(5), (9, 4, 1, 12, 7))
    columns.update(episode=episode, timestep=columns["row"] - np.searchsorted(episode, episode))
    steps = [
        {name: values[row] for name, values in columns.items()}
        for row in np.argsort(columns["timestep"], kind="stable")
    ]
    buffer = ReplayBuffer(None, None, ViewSpec(view), 0.9)
    for step in steps:  # the episodes come in turn, as from several collectors
        buffer.add(journal.record_of(step, journal.record_type(step)))
    batch = buffer.draw(300, 0, 0)
    rows = (batch["action"][:, None, 0] == torch.tensor(columns["action"][:, 0])).int().argmax(1)
    expected = samples.dataset(lengths=(9, 4, 1, 12, 7)).viewed(ViewSpec(view))[rows]
    pipelines.assert_same_bits(batch, {name: values for name, values in expected.items() if name != "row"})
    assert len(rows.unique()) == 33


@pytest.mark.parametrize("name", ["rebrac", "discrete_iql"])
def test_online_steps_are_chosen_on_the_history_that_is_stored(name, monkeypatch):
    seen, decide = [], Actor.decide
    monkeypatch.setattr(Actor, "decide", lambda actor, state: seen.append(state.history) or decide(actor, state))
    train(name, Drift(name == "discrete_iql"), history=2, online_steps=20)
    assert len(stored().episode_lengths) > 1
    pipelines.assert_same_bits(stack_rows(seen, torch.cat), stored().history_at(np.arange(20), 2))


def test_a_full_buffer_keeps_the_newest_steps():
    seen = []
    note = lambda ctx: seen.append(ctx.train_data["reward"][8:])  # noqa: E731
    train("rebrac", Drift(), note, settings=pipelines.UNSCALED, online_buffer=10)
    assert np.isin(seen[-1], worlds.played()[0][-10:]).all() and len(stored()) == 60


def test_a_terminal_state_keeps_its_worth_under_centred_rewards():
    """A step that pays the log's mean reward for ever is worth 0 when centred, so one that ends all is worth less."""
    columns = samples.steps(discrete=True)
    columns.update(reward=columns["reward"] + 5, truncated=columns["truncated"] | columns["terminated"])
    log, seen = type(samples.dataset()).from_arrays(**{**columns, "terminated": 0 * columns["terminated"]}), []
    train("discrete_iql", Drift(True), lambda ctx: seen.append(ctx.train_data.json()), data=log)
    values = torch.cat([batch["reward"][batch["done"] == 1] for batch in seen])
    meaning, rows = load_policy("run").actor.processor.spec, stored()[:]
    misses = meaning.objective.logged_value(values, 0.99)[:, None] - rows["reward"][rows["done"]]
    assert len(values) and misses.abs().amin(1).max() < 1e-3


@pytest.mark.parametrize("name", ["td3_bc", "rebrac", "cql", "discrete_cql"])
def test_with_no_pull_left_the_losses_are_those_with_no_penalty(name):
    without = {"td3_bc": None, "rebrac": {"policy.learn.actor_beta": 0, "policy.learn.critic_beta": 0}}
    found = []
    for settings, share in ((None, 0), (without.get(name, {"policy.learn.min_q_weight": 0}), 1)):
        cfg, policy, training, _ = pipelines.set_up(name, settings)
        algorithm = OfflineTrainer(cfg, policy).algorithms[""]
        batch = adapter_of(algorithm).batch(
            {**training.with_view(next_action=True)[:16], "online_pull": torch.full((16,), share)}
        )
        found.append(algorithm.losses(batch)["total_loss"].item())
    cloning = (algorithm.act(batch["obs"]) - batch["action"]).square().mean().item() if name == "td3_bc" else 0
    assert found[0] == pytest.approx(found[1] - cloning, abs=1e-4)


@pytest.mark.parametrize("left", [0, 0.5, 1])
def test_discrete_iqls_penalty_for_rare_actions_fades_and_is_saved(left):
    train("discrete_iql", Drift(True), online_pull=left, online_fade=10)
    algorithm, obs = load_policy("run").actor.algorithm, torch.randn(20, *stored()[:1]["obs"].shape[1:])
    with torch.no_grad():
        logits, values = algorithm.averaged.behaviour(obs), algorithm.averaged.q_table(obs)
        rarity = logits.amax(1, keepdim=True) - logits
        assert 0.01 < rarity.max() < np.log(100)
        torch.testing.assert_close(algorithm.action_values(obs), values - left * rarity / 100, atol=1e-6, rtol=0)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "ZeroDivisionError"),
        ("hang", "no answer for 1 s"),
        ("obs", "obs has nan"),
        ("reward", "reward is nan"),
    ],
)
def test_a_failing_environment_is_named_and_its_steps_stay(fault, message):
    with pytest.raises(OfflineError, match=f"failed at step .*{message}.*run/online"):
        train("rebrac", Drift(fault=fault), timeout=1)
    np.testing.assert_array_equal(stored()[:]["reward"], worlds.played()[0][:24], strict=False)
    assert len(stored()) == 24 and train("rebrac", Drift(), resume=True)[1].env_step == 60


def test_the_collector_leaves_the_global_generators_and_the_offline_updates_alone():
    policy, _ = pipelines.train("rebrac", 4, evaluate=False)
    with pytest.warns(match="took no online step"):
        pipelines.assert_same_bits(pipelines.weights(policy), pipelines.weights(train("rebrac", Drift(), steps=4)[0]))
    train("rebrac", Drift(), settings={"exp_name": "other"})
    assert np.random.random() == np.random.RandomState(0).random()


def test_a_di_engine_environment_with_stacked_frames_and_n_steps():
    class Theirs(BaseEnv):
        def __init__(self):
            self.inner, self.action_space = Drift(True), gym.spaces.Discrete(2)

        def seed(self, seed, dynamic_seed=True):
            self.given = seed

        def reset(self):
            return self.inner.reset(seed=self.given)[0]

        def step(self, action):
            obs, reward, terminated, truncated, _ = self.inner.step(action[0])
            info = {"TimeLimit.truncated": truncated and not terminated}
            return BaseEnvTimestep(obs, np.array([reward]), terminated or truncated, info)

        close = __repr__ = lambda self: ""

    for folder, env in (("run", Theirs()), ("ours", Drift(True))):
        train("discrete_iql", env, settings={"exp_name": folder, "policy.nstep": 3}, frame_stack=2)
    pipelines.assert_same_bits(stored()[:], stored("ours")[:])
    assert 0 < stored().episode_terminated.sum() < len(stored().episode_lengths) - 1


class Shop(gymnasium.Env):
    """It gives a table's columns, and takes its labels."""

    observation_space, action_space = gymnasium.spaces.Dict(), gymnasium.spaces.Text(9)

    def __init__(self, mask="allowed"):
        self.mask = mask

    def reset(self, *, seed=None, options=None):
        self.day = 0
        return self.row(), {}

    def row(self):
        sky, allowed = [("sun", "hold|sell"), ("rain", "buy|hold")][self.day % 2]
        return {"sky": sky, "stock": None if self.day == 3 else self.day * 1.5, self.mask: allowed}

    def step(self, action):
        assert action in self.row()[self.mask].split("|")
        self.day += 1
        return self.row(), float(action == "hold"), False, self.day == 6, {}


def shop_log():
    shop, rows = Shop(), []
    for episode in range(12):
        row = shop.reset()[0]
        for day in range(6):
            rows.append({**row, "episode": episode, "action": row["allowed"].split("|")[(episode + day // 2) % 2]})
            row, rows[-1]["reward"], *_ = shop.step(rows[-1]["action"])
    return pd.DataFrame(rows)


@pytest.mark.parametrize("mask", ["allowed", "action_mask"])
def test_a_tables_schema_and_mask_hold_online(mask):
    shop_log().rename(columns={"allowed": mask}).to_csv("shop.csv", index=False)
    log = load_dataset("shop.csv", columns={"obs": ["sky", "stock"], "action_mask": mask})
    cfg, policy = make_policy("discrete_iql", log, exp_name="run", online_steps=60, online_noise=1, online_warm_up=5)
    pipelines.run(
        100,
        lambda: [
            OfflineMemoryDataFetcher(cfg, log),
            OnlineCollector(cfg, policy, lambda: Shop(mask)),
            OfflineTrainer(cfg, policy),
        ],
    )
    steps = stored()[:]
    assert set(steps["action"].tolist()) == {0, 1, 2} and (steps["reward"] == (steps["action"] == 1)).all()
    torch.testing.assert_close(steps["obs"][:5], log[:5]["obs"], equal_nan=True)
    assert len(type(log).join([log, stored()])) == len(log) + 60
    flags = "--column=obs=sky,stock", f"--column=action_mask={mask}", "--policy=bc", "--steps=1", "--data=shop.csv"
    assert "online" in succeed("train", *flags, "--data=run/online", "--mix=1,1", "--out=again")


def test_the_command_goes_online_reports_and_trains_on_its_steps_again():
    succeed("collect", "Pendulum-v1", "log.npz", "--episodes", 3)
    quick = "--set=offline.eval_episodes=1", "--set=offline.fqe_steps=5", "--set=offline.model_steps=5"
    succeed("train", "--data=log.npz", "--policy=td3_bc", "--steps=5", "--out=first")
    flags = "--data=log.npz", "--init-from=first", "--env=Pendulum-v1", "--set=offline.online_updates=0.1", *quick
    out = succeed("train", *flags, "--online-steps=250", "--out=run")
    assert (
        "Learning online" in out and "Finished at update 25" in out and stored().episode_lengths.tolist() == [200, 50]
    )
    assert "Finished at update 40" in succeed("train", "--resume", "--out=run", "--online-steps=400")
    assert stored().episode_lengths.tolist() == [200, 200] and stored()[:]["action"].abs().max() <= 2
    assert "cannot change" in refuse("train", "--resume", "--out=run", "--online-steps=500", "--steps=7")
    succeed("report", "run", "--horizon=5")
    assert "Return against environment steps" in Path("run/report.html").read_text()
    out = succeed("train", "--data=log.npz", "--data=run/online", "--mix=1,1", "--policy=bc", "--steps=1")
    assert "source 1, 50% of each batch: online" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--policy=bc --env=Pendulum-v1 --online-steps=5", "bc cannot learn online. It does not learn from rewards"),
        ("--policy=dt --env=Pendulum-v1 --online-steps=5", "dt cannot learn online"),
        ("--policy=iql --online-steps=5", "--env"),
        ("--policy=iql --set=offline.online_env=CartPole-v1 --online-steps=5 --steps=99999", "does not match"),
        ("--policy=iql --set=offline.online_share=0.3", "Add --online-steps"),
        ("--policy=iql --env=Pendulum-v1 --online-steps=5 --set=offline.stream_epochs=1", "before its online steps"),
        ("--policy=iql --env=Pendulum-v1 --online-steps=5 --data=log.npz --mix=1,300", "less than one"),
        ("--policy=iql --collectors=1", "Add --online-steps"),
        ("--policy=iql --env=Pendulum-v1 --online-steps=5 --set=offline.online_share=0.0001", "less than one"),
    ],
)
def test_mistakes_are_refused_before_any_training(flags, message):
    succeed("collect", "Pendulum-v1", "log.npz", "--episodes", 2)
    assert message in refuse("train", "--data=log.npz", "--out=run", *flags.split(), after_warnings=True)
    assert not list(Path().glob("run/ckpt/*"))


@pytest.mark.filterwarnings("ignore:.*damaged steps")
def test_cut_or_changed_steps_give_the_sound_ones_or_one_error():
    train("rebrac", Drift())
    path, chance, whole = Path("run/online/steps.bin"), random.Random(0), stored()[:]["reward"]
    content, outcomes = path.read_bytes(), set()
    for _ in range(200):
        changed = bytearray(content)
        changed[chance.randrange(chance.choice([400, len(content)]))] ^= chance.randrange(1, 256)
        path.write_bytes(changed[: chance.choice([None, chance.randrange(len(content))])])
        try:
            outcomes.add(bool(np.isin(stored()[:]["reward"], whole).all()))
        except OfflineError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
    manifest = json.loads(Path("run/online/ding_ext.json").read_text())
    Path("run/online/ding_ext.json").write_text(json.dumps({**manifest, "version": 2}))
    assert "steps format 2" in refuse("inspect", "run/online")


def test_a_fault_that_follows_from_the_seed_is_not_met_again():
    class Fragile(Drift):
        doomed = None

        def reset(self, *, seed=None, options=None):
            self.given, Fragile.doomed = seed, Fragile.doomed or seed
            return super().reset(seed=seed)

        def step(self, action):
            assert self.given != self.doomed or self.time < 1
            return super().step(action)

    with pytest.raises(OfflineError, match="step 1 of episode 0"):
        train("rebrac", Fragile())
    assert train("rebrac", Fragile(), resume=True)[1].env_step == 60 and stored().episode_lengths[0] == 1


def test_a_first_observation_of_whole_numbers_does_not_round_the_rest():
    class FromRest(Drift):
        def reset(self, **given):
            return super().reset(**given)[0].astype(int), {}

    train("rebrac", FromRest())
    np.testing.assert_array_equal(stored()[:]["next_obs"][:, 0], *worlds.played())


def test_the_time_limit_inside_di_engines_wrapper_is_not_a_terminal_state():
    with as_gymnasium(DingEnvWrapper(gym.make("Pendulum-v1")), "env") as env:
        env.reset(seed=0)
        ends = [env.step(np.zeros(1, np.float32))[2:4] for _ in range(200)]
    assert ends == [(False, False)] * 199 + [(False, True)]


def test_a_signal_stops_a_warm_up_and_loses_nothing():
    class Stopping(Drift):
        def step(self, action):
            if self.steps == 9:
                signal.raise_signal(signal.SIGTERM)
            return super().step(action)

    with pytest.raises(OfflineError, match="SIGTERM after update 4"):
        train("rebrac", Stopping(), online_warm_up=50)
    assert len(stored()) == 10 and Path("run/ckpt/iteration_4.pth.tar").exists()
    resumed, _ = train("rebrac", Drift(), online_warm_up=50, resume=True)
    policy, _ = train("rebrac", Drift(), settings={"exp_name": "calm"}, online_warm_up=50)
    pipelines.assert_same_bits(pipelines.weights(policy), pipelines.weights(resumed))


@pytest.mark.parametrize("setting", ["online_pull", "online_sync_every"])
def test_a_setting_with_no_effect_is_named(setting):
    with pytest.warns(match=f"offline.{setting} has no effect"):
        train("iql", Drift(), steps=5, **{setting: 1})
