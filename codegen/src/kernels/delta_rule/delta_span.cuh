// The gated delta rule on a few tokens of one sequence, of which only some will be kept. A block owns one head.
//
// The state stays in registers and is never written. Each token's update goes to a log instead, and `commit_updates`
// later applies those that were kept. Four lanes of a warp own one column, so the tokens follow one another with no
// barrier between them. Neighbouring lanes own the same keys, and so read the same words of shared memory.
//
// Shape: KEY_SIZE, VALUE_SIZE, DECAYS (1 or KEY_SIZE), HAS_DELTA, HEADS. A block has at least 4 VALUE_SIZE threads.
#pragma once
#include "fusion.cuh"

// The loop of the prologues and of the epilogue, in which the block takes STRIDE rows of the span at a time.
#define FOR_SPAN_ROWS(ROW, FIRST, END, STRIDE) NO_UNROLL for (int ROW = FIRST; ROW < END; ROW += STRIDE)

// S = diag(decay) S + key delta'. A log is [row][head].
template <class Shape> struct alignas(16) DeltaUpdate { float key[Shape::KEY_SIZE], delta[Shape::VALUE_SIZE], decay[Shape::DECAYS]; };

// A lane's share of one column of a head's state: every SLICES-th run of four keys.
template <class Shape> struct StateColumn {
  static constexpr int SLICES = 4, WARP_COLUMNS = WARP / SLICES, RUNS = Shape::KEY_SIZE / (4 * SLICES);
  float state[RUNS][4];

  static DEVICE int first_key(int run) { return 4 * (run * SLICES + lane_index() / WARP_COLUMNS); }

  // `column` is at the column's element in row 0 of the state.
  DEVICE void load(const float* column, bool exists) {
    UNROLL for (int i = 0; i < 4 * RUNS; i++) state[i / 4][i % 4] = exists ? column[(first_key(i / 4) + i % 4) * Shape::VALUE_SIZE] : 0.0f;
  }

  DEVICE void save(float* column) const {
    UNROLL for (int i = 0; i < 4 * RUNS; i++) column[(first_key(i / 4) + i % 4) * Shape::VALUE_SIZE] = state[i / 4][i % 4];
  }

  // The whole column's dot product with a vector.
  template <class T> DEVICE float project(const T* vector) const {
    float sums[4] = {}, four[4];
    UNROLL for (int run = 0; run < RUNS; run++) {
      load_lanes<4>(four, vector + first_key(run));
      UNROLL for (int i = 0; i < 4; i++) sums[i] += state[run][i] * four[i];
    }
    float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    UNROLL for (int mask = WARP_COLUMNS; mask < WARP; mask *= 2) sum += shuffle_xor(sum, mask);
    return sum;
  }

  // Takes in one token, and returns the column's delta. A decay that all rows share is left to the last pass.
  template <class T> DEVICE float update(const T* key, float value, float beta, const float* log_decay) {
    const float decay = Shape::DECAYS > 1 ? 1.0f : approx_exp(log_decay[0]);
    float four[4];
    if constexpr (Shape::DECAYS > 1) {
      UNROLL for (int run = 0; run < RUNS; run++) {
        load_lanes<4>(four, log_decay + first_key(run));
        UNROLL for (int i = 0; i < 4; i++) state[run][i] *= approx_exp(four[i]);
      }
    }
    const float delta = beta * (Shape::HAS_DELTA ? value - decay * project(key) : value);
    UNROLL for (int run = 0; run < RUNS; run++) {
      load_lanes<4>(four, key + first_key(run));
      UNROLL for (int i = 0; i < 4; i++) state[run][i] = decay * state[run][i] + four[i] * delta;
    }
    return delta;
  }
};

// The block's first THREADS threads log what all the columns of an update share.
template <int THREADS, class Shape, class T> DEVICE void log_key(DeltaUpdate<Shape>& update, const T* key, const float* log_decay) {
  for (int k = thread_index(); k < Shape::KEY_SIZE; k += THREADS) update.key[k] = widen(key[k]);
  for (int k = thread_index(); k < Shape::DECAYS; k += THREADS) update.decay[k] = approx_exp(log_decay[k]);
}

template <class Shape> struct DeltaSpan {
  using Column = StateColumn<Shape>;
  static constexpr int DK = Shape::KEY_SIZE, DV = Shape::VALUE_SIZE, WARP_COLUMNS = Column::WARP_COLUMNS;

  struct alignas(16) Token { float query[DK], key[DK], value[DV], output[DV], log_decay[Shape::DECAYS], beta[1]; };

  // By row of the step.
  Token* tokens;
  Column own;
  int column;

  // The state was last written by an earlier step, so this needs no wait for inputs.
  DEVICE DeltaSpan(const float* head_state, const Row& first)
      : tokens((Token*)shared_memory()), column(warp_index() * WARP_COLUMNS + lane_index() % WARP_COLUMNS) {
    own.load(head_state + column, column < DV && first.position > 0);
  }

  // Leaves each row's output in its `Token`. `log` is at the head's update for row 0.
  DEVICE void advance(int first_row, int end_row, DeltaUpdate<Shape>* log) {
    sync_block();  // The inputs are there.
    NO_UNROLL for (int row = first_row; row < end_row && column < DV; row++) {
      Token& token = tokens[row];
      const float delta = own.update(token.key, token.value[column], token.beta[0], token.log_decay);
      const float output = own.project(token.query);
      DeltaUpdate<Shape>& update = log[row * Shape::HEADS];
      if (lane_index() < WARP_COLUMNS) token.output[column] = output, update.delta[column] = delta;
      log_key<Column::SLICES * DV>(update, token.key, token.log_decay);
    }
    sync_block();  // The outputs are whole.
  }
};

// The row after the last of the span that starts at `first_row`. A loop with no bound would load one row after
// another, and makes the kernel spill on sm_120.
template <int MAX_ROWS> DEVICE int span_end(const Step* step, int first_row, int rows) {
  int end = first_row + 1;
  UNROLL for (int later = 1; later < MAX_ROWS; later++) {
    end += first_row + later < rows && step_row(step, first_row + later).span_first_row == first_row;
  }
  return end;
}

// Applies the first `count` updates of a span to one part of one head's state. `log` is at the span's first update. A
// thread owns ITEMS runs of 4 columns.
template <class Shape, int THREADS, int ITEMS>
DEVICE void commit_updates(float* states, const DeltaUpdate<Shape>* log, const Step* step, int first_row, int count, int block) {
  constexpr int QUADS = Shape::VALUE_SIZE / 4, ALL = Shape::KEY_SIZE * QUADS, PARTS = ceil_div(ALL, THREADS * ITEMS);
  const int head = block / PARTS, first = block % PARTS * THREADS * ITEMS + thread_index();
  const Row at = step_row(step, first_row);
  Floats4* state = (Floats4*)states + ((u64)at.sequence * Shape::HEADS + head) * ALL;
  const auto item = [&](int i) { return lesser(first + i * THREADS, ALL - 1); };
  Floats4 own[ITEMS];
  UNROLL for (int i = 0; i < ITEMS; i++) own[i] = at.position > 0 && first + i * THREADS < ALL ? state[item(i)] : Floats4{};
  NO_UNROLL for (int row = 0; row < count; row++) {
    const DeltaUpdate<Shape>& update = log[row * Shape::HEADS + head];
    UNROLL for (int i = 0; i < ITEMS; i++) {
      const float key = update.key[item(i) / QUADS], decay = update.decay[item(i) / QUADS % Shape::DECAYS];
      const Floats4 delta = ((const Floats4*)update.delta)[item(i) % QUADS];
      UNROLL for (int c = 0; c < 4; c++) own[i].f[c] = decay * own[i].f[c] + key * delta.f[c];
    }
  }
  UNROLL for (int i = 0; i < ITEMS; i++) {
    if (first + i * THREADS < ALL) state[item(i)] = own[i];
  }
}
