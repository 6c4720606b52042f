// What the attention skeletons share: their arguments, tiles of the cache, the running softmax and the merge of splits.
//
// The shape S has:
// - HEADS, KV_HEADS, HEAD_SIZE and VALUE_SIZE, and WIDTH, which is the head size padded to 64;
// - `Cached`, the type of its keys and values, and LATENT if the values are the first elements of the keys;
// - LOG2_SCALE, which is the scale times log2(e), SOFT_CAP or 0, and whether there are SINKS;
// - SELECTED blocks of BLOCK_TOKENS, or 0 without a selection. With SUMMARIES, a block is one key and not its tokens;
// - a WINDOW of tokens, or 0. Its cache is a ring of RING_ENTRIES for each sequence. A chunk of a prompt would overwrite
//   what its first rows see, so with BESIDE_RING the launch's own keys and values are in buffers instead.
#pragma once
#include "step.cuh"
#include "warp_tiles.cuh"

namespace attention_tiles {
using namespace warp_tiles;

struct Args {
  i64 rows;
  // The launch's first row. Buffers start at that row too.
  const Row* step_rows;
  const u32* pages;
  u8* scratch;
  u32* tickets;
  const bf16* query;
  const void* keys;
  const void* values;
  bf16* output;
  const i64* selected;
  const float* sinks;
  const void* summaries;
  const bf16* step_keys;
  const bf16* step_values;
};

// Below any score but finite, so that a row that has seen no key yet computes no NaN.
constexpr float LOWEST_PEAK = -3e38f;

constexpr float LOG2_E = 1.44269504f;

// A token is the number of an entry in the KV cache or, with one of these bits, in the step's buffers or the summaries.
constexpr u32 IN_STEP = 1u << 31, IN_SUMMARIES = 1u << 30;

template <class S>
DEVICE u32 cache_token(const Args& args, int sequence, int position) {
  if constexpr (S::WINDOW > 0) return ring_token<S::RING_ENTRIES>(sequence, position);
  return paged_token<S::PAGE_TOKENS, S::PAGES_PER_SEQUENCE>(args.pages, sequence, position);
}

// The token of a position in a window. `start` is the position of the launch's first row.
template <class S>
DEVICE u32 window_token(int sequence, int position, int start) {
  return S::BESIDE_RING && position >= start ? IN_STEP | (position - start) : ring_token<S::RING_ENTRIES>(sequence, position);
}

// The first position that a row sees.
template <class S>
DEVICE int window_start(int position) {
  return S::WINDOW > 0 ? greater(0, position + 1 - S::WINDOW) : 0;
}

// Calls `visit(keys, values, entry)` with the arrays that hold a token, and its number in them.
template <class S, class Visit>
DEVICE void with_entry(const Args& args, u32 token, Visit visit) {
  using Cached = typename S::Cached;
  const bool in_step = S::BESIDE_RING && token & IN_STEP, in_summaries = S::SUMMARIES && token & IN_SUMMARIES;
  const u32 entry = S::BESIDE_RING || S::SUMMARIES ? token & (IN_SUMMARIES - 1) : token;
  if (sizeof(Cached) != sizeof(bf16) && in_step) return visit(args.step_keys, args.step_values, entry);
  visit((const Cached*)(in_step ? args.step_keys : in_summaries ? args.summaries : args.keys),
        (const Cached*)(in_step ? args.step_values : args.values), entry);
}

// The base-2 logarithm of a key's weight.
template <class S>
DEVICE float log2_score(float dot) {
  if constexpr (S::SOFT_CAP > 0.0f) return S::SOFT_CAP * LOG2_E * tanhf(dot * (S::LOG2_SCALE / LOG2_E / S::SOFT_CAP));
  return dot * S::LOG2_SCALE;
}

// Starts a running softmax as if it had seen one key, whose logit is the sink and whose value is zero. Four lanes share
// a query, and their totals add up.
DEVICE void start_with_sink(float sink, float& peak, float& lane_total) {
  peak = fmaxf(sink * LOG2_E, LOWEST_PEAK);
  lane_total = fragment_column() == 0 ? 1.0f : 0.0f;
}

// The keys that a row sees: those of its blocks, then a run that ends at the row itself.
template <class S>
struct KeyList {
  static constexpr int BLOCK_KEYS = S::SUMMARIES ? 1 : S::BLOCK_TOKENS;
  const i64* selected;
  int in_blocks = 0, run_start, length;

  DEVICE KeyList(const Args& args, int row, int position)
      : selected(args.selected + (i64)row * S::SELECTED), run_start(window_start<S>(position)) {
    const int complete = (position + 1) / S::BLOCK_TOKENS;
    if (S::SUMMARIES) {
      in_blocks = S::SELECTED > 0 ? lesser(complete, S::SELECTED) : complete;
    } else if (S::SELECTED > 0 && complete > S::SELECTED) {
      in_blocks = S::SELECTED * S::BLOCK_TOKENS;
      run_start = complete * S::BLOCK_TOKENS;
    }
    length = in_blocks + position + 1 - run_start;
  }

  // The block of a key below `in_blocks`.
  DEVICE int block(int key) const { return S::SELECTED > 0 ? (int)selected[key / BLOCK_KEYS] : key; }

  // A summary has the position of its block's first token.
  DEVICE int position(int key) const {
    if (key >= in_blocks) return run_start + key - in_blocks;
    return block(key) * S::BLOCK_TOKENS + key % BLOCK_KEYS;
  }
};

// The block starts copying the token `token_of(pass, row)` to each row, in passes of THREADS / 8 rows. Eight threads
// share a row, so each looks up few tokens and together they read whole lines.
template <class S, class T, class TokenOf>
DEVICE void fetch_tiles(const Args& args, T& keys, T& values, int kv_head, TokenOf token_of) {
  UNROLL for (int pass = 0; pass < S::TILE_KEYS / (S::THREADS / 8); pass++) {
    const int row = pass * (S::THREADS / 8) + thread_index() / 8;
    with_entry<S>(args, token_of(pass, row), [&](const auto* all_keys, const auto* all_values, u32 entry) {
      const u64 start = ((u64)entry * S::KV_HEADS + kv_head) * S::HEAD_SIZE;
      UNROLL for (int line = 0; line < S::WIDTH; line += 64) {
        const int column = line + thread_index() % 8 * 8;
        const bool inside = S::HEAD_SIZE == S::WIDTH || column < S::HEAD_SIZE;
        copy_async(keys.eight(row, column), all_keys + start + (inside ? column : 0), inside);
        copy_async(values.eight(row, column), all_values + start + (inside ? column : 0), inside);
      }
    });
  }
}

// A warp's 16 queries, and COLUMNS columns of their weighted sums of values. A lane has rows g and g + 8: its halves.
template <int COLUMNS>
struct Softmax {
  float peak[2] = {LOWEST_PEAK, LOWEST_PEAK};
  float lane_total[2] = {};
  float sums[COLUMNS / 8][4] = {};

  // Turns a tile's scores into weights, and rescales the sums to match. Times `scale`, the scores are base-2
  // logarithms, and they are minus infinity for hidden keys.
  template <int EIGHTS>
  DEVICE void weigh(float (&scores)[EIGHTS][4], float scale) {
    float shrink[2];
    UNROLL for (int half = 0; half < 2; half++) {
      float top = fmaxf(scores[0][2 * half], scores[0][2 * half + 1]);
      UNROLL for (int n = 1; n < EIGHTS; n++) top = fmaxf(top, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
      top = fmaxf(top * scale, peak[half]);
      top = fmaxf(top, shuffle_xor(top, 1));
      top = fmaxf(top, shuffle_xor(top, 2));
      shrink[half] = approx_exp2(peak[half] - top);
      peak[half] = top;
      lane_total[half] *= shrink[half];
    }
    if (ballot(shrink[0] != 1.0f || shrink[1] != 1.0f)) {
      UNROLL for (int n = 0; n < COLUMNS / 8; n++) {
        UNROLL for (int i = 0; i < 4; i++) sums[n][i] *= shrink[i / 2];
      }
    }
    UNROLL for (int n = 0; n < EIGHTS; n++) {
      UNROLL for (int i = 0; i < 4; i++) {
        scores[n][i] = approx_exp2(scores[n][i] * scale - peak[i / 2]);
        lane_total[i / 2] += scores[n][i];
      }
    }
  }

  // Takes in a tile, given its base-2 scores.
  template <int EIGHTS, class Values>
  DEVICE void absorb(float (&scores)[EIGHTS][4], const Values& values, int first_column) {
    weigh(scores, 1.0f);
    UNROLL for (int k = 0; k < EIGHTS; k += 2) {
      u32 weights[4];
      to_operand(weights, scores[k], scores[k + 1]);
      UNROLL for (int n = 0; n < COLUMNS / 8; n += 2) {
        multiply(sums[n], sums[n + 1], weights, values, 8 * k, first_column + 8 * n);
      }
    }
  }

  // Writes the columns below `size` of a half's weighted mean, if `valid`. Returns log2 of the total weight.
  DEVICE float finish(int half, bf16* row, int size, bool valid) const {
    float total = lane_total[half];
    total += shuffle_xor(total, 1);
    total += shuffle_xor(total, 2);
    // Under a mask, a split may see no key.
    const float inverse = total == 0.0f ? 0.0f : approx_divide(1.0f, total);
    if (valid) {
      u32* pairs = (u32*)(row + fragment_column());
      UNROLL for (int n = 0; n < COLUMNS / 8; n++) {
        if (8 * n < size) pairs[4 * n] = pack_bf16(sums[n][2 * half] * inverse, sums[n][2 * half + 1] * inverse);
      }
    }
    return peak[half] + log2f(total);
  }
};

// The result of one split of the keys. The means are bf16 because one multiprocessor reads those of all splits.
template <int QUERIES, int COLUMNS>
struct alignas(16) Partial {
  bf16 mean[QUERIES][COLUMNS];
  float log2_total[QUERIES];
};

// The mean over all splits of as many columns as `Words` holds. A batch of splits is loaded before any is used.
template <class Words, int BATCH, class P>
DEVICE Words merge(const P* partials, int splits, int query, int column) {
  constexpr int PAIRS = sizeof(Words) / 4;
  float peak = LOWEST_PEAK, total = 0.0f, sums[2 * PAIRS] = {};
  NO_UNROLL for (int first = 0; first < splits; first += BATCH) {
    Words means[BATCH];
    float log2_totals[BATCH], top = peak;
    UNROLL for (int i = 0; i < BATCH; i++) {
      const bool valid = first + i < splits;
      means[i] = valid ? *(const Words*)&partials[first + i].mean[query][column] : Words{};
      log2_totals[i] = valid ? partials[first + i].log2_total[query] : negative_infinity();
    }
    UNROLL for (int i = 0; i < BATCH; i++) top = fmaxf(top, log2_totals[i]);
    const float shrink = approx_exp2(peak - top);
    peak = top;
    total *= shrink;
    UNROLL for (int j = 0; j < 2 * PAIRS; j++) sums[j] *= shrink;
    UNROLL for (int i = 0; i < BATCH; i++) {
      const float weight = approx_exp2(log2_totals[i] - peak);
      total += weight;
      UNROLL for (int j = 0; j < PAIRS; j++) {
        sums[2 * j] = fmaf(weight, low_bf16(means[i].w[j]), sums[2 * j]);
        sums[2 * j + 1] = fmaf(weight, high_bf16(means[i].w[j]), sums[2 * j + 1]);
      }
    }
  }
  const float inverse = approx_divide(1.0f, total);
  Words mean;
  UNROLL for (int j = 0; j < PAIRS; j++) mean.w[j] = pack_bf16(sums[2 * j] * inverse, sums[2 * j + 1] * inverse);
  return mean;
}

}  // namespace attention_tiles
