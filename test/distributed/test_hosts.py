"""The docs' recipes, between network namespaces whose host names resolve to 127.0.1.1 on themselves, as on Debian."""

import json
import os
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from jobs import BIN, Command, result, run_ditask
from pipelines import assert_same_bits

TESTS = Path(__file__).parents[1]
GUIDE = (TESTS.parent / "docs/guides/processes.md").read_text()
RECIPES = re.findall(r"(?s)\*\*(\w+)\.\*\*[^*]*?```sh\n(.*?)```", GUIDE)
NAMES = ["node01", "b1"]
JOB = dict(policy="bc", steps=6, job=dict(learners=2))


@pytest.fixture
def hosts():
    """A function that runs a shell command on one of two hosts, which are joined to nothing but each other."""
    spaces = [f"ding_ext-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        try:
            for space in spaces:
                subprocess.run(["ip", "netns", "add", space], check=True, capture_output=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", space])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("Network namespaces cannot be made here.")
        lines = [f"-n {spaces[0]} link add eth0 type veth peer name eth0 netns {spaces[1]}"]
        for index, space in enumerate(spaces):
            lines += [
                f"-n {space} {each}"
                for each in (f"address add 10.7.0.{index + 1}/24 dev eth0", "link set eth0 up", "link set lo up")
            ]
            known = [f"127.0.1.1 {NAMES[index]}", f"10.7.0.{2 - index} {NAMES[1 - index]}", "10.7.0.1 train-0.job"]
            Path(f"hosts-{index}").write_text("\n".join(["127.0.0.1 localhost", *known, ""]))
        for line in lines:
            subprocess.run(["ip", *line.split()], check=True)

        def on(index, command, job, **variables):
            Path("jobs.json").write_text(json.dumps([job]))
            script = f"hostname {NAMES[index]} && mount --bind hosts-{index} /etc/hosts && {command}"
            variables.update(JOBS="jobs.json", PATH=f"{BIN}:{os.environ['PATH']}", GLOO_SOCKET_IFNAME=None)
            variables["PYTHONPATH"] = f"{TESTS}:{os.environ['PYTHONPATH']}"
            inside = ["ip", "netns", "exec", spaces[index], "unshare", "--uts", "--mount", "sh", "-c", script]
            return stack.enter_context(Command(*inside, **variables))

        yield on


@pytest.mark.parametrize("launcher", ["Slurm", "Kubernetes", "torchrun"])
@pytest.mark.slow
def test_a_recipe_ends_on_the_same_bits_as_a_local_job(hosts, launcher):
    command = dict(RECIPES)[launcher].splitlines()[-1].removeprefix("srun ").replace("--nnodes 3", "--nnodes 2")
    command = command.replace("entry.main", "job_entry.main").replace(
        "entry.py", shlex.quote(str(TESTS / "job_entry.py"))
    )
    job = {**JOB, "out": "apart", **({"job": None} if launcher == "torchrun" else {})}
    nodes = []
    for index in range(2):
        numbers = dict.fromkeys(("SLURM_PROCID", "JOB_COMPLETION_INDEX", "RANK"), str(index))
        nodes.append(
            hosts(index, command, job, FIRST=NAMES[0], FIRST_IP="10.7.0.1", SLURM_NODELIST="node01,b1", **numbers)
        )
    assert [node.wait() for node in nodes] == [0, 0], [node.output for node in nodes]
    run_ditask([{**JOB, "out": "local"}], 2)
    for node in range(2):
        assert_same_bits(result("apart", node)["weights"], result("local", 0)["weights"])


@pytest.mark.slow
def test_a_host_name_that_leads_to_loopback_is_named_as_the_cause(hosts):
    job, start = {**JOB, "out": "apart", "job": dict(learners=2, timeout=3)}, "ditask --main job_entry.main --address"
    first = hosts(0, f"{start} {NAMES[0]}", job)
    second = hosts(1, f"{start} {NAMES[1]} --node-ids 1 --attach-to tcp://{NAMES[0]}:50515", job)
    assert first.wait() and "node01 resolves to 127.0.1.1" in first.output, first.output
    assert second.wait() and "--address 0.0.0.0" in second.output, second.output
