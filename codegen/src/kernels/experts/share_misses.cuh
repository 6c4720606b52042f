// Shares a layer's misses out between the link and the CPU. `expert_cache.cuh` says what the three kinds are.
#pragma once
#include "simt.cuh"

// Room for the later matrices of some divided experts, which are the bytes from FIRST_BYTES on. An expert's address here
// is that of its start, so its first bytes lie over other experts', and the launch that reads them uses the CPU's sums.
template <int COUNT, int FIRST, int EXPERT_BYTES> struct ExpertLanding {
  static constexpr int EXPERTS = COUNT, FIRST_BYTES = FIRST, LATER_BYTES = EXPERT_BYTES - FIRST;
  const u8* start;

  DEVICE const u8* expert(int number) const { return start + (u64)number * LATER_BYTES; }
  DEVICE bool holds(const u8* address) const { return (u64)address - (u64)start < (u64)EXPERTS * LATER_BYTES; }
};

// The CPU takes the remaining misses whole.
struct MissShares { int fetches, divided; };

// Times are in units of the link's for one expert.
struct MissCosts {
  // The part of an expert that the first launch reads, the CPU's time for an expert, and that of a request by itself.
  float first_part, cpu, trip;
  // The evicted expert crosses too, or the host stages the new one. Reads and writes take the link in turns.
  bool fetches_twice;

  DEVICE float time(int misses, MissShares shares) const {
    const int first_on_cpu = misses - shares.fetches, later_on_cpu = first_part < 1.0f ? first_on_cpu - shares.divided : 0;
    const auto on_cpu = [&](int experts, float part) { return experts > 0 ? trip + cpu * part * experts : 0.0f; };
    // The CPU's later launches wait for the first one, which ends only with the link's last byte.
    const float link = (fetches_twice ? 2 : 1) * shares.fetches + (1.0f - first_part) * shares.divided;
    return greater(link, on_cpu(first_on_cpu, first_part)) + on_cpu(later_on_cpu, 1.0f - first_part);
  }
};

// The shares, up to `most`, with which the layer ends soonest. A warp calls this together, and all warps find the same.
DEVICE MissShares share_misses(int misses, MissShares most, MissCosts costs, u32 now) {
  // An expert that stays out of the cache will miss again. Under synthetic routing, 0.3 to 0.4 gives the shortest steps.
  constexpr float LATER_MISSES = 0.35f;
  // A fast CPU would take every lone miss, and the cache would never learn them. A slow one would never be timed again.
  constexpr u32 GOLDEN_RATIO = 0x9E3779B9u, FETCH_SHARE = 16, PROBE_SHARE = 256;
  // The shares take the place of a time's last bits, so that one reduction finds both.
  constexpr u32 DIVIDED_BITS = 3, SHARE_BITS = 12;
  const u32 lot = now * GOLDEN_RATIO;
  most.fetches = lesser(most.fetches, ~lot < ~0u / PROBE_SHARE ? misses - 1 : misses);
  u32 best = ~0u;
  for (int fetches = (lot < ~0u / FETCH_SHARE ? lesser(most.fetches, 1) : 0) + lane_index() / 8; fetches <= most.fetches; fetches += WARP / 8) {
    const int divided = lesser(lane_index() % 8, lesser(most.divided, misses - fetches));
    const float time = costs.time(misses, {fetches, divided}) + LATER_MISSES * (misses - fetches);
    best = lesser(best, float_bits(time) >> SHARE_BITS << SHARE_BITS | fetches << DIVIDED_BITS | divided);
  }
  best = warp_min(best) % (1u << SHARE_BITS);
  return {(int)(best >> DIVIDED_BITS), (int)(best % (1u << DIVIDED_BITS))};
}
