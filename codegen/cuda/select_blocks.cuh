// Scores each complete block of tokens against a row's query, and lists the best COUNT in ascending order.
//
// A warp scores 16 blocks against up to 8 rows, with keys that go straight from memory to the tensor cores. Scores go
// to scratch, MAX_BLOCKS to a row. In decode, thread blocks share a row and the last to finish chooses. In prefill,
// each takes 8 rows at a time from scoring to choosing, which bounds the scratch.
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
  const Step* step;
  const u32* pages;
  float* scores;
  u32* tickets;
  const bf16* query;
  const bf16* keys;
  i64* output;
};

constexpr int GROUP_ROWS = 8;

template <class S>
struct Shared {
  static constexpr int RUNS = ceil_div(S::HEAD_SIZE, 32);
  Workspace space;
  // In the order that lanes read it.
  Words4 query[S::HEADS * RUNS][WARP];
};

// Scores blocks below `blocks` for `rows` rows from `row`. This is thread block `part` of the `parts` that share them.
template <class S>
DEVICE void score(const Args& args, Shared<S>& shared, int row, int rows, int sequence, int blocks, int part, int parts,
                  float* scores) {
  constexpr int RUNS = Shared<S>::RUNS, WARPS = S::THREADS / WARP;
  Words4 keys[2][RUNS];
  const auto load_keys = [&](int first) {
    UNROLL for (int half = 0; half < 2; half++) {
      const int position = lesser(first + 8 * half + fragment_row(), blocks - 1) * S::BLOCK_TOKENS;
      const u32 token = paged_token<S::PAGE_TOKENS, S::PAGES_PER_SEQUENCE>(args.pages, sequence, position);
      const bf16* key = args.keys + (u64)(token / S::BLOCK_TOKENS) * S::HEAD_SIZE;
      UNROLL for (int k = 0; k < RUNS; k++) keys[half][k] = load_run<S::HEAD_SIZE>(key, 32 * k, true);
    }
  };
  int first = 16 * (part * WARPS + warp_index());
  load_keys(first);
  for (int i = warp_index(); i < S::HEADS * RUNS; i += WARPS) {
    const bf16* query = args.query + ((i64)(row + fragment_row()) * S::HEADS + i / RUNS) * S::HEAD_SIZE;
    shared.query[i][lane_index()] = load_run<S::HEAD_SIZE>(query, i % RUNS * 32, fragment_row() < rows);
  }
  sync_block();

  while (first < blocks) {
    float sums[4] = {};
    NO_UNROLL for (int head = 0; head < S::HEADS; head++) {
      float dots[4] = {};
      UNROLL for (int k = 0; k < RUNS; k++) {
        const Words4 query = shared.query[head * RUNS + k][lane_index()];
        multiply_runs(dots, keys[0][k], keys[1][k], query);
      }
      UNROLL for (int i = 0; i < 4; i++) sums[i] += S::score(dots[i]);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      const int block = first + fragment_row() + i / 2 * 8, own_row = fragment_column() + i % 2;
      if (block < blocks && own_row < rows) scores[own_row * S::MAX_BLOCKS + block] = sums[i];
    }
    first += 16 * WARPS * parts;
    if (first < blocks) load_keys(first);
  }
}

template <class S>
DEVICE void choose(Workspace& space, const float* scores, int blocks, i64* output) {
  if (blocks <= S::COUNT) {
    for (int i = thread_index(); i < S::COUNT; i += S::THREADS) output[i] = i < blocks ? i : -1;
    return;
  }
  const auto walk = [&](int begin, int end, int stride, auto visit) {
    for (int first = begin; first < end; first += stride) {
      const Floats4 four = *(const Floats4*)(scores + first);
      UNROLL for (int i = 0; i < 4; i++) {
        if (first + i < end) visit(rank_of(four.f[i], first + i));
      }
    }
  };
  const u64 cut = find_cut<S::THREADS>(space, S::COUNT, [&](auto visit) {
    walk(4 * thread_index(), blocks, 4 * S::THREADS, visit);
  });

  // Each thread now owns consecutive blocks, so that the list comes out in order.
  const int share = 4 * ceil_div(blocks, 4 * S::THREADS);
  const int begin = share * thread_index(), end = lesser(blocks, begin + share);
  u32 kept = 0;
  walk(begin, end, 4, [&](u64 rank) { kept += rank >= cut; });
  u32 place = count_before(space, kept);
  if (kept > 0) {
    walk(begin, end, 4, [&](u64 rank) {
      if (rank >= cut) output[place++] = index_of(rank);
    });
  }
}

template <class S>
DEVICE void run(const Args& args) {
  static_assert(sizeof(Shared<S>) <= S::SHARED_BYTES, "");
  Shared<S>& shared = *(Shared<S>*)shared_memory();
  release_next();
  const Row place = step_row(args.step, S::DECODE ? block_y() : 0);
  await_inputs();

  if constexpr (S::DECODE) {
    const int row = block_y(), blocks = (place.position + 1) / S::BLOCK_TOKENS;
    const int parts = blocks > S::COUNT ? lesser(blocks_x(), ceil_div(blocks, S::THREADS / 2)) : 1;
    float* scores = args.scores + (i64)row * S::MAX_BLOCKS;
    if (block_x() >= parts) return;
    if (blocks > S::COUNT) score(args, shared, row, 1, place.sequence, blocks, block_x(), parts, scores);
    if (last_block::arrive(args.tickets + row, parts, shared.space.flag)) {
      choose<S>(shared.space, scores, blocks, args.output + row * S::COUNT);
    }
  } else {
    float* scores = args.scores + (i64)block_x() * GROUP_ROWS * S::MAX_BLOCKS;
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
