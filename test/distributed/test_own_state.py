"""A user's middleware and a prioritised sampler, in jobs of several processes."""

import time
from pathlib import Path

import pytest
from jobs import ditask, result, run_ditask
from pipelines import assert_same_bits, metrics, saved

RESUMING = {"offline.checkpoint_every": 3, "offline.eval_every": 50, "offline.log_every": 7, "offline.resume": True}


@pytest.mark.slow
def test_a_prioritised_run_with_a_stateful_middleware_is_killed_and_ends_on_the_undisturbed_bits():
    job = dict(job={"learners": 2}, steps=200, settings=RESUMING, prioritised=True, stateful=True)
    with ditask([dict(job, out="killed", pause=0.05)], 2) as command:
        command.wait_until(lambda: list(Path("killed/ckpt").glob("iteration_??.*")))
        time.sleep(0.4)
        for process in command.alive():
            process.kill()
        command.wait()
    assert not Path("killed/ckpt/final.pth.tar").exists()
    run_ditask([dict(job, out="killed"), dict(job, out="undisturbed")], 2)
    assert_same_bits(*(saved(out)["ding_ext"]["state"]["weights"] for out in ("killed", "undisturbed")))
    assert metrics("killed") == metrics("undisturbed")
    resumed, whole = ([result(out, node) for node in range(2)] for out in ("killed", "undisturbed"))
    for ours, theirs in zip(resumed, whole, strict=True):
        assert 0 < len(ours["rows"]) < 190 and ours["rows"] == theirs["rows"][-len(ours["rows"]) :]
        for name in ("shaping", "reward_sum", "priorities"):
            assert_same_bits(ours[name], theirs[name])
    assert whole[0]["shaping"] != whole[1]["shaping"] and whole[0]["rows"] != whole[1]["rows"]
    assert_same_bits(whole[0]["priorities"], whole[1]["priorities"])


@pytest.mark.slow
def test_two_learners_draw_the_prioritised_batches_of_one_and_may_resume_its_run():
    def job(out, learners, steps, **options):
        settings = {**RESUMING, "policy.learn.batch_size": 32 // learners}
        return dict(out=out, job={"learners": learners}, steps=steps, settings=settings, **options)

    options = dict(policy="discrete_iql", prioritised=True)
    run_ditask([job("one", 1, 12, **options), job("grown", 1, 6, stateful=True, **options)], 1)
    run_ditask([job("two", 2, 12, **options), job("grown", 2, 12, stateful=True, **options)], 2)
    halves = zip(result("two", 0)["rows"], result("two", 1)["rows"], strict=True)
    assert [first + second for first, second in halves] == result("one", 0)["rows"]
    assert result("two", 1)["priorities"].tolist() == pytest.approx(result("one", 0)["priorities"].tolist(), abs=1e-3)
    assert [result("grown", node)["shaping"]["steps"] for node in range(2)] == [12, 12]


@pytest.mark.slow
def test_what_other_roles_cannot_do_is_said():
    evaluated = dict(out="run", job={"learners": 1, "evaluators": 1}, settings=RESUMING, stateful=True)
    fetched = dict(out="fetched", job={"learners": 1, "fetchers": 1}, prioritised=True, survive=True)
    with ditask([evaluated, fetched], 2) as command:
        assert command.wait() == 0, command.output
        assert "on node 1 (evaluator) RewardShaping starts afresh" in command.output
    assert all("Dedicated fetchers read ahead" in result("fetched", node)["error"] for node in range(2))
