"""An offline CQL pipeline with DI-engine's own middleware, and the same with ding_ext's.

python dizoo_examples/pendulum_log.py runs/pendulum.hdf5
python dizoo_examples/porting.py
"""

import os
from pathlib import Path

import h5py
from ding.config import compile_config
from ding.data import create_dataset
from ding.envs import BaseEnvManagerV2
from ding.framework import OfflineRLContext, ding_init, task
from ding.framework.middleware import CkptSaver, interaction_evaluator, offline_data_fetcher, offline_logger, trainer
from ding.policy import CQLPolicy
from ding.utils import set_pkg_seed
from dizoo.classic_control.pendulum.envs.pendulum_env import PendulumEnv
from easydict import EasyDict

from ding_ext import OfflineCheckpointer, OfflineEvaluator, OfflineMemoryDataFetcher, OfflineTrainer, load_dataset

STEPS = int(os.environ.get("STEPS", 4000))
LOG = "runs/pendulum_for_di_engine.hdf5"


def set_up(exp_name: str) -> tuple[EasyDict, CQLPolicy, BaseEnvManagerV2]:
    """The config, the policy and the environments are the same before and after."""
    config = EasyDict(
        exp_name=exp_name,
        env=dict(act_scale=True, n_evaluator_episode=5, stop_value=0),
        policy=dict(
            model=dict(obs_shape=3, action_shape=1, actor_head_hidden_size=128, critic_head_hidden_size=128),
            learn=dict(batch_size=128, learning_rate_policy=1e-3, min_q_weight=5.0),
            collect=dict(data_type="hdf5", data_path=LOG),
            eval=dict(evaluator=dict(eval_freq=500, n_episode=5)),
        ),
    )
    cfg = compile_config(config, policy=CQLPolicy, seed=0, save_cfg=False)
    set_pkg_seed(cfg.seed, use_cuda=cfg.policy.cuda)
    policy = CQLPolicy(cfg.policy, enable_field=["learn", "eval"])
    envs = BaseEnvManagerV2([lambda: PendulumEnv(cfg.env)] * 5, BaseEnvManagerV2.default_config())
    return cfg, policy, envs


def before() -> float:
    cfg, policy, envs = set_up("runs/before")
    ding_init(cfg)
    with task.start(ctx=OfflineRLContext()):
        task.use(offline_data_fetcher(cfg, create_dataset(cfg)))
        task.use(trainer(cfg, policy.learn_mode))
        task.use(interaction_evaluator(cfg, policy.eval_mode, envs))
        task.use(CkptSaver(policy, cfg.exp_name, train_freq=500))
        task.use(offline_logger())
        task.run(max_step=STEPS)
        return task.ctx.last_eval_value


def after() -> float:
    """It also scores held-out episodes and the final weights, and `offline.resume` would go on after a kill."""
    cfg, policy, envs = set_up("runs/after")
    training, held_out = load_dataset(LOG, time_limit=200).split(0.1, seed=cfg.seed)
    with task.start(ctx=OfflineRLContext()):
        task.use(OfflineMemoryDataFetcher(cfg, training))
        task.use(OfflineTrainer(cfg, policy.learn_mode))
        task.use(OfflineEvaluator(cfg, policy, held_out, envs))
        task.use(OfflineCheckpointer(cfg, policy))
        task.run(max_step=STEPS)
        return task.ctx.last_eval_value


def write_log() -> None:
    """DI-engine reads its own layout alone, and its Pendulum takes the torque as a share of the most, which is 2."""
    rows = load_dataset("runs/pendulum.hdf5")[:]
    with h5py.File(LOG, "w") as file:
        file.update({name: rows[name] for name in ("obs", "reward", "next_obs", "done")}, action=rows["action"] / 2)


if __name__ == "__main__":
    if not Path(LOG).exists():
        write_log()
    print(f"Before: return {before():.1f}")
    print(f"After: return {after():.1f}")
