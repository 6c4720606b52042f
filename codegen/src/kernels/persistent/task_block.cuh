// What a task of a persistent kernel sees in place of a launch of its own. Its code is the same either way.
//
// The kernel's text first defines `Persistent`: WARPS (that run tasks), SLOTS, SLOT_BYTES, IN_FLIGHT, RING_AT and
// TASK_AT (in shared memory), and WORDS (of its argument).
#pragma once

// Each warp has a copy, which spares a barrier.
struct alignas(16) TaskBlock {
  int block, blocks;
  // `at` is the place of the task's header among the kernel's words.
  u16 task, at, threads, has_ended;
};

// The start of shared memory.
struct Control {
  // The last is the producer's.
  TaskBlock of_warp[Persistent::WARPS + 1];
  // Phase n ends once every block has finished the tasks before task n.
  u64 inputs;
  u64 filled[Persistent::SLOTS], freed[Persistent::SLOTS];
  // The chunks of weights that earlier tasks took, and the next that no warp has taken, counted from there.
  u32 earlier_chunks, next_chunk;
};
static_assert(sizeof(Control) <= Persistent::TASK_AT, "");

enum NamedBarrier { WITHIN_TASK = 1, BETWEEN_BLOCKS, BETWEEN_TASKS };

DEVICE Control& control() { return *(Control*)own_launch::shared_memory(); }
DEVICE TaskBlock& task_block() { return control().of_warp[warp_index()]; }

DEVICE int block_x() { return task_block().block; }
DEVICE int block_y() { return 0; }
DEVICE int blocks_x() { return task_block().blocks; }
DEVICE int blocks_y() { return 1; }
DEVICE u8* shared_memory() { return own_launch::shared_memory() + Persistent::TASK_AT; }
DEVICE void sync_block() { sync_threads<WITHIN_TASK>(task_block().threads); }
DEVICE void pdl_wait() { await_phase(&control().inputs, task_block().task & 1); }
DEVICE void pdl_launch_dependents() {}

// The consumers meet the warp that counts them as finished.
DEVICE void end_task() { sync_threads<BETWEEN_TASKS>((Persistent::WARPS + 1) * WARP); }

DEVICE void publish_outputs() {
  const TaskBlock own = task_block();
  if (own.threads < Persistent::WARPS * WARP || own.block + own_launch::blocks_x() < own.blocks) return;
  pdl_wait();
  end_task();
  if (lane_index() == 0) task_block().has_ended = true;
}
