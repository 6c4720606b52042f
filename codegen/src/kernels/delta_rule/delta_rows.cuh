// The gated delta rule for the spans of a prefill step that decode: single rows, and rows with drafts.
//
// A block owns COLUMNS of one head of one span. Four lanes of a warp own one column and keep it in registers, so rows
// follow one another with no barrier. A single row writes the new state. Rows with drafts leave the state as it is, and
// write their updates to the rollback log, for `commit_updates`.
#pragma once
#include "delta_chunk.cuh"
#include "delta_span.cuh"

namespace delta_rows {

struct Args {
  const Step* step;
  u8* log;
  const bf16* query;
  const bf16* key;
  const bf16* value;
  const float* beta;
  const float* log_decay;
  float* state;
  bf16* output;
};

template <class S>
DEVICE void run(const Args& args) {
  static_assert(S::THREADS == StateColumn<S>::SLICES * S::COLUMNS, "");
  constexpr int PARTS = S::VALUE_SIZE / S::COLUMNS, WARP_COLUMNS = StateColumn<S>::WARP_COLUMNS;
  pdl_launch_dependents();
  const SpanRows span = step_spans(args.step)[block_y()];
  const bool is_logged = span.first_log_row >= 0;
  if (span.rows > 1 && !is_logged) return;

  const int head = block_x() / PARTS, part = block_x() % PARTS;
  const int column = part * S::COLUMNS + warp_index() * WARP_COLUMNS + lane_index() % WARP_COLUMNS;
  const Row first = step_row(args.step, span.first_row);
  float* saved = args.state + ((i64)first.sequence * S::HEADS + head) * S::KEY_SIZE * S::VALUE_SIZE + column;
  // An earlier step wrote this sequence's state, so loading it needs no wait.
  StateColumn<S> own;
  own.load(saved, first.position > 0);
  pdl_wait();

  NO_UNROLL for (int token = 0; token < span.rows; token++) {
    const int row = span.first_row + token;
    const i64 gate = (i64)row * S::HEADS + head, keys_at = delta_chunk::key_offset<S>(row, head);
    const bf16* key = args.key + keys_at;
    const float* log_decay = args.log_decay + gate * S::DECAYS;
    const float delta = own.update(key, widen(args.value[gate * S::VALUE_SIZE + column]), args.beta[gate], log_decay);
    const float output = own.project(args.query + keys_at);
    if (lane_index() < WARP_COLUMNS) store(args.output + gate * S::VALUE_SIZE + column, output);
    if (!is_logged) continue;

    DeltaUpdate<S>& update = ((DeltaUpdate<S>*)args.log)[(span.first_log_row + token) * S::HEADS + head];
    if (lane_index() < WARP_COLUMNS) update.delta[column] = delta;
    if (part == 0) log_key<S::THREADS>(update, key, log_decay);
  }
  if (!is_logged) own.save(saved);
}

}  // namespace delta_rows
