"""The one order of checkpoints and runs."""

from pathlib import Path

import pytest

from ding_ext.estimates.objective import Objective
from ding_ext.estimates.results import Estimate, Improvement
from ding_ext.run.assessment import Assessment
from ding_ext.run.choice import choose
from ding_ext.sweep.candidates import ranked


def candidate(update, low=None, value=None, doubted=False, cost=False, played=None, **metrics):
    """Its estimate is given as a reward."""
    estimate = Estimate(value, low, value and value + 1, ["in doubt"] * (doubted or value is None))
    result = Improvement(**vars(estimate), objective=Objective(1, 1), episodes=1, logged=0, policy=estimate)
    result = result.as_cost() if cost else result
    in_training = {} if played is None else {"episode_return": played}
    return Assessment(Path("run"), [str(update)], in_training, update, metrics, {}, Estimate(), result, cost, "", 1)


@pytest.mark.parametrize("cost", [False, True])
def test_checkpoints_and_runs_rank_alike(cost):
    in_order = [
        candidate(3, low=1, value=6, cost=cost, action_error=9),
        candidate(6, low=2.5, value=4, cost=cost, action_error=8),
        candidate(1, low=20, value=30, doubted=True, cost=cost, action_error=7),
        candidate(5, low=10, value=90, doubted=True, cost=cost, action_error=6),
        candidate(2, cost=cost, action_error=1),
        candidate(4, cost=cost, action_error=2),
    ]
    for first, metric in ((0, "estimate"), (2, "estimate_low"), (4, "action_error")):
        expected = in_order[first:]
        mixed = sorted(expected, key=lambda each: each.train_iter)
        choice = choose(mixed, None)
        assert choice.ranked == expected == ranked(mixed, [[]] * len(mixed)) and choice.metric == metric
    assert [each.train_iter for each in choose(in_order, "action_error").ranked] == [2, 4, 5, 1, 6, 3]


def test_a_played_return_outranks_an_estimate():
    estimated, played = candidate(1, low=8, value=9, played=0), candidate(2, low=0, value=1, played=5)
    assert choose([estimated, played], None).ranked[0] is played is ranked([estimated, played], [[], []])[0]
    assert ranked([estimated, played], [[30] * 9, [3] * 9])[0] is estimated
    with_no_environment = candidate(3, low=8, value=9)
    assert ranked([played, with_no_environment], [[], []])[0] is with_no_environment


def test_of_equal_checkpoints_the_latest_is_chosen():
    assert choose([candidate(1, action_match=1), candidate(2, action_match=1)], None).ranked[0].train_iter == 2
