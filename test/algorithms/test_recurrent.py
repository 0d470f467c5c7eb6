"""Recurrent algorithms, on a task whose only cue comes at an episode's first step."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pipelines
import pytest
import samples
import torch
from commands import succeed
from torch import nn

from ding_ext import (
    Algorithm,
    OfflineCheckpointer,
    OfflineDataset,
    OfflineError,
    OfflineEvaluator,
    OfflineMemoryDataFetcher,
    OfflineTrainer,
    PrioritisedSampler,
    estimate_return,
    load_dataset,
    load_policy,
    make_policy,
    register_algorithm,
)
from ding_ext.algorithms.adapter import adapter_of
from ding_ext.algorithms.memory import Memory
from ding_ext.algorithms.registry import algorithm_of
from dizoo_examples import recurrent
from dizoo_examples.pendulum_log import record

STEPS = 3


class Cue(gymnasium.Env):
    """Each step pays 1 for the action that the first observation names."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.cue, self.time = seed % 2, 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([0, self.time / STEPS]), float(action == self.cue), self.time == STEPS, False, {}


class NoVelocity(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.observation_space = gymnasium.spaces.Box(-1, 1, (2,))

    def observation(self, obs):
        return obs[:2]


gymnasium.register("Cue-v0", Cue)
gymnasium.register("NoVelocity-v0", lambda: NoVelocity())


@register_algorithm("lstm_dqn")
class RecurrentDQN(Algorithm):
    actions = "discrete"
    batch_spec = Algorithm.BatchSpec(window=STEPS)
    settings = {"learn.discount_factor": Algorithm.Setting(0.5, "the discount")}

    @staticmethod
    def networks(obs_shape, action_shape):
        return nn.ModuleList([nn.LSTM(obs_shape, 12, 2, batch_first=True), nn.Linear(12, action_shape)])

    def set_up(self):
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.03)

    def initial_state(self, rows):
        return torch.full((2, rows, 12), 0.1), torch.zeros(2, rows, 12)

    def remember(self, obs, state):
        return self.model[0](obs, state)

    def losses(self, batch):
        batch = self.unrolled(batch)
        target = batch["reward"] + batch["discount"] * self.action_values(batch["next_obs"]).amax(-1).detach()
        return {"total_loss": self.mean((self.q_values(batch["obs"], batch["action"]) - target).square(), batch)}

    def update(self, batch):
        losses = self.losses(batch)
        self.step(self.optimizer, losses["total_loss"])
        return losses

    def action_values(self, obs, mask=None):
        return self.model[1](obs)

    def q_values(self, obs, action):
        return self.action_values(obs).gather(-1, action[..., None])[..., 0]

    def act(self, obs):
        return self.action_values(obs).argmax(-1)


@register_algorithm("forgetful")
class Forgetful(recurrent.Recurrent):
    """The example, with its state wiped before every step."""

    def remember(self, obs, state):
        steps = obs.flatten(0, 1)[:, None]
        return self.model.memory(steps, self.initial_state(len(steps)))[0].view(*obs.shape[:2], -1), state


def cue_log():
    env, random, rows = Cue(), np.random.default_rng(0), []
    for episode in range(64):
        obs, _ = env.reset(seed=episode)
        for action in random.integers(0, 2, STEPS):
            next_obs, reward, terminated, *_ = env.step(action)
            rows.append(dict(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated))
            obs = next_obs
    return OfflineDataset.from_arrays(**{name: np.array([row[name] for row in rows]) for name in rows[0]})


def trained(name, data, steps, held_out=None, env=None, then=(), **settings):
    cfg, policy = make_policy(name, data, **{"exp_name": "run", **settings})

    def middleware():
        yield from (OfflineMemoryDataFetcher(cfg, data), OfflineTrainer(cfg, policy))
        yield from [OfflineEvaluator(cfg, policy, held_out, env=env)] if held_out or env else []
        yield from (OfflineCheckpointer(cfg, policy), *then)

    return policy, pipelines.run(steps, middleware)


@pytest.fixture(scope="module")
def cue_run(tmp_path_factory):
    folder, log = str(tmp_path_factory.mktemp("cue") / "run"), cue_log()
    policy, ctx = trained("lstm_dqn", log, 150, log, "Cue-v0", exp_name=folder, batch_size=64, reward_scale=2.0)
    return folder, policy, ctx


def exported(run, path):
    """A function from observations and a state to actions and the next state; and the first state."""
    succeed("export", run, path)
    if path.endswith(".pt2"):
        files = {"ding_ext.json": ""}
        module = torch.export.load(path, extra_files=files).module()
        first = json.loads(files["ding_ext.json"])["inputs"][-1]["initial"]
        return lambda *inputs: [each.detach().numpy() for each in module(*map(torch.tensor, inputs))], first
    session = onnxruntime.InferenceSession(path)
    first = json.loads(session.get_modelmeta().custom_metadata_map["ding_ext"])["inputs"][-1]["initial"]
    return lambda obs, state: session.run(["action", "next_state"], {"obs": obs, "state": state}), first


def assert_export_agrees(run, path, episodes):
    """`episodes` is (steps, rows, size)."""
    (step, first), agent, own = exported(run, path), load_policy(run), None
    state = np.float32([first] * episodes.shape[1])
    for obs in episodes:
        (found, state), (wanted, own) = step(obs, state), agent.predict(obs, state=own)
        np.testing.assert_allclose(found, wanted, atol=1e-3)
        np.testing.assert_allclose(state, own, atol=1e-3)


CUES = np.float32([[[-1, 0], [1, 0]], [[0, 1 / 3]] * 2, [[0, 2 / 3]] * 2])


@pytest.mark.parametrize("frames", [1, 2])
def test_windows_have_next_observations_and_discounts_of_their_own_episode(frames):
    columns, lengths = samples.steps(lengths=(5, 3, 20)), (5, 3, 20)
    data = OfflineDataset.from_arrays(**columns)
    unscaled = dict(normalize_obs=False, scale_actions=False, reward_scale=1.0)
    cfg, policy = make_policy("recurrent", data, batch_size=28, frame_stack=frames, discount_factor=0.5, **unscaled)
    ctx = pipelines.run(1, lambda: [OfflineMemoryDataFetcher(cfg, data)])
    algorithm = algorithm_of(policy)
    batch = adapter_of(algorithm).batch(ctx.train_data)
    assert sorted(batch["row"][:, 0].tolist()) == list(range(28))
    for window, first in enumerate(batch["row"][:, 0].tolist()):
        end = next(end for end in np.cumsum(lengths) if end > first)
        rows = np.arange(first, min(first + 16, end))
        following = np.concatenate([columns["obs"][rows], columns["next_obs"][rows]], 1)[:, -3 * frames :]
        np.testing.assert_array_equal(batch["next_obs"][window], np.pad(following, ((0, 16 - len(rows)), (0, 0))))
        discounts = np.where(rows == 7, 0, 0.5)  # the second episode terminates, and the others meet a time limit
        np.testing.assert_array_equal(batch["discount"][window], np.pad(discounts, (0, 16 - len(rows))))
    mean = algorithm.mean(batch["reward"] + 1, batch)
    torch.testing.assert_close(mean, batch["reward"][batch["mask"]].mean() + 1)


def test_it_remembers_in_play_and_has_held_out_metrics(cue_run):
    found = cue_run[2].eval_output
    assert found["episode_return"] == STEPS
    assert found["initial_value"] == pytest.approx(2 * 1.75, abs=0.4)
    assert 0 < found["td_error"] < 1


def test_predict_passes_the_state_in_and_out(cue_run):
    agent, state = load_policy(cue_run[0]), None
    for obs, value in zip(CUES, (1.75, 1.5, 1), strict=True):
        values = agent.action_values(obs, state=state)
        np.testing.assert_allclose(values, value - 1 + np.eye(2), atol=0.25)
        np.testing.assert_allclose(agent.q_values(obs, [1, 1], state=state), values[:, 1], rtol=1e-6)
        agent.predict(obs[::-1], state=None)  # another caller
        alone = agent.predict(obs[1:], state=agent.initial_state() if state is None else state[1:].tolist())
        actions, state = agent.predict(obs, state=state)
        assert actions.tolist() == [0, 1] and state.shape == (2, 48)
        np.testing.assert_allclose(alone[1], state[1:], atol=1e-5)


def test_di_engines_eval_mode_keeps_a_state_for_each_environment(cue_run):
    mode = cue_run[1].eval_mode
    mode.reset()
    mode.forward({0: CUES[0, 0], 1: CUES[0, 0]})
    mode.reset([1])
    mode.forward({0: CUES[1, 0], 1: CUES[0, 1]})
    found = mode.forward({0: CUES[2, 0], 1: CUES[1, 1]})
    assert [found[env]["action"].item() for env in (0, 1)] == [0, 1]


def test_it_collects_with_its_state(cue_run):
    succeed("collect", "Cue-v0", "collected", "--policy", cue_run[0], "--episodes", 4)
    assert load_dataset("collected").episode_returns.tolist() == [STEPS] * 4


@pytest.mark.slow
def test_it_is_played_in_the_learned_models_but_not_scored_on_its_own_rows(cue_run):
    found = estimate_return(load_policy(cue_run[0]), cue_log())
    assert found.value > found.improvement.logged and "trained on every episode" in found.warnings[-1]


@pytest.mark.parametrize("path", ["policy.pt2", pytest.param("policy.onnx", marks=pytest.mark.slow)])
def test_an_export_takes_and_gives_the_state(cue_run, path):
    assert_export_agrees(cue_run[0], path, CUES)


def test_it_resumes_exactly():
    data, settings = samples.dataset(), dict(checkpoint_every=2, width=8)
    undisturbed, _ = trained("recurrent", data, 5, exp_name="undisturbed", **settings)
    with pytest.raises(ZeroDivisionError):
        trained("recurrent", data, 5, then=[pipelines.crash_at(3)], **settings)
    resumed, _ = trained("recurrent", data, 5, resume=True, **settings)
    pipelines.assert_same_bits(pipelines.weights(resumed), pipelines.weights(undisturbed))


def test_a_mask_rules_actions_out_in_training_windows_and_in_predict():
    columns = samples.steps(discrete=True)
    mask = np.eye(2, dtype=bool)[columns["action"]]
    _, ctx = trained("lstm_dqn", data := OfflineDataset.from_arrays(**columns, action_mask=mask), 1, data)
    assert ctx.eval_output["action_match"] == 1
    batch = ctx.train_data.json()
    inside = batch["mask"][:, 1:]
    assert torch.equal(batch["next_action_mask"][:, :-1][inside], batch["action_mask"][:, 1:][inside])
    actions, _ = load_policy("run").predict({"obs": columns["obs"], "action_mask": mask}, state=None)
    np.testing.assert_array_equal(actions, columns["action"])


def test_it_can_give_a_priority_for_each_window():
    @register_algorithm("prioritised_windows")
    class Prioritised(recurrent.Recurrent):
        def update(self, batch):
            return {**super().update(batch), "priority": 1e6 * (batch["row"][:, 0] == 7)}

    data = samples.dataset(lengths=(5, 3, 8))
    cfg, policy = make_policy("prioritised_windows", data, batch_size=16, width=8)
    sampler = PrioritisedSampler()
    ctx = pipelines.run(8, lambda: [OfflineMemoryDataFetcher(cfg, data, sampler=sampler), OfflineTrainer(cfg, policy)])
    assert (ctx.train_data["row"][:, 0] == 7).float().mean() > 0.8


def test_mistakes_are_refused(cue_run):
    agent = load_policy(cue_run[0])
    with pytest.raises(OfflineError, match="Pass state=None"):
        agent.predict(CUES[0])
    with pytest.raises(OfflineError, match=r"\(2, 48\), not \(1, 48\)"):
        agent.predict(CUES[0], state=agent.initial_state())
    with pytest.raises(OfflineError, match="not recurrent"):
        load_policy(make_policy("bc", cue_log())[1]).predict(CUES[0], state=agent.initial_state(2))
    with pytest.raises(OfflineError, match="nstep at 1"):
        make_policy("lstm_dqn", cue_log(), nstep=2)
    with pytest.raises(OfflineError, match="a batch_spec with a window"):
        register_algorithm("no_window")(type("NoWindow", (RecurrentDQN,), {"batch_spec": Algorithm.BatchSpec()}))


@pytest.mark.slow
def test_the_example_swings_a_pendulum_up_with_no_velocity_and_cannot_without_its_state():
    assert len(Path(recurrent.__file__).read_text().splitlines()) < 80
    record(Path("pendulum.hdf5"), episodes=50, noise=1.0)
    rows = load_dataset("pendulum.hdf5")[:]
    seen = {name: rows[name][:, :2].numpy() for name in ("obs", "next_obs")}
    ends = np.arange(len(rows["obs"])) % 200 == 199
    log = OfflineDataset.from_arrays(
        **seen,
        action=rows["action"].numpy(),
        reward=rows["reward"].numpy(),
        terminated=np.zeros_like(ends),
        truncated=ends,
    )
    returns = {}
    for name in ("recurrent", "forgetful"):
        _, ctx = trained(name, log, 1500, env="NoVelocity-v0", exp_name=name, eval_every=1500, eval_episodes=20)
        returns[name] = ctx.eval_output["episode_return"]
    print(returns, log.episode_returns.mean())
    assert returns["recurrent"] > -300 and returns["forgetful"] < -700, returns
    for path in ("policy.pt2", "policy.onnx"):
        assert_export_agrees("recurrent", path, seen["obs"].reshape(50, 200, 2)[:3].swapaxes(0, 1))


def test_the_parts_of_a_state_are_matched_by_their_keys():
    class Counting:
        def initial_state(self, rows):
            return {"up": torch.zeros(rows, 1), "down": torch.zeros(rows, 1)}

        def remember(self, obs, state):
            return state["up"], {"down": state["down"] - 1, "up": state["up"] + 1}

    memory = Memory(Counting())
    _, state = memory.recall(None, memory.initial(1))
    assert memory.recall(None, state)[0].item() == 1
