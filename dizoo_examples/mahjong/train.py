"""Trains the two models. `main` is an entry for ditask:

MAHJONG_LOGS=runs/mahjong/logs OMP_NUM_THREADS=1 ditask --package . --main dizoo_examples.mahjong.train.main \\
    --parallel-workers 2 --topology star --protocol ipc
"""

from __future__ import annotations

import os
import random
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ding.config import compile_config
from ding.framework import OfflineRLContext, task
from ding.utils import set_pkg_seed
from easydict import EasyDict

import ding_ext
from dizoo_examples.mahjong.events import read_game
from dizoo_examples.mahjong.labels import Labeller
from dizoo_examples.mahjong.logs import read_decisions, round_features
from dizoo_examples.mahjong.networks import ORDERINGS
from dizoo_examples.mahjong.policies import MahjongPolicy, RankPolicy, unforced_match

AGENT_STEPS, RANK_STEPS = MahjongPolicy.config["learn"]["decay_steps"], RankPolicy.config["learn"]["decay_steps"]
_MOST_HELD_OUT, _MOST_RANK_GAMES = 40, 20_000


def split(logs: Path) -> tuple[list[Path], list[Path]]:
    """The games to train on, and a tenth to hold out."""
    files = sorted(
        path for path in logs.rglob("[!.]*") if {".json", ".jsonl", ".mjson", ".mjai", ".gz"} & {*path.suffixes}
    )
    if len(files) < 2:
        raise ding_ext.OfflineError(f"{logs} must be a folder of two or more mjai logs, such as game1.jsonl.gz.")
    random.Random(0).shuffle(files)
    count = min(max(len(files) // 10, 1), _MOST_HELD_OUT)
    return files[count:], files[:count]


def rank_data(files: list[Path]) -> ding_ext.TrainingData:
    games = [read_game(path) for path in files[:_MOST_RANK_GAMES]]
    rounds = np.array([len(game.rounds) for game in games])
    played = np.arange(rounds.max()) < rounds[:, None]
    features = np.zeros((*played.shape, 7), np.float32)
    features[played] = np.concatenate([round_features(game) for game in games])
    ordering = [ORDERINGS.index(tuple(game.ranks[-1])) for game in games]
    return ding_ext.TrainingData(batch={"features": features, "played": played, "ordering": ordering})


def train_rank_predictor(logs: Path, work: Path, steps: int = RANK_STEPS) -> None:
    cfg, policy = _set_up(RankPolicy, work / "rank", ["learn"])
    training, held_out = map(rank_data, split(logs))
    with task.start(ctx=OfflineRLContext()):
        task.use(ding_ext.OfflineMemoryDataFetcher(cfg, training))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        task.use(ding_ext.OfflineEvaluator(cfg, policy, held_out))
        task.use(ding_ext.OfflineCheckpointer(cfg, policy))
        task.run(max_step=steps)


def train_agent(logs: Path, work: Path, steps: int = AGENT_STEPS, workers: int = 1, augment: bool = False) -> None:
    """Rewards come from the rank predictor in `work`, if one has been trained there."""
    cfg, policy = _set_up(MahjongPolicy, work / "agent", ["learn", "eval"])
    labeller = partial(Labeller, work / "rank" if (work / "rank").exists() else None)
    augmented = partial(read_decisions, augment=True) if augment else None
    training, held_out = (
        ding_ext.FileStream(files, read_decisions, make_transform=labeller, read_augmented=augmented, workers=workers)
        for files in split(logs)
    )
    with task.start(ctx=OfflineRLContext()), ding_ext.offline_job():
        task.use(ding_ext.OfflineStreamFetcher(cfg, training))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        task.use(ding_ext.OfflineEvaluator(cfg, policy, held_out, metrics={"unforced_match": unforced_match}))
        task.use(ding_ext.OfflineCheckpointer(cfg, policy))
        task.use(_show)
        task.run(max_step=steps)


def _set_up(policy_class: Any, run: Path, modes: list[str]) -> tuple[EasyDict, Any]:
    config = EasyDict(exp_name=str(run), policy={}, offline=dict(checkpoint_every=250, resume=run.exists()))
    cfg = compile_config(config, policy=policy_class, seed=0, save_cfg=False)
    set_pkg_seed(cfg.seed, use_cuda=False)
    return cfg, policy_class(cfg.policy, enable_field=modes)


def _show(ctx: OfflineRLContext) -> None:
    if ctx.eval_output:
        loss, match = ctx.eval_output["total_loss"], ctx.eval_output["unforced_match"]
        print(
            f"  update {ctx.last_eval_iter:,}: held-out loss {loss:.3f}, unforced moves matched {match:.1%}", flush=True
        )


def main() -> None:
    work = Path(os.environ.get("MAHJONG_WORK", "runs/mahjong"))
    train_agent(Path(os.environ.get("MAHJONG_LOGS", work / "logs")), work, int(os.environ.get("STEPS", AGENT_STEPS)))
