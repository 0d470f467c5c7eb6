"""Has a release store tiny runs, a sweep, online steps and a dataset, and records what that release makes of them.

    PYTHONPATH=UNPACKED_RELEASE python scripts/write_release_fixtures.py COMMIT

It writes test/formats/COMMIT, once for each release, and uses only the public names and the command:

- `stored.tar.xz`: the logs, and what the release stored.
- `expected.json`: each run's calls with their answers, as it was stored and after it was resumed.
- `docs.json`: the code blocks of the release's README and docs.
"""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
import yaml
from ding.framework import OfflineRLContext, task

import ding_ext

FORMATS = Path(__file__).absolute().parents[1] / "test/formats"
STORED_STEPS = 3
RESUMED_STEPS = 6
#: Its Decision Transformer learned from scaled returns, and was prompted with raw ones.
PROMPTS_UNSCALED = "119fac9"

HEADS = {"model.actor_head_hidden_size": 8, "model.critic_head_hidden_size": 8}
LAYERS = {"model.hidden_sizes": [8]}
DT = {"model.h_dim": 8, "model.n_blocks": 1, "model.context_len": 3, "warmup_steps": 2, "learning_rate": 0.03}
#: The settings that make each algorithm small.
SMALL = {
    "bc": {"model.actor_head_hidden_size": 8},
    "discrete_bc": {"model.encoder_hidden_size_list": [8]},
    "td3_bc": HEADS,
    "rebrac": LAYERS,
    "iql": LAYERS,
    "discrete_iql": {**LAYERS, "learn.average_rate": 0.5},
    "cql": HEADS,
    "discrete_cql": {"model.encoder_hidden_size_list": [8], "model.num_quantiles": 3, "learn.target_update_freq": 2},
    "bcq": {name: [8, 8] for name in (*HEADS, "model.vae_hidden_dims")},
    "edac": {**HEADS, "model.ensemble_num": 2},
    "dt": DT,
    "discrete_dt": DT,
    "flow_bc": {"model.width": 8, "model.blocks": 1, "learn.average_rate": 0.5},
    "fql": LAYERS,
}
CLINIC = (
    "--column=episode=patient --column=step=day --column=action=dose --column=cost=bill "
    "--column=action_mask=allowed --column=obs=ward,age,smoker,fever"
)
ONLINE = "--env=Pendulum-v1 --set=offline.online_warm_up=8 --set=offline.eval_episodes=1"
#: The runs that the command makes, as name: (algorithm, log, further flags).
BY_COMMAND = {
    **{name: (name, "discrete.npz" if "discrete" in name else "continuous.npz", "") for name in SMALL},
    "table": ("discrete_iql", "clinic.csv", CLINIC),
    "converted": ("discrete_cql", "clinic", ""),
    "init_from": ("discrete_iql", "next-month.csv", "--init-from=table"),
    "float64": ("bc", "seconds.csv", "--column=obs=seconds,level"),
    "dates": ("discrete_bc", "dates.csv", "--column=obs=date,opened,level"),
    "whole_number": ("discrete_iql", "stock.csv", "--column=obs=stock"),
    "bandit": ("discrete_iql", "offers.csv", "--bandit --column=obs=device,level"),
    "pictures": ("bc", "pictures.npz", ""),
    "frame_stack": ("iql", "continuous.npz", "--set=offline.frame_stack=2"),
    "chunks": ("fql", "continuous.npz", "--set=offline.action_chunk=3 --set=offline.chunk_steps=2"),
    "n_step": ("td3_bc", "continuous.npz", "--set=policy.nstep=3"),
    "own_rewards": ("rebrac", "continuous.npz", "--set=offline.reward_scale=0.5 --set=offline.reward_shift=-1"),
    "multi_discrete": ("discrete_cql", "switches.npz", ""),
    "mix": ("iql", "continuous.npz", "--data=logs/days/day0.npz --mix=0.25,0.75"),
    "stream": ("iql", "days", "--stream --set=offline.stream_workers=0 --set=offline.stream_group=2"),
    "online": ("rebrac", "pendulum.npz", f"{ONLINE} --online-steps=18"),
}
#: These ran to their end, and are resumed with more steps. Ctrl-C stopped the command's other runs.
FINISHED = ("table", "bandit", "pictures", "chunks", "n_step", "stream")
#: The runs that a script makes, as name: the form in which it hands over continuous.npz.
BY_SCRIPT = {"dict_obs": "dict", "tuple_obs": "tuple", "iterator": "iterator"}
SCRIPT_SETTINGS = {"hidden_sizes": [8], "batch_size": 8, "seed": 1}
EVALUATED = ("table", "bandit", "n_step", "stream")
QUICK_ESTIMATES = ["--set=offline.fqe_steps=2", "--set=offline.model_steps=2"]


def command(*arguments):
    """Run `ding-ext` in this process, and return what it printed."""
    (script,) = entry_points(group="console_scripts", name="ding-ext")
    printed = io.StringIO()
    with mock.patch.object(sys, "argv", ["ding-ext", *arguments]), contextlib.redirect_stdout(printed):
        script.load()()
    return printed.getvalue()


def episodes(random, count, length=10):
    """The columns of a log whose features, actions and rewards all need scaling. Odd episodes terminate."""
    paths = random.normal([1, -20, 300], [2, 5, 50], (count, length + 1, 3)).astype("f4")
    obs = paths[:, :-1].reshape(-1, 3)
    episode, step = np.divmod(np.arange(len(obs)), length)
    action = np.tanh((obs[:, :2] - [1, -20]) / 3 + random.normal(0, 0.2, (len(obs), 2))) * [2, 5] + [0, 10]
    return {
        "obs": obs,
        "action": action.astype("f4"),
        "reward": random.normal(0.02, 0.05, len(obs)).astype("f4"),
        "next_obs": paths[:, 1:].reshape(-1, 3),
        "terminated": (step == length - 1) & (episode % 2 == 1),
        "truncated": (step == length - 1) & (episode % 2 == 0),
    }


def clinic(random, patients):
    """Text categories, gaps, a mask of labels, named actions and a cost."""
    patient, day = np.divmod(np.arange(patients * 6), 6)
    fever = random.normal(38, 1, len(day)).round(1)
    allowed = random.choice(["none|low", "low|high", "none|low|high"], len(day))
    return pd.DataFrame(
        {
            "patient": [f"p{each:02}" for each in patient],
            "day": day,
            "ward": random.choice(["east", "North", "Süd"], len(day)),
            "age": 20 + 3 * patient,
            "smoker": patient % 3 == 0,
            "fever": np.where(random.random(len(day)) < 0.2, np.nan, fever),
            "allowed": allowed,
            "dose": [random.choice(each.split("|")) for each in allowed],
            "bill": random.integers(10, 400, len(day)) / 2,
            "terminated": day == 5,
        }
    )


def table(random, **columns):
    """Twelve episodes of ten steps."""
    episode, step = np.divmod(np.arange(120), 10)
    reward = random.normal(1, 3, 120).round(2)
    return pd.DataFrame({"episode": episode, "step": step, **columns, "reward": reward, "terminated": step == 9})


def write_logs():
    random = np.random.default_rng(0)
    Path("logs/days").mkdir(parents=True)
    steps = episodes(random, 12)
    np.savez("logs/continuous.npz", **steps)
    np.savez("logs/discrete.npz", **{**steps, "action": np.digitize(steps["action"][:, 0], [-0.7, 0.7])})
    np.savez("logs/switches.npz", **{**steps, "action": (steps["action"] > [0, 10]) * [1, 2]})
    for day in range(4):
        np.savez(f"logs/days/day{day}.npz", **episodes(random, 3))

    pictures = np.zeros((120, 32, 32, 3), np.uint8)
    for picture, left in zip(pictures, (steps["action"][:, 0] * 6 + 12).astype(int), strict=True):
        picture[8:16, left : left + 8] = 255, 128, 30
    rest = {name: values for name, values in steps.items() if not name.endswith("obs")}
    np.savez_compressed("logs/pictures.npz", obs=pictures, **rest)

    clinic(random, 20).to_csv("logs/clinic.csv", index=False)
    clinic(random, 12).iloc[:, ::-1].to_csv("logs/next-month.csv", index=False)
    command("convert", "logs/clinic.csv", "logs/clinic", *CLINIC.split())

    level = random.normal(size=120).round(3)
    seconds = 1.7e9 + random.integers(0, 200, 120) / 4  # float32 would merge them
    table(random, seconds=seconds, level=level, action=level / 2).to_csv("logs/seconds.csv", index=False)
    dates = random.choice(["2025-03-01", "2025-03-02", "2025-03-04", "2025-04-30"], 120)
    times = random.choice(["2025-03-01 08:30:00", "2025-03-01 17:00:00", "2025-06-14 23:15:00"], 120)
    table(random, date=dates, opened=times, level=level, action=(level > 0) * 1).to_csv("logs/dates.csv", index=False)
    stock = random.choice([0, 2, 5, 10, 20], 120)
    table(random, stock=stock, action=np.where(stock < 12, "reorder", "hold")).to_csv("logs/stock.csv", index=False)
    offers = table(
        random, device=random.choice(["phone", "desk"], 120), level=level, action=random.choice([5, 20], 120)
    )
    offers = offers.drop(columns=["episode", "step", "terminated"]).assign(propensity=0.5)
    offers.to_csv("logs/offers.csv", index=False)
    command("collect", "Pendulum-v1", "logs/pendulum.npz", "--episodes=2")


def in_form(obs, form):
    parts = obs[:, :2], obs[:, 2:]
    return {"dict": {"joints": parts[0], "grip": parts[1]}, "tuple": parts, "iterator": obs}[form]


def train_by_script(name, steps, **settings):
    form = BY_SCRIPT[name]
    columns = dict(np.load("logs/continuous.npz"))
    columns.update({key: in_form(columns[key], form) for key in ("obs", "next_obs")})
    dataset = ding_ext.OfflineDataset.from_arrays(**columns)
    cfg, policy = ding_ext.make_policy("iql", dataset, exp_name=name, **SCRIPT_SETTINGS, **settings)
    with task.start(ctx=OfflineRLContext()):
        if form == "iterator":
            batches = [{key: values[row : row + 8] for key, values in columns.items()} for row in range(0, 40, 8)]
            task.use(ding_ext.OfflineStreamFetcher(cfg, batches))
        else:
            task.use(ding_ext.OfflineMemoryDataFetcher(cfg, dataset))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        task.use(ding_ext.OfflineCheckpointer(cfg, policy))
        task.run(max_step=steps)


@contextlib.contextmanager
def interrupted_at(update):
    """Press Ctrl-C during that update."""
    train = ding_ext.OfflineTrainer.__call__

    def train_and_interrupt(trainer, ctx):
        train(trainer, ctx)
        if ctx.train_iter == update:
            signal.raise_signal(signal.SIGINT)

    with mock.patch.object(ding_ext.OfflineTrainer, "__call__", train_and_interrupt):
        try:
            yield
        except SystemExit as end:
            if end.code != 130:
                raise
        else:
            raise RuntimeError(f"The run ended before update {update}.")


def train_by_command(name):
    algorithm, log, further = BY_COMMAND[name]
    kind = {"discrete_bc": "bc", "discrete_dt": "dt"}.get(algorithm, algorithm)
    settings = {**SMALL[algorithm], "batch_size" if kind == "dt" else "learn.batch_size": 8}
    for rate in re.findall(r"\blearn\.learning_rate\w*", command("settings", kind)):
        settings[rate] = 0.01  # so that a few updates move the weights by far more than the tests' tolerance
    flags = [f"--set=policy.{key}={value}" for key, value in settings.items()] + further.split()
    flags += [f"--data=logs/{log}", f"--policy={kind}", f"--out={name}"]
    if name in FINISHED:
        command("train", *flags, f"--steps={STORED_STEPS}")
    else:
        with interrupted_at(RESUMED_STEPS + 4 if name == "online" else STORED_STEPS):
            command("train", *flags, f"--steps={RESUMED_STEPS}")


def rows_for(name):
    """What the run's policy is asked about: a table's rows, an array, or the name of a log whose first rows to take."""
    log = BY_COMMAND[name][1] if name in BY_COMMAND else "continuous.npz"
    if log == "pictures.npz":
        return f"logs/{log}"
    if log == "stock.csv":
        return [{"stock": stock} for stock in (0, 2, 5, 6, 10, 20)]
    if log.endswith((".csv", "clinic")):
        rows = pd.read_csv(Path("logs", log).with_suffix(".csv")).head(12)
        return json.loads(rows.to_json(orient="records"))
    obs = np.load("logs/days/day0.npz" if log == "days" else f"logs/{log}")["obs"][:12]
    return (obs.reshape(6, 2, 3) if name == "frame_stack" else obs).tolist()


def answers(name, checkpoint, release):
    """Each call that is made of the run's policy, in order, with its result."""
    rows = rows_for(name)
    if isinstance(rows, str):
        obs = np.load(rows)["obs"][:12]
    else:
        obs = rows if isinstance(rows[0], dict) else np.array(rows, "f4")
    obs = in_form(obs, BY_SCRIPT[name]) if name in BY_SCRIPT else obs
    policy = ding_ext.load_policy(name, checkpoint)
    config = yaml.safe_load(Path(name, "config.yaml").read_text())["policy"]
    calls = [("predict", {})]
    if config["type"] == "dt":
        calls += [("predict", {"reward": [reward] * len(rows)}) for reward in (0.1, -0.2, 0.3)]
        calls += [("predict", {"target_return": -0.3}), ("predict", {"reward": [0.2] * len(rows)})]
    elif config["type"] in ("flow_bc", "fql"):
        shape = ding_ext.load_policy(name, checkpoint).predict(obs).shape
        calls += [("predict", {"noise": np.random.default_rng(0).normal(size=shape).round(2).tolist()})]
    elif policy.actions:
        calls += [("action_values", {})]

    found = []
    for method, keywords in calls:
        passed = keywords
        if config["type"] == "dt" and release == PROMPTS_UNSCALED:
            scale = json.loads(config["schema"])["reward_scale"]
            assert abs(scale - 1) > 0.5, "The fixture would not tell scaled returns from raw ones."
            raw = keywords or {"target_return": config["rtg_target"]}
            passed = {key: np.multiply(value, scale).tolist() for key, value in raw.items()}
        result = getattr(policy, method)(obs, **passed)
        found.append({"method": method, "keywords": keywords, "result": result.tolist()})
    return found


def some_weights(run):
    """Up to eight values of each tensor."""
    model = torch.load(Path(run, "ckpt/final.pth.tar"), weights_only=True)["model"]
    spread = {name: each.flatten()[:: -(-each.numel() // 8)] for name, each in model.items()}
    return {name: each.double().round(decimals=7).tolist() for name, each in spread.items()}


def transitions(path):
    rows = ding_ext.load_dataset(path)[:]
    return {name: values.tolist() for name, values in rows.items() if isinstance(values, torch.Tensor)}


def without(prefix, value):
    if isinstance(value, str):
        return value.replace(prefix, "")
    if isinstance(value, dict):
        for key in value:  # in place, as a state_dict has attributes too
            value[key] = without(prefix, value[key])
    if isinstance(value, list | tuple):
        return type(value)(without(prefix, each) for each in value)
    return value


def make_paths_relative():
    """So that the fixtures open from any folder that they are copied to."""
    prefix = f"{Path.cwd()}/"
    for path in (each for each in Path().rglob("*") if each.is_file()):
        if prefix.encode() not in path.read_bytes():
            continue
        if path.name.endswith(".pth.tar"):
            torch.save(without(prefix, torch.load(path, weights_only=True)), path)
        else:
            path.write_text(path.read_text().replace(prefix, ""))


def store_sweeps():
    """One that ended, with episodes played, and one that Ctrl-C stopped in its second run."""
    flags = "--data=logs/pendulum.npz --policy=iql --grid=learning_rate_actor=0.001,0.003 --jobs=1 --horizon=10"
    flags = [*flags.split(), "--set=policy.model.hidden_sizes=[8]", "--set=policy.learn.batch_size=8", *QUICK_ESTIMATES]
    command("sweep", *flags, "--out=sweep", "--steps=3", "--env=Pendulum-v1", "--episodes=2")

    flags += ["--out=stopped_sweep", "--steps=100", "--set=offline.checkpoint_every=20"]
    with subprocess.Popen([sys.executable, "-m", "ding_ext", "sweep", *flags]) as sweep:
        while sweep.poll() is None and len({path.parent for path in Path("stopped_sweep").glob("*/ckpt/*.tar")}) < 2:
            time.sleep(0.005)
        sweep.send_signal(signal.SIGINT)
    assert len(list(Path("stopped_sweep").glob("*/ckpt/final.pth.tar"))) == 1, "Ctrl-C came too late."


def store():
    write_logs()
    for name in BY_COMMAND:
        train_by_command(name)
    for name in BY_SCRIPT:
        train_by_script(name, STORED_STEPS)
    store_sweeps()
    make_paths_relative()


def pack(archive):
    """Without TensorBoard's files, which are named after the host."""

    def anonymous(member):
        if Path(member.name).name.startswith("events."):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(Path().iterdir()):
            packed.add(path, filter=anonymous)


def last_checkpoint(run):
    names = [path.name.removesuffix(".pth.tar") for path in Path(run, "ckpt").glob("*.pth.tar")]
    if "final" in names:
        return "final"
    return f"iteration_{max(int(name.removeprefix('iteration_')) for name in names if name != 'best')}"


def record_run(name, release):
    checkpoint = last_checkpoint(name)
    run = {
        "checkpoint": checkpoint,
        "rows": rows_for(name),
        "actions": ding_ext.load_policy(name, checkpoint).actions,
        "stored": answers(name, checkpoint, release),
    }
    if name in BY_SCRIPT:
        run["script"] = {"form": BY_SCRIPT[name], "settings": SCRIPT_SETTINGS, "steps": RESUMED_STEPS}
        train_by_script(name, RESUMED_STEPS, resume=True)
    else:
        run["flags"] = [f"--steps={RESUMED_STEPS}"] if name in FINISHED else []
        command("train", "--resume", f"--out={name}", *run["flags"])
    return {**run, "resumed": answers(name, "final", release), "weights": some_weights(name)}


def record_evaluation(name):
    """The figures that follow from the weights and the held-out episodes alone. Estimates may improve."""
    printed = json.loads(command("evaluate", name, "--json", *QUICK_ESTIMATES))
    return {key: printed[key] for key in ("train_iter", "horizon", "discount", "objective", "metrics")}


def record_sweep(name, *flags):
    command("sweep", "--resume", f"--out={name}", *flags)
    played = json.loads(Path(name, "sweep.json").read_text())["played"]
    runs = sorted(path.parent for path in Path(name).glob("*/run.json"))
    return {"flags": flags, "played": played, "weights": {run.name: some_weights(run) for run in runs}}


def record(release):
    """Use and resume the fixtures, as the tests will."""
    datasets = {path: transitions(path) for path in ("logs/clinic", "online/online")}
    evaluated = {name: record_evaluation(name) for name in EVALUATED}
    runs = {name: record_run(name, release) for name in [*BY_COMMAND, *BY_SCRIPT]}
    runs["online"]["steps"] = transitions("online/online")
    sweeps = {"sweep": record_sweep("sweep", "--episodes=4"), "stopped_sweep": record_sweep("stopped_sweep")}
    return without(f"{Path.cwd()}/", {"datasets": datasets, "evaluated": evaluated, "runs": runs, "sweeps": sweeps})


def code_blocks():
    """The Python and shell blocks of each page, in order. A pipeline in a text block is a fragment of a script."""
    root = Path(ding_ext.__file__).parents[1]
    pages = {}
    for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        for language, code in re.findall(r"(?s)```(\w+)\n(.*?)```", page.read_text()):
            if language != "text" or "task.use(" in code:
                kind = "fragment" if language == "text" else language
                pages.setdefault(page.name, []).append({"kind": kind, "lines": code.splitlines()})
    return pages


def main(release):
    target = FORMATS / release
    if target.exists():
        sys.exit(f"{target} exists. A release's fixtures are written once.")
    with tempfile.TemporaryDirectory() as scratch:
        first, second, written = (Path(scratch, name) for name in ("first", "second", "written"))
        first.mkdir()
        written.mkdir()
        os.chdir(first)
        store()
        pack(written / "stored.tar.xz")
        with tarfile.open(written / "stored.tar.xz") as packed:
            packed.extractall(second, filter="data")
        os.chdir(second)
        shutil.rmtree(first)  # a path that still leads there must fail
        (written / "expected.json").write_text(json.dumps(record(release)) + "\n")
        (written / "docs.json").write_text(json.dumps(code_blocks(), indent=1) + "\n")
        shutil.copytree(written, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
