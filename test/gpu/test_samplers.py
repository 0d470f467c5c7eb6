"""A prioritised run with a stateful middleware, on a simulated GPU."""

import pipelines
import pytest
import torch
from forks import on_simulated_gpus

from ding_ext import OfflineCheckpointer, OfflineMemoryDataFetcher, OfflineTrainer, PrioritisedSampler


def train(steps, settings):
    def note(ctx):
        batch = ctx.train_data
        assert batch["index"].device == batch["weight"].device == batch["obs"].device
        ctx.weights = getattr(ctx, "weights", 0) + batch["weight"]
        ctx.keep("weights")

    def middleware():
        yield OfflineMemoryDataFetcher(cfg, training, sampler=PrioritisedSampler())
        yield from (OfflineTrainer(cfg, policy), OfflineCheckpointer(cfg, policy), note)

    cfg, policy, training, _ = pipelines.set_up("td3_bc", settings)
    return pipelines.run(steps, middleware).weights


@pytest.mark.parametrize("free_bytes", [1 << 30, 0], ids=["data on the GPU", "data on the host"])
@on_simulated_gpus
def test_it_resumes_and_draws_as_on_the_cpu(free_bytes):
    torch.cuda.mem_get_info = lambda device=None: (free_bytes, 1 << 30)
    train(3, {})
    found = train(6, {"offline.resume": True})
    assert found.is_cuda
    torch.testing.assert_close(found.cpu(), train(6, {"policy.cuda": False, "exp_name": "cpu"}), rtol=1e-3, atol=1e-3)
