"""The speed-ups are in use, and step aside where they would change something."""

import sys
from collections import Counter

import pipelines
import pytest
import torch
from ding.framework import OfflineRLContext
from ding.torch_utils import Adam as DingAdam
from torch.utils._python_dispatch import TorchDispatchMode

from ding_ext import OfflineEvaluator, OfflineMemoryDataFetcher, OfflineTrainer
from ding_ext.training.speed import layers, native
from ding_ext.training.speed.optimizers import fused_step


@pytest.fixture
def torchs_kernels(monkeypatch):
    """Ours are called past torch's dispatcher, where a test cannot count them."""
    monkeypatch.setattr(native, "library", lambda: None)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.Adam(parameters, 0.1, weight_decay=0.3),
        lambda parameters: torch.optim.AdamW(parameters, 0.1, betas=(0.5, 0.9), weight_decay=0.3),
        lambda parameters: DingAdam(parameters, 0.1, grad_clip_type="clip_norm", clip_value=4.0),
    ],
)
def test_the_fused_step_is_the_optimisers_own(make, compiled, request):
    if not compiled:
        request.getfixturevalue("torchs_kernels")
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


def test_other_optimisers_and_a_missing_kernel_fall_back(monkeypatch, torchs_kernels):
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
        ("AuthenticAMD avx512f", False, layers.onednn_linear),
        ("AuthenticAMD avx512f", True, torch.nn.functional.linear),
        ("GenuineIntel avx512f", False, torch.nn.functional.linear),
    ],
)
def test_the_matmul_goes_by_the_processor(processor, broken, chosen, monkeypatch, torchs_kernels):
    monkeypatch.setattr(layers, "_processor", lambda: processor)
    if broken:
        monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", None)
    assert layers.best_linear() is chosen


def test_a_users_hooks_still_fire():
    cfg, policy, training, _ = pipelines.set_up("bc")
    calls = []
    policy._model.actor[0].register_forward_hook(lambda *_: calls.append("layer"))
    policy._optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    pipelines.run(2, lambda: [OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy)])
    assert calls == ["layer", "step"] * 2


def test_one_setting_gives_the_stock_updates_bits():
    as_stock = {"policy.learn.target_update_freq": 1, "policy.learn.grad_clip": 1.0}
    ours, _ = pipelines.train("td3_bc", 4, {"offline.accelerate": False, "offline.precision": "bf16", **as_stock})
    cfg, stock, training, _ = pipelines.set_up("td3_bc", as_stock)
    pipelines.run(
        4, lambda: [OfflineMemoryDataFetcher(cfg, training), lambda ctx: stock.learn_mode.forward(ctx.train_data)]
    )
    pipelines.assert_same_bits(pipelines.weights(ours), pipelines.weights(stock))


class Kernels(TorchDispatchMode):
    """Counts the kernels that run, and keeps the tensors that each was given."""

    def __init__(self):
        super().__init__()
        self.counts, self.given = Counter(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        self.counts[name] += 1
        self.given.append((name, [each for each in args if torch.is_tensor(each)]))
        return operator(*args, **(kwargs or {}))

    def square_matmuls(self):
        """Those with a hidden layer's 64 on two sides."""
        found = [tensors[-2:] for name, tensors in self.given if name in ("mm", "addmm", "_linear_pointwise")]
        return [
            pair
            for pair in found
            if sum(size == 64 for each in pair for size in each.shape) >= 2
            and all(16 <= size <= 64 for each in pair for size in each.shape)
        ]


def kernels_of_two_updates(name, settings=None):
    """The third and the fourth, which follow any recording."""
    cfg, policy, training, _ = pipelines.set_up(name, settings)
    ctx, fetcher, trainer = OfflineRLContext(), OfflineMemoryDataFetcher(cfg, training), OfflineTrainer(cfg, policy)
    for kernels in (Kernels(), Kernels()):
        for _ in range(2):
            fetcher(ctx)
            with kernels:
                trainer(ctx)
    return kernels


@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name in pipelines.POLICIES if name not in ("own", "awac")])
def test_updates_are_replayed_with_no_autograd_and_one_kernel_a_step(name, monkeypatch, torchs_kernels):
    backward, passes = torch.autograd.backward, []
    monkeypatch.setattr(torch.autograd, "backward", lambda *a, **k: passes.append(1) or backward(*a, **k))
    pipelines.train(name, 2, evaluate=False)
    recorded = len(passes)
    pipelines.train(name, 9, evaluate=False)
    assert len(passes) == 2 * recorded > 0
    counts = kernels_of_two_updates(name).counts
    assert counts["_fused_adam_"] + counts["_fused_adamw_"] >= 2 and not counts["addcdiv_"]
    assert not counts["t"] and not counts["convolution"]


@pytest.mark.parametrize(("name", "needed"), [("td3_bc", 23), ("rebrac", 25), ("iql", 30), ("bc", 6)])
def test_no_hidden_matmul_is_made_that_the_mathematics_does_not_need(name, needed, torchs_kernels):
    """Of two updates: one for a pass forward, two more back to the weights, or one back to the input alone."""
    assert len(kernels_of_two_updates(name).square_matmuls()) == needed


@pytest.mark.skipif(native.library() is None, reason="the C kernels are not built")
@pytest.mark.parametrize("name", ["stock_td3_bc", "rebrac", "iql", "cql", "bc"])
def test_our_kernels_do_the_layers_and_the_steps(name):
    left = kernels_of_two_updates(name).counts
    taken = "mm addmm matmul relu relu_ native_layer_norm layer_norm _fused_adam_ _foreach_norm ones_like"
    assert not set(left) & set(taken.split()) and left["threshold_backward"] <= 2 * (name == "cql")


def test_the_chosen_matmul_and_precision_are_used(monkeypatch, torchs_kernels):
    monkeypatch.setattr(layers, "emulates_bf16", lambda: False)
    reduced = kernels_of_two_updates("td3_bc", {"offline.precision": "bf16"}).square_matmuls()
    assert {each.dtype for pair in reduced for each in pair} == {torch.bfloat16}
    monkeypatch.setattr(layers, "best_linear", lambda: layers.onednn_linear)
    assert kernels_of_two_updates("td3_bc").counts["_linear_pointwise"] == 23


def test_an_update_of_ones_own_gets_the_fused_step_and_targets_that_move_in_place(monkeypatch, torchs_kernels):
    monkeypatch.setitem(pipelines.POLICIES, "td3", ("td3", False, {}))
    counts = kernels_of_two_updates("td3").counts
    assert (counts["_fused_adam_"], counts["_foreach_lerp_"], counts["addcdiv_"]) == (3, 2, 0)


def test_evaluation_goes_through_the_layers_in_tiles(torchs_kernels):
    cfg, policy, _, held_out = pipelines.set_up(
        "td3_bc",
        {"offline.metrics": ["td_error"], "offline.eval_batch_size": 700},
        pipelines.samples.dataset(lengths=[700] * 4),
    )
    with Kernels() as kernels:
        OfflineEvaluator(cfg, policy, held_out).evaluate()
    rows = {len(tensors[1]) for name, tensors in kernels.given if name == "addmm"}
    assert max(rows) == 256 and kernels.counts["relu_"] and not kernels.counts["relu"]


def test_training_says_so_if_the_kernels_were_not_built(monkeypatch, torchs_kernels):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(sys, "platform", "linux")
    with pytest.warns(UserWarning, match="C kernels are not built.*Install a C compiler"):
        pipelines.train("bc", 1, evaluate=False)
