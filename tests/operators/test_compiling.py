"""torch.compile, torch.export and opcheck."""

import enum
import io

import pytest
import torch
from calling import assert_right, on_our_kernels
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright.operators as ops


@pytest.fixture(autouse=True)
def _own_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()


class Act(enum.Enum):
    NONE = 0
    GELU = 1


@ops.epilogue
def residual(acc, skip, scale, act):
    y = acc * scale
    return (ops.math.gelu(y) if act == Act.GELU else y) + skip


def ends(x):
    return torch.full((1,), x.shape[0], dtype=torch.int32, device=x.device)


def fp8(tensor):
    return tensor.detach().to(torch.float8_e4m3fn)


CALLS = {
    "gemm": lambda x, w, c: ops.gemm(x, w.T),
    "vector": lambda x, w, c: ops.gemm(x[0], w.T),
    "terms": lambda x, w, c: ops.gemm(x, w.T, c, alpha=0.5, beta=2, bias=c[0], activation=ops.Activation.GELU),
    "linear": lambda x, w, c: ops.linear(x, w, c[0]),
    "gated": lambda x, w, c: ops.gated_linear(x, torch.cat([w, w])) + ops.gated_linear(x, (w, w)),
    "epilogue": lambda x, w, c: ops.gemm(x, w.T, epilogue=residual(skip=c, scale=0.25, act=Act.GELU)),
    "grouped": lambda x, w, c: ops.grouped_gemm(x, w[None].mT, ends(x)),
    "scaled": lambda x, w, c: ops.gemm(fp8(x), fp8(w).T, scale_a=c.detach()[:, :1], scale_b=c.detach()[:1]),
    "out": lambda x, w, c: ops.gemm(x.detach(), w.detach().T, out=torch.empty_like(c)),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_call_compiles_whole_and_once_for_all_lengths(name):
    """On the host's tensors, since what is traced does not depend on the device."""
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(CALLS[name], backend=counter, fullgraph=True, dynamic=True)
    compiles = []
    for m in (5, 9):
        given = [torch.randn(shape, requires_grad=True) for shape in [(m, 16), (12, 16), (m, 12)]]
        found, expected = compiled(*given), CALLS[name](*given)
        torch.testing.assert_close(found, expected)
        if expected.requires_grad:
            gradients = (torch.autograd.grad(out.sum(), given, allow_unused=True) for out in (found, expected))
            torch.testing.assert_close(*gradients)
        compiles.append(counter.frame_count)
    assert compiles[0] == compiles[1]
    assert "torch.ops.tilewright.gemm" in counter.graphs[-1].code


def test_a_number_that_changes_between_calls_is_followed():
    compiled = torch.compile(lambda a, alpha: ops.gemm(a, a, alpha=alpha), backend="aot_eager", fullgraph=True)
    a = torch.randn(4, 4)
    for alpha in (2.0, 3.0, 1.0, 0.5):
        torch.testing.assert_close(compiled(a, alpha), alpha * (a @ a))


def test_compiled_code_follows_autocast_and_options():
    compiled, a = torch.compile(ops.linear, backend="aot_eager", fullgraph=True), torch.randn(4, 4)
    assert compiled(a, a).dtype is torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(a, a).dtype is torch.bfloat16
    with ops.options(fallback=False), pytest.raises(ops.UnsupportedError):
        compiled(a, a)
    ops.GlobalOptions().fallback = False
    with pytest.raises(ops.UnsupportedError):
        compiled(a, a)


@pytest.mark.usefixtures("kernels_only")
class TestOnKernels:
    def test_inductor_runs_our_kernels_forward_and_backward(self, draw, weight):
        compiled = torch.compile(lambda x, w: ops.linear(x, w), fullgraph=True, dynamic=True)
        for m in (24, 16):
            x, gradient = draw(m, 64).requires_grad_(), draw(m, 48)
            with on_our_kernels(calls=2):
                out = compiled(x, weight)
                out.backward(gradient)
            assert_right(out, x.double() @ weight.double().T)
            assert_right(x.grad, gradient.double() @ weight.double())

    @pytest.mark.gpu
    def test_the_compilers_own_cuda_graphs(self, draw, weight):
        compiled = torch.compile(lambda x, w: ops.linear(x, w), fullgraph=True, mode="reduce-overhead")
        for _ in range(4):
            x = draw(24, 64)
            assert_right(compiled(x, weight), x.double() @ weight.double().T)

    def test_a_pinned_config_reaches_the_kernel(self, x, weight):
        config = ops.explain(x, weight.T).config
        compiled = torch.compile(lambda a, b: ops.gemm(a, b, config=config), backend="aot_eager", fullgraph=True)
        before = ops.stats().calls["pinned"]
        assert_right(compiled(x, weight.T), x.double() @ weight.double().T)
        assert ops.stats().calls["pinned"] == before + 1

    @pytest.mark.parametrize("strict", [False, True])
    def test_an_exported_model_is_saved_loaded_and_run_at_another_length(self, draw, device, x, strict):
        model = torch.nn.Sequential(torch.nn.Linear(64, 48, device=device, dtype=torch.bfloat16))
        ops.patch(model)
        lengths = [{0: torch.export.Dim("m")}]
        torch.export.save(torch.export.export(model, (x,), dynamic_shapes=lengths, strict=strict), file := io.BytesIO())
        file.seek(0)
        loaded, x = torch.export.load(file).module(), draw(17, 64)
        with on_our_kernels(calls=1):
            out = loaded(x)
        assert_right(out, functional.linear(x.double(), model[0].weight.double(), model[0].bias.double()))

    def test_opcheck(self, draw, x, weight):
        opcheck(ops.linear, x.requires_grad_(), weight.requires_grad_(), draw(48).requires_grad_())


@pytest.mark.parametrize("name", ["terms", "epilogue", "grouped"])
def test_opcheck_of_the_other_forms(name):
    opcheck(CALLS[name], *(torch.randn(shape, requires_grad=True) for shape in [(5, 16), (12, 16), (5, 12)]))


def opcheck(call, *given):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "tilewright":
                seen.append((operator, args))
            return operator(*args, **kwargs or {})

    with Recorder():
        call(*given)
    [(operator, (tensors, *rest))] = seen
    leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
    assert set(torch.library.opcheck(operator, (leaves, *rest)).values()) == {"SUCCESS"}


def test_groups_on_the_meta_device_get_their_shapes():
    a, b = torch.empty(5, 16, device="meta"), torch.empty(3, 16, 12, device="meta")
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    assert ops.grouped_gemm(a, b, offsets).shape == (5, 12)
    assert ops.grouped_gemm(a, b[0], offsets).shape == (3, 5, 12)


def test_meta_and_fake_tensors_get_their_shapes():
    a, b = torch.empty(2, 5, 16, device="meta"), torch.empty(16, 12, device="meta")
    assert ops.gemm(a, b).shape == (2, 5, 12)
    with torch._subclasses.FakeTensorMode():
        out = ops.gemm(torch.empty(2, 5, 16), torch.empty(16, 12), out_dtype=torch.float64)
    assert (out.shape, out.dtype) == ((2, 5, 12), torch.float64)
