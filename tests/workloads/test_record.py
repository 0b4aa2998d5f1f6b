"""`tuner.record()`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tilewright.operators as ops
from tilewright import tuner
from tilewright.kernels.problem import Precision, Problem
from tilewright.tuner.workloads import read_workloads
from tilewright.tuner.workloads.fusions import with_fusion


def tensor(*shape, dtype=torch.bfloat16, **rest):
    return torch.randn(shape, dtype=dtype, **rest)


def fp8(*shape):
    return torch.empty(shape, dtype=torch.float8_e4m3fn, device="meta")


def counts(workload):
    return {entry.problem: entry.count for entry in workload}


@pytest.mark.parametrize("linear", [F.linear, ops.linear], ids=["torch", "ours"])
def test_a_layer_is_recorded_with_its_backward_pass(linear):
    x, weight, bias = (tensor(*shape, requires_grad=True) for shape in [(2, 8, 64), (96, 64), (96,)])
    with tuner.record() as workload:
        y = linear(x, weight, bias)
        y.backward(torch.ones_like(y))
    linear(x, weight)
    assert counts(workload) == {
        with_fusion(Problem.of(16, 96, 64), "bias"): 1,
        Problem.of(16, 64, 96, b_major="n"): 1,
        Problem.of(96, 64, 16, a_major="m", b_major="n"): 1,
    }
    assert torch.equal(y, linear(x, weight, bias))


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_wrappers_count_once(mode, device):
    with mode(), tuner.record() as workload:
        x, weight = tensor(2, 8, 64, device=device), tensor(96, 64, device=device)
        F.linear(x, weight)
        x @ weight.T
        torch.einsum("btk,nk->btn", x, weight)
        x @ x.mT
    assert counts(workload) == {Problem.of(16, 96, 64): 3, Problem.of(8, 8, 64, batch=2): 1}


CALLS = {
    "a slice": (torch.mm, ops.gemm, lambda: (tensor(16, 72)[:, 1:65], tensor(64, 96))),
    "odd sizes": (torch.mm, ops.gemm, lambda: (tensor(57, 64).T, tensor(57, 33))),
    "one row": (F.linear, ops.linear, lambda: (tensor(1, 64), tensor(96, 64))),
    "a broadcast batch": (torch.bmm, ops.gemm, lambda: (tensor(4, 16, 64), tensor(64, 96).expand(4, -1, -1))),
    "alpha and beta": (
        lambda a, b, c: torch.addmm(c, a, b, beta=0.5, alpha=2),
        lambda a, b, c: ops.gemm(a, b, c, beta=0.5, alpha=2),
        lambda: (tensor(16, 64), tensor(64, 96), tensor(16, 96)),
    ),
    "out": (
        lambda a, b, out: torch.mm(a, b, out=out),
        lambda a, b, out: ops.gemm(a, b, out=out),
        lambda: (tensor(16, 64), tensor(64, 96), tensor(16, 96)),
    ),
    "int8": (torch._int_mm, ops.gemm, lambda: (tensor(32, 64).to(torch.int8), tensor(96, 64).to(torch.int8).T)),
    "fp8": (
        lambda a, b, s: torch._scaled_mm(a, b, s, s, out_dtype=torch.float16),
        lambda a, b, s: ops.gemm(a, b, scale_a=s, scale_b=s, out_dtype=torch.float16),
        lambda: (tensor(16, 64).to(torch.float8_e4m3fn), tensor(96, 64).to(torch.float8_e4m3fn).T, torch.ones(())),
    ),
    "a vector": (torch.mv, ops.gemm, lambda: (tensor(16, 64), tensor(64))),
    "a vector and a sum": (
        lambda a, b, c: torch.addmv(c, a, b),
        lambda a, b, c: ops.gemm(a, b[:, None], c[:, None]),
        lambda: (tensor(16, 64), tensor(64), tensor(16)),
    ),
    "fp8 by recipe": (
        lambda a, b, s, t: F.scaled_mm(a, b, s, F.ScalingType.RowWise, t, F.ScalingType.RowWise, use_fast_accum=True),
        lambda a, b, s, t: ops.gemm(a, b, scale_a=s, scale_b=t, fast_accum=True),
        lambda: (fp8(16, 64), fp8(96, 64).T, torch.ones(16, 1, device="meta"), torch.ones(1, 96, device="meta")),
    ),
    "groups": (
        torch._grouped_mm,
        ops.grouped_gemm,
        lambda: (tensor(16, 64), tensor(2, 96, 64).mT, torch.tensor([8, 16], dtype=torch.int32)),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_torchs_call_poses_the_problem_that_ours_looks_up(name, tmp_path):
    theirs, ours, make_arguments = CALLS[name]
    arguments = make_arguments()
    with tuner.record() as workload:
        theirs(*arguments)
        ours(*arguments)
    assert [entry.count for entry in workload] == [2]
    workload.save(tmp_path / "saved")
    assert list(read_workloads(tmp_path / "saved")) == list(workload)


@pytest.mark.parametrize("name", ["a vector", "a vector and a sum", "fp8 by recipe"])
def test_a_trace_holds_what_a_recording_does(name, tmp_path):
    theirs, _, make_arguments = CALLS[name]
    arguments = make_arguments()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        theirs(*arguments)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    with tuner.record() as workload:
        theirs(*arguments)
    assert counts(read_workloads(tmp_path / "trace.json")) == counts(workload)


@pytest.mark.filterwarnings("ignore:.*verrid")
def test_a_product_counts_once_where_atens_kernel_is_replaced_by_another_product():
    a, b, inner = tensor(16, 64), tensor(64, 96), []

    def mm(a, b):
        inner.append(a)
        return torch.bmm(a[None], b[None])[0]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm", mm, "CPU")
        with tuner.record() as workload:
            a @ b
    assert (counts(workload), len(inner)) == ({Problem.of(16, 96, 64, b_major="n"): 1}, 1)


def test_a_users_epilogue_survives_saving(tmp_path):
    @ops.epilogue
    def shifted(acc, skip, scale):
        return ops.math.tanh(acc * scale) + skip

    a, b, epilogue = tensor(16, 64), tensor(64, 96), shifted(skip=tensor(16, 96), scale=0.5)
    with tuner.record() as workload:
        ops.gemm(a, b, epilogue=epilogue)
    workload.save(tmp_path / "saved")
    (problem,) = read_workloads(tmp_path / "saved").problems
    assert [problem] == workload.problems
    assert "tanh" in problem.epilogue.text


def test_autocast_and_tf32_are_seen(request):
    a = tensor(8, 8, dtype=torch.float32)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with tuner.record() as workload:
        a @ a.T
        with torch.autocast("cpu", torch.bfloat16):
            F.linear(a, a)
    assert workload.problems == [Problem.of(8, 8, 8, "fp32", precision=Precision.TF32), Problem.of(8, 8, 8)]


def test_a_compiled_function_is_recorded_and_still_compiles_afterwards():
    graphs, x = [], tensor(8, 16)
    compiled = torch.compile(lambda x: x @ x.T, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for _ in range(2):
        with tuner.record() as workload:
            compiled(x)
        compiled(x)
        assert (counts(workload), len(graphs)) == ({Problem.of(8, 8, 16): 1}, 1)


def test_what_cannot_be_tuned_never_ends_the_run():
    complex_, huge = tensor(4, 4, dtype=torch.complex64), tensor(2**21, 2**21, device="meta")
    with tuner.record() as workload:
        complex_ @ complex_
        tensor(0, 4) @ tensor(4, 4)
        huge @ huge
        torch.eye(4).to_sparse() @ torch.eye(4)
    assert len(workload) == 0
    assert len(workload.notes) == 3


def test_a_recording_agrees_with_the_profilers_trace(tmp_path):
    model = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    x = torch.randn(3, 8, 32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        model(x).sum().backward()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    with tuner.record() as workload:
        model(x).sum().backward()
    assert len(workload) >= 10
    assert counts(read_workloads(tmp_path / "trace.json")) == counts(workload)
