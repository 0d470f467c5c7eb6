"""The learned models of a log, against the rules that wrote it."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import norm

from ding_ext import OfflineDataset
from ding_ext.data.dataset.scaling import fit_processor
from ding_ext.models.behaviour import BehaviourPolicy, Labels, Numbers
from ding_ext.models.dynamics import MEMBERS, Dynamics, Prediction
from ding_ext.models.encoded import EncodedLog
from ding_ext.models.fitting import fit_once, fit_rows
from ding_ext.models.outliers import LoggedRange, outlier_bounds
from ding_ext.models.rewards import RewardHead
from ding_ext.models.states import StateCoding
from ding_ext.models.world import LearnedWorld
from ding_ext.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:.*next_obs is not the following")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def encoded(labels, length, terminal=False, **columns):
    ends = np.arange(len(columns["reward"])) % length == length - 1
    log = OfflineDataset.from_arrays(**columns, terminated=ends & terminal, truncated=ends & (not terminal))
    return EncodedLog(log, fit_processor(log, Settings()), labels)


def world_of(log, steps, rollouts=400):
    dynamics = Dynamics(log.history(0), log.rewards, log.coding.irregular, log.steps, 32)
    dynamics.fit(log.steps, log.weights, log.folds, 200, lambda: None)
    return LearnedWorld(log, dynamics, log.steps.state[log.starts[:rollouts]], np.ones(steps), steps)


def test_a_set_point_stays_exactly_as_it_is_until_it_jumps():
    random = np.random.default_rng(0)
    obs = random.normal(size=(4000, 1))
    following = np.where(random.random((4000, 1)) < 0.1, random.normal(size=(4000, 1)), obs)
    world = world_of(encoded(2, 10, obs=obs, next_obs=following, action=np.arange(4000) % 2, reward=obs[:, 0]), 1)
    start = world.reset().obs
    change = world.step(torch.ones(400, dtype=torch.int64))[0].obs - start
    assert (change == 0).float().mean() == pytest.approx(0.9, abs=0.06) and 1 < change[change != 0].std() < 2


def test_a_bound_at_which_values_pile_up_holds_and_a_tail_goes_on():
    values = torch.randn(5000, 1).clamp(min=0)
    seen = LoggedRange(values)
    bounded = seen.bounded(torch.tensor([[-1.0], [9.0]]))
    assert bounded[0] == 0 and bounded[1] > values.max() and seen.beyond(bounded)[:, 0].tolist() == [False, True]


def test_the_world_takes_and_gives_the_logs_units():
    """A level in thousands rises by an action in hundreds, and a clock in epoch seconds by an hour."""
    random = np.random.default_rng(0)
    action = random.uniform(100, 300, (2000, 1))
    obs = np.column_stack([random.uniform(4000, 9000, 2000), 1.7e9 + random.uniform(0, 3e7, 2000)])
    following = obs + np.column_stack([action, np.full(2000, 3600)])
    world = world_of(encoded(0, 5, obs=obs, next_obs=following, action=action, reward=action[:, 0] / 1e4), 2)
    start = world.reset().obs
    assert (start - torch.tensor(obs[::5])).abs().max() < 2
    after, reward, done = world.step(torch.full((400, 1), 250.0))
    assert (after.obs - start - torch.tensor([250, 3600])).abs().max() < 15 and after.mask is None
    assert reward.numpy() == pytest.approx(0.025, rel=0.05) and not done
    assert world.step(torch.full((400, 1), 150.0))[2]
    assert world.rollouts().returns == pytest.approx(0.04, rel=0.05)
    world.reset()
    assert torch.equal(world.step(torch.full((400, 1), 250.0))[0].obs, after.obs)


@pytest.mark.sampled
@pytest.mark.parametrize("reading", [1e6, -9999])
def test_wild_readings_do_not_blur_the_dynamics(reading):
    random = np.random.default_rng(0)
    obs, action = random.normal(size=(4000, 1)), random.integers(2, size=4000)
    following = obs / 2 + action[:, None]
    obs[random.integers(4000, size=8)] = following[random.integers(4000, size=8)] = reading
    world = world_of(encoded(2, 10, obs=obs, next_obs=following, action=action, reward=0 * action), 1)
    start = world.reset().obs
    errors = world.step(torch.ones(400, dtype=torch.int64))[0].obs - (start / 2 + 1)
    assert errors.abs().median() < 0.1  # the changes themselves have a std of 0.7


def test_outlying_rewards_count_without_hiding_the_ordinary_ones():
    """Action 2 is rare and costs 9,999. The others earn 1 if they match the observation's sign."""
    random = np.random.default_rng(0)
    obs, action = random.normal(size=(2, 4000, 1)), random.integers(2, size=4000)
    action[random.integers(4000, size=8)] = 2
    reward = np.where(action == 2, -9999, action == (obs[0, :, 0] > 0))
    world = world_of(encoded(3, 10, obs=obs[0], next_obs=obs[1], action=action, reward=reward), 1)

    def earned(rule):
        return float(world.step(rule(world.reset().obs[:, 0]).long())[1].mean())

    assert earned(lambda x: x > 0) - earned(lambda x: x < 0) == pytest.approx(1, abs=0.25)
    assert earned(lambda x: 0 * x + 2) < -5000


def test_a_rare_value_is_not_an_outlier_unless_it_dwarfs_the_others():
    rewards = np.zeros(3000)
    rewards[:10], rewards[10] = 1, 99_999
    low, high = outlier_bounds(rewards)
    assert low < 0 and 1 < high < 99_999


def test_a_payout_in_every_episode_sets_the_rewards_scale():
    rewards = torch.rand(20_000) / 100
    rewards[::200] = 100
    assert RewardHead(rewards, episodes=100).std.tolist() == pytest.approx([float(rewards.std())], rel=1e-3)


def test_states_keep_gaps_outliers_and_few_values():
    values = np.column_stack([np.random.default_rng(0).normal(size=(1000, 2)), np.arange(1000) % 3])
    values[[0, 5, 6], 0], values[7, 0], values[8, 0] = np.nan, 1e6, -9999
    coding = StateCoding(values, categorical=[])
    state = coding.encode(values, values, np.array([500, 500]))[0]
    np.testing.assert_allclose(coding.decode(state), values, atol=1e-6)
    assert state[:, 0].std() == pytest.approx(1, abs=0.02) and (state[5:9, 0] == state[4, 0]).all()


def test_the_behaviour_model_learns_probabilities_and_keeps_to_the_mask():
    state = torch.randn(5000, 1)
    chance = (2 * state[:, 0]).sigmoid()
    model = BehaviourPolicy(1, Labels(2), 16)
    fit_rows(model, [state, torch.bernoulli(chance).long()], 150, lambda: None)
    assert (model.log_prob(state, torch.ones(5000, dtype=torch.int64)).exp() - chance).abs().mean() < 0.03
    assert not model.sample(state, torch.tensor([True, False]).expand(5000, 2), torch.Generator()).any()


def test_the_behaviour_model_learns_densities_in_the_logs_units():
    state = torch.rand(5000, 1) * 2 - 1
    action = 1000 + 100 * state + 20 * torch.randn(5000, 1)
    model = BehaviourPolicy(1, Numbers(action), 16)
    model.fit(state, action, None, 150, lambda: None)
    truth = norm.logpdf(action[:, 0], 1000 + 100 * state[:, 0], 20)
    assert np.abs(model.log_prob(state, action).numpy() - truth).mean() < 0.1
    assert (model.sample(state, None, torch.Generator()) - 1000 - 100 * state).std() == pytest.approx(20, rel=0.1)


def test_the_behaviour_model_learns_among_thousands_of_actions():
    state = torch.randn(200, 1)
    action = 2999 * (state[:, 0] > 0)
    model = BehaviourPolicy(1, Labels(3000), 16)
    fit_rows(model, [state, action], 100, lambda: None)
    assert model.log_prob(state, action).exp().mean() > 0.8


def test_a_cache_is_used_only_if_it_is_whole_and_has_the_key():
    def weight(key, fitted):
        return fit_once(lambda: {"weight": torch.tensor(fitted)}, Path(".models.npz"), key)["weight"].item()

    np.savez(".models.npz", first_0=np.zeros((1, 1)), first_1=np.zeros(1))  # as earlier versions named them
    assert [weight("first", 1), weight("first", 2), weight("second", 3)] == [1, 1, 3]
    Path(".models.npz").write_bytes(Path(".models.npz").read_bytes()[:100])
    assert [weight("second", 4), weight("second", 5)] == [4, 4]


def test_out_of_distribution_steps_earn_the_logs_worst_reward_until_the_members_agree_again():
    """The dynamics are replaced by ones that pay 1 a step, and whose members are far apart on the third step alone."""

    class Scripted:
        steps, history = 0, SimpleNamespace(size=0)

        def sample(self, state, action, noise, compare):
            self.steps += 1
            ones = torch.ones(MEMBERS)
            return Prediction(
                state, ones, 0 * ones, ones * 1e4 * (self.steps == 3), torch.zeros(MEMBERS, 1, dtype=torch.bool)
            )

    def played(terminal):
        obs = np.random.default_rng(0).normal(size=(51, 1))
        log = encoded(2, 10, terminal, obs=obs[:-1], next_obs=obs[1:], action=np.arange(50) % 2, reward=[0.25] * 50)
        world = LearnedWorld(log, Scripted(), log.steps.state[:MEMBERS], np.ones(10), 10)
        world.reset()
        for _ in range(10):
            world.step(torch.zeros(MEMBERS))
        return world.rollouts()

    endless, ending, outside = played(False), played(True), (0.95 ** np.arange(8)).sum()
    assert endless.returns.tolist() == ending.returns.tolist() == [10] * MEMBERS
    assert endless.pessimistic == pytest.approx(10 - 0.75 * outside)
    assert endless.share_out_of_distribution == pytest.approx(outside / 10)
    assert ending.pessimistic == pytest.approx(2) and ending.share_out_of_distribution == pytest.approx(0.8)
