import os
import resource
import signal
from pathlib import Path

import pipelines
import pytest
import samples
import torch
import yaml
from ding.policy import TD3BCPolicy
from pipelines import assert_same_bits, crash_at, metrics, saved, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ding_ext import OfflineError
from ding_ext.run.folder import RunFolder

OFTEN = {"offline.checkpoint_every": 2, "offline.eval_every": 3, "offline.log_every": 5, "offline.keep_checkpoints": 3}
RESUME = {**OFTEN, "offline.resume": True}


def train(steps, settings, **options):
    return pipelines.train("td3_bc", steps, settings, save=True, **options)


def crash(train_iter):
    with pytest.raises(ZeroDivisionError):
        train(12, OFTEN, then=crash_at(train_iter))


def undisturbed():
    return weights(train(12, {**OFTEN, "exp_name": "undisturbed"})[0])


def files(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_what_a_runs_folder_holds():
    outputs = []
    policy, _ = train(11, OFTEN, then=lambda ctx: outputs.append(ctx.train_output))
    names = ["best", "final", "iteration_10", "iteration_6", "iteration_8"]
    assert sorted(os.listdir("run/ckpt")) == [f"{name}.pth.tar" for name in names]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["policy"]["learn"]["batch_size"] == 16
    assert [line["train_iter"] for line in metrics("run")] == [3, 5, 6, 9, 10, 11, 11]
    assert metrics("run", "train/")[0]["train/actor_loss"] == (outputs[1]["actor_loss"] + outputs[3]["actor_loss"]) / 2
    stock = TD3BCPolicy(policy.cfg, enable_field=["learn", "eval"])
    stock.learn_mode.load_state_dict(saved("run"))
    assert_same_bits(weights(stock), weights(policy))


def test_the_best_checkpoint_holds_the_weights_that_scored_best():
    history = {}
    settings = {"offline.eval_every": 1, "policy.learn.learning_rate": 0.3}
    cfg, policy, training, held_out = pipelines.set_up("bc", settings)
    parts = [
        (pipelines.OfflineMemoryDataFetcher, training),
        (pipelines.OfflineTrainer, policy),
        (pipelines.OfflineEvaluator, policy, held_out),
        (pipelines.OfflineCheckpointer, policy),
    ]
    note = lambda ctx: history.update({ctx.eval_value: weights(policy)})  # noqa: E731
    ctx = pipelines.run(12, lambda: [*(kind(cfg, *arguments) for kind, *arguments in parts), note])
    assert ctx.eval_value < max(history)
    assert_same_bits(saved("run", "best")["model"], history[max(history)])


@pytest.mark.parametrize("step", [1, 4, 7, 12])
@pytest.mark.filterwarnings("ignore:.*Starting afresh")
def test_resuming_doubles_no_line_and_no_event(step):
    crash(step)
    policy, ctx = train(12, RESUME)
    assert_same_bits(weights(policy), undisturbed())
    assert (ctx.train_iter, ctx.trained_env_step, ctx.train_epoch) == (12, 192, 0)
    assert metrics("run") == metrics("undisturbed")
    events = EventAccumulator("run").Reload().Scalars("eval/critic_loss")
    assert [event.step for event in events] == [3, 6, 9, 12]
    assert [event.value for event in events] == pytest.approx(
        [line["eval/critic_loss"] for line in metrics("run", "eval")]
    )


def test_a_finished_run_is_left_alone_or_trained_on():
    train(7, OFTEN)
    before = files()
    with pytest.raises(OfflineError, match="already holds a run"):
        train(7, OFTEN)
    with pytest.warns(UserWarning, match="has made 7 updates already"):
        assert train(7, RESUME)[1].train_iter == 7
    assert files() == before
    train(12, RESUME)
    assert_same_bits(saved("run")["model"], undisturbed())


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:90_000] + bytes(4) + data[90_004:]]
)
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(damage):
    crash(7)
    newest = Path("run/ckpt/iteration_6.pth.tar")
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match=r"iteration_6.pth.tar is damaged.*Going on from iteration_4"):
        assert_same_bits(weights(train(12, RESUME)[0]), undisturbed())


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"data": samples.dataset(seed=1)}, "training_data.column obs"),
        ({}, {"data": samples.dataset(lengths=[30] * 9)}, "training_data.transitions"),
        ({"policy.model.actor_head_hidden_size": 32}, {}, "actor_head_hidden_size: it was 64, and is now 32"),
        ({"offline.normalize_obs": False}, {}, "offline.normalize_obs"),
    ],
)
def test_a_change_is_refused_by_name_and_nothing_is_lost(settings, options, message):
    crash(7)
    before = files()
    with pytest.raises(OfflineError, match=message):
        train(12, {**RESUME, **settings}, **options)
    assert files() == before


def test_a_newer_format_is_refused_by_name():
    crash(3)
    checkpoint = saved("run", "iteration_2")
    checkpoint["ding_ext"]["version"] = 99
    torch.save(checkpoint, "run/ckpt/iteration_2.pth.tar")
    with pytest.raises(OfflineError, match="checkpoint format 99"):
        train(12, RESUME)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(number):
    with pytest.raises(OfflineError, match=f"Stopped by {number.name} after update 7"):
        train(12, OFTEN, then=lambda ctx: ctx.train_iter == 7 and signal.raise_signal(number))
    steps = []
    assert_same_bits(weights(train(12, RESUME, then=lambda ctx: steps.append(ctx.train_iter))[0]), undisturbed())
    assert steps == [8, 9, 10, 11, 12]


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # or the limit cuts off the bytecode of a first import
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), {}

    def fill_the_disk(ctx):
        if ctx.train_iter == 6:
            before.update(files("run/ckpt"))
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

    try:
        with pytest.raises(OfflineError, match=r"Could not write run/ckpt/.*File too large"):
            train(12, OFTEN, then=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files("run/ckpt") == before and len(os.listdir("run/ckpt")) == 3
    assert_same_bits(weights(train(12, RESUME)[0]), undisturbed())


def test_a_folder_takes_one_job_at_a_time():
    first = RunFolder(Path("run"), resume=False)
    with pytest.raises(OfflineError, match="Another job"):
        train(1, RESUME)
    first.close()
