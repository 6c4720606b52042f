// Scores each complete block of tokens against a row's query, and lists the best COUNT in ascending order.
//
// A warp scores 16 blocks at a time, with keys that go straight from memory to the tensor cores. The 8 columns of an mma
// are PACKED_HEADS heads of each row of a group. Scores go to scratch as ordered keys, MAX_BLOCKS to a row. In decode,
// thread blocks share a row and the last to finish chooses. In prefill, each takes a group of rows at a time from
// scoring to choosing, which bounds the scratch.
#pragma once
#include "last_block.cuh"
#include "ranking.cuh"
#include "step.cuh"
#include "warp_tiles.cuh"

namespace select_blocks {
using namespace ranking;
using namespace warp_tiles;

struct Args {
  i64 rows;
  // The launch's first row. Buffers start at that row too.
  const Row* step_rows;
  const u32* pages;
  u32* scores;
  u32* tickets;
  const bf16* query;
  const bf16* keys;
  i64* output;
  const float* head_weights;
};

template <class S>
struct Shared {
  static constexpr int RUNS = ceil_div(S::HEAD_SIZE, 32), PACKS = S::HEADS / S::PACKED_HEADS;
  Workspace space;
  // The query, stored in the order in which lanes read it. The weights of its heads follow, if it has any.
  Words4 query[PACKS * RUNS][WARP];

  DEVICE float* head_weights() { return (float*)(this + 1); }
};

// Scores blocks below `blocks` for `rows` rows from `row`. This is thread block `part` of the `parts` that share them.
template <class S>
DEVICE void score(const Args& args, Shared<S>& shared, int row, int rows, int sequence, int blocks, int part, int parts,
                  u32* scores) {
  constexpr int RUNS = Shared<S>::RUNS, PACKS = Shared<S>::PACKS, PACKED = S::PACKED_HEADS, WARPS = S::THREADS / WARP;
  const int stride = 16 * WARPS * parts;
  u32 next[2];
  Words4 keys[2][RUNS] = {};
  const auto look_up = [&](int first) {
    UNROLL for (int half = 0; half < 2; half++) {
      const int position = lesser(first + 8 * half + fragment_row(), blocks - 1) * S::BLOCK_TOKENS;
      next[half] = paged_token<S::PAGE_TOKENS, S::PAGES_PER_SEQUENCE>(args.pages, sequence, position);
    }
  };
  const auto next_key = [&](int half) { return args.keys + (u64)(next[half] / S::BLOCK_TOKENS) * S::HEAD_SIZE; };
  const auto load_keys = [&](int first) {
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int k = 0; k < RUNS; k++) keys[half][k] = load_run<S::HEAD_SIZE>(next_key(half), 32 * k, true);
    }
    look_up(first + stride);
  };
  int first = 16 * (warp_index() * parts + part);
  look_up(first);
  if constexpr (S::DECODE) {
    // The first keys travel to L2 while the kernels before this one still run.
    for (int column = 16 * fragment_column(); column < S::HEAD_SIZE && first < blocks; column += 128) {
      UNROLL for (int half = 0; half < 2; half++) prefetch_l2(next_key(half) + column);
    }
    pdl_wait();
  }
  if (first < blocks) load_keys(first);
  const auto head_of = [&](int pack, int column) {
    return (i64)(row + column / PACKED) * S::HEADS + pack * PACKED + column % PACKED;
  };
  for (int i = warp_index(); i < PACKS * RUNS; i += WARPS) {
    const bf16* query = args.query + head_of(i / RUNS, fragment_row()) * S::HEAD_SIZE;
    shared.query[i][lane_index()] = load_run<S::HEAD_SIZE>(query, i % RUNS * 32, fragment_row() / PACKED < rows);
  }
  for (int i = thread_index(); S::WEIGHTED && i < PACKS * 8; i += S::THREADS) {
    shared.head_weights()[i] = i % 8 / PACKED < rows ? args.head_weights[head_of(i / 8, i % 8)] : 0.0f;
  }
  sync_block();

  while (first < blocks) {
    float sums[4] = {};
    NO_UNROLL for (int pack = 0; pack < PACKS; pack++) {
      float dots[4] = {};
      UNROLL for (int k = 0; k < RUNS; k++) {
        const Words4 query = shared.query[pack * RUNS + k][lane_index()];
        multiply_runs(dots, keys[0][k], keys[1][k], query);
      }
      UNROLL for (int i = 0; i < 4; i++) {
        sums[i] += S::score(dots[i]) * (S::WEIGHTED ? shared.head_weights()[8 * pack + fragment_column() + i % 2] : 1.0f);
      }
    }
    UNROLL for (int i = 0; i < 4 && PACKED > 1; i += 2) {
      sums[i] += sums[i + 1];
      UNROLL for (int mask = 1; mask < PACKED / 2; mask *= 2) sums[i] += shuffle_xor(sums[i], mask);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      const int block = first + fragment_row() + i / 2 * 8, column = fragment_column() + i % 2;
      if (block < blocks && column % PACKED == 0 && column / PACKED < rows) {
        scores[column / PACKED * S::MAX_BLOCKS + block] = ordered_key(sums[i]);
      }
    }
    first += stride;
    if (first < blocks) load_keys(first);
  }
}

template <class S>
DEVICE void choose(Workspace& space, const u32* scores, int blocks, i64* output) {
  if (blocks <= S::COUNT) {
    for (int i = thread_index(); i < S::COUNT; i += S::THREADS) output[i] = i < blocks ? i : -1;
    return;
  }
  // A warp owns consecutive blocks, so that the list comes out in order. Padding has the lowest key and loses ties.
  constexpr int WARPS = S::THREADS / WARP, STEP = 4 * WARP, BATCH = S::DECODE || S::WEIGHTED ? 2 : 4;
  const int lane = lane_index(), share = 4 * ceil_div(blocks, 4 * WARPS);
  const int begin = share * warp_index(), end = lesser(blocks, begin + share);
  const auto walk = [&](auto visit) {
    NO_UNROLL for (int first = begin; first < end; first += BATCH * STEP) {
      Words4 keys[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        const int block = first + i * STEP + 4 * lane;
        keys[i] = block < end ? *(const Words4*)(scores + block) : Words4{};
      }
      UNROLL for (int i = 0; i < BATCH; i++) {
        const int block = first + i * STEP + 4 * lane;
        if (first + i * STEP >= end) break;
        UNROLL for (int j = 1; j < 4; j++) keys[i].w[j] = block + j < end ? keys[i].w[j] : 0;
        visit(keys[i], block);
      }
    }
  };
  const u32 cut = find_cut<S::THREADS, u32>(space, S::COUNT, [&](auto visit) {
    walk([&](const Words4& keys, int block) {
      if (block >= end) return;
      UNROLL for (int j = 0; j < 4; j++) visit(keys.w[j]);
    });
  });
  // Every key above the cut is kept, and the first `ties` that equal it.
  const u32 ties = space.whole ? S::COUNT : space.wanted;
  const auto tally = [&](const Words4& keys, int block) {
    u32 above_and_equal = 0;
    UNROLL for (int j = 0; j < 4; j++) above_and_equal += keys.w[j] > cut ? 1 << 16 : keys.w[j] == cut;
    return block < end ? above_and_equal : 0;
  };
  u32 above = 0, equal = 0;
  walk([&](const Words4& keys, int block) {
    const u32 own = tally(keys, block);
    above += own >> 16, equal += own & 0xFFFF;
  });
  const u64 totals = (u64)warp_sum(above) << 32 | warp_sum(equal);
  if (lane == 0) space.per_warp[warp_index()] = totals;
  sync_block();
  const u64 earlier = lane < warp_index() ? space.per_warp[lane] : 0;
  above = warp_sum((u32)(earlier >> 32)), equal = warp_sum((u32)earlier);
  walk([&](const Words4& keys, int block) {
    const u32 own = tally(keys, block), through = count_through(own), all = shuffle(through, WARP - 1);
    u32 tied = equal + ((through - own) & 0xFFFF);
    u32 place = above + ((through - own) >> 16) + lesser(tied, ties);
    UNROLL for (int j = 0; j < 4; j++) {
      const bool kept = block + j < end && (keys.w[j] > cut || (keys.w[j] == cut && tied < ties));
      if (kept) output[place] = block + j;
      place += kept, tied += keys.w[j] == cut;
    }
    above += all >> 16, equal += all & 0xFFFF;
  });
}

template <class S>
DEVICE void run(const Args& args) {
  static_assert(sizeof(Shared<S>) + S::WEIGHTED * Shared<S>::PACKS * 8 * sizeof(float) <= S::SHARED_BYTES, "");
  Shared<S>& shared = *(Shared<S>*)shared_memory();
  pdl_launch_dependents();

  if constexpr (S::DECODE) {
    const auto [row, part] = last_block::interleave();
    const Row place = args.step_rows[row];
    const int blocks = (place.position + 1) / S::BLOCK_TOKENS;
    const int parts = blocks > S::COUNT ? lesser(blocks_x(), ceil_div(blocks, S::PART_BLOCKS)) : 1;
    u32* scores = args.scores + (i64)row * S::MAX_BLOCKS;
    if (part >= parts) return;
    if (blocks > S::COUNT) {
      score(args, shared, row, 1, place.sequence, blocks, part, parts, scores);
      if (!last_block::arrive(args.tickets + row, parts, shared.space.flag)) return;
    } else {
      pdl_wait();
    }
    choose<S>(shared.space, scores, blocks, args.output + row * S::COUNT);
  } else {
    constexpr int GROUP_ROWS = 8 / S::PACKED_HEADS;
    const Row place = args.step_rows[0];
    pdl_wait();
    u32* scores = args.scores + (i64)block_x() * GROUP_ROWS * S::MAX_BLOCKS;
    const auto blocks_of = [&](int row) { return (place.position + row + 1) / S::BLOCK_TOKENS; };
    for (int row = block_x() * GROUP_ROWS; row < args.rows; row += blocks_x() * GROUP_ROWS) {
      const int rows = lesser(GROUP_ROWS, (int)args.rows - row), blocks = blocks_of(row + rows - 1);
      // The barrier inside also keeps the last group's scores until every thread has read them.
      if (blocks > S::COUNT) score(args, shared, row, rows, place.sequence, blocks, 0, 1, scores);
      sync_block();
      NO_UNROLL for (int i = 0; i < rows; i++) {
        i64* output = args.output + (i64)(row + i) * S::COUNT;
        choose<S>(shared.space, scores + i * S::MAX_BLOCKS, blocks_of(row + i), output);
      }
    }
  }
}

}  // namespace select_blocks
