// The part of delta_chunk.cuh that carries the state from chunk to chunk.
//
// Columns of the state are independent. A block owns COLUMNS of one head, and a warp keeps 16 of them in f32 registers
// for the whole span. Everything is transposed, so that each matmul's result is the next one's left operand and never
// leaves the warp. That chain is all that takes time, so it runs in the upper half of the block, while the lower half
// fills a ring of DEPTH chunks of inputs and writes the outputs.
#pragma once
#include "delta_chunk.cuh"

namespace delta_scan {
using namespace delta_chunk;

template <class S>
struct Inputs {
  static constexpr int MOVERS = S::THREADS / 2;
  static constexpr bool BY_CHANNEL = S::DECAYS > 1;
  // The state is read with the first keys and written with the last. They differ only in their decay by channel.
  Tile<CHUNK, S::KEY_SIZE> query, keys[1 + BY_CHANNEL];
  Tile<CHUNK, S::COLUMNS> value;
  Tile<CHUNK, CHUNK> solve, mix;
  Decays<S> decays;

  DEVICE void fetch(const Args& args, int chunk, int head, int first_column) {
    const int row = chunk * CHUNK, rows = (int)args.rows - row;
    const ChunkFactors<S>& factors = factors_of<S>(args, chunk, head);
    const bf16* values = args.value + ((i64)row * S::HEADS + head) * S::VALUE_SIZE + first_column;
    if constexpr (BY_CHANNEL) {
      copy_tile<MOVERS, S::KEY_SIZE>(query, factors.query_from_start[0], S::KEY_SIZE, CHUNK);
      if (S::HAS_DELTA) copy_tile<MOVERS, S::KEY_SIZE>(keys[0], factors.key_from_start[0], S::KEY_SIZE, CHUNK);
      copy_tile<MOVERS, S::KEY_SIZE>(keys[1], factors.key_to_end[0], S::KEY_SIZE, CHUNK);
    } else {
      copy_tile<MOVERS, S::KEY_SIZE>(query, args.query + key_offset<S>(row, head), S::KEY_HEADS * S::KEY_SIZE, rows);
      copy_tile<MOVERS, S::KEY_SIZE>(keys[0], args.key + key_offset<S>(row, head), S::KEY_HEADS * S::KEY_SIZE, rows);
    }
    copy_tile<MOVERS, S::COLUMNS>(value, values, S::HEADS * S::VALUE_SIZE, rows);
    if (S::HAS_DELTA) copy_tile<MOVERS, CHUNK>(solve, factors.solve[0], CHUNK, CHUNK);
    copy_tile<MOVERS, CHUNK>(mix, factors.mix[0], CHUNK, CHUNK);
    constexpr int PIECES = sizeof(Decays<S>) / 16;
    UNROLL for (int first = 0; first < PIECES; first += MOVERS) {
      const int piece = first + thread_index();
      if (piece < PIECES) copy_async((Words4*)&decays + piece, (const Words4*)&factors.decays + piece);
    }
  }
};

template <class S>
DEVICE int own_column() { return 16 * warp_index() - S::COLUMNS; }

// Sixteen columns by a chunk's rows.
typedef float Panel[CHUNK / 8][4];

// For a panel, or for the state.
template <int ROWS>
DEVICE void scale_rows(float (&panel)[ROWS / 8][4], const float (&factors)[ROWS]) {
  UNROLL for (int n = 0; n < ROWS / 8; n++) {
    const Words2 pair = *(const Words2*)&factors[8 * n + fragment_column()];
    UNROLL for (int i = 0; i < 4; i++) panel[n][i] *= bits_float(pair.w[i % 2]);
  }
}

// sum += lower times panel, for a lower triangular matrix.
DEVICE void add_triangular(Panel& sum, const Tile<CHUNK, CHUNK>& lower, const Panel& panel) {
  UNROLL for (int k = 0; k < CHUNK / 8; k += 2) {
    u32 a[4];
    to_operand(a, panel[k], panel[k + 1]);
    UNROLL for (int n = k; n < CHUNK / 8; n += 2) multiply_transposed(sum[n], sum[n + 1], a, lower, 8 * n, 8 * k);
  }
}

// Advances the warp's columns by a chunk, and leaves their outputs in place of their values.
template <class S>
DEVICE void advance(float (&state)[S::KEY_SIZE / 8][4], Inputs<S>& in) {
  const int lane = lane_index(), column = own_column<S>();
  constexpr bool BY_CHANNEL = Inputs<S>::BY_CHANNEL;
  Panel error = {}, output = {}, solved = {};
  Panel& delta = S::HAS_DELTA ? solved : error;
  UNROLL for (int k = 0; k < S::KEY_SIZE / 8; k += 2) {
    u32 a[4];
    to_operand(a, state[k], state[k + 1]);
    UNROLL for (int n = 0; n < CHUNK / 8; n += 2) {
      if (S::HAS_DELTA) multiply_transposed(error[n], error[n + 1], a, in.keys[0], 8 * n, 8 * k);
      multiply_transposed(output[n], output[n + 1], a, in.query, 8 * n, 8 * k);
    }
  }
  if constexpr (!BY_CHANNEL) {
    if (S::HAS_DELTA) scale_rows(error, in.decays.from_start);
    scale_rows(output, in.decays.from_start);
  }
  UNROLL for (int n = 0; n < CHUNK / 8; n += 2) {
    u32 values[4];
    load_matrices_transposed(values, &in.value.at[8 * n + lane / 16 * 8 + lane % 8][column + lane / 8 % 2 * 8]);
    UNROLL for (int i = 0; i < 4; i++) {
      float* pair = &error[n + i / 2][i % 2 * 2];
      pair[0] = low_bf16(values[i]) - pair[0];
      pair[1] = high_bf16(values[i]) - pair[1];
    }
  }
  if (S::HAS_DELTA) add_triangular(delta, in.solve, error);
  add_triangular(output, in.mix, delta);

  if constexpr (BY_CHANNEL) {
    scale_rows(state, in.decays.whole_chunk);
  } else {
    scale_rows(delta, in.decays.to_end);
    const float decay = in.decays.from_start[CHUNK - 1];
    UNROLL for (int n = 0; n < S::KEY_SIZE / 8; n++) {
      UNROLL for (int i = 0; i < 4; i++) state[n][i] *= decay;
    }
  }
  UNROLL for (int k = 0; k < CHUNK / 8; k += 2) {
    u32 a[4];
    to_operand(a, delta[k], delta[k + 1]);
    UNROLL for (int n = 0; n < S::KEY_SIZE / 8; n += 2) multiply(state[n], state[n + 1], a, in.keys[BY_CHANNEL], 8 * k, 8 * n);
  }
  sync_warp();  // Every lane has read the values that the outputs replace.
  UNROLL for (int n = 0; n < CHUNK / 8; n++) {
    UNROLL for (int i = 0; i < 4; i++) {
      store(&in.value.at[8 * n + fragment_column() + i % 2][column + fragment_row() + i / 2 * 8], output[n][i]);
    }
  }
}

template <class S>
DEVICE void run(const Args& args) {
  static_assert(S::DEPTH * sizeof(Inputs<S>) <= S::SHARED_BYTES && S::DEPTH >= 2, "");
  Inputs<S>* ring = (Inputs<S>*)shared_memory();
  pdl_launch_dependents();
  const Row span = args.step_rows[0];
  const int head = block_y(), first_column = block_x() * S::COLUMNS, chunks = ceil_div((int)args.rows, CHUNK);
  pdl_wait();

  const bool moves = thread_index() < Inputs<S>::MOVERS;
  const auto fetch = [&](int chunk) {
    if (chunk < chunks) ring[chunk % S::DEPTH].fetch(args, chunk, head, first_column);
    commit_copies();
  };
  // A thread reads the same pieces of the tile that its next fetch overwrites.
  const auto write_out = [&](int chunk) {
    bf16* output = args.output + ((i64)chunk * CHUNK * S::HEADS + head) * S::VALUE_SIZE + first_column;
    UNROLL for (int first = 0; first < CHUNK; first += 16) {
      const int row = first + thread_index() / (S::COLUMNS / 8), column = thread_index() % (S::COLUMNS / 8) * 8;
      const Words4 piece = *(const Words4*)&ring[chunk % S::DEPTH].value.at[row][column];
      if (chunk * CHUNK + row < args.rows) *(Words4*)(output + row * S::HEADS * S::VALUE_SIZE + column) = piece;
    }
  };
  float* saved = args.state + ((i64)span.sequence * S::HEADS + head) * S::KEY_SIZE * S::VALUE_SIZE;
  saved += fragment_column() * S::VALUE_SIZE + first_column + own_column<S>() + fragment_row();
  const auto element = [&](int n, int i) { return saved + (8 * n + i % 2) * S::VALUE_SIZE + i / 2 * 8; };
  float state[S::KEY_SIZE / 8][4];
  UNROLL for (int n = 0; n < S::KEY_SIZE / 8; n++) {
    UNROLL for (int i = 0; i < 4; i++) state[n][i] = !moves && span.position > 0 ? *element(n, i) : 0.0f;
  }

  NO_UNROLL for (int chunk = 1 - S::DEPTH; chunk <= chunks; chunk++) {
    // After the barrier this chunk has arrived, and the one before it holds its outputs.
    sync_block();
    if (moves) {
      if (chunk > 0) write_out(chunk - 1);
      fetch(chunk + S::DEPTH - 1);
      wait_copies<S::DEPTH - 2>();
    } else if (chunk >= 0 && chunk < chunks) {
      advance(state, ring[chunk % S::DEPTH]);
    }
  }
  if (moves) return;
  UNROLL for (int n = 0; n < S::KEY_SIZE / 8; n++) {
    UNROLL for (int i = 0; i < 4; i++) *element(n, i) = state[n][i];
  }
}

}  // namespace delta_scan
