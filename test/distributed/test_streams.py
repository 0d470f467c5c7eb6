"""Two learners on five unequal files: killed at the end of one launch, and resumed in the next."""

import numpy as np
import pytest
import samples
from jobs import ditask, result
from pipelines import assert_same_bits, metrics

pytestmark = pytest.mark.xdist_group("streams")
LENGTHS = [90, 3, 41, 17, 8]
ENTRY = "stream_entry.main"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    (folder / "logs").mkdir()
    for number, episode in enumerate(samples.episodes_of(samples.steps(LENGTHS))):
        np.savez(folder / f"logs/{number}.npz", **episode)
    jobs = [
        dict(out="whole"),
        dict(out="episodes", source="episodes"),
        dict(out="iterators", source="iterators", steps=3),
    ]
    jobs += [dict(out="modules", source="modules", steps=7), dict(out="killed", kill_at=10, workers=2)]
    with ditask(jobs, 2, cwd=folder, entry=ENTRY) as command:
        assert command.wait() != 0, command.output  # it waits for the workers too, which must end by themselves
    assert not (folder / "killed-0.pt").exists() and (folder / "killed/ckpt/iteration_8.pth.tar").exists(), (
        command.output
    )
    fetched = {"learners": 2, "fetchers": 1}
    jobs = [dict(out="killed", job=fetched), dict(out="fetched", source="modules", steps=7, job=fetched)]
    jobs += [dict(out="evaluated", source="modules", steps=7, job={"learners": 2, "evaluators": 1})]
    with ditask(jobs, 3, cwd=folder, entry=ENTRY) as command:
        assert command.wait() == 0, command.output
    return folder


def test_every_row_comes_once_an_epoch_and_both_take_the_same_steps(folder):
    first, second = (result("whole", node, folder)["rows"] for node in (0, 1))
    assert len(first) == len(second) and {len(batch) for batch in first[:-1] + second[:-1]} == {16}
    assert sorted(row for batch in first + second for row in batch) == sorted(3 * list(range(sum(LENGTHS))))


def test_the_killed_job_resumes_to_the_same_bits_with_other_workers_and_a_fetcher(folder):
    for node in (0, 1):
        assert_same_bits(result("killed", node, folder)["weights"], result("whole", 0, folder)["weights"])
        assert result("killed", node, folder)["rows"] == result("whole", node, folder)["rows"][8:]
    assert metrics(folder / "killed") == metrics(folder / "whole")


def test_each_learner_has_its_own_shard_or_iterator(folder):
    first, second = (result("episodes", node, folder)["rows"] for node in (0, 1))
    assert len(first) == len(second) == 6
    assert (set(np.ravel(first)), set(np.ravel(second))) == (set(range(39)), set(range(39, 77)))
    assert [[len(batch) for batch in result("iterators", node, folder)["rows"]] for node in (0, 1)] == [
        [50] * 3,
        [7, 20, 7],
    ]


@pytest.mark.parametrize("out", ["modules", "fetched", "evaluated"])
def test_module_keys_in_another_order_give_the_same_reduction(folder, out):
    assert_same_bits(result(out, 1, folder)["weights"], result("modules", 0, folder)["weights"])
    assert metrics(folder / out, "eval")[-1] == metrics(folder / "modules", "eval")[-1]
