"""A user's update gives what a plain loop with autograd gives, whether or not it asks to be replayed."""

import itertools
import random
import re
import sys
import warnings
from functools import partial

import numpy as np
import pipelines
import pytest
import torch
import torch.distributed as dist
from ding.model import ContinuousBC
from ding.policy import BehaviourCloningPolicy
from forks import in_forks
from pipelines import assert_same_bits, crash_at, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

import ding_ext
from ding_ext import Algorithm, OfflineMemoryDataFetcher, OfflineTrainer

GENERATOR = np.random.default_rng(0)
TORCH_GENERATOR = torch.Generator()
COUNTER = torch.zeros(())
SCALE = 1.0


class Networks(nn.Module):
    def __init__(self, obs_shape, action_shape):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(obs_shape, 8), nn.ReLU(), nn.Dropout(0.3))
        self.memory = nn.LSTM(8, 8, batch_first=True)
        self.gated = nn.GRU(8, 8, batch_first=True)
        self.last = nn.Linear(8, action_shape)


def count_calls(algorithm, hidden):
    algorithm.calls += 1
    return hidden * algorithm.calls


def set_rate(algorithm, hidden):
    algorithm.optimizer.param_groups[0]["lr"] *= 0.8
    return hidden


def step_scheduler(algorithm, hidden):
    algorithm.scheduler.step()
    return hidden


DIFFERS = "at update 2 a replay differs from autograd in the gradient of _model"
#: What an update does to its hidden layer, and why that cannot be replayed.
TWISTS = {
    "a module's generator": (lambda _, hidden: hidden * GENERATOR.random(), DIFFERS),
    "a global": (lambda _, hidden: hidden * SCALE, DIFFERS),
    "a class attribute": (lambda algorithm, hidden: hidden * algorithm.shared, DIFFERS),
    "an iterator": (lambda algorithm, hidden: hidden * next(algorithm.cycle), DIFFERS),
    "reads the rate": (lambda algorithm, hidden: hidden * algorithm.optimizer.param_groups[0]["lr"], DIFFERS),
    "sets the rate": (set_rate, "it sets lr"),
    "steps a scheduler": (step_scheduler, "it sets last_epoch"),
    "a list of tensors": (lambda _, x: x * torch.tensor([x.detach().max(), x.detach().mean()]).sum(), "differs|reads"),
    "fft": (lambda _, hidden: torch.fft.irfft(torch.fft.rfft(hidden).square()), "FFT"),
    "checkpoint": (lambda algorithm, x: checkpoint(algorithm.model.first[2], x, use_reentrant=False), DIFFERS),
    "item": (lambda _, hidden: hidden * hidden.mean().item(), "reads a tensor's values"),
    "tolist": (lambda _, hidden: hidden * hidden.mean().tolist(), "reads a tensor's values"),
    "mask": (lambda _, hidden: hidden * hidden[hidden > 0].mean(), "into a shape"),
    "count": (lambda algorithm, hidden: hidden * (1 + algorithm.updates), "reads self.updates"),
    "state": (count_calls, "it sets calls"),
    "python": (lambda _, hidden: hidden * (random.random() < 2), "draws from Python"),
    "numpy": (lambda _, hidden: hidden * (np.random.rand() < 2), "draws from numpy"),
    "a number from schedule": (lambda algorithm, hidden: hidden * algorithm.number, "number changes before every"),
    "own step": (lambda _, hidden: hidden, "use self.step"),
    "every": (lambda algorithm, hidden: hidden * (9 if algorithm.every(3) else 1 + algorithm.every(2)), None),
    "fresh": (lambda _, hidden: hidden * torch.tensor(1.0).add_(hidden.detach().mean()), None),
    "a tensor from schedule": (lambda algorithm, hidden: hidden * algorithm.rising, None),
    "a module's tensor": (lambda _, hidden: hidden * COUNTER.add_(1), None),
    "a module's torch generator": (lambda _, hidden: hidden * torch.rand(8, generator=TORCH_GENERATOR), None),
    "lstm": (lambda algorithm, hidden: algorithm.model.memory(hidden.view(4, 4, 8))[0].flatten(0, 1), None),
    "gru": (lambda algorithm, hidden: algorithm.model.gated(hidden.view(4, 4, 8))[0].flatten(0, 1), None),
    "a scheduler": (lambda _, hidden: hidden, None),
    "one cycle": (lambda _, hidden: hidden, None),
}


@ding_ext.register_algorithm("twisted")
class Twisted(Algorithm):
    networks = Networks
    replay = True
    batch_spec = Algorithm.BatchSpec(columns=("obs", "action"))
    settings = {"twist": Algorithm.Setting("item", "what the update does", kind=tuple(TWISTS))}
    shared = 1.0

    def set_up(self):
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.calls, self.rising, self.cycle = 0, torch.ones(()), itertools.cycle([1, 2, 3])
        if self.cfg.twist == "one cycle":  # it moves Adam's betas too
            self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=100)
        else:
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1 if "rate" in self.cfg.twist else 5, 0.7)

    def schedule(self):
        self.rising.fill_(1 + self.updates / 4)
        if self.cfg.twist in ("a scheduler", "one cycle", "reads the rate") and self.updates:
            self.scheduler.step()
        if self.cfg.twist == "a number from schedule":
            self.number = 1.1**self.updates

    def losses(self, batch):
        hidden = TWISTS[self.cfg.twist][0](self, self.model.first(batch["obs"]))
        return {"total_loss": (self.model.last(hidden) - batch["action"]).square().mean()}

    def update(self, batch):
        RUNS.append(1)
        losses = self.losses(batch)
        if self.cfg.twist != "own step":
            self.step(self.optimizer, losses["total_loss"], max_norm=0.5)
            return losses
        self.optimizer.zero_grad()
        losses["total_loss"].backward()
        self.optimizer.step()
        return losses

    def act(self, obs):
        return self.model.last(self.model.first(obs))


@ding_ext.register_algorithm("inheriting")
class Inheriting(Twisted):
    pass


#: One for each time that the Python of an update has run.
RUNS = []
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


@pytest.fixture
def train(monkeypatch):
    def train(name, twist, steps=14, settings=None, changes_from=0, then=None, **options):
        GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state
        TORCH_GENERATOR.manual_seed(0)
        COUNTER.zero_()
        RUNS.clear()

        def change(ctx):
            value = 1 + 0.1 * max(ctx.train_iter - changes_from, 0)
            monkeypatch.setattr(sys.modules[__name__], "SCALE", value)
            monkeypatch.setattr(Twisted, "shared", value)
            return then and then(ctx)

        monkeypatch.setattr(sys.modules[__name__], "SCALE", 1.0)
        monkeypatch.setattr(Twisted, "shared", 1.0)
        monkeypatch.setitem(pipelines.POLICIES, name, (name, False, {"twist": twist}))
        return weights(pipelines.train(name, steps, settings, evaluate=False, then=change, **options)[0])

    return train


def complaints(recwarn):
    return [str(each.message) for each in recwarn if "replayed" in str(each.message)]


@pytest.mark.sampled
@pytest.mark.parametrize("twist", TWISTS)
def test_an_update_trains_as_with_no_speed_up_and_hears_why_it_is_not_replayed(twist, train, recwarn):
    plain = train("inheriting", twist, settings={"offline.accelerate": False})
    unasked = train("inheriting", twist)
    assert len(RUNS) == 14 and not complaints(recwarn)
    torch.testing.assert_close(unasked, plain, rtol=1e-3, atol=1e-4)
    assert_same_bits(train("twisted", twist), unasked)
    if (reason := TWISTS[twist][1]) is None:
        assert not complaints(recwarn) and (len(RUNS) < 14 or twist == "every")
    else:
        assert len(complaints(recwarn)) == 1 and re.search(reason, complaints(recwarn)[0])


def test_checks_become_rare(train):
    train("twisted", "a scheduler", steps=300)
    assert 15 < len(RUNS) < 25


def test_a_late_difference_is_found_at_the_next_check(train):
    with pytest.warns(UserWarning, match="at update 30 a replay differs.*update 24 was the last checked"):
        train("twisted", "a global", steps=40, changes_from=25)
    assert len(RUNS) == 1 + 11 + 10


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore:The update of Twisted")
@pytest.mark.parametrize("twist", ["lstm", "one cycle", "checkpoint", "reads the rate"])
def test_resuming_is_exact_whether_or_not_the_checks_pass(twist, train):
    settings = {"offline.checkpoint_every": 6}
    undisturbed = train("twisted", twist, settings={**settings, "exp_name": "undisturbed"}, save=True)
    with pytest.raises(ZeroDivisionError):
        train("twisted", twist, settings=settings, save=True, then=crash_at(8))
    assert_same_bits(train("twisted", twist, settings={**settings, "offline.resume": True}, save=True), undisturbed)


@pytest.mark.sampled
@pytest.mark.parametrize("twist", ["lstm", "a global"])
def test_two_learners_keep_autograds_bits_also_when_one_alone_falls_back(twist, train, tmp_path):
    def learner(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            found = [train(name, twist, changes_from=100 * rank) for name in ("twisted", "inheriting")]
        assert_same_bits(*found)
        return {name: each.tolist() for name, each in found[0].items()}, len(complaints(heard))

    (first, first_heard), (second, second_heard) = in_forks(partial(learner, 0), partial(learner, 1))
    assert first == second and (first_heard, second_heard) == (twist == "a global", 0)


class Model(ContinuousBC):
    def forward(self, obs):
        RUNS.append(1)
        return super().forward(obs)


class AskingModel(Model):
    replay = True


class Policy(BehaviourCloningPolicy):
    pass


class AskingPolicy(Policy):
    replay = True


@pytest.mark.parametrize(
    ("policy_class", "model_class", "replayed"),
    [
        (BehaviourCloningPolicy, Model, False),
        (BehaviourCloningPolicy, AskingModel, True),
        (Policy, AskingModel, False),
        (AskingPolicy, Model, False),
        (AskingPolicy, AskingModel, True),
    ],
)
def test_a_built_in_is_replayed_if_all_of_the_users_classes_in_it_ask(policy_class, model_class, replayed):
    cfg, _, training, _ = pipelines.set_up("bc")
    policy = policy_class(cfg.policy, model_class(3, 2, "regression"), ["learn", "eval"])
    RUNS.clear()
    pipelines.run(20, lambda: [OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy)])
    assert len(RUNS) < 12 if replayed else len(RUNS) == 20


@pytest.mark.sampled
@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("name", ["bc", "td3_bc", "awac"])
def test_autocast_round_the_run_learns_as_round_each_step(name, accelerate):
    settings = {"offline.accelerate": accelerate, "offline.eval_every": 3}
    cfg, stepwise, training, _ = pipelines.set_up(name, settings)
    untrained = weights(stepwise)

    def middleware():
        trainer = OfflineTrainer(cfg, stepwise)
        return [OfflineMemoryDataFetcher(cfg, training), within_autocast, trainer]

    def within_autocast(ctx):
        with torch.autocast("cpu", cache_enabled=False):
            yield

    pipelines.run(8, middleware)
    with torch.autocast("cpu"):
        policy, _ = pipelines.train(name, 8, settings)
    assert_same_bits(weights(policy), weights(stepwise))
    assert all(not each.equal(untrained[key]) for key, each in weights(policy).items())
