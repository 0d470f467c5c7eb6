"""The model-based algorithm, and the ensemble and phases that any algorithm can have. Each plant's truth is known."""

import itertools
import re

import numpy as np
import pandas as pd
import pipelines
import pytest
import samples
import torch
from pipelines import assert_same_bits, crash_at, saved, weights
from torch import nn

import ding_ext
from ding_ext import OfflineDataset, OfflineError, OfflineMemoryDataFetcher, OfflineTrainer
from ding_ext.algorithms.svg import lambda_returns
from ding_ext.models.dynamics import Dynamics

pytestmark = pytest.mark.filterwarnings("ignore:.*reaches no transition")
SMALL = dict(hidden_sizes=[32, 32], cloning_updates=100, rollouts=32, horizon=4, ensemble_updates=300)


def train(name, data, steps, **settings):
    cfg, policy = ding_ext.make_policy(name, data, **settings)
    pipelines.run(steps, lambda: [OfflineMemoryDataFetcher(cfg, data), OfflineTrainer(cfg, policy)])
    return policy


def table(first, act, move, steps=10, episodes=200):
    """A log of `move(state, action, random)`, which gives the next state and the reward. A state has named columns."""
    random, rows = np.random.default_rng(0), []
    state = first(random, episodes)
    for step in range(steps):
        action = act(state, random)
        following, reward = move(state, action, random)
        ends = dict(episode=np.arange(episodes), step=step, terminated=False, truncated=step == steps - 1)
        rows.append(pd.DataFrame({**state, "action": action, "reward": reward, **ends}))
        state = following
    frame = pd.concat(rows).sort_values(["episode", "step"])
    roles = {"obs": [name for name in state if name != "may"], **({"action_mask": "may"} if "may" in state else {})}
    return ding_ext.load_dataset(frame, columns=roles)


def tank():
    """The level moves by a tenth of the action, and should be 50. Its gauge has gaps, and the shift does not matter."""

    def first(random, count):
        level = random.uniform(30, 70, count)
        gauge = np.where(random.random(count) < 0.2, np.nan, random.normal(7, 2, count))
        return dict(level=level, gauge=gauge, shift=random.choice(["day", "night"], count))

    def move(state, action, random):
        level = state["level"] + action / 10
        return {**first(random, len(level)), "level": level}, -np.abs(level - 50)

    return table(first, lambda state, random: random.uniform(-40, 40, len(state["level"])), move)


@ding_ext.register_algorithm("probe")
class Probe(ding_ext.Algorithm):
    """It keeps one step of a rollout, with the gradient of the next level, and the batch."""

    model_based = True

    @staticmethod
    def networks(obs_shape, action_shape):
        return nn.Linear(obs_shape, action_shape)

    def losses(self, batch):
        return {}

    def update(self, batch):
        action = torch.zeros(400, 1, requires_grad=True)
        self.rollout = self.ensemble.rollout(lambda obs, mask: action[: len(obs)], 399, 1)
        self.slope, self.batch = torch.autograd.grad(self.rollout.obs[1, :, 0].sum(), action)[0], batch
        return {"total_loss": torch.zeros(())}

    def act(self, obs):
        return self.model(obs)


def test_rollouts_are_in_the_units_of_batches_and_have_the_plants_gradient():
    data = tank()
    probe = train("probe", data, 1, batch_size=len(data), ensemble_updates=30)._algorithm
    rollout, logged = probe.rollout, probe.batch["obs"]
    assert rollout.obs.shape == (2, 399, logged.shape[1]) and rollout.reward.shape == (1, 399)
    assert torch.cdist(rollout.obs[0].double(), logged.double()).amin(1).max() < 1e-4
    assert rollout.obs[1].isfinite().all() and set(rollout.obs[1, :, 2:].unique().tolist()) == {0, 1}
    # An action of 1 is the logged 40, which moves the level by 4.
    assert probe.slope[:399].median().item() == pytest.approx(4 / data[:]["obs"][:, 0].std().item(), rel=0.03)


def test_a_lambda_return_is_the_mixture_of_the_n_step_returns():
    reward, discount, values = torch.rand(3, 4, 5, generator=torch.Generator().manual_seed(0))
    found = lambda_returns(reward[:3], discount[:3], values, torch.zeros(3, 5), 0.7)[0]
    reach = torch.cat([torch.ones(1, 5), discount.cumprod(0)])
    one, two, three = ((reach[:n] * reward[:n]).sum(0) + reach[n] * values[n] for n in (1, 2, 3))
    torch.testing.assert_close(found, 0.3 * one + 0.3 * 0.7 * two + 0.7**2 * three)


def test_the_gradient_through_discrete_draws_is_that_of_the_expected_return():
    logits, draws = (
        torch.tensor([0.3, -0.8], requires_grad=True),
        torch.tensor([*itertools.product([0.0, 1], repeat=2)]).T,
    )
    log_prob = torch.distributions.Bernoulli(logits=logits[:, None]).log_prob(draws)
    reward, chance = torch.stack([draws[0], 5 * draws[0] * draws[1]]), log_prob.sum(0).exp()
    baselines = torch.stack([torch.full((4,), 3.0), draws[0], torch.zeros(4)])
    returns = lambda_returns(reward, torch.full((2, 4), 0.9), baselines, log_prob, 1.0)[0]
    found = torch.autograd.grad(chance.detach() @ returns, logits, retain_graph=True)
    torch.testing.assert_close(found, torch.autograd.grad(chance @ (reward[0] + 0.9 * reward[1]), logits))


@pytest.mark.slow
def test_it_finds_the_best_controller_from_random_actions():
    policy = ding_ext.load_policy(train("svg", tank(), 500, **SMALL, clone_weight=0.02))
    rows = pd.DataFrame({"level": [35, 44, 50, 56, 65], "gauge": [7, np.nan, 7, 7, np.nan], "shift": "day"})
    np.testing.assert_allclose(policy.predict(rows).reshape(-1), [40, 40, 0, -40, -40], atol=10)


@pytest.mark.slow
def test_a_continuous_action_gets_credit_for_a_later_category():
    """Upkeep costs a little now, and makes it likelier that the machine is working at the next step."""

    def move(state, upkeep, random):
        working = np.where(random.random(len(upkeep)) < upkeep, "working", "broken")
        return dict(machine=working), 1.0 * (state["machine"] == "working") - 0.2 * upkeep

    first = lambda random, count: dict(machine=random.choice(["working", "broken"], count))  # noqa: E731
    data = table(first, lambda state, random: random.random(len(state["machine"])), move)
    policy = ding_ext.load_policy(train("svg", data, 400, **SMALL, clone_weight=0.02))
    assert policy.predict(pd.DataFrame({"machine": ["working", "broken"]})).min() > 0.8


@pytest.mark.slow
def test_labels_are_chosen_for_what_the_mask_will_allow_later():
    """Only saving allows the next step to cash in, which pays more than two steps of spending."""

    def state_of(saved):
        return dict(purse=np.where(saved, "full", "empty"), may=np.where(saved, "cash|save|spend", "save|spend"))

    def act(state, random):
        return np.array([random.choice(each.split("|")) for each in state["may"]])

    def move(state, action, random):
        return state_of(action == "save"), 5.0 * (action == "cash") + (action == "spend")

    data = table(lambda random, count: state_of(random.random(count) < 0.5), act, move)
    policy = ding_ext.load_policy(train("svg", data, 300, **SMALL))
    assert policy.predict(pd.DataFrame(state_of(np.array([False, True])))).tolist() == ["save", "cash"]


@pytest.mark.slow
def test_it_keeps_a_feature_within_its_logged_range():
    """The throttle earns, and heats the engine. No logged step shows what happens to a hot one."""

    def move(state, throttle, random):
        return dict(heat=0.8 * state["heat"] + throttle), throttle

    first = lambda random, count: dict(heat=random.uniform(-1, 1, count))  # noqa: E731
    data = table(first, lambda state, random: random.uniform(-1, 1, len(state["heat"])), move)

    def settled_heat(**settings):
        policy, heat = ding_ext.load_policy(train("svg", data, 500, **{**SMALL, "horizon": 8}, **settings)), np.zeros(1)
        for _ in range(30):
            heat = 0.8 * heat + policy.predict(pd.DataFrame({"heat": heat})).reshape(-1)
        return heat[0]

    hottest = float(data[:]["next_obs"].max())
    assert hottest / 2 < settled_heat() < 1.03 * hottest < settled_heat(range_weight=0, pessimism=0, clone_weight=0)


def ensemble_of(folder):
    return saved(folder)["ding_ext"]["progress"]["learners"][0]["middleware"]["trainer.0"]["ensembles"]


def test_the_ensemble_follows_from_the_seed_and_the_training_rows_alone():
    columns = samples.steps()
    held_out = OfflineDataset.from_arrays(**columns).split(0.25)[1][:]["row"]
    changed = {**columns, "reward": columns["reward"].copy()}
    changed["reward"][held_out] = 9
    for name, seed, each in (("first", 0, columns), ("changed", 0, changed), ("reseeded", 1, columns)):
        data = OfflineDataset.from_arrays(**each)
        pipelines.train("svg", 1, {**pipelines.UNSCALED, "exp_name": name}, data=data, seed=seed, save=True)
    assert_same_bits(ensemble_of("first"), ensemble_of("changed"))
    with pytest.raises(AssertionError):
        assert_same_bits(ensemble_of("first"), ensemble_of("reseeded"))


def test_the_fit_of_the_ensemble_shows_its_progress(capsys, monkeypatch):
    monkeypatch.setattr("ding_ext.cli.progress._SECONDS_BETWEEN_LINES", 0)
    ding_ext.fit(samples.dataset(), "svg", steps=1, ensemble_updates=4, held_out=0)
    assert re.findall(r"Learning models of the log: (\d+)%", capsys.readouterr().out) == ["25", "50", "75", "100"]


def test_a_resumed_run_fits_no_ensemble_and_is_replayed(monkeypatch):
    settings = {"offline.checkpoint_every": 1, "offline.resume": True}
    with pytest.warns(UserWarning, match="afresh"), pytest.raises(ZeroDivisionError):
        pipelines.train("svg", 6, settings, save=True, evaluate=False, then=crash_at(2))
    backward, passes = torch.autograd.backward, []
    monkeypatch.setattr(torch.autograd, "backward", lambda *a, **k: passes.append(1) or backward(*a, **k))
    monkeypatch.delattr(Dynamics, "fit")
    assert pipelines.train("svg", 6, settings, save=True, evaluate=False)[1].train_iter == 6
    assert len(passes) <= 4  # with no replay, each of five updates would make two


def test_the_actor_is_the_clone_until_its_phase_begins_and_is_kept_by_a_run_that_starts_from_it():
    def actor_and_clone(steps, **settings):
        policy, _ = pipelines.train("svg", steps, {"policy.learn.cloning_updates": 3, **settings}, save=True)
        found = weights(policy)
        return found["actor.linear.weight"], found["clone.linear.weight"]

    cloned, clone = actor_and_clone(3, exp_name="cloned")
    improved, later_clone = actor_and_clone(4, exp_name="improved")
    assert cloned.equal(clone) and later_clone.equal(clone) and not improved.equal(clone)
    kept, new_clone = actor_and_clone(2, exp_name="again", **{"offline.init_from": "improved"})
    assert kept.equal(improved) and not new_clone.equal(clone)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"policy.nstep": 2}, {}, "models single steps"),
        ({"offline.action_chunk": 2}, {}, "models single steps"),
        ({}, {"obs_size": 513}, "up to 512 values, and these have 513"),
    ],
)
def test_what_cannot_be_modelled_is_refused(settings, options, message):
    with pytest.raises(OfflineError, match=message):
        pipelines.train("svg", 1, settings, data=samples.dataset(**options))


def test_it_is_refused_on_a_stream_and_under_another_trainer():
    cfg, policy, training, _ = pipelines.set_up("svg")
    with pytest.raises(OfflineError, match="cannot learn from a stream"):
        pipelines.run(1, lambda: [ding_ext.OfflineStreamFetcher(cfg, [training[:16]]), OfflineTrainer(cfg, policy)])
    with pytest.raises(OfflineError, match="while OfflineTrainer trains it"):
        pipelines.run(
            2,
            lambda: [
                OfflineMemoryDataFetcher(cfg, training),
                lambda ctx: policy.learn_mode.forward(ctx.train_data) and None,
            ],
        )


@pytest.mark.parametrize("discrete", [False, True])
def test_it_trains_on_a_bandit_log_and_on_stacked_frames(discrete):
    columns = samples.steps([1] * 60, discrete=discrete)
    bandit = OfflineDataset.from_arrays(**{**columns, "terminated": np.ones(60, bool), "truncated": np.zeros(60, bool)})
    name = "discrete_svg" if discrete else "svg"
    for settings, data in (({}, bandit), ({"offline.frame_stack": 2}, None)):
        output = pipelines.train(name, 2, {**settings, "offline.accelerate": False}, data=data)[1].train_output
        assert np.isfinite(list(output.values())).all() and output["disagreement"] > 0
