"""The speed-ups step aside where they would change something."""

import pipelines
import pytest
import torch
from ding.torch_utils import Adam as DingAdam

from ding_ext import OfflineMemoryDataFetcher, OfflineTrainer
from ding_ext.policy.speed import products
from ding_ext.policy.speed.optimizers import fused_step


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.Adam(parameters, 0.1, weight_decay=0.3),
        lambda parameters: torch.optim.AdamW(parameters, 0.1, betas=(0.5, 0.9), weight_decay=0.3),
        lambda parameters: DingAdam(parameters, 0.1, grad_clip_type="clip_norm", clip_value=4.0),
    ],
)
def test_the_fused_step_is_the_optimisers_own(make):
    states = []
    for fused in (True, False):
        parameters = [torch.linspace(-2, 2, size).requires_grad_() for size in (5, 40, 1)]
        optimizer = make(parameters)
        step = fused_step(optimizer) if fused else optimizer.step
        for scale in (0.01, 5, 1):
            optimizer.zero_grad()
            (scale * sum(each.pow(3).sum() for each in parameters[:2])).backward()
            step()
        states.append((parameters, optimizer.state_dict()))
    torch.testing.assert_close(*states)


def test_other_optimisers_and_a_missing_kernel_fall_back(monkeypatch):
    parameters = [torch.ones(1, requires_grad=True)]
    for other in (
        torch.optim.SGD(parameters),
        torch.optim.Adam(parameters, amsgrad=True),
        DingAdam(parameters, optim_type="adamw"),
    ):
        assert fused_step(other) is None
    monkeypatch.delattr(torch, "_fused_adam_")
    assert fused_step(torch.optim.Adam(parameters)) is None
    assert pipelines.train("td3_bc", 2)[1].train_iter == 2


@pytest.mark.parametrize(
    ("processor", "broken", "chosen"),
    [
        ("AuthenticAMD avx512f", False, products.OneDnnProduct),
        ("AuthenticAMD avx512f", True, products.Product),
        ("GenuineIntel avx512f", False, products.Product),
    ],
)
def test_the_product_goes_by_the_processor(processor, broken, chosen, monkeypatch):
    monkeypatch.setattr(products, "_processor", lambda: processor)
    if broken:
        monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", None)
    assert type(products.best_product()) is chosen


def test_a_users_hooks_still_fire():
    cfg, policy, training, _ = pipelines.set_up("bc")
    calls = []
    policy._model.actor[0].register_forward_hook(lambda *_: calls.append("layer"))
    policy._optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    pipelines.run(2, lambda: [OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy)])
    assert calls == ["layer", "step"] * 2


def test_one_setting_gives_the_stock_updates_bits():
    ours, _ = pipelines.train("td3_bc", 4, {"offline.accelerate": False, "offline.precision": "bf16"})
    cfg, stock, training, _ = pipelines.set_up("td3_bc")
    pipelines.run(
        4, lambda: [OfflineMemoryDataFetcher(cfg, training), lambda ctx: stock.learn_mode.forward(ctx.train_data)]
    )
    pipelines.assert_same_bits(pipelines.weights(ours), pipelines.weights(stock))
