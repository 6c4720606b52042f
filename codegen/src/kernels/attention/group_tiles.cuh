// Attention's two matmuls by `wgmma`, which four warps run together. They read a tile once, where each would otherwise
// read all of it, and shared memory would bound them.
#pragma once
#include "warp_tiles.cuh"

namespace group_tiles {

// A tile as second operands of `group_mma`, each with 64 of its columns. It must start on a multiple of 1,024 bytes.
template <int ROWS, int COLUMNS>
struct Panels {
  // Where both matmuls have one shape, ptxas 13.0 gives the queries' registers to the weights, and later tiles score wrongly.
  static_assert(ROWS != COLUMNS, "");
  Words4 pieces[COLUMNS / 64][ROWS][8];

  DEVICE void* eight(int row, int column) { return &pieces[column / 64][row][column / 8 % 8 ^ row % 8]; }
  DEVICE const u8* panel(int number) const { return (const u8*)pieces[number]; }
};

// c = a times the transpose of the tile.
template <int ROWS, int COLUMNS>
DEVICE void multiply_transposed(float (&c)[ROWS / 8][4], u32 (&a)[COLUMNS / 16][4], const Panels<ROWS, COLUMNS>& tile) {
  UNROLL for (int k = 0; k < COLUMNS / 16; k++) hold(a[k]);
  begin_group_mma();
  group_mma<false>(c, a[0], tile.panel(0), 0);
  UNROLL for (int k = 1; k < COLUMNS / 16; k++) group_mma(c, a[k], tile.panel(k / 4), k % 4);
  commit_group_mma();
  wait_group_mma<0>();
  UNROLL for (int n = 0; n < ROWS / 8; n++) hold(c[n]);
}

// c += a, which is rounded to bf16, times the tile.
template <int ROWS, int COLUMNS>
DEVICE void multiply(float (&c)[COLUMNS / 8][4], const float (&a)[ROWS / 8][4], const Panels<ROWS, COLUMNS>& tile) {
  u32 rounded[ROWS / 16][4];
  UNROLL for (int k = 0; k < ROWS / 16; k++) warp_tiles::to_operand(rounded[k], a[2 * k], a[2 * k + 1]), hold(rounded[k]);
  UNROLL for (int n = 0; n < COLUMNS / 8; n++) hold(c[n]);
  begin_group_mma();
  UNROLL for (int k = 0; k < ROWS / 16; k++) {
    UNROLL for (int n = 0; n < COLUMNS / 64; n++) group_mma<true, true>(*(float (*)[8][4])&c[8 * n], rounded[k], tile.panel(n), k);
  }
  commit_group_mma();
  wait_group_mma<0>();
  UNROLL for (int n = 0; n < COLUMNS / 8; n++) hold(c[n]);
}

}  // namespace group_tiles
