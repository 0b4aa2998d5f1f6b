// Multiplies fp32 as the six largest of the nine products of its bf16 pieces. The operand along the atom's rows is
// split here, in registers, and the other arrives in pieces.
//
// A wgmma truncates: each term to a quarter of the largest one's last place, and then the sum. So a chain of wgmmas
// ends with its only product of leading pieces, and is then added in fp32. The five lesser products before it are those
// of the k-tile's other step. A number's own products therefore first meet in fp32, which rounds to the nearest.
constexpr int STEPS = TILE_K / ATOM_K, FRAGMENT_WORDS = 4;
static_assert(STEPS == 2, "each chain takes the lesser products of the other step");

// This thread's share of an atom's rows in one k-tile, as wgmma's register operands.
struct Fragments {
  u32 words[STEPS][PIECES][FRAGMENT_WORDS];

  DEVICE Fragments(u32 stage, int first_row) {
    struct alignas(SmemWhole::RUN * sizeof(float)) Run { float each[SmemWhole::RUN]; };
    const u8* tile = shared_memory + (SWAP_AB ? b_tile_at(stage) : a_tile_at(stage));
    const int own = SmemWhole::swizzle(SmemWhole::offset(first_row, 0) + SmemWhole::fragment(warpgroup_thread(), 0));
    UNROLL for (int step = 0; step < STEPS; ++step)
      UNROLL for (int v = 0; v < 2 * FRAGMENT_WORDS; v += SmemWhole::RUN) {
        // The swizzle changes an address only within a line, so the lines become the loads' constant offsets.
        const int offset = SmemWhole::swizzle(SmemWhole::offset(0, step * ATOM_K) + SmemWhole::fragment(0, v));
        const int in_line = offset % SmemWhole::LINE_BYTES;
        const Run run = *reinterpret_cast<const Run*>(tile + (own ^ in_line) + (offset - in_line));
        UNROLL for (int i = 0; i < SmemWhole::RUN; ++i) rest[step][v + i] = run.each[i] * PIECE_SCALE;
      }
  }

  // Of a step's pieces, those from `first` to `end`. Those before must have been taken.
  DEVICE void take(int step, int first, int end) {
    UNROLL for (int piece = first; piece < end; ++piece)
      UNROLL for (int i = 0; i < FRAGMENT_WORDS; ++i)
        fence_operand(words[step][piece][i] = take_pieces(rest[step][2 * i], rest[step][2 * i + 1]));
  }

 private:
  float rest[STEPS][2 * FRAGMENT_WORDS];
};

// A sum's leading bits move out of its accumulator into a bf16, so that the error does not grow with K.
struct Carries {
  u32 pairs[VALUES / 2] = {};

  DEVICE void take_from(Accumulators& acc) {
    UNROLL for (int v = 0; v < VALUES; v += 2) {
      const u32 before = pairs[v / 2], after = pack<bf16>(acc[v] + low_of(before), acc[v + 1] + high_of(before));
      acc[v] += low_of(before) - low_of(after);
      acc[v + 1] += high_of(before) - high_of(after);
      pairs[v / 2] = after;
    }
  }

  DEVICE float operator[](int v) const { return v % 2 ? high_of(pairs[v / 2]) : low_of(pairs[v / 2]); }
};

// No fragment is prepared for the next k-tile while a chain runs: ptxas would put it in the registers that the chain reads.
class Bf16x6MainLoop {
 public:
  template <class AfterKTile, class Issued>
  static DEVICE void multiply(const Params& params, Accumulators& acc, PipelineState& pipeline, const WorkTile& work,
                              int warpgroup, AfterKTile after_k_tile, Issued issued) {
    UNROLL for (int v = 0; v < VALUES; ++v) acc[v] = 0;
    Carries carries;
    NO_UNROLL for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile, pipeline.advance()) {
      pipeline.wait_until_full();
      const u32 stage = pipeline.stage;
      u64 cols = smem_descriptor<SmemPieces>(shared_address(SWAP_AB ? a_tile_at(stage) : b_tile_at(stage)), 0, 0, 0);
      asm("" : "+l"(cols));  // or the compiler builds each instruction's descriptor afresh
      UNROLL for (int atom = 0; atom < ATOMS; ++atom) {
        Fragments rows(stage, SWAP_AB ? atom_n(warpgroup, atom) : atom_m(warpgroup, atom));
        rows.take(1, 0, PIECES), rows.take(0, 0, 1);
        UNROLL for (int step = 0; step < STEPS; ++step) {
          Acc products[ATOM_VALUES];
          if (warpgroup > 0 || atom + step > 0 || k_tile > work.first_k_tile) wait_for_turn(warpgroup);
          issue_chain(products, rows, cols, atom, step);
          if constexpr (TAKES_TURNS) named_arrive<TILE_THREADS>(TURN_BARRIER + 1 - warpgroup);
          if (step == 0) rows.take(0, 1, PIECES);
          wgmma_wait<0>();
          UNROLL for (int v = 0; v < ATOM_VALUES; ++v) fence_operand(products[v]);
          if (atom + 1 == ATOMS && step + 1 == STEPS) release_stage(stage);
          UNROLL for (int v = 0; v < ATOM_VALUES; ++v) fence_operand(acc[atom * ATOM_VALUES + v] += products[v]);
        }
      }
      if ((k_tile + 1) % CARRY_K_TILES == 0) carries.take_from(acc);
      after_k_tile(k_tile);
    }
    issued();
    if (warpgroup == 0) wait_for_turn(warpgroup);  // for the one that it took without waiting
    Recompute recompute(params, work, warpgroup);
    UNROLL for (int v = 0; v < VALUES; ++v) acc[v] = (acc[v] + carries[v]) * (1 / (PIECE_SCALE * PIECE_SCALE));
    recompute.mend(acc);
  }

 private:
  static constexpr int CARRY_K_TILES = 256 / TILE_K;

  static DEVICE void wait_for_turn(int warpgroup) {
    if constexpr (TAKES_TURNS) named_sync<TILE_THREADS>(TURN_BARRIER + warpgroup);
  }

  // The order goes by A's and B's pieces, whichever lies along the rows, so that a swap changes no bit.
  static DEVICE void issue_chain(Acc* products, const Fragments& rows, u64 cols, int atom, int step) {
    const int first_col = SWAP_AB ? atom_m(0, atom) : atom_n(0, atom);
    const auto multiply = [&](int step, int of_a, int of_b, bool accumulates) {
      const u32* fragment = rows.words[step][SWAP_AB ? of_b : of_a];
      const u64 descriptor = cols + SmemPieces::offset(first_col, (SWAP_AB ? of_a : of_b) * TILE_K + step * ATOM_K) / 16;
      accumulates ? wgmma<true>(products, fragment, descriptor) : wgmma<false>(products, fragment, descriptor);
    };
    wgmma_fence();
    UNROLL for (int order = PIECES - 1; order > 0; --order)
      UNROLL for (int of_a = 0; of_a <= order; ++of_a) multiply(1 - step, of_a, order - of_a, order < PIECES - 1 || of_a > 0);
    multiply(step, 0, 0, true);
    wgmma_commit();
  }
};
