"""Two policies with a log each, in one job and one run's folder.

ding-ext collect Pendulum-v1 runs/pendulum.hdf5
ding-ext collect CartPole-v1 runs/cartpole.hdf5
python dizoo_examples/two_policies.py
"""

import os

from ding.config import compile_config
from ding.framework import OfflineRLContext, task
from ding.policy import DiscreteCQLPolicy
from ding.utils import set_pkg_seed
from easydict import EasyDict

import ding_ext

STEPS = int(os.environ.get("STEPS", 3000))
MODULES = {
    "pendulum": (ding_ext.IQLPolicy, "Pendulum-v1", dict(obs_shape=3, action_shape=1)),
    "cartpole": (DiscreteCQLPolicy, "CartPole-v1", dict(obs_shape=4, action_shape=2)),
}


def main() -> None:
    cfg = EasyDict(exp_name="runs/two_policies", seed=0, offline=dict(normalize_obs=True, resume=True), modules={})
    set_pkg_seed(cfg.seed, use_cuda=False)
    policies, training, held_out = {}, {}, {}
    for module, (policy_class, env, model) in MODULES.items():
        own = compile_config(EasyDict(policy=dict(model=model)), policy=policy_class, save_cfg=False)
        cfg.modules[module] = EasyDict(policy=own.policy, offline=dict(env=env))
        policies[module] = policy_class(own.policy, enable_field=["learn", "eval"])
        training[module], held_out[module] = ding_ext.load_dataset(f"runs/{module}.hdf5").split(0.1)
    with task.start(ctx=OfflineRLContext()), ding_ext.offline_job():
        task.use(ding_ext.OfflineMemoryDataFetcher(cfg, training))
        task.use(ding_ext.OfflineTrainer(cfg, policies))
        task.use(ding_ext.OfflineEvaluator(cfg, policies, held_out))
        task.use(ding_ext.OfflineCheckpointer(cfg, policies))
        task.run(max_step=STEPS)
        for module in MODULES if task.ctx.eval_output else ():
            print(f"{module} returns {task.ctx.eval_output[f'{module}/episode_return']:.1f}")


if __name__ == "__main__":
    main()
