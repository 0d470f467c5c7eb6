"""`ding-ext train`, called in this process where it can be, as starting one takes seconds."""

import json
import signal
from pathlib import Path

import dizoo
import gymnasium
import numpy as np
import pipelines
import psutil
import pytest
import samples
from commands import call as command
from jobs import ding_ext
from pipelines import assert_same_bits, metrics, saved

from ding_ext import load_policy
from ding_ext.algorithms import BUILT_IN

CONFIGS = Path(__file__).parents[2] / "config"
SMALL = ["--set=policy.learn.batch_size=8", "--set=policy.model.actor_head_hidden_size=8"]


def log(**options):
    return samples.write_d4rl("log.h5", samples.steps(**{"lengths": [6] * 8, **options}))


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("kind", BUILT_IN)
def test_each_policy_trains_from_its_name_alone_or_names_those_that_fit(kind, discrete):
    code, output, errors = command(
        "train", "--data", log(discrete=discrete), "--policy", kind, "--steps", 3, "--out", "run"
    )
    fitting = "bc, discrete_iql, discrete_cql, dt" if discrete else "bc, td3_bc, rebrac, iql, cql, bcq, edac, dt"
    fitting += ", discrete_linear" if discrete else ", flow_bc, fql, linear"
    fitting += ", svg"
    if kind not in fitting.split(", "):
        assert code == 1 and f"These can: {fitting}" in errors and not Path("run").exists()
        return
    assert (code, errors) == (0, "") and "Finished at update 3" in output
    assert saved("run")["ding_ext"]["train_iter"] == 3 and [line["train_iter"] for line in metrics("run")] == [3, 3]
    assert len(load_policy("run").predict(np.zeros((5, 3)))) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set policy.learn.batchsize=3", "Did you mean policy.learn.batch_size?"),
        ("--set policy.learning_rate_actor=1e-3", "Did you mean policy.learn.learning_rate_actor?"),
        ("--set policy.model.actor_head_hiden_size=3", "Did you mean policy.model.actor_head_hidden_size?"),
        ("--set offline.eval_evry=3", "Did you mean offline.eval_every?"),
        ("--set eval_every=3", "Did you mean offline.eval_every?"),
        ("--set policy.learn.alpha=high", "policy.learn.alpha must be a number, not 'high'"),
        ("--set policy.learn=3", "policy.learn holds settings"),
        ("--set offline.held_out=2", "offline.held_out is 2"),
        ("--set policy.model.obs_shape=5", "obs_shape is [5], but the data needs [3]"),
        ("--set seed", "KEY=VALUE"),
        ("--policy td3bc", "Did you mean td3_bc?"),
        ("--steps 0", "--steps"),
        ("--data nothing.h5", "no file or folder"),
        ("--out log.h5/run", "Cannot write the run"),
        ("--env Pendulum-v1", "takes actions from"),
        ("misspelled.yaml", "Did you mean policy.learn.target_theta?"),
        ("misspelled.py", "Did you mean policy.learn.target_theta?"),
        ("twice.yaml", "line 2 is not valid YAML: seed is set twice"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    Path("misspelled.yaml").write_text("policy: {learn: {target_thetta: 0.1}}")
    Path("misspelled.py").write_text(
        "main_config = dict(policy=dict(learn=dict(target_thetta=0.1)))\ncreate_config = {}"
    )
    Path("twice.yaml").write_text("seed: 1\nseed: 2")
    code, _, errors = command("train", "--data", log(), "--policy", "td3_bc", "--steps", 1, *arguments.split())
    assert code and message in errors and len(errors.splitlines()) == 1


def test_a_run_is_never_overwritten_and_resumes_from_its_folder_alone():
    flags = ["train", "--data", log(), "--policy", "td3_bc", "--seed", 3, "--set=policy.learn.alpha=1e-1", *SMALL]
    command(*flags, "--out", "whole", "--steps", 9)
    command(*flags, "--out", "run", "--steps", 4)
    assert "already holds a run" in command(*flags, "--out", "run")[2]
    assert "Resuming after update 4" in command("train", "--resume", "--out", "run", "--steps", 9)[1]
    assert_same_bits(saved("run")["model"], saved("whole")["model"])
    assert saved("run")["ding_ext"]["config"]["policy"]["learn"]["alpha"] == 0.1


def test_a_table_with_a_mapping_and_a_policy_of_ones_own():
    Path("log.csv").write_text(
        "x,choice,profit,terminal\n" + "".join(f"{row},{row % 2},1,{int(row in (1, 4, 11))}\n" for row in range(12))
    )
    Path("custom.py").write_text(
        "from ding.policy import DQNPolicy\nfrom ding.utils import POLICY_REGISTRY\n"
        "POLICY_REGISTRY.register('custom')(type('Custom', (DQNPolicy,), dict(config={}, __module__='custom')))\n"
    )
    Path("config.py").write_text(
        "main_config = dict(policy=dict(type='custom', import_names=['custom']), offline=dict(obs_layout='flat'))"
    )
    mapping = ["--column=obs=x", "--column=action=choice", "--column=reward=profit"]
    assert command("train", "config.py", "--data", "log.csv", *mapping, "--steps", 2, "--out", "run")[::2] == (0, "")
    assert load_policy("run").predict([1, 2]).shape == (2,)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("path", "shapes"),
    [
        *(
            (f"classic_control/cartpole/config/cartpole_{kind}", dict(discrete=True, obs_size=4))
            for kind in ("bc", "cql", "dt")
        ),
        *((f"classic_control/pendulum/config/pendulum_{kind}", dict(action_size=1)) for kind in ("td3_bc", "cql")),
        *(
            (f"d4rl/config/hopper_medium_{kind}", dict(obs_size=11, action_size=3))
            for kind in ("td3bc", "cql", "bcq", "edac", "dt")
        ),
        ("d4rl/config/pen_human_bc", dict(obs_size=45, action_size=24)),
    ],
    ids=lambda value: value.rpartition("/")[2] if isinstance(value, str) else "",
)
def test_dizoos_configs_run_as_they_are(path, shapes):
    config = Path(dizoo.__file__).parent / f"{path}_config.py"
    code, _, errors = command("train", config, "--data", log(**shapes), "--steps", 1, "--out", "run")
    assert code == 0, errors
    assert len(load_policy("run").predict(np.zeros((2, shapes.get("obs_size", 3))))) == 2


@pytest.mark.sampled
@pytest.mark.parametrize("config", sorted(CONFIGS.iterdir()), ids=lambda path: path.stem)
def test_our_configs_run_on_a_log_from_their_environment(config):
    env_id = {"pendulum": "Pendulum-v1", "cartpole": "CartPole-v1", "d4rl": "Hopper-v5"}[config.stem.partition("_")[0]]
    env, rows = gymnasium.make(env_id, max_episode_steps=15), []
    env.action_space.seed(0)
    obs = env.reset(seed=0)[0]
    for _ in range(90):
        next_obs, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
        rows.append(dict(obs=obs, action=action, reward=reward, terminated=terminated, truncated=truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    samples.write_d4rl("log.h5", {name: [row[name] for row in rows] for name in rows[0]})
    flags = ["--data", "log.h5", "--env", env_id, "--steps", 1, "--out", "run", "--set=offline.eval_episodes=1"]
    code, _, errors = command("train", config, *flags)
    assert code == 0, errors
    assert np.isfinite(metrics("run")[-1]["eval/episode_return"])


def test_inspect_and_convert():
    columns = samples.steps([6] * 8)
    columns["obs"][:, 1] = columns["next_obs"][:, 1] = 7
    assert command("convert", samples.write_d4rl("log.h5", columns), "converted")[0] == 0
    for path, kind in (("log.h5", "D4RL HDF5"), ("converted", "ding_ext dataset")):
        found = json.loads(command("inspect", path, "--json")[1])
        assert [found[key] for key in ("format", "episodes", "transitions", "terminated")] == [kind, 8, 48, 4]
        assert found["return_mean"] == pytest.approx(columns["reward"].sum() / 8)
        assert found["warnings"] == ["obs never changes at index 1."] and sum(found["return_histogram"]["counts"]) == 8
        assert "8: 4 terminated, 4 truncated" in command("inspect", path)[1]


def test_a_name_in_a_file_cannot_act_on_the_terminal():
    Path("log.jsonl").write_text(json.dumps({"obs": {"\x1b[2Jx": 1}, "action": 0, "reward": 0, "done": True}))
    assert r"obs/\x1b[2Jx" in command("inspect", "log.jsonl")[1]


def test_a_launched_job_stays_on_loopback_saves_on_sigterm_and_gives_one_processs_weights():
    flags = ["train", "--data", log(), "--policy", "td3_bc", *SMALL, "--set=offline.checkpoint_every=5"]
    with ding_ext(
        *flags, "--out", "run", "--steps", 10**6, "--evaluators", 1, "--fetchers", 1, GLOO_SOCKET_IFNAME=None
    ) as job:
        job.wait_until(lambda: list(Path("run/ckpt").glob("iteration_*")))
        listening = [
            each.laddr.ip
            for process in job.alive()
            for each in process.net_connections()
            if each.status == psutil.CONN_LISTEN
        ]
        job.process.send_signal(signal.SIGTERM)
        assert job.wait(30) == 128 + signal.SIGTERM
        assert job.output.count("error:") == 1 and "Stopped by SIGTERM" in job.output and "Traceback" not in job.output
    assert set(listening) == {"127.0.0.1"}
    stopped = max(int(path.name.split("_")[1].split(".")[0]) for path in Path("run/ckpt").glob("iteration_*"))
    assert f"after update {stopped}." in job.output
    command(*flags, "--out", "alone", "--steps", stopped)
    assert_same_bits(saved("run", f"iteration_{stopped}")["model"], saved("alone")["model"])


@pytest.mark.parametrize("victim", ["launcher", "node"])
@pytest.mark.slow
def test_a_launched_job_leaves_nothing_when_a_process_is_killed(victim):
    flags = ["--data", log(), "--policy", "td3_bc", *SMALL, "--out", "run", "--steps", 10**6, "--learners", 2]
    with ding_ext("train", *flags, fresh=victim == "launcher") as job:
        job.wait_until(lambda: Path("run/metrics.jsonl").exists() and pipelines.metrics("run"))
        last_node = max(job.alive(), key=lambda process: process.pid)
        (last_node if victim == "node" else job.process).kill()
        assert job.wait(30) != 0
        assert ("Node 1 (learner) died" if victim == "node" else "launcher") in job.output
