"""Each of ours alone among DI-engine's middleware."""

import os
import signal
from pathlib import Path

import gymnasium
import pipelines
import pytest
import samples
import torch
from ding.envs import BaseEnvManagerV2, DingEnvWrapper
from ding.framework import OfflineRLContext, task
from ding.framework.middleware import (
    CkptSaver,
    interaction_evaluator,
    offline_data_fetcher,
    offline_logger,
    termination_checker,
    trainer,
)
from ding.utils import DistributedWriter
from pipelines import assert_same_bits, saved, weights

from ding_ext import OfflineCheckpointer, OfflineError, OfflineEvaluator, OfflineMemoryDataFetcher, OfflineTrainer


@pytest.mark.parametrize("ours", ["fetcher", "trainer", "evaluator", "checkpointer"])
def test_one_of_ours_in_a_stock_pipeline(ours):
    settings = {"offline.normalize_obs": False, "offline.eval_every": 4, "policy.eval.evaluator.eval_freq": 4}
    cfg, policy, training, held_out = pipelines.set_up(
        "discrete_cql", settings, samples.dataset(discrete=True, obs_size=4)
    )
    DistributedWriter.get_instance(os.path.abspath("events"))
    env = BaseEnvManagerV2([lambda: DingEnvWrapper(gymnasium.make("CartPole-v1"))], cfg.env.manager)
    before, scores = weights(policy), {}

    def middleware():
        rows = [training[row] for row in range(len(training))]
        yield OfflineMemoryDataFetcher(cfg, training) if ours == "fetcher" else offline_data_fetcher(cfg, rows)
        yield OfflineTrainer(cfg, policy.learn_mode) if ours == "trainer" else trainer(cfg, policy.learn_mode)
        yield termination_checker(max_train_iter=9)
        yield (
            OfflineEvaluator(cfg, policy, held_out)
            if ours == "evaluator"
            else interaction_evaluator(cfg, policy.eval_mode, env)
        )
        yield OfflineCheckpointer(cfg, policy) if ours == "checkpointer" else CkptSaver(policy, "run")
        yield offline_logger()
        yield lambda ctx: scores.update({ctx.train_iter: (ctx.eval_value, weights(policy))})

    ctx = pipelines.run(10**6, middleware)
    assert ctx.train_iter == 10 and ctx.last_eval_iter == (10 if ours == "evaluator" else 9)
    assert any(not value.equal(before[name]) for name, value in weights(policy).items())
    assert_same_bits(dict(saved("run")["model"]), weights(policy))
    best = max(scores.values(), key=lambda scored: scored[0])[1]
    assert_same_bits(dict(saved("run", "best" if ours == "checkpointer" else "eval")["model"]), best)


def test_the_stock_saver_gets_its_final_file_when_max_step_ends_the_run():
    cfg, policy, training, _ = pipelines.set_up("bc")
    pipelines.run(
        3, lambda: [OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy), CkptSaver(policy, "run")]
    )
    assert_same_bits(dict(saved("run")["model"]), weights(policy))


@pytest.mark.parametrize("built", ["in the task", "before the task"])
def test_the_final_weights_are_scored_and_saved_in_any_order(built):
    cfg, policy, training, held_out = pipelines.set_up("bc")

    def middleware():
        first = [OfflineCheckpointer(cfg, policy), OfflineEvaluator(cfg, policy, held_out)]
        return [*first, OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy)]

    early = middleware() if built == "before the task" else None
    ctx = pipelines.run(5, lambda: early or middleware())
    assert ctx.last_eval_iter == 5 and ctx.eval_output == pipelines.train("bc", 5)[1].eval_output
    assert_same_bits(saved("run", "best")["model"], weights(policy))


def test_nothing_global_is_left_changed():
    def globals_now():
        classes = [torch.optim.Adam, torch.nn.Linear, torch.Tensor, type(task), *type(policy).__mro__[:-1]]
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return [dict(vars(each)) for each in classes], handlers, torch.get_num_threads(), dict(os.environ)

    policy = pipelines.set_up("td3_bc")[1]
    before = globals_now()
    with pytest.raises(ZeroDivisionError):
        pipelines.train("td3_bc", 5, {"offline.eval_every": 1}, save=True, then=pipelines.crash_at(3))
    assert globals_now() == before
    assert not Path("run/ckpt/final.pth.tar").exists()


def test_async_mode_is_refused():
    cfg, policy, _, _ = pipelines.set_up("bc")
    with pytest.raises(OfflineError, match="async_mode"), task.start(async_mode=True, ctx=OfflineRLContext()):
        task.use(OfflineTrainer(cfg, policy))
        task.run(max_step=1)
