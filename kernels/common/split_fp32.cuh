// Surveys fp32 operands, and writes those that have a target to it in bf16 pieces. A target's row holds, for each word
// of K, one piece after the other. A CTA takes a few lines at a time, and as many words of each in a turn.
static_assert(CTA_LINES * 32 == THREADS && CTA_LINES * WORD_LANES == 32 && SHARE == VECTOR);

DEVICE void store_pieces(Vector* target, Share share) {
  UNROLL for (float& number : share.numbers) number *= PIECE_SCALE;
  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    Vector vector;
    UNROLL for (int i = 0; i < SHARE; i += 2) vector.pairs[i / 2] = take_pieces(share.numbers[i], share.numbers[i + 1]);
    target[piece * WORD_LANES] = vector;
  }
}

DEVICE int operand_of(const Params& params, int number) {
  int operand = 0;
  UNROLL for (int later = 1; later < OPERANDS; ++later) operand += number >= params.first_lines[later];
  return operand;
}

// This thread's share of one word of each turn, in the line of this number.
DEVICE void take_words(const Params& params, int number, int word_in_turn) {
  const int operand = operand_of(params, number), index = number - params.first_lines[operand], member = threadIdx.x % WORD_LANES;
  const int batch = params.given_rows[operand].quotient(index), row = params.given_rows[operand].remainder(index);
  const float* line = &params.given[operand].at(batch, row, 0);
  const i64 stride = params.given[operand].col_stride;
  const int end = number < params.first_lines[OPERANDS] ? params.given_k : 0;

  NO_UNROLL for (int first = 0; first < params.line_words; first += TURNS * CTA_LINES) {
    Share shares[TURNS];
    UNROLL for (int turn = 0; turn < TURNS; ++turn)
      shares[turn] = load_share(line, stride, (first + turn * CTA_LINES + word_in_turn) * WORD_K + member * SHARE, end);
    UNROLL for (int turn = 0; turn < TURNS && first + turn * CTA_LINES < params.line_words; ++turn) {
      const int word = first + turn * CTA_LINES + word_in_turn;
      const SurveyedWord surveyed = survey_word(shares[turn]);
      if (word * WORD_K >= end) continue;
      if (member == 0) params.words[i64(number) * params.line_words + word] = surveyed;
      if (params.targets[operand].data) store_pieces(&params.targets[operand].at(batch, row, word * PIECES * WORD_LANES + member), shares[turn]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) tilewright_split_fp32(const __grid_constant__ Params params) {
  const int warp = threadIdx.x / 32, in_warp = threadIdx.x % 32 / WORD_LANES;
  pdl_wait();
  pdl_launch_dependents();
  for (int first = blockIdx.x * CTA_LINES; first < params.first_lines[OPERANDS]; first += gridDim.x * CTA_LINES) {
    // A warp reads neighbouring addresses: several words of its own line, or one word of each line.
    const bool along_k = params.given[operand_of(params, first)].col_stride == 1;
    take_words(params, first + (along_k ? warp : in_warp), along_k ? in_warp : warp);
    if (along_k) __syncwarp();
    else __syncthreads();
    const int number = first + warp;
    if (number >= params.first_lines[OPERANDS]) continue;
    const SurveyedLine line = survey_line(params.words + i64(number) * params.line_words, params.line_words);
    if (threadIdx.x % 32 == 0) params.lines[number] = line;
  }
}
