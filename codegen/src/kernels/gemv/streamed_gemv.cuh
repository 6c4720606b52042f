// A GEMV of one row in a persistent kernel, whose weights wait in `weight_ring.cuh`.
//
// A chunk is one slice of K of one tile, with up to DEPTH records. A block's chunks are [group][group_tile][slice], so
// their sums lie as those of Gemv's warps do. The producer and the consumers run the same generated code to find a
// tile's matrix: one lane for each tile in the producer, and one thread for each of its rows in the consumers.
//
// Shape: that of Gemv, with a staged input and slices that start on a span.
#pragma once
#include "gemv.cuh"
#include "weight_ring.cuh"

template <class Shape> struct StreamedTiles : Gemv<Shape> {
  using Base = Gemv<Shape>;
  static constexpr int MAX_TILES = Shape::BLOCK_GROUPS * Shape::GROUP_TILES, DEPTH = Shape::DEPTH, SLICES = Shape::SLICES;
  static_assert(MAX_TILES * TILE_ROWS <= Shape::THREADS && DEPTH % Base::SPAN == 0, "");

  int tiles;  // of the block

  DEVICE StreamedTiles(int block, int tile) : Base(block) {
    tiles = lesser(Shape::BLOCK_GROUPS, Shape::GROUPS - Base::first_group) * Shape::GROUP_TILES;
    tile = lesser(tile, tiles - 1);
    Base::group = Base::first_group + tile / Shape::GROUP_TILES, Base::group_tile = tile % Shape::GROUP_TILES;
  }

  static DEVICE int records_of(int slice) { return Base::SPLIT_RECORDS % DEPTH == 0 ? DEPTH : lesser(DEPTH, Base::SPLIT_RECORDS - slice * DEPTH); }
};

template <class Shape> struct GemvFeed : StreamedTiles<Shape> {
  using Base = StreamedTiles<Shape>;
  using Format = typename Shape::Format;
  static constexpr int CHUNK_BYTES = Shape::DEPTH / Base::SPAN * ((Base::SPAN - 1) * Format::OWN_BYTES + Format::RECORD_BYTES);

  Producer& producer;

  DEVICE GemvFeed(int block, Producer& producer) : Base(block, lane_index()), producer(producer) {}

  DEVICE void start(const u8* matrix, int tile) {
    const u64 own = (u64)matrix + record_offset<Format>((u64)tile * Base::RECORDS + Base::split * Base::SPLIT_RECORDS);
    NO_UNROLL for (int first = 0, chunks = Base::tiles * Shape::SLICES; first < chunks; first += Producer::BATCH) {
      const u32 chunk = first + lane_index(), turn = chunk / Shape::SLICES % WARP, slice = chunk % Shape::SLICES;
      const u8* from = (const u8*)((u64)shuffle((u32)(own >> 32), turn) << 32 | shuffle((u32)own, turn)) + slice * CHUNK_BYTES;
      producer.request<CHUNK_BYTES>(lesser(Producer::BATCH, chunks - first), from, record_offset<Format>(Base::records_of(slice)));
    }
  }
};

template <class Shape> struct StreamedGemv : StreamedTiles<Shape> {
  using Base = StreamedTiles<Shape>;
  using Format = typename Shape::Format;
  using Base::DEPTH, Base::SLICES;
  static constexpr int MAX_CHUNKS = Base::MAX_TILES * SLICES;

  // What the warp that takes a chunk must know of its tile. These follow the sums.
  struct Tile {
    float outer[TILE_ROWS];
    int input;
  };

  float own_outer;

  DEVICE explicit StreamedGemv(int block) : Base(block, thread_index() / TILE_ROWS) {}

  DEVICE void start(const u8* matrix, int tile) { own_outer = Format::outer(matrix, tile * TILE_ROWS + thread_index() % TILE_ROWS); }

  // `x` is the staged vector of the thread's tile. `multiply(records, count, inputs, sums)` gives a chunk's two sums to
  // the first lane of each four.
  template <class Multiply> DEVICE void take_chunks(const bf16* x, Multiply multiply) {
    Tile* tiles = (Tile*)&Base::sum_of(MAX_CHUNKS, 0, 0);
    if (thread_index() < Base::MAX_TILES * TILE_ROWS) {
      tiles[thread_index() / TILE_ROWS].outer[thread_index() % TILE_ROWS] = own_outer;
      if (thread_index() % TILE_ROWS == 0) tiles[thread_index() / TILE_ROWS].input = (int)(x - Base::staged());
    }
    const u32 earlier = control().earlier_chunks, chunks = Base::tiles * SLICES;
    if (thread_index() == 0) control().next_chunk = Persistent::WARPS;
    wait_copies<0>();
    sync_threads<WITHIN_TASK>(Shape::THREADS);  // The staged input, the table and `tiles` are whole.
    if (thread_index() == 0) control().earlier_chunks = earlier + chunks;
    // A scheduler favours some of its warps. With fixed turns, the others' chunks would hold up the ring.
    const auto next_chunk = [] { return shuffle(lane_index() == 0 ? atomic_add(&control().next_chunk, 1u) : 0u, 0); };
    NO_UNROLL for (u32 chunk = warp_index(); chunk < chunks; chunk = MAX_CHUNKS > Persistent::WARPS ? next_chunk() : chunks) {
      const Tile& tile = tiles[chunk / SLICES];
      const int slice = chunk % SLICES, count = Base::records_of(slice);
      const bf16* inputs = Base::staged() + tile.input + slice * DEPTH * RECORD_COLS;
      const RingSlot slot(earlier + chunk);
      slot.await_filled();
      Record<Format> records[DEPTH];
      // Those past `count` too: registers that might be unwritten would count as live throughout the kernel.
      UNROLL for (int d = 0; d < DEPTH; d++) records[d].template load<false>(slot.bytes(), d);
      slot.release();
      float sums[2];
      multiply(records, count, inputs, sums);
      UNROLL for (int half = 0; half < 2; half++) {
        const int row = half * 8 + lane_index() / 4;
        if (lane_index() % 4 == 0) Base::sum_of(chunk, 0, row) = sums[half] * tile.outer[row];
      }
    }
    sync_threads<WITHIN_TASK>(Shape::THREADS);  // Every chunk's sums are there for the epilogue.
  }

  DEVICE void run_scaling_sums(const bf16* x) {
    take_chunks(x, [](const Record<Format> (&records)[DEPTH], int count, const bf16* inputs, float (&totals)[2]) {
      ScaledSums<Format> sums;
      UNROLL for (int d = 0; d < DEPTH; d++) {
        if (d >= count) break;
        if (d % 2 == 0) sums.load_inputs(inputs + (d + (d + 1 < count ? sums.own_record() : 0)) * RECORD_COLS);
        sums.add(records[d], d % 2, Base::table());
      }
      UNROLL for (int half = 0; half < 2; half++) totals[half] = sums.total(half);
    });
  }

  template <bool STAGED> DEVICE void run(const bf16* x, int) {
    take_chunks(x, [](const Record<Format> (&records)[DEPTH], int count, const bf16* inputs, float (&totals)[2]) {
      float sums[2][4] = {};  // Two chains hide the latency of the mma.
      UNROLL for (int d = 0; d < DEPTH; d++) {
        if (d >= count) break;
        const Words4* own = (const Words4*)(inputs + d * RECORD_COLS) + lane_index() % 4 * 2;
        const Words4 both[2] = {own[0], own[1]};
        u32 fragments[4][4];
        records[d].decode(fragments);
        UNROLL for (int s = 0; s < 4; s++) mma(sums[s % 2], fragments[s], both[s / 2].w[s % 2 * 2], both[s / 2].w[s % 2 * 2 + 1]);
      }
      UNROLL for (int half = 0; half < 2; half++) totals[half] = sums[0][2 * half] + sums[1][2 * half];
    });
  }
};
