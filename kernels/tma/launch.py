"""The launches of one call: any repack or split, the GEMM, and what adds up its slices or ends its reductions."""

from collections.abc import Callable
from dataclasses import replace

from tilewright.kernels.common.elementwise import THREADS
from tilewright.kernels.common.finish_reduction import finishing_kernels
from tilewright.kernels.common.repack import repack_kernel
from tilewright.kernels.common.split_fp32 import Splits, split_kernel
from tilewright.kernels.common.sum_slices import Slices, signature_of_slices, sum_slices_kernel
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.operands import OUT_SLOTS, Placement, b_slots
from tilewright.kernels.plan import Kernel, Launch, Plan, Residency
from tilewright.kernels.problem import Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.config import TmaConfig
from tilewright.kernels.tma.part import Call
from tilewright.kernels.tma.selection import Selection
from tilewright.kernels.tma.source import gemm_kernel
from tilewright.kernels.tma.tile import ACCUMULATOR_BYTES
from tilewright.kernels.tma.traits import KernelTraits
from tilewright.kernels.views import Workspace, operand_views

TraitsOf = Callable[[TmaConfig, Signature, Gpu], KernelTraits]


class Planner:
    def __init__(
        self, config: TmaConfig, problem: Problem, gpu: Gpu, selection: Selection, traits_of: TraitsOf
    ) -> None:
        self._config, self._problem, self._gpu, signature = config, problem, gpu, selection.signature
        is_sliced = config.slices > 1 and selection.scheduler.tile_counts(config, problem, gpu)[-1] > 1
        self._sum = sum_slices_kernel(signature, gpu) if is_sliced else None
        written = signature_of_slices(signature, problem.n) if is_sliced else signature
        self._traits = traits_of(config.compiled(), written, gpu)
        dtypes = selection.repacked(problem, config)
        assert len({dtype.bits for dtype in dtypes}) <= 1, "one kernel repacks elements of one width"
        self._repack = repack_kernel(dtypes[0], len(dtypes), gpu) if dtypes else None
        self._split = split_kernel(1 + len(b_slots(signature)), gpu) if selection.reads_pieces else None
        self._finishers = finishing_kernels(signature, gpu)

    def kernels(self) -> tuple[Kernel, ...]:
        helpers = self._repack, self._split, self._sum, *self._finishers.values()
        return (gemm_kernel(self._traits), *dict.fromkeys(helper.kernel for helper in helpers if helper))

    def plan(self, placement: Placement, resident: Residency, zero_tail: bool) -> Plan:
        problem, selection, gemm = self._problem, self._traits.selection, gemm_kernel(self._traits)
        schedule = selection.scheduler.schedule(self._config, problem, self._gpu, resident(gemm))
        views, workspace = operand_views(problem, placement), Workspace()
        after: list[Launch] = []
        if self._sum:
            outs = [views[slot] for slot in OUT_SLOTS[: problem.epilogue.outputs]]
            like = replace(outs[0], dtype=selection.signature.out_dtype, matrices=problem.batch * int(schedule.slices))
            views["out"] = workspace.allocate_like(like, ACCUMULATOR_BYTES)
            slices = Slices(problem, placement, views["out"], outs)
            after.append(self._sum.launch(slices, slices.elements, resident))
        grid = int(schedule.clusters) * gemm.cluster
        call = Call(schedule, placement, views, grid, selection.last_tile_moves(schedule), zero_tail, workspace)
        launch = Launch(gemm, grid, self._traits.params.fields(call))
        most_vectors = max((copy.vectors for copy in call.copies), default=0)
        before = [self._repack.launch(call.copies, most_vectors, resident)] if self._repack else []
        if self._split:
            assert call.survey
            splits = Splits(call.splits, call.survey)
            before.append(self._split.launch(splits, splits.threads, resident))
        after += [self._finishers[it.output].launch(it, it.turns * THREADS, resident) for it in call.partials]
        return Plan((*before, launch, *after), workspace.bytes)
