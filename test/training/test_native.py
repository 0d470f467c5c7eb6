"""The C kernels against torch in double precision."""

import platform
import shutil

import pytest
import torch
from forks import in_forks
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ding_ext.training.speed import elementwise, native, native_layers

can_build = shutil.which("cc") and (platform.system(), platform.machine()) == ("Linux", "x86_64")
pytestmark = pytest.mark.skipif(
    not can_build or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="no kernels here"
)
#: Around every edge of a vector, tile, panel and block.
SIZES = st.sampled_from([1, 2, 5, 6, 7, 8, 9, 15, 16, 17, 23, 33, 56, 57, 63, 64, 65, 128, 130, 257, 300])
LAYOUTS = st.sampled_from(["rows", "columns", "strided", "expanded"])
SEEDS = st.integers(0, 99)


def matrix(rows, columns, layout, density=1.0):
    values = torch.randn(rows, columns) * (torch.rand(rows, columns) < density)
    if layout == "strided":
        return values.repeat_interleave(2, 0).repeat_interleave(3, 1)[1::2, 2::3]
    return {"rows": values, "columns": values.t().contiguous().t(), "expanded": values[:1].expand(rows, -1)}[layout]


def test_they_are_built_from_these_sources():
    assert native.library() is not None, "Install again: pip install -e ."


@pytest.mark.parametrize("threads", [1, 3])
@given(SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS, st.sampled_from([0, 0.1, 0.5, 1]), st.booleans(), SEEDS)
def test_a_product_of_any_shape_and_layout(threads, rows, depth, columns, left, right, density, plain, seed):
    torch.manual_seed(seed)
    left, right, bias = matrix(rows, depth, left, density), matrix(depth, columns, right), torch.randn(columns)
    gate, guarded = torch.randn(rows, columns), torch.full((rows + 2, columns), 7.0)
    expected = left.double() @ right.double()
    options = {} if plain else {"relu": True, "gate": gate}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        run = native.BINDERS[native.matmul](left, right, None if plain else bias, guarded[1:-1], **options)
    if threads == 1:
        run()
    else:  # a process that has started OpenMP's threads cannot use them in a fork
        guarded = torch.tensor(in_forks(lambda: (run(), guarded.numpy())[1])[0])
    wanted = expected if plain else (expected + bias).relu() * (gate > 0)
    torch.testing.assert_close(guarded[1:-1].double(), wanted, rtol=1e-5, atol=1e-4)
    assert (guarded[[0, -1]] == 7).all()
    assert not plain or guarded[1:-1].equal(native.matmul(left, right, None))


def test_skipping_zeros_changes_no_bit_and_hides_no_nan():
    sparse, right = matrix(40, 200, "rows", 0.3), matrix(200, 128, "rows")
    after_dense_rows = native.matmul(torch.cat([matrix(16, 200, "rows"), sparse]), right, None)[16:]
    assert native.matmul(sparse, right, None).equal(after_dense_rows)
    sparse[3, 5], out = torch.nan, torch.empty(40, 128)
    native.BINDERS[native.matmul](sparse, right, None, out, relu=True)()
    assert out.isnan().all(1).nonzero().tolist() == [[3]]


@given(SIZES, SIZES.filter(lambda size: size > 4), st.booleans(), SEEDS)
def test_layers_have_torchs_first_and_second_gradients(rows, width, twice, seed):
    torch.manual_seed(seed)
    layer, norm, inputs = nn.Linear(9, width), nn.LayerNorm(width), torch.randn(2, rows, 9)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    found = []
    for ours in (True, False):
        given = (inputs if ours else inputs.double()).clone().requires_grad_()
        if ours:
            outputs = native_layers.layer_norm(norm, native_layers.linear(given, layer.weight, layer.bias))
        else:
            outputs = norm.double()(layer.double()(given))
        loss = outputs.sin().mean()
        if twice:
            loss = loss + torch.autograd.grad(loss, given, create_graph=True)[0].square().sum()
        found.append([outputs, *torch.autograd.grad(loss, [given, *layer.parameters(), *norm.parameters()])])
    torch.testing.assert_close(*found, check_dtype=False, rtol=1e-3, atol=1e-4)


def test_what_the_kernels_cannot_read_goes_to_torch():
    layer, inputs = nn.Linear(3, 4), torch.randn(5, 3)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        native_layers.linear(torch.randn(5, 2), layer.weight, layer.bias)
    assert native_layers.linear(inputs[:0], layer.weight, layer.bias).shape == (0, 4)
    mapped = torch.vmap(lambda row: native_layers.linear(row, layer.weight, layer.bias))(inputs)
    torch.testing.assert_close(mapped, layer(inputs))
    assert native_layers.linear(inputs.double(), layer.weight.double(), None).dtype == torch.float64


aten = torch.ops.aten
#: Each operator's arguments, from two matrices and a number.
SMALL_CALLS = [
    *((each, lambda a, b, n: (a, b)) for each in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)),
    *((each, lambda a, b, n: (a[:, :1], b[0])) for each in (aten.minimum.default, aten.maximum.default)),
    *((each, lambda a, b, n: (a, n)) for each in (aten.add.Tensor, aten.mul.Scalar, aten.div.Scalar, aten.rsub.Scalar)),
    (aten.div.Tensor, lambda a, b, n: (a[0, 0], b[0, 0])),
    (aten.clamp.default, lambda a, b, n: (a, n, 0.5)),
    (aten.clamp.default, lambda a, b, n: (a, None, n)),
    (aten.neg.default, lambda a, b, n: (a,)),
    (aten.clone.default, lambda a, b, n: (a,)),
    (aten.pow.Tensor_Scalar, lambda a, b, n: (a, 2)),
    (aten.pow.Tensor_Scalar, lambda a, b, n: (a, 1.0)),
    (aten.cat.default, lambda a, b, n: ([a, b[:, :3]], -1)),
    (aten.cat.default, lambda a, b, n: ([a, b],)),
    (aten.stack.default, lambda a, b, n: ([a[0], b[0]], 1)),
]


@given(st.integers(1, 60), st.integers(1, 60), LAYOUTS, LAYOUTS, st.sampled_from([3, -0.1, 0.99, 1e-6]), SEEDS)
def test_small_elementwise_calls_give_torchs_very_values(rows, columns, first, second, number, seed):
    torch.manual_seed(seed)
    matrices = [matrix(rows, columns, layout, 0.9) for layout in (first, second)]
    for each in matrices:
        for special in (torch.nan, torch.inf, 1e-42):
            each[0, torch.randint(columns, ())] = special
    for operator, arguments_from in SMALL_CALLS:
        arguments = arguments_from(*matrices, number)
        wanted = operator(*arguments)
        found = torch.full_like(wanted, 7)
        elementwise.bound(operator, arguments, {}, found)()
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def test_torch_keeps_the_calls_that_the_kernel_would_round_otherwise():
    values = torch.rand(5)
    for operator, arguments, options in [
        (aten.add.Tensor, (values, values), {"alpha": 0.3}),
        (aten.pow.Tensor_Scalar, (values, 3), {}),
        (aten.mul.Tensor, (values, values > 0.5), {}),
        (aten.mul.Tensor, (values, torch.tensor(0.1, dtype=torch.float64)), {}),
    ]:
        assert elementwise.bound(operator, arguments, options, torch.empty(5)) is None
