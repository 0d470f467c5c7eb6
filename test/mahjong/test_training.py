import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import Command, forked_ditask
from pipelines import assert_same_bits, metrics, saved

from dizoo_examples.mahjong import __main__ as command
from dizoo_examples.mahjong import table, train
from dizoo_examples.mahjong.labels import Labeller
from dizoo_examples.mahjong.logs import read_decisions
from dizoo_examples.mahjong.networks import ORDERINGS, RankNetwork
from dizoo_examples.mahjong.policies import MahjongPolicy


def test_the_loss_row_by_row():
    table.write_teacher_games(Path("logs"), 1)
    columns = Labeller(None)(read_decisions("logs/game0.jsonl.gz"))
    batch = torch.utils._pytree.tree_map(lambda values: torch.tensor(values[::20]), columns)
    cfg, policy = train._set_up(MahjongPolicy, Path("run"), ["learn"])
    cfg.policy.discount_factor, output, expected = 0.9, policy._model(batch["obs"]), []
    for row, action in enumerate(batch["action"]):
        q, target = output["q"][row].tolist(), 0.9 ** batch["steps_to_done"][row] * batch["reward"][row]
        allowed = [value for value, flag in zip(q, batch["obs"]["action_mask"][row], strict=True) if flag]
        rank = -output["next_rank"][row].softmax(0)[batch["next_rank"][row]].log().item()
        expected.append(
            (q[action] - target) ** 2 / 2 + 5 * (math.log(sum(map(math.exp, allowed))) - q[action]) + 0.2 * rank
        )
    assert policy.losses(batch)["total_loss"].item() == pytest.approx(np.mean(expected), rel=1e-5)


def test_rank_chances_sum_over_orderings_and_see_no_later_round():
    network, features = RankNetwork(), np.random.default_rng(0).random((3, 7), np.float32)
    orderings = network(torch.tensor(features)[None])[0, 1].softmax(0).tolist()
    expected = sum(chance for chance, ranks in zip(orderings, ORDERINGS, strict=True) if ranks[2] == 0)
    assert network.chances(features)[1, 2, 0] == pytest.approx(expected) == network.chances(features[:2])[1, 2, 0]


@pytest.mark.filterwarnings("ignore:.*has made")
@pytest.mark.slow
def test_one_command_does_it_all_and_resumes(monkeypatch, capsys):
    def call(work, steps):
        monkeypatch.setattr(
            sys, "argv", f"mahjong --games 4 --match 2 --workers 0 --work {work} --steps {steps}".split()
        )
        command.main()

    monkeypatch.setattr(train.train_rank_predictor, "__defaults__", (5,))
    call("first", 4)
    assert "mean rank" in capsys.readouterr().out
    assert {"eval/total_loss", "eval/action_match", "eval/unforced_match"} < set(metrics("first/agent")[-1])
    shutil.copytree("first", "second", ignore=shutil.ignore_patterns("agent"))
    call("first", 9), call("second", 9)
    assert_same_bits(saved("first/agent")["model"], saved("second/agent")["model"])

    flags = "--main dizoo_examples.mahjong.train.main --parallel-workers 2 --topology star --protocol ipc"
    shutil.rmtree("second/agent")
    with Command(forked_ditask, "--package", ".", *flags.split(), MAHJONG_WORK="second", STEPS="3") as job:
        assert job.wait() == 0 and job.output.count("unforced moves matched") == 1, job.output
    assert len(saved("second/agent")["ding_ext"]["progress"]["learners"]) == 2
