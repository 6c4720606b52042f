// Attention for a span of rows that share their keys.
//
// The queries of one KV head are numbered by row and then by head, so that heads share tiles too. A block owns 128 of
// them and a warp 16, which stay in registers with their sums: at a head size of 256 that leaves room for the scores
// of 32 keys. With selected blocks it reads every key and masks, and so takes only positions below 32 * MASK_WORDS.
// When those teams of queries are fewer than WORKERS, several blocks split a team's keys and the last one merges.
// With WGMMA, which only sm_90 can set, each half of the block multiplies together.
#pragma once
#include "attention_tiles.cuh"
#include "group_tiles.cuh"
#include "last_block.cuh"

namespace attention_span {
using namespace attention_tiles;

constexpr int MIN_SPLIT_KEYS = 128;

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
  constexpr int BATCH = 8;
  NO_UNROLL for (int entry = thread_index(); entry < rows * S::SELECTED; entry += BATCH * S::THREADS) {
    int blocks[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) {
      blocks[i] = entry + i * S::THREADS < rows * S::SELECTED ? (int)selected[entry + i * S::THREADS] : -1;
    }
    UNROLL for (int i = 0; i < BATCH; i++) {
      u32* words = masks + (entry + i * S::THREADS) / S::SELECTED * S::MASK_WORDS;
      if (blocks[i] >= 0) set_bits(words, blocks[i] * S::BLOCK_TOKENS, (blocks[i] + 1) * S::BLOCK_TOKENS);
    }
  }
  for (int row = thread_index(); row < rows; row += S::THREADS) {
    const int end = first_position + row + 1;
    set_bits(masks + row * S::MASK_WORDS, end - end % S::BLOCK_TOKENS, end);
  }
}

// Where the block's result goes. It waits in shared memory because the loop needs every register.
struct Destination {
  int team, split, splits, queries;
};

template <class S, bool WGMMA = S::WGMMA> struct KeyTile : Tile<S::TILE_KEYS, S::WIDTH> {};
template <class S> struct KeyTile<S, true> : group_tiles::Panels<S::TILE_KEYS, S::WIDTH> {};

template <class S>
struct Shared {
  static constexpr int QUERIES = S::THREADS / 2;
  KeyTile<S> keys[2], values[3];
  Destination destination;
  u32 last, masks[((QUERIES - 1) / (S::HEADS / S::KV_HEADS) + 2) * S::MASK_WORDS + 1];
};

// Where the query of that number lies among the queries, and its result among the outputs.
template <class S>
DEVICE i64 offset_of(int query) {
  constexpr int GROUP = S::HEADS / S::KV_HEADS;
  return ((i64)(query / GROUP) * S::HEADS + block_x() * GROUP + query % GROUP) * S::HEAD_SIZE;
}

// Which of the team's queries a half of this lane holds.
DEVICE int own_query(int half) { return 16 * warp_index() + 8 * half + fragment_row(); }

// Writes the block's means as its split's, or as the team's if it is alone.
template <class S>
DEVICE void finish(const Args& args, Shared<S>& shared, const Softmax<S::WIDTH>& softmax) {
  constexpr int QUERIES = Shared<S>::QUERIES, PIECES = S::HEAD_SIZE / 8;
  const Destination to = shared.destination;
  const int ticket = to.team * S::KV_HEADS + block_x();
  auto* partials = (Partial<QUERIES, S::HEAD_SIZE>*)args.scratch + (to.splits > 1 ? ticket * to.splits : 0);
  const auto output = [&](int query) { return args.output + offset_of<S>(to.team * QUERIES + query); };
  UNROLL for (int half = 0; half < 2; half++) {
    const int query = own_query(half);
    bf16* mean = to.splits > 1 ? partials[to.split].mean[query] : output(query);
    const float log2_total = softmax.finish(half, mean, S::HEAD_SIZE, query < to.queries);
    if (to.splits > 1 && fragment_column() == 0) partials[to.split].log2_total[query] = log2_total;
  }
  if (to.splits == 1 || !last_block::arrive(args.tickets + ticket, to.splits, shared.last)) return;
  NO_UNROLL for (int piece = thread_index(); piece < to.queries * PIECES; piece += S::THREADS) {
    const int query = piece / PIECES, column = piece % PIECES * 8;
    *(Words4*)(output(query) + column) = merge<Words4, 8>(partials, to.splits, query, column);
  }
}

template <class S>
DEVICE void run(const Args& args) {
  constexpr int GROUP = S::HEADS / S::KV_HEADS, QUERIES = Shared<S>::QUERIES, KEYS = S::TILE_KEYS;
  constexpr bool MASKED = S::SELECTED > 0;
  static_assert(sizeof(Shared<S>) <= S::SHARED_BYTES, "");
  Shared<S>& shared = *(Shared<S>*)shared_memory();

  pdl_launch_dependents();
  const Row span = args.step_rows[0];
  const int kv_head = block_x();
  const int rows = MASKED ? lesser((int)args.rows, 32 * S::MASK_WORDS - span.position) : (int)args.rows;
  const int teams = greater(1, ceil_div(rows * GROUP, QUERIES));
  const int earlier_keys = span.position - window_start<S>(span.position);
  const int splits = greater(1, lesser(S::WORKERS / teams, earlier_keys / MIN_SPLIT_KEYS));
  // The last rows have the most keys, so they go first.
  const int team = teams - 1 - block_y() / splits, split = block_y() % splits;
  const int first_query = team * QUERIES;
  const int first_row = first_query / GROUP, end_row = lesser(rows, ceil_div(first_query + QUERIES, GROUP));
  // Tiles count from the first key that the team sees.
  const int first_key = window_start<S>(span.position + first_row);
  const int keys = span.position + end_row - first_key, all_tiles = ceil_div(keys, KEYS);
  const int begin = (i64)all_tiles * split / splits, end = (i64)all_tiles * (split + 1) / splits;
  if (team < 0) return;
  pdl_wait();
  if (rows <= 0) return;
  const int queries = lesser(QUERIES, rows * GROUP - first_query);
  if (thread_index() == 0) shared.destination = {team, split, splits, queries};

  // Pages are looked up a tile ahead. Keys past the end repeat the last one, since unwritten entries may be NaN.
  constexpr int PASS_KEYS = S::THREADS / 8;
  u32 pages[KEYS / PASS_KEYS];
  const auto position_of = [&](int tile, int key) -> u32 { return first_key + lesser(tile * KEYS + key, keys - 1); };
  const auto look_up = [&](int tile) {
    UNROLL for (int pass = 0; pass < KEYS / PASS_KEYS && S::WINDOW == 0; pass++) {
      const u32 position = position_of(tile, pass * PASS_KEYS + thread_index() / 8);
      pages[pass] = args.pages[span.sequence * S::PAGES_PER_SEQUENCE + position / S::PAGE_TOKENS];
    }
  };
  const auto fetch = [&](u32 tile) {
    fetch_tiles<S>(args, shared.keys[tile % 2], shared.values[tile % 3], kv_head, [&](int pass, int key) -> u32 {
      if constexpr (S::WINDOW > 0) return window_token<S>(span.sequence, position_of(tile, key), span.position);
      return pages[pass] * S::PAGE_TOKENS + position_of(tile, key) % S::PAGE_TOKENS;
    });
    commit_copies();
    look_up(tile + 1);
  };
  look_up(begin);
  fetch(begin);
  if constexpr (MASKED) {
    const i64* selected = args.selected + (i64)first_row * S::SELECTED;
    build_masks<S>(shared.masks, selected, span.position + first_row, end_row - first_row);
  }

  // Queries past the end repeat the last one, and are not written.
  const auto query_of = [&](int half) { return first_query + lesser(own_query(half), queries - 1); };
  u32 query[S::WIDTH / 16][4];
  UNROLL for (int half = 0; half < 2; half++) {
    const bf16* source = args.query + offset_of<S>(query_of(half)) + fragment_column();
    UNROLL for (int n = 0; n < S::WIDTH / 8; n++) {
      query[n / 2][n % 2 * 2 + half] = 8 * n < S::HEAD_SIZE ? *(const u32*)(source + 8 * n) : 0;
    }
  }

  Softmax<S::WIDTH> softmax;
  if (S::SINKS && split == 0) {
    UNROLL for (int half = 0; half < 2; half++) {
      start_with_sink(args.sinks[offset_of<S>(query_of(half)) / S::HEAD_SIZE], softmax.peak[half], softmax.lane_total[half]);
    }
  }
  float scores[KEYS / 8][4];
  const auto score = [&](u32 tile) {
    UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i / 4][i % 4] = 0.0f;
    if constexpr (S::WGMMA) {
      group_tiles::multiply_transposed(scores, query, shared.keys[tile % 2]);
    } else {
      UNROLL for (int k = 0; k < S::WIDTH / 16; k++) {
        UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
          multiply_transposed(scores[n], scores[n + 1], query[k], shared.keys[tile % 2], 8 * n, 16 * k);
        }
      }
    }
  };
  const auto absorb = [&](u32 tile) {
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int word = 0; word < KEYS / 32; word++) {
        const int row = query_of(half) / GROUP, later = first_key + tile * KEYS + 32 * word + 31 - (span.position + row);
        u32 seen = later < 32 ? ~0u >> greater(later, 0) : 0;
        if constexpr (S::WINDOW > 0) {
          const int too_old = 32 - S::WINDOW - later;
          seen &= too_old < 32 ? ~0u << greater(too_old, 0) : 0;
        }
        if constexpr (MASKED) seen = shared.masks[(row - first_row) * S::MASK_WORDS + tile * (KEYS / 32) + word];
        seen >>= fragment_column();
        UNROLL for (int i = 0; i < 8; i++) {
          float& score = scores[4 * word + i / 2][2 * half + i % 2];
          score = seen >> (i / 2 * 8 + i % 2) & 1 ? log2_score<S>(score) : negative_infinity();
        }
      }
    }
    if constexpr (S::WGMMA) {
      softmax.weigh(scores, 1.0f);
      group_tiles::multiply(softmax.sums, scores, shared.values[tile % 3]);
    } else {
      softmax.absorb(scores, shared.values[tile % 3], 0);
    }
  };
  // After the barrier this tile has arrived, and no warp still reads the ones that the next replaces.
  const auto turn = [&](int tile) {
    wait_copies<0>();
    if constexpr (S::WGMMA) fence_for_group_mma();
    sync_block();
    if (tile + 1 < end) fetch(tile + 1);
  };
  // Two warps share a tensor core. One runs half a tile behind, so that it multiplies during the other's softmax.
  const bool behind = S::WGMMA ? ballot(thread_index() >= S::THREADS / 2) != 0 : thread_index() >= S::THREADS / 2;
  if (behind) turn(begin);
  NO_UNROLL for (int tile = begin; tile < end; tile++) {
    if (!behind) turn(tile);
    score(tile);
    if (behind && tile + 1 < end) turn(tile + 1);
    absorb(tile);
  }
  finish(args, shared, softmax);
}

}  // namespace attention_span
