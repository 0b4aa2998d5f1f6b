"""`gemm` takes whatever `torch.matmul` takes, and its siblings what theirs do."""

import enum
import weakref
from itertools import pairwise

import numpy as np
import pytest
import torch
from calling import ACTIVATIONS, assert_right, on_our_kernels, on_torch
from torch.nn import functional

import tilewright.operators as ops
from tilewright.operators import devices

pytestmark = pytest.mark.usefixtures("both_launches")


def test_a_repeated_call_reads_its_own_tensors(draw):
    pairs = [(draw(24, 64), draw(48, 64).T) for _ in range(3)]
    with on_our_kernels(calls=3):
        results = [ops.gemm(a, b) for a, b in pairs]
    for (a, b), result in zip(pairs, results, strict=True):
        assert_right(result, a.double() @ b.double())


@pytest.mark.parametrize(
    ("a_shape", "weight_shape"),
    [
        ((64,), (64,)),
        ((64,), (48, 64)),
        ((24, 64), (64,)),
        ((64,), (3, 48, 64)),
        ((3, 8, 64), (64,)),
        ((2, 3, 4, 64), (48, 64)),
        ((24, 64), (3, 48, 64)),
        ((2, 3, 24, 64), (2, 3, 48, 64)),
        ((2, 1, 24, 64), (3, 48, 64)),
        ((1, 2, 1, 1, 24, 64), (2, 1, 2, 1, 48, 64)),
        ((3, 1, 3, 1, 8, 64), (3, 1, 2, 48, 64)),
    ],
    ids=str,
)
def test_vectors_batches_and_broadcasting(draw, a_shape, weight_shape):
    a, b = draw(*a_shape), draw(*weight_shape)
    b = b.mT if b.dim() > 1 else b
    with on_our_kernels(calls=1):
        result = ops.gemm(a, b)
    assert_right(result, a.double() @ b.double())
    assert result.is_contiguous()


VIEWS = {
    "transposed": lambda draw: draw(64, 24).T,
    "every other row": lambda draw: draw(48, 64)[::2],
    "every other column": lambda draw: draw(24, 128)[:, ::2],
    "one row, expanded": lambda draw: draw(1, 64).expand(24, 64),
    "one element, expanded": lambda draw: draw(1, 1).expand(24, 64),
    "sliding windows": lambda draw: draw(248).unfold(0, 64, 8),
    "permuted batches": lambda draw: draw(24, 2, 3, 64).permute(2, 1, 0, 3),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(draw, weight, view):
    a = VIEWS[view](draw)
    assert_right(ops.gemm(a, weight.T), a.double() @ weight.double().T)


def test_one_shape_with_other_strides_or_another_address_is_another_launch(draw, weight):
    memory = draw(24 * 72 + 1)
    for pitch, start in [(64, 0), (72, 0), (66, 0), (64, 1)]:
        a = memory.as_strided((24, 64), (pitch, 1), start)
        assert_right(ops.gemm(a, weight.T), a.double() @ weight.double().T)


def test_a_tensor_that_only_looks_like_the_last_one_is_not_taken_for_it(draw, x, weight):
    exact, bias = x.double() @ weight.double().T, draw(96)
    for each in (bias[:48], bias[1:49], bias[::2], bias[:48].float(), bias[:1], bias[:48]):
        assert_right(ops.linear(x, weight, each), exact + each)
    with pytest.raises(ops.UnsupportedError, match="negated"):
        ops.linear(torch._neg_view(x), weight, bias[:48])
    with pytest.raises(ops.ShapeError):
        ops.linear(x.view(48, 32), weight, bias[:48])
    with pytest.raises(ops.ArgumentTypeError):
        ops.linear(x, weight.half(), bias[:48])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_dtypes(x, weight, dtype):
    assert_right(ops.gemm(x.to(dtype), weight.to(dtype).T), x.double() @ weight.double().T, dtype)


def test_fp32_is_rounded_to_tf32_only_while_torch_allows_it(device):
    a, b = torch.full((24, 64), 1 + 2**-20, device=device), torch.eye(48, 64, device=device).T
    assert ops.gemm(a, b).unique().tolist() == [1 + 2**-20]
    torch.set_float32_matmul_precision("high")
    try:
        assert ops.gemm(a, b).unique().tolist() == [1]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert ops.gemm(a, b).unique().tolist() == [1 + 2**-20]


def test_a_wider_output_is_never_rounded_to_the_inputs_dtype(device, weight):
    a = torch.randint(-128, 128, (24, 64), device=device).bfloat16()
    exact = (a.double() @ weight.double().T).float()
    assert torch.equal(ops.gemm(a, weight.T, out_dtype=torch.float32), exact)
    assert torch.equal(ops.gemm(a, weight.T, out=torch.empty_like(exact)), exact)


def test_all_the_terms_make_one_call_and_new_numbers_no_new_kernel(draw, x, weight):
    c, bias, problems = draw(24, 48), draw(48), set()
    for alpha, beta in [(0.5, 2), (np.float32(-0.25), 0.75)]:
        terms = {"alpha": alpha, "beta": beta, "bias": bias, "activation": ops.Activation.GELU}
        with on_our_kernels(calls=1):
            result = ops.gemm(x, weight.T, c, **terms)
        assert_right(result, functional.gelu(float(alpha) * x.double() @ weight.double().T + beta * c.double() + bias))
        problems.add(ops.explain(x, weight.T, c, **terms).problem)
    assert len(problems) == 1


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_linear(draw, weight, activation):
    x, bias = draw(2, 12, 64), draw(48)
    exact = functional.linear(x.double(), weight.double(), bias.double())
    result = ops.linear(x, weight, bias, activation=activation)
    assert_right(result, ACTIVATIONS[activation](exact) if activation else exact)


def test_linear_takes_vectors(x, weight, draw):
    bias = draw(48)
    assert_right(ops.linear(x[0], weight, bias), functional.linear(x[0].double(), weight.double(), bias.double()))
    assert_right(ops.linear(x, weight[0]), functional.linear(x.double(), weight[0].double()))


@pytest.mark.parametrize("stacked", [True, False], ids=["stacked", "pair"])
def test_gated_linear(draw, x, stacked):
    gate, up = draw(48, 64), draw(48, 64)
    with on_our_kernels(calls=1):
        result = ops.gated_linear(x, torch.cat([gate, up]) if stacked else (gate, up))
    assert_right(result, functional.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T))


def test_gated_linear_with_gelu(draw, x):
    gate, up = draw(48, 64), draw(48, 64)
    exact = functional.gelu(x.double() @ gate.double().T) * (x.double() @ up.double().T)
    assert_right(ops.gated_linear(x, (gate, up), activation="gelu"), exact)


class Act(enum.Enum):
    NONE = 0
    GELU = 1


@ops.epilogue
def residual(acc, skip, scale, act):
    y = acc * scale
    if act == Act.GELU:
        y = ops.math.gelu(y)
    return y + skip, y


def test_an_epilogue_with_two_outputs(draw, x, weight):
    inputs = {"skip": draw(24, 48), "scale": draw(24, 1), "act": Act.GELU}
    exact = residual(x.double() @ weight.double().T, **inputs)
    outs = (draw(24, 48), draw(24, 48))
    assert ops.gemm(x, weight.T, epilogue=residual(**inputs), out=outs)[1] is outs[1]
    for found, expected in zip([*ops.gemm(x, weight.T, epilogue=residual(**inputs)), *outs], exact * 2, strict=True):
        assert_right(found, expected)


@pytest.mark.parametrize(("a_scales", "b_scales"), [((), ()), ((24, 1), (1, 48))], ids=["tensor", "row"])
def test_scaled_fp8(draw, x, weight, a_scales, b_scales):
    scale_a, scale_b = (draw(*shape, dtype=torch.float32) + 2 for shape in (a_scales, b_scales))
    a, b = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e5m2).T
    assert_right(ops.gemm(a, b, scale_a=scale_a, scale_b=scale_b), x.double() @ weight.double().T * scale_a * scale_b)


def test_block_scaled_fp8(draw, card):
    if card.gpu.capability != 90:
        pytest.skip("Block scales need the Hopper family.")
    a, b = draw(24, 256, dtype=torch.float8_e4m3fn), draw(256, 256, dtype=torch.float8_e4m3fn).T
    scale_a, scale_b = draw(24, 2, dtype=torch.float32) + 2, draw(2, 2, dtype=torch.float32) + 2
    scaled_a = a.double() * scale_a.repeat_interleave(128, 1)
    scaled_b = b.double() * scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    assert_right(ops.gemm(a, b, scale_a=scale_a, scale_b=scale_b), scaled_a @ scaled_b)


def test_int8_is_exact_and_scales_make_it_bf16(device, draw):
    a, b = (torch.randint(-128, 128, (rows, 64), dtype=torch.int8, device=device) for rows in (24, 48))
    exact = a.double() @ b.double().T
    assert torch.equal(ops.gemm(a, b.T), exact.int())
    scale_a, scale_b = draw(24, 1, dtype=torch.float32), draw(1, 48, dtype=torch.float32)
    assert_right(ops.gemm(a, b.T, scale_a=scale_a, scale_b=scale_b), exact * scale_a * scale_b)


ENDS = [5, 5, 24]
PARTS = [slice(*ends) for ends in pairwise([0, *ENDS])]


@pytest.fixture
def offsets(device):
    return torch.tensor(ENDS, dtype=torch.int32, device=device)


def test_groups_of_rows_with_a_bias_each(draw, x, offsets):
    b, bias = draw(3, 48, 64).mT, draw(3, 48)
    exact = torch.cat([x[rows].double() @ b[group].double() + bias[group] for group, rows in enumerate(PARTS)])
    with on_our_kernels(calls=1):
        assert_right(ops.grouped_gemm(x, b, offsets, bias=bias), exact)


def test_groups_of_rows_in_fp16(draw, offsets):
    a, b = draw(24, 64, dtype=torch.float16), draw(3, 48, 64, dtype=torch.float16).mT
    exact = torch.cat([a[rows].double() @ b[group].double() for group, rows in enumerate(PARTS)])
    assert_right(ops.grouped_gemm(a, b, offsets), exact, torch.float16)


def test_groups_of_rows_in_fp8_with_scales_each(draw, offsets):
    a, b = draw(24, 64, dtype=torch.float8_e4m3fn), draw(3, 48, 64, dtype=torch.float8_e4m3fn).mT
    scale_a, scale_b = draw(24, dtype=torch.float32) + 2, draw(3, 48, dtype=torch.float32) + 2
    exact = torch.cat([a.double()[rows] @ b.double()[group] * scale_b[group] for group, rows in enumerate(PARTS)])
    assert_right(ops.grouped_gemm(a, b, offsets, scale_a=scale_a, scale_b=scale_b), exact * scale_a[:, None])


def test_groups_of_the_sum(draw, x, offsets):
    b = draw(24, 48)
    assert_right(ops.grouped_gemm(x.T, b, offsets), torch.stack([x[k].double().T @ b[k].double() for k in PARTS]))


def test_groups_of_columns(draw, x, offsets):
    a = draw(3, 48, 64)
    exact = torch.cat([a[group].double() @ x[cols].double().T for group, cols in enumerate(PARTS)], dim=1)
    assert_right(ops.grouped_gemm(a, x.T, offsets), exact)


@pytest.mark.parametrize("ends", [[-7, 12, 24], [20, 4, 9], [8, 2**31 - 1, 3], [-(2**31), 0, 1000]], ids=str)
def test_bad_offsets_write_nothing_outside_the_output(draw, device, x, ends):
    memory = torch.full((3, 24, 48), 7.0, dtype=torch.bfloat16, device=device)
    ops.grouped_gemm(x, draw(3, 48, 64).mT, torch.tensor(ends, dtype=torch.int32, device=device), out=memory[1])
    assert memory[::2].unique().tolist() == [7]
    assert memory[1].isfinite().all()


class Foreign:
    """All that a CuPy or JAX array has in common with a tensor."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_arrays_come_in_through_dlpack(draw, x, weight):
    bias, out = draw(48), draw(24, 48)
    exact = x.double() @ weight.double().T
    assert_right(ops.gemm(Foreign(x), Foreign(weight.T)), exact)
    assert_right(ops.linear(Foreign(x), Foreign(weight), Foreign(bias)), exact + bias)
    assert ops.gemm(x, weight.T, out=Foreign(out)).data_ptr() == out.data_ptr()
    assert_right(out, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_arrays_of_other_libraries(monkeypatch, library):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    asarray = pytest.importorskip(library).asarray
    a, b = (np.random.randint(-4, 5, shape).astype(np.float16) for shape in [(24, 64), (64, 48)])
    assert np.array_equal(ops.gemm(asarray(a), asarray(b)).cpu(), a @ b)


def test_out_may_interleave_with_a_in_one_buffer(draw, weight):
    memory = draw(24, 112)
    a, out = memory[:, :64], memory[:, 64:]
    assert ops.gemm(a, weight.T, out=out) is out
    assert_right(out, a.double() @ weight.double().T)


def test_a_transposed_out(draw, x, weight):
    assert_right(ops.gemm(x, weight.T, out=draw(48, 24).T), x.double() @ weight.double().T)


def test_an_out_that_overlaps_an_operand_is_refused_even_after_a_call_of_the_same_shapes(draw):
    memory, other = draw(96, 64), draw(64, 64)
    ops.gemm(memory[:64], other.T, out=draw(64, 64))
    before = memory.clone()
    with pytest.raises(ops.ArgumentError, match="share no memory with a"):
        ops.gemm(memory[:64], other.T, out=memory[32:])
    with pytest.raises(ops.ArgumentError, match="share no memory with b"):
        ops.gemm(other, memory[:64].T, out=memory[:64])
    with pytest.raises(ops.ArgumentError, match="share no memory with input c"):
        ops.gemm(other, other.T, memory[:64], out=memory[32:])
    with pytest.raises(ops.ArgumentError, match="hold each element once"):
        ops.gemm(other, other.T, out=memory[0].expand(64, 64))
    assert torch.equal(memory, before)


@pytest.mark.parametrize("compute", [ops.grouped_gemm, on_torch], ids=["kernel", "fallback"])
def test_rows_past_the_last_group_are_zero(draw, device, monkeypatch, compute):
    allocator = devices.allocator
    monkeypatch.setattr(devices, "allocator", lambda *given: lambda: allocator(*given)().fill_(77))
    a, b, bias = draw(64, 64), draw(3, 48, 64).mT, draw(3, 48)
    out = compute(a, b, offsets=torch.tensor([16, 16, 48], dtype=torch.int32, device=device), bias=bias)
    exact = [a[:16].double() @ b[0].double() + bias[0], a[16:48].double() @ b[2].double() + bias[2]]
    assert_right(out, torch.cat([*exact, exact[0] * 0]))


def test_a_prepared_launch_keeps_no_tensor_alive(draw):
    given = [draw(24, 64), draw(48, 64), draw(24, 48)]
    storages = [weakref.ref(each.untyped_storage()) for each in given]
    ops.gemm(given[0], given[1].T, given[2], out=given[2])
    ops.linear(given[0], given[1].requires_grad_())
    given.clear()
    assert [storage() for storage in storages] == [None] * 3
