// A dense matrix times up to ROWS vectors: a GEMV whose decoded weights meet several sets of 8 columns.
//
// Warps own tiles and slices as in gemv.cuh, and load their weights straight into registers. With so many rows, the
// inputs of a record are larger than the record, so a block's warps share them: they pass through STAGES stages in
// shared memory, each with one record's columns for each slice. The sums then take their place.
//
// Shape: that of Gemv, and STAGES. Every slice has equally many records.
#pragma once
#include "gemv.cuh"

template <class Shape> struct SkinnyGemm : Gemv<Shape> {
  using Base = Gemv<Shape>;
  using Format = typename Shape::Format;
  using Base::ring;
  static constexpr int ROWS = Shape::ROWS, DEPTH = Shape::DEPTH, SLICES = Shape::SLICES, STAGES = Shape::STAGES;
  static constexpr int STEPS = Base::SPLIT_RECORDS / SLICES, ROW_PIECES = RECORD_COLS / 8, STAGE_PIECES = SLICES * ROWS * ROW_PIECES;
  // Absent rows are left out in runs of this many.
  static constexpr int ROW_RUN = 16;
  static constexpr int SUM_PITCH = Shape::THREADS / WARP * TILE_ROWS + 4;
  static_assert(Base::SPLIT_RECORDS % SLICES == 0 && STAGES >= 2 && ROWS % ROW_RUN == 0, "");

  // A warp with no tile of its own must meet the others' barriers, so it repeats one of the first group.
  DEVICE explicit SkinnyGemm(int block) : Base(block) { Base::count = STEPS; }

  // One of a row's pieces of 16 bytes. The swizzle puts the even pieces of two neighbouring rows in different banks.
  static DEVICE Words4* piece(int stage, int slice, int row, int number) {
    return (Words4*)shared_memory() + stage * STAGE_PIECES + (slice * ROWS + row) * ROW_PIECES + (number ^ row % 2);
  }

  // The columns of an mma are independent, so whatever lies in the place of absent rows does no harm.
  DEVICE void fetch(const bf16* x, int rows, int step, int stage) const {
    const int number = thread_index() % ROW_PIECES;
    UNROLL for (int first = 0; first < ROWS; first += Shape::THREADS / ROW_PIECES) {
      const int row = first + thread_index() / ROW_PIECES;
      if (step >= STEPS || row >= rows) break;
      const bf16* from = x + row * Shape::COLS;
      UNROLL for (int slice = 0; slice < SLICES; slice++) {
        const int col = (Base::split * Base::SPLIT_RECORDS + slice * STEPS + step) * RECORD_COLS + 8 * number;
        Words4* to = piece(stage, slice, row, number);
        if constexpr (Shape::COLS % RECORD_COLS == 0) copy_async(to, from + col);
        else if constexpr (Shape::COLS % 8 == 0) copy_async(to, from + lesser(col, Shape::COLS - 8), col < Shape::COLS);
        else *to = load_activations<Shape::COLS>(from, col);
      }
    }
    commit_copies();
  }

  static DEVICE void multiply(float (&sums)[ROWS / 8][4], const u32 (&fragments)[4][4], int stage, int rows) {
    const Words4* own[2];
    UNROLL for (int i = 0; i < 2; i++) own[i] = piece(stage, warp_index() % SLICES, lane_index() / 4, lane_index() % 4 * 2 + i);
    UNROLL for (int first = 0; first < ROWS; first += ROW_RUN) {
      if (first > 0 && first >= rows) break;
      UNROLL for (int i = 0; i < 2; i++) {
        Words4 inputs[ROW_RUN / 8];
        UNROLL for (int n = 0; n < ROW_RUN / 8; n++) inputs[n] = own[i][(first + 8 * n) * ROW_PIECES];
        UNROLL for (int s = 0; s < 2; s++)
          UNROLL for (int n = 0; n < ROW_RUN / 8; n++)
            mma(sums[first / 8 + n], fragments[2 * i + s], inputs[n].w[2 * s], inputs[n].w[2 * s + 1]);
      }
    }
  }

  // `x` is the first of `rows` rows.
  DEVICE void run(const bf16* x, int rows) {
    NO_UNROLL for (int step = 0; step < STAGES - 1; step++) fetch(x, rows, step, step);
    float sums[ROWS / 8][4] = {};
    int stage = 0, free_stage = STAGES - 1;
    const u8* ahead = Base::span;
    NO_UNROLL for (int done = 0; done < STEPS; done += DEPTH) {
      constexpr bool MOVES = DEPTH % Base::SPAN == 0;
      if constexpr (MOVES) ahead += record_offset<Format>(DEPTH);
      Base::share_scales();
      UNROLL for (int d = 0; d < DEPTH; d++) {
        if (!Base::WHOLE_ROUNDS && done + d >= STEPS) break;
        wait_copies<STAGES - 2>();
        sync_block();  // This stage has landed, and everyone has left the one that is refilled next.
        fetch(x, rows, done + d + STAGES - 1, free_stage);
        u32 fragments[4][4];
        ring[d].decode(fragments);
        multiply(sums, fragments, stage, rows);
        if (Base::REFILLS && done + d + DEPTH < STEPS) ring[d].load(ahead, Base::place() + (MOVES ? d : done + d + DEPTH));
        free_stage = stage, stage = stage + 1 == STAGES ? 0 : stage + 1;
      }
    }
    sync_block();  // The stages are no longer read.
    UNROLL for (int first = 0; first < ROWS; first += 8) {
      if (first >= rows) break;
      UNROLL for (int i = 0; i < 4; i++)
        sum_of(warp_index(), first + lane_index() % 4 * 2 + i % 2, i / 2 * 8 + lane_index() / 4) = sums[first / 8][i] * Base::outer[i / 2];
    }
    sync_block();  // Every warp's sums are there for the epilogue.
  }

  static DEVICE float& sum_of(int warp, int row, int lane) { return ((float*)shared_memory())[row * SUM_PITCH + warp * TILE_ROWS + lane]; }

  // Slices add up in a fixed order.
  static DEVICE float total(int own_group, int group_tile, int row, int lane) {
    float sum = 0.0f;
    UNROLL for (int slice = 0; slice < SLICES; slice++) sum += sum_of((own_group * Shape::GROUP_TILES + group_tile) * SLICES + slice, row, lane);
    return sum;
  }
};
