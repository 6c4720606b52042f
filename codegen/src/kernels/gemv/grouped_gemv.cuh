// A GEMV for many rows with experts of their own, which reads an expert once for every eight rows that picked it.
//
// Every pick (row * CHOSEN + rank) has blocks. Each looks through the route: if its pick is its expert's first, ninth
// and so on, it takes that pick and the next seven as the columns of the mma, and otherwise it leaves. So no launch has
// to sort the picks. A warp multiplies WARP_TILES whole tiles one after another, and its ring runs on from one tile
// into the next. The block's tiles are [group][group_tile].
//
// Shape: that of Gemv, with no splits or slices and with GROUPS as those of one pick, and WARP_TILES, EXPERTS, CHOSEN,
// PICKS_PER_VECTOR (CHOSEN if a row's picks share their input, or else 1), STAGED (whether the inputs fit shared memory).
#pragma once
#include "gemv.cuh"

template <class Shape> struct GroupedGemv : Gemv<Shape> {
  using Base = Gemv<Shape>;
  using Format = typename Shape::Format;
  using Base::ring, Base::first_group;
  static constexpr int RECORDS = Base::RECORDS, DEPTH = Shape::DEPTH, GROUP_TILES = Shape::GROUP_TILES, COLUMNS = Shape::ROWS;
  static constexpr int PICK_BLOCKS = ceil_div(Shape::GROUPS, Shape::BLOCK_GROUPS);
  static constexpr int SUM_PITCH = Shape::BLOCK_GROUPS * GROUP_TILES * TILE_ROWS + 4;
  // Sixteen bytes of padding put the even pieces of two neighbouring vectors in different banks.
  static constexpr int STAGED_COLS = RECORDS * RECORD_COLS, INPUT_PITCH = STAGED_COLS + 8;
  // A pointer to a span can then move on with each round. Otherwise it stays at the tile's first.
  static constexpr bool ROUND_IS_SPANS = DEPTH % Base::SPAN == 0;

  struct Batch { int picks[COLUMNS], count; };

  const i64* route;
  int pick, all_picks, expert;
  // The warp's tiles that exist, and its first.
  int tiles, first_tile;
  const u8* first_matrix;
  int matrix_offsets[GROUP_TILES];

  static DEVICE Batch& batch() { return *(Batch*)shared_memory(); }

  // A row group's picks lie along x.
  DEVICE GroupedGemv(int block, int first_row, int rows)
      : Base(0), pick(first_row * Shape::CHOSEN + block / PICK_BLOCKS), all_picks(rows * Shape::CHOSEN) {
    first_group = block % PICK_BLOCKS * Shape::BLOCK_GROUPS, first_tile = warp_index() * Shape::WARP_TILES;
    tiles = lesser(Shape::WARP_TILES, lesser(Shape::BLOCK_GROUPS, Shape::GROUPS - first_group) * GROUP_TILES - first_tile);
  }

  DEVICE int expert_of(int other) const { return clamp_index(route[other], Shape::EXPERTS); }

  // Whether the block's pick starts a batch. All its warps find the same.
  DEVICE bool leads(const i64* own_route) {
    constexpr int IN_FLIGHT = 4;
    route = own_route, expert = expert_of(pick);
    u32 earlier = 0;
    NO_UNROLL for (int first = 0; first < pick; first += IN_FLIGHT * WARP) {
      UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
        const int other = first + i * WARP + lane_index();
        earlier += (expert_of(lesser(other, pick)) == expert) & (other < pick);
      }
    }
    return warp_sum(earlier) % COLUMNS == 0;
  }

  // For one warp.
  DEVICE void list_picks() const {
    constexpr int IN_FLIGHT = 4;
    int count = 0;
    NO_UNROLL for (int first = pick; first < all_picks && count < COLUMNS; first += IN_FLIGHT * WARP) {
      int experts[IN_FLIGHT];
      UNROLL for (int i = 0; i < IN_FLIGHT; i++) experts[i] = expert_of(lesser(first + i * WARP + lane_index(), all_picks - 1));
      UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
        const int other = first + i * WARP + lane_index();
        const bool joins = other < all_picks && experts[i] == expert;
        const u32 lanes = ballot(joins);
        const int place = count + count_ones(lanes & ((1u << lane_index()) - 1));
        if (joins && place < COLUMNS) batch().picks[place] = other;
        count += count_ones(lanes);
      }
    }
    if (lane_index() == 0) batch().count = lesser(count, COLUMNS);
  }

  DEVICE const u8* matrix_of(int own) const {
    int offset = 0;
    // A choice would be compiled as an index into this object, which puts all of it in local memory.
    UNROLL for (int i = 1; i < GROUP_TILES; i++) offset += ((first_tile + own) % GROUP_TILES == i) * matrix_offsets[i];
    return first_matrix + offset;
  }

  DEVICE int tile_of(int own) const { return first_group + (first_tile + own) / GROUP_TILES; }
  DEVICE const u8* span_of(int own) const { return matrix_of(own) + record_offset<Format>((u64)tile_of(own) * RECORDS); }

  DEVICE void start(const u8* const (&matrices)[GROUP_TILES]) {
    first_matrix = matrices[0];
    UNROLL for (int i = 0; i < GROUP_TILES; i++) matrix_offsets[i] = (int)(matrices[i] - matrices[0]);
    if (tiles > 0) {
      UNROLL for (int d = 0; d < DEPTH; d++) ring[d].load(span_of(0), d);
    }
    if (warp_index() == 0) list_picks();
    sync_block();  // The batch is listed.
  }

  static DEVICE const bf16* vector_of(const bf16* x, int column) {
    return x + (u64)(batch().picks[column] / Shape::PICKS_PER_VECTOR) * Shape::COLS;
  }

  static DEVICE bf16* staged(int column) { return (bf16*)(shared_memory() + Shape::INPUT_AT) + column * INPUT_PITCH; }

  static DEVICE void stage(const bf16* x) {
    constexpr int PIECES = STAGED_COLS / 8;
    NO_UNROLL for (int piece = thread_index(); piece < batch().count * PIECES; piece += Shape::THREADS) {
      const int column = piece / PIECES, col = piece % PIECES * 8;
      const bf16* from = vector_of(x, column);
      if constexpr (Shape::COLS % 8 == 0) copy_async(staged(column) + col, from + lesser(col, Shape::COLS - 8), col < Shape::COLS);
      else *(Words4*)(staged(column) + col) = load_activations<Shape::COLS>(from, col);
    }
    commit_copies();
    wait_copies<0>();
    sync_block();  // The staged inputs are whole.
  }

  DEVICE void run(const bf16* x) {
    if constexpr (Shape::STAGED) stage(x);
    // Absent columns repeat the last one.
    const int column = lesser(lane_index() / 4, batch().count - 1);
    const bf16* vector = Shape::STAGED ? staged(column) : vector_of(x, column);
    NO_UNROLL for (int own = 0; own < tiles; own++) {
      const u8* from = span_of(own);
      float outer[2], sums[2][4] = {};  // Two chains hide the latency of the mma.
      UNROLL for (int half = 0; half < 2; half++) outer[half] = Format::outer(matrix_of(own), tile_of(own) * TILE_ROWS + half * 8 + lane_index() / 4);
      NO_UNROLL for (int done = 0; done < RECORDS; done += DEPTH) {
        const int next = done + DEPTH < RECORDS ? done + DEPTH : 0;
        const bool refills = next > 0 || own + 1 < tiles;
        from = next > 0 ? from + record_offset<Format>(ROUND_IS_SPANS ? DEPTH : 0) : span_of(own + 1);
        Base::share_scales();
        UNROLL for (int d = 0; d < DEPTH; d++) {
          if (Base::WHOLE_ROUNDS || done + d < RECORDS) multiply(sums, ring[d], vector, done + d);
          if (refills && (Base::WHOLE_ROUNDS || next + d < RECORDS)) ring[d].load(from, (ROUND_IS_SPANS ? 0 : next) + d);
        }
      }
      UNROLL for (int i = 0; i < 4; i++)
        sum_of(first_tile + own, lane_index() % 4 * 2 + i % 2, i / 2 * 8 + lane_index() / 4) = (sums[0][i] + sums[1][i]) * outer[i / 2];
    }
    sync_block();  // Every warp's sums are there for the epilogue.
  }

  static DEVICE void multiply(float (&sums)[2][4], const Record<Format>& record, const bf16* vector, int number) {
    Words4 inputs[2];
    UNROLL for (int i = 0; i < 2; i++)
      inputs[i] = load_activations<Shape::STAGED ? STAGED_COLS : Shape::COLS>(vector, number * RECORD_COLS + lane_index() % 4 * 16 + 8 * i);
    u32 fragments[4][4];
    record.decode(fragments);
    UNROLL for (int s = 0; s < 4; s++) mma(sums[s % 2], fragments[s], inputs[s / 2].w[s % 2 * 2], inputs[s / 2].w[s % 2 * 2 + 1]);
  }

  static DEVICE float& sum_of(int tile, int column, int lane) {
    return ((float*)(shared_memory() + Shape::SUMS_AT))[column * SUM_PITCH + tile * TILE_ROWS + lane];
  }

  static DEVICE float total(int own_group, int group_tile, int column, int lane) { return sum_of(own_group * GROUP_TILES + group_tile, column, lane); }
};
