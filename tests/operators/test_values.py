"""Wrong values that other GEMM libraries have given."""

import pytest
import torch
from calling import assert_right

import tilewright.operators as ops

pytestmark = pytest.mark.usefixtures("both_launches")


def test_c_is_not_read_when_beta_is_0(draw):
    a, b = draw(65, 64), draw(72, 64).T
    assert_right(ops.gemm(a, b, a.new_full((65, 72), torch.nan), beta=0.0), a.double() @ b.double())


def test_accumulating_in_place(device):
    a, b, c = (torch.ones(64, 64, dtype=torch.bfloat16, device=device) for _ in range(3))
    assert ops.gemm(a, b.T, c, out=c) is c
    assert c.unique().tolist() == [65]
    assert ops.gemm(a, b.T, c, out=c).unique().tolist() == [129]


@pytest.mark.parametrize(("m", "n", "term"), [(1100, 1, "c"), (65, 1, "c"), (1, 1100, "c"), (1, 1100, "bias")])
def test_accumulating_in_place_into_one_column_or_row(draw, m, n, term):
    """A ragged last tile may overlap its neighbour, but not where both would add to the same element."""
    a, b, out = draw(m, 64), draw(n, 64).T, draw(m, n)
    exact = a.double() @ b.double() + out
    assert_right(ops.gemm(a, b, out=out, **{term: out}), exact)


@pytest.mark.gpu
def test_an_output_of_more_than_2_to_the_31_elements(draw):
    a, b = draw(16768, 64), draw(128256, 64).T
    out = ops.gemm(a, b, out=a.new_full((16768, 128256), torch.nan))
    rows = [0, 8371, 8372, 16743, 16744, 16767]  # those around 2^31 bytes and 2^31 elements
    assert_right(out[rows], a[rows].double() @ b.double())
    del out
    torch.cuda.empty_cache()


def test_rows_more_than_2_to_the_31_elements_apart(draw, x, weight):
    memory = x.new_empty(24, 2**31 // 22 // 64 * 64)  # on the host, only the pages that are touched exist
    a, out = memory[:, :64].copy_(x), memory[:, 64:112]
    assert_right(ops.gemm(a, weight.T, out=out), x.double() @ weight.double().T)
    del memory, a, out
    torch.cuda.empty_cache()


def test_a_slice_that_starts_off_alignment(draw, weight):
    a = draw(24, 72)[:, 1:65]
    assert_right(ops.gemm(a, weight.T), a.double() @ weight.double().T)


def test_an_odd_vocabulary(device, draw):
    a, b = draw(3, 64), draw(50257 if device.type == "cuda" else 50257 % 512, 64).T
    assert_right(ops.gemm(a, b), a.double() @ b.double())


def test_a_column_major_a_whose_rows_end_inside_a_vector(draw, weight):
    memory = draw(64, 64)
    memory[:, 57:] = torch.nan
    a = memory.T[:57]
    assert a.stride() == (1, 64)
    assert_right(ops.gemm(a, weight.T), a.double() @ weight.double().T)


@pytest.mark.parametrize("first_column", [8, 3])
def test_an_out_inside_a_larger_tensor_leaves_its_neighbours(x, weight, first_column):
    memory = x.new_full((40, 64), 99)
    out = ops.gemm(x, weight.T, out=memory[5:29, first_column : first_column + 48])
    assert_right(out, x.double() @ weight.double().T)
    out.fill_(99)
    assert memory.unique().tolist() == [99]


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((0, 64), (64, 48)), ((24, 64), (64, 0)), ((0, 24, 64), (64, 48)), ((24, 0), (0, 48)), ((0,), (0,))],
    ids=str,
)
def test_empty_problems_are_as_in_torch(draw, a_shape, b_shape):
    a, b = draw(*a_shape), draw(*b_shape)
    assert torch.equal(ops.gemm(a, b), a @ b)
    assert torch.equal(ops.gemm(a, b, out=torch.full_like(a @ b, torch.nan)), a @ b)


def test_an_empty_sum_still_gets_its_bias(draw):
    bias = draw(48)
    assert torch.equal(ops.linear(draw(24, 0), draw(48, 0), bias), bias.expand(24, 48))


def test_an_empty_group(draw, device):
    a, offsets = draw(16, 64), torch.tensor([4, 4, 16], dtype=torch.int32, device=device)
    b, c = draw(3, 48, 64).mT, draw(16, 48)
    exact = torch.cat([a[:4].double() @ b[0].double(), a[4:].double() @ b[2].double()])
    assert_right(ops.grouped_gemm(a, b, offsets), exact)
    assert ops.grouped_gemm(a.T, c, offsets, out=a.new_ones(3, 64, 48))[1].unique().tolist() == [0]


def test_a_row_keeps_its_bits_in_any_batch(device):
    n, k, sizes = (2048, 2048, (1, 2, 17, 129, 1024)) if device.type == "cuda" else (16, 1024, (1, 2, 17, 129))
    a, weight = (torch.randn(rows, k, dtype=torch.bfloat16, device=device) for rows in (sizes[-1], n))
    with ops.options(batch_invariant=True):
        whole = ops.linear(a, weight)
        for m in sizes:
            assert torch.equal(ops.linear(a[-m:], weight), whole[-m:])
    torch.testing.assert_close(whole.double(), a.double() @ weight.double().T, rtol=2**-8, atol=0.01)


def test_a_long_sum_has_the_same_bits_every_time_and_torchs_error(device):
    n, k, runs = (128, 16384, 20) if device.type == "cuda" else (32, 4096, 2)
    a, weight = (torch.randn(rows, k, dtype=torch.bfloat16, device=device) for rows in (16, n))
    first, *rest = (ops.linear(a, weight) for _ in range(runs))
    assert all(torch.equal(first, each) for each in rest)
    exact = a.double() @ weight.double().T
    assert (first - exact).norm() <= 1.1 * (a @ weight.T - exact).norm()


@pytest.mark.gpu
def test_fp8_sums_are_promoted_every_128_of_k_unless_fast_accum(card, device):
    """The tensor cores cut off a sum's low bits, so with positive terms its error grows with its length."""
    if card.gpu.capability != 90:
        pytest.skip("The short sums are wgmma's.")
    a, weight = (torch.rand(128, 16384, device=device).to(torch.float8_e4m3fn) for _ in range(2))

    def error(k, fast_accum):
        with ops.options(batch_invariant=True):  # a split of K would shorten the sums too
            found = ops.gemm(a[:, :k], weight[:, :k].T, fast_accum=fast_accum, out_dtype=torch.float32)
        exact = a[:, :k].double() @ weight[:, :k].double().T
        return float((found - exact).norm() / exact.norm())

    promoted = error(16384, fast_accum=False)
    assert promoted < error(16384, fast_accum=True) / 10
    assert promoted < 1.5 * error(128, fast_accum=True)


def test_nan_and_infinity_stay_in_their_rows(x, weight):
    x[3, 5], x[7, 0], weight[:, 0] = torch.nan, torch.inf, 1
    torch.testing.assert_close(ops.linear(x, weight), (x.double() @ weight.double().T).bfloat16(), equal_nan=True)
