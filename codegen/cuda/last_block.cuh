// Lets the last of several blocks finish what all of them began, so that none waits for another.
#pragma once
#include "simt.cuh"

namespace last_block {

// True in the last of `blocks` to call it, which then sees what the others wrote before their calls. The ticket starts
// and ends at zero.
DEVICE bool arrive(u32* ticket, u32 blocks, u32& shared_flag) {
  sync_block();
  if (blocks == 1) return true;
  if (thread_index() == 0) {
    fence_device();
    const bool last = atomic_add(ticket, 1u) == blocks - 1;
    if (last) {
      *ticket = 0;
      fence_device();
    }
    shared_flag = last;
  }
  sync_block();
  return shared_flag;
}

}  // namespace last_block
