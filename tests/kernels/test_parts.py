"""Kernels are assembled from parts: what the declarations generate, and what a new part needs."""

import ast
import subprocess
import sys
from dataclasses import replace
from graphlib import TopologicalSorter
from itertools import pairwise

import pytest
import torch
from harness import CUBINS, Case, sample

from tilewright.kernels.errors import CompileError
from tilewright.kernels.gpu import H100
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.hopper.family import FAMILY
from tilewright.kernels.hopper.parts import select
from tilewright.kernels.hopper.tilings import new_traits
from tilewright.kernels.hopper.traffic import Traffic
from tilewright.kernels.operands import typical_placement
from tilewright.kernels.problem import Grouping, Problem
from tilewright.kernels.tma.launch import Planner
from tilewright.kernels.tma.schedulers.base import NEVER
from tilewright.kernels.tma.selection import Selection
from tilewright.tuner.workloads.fusions import with_fusion

from .fp32_copy import Fp32Copy

PLAIN = Problem.of(264, 328, 512)
SCALED_GROUPS = Problem.of(264, 328, 512, "e4m3", batch=3, block_scaled=True, grouping=Grouping.M)
TILE = HopperConfig(128, 128, 64, 3, consumers=2)
OPTIONAL = {
    *("PersistentScheduler", "GroupedMScheduler", "StreamK", "ClusterSplitK", "BlockScaleLoader"),
    *("PipelinedMainLoop", "PromotingMainLoop", "BlockScaledMainLoop"),
    *("DirectStore", "SmemStore", "RegisterLoad", "SmemLoad", "GlobalLoad"),
}


@pytest.mark.parametrize(
    ("problem", "knobs", "parts"),
    [
        (PLAIN, {}, "PersistentScheduler PipelinedMainLoop SmemStore"),
        (
            with_fusion(PLAIN, "bias_residual"),
            {"stream_k": 2},
            "PersistentScheduler StreamK PipelinedMainLoop SmemStore RegisterLoad SmemLoad",
        ),
        (
            SCALED_GROUPS,
            {"tile_k": 128, "cluster_k": 2, "direct_store": True},
            "GroupedMScheduler ClusterSplitK BlockScaleLoader PromotingMainLoop BlockScaledMainLoop DirectStore",
        ),
    ],
)
def test_a_source_holds_only_the_parts_that_it_uses(problem, knobs, parts):
    source = FAMILY.kernels(replace(TILE, **knobs), problem, H100)[0].source
    assert {name for name in OPTIONAL if name in source} == set(parts.split())


@pytest.mark.parametrize(
    ("sound", "drifted"),
    [
        ("  int m;\n  int n;\n", "  int n;\n  int m;\n"),
        ("u32 multiplier, shift;", "u32 multiplier, shift, spare;"),
        ("BUFFERS = 2;", "BUFFERS = 3;"),
        ("TILE_WARPS = 8;", "TILE_WARPS = 4;"),
    ],
    ids=["the order of parameters", "the size of a parameter", "the size of a buffer", "the warps of a tile"],
)
def test_device_code_that_drifts_from_the_declarations_does_not_compile(sound, drifted):
    (kernel,) = FAMILY.kernels(TILE, PLAIN, H100)
    assert sound in kernel.source
    with pytest.raises(CompileError, match="static assertion failed"):
        CUBINS.get(replace(kernel, source=kernel.source.replace(sound, drifted)))


@pytest.mark.parametrize("problem", [with_fusion(PLAIN, "bias_residual"), SCALED_GROUPS], ids=str)
def test_buffers_are_aligned_and_fill_shared_memory_without_overlap(problem):
    for config in sample(FAMILY, problem, H100, 30, where=lambda config: config.slices == 1):
        spans = []
        for buffer, offset, pitch in new_traits(config, select(problem), H100).allocations():
            starts = [offset + stage * pitch for stage in range(config.stages if buffer.per_stage else 1)]
            assert not any(start % buffer.alignment for start in starts)
            spans += [(start, start + buffer.bytes) for start in starts]
        spans.sort()
        assert all(end == start for (_, end), (start, _) in pairwise([(0, 0), *spans]))
        smem_bytes = FAMILY.kernels(config, problem, H100)[0].smem_bytes
        assert spans[-1][1] == smem_bytes <= H100.smem_per_cta_bytes(config.ctas_per_sm)


@pytest.mark.parametrize(
    ("problem", "knobs", "stays"),
    [
        (Problem.of(300, 328, 512), {}, 0),
        (Problem.of(300, 256, 512, a_major="m", a_aligned=True), {}, 1),
        (Problem.of(256, 300, 512, b_major="n", b_aligned=True), {}, 1),
        (with_fusion(Problem.of(1, 328, 512), "bias"), {}, 2),
        (with_fusion(Problem.of(300, 328, 512), "residual"), {}, 2),
        (with_fusion(Problem.of(300, 328, 512), "residual"), {"slices": 2}, 0),
        (Problem.of(300, 328, 512), {"stream_k": 2}, 2),
        (Problem.of(256, 336, 512, "e4m3", block_scaled=True), {"tile_k": 128}, 1),
    ],
    ids=str,
)
def test_the_model_charges_for_an_overhang_just_where_the_launch_leaves_one(problem, knobs, stays):
    config = replace(TILE, **knobs)
    gemm = FAMILY.plan(config, problem, H100, typical_placement(problem), lambda kernel: H100.sm_count).launches[0]
    assert gemm.fields.count(NEVER) == stays
    assert (Traffic.of([config], problem, H100).overhang_kb[0] > 0) == (stays > 0)


def test_a_new_epilogue_op_is_one_pair_of_files(card, monkeypatch):
    class KeepsItsWorkspace(Case):
        def _launch(self, executable, workspace):
            super()._launch(executable, workspace)
            self.workspace = workspace.tensor.cpu().clone()

    selection = Selection(select(PLAIN).signature, [*select(PLAIN).parts, Fp32Copy])
    planner = Planner(TILE, PLAIN, card.gpu, selection, lambda config, _, gpu: new_traits(config, selection, gpu))
    monkeypatch.setattr(FAMILY, "plan", lambda config, problem, gpu, *rest: planner.plan(*rest))
    case = KeepsItsWorkspace(PLAIN, card)
    case.check(TILE)
    assert case.workspace.view(torch.float32)[: PLAIN.m * PLAIN.n].equal(case.expected[0].float().flatten())


def test_parts_do_not_import_torch():
    code = "import sys, tilewright.kernels.hopper.family; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", code], timeout=60, check=False).returncode == 0


def test_no_modules_of_the_folder_import_each_other(pytestconfig):
    """Imports inside functions count too."""
    imports = {}
    for file in (pytestconfig.rootpath / "kernels").rglob("*.py"):
        path = file.relative_to(pytestconfig.rootpath).with_suffix("")
        nodes = [it for it in ast.walk(ast.parse(file.read_bytes())) if isinstance(it, ast.ImportFrom)]
        named = {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}
        imports[".".join(["tilewright", *path.parts]).removesuffix(".__init__")] = named | {it.module for it in nodes}
    assert imports["tilewright.kernels.family"] >= {"tilewright.kernels.config"}
    TopologicalSorter(imports).prepare()  # it raises on a cycle
