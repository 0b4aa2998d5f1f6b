"""The back end under Inductor itself. On a CPU, graphs that leave Inductor no code to write keep that quick."""

import copy
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from rewriting import Block, error, gradients, launches, rewritten
from torch import distributed, nn
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tilewright.operators as ops
from tilewright.operators.compiler import inductor
from tilewright.operators.compiler.backend import backend

FORCE = {"tilewright.force": True}


def test_the_entry_point_gives_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert EntryPoint("", project["entry-points"]["torch_dynamo_backends"]["tilewright"], "").load() is backend


class CountedPass(CustomGraphPass):
    runs = 0

    def __call__(self, graph):
        CountedPass.runs += torch.ops.aten.mm.default in [node.target for node in graph.nodes]

    def uuid(self):
        return "counted"


def test_inductors_caches_keep_graphs_and_reports_by_options(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(CountedPass, "runs", 0)
    x, w, v = (torch.randn(32, 32, device="cuda" if torch.cuda.is_available() else "cpu") for _ in range(3))

    def run(**options):
        torch.compiler.reset()
        ops.fusion_report(clear=True)
        options |= FORCE | {"post_grad_custom_post_pass": CountedPass()}
        found = torch.compile(lambda: (x @ w, x @ v), backend=backend, options=options)()
        torch.testing.assert_close(found, (x @ w, x @ v))
        return launches(), CountedPass.runs

    assert [run(), run()] == [(["siblings"], 1)] * 2
    assert run(**{"tilewright.skip": ["siblings"]}) == (["", ""], 2)


@pytest.mark.parametrize(
    "n, dtype, options, pads",
    [
        (16, torch.bfloat16, {}, False),
        (16, torch.bfloat16, {"shape_padding": True}, True),
        (17, torch.bfloat16, {}, None),
        (16, torch.float32, {}, None),
    ],
)
def test_inductor_pads_only_where_a_weight_may_need_it(n, dtype, options, pads, monkeypatch):
    seen = {}
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, patches: seen.update(patches) or module)
    torch.compiler.reset()
    torch.compile(nn.Linear(8, n, dtype=dtype), backend=backend, options=options)(torch.ones(3, 8, dtype=dtype))
    assert seen and seen.get("shape_padding") is pads


@pytest.mark.parametrize(
    "options, message",
    [
        ({"tilewright.skip": "norm"}, "to list some of pointwise"),
        ({"tilewright.force": 1}, "True or False"),
        ({"tilewright.fast": True}, "but got tilewright.fast"),
        ({"no_such_option": True}, "Unexpected optimization option"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x @ x, backend=backend, options=options)(torch.ones(4, 4))


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    is_cuda = torch.cuda.is_available()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    distributed.init_process_group("nccl" if is_cuda else "gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield "cuda" if is_cuda else "cpu"
    distributed.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_data_parallel_training(wrapper, process_group, level):
    plain, x = nn.Sequential(Block(320), Block(320)).to(process_group), torch.randn(12, 320, device=process_group)
    model = copy.deepcopy(plain)

    def compiled(module):
        if process_group == "cpu" and level.pick(True, False, False):
            return rewritten(module, fullgraph=False, force=True)
        torch.compiler.reset()
        ops.fusion_report(clear=True)
        return torch.compile(module, backend=backend, options=FORCE)

    if wrapper == "ddp":
        run = compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1.5))
    else:
        for place, block in enumerate(model):
            model[place] = fully_shard(compiled(block))
        run = fully_shard(model)
    for _ in range(2):
        assert error(gradients(model, run, x), gradients(plain, plain, x)) < 1e-5
    assert ops.fusion_report().count("pointwise", "backward")


@pytest.mark.gpu
@pytest.mark.parametrize("how", [{"mode": "reduce-overhead"}, {"dynamic": True}], ids=["graphs", "dynamic"])
def test_training_and_inference_under_autocast_on_kernels(how):
    torch.compiler.reset()
    block, before = Block(512).cuda(), ops.stats().families["hopper"]
    autocast = torch.autocast("cuda", torch.bfloat16)
    compiled, eager = autocast(torch.compile(block, backend=backend, **how)), autocast(block)
    for rows in (40, 40, 40, 40) if "mode" in how else (40, 3, 700):
        x = torch.randn(rows, 512, device="cuda")
        exact = gradients(block, block, x)
        assert error(gradients(block, compiled, x), exact) <= 1.25 * error(gradients(block, eager, x), exact)
        with torch.no_grad():
            assert error(compiled(x), block(x)) <= 1.25 * error(eager(x), block(x))
    assert ops.stats().families["hopper"] > before


class CheckpointedBlock(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.gpu
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_checkpointed_data_parallel_training_in_bf16_on_kernels(wrapper, process_group):
    """With default options, and a number of rows that changes."""
    plain = nn.Sequential(CheckpointedBlock(512), CheckpointedBlock(512)).cuda()
    model, autocast = copy.deepcopy(plain), torch.autocast("cuda", torch.bfloat16)
    torch.compiler.reset()
    before = ops.stats().families["hopper"]
    if wrapper == "ddp":
        run = autocast(torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4), backend=backend))
    else:
        for block in model:
            block.compile(backend=backend)
            fully_shard(block, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        run = fully_shard(model)
    narrow = copy.deepcopy(plain).bfloat16()
    for rows in (256, 256, 77):
        x = torch.randn(rows, 512, device="cuda").bfloat16()
        exact = gradients(plain, plain, x.float())
        assert error(gradients(model, run, x), exact) <= 1.25 * error(gradients(narrow, narrow, x), exact)
    assert ops.stats().families["hopper"] > before


@pytest.mark.gpu
def test_a_large_loss_is_fused_by_default_under_autocast():
    def loss(x, weight):
        return functional.cross_entropy(functional.linear(x, weight)[:, :-1].flatten(0, 1), target)

    operands = [torch.randn(shape, device="cuda").div_(4).requires_grad_() for shape in ((2, 4096, 256), (33001, 256))]
    target, autocast = torch.randint(33001, (8190,), device="cuda"), torch.autocast("cuda", torch.bfloat16)
    torch.compiler.reset()
    ops.fusion_report(clear=True)
    runs = loss, autocast(loss), autocast(torch.compile(loss, backend=backend))
    for exact, eager, fused in zip(*(torch.autograd.grad(run(*operands), operands) for run in runs), strict=True):
        assert error(fused, exact) <= 1.25 * error(eager, exact)
    assert ops.fusion_report().count("loss") == 1


def test_inductor_knows_each_operator_before_it_meets_one():
    """Or torch 2.11 hangs over one that first comes deep in a graph, as the bf16 head of a quantised model does."""
    names = [name.partition("::")[2] for name in torch._C._dispatch_get_all_op_names() if "tilewright::" in name]
    assert {"gemm", "fused", "quantized_gemm", "moe"} < set(names)
    assert {getattr(torch.ops.tilewright, name).default for name in names} <= inductor.lowering.lowerings.keys()
