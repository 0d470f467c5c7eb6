"""Two learners under ditask. One command runs all the jobs, and each test looks at some of them."""

import pipelines
import pytest
import torch
from jobs import result, run_ditask
from pipelines import POLICIES, assert_same_bits, metrics, saved

from ding_ext.data.order import RowOrder

pytestmark = pytest.mark.xdist_group("two learners")
TWO = {"learners": 2}
EVERY_4 = {"offline.checkpoint_every": 4, "offline.eval_every": 4, "offline.log_every": 3}
NOISELESS = {"policy.learn.noise_sigma": 0.0, "policy.learn.actor_update_freq": 100}
NO_DROPOUT = {"policy.model.drop_p": 0.0, "policy.model.context_len": 1, "policy.clip_grad_norm_p": 0.01}
QUICK = ("bc", "td3_bc", "iql", "discrete_iql", "own")
NAMES = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in POLICIES]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pytestconfig):
    names = QUICK if "not slow" in pytestconfig.option.markexpr else POLICIES
    folder = tmp_path_factory.mktemp("two-learners")
    crash = {"survive": True, "on_node": {"1": {"fault": {"at": 7, "how": "raise"}}}}
    resumed = {**EVERY_4, "offline.resume": True}
    jobs = [dict(out=name, policy=name, settings=EVERY_4) for name in names]
    for name in names:
        jobs += [dict(out=f"{name}-again", policy=name, settings=resumed, **how) for how in (crash, {})]
    jobs += [
        dict(out="critic", settings=NOISELESS),
        dict(out="clipped", policy="dt", settings=NO_DROPOUT, steps=1),
        dict(out="multi_gpu", policy="bc", multi_gpu=True),
        dict(out="stock", settings={"offline.accelerate": False}),
        dict(out="shrunk", policy="bc", steps=5),
        dict(
            out="drift",
            survive=True,
            settings={"offline.compare_every": 5},
            on_node={"1": {"fault": {"at": 2, "how": "drift"}}},
        ),
        dict(out="other-data", survive=True, on_node={"1": {"data": {"seed": 1}}}),
        dict(out="other-rate", survive=True, on_node={"1": {"settings": {"policy.learn.alpha": 1.0}}}),
        dict(out="twice", twice=True, survive=True, steps=2),
        dict(out="one-finishes", on_node={"1": {"fault": {"at": 5, "how": "finish"}}}),
        dict(out="signalled", survive=True, steps=10**6, on_node={"1": {"fault": {"at": 5, "how": "SIGTERM"}}}),
    ]
    run_ditask([{"job": TWO, **job} for job in jobs], 2, cwd=folder)
    return folder


@pytest.mark.parametrize("name", [*NAMES, "multi_gpu", "stock"])
def test_learners_end_on_identical_bits(folder, name):
    first, second = (result(name, node, folder) for node in (0, 1))
    assert_same_bits(first["weights"], second["weights"])
    assert_same_bits(first["weights"], saved(folder / name)["model"])
    assert [(each["rank"], each["world_size"]) for each in (first, second)] == [(0, 2), (1, 2)]
    assert [each["rank_after"] for each in (first, second)] == [(0, 2), (1, 2)]


@pytest.mark.parametrize("name", NAMES)
def test_a_resumed_job_ends_on_the_undisturbed_bits(folder, name):
    assert len(result(f"{name}-again", 1, folder)["rows"]) == 12 - 4
    assert_same_bits(saved(folder / f"{name}-again")["model"], saved(folder / name)["model"])
    assert metrics(folder / f"{name}-again", "eval") == metrics(folder / name, "eval")
    assert [line["train_iter"] for line in metrics(folder / f"{name}-again", "train/")] == [3, 6, 9, 12]


@pytest.mark.parametrize(("out", "name", "settings"), [("bc", "bc", {}), ("critic", "td3_bc", NOISELESS)])
def test_two_learners_match_one_with_twice_the_batch(folder, out, name, settings):
    alone, _ = pipelines.train(name, 12, {**settings, "policy.learn.batch_size": 32})
    torch.testing.assert_close(result(out, 0, folder)["weights"], pipelines.weights(alone), rtol=0, atol=2e-5)


def test_gradients_are_averaged_before_the_policy_clips_them(folder):
    alone, _ = pipelines.train("dt", 1, {**NO_DROPOUT, "policy.batch_size": 32})
    theirs = saved(folder / "clipped")["ding_ext"]["state"]["gradients"]
    ours = {name: value.grad for name, value in alone._model.named_parameters() if value.grad is not None}
    assert torch.cat([grad.flatten() for grad in ours.values()]).norm().item() == pytest.approx(0.01, rel=1e-3)
    torch.testing.assert_close(
        {name.partition(".")[2]: grad for name, grad in theirs.items()}, ours, rtol=1e-3, atol=1e-8
    )


def test_another_number_of_learners_goes_on_with_no_row_repeated_or_skipped(folder):
    first, second = (result("shrunk", node, folder)["rows"] for node in (0, 1))
    drawn = [row for mine, theirs in zip(first, second, strict=True) for row in mine + theirs]
    settings = {"exp_name": str(folder / "shrunk"), "offline.resume": True}
    pipelines.train("bc", 9, settings, save=True, then=lambda ctx: drawn.extend(ctx.train_data["row"].tolist()))
    training = pipelines.set_up("bc")[2]
    assert drawn == training[RowOrder(len(training), 0).rows(0, 5 * 32 + 4 * 16)]["row"].tolist()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("drift", "After update 5 the weights of learner 1 differ"),
        ("other-data", "differ in training_data.column obs"),
        ("other-rate", "differ in policy.learn.alpha: node 0 has 2.5 and node 1 has 1.0"),
        ("signalled", "Stopped by SIGTERM"),
        ("twice", "Call task.run once"),
    ],
)
def test_every_node_says_why_the_job_stopped(folder, out, message):
    assert [message in result(out, node, folder)["error"] for node in (0, 1)] == [True, True]


def test_one_learners_finish_ends_both_at_that_step(folder):
    assert [len(result("one-finishes", node, folder)["rows"]) for node in (0, 1)] == [5, 5]
    assert saved(folder / "one-finishes")["ding_ext"]["train_iter"] == 5
