// The part of delta_chunk.cuh that needs no state. A warp owns one chunk of one head, and warps share nothing.
#pragma once
#include "delta_chunk.cuh"

namespace delta_factor {
using namespace delta_chunk;

// The matrix to invert, less its unit diagonal.
struct alignas(16) Lower {
  float at[CHUNK][CHUNK + 4];
};

// The lowest log decay. Its exp() is already zero, and lower values would swamp the other terms of a running sum.
constexpr float LOWEST_LOG_DECAY = -104.0f;

DEVICE float running_sum(float value) {
  UNROLL for (int step = 1; step < WARP; step *= 2) {
    const float earlier = shuffle(value, greater(lane_index() - step, 0));
    if (lane_index() >= step) value += earlier;
  }
  return value;
}

// Forward substitution. A lane owns a column of the inverse, and all lanes read the same element of `lower`.
DEVICE void invert(const Lower& lower, float beta, bf16 (&solve)[CHUNK][CHUNK]) {
  float column[CHUNK];
  UNROLL for (int row = 0; row < CHUNK; row++) {
    float sum = row == lane_index() ? beta : 0.0f;
    UNROLL for (int first = 0; first < row; first += 4) {
      const Floats4 four = *(const Floats4*)&lower.at[row][first];
      UNROLL for (int i = 0; i < 4; i++) {
        if (first + i < row) sum = fmaf(-four.f[i], column[first + i], sum);
      }
    }
    column[row] = sum;
    store(&solve[row][lane_index()], sum);
  }
}

// One decay for all of a head's channels, so the dot products are plain matmuls. The lane's row has `beta`.
template <class S>
DEVICE void factor_by_head(const Args& args, int head, int first_row, float beta, ChunkFactors<S>& factors) {
  static_assert(S::THREADS / WARP * sizeof(Lower) <= S::SHARED_BYTES, "");
  Lower& lower = ((Lower*)shared_memory())[warp_index()];
  const int lane = lane_index(), rows = (int)args.rows - first_row;
  const i64 gate = (i64)(first_row + lane) * S::HEADS + head;
  const float log_decay = lane < rows ? greater(args.log_decay[gate], LOWEST_LOG_DECAY) : 0.0f;

  // Tiles of 16 x 8, of which those above the diagonal stay zero.
  float key_dots[2][4][4] = {}, query_dots[2][4][4] = {};
  NO_UNROLL for (int first = 0; first < S::KEY_SIZE; first += 32) {
    Words4 keys[4], queries[4];
    UNROLL for (int n = 0; n < 4; n++) {
      const int row = 8 * n + fragment_row();
      const i64 offset = key_offset<S>(first_row + row, head);
      keys[n] = load_run<S::KEY_SIZE>(args.key + offset, first, row < rows);
      queries[n] = load_run<S::KEY_SIZE>(args.query + offset, first, row < rows);
    }
    UNROLL for (int m = 0; m < 2; m++) {
      UNROLL for (int n = 0; n < 2 * m + 2; n++) {
        if (S::HAS_DELTA) multiply_runs(key_dots[m][n], keys[2 * m], keys[2 * m + 1], keys[n]);
        multiply_runs(query_dots[m][n], queries[2 * m], queries[2 * m + 1], keys[n]);
      }
    }
  }

  const float sum = running_sum(log_decay);
  factors.decays.from_start[lane] = approx_exp(sum);
  factors.decays.to_end[lane] = approx_exp(shuffle(sum, CHUNK - 1) - sum) * (S::HAS_DELTA ? 1.0f : beta);
  float column_sums[4][2];
  UNROLL for (int i = 0; i < 8; i++) column_sums[i / 2][i % 2] = shuffle(sum, i / 2 * 8 + fragment_column() + i % 2);
  UNROLL for (int eight = 0; eight < 4; eight++) {
    const int row = 8 * eight + fragment_row();
    const float row_sum = shuffle(sum, row), row_beta = shuffle(beta, row);
    UNROLL for (int n = 0; n < 4; n++) {
      const int column = 8 * n + fragment_column();
      float mix[2] = {};
      UNROLL for (int i = 0; i < 2; i++) {
        if (n > eight) continue;
        const float decay = column + i <= row ? approx_exp(row_sum - column_sums[n][i]) : 0.0f;
        if (S::HAS_DELTA) lower.at[row][column + i] = row_beta * decay * key_dots[eight / 2][n][eight % 2 * 2 + i];
        mix[i] = decay * query_dots[eight / 2][n][eight % 2 * 2 + i];
        if (!S::HAS_DELTA) mix[i] *= shuffle(beta, column + i);
      }
      *(u32*)&factors.mix[row][column] = pack_bf16(mix[0], mix[1]);
    }
  }
  if (!S::HAS_DELTA) return;
  sync_warp();
  invert(lower, beta, factors.solve);
}

constexpr int SLAB_CHANNELS = 16;

// A few channels of a chunk's rows. The padding puts the stores of eight neighbouring rows in different banks.
struct alignas(16) Slab {
  struct {
    Floats4 decay[SLAB_CHANNELS / 4], query[SLAB_CHANNELS / 4], key[SLAB_CHANNELS / 4], padding;
  } rows[CHUNK];
};

DEVICE float element_of(const Words4 (&row)[SLAB_CHANNELS / 8], int channel) {
  const u32 pair = row[channel / 8].w[channel / 2 % 4];
  return channel % 2 ? high_bf16(pair) : low_bf16(pair);
}

DEVICE void store_channels(bf16* to, const float (&values)[SLAB_CHANNELS]) {
  UNROLL for (int first = 0; first < SLAB_CHANNELS; first += 8) {
    Words4 eight;
    UNROLL for (int i = 0; i < 4; i++) eight.w[i] = pack_bf16(values[first + 2 * i], values[first + 2 * i + 1]);
    *(Words4*)(to + first) = eight;
  }
}

// Puts the lane's row of some channels in the slab, and stores its query and key as decayed from the chunk's start.
template <class S>
DEVICE void stage_channels(const Args& args, int head, int row, int first, Slab& slab, ChunkFactors<S>& factors) {
  const bool exists = row < args.rows;
  const i64 offset = key_offset<S>(row, head) + first;
  const Floats4* log_decay = (const Floats4*)(args.log_decay + ((i64)row * S::HEADS + head) * S::KEY_SIZE + first);
  Words4 queries[SLAB_CHANNELS / 8], keys[SLAB_CHANNELS / 8];
  Floats4 logs[SLAB_CHANNELS / 4];
  UNROLL for (int i = 0; i < SLAB_CHANNELS / 8; i++) {
    queries[i] = exists ? ((const Words4*)(args.query + offset))[i] : Words4{};
    keys[i] = exists ? ((const Words4*)(args.key + offset))[i] : Words4{};
  }
  UNROLL for (int i = 0; i < SLAB_CHANNELS / 4; i++) logs[i] = exists ? log_decay[i] : Floats4{};
  float query_from_start[SLAB_CHANNELS], key_from_start[SLAB_CHANNELS];
  auto& own = slab.rows[lane_index()];
  UNROLL for (int quad = 0; quad < SLAB_CHANNELS / 4; quad++) {
    Floats4 decay, query, key, from_start;
    UNROLL for (int i = 0; i < 4; i++) {
      const int channel = 4 * quad + i;
      const float log = greater(logs[quad].f[i], LOWEST_LOG_DECAY);
      decay.f[i] = approx_exp(log), from_start.f[i] = approx_exp(running_sum(log));
      query.f[i] = element_of(queries, channel), key.f[i] = element_of(keys, channel);
      query_from_start[channel] = query.f[i] * from_start.f[i], key_from_start[channel] = key.f[i] * from_start.f[i];
    }
    own.decay[quad] = decay, own.query[quad] = query, own.key[quad] = key;
    if (lane_index() == CHUNK - 1) *(Floats4*)&factors.decays.whole_chunk[first + 4 * quad] = from_start;
  }
  store_channels(&factors.query_from_start[lane_index()][first], query_from_start);
  if (S::HAS_DELTA) store_channels(&factors.key_from_start[lane_index()][first], key_from_start);
}

// A decay for each channel. Tensor cores would need D[r][s] as exp(c[r]) times exp(-c[s]), and the second overflows
// after a few rows of fast decay. So a lane owns column s, and carries key s down the rows, decaying it at each.
template <class S>
DEVICE void factor_by_channel(const Args& args, int head, int first_row, float beta, ChunkFactors<S>& factors) {
  static_assert(sizeof(Lower) <= sizeof(Slab) && S::THREADS / WARP * sizeof(Slab) <= S::SHARED_BYTES, "");
  Slab& slab = ((Slab*)shared_memory())[warp_index()];
  const int lane = lane_index();
  const float strength = S::HAS_DELTA ? 1.0f : beta;
  float key_dots[CHUNK] = {}, query_dots[CHUNK] = {};
  NO_UNROLL for (int first = 0; first < S::KEY_SIZE; first += SLAB_CHANNELS) {
    stage_channels<S>(args, head, first_row + lane, first, slab, factors);
    sync_warp();  // The slab is whole.
    float carried[SLAB_CHANNELS] = {};
    UNROLL for (int row = 0; row < CHUNK; row++) {
      UNROLL for (int quad = 0; quad < SLAB_CHANNELS / 4; quad++) {
        const Floats4 decay = slab.rows[row].decay[quad], query = slab.rows[row].query[quad], key = slab.rows[row].key[quad];
        UNROLL for (int i = 0; i < 4; i++) {
          float& own = carried[4 * quad + i];
          own = row == lane ? key.f[i] : own * decay.f[i];
          key_dots[row] += own * key.f[i], query_dots[row] += own * query.f[i];
        }
      }
      // Without a fence, the compiler loads so many rows ahead that it spills.
      if (row % 2 == 1) sync_warp();
    }
    UNROLL for (int i = 0; i < SLAB_CHANNELS; i++) carried[i] *= strength;
    store_channels(&factors.key_to_end[lane][first], carried);
    sync_warp();  // The slab has been read.
  }
  UNROLL for (int row = 0; row < CHUNK; row++) store(&factors.mix[row][lane], query_dots[row] * strength);
  if (!S::HAS_DELTA) return;
  Lower& lower = *(Lower*)&slab;
  UNROLL for (int row = 0; row < CHUNK; row++) lower.at[row][lane] = shuffle(beta, row) * key_dots[row];
  sync_warp();
  invert(lower, beta, factors.solve);
}

template <class S>
DEVICE void run(const Args& args) {
  pdl_launch_dependents();
  pdl_wait();
  const int head = block_x() * (S::THREADS / WARP) + warp_index(), first_row = block_y() * CHUNK, row = first_row + lane_index();
  if (head >= S::HEADS) return;
  const float beta = row < (int)args.rows ? args.beta[(i64)row * S::HEADS + head] : 0.0f;
  ChunkFactors<S>& factors = factors_of<S>(args, block_y(), head);
  if constexpr (S::DECAYS > 1) factor_by_channel<S>(args, head, first_row, beta, factors);
  else factor_by_head<S>(args, head, first_row, beta, factors);
}

}  // namespace delta_factor
