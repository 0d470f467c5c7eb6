"""Jobs that go wrong end soon, non-zero, with the cause, and leave no process. `Command.wait` checks the last."""

import random
import signal
import time
from pathlib import Path

import pytest
from jobs import ditask, free_ports, joined, run_ditask
from pipelines import assert_same_bits, metrics, saved

PAIR = {"learners": 1, "evaluators": 1}
ENDLESS = dict(out="run", steps=10**6, settings={"offline.eval_every": 2, "offline.timeout": 10})


def faulty(node, how, **job):
    return [{**ENDLESS, "job": job, "on_node": {str(node): {"fault": {"at": 4, "how": how}}}}]


@pytest.mark.parametrize(
    ("node", "how", "job", "message"),
    [
        (0, "SIGKILL", PAIR, "Node 0 (learner) died"),
        (1, "SIGKILL", {"learners": 2}, "Node 1 (learner) died"),
        (1, "SIGKILL", PAIR, "Node 1 (evaluator) died"),
        (0, "SIGSTOP", {"learners": 2, "timeout": 15}, "Node 0 (learner) froze"),
    ],
)
@pytest.mark.slow
def test_a_node_of_another_command_dies_or_freezes(node, how, job, message):
    ports, jobs = free_ports(2), faulty(node, how, **job)
    with ditask(jobs, 1, *joined(0, ports[:1])) as first, ditask(jobs, 1, *joined(1, ports)) as second:
        victim, survivor = (second, first) if node else (first, second)
        victim.wait_until(Path("fault").exists)
        assert survivor.wait(30 + job.get("timeout", 0)) != 0 and victim.wait(5) != 0
        assert message in survivor.output
    assert not Path("run/ckpt/final.pth.tar").exists()


def on_fetcher(fault):
    """The learner reads rows too, to fit the scaling."""
    return dict(failing_dataset=None, on_node={"1": {"failing_dataset": fault}})


@pytest.mark.parametrize(
    ("jobs", "deadline", "message"),
    [
        (faulty(1, "raise", learners=2), 0, "on purpose"),
        (faulty(1, "leave a thread", learners=2), 0, "on purpose"),
        (faulty(1, "hang", **PAIR), 10, "Node 1 (evaluator) hangs"),
        ([dict(ENDLESS, job={"learners": 1, "fetchers": 1}, **on_fetcher("SIGKILL"))], 0, "Node 1 (fetcher) died"),
        (
            [dict(ENDLESS, job={"learners": 1, "fetchers": 1, "timeout": 15}, **on_fetcher("SIGSTOP"))],
            15,
            "Node 1 (fetcher) froze",
        ),
    ],
    ids=["raises", "cannot exit", "hangs", "dies", "freezes"],
)
@pytest.mark.slow
def test_a_worker_of_one_command_fails(jobs, deadline, message):
    with ditask(jobs, 2) as command:
        command.wait_until(Path("fault").exists)
        workers = {int(path.name.rpartition("-")[2]) for path in Path().glob("pid-*")}
        command.wait_until(lambda: not workers & {process.pid for process in command.alive()}, 30 + deadline)
        assert command.wait() != 0
        assert message in command.output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_workers_save_and_leave_when_ditask_is_ended(number):
    with ditask([dict(ENDLESS, job=PAIR)], 2, fresh=True) as command:
        command.wait_until(Path("run/ckpt/best.pth.tar").exists)
        command.alive()
        command.process.send_signal(number)
        assert command.wait(30) != 0
        assert "launcher" in command.output
    assert list(Path("run/ckpt").glob("iteration_*"))


@pytest.mark.parametrize("learners", [1, 2])
@pytest.mark.slow
def test_sigkill_at_any_moment_then_resume_ends_on_the_undisturbed_bits(learners):
    settings = {"offline.checkpoint_every": 3, "offline.eval_every": 50, "offline.log_every": 7, "offline.resume": True}
    job = dict(job={"learners": learners}, steps=200, settings=settings)
    with ditask([dict(job, out="killed", pause=0.05)], learners) as command:
        command.wait_until(lambda: list(Path("killed/ckpt").glob("iteration_*")))
        time.sleep(random.Random(learners).uniform(0.2, 2))
        for process in command.alive():
            process.kill()
        command.wait()
    assert not Path("killed/ckpt/final.pth.tar").exists()
    run_ditask([dict(job, out="killed"), dict(job, out="undisturbed")], learners)
    assert_same_bits(
        saved("killed")["ding_ext"]["state"]["weights"], saved("undisturbed")["ding_ext"]["state"]["weights"]
    )
    assert metrics("killed") == metrics("undisturbed")


@pytest.mark.parametrize(
    ("workers", "flags", "job", "message"),
    [
        (1, ["--protocol", "ipc"], {"learners": 2, "timeout": 1}, "Node 1 of this job of 2 did not join within 1 s"),
        (1, ["--protocol", "ipc", "--node-ids", "2"], {"learners": 2}, "Node 2 has no place in a job of 2"),
        (2, ["--protocol", "ipc"], {"learners": 2}, "Pass --topology star"),
        (2, ["--protocol", "ipc", "--topology", "mesh", "--node-ids", "0,0"], {"learners": 2}, "have node id 0"),
        (3, ["--protocol", "ipc", "--topology", "star", "--node-ids", "0,1,1"], {"learners": 3}, "have node id 1"),
    ],
    ids=["missing", "surplus", "unconnected", "two of node 0", "two of node 1"],
)
@pytest.mark.slow
def test_a_job_that_cannot_form_says_what_to_pass(workers, flags, job, message):
    with ditask([dict(out="run", job=job)], workers, *flags) as command:
        assert command.wait() != 0
        assert message in command.output
