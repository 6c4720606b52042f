// Copies the keys and values of a prefill's last KEPT_ROWS rows into the rings of their sequences.
#pragma once
#include "attention_tiles.cuh"

namespace attention_keep {
using namespace attention_tiles;

DEVICE void store_eight(bf16* to, const Words4& eight) { *(Words4*)to = eight; }

DEVICE void store_eight(fp8* to, const Words4& eight) {
  UNROLL for (int i = 0; i < 4; i++) store(to + 2 * i, low_bf16(eight.w[i])), store(to + 2 * i + 1, high_bf16(eight.w[i]));
}

template <class S, int ELEMENTS>
DEVICE void keep(const void* ring, u32 token, const bf16* rows, int row) {
  auto* to = (typename S::Cached*)ring + (u64)token * ELEMENTS;
  for (int first = 8 * thread_index(); first < ELEMENTS; first += 8 * S::THREADS) {
    store_eight(to + first, load_eight(rows + (i64)row * ELEMENTS + first));
  }
}

template <class S>
DEVICE void run(const Args& args) {
  pdl_launch_dependents();
  pdl_wait();
  for (int back = block_y(); back < lesser((int)args.rows, S::KEPT_ROWS); back += blocks_y()) {
    const int row = (int)args.rows - 1 - back;
    const u32 token = cache_token<S>(args, args.step_rows[row].sequence, args.step_rows[row].position);
    keep<S, S::KV_HEADS * S::HEAD_SIZE>(args.keys, token, args.step_keys, row);
    if (!S::LATENT) keep<S, S::KV_HEADS * S::VALUE_SIZE>(args.values, token, args.step_values, row);
  }
}

}  // namespace attention_keep
