// Matrix times many tokens, on tensor cores.
//
// A block takes TOKENS tokens, and each of its warps takes WARP_TILES weight tiles across all of them, so a weight is
// decoded once for every TOKENS tokens. Packed records and activations pass through shared memory, STAGES deep. The
// sums then take their place there, so that the epilogue's stores are coalesced.
//
// Shape: Format, COLS, WARPS, WARP_TILES, TOKENS, STAGES, and SKIP (tokens that are left out together when absent).
#pragma once
#include "decode.cuh"
#include "section.cuh"

template <class Shape> struct Matmul {
  using Format = typename Shape::Format;
  static constexpr int TILES = Shape::WARP_TILES, TOKENS = Shape::TOKENS, STAGES = Shape::STAGES;
  static constexpr int THREADS = Shape::WARPS * WARP, RECORDS = (Shape::COLS + RECORD_COLS - 1) / RECORD_COLS;
  // 16 bytes of padding put the two tokens of a quarter-warp on different banks.
  static constexpr int TOKEN_BYTES = 2 * RECORD_COLS + 16, INPUT_BYTES = TOKENS * TOKEN_BYTES;
  static constexpr int STAGE_BYTES = INPUT_BYTES + Shape::WARPS * TILES * Format::RECORD_BYTES;
  static constexpr int SUM_PITCH = Shape::WARPS * TILES * TILE_ROWS + 4;
  static constexpr int ROUNDS = TOKENS * 8 / THREADS;

  const u8* records[TILES];
  float outer[TILES][2];

  DEVICE void set_tile(int own, const u8* matrix, int tile) {
    records[own] = matrix + (u64)tile * RECORDS * Format::RECORD_BYTES;
    UNROLL for (int half = 0; half < 2; half++) outer[own][half] = Format::outer(matrix, tile * TILE_ROWS + half * 8 + lane_index() / 4);
  }

  static DEVICE u8* stage(int record) { return shared_memory() + record % STAGES * STAGE_BYTES; }
  static DEVICE u8* own_record(int record, int own) {
    return stage(record) + INPUT_BYTES + (warp_index() * TILES + own) * Format::RECORD_BYTES;
  }

  DEVICE void fetch(int record, const bf16* x, const u32 (&starts)[ROUNDS]) const {
    if (record < RECORDS) {
      const int col = record * RECORD_COLS + thread_index() % 8 * 8;
      UNROLL for (int round = 0; round < ROUNDS; round++) {
        u8* to = stage(record) + (round * THREADS + thread_index()) / 8 * TOKEN_BYTES + thread_index() % 8 * 16;
        if constexpr (Shape::COLS % RECORD_COLS == 0) copy_async(to, x + (starts[round] + col));
        else if constexpr (Shape::COLS % 8 == 0) copy_async(to, x + (starts[round] + lesser(col, Shape::COLS - 8)), col < Shape::COLS);
        else *(Words4*)to = load_activations<Shape::COLS>(x + starts[round], col);
      }
      UNROLL for (int own = 0; own < TILES; own++)
        UNROLL for (int first = 0; first < Format::RECORD_BYTES; first += 16 * WARP) {
          const int at = first + 16 * lane_index();
          if (at < Format::RECORD_BYTES) copy_async(own_record(record, own) + at, records[own] + record * Format::RECORD_BYTES + at);
        }
    }
    commit_copies();
  }

  // `vector_of(token)` says which row of `x` a token reads.
  template <class VectorOf> DEVICE void run(const bf16* x, int tokens, VectorOf vector_of) const {
    u32 starts[ROUNDS];  // Absent tokens repeat the last one.
    UNROLL for (int round = 0; round < ROUNDS; round++)
      starts[round] = (u32)vector_of(lesser((round * THREADS + thread_index()) / 8, tokens - 1)) * Shape::COLS;
    UNROLL for (int record = 0; record < STAGES - 1; record++) fetch(record, x, starts);
    float sums[TILES][TOKENS / 8][4] = {};
    NO_UNROLL for (int record = 0; record < RECORDS; record++) {
      wait_copies<STAGES - 2>();
      sync_block();  // This stage has landed, and everyone has left the one that is refilled next.
      fetch(record + STAGES - 1, x, starts);
      Record<Format> packed[TILES];
      UNROLL for (int own = 0; own < TILES; own++) packed[own].template load<false>(own_record(record, own));
      const u8* inputs = stage(record) + lane_index() / 4 * TOKEN_BYTES + lane_index() % 4 * 32;
      // Half a record at a time, since the sums leave few registers for decoded weights.
      UNROLL for (int half = 0; half < 2; half++) {
        u32 fragments[TILES][4][4];
        UNROLL for (int own = 0; own < TILES; own++) packed[own].decode(fragments[own]);
        UNROLL for (int first = 0; first < TOKENS / 8; first += 2) {
          if (first > 0 && first * 8 % Shape::SKIP == 0 && first * 8 >= tokens) break;
          Words4 b[2];
          UNROLL for (int n = 0; n < 2; n++) b[n] = *(const Words4*)(inputs + (first + n) * 8 * TOKEN_BYTES + half * 16);
          UNROLL for (int s = 0; s < 2; s++)
            UNROLL for (int n = 0; n < 2; n++)
              UNROLL for (int own = 0; own < TILES; own++)
                mma(sums[own][first + n], fragments[own][2 * half + s], b[n].w[2 * s], b[n].w[2 * s + 1]);
        }
      }
    }
    sync_block();  // The stages are no longer read.
    UNROLL for (int own = 0; own < TILES; own++)
      UNROLL for (int n = 0; n < TOKENS / 8; n++)
        UNROLL for (int i = 0; i < 4; i++)
          total(warp_index() * TILES + own, n * 8 + lane_index() % 4 * 2 + i % 2, i / 2 * 8 + lane_index() / 4) =
              sums[own][n][i] * outer[own][i / 2];
    sync_block();  // The epilogue reads other warps' sums.
  }

  // The block's tiles are [group][strand].
  static DEVICE float& total(int tile, int token, int lane) {
    return ((float*)shared_memory())[token * SUM_PITCH + tile * TILE_ROWS + lane];
  }
};
