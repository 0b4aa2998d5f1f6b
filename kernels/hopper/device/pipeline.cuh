// A ring of stages in shared memory, filled by the producer and drained by the consumers, and the kernel's other barriers.
constexpr int CLUSTER = CLUSTER_M * CLUSTER_N * CLUSTER_K;
constexpr int THREADS = 128 * (CONSUMERS + 1);
constexpr bool MULTICASTS = CLUSTER_M * CLUSTER_N > 1;
constexpr int TILE_WARPS = 4 * (PINGPONG ? 1 : CONSUMERS);  // the warps that work on one tile
constexpr int STAGE_BYTES = OperandA::BYTES + OperandB::BYTES;
constexpr int SCALES = TILE_M + TILE_N / SCALE_COLS;  // of a stage: one for each row, then one for each SCALE_COLS columns

DEVICE int cluster_rank() { return blockIdx.x % CLUSTER; }
DEVICE int lane() { return threadIdx.x % 32; }

DEVICE u32 barrier(int index) { return shared_address(BARRIERS_AT + 8 * index); }
DEVICE u32 full_barrier(int stage) { return barrier(stage); }
DEVICE u32 empty_barrier(int stage) { return barrier(STAGES + stage); }
DEVICE u32 turn_barrier(int consumer) { return barrier(2 * STAGES + consumer); }  // ping-pong
DEVICE u32 inbox_vacant_barrier() { return barrier(2 * STAGES + 2); }             // K split inside a cluster
DEVICE u32 inbox_full_barrier() { return barrier(2 * STAGES + 3); }

// The ranks that receive this CTA's tile of an operand, itself among them.
template <class Operand> DEVICE u32 sharers() {
  return Operand::MASK << (cluster_rank() - Operand::sharer(Operand::place(cluster_rank())));
}

DEVICE void init_barriers() {
  UNROLL for (int stage = 0; stage < STAGES; ++stage) {
    init_barrier(full_barrier(stage), 1 + 32 * BLOCK_SCALED);  // a warp copies the scales
    init_barrier(empty_barrier(stage), TILE_WARPS * (OperandA::SHARERS + OperandB::SHARERS - 1));
  }
  if constexpr (PINGPONG) {
    init_barrier(turn_barrier(0), TILE_WARPS);
    init_barrier(turn_barrier(1), TILE_WARPS);
  }
  if constexpr (CLUSTER_K > 1) {
    init_barrier(inbox_vacant_barrier(), TILE_WARPS);
    init_barrier(inbox_full_barrier(), ceil_div(TILE_WARPS - cluster_rank() % OWNERS, OWNERS));  // the warps that it owns
  }
  publish_barriers();
}

// Every warp calls it, each from its own branch: a value that is live across a change of registers would spill.
DEVICE void wait_for_barriers() {
  if constexpr (CLUSTER > 1) arrive_in_cluster(), wait_for_cluster();
  else sync_cta<THREADS>();
}

// Only a hint, so nothing orders it.
DEVICE volatile int& is_overlapping() { return *reinterpret_cast<volatile int*>(shared_memory + BARRIERS_AT + 8 * (2 * STAGES + 4)); }

// A warp that needs no barrier calls this instead. If no earlier kernel is running, it says so before the others go on.
DEVICE void watch_earlier_kernels() {
  is_overlapping() = true;
  if constexpr (CLUSTER > 1) arrive_in_cluster();
  else arrive_in_cta<THREADS>();
  wait_for_earlier_kernels();
  is_overlapping() = false;
  if constexpr (CLUSTER > 1) wait_for_cluster();
}

// A position in the ring. It carries on from tile to tile.
struct Ring {
  u32 stage = 0, parity = 0;

  DEVICE u32 a_tile() const { return shared_address(stage * STAGE_BYTES); }
  DEVICE u32 b_tile() const { return a_tile() + OperandA::BYTES; }
  DEVICE int scales_at() const { return SCALES_AT + stage * SCALES * sizeof(float); }
  DEVICE void wait_until_full() const { wait(full_barrier(stage), parity); }
  DEVICE void wait_until_empty() const { wait(empty_barrier(stage), parity ^ 1); }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  DEVICE void skip(int steps) {
    parity ^= (stage + steps) / STAGES % 2;
    stage = (stage + steps) % STAGES;
  }
};

// A consumer warp tells every producer that writes into this stage that it has been read.
DEVICE void release(u32 stage) {
  if constexpr (MULTICASTS) {
    if ((sharers<OperandA>() | sharers<OperandB>()) >> lane() & 1) arrive_on_rank(empty_barrier(stage), lane());
  } else if (lane() == 0) {
    arrive(empty_barrier(stage));
  }
}
