// Attention for rows that each have their own keys: decode, and prefill over selected blocks from FIRST_POSITION on.
//
// A team is up to 16 query heads of one row and KV head, which are the rows of the products. Its keys are split among
// up to SPLITS blocks, in a way that depends on its position alone, and the last block to finish merges their means.
// Each of a block's four warps scores a quarter of a tile's keys, then sums a quarter of the columns of its values.
#pragma once
#include "attention_tiles.cuh"
#include "last_block.cuh"

namespace attention_row {
using namespace attention_tiles;

template <class S>
struct Shared {
  CacheTile<S> tiles[2];
  Tile<16, S::WIDTH> query;
  float scores[16][S::TILE_KEYS + 8];
  // Where keys are in the cache. Looking many up at once keeps two dependent loads out of the loop over tiles.
  u32 tokens[S::LISTED_KEYS];
  u32 last;
};

// One split's result. The means are bf16 because reading all of them through one multiprocessor bounds the merge.
template <class S>
struct alignas(16) Partial {
  bf16 mean[16][S::WIDTH];
  float log2_total[16];
};

// The keys that a row sees: those of its selected blocks, then a run that ends at the row itself.
template <class S>
struct KeyList {
  const i64* selected;
  int in_blocks = 0, run_start = 0, length;

  DEVICE KeyList(const Args& args, int row, int position) : selected(args.selected + (i64)row * S::SELECTED) {
    const int complete = (position + 1) / S::BLOCK_TOKENS;
    if (S::SELECTED > 0 && complete > S::SELECTED) {
      in_blocks = S::SELECTED * S::BLOCK_TOKENS;
      run_start = complete * S::BLOCK_TOKENS;
    }
    length = in_blocks + position + 1 - run_start;
  }

  DEVICE int position(int key) const {
    if (key >= in_blocks) return run_start + key - in_blocks;
    return (int)selected[key / S::BLOCK_TOKENS] * S::BLOCK_TOKENS + key % S::BLOCK_TOKENS;
  }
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
      const float score = (even[i] + odd[i]) * S::LOG2_SCALE;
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
      shared.tiles[first_key / KEYS % 2].fetch(args, kv_head, [&](int i) {
        return first_key + i < keys ? shared.tokens[first_key + i] : NO_TOKEN;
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

// A thread owns 8 columns of one head, and loads a batch of splits before it uses any.
template <int BATCH, class S>
DEVICE void merge(const Partial<S>* partials, int splits, int heads, bf16* output) {
  constexpr int PER_HEAD = S::HEAD_SIZE / 8;
  for (int piece = thread_index(); piece < heads * PER_HEAD; piece += S::THREADS) {
    const int head = piece / PER_HEAD, column = piece % PER_HEAD * 8;
    float peak = LOWEST_PEAK, total = 0.0f, sums[8] = {};
    NO_UNROLL for (int first = 0; first < splits; first += BATCH) {
      Words4 means[BATCH];
      float log2_totals[BATCH], top = peak;
      UNROLL for (int i = 0; i < BATCH; i++) {
        const bool valid = first + i < splits;
        means[i] = valid ? *(const Words4*)&partials[first + i].mean[head][column] : Words4{};
        log2_totals[i] = valid ? partials[first + i].log2_total[head] : negative_infinity();
      }
      UNROLL for (int i = 0; i < BATCH; i++) top = fmaxf(top, log2_totals[i]);
      const float shrink = approx_exp2(peak - top);
      peak = top;
      total *= shrink;
      UNROLL for (int j = 0; j < 8; j++) sums[j] *= shrink;
      UNROLL for (int i = 0; i < BATCH; i++) {
        const float weight = approx_exp2(log2_totals[i] - peak);
        total += weight;
        UNROLL for (int j = 0; j < 4; j++) {
          sums[2 * j] = fmaf(weight, low_bf16(means[i].w[j]), sums[2 * j]);
          sums[2 * j + 1] = fmaf(weight, high_bf16(means[i].w[j]), sums[2 * j + 1]);
        }
      }
    }
    const float inverse = approx_divide(1.0f, total);
    Words4 mean;
    UNROLL for (int j = 0; j < 4; j++) mean.w[j] = pack_bf16(sums[2 * j] * inverse, sums[2 * j + 1] * inverse);
    *(Words4*)(output + head * S::HEAD_SIZE + column) = mean;
  }
}

template <class S>
DEVICE void run(const Args& args) {
  constexpr int GROUP = S::HEADS / S::KV_HEADS, TEAMS_PER_GROUP = ceil_div(GROUP, 16);
  constexpr int TEAMS = S::KV_HEADS * TEAMS_PER_GROUP;
  static_assert(sizeof(Shared<S>) <= S::SHARED_BYTES && S::THREADS == 4 * WARP, "");
  Shared<S>& shared = *(Shared<S>*)shared_memory();

  release_next();
  const int row = block_y(), team = block_x() % TEAMS, split = block_x() / TEAMS;
  const int kv_head = team / TEAMS_PER_GROUP, first_head = team % TEAMS_PER_GROUP * 16;
  const int heads = lesser(16, GROUP - first_head);
  const i64 offset = ((i64)row * S::HEADS + kv_head * GROUP + first_head) * S::HEAD_SIZE;
  const Row place = step_row(args.step, row);
  const KeyList<S> list(args, row, place.position);
  const int split_keys = greater(2, ceil_div(list.length, S::SPLITS * S::TILE_KEYS)) * S::TILE_KEYS;
  const int splits = ceil_div(list.length, split_keys);
  const int begin = split * split_keys, end = lesser(list.length, begin + split_keys);
  if (split >= splits || place.position < S::FIRST_POSITION) {
    await_inputs();
    return;
  }

  const auto look_up = [&](int first_key) {
    constexpr int BATCH = 4;
    const int count = lesser(end - first_key, S::LISTED_KEYS);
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
  // Without a selection to read, the first keys are found while the kernels before this one still run.
  const bool early = list.in_blocks == 0;
  if (early) look_up(begin);
  await_inputs();
  copy_tile<S::THREADS, S::HEAD_SIZE>(shared.query, args.query + offset, S::HEAD_SIZE, heads);

  Softmax<S::WIDTH / 4> softmax;
  NO_UNROLL for (int first_key = begin; first_key < end; first_key += S::LISTED_KEYS) {
    if (!early || first_key != begin) look_up(first_key);
    attend(args, shared, kv_head, lesser(end - first_key, S::LISTED_KEYS), softmax);
  }

  const bool alone = S::SPLITS == 1 || splits == 1;
  Partial<S>* partials = (Partial<S>*)args.scratch + (alone ? 0 : (row * TEAMS + team) * S::SPLITS);
  const int column = warp_index() * (S::WIDTH / 4);
  UNROLL for (int half = 0; half < 2; half++) {
    const int head = fragment_row() + 8 * half;
    bf16* mean = alone ? args.output + offset + head * S::HEAD_SIZE : partials[split].mean[head];
    const float log2_total = softmax.finish(half, mean + column, S::HEAD_SIZE - column, head < heads);
    if (!alone && column + fragment_column() == 0) partials[split].log2_total[head] = log2_total;
  }
  if (!alone && last_block::arrive(args.tickets + row * TEAMS + team, splits, shared.last)) {
    // Registers hold a batch of 36 at most, and a batch costs as much arithmetic empty as full.
    constexpr int BATCH = ceil_div(S::SPLITS, ceil_div(S::SPLITS, 36));
    if (BATCH > 8 && splits <= 16) {
      merge<8>(partials, splits, heads, args.output + offset);
    } else {
      merge<BATCH>(partials, splits, heads, args.output + offset);
    }
  }
}

}  // namespace attention_row
