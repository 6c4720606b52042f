// Attention for prefill over selected blocks from FIRST_POSITION on, where each row gathers its own keys.
//
// A block owns up to 16 query heads of one row and KV head, which are the rows of its mma instructions.
// Each of a block's four warps scores a quarter of a tile's keys, then sums a quarter of the columns of its values.
#pragma once
#include "attention_tiles.cuh"

namespace attention_gather {
using namespace attention_tiles;

template <class S>
struct CacheTile {
  Tile<S::TILE_KEYS, S::WIDTH> keys, values;
};

template <class S>
struct Shared {
  CacheTile<S> tiles[2];
  Tile<16, S::WIDTH> query;
  float scores[16][S::TILE_KEYS + 8];
  // The places of the listed keys in the KV cache. Looking many up at once keeps two dependent loads out of the loop over tiles.
  u32 tokens[S::LISTED_KEYS];
};

// This warp's quarter of a tile's scores. Keys from `keys` on are hidden.
template <class S>
DEVICE void score_tile(Shared<S>& shared, const CacheTile<S>& tile, const u32 (&query)[S::WIDTH / 16][4], int keys) {
  UNROLL for (int first = 0; first < S::TILE_KEYS; first += 32) {
    const int first_key = first + 8 * warp_index();
    float even[4] = {}, odd[4] = {};
    UNROLL for (int k = 0; k < S::WIDTH / 16; k += 2) {
      u32 b[4];
      load_matrices(b, &tile.keys.at[first_key + lane_index() % 8][16 * k + lane_index() / 8 * 8]);
      mma(even, query[k], b[0], b[1]);
      mma(odd, query[k + 1], b[2], b[3]);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      const int key = first_key + fragment_column() + i % 2;
      const float score = log2_score<S>(even[i] + odd[i]);
      shared.scores[fragment_row() + i / 2 * 8][key] = key < keys ? score : negative_infinity();
    }
  }
}

// Takes in the first `keys` of the listed tokens, with two tiles in flight.
template <class S>
DEVICE void attend(const Args& args, Shared<S>& shared, int kv_head, int keys, Softmax<S::WIDTH / 4>& softmax) {
  constexpr int KEYS = S::TILE_KEYS;
  const auto fetch = [&](int first_key) {
    if (first_key < keys) {
      CacheTile<S>& tile = shared.tiles[first_key / KEYS % 2];
      // Keys past the end repeat listed ones, since unwritten entries may be NaN.
      fetch_tiles<S>(args, tile.keys, tile.values, kv_head, [&](int, int i) {
        return shared.tokens[first_key + i < keys ? first_key + i : lesser(i, keys - 1)];
      });
    }
    commit_copies();
  };
  fetch(0);
  fetch(KEYS);
  wait_copies<1>();
  sync_block();
  u32 query[S::WIDTH / 16][4];
  UNROLL for (int k = 0; k < S::WIDTH / 16; k++) load_operand(query[k], shared.query, 0, 16 * k);

  NO_UNROLL for (int first_key = 0; first_key < keys; first_key += KEYS) {
    const CacheTile<S>& tile = shared.tiles[first_key / KEYS % 2];
    score_tile(shared, tile, query, keys - first_key);
    sync_block();  // All the scores are written.
    float scores[KEYS / 8][4];
    UNROLL for (int i = 0; i < KEYS / 4; i++) {
      const Words2 pair = *(const Words2*)&shared.scores[fragment_row() + i % 2 * 8][i / 2 * 8 + fragment_column()];
      UNROLL for (int j = 0; j < 2; j++) scores[i / 2][i % 2 * 2 + j] = bits_float(pair.w[j]);
    }
    softmax.absorb(scores, tile.values, warp_index() * (S::WIDTH / 4));
    sync_block();  // The tile and the scores are free.
    if (first_key + KEYS >= keys) break;
    fetch(first_key + 2 * KEYS);
    wait_copies<1>();
    sync_block();  // The next tile has arrived.
  }
}

template <class S>
DEVICE void run(const Args& args) {
  constexpr int GROUP = S::HEADS / S::KV_HEADS, TEAMS_PER_GROUP = ceil_div(GROUP, 16);
  static_assert(sizeof(Shared<S>) <= S::SHARED_BYTES && S::THREADS == 4 * WARP, "");
  Shared<S>& shared = *(Shared<S>*)shared_memory();

  pdl_launch_dependents();
  const int row = block_y(), team = block_x();
  const int kv_head = team / TEAMS_PER_GROUP, first_head = team % TEAMS_PER_GROUP * 16;
  const int heads = lesser(16, GROUP - first_head);
  const i64 offset = ((i64)row * S::HEADS + kv_head * GROUP + first_head) * S::HEAD_SIZE;
  const Row place = args.step_rows[row];
  const KeyList<S> list(args, row, place.position);
  if (place.position < S::FIRST_POSITION && row > 0) return;
  pdl_wait();
  if (place.position < S::FIRST_POSITION) return;

  const auto look_up = [&](int first_key) {
    constexpr int BATCH = 4;
    const int count = lesser(list.length - first_key, S::LISTED_KEYS);
    for (int first = thread_index(); first < count; first += BATCH * S::THREADS) {
      int positions[BATCH];
      u32 tokens[BATCH];
      const auto key = [&](int i) { return lesser(first + i * S::THREADS, count - 1); };
      UNROLL for (int i = 0; i < BATCH; i++) positions[i] = list.position(first_key + key(i));
      UNROLL for (int i = 0; i < BATCH; i++) tokens[i] = cache_token<S>(args, place.sequence, positions[i]);
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (first + i * S::THREADS < count) shared.tokens[key(i)] = tokens[i];
      }
    }
    sync_block();
  };
  copy_tile<S::THREADS, S::HEAD_SIZE>(shared.query, args.query + offset, S::HEAD_SIZE, heads);

  Softmax<S::WIDTH / 4> softmax;
  if constexpr (S::SINKS) {
    const float* sinks = args.sinks + offset / S::HEAD_SIZE;
    UNROLL for (int half = 0; half < 2; half++) {
      start_with_sink(sinks[lesser(8 * half + fragment_row(), heads - 1)], softmax.peak[half], softmax.lane_total[half]);
    }
  }
  NO_UNROLL for (int first_key = 0; first_key < list.length; first_key += S::LISTED_KEYS) {
    look_up(first_key);
    attend(args, shared, kv_head, lesser(list.length - first_key, S::LISTED_KEYS), softmax);
  }

  const int column = warp_index() * (S::WIDTH / 4);
  UNROLL for (int half = 0; half < 2; half++) {
    const int head = fragment_row() + 8 * half;
    softmax.finish(half, args.output + offset + head * S::HEAD_SIZE + column, S::HEAD_SIZE - column, head < heads);
  }
}

}  // namespace attention_gather
