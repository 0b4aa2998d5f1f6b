"""Under `enable` torch's products give what they gave, from our kernels."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from calling import assert_right, on_our_kernels
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import tilewright.operators as ops
from tilewright.operators import torch_estimate

pytestmark = pytest.mark.usefixtures("kernels_only", "with_and_without_native")


@pytest.fixture(params=["python", "native"])
def with_and_without_native(request):
    if request.param == "native":
        request.getfixturevalue("native")


@pytest.fixture
def by_default(kernels_only, monkeypatch):
    """The default options, on a card where dispatch never prefers torch."""
    ops.GlobalOptions().fallback = True
    monkeypatch.setattr(torch_estimate, "why_torch_is_faster", lambda *_: None)


def assert_same(found, expected):
    assert (found.dtype, found.shape, found.stride()) == (expected.dtype, expected.shape, expected.stride())
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)


CALLS = {
    "mm": lambda x, w, c: x @ w.T,
    "mm into out": lambda x, w, c: torch.mm(x, w.T, out=c),
    "linear": lambda x, w, c: functional.linear(x.view(2, 12, 64), w, c[0]),
    "addmm": lambda x, w, c: torch.addmm(c, x, w.T),
    "addmm with factors": lambda x, w, c: torch.addmm(c, x, w.T, alpha=0.5, beta=2),
    "addmm that ignores c": lambda x, w, c: torch.addmm(c.fill_(torch.nan), x, w.T, beta=0),
    "addmm into out": lambda x, w, c: torch.addmm(w[:, 0].clone(), x, w.T, out=c),
    "addmm in place": lambda x, w, c: c.addmm_(x, w.T),
    "bmm": lambda x, w, c: torch.bmm(x.view(2, 12, 64), w.view(2, 24, 64).mT),
    "baddbmm": lambda x, w, c: torch.baddbmm(c[None], x[None], w[None].mT),
    "einsum": lambda x, w, c: torch.einsum("mk,nk->mn", x, w),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_product_runs_on_our_kernels_with_torchs_strides(draw, name):
    for _ in range(3):
        x, weight, c = draw(24, 64), draw(48, 64), draw(24, 48)
        expected = CALLS[name](x, weight, expected_c := c.clone())
        with ops.enable(), on_our_kernels(calls=1):
            found = CALLS[name](x, weight, c)
        assert_same(found, expected)
        assert (found is c) == (expected is expected_c)


def test_factors_change_from_call_to_call(draw, x, weight):
    c, factors = draw(24, 48), [(0.5, 2), (-2, 0.25), (1, 1), (1, 0), (0.5, 2), (3.0, -0.5), (0.25, 1.5)] * 2
    with ops.enable():
        found = [torch.addmm(c, x, weight.T, alpha=alpha, beta=beta) for alpha, beta in factors]
    for each, (alpha, beta) in zip(found, factors, strict=True):
        assert_right(each, alpha * x.double() @ weight.double().T + beta * c.double())


def test_switches_nest_and_repeat(x, weight):
    outer = ops.enable()
    with ops.enable() as inner:
        pass
    inner.undo()
    with on_our_kernels(calls=1):
        x @ weight.T
    outer.undo()
    outer.undo()
    with on_our_kernels(calls=0):
        x @ weight.T


def test_autograd_autocast_and_modes_stay_torchs(device, x, weight):
    x, weight = x.float().requires_grad_(), weight.float().requires_grad_()
    with ops.enable(), on_our_kernels(calls=3), FlopCounterMode(display=False) as counter:
        with torch.autocast(device.type, torch.bfloat16):
            out = functional.linear(x, weight)
        out.backward(torch.ones_like(out))
    assert out.grad_fn.name() == "MmBackward0" and counter.get_total_flops() == 3 * 2 * 24 * 48 * 64
    assert_right(weight.grad, x.double().sum(0).expand(48, 64), torch.float32)


def test_inductors_extern_calls_are_reached_and_our_code_is_not_traced(x, weight, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    graphs, untraced = [], torch.compiler.disable(torch.mm, recursive=False)
    with ops.enable():
        with on_our_kernels(calls=1):
            out = torch.compile(lambda x, w: x @ w.T)(x, weight)
        torch.compile(lambda x, w: untraced(x, w), backend=lambda graph, _: graphs.append(graph) or graph)(x, weight.T)
    assert_right(out, x.double() @ weight.double().T)
    assert not graphs


MISTAKES = {
    "shapes": lambda x, w: torch.mm(x, w),
    "dtypes": lambda x, w: torch.mm(x, w.T.half()),
    "ranks": lambda x, w: torch.mm(x[None], w.T),
    "batches that only broadcast": lambda x, w: torch.bmm(x.view(2, 12, 64), w.T[None]),
    "the dtype of out": lambda x, w: torch.mm(x, w.T, out=x.new_empty(24, 48, dtype=torch.float32)),
    "the dtype of a bias": lambda x, w: torch.addmm(w[:, 0].float(), x, w.T),
    "a c that cannot grow in place": lambda x, w: w[:, 0].clone().addmm_(x, w.T),
}


class Tagged(torch.Tensor):
    pass


def test_a_subclass_gets_the_bits_of_a_plain_tensor_and_keeps_its_type(x, weight):
    with ops.enable(), on_our_kernels(calls=9):
        for _ in range(3):
            tagged, plain = x.as_subclass(Tagged) @ weight.T, x @ weight.T
            out = torch.empty_like(tagged)
            assert torch.mm(x, weight.T, out=out) is out and type(tagged) is type(out) is Tagged
            assert torch.equal(tagged, plain) and torch.equal(out, plain)


def test_options_that_forbid_torch_refuse_an_out_that_it_would_resize(x, weight):
    with ops.enable(), pytest.raises(ops.UnsupportedError):
        torch.mm(x, weight.T, out=x.new_empty(0))


@pytest.mark.parametrize("start", [0, 8, 1])
def test_no_kernel_reads_a_weight_whose_memory_was_freed(draw, x, start):
    weight = draw(48 * 64 + 8)[start:][: 48 * 64].view(48, 64).T
    storage, size = weight.untyped_storage(), weight.untyped_storage().nbytes()
    with ops.enable():
        for _ in range(2):
            with on_our_kernels(calls=4):
                x @ weight, x @ weight, x @ weight, ops.gemm(x, weight)
            storage.resize_(0)
            with on_our_kernels(calls=0), pytest.raises(RuntimeError, match=r"(?i)not allocated|storage"):
                x @ weight
            with pytest.raises(ops.ArgumentError, match="resized to 0"):
                ops.gemm(x, weight)
            storage.resize_(size)


@pytest.mark.usefixtures("by_default")
class TestByDefault:
    @pytest.mark.parametrize("name", MISTAKES)
    def test_errors_are_torchs_own(self, x, weight, name):
        with pytest.raises(RuntimeError) as expected:
            MISTAKES[name](x, weight)
        with ops.enable(), pytest.raises(RuntimeError) as raised:
            MISTAKES[name](x, weight)
        assert (raised.type, str(raised.value)) == (expected.type, str(expected.value))

    @pytest.mark.parametrize(
        "call",
        [
            lambda x, w: torch.mm(x, w.T, out=x.new_empty(0)),
            lambda x, w: torch.mm(x, w.T, out=x.new_empty(48, 24).T),
            lambda x, w: x[:0] @ w.T,
            lambda x, w: x.cfloat().conj() @ w.cfloat().T,
            lambda x, w: torch.addmm(w[:, 0], x / 0, w.T, alpha=0),
            lambda x, w: x.float() @ w.float().T,
        ],
        ids=["resized out", "transposed out", "empty", "complex", "alpha of 0", "fp32"],
    )
    def test_the_rest_is_left_to_torch(self, x, weight, call):
        expected, before = call(x, weight), ops.stats().families
        with ops.enable():
            found = call(x, weight)
        torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True, check_stride=True)
        assert all(count == before[name] for name, count in ops.stats().families.items() if name != "torch")

    def test_no_kernel_splits_k_while_torch_forbids_that(self, request, draw):
        a, b = draw(8, 8192), draw(64, 8192).T
        assert ops.explain(a, b).config.splits_k
        if a.is_cuda:  # torch heeds its switch only there
            torch.backends.cuda.preferred_blas_library("cublaslt")
            request.addfinalizer(partial(torch.backends.cuda.preferred_blas_library, "default"))
        with ops.enable():
            with on_our_kernels(calls=1):
                a @ b
            switch = partial(setattr, torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction")
            request.addfinalizer(partial(switch, True))
            switch((False, False))
            with on_our_kernels(calls=0):
                a @ b


def scaled_calls(draw):
    fp8, fp32 = partial(draw, dtype=torch.float8_e4m3fn), partial(draw, dtype=torch.float32)
    a, b, bf16 = fp8(64, 512), fp8(256, 512).T, {"out_dtype": torch.bfloat16}
    by_tensor, by_row = (fp32(), fp32()), (fp32(64, 1), fp32(1, 256))
    by_block, row_wise = (fp32(4, 64).T, fp32(2, 4).T), functional.ScalingType.RowWise
    offsets = torch.tensor([16, 16, 64], dtype=torch.int32, device=a.device)
    experts = draw(3, 256, 512).mT
    return {
        "tensor": partial(torch._scaled_mm, a, b, *by_tensor, draw(256), **bf16),
        "row": partial(torch._scaled_mm, a, b, *by_row, **bf16, use_fast_accum=True),
        "block": partial(torch._scaled_mm, a, b, *by_block, **bf16),
        "public": partial(functional.scaled_mm, a, b, by_row[0], row_wise, by_row[1], row_wise),
        "int8": partial(torch._int_mm, (4 * a.float()).char(), (4 * b.float()).char()),
        "fp32 out": partial(torch.mm, a.bfloat16(), b.bfloat16(), out_dtype=torch.float32),
        "rows": partial(torch._grouped_mm, a.bfloat16(), experts, offsets),
        "sums": partial(torch._grouped_mm, a.bfloat16().T, draw(64, 256), offsets),
        "scaled rows": partial(
            torch._scaled_grouped_mm, a, experts.to(a.dtype), fp32(64), fp32(3, 256), offsets, **bf16
        ),
    }


@pytest.mark.gpu
def test_scaled_and_grouped_products(draw):
    for name, call in scaled_calls(draw).items():
        if name == "block" and torch.version.cuda < "12.9":
            continue
        expected = call()
        with ops.enable(), on_our_kernels(calls=3):
            found = [call(), call(), call()]
        for each in found:
            assert_same(each, expected)


@pytest.mark.parametrize(("override", "precision"), [("0", "full"), ("", "tf32")])
def test_nvidias_switch_forbids_tf32(monkeypatch, override, precision):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    script = (
        "import torch, tilewright.operators as ops; torch.set_float32_matmul_precision('high'); "
        "print(ops.get_operators(torch.ones(8, 8), torch.ones(8, 8))[0]._problem.precision)"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True).strip() == precision
