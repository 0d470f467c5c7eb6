"""collect, evaluate and report."""

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import gymnasium
import jobs
import numpy as np
import pipelines
import pytest
from commands import refuse, succeed

from ding_ext import load_dataset, load_policy
from ding_ext.settings import ESTIMATORS

pytestmark = pytest.mark.xdist_group("evaluate")


def train(log, policy, out, *flags):
    cadence = ("--set", "offline.eval_every=10", "--set", "offline.checkpoint_every=10", "--set", "offline.log_every=5")
    quick = ("--set", "offline.fqe_steps=100", "--set", f"policy{'.learn' * (policy == 'iql')}.discount_factor=0.9")
    quick += ("--set", "offline.model_steps=50")
    succeed("train", "--data", log, "--policy", policy, "--out", out, "--steps", 20, *cadence, *quick, *flags)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("evaluate")
    succeed("collect", "CartPole-v1", home / "cartpole.hdf5", "--episodes", 80)
    succeed("collect", "Pendulum-v1", home / "pendulum", "--episodes", 6)
    train(home / "cartpole.hdf5", "bc", home / "<script>")
    train(home / "pendulum", "iql", home / "iql")
    return home


@pytest.mark.parametrize(
    ("env", "target"), [("Pendulum-v1", "a.npz"), ("Blackjack-v1", "b.h5"), ("FrozenLake-v1", "c")]
)
def test_collect_records_exactly_the_steps_asked_for(env, target):
    succeed("collect", env, target, "--steps", 450)
    log, space = load_dataset(target), gymnasium.make(env).action_space
    assert len(log) == 450 and np.allclose(log[:]["action_logp"].exp(), 1 / getattr(space, "n", 4))
    assert "exists already" in refuse("collect", env, target)


def test_collected_steps_follow_the_environments_physics(home):
    log, env = load_dataset(home / "cartpole.hdf5"), gymnasium.make("CartPole-v1").unwrapped
    for row in (log[index] for index in range(200)):
        env.reset()
        env.state = row["obs"].numpy().astype(float)
        following, reward, terminated, *_ = env.step(int(row["action"]))
        assert np.allclose(following, row["next_obs"], atol=1e-5) and (reward, terminated) == (
            row["reward"],
            row["done"],
        )
    assert len(log.episode_lengths) == 80


def test_a_noisy_policys_probabilities(home):
    succeed("collect", "CartPole-v1", "log", "--policy", home / "<script>", "--noise", 0.4, "--episodes", 60)
    batch = load_dataset("log")[:]
    greedy = load_policy(home / "<script>").predict(batch["obs"]) == batch["action"].numpy()
    assert np.allclose(batch["action_logp"].exp(), np.where(greedy, 0.8, 0.2)) and abs(greedy.mean() - 0.8) < 0.05


@pytest.mark.parametrize(
    ("run", "env", "noise"),
    [("<script>", "CartPole-v1", None), ("iql", "Pendulum-v1", None), ("iql", "Pendulum-v1", 0.3)],
)
@pytest.mark.slow
def test_a_policy_weighs_its_own_log_by_1(home, run, env, noise):
    succeed(
        "collect",
        env,
        "log",
        "--seed=1000",  # episodes that start as those of training do are left out
        "--policy",
        home / run,
        "--episodes",
        12,
        *(["--noise", noise] if noise else ["--explore"]),
    )
    flags = ["--set", "offline.eval_mode=exploration", "--set", f"offline.eval_noise={noise}"]
    found = succeed("evaluate", home / run, "--data", "log", "--json", *flags)
    for name in ("is", "wis", "pdis", "wpdis"):
        assert found["estimates"][name]["value"] == pytest.approx(found["logged_return"]["value"], rel=1e-3)
        assert found["estimates"][name]["effective_episodes"] == pytest.approx(12, rel=1e-3)


def test_evaluate_finds_the_held_out_episodes_and_ranks_checkpoints(home):
    run = home / "<script>"
    found = succeed("evaluate", run, "--json")
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert found["metrics"] == pytest.approx({name: last[f"eval/{name}"] for name in ("total_loss", "action_match")})
    assert found["estimates"]["fqe"]["low"] < found["estimates"]["fqe"]["value"] < found["estimates"]["fqe"]["high"]
    ranked = succeed("evaluate", run, "--by", "fqe", "--json")
    values = [each["estimates"]["fqe"]["value"] for each in ranked["checkpoints"]]
    assert ranked["ranked_by"] == "fqe" and len(values) == 2 and values[0] >= values[1]
    text = succeed("evaluate", run, "--by", "total_loss", "--verbose")
    assert "lowest total_loss" in text and "Not supported" in text and "The log itself" in text


@pytest.mark.slow
def test_one_episode_gets_no_interval(home):
    text = succeed("evaluate", home / "iql", "--verbose")
    assert "on 1 episode\n" in text and "(no interval from one episode)" in text and "and has 1." in text


@pytest.mark.slow
def test_the_estimators_run_on_rllibs_logged_probabilities(public_data):
    log = public_data / "rllib/cartpole_parquet"
    train(log, "bc", "run", "--steps", 300)
    found = succeed("evaluate", "run", "--data", log, "--json", "--set", "offline.eval_mode=exploration")["estimates"]
    assert set(found) == set(ESTIMATORS) and all(np.isfinite(each["value"]) for each in found.values())
    assert found["wpdis"]["behaviour"] == "logged" and found["wpdis"]["value"] == pytest.approx(10, abs=0.1)


def test_the_report_is_self_contained_and_names_stay_text(home):
    succeed("report", home / "<script>", home / "iql")
    tags, text = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        text.append,
    )
    parser.feed((home / "<script>/report.html").read_text())
    assert text.count("<script>") >= 2 and "iql" in text and not {"script", "link"} & {tag for tag, _ in tags}
    images = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(images) > 8 and all(source.startswith("data:image/svg") for source in images)


def test_a_log_that_has_changed_or_gone_is_named_and_the_report_still_has_curves():
    succeed("collect", "CartPole-v1", "log.npz", "--episodes", 10)
    train("log.npz", "bc", "run")
    Path("log.npz").unlink()
    assert "log.npz" in refuse("evaluate", "run")
    succeed("report", "run")
    assert "could not be scored" in (page := Path("run/report.html").read_text()) and "action_match" in page
    succeed("collect", "CartPole-v1", "log.npz", "--episodes", 10, "--seed", 1)
    assert "has changed" in refuse("evaluate", "run")


def test_mistakes(home):
    assert "trained on batches" in refuse("evaluate", home / "iql", "--data", home / "cartpole.hdf5")
    assert "no checkpoint named" in refuse("evaluate", home / "iql", "--checkpoint", "second")
    assert "cannot set" in refuse("evaluate", home / "iql", "--set", "policy.nstep=3")
    assert "does not match" in refuse("collect", "CartPole-v1", "log", "--policy", home / "iql")
    assert "cannot make" in refuse("collect", "Nothing-v0", "log")
    np.savez("more.npz", obs=np.zeros((3, 4)), action=[0, 1, 2], reward=[1, 1, 1], done=[0, 0, 1])
    assert "has action 2" in refuse("evaluate", home / "<script>", "--data", "more.npz")
    shutil.copytree(home / "iql", "newer")
    Path("newer/run.json").write_text('{"version": 99}')
    assert all("run format 99" in refuse(command, "newer") for command in ("evaluate", "report"))


def test_the_verdict_comes_first_and_both_sides_have_the_users_horizon_and_discount(home):
    flags = "evaluate", home / "<script>", "--horizon", 5, "--discount", 0.5
    found = succeed(*flags, "--json")
    # No random CartPole falls within five steps, so every policy earns the same.
    assert found["estimate"]["log"] == pytest.approx(31 / 16) == found["logged_return"]["value"]
    assert found["estimate"]["value"] == pytest.approx(31 / 16, abs=0.2)
    gain = found["improvement"]
    assert gain["low"] <= 0 <= gain["high"] and gain["verdict"] == "unclear" and gain["warnings"]
    assert succeed(*flags).startswith("Verdict: unclear.") and "over 5 steps, discounted by 0.5" in succeed(*flags)


@pytest.mark.slow
def test_a_played_return_stands_beside_the_logs_undiscounted_one(home):
    train(home / "pendulum", "iql", "run", "--env=Pendulum-v1", "--set=offline.eval_episodes=1", "--steps=10")
    succeed("report", "run")
    card = " ".join(Path("run/report.html").read_text().split())
    own = re.search(r"undiscounted\. The log's own episodes earned \N{MINUS SIGN}([\d,.]+), likewise", card)[1]
    training = load_dataset(home / "pendulum").split(0.1)[0]
    assert -float(own.replace(",", "")) == pytest.approx(training.episode_returns.mean(), abs=1)


@pytest.mark.slow
def test_a_report_pools_seeds_and_gives_scores(home):
    runs = {f"{rate}-{seed}": (rate, seed) for rate in (0.001, 0.01) for seed in (0, 1)}
    for run, (rate, seed) in runs.items():
        own = f"--set=policy.learn.learning_rate={rate}", f"--seed={seed}", "--set=offline.score_range=[0,50]"
        train(
            home / "cartpole.hdf5", "bc", run, "--steps=10", "--env=CartPole-v1", "--set=offline.eval_episodes=2", *own
        )
    succeed("report", *runs, "--out=page.html", "--discount=1", "--horizon=20")
    table = Path("page.html").read_text().partition("<h2>Ranking")[2].partition("</table>")[0]
    rows = [
        [re.sub("<.*?>", "", cell) for cell in re.findall(r"(?s)<td.*?</td>", row)] for row in table.split("<tr")[2:]
    ]
    played = {run: pipelines.metrics(run, "eval")[-1]["eval/episode_return"] for run in runs}
    means = {f"bc learning_rate={rate}": (played[f"{rate}-0"] + played[f"{rate}-1"]) / 2 for rate in (0.001, 0.01)}
    assert {row[0]: (int(row[1]), float(row[5]), float(row[6])) for row in rows} == {
        name: (2, pytest.approx(mean, rel=1e-3), pytest.approx(2 * mean, abs=0.06)) for name, mean in means.items()
    }


@pytest.mark.slow
def test_metrics_go_to_weights_and_biases(home):
    """Its offline file is read by its own reader."""
    from wandb.proto.wandb_internal_pb2 import Record
    from wandb.sdk.internal.datastore import DataStore

    flags = "--data", home / "cartpole.hdf5", "--policy=bc", "--out=run", "--steps=10", "--set=offline.wandb=trial"
    variables = dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CACHE_DIR=str(Path("cache").absolute()))
    with jobs.ding_ext("train", *flags, "--set=offline.log_every=5", fresh=True, **variables) as command:
        assert command.wait() == 0, command.output
    store, sent = DataStore(), []
    store.open_for_scan(str(next(Path("run").glob("wandb/offline-*/*.wandb"))))
    while data := store.scan_data():
        row = {
            each.key or each.nested_key[0]: json.loads(each.value_json) for each in Record.FromString(data).history.item
        }
        sent += [{name: value for name, value in row.items() if not name.startswith("_")}] if row else []
    assert sent == pipelines.metrics("run") and len(sent) == 3
