"""IQL from Parquet files, through Ray Data. It needs the extra `ray`, and joins a Ray that is running.

ding-ext collect Pendulum-v1 runs/pendulum.hdf5
ray start --head
python dizoo_examples/pendulum_ray.py
"""

import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
from ding.config import compile_config
from ding.framework import OfflineRLContext, task
from ding.utils import set_pkg_seed
from easydict import EasyDict

import ding_ext

STEPS = int(os.environ.get("STEPS", 4000))

main_config = EasyDict(
    exp_name="runs/pendulum_ray",
    policy=dict(model=dict(obs_shape=3, action_shape=1)),
    offline=dict(normalize_obs=True, env="Pendulum-v1", resume=True),
)


def write_parquet(dataset: ding_ext.OfflineDataset, folder: Path, files: int) -> str:
    """It stands in for the tables that you have."""
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(files):
        table = pyarrow.table({name: values.tolist() for name, values in dataset[part::files].items()})
        pyarrow.parquet.write_table(table, folder / f"part{part}.parquet")
    return str(folder.absolute())


def main() -> None:
    try:
        import ray
    except ImportError:
        raise SystemExit("This example needs Ray: pip install 'ding-ext[ray]'") from None
    if not ray.is_initialized():
        ray.init(address="auto")
    ray.data.DataContext.get_current().enable_progress_bars = False
    train, held_out = ding_ext.load_dataset("runs/pendulum.hdf5").split(0.1)
    rows = ray.data.read_parquet(write_parquet(train, Path("runs/parquet/train"), 4)).random_shuffle(seed=0)
    held_out_rows = ray.data.read_parquet(write_parquet(held_out, Path("runs/parquet/held_out"), 1))

    cfg = compile_config(main_config, policy=ding_ext.IQLPolicy, seed=0, save_cfg=False)
    set_pkg_seed(cfg.seed, use_cuda=cfg.policy.cuda)
    policy = ding_ext.IQLPolicy(cfg.policy, enable_field=["learn", "eval"])
    with task.start(ctx=OfflineRLContext()):
        task.use(ding_ext.OfflineStreamFetcher(cfg, rows.materialize()))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        task.use(ding_ext.OfflineEvaluator(cfg, policy, held_out_rows))
        task.use(ding_ext.OfflineCheckpointer(cfg, policy))
        task.run(max_step=STEPS)
        if task.ctx.eval_output:
            print(f"The final weights return {task.ctx.eval_value:.1f}.")


if __name__ == "__main__":
    main()
