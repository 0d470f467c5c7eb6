"""Verdicts on logs of one-step decisions, against their known truth or plain statistics."""

import numpy as np
import pandas as pd
import pytest
from bandits import DRIFTS, HILLSTROM, always, features, flips, hillstrom_split, log_of
from scipy.optimize import linprog
from scipy.special import expit
from scipy.stats import beta, norm

from ding_ext import OfflineDataset, estimate_return, fit, load_dataset
from ding_ext.estimates.results import Estimate
from ding_ext.estimates.sensitivity import hidden_bias


@pytest.fixture
def random():
    return np.random.default_rng(0)


def holds(estimate, truth):
    return estimate.trusted and estimate.low < truth < estimate.high


def half_width(estimate):
    return (estimate.high - estimate.low) / 2


def arrays(obs, action, reward):
    return OfflineDataset.from_arrays(obs=obs, action=action, reward=reward, terminated=np.ones(len(obs), bool))


def ab_test(random, rows=1000):
    """b is better by 0.3 where x > 0, and worse by 0.1 elsewhere. So it gains 0.1 in all, and choosing by x 0.15."""
    table = features(random, rows).assign(action=random.choice(["a", "b"], rows))
    return table.assign(reward=flips(random, 0.3 + (table.action == "b") * np.where(table.x > 0, 0.3, -0.1)))


def by_x(rows):
    return np.where(rows.x > 0, "b", "a")


def test_features_of_noise_give_the_arms_plain_mean_and_interval(random):
    action = random.integers(2, size=3000)
    reward = flips(random, np.where(action, 0.05, 0.17))
    found = estimate_return(always(1), arrays(random.normal(size=(3000, 60)), action, reward))
    own = reward[action == 1]
    assert found.value == pytest.approx(own.mean(), abs=5e-4) and holds(found, 0.05)
    assert half_width(found) == pytest.approx(1.96 * own.std() / np.sqrt(len(own)), rel=0.03)
    assert found.improvement.verdict == "worse" and found.improvement.best_constant.name == "0"


def test_thinned_rows_count_by_their_weights(random):
    """Rows with no click are kept at 2% under a, and at 10% under b, so that b looks worse."""
    table = features(random, 60_000).assign(action=random.choice(["a", "b"], 60_000))
    table["reward"] = flips(random, np.where(table.action == "b", 0.025, 0.015))
    kept = np.where(table.reward == 1, 1, np.where(table.action == "b", 0.1, 0.02))
    table = table.assign(count=1 / kept)[flips(random, kept) == 1]
    found = estimate_return(always("b"), log_of(table, weight="count"))
    assert table.reward[table.action == "b"].mean() < table.reward.mean()
    assert holds(found, 0.025) and holds(found.improvement, 0.005) and found.improvement.verdict == "better"


@pytest.mark.parametrize("logged", [False, True])
def test_departures_from_a_logger_that_never_explores_get_no_credit(random, logged):
    table = features(random, 1500)
    table = table.assign(action=by_x(table), reward=table.x + random.normal(size=1500))
    log = log_of(table.assign(propensity=1.0) if logged else table)
    found = estimate_return(always("b"), log).improvement
    assert found.verdict == "unclear" and found.low < 0 < found.high and abs(found.value) < 0.02
    assert found.share_outside == pytest.approx(np.mean(table.x < 0), abs=0.02)
    assert f"In {found.share_outside:.0%} of rows" in found.advice[0] and "at random" in found.advice[0]
    same = estimate_return(by_x, log)
    assert holds(same, 0) and same.improvement.verdict == "unclear"


def test_a_gain_that_no_unexplored_rows_could_undo_stands(random):
    table = features(random, 2000)
    table["action"] = np.where((table.x < -1.6) | (random.random(2000) < 0.5), "a", "b")
    table["reward"] = flips(random, np.where(table.action == "b", 0.8, 0.2))
    found = estimate_return(always("b"), log_of(table)).improvement
    assert found.verdict == "better" and found.share_outside == pytest.approx(norm.cdf(-1.6), abs=0.015)


@pytest.mark.parametrize("drift", DRIFTS)
def test_an_arm_gets_no_credit_for_the_times_at_which_it_was_used(drift):
    table, truth = DRIFTS[drift]()
    found = estimate_return(always("new"), log_of(table, step="date")).improvement
    assert holds(found, truth) and found.sign == "worse"
    assert (found.best_constant.name, found.hidden_bias.feature) == ("old", "time")


@pytest.mark.parametrize(("stores", "rows"), [(8, 200), (100, 2000)])
def test_a_confounder_that_is_an_integer_id_is_allowed_for(random, stores, rows):
    """Busy stores earn 2 more, and mostly take b, which costs 0.2. x is the store's id."""
    table = features(random, rows).assign(x=random.integers(stores, size=rows))
    busy = random.permutation(stores)[table.x] % 2
    b = flips(random, 0.15 + 0.7 * busy)
    table = table.assign(action=np.where(b, "b", "a"), reward=2 * busy - 0.2 * b + random.normal(0, 0.3, rows))
    found = estimate_return(always("b"), log_of(table)).improvement
    assert holds(found, -0.2 * (1 - b.mean())) and found.high < (table.reward[b == 1].mean() - table.reward.mean()) / 2
    assert found.hidden_bias.feature == "x" and found.hidden_bias.feature_odds > 2


def test_a_hidden_cause_is_bounded_by_the_odds_that_it_really_has(random):
    """A technician services the machines that sound bad, which yield more, being overdriven. Service costs 0.1."""
    table, sounds_bad = features(random, 4000), flips(random, np.full(4000, 0.5))
    serviced = flips(random, expit(np.log(2) * (2 * sounds_bad - 1) + table.x))
    table = table.assign(action=np.where(serviced, "service", "leave"), reward=sounds_bad - 0.1 * serviced)
    found = estimate_return(always("service"), log_of(table)).improvement
    assert found.low > 0 and 1.1 < found.hidden_bias.overturns < 2
    assert found.hidden_bias.feature == "x" and found.hidden_bias.feature_odds == pytest.approx(np.e, rel=0.2)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_overturning_odds_are_those_of_a_linear_program(random, sign):
    residuals, weights = random.exponential(size=200), random.dirichlet(np.ones(200))
    worst = linprog(sign * weights * residuals, A_eq=[weights], b_eq=[1], bounds=(1 / 2.5, 2.5)).fun
    bias = 0.4 * (sign * weights @ residuals - worst)
    gain = Estimate(sign * (bias + 1), *sorted([sign * bias, sign * (bias + 2)]))
    assert hidden_bias(gain, residuals, 0.4, weights) == pytest.approx(2.5)
    assert hidden_bias(gain, residuals, 1e-3, weights) is None
    assert hidden_bias(Estimate(0, -1, 1), residuals, 0.4) is None


def test_an_arm_with_no_click_yet_is_not_worse(random):
    table = features(random, 2000).assign(action=np.arange(2000) % 10, propensity=0.1)
    table["reward"] = 1.0 * np.isin(np.arange(2000), 10 * np.arange(12) + 1 + np.arange(12) % 9)
    found = estimate_return(always(0), log_of(table))
    assert found.improvement.verdict == "unclear" and found.improvement.hidden_bias is None
    assert found.high == pytest.approx(beta.ppf(0.975, 0.5, 200.5), rel=0.1)


def test_propensities_that_the_log_contradicts_are_named(random):
    found = estimate_return(by_x, log_of(ab_test(random).assign(propensity=0.2)))
    assert not found.trusted and "contradicts its propensities" in found.improvement.advice[0]


def test_baselines_and_probabilities_are_paired(random):
    log = log_of(ab_test(random, 4000))
    found = estimate_return(by_x, log, against="b").improvement
    assert holds(found, 0.05) and found.verdict == "better" and found.baseline == pytest.approx(0.4, abs=0.03)
    assert found.best_constant.name == "b" and found.best_constant.improvement.low == pytest.approx(found.low)
    mixed = estimate_return(lambda rows: pd.DataFrame({"b": 0.6 + 0 * rows.x, "a": 0.4}), log).improvement
    assert holds(mixed, 0.01) and mixed.sign == "better"
    same = estimate_return(by_x, log, against=by_x).improvement
    assert (same.low, same.high, same.verdict) == (0, 0, "unclear")


def test_the_best_of_many_equal_arms_is_not_flattered(random):
    action, reward = random.integers(100, size=5000), random.normal(size=5000)
    found = estimate_return(lambda obs: (obs[:, 0] > 0) * 1, arrays(random.normal(size=(5000, 2)), action, reward))
    assert pd.Series(reward).groupby(action).mean().max() > 0.3 > 0.2 > found.improvement.best_constant.value
    assert holds(found, 0) and holds(found.improvement.best_constant.improvement, 0)


def test_masks_text_and_gaps(random):
    """c is best, but allowed only in town, where all rewards are lower. The next best is b."""
    town = flips(random, np.full(2000, 0.5)) == 1
    action = np.where(town, random.integers(3, size=2000), random.integers(2, size=2000))
    table = pd.DataFrame({"p": np.where(town, "town", "farm"), "x": np.where(town, np.nan, random.normal(size=2000))})
    table["action"], table["allowed"] = np.array(["a", "b", "c"])[action], np.where(town, "a|b|c", "a|b")
    table["reward"] = action - 3.0 * town + random.normal(size=2000)
    found = estimate_return(always("a"), log_of(table, action_mask="allowed"))
    constant = found.improvement.best_constant
    assert holds(found, -1.5) and constant.name == "c" and holds(constant.improvement, -1.5)


def test_units_change_nothing_and_the_order_little(random):
    table = ab_test(random)
    changed = table.assign(x=table.x * 1e4, z=table.z / 1e3 + 5, reward=table.reward * 1e3 + 7)
    first, again, scaled, turned = (
        estimate_return(by_x, log_of(each)).improvement for each in (table, table, changed, table[::-1])
    )
    assert first == again and holds(first, 0.1)
    assert (scaled.low, scaled.high) == pytest.approx((1e3 * first.low, 1e3 * first.high), rel=0.01)
    assert (turned.low, turned.high) == pytest.approx((first.low, first.high), abs=half_width(first) / 5)


@pytest.mark.parametrize("logged", [False, True])
def test_continuous_actions(random, logged):
    """The best dose is 50 + 10 x. The logger goes half as far, with noise."""
    table, noise = features(random, 2000), random.normal(size=2000)
    table["action"] = 50 + 5 * table.x + 10 * noise
    table["reward"] = random.normal(size=2000) / 2 - (table.action / 10 - 5 - table.x) ** 2
    log = log_of(table.assign(propensity=norm.pdf(noise) / 10) if logged else table)
    found = estimate_return(lambda rows: 50 + 10 * rows.x, log)
    assert holds(found, 0) and half_width(found) < 0.2 and found.improvement.verdict == "better"
    constant = found.improvement.best_constant
    assert float(constant.name) == pytest.approx(50, abs=4) and constant.value == pytest.approx(-1, abs=0.25)
    beyond = estimate_return(lambda rows: 120 + 0 * rows.x, log).improvement
    assert beyond.verdict == "unclear" and beyond.share_outside == pytest.approx(1)


def test_a_few_prices_speak_only_for_themselves_but_rounded_ones_for_those_between(random):
    def log_with(prices):
        table = features(random, 1000).assign(action=random.choice(prices, 1000))
        return log_of(table.assign(reward=random.normal(1 - (table.action / 10 - 2) ** 2, 0.1)))

    few = log_with([9.99, 19.99, 29.99])
    assert holds(estimate_return(always(19.99), few), 1)
    for price in 21.0, 31.0:
        found = estimate_return(always(price), few).improvement
        assert found.verdict == "unclear" and found.share_outside == pytest.approx(1)
    found = estimate_return(always(21.4), log_with(np.arange(10.0, 31)))
    assert holds(found, 1 - 0.14**2) and found.improvement.verdict == "better"


def test_a_slight_shift_from_a_dose_that_the_features_fix_is_unclear(random):
    table = features(random, 1000)
    table = table.assign(action=table.x + table.z**2, reward=table.x + table.z**2 + random.normal(size=1000) / 10)
    log = log_of(table)
    for shift in (0.002, 0.05, 0.5):
        found = estimate_return(lambda rows, shift=shift: rows.x + rows.z**2 + shift, log)
        assert found.improvement.verdict == "unclear"


@pytest.mark.parametrize("rows", [1, 2, 7, 45])
@pytest.mark.parametrize("discrete", [True, False])
def test_a_few_rows_of_noise_are_unclear(random, rows, discrete):
    action = np.arange(rows) % 2 if discrete else random.normal(size=(rows, 2)) * [1, 0]
    log = arrays(random.normal(size=(rows, 2)), action, random.normal(size=rows))
    found = estimate_return(lambda obs: 0 * action[np.zeros(len(obs), int)], log).improvement
    assert found.verdict == "unclear" and found.advice and np.isfinite([found.low, found.high]).all()


@pytest.mark.slow
def test_with_no_effect_a_small_experiment_is_seldom_decided():
    found = []
    for random in map(np.random.default_rng, range(200)):
        log = arrays(random.normal(size=(200, 3)), random.integers(2, size=200), flips(random, np.full(200, 0.2)))
        found.append(estimate_return(lambda obs: (obs[:, 0] > 0) * 1, log))
    signs = [each.improvement.sign for each in found]
    assert signs.count("better") <= 10 and signs.count("worse") <= 10
    assert sum(holds(each, 0.2) for each in found) >= 184


@pytest.mark.slow
def test_hillstrom_against_plain_inverse_propensity_sums(public_data):
    training, fresh = hillstrom_split(public_data, 0)
    policy = fit(training, "discrete_linear", columns=HILLSTROM, bandit=True, shrinkage=0)
    found = estimate_return(policy, load_dataset(fresh, columns=HILLSTROM, bandit=True))
    own, mens = (3 * fresh.visit * (fresh.segment == each) for each in (policy.predict(fresh), "Mens E-Mail"))
    constant = found.improvement.best_constant
    assert constant.name == "Mens E-Mail" and found.improvement.verdict == "better"
    for estimate, sums in (found, own), (found.improvement, own - fresh.visit), (constant.improvement, own - mens):
        assert holds(estimate, sums.mean()) and half_width(estimate) <= 1.96 * sums.sem()
