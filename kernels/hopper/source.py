"""Kernel source: the `.cuh` files, after the constants and index maps that the layouts determine."""

from functools import cache, lru_cache

from tilewright.kernels.cuda import constants, index_function, prelude, read_sources
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.cuda import epilogue_source
from tilewright.kernels.epilogue.program import IDENTITY
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.hopper import device
from tilewright.kernels.hopper.blueprint import Blueprint, OperandTile
from tilewright.kernels.hopper.tilings import PRODUCER_REGISTERS, promotes, scale_cols
from tilewright.kernels.plan import Kernel
from tilewright.kernels.problem import Grouping, Problem
from tilewright.layouts import Layout, composition
from tilewright.layouts.atoms import MmaAtom, matrix_copy_rows, wgmma
from tilewright.layouts.cluster import Cluster
from tilewright.layouts.shared import SharedTile
from tilewright.layouts.tiling import Tiling

HELPER_THREADS = 256
_PTX_TYPES = {DType.FP16: "f16", DType.FP32: "tf32", DType.INT8: "s8"}


@lru_cache(maxsize=4096)
def gemm_kernel(it: Blueprint) -> Kernel:
    swap = it.config.swap
    parts = [
        prelude(),
        epilogue_source(it.kind),
        _device("ptx"),
        _constants(it),
        _operand("OperandA", it.a),
        _operand("OperandB", it.b),
        _ranks(it.cluster),
        _accumulator_maps(it.tiling, swap),
        _copy_maps(swap),
        _staging_maps(None if it.config.direct_store else it.staging),
        _wgmma(it.tiling.atom, it.kind, swap, it.a.tile.row_major, it.b.tile.row_major),
        _device("arithmetic", "parameters", "pipeline", "scheduler", "producer", "mainloop", "split_k"),
        _device("round", "staging", "tile_inputs", "store", "gemm"),
    ]
    return Kernel("tilewright_gemm", "\n".join(parts), it.gpu.arch, it.threads, it.smem_bytes, it.cluster.size)


@cache
def repack_kernel(element: DType, copies: int, gpu: Gpu) -> Kernel:
    declared = constants(Element=element, COPIES=copies, THREADS=HELPER_THREADS)
    source = "\n".join([prelude(), declared, _device("arithmetic", "repack")])
    return Kernel("tilewright_repack", source, gpu.arch, HELPER_THREADS)


@lru_cache(maxsize=256)
def sum_slices_kernel(kind: Problem, gpu: Gpu) -> Kernel:
    declared = constants(Acc=kind.dtype.accumulator, Out=kind.out_dtype, THREADS=HELPER_THREADS)
    source = "\n".join([prelude(), epilogue_source(kind), declared, _device("arithmetic", "sum_slices")])
    return Kernel("tilewright_sum_slices", source, gpu.arch, HELPER_THREADS)


def _device(*names: str) -> str:
    return read_sources(device.__file__, *names)


def _constants(it: Blueprint) -> str:
    c, kind, atom = it.config, it.kind, it.tiling.atom
    (atom_m, atom_n), (box_m, box_n) = it.atom_extents, it.store_box
    return constants(
        Acc=kind.dtype.accumulator,
        Result=kind.dtype.accumulator if kind.epilogue == IDENTITY else DType.FP32,
        Out=kind.out_dtype,
        TILE_M=c.tile_m,
        TILE_N=c.tile_n // kind.planes,
        TILE_K=c.tile_k,
        ATOM_M=atom_m,
        ATOM_N=atom_n,
        ATOM_K=atom.depth,
        ATOM_VALUES=atom.values,
        ATOMS=it.tiling.values // atom.values,
        STAGES=c.stages,
        CONSUMERS=c.consumers,
        CTAS_PER_SM=c.ctas_per_sm,
        CLUSTER_M=c.cluster_m,
        CLUSTER_N=c.cluster_n,
        CLUSTER_K=c.cluster_k,
        OWNERS=it.owners,
        SWAP=bool(c.swap),
        PINGPONG=bool(c.pingpong),
        STREAM_K=c.stream_k > 0,
        GROUPED=kind.grouping is Grouping.M,
        PROMOTES=promotes(kind),
        BLOCK_SCALED=kind.block_scaled,
        DIRECT_STORE=bool(c.direct_store),
        OUT_ALIGNED=kind.out_aligned,
        PRODUCER_REGISTERS=PRODUCER_REGISTERS,
        CONSUMER_REGISTERS=it.registers.consumer * it.moves_registers,
        STAGING_AT=it.staging_at,
        INBOX_AT=it.inbox_at,
        BARRIERS_AT=it.barriers_at,
        SCALES_AT=it.scales_at,
        SCALE_COLS=scale_cols(it.tiling, c.swap),
        BUFFERS=max(it.buffers, 1),
        HELD_ROUNDS=it.held_rounds,
        EARLY_INPUTS=sum(1 << place for place in it.routes.early),
        EARLY_PLACES=max(it.routes.early, default=0) + 1,
        STAGED_INPUT=-1 if it.staged_input is None else it.staged_input,
        BUFFER_BYTES=it.staging.bytes,
        ROUND_M=it.staging.rows,
        ROUND_N=it.staging.cols,
        ROUND_VALUES=wgmma(it.round_cols).values,
        BOX_M=box_m,
        BOX_N=box_n,
    )


@cache
def _operand(name: str, operand: OperandTile) -> str:
    tile, multicast = operand.tile, operand.multicast
    box_rows, box_ks = tile.box_origins(operand.box_lines)
    members = [
        constants(
            BYTES=tile.bytes,
            PLANE_ROWS=tile.rows // operand.planes,
            K_MAJOR=tile.row_major,
            BOXES=operand.boxes,
            SHARERS=multicast.count,
            MASK=multicast.mask,
        ),
        f"static constexpr u64 DESCRIPTOR = {tile.descriptor:#x}ull;\n",
        index_function("offset", row=tile.layout[0], k=tile.layout[1]),
        index_function("box_row", box=box_rows),
        index_function("box_k", box=box_ks),
        index_function("place", rank=multicast.place_of),
        index_function("sharer", place=multicast.sharers),
    ]
    return f"struct {name} {{\n{''.join(members)}}};\n"


@cache
def _ranks(cluster: Cluster) -> str:
    return "".join(index_function(f"rank_{name}", rank=cluster.coordinate(axis)) for axis, name in enumerate("mnk"))


@cache
def _accumulator_maps(tiling: Tiling, swap: bool) -> str:
    functions = []
    for name, position in zip("nm" if swap else "mn", (tiling.row_of, tiling.col_of), strict=True):
        (lanes, groups), (values, repeats) = position
        functions += [
            index_function(f"thread_{name}", thread=lanes),
            index_function(f"value_{name}", value=values),
            index_function(f"atom_{name}", group=groups, repeat=repeats),
        ]
    return "".join(functions)


@cache
def _copy_maps(swap: bool) -> str:
    """Where the row that each thread gives `stmatrix` starts."""
    atom = wgmma(16)
    starts = matrix_copy_rows(atom.accumulator, transposed=swap)
    return "".join(
        index_function(f"copy_{name}", thread=composition(Layout((atom.rows, atom.cols), axis), starts))
        for name, axis in zip("nm" if swap else "mn", ((1, 0), (0, 1)), strict=True)
    )


@cache
def _staging_maps(tile: SharedTile | None) -> str:
    along_m, along_n = tile.layout if tile else (Layout(1), Layout(1))
    swizzled = f"x ^ (x >> {tile.swizzle.shift} & {2**tile.swizzle.bits - 1 << tile.swizzle.base})" if tile else "x"
    swizzle = f"static constexpr DEVICE int staging_swizzle(int x) {{ return {swizzled}; }}\n"
    return index_function("staging_offset", m=along_m, n=along_n) + swizzle


@lru_cache(maxsize=1024)
def _wgmma(atom: MmaAtom, kind: Problem, swap: bool, a_k_major: bool, b_k_major: bool) -> str:
    operands = [("a", kind.dtype, a_k_major), ("b", kind.b_dtype, b_k_major)]
    names, dtypes, k_majors = zip(*(reversed(operands) if swap else operands), strict=True)
    is_integer, count = kind.dtype is DType.INT8, atom.values
    types = ".".join(["s32" if is_integer else "f32", *(_PTX_TYPES.get(dtype, dtype) for dtype in dtypes)])
    signs = "" if is_integer else ", 1, 1"
    transposes = "".join(f", {int(not k_major)}" for k_major in k_majors) if kind.dtype.bytes == 2 else ""
    sums = ", ".join(f"%{index}" for index in range(count))
    bound_sums = ", ".join(f'"+{"r" if is_integer else "f"}"(sums[{index}])' for index in range(count))
    return f"""DEVICE void wgmma(Acc* sums, u64 a, u64 b, bool add) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{count + 2}, 0;"
               "wgmma.mma_async.sync.aligned.{atom.shape}.{types} {{{sums}}},"
               " %{count}, %{count + 1}, p{signs}{transposes};}}"
               : {bound_sums}
               : "l"({names[0]}), "l"({names[1]}), "r"(int(add)));
}}
"""
