"""Training on a simulated GPU. Each test runs in a fork, as the simulation changes torch."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pipelines
import pytest
import samples
import torch
from commands import call, refuse, succeed
from forks import on_simulated_gpus
from pipelines import POLICIES, assert_same_bits, crash_at, metrics, saved
from simulated_gpu import host

import ding_ext
from ding_ext.training.traversal import named_parameters

DECLARED = [name for name in POLICIES if name not in ("own", "awac")]
CPU = {"policy.cuda": False}


def on_host(policy):
    return {name: value.cpu() for name, value in pipelines.weights(policy).items()}


def counts_by_update(fetcher, trainer, steps, *more):
    """After each update: the host's waits, its launches and its graph replays so far."""
    counts = []
    note = lambda _: counts.append((len(host.waits), host.launches, host.replays))  # noqa: E731
    pipelines.run(steps, lambda: [fetcher(), trainer(), *(each() for each in more), note])
    return np.array(counts)


@pytest.mark.sampled
@pytest.mark.parametrize("name", DECLARED)
@on_simulated_gpus
def test_an_update_is_one_graph_with_no_sync_and_gives_the_cpus_result(name):
    settings = {"offline.log_every": 10, "offline.checkpoint_every": 1000}
    cfg, policy, training, _ = pipelines.set_up(name, settings)
    assert all(each.is_cuda for each in named_parameters(policy).values())
    counts = counts_by_update(
        lambda: ding_ext.OfflineMemoryDataFetcher(cfg, training),
        lambda: ding_ext.OfflineTrainer(cfg, policy),
        20,
        lambda: ding_ext.OfflineCheckpointer(cfg, policy),
    )
    waits, launches, replays = np.diff(counts[3:], axis=0).T
    assert waits.tolist() == [0] * 5 + [1] + [0] * 9 + [1], host.waits[-9:]
    assert set(replays) == {1} and len(host.graphs) == (2 if name in ("td3_bc", "stock_td3_bc", "rebrac") else 1)
    assert np.median(launches) <= 24
    expected, _ = pipelines.train(name, 20, {**settings, **CPU, "exp_name": "cpu"}, evaluate=False, save=True)
    torch.testing.assert_close(on_host(policy), pipelines.weights(expected), rtol=1e-3, atol=1e-3)
    for found, wanted in zip(metrics("run"), metrics("cpu"), strict=True):
        assert found == pytest.approx(wanted, rel=2e-3, abs=2e-4)


@pytest.mark.parametrize("name", ["iql", "cql", "discrete_cql"])
@on_simulated_gpus
@pytest.mark.slow
def test_resuming_is_exact_and_checkpoints_cross_devices(name):
    settings = {"offline.checkpoint_every": 3, "offline.eval_every": 4, "offline.log_every": 2}
    pipelines.train(name, 8, {**settings, "exp_name": "undisturbed"}, save=True)
    for folder, first, second in (("run", {}, {}), ("to_cpu", {}, CPU), ("to_gpu", CPU, {})):
        with pytest.raises(ZeroDivisionError):
            pipelines.train(name, 8, {**settings, **first, "exp_name": folder}, save=True, then=crash_at(5))
        pipelines.train(name, 8, {**settings, **second, "exp_name": folder, "offline.resume": True}, save=True)
        torch.testing.assert_close(saved(folder)["model"], saved("undisturbed")["model"], rtol=1e-3, atol=1e-3)
    assert_same_bits(saved("run")["model"], saved("undisturbed")["model"])
    assert metrics("run") == metrics("undisturbed")
    obs = samples.dataset()[:5]["obs"].numpy()
    np.testing.assert_allclose(*(ding_ext.load_policy(each).predict(obs) for each in ("run", "to_cpu")), atol=1e-2)


@on_simulated_gpus
def test_training_goes_on_without_a_graph_and_says_so():
    expected = on_host(pipelines.train("td3_bc", 7, evaluate=False)[0])
    host.can_capture, replays = False, host.replays
    with pytest.warns(UserWarning, match="could not be captured as a CUDA graph.*during capture$") as caught:
        assert_same_bits(on_host(pipelines.train("td3_bc", 7, evaluate=False)[0]), expected)
    assert len(caught) == 1 and host.replays == replays


@on_simulated_gpus
def test_outputs_are_plain_numbers_whenever_they_are_read():
    found, expected = [], []
    for outputs, settings in ((found, {}), (expected, CPU)):
        pipelines.train("td3_bc", 6, settings, evaluate=False, then=lambda ctx, o=outputs: o.append(ctx.train_output))
    readers = dict, lambda each: {**each}, lambda each: json.loads(json.dumps(each)), lambda each: dict(each.items())
    for output, wanted, read in zip(found[2:], expected[2:], readers, strict=True):
        plain = read(output)
        assert {name: type(value) for name, value in plain.items()} == {k: type(v) for k, v in wanted.items()}
        assert all(plain[name] == pytest.approx(wanted[name], rel=1e-3, abs=1e-5) for name in wanted)


@on_simulated_gpus
def test_several_policies_make_no_sync_either():
    cfg, _, training, _ = pipelines.set_up("bc")
    results = {}
    for cuda in (True, False):
        cfg.policy.cuda = cuda
        policies = {each: pipelines.set_up("bc", {"policy.cuda": cuda}, seed=ord(each))[1] for each in "ab"}
        outputs = results[cuda] = []
        counts = counts_by_update(
            lambda: ding_ext.OfflineMemoryDataFetcher(cfg, dict.fromkeys("ab", training)),
            lambda policies=policies: ding_ext.OfflineTrainer(cfg, policies),
            6,
            lambda outputs=outputs: lambda ctx: outputs.append(ctx.train_output),
        )
        assert counts[1, 0] == counts[-1, 0]
    for found, wanted in zip(results[True], results[False], strict=True):
        assert dict(found) == pytest.approx(wanted, rel=1e-3) and {"a/total_loss", "total_loss"} <= set(found)


@on_simulated_gpus
def test_a_loss_that_is_not_finite_is_named_by_its_update_and_nothing_is_saved():
    cfg, policy, training, _ = pipelines.set_up("bc", {"offline.checkpoint_every": 5})
    spoil = lambda ctx: ctx.train_iter == 6 and next(policy._model.parameters()).data.fill_(np.nan) is None  # noqa: E731
    kinds = ding_ext.OfflineTrainer, ding_ext.OfflineCheckpointer
    with pytest.raises(ding_ext.OfflineError, match="total_loss is nan at update 7"):
        pipelines.run(
            50, lambda: [ding_ext.OfflineMemoryDataFetcher(cfg, training), *(k(cfg, policy) for k in kinds), spoil]
        )
    assert sorted(each.name for each in Path("run/ckpt").iterdir()) == ["iteration_5.pth.tar"]


class RowsOnTheGpu:
    def __init__(self, dataset):
        self._columns = {name: values.cuda() for name, values in dataset[:].items()}

    def __len__(self):
        return len(self._columns["obs"])

    def __getitem__(self, row):
        return {name: values[row] for name, values in self._columns.items()}


@pytest.mark.sampled
@pytest.mark.parametrize("source", ["resident", "too large", "stream", "rows on the GPU"])
@on_simulated_gpus
def test_every_source_feeds_the_gpu_with_no_sync(source):
    settings = pipelines.UNSCALED if source == "rows on the GPU" else {"policy.nstep": 2}
    host.free = 10 if source == "too large" else host.free
    trained = []
    for cuda in (True, False):
        cfg, policy, data, _ = pipelines.set_up("td3_bc", {**settings, "policy.cuda": cuda})
        kind = ding_ext.OfflineMemoryDataFetcher
        if source == "stream":
            samples.write_d4rl("log.h5", samples.steps())
            kind, data = (
                ding_ext.OfflineStreamFetcher,
                ding_ext.FileStream(["log.h5"], ding_ext.load_dataset, workers=0),
            )
        elif source == "rows on the GPU" and cuda:
            data = RowsOnTheGpu(data)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A map-style")
            counts = counts_by_update(
                lambda kind=kind, cfg=cfg, data=data: kind(cfg, data),
                lambda cfg=cfg, policy=policy: ding_ext.OfflineTrainer(cfg, policy),
                70,
            )
        assert counts[1, 0] == counts[-1, 0], host.waits[-5:]
        trained.append(on_host(policy))
    torch.testing.assert_close(*trained, rtol=1e-2, atol=2e-3)


@pytest.mark.slow
@on_simulated_gpus
def test_the_command_takes_the_gpu_and_says_so():
    samples.write_d4rl("log.h5", samples.steps([12] * 50))
    flags = "train", "--data", "log.h5", "--policy", "iql", "--steps", 4, "--set", "policy.model.hidden_sizes=[16]"
    assert "Using cuda:0." in succeed(*flags, "--out", "gpu") and host.replays == 3
    assert "Using the CPU" in succeed(*flags, "--out", "cpu", "--device", "cpu") and host.replays == 3
    assert "disagree" in refuse(*flags, "--device", "cuda", "--set", "policy.cuda=False")
    assert "Using the CPU" in succeed("train", "--resume", "--out", "cpu", "--steps", 5)
    estimates = []
    for device in ("cpu", "auto"):
        Path("gpu/.assessed.json").unlink(missing_ok=True)
        Path("gpu/.models.npz").unlink(missing_ok=True)
        launches = host.launches
        quick = "--set=offline.model_steps=5", "--set=offline.fqe_steps=50", "--set", "offline.eval_mode=exploration"
        estimates.append(succeed("evaluate", "gpu", "--json", "--device", device, *quick)["estimates"])
        assert (host.launches - launches > 50 * 20) == (device == "auto")
    for name in ("fqe", "wdr"):
        on_cpu, on_gpu = (each[name] for each in estimates)
        assert on_gpu["value"] == pytest.approx(on_cpu["value"], abs=(on_cpu["high"] - on_cpu["low"]) / 200)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_with_no_gpu_the_command_says_so():
    samples.write_d4rl("log.h5", samples.steps())
    flags = "train", "--data", "log.h5", "--policy", "bc", "--steps", 1
    assert "--device cuda needs a GPU" in refuse(*flags, "--device", "cuda")
    code, out, err = call(*flags)
    assert not code and "Using the CPU (1 thread)." in out and not err


@on_simulated_gpus
def test_the_checks_for_a_real_gpu_run():
    sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
    import gpu

    torch.cuda.set_sync_debug_mode = lambda _: None
    gpu.gpu_core.check_and_time(steps=1)
    gpu.STEPS = 4
    gpu.check("bc", "work")
    assert len(host.graphs) == 7
