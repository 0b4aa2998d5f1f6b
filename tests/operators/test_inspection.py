"""`explain`, `get_operators`, `stats`, and the calls that do not reach a kernel."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from calling import assert_right, on_our_kernels

import tilewright.operators as ops
from tilewright.kernels.errors import RejectedError
from tilewright.operators import settings
from tilewright.results.record import Record


@pytest.mark.usefixtures("both_launches")
class TestOnKernels:
    def test_explain_names_what_runs_and_runs_nothing(self, x, weight):
        before = ops.stats()
        choice = ops.explain(x, weight.T)
        assert ops.stats() == before
        ops.gemm(x, weight.T)
        after = ops.stats()
        assert after.calls[choice.origin] == before.calls[choice.origin] + 1
        assert after.families[choice.family] == before.families[choice.family] + 1
        assert str(choice.config) in str(choice)

    def test_a_linear_layer_and_its_product_are_one_problem(self, draw, x, weight):
        assert ops.explain(draw(2, 12, 64), weight.T).problem == ops.explain(x, weight.T).problem

    def test_groups_of_columns_are_explained_and_have_candidates(self, device, draw, x):
        a, offsets = draw(2, 48, 64), torch.tensor([5, 24], dtype=torch.int32, device=device)
        choice = ops.explain(a, x.T, offsets=offsets)
        assert choice.config and choice == ops.explain(x, a.mT, offsets=offsets)
        found = ops.get_operators(a, x.T, offsets=offsets)[0].run(a, x.T, offsets=offsets)
        assert_right(found, torch.cat([a[0].double() @ x[:5].double().T, a[1].double() @ x[5:].double().T], dim=1))

    def test_a_stored_win_of_torchs_is_followed(self, card, x, weight):
        ops.GlobalOptions().fallback, choice = True, ops.explain(x, weight.T)
        settings.home().store.add(Record(settings.key_of(choice.problem, card.gpu), choice.config, 2.0, 1.0))
        before = ops.stats()
        assert_right(ops.linear(x, weight), x.double() @ weight.double().T)
        after = ops.stats()
        assert (after.calls["tuned"] - before.calls["tuned"], after.families["torch"] - before.families["torch"]) == (
            1,
            1,
        )

    def test_candidates_are_ranked_and_the_best_of_each_family_runs(self, x, weight):
        candidates = ops.get_operators(x, weight.T)
        for name in {candidate.config.family for candidate in candidates}:
            own = [candidate for candidate in candidates if candidate.config.family == name]
            assert own == sorted(own, key=lambda candidate: candidate.predicted_us)
            assert ops.Config.from_json(json.loads(json.dumps(own[0].config.to_json()))) == own[0].config
            with on_our_kernels(calls=1):
                assert_right(own[0].run(x, weight.T), x.double() @ weight.double().T)

    def test_an_illegal_pinned_config_is_an_error_and_no_reason_to_fall_back(self, x, weight):
        config = replace(ops.explain(x, weight.T).config, stages=99)
        with ops.options(fallback=True), pytest.raises(ops.ConfigError, match="cannot run 24x48x64 bf16: "):
            ops.gemm(x, weight.T, config=config)

    def test_a_kernel_that_is_rejected_gives_way_to_the_next(self, card, monkeypatch, grids, x, weight):
        rejected, load = [], card.load

        def reject_the_first(kernel, cubins):
            if not rejected or kernel in rejected:
                rejected.append(kernel)
                raise RejectedError("It spills.")
            load(kernel, cubins)

        monkeypatch.setattr(card, "load", reject_the_first)
        with on_our_kernels(calls=1):
            assert_right(ops.gemm(x, weight.T), x.double() @ weight.double().T)
        assert grids[0][0] not in rejected


def test_frozen_falls_back_until_the_cubin_is_there_and_never_compiles(fresh_card, x, weight):
    ops.GlobalOptions().sm_limit = 2  # so that torch is never the first choice
    exact, compiles = x.double() @ weight.double().T, ops.stats().compiles
    with ops.options(frozen=True):
        choice = ops.explain(x, weight.T)
        assert (choice.family, choice.origin, "frozen" in choice.reason) == ("torch", "fallback", True)
        assert_right(ops.linear(x, weight), exact)
        with ops.options(fallback=False), pytest.raises(ops.NotCompiledError):
            ops.linear(x, weight)
    assert ops.stats().compiles == compiles
    ops.linear(x, weight)
    assert ops.stats().compiles == compiles + 1
    with ops.options(frozen=True, fallback=False), on_our_kernels(calls=1):
        assert_right(ops.linear(x, weight), exact)


def test_candidates_give_their_source_and_a_real_cubin_with_no_gpu():
    a = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
    best = ops.get_operators(a, a.T)[0]
    assert "wgmma" in best.source()
    assert best.compile().startswith(b"\x7fELF")


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda a: a, "no NVIDIA GPU"),
        (lambda a: torch.complex(a, a).conj(), "complex64"),
        (lambda a: (10 * a).long(), "int64"),
        (lambda a: a.as_subclass(Subclass), "Subclass"),
        (lambda a: a.to_sparse(), "sparse"),
        (lambda a: torch.complex(a, a).conj().imag, "negated"),
    ],
)
def test_what_no_kernel_takes_goes_to_torch_and_explain_says_why(make, reason):
    a = make(torch.randn(6, 4))
    b, before = torch.randn(4, 5).mul(10).to(a.dtype), ops.stats().calls["fallback"]
    result = ops.gemm(a, b)
    torch.testing.assert_close(result, a @ b)
    assert type(result) is type(a @ b)
    assert ops.stats().calls["fallback"] == before + 1
    choice = ops.explain(a, b)
    assert (choice.family, choice.config, choice.origin) == ("torch", None, "fallback")
    assert reason in choice.reason
    with ops.options(fallback=False), pytest.raises(ops.UnsupportedError, match=reason):
        ops.gemm(a, b)


@pytest.mark.parametrize("dtype", [torch.complex128, torch.int64], ids=str)
def test_the_terms_keep_the_precision_of_dtypes_that_no_kernel_takes(dtype):
    a, b, c = (torch.randint(2**20, (4, 4)).to(dtype) for _ in range(3))
    assert torch.equal(ops.gemm(a, b, c, alpha=3, beta=2), torch.addmm(c, a, b, alpha=3, beta=2))
    with pytest.raises(ops.ArgumentError, match="share no memory with a"):
        ops.gemm(a, b, out=a)


def test_an_axis_too_long_for_a_kernel_goes_to_torch():
    choice = ops.explain(torch.ones(1, 1).expand(2**31, 1), torch.ones(1, 1))
    assert (choice.origin, "2147483648" in choice.reason) == ("fallback", True)


@pytest.mark.parametrize("function", [ops.explain, ops.get_operators])
def test_a_mistyped_keyword_is_named(function):
    with pytest.raises(ops.ArgumentTypeError, match="but got activaton"):
        function(torch.ones(2, 2), torch.ones(2, 2), activaton="relu")


def test_a_reversed_array_is_read_but_refused_as_out():
    a = np.arange(9.0).reshape(3, 3)
    assert np.array_equal(ops.gemm(a[::-1], a), a[::-1] @ a)
    with pytest.raises(ops.ArgumentError, match="out to have no negative stride"):
        ops.gemm(a, a, out=a.copy()[::-1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_torchscript_traces_torchs_own_operators():
    x, weight, bias = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    traced = torch.jit.trace(lambda x: ops.linear(x, weight, bias), x)
    torch.testing.assert_close(traced(2 * x), 2 * x @ weight.T + bias)


def test_a_nested_tensor_goes_to_torch():
    x, weight = (
        torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=torch.jagged),
        torch.randn(5, 4),
    )
    torch.testing.assert_close(ops.linear(x, weight).values(), x.values() @ weight.T)


A, B = torch.ones(6, 256), torch.ones(256, 5)
OFFSETS = torch.tensor([2, 6], dtype=torch.int32)
MISTAKES = {
    r"\(6, 256\) and \(5, 256\)": (ops.ShapeError, lambda: ops.gemm(A, B.T)),
    "batches of a and b to broadcast": (ops.ShapeError, lambda: ops.gemm(A.expand(2, -1, -1), B.expand(3, -1, -1))),
    "a dimension or more": (ops.ShapeError, lambda: ops.gemm(A[0, 0], B)),
    "dtype of b to be torch.float32, but got torch.float16": (TypeError, lambda: ops.gemm(A, B.half())),
    "a's device, cpu, but got b on meta": (ops.DeviceError, lambda: ops.gemm(A, B.to("meta"))),
    "bias on meta": (ops.DeviceError, lambda: ops.gemm(A, B, bias=B[0].to("meta"))),
    r"bias to broadcast to the shape \(6, 5\)": (ValueError, lambda: ops.linear(A, B.T, torch.ones(6))),
    r"out to have the result's shape \(6, 5\)": (ValueError, lambda: ops.gemm(A, B, out=torch.ones(5, 6))),
    "dtype of out to be": (TypeError, lambda: ops.gemm(A, B, out=torch.ones(6, 5), out_dtype=torch.half)),
    "a to be a tensor or a DLPack array, but got list": (TypeError, lambda: ops.gemm([[1.0]], B)),
    "b to be a tensor or a DLPack array, but got NoneType": (TypeError, lambda: ops.gemm(A, None)),
    "alpha to be": (TypeError, lambda: ops.gemm(A, B, alpha="2")),
    "alpha to be real": (TypeError, lambda: ops.gemm(A, B, alpha=2j)),
    "among relu, gelu, gelu_tanh, silu": (ValueError, lambda: ops.gemm(A, B, activation="swish")),
    "activation to be an Activation": (TypeError, lambda: ops.gemm(A, B, activation=torch.relu)),
    "decorated with ops.epilogue": (TypeError, lambda: ops.gemm(A, B, epilogue=lambda acc: acc)),
    "config to be a Config": (TypeError, lambda: ops.gemm(A, B, config={"tile_m": 64})),
    r"\(6, 1\) and \(1, 5\).*\(6, 2\) and \(2, 1\)": (ValueError, lambda: ops.gemm(A, B, scale_a=A, scale_b=B)),
    "as many rows more": (ops.ShapeError, lambda: ops.gated_linear(A, B.T)),
    "gate and up weights to have one shape": (ops.ShapeError, lambda: ops.gated_linear(A, (A, B.T))),
    "a weight of 1 or 2 dimensions": (ops.ShapeError, lambda: ops.linear(A, B.T[None])),
    "dtype of offsets to be torch.int32": (TypeError, lambda: ops.grouped_gemm(A, B.expand(2, -1, -1), OFFSETS.long())),
    "one offset for each group": (ops.ShapeError, lambda: ops.grouped_gemm(A, B.expand(3, -1, -1), OFFSETS)),
    r"\(6,\) and \(2, 5\)": (ops.ShapeError, lambda: ops.grouped_gemm(A, B.expand(2, -1, -1), OFFSETS, scale_a=A)),
    r"\(12,\) and \(10,\)": (ops.ShapeError, lambda: ops.grouped_gemm(A, B, OFFSETS, scale_a=A)),
    r"columns, but got \['c'\]": (ValueError, lambda: ops.explain(A.expand(2, -1, -1), B, A, offsets=OFFSETS)),
    "offsets for operands": (ValueError, lambda: ops.grouped_gemm(A, B, None)),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_gets_an_error_that_names_its_cause(cause):
    kind, call = MISTAKES[cause]
    with pytest.raises(kind, match=cause) as raised:
        call()
    assert isinstance(raised.value, ops.TilewrightError)
