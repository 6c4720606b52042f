// The cache of offloaded experts, steered on the device.
//
// Every expert always has a readable address: its slot if it has one, and otherwise its home in host memory. So the
// cache changes speed and never a result, and any number of slots works.
#pragma once
#include "simt.cuh"

// Experts are numbered across all banks.
struct ExpertCache {
  u64* addresses;    // [expert]
  const u64* homes;  // [expert]
  int* slot_of;      // [expert], or -1
  int* owner;        // [slot], or -1
  u64* last_used;    // [slot], at first 0
  u8* pool;          // [slot][slot_bytes]
  u64 slot_bytes, slots;
  u64 clock, hits, misses;  // at first 0
};

struct ExpertCopy { const Words4* from; Words4* to; };
struct alignas(16) ExpertCopies { u64 count; };  // The copies follow it in memory.

DEVICE ExpertCopy* copy_list(ExpertCopies* copies) { return (ExpertCopy*)(copies + 1); }

// The least recently used slot that this step does not need, or -1. All threads get the answer.
template <int THREADS>
DEVICE int choose_victim(const ExpertCache& cache, u64 now, u32* scratch) {
  // Ages saturate, which only blurs the order of slots that are billions of steps old.
  u32 oldest = 0, slot = ~0u;
  for (int s = thread_index(); s < (int)cache.slots; s += THREADS) {
    const u32 age = (u32)lesser<u64>(now - cache.last_used[s], 0xFFFFFFFFull);
    if (age > oldest) oldest = age, slot = s;
  }
  u32 best = warp_max(oldest);
  slot = warp_min(oldest == best ? slot : ~0u);
  if (lane_index() == 0) scratch[warp_index()] = best, scratch[WARP + warp_index()] = slot;
  sync_block();
  const bool held = lane_index() < THREADS / WARP;
  oldest = held ? scratch[lane_index()] : 0;
  best = warp_max(oldest);
  return (int)warp_min(held && oldest == best ? scratch[WARP + lane_index()] : ~0u);
}

// One block. Marks the hits first, so that no miss evicts an expert of the same step.
template <int THREADS, int EXPERTS>
DEVICE void assign_slots(ExpertCache* shared_cache, const u64* bank, const i64* route, int picks, ExpertCopies* copies) {
  release_next();
  await_inputs();
  const ExpertCache cache = *shared_cache;
  const int first_expert = (int)(bank - cache.addresses);
  const u64 now = cache.clock + 1;
  u32* scratch = (u32*)shared_memory();
  int* missing = (int*)(scratch + 2 * WARP);
  for (int i = thread_index(); i < picks; i += THREADS) {
    const int expert = first_expert + (int)lesser<i64>(greater<i64>(route[i], 0), EXPERTS - 1);
    const int slot = cache.slot_of[expert];
    if (slot >= 0) cache.last_used[slot] = now;
    missing[i] = slot < 0 ? expert : -1;
  }
  sync_block();
  int fetched = 0, missed = 0;
  for (int i = 0; i < picks; i++) {
    const int expert = missing[i];
    bool wanted = expert >= 0;
    for (int j = 0; wanted && j < i; j++) wanted = missing[j] != expert;
    if (!wanted) continue;
    missed++;
    const int slot = choose_victim<THREADS>(cache, now, scratch);
    if (slot >= 0 && thread_index() == 0) {
      const int evicted = cache.owner[slot];
      if (evicted >= 0) cache.slot_of[evicted] = -1, cache.addresses[evicted] = cache.homes[evicted];
      u8* to = cache.pool + slot * cache.slot_bytes;
      cache.owner[slot] = expert;
      cache.last_used[slot] = now;
      cache.slot_of[expert] = slot;
      cache.addresses[expert] = (u64)to;
      copy_list(copies)[fetched] = {(const Words4*)cache.homes[expert], (Words4*)to};
    }
    fetched += slot >= 0;
    sync_block();  // The next search must see this slot as taken, and reuses the scratch.
  }
  if (thread_index() == 0) {
    copies->count = fetched;
    shared_cache->clock = now;
    shared_cache->hits = cache.hits + picks - missed;
    shared_cache->misses = cache.misses + missed;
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
