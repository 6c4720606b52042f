// What the host tells the kernels about a step. It is uploaded before the step's first launch.
#pragma once
#include "simt.cuh"

constexpr int MAX_SPANS = 8;

// Consecutive rows that continue one sequence from position `start`.
struct Span { int first_row, rows, sequence, start; };

struct Draw { float temperature; u32 top_k; float top_p, min_p; u64 seed; };

struct alignas(16) Row { int token, position, sequence, span_first_row; };

// The rows follow it in memory.
struct alignas(16) Step {
  Span spans[MAX_SPANS];
  Draw draws[MAX_SPANS];
};

DEVICE Row step_row(const Step* step, int row) { return ((const Row*)(step + 1))[row]; }

// Where a position lives in a paged pool, counted in tokens. `pages` is [sequence][PAGES_PER_SEQUENCE].
template <int PAGE_TOKENS, int PAGES_PER_SEQUENCE>
DEVICE u32 paged_token(const u32* pages, int sequence, int position) {
  return pages[sequence * PAGES_PER_SEQUENCE + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
}
