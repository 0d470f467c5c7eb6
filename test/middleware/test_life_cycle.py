"""Which middleware take part in a run, and a second run in one task."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pipelines
import pytest
import samples
import torch
from ding.framework import OfflineRLContext, task
from pipelines import assert_same_bits, crash_at, metrics, saved, weights

import ding_ext
from ding_ext import OfflineCheckpointer, OfflineError, OfflineEvaluator, OfflineMemoryDataFetcher, OfflineTrainer


def test_a_middleware_that_is_built_and_never_used_does_nothing():
    cfg, policy, training, held_out = pipelines.set_up("bc", {"offline.eval_every": 1})
    with task.start(ctx=OfflineRLContext()):
        OfflineMemoryDataFetcher(cfg, samples.dataset(seed=5))
        OfflineCheckpointer({**cfg, "exp_name": "unused"}, policy)
        by_hand = OfflineEvaluator(cfg, policy, held_out)
        task.use(OfflineMemoryDataFetcher(cfg, training))
        task.use(OfflineTrainer(cfg, policy))
        task.use(OfflineCheckpointer(cfg, policy))
        task.use(lambda ctx: by_hand.counters)
        task.run(max_step=3)
        assert task.ctx.last_eval_iter == -1 and by_hand.counters["rows_lifetime"] == 0
        found = by_hand.evaluate()
    assert not Path("unused").exists() and not Path("run/ckpt/best.pth.tar").exists() and not metrics("run", "eval")
    assert found == pipelines.train("bc", 3)[1].eval_output


class Calling:
    def __init__(self, inner):
        self.inner = [inner]

    def __call__(self, ctx):
        return self.inner[0](ctx)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: lambda ctx: inner(ctx),
        lambda inner: partial(inner),
        Calling,
        lambda inner: task.serial(lambda ctx: inner(ctx)),
    ],
    ids=["closure", "partial", "object", "serial"],
)
def test_a_middleware_inside_a_function_is_in_use_and_resumes(wrap):
    def train(steps):
        cfg, policy, training, held_out = pipelines.set_up("bc", {"offline.resume": Path("run").exists()})
        parts = [(OfflineMemoryDataFetcher, training), (OfflineTrainer, policy)]
        inside = [(OfflineEvaluator, policy, held_out), (OfflineCheckpointer, policy)]
        pipelines.run(
            steps, lambda: [*(k(cfg, *given) for k, *given in parts), *(wrap(k(cfg, *given)) for k, *given in inside)]
        )

    train(3), train(5)
    assert_same_bits(dict(saved("run")["model"]), weights(pipelines.train("bc", 5)[0]))
    assert [line["train_iter"] for line in metrics("run", "eval")] == [3, 5]


def test_a_second_run_makes_as_many_updates_again_and_resumes_from_there():
    settings = {"offline.eval_every": 20, "offline.log_every": 10}
    cfg, policy, training, held_out = pipelines.set_up("td3_bc", settings)
    with task.start(ctx=OfflineRLContext()):
        parts = [(OfflineMemoryDataFetcher, training), (OfflineTrainer, policy)]
        for kind, *given in [*parts, (OfflineEvaluator, policy, held_out), (OfflineCheckpointer, policy)]:
            task.use(kind(cfg, *given))
        task.run(max_step=30)
        task.run(max_step=30)
    assert saved("run")["ding_ext"]["train_iter"] == 60 and saved("run", "iteration_30")["ding_ext"]["train_iter"] == 30
    assert [line["train_iter"] for line in metrics("run", "eval")] == [20, 30, 40, 60]
    resumed, _ = pipelines.train("td3_bc", 64, {**settings, "offline.resume": True}, save=True)
    assert_same_bits(weights(resumed), weights(pipelines.train("td3_bc", 64, {"exp_name": "whole"})[0]))


def test_a_second_run_with_the_fetcher_alone():
    cfg, _, training, _ = pipelines.set_up("bc")
    with task.start(ctx=OfflineRLContext()):
        task.use(OfflineMemoryDataFetcher(cfg, training))
        task.run(max_step=3)
        task.run(max_step=3)
        assert task.ctx.trained_env_step == 6 * 16


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore:.*has made")
@pytest.mark.parametrize("killed_at", [3, 5, 7, 10])
def test_a_script_of_three_runs_resumes_to_the_same_end(killed_at):
    def train(out, then=lambda ctx: None):
        settings = {"exp_name": out, "offline.resume": Path(out).exists(), "offline.checkpoint_every": 2}
        cfg, policy, training, _ = pipelines.set_up("td3_bc", settings)
        with task.start(ctx=OfflineRLContext()):
            task.use(OfflineMemoryDataFetcher(cfg, training)), task.use(OfflineTrainer(cfg, policy))
            task.use(OfflineCheckpointer(cfg, policy)), task.use(then)
            for _ in range(3):
                task.run(max_step=4)
        return weights(policy), saved(out)["ding_ext"]["progress"]["total_step"]

    with pytest.raises(ZeroDivisionError):
        train("broken", crash_at(killed_at))
    assert_same_bits(train("broken"), train("whole"))
    assert saved("broken")["ding_ext"]["train_iter"] == 12


def test_a_second_run_on_data_that_has_ended_is_refused():
    cfg, policy, _, _ = pipelines.set_up("bc")
    with task.start(ctx=OfflineRLContext()):
        task.use(OfflineMemoryDataFetcher(cfg, ding_ext.TrainingData(batch=samples.steps()).minibatches(100)))
        task.use(OfflineTrainer(cfg, policy))
        task.run(max_step=30)
        with pytest.raises(OfflineError, match="Ask for more epochs"):
            task.run(max_step=30)


@dataclass(slots=True)
class Running:
    batches: int = 0
    mean: torch.Tensor = field(default_factory=lambda: torch.zeros(3))


class Slotted(pipelines.OwnPolicy):
    def _forward_learn(self, data):
        running = self._running
        running.batches, running.mean = running.batches + 1, 0.5 * running.mean + data["obs"].mean(0)
        data["obs"].sub_(running.mean / running.batches)
        return super()._forward_learn(data)


def test_state_in_slots_is_kept_by_evaluation_and_in_checkpoints():
    def train(out, evaluate=True, then=lambda ctx: None):
        settings = {"exp_name": out, "offline.resume": Path(out).exists(), "offline.eval_every": 1}
        cfg, policy, training, held_out = pipelines.set_up("own", {**settings, "offline.checkpoint_every": 2})
        policy.__class__, policy._running = Slotted, Running()
        parts = [(OfflineMemoryDataFetcher, training), (OfflineTrainer, policy), (OfflineCheckpointer, policy)]
        parts += [(OfflineEvaluator, policy, held_out)] if evaluate else []
        pipelines.run(7, lambda: [*(kind(cfg, *given) for kind, *given in parts), then])
        assert policy._running.batches == 7
        return weights(policy), policy._running.mean

    with pytest.raises(ZeroDivisionError):
        train("broken", then=crash_at(5))
    assert_same_bits(train("broken"), train("whole", evaluate=False))
