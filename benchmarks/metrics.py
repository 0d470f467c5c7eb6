"""A pass of TD error and action error over held-out rows: python benchmarks/metrics.py"""

import harness
import synthetic

ROWS, BLOCK = 100_000, 512


def main() -> None:
    import torch
    from updates import make

    from ding_ext import OfflineDataset, OfflineEvaluator

    dataset = OfflineDataset.from_arrays(**synthetic.columns(ROWS))
    blocks = [dataset[first : first + BLOCK] for first in range(0, ROWS, BLOCK)]
    model = make("td3_bc", dataset)[1]._model

    def ours(**offline: object) -> harness.Turn:
        cfg, policy = make("td3_bc", dataset, metrics=["td_error", "action_error"], **offline)
        return harness.repeated(OfflineEvaluator(cfg, policy, dataset).evaluate, 1)

    @torch.no_grad()
    def forward_passes() -> None:
        for block in blocks:
            model.compute_actor(block["obs"])
            model.compute_critic(block)
            model.compute_critic({"obs": block["next_obs"], **model.compute_actor(block["next_obs"])})

    with harness.peer("d3rlpy_metrics.py", ROWS) as d3rlpy:
        contenders = {
            "ours": ours(),
            "ours, accelerate=False": ours(accelerate=False),
            "the stock model's forward passes alone": harness.repeated(forward_passes, 1),
            "d3rlpy": d3rlpy,
        }
        harness.print_table(f"{ROWS:,} rows", harness.compare(contenders, rounds=5), "s")


if __name__ == "__main__":
    harness.quiet_single_thread()
    main()
