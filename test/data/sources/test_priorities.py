"""The prioritised sampler against the formulas of Schaul et al."""

import numpy as np
import pytest
from scipy import stats

from ding_ext import OfflineError, PrioritisedSampler


def primed(priorities, **options):
    sampler = PrioritisedSampler(**options)
    sampler.sample(len(priorities), 1, np.random.default_rng(0))
    sampler.update(np.arange(len(priorities)), priorities)
    return sampler


@pytest.mark.parametrize("size", [2, 17, 1000, 70_001])
@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_frequencies_and_weights(size, alpha):
    random = np.random.default_rng(size)
    priorities = random.exponential(size=size) * np.linspace(1, 5, size)
    sampler = primed(priorities, alpha=alpha, beta=0.4, epsilon=0.01)
    changed = random.choice(size, size // 2, replace=False)
    priorities[changed] = 10 * random.random(len(changed))
    sampler.update(changed, priorities[changed])
    chance = (priorities + 0.01) ** alpha
    chance /= chance.sum()
    index, weights = sampler.sample(size, 200_000, random)
    expected = (size * chance[index]) ** -0.4
    np.testing.assert_allclose(weights, expected / expected.max())
    for groups in (np.arange(size) % 256, np.arange(size) // 256, chance.argsort().argsort() * min(size, 50) // size):
        if groups.any():
            found = np.bincount(groups[index], minlength=groups.max() + 1)
            assert stats.chisquare(found, np.bincount(groups, chance) * len(index)).pvalue > 1e-4


def test_with_beta_one_the_weighted_mean_is_the_uniform_one():
    values = np.arange(1.0, 101)
    index, weights = primed(values, alpha=1, beta=1).sample(100, 100_000, np.random.default_rng(0))
    assert values[index].mean() == pytest.approx(67, abs=0.5)
    assert np.average(values[index], weights=weights) == pytest.approx(50.5, abs=1)


def test_beta_rises_in_a_line_to_one():
    sampler = primed(np.array([1.0, 4.0]), alpha=1, beta=0.2, beta_steps=4, epsilon=1e-12)
    found = [-np.log(sampler.sample(2, 99, np.random.default_rng(0))[1].min()) / np.log(4) for _ in range(5)]
    assert found == pytest.approx([0.4, 0.6, 0.8, 1, 1])


def test_rows_with_no_priority_yet_have_the_highest_of_the_first_update():
    sampler, random = PrioritisedSampler(alpha=1), np.random.default_rng(0)
    assert (sampler.sample(4, 9, random)[1] == 1).all()
    sampler.update([0, 1], [100, 300])
    found = np.bincount(sampler.sample(4, 50_000, random)[0]) / 50_000
    assert found == pytest.approx([0.1, 0.3, 0.3, 0.3], abs=0.01)


@pytest.mark.parametrize("number", [0.0, np.nextafter(1, 0)])
def test_the_extreme_random_numbers_give_rows_that_exist(number):
    class Extreme:
        def random(self, shape):
            return np.full(shape, number)

    priorities = np.random.default_rng(0).lognormal(0, 8, 70_001)
    index = primed(priorities, alpha=1).sample(70_001, 256, Extreme())[0]
    assert 0 <= index.min() <= index.max() < 70_001


def test_a_restored_sampler_draws_the_same():
    random = np.random.default_rng(0)
    sampler, restored = primed(random.random(70_001), beta_steps=50), PrioritisedSampler(beta_steps=50)
    for _ in range(20):
        sampler.update(sampler.sample(70_001, 256, random)[0], random.lognormal(0, 3, 256))
    restored.load_state_dict(sampler.state_dict())
    np.testing.assert_equal(*(each.sample(70_001, 999, np.random.default_rng(1)) for each in (sampler, restored)))


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: PrioritisedSampler(alpha=-1), "alpha must"),
        (lambda: PrioritisedSampler(beta="1"), "beta must"),
        (lambda: PrioritisedSampler(epsilon=0), "epsilon must"),
        (lambda: PrioritisedSampler(beta_steps=0), "beta_steps"),
        (lambda: PrioritisedSampler().update([0], [1]), "first batch"),
        (lambda: primed(np.ones(3)).update([3], [1]), "from 0 to 2"),
        (lambda: primed(np.ones(3)).update([0, 1], [1]), "one priority for each"),
        (lambda: primed(np.array([1, -1])), "one is -1"),
        (lambda: primed(np.array([1, np.nan])), "one is nan"),
        (lambda: primed(np.ones(3)).sample(4, 1, None), "for 3 rows, not 4"),
    ],
)
def test_mistakes_are_refused(act, message):
    with pytest.raises(OfflineError, match=message):
        act()
