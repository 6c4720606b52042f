// The cache of offloaded experts, managed on the device.
//
// An expert's address is its slot if it has one, and otherwise a copy in pinned memory, so any number of slots works.
// Where that copy may be missing or may move, the host is asked for it. A miss is either fetched into a slot by kernels,
// or left to the CPU, which gives it the address `stand_in`. Without the CPU, one that finds no slot is read over the link.
//
// A miss can also be *divided*: the CPU does its first launch, while the link brings the other matrices to a `Landing`,
// where the later launches find them. That keeps both busy with a single miss, and takes only one trip to the host.
//
// The CPU's experts stay out of the cache. Bringing them in afterwards on the copy engine saves a sixth of the misses,
// but slows the CPU and the polling so much that an H100 decodes a quarter more slowly.
#pragma once
#include "replay_route.cuh"
#include "host_requests.cuh"
#include "share_misses.cuh"

DEVICE ExpertCopy* copy_list(ExpertCache* cache) { return (ExpertCopy*)(cache + 1); }
// Those that a GEMV's own blocks finish, which include the divided experts'.
DEVICE int late_copy_count(const ExpertCache* cache) { return (int)(load_coherent(&cache->copy_count) + load_coherent(&cache->divided_count)); }

DEVICE int load_coherent(const int* global) { return (int)load_coherent((const u32*)global); }
DEVICE u64 load_coherent(const u64* global) { return load_coherent((const u32*)global) | (u64)load_coherent((const u32*)global + 1) << 32; }

// Each thread finds the least recently used of every THREADS-th slot. Thread n gets the n-th oldest of those, or -1.
template <int THREADS> DEVICE int rank_victims(const u32* last_used, SlotRange slots, u32 now, u32* ages, int* ranked) {
  constexpr int IN_FLIGHT = 16;
  u32 oldest = 0;
  int slot = -1;
  for (int first = slots.first + thread_index(); first < slots.end; first += IN_FLIGHT * THREADS) {
    u32 age[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      age[i] = first + i * THREADS < slots.end ? now - load_coherent(last_used + first + i * THREADS) : 0;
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

// What a block's threads must agree on.
struct Tally { u32 misses, failed, cpu_picks; float cpu_cost; };

// One block. It ranks the victims while the router still runs: the launch that follows a fetch lets no later one start
// before that fetch has ended, so the cache is at rest. No miss evicts an expert of the same layer.
template <int THREADS, int EXPERTS, int EXPERT_BYTES, class Route, class Work, class Landing>
DEVICE void assign_slots(ExpertCache* shared_cache, const u64* bank, Route route, int picks, const Work& work, Landing landing) {
  constexpr bool WITH_CPU = Work::TURN > 0;
  pdl_launch_dependents();
  u32* ages = (u32*)shared_memory();
  int* ranked = (int*)(ages + THREADS);
  int* free_in_warp = ranked + THREADS;
  Tally& tally = *(Tally*)(free_in_warp + WARP);
  u32* times_picked = (u32*)(&tally + 1);
  int* slot_of = (int*)(times_picked + EXPERTS);
  int* missing = slot_of + EXPERTS;

  const ExpertCache cache = *shared_cache;
  const int first_expert = (int)(bank - cache.addresses);
  const u32 now = load_coherent(&shared_cache->clock) + 1, number = load_coherent(&shared_cache->number) + REQUEST_STEP;
  const u64 first_host_address = cache.host_addresses[first_expert];
  for (int expert = thread_index(); expert < EXPERTS; expert += THREADS)
    times_picked[expert] = 0, slot_of[expert] = load_coherent(cache.slot_of + first_expert + expert);
  if (thread_index() == 0) tally = {0, 0, 0, bits_float(load_coherent((const u32*)&shared_cache->cpu_cost))};
  const int victim = rank_victims<THREADS>(cache.last_used, cache.size_class[first_expert], now, ages, ranked);
  const int evicted = victim < 0 ? -1 : load_coherent(cache.owner + victim);
  const u64 victim_address = victim < 0 ? 0 : cache.slot_addresses[victim];
  const u64 evicted_host_address = evicted < 0 ? 0 : cache.host_addresses[evicted];

  pdl_wait();
  if (thread_index() == THREADS - 1) tally.failed = load_coherent(&shared_cache->failed);
  for (int pick = thread_index(); pick < picks; pick += THREADS) {
    const int expert = clamp_index(route(pick), EXPERTS), slot = slot_of[expert];
    if (atomic_add(times_picked + expert, 1u) > 0) continue;
    if (slot < 0) missing[atomic_add(&tally.misses, 1u)] = expert;
    else cache.last_used[slot] = now;
  }
  sync_block();
  const int misses = (int)tally.misses;
  if (thread_index() == 0) {
    shared_cache->clock = now, shared_cache->copy_count = shared_cache->divided_count = shared_cache->held_experts = 0;
    shared_cache->cpu_pick_count = shared_cache->later_pick_count = 0;
    atomic_add(&shared_cache->hits, (u64)(picks - misses));
    atomic_add(&shared_cache->misses, (u64)misses);
  }
  const auto leave_unread = [&] {
    for (int miss = thread_index(); miss < misses; miss += THREADS) cache.addresses[first_expert + missing[miss]] = (u64)cache.stand_in;
  };
  if (misses == 0 || tally.failed) return leave_unread();

  const bool in_bank = evicted >= first_expert && evicted < first_expert + EXPERTS;
  const bool is_free = victim >= 0 && (cache.is_frozen ? evicted < 0 : !(in_bank && times_picked[evicted - first_expert] > 0));
  const u32 free_lanes = ballot(is_free);
  if (lane_index() == 0) free_in_warp[warp_index()] = count_ones(free_lanes);
  sync_block();
  int turn = count_ones(free_lanes & ((1u << lane_index()) - 1)), all_free = 0;
  UNROLL for (int warp = 0; warp < THREADS / WARP; warp++) {
    if (warp < warp_index()) turn += free_in_warp[warp];
    all_free += free_in_warp[warp];
  }
  const int most = lesser(misses, all_free);
  MissShares shares = {most, 0};
  if constexpr (WITH_CPU) {
    const int most_divided = cache.is_frozen || misses > THREADS ? 0 : Landing::EXPERTS;
    const MissCosts costs = {(float)Landing::FIRST_BYTES / EXPERT_BYTES, tally.cpu_cost, cache.trip_bytes / EXPERT_BYTES, first_host_address == 0};
    shares = share_misses(misses, {most, most_divided}, costs, now);
  }
  const int fetches = shares.fetches, divided = shares.divided, whole = WITH_CPU ? fetches : misses, over_link = whole + divided;
  const bool asks_for_sources = over_link > 0 && first_host_address == 0, posts = first_host_address == 0 || whole < misses;
  const auto host_address = [&](int miss) { return (const u8*)(first_host_address + (u64)missing[miss] * EXPERT_BYTES); };

  if (is_free && turn < fetches) {
    const int expert = first_expert + missing[turn];
    if (evicted >= 0) cache.slot_of[evicted] = -1, cache.addresses[evicted] = evicted_host_address;
    cache.owner[victim] = expert, cache.last_used[victim] = now, cache.slot_of[expert] = victim, cache.addresses[expert] = victim_address;
    copy_list(shared_cache)[turn] = {host_address(turn), (u8*)victim_address, nullptr};
    if (posts) cache.host_misses[turn] = {missing[turn], evicted};
  }
  if (thread_index() == 0) {
    shared_cache->copy_count = shared_cache->doubtful_copies = fetches, shared_cache->divided_count = divided;
    if (cache.limit_fs) shared_cache->held_since_ns = clock_ns(), shared_cache->held_experts = whole;
    atomic_add(&shared_cache->cpu_misses, (u64)(misses - whole));
    atomic_add(&shared_cache->fetched_bytes, (u64)over_link * EXPERT_BYTES - (u64)divided * Landing::FIRST_BYTES);
  }
  if (!posts) return;

  for (int miss = fetches + thread_index(); miss < misses; miss += THREADS) {
    cache.host_misses[miss] = {missing[miss], -1};
    if (!WITH_CPU) continue;
    const u8* address = cache.stand_in;
    if (miss < over_link) address = landing.expert(miss - fetches), copy_list(shared_cache)[miss] = {host_address(miss), (u8*)address, nullptr};
    cache.addresses[first_expert + missing[miss]] = (u64)address, slot_of[missing[miss]] = -2 - miss;
  }
  if constexpr (WITH_CPU) {
    sync_block();  // `slot_of` tells the CPU's misses from all others.
    if (warp_index() == 0) {
      int count = 0;
      for (int first = 0; first < picks; first += WARP) {
        const int pick = first + lane_index(), miss = pick < picks ? -2 - slot_of[clamp_index(route(pick), EXPERTS)] : -1;
        const u32 lanes = ballot(miss >= 0);
        const int at = count + count_ones(lanes & ((1u << lane_index()) - 1));
        if (miss >= 0) cache.cpu_picks[at] = {pick, miss}, cache.host_picks[at] = {pick, miss};
        count += count_ones(lanes);
      }
      if (lane_index() == 0) tally.cpu_picks = count;
    }
    sync_block();
    work.template write<THREADS>(cache, (int)tally.cpu_picks);
  }
  if (thread_index() == 0) {
    HostRequest& request = *cache.request;
    request.first_expert = first_expert, request.misses = misses, request.fetches = fetches, request.divided = divided;
    request.cpu_picks = shared_cache->cpu_pick_count = tally.cpu_picks;
    if (over_link < misses) shared_cache->later_pick_count = tally.cpu_picks;
    shared_cache->number = number;
  }
  post_request(cache, number + (tally.cpu_picks > 0));
  if (!asks_for_sources) return;

  if (thread_index() == 0) {
    tally.failed = !poll_host(shared_cache, number);
    if (tally.failed) shared_cache->copy_count = shared_cache->divided_count = 0;
    if (cache.limit_fs) shared_cache->held_since_ns = clock_ns();
  }
  sync_block();
  if (tally.failed) return leave_unread();
  const auto load_address = [](const void* host) { return load_volatile((const u32*)host) | (u64)load_volatile((const u32*)host + 1) << 32; };
  for (int miss = thread_index(); miss < over_link; miss += THREADS) {
    const u64 from = load_address(&cache.sources[miss].from), write_back = load_address(&cache.sources[miss].write_back);
    if (!WITH_CPU && miss >= fetches) cache.addresses[first_expert + missing[miss]] = from;
    else copy_list(shared_cache)[miss].from = (const u8*)from, copy_list(shared_cache)[miss].write_back = (u8*)write_back;
  }
}

// Bytes BEGIN to END of each copy. All blocks share each, with several loads in flight to cover the latency of PCIe.
// A word that is written back has been read by the same thread, so the two may swap places.
template <int THREADS, int BLOCKS, int IN_FLIGHT, int BEGIN, int END>
DEVICE void copy_experts(ExpertCache* cache, int block) {
  constexpr int WORDS = END / sizeof(Words4), STRIDE = BLOCKS * THREADS, OLD_IN_FLIGHT = 4;
  static_assert(IN_FLIGHT % OLD_IN_FLIGHT == 0, "");
  const int divided = BEGIN > 0 ? (int)load_coherent(&cache->divided_count) : 0, count = (int)load_coherent(&cache->copy_count) + divided;
  const u64 held_bytes = (u64)load_coherent(&cache->held_experts) * END + (u64)divided * (END - BEGIN), limit_fs = cache->limit_fs;
  NO_UNROLL for (int c = 0; c < count; c++) {
    const ExpertCopy copy = copy_list(cache)[c];
    NO_UNROLL for (int first = BEGIN / 16 + block * THREADS + thread_index(); first < WORDS; first += IN_FLIGHT * STRIDE) {
      Words4 words[IN_FLIGHT];
      UNROLL for (int i = 0; i < IN_FLIGHT; i++)
        words[i] = first + i * STRIDE < WORDS ? load_streaming((const Words4*)copy.from + first + i * STRIDE) : Words4{};
      // Old words are read a few at a time too. One by one, they would leave the link idle.
      UNROLL for (int some = 0; some < IN_FLIGHT; some += OLD_IN_FLIGHT) {
        Words4 old[OLD_IN_FLIGHT] = {};
        UNROLL for (int i = some; i < some + OLD_IN_FLIGHT; i++)
          if (copy.write_back && first + i * STRIDE < WORDS) old[i - some] = ((const Words4*)copy.to)[first + i * STRIDE];
        UNROLL for (int i = some; i < some + OLD_IN_FLIGHT; i++) {
          if (first + i * STRIDE >= WORDS) break;
          ((Words4*)copy.to)[first + i * STRIDE] = words[i];
          if (copy.write_back) ((Words4*)copy.write_back)[first + i * STRIDE] = old[i - some];
        }
      }
    }
  }
  if (limit_fs == 0 || held_bytes == 0 || block > 0 || thread_index() > 0) return;
  const u64 until_ns = load_coherent(&cache->held_since_ns) + (u64)((float)held_bytes * (float)limit_fs * 1e-6f);
  while (clock_ns() < until_ns) pause_polling();
}
