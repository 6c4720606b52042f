// The cache of offloaded experts, steered on the device.
//
// Every expert always has a readable address: its slot if it has one, and otherwise its home in host memory. So the
// cache changes speed and never a result, and any number of slots works.
#pragma once
#include "replay_route.cuh"
#include "section.cuh"

// Experts are numbered across all banks.
struct ExpertCache {
  u64* addresses;    // [expert]
  const u64* homes;  // [expert]
  int* slot_of;      // [expert], or -1
  int* owner;        // [slot], or -1
  u32* last_used;    // [slot]: a reading of the clock
  u8* pool;          // [slot][slot_bytes]
  u64 slot_bytes, slots;
  u64 hits, misses, missed_bytes;
  u32 clock;  // counts launches of assign_slots; wrapping only blurs the order of eviction for a while
};

struct ExpertCopy { const Words4* from; Words4* to; };
struct alignas(16) ExpertCopies { u64 count; };  // The copies follow it in memory.

DEVICE ExpertCopy* copy_list(ExpertCopies* copies) { return (ExpertCopy*)(copies + 1); }

DEVICE int load_coherent(const int* global) { return (int)load_coherent((const u32*)global); }

// Each thread finds the least recently used of every THREADS-th slot. Thread n gets the n-th oldest of those, or -1.
template <int THREADS> DEVICE int rank_victims(const ExpertCache& cache, u32 now, u32* ages, int* ranked) {
  constexpr int IN_FLIGHT = 16;
  const int slots = (int)cache.slots;
  u32 oldest = 0;
  int slot = -1;
  for (int first = thread_index(); first < slots; first += IN_FLIGHT * THREADS) {
    u32 age[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      age[i] = first + i * THREADS < slots ? now - load_coherent(cache.last_used + first + i * THREADS) : 0;
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      if (age[i] > oldest) oldest = age[i], slot = first + i * THREADS;
  }
  ages[thread_index()] = oldest;
  sync_block();
  int rank = 0;
  for (int other = 0; other < THREADS; other++) rank += ages[other] > oldest || (ages[other] == oldest && other < thread_index());
  ranked[rank] = slot;
  sync_block();
  return ranked[thread_index()];
}

// One block. It ranks the victims while the router still runs: the launch that follows a fetch lets no later one start
// before that fetch has ended, so the cache is at rest. No miss evicts an expert of the same step.
template <int THREADS, int EXPERTS, int EXPERT_BYTES, class Route>
DEVICE void assign_slots(ExpertCache* shared_cache, const u64* bank, Route route, int picks, ExpertCopies* copies) {
  release_next();
  u32* ages = (u32*)shared_memory();
  int* ranked = (int*)(ages + THREADS);
  int* free_in_warp = ranked + THREADS;
  u32* missed = (u32*)(free_in_warp + WARP);
  u32* times_picked = missed + 1;
  int* slot_of = (int*)(times_picked + EXPERTS);
  int* missing = slot_of + EXPERTS;

  const ExpertCache cache = *shared_cache;
  const int first_expert = (int)(bank - cache.addresses);
  const u32 now = load_coherent(&shared_cache->clock) + 1;
  const u64 first_home = cache.homes[first_expert];
  for (int expert = thread_index(); expert < EXPERTS; expert += THREADS)
    times_picked[expert] = 0, slot_of[expert] = load_coherent(cache.slot_of + first_expert + expert);
  if (thread_index() == 0) *missed = 0;
  const int victim = rank_victims<THREADS>(cache, now, ages, ranked);
  const int evicted = victim < 0 ? -1 : load_coherent(cache.owner + victim);
  const u64 evicted_home = evicted < 0 ? 0 : cache.homes[evicted];

  await_inputs();
  for (int pick = thread_index(); pick < picks; pick += THREADS) {
    const int expert = clamp_index(route(pick), EXPERTS);
    if (atomic_add(times_picked + expert, 1u) > 0) continue;
    if (slot_of[expert] >= 0) cache.last_used[slot_of[expert]] = now;
    else missing[atomic_add(missed, 1u)] = expert;
  }
  sync_block();
  const bool in_bank = evicted >= first_expert && evicted < first_expert + EXPERTS;
  const bool is_free = victim >= 0 && !(in_bank && times_picked[evicted - first_expert] > 0);
  const u32 free_lanes = ballot(is_free);
  if (lane_index() == 0) free_in_warp[warp_index()] = count_ones(free_lanes);
  sync_block();
  int turn = count_ones(free_lanes & ((1u << lane_index()) - 1)), all_free = 0;
  UNROLL for (int warp = 0; warp < THREADS / WARP; warp++) {
    if (warp < warp_index()) turn += free_in_warp[warp];
    all_free += free_in_warp[warp];
  }
  if (is_free && turn < (int)*missed) {
    const int expert = first_expert + missing[turn];
    u8* to = cache.pool + victim * cache.slot_bytes;
    if (evicted >= 0) cache.slot_of[evicted] = -1, cache.addresses[evicted] = evicted_home;
    cache.owner[victim] = expert;
    cache.last_used[victim] = now;
    cache.slot_of[expert] = victim;
    cache.addresses[expert] = (u64)to;
    copy_list(copies)[turn] = {(const Words4*)(first_home + (u64)missing[turn] * EXPERT_BYTES), (Words4*)to};
  }
  if (thread_index() == 0) {
    copies->count = lesser((int)*missed, all_free);
    shared_cache->clock = now;
    atomic_add(&shared_cache->hits, (u64)(picks - *missed));
    atomic_add(&shared_cache->misses, (u64)*missed);
    atomic_add(&shared_cache->missed_bytes, (u64)*missed * EXPERT_BYTES);
  }
}

// All blocks share each copy, with several loads in flight per thread to cover the latency of PCIe.
template <int THREADS, int EXPERT_BYTES>
DEVICE void fetch_experts(ExpertCopies* copies) {
  constexpr int WORDS = EXPERT_BYTES / sizeof(Words4), IN_FLIGHT = 4;
  release_next();
  await_inputs();
  const int stride = blocks_x() * THREADS;
  for (int c = 0; c < (int)copies->count; c++) {
    const ExpertCopy copy = copy_list(copies)[c];
    for (int first = block_x() * THREADS + thread_index(); first < WORDS; first += IN_FLIGHT * stride) {
      Words4 words[IN_FLIGHT];
      UNROLL for (int i = 0; i < IN_FLIGHT; i++)
        if (first + i * stride < WORDS) words[i] = load_streaming(copy.from + first + i * stride);
      UNROLL for (int i = 0; i < IN_FLIGHT; i++)
        if (first + i * stride < WORDS) copy.to[first + i * stride] = words[i];
    }
  }
}
