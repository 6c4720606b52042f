// Reads the tables of a `Step`, which the host uploads before the step's first launch. No kernel of the step writes
// them, so they may be read before `pdl_wait`.
#pragma once
#include "abi.cuh"

DEVICE Row step_row(const Step* step, int row) { return ((const Row*)(step + 1))[row]; }

DEVICE const SpanRows* step_spans(const Step* step) { return (const SpanRows*)((const u8*)step + step->spans_offset); }

// For a grid whose y has ROWS blocks for each span, which count back from its last row. -1 before its first row.
template <int ROWS> DEVICE int row_from_span_end(const Step* step) {
  const SpanRows span = step_spans(step)[block_y() / ROWS];
  const int back = block_y() % ROWS;
  return back < span.rows ? span.first_row + span.rows - 1 - back : -1;
}

DEVICE const Sampling* step_samplings(const Step* step) {
  return (const Sampling*)((const u8*)step + step->samplings_offset);
}

// Where a position lives in a paged KV cache, counted in tokens. `pages` is [sequence][PAGES_PER_SEQUENCE].
template <int PAGE_TOKENS, int PAGES_PER_SEQUENCE>
DEVICE u32 paged_token(const u32* pages, int sequence, int position) {
  return pages[sequence * PAGES_PER_SEQUENCE + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
}

// The same in the cache of a window, which is a ring of ENTRIES tokens for each sequence.
template <int ENTRIES>
DEVICE u32 ring_token(int sequence, int position) {
  return (u32)sequence * ENTRIES + (u32)position % greater(ENTRIES, 1);
}
