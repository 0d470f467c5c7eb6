"""Limits on logs of episodes, against a simulator."""

import numpy as np
import pandas as pd
import pytest

from ding_ext import estimate_return, fit, load_dataset
from ding_ext.errors import OfflineWarning, SettingError

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")


def boiler(policy, seed, episodes):
    """Burning earns, and heats it. `soot` is paid six steps after a burn, and no feature shows it coming."""
    random, rows = np.random.default_rng(seed), []
    heat, burns = random.normal(1, 0.3, episodes), [np.zeros(episodes)] * 6
    for step in range(20):
        burn = policy(heat) * 1
        after = 0.6 * heat + 0.8 * burn + random.normal(0, 0.15, episodes)
        outcomes = dict(reward=1.0 * burn, hot=after > 1.6, soot=burns[-6], leak=0)
        rows.append(pd.DataFrame(dict(episode=range(episodes), step=step, obs=heat, action=burn, **outcomes)))
        heat, burns = after, [*burns, burn]
    return pd.concat(rows)


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    return boiler(lambda heat: random.random(len(heat)) < 0.5, 1, 200)


def below(most):
    return lambda heat: 1 * (np.ravel(heat) < most)


@pytest.mark.slow
def test_each_limit_gets_an_interval_that_holds_the_truth_or_is_in_doubt(table):
    log = load_dataset(table, limits={"hot": 0.1, "leak": 0, "soot": 1})
    for most, status in ((1.1, "kept"), (1.6, "broken")):
        truth = boiler(below(most), 2, 5000)
        found = estimate_return(below(most), log, against=below(1.3))
        hot, leak, soot = found.limits
        assert hot.low <= truth["hot"].mean() <= hot.high and hot.status == status
        assert hot.logged == pytest.approx(log.limited[:, 0].mean())
        assert hot.baseline == pytest.approx(boiler(below(1.3), 2, 5000)["hot"].mean(), abs=0.04)
        assert leak.only_zeros and leak.status == "kept"
        assert not soot.trusted or soot.low <= truth["soot"].mean() <= soot.high
        assert all(0 <= each.low <= each.high <= 1 for each in found.improvement.among(10**12).limits if each.trusted)
    assert found.improvement.sign == "better" and found.improvement.verdict == "worse"


@pytest.mark.slow
def test_a_price_keeps_any_algorithm_cooler(table):
    def hot(**settings):
        small = dict(steps=400, hidden_sizes=[32], discount_factor=0.8, limits={"hot": 0.05})
        policy = fit(table, "discrete_iql", **small, **settings)
        played = boiler(lambda heat: policy.predict(pd.DataFrame({"obs": heat})), 2, 200)
        return played["hot"].mean(), played["reward"].mean()

    with pytest.warns(OfflineWarning, match="discrete_iql does not learn to keep the limit on hot"):
        assert hot()[0] > 0.5
    share, reward = hot(limit_price=3)
    assert share < 0.05 and reward > 0.4


def test_what_cannot_go_with_limits_is_refused(table):
    with pytest.raises(SettingError, match="Name one: --limit"):
        fit(table, "discrete_iql", steps=1, limit_price=1)
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 4))).add_prefix("obs_")
    rows = rows.assign(action=np.arange(40) % 2, reward=1.0, terminated=np.arange(40) % 5 == 4, tilt=0.5)
    with pytest.raises(SettingError, match="cannot go with online steps"):
        fit(rows, "discrete_iql", steps=1, limits={"tilt": 1}, env="CartPole-v1", online_steps=5)


@pytest.mark.slow
def test_a_flag_stays_sharp_where_the_dynamics_need_a_history():
    """Heat arrives five steps late. The policy holds the level just under the flag's threshold, unlike the logger."""

    def oven(policy, episodes, seed):
        random, level, sent, rows = np.random.default_rng(seed), np.zeros(episodes), [np.zeros(episodes)] * 5, []
        for step in range(150):
            sent.append(policy(level, random))
            after = 0.8 * level + 0.2 * sent[-6] + random.normal(0, 0.04, episodes)
            outcomes = dict(action=sent[-1], reward=after, hot=1 * (after > 1))
            rows.append(pd.DataFrame(dict(episode=range(episodes), step=step, obs=level, **outcomes)))
            level = after
        return pd.concat(rows)

    aims = np.linspace(-1, 1.1, 100)
    log = load_dataset(oven(lambda _, random: aims + random.normal(0, 0.5, 100), 100, 0), limits={"hot": 0.1})
    (hot,) = estimate_return(lambda level: np.full(len(level), 0.93), log, discount=1).limits
    truth = oven(lambda level, _: np.full(len(level), 0.93), 2000, 1)["hot"].mean()
    assert truth > 0.1 and hot.low < truth < hot.high and hot.value == pytest.approx(truth, abs=0.04)
