// What both attention skeletons share: their arguments, tiles of the cache, and the running softmax.
//
// The shape S has HEADS, KV_HEADS and HEAD_SIZE; WIDTH, which is the head size padded to 64; LOG2_SCALE, which is the
// scale times log2(e); TILE_KEYS; and SELECTED blocks of BLOCK_TOKENS, where 0 blocks means that every token is seen.
#pragma once
#include "step.cuh"
#include "warp_tiles.cuh"

namespace attention_tiles {
using namespace warp_tiles;

struct Args {
  i64 rows;
  const Step* step;
  const u32* pages;
  u8* scratch;
  u32* tickets;
  const bf16* query;
  const bf16* keys;
  const bf16* values;
  bf16* output;
  const i64* selected;
};

constexpr u32 NO_TOKEN = ~0u;
// Below any score but finite, so that a row that has seen no key yet computes no NaN.
constexpr float LOWEST_PEAK = -3e38f;

template <class S>
DEVICE u32 cache_token(const Args& args, int sequence, int position) {
  return paged_token<S::PAGE_TOKENS, S::PAGES_PER_SEQUENCE>(args.pages, sequence, position);
}

template <class S>
struct CacheTile {
  Tile<S::TILE_KEYS, S::WIDTH> keys, values;

  // The block starts copying the token `token_of(i)` to row i, or zeros for NO_TOKEN: unwritten entries may be NaN.
  // Eight threads share a row, so each looks up few tokens and together they read whole lines.
  template <class TokenOf>
  DEVICE void fetch(const Args& args, int kv_head, TokenOf token_of) {
    UNROLL for (int first = 0; first < S::TILE_KEYS; first += S::THREADS / 8) {
      const int row = first + thread_index() / 8;
      const u32 token = token_of(row);
      const u64 start = ((u64)(token == NO_TOKEN ? 0 : token) * S::KV_HEADS + kv_head) * S::HEAD_SIZE;
      UNROLL for (int line = 0; line < S::WIDTH; line += 64) {
        const int column = line + thread_index() % 8 * 8;
        const bool inside = S::HEAD_SIZE == S::WIDTH || column < S::HEAD_SIZE, valid = inside && token != NO_TOKEN;
        copy_async(&keys.at[row][column], args.keys + start + (inside ? column : 0), valid);
        copy_async(&values.at[row][column], args.values + start + (inside ? column : 0), valid);
      }
    }
  }
};

// A warp's 16 queries, and COLUMNS columns of their weighted sums of values. A lane has rows g and g + 8: its halves.
template <int COLUMNS>
struct Softmax {
  float peak[2] = {LOWEST_PEAK, LOWEST_PEAK};
  float lane_total[2] = {};
  float sums[COLUMNS / 8][4] = {};

  // Takes in a tile, given its base-2 scores, which are minus infinity for hidden keys.
  template <int EIGHTS, class Values>
  DEVICE void absorb(float (&scores)[EIGHTS][4], const Values& values, int first_column) {
    float shrink[2];
    UNROLL for (int half = 0; half < 2; half++) {
      float top = peak[half];
      UNROLL for (int n = 0; n < EIGHTS; n++) top = fmaxf(top, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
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
        scores[n][i] = approx_exp2(scores[n][i] - peak[i / 2]);
        lane_total[i / 2] += scores[n][i];
      }
    }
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
    const float inverse = approx_divide(1.0f, total);
    UNROLL for (int n = 0; n < COLUMNS / 8; n++) {
      const u32 pair = pack_bf16(sums[n][2 * half] * inverse, sums[n][2 * half + 1] * inverse);
      if (valid && 8 * n < size) *(u32*)(row + 8 * n + fragment_column()) = pair;
    }
    return peak[half] + log2f(total);
  }
};

}  // namespace attention_tiles
