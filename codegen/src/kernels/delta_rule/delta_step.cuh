// One token of the gated delta rule. A block owns one head of one sequence.
//
// The state was last written by an earlier step, so it is fetched before the wait for inputs, if there is room. A thread
// owns four neighbouring columns of every SLICES-th row. One pass gives both S'k and S'q; the output then follows from
//   o = decay S'q + delta (k . q),   delta = beta (v - decay S'k)
// without waiting for the second pass, which writes the new state. Where each row of the state has a decay of its own,
// the first pass applies it instead. Without the delta term, delta = beta v.
//
// Shape: KEY_SIZE, VALUE_SIZE, DECAYS (1 or KEY_SIZE), HAS_DELTA, THREADS, STAGED or HELD (whether the state
// waits in shared memory, or in registers).
#pragma once
#include "fusion.cuh"

template <class Shape> struct DeltaStep {
  static constexpr int DK = Shape::KEY_SIZE, DV = Shape::VALUE_SIZE, QUADS = DV / 4, SLICES = Shape::THREADS / QUADS;
  static constexpr bool BY_CHANNEL = Shape::DECAYS > 1;

  struct alignas(16) Shared {
    Floats4 state[Shape::STAGED ? DK * QUADS : 1];
    Floats4 by_key[SLICES][QUADS], by_query[SLICES][QUADS], delta[QUADS];
    float query[DK], key[DK], value[DV], output[DV], beta[1], log_decay[Shape::DECAYS];
  };

  Shared& shared;
  Floats4* state;
  bool fresh;
  Floats4 held[Shape::HELD ? ceil_div(DK, SLICES) : 1];

  DEVICE DeltaStep(float* head_state, const Row& at)
      : shared(*(Shared*)shared_memory()), state((Floats4*)head_state), fresh(at.position == 0) {
    if constexpr (Shape::STAGED) {
      for (int i = thread_index(); i < DK * QUADS; i += Shape::THREADS) copy_async(&shared.state[i], state + i, !fresh);
      commit_copies();
    } else if constexpr (Shape::HELD) {
      UNROLL for (int i = 0; i < ceil_div(DK, SLICES); i++)
        held[i] = fresh ? Floats4{} : state[lesser(i * SLICES * QUADS + thread_index(), DK * QUADS - 1)];
    }
  }

  // The thread's `turn`-th part of the state.
  DEVICE Floats4 old_state(int turn) const {
    const int at = turn * SLICES * QUADS + thread_index();
    if constexpr (Shape::HELD) return held[turn];
    else return Shape::STAGED ? shared.state[at] : fresh ? Floats4{} : state[at];
  }

  // For a warp that runs ahead of the block.
  static DEVICE void prefetch(const float* head_state) {
    for (int at = lane_index() * 32; at < DK * DV; at += WARP * 32) prefetch_l2(head_state + at);
  }

  // Leaves the head's output in `shared.output`.
  DEVICE void read() {
    wait_copies<0>();
    sync_block();  // The state and the five inputs are there.
    const int quad = thread_index() % QUADS, slice = thread_index() / QUADS;
    if (slice < SLICES) {
      Floats4 by_key = {}, by_query = {};
      UNROLL for (int i = 0; i < ceil_div(DK, SLICES); i++) {
        const int k = i * SLICES + slice;
        if (k >= DK) break;
        const Floats4 s = old_state(i);
        const float decay = BY_CHANNEL ? approx_exp(shared.log_decay[k]) : 1.0f;
        const float key = decay * shared.key[k], query = decay * shared.query[k];
        UNROLL for (int c = 0; c < 4; c++) by_key.f[c] += s.f[c] * key, by_query.f[c] += s.f[c] * query;
      }
      if (Shape::HAS_DELTA) shared.by_key[slice][quad] = by_key;
      shared.by_query[slice][quad] = by_query;
    }
    float overlap = 0.0f;
    for (int k = lane_index(); k < DK; k += WARP) overlap += shared.key[k] * shared.query[k];
    overlap = warp_reduce<Sum>(overlap);
    sync_block();  // All slices are there.
    const float decay = BY_CHANNEL ? 1.0f : approx_exp(shared.log_decay[0]);
    for (int v = thread_index(); v < DV; v += Shape::THREADS) {
      float by_key = 0.0f, by_query = 0.0f;
      UNROLL for (int s = 0; s < SLICES; s++) by_key += shared.by_key[s][v / 4].f[v % 4], by_query += shared.by_query[s][v / 4].f[v % 4];
      const float delta = shared.beta[0] * (Shape::HAS_DELTA ? shared.value[v] - decay * by_key : shared.value[v]);
      shared.delta[v / 4].f[v % 4] = delta;
      shared.output[v] = decay * by_query + delta * overlap;
    }
    sync_block();  // Delta and the output are whole.
  }

  DEVICE void write() {
    const int quad = thread_index() % QUADS, slice = thread_index() / QUADS;
    if (slice >= SLICES) return;
    const float first_decay = approx_exp(shared.log_decay[0]);
    const Floats4 delta = shared.delta[quad];
    UNROLL for (int i = 0; i < ceil_div(DK, SLICES); i++) {
      const int k = i * SLICES + slice;
      if (k >= DK) break;
      Floats4 s = old_state(i);
      const float decay = BY_CHANNEL ? approx_exp(shared.log_decay[k]) : first_decay;
      UNROLL for (int c = 0; c < 4; c++) s.f[c] = decay * s.f[c] + shared.key[k] * delta.f[c];
      state[k * QUADS + quad] = s;
    }
  }
};
