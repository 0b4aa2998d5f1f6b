"""fp32 on the tensor cores is as good as fp32, whatever the data. Only a GPU shows how they round."""

import math
from dataclasses import replace

import pytest
import torch
from calling import on_our_kernels
from emulator import EmulatedDevice
from harness import Case, mutate
from torch.nn.functional import pad

import tilewright.operators as ops
from tilewright.kernels.common.survey import LEAST_PRODUCTS
from tilewright.kernels.gpu import H100
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.family import FAMILY
from tilewright.kernels.operands import Strides, b_slots, typical_placement
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.problem import Grouping, Problem
from tilewright.operators import dispatch, settings
from tilewright.results.record import Record
from tilewright.tuner.workloads.fusions import with_fusion

from .test_fused_kernels import fused, rotary

USUAL = HopperConfig(128, 32, 32, 4, consumers=2, direct_store=True)
SWAPPED = HopperConfig(24, 64, 32, 4, swap=True, direct_store=True)
LARGE = HopperConfig(128, 128, 32, 4, consumers=2)
K = 288  # long enough for a carry
LARGEST, ULP = torch.finfo(torch.float32).max, 2**-23


@pytest.fixture(params=[USUAL, SWAPPED], ids=["B in pieces", "A in pieces"])
def multiply(request, device):
    """Of A and of B's transpose."""
    return lambda a, b: ops.gemm(a.to(device), b.to(device).T, config=request.param).cpu()


def exact(a, b):
    return a.double() @ b.double().T


def assert_same(found, expected):
    torch.testing.assert_close(found, expected.float(), rtol=0, atol=0, equal_nan=True)


def assert_rounded_once(found, expected):
    """Sums in fp64 differ in their last bits with the order of their terms."""
    assert ((found - expected).abs() <= (expected.float() - expected).abs() + 2**-40 * expected.abs()).all()


def row_errors(found, expected):
    return (found - expected).norm(dim=1) / expected.norm(dim=1)


def any_numbers(rows, cols):
    """Every exponent is as likely, and the first row holds the ends of the range."""
    numbers = torch.randint(-(2**31), 2**31, (rows, cols)).int().view(torch.float32).nan_to_num(0)
    numbers[0, :6] = torch.tensor([LARGEST, -LARGEST, 2.0**-149, 2.0**-126 - 2.0**-149, 2.0**24 - 1, 2.0**105])
    return numbers


def test_the_identity_gives_back_every_number(multiply):
    numbers = any_numbers(40, K)
    assert_same(multiply(numbers, torch.eye(K)), numbers)
    assert_same(multiply(torch.eye(K), numbers), numbers.T)


def disguised(a, b):
    """Their product is the same, but further products that cancel keep its sums out of fp64."""
    added = K - a.shape[1]
    return pad(a, (0, added), value=1), torch.cat([b, torch.tensor([1.0, -1.0]).repeat(len(b), added // 2)], 1)


def test_the_pieces_hold_every_bit_of_a_number(multiply):
    a, b = disguised(torch.randn(40, 32), torch.eye(32))
    a *= 2.0 ** torch.randint(-140, 60, (40, 1))
    assert_same(multiply(a, b), a[:, :32])
    assert_same(multiply(b, a), a[:, :32].T)


@pytest.mark.parametrize("bits", [(18, 1), (1, 18), (9, 9)], ids=str)
def test_whole_numbers_give_exact_sums(multiply, bits):
    a, b = (torch.randint(1 - 2**each, 2**each, (40, K)).float() for each in bits)
    assert_same(multiply(a, b), exact(a, b))


def test_a_lone_product_is_rounded_as_fp32_rounds_it(multiply):
    a, b = torch.randn(K).diag(), torch.randn(40, K)
    assert_same(multiply(a, b), exact(a, b))
    assert_same(multiply(b, a), exact(b, a))


def test_pieces_round_a_lone_product_nearly_as_well(multiply):
    a, b = disguised(torch.randn(32).diag(), torch.randn(360, 32))
    expected = a[:, :32].double() @ b[:, :32].double().T
    ours, best = ((found - expected) / expected for found in (multiply(a, b), expected.float()))
    assert best.norm() < ours.norm() < 1.1 * best.norm() and abs(ours.mean()) < ULP / 50


def sparse(rows, k, count):
    """Each row has so many nonzeros. Their products' sums are exact in fp64, and have more bits than fp32."""
    places = torch.rand(rows, k).topk(count).indices
    numbers = torch.randint(2**19, 2**20, places.shape) * (torch.randint(2, places.shape) * 2 - 1) / 2**20
    return torch.zeros(rows, k).scatter(1, places, numbers)


@pytest.mark.parametrize("counts", [(2, K), (K, LEAST_PRODUCTS - 1), (K // 10, K // 10), (4, K // 2)], ids=str)
def test_a_sum_of_few_products_is_rounded_once(multiply, counts):
    a, b = (sparse(40, K, count) for count in counts)
    assert_same(multiply(a, b), exact(a, b))


@pytest.mark.parametrize("count", [1, 2, 6])
@pytest.mark.parametrize("elsewhere", [0, 2**-40])
def test_dense_lines_that_meet_in_few_places_are_rounded_once(multiply, count, elsewhere):
    a = torch.stack([sparse(40, K // 2, K // 2), elsewhere * torch.randn(40, K // 2)], 2).flatten(1)
    b = torch.stack([sparse(40, K // 2, count), torch.randn(40, K // 2)], 2).flatten(1)
    assert_rounded_once(multiply(a, b), exact(a, b))


@pytest.mark.parametrize(
    ("place", "of_a", "of_b"), [(-1, 1e3, 1), (-20, 1, 100), (-1, 20, 20), (3, 1e5, 1), (K // 2, 1e9, 1)], ids=str
)
def test_a_sum_with_a_dominant_term_is_rounded_once(multiply, place, of_a, of_b):
    a, b = torch.rand(40, K), torch.rand(48, K)
    a[:, place], b[:, place] = (of_a * (1 + a[:, place]), of_b * (1 + b[:, place]))
    assert_rounded_once(multiply(a, b), exact(a, b))


def test_a_large_number_that_meets_a_zero_hides_no_dominant_term(multiply):
    a, b = torch.rand(40, K), torch.rand(48, K)
    a[:, 0], a[:, -1], b[:, 0] = 500, 500, 0
    assert_rounded_once(multiply(a, b), exact(a, b))


def test_the_error_does_not_grow_with_k(multiply):
    a, b = (1 + torch.rand(8, 8192) / 256 for _ in range(2))  # every lesser product is positive
    assert row_errors(multiply(a, b), exact(a, b)).max() < ULP


@pytest.mark.parametrize(
    "config",
    [replace(SWAPPED, cluster_k=3), replace(USUAL, slices=2), replace(USUAL, stream_k=2)],
    ids=str,
)
def test_few_products_are_rounded_once_however_k_is_split(device, config):
    k = 4096 + 157  # several turns of each loop along K
    a, b = sparse(8, k, 7), sparse(24, k, k)
    a[1, 7], b[2, -1], a[3, -2] = math.nan, math.inf, 2.0**110
    assert_same(ops.gemm(a.to(device), b.to(device).T, config=config).cpu(), exact(a, b))


def test_sparse_lines_change_no_other_bits(multiply):
    a, b = sparse(40, K, K), sparse(48, K, K)
    before = multiply(a, b)
    rows, cols = [0, 13, 39], [5, 47]
    a[rows], b[cols], a[14] = sparse(3, K, 3), sparse(2, K, 9), 0
    expected = exact(a, b).float()
    before[rows], before[:, cols], before[14] = expected[rows], expected[:, cols], 0
    assert_same(multiply(a, b), before)


def test_a_sparse_lines_zeros_times_infinity_are_nan(multiply):
    a, b = sparse(40, K, 4), sparse(48, K, K)
    a[0, 70], a[9, 200], b[11, 70], b[40, 3] = 1, -math.inf, math.inf, math.nan
    expected = exact(a, b)
    assert expected[0, 11].isinf() and expected[:, 11].isnan().sum() > 30
    assert_same(multiply(a, b), expected)


@pytest.mark.parametrize("exponents", [(-140, 20), (-120, 0), (-60, -60), (110, -110), (55, 55), (125, -5)], ids=str)
def test_numbers_near_the_ends_of_the_range_lose_nothing(multiply, exponents):
    a, b = ((torch.rand(40, K) * 2 - 1) * 2.0**each for each in exponents)
    assert row_errors(multiply(a, b), exact(a, b)).max() < 1.5 * ULP


def test_subnormal_results_are_rounded_once(multiply):
    a, b = torch.randn(40, K) * 2.0**-72, torch.randn(40, K) * 2.0**-72
    assert (multiply(a, b) - exact(a, b)).abs().max() < 0.51 * 2.0**-149


@pytest.mark.parametrize("along_k", [0, 40], ids=["in pieces", "in fp64"])
def test_rows_and_columns_of_very_different_sizes_do_not_disturb_each_other(multiply, along_k):
    rows, cols = (2.0 ** torch.randint(-40, 41, (lines, 1)) for lines in (40, 48))
    depths = 2.0 ** torch.randint(-along_k, along_k + 1, (K,))
    a, b = torch.randn(40, K), torch.randn(48, K)
    found = multiply(a * rows * depths, b * cols / depths) / rows / cols.T
    assert row_errors(found, exact(a, b)).max() < 1.5 * ULP


def test_infinities_and_nan_have_fp32s_places_and_signs_and_change_no_other_bits(multiply):
    a, b = torch.randn(40, K), torch.randn(48, K).bfloat16().float()  # B's lower pieces are zeros
    b[7, 5] = 0
    before = multiply(a, b)
    a[1, 5], a[2, 90], a[3, 3], a[20, :2] = math.inf, -math.inf, math.nan, torch.tensor([math.inf, -math.inf])
    b[11, 70], b[47, 95] = -math.inf, math.nan
    expected = exact(a, b)
    assert expected[1].isinf().sum() > 40 and expected[1, 7].isnan()
    assert_same(multiply(a, b), before.where(expected.isfinite(), expected))


def test_a_sum_overflows_only_if_it_is_too_large(multiply):
    a, b = torch.zeros(8, K), torch.zeros(8, K)
    a[0, :2] = LARGEST
    b[:5, :2] = torch.tensor([[1, 0], [1, 1], [-1, -1], [1, -1], [0.5, 0.5]])
    assert multiply(a, b)[0, :5].tolist() == [LARGEST, math.inf, -math.inf, 0, LARGEST]


def test_a_row_has_the_same_bits_whichever_operand_is_in_pieces(device):
    a, b = torch.randn(40, K, device=device), torch.randn(48, K, device=device)
    assert ops.gemm(a, b.T, config=USUAL)[-5:].equal(ops.gemm(a[-5:], b.T, config=SWAPPED))


@pytest.mark.parametrize("config", [USUAL, SWAPPED], ids=str)
def test_finite_numbers_are_not_computed_again_for_what_lies_past_an_edge(emulator, monkeypatch, config):
    mutate(emulator, monkeypatch, "double sums[PASS_VALUES] = {};", "double sums[PASS_VALUES]; __trap();")
    Case(Problem.of(5, 40, K, "fp32"), emulator).check(config)


def test_a_sparse_line_is_not_computed_again_where_it_makes_many_products(emulator, monkeypatch):
    mutate(emulator, monkeypatch, "double sums[PASS_VALUES] = {};", "double sums[PASS_VALUES]; __trap();")
    case = Case(Problem.of(5, 40, K, "fp32"), emulator)
    case.keep({"a": sparse(5, K, 2 * LEAST_PRODUCTS) != 0})
    case.check(USUAL)


def fp32(m=152, n=200, k=168, *majors, **rest):
    return Problem.of(m, n, k, "fp32", *majors, **rest)


def sparse_places(case):
    """Lines of every kind lie side by side, so that one that is taken for another loses its nonzeros."""
    places = {}
    for slot in ("a", *b_slots(case.problem)):
        like = case.values[slot]
        lines = like[..., :1] if slot == "a" else like[..., :1, :]
        places[slot] = torch.rand_like(like) < torch.tensor([0, 0.01, 0.01, 0.1, 1])[torch.randint(5, lines.shape)]
    return places


KINDS = {
    "gated groups": (
        with_fusion(fp32(70, 72, 136, "k", "n", batch=3, grouping=Grouping.M), "gated_silu"),
        replace(SWAPPED, tile_n=128),
    ),
    "unaligned siblings, streamed": (fp32(131, 93, 157, "m", "n", siblings=(53, 40)), replace(USUAL, stream_k=2)),
    "large": (fp32(), replace(LARGE, cluster_m=2)),
    "large, swapped": (fp32(152, 200, 168, "m", "k"), replace(LARGE, swap=True, cluster_n=2)),
    "gated": (with_fusion(fp32(), "gated_silu"), replace(LARGE, cluster_n=2)),
    "a batch": (with_fusion(fp32(72, 136, 200, "m", "n", batch=5), "bias_residual"), LARGE),
    "groups": (fp32(152, 200, 168, "m", "n", batch=3, grouping=Grouping.M), LARGE),
    "split in a cluster": (fp32(20), replace(SWAPPED, cluster_k=3)),
    "slices": (with_fusion(fp32(), "bias_gelu"), replace(LARGE, slices=2)),
    "three consumers": (fp32(131, 203, 157), HopperConfig(64, 192, 32, 4, consumers=3, swap=True)),
    "before norm": (fused("before norm", k=168, dtype="fp32"), replace(LARGE, tile_n=96)),
    "gate after norm": (fused("gate after norm", k=168, dtype="fp32"), LARGE),
    "logsumexp": (fused("logsumexp", k=168, dtype="fp32"), replace(LARGE, swap=True)),
    "rotary": (fused(rotary(32), k=168, dtype="fp32", siblings=(128, 64, 64)), LARGE),
    "ping-pong": (fp32(), replace(LARGE, tile_m=64, pingpong=True)),
}


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("way", ["in pieces", "in fp64", "sparse"])
def test_a_kind_of_problem_is_right(card, level, name, way):
    if isinstance(card, EmulatedDevice) and list(KINDS).index(name) >= level.pick(2, len(KINDS), len(KINDS)):
        pytest.skip("The emulator takes the first two cases at L0.")
    problem, config = KINDS[name]
    case = Case(problem, card)
    if way == "in fp64":
        case.scale({"a": 2.0**110} | dict.fromkeys(b_slots(problem), 2.0**-110))
    if way == "sparse":
        case.keep(sparse_places(case))
    case.check(config, sm_limit=6)


@pytest.mark.parametrize("config", [USUAL, SWAPPED], ids=str)
def test_an_operand_may_have_any_strides_and_be_shared_by_a_batch(card, config):
    strides = {"a": Strides(0, 401, 3), "b": Strides(9000, 1, 136)}
    case = Case(fp32(24, 40, 136, batch=2, a_aligned=False), card, strides=strides)
    case.check(config)
    case.keep(sparse_places(case))
    case.check(config)


def test_only_the_operand_along_the_atoms_columns_is_copied_to_the_workspace():
    problem = fp32(128, 4096, 1024)
    survey_bytes = (problem.m + problem.n) * (16 + problem.k // 4)
    for config, rows in ((USUAL, problem.n), (SWAPPED, problem.m)):
        plan = FAMILY.plan(config, problem, H100, typical_placement(problem), lambda kernel: H100.sm_count)
        assert plan.workspace_bytes == 6 * rows * problem.k + survey_bytes


def dominated(rows, k):
    return torch.rand(rows, k).scatter(1, torch.randint(k, (rows, 1)), 1e4)


DATA = {
    "normal": (torch.randn, torch.randn),
    "positive": (torch.rand, torch.rand),
    "nearly equal": (lambda *shape: 1 + torch.rand(shape) / 64,) * 2,
    "probabilities": (lambda *shape: torch.randn(shape).mul(3).softmax(1), torch.rand),
    "one large term": (dominated, torch.rand),
    "peaked probabilities": (lambda *shape: torch.randn(shape).mul(30).softmax(1), torch.randn),
    "growing": (lambda rows, k: torch.randn(rows, k) * 2 ** (-torch.arange(k).flip(0) / 8), torch.randn),
    "a positive band": (lambda rows, k: torch.rand(rows, k) * (torch.arange(k) // 128 == 1), torch.rand),
    "meeting in two places": (
        lambda rows, k: torch.randn(rows, k) * (torch.arange(k) % 2 == 0),
        lambda rows, k: torch.stack([sparse(rows, k // 2, 2), torch.randn(rows, k // 2)], 2).flatten(1),
    ),
    "diagonal": (lambda rows, k: torch.eye(k)[torch.arange(rows) % k] * torch.randn(rows, 1), torch.randn),
    "four in a column": (torch.randn, lambda rows, k: sparse(rows, k, 4)),
    "both sparse": (lambda rows, k: sparse(rows, k, math.isqrt(4 * k)),) * 2,
    "rows of any size": (lambda rows, k: torch.randn(rows, k) * 10 ** (30 * torch.rand(rows, 1) - 15),) * 2,
}


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2048, 4096, 1024), (1024, 2048, 256), (3072, 2816, 2048)], ids=str)
@pytest.mark.parametrize("name", DATA)
def test_rows_err_no_more_than_torchs(device, name, shape):
    a, b = (draw(rows, shape[2]).to(device) for draw, rows in zip(DATA[name], shape[:2], strict=True))
    with on_our_kernels(1):
        ours = row_errors(ops.gemm(a, b.T), exact(a, b))
    torchs = row_errors(a @ b.T, exact(a, b))
    assert ours.mean() <= torchs.mean() and ours.max() <= torchs.max()


@pytest.mark.parametrize(
    ("shape", "family"),
    [
        ((4096, 4096, 4096), "hopper"),  # the shipped table says that torch beat the portable family here
        ((3000, 4096, 4096), "hopper"),
        ((2048, 2048, 256), "hopper"),
        ((4096, 50304, 768), "hopper"),
        ((2048, 2048, 2048), "torch"),
        ((1024, 4096, 4096), "torch"),  # whatever won at a nearby M
        ((4096, 4096, 50304), "torch"),
        ((32, 8192, 4096), "torch"),
        ((8, 16384, 4096), "torch"),
        ((4096, 4096, 64), "torch"),
        ((256, 256, 256), "torch"),
        ((20_000, 20_000, 20_000), "torch"),
    ],
    ids=str,
)
def test_untuned_dispatch_leaves_thin_short_small_and_huge_products_to_torch(shape, family):
    assert dispatch.choose(Problem.of(*shape, "fp32"), H100).family == family


def test_untuned_dispatch_leaves_the_gradient_of_a_heads_weight_to_torch():
    shapes = [(32_000, 2048), (2048, 32_000), (8192, 2048)]
    families = [dispatch.choose(Problem.of(*shape, 4096, "fp32", "m", "n"), H100).family for shape in shapes]
    assert families == ["torch", "torch", "hopper"]


def test_a_stored_winner_of_the_portable_family_still_serves():
    problem, config = Problem.of(2000, 2048, 2048, "fp32"), PortableConfig(128, 256, 8, 4, 2, 6)
    settings.home().store.add(Record(settings.key_of(problem, H100), config, 300.0, 340.0))
    assert dispatch.choose(problem, H100).config == config


@pytest.mark.parametrize(("small", "large"), [("m", "n"), ("n", "m")])
def test_untuned_dispatch_splits_the_smaller_operand(small, large):
    config = dispatch.choose(Problem.of(**{small: 2048, large: 100_000}, k=4096, dtype="fp32"), H100).config
    assert config.swap == (small == "m")
