// GEMV: a matrix times one to eight vectors, on tensor cores, at the speed of memory.
//
// Weights are the 16-row operand of the mma and tokens its 8 columns, so each weight is read and decoded once. A warp
// owns one slice of K of one tile. A block's warps are [group][group_tile][slice], and their sums meet in shared
// memory. No weight depends on an earlier launch, so a warp has its first records in flight before it waits for its
// inputs.
//
// Shape: Format, COLS, GROUPS (in the matmul group), BLOCK_GROUPS, GROUP_TILES, SLICES, SPLITS, ROWS (1 or 8), THREADS,
// DEPTH (records in registers), PREFETCH (further records asked into L2), ROLLS (whether every round asks for more),
// SUMS_AT, INPUT_AT, TABLE_AT (in shared memory), TABLE_COPIES (0 if the table stays in global memory).
#pragma once
#include "decode.cuh"
#include "last_block.cuh"
#include "fusion.cuh"
#include "scaled_sums.cuh"

// The epilogue's loop, in a block that has more outputs than threads. Outputs are [row or turn][group][lane].
#define FOR_OUTPUTS(ITEM, COUNT, THREADS) for (int ITEM = thread_index(); ITEM < COUNT; ITEM += THREADS)
// The same in batches, all of whose loads come before their stores. FIRST is declared as a batch's first output.
#define FOR_OUTPUT_BATCHES(FIRST, COUNT, STRIDE) NO_UNROLL for (int FIRST = thread_index(); FIRST < COUNT; FIRST += STRIDE)
// The loop of a tail, which gives each of the block's rows to one warp.
#define FOR_TAIL_ROWS(ROW, FIRST, ROWS, WARPS) for (int ROW = FIRST + warp_index(); ROW < FIRST + ROWS; ROW += WARPS)

template <class Shape> struct Gemv {
  using Format = typename Shape::Format;
  static constexpr int RECORDS = (Shape::COLS + RECORD_COLS - 1) / RECORD_COLS, SPLIT_RECORDS = RECORDS / Shape::SPLITS;
  static constexpr int SPLIT_COLS = SPLIT_RECORDS * RECORD_COLS, DEPTH = Shape::DEPTH, ROWS = Shape::ROWS;
  // With no test between the records of a round, the compiler overlaps their work.
  static constexpr bool WHOLE_ROUNDS = SPLIT_RECORDS % (Shape::SLICES * DEPTH) == 0, REFILLS = SPLIT_RECORDS > Shape::SLICES * DEPTH;
  static constexpr int SPAN = SPAN_RECORDS<Format>, LINE_BYTES = 128;
  static constexpr bool WHOLE_SPANS = SPLIT_RECORDS % (Shape::SLICES * SPAN) == 0;

  int first_group, split;  // of the block
  int group, group_tile;   // of this warp
  int first, count;        // its records within the split; an idle warp has none
  const u8* span;  // that holds its first record
  float outer[2];
  Record<Format> ring[DEPTH];

  DEVICE explicit Gemv(int block) : first_group(block / Shape::SPLITS * Shape::BLOCK_GROUPS), split(block % Shape::SPLITS) {
    const int slice = warp_index() % Shape::SLICES, own_group = warp_index() / Shape::SLICES / Shape::GROUP_TILES;
    const bool busy = own_group < Shape::BLOCK_GROUPS && first_group + own_group < Shape::GROUPS;
    group = busy ? first_group + own_group : 0;
    group_tile = warp_index() / Shape::SLICES % Shape::GROUP_TILES;
    first = SPLIT_RECORDS * slice / Shape::SLICES;
    count = busy ? SPLIT_RECORDS * (slice + 1) / Shape::SLICES - first : 0;
  }

  // The place of the warp's first record in its span. Where slices are whole spans, addresses are constants.
  DEVICE int place() const { return SPAN == 1 || WHOLE_SPANS ? 0 : (split * SPLIT_RECORDS + first) & (SPAN - 1); }

  // Before a round of whole spans, each record takes the shared scales of its span's first. The compiler then drops the
  // others' loads of them, and their registers.
  DEVICE void share_scales() {
    if constexpr (SPAN > 1 && WHOLE_SPANS && DEPTH % SPAN == 0) {
      UNROLL for (int d = 0; d < DEPTH; d++) Format::copy_shared(ring[d / SPAN * SPAN].sections, ring[d].sections);
    }
  }

  DEVICE void start(const u8* matrix, int tile) {
    span = matrix + record_offset<Format>((u64)tile * RECORDS + split * SPLIT_RECORDS + first - place());
    UNROLL for (int d = 0; d < DEPTH; d++)
      if (d < count) ring[d].load(span, place() + d);
    UNROLL for (int half = 0; half < 2; half++) outer[half] = Format::outer(matrix, tile * TILE_ROWS + half * 8 + lane_index() / 4);
    const int end = record_offset<Format>(place() + lesser(count, DEPTH + Shape::PREFETCH));
    for (int at = record_offset<Format>(place() + DEPTH) + lane_index() * LINE_BYTES; at < end; at += WARP * LINE_BYTES)
      prefetch_l2(span + at);
  }

  // With one row, the block keeps its split of each input vector in shared memory.
  DEVICE bf16* staged(int vector = 0) const { return (bf16*)(shared_memory() + Shape::INPUT_AT) + vector * SPLIT_COLS; }

  template <int VECTORS> DEVICE void stage(const bf16* x) const {
    constexpr int PIECES = SPLIT_COLS / 8;
    UNROLL for (int round = 0; round < ceil_div(VECTORS * PIECES, Shape::THREADS); round++) {
      const int piece = round * Shape::THREADS + thread_index(), col = split * SPLIT_COLS + piece % PIECES * 8;
      if (piece >= VECTORS * PIECES) break;
      const bf16* from = x + piece / PIECES * Shape::COLS;
      if constexpr (Shape::COLS % 8 == 0) copy_async(staged() + 8 * piece, from + lesser(col, Shape::COLS - 8), col < Shape::COLS);
      else ((Words4*)staged())[piece] = load_activations<Shape::COLS>(from, col);
    }
    commit_copies();
  }

  // Zeroes the rest of the last record after a prologue, which writes only the columns that exist.
  DEVICE void pad_staged() const {
    if (Shape::COLS % RECORD_COLS != 0 && Shape::COLS + thread_index() < SPLIT_COLS) staged()[Shape::COLS + thread_index()].bits = 0;
  }

  // A pointer that moves by whole spans spares working out each record's address.
  static constexpr bool MOVES = SPAN > 1 && DEPTH % SPAN == 0;

  DEVICE void start_round(const u8*& ahead, int done) {
    if constexpr (MOVES) ahead += record_offset<Format>(DEPTH);
    share_scales();
    if constexpr (Shape::ROLLS) {
      const int first = place() + done + DEPTH + Shape::PREFETCH, begin = record_offset<Format>(first) + lane_index() * LINE_BYTES;
      const int end = record_offset<Format>(lesser(place() + count, first + DEPTH));
      UNROLL for (int at = 0; at < DEPTH * Format::RECORD_BYTES; at += WARP * LINE_BYTES)
        if (begin + at < end) prefetch_l2(span + (begin + at));
    }
  }

  DEVICE void refill(const u8* ahead, int done, int d) {
    if (REFILLS && done + (WHOLE_ROUNDS ? 0 : d) + DEPTH < count) ring[d].load(ahead, place() + (MOVES ? d : done + d + DEPTH));
  }

  static DEVICE auto table() {
    if constexpr (Shape::TABLE_COPIES == 0) return GlobalTable<Format>{};
    else return SharedTable<Format, Shape::TABLE_COPIES>{(u32*)(shared_memory() + Shape::TABLE_AT)};
  }

  static DEVICE void stage_table() { table().template fill<Shape::THREADS>(); }

  // As `run`, for a staged vector and the method of scaled_sums.cuh.
  DEVICE void run_scaling_sums(const bf16* x) {
    wait_copies<0>();
    sync_block();  // The staged input and the table are whole.
    ScaledSums<Format> sums;
    const u8* ahead = span;
    NO_UNROLL for (int done = 0; done < count; done += DEPTH) {
      start_round(ahead, done);
      UNROLL for (int d = 0; d < DEPTH; d++) {
        if (!WHOLE_ROUNDS && done + d >= count) break;
        const bool has_next = d + 1 < DEPTH && (WHOLE_ROUNDS || done + d + 1 < count);
        if (d % 2 == 0) sums.load_inputs(x + (first + done + d + (has_next ? sums.own_record() : 0)) * RECORD_COLS);
        sums.add(ring[d], d % 2, table());
        refill(ahead, done, d);
      }
    }
    UNROLL for (int half = 0; half < 2; half++) {
      const float sum = sums.total(half) * outer[half];
      if (lane_index() % 4 == 0) sum_of(warp_index(), 0, half * 8 + lane_index() / 4) = sum;
    }
    sync_block();  // Every warp's sums are there for the epilogue.
  }

  // `x` is a staged vector, or else the first of `rows` rows in global memory, which lie VECTORS vectors apart.
  template <bool STAGED, int VECTORS = 1> DEVICE void run(const bf16* x, int rows) {
    if constexpr (STAGED) {
      wait_copies<0>();
      sync_block();  // The staged input is whole.
    } else {
      x += (u64)lesser(lane_index() / 4, rows - 1) * (VECTORS * Shape::COLS);
    }
    const int col = ((STAGED ? 0 : split * SPLIT_RECORDS) + first) * RECORD_COLS + lane_index() % 4 * 16;
    float sums[2][4] = {};  // Two chains hide the latency of the mma.
    const u8* ahead = span;
    NO_UNROLL for (int done = 0; done < count; done += DEPTH) {
      start_round(ahead, done);
      Words4 inputs[DEPTH][2];
      const auto load_inputs = [&](int d) {
        UNROLL for (int i = 0; i < 2; i++)
          inputs[d][i] = load_activations<STAGED ? SPLIT_COLS : Shape::COLS>(x, col + (done + d) * RECORD_COLS + 8 * i);
      };
      // Reads from L2 go out together; those from shared memory can wait until they are needed.
      UNROLL for (int d = 0; d < DEPTH; d++)
        if (!STAGED && (WHOLE_ROUNDS || done + d < count)) load_inputs(d);
      UNROLL for (int d = 0; d < DEPTH; d++) {
        if (!WHOLE_ROUNDS && done + d >= count) break;
        if (STAGED) load_inputs(d);
        u32 fragments[4][4];
        ring[d].decode(fragments);
        UNROLL for (int s = 0; s < 4; s++)
          mma(sums[s % 2], fragments[s], inputs[d][s / 2].w[s % 2 * 2], inputs[d][s / 2].w[s % 2 * 2 + 1]);
        refill(ahead, done, d);
      }
    }
    UNROLL for (int i = 0; i < 4; i++) {
      const int token = lane_index() % 4 * 2 + i % 2;
      if (token < ROWS) sum_of(warp_index(), token, i / 2 * 8 + lane_index() / 4) = (sums[0][i] + sums[1][i]) * outer[i / 2];
    }
    sync_block();  // Every warp's sums are there for the epilogue.
  }

  static DEVICE float& sum_of(int warp, int token, int lane) {
    return ((float*)(shared_memory() + Shape::SUMS_AT))[(warp * ROWS + token) * TILE_ROWS + lane];
  }

  // Slices add up in a fixed order.
  static DEVICE float total(int own_group, int group_tile, int token, int lane) {
    float sum = 0.0f;
    UNROLL for (int slice = 0; slice < Shape::SLICES; slice++)
      sum += sum_of((own_group * Shape::GROUP_TILES + group_tile) * Shape::SLICES + slice, token, lane);
    return sum;
  }
};
