// Tensor-core matmuls of one warp, whose 16 rows stay in registers while the other operand is a tile in shared memory.
// A lane's place in a fragment is its row `g` and its pair of columns `t`, as `mma` describes.
#pragma once
#include "fp8_kv_cache.cuh"

namespace warp_tiles {

// Sixteen bytes of padding put eight consecutive rows in different banks.
template <int ROWS, int COLUMNS>
struct alignas(16) Tile {
  bf16 at[ROWS][COLUMNS + 8];

  DEVICE void* eight(int row, int column) { return &at[row][column]; }
};

DEVICE int fragment_row() { return lane_index() / 4; }
DEVICE int fragment_column() { return lane_index() % 4 * 2; }

// The 16 x 16 square at (row, column) as a left operand.
template <class T>
DEVICE void load_operand(u32 (&a)[4], const T& tile, int row, int column) {
  load_matrices(a, &tile.at[row + lane_index() % 16][column + lane_index() / 16 * 8]);
}

// Two neighbouring accumulators as a left operand.
DEVICE void to_operand(u32 (&a)[4], const float (&left)[4], const float (&right)[4]) {
  a[0] = pack_bf16(left[0], left[1]);
  a[1] = pack_bf16(left[2], left[3]);
  a[2] = pack_bf16(right[0], right[1]);
  a[3] = pack_bf16(right[2], right[3]);
}

// left | right += a times the square at (row, column).
template <class T>
DEVICE void multiply(float (&left)[4], float (&right)[4], const u32 (&a)[4], const T& tile, int row, int column) {
  u32 b[4];
  load_matrices_transposed(b, &tile.at[row + lane_index() % 16][column + lane_index() / 16 * 8]);
  mma(left, a, b[0], b[1]);
  mma(right, a, b[2], b[3]);
}

// left | right += a times the transpose of the square at (row, column).
template <class T>
DEVICE void multiply_transposed(float (&left)[4], float (&right)[4], const u32 (&a)[4], const T& tile, int row,
                                int column) {
  const int lane = lane_index();
  u32 b[4];
  load_matrices(b, &tile.at[row + lane / 16 * 8 + lane % 8][column + lane / 8 % 2 * 8]);
  mma(left, a, b[0], b[1]);
  mma(right, a, b[2], b[3]);
}

// A lane's 8 of the 32 elements of a row from `first`, or zeros. The order within a dot product does not matter, so
// these serve `multiply_runs` with no trip through shared memory.
template <int SIZE, class T>
DEVICE Words4 load_run(const T* row, int first, bool valid) {
  const int column = first + lane_index() % 4 * 8;
  return valid && (SIZE % 32 == 0 || column < SIZE) ? load_eight(row + column) : Words4{};
}

// c[i][j] += the dot product of row i and row j, over 32 elements. `upper` and `lower` hold rows i = g and g + 8.
DEVICE void multiply_runs(float (&c)[4], const Words4& upper, const Words4& lower, const Words4& other) {
  UNROLL for (int i = 0; i < 4; i += 2) {
    const u32 a[4] = {upper.w[i], lower.w[i], upper.w[i + 1], lower.w[i + 1]};
    mma(c, a, other.w[i], other.w[i + 1]);
  }
}

// The block starts copying rows that lie `stride` elements apart. Rows from `rows` and columns from SIZE become zero.
template <int THREADS, int SIZE, int ROWS, int COLUMNS>
DEVICE void copy_tile(Tile<ROWS, COLUMNS>& tile, const bf16* source, int stride, int rows) {
  constexpr u32 PER_ROW = COLUMNS / 8, PIECES = ROWS * PER_ROW;
  UNROLL for (u32 first = 0; first < PIECES; first += THREADS) {
    const u32 piece = first + thread_index();
    const int row = piece / PER_ROW, column = piece % PER_ROW * 8;
    const bool valid = row < rows && column < SIZE;
    if (PIECES % THREADS == 0 || piece < PIECES) {
      copy_async(&tile.at[row][column], source + (valid ? row * stride + column : 0), valid);
    }
  }
}

}  // namespace warp_tiles
