// The gated delta rule, a chunk of rows at a time. With a chunk's Q, K and V, the state S before it, the running sum c
// of its log decays, and D[r][s] = exp(c[r] - c[s]) for s <= r:
//
//   solve = (I + diag(beta) (K K' * D below the diagonal))^-1 diag(beta)        mix = Q K' * D
//   delta = solve (V - diag(exp c) K S)
//   O = diag(exp c) Q S + mix delta
//   S = exp(c[last]) S + K' diag(exp(c[last] - c)) delta
//
// delta_factor.cuh computes the first line for all chunks at once, and delta_scan.cuh the others in order. Rows past
// the span's end are zero, with no decay.
//
// Without the delta term, delta = diag(beta) V. Beta then goes into `mix` and into the last line's factor, and there is
// no `solve`. Where each key channel has its own c, D is inside each dot product, and no factor of a whole row is left:
// delta_factor.cuh then also gives Q and K with their decays applied.
#pragma once
#include "step.cuh"
#include "warp_tiles.cuh"

namespace delta_chunk {
using namespace warp_tiles;

// A lane for each row, so that one warp inverts a chunk's matrix in registers.
constexpr int CHUNK = WARP;

template <class S, bool BY_CHANNEL = (S::DECAYS > 1)>
struct alignas(16) Decays {
  float from_start[CHUNK], to_end[CHUNK];
};

template <class S>
struct alignas(16) Decays<S, true> {
  float whole_chunk[S::KEY_SIZE];
};

// What the scan needs of one chunk and head.
template <class S, bool BY_CHANNEL = (S::DECAYS > 1)>
struct ChunkFactors {
  bf16 solve[CHUNK][CHUNK], mix[CHUNK][CHUNK];
  Decays<S> decays;
};

template <class S>
struct ChunkFactors<S, true> : ChunkFactors<S, false> {
  bf16 query_from_start[CHUNK][S::KEY_SIZE], key_from_start[CHUNK][S::KEY_SIZE], key_to_end[CHUNK][S::KEY_SIZE];
};

struct Args {
  i64 rows;
  // The launch's first row. Buffers start at that row too.
  const Row* step_rows;
  // A ChunkFactors for each chunk and head.
  u8* factors;
  const bf16* query;
  const bf16* key;
  const bf16* value;
  const float* beta;
  const float* log_decay;
  float* state;
  bf16* output;
};

template <class S>
DEVICE ChunkFactors<S>& factors_of(const Args& args, int chunk, int head) {
  return ((ChunkFactors<S>*)args.factors)[(i64)chunk * S::HEADS + head];
}

template <class S>
DEVICE i64 key_offset(int row, int head) {
  const int key_head = S::TILED ? head % S::KEY_HEADS : head / (S::HEADS / S::KEY_HEADS);
  return ((i64)row * S::KEY_HEADS + key_head) * S::KEY_SIZE;
}

}  // namespace delta_chunk
