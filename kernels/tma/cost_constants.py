"""The rates that a family fits for its cost model, and that parts price their work with."""

from dataclasses import dataclass, fields
from functools import lru_cache

from tilewright.kernels.gpu import H100, Gpu


@dataclass(frozen=True, slots=True, eq=False)  # hashed by identity, since a fit puts arrays in the fields
class CostConstants:
    """An H100's, and positive. `_ns` is nanoseconds for each unit named, and a `_rate` is megabytes a microsecond."""

    launch_us: float
    overlapped_launch_us: float  # of a kernel that fits beside the one before it
    cluster_launch_us: float
    second_kernel_us: float
    first_stage_kb_ns: float
    cold_start_us: float  # with nothing prefetched
    prefetch_kb_ns: float  # loads queue behind the prefetches
    # One k-tile on one SM
    tensor_clock_ns: float
    smem_read_kb_ns: float
    smem_write_kb_ns: float
    ingest_kb_ns: float
    narrow_kb_ns: float
    l2_latency_us: float
    dram_latency_us: float
    multicast_latency_us: float
    issue_ns: float
    scale_copy_ns: float
    block_copy_ns: float
    decode_op_ns: float  # of one instruction of a warpgroup, to its SM
    own_decode_op_ns: float  # and to that warpgroup
    stage_read_ns: float  # from a stage's barrier to its first codes in registers
    wgmma_latency_ns: float
    promotion_drain_ns: float
    promotion_value_ns: float
    swapped_scale_ns: float
    overhang_kb_ns: float
    sm_sharpness: float  # how little a limit matters while another is tighter
    # The end of a tile
    tile_us: float
    smem_value_ns: float
    direct_value_ns: float
    epilogue_op_ns: float
    input_value_ns: float
    cluster_reduction_us: float
    cluster_reduction_kb_ns: float
    partial_tile_us: float
    partial_tile_kb_ns: float
    slice_rate: float
    # The whole card
    dram_rate: float
    dram_write_rate: float
    shared_read_rate: float  # what several SMs read must also cross between the halves of L2
    gpc_rate: float
    skewed_miss_share: float
    skewed_kept_mb: float
    repack_rate: float
    power_clock_ns: float  # under its power cap the card slows until its work fits
    power_smem_kb_ns: float
    power_l2_kb_ns: float
    power_dram_kb_ns: float
    card_sharpness: float
    # What a call takes longer after a small ordinary kernel than after its like
    small_kernel_us: float = 1.5
    lost_overlap_us: float = 0.3
    lost_prefetch_us: float = 0.3

    def on(self, gpu: Gpu) -> "CostConstants":
        """What they come to on another card."""
        return _scaled(self, gpu)


@lru_cache(maxsize=64)
def _scaled(constants: CostConstants, gpu: Gpu) -> CostConstants:
    """Times in nanoseconds are counts of an SM's clocks. Latencies and launches take as long on any card."""
    pace, l2_share = H100.clock_mhz / gpu.clock_mhz, gpu.l2_bytes / H100.l2_bytes
    factors = (
        {each.name: pace if each.name.endswith("_ns") else 1.0 for each in fields(CostConstants)}
        | dict.fromkeys(("dram_rate", "dram_write_rate", "repack_rate"), gpu.dram_tb_s / H100.dram_tb_s)
        | dict.fromkeys(("gpc_rate", "slice_rate"), gpu.sm_share)
        | {"tensor_clock_ns": pace / gpu.tensor_share, "skewed_kept_mb": l2_share}
        | {"shared_read_rate": min(l2_share, 1) / pace}  # a MIG slice has a share of L2's ports as of its size
    )
    return CostConstants(**{name: getattr(constants, name) * factor for name, factor in factors.items()})
