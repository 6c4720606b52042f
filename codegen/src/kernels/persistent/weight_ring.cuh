// A ring in shared memory, which one warp fills with the weights of coming tasks while the others wait or compute.
//
// Chunks take the slots in turn, and a free warp takes the next chunk. A warp tells a slot's uses apart by parity alone,
// so the slot's last chunk must have arrived before it waits for the next. One of the WARPS chunks before that next one
// has been read, and so have arrived all those from IN_FLIGHT before it, or all before it if they arrive in order.
#pragma once
#include "simt.cuh"

static_assert(Persistent::SLOTS >= Persistent::WARPS + (BULK_IN_ORDER ? 0 : Persistent::IN_FLIGHT), "");

// The place of a chunk, by its number.
struct RingSlot {
  u32 slot, parity;

  DEVICE explicit RingSlot(u32 chunk) : slot(chunk % Persistent::SLOTS), parity(chunk / Persistent::SLOTS & 1) {}

  DEVICE u8* bytes() const { return own_launch::shared_memory() + Persistent::RING_AT + slot * Persistent::SLOT_BYTES; }
  DEVICE void await_filled() const { await_phase(&control().filled[slot], parity); }

  // Every lane calls this once it has read the chunk.
  DEVICE void release() const { arrive_at(&control().freed[slot]); }
};

// All lanes of the producer's warp call these together.
struct Producer {
  // More chunks at once could not be told apart by parity.
  static constexpr int BATCH = lesser(WARP, Persistent::SLOTS);

  const u32* finished;
  int task;
  u32 chunks;

  // Waits until every block has finished all but the last `excepted` of the earlier tasks.
  DEVICE void await_tasks(int excepted) const {
    await_count(finished, (task - excepted) * own_launch::blocks_x());
    fence_for_bulk_copy();
  }

  // Each of the first `count` lanes names a chunk. Taken one by one, the tests alone would limit the rate. More bytes in
  // flight would only queue in front of the loads that tasks wait for.
  template <int MAX_BYTES> DEVICE void request(int count, const u8* from, int bytes) {
    static_assert(MAX_BYTES <= Persistent::SLOT_BYTES && Persistent::IN_FLIGHT <= Persistent::SLOTS, "");
    const u32 own = chunks + lane_index();
    // A slot's phase before its first counts as ended.
    const RingSlot next(own), oldest(own + 2 * Persistent::SLOTS - Persistent::IN_FLIGHT);
    u64 *arrived = &control().filled[oldest.slot], *freed = &control().freed[next.slot];
    NO_UNROLL for (int first = 0; first < count;) {
      const bool is_ready = phase_has_ended(arrived, oldest.parity) & phase_has_ended(freed, next.parity ^ 1);
      const u32 unready = ballot(!is_ready && lane_index() >= first);
      const int end = lesser(count, count_ones(~unready & (unready - 1)));
      if (end > first) copy_bulk<MAX_BYTES>(first, end, next.bytes(), from, bytes, &control().filled[next.slot]);
      else if (lane_index() == first) await_phase(arrived, oldest.parity), await_phase(freed, next.parity ^ 1);
      sync_warp();
      first = end;
    }
    chunks += count;
  }
};
