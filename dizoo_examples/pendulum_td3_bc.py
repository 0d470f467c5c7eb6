"""TD3+BC in one process, with a function of our own among the middleware.

python dizoo_examples/pendulum_log.py runs/pendulum.hdf5
python dizoo_examples/pendulum_td3_bc.py
"""

import os

from ding.config import compile_config
from ding.framework import OfflineRLContext, task
from ding.policy import TD3BCPolicy
from ding.utils import set_pkg_seed
from easydict import EasyDict

from ding_ext import OfflineCheckpointer, OfflineEvaluator, OfflineMemoryDataFetcher, OfflineTrainer, load_dataset

STEPS = int(os.environ.get("STEPS", 4000))

main_config = EasyDict(
    exp_name="runs/pendulum_script",
    policy=dict(
        model=dict(obs_shape=3, action_shape=1),
        learn=dict(batch_size=256, learning_rate_actor=3e-4, learning_rate_critic=3e-4, noise=False),
        collect=dict(data_path="runs/pendulum.hdf5"),
    ),
    # With resume set, starting the script again goes on from its newest checkpoint.
    offline=dict(normalize_obs=True, env="Pendulum-v1", resume=True),
)


def report(ctx: OfflineRLContext) -> None:
    if ctx.eval_output:
        print(f"update {ctx.last_eval_iter}: return {ctx.eval_value:.1f}")


def main() -> None:
    cfg = compile_config(main_config, policy=TD3BCPolicy, seed=0, save_cfg=False)
    set_pkg_seed(cfg.seed, use_cuda=cfg.policy.cuda)
    policy = TD3BCPolicy(cfg.policy, enable_field=["learn", "eval"])
    train, held_out = load_dataset(cfg.policy.collect.data_path).split(0.1, seed=cfg.seed)
    with task.start(ctx=OfflineRLContext()):
        task.use(OfflineMemoryDataFetcher(cfg, train))
        task.use(OfflineTrainer(cfg, policy))
        task.use(OfflineEvaluator(cfg, policy, held_out))
        task.use(OfflineCheckpointer(cfg, policy))
        task.use(report)
        task.run(max_step=STEPS)


if __name__ == "__main__":
    main()
