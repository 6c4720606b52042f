// Stands a recorded choice of experts in for the router's, so that random weights can meet a cache as real ones do.
#pragma once
#include "step.cuh"

// `trace` is a count of rows and then [row][CHOSEN]. A token takes the row of its position, wrapping round.
template <int CHOSEN> DEVICE i64 traced_expert(const u32* trace, const Step* step, int pick) {
  return trace[1 + (u32)step_row(step, pick / CHOSEN).position % trace[0] * CHOSEN + pick % CHOSEN];
}
