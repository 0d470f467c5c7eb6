"""The ensemble and `svg` with mixed actions, history and limits. Each plant's truth is known."""

import numpy as np
import pandas as pd
import pipelines
import pytest
import torch
from pipelines import assert_same_bits, crash_at, weights
from scipy.stats import norm

import ding_ext
from ding_ext import OfflineMemoryDataFetcher, OfflineTrainer
from ding_ext.algorithms.svg import SVG
from ding_ext.models.multipliers import Multipliers

pytestmark = pytest.mark.filterwarnings("ignore:.*reaches no transition")
SMALL = dict(hidden_sizes=[32, 32], cloning_updates=100, rollouts=32, horizon=8, ensemble_updates=300)
NOISE, HOTTEST = 0.3, 2.0


def heaters(control, count=150, steps=30):
    """Heat arrives a step late, and the eco mode gives half of it for a tenth of the cost. Boost is not always allowed.

    Under a constant heat h, the temperature settles at a mean of 2h and a standard deviation of NOISE / sqrt(0.75).
    """
    random, log = np.random.default_rng(0), []
    temperature, sent = random.normal(0, 0.3, count), np.zeros(count)
    for step in range(steps):
        may = random.choice(["boost|eco", "eco"], count, p=[0.8, 0.2])
        rows = pd.DataFrame(dict(episode=np.arange(count), step=step, temperature=temperature, may=may))
        chosen = control(rows, pd.concat(log[-2:]) if log else rows[:0], random)
        boost, power = (chosen["mode"] == "boost").to_numpy(), chosen["power"].to_numpy()
        temperature = 0.5 * temperature + sent + random.normal(0, NOISE, count)
        sent = power * np.where(boost, 1, 0.5)
        outcomes = dict(
            reward=temperature - 0.1 * boost, too_hot=1 * (temperature > HOTTEST), boosted=1 * boost, fire=0
        )
        log.append(
            rows.assign(mode=chosen["mode"], power=power, **outcomes, terminated=False, truncated=step == steps - 1)
        )
    return pd.concat(log, ignore_index=True)


def at_random(rows, earlier, random):
    boost = (rows.may != "eco") & (random.random(len(rows)) < 0.5)
    return pd.DataFrame({"mode": np.where(boost, "boost", "eco"), "power": random.uniform(-0.5, 1.8, len(rows))})


def dataset(**limits):
    roles = {"obs": "temperature", "action": ["mode", "power"], "action_mask": "may"}
    return ding_ext.load_dataset(heaters(at_random), columns=roles, limits=limits)


def train(data, steps, **settings):
    cfg, policy = ding_ext.make_policy("svg", data, **{**SMALL, "history": 2, **settings})
    pipelines.run(steps, lambda: [OfflineMemoryDataFetcher(cfg, data), OfflineTrainer(cfg, policy)])
    return policy


def played(policy):
    agent = ding_ext.load_policy(policy)
    return heaters(lambda rows, earlier, _: agent.predict(rows, history=earlier), count=1000)


@pytest.fixture(scope="module")
def fitted():
    """The ensemble, a batch of the whole log, and a policy's action for a mode and a power."""
    data, seen = dataset(too_hot=0.01, boosted=0.3), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SVG, "update", lambda self, batch: seen.append((self.ensemble, batch)) or {})
        train(data, 1, batch_size=len(data), accelerate=False, ensemble_updates=150)
    low, high = heaters(at_random).power.agg(["min", "max"])
    return *seen[0], lambda boost, power: torch.tensor([boost, 1 - boost, 2 * (power - low) / (high - low) - 1]).float()


def test_a_rollout_starts_from_a_batchs_history_and_moves_it_on(fitted):
    ensemble, batch, action_of = fitted
    rollout = ensemble.rollout(lambda obs, mask: action_of(0, 1.0).expand(len(obs), -1), 40, 1)
    assert torch.cdist(rollout.obs[0].double(), batch["obs"].double()).amin(1).max() < 1e-4
    before, after = rollout.obs
    assert after[:, 1:].equal(torch.cat([before[:, :1], rollout.action[0], torch.ones(40, 1), before[:, 1:6]], 1))


@pytest.mark.parametrize(("boost", "share"), [(1, 1.0), (0, 0.5)])
def test_the_gradient_of_a_number_passes_the_dead_time_and_depends_on_the_label(fitted, boost, share):
    ensemble, _, action_of = fitted
    first = action_of(boost, 0.6).repeat(200, 1).requires_grad_()
    actions = iter([first, first.detach()])
    temperatures = ensemble.rollout(lambda obs, mask: next(actions), 200, 2).obs[1:, :, 0]
    unit = heaters(at_random).temperature.std() * float(action_of(1, 1.0)[2] - action_of(1, 0.0)[2])
    slopes = [torch.autograd.grad(each.sum(), first, retain_graph=True)[0][:, 2].mean() * unit for each in temperatures]
    np.testing.assert_allclose(slopes, [0, share], atol=0.1)


def test_a_rare_flag_is_raised_as_often_as_in_the_plant_under_a_new_policy(fitted):
    """The logging policy never holds its power, and rollouts of five steps would show its habits."""
    ensemble, _, action_of = fitted
    torch.manual_seed(0)
    found = [
        ensemble.control_limits(lambda obs, mask: action_of(1, 0.65).expand(len(obs), -1), 5, 3.0) for _ in range(36)
    ]
    boosted, too_hot = torch.stack(found).mean(0).tolist()  # in the order of their names
    truth = norm.sf(HOTTEST, 1.3 * (1 - 0.5 ** np.arange(30)), NOISE / 0.75**0.5).mean()
    assert truth / 2 < too_hot < 2 * truth and boosted > 0.98


def settled(most, disagreement=0.0):
    """The mean that a multiplier brings about, where a flag is raised less often as its price rises; and that price."""
    multipliers = Multipliers((torch.arange(100.0)[:, None] < 5).float(), torch.tensor([most]))
    for _ in range(600):
        mean = 0.001 + 0.2 / (1 + multipliers.prices)
        multipliers.update(mean * (1 + disagreement * torch.tensor([[1.0], [-1], [1], [-1]])), 3.0)
    return float(mean), float(multipliers.prices)


def test_a_multiplier_finds_the_least_price_that_keeps_its_limit_with_a_margin():
    assert settled(0.1, 0.1)[0] < settled(0.1)[0] < 0.1 < 1.15 * settled(0.1)[0]
    assert 0.005 < settled(0.01)[0] < 0.01
    assert settled(0.5)[1] < 0.01
    assert settled(0.0)[0] < 0.002 and np.isfinite(settled(0.0)[1])


def test_resuming_with_a_limit_is_exact():
    def run(name, **options):
        settings = {"exp_name": name, "offline.checkpoint_every": 1, "offline.history": 2, **options.pop("more", {})}
        return pipelines.train("svg", 12, settings, data=data, save=True, evaluate=False, **options)

    data = dataset(too_hot=0.01)
    whole, ctx = run("whole")
    with pytest.raises(ZeroDivisionError):
        run("broken", then=crash_at(6))
    resumed, later = run("broken", more={"offline.resume": True})
    assert_same_bits(weights(resumed), weights(whole))
    assert later.train_output == ctx.train_output and "price_0" in ctx.train_output


@pytest.mark.slow
def test_it_earns_nearly_the_most_that_keeps_a_limit():
    """At best it holds the temperature that it expects in two steps 2.05 standard deviations below the threshold."""
    found = played(train(dataset(too_hot=0.02), 900))
    best = HOTTEST - norm.isf(0.02) * NOISE * 1.25**0.5
    assert found.too_hot.mean() <= 0.02 and found.reward[found.step > 2].mean() > best - 0.3
    assert set(found["mode"][found.may == "eco"]) == {"eco"}


@pytest.mark.slow
@pytest.mark.parametrize("steps", [800, 900])  # a price that swings would pass at some
def test_it_keeps_a_budget_on_a_label_beside_a_limit_that_does_not_bind(steps):
    found = played(train(dataset(boosted=0.3, too_hot=0.9), steps))
    assert 0.2 < found.boosted.mean() <= 0.31 and found.too_hot.mean() > 0.1


@pytest.mark.slow
def test_a_limit_on_a_column_of_zeros_keeps_it_within_the_log():
    found, logged = played(train(dataset(fire=0), 600)), heaters(at_random).temperature
    assert (found.temperature > logged.max()).mean() < 0.001 and found.temperature.mean() > logged.mean() + 0.5
