"""Jobs and process groups on simulated GPUs."""

import os
from functools import partial
from pathlib import Path

import pipelines
import pytest
import simulated_gpu
import torch
import torch.distributed as dist
from forks import in_forks
from jobs import ditask, result
from pipelines import assert_same_bits

from ding_ext import OfflineError
from ding_ext.distributed.roster import Member, Roster
from ding_ext.training.traversal import named_parameters

NCCL = "cpu:gloo,cuda:nccl"


def run(gpus, **job):
    with ditask([{"gpus": gpus, **job}], len(gpus), entry="gpu_entry.main") as command:
        assert command.wait() == 0, command.output
    return [result("seen", node) for node in range(len(gpus))]


@pytest.mark.parametrize("multi_gpu", [True, False])
@pytest.mark.slow
def test_each_node_has_its_own_gpu_and_nccl_stays_on_loopback(multi_gpu):
    seen = run([["a", "b", "c"]] * 3, job={"learners": 2, "evaluators": 1}, multi_gpu=multi_gpu)
    assert [each["devices"] for each in seen] == [{"cuda:0"}, {"cuda:1"}, {"cuda:2"}]
    assert not multi_gpu or [each["built_on"] for each in seen] == ["cuda:0", "cuda:1", "cuda:2"]
    assert [(each["backend"], each["interface"]) for each in seen[:2]] == [(NCCL, "lo")] * 2
    assert [each["after"] for each in seen] == [(0, None)] * 3
    assert_same_bits(seen[0]["weights"], seen[1]["weights"])
    for learner in seen[:2]:  # averaging gradients waits for nothing
        assert learner["waits"][1] == learner["waits"][4]


@pytest.mark.parametrize(("gpus", "backend"), [([["a"], ["b"]], NCCL), ([["a"], ["a"]], "gloo")])
@pytest.mark.slow
def test_one_visible_gpu_for_each_task(gpus, backend):
    seen = run(gpus, job={"learners": 2})
    assert [each["backend"] for each in seen] == [backend] * 2
    assert any("share a GPU" in each for each in seen[0]["warnings"]) == (backend == "gloo")


def test_an_evaluator_on_a_second_host_takes_a_free_gpu():
    nodes = [("learner", "one"), ("learner", "one"), ("learner", "two"), ("fetcher", "two"), ("evaluator", "two")]
    members = [Member(node, [role], host, 0, [f"{host} 0", f"{host} 1"]) for node, (role, host) in enumerate(nodes)]
    assert Roster(members).gpus == {0: "one 0", 1: "one 1", 2: "two 0", 4: "two 1", 3: "two 0"}


@pytest.mark.parametrize("stuck", [0, 1])
@pytest.mark.slow
def test_in_an_nccl_hang_the_stuck_learner_is_named(stuck):
    job = {"gpus": [["a", "b"]] * 2, "job": {"learners": 2}, "stuck": stuck, "timeout": 4}
    with ditask([job], 2, entry="gpu_entry.main") as command:
        command.wait_until(lambda: "hangs" in command.output)
        assert f"Node {stuck} (learner) hangs" in command.output


def in_own_group(rank, local_rank):
    """The group has NCCL alone, as after a bare init_process_group() on a host with GPUs."""
    simulated_gpu.install(["a", "b", "c"])
    os.environ["LOCAL_RANK"] = str(local_rank)
    dist.init_process_group("gloo", store=dist.FileStore(str(Path("store").absolute()), 2), rank=rank, world_size=2)
    dist.get_backend, dist.get_backend_config = lambda: "undefined", lambda: "cuda:nccl"

    def gpu_only(send, values, *args, group=None, **options):
        assert values.is_cuda or group is not None, "No backend type associated with device type cpu"
        return send(values, *args, group=group, **options)

    dist.all_reduce, dist.broadcast = (partial(gpu_only, each) for each in (dist.all_reduce, dist.broadcast))
    policy, _ = pipelines.train("td3_bc", 4, save=True)
    devices = {policy._device, *(str(each.device) for each in named_parameters(policy).values())}
    return devices, {name: value.tolist() for name, value in pipelines.weights(policy).items()}


def test_a_group_of_ones_own_goes_by_local_rank_and_may_have_nccl_alone():
    first, second = in_forks(partial(in_own_group, 0, 2), partial(in_own_group, 1, 1))
    assert (first[0], second[0]) == ({"cuda:2"}, {"cuda:1"}) and first[1] == second[1]


def test_torchrun_with_no_group_is_refused(monkeypatch):
    for name, value in dict(RANK="1", LOCAL_RANK="1", WORLD_SIZE="2").items():
        monkeypatch.setenv(name, value)
    with pytest.raises(OfflineError, match=r"torchrun started 2 processes.*init_process_group"):
        pipelines.train("bc", 1, save=True)
    assert not Path("run").exists() and not torch.distributed.is_initialized()
