// Overwrites logits with the gradient of their cross entropy. A thread takes a few columns of a run of rows, so it sums
// them alone, in a fixed order. `operators/cross_entropy/gradient.py` has the same in torch, and names the terms.
constexpr int IN_FLIGHT = 4;

struct Row {
  Vector logits;
  float log_sum, mass, spread, reach;
  int target;
};

DEVICE float quick_exp(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.4426950408889634f));
  return y;
}

DEVICE void take_run(const Params& params, int run, int vector) {
  const int first = vector * VECTOR, end = min(params.rows, (run + 1) * RUN);
  const i64 pitch = params.row_vectors.value;
  float class_weights[VECTOR], sums[VECTOR] = {}, bounds[VECTOR] = {};
  UNROLL for (int i = 0; i < VECTOR; ++i)
    class_weights[i] = params.class_weight ? params.class_weight[min(first + i, params.classes - 1)] : 1.0f;

  NO_UNROLL for (int start = run * RUN; start < end; start += IN_FLIGHT) {
    Row rows[IN_FLIGHT];  // all are loaded first, since the compiler moves no load past a store
    UNROLL for (int r = 0; r < IN_FLIGHT; ++r) {
      const int row = min(start + r, end - 1);
      rows[r] = {params.chunk[row * pitch + vector], params.log_sum[row], params.mass[row], params.spread[row], params.reach[row], params.target[row]};
    }
    UNROLL for (int r = 0; r < IN_FLIGHT; ++r) {
      const int row = start + r, place = rows[r].target - first;
      if (row >= end) break;
      float probabilities[VECTOR], gradients[VECTOR];
      UNROLL for (int i = 0; i < VECTOR; ++i) {
        probabilities[i] = quick_exp(widen(Element{u16(rows[r].logits.pairs[i / 2] >> i % 2 * 16)}) - rows[r].log_sum);
        gradients[i] = rows[r].mass * probabilities[i];
      }
      if (u32(place) < VECTOR) {
        const float missed = params.hit[row] * quick_exp(params.others[row] - rows[r].log_sum), smoothed = params.smoothed[row];
        UNROLL for (int i = 0; i < VECTOR; ++i) gradients[i] = i == place ? smoothed * probabilities[i] - missed : gradients[i];
      }
      Vector rounded;
      UNROLL for (int i = 0; i < VECTOR; ++i) {
        gradients[i] -= rows[r].spread * class_weights[i];
        sums[i] += gradients[i];
        bounds[i] += ::fabsf(gradients[i]) * rows[r].reach;
        if (i % 2) rounded.pairs[i / 2] = pack<Element>(gradients[i - 1], gradients[i]);
      }
      params.chunk[row * pitch + vector] = rounded;
    }
  }

  const i64 at = (run * pitch + vector) * VECTOR;
  if (params.sums) UNROLL for (int i = 0; i < VECTOR; ++i) params.sums[at + i] = sums[i];
  if (params.bounds) UNROLL for (int i = 0; i < VECTOR; ++i) params.bounds[at + i] = bounds[i];
}

extern "C" __global__ void __launch_bounds__(THREADS) tilewright_logit_gradient(const __grid_constant__ Params params) {
  pdl_wait();
  pdl_launch_dependents();
  for (u32 item = blockIdx.x * THREADS + threadIdx.x; item < params.items; item += gridDim.x * THREADS)
    take_run(params, params.row_vectors.quotient(item), params.row_vectors.remainder(item));
}
