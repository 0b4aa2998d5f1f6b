"""Generates what the layouts determine, and joins it to the `.cuh` files."""

from textwrap import indent

from tilewright.kernels.cuda import constants, index_function, prelude, read_sources
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.cuda import epilogue_source
from tilewright.kernels.portable.geometry import Geometry, OperandTile, Slab, uses_fma
from tilewright.kernels.problem import Grouping, Precision, Problem
from tilewright.layouts import Layout, Swizzle, size
from tilewright.layouts.atoms import MmaAtom
from tilewright.layouts.banks import Access, best_swizzle

KERNEL_NAME = "portable_gemm"  # as in kernel.cuh
NO_SWIZZLE = Swizzle(0, 4, 3)

_PTX_INPUTS = {DType.FP16: "f16", DType.FP32: "tf32", DType.FP64: "f64", DType.INT8: "s8"}  # the rest keep their names
_PTX_SUMS = {DType.FP32: ("f32", "f"), DType.FP64: ("f64", "d"), DType.INT32: ("s32", "r")}  # with asm's constraint


def source(geometry: Geometry, ragged_lines: bool) -> str:
    return "\n".join(
        [
            prelude(),
            epilogue_source(geometry.problem),
            f"// {geometry.config}\n{_constants(geometry)}{constants(RAGGED_LINES=ragged_lines)}",
            _struct("OperandA", _operand(geometry.a)),
            _struct("OperandB", _operand(geometry.b)),
            _struct("Slab", _slab(geometry.slab)),
            _multiply_atom(geometry),
            read_sources(__file__, "ptx", "scheduler", "operand", "mainloop", "store", "kernel"),
        ]
    )


def _constants(geometry: Geometry) -> str:
    config, problem = geometry.config, geometry.problem
    return f"using Word = {'double' if problem.dtype is DType.FP64 else 'u32'};\n" + constants(
        Accumulator=problem.dtype.accumulator,
        Output=problem.out_dtype,
        TILE_M=config.tile_m,
        TILE_N=config.tile_n,
        TILE_K=config.tile_k,
        THREADS=geometry.threads,
        STAGES=config.stages,
        STEPS=config.tile_k // geometry.step_k,
        ATOM_SUMS=geometry.tiling.atom.values,
        USES_FMA=uses_fma(problem),
        ROUNDS_TO_TF32=problem.dtype is DType.FP32 and not uses_fma(problem),
        OUT_ALIGNED=problem.out_aligned,
        GROUPED_M=problem.grouping is Grouping.M,
        GROUPED_K=problem.grouping is Grouping.K,
    )


def _operand(tile: OperandTile) -> str:
    writes, reads = tile.copied(tile.layout), tile.reads
    steps = size(tile.fragments[2])
    return (
        constants(
            Element=tile.dtype,
            K_MAJOR=tile.k_major,
            ROWS=tile.rows,
            TILE_BYTES=tile.bytes,
            COPYING_THREADS=tile.copying_threads,
            COPIES=tile.copies,
            COPY_ELEMENTS=writes.width,
            IS_ASYNCHRONOUS=tile.is_asynchronous,
            LINE_STEP=writes.width * tile.copying_threads // tile.line,
            ATOMS=tile.atoms,
            WORDS=tile.fragment_bytes // max(tile.dtype.bytes, 4),
            USES_LDMATRIX=tile.uses_ldmatrix,
            LOADS=size(reads.indices) // steps,
            LOAD_ELEMENTS=reads.width,
        )
        + index_function("first_copied", thread=tile.copied(Layout((tile.rows, tile.depth))).threads)
        + index_function("loaded_value", element=tile.loaded_values)
        + _accesses(NO_SWIZZLE if tile.padding else best_swizzle(writes, reads), Writes=writes, Reads=reads)
    )


def _slab(slab: Slab) -> str:
    vectors = slab.vectors
    return (
        constants(
            ROWS=slab.rows,
            BYTES=slab.bytes,
            WRITE_ELEMENTS=slab.writes.width,
            READ_ELEMENTS=slab.reads.width,
            OUTPUT_ELEMENTS=vectors.width,
            TURNS=size(vectors.indices),
        )
        + index_function("place", thread=vectors.threads, turn=vectors.indices)
        + _accesses(best_swizzle(slab.writes, slab.reads), Writes=slab.writes, Reads=slab.reads)
    )


def _accesses(swizzle: Swizzle, **accesses: Access) -> str:
    """What `shared_address` needs for each access to one tile."""
    return "".join(
        _struct(
            name,
            constants(
                ELEMENT_BYTES=access.element_bytes,
                SWIZZLED_BITS=(2**swizzle.bits - 1) << swizzle.base,
                SWIZZLE_SHIFT=swizzle.shift,
            )
            + index_function("of_thread", thread=access.threads)
            + index_function("of_index", index=access.indices),
        )
        for name, access in accesses.items()
    )


def _multiply_atom(geometry: Geometry) -> str:
    problem, atom = geometry.problem, geometry.tiling.atom
    body = _outer_product(atom) if uses_fma(problem) else _mma_sync(atom, problem)
    return f"DEVICE void multiply_atom(Accumulator* sums, const Word* a, const Word* b) {{\n{indent(body, '  ')}}}\n"


def _outer_product(atom: MmaAtom) -> str:
    """Along the rows to and fro, so that each FMA finds one of its factors left over from the one before."""
    assert atom.a and atom.b
    rows, cols = ([operand(0, value) for value in range(size(operand[1]))] for operand in (atom.a, atom.b))
    sums = {atom.accumulator(0, value): f"sums[{value}]" for value in range(atom.values)}
    lines = []
    for i, row in enumerate(rows):
        for j, col in sorted(enumerate(cols), reverse=i % 2 == 1):
            total = sums[row + atom.rows * col]
            lines.append(f"{total} = fmaf(__uint_as_float(a[{i}]), __uint_as_float(b[{j}]), {total});\n")
    return "".join(lines)


def _mma_sync(atom: MmaAtom, problem: Problem) -> str:
    assert atom.a and atom.b
    sum_type, sum_constraint = _PTX_SUMS[problem.dtype.accumulator]
    inputs = ".".join(_PTX_INPUTS.get(dtype, dtype) for dtype in (problem.dtype, problem.b_dtype))
    word_constraint, per_word = ("d", 1) if problem.dtype is DType.FP64 else ("r", 4 // problem.dtype.bytes)
    promotes = problem.dtype.is_fp8 and problem.precision is not Precision.FAST_ACCUM
    sums = [f'"+{sum_constraint}"({"part" if promotes else "sums"}[{value}])' for value in range(atom.values)]
    a, b = (
        [f'"{word_constraint}"({name}[{word}])' for word in range(size(fragment[1]) // per_word)]
        for name, fragment in (("a", atom.a), ("b", atom.b))
    )
    numbers = iter(range(len(sums + a + b)))
    d_list, a_list, b_list = ("{" + ", ".join(f"%{next(numbers)}" for _ in group) + "}" for group in (sums, a, b))
    instruction = f"mma.sync.aligned.{atom.shape}.row.col.{sum_type}.{inputs}.{sum_type}"
    statement = (
        f'asm volatile("{instruction} {d_list}, {a_list}, {b_list}, {d_list};"\n'
        f"             : {', '.join(sums)}\n             : {', '.join(a + b)});\n"
    )
    if not promotes:
        return statement
    return (
        "Accumulator part[ATOM_SUMS] = {};  // the tensor cores keep too few bits of a long FP8 sum\n"
        f"{statement}UNROLL for (int value = 0; value < ATOM_SUMS; ++value) sums[value] += part[value];\n"
    )


def _struct(name: str, members: str) -> str:
    return f"struct {name} {{\n{indent(members, '  ')}}};\n"
