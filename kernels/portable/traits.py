"""What a config comes to for one signature: its tiling, who moves which element, and the resources it takes."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from tilewright.kernels.dtypes import DType
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.problem import Major, Precision
from tilewright.kernels.signature import Signature
from tilewright.layouts import Layout, composition, logical_divide, make_layout, size
from tilewright.layouts.atoms import WARP, MmaAtom, fma, matrix_copy_rows, mma_sync, wide_dmma
from tilewright.layouts.banks import Access, vectorised
from tilewright.layouts.shared import CHUNK_BYTES
from tilewright.layouts.tiling import Tiling

REGISTER_BYTES = 4
BASE_REGISTERS = 44
SCRATCH_REGISTERS = 15
LDMATRIX_WORDS = 4
MAX_OUTPUT_VECTOR = 8  # wider, and the epilogue's temporaries crowd out the accumulators


def uses_fma(signature: Signature) -> bool:
    return signature.dtype is DType.FP32 and signature.precision is not Precision.TF32


def atom_for(signature: Signature, gpu: Gpu) -> MmaAtom:
    if uses_fma(signature):
        return fma()
    return wide_dmma() if signature.dtype is DType.FP64 and gpu.capability >= 90 else mma_sync(signature.dtype.bytes)


@dataclass(frozen=True)
class OperandTile:
    """One stage of A (axis 0) or of B (axis 1), as rows by K."""

    traits: "KernelTraits"
    axis: int
    rows: int
    dtype: DType
    k_major: bool  # in global memory
    aligned: bool

    @property
    def depth(self) -> int:
        return self.traits.config.tile_k

    @property
    def bytes(self) -> int:
        return (self.rows + self.padding) * self.depth * self.dtype.bytes

    @property
    def line(self) -> int:
        """The extent of the axis that is contiguous in global memory."""
        return self.depth if self.k_major else self.rows

    @property
    def is_transposed(self) -> bool:
        """Whether copies turn it. FMAs take one K at a time, and vectors along K would crowd their register banks."""
        return self.k_major and uses_fma(self.traits.signature)

    @property
    def padding(self) -> int:
        """It spreads transposing copies over the banks. A swizzle would take an address register for each K."""
        return CHUNK_BYTES // self.dtype.bytes if self.is_transposed else 0

    @property
    def layout(self) -> Layout:
        """In shared memory."""
        along_k = self.k_major and not self.is_transposed
        return Layout((self.rows, self.depth), (self.depth, 1) if along_k else (1, self.rows + self.padding))

    @property
    def copy_elements(self) -> int:
        return CHUNK_BYTES // self.dtype.bytes if self.aligned and not self.is_transposed else 1

    @property
    def is_asynchronous(self) -> bool:
        """cp.async moves no less than a word."""
        return self.copy_elements * self.dtype.bytes >= REGISTER_BYTES

    @property
    def copying_threads(self) -> int:
        return min(self.traits.threads, self.rows * self.depth // self.copy_elements)

    @property
    def copies(self) -> int:
        """How many copies each copying thread makes for a stage."""
        return self.rows * self.depth // (self.copy_elements * self.copying_threads)

    def copied(self, tile: Layout) -> Access:
        """Where each copy starts in a layout of (row, k). Threads take neighbouring vectors, so reads coalesce."""
        by_lines = make_layout([tile[1], tile[0]]) if self.k_major else tile
        return _dealt(by_lines, self.copy_elements, self.copying_threads, self.dtype.bytes)

    @property
    def atoms(self) -> int:
        """How many atoms each warp has along the rows."""
        tiling = self.traits.tiling
        return self.rows // ((tiling.atom.rows, tiling.atom.cols)[self.axis] * tiling.groups[self.axis])

    @property
    def fragment_bytes(self) -> int:
        """What a thread holds of one step."""
        atom = self.traits.tiling.atom
        fragment = (atom.a, atom.b)[self.axis]
        assert fragment is not None
        return size(fragment.shape[1]) * self.atoms * self.dtype.bytes

    @property
    def uses_ldmatrix(self) -> bool:
        """It deals out 4-byte words in the tensor cores' order, and transposes only 16-bit elements."""
        fits = self.dtype.bytes <= REGISTER_BYTES if self.k_major else self.dtype.bytes == 2
        return fits and not uses_fma(self.traits.signature)

    @cached_property
    def fragments(self) -> tuple[Layout, Layout, Layout]:
        """The offsets of each thread, of each value of a fragment, and of each step."""
        threads, values = self.traits.tiling.partition_operand(self.layout, self.axis)
        fragment, steps = logical_divide(values, self.fragment_bytes // self.dtype.bytes)
        return threads, fragment, steps

    @cached_property
    def loaded_values(self) -> Layout:
        """(element of a load, which load) to the fragment's value, where ldmatrix cannot serve."""
        return vectorised(self.fragments[1], self.dtype.bytes)

    @cached_property
    def reads(self) -> Access:
        """The loads of every step, in order."""
        threads, fragment, steps = self.fragments
        if not self.uses_ldmatrix:
            vector, loads = composition(fragment, self.loaded_values)
            return Access(threads, make_layout([loads, steps]), size(vector), self.dtype.bytes)
        word, words = logical_divide(fragment, REGISTER_BYTES // self.dtype.bytes)
        halves = word if self.dtype.bytes == 2 else Layout(2, 0)  # only a transposing load tells them apart
        rows = matrix_copy_rows(make_layout([threads, make_layout([halves, words])]), transposed=not self.k_major)
        loads = logical_divide(words, LDMATRIX_WORDS)[1]
        return Access(rows, make_layout([loads, steps]), CHUNK_BYTES // self.dtype.bytes, self.dtype.bytes)


@dataclass(frozen=True)
class Subtile:
    """The accumulators of one row of atoms, which pass through shared memory so that threads store whole vectors."""

    traits: "KernelTraits"

    @property
    def rows(self) -> int:
        return self.traits.tiling.atom.rows * self.traits.config.warps_m

    @property
    def cols(self) -> int:
        return self.traits.config.tile_n

    @property
    def element_bytes(self) -> int:
        return self.traits.signature.dtype.accumulator.bytes

    @property
    def bytes(self) -> int:
        """Of one plane."""
        return self.rows * self.cols * self.element_bytes

    @cached_property
    def output_elements(self) -> int:
        """How many elements each thread stores at once."""
        signature = self.traits.signature
        widest = min(CHUNK_BYTES // signature.out_dtype.bytes, MAX_OUTPUT_VECTOR) if signature.out_aligned else 1
        return min(widest, self.rows * self.cols // self.traits.threads)

    @cached_property
    def vectors(self) -> Access:
        """Where in the row-major subtile each thread finds its vectors of output."""
        return _dealt(Layout(self.rows * self.cols), self.output_elements, self.traits.threads, self.element_bytes)

    @cached_property
    def writes(self) -> Access:
        """In the order of each thread's accumulators."""
        tiling = self.traits.tiling
        subtile = Tiling(tiling.atom, self.rows, self.cols, tiling.groups)
        threads, values = subtile.partition(Layout((self.rows, self.cols), (self.cols, 1)))
        width = size(vectorised(values[0], self.element_bytes)[0])
        return Access(threads, logical_divide(values, width)[1], width, self.element_bytes)

    @cached_property
    def reads(self) -> Access:
        """Each output vector in turn, in as many pieces as it takes."""
        vectors = self.vectors
        width = min(vectors.width, CHUNK_BYTES // self.element_bytes)
        pieces = Layout(vectors.width // width, width)
        return Access(vectors.threads, make_layout([pieces, vectors.indices]), width, self.element_bytes)


@dataclass(frozen=True)
class KernelTraits:
    config: PortableConfig
    signature: Signature
    gpu: Gpu

    @cached_property
    def tiling(self) -> Tiling:
        config = self.config
        return Tiling(
            atom_for(self.signature, self.gpu), config.tile_m, config.tile_n, (config.warps_m, config.warps_n)
        )

    @property
    def threads(self) -> int:
        return WARP * self.config.warps_m * self.config.warps_n

    @cached_property
    def a(self) -> OperandTile:
        return self._operand(
            0, self.config.tile_m, self.signature.dtype, self.signature.a_major, self.signature.a_aligned
        )

    @cached_property
    def b(self) -> OperandTile:
        return self._operand(
            1, self.config.tile_n, self.signature.b_dtype, self.signature.b_major, self.signature.b_aligned
        )

    @cached_property
    def subtile(self) -> Subtile:
        return Subtile(self)

    @property
    def step_k(self) -> int:
        return self.tiling.atom.depth

    @cached_property
    def stage_bytes(self) -> int:
        return self.a.bytes + self.signature.planes * self.b.bytes

    @property
    def smem_bytes(self) -> int:
        return max(self.config.stages * self.stage_bytes, self.signature.planes * self.subtile.bytes)

    @cached_property
    def fragment_bytes(self) -> int:
        return self.a.fragment_bytes + self.signature.planes * self.b.fragment_bytes

    @cached_property
    def copies(self) -> int:
        return self.a.copies + self.signature.planes * self.b.copies

    @cached_property
    def registers(self) -> int:
        """An estimate for each thread, which errs on the high side of what ptxas reports."""
        signature, tiles = self.signature, [self.a, *[self.b] * self.signature.planes]
        values = signature.planes * self.config.tile_m * self.config.tile_n // self.threads
        data = (values * self.subtile.element_bytes + 2 * self.fragment_bytes) // REGISTER_BYTES
        addresses = sum(tile.copies * (1 if tile.aligned else 2) for tile in tiles)
        packs_bytes = signature.dtype.bytes == 1 and not (self.a.k_major and self.b.k_major)
        needs_scratch = (signature.dtype.is_fp8, packs_bytes, uses_fma(signature))  # loose values
        partial_values = (
            values * self.config.tile_k // self.step_k // 2 if signature.dtype.is_fp8 else 0
        )  # ptxas adds late
        return BASE_REGISTERS + data + addresses + partial_values + SCRATCH_REGISTERS * sum(needs_scratch)

    def _operand(self, axis: int, rows: int, dtype: DType, major: Major, aligned: bool) -> OperandTile:
        starts_anywhere = self.signature.grouping.value == major.value  # groups cut the contiguous axis
        return OperandTile(self, axis, rows, dtype, major is Major.K, aligned and not starts_anywhere)


traits_of = lru_cache(maxsize=4096)(KernelTraits)


def _dealt(elements: Layout, width: int, threads: int, element_bytes: int) -> Access:
    """Elements, dealt out in vectors to each thread in turn."""
    vectors = logical_divide(elements, width)[1]
    own, turns = logical_divide(vectors, threads)
    return Access(own, turns, width, element_bytes)
