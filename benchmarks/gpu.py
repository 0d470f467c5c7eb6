"""On a real GPU: checks against the CPU, exact resume, and updates a second beside DI-engine and d3rlpy.

python benchmarks/gpu.py                 # after `make peers`, with a CUDA build of torch in .peers
python benchmarks/gpu.py --torch-only    # from a clone, where nothing but torch and numpy is installed
"""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import gpu_core
import harness
import synthetic
import torch

#: Settings under which an update draws no random number, as the two devices draw different ones.
NOISELESS = {"bc": {}, "iql": {}, "td3_bc": {"noise_sigma": 0.0}, "rebrac": {"noise_sigma": 0.0}, "discrete_cql": {}}
STEPS = 40


def trained(kind: str, folder: str, steps: int = STEPS, no_sync: bool = False, **settings: object) -> dict:
    from ding.framework import OfflineRLContext, task

    import ding_ext

    columns = synthetic.columns(10_000)
    if kind == "discrete_cql":
        columns["action"] = columns["action"].argmax(1)
    dataset = ding_ext.OfflineDataset.from_arrays(**columns)
    cfg, policy = ding_ext.make_policy(kind, dataset, exp_name=folder, **settings)
    torch.manual_seed(0)

    def forbid_syncs(ctx: OfflineRLContext) -> None:
        if no_sync:
            torch.cuda.set_sync_debug_mode("error" if 4 <= ctx.train_iter < steps - 1 else "default")

    with task.start(ctx=OfflineRLContext()):
        task.use(ding_ext.OfflineMemoryDataFetcher(cfg, dataset))
        task.use(ding_ext.OfflineTrainer(cfg, policy))
        task.use(ding_ext.OfflineCheckpointer(cfg, policy))
        task.use(forbid_syncs)
        task.run(max_step=steps)
    return {name: value.cpu() for name, value in policy._model.state_dict().items()}


def check(kind: str, work: str) -> None:
    whole = trained(kind, f"{work}/whole", no_sync=True)
    trained(kind, f"{work}/resumed", STEPS // 2 + 1)
    torch.testing.assert_close(trained(kind, f"{work}/resumed", resume=True), whole, rtol=0, atol=0)
    trained(kind, f"{work}/resumed", STEPS + 2, resume=True, cuda=False)
    checked = "makes no sync, resumes exactly and goes on on the CPU"
    if kind in NOISELESS:
        both = (trained(kind, f"{work}/{cuda}", 10, cuda=cuda, **NOISELESS[kind]) for cuda in (True, False))
        torch.testing.assert_close(*both, rtol=1e-3, atol=2e-3)
        checked += ", and equals the CPU to rounding"
    print(f"{kind} {checked}.", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    gpu_core.check_and_time()
    if "--torch-only" in sys.argv:
        return
    harness.quiet_single_thread()
    import updates

    from ding_ext.algorithms import BUILT_IN

    for kind in BUILT_IN:
        with tempfile.TemporaryDirectory() as work:
            check(kind, work)
    for kind in updates.COUNTS:
        updates.measure(kind, "cuda")


if __name__ == "__main__":
    main()
