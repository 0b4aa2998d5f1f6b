"""Generates what the layouts determine, and joins it to the `.cuh` files."""

from textwrap import indent

from tilewright.kernels.common.epilogue.cuda import epilogue_source
from tilewright.kernels.cuda import constants, groups_source, index_function, prelude, read_sources, struct
from tilewright.kernels.dtypes import DType
from tilewright.kernels.portable.params import params_of
from tilewright.kernels.portable.traits import KernelTraits, OperandTile, Subtile, uses_fma
from tilewright.kernels.problem import Grouping
from tilewright.kernels.signature import Signature
from tilewright.layouts import Layout, Swizzle, size
from tilewright.layouts.atoms import MmaAtom
from tilewright.layouts.banks import Access, best_swizzle

KERNEL_NAME = "portable_gemm"  # as in kernel.cuh
NO_SWIZZLE = Swizzle(0, 4, 3)

_PTX_INPUTS = {DType.FP16: "f16", DType.FP32: "tf32", DType.FP64: "f64", DType.INT8: "s8"}  # the rest keep their names
_PTX_ACCUMULATORS = {
    DType.FP32: ("f32", "f"),
    DType.FP64: ("f64", "d"),
    DType.INT32: ("s32", "r"),
}  # with asm's constraint


def source(traits: KernelTraits, ragged_lines: bool) -> str:
    return "\n".join(
        [
            prelude(),
            epilogue_source(traits.signature),
            f"// {traits.config}\n{_constants(traits)}{constants(RAGGED_LINES=ragged_lines)}",
            struct("OperandA", _operand(traits.a)),
            struct("OperandB", _operand(traits.b)),
            struct("Subtile", _subtile(traits.subtile)),
            _multiply_atom(traits),
            params_of(traits.signature).source(),
            groups_source(),
            read_sources(__file__, "ptx", "scheduler", "operand", "mainloop", "store", "kernel"),
        ]
    )


def _constants(traits: KernelTraits) -> str:
    config, signature = traits.config, traits.signature
    return f"using Word = {'double' if signature.dtype is DType.FP64 else 'u32'};\n" + constants(
        Acc=signature.dtype.accumulator,
        Out=signature.out_dtype,
        TILE_M=config.tile_m,
        TILE_N=config.tile_n,
        TILE_K=config.tile_k,
        THREADS=traits.threads,
        STAGES=config.stages,
        STEPS=config.tile_k // traits.step_k,
        ATOM_VALUES=traits.tiling.atom.values,
        USES_FMA=uses_fma(signature),
        ROUNDS_TO_TF32=signature.dtype is DType.FP32 and not uses_fma(signature),
        OUT_ALIGNED=signature.out_aligned,
        GROUPED_M=signature.grouping is Grouping.M,
        GROUPED_K=signature.grouping is Grouping.K,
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


def _subtile(subtile: Subtile) -> str:
    vectors = subtile.vectors
    return (
        constants(
            ROWS=subtile.rows,
            BYTES=subtile.bytes,
            WRITE_ELEMENTS=subtile.writes.width,
            READ_ELEMENTS=subtile.reads.width,
            OUTPUT_ELEMENTS=vectors.width,
            TURNS=size(vectors.indices),
        )
        + index_function("place", thread=vectors.threads, turn=vectors.indices)
        + _accesses(best_swizzle(subtile.writes, subtile.reads), Writes=subtile.writes, Reads=subtile.reads)
    )


def _accesses(swizzle: Swizzle, **accesses: Access) -> str:
    """What `shared_address` needs for each access to one tile."""
    return "".join(
        struct(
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


def _multiply_atom(traits: KernelTraits) -> str:
    signature, atom = traits.signature, traits.tiling.atom
    body = _outer_product(atom) if uses_fma(signature) else _mma_sync(atom, signature)
    return f"DEVICE void multiply_atom(Acc* acc, const Word* a, const Word* b) {{\n{indent(body, '  ')}}}\n"


def _outer_product(atom: MmaAtom) -> str:
    """Along the rows to and fro, so that each FMA finds one of its factors left over from the one before."""
    assert atom.a and atom.b
    rows, cols = ([operand(0, value) for value in range(size(operand[1]))] for operand in (atom.a, atom.b))
    acc = {atom.accumulator(0, value): f"acc[{value}]" for value in range(atom.values)}
    lines = []
    for i, row in enumerate(rows):
        for j, col in sorted(enumerate(cols), reverse=i % 2 == 1):
            total = acc[row + atom.rows * col]
            lines.append(f"{total} = fmaf(__uint_as_float(a[{i}]), __uint_as_float(b[{j}]), {total});\n")
    return "".join(lines)


def _mma_sync(atom: MmaAtom, signature: Signature) -> str:
    assert atom.a and atom.b
    acc_type, acc_constraint = _PTX_ACCUMULATORS[signature.dtype.accumulator]
    inputs = ".".join(_PTX_INPUTS.get(dtype, dtype) for dtype in (signature.dtype, signature.b_dtype))
    word_constraint, per_word = ("d", 1) if signature.dtype is DType.FP64 else ("r", 4 // signature.dtype.bytes)
    promotes = signature.promotes_fp8
    acc = [f'"+{acc_constraint}"({"part" if promotes else "acc"}[{value}])' for value in range(atom.values)]
    a, b = (
        [f'"{word_constraint}"({name}[{word}])' for word in range(size(fragment[1]) // per_word)]
        for name, fragment in (("a", atom.a), ("b", atom.b))
    )
    numbers = iter(range(len(acc + a + b)))
    d_list, a_list, b_list = ("{" + ", ".join(f"%{next(numbers)}" for _ in group) + "}" for group in (acc, a, b))
    instruction = f"mma.sync.aligned.{atom.shape}.row.col.{acc_type}.{inputs}.{acc_type}"
    statement = (
        f'asm volatile("{instruction} {d_list}, {a_list}, {b_list}, {d_list};"\n'
        f"             : {', '.join(acc)}\n             : {', '.join(a + b)});\n"
    )
    if not promotes:
        return statement
    return (
        "Acc part[ATOM_VALUES] = {};  // the tensor cores keep too few bits of a long FP8 sum\n"
        f"{statement}UNROLL for (int value = 0; value < ATOM_VALUES; ++value) acc[value] += part[value];\n"
    )
