"""Resuming covers a user's own middleware, and what `ctx.keep` holds."""

import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from functools import partial
from pathlib import Path

import numpy as np
import pipelines
import pytest
import torch
from ding.framework import OfflineRLContext, task
from ding.framework.middleware import trainer
from ding.framework.wrapper import StepTimer
from easydict import EasyDict
from pipelines import assert_same_bits, crash_at, saved, weights

from ding_ext import OfflineCheckpointer, OfflineError, OfflineMemoryDataFetcher, OfflineTrainer


class Counting:
    """It counts before and after its `yield`."""

    def __init__(self, by=1):
        self.by, self.counts = by, [0, 0]

    def step(self, ctx):
        self.counts[0] += self.by
        yield
        self.counts[1] += self.by

    __call__ = step

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


class NotCallable(Counting):
    __call__ = None


class Holding:
    def __init__(self, value=None):
        self.value = value

    def __call__(self, ctx):
        pass

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def train(steps=7, before=lambda policy: None, after=lambda policy: None, crash=None, out="run", runs=1):
    """`before` and `after` are called before and after ours are built."""
    settings = {"exp_name": out, "offline.resume": Path(out).exists(), "offline.checkpoint_every": 2}
    cfg, policy, training, _ = pipelines.set_up("bc", settings)
    with task.start(ctx=OfflineRLContext()):
        before(policy)
        task.use(OfflineMemoryDataFetcher(cfg, training))
        task.use(OfflineTrainer(cfg, policy))
        task.use(OfflineCheckpointer(cfg, policy))
        after(policy)
        task.use(crash_at(crash))
        for _ in range(runs):
            task.run(max_step=steps)
    return policy


def using(*middleware):
    return lambda policy: [task.use(each) for each in middleware]


def decorated(inner):
    return lambda ctx: inner(ctx)


WAYS = {
    "plain": task.use,
    "lock": lambda each: task.use(each, lock=True),
    "method": lambda each: task.use(each.step),
    "partial": lambda each: task.use(partial(each.step)),
    "timer before": lambda each: task.use_wrapper(StepTimer(100)).use(each),
    "timer after": lambda each: task.use(each).use_wrapper(StepTimer(100)),
    "own wrapper": lambda each: task.use_wrapper(decorated).use(each.step),
    "serial": lambda each: task.use(task.serial(each.step)),
    "closure": lambda each: task.use(decorated(each)),
}


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("way", WAYS)
def test_each_middleware_resumes_with_its_own_state_of_a_whole_step(way, place):
    def counts(crash):
        kind = NotCallable if way == "method" else Counting
        ones, tens = kind(1), kind(10)
        train(crash=crash, **{place: lambda policy: [WAYS[way](ones), WAYS[way](tens)]})
        return ones.counts, tens.counts

    with pytest.raises(ZeroDivisionError):
        counts(crash=5)
    assert counts(crash=None) == ([7, 7], [70, 70])


class Average(torch.nn.Module):
    """A moving average of the weights, and a middleware that pulls them towards it once the step is over."""

    def __init__(self, policy):
        super().__init__()
        self.live = list(policy._model.parameters())
        self.register_buffer("mean", torch.zeros_like(self.live[0]))

    def forward(self, ctx):
        self.mean.lerp_(self.live[0].detach(), 0.5)
        yield
        self.live[0].data.lerp_(self.mean, 0.1 * torch.rand(()))


def test_a_middleware_before_ours_sees_restored_weights_and_its_changes_are_saved():
    def before(policy):
        task.use(Average(policy))

    with pytest.raises(ZeroDivisionError):
        train(before=before, crash=5)
    at_four, seen = saved("run", "iteration_4")["model"], []

    def watched(policy):
        task.use(lambda ctx: seen.append((ctx.total_step, ctx.train_iter, weights(policy))))
        before(policy)

    resumed = train(before=watched)
    assert seen[0][:2] == (4, 4)
    assert_same_bits(seen[0][2], dict(at_four))
    assert_same_bits(weights(resumed), weights(train(before=before, out="whole")))
    assert_same_bits(dict(saved("run")["model"]), weights(resumed))


def test_what_ctx_keeps_comes_back_and_what_it_does_not_keep_does_not():
    def note(ctx):
        assert not hasattr(ctx, "passing")
        ctx.history = [*getattr(ctx, "history", []), ctx.train_iter]
        ctx.passing = threading.Lock()
        ctx.keep("history", "never_set")

    with pytest.raises(ZeroDivisionError):
        train(before=using(note), crash=5)
    train(before=using(note))
    assert task.ctx.history == list(range(7))


@pytest.mark.filterwarnings("ignore:.*has made")
@pytest.mark.parametrize("crash", [5, 10])
def test_passing_through_finished_runs_leaves_no_trace(crash):
    def run(out, crash=None):
        counting, noise = Counting(), Holding(0.0)

        def draw(ctx):
            noise.value += torch.rand(()).item()

        train(4, using(counting, noise, draw), crash=crash, out=out, runs=3)
        return counting.counts, noise.value

    with pytest.raises(ZeroDivisionError):
        run("broken", crash)
    assert run("broken") == run("whole")


def test_values_come_back_as_their_own_types():
    values = [
        *(None, 2**100, float("inf"), "text", b"\x00\xff", (1, [2, {3: (4,)}]), {1}, frozenset({(1, 2)})),
        *(deque([1], maxlen=3), Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), EasyDict(a={"b": 1})),
        *(np.float32(0.1), np.float64(0.1), np.array(3), np.zeros((0, 2)), np.array(["a", "bc"]), np.array([True])),
        *(np.arange(6, dtype=np.uint16).reshape(2, 3).T, np.datetime64("2020-01-02"), torch.Size([2])),
        *(torch.arange(3.0).bfloat16(), np.random.default_rng(0).bit_generator.state, np.random.get_state()[:1]),
    ]
    network = torch.nn.BatchNorm1d(2).state_dict()
    train(2, using(Holding([values, network])))
    holding = Holding()
    train(3, using(holding))
    assert [(type(each), repr(each)) for each in holding.value[0]] == [(type(each), repr(each)) for each in values]
    assert holding.value[1]._metadata == network._metadata


@pytest.mark.parametrize(
    "value", [threading.Lock(), np.array([{}]), namedtuple("Pair", "a")(1), defaultdict(lambda: 0)], ids=type
)
def test_state_that_is_not_data_is_refused_in_the_first_step(value):
    with pytest.raises(OfflineError, match=r"cannot hold Holding.state_dict\(\)\['value'\]\[0\]"):
        train(after=using(Holding([value])))
    assert task.ctx.train_iter == 1


def test_a_kept_value_that_is_not_data_is_refused_in_the_step_that_keeps_it():
    def keep(ctx):
        if ctx.train_iter >= 3:
            ctx.lock = threading.Lock()
            ctx.keep("lock")

    with pytest.raises(OfflineError, match=r"cannot hold ctx\.lock, of type lock"):
        train(after=using(keep))
    assert task.ctx.train_iter == 3


def test_a_changed_pipeline_is_named():
    train(2, using(Counting()))
    for now in ([], [Counting(), Counting()]):
        with pytest.raises(OfflineError, match=f"the state of 1 Counting, and there are {len(now)} now"):
            train(3, using(*now))
    renamed = Counting()
    renamed.load_state_dict = lambda state: state["total"]
    with pytest.raises(OfflineError, match=r"Counting\.load_state_dict failed .*total"):
        train(3, using(renamed))
    counting = Counting()
    with pytest.warns(match="no state for Holding"):
        train(3, using(Holding(), counting))
    assert counting.counts == [3, 3]


def test_a_function_with_state_is_saved_and_the_networks_that_middleware_refer_to_are_not():
    cfg, policy, training, _ = pipelines.set_up("bc", pipelines.UNSCALED)
    model = policy._model

    def look(ctx):
        return model.training

    look.state_dict, look.load_state_dict = (lambda: {"a": 1}), print
    ours = [partial(OfflineMemoryDataFetcher, cfg, training), partial(OfflineCheckpointer, cfg, policy)]
    pipelines.run(1, lambda: [look, ours[0](), trainer(cfg, policy.learn_mode), ours[1]()])
    objects = saved("run")["ding_ext"]["progress"]["learners"][0]["objects"]
    assert {name: len(states) for name, states in objects.items()} == {"look": 1}


def test_a_checkpointer_that_would_resume_too_late_is_refused():
    train(2)
    cfg, policy, _, _ = pipelines.set_up("bc", {"offline.resume": True})
    early = OfflineCheckpointer(cfg, policy)
    with pytest.raises(OfflineError, match="Build OfflineCheckpointer inside"):
        pipelines.run(3, lambda: [Counting(), early])
