"""Autograd, autocast and torch.func, against torch's own in fp64."""

import gc
import weakref
from itertools import pairwise

import pytest
import torch
from calling import assert_right, on_our_kernels
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tilewright.operators as ops

PARTS = [slice(*ends) for ends in pairwise([0, 8, 8, 24])]


@ops.epilogue
def two_outputs(acc, skip, scale):
    return ops.math.tanh(acc * scale) + skip, acc


def ends_for(a):
    return torch.tensor([part.stop for part in PARTS], dtype=torch.int32, device=a.device)


# Our call, torch's, and the shapes of their arguments.
CALLS = {
    "linear": (ops.linear, functional.linear, [(2, 12, 64), (48, 64), (48,)]),
    "vector": (ops.linear, functional.linear, [(64,), (48, 64)]),
    "broadcast": (lambda a, w: ops.gemm(a, w.mT), lambda a, w: a @ w.mT, [(2, 1, 24, 64), (2, 48, 64)]),
    "terms": (
        lambda a, w, c: ops.gemm(a, w.T, c, alpha=0.5, beta=2.0),
        lambda a, w, c: torch.addmm(c, a, w.T, alpha=0.5, beta=2.0),
        [(24, 64), (48, 64), (24, 48)],
    ),
    "activation": (
        lambda x, w, bias: ops.linear(x, w, bias, activation="gelu"),
        lambda x, w, bias: functional.gelu(functional.linear(x, w, bias)),
        [(24, 64), (48, 64), (48,)],
    ),
    "gated": (
        ops.gated_linear,
        lambda x, w: functional.silu(x @ w[:48].T) * (x @ w[48:].T),
        [(24, 64), (96, 64)],
    ),
    "epilogue": (
        lambda a, w, skip, scale: torch.cat(ops.gemm(a, w.T, epilogue=two_outputs(skip=skip, scale=scale))),
        lambda a, w, skip, scale: torch.cat(two_outputs(a @ w.T, skip=skip, scale=scale)),
        [(24, 64), (48, 64), (24, 48), (24, 1)],
    ),
    "groups of rows": (
        lambda a, w, bias: ops.grouped_gemm(a, w.mT, ends_for(a), bias=bias),
        lambda a, w, bias: torch.cat([a[rows] @ w[group].T + bias[group] for group, rows in enumerate(PARTS)]),
        [(24, 64), (3, 48, 64), (3, 48)],
    ),
    "groups of the sum": (
        lambda a, b: ops.grouped_gemm(a.T, b, ends_for(a)),
        lambda a, b: torch.stack([a[k].T @ b[k] for k in PARTS]),
        [(24, 64), (24, 48)],
    ),
}


@pytest.mark.usefixtures("both_launches")
@pytest.mark.parametrize("name", CALLS)
def test_gradients_come_from_our_kernels(draw, name):
    ours, torchs, shapes = CALLS[name]
    given = [draw(*shape).requires_grad_() for shape in shapes]
    wide = [each.detach().double().requires_grad_() for each in given]
    out, exact = ours(*given), torchs(*wide)
    assert_right(out, exact)
    gradient = draw(*out.shape)
    found, expected = torch.autograd.grad(out, given, gradient), torch.autograd.grad(exact, wide, gradient.double())
    for each, wanted in zip(found, expected, strict=True):
        assert_right(each, wanted, roundings=3)


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives_match_differences(name):
    ours, _, shapes = CALLS[name]
    given = [torch.randn(shape, dtype=torch.float64).div(4).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(ours, given, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, given, fast_mode=True)


@pytest.mark.usefixtures("both_launches")
class TestOnKernels:
    def test_a_layer_takes_one_call_forward_and_two_backward(self, x, weight):
        with on_our_kernels(calls=3):
            ops.linear(x.requires_grad_(), weight.requires_grad_()).sum().backward()
        assert_right(weight.grad, x.double().sum(0).expand(48, 64))

    def test_a_launch_prepared_without_gradients_does_not_lose_them_later(self, x, weight):
        weight.requires_grad_()
        with torch.no_grad():
            assert not ops.linear(x, weight).requires_grad
        with torch.inference_mode():
            assert ops.linear(x, weight).is_inference()
        assert ops.linear(x, weight).requires_grad

    def test_a_frozen_layer_does_not_keep_its_input(self, x, weight):
        hidden = x.requires_grad_() * 2
        out, alive = ops.linear(hidden, weight), weakref.ref(hidden.untyped_storage())
        del hidden
        gc.collect()
        assert out.requires_grad
        assert alive() is None

    def test_out_is_refused_with_gradients_and_marks_its_tensor_as_changed(self, draw, x, weight):
        out = draw(24, 48)
        product = draw(24, 48).requires_grad_() * out
        ops.gemm(x, weight.T, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()
        with pytest.raises(ops.ArgumentError, match="no out where gradients"):
            ops.gemm(x.requires_grad_(), weight.T, out=out)

    def test_checkpointing_under_autocast(self, device, x, weight):
        x, weight = x.float(), weight.float().requires_grad_()
        with torch.autocast(device.type, torch.bfloat16):
            out = checkpoint(ops.linear, x, weight, use_reentrant=False)
        out.sum().backward()
        assert_right(weight.grad, x.double().sum(0).expand(48, 64), torch.float32)

    def test_a_backward_pass_keeps_the_options_of_its_forward_pass(self, draw, grids):
        x, weight = draw(96, 64).requires_grad_(), draw(48, 64)
        with ops.options(sm_limit=1):
            out = ops.linear(x, weight)
        out.sum().backward()
        assert [grid for _, grid in grids] == [1, 1]

    def test_autocast(self, device, draw, x, weight):
        exact = x.double() @ weight.double().T
        x, weight = x.float(), weight.float()
        assert_right(ops.linear(x, weight), exact, torch.float32)
        with torch.autocast(device.type, torch.bfloat16), on_our_kernels(calls=3):
            assert_right(ops.linear(x, weight), exact)
            assert_right(ops.linear(x.bfloat16(), weight), exact)
            out = ops.linear(x, weight.requires_grad_())
        out.sum().backward()
        assert_right(weight.grad, x.double().sum(0).expand(48, 64), torch.float32)

    @pytest.mark.parametrize("dims", [(0, None, None), (None, 1, None), (1, 0, None), (None, None, 0)], ids=str)
    def test_vmap_makes_one_call(self, draw, dims):
        shapes = [(24, 64), (48, 64), (48,)]
        given = [draw(*s) if d is None else draw(*s[:d], 3, *s[d:]) for s, d in zip(shapes, dims, strict=True)]
        with on_our_kernels(calls=1):
            result = torch.vmap(ops.linear, dims)(*given)
        assert_right(result, torch.vmap(functional.linear, dims)(*(each.double() for each in given)))

    def test_vmap_of_vmap_over_vectors(self, draw, weight):
        x = draw(4, 6, 64)
        assert_right(torch.vmap(torch.vmap(lambda row: ops.linear(row, weight)))(x), x.double() @ weight.double().T)


@pytest.mark.parametrize("name", ["gated", "epilogue", "groups of rows", "groups of the sum"])
@pytest.mark.parametrize("mapped", [0, 1])
def test_vmap_of_the_other_products(name, mapped):
    ours, torchs, shapes = CALLS[name]
    given = [torch.randn((2,) * (place == mapped) + shape).double() for place, shape in enumerate(shapes)]
    dims = tuple(0 if place == mapped else None for place in range(len(shapes)))
    torch.testing.assert_close(torch.vmap(ours, dims)(*given), torch.vmap(torchs, dims)(*given))


@pytest.mark.parametrize("name", ["gated", "epilogue", "groups of rows", "groups of the sum"])
@pytest.mark.parametrize("mapped", [0, 1])
def test_vmap_over_an_empty_axis(name, mapped):
    ours, torchs, shapes = CALLS[name]
    given = [torch.randn((0,) * (place == mapped) + shape, requires_grad=True) for place, shape in enumerate(shapes)]
    result = torch.vmap(ours, tuple(0 if place == mapped else None for place in range(len(shapes))))(*given)
    assert result.shape == (0, *torchs(*map(torch.randn, shapes)).shape)
    for tensor, gradient in zip(given, torch.autograd.grad(result.sum(), given), strict=True):
        assert gradient.equal(torch.zeros_like(tensor))


def test_vmap_over_no_divisors_gives_gradients_of_zero():
    a, w = torch.randn(24, 64, requires_grad=True), torch.randn(3, 64, 48)
    divided = ops.epilogue(lambda acc, by: acc / by)
    torch.vmap(lambda by: ops.grouped_gemm(a, w, ends_for(a), epilogue=divided(by=by)))(
        torch.rand(0, 24, 1)
    ).sum().backward()
    assert a.grad.equal(torch.zeros_like(a))


def test_the_result_of_a_fallback_may_be_changed_in_place():
    x, weight, bias = torch.randn(2, 3, 4, requires_grad=True), torch.randn(5, 4), torch.randn(5)
    found, expected = (linear(x, weight, bias).relu_().sum() for linear in (ops.linear, functional.linear))
    torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(expected, x))


def test_forward_mode_and_per_sample_gradients_go_through_torch():
    x, weight, tangent = torch.randn(5, 8), torch.randn(3, 8), torch.randn(5, 8)
    ops.linear(x, weight)
    with forward_ad.dual_level():
        out = ops.linear(forward_ad.make_dual(x, tangent), weight)
        torch.testing.assert_close(forward_ad.unpack_dual(out).tangent, tangent @ weight.T)
    per_sample = torch.vmap(torch.func.grad(lambda w, row: ops.linear(row, w).sum()), (None, 0))(weight, x)
    torch.testing.assert_close(per_sample, x[:, None].expand(5, 3, 8))
