// Attention for decode, where each row has its own keys and latency is all that matters.
//
// A team is up to TEAM_HEADS query heads of one row and KV head, and COLUMNS columns of their values. Its keys are
// split among up to SPLITS blocks, in a way that depends on its position alone, and the last block to finish merges
// their means. Teams repeat each other's scores so that several blocks share that merge. A warp takes 16 keys at a
// time and meets the other warps only at the end.
#pragma once
#include "attention_tiles.cuh"
#include "last_block.cuh"

namespace attention_row {
using namespace attention_tiles;

// How far ahead of the first keys a lone row prefetches, and the elements that one prefetch is counted on to bring.
constexpr int PREFETCHED_ROUNDS = 4, LINE = 64;

// The tile is read with `load_run`, for which two consecutive rows must lie in different halves of the banks.
template <int ROWS, class S>
using RunTile = Tile<ROWS, S::WIDTH + 24>;

// Of a warp's 16 keys, registers have room for the first 8.
template <class S>
struct Fetched {
  RunTile<8, S> later_keys;
  Tile<16, S::COLUMNS> values;
};

template <class S>
struct WarpShared {
  union {
    Fetched<S> fetched;
    float sums[S::TEAM_HEADS][S::COLUMNS + 4];
  };
  float peak[S::TEAM_HEADS], total[S::TEAM_HEADS];
};

// Where the block's result goes. It waits in shared memory because the keys need the registers.
struct Destination {
  bf16* output;
  int team, split, splits, heads, columns;
};

template <class S>
struct Shared {
  RunTile<S::TEAM_HEADS, S> query;
  WarpShared<S> warps[S::THREADS / WARP];
  Destination destination;
  u32 last;
};

// The warp starts copying its tokens from FIRST on, where lane i names token i. Tokens from `keys` and columns from
// `columns` to COLUMNS become zero.
template <class S, int FIRST, int COLUMNS, class T>
DEVICE void fetch(T& tile, const typename S::Cached* kv_cache, int columns, u32 token, int keys) {
  UNROLL for (int first = FIRST; first < 16; first += 4) {
    const int key = first + lane_index() / 8;
    const auto* start = kv_cache + (u64)shuffle(token, key) * (S::KV_HEADS * S::HEAD_SIZE);
    UNROLL for (int line = 0; line < COLUMNS; line += 64) {
      const int column = line + lane_index() % 8 * 8;
      const bool inside = S::HEAD_SIZE == S::WIDTH || column < columns;
      copy_async(&tile.at[key - FIRST][column], start + (inside ? column : 0), inside && key < keys);
    }
  }
}

// One warp's running softmax. Scores have a head in each row, and sums have one in each column, which wastes no
// registers on a team of 8.
template <class S>
struct Running {
  static constexpr int HALVES = S::TEAM_HEADS / 8;
  float peak[2] = {LOWEST_PEAK, LOWEST_PEAK};
  float lane_total[HALVES] = {};
  float sums[HALVES][S::COLUMNS / 16][4] = {};

  // Keys from `keys` on are hidden.
  DEVICE void absorb(const float (&dots)[2][4], int keys, const Tile<16, S::COLUMNS>& values, bool first) {
    const int lane = lane_index();
    u32 weights[HALVES][2];
    UNROLL for (int half = 0; half < HALVES; half++) {
      float scores[4], top = peak[half];
      UNROLL for (int i = 0; i < 4; i++) {
        const bool seen = i / 2 * 8 + fragment_column() + i % 2 < keys;
        scores[i] = seen ? log2_score<S>(dots[i / 2][2 * half + i % 2]) : negative_infinity();
        top = fmaxf(top, scores[i]);
      }
      top = fmaxf(top, shuffle_xor(top, 1));
      top = fmaxf(top, shuffle_xor(top, 2));
      const float shrink = approx_exp2(peak[half] - top);
      peak[half] = top;
      lane_total[half] *= shrink;
      UNROLL for (int i = 0; i < 4; i++) lane_total[half] += scores[i] = approx_exp2(scores[i] - top);
      UNROLL for (int i = 0; i < 2; i++) weights[half][i] = pack_bf16(scores[2 * i], scores[2 * i + 1]);
      if (first) continue;
      UNROLL for (int i = 0; i < 2; i++) {
        const float own_shrink = shuffle(shrink, 4 * (fragment_column() + i));
        UNROLL for (int m = 0; m < S::COLUMNS / 8; m++) sums[half][m / 2][m % 2 * 2 + i] *= own_shrink;
      }
    }
    UNROLL for (int m = 0; m < S::COLUMNS / 16; m++) {
      u32 a[4];
      load_matrices_transposed(a, &values.at[lane / 16 * 8 + lane % 8][16 * m + lane / 8 % 2 * 8]);
      UNROLL for (int half = 0; half < HALVES; half++) mma(sums[half][m], a, weights[half][0], weights[half][1]);
    }
  }

  DEVICE void publish(WarpShared<S>& own) const {
    UNROLL for (int half = 0; half < HALVES; half++) {
      float total = lane_total[half];
      total += shuffle_xor(total, 1);
      total += shuffle_xor(total, 2);
      if (fragment_column() == 0) {
        own.peak[8 * half + fragment_row()] = peak[half];
        own.total[8 * half + fragment_row()] = total;
      }
      UNROLL for (int i = 0; i < S::COLUMNS / 4; i++) {
        own.sums[8 * half + fragment_column() + i % 2][i / 2 * 8 + fragment_row()] = sums[half][i / 4][i % 4];
      }
    }
  }
};

// A run of a head's mean over all the block's warps. Returns log2 of the total weight.
template <class S, class Words>
DEVICE float block_mean(const Shared<S>& shared, int head, int column, Words& mean) {
  constexpr int SIZE = sizeof(Words) / 2;
  float peak = LOWEST_PEAK, total = 0.0f, sums[SIZE] = {};
  UNROLL for (const WarpShared<S>& warp : shared.warps) peak = fmaxf(peak, warp.peak[head]);
  UNROLL for (const WarpShared<S>& warp : shared.warps) {
    const float weight = approx_exp2(warp.peak[head] - peak);
    total = fmaf(weight, warp.total[head], total);
    UNROLL for (int first = 0; first < SIZE; first += 4) {
      const Floats4 four = *(const Floats4*)&warp.sums[head][column + first];
      UNROLL for (int i = 0; i < 4; i++) sums[first + i] = fmaf(weight, four.f[i], sums[first + i]);
    }
  }
  const float inverse = approx_divide(1.0f, total);
  UNROLL for (int i = 0; i < SIZE / 2; i++) mean.w[i] = pack_bf16(sums[2 * i] * inverse, sums[2 * i + 1] * inverse);
  return peak + log2f(total);
}

// Writes the block's mean as its split's, or as the team's if it is alone. A thread owns the columns of one `Words`.
template <class S, class Words>
DEVICE void finish(const Args& args, Shared<S>& shared) {
  const Destination to = shared.destination;
  constexpr int SIZE = sizeof(Words) / 2, PIECES = S::COLUMNS / SIZE;
  auto* partials = (Partial<S::TEAM_HEADS, S::COLUMNS>*)args.scratch + to.team * S::SPLITS;
  const auto each_piece = [&](auto visit) {
    NO_UNROLL for (int piece = thread_index(); piece < to.heads * PIECES; piece += S::THREADS) {
      const int head = piece / PIECES, column = piece % PIECES * SIZE;
      if (column < to.columns) visit(head, column, *(Words*)(to.output + head * S::HEAD_SIZE + column));
    }
  };
  each_piece([&](int head, int column, Words& result) {
    Words mean;
    const float log2_total = block_mean(shared, head, column, mean);
    (to.splits == 1 ? result : *(Words*)&partials[to.split].mean[head][column]) = mean;
    if (to.splits > 1 && column == 0) partials[to.split].log2_total[head] = log2_total;
  });
  if (to.splits == 1 || !last_block::arrive(args.tickets + to.team, to.splits, shared.last)) return;
  // A batch of splits must fit in registers, and an empty one costs as much arithmetic as a full one.
  constexpr int BATCH = ceil_div(S::SPLITS, ceil_div(S::SPLITS, IS_TASK ? 11 : SIZE == 4 ? 17 : 22));
  each_piece([&](int head, int column, Words& result) {
    result = BATCH > 4 && to.splits <= 8 ? merge<Words, 4>(partials, to.splits, head, column)
                                      : merge<Words, BATCH>(partials, to.splits, head, column);
  });
}

template <class S>
DEVICE void run(const Args& args) {
  constexpr int GROUP = S::HEADS / S::KV_HEADS, HEAD_PARTS = ceil_div(GROUP, S::TEAM_HEADS);
  constexpr int COLUMN_PARTS = S::WIDTH / S::COLUMNS, TEAMS = S::KV_HEADS * HEAD_PARTS * COLUMN_PARTS;
  constexpr int ROUND_KEYS = S::THREADS / 2, RUNS = ceil_div(S::HEAD_SIZE, 32);
  static_assert(sizeof(Shared<S>) <= S::SHARED_BYTES, "");
  Shared<S>& shared = *(Shared<S>*)shared_memory();
  WarpShared<S>& own = shared.warps[warp_index()];

  pdl_launch_dependents();
  const last_block::Share share = last_block::interleave();
  const int row = share.row, team = share.part % TEAMS, split = share.part / TEAMS, lane = lane_index();
  const int kv_head = team / (HEAD_PARTS * COLUMN_PARTS), first_column = team % COLUMN_PARTS * S::COLUMNS;
  const int first_head = team / COLUMN_PARTS % HEAD_PARTS * S::TEAM_HEADS;
  const int heads = lesser(S::TEAM_HEADS, GROUP - first_head), columns = S::HEAD_SIZE - first_column;
  const i64 offset = ((i64)row * S::HEADS + kv_head * GROUP + first_head) * S::HEAD_SIZE;
  const Row place = args.step_rows[row];
  const KeyList<S> list(args, row, place.position);
  const int split_keys = ceil_div(list.length, S::SPLITS * ROUND_KEYS) * ROUND_KEYS;
  const int splits = ceil_div(list.length, split_keys);
  const int begin = split * split_keys, end = lesser(list.length, begin + split_keys);
  if (split >= splits) return;
  if (thread_index() == 0) {
    shared.destination = {args.output + offset + first_column, row * TEAMS + team, split, splits, heads, columns};
  }

  // Keys past the end repeat the last one, since unwritten entries may be NaN.
  const auto look_up = [&](int first) {
    return cache_token<S>(args, place.sequence, list.position(lesser(first + 16 * warp_index() + lane % 16, end - 1)));
  };
  const auto* keys = (const typename S::Cached*)args.keys + kv_head * S::HEAD_SIZE;
  const auto* values = (const typename S::Cached*)args.values + kv_head * S::HEAD_SIZE + first_column;
  const auto prefetch = [&](u32 token) {
    const auto* start = (lane < 16 ? keys + first_column : values) + (u64)token * (S::KV_HEADS * S::HEAD_SIZE);
    UNROLL for (int column = 0; column < S::COLUMNS; column += LINE) {
      if (S::HEAD_SIZE == S::WIDTH || column < columns) prefetch_l2(start + column);
    }
  };
  // Without a selection to read, the first keys travel to L2 while the kernels before this one still run.
  const int prefetched = list.in_blocks > 0 ? begin : begin + (blocks_y() == 1 ? PREFETCHED_ROUNDS : 1) * ROUND_KEYS;
  u32 token = list.in_blocks > 0 ? 0 : look_up(begin);
  NO_UNROLL for (int first = begin; first < prefetched && first + 16 * warp_index() < end; first += ROUND_KEYS) {
    prefetch(look_up(first));
  }
  pdl_wait();
  copy_tile<S::THREADS, S::HEAD_SIZE>(shared.query, args.query + offset, S::HEAD_SIZE, heads);
  if (list.in_blocks > 0) token = look_up(begin);

  Running<S> running;
  if (S::SINKS && split == 0 && warp_index() == 0) {
    const float* sinks = args.sinks + row * S::HEADS + kv_head * GROUP + first_head;
    UNROLL for (int half = 0; half < Running<S>::HALVES; half++) {
      start_with_sink(sinks[lesser(8 * half + fragment_row(), heads - 1)], running.peak[half], running.lane_total[half]);
    }
  }
  NO_UNROLL for (int first = begin; first < end; first += ROUND_KEYS) {
    const int left = end - first - 16 * warp_index(), next = first + ROUND_KEYS;
    const auto* key = keys + (u64)shuffle(token, fragment_row()) * (S::KV_HEADS * S::HEAD_SIZE);
    Words4 runs[RUNS];
    UNROLL for (int k = 0; k < RUNS; k++) runs[k] = load_run<S::HEAD_SIZE>(key, 32 * k, true);
    fetch<S, 8, S::WIDTH>(own.fetched.later_keys, keys, S::HEAD_SIZE, token, left);
    fetch<S, 0, S::COLUMNS>(own.fetched.values, values, columns, token, left);
    commit_copies();
    if (next < end) token = look_up(next);
    wait_copies<0>();
    if (first == begin) sync_block();  // The query has arrived.
    sync_warp();

    float dots[2][4] = {};
    UNROLL for (int k = 0; k < RUNS; k++) {
      const auto run = [&](const auto& tile, int first_row) {
        return *(const Words4*)&tile.at[first_row + fragment_row()][32 * k + lane % 4 * 8];
      };
      const Words4 upper = run(shared.query, 0), lower = S::TEAM_HEADS > 8 ? run(shared.query, 8) : Words4{};
      multiply_runs(dots[0], upper, lower, runs[k]);
      multiply_runs(dots[1], upper, lower, run(own.fetched.later_keys, 0));
    }
    if (next < end && next >= prefetched) prefetch(token);
    running.absorb(dots, left, own.fetched.values, first == begin);
    sync_warp();  // The tiles are free.
  }
  running.publish(own);
  sync_block();

  if constexpr (S::TEAM_HEADS * S::COLUMNS <= 4 * S::THREADS) {
    finish<S, Words2>(args, shared);
  } else {
    finish<S, Words4>(args, shared);
  }
}

}  // namespace attention_row
