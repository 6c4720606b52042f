// GEMM: a matrix times many tokens, on tensor cores.
//
// A block takes TOKENS tokens, and each of its warps takes WARP_TILES weight tiles across all of them, so a weight is
// decoded once for every TOKENS tokens. Packed records and activations pass through stages in shared memory. The
// sums then take their place there, so that the epilogue's stores are coalesced.
//
// With WGMMA, four warps multiply together and asynchronously, which overlaps with decoding. Only sm_90 can,
// and only with an INTERLEAVED input, which is already in the order of the mma.
//
// Shape: Format, COLS, WARPS, WARP_TILES, TOKENS, PIPELINE_BYTES, INTERLEAVED, WGMMA.
#pragma once
#include "decode.cuh"
#include "fusion.cuh"

// Absent tokens are left out in runs of this many.
constexpr int TOKEN_RUN = 32;

// The epilogue's loop. A warp takes every WARPS-th token, a batch at a time, and FIRST is declared as the batch's first.
// STRIDE is the tokens of a batch times WARPS.
#define FOR_TOKEN_BATCHES(FIRST, TOKENS, STRIDE) NO_UNROLL for (int FIRST = warp_index(); FIRST < TOKENS; FIRST += STRIDE)

// Where a thread's result of that number lies among a token's. Threads take RUN neighbouring ones in turn.
template <int RUN> DEVICE int result_group(int number) { return (number / RUN * WARP + lane_index()) * RUN / TILE_ROWS; }
template <int RUN> DEVICE int result_lane(int number) { return lane_index() * RUN % TILE_ROWS + number % RUN; }

// A short prompt is spread over all the blocks along y, so that it still fills the card.
template <int TOKENS> DEVICE int tokens_per_block(int rows) {
  return lesser(TOKENS, ceil_div(rows, blocks_y() * TOKEN_RUN) * TOKEN_RUN);
}

template <class Shape> struct Gemm {
  using Format = typename Shape::Format;
  static constexpr int TILES = Shape::WARP_TILES, TOKENS = Shape::TOKENS;
  static constexpr int RECORDS = (Shape::COLS + RECORD_COLS - 1) / RECORD_COLS, TOKEN_BYTES = 2 * RECORD_COLS;
  static constexpr bool NARROW = Format::BITS < 16;
  static constexpr int SUM_PITCH = Shape::WARPS * TILES * TILE_ROWS + 4;
  // A warp copies its own tokens, four at a time.
  static constexpr int WARP_TOKENS = TOKENS / Shape::WARPS, ROUNDS = WARP_TOKENS / 4;

  // The stages for USED tokens. Fewer leave room for more stages, which a block with little to multiply needs to hide latency.
  // An operand of `wgmma` must start on a multiple of 1,024 bytes.
  template <int USED> struct Pipeline {
    static constexpr int BYTES = (USED * TOKEN_BYTES + Shape::WARPS * TILES * Format::RECORD_BYTES + 1023) / 1024 * 1024;
    static constexpr int STAGES = Shape::PIPELINE_BYTES / BYTES < 8 ? Shape::PIPELINE_BYTES / BYTES : 8;

    static DEVICE u8* after(u8* stage) { return stage == shared_memory() + (STAGES - 1) * BYTES ? shared_memory() : stage + BYTES; }

    static DEVICE u8* own_record(u8* stage, int own) {
      return stage + USED * TOKEN_BYTES + (warp_index() * TILES + own) * Format::RECORD_BYTES;
    }
  };

  const u8* matrices[TILES];
  int tiles[TILES];
  // What this lane copies next, and to which stage.
  const u8* weights[TILES];
  const bf16* x;
  u32 starts[ROUNDS];
  int fetched = 0;
  u8* filling = shared_memory();

  DEVICE void set_tile(int own, const u8* matrix, int tile) {
    matrices[own] = matrix, tiles[own] = tile;
    weights[own] = matrix + record_offset<Format>((u64)tile * RECORDS) + 16 * lane_index();
  }

  // One of a token's eight pieces of 16 bytes. The swizzle spreads eight tokens over all the banks.
  static DEVICE Words4* piece(u8* stage, u32 token, u32 number) {
    return (Words4*)(stage + token * TOKEN_BYTES) + (number ^ token % 8);
  }

  static DEVICE int copied_token(int round) { return warp_index() * WARP_TOKENS + round * 4 + lane_index() / 8; }

  template <int USED> DEVICE void fetch() {
    if (fetched < RECORDS) {
      const int col = fetched * RECORD_COLS + lane_index() % 8 * 8;
      UNROLL for (int round = 0; round < ROUNDS; round++) {
        Words4* to = piece(filling, copied_token(round), lane_index() % 8);
        if (USED < TOKENS && warp_index() * WARP_TOKENS >= USED) break;
        if constexpr (Shape::COLS % RECORD_COLS == 0) copy_async(to, x + (starts[round] + col));
        else if constexpr (Shape::COLS % 8 == 0) copy_async(to, x + (starts[round] + lesser(col, Shape::COLS - 8)), col < Shape::COLS);
        else *to = load_activations<Shape::COLS>(x + starts[round], col);
      }
      // The lanes beyond a record's own bytes copy what its span shares, which follows the span's later records.
      const int later = SPAN_RECORDS<Format> - 1 - (fetched & (SPAN_RECORDS<Format> - 1));
      UNROLL for (int own = 0; own < TILES; own++) {
        UNROLL for (int first = 0; first < Format::RECORD_BYTES; first += 16 * WARP) {
          const bool is_shared = first + 16 * WARP > Format::OWN_BYTES && first + 16 * lane_index() >= Format::OWN_BYTES;
          if (first + 16 * WARP <= Format::RECORD_BYTES || first + 16 * lane_index() < Format::RECORD_BYTES)
            copy_async(Pipeline<USED>::own_record(filling, own) + first + 16 * lane_index(), weights[own] + first + (is_shared ? later * Format::OWN_BYTES : 0));
        }
        weights[own] += later == 0 ? Format::RECORD_BYTES : Format::OWN_BYTES;
      }
      fetched++, filling = Pipeline<USED>::after(filling);
    }
    commit_copies();
  }

  template <int USED> static DEVICE void load_records(Record<Format> (&packed)[TILES], u8* stage) {
    UNROLL for (int own = 0; own < TILES; own++) packed[own].load_staged(Pipeline<USED>::own_record(stage, own));
  }

  // The second operand for eight tokens and two steps.
  static DEVICE void load_inputs(u32 (&b)[4], u8* stage, int first_token, int half) {
    // The swizzle repeats every eight tokens. Unless it is told so, the compiler keeps an address for each eight.
    u8* eight = stage + first_token * TOKEN_BYTES;
    if constexpr (Shape::INTERLEAVED) {
      load_matrices(b, piece(eight, lane_index() % 8, 4 * half + lane_index() / 8));
    } else {
      const Words4 own = *piece(eight, lane_index() / 4, lane_index() % 4 * 2 + half);
      UNROLL for (int i = 0; i < 4; i++) b[i] = own.w[i];
    }
  }

  // `vector_of(token)` says which row of `input` a token reads. Absent tokens repeat the last one.
  template <class VectorOf> DEVICE void run(const bf16* input, int tokens, VectorOf vector_of) {
    x = input;
    UNROLL for (int round = 0; round < ROUNDS; round++)
      starts[round] = (u32)vector_of(lesser(copied_token(round), tokens - 1)) * Shape::COLS;
    if constexpr (!Shape::WGMMA) run_warps<TOKENS>(tokens);
    // For so few tokens, plain mma takes less time than the waits and fences of `wgmma`.
    else if (tokens <= TOKEN_RUN) run_warps<TOKEN_RUN>(tokens);
    else run_wgmma<TOKENS>(tokens);
  }

  template <int USED> DEVICE void run_warps(int tokens) {
    using Own = Pipeline<USED>;
    constexpr int STAGES = Own::STAGES;
    NO_UNROLL for (int record = 0; record < STAGES - 1; record++) fetch<USED>();
    float sums[TILES][USED / 8][4] = {};
    u8* stage = shared_memory();
    NO_UNROLL for (int record = 0; record < RECORDS; record++, stage = Own::after(stage)) {
      wait_copies<STAGES - 2>();
      sync_block();  // This stage has landed, and everyone has left the one that is refilled next.
      fetch<USED>();
      Record<Format> packed[TILES];
      // Half a record at a time, since the sums leave few registers for decoded or wide weights.
      UNROLL for (int half = 0; half < 2; half++) {
        if (half == 0 || !NARROW) load_records<USED>(packed, stage);
        u32 fragments[TILES][4][4];
        UNROLL for (int own = 0; own < TILES; own++) packed[own].decode(fragments[own]);
        UNROLL for (int first = 0; first < USED / 8; first += 2) {
          if (first > 0 && first * 8 % TOKEN_RUN == 0 && first * 8 >= tokens) break;
          u32 b[2][4];
          UNROLL for (int n = 0; n < 2; n++) load_inputs(b[n], stage, (first + n) * 8, half);
          UNROLL for (int s = 0; s < 2; s++)
            UNROLL for (int n = 0; n < 2; n++)
              UNROLL for (int own = 0; own < TILES; own++)
                mma(sums[own][first + n], fragments[own][2 * half + s], b[n][2 * s], b[n][2 * s + 1]);
        }
      }
    }
    publish(sums);
  }

  // The width of a `wgmma` is fixed in the instruction, so each number of runs has a loop of its own.
  template <int USED> DEVICE void run_wgmma(int tokens) {
    if constexpr (USED > 2 * TOKEN_RUN) {
      if (tokens <= USED - TOKEN_RUN) return run_wgmma<USED - TOKEN_RUN>(tokens);
    }
    using Own = Pipeline<USED>;
    constexpr int STAGES = Own::STAGES;
    NO_UNROLL for (int record = 0; record < STAGES - 2; record++) fetch<USED>();
    float sums[TILES][USED / 8][4] = {};
    u8* stage = shared_memory();
    NO_UNROLL for (int record = 0; record < RECORDS; record++, stage = Own::after(stage)) {
      wait_copies<STAGES - 3>();
      fence_for_group_mma();
      sync_warp();  // A warp copies its own weights, so it can decode them before the block's tokens are all there.
      Record<Format> packed[TILES];
      if (NARROW) load_records<USED>(packed, stage);
      UNROLL for (int half = 0; half < 2; half++) {
        // This half's registers are free after the wait, while the other half's `wgmma` runs. Nothing may fill them
        // earlier, and wide weights go straight into them, so those are even loaded only now.
        wait_group_mma<1>();
        if (!NARROW) load_records<USED>(packed, stage);
        u32 fragments[TILES][4][4];
        UNROLL for (int own = 0; own < TILES; own++) {
          if (NARROW) packed[own].hold_codes();
          packed[own].decode(fragments[own]);
        }
        UNROLL for (int own = 0; own < TILES; own++)
          UNROLL for (int s = 2 * half; s < 2 * half + 2; s++) hold(fragments[own][s]);
        // Now this stage is whole. A `wgmma` may still read the stage before it, but none reads the one before that.
        if (half == 0) sync_block();
        begin_group_mma();
        UNROLL for (int s = 2 * half; s < 2 * half + 2; s++)
          UNROLL for (int own = 0; own < TILES; own++) group_mma(sums[own], fragments[own][s], stage, s);
        commit_group_mma();
        if (half == 0) fetch<USED>();
      }
    }
    wait_group_mma<0>();
    UNROLL for (int own = 0; own < TILES; own++)
      UNROLL for (int n = 0; n < USED / 8; n++) hold(sums[own][n]);
    publish(sums);
  }

  template <int EIGHTS> DEVICE void publish(const float (&sums)[TILES][EIGHTS][4]) const {
    float outer[TILES][2];
    UNROLL for (int own = 0; own < TILES; own++)
      UNROLL for (int half = 0; half < 2; half++)
        outer[own][half] = Format::outer(matrices[own], tiles[own] * TILE_ROWS + half * 8 + lane_index() / 4);
    sync_block();  // The stages are no longer read.
    UNROLL for (int own = 0; own < TILES; own++)
      UNROLL for (int n = 0; n < EIGHTS; n++)
        UNROLL for (int i = 0; i < 4; i++)
          total(warp_index() * TILES + own, n * 8 + lane_index() % 4 * 2 + i % 2, i / 2 * 8 + lane_index() / 4) =
              sums[own][n][i] * outer[own][i / 2];
    sync_block();  // The epilogue reads other warps' sums.
  }

  // The block's tiles are [group][tile of the group].
  static DEVICE float& total(int tile, int token, int lane) {
    return ((float*)shared_memory())[token * SUM_PITCH + tile * TILE_ROWS + lane];
  }
};
