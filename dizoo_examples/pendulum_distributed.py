"""IQL on two learners and an evaluator. Run by python alone, the same script does it all in one process.

    python dizoo_examples/pendulum_log.py runs/pendulum.hdf5
    OMP_NUM_THREADS=1 ditask --package dizoo_examples --main pendulum_distributed.main \\
        --parallel-workers 3 --topology star --protocol ipc
"""

import os

from ding.config import compile_config
from ding.framework import OfflineRLContext, task
from ding.utils import set_pkg_seed
from easydict import EasyDict

import ding_ext

STEPS = int(os.environ.get("STEPS", 4000))

main_config = EasyDict(
    exp_name="runs/pendulum_distributed",
    policy=dict(model=dict(obs_shape=3, action_shape=1), learn=dict(batch_size=128)),  # for each learner
    offline=dict(normalize_obs=True, env="Pendulum-v1", resume=True),
)


def main() -> None:
    cfg = compile_config(main_config, policy=ding_ext.IQLPolicy, seed=0, save_cfg=False)
    set_pkg_seed(cfg.seed, use_cuda=cfg.policy.cuda)
    policy = ding_ext.IQLPolicy(cfg.policy, enable_field=["learn", "eval"])
    train, held_out = ding_ext.load_dataset("runs/pendulum.hdf5").split(0.1, seed=cfg.seed)
    with task.start(ctx=OfflineRLContext()), ding_ext.offline_job(learners=2, evaluators=1):
        task.use(ding_ext.OfflineMemoryDataFetcher(cfg, train))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        task.use(ding_ext.OfflineEvaluator(cfg, policy, held_out))
        task.use(ding_ext.OfflineCheckpointer(cfg, policy))
        task.run(max_step=STEPS)
        if not task.router.node_id and task.ctx.eval_output:
            print(f"The final weights return {task.ctx.eval_value:.1f}.")


if __name__ == "__main__":
    main()
