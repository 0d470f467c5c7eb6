"""Updates a second at batch 256 and width 256, fetch included: python benchmarks/updates.py [POLICY...]"""

import sys
import warnings
from unittest import mock

import harness
import synthetic

ROWS = 100_000
#: Updates in a turn.
COUNTS = {"td3_bc": 40, "cql": 3, "bc": 120, "iql": 30, "rebrac": 30, "awac": 30}
#: DI-engine's own settings, but at width 256, with Adam for BC and the paper's ten samples for CQL.
SETTINGS = {
    "td3_bc": {"learn": {"noise": True, "target_update_freq": 1, "grad_clip": 1.0}},
    "cql": {"learn": {"num_actions": 10}},
    "bc": {},
    "iql": {},
    "rebrac": {},
    "awac": {},
}


def make(kind: str, dataset: object, device: str = "cpu", **offline: object) -> tuple:
    import dizoo_examples.awac  # noqa: F401
    from ding_ext import make_policy

    return make_policy(
        kind, dataset, policy=SETTINGS[kind], cuda=device == "cuda", offline={"normalize_obs": False, **offline}
    )


def measure(kind: str, device: str = "cpu") -> None:
    import plain_loops
    from ding.framework.middleware import offline_data_fetcher, trainer

    from ding_ext import OfflineDataset, OfflineMemoryDataFetcher, OfflineTrainer
    from ding_ext.training.speed import native
    from ding_ext.training.speed.layers import emulates_bf16

    data, count = synthetic.columns(ROWS), COUNTS[kind] * (1 if device == "cpu" else 20)
    dataset = OfflineDataset.from_arrays(**data)

    def ours(steps: int, **offline: object) -> harness.Turn:
        cfg, policy = make(kind, dataset, device, **offline)
        return harness.through_task(
            lambda: [OfflineMemoryDataFetcher(cfg, dataset), OfflineTrainer(cfg, policy)], steps, 4
        )

    uncompiled = ours(count)

    def no_kernels() -> float:
        with mock.patch.object(native, "library", lambda: None):
            return uncompiled()

    cfg, policy = make(kind, dataset, device)
    stock = [offline_data_fetcher(cfg, harness.Rows(data, kind == "rebrac")), trainer(cfg, policy.learn_mode)]
    products = [harness.repeated(each, 100) for each in plain_loops.products()]
    with harness.peer("d3rlpy_updates.py", kind, ROWS, count, device) as d3rlpy:
        contenders = {
            "ours": ours(count),
            "ours, bf16": ours(count, precision="bf16"),
            "ours, accelerate=False": ours(count, accelerate=False),
            "stock pipeline": harness.through_task(lambda: stock, count, 1),
            "d3rlpy": d3rlpy,
        }
        if device == "cpu":
            contenders["ours, with no C kernels"] = no_kernels
            contenders["dense products alone"] = lambda: min(each() for each in products) * plain_loops.PRODUCTS[kind]
        if device == "cpu" and hasattr(plain_loops.Loop, kind):
            for name, compiled in (("single-file loop", False), ("the same under torch.compile", True)):
                contenders[name] = harness.repeated(plain_loops.plain_update(kind, data, compiled), count)
        if device == "cpu" and emulates_bf16():  # it would take most of the run
            del contenders["ours, bf16"]
        harness.print_table(kind, harness.compare(contenders, rounds=9), "ms")


if __name__ == "__main__":
    harness.quiet_single_thread()
    warnings.filterwarnings("ignore", ".* C kernels are not built")  # one contender goes without them
    for name in sys.argv[1:] or COUNTS:
        measure(name)
