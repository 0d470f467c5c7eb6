"""What goes wrong on some GPUs, or late in a run, on the simulated device."""

import warnings

import pipelines
import pytest
import samples
import torch
from commands import call, refuse
from forks import on_simulated_gpus
from pipelines import assert_same_bits
from simulated_gpu import host

import ding_ext
from ding_ext import OfflineMemoryDataFetcher, OfflineTrainer, Schedule

TRAIN = "train", "--data", "log.h5", "--policy", "bc", "--steps", 1


def on_host(policy):
    return {name: value.cpu() for name, value in pipelines.weights(policy).items()}


@on_simulated_gpus
def test_a_gpu_that_torch_has_no_kernels_for_is_left_with_the_reason():
    host.has_kernels = False
    samples.write_d4rl("log.h5", samples.steps())
    with pytest.warns(UserWarning, match="failed on GPU 0: CUDA error: no kernel image.*Using the CPU"):
        policy, ctx = pipelines.train("td3_bc", 3)
    assert ctx.train_iter == 3 and not any(each.is_cuda for each in policy._model.parameters())
    code, out, err = call(*TRAIN)
    assert not code and "Using the CPU" in out and "no kernel image" in err
    assert "no kernel image" in refuse(*TRAIN, "--device=cuda", "--out=other")


def test_an_old_driver_is_named(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    samples.write_d4rl("log.h5", samples.steps())
    code, out, err = call(*TRAIN)
    assert not code and "Using the CPU" in out and "too old (found version 11040). torch is built for CUDA 13.0" in err
    assert "too old" in refuse(*TRAIN, "--device=cuda", "--out=other")


@on_simulated_gpus
def test_a_capture_that_fails_after_another_drops_that_one_too():
    expected = on_host(pipelines.train("td3_bc", 9, evaluate=False)[0])
    replays = []

    def fail_from_now_on(ctx):
        host.can_capture = ctx.train_iter < 3  # the update with no step of the actor has its graph by then
        replays.append(host.replays)

    with pytest.warns(UserWarning, match="could not be captured"):
        assert_same_bits(on_host(pipelines.train("td3_bc", 9, evaluate=False, then=fail_from_now_on)[0]), expected)
    assert replays[1] + 1 == replays[2] == replays[-1]


@on_simulated_gpus
def test_uploads_keep_to_their_gpu_and_share_no_stream_with_any_of_many_captures():
    host.free = 10
    torch.cuda.set_device(1)
    cfg, policy, training, _ = pipelines.set_up("bc", {"policy.model.actor_head_hidden_size": 4})
    change = lambda ctx: setattr(policy, "changes", ctx.train_iter // 2)  # noqa: E731
    pipelines.run(70, lambda: [OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy), change])
    assert len(host.graphs) > 32 and host.opened == {1}
    assert len(host.streams["capture"]) == len(host.streams["upload"] - host.streams["capture"]) == 1


@on_simulated_gpus
def test_cudnn_is_deterministic_in_an_update_and_as_it_was_outside():
    cfg, policy, training, _ = pipelines.set_up("bc")
    seen = []
    policy._model.actor[0].register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.deterministic))
    outside = lambda _: seen.append(torch.backends.cudnn.deterministic)  # noqa: E731
    pipelines.run(2, lambda: [OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy), outside])
    assert seen == [True, False] * 2


@pytest.mark.parametrize(
    ("name", "keys", "graphs"),
    [
        ("awac", ["temperature", "learning_rate", "discount_factor", "target_theta"], 1),
        ("flow_bc", ["weight_decay"], 2),  # Adam's step is then launched between two graphs
    ],
)
@on_simulated_gpus
def test_a_graph_follows_schedules_and_waits_only_in_a_check(name, keys, graphs):
    warnings.simplefilter("error", ding_ext.errors.OfflineWarning)
    settings = {f"policy.learn.{key}": Schedule({0: 0.001, 20: 0.02}) for key in keys}
    counts = []
    note = lambda _: counts.append((len(host.waits), host.replays))  # noqa: E731
    policy, _ = pipelines.train(name, 19, settings, evaluate=False, then=note)
    assert counts[17] == (counts[14][0], counts[14][1] + 3 * graphs)
    expected, _ = pipelines.train(name, 19, {**settings, "policy.cuda": False}, evaluate=False)
    torch.testing.assert_close(on_host(policy), pipelines.weights(expected), rtol=1e-3, atol=1e-3)
