// Attention for a span of rows that share their keys.
//
// The queries of one KV head are numbered by row and then by head, so that heads share tiles too. A block owns 128 of
// them and a warp 16, which stay in registers with their sums: at a head size of 256 that leaves room for the scores
// of 32 keys. With selected blocks it reads every key and masks, and so takes only positions below 32 * MASK_WORDS.
#pragma once
#include "attention_tiles.cuh"

namespace attention_span {
using namespace attention_tiles;

// Sets bits `first..end`. Runs never overlap, so adding is enough.
DEVICE void set_bits(u32* words, int first, int end) {
  while (first < end) {
    const int count = lesser(end - first, 32 - first % 32);
    atomic_add(words + first / 32, ~0u >> (32 - count) << first % 32);
    first += count;
  }
}

// One bit for each position that each of `rows` rows sees.
template <class S>
DEVICE void build_masks(u32* masks, const i64* selected, int first_position, int rows) {
  for (int i = thread_index(); i < rows * S::MASK_WORDS; i += S::THREADS) masks[i] = 0;
  sync_block();
  for (int i = thread_index(); i < rows * S::SELECTED; i += S::THREADS) {
    const int first = (int)selected[i] * S::BLOCK_TOKENS;
    if (first >= 0) set_bits(masks + i / S::SELECTED * S::MASK_WORDS, first, first + S::BLOCK_TOKENS);
  }
  for (int row = thread_index(); row < rows; row += S::THREADS) {
    const int end = first_position + row + 1;
    set_bits(masks + row * S::MASK_WORDS, end - end % S::BLOCK_TOKENS, end);
  }
}

template <class S>
DEVICE void run(const Args& args) {
  constexpr int GROUP = S::HEADS / S::KV_HEADS, QUERIES = S::THREADS / 2, KEYS = S::TILE_KEYS;
  constexpr bool MASKED = S::SELECTED > 0;
  static_assert(2 * sizeof(CacheTile<S>) + 4 * ((QUERIES - 1) / GROUP + 2) * S::MASK_WORDS <= S::SHARED_BYTES, "");
  CacheTile<S>* tiles = (CacheTile<S>*)shared_memory();
  u32* masks = (u32*)(tiles + 2);

  release_next();
  const Row span = step_row(args.step, 0);
  const int kv_head = block_x();
  const int rows = MASKED ? lesser((int)args.rows, 32 * S::MASK_WORDS - span.position) : (int)args.rows;
  // The last rows have the most keys, so they go first.
  const int first_query = (blocks_y() - 1 - block_y()) * QUERIES;
  const int first_row = first_query / GROUP, end_row = lesser(rows, ceil_div(first_query + QUERIES, GROUP));
  const int keys = span.position + end_row;
  await_inputs();
  if (first_row >= rows) return;

  const auto fetch = [&](int first_key) {
    tiles[first_key / KEYS % 2].fetch(args, kv_head, [&](int i) {
      return first_key + i < keys ? cache_token<S>(args, span.sequence, first_key + i) : NO_TOKEN;
    });
    commit_copies();
  };
  fetch(0);
  if constexpr (MASKED) {
    build_masks<S>(masks, args.selected + (i64)first_row * S::SELECTED, span.position + first_row, end_row - first_row);
  }

  // Queries past the end repeat the last row, and are not written.
  const auto query_of = [&](int half) { return first_query + 16 * warp_index() + 8 * half + fragment_row(); };
  const auto row_of = [&](int half) { return lesser(query_of(half) / GROUP, end_row - 1); };
  const auto offset_of = [&](int half) {
    return ((i64)row_of(half) * S::HEADS + kv_head * GROUP + query_of(half) % GROUP) * S::HEAD_SIZE;
  };
  u32 query[S::WIDTH / 16][4];
  UNROLL for (int half = 0; half < 2; half++) {
    const bf16* source = args.query + offset_of(half) + fragment_column();
    UNROLL for (int n = 0; n < S::WIDTH / 8; n++) {
      query[n / 2][n % 2 * 2 + half] = 8 * n < S::HEAD_SIZE ? *(const u32*)(source + 8 * n) : 0;
    }
  }

  Softmax<S::WIDTH> softmax;
  NO_UNROLL for (int first_key = 0; first_key < keys; first_key += KEYS) {
    // After the barrier this tile has arrived, and no warp still reads the other.
    wait_copies<0>();
    sync_block();
    if (first_key + KEYS < keys) fetch(first_key + KEYS);
    const CacheTile<S>& tile = tiles[first_key / KEYS % 2];

    float scores[KEYS / 8][4] = {};
    UNROLL for (int k = 0; k < S::WIDTH / 16; k++) {
      UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
        multiply_transposed(scores[n], scores[n + 1], query[k], tile.keys, 8 * n, 16 * k);
      }
    }
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int word = 0; word < KEYS / 32; word++) {
        const int later = first_key + 32 * word + 31 - (span.position + row_of(half));
        u32 seen = later < 32 ? ~0u >> greater(later, 0) : 0;
        if constexpr (MASKED) seen = masks[(row_of(half) - first_row) * S::MASK_WORDS + first_key / 32 + word];
        seen >>= fragment_column();
        UNROLL for (int i = 0; i < 8; i++) {
          float& score = scores[4 * word + i / 2][2 * half + i % 2];
          score = seen >> (i / 2 * 8 + i % 2) & 1 ? score * S::LOG2_SCALE : negative_infinity();
        }
      }
    }
    softmax.absorb(scores, tile.values, 0);
  }
  UNROLL for (int half = 0; half < 2; half++) {
    softmax.finish(half, args.output + offset_of(half), S::HEAD_SIZE, query_of(half) < rows * GROUP);
  }
}

}  // namespace attention_span
