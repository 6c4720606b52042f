// Sorts a prefill step's picks (row * CHOSEN + rank) by expert, and cuts each expert's run into batches for gemm.cuh.
//
// Each block reads the whole route, and sorts the picks of BLOCK_EXPERTS experts. It knows how many picks come before
// those, but not how many batches, so it starts where they would end at the latest. Unused batches have no tokens.
// The order within an expert depends on timing, but no token's result depends on its neighbours in a batch.
#pragma once
#include "fusion.cuh"

struct alignas(16) Batch { int expert, first, tokens; };

// The picks follow the batches in memory.
template <int MAX_BATCHES> DEVICE int* sorted_picks(Batch* batches) { return (int*)(batches + MAX_BATCHES); }

// A block has to read them all, so it keeps several loads in flight.
template <int THREADS, int EXPERTS, class Visit> DEVICE void for_each_pick(const i64* route, int picks, Visit visit) {
  constexpr int IN_FLIGHT = 16;
  for (int first = thread_index(); first < picks; first += IN_FLIGHT * THREADS) {
    int experts[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) experts[i] = clamp_index(route[lesser(first + i * THREADS, picks - 1)], EXPERTS);
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      if (first + i * THREADS < picks) visit(first + i * THREADS, experts[i]);
  }
}

template <int THREADS, int EXPERTS, int BLOCK_EXPERTS, int TOKENS, int MAX_BATCHES>
DEVICE void group_picks(const i64* route, int picks, Batch* batches) {
  pdl_launch_dependents();
  // The first count is of all earlier experts.
  u32* counts = (u32*)shared_memory();
  u32* cursors = counts + 1 + BLOCK_EXPERTS;
  const int first_expert = block_x() * BLOCK_EXPERTS, experts = lesser(BLOCK_EXPERTS, EXPERTS - first_expert);
  for (int own = thread_index(); own <= BLOCK_EXPERTS; own += THREADS) counts[own] = 0;
  pdl_wait();
  sync_block();
  u32 earlier = 0;
  for_each_pick<THREADS, EXPERTS>(route, picks, [&](int, int expert) {
    earlier += expert < first_expert;
    if ((u32)(expert - first_expert) < BLOCK_EXPERTS) atomic_add(&counts[1 + expert - first_expert], 1u);
  });
  earlier = warp_sum(earlier);
  if (lane_index() == 0) atomic_add(counts, earlier);
  sync_block();
  // After the experts' cursors come the start and the end of the block's unused batches.
  for (int own = thread_index(); own <= experts; own += THREADS) {
    int first = counts[0], batch = first / TOKENS + first_expert;
    for (int other = 0; other < own; other++) first += counts[1 + other], batch += ceil_div(counts[1 + other], TOKENS);
    cursors[own] = own < experts ? first : batch;
    if (own == experts) cursors[own + 1] = first_expert + own < EXPERTS ? first / TOKENS + first_expert + own : MAX_BATCHES;
    for (int done = 0; own < experts && done < (int)counts[1 + own]; done += TOKENS)
      batches[batch++] = {first_expert + own, first + done, lesser((int)counts[1 + own] - done, TOKENS)};
  }
  sync_block();
  for (int batch = cursors[experts] + thread_index(); batch < (int)cursors[experts + 1]; batch += THREADS) batches[batch].tokens = 0;
  int* sorted = sorted_picks<MAX_BATCHES>(batches);
  for_each_pick<THREADS, EXPERTS>(route, picks, [&](int pick, int expert) {
    if ((u32)(expert - first_expert) < BLOCK_EXPERTS) sorted[atomic_add(&cursors[expert - first_expert], 1u)] = pick;
  });
}
