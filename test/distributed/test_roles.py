"""Dedicated evaluators and fetchers under ditask."""

import pipelines
import pytest
from jobs import ditask, free_ports, joined, result, run_ditask
from pipelines import assert_same_bits, metrics, saved

pytestmark = pytest.mark.xdist_group("roles")
ONE_EACH = {"learners": 1, "evaluators": 1, "fetchers": 1}
PLAYING = {"offline.eval_every": 4, "offline.eval_episodes": 15, "offline.env": "CartPole-v1"}
OFTEN = {"offline.eval_every": 1, "offline.checkpoint_every": 1, "offline.keep_checkpoints": 100}
CARTPOLE = dict(policy="discrete_bc", settings=PLAYING, data=dict(obs_size=4, lengths=[200] * 12))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roles")
    by_hand = {"0": {"roles": ["evaluator"]}, "1": {"roles": ["fetcher"]}, "2": {"roles": ["learner"]}}
    run_ditask(
        [
            dict(out="each", job=ONE_EACH, steps=150, settings={"offline.eval_every": 50}),
            dict(out="rows", job=ONE_EACH, failing_dataset=None),
            dict(out="two-fetchers", job={"learners": 1, "fetchers": 2}, steps=150),
            dict(out="fed", job={"learners": 2, "fetchers": 1}, steps=70),
            dict(out="self-fed", job={"learners": 2, "evaluators": 1}, steps=70),
            dict(out="three", job={"learners": 3}, policy="own"),
            dict(out="shared", job={"learners": 1, "evaluators": 2}, **CARTPOLE),
            dict(out="slow", job=ONE_EACH, steps=30, settings=OFTEN, on_node={"1": {"pause": 1.0}}),
            dict(out="by-hand", job=ONE_EACH, on_node=by_hand),
            dict(out="no-job", on_node=by_hand),
            dict(out="unused", job={"learners": 1, "evaluators": 2}, used=2, survive=True),
            dict(
                out="fetcher-raises",
                job=ONE_EACH,
                failing_dataset=None,
                survive=True,
                on_node={"2": {"failing_dataset": "raise"}},
            ),
            dict(
                out="evaluator-raises",
                job=ONE_EACH,
                steps=10**6,
                settings={"offline.eval_every": 1},
                survive=True,
                on_node={"1": {"fault": {"at": 1, "how": "raise"}}},
            ),
        ],
        3,
        cwd=folder,
    )
    return folder


def alone(steps, name="td3_bc", settings=None, **options):
    policy, ctx = pipelines.train(name, steps, settings, **options)
    return pipelines.weights(policy), ctx.eval_output


def test_roles_go_by_node_id_and_other_middleware_is_void(folder):
    nodes = [result("each", node, folder) for node in range(3)]
    assert [node["roles"] for node in nodes] == [["learner"], ["evaluator"], ["fetcher"]]
    assert [node["void"] for node in nodes] == [
        [True, False, True, False],
        [True, True, False, True],
        [False, True, True, True],
    ]
    assert (nodes[0]["rank"], nodes[0]["world_size"]) == (0, 1)


@pytest.mark.parametrize(
    ("out", "learner", "steps"), [("each", 0, 150), ("two-fetchers", 0, 150), ("by-hand", 2, 12), ("no-job", 2, 12)]
)
def test_a_job_gives_the_single_processs_weights_and_figures(folder, out, learner, steps):
    weights, figures = alone(steps)
    assert_same_bits(saved(folder / out)["model"], weights)
    assert result(out, learner, folder)["eval_output"] == figures


def test_two_joined_commands_give_the_single_processs_weights():
    ports, jobs = free_ports(3), [dict(out="run", job=ONE_EACH)]
    with ditask(jobs, 2, *joined(1, ports)) as second, ditask(jobs, 1, *joined(0, ports[:1])) as first:
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    assert_same_bits(saved("run")["model"], alone(12)[0])


def test_dedicated_fetchers_give_the_batches_that_learners_would_fetch(folder):
    for node in (0, 1):
        assert result("fed", node, folder)["rows"] == result("self-fed", node, folder)["rows"]
    assert_same_bits(saved(folder / "fed")["model"], saved(folder / "self-fed")["model"])
    assert result("rows", 0, folder)["rows"] == result("each", 0, folder)["rows"][:12]


def test_three_learners_agree(folder):
    for node in (1, 2):
        assert_same_bits(result("three", node, folder)["weights"], result("three", 0, folder)["weights"])


def test_two_evaluators_give_the_figures_of_one(folder):
    data = pipelines.samples.dataset(discrete=True, **CARTPOLE["data"])
    figures = alone(12, "discrete_bc", PLAYING, data=data)[1]
    assert {"episode_return", "action_match", "total_loss"} <= set(figures)
    assert result("shared", 0, folder)["eval_output"] == figures


def test_a_slow_evaluator_skips_to_the_newest_and_results_keep_their_steps(folder):
    lines = metrics(folder / "slow", "eval")
    steps = [line["train_iter"] for line in lines]
    assert steps == sorted(set(steps)) and steps[-1] == 30 and len(steps) < 30
    pipelines.train("td3_bc", 30, OFTEN, save=True)
    assert lines == [line for line in metrics("run", "eval") if line["train_iter"] in steps]
    assert_same_bits(saved(folder / "slow", "best")["model"], saved("run")["model"])


def test_an_evaluators_process_with_no_evaluator_in_use_says_so(folder):
    assert "Pass it to task.use" in result("unused", 0, folder)["error"]


@pytest.mark.parametrize(("out", "culprit"), [("fetcher-raises", "2 (fetcher)"), ("evaluator-raises", "1 (evaluator)")])
def test_an_error_in_any_role_reaches_the_learner_with_its_node_and_cause(folder, out, culprit):
    assert result(out, 0, folder)["error"] == f"Node {culprit} failed: ZeroDivisionError: on purpose"
    assert not (folder / out / "ckpt" / "final.pth.tar").exists()
