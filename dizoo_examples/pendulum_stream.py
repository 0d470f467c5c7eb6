"""IQL from a folder of logs that is never loaded whole. It runs under ditask as it is.

for n in 0 1 2 3 4; do ding-ext collect Pendulum-v1 runs/days/day$n.hdf5 --seed $n; done
python dizoo_examples/pendulum_stream.py
"""

import os
from pathlib import Path

from ding.config import compile_config
from ding.framework import OfflineRLContext, task
from ding.utils import set_pkg_seed
from easydict import EasyDict

import ding_ext

EPOCHS = int(os.environ.get("EPOCHS", 20))

main_config = EasyDict(
    exp_name="runs/pendulum_stream",
    policy=dict(model=dict(obs_shape=3, action_shape=1)),
    offline=dict(normalize_obs=True, env="Pendulum-v1", resume=True),
)


def main() -> None:
    cfg = compile_config(main_config, policy=ding_ext.IQLPolicy, seed=0, save_cfg=False)
    set_pkg_seed(cfg.seed, use_cuda=cfg.policy.cuda)
    policy = ding_ext.IQLPolicy(cfg.policy, enable_field=["learn", "eval"])
    *days, last_day = sorted(Path("runs/days").iterdir())
    with task.start(ctx=OfflineRLContext()), ding_ext.offline_job():
        task.use(ding_ext.OfflineStreamFetcher(cfg, ding_ext.FileStream(days, epochs=EPOCHS, group=2, workers=1)))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        task.use(ding_ext.OfflineEvaluator(cfg, policy, ding_ext.FileStream(last_day, workers=0)))
        task.use(ding_ext.OfflineCheckpointer(cfg, policy))
        task.run()  # the stream's end is the job's
        if task.ctx.eval_output:
            print(f"After {task.ctx.trained_env_step:,} rows the policy returns {task.ctx.eval_value:.1f}.")


if __name__ == "__main__":
    main()
