// A persistent kernel: a block on each multiprocessor works through tasks, each of which would otherwise be a launch.
//
// WARPS warps run the tasks' blocks in turn. The producer's warp runs ahead of them, and fills `weight_ring.cuh`. A last
// warp counts the block as finished with each task, and watches that count, so that the others can meanwhile do what
// the next task does before `pdl_wait`. The launch is cooperative: it starts only once all its blocks have room.
//
// Tasks: run(kind, arguments), and feed(kind, arguments, producer), which requests the weights that `run` takes.
#pragma once
#include "weight_ring.cuh"

namespace persistent {

constexpr int CONSUMERS = Persistent::WARPS * WARP, THREADS = CONSUMERS + 2 * WARP;

// `words` has a header for each task, which its arguments follow, and then zeros. `finished` starts and ends at zero.
struct Args {
  u32* finished;
  u64 words[Persistent::WORDS];
};

// `Task::header` of program.rs.
struct Header {
  u64 word;

  DEVICE int kind() const { return (int)word & 0xFFF; }
  DEVICE int arguments() const { return (int)word >> 12 & 0xFFF; }
  DEVICE int threads() const { return (u8)(word >> 24) * WARP; }
  DEVICE int blocks() const { return (int)(word >> 32); }
};

#define FOR_TASKS(ARGS) \
  NO_UNROLL for (int task = 0, at = 0; ARGS.words[at] != 0; task++, at += 1 + Header{ARGS.words[at]}.arguments())

DEVICE void enter(Header header, int task, int at, int block) {
  sync_warp();
  if (lane_index() == 0) task_block() = {block, header.blocks(), (u16)task, (u16)at, (u16)header.threads(), false};
  sync_warp();
}

template <class Tasks> DEVICE void consume(const Args& args) {
  FOR_TASKS(args) {
    bool has_ended = false;
    NO_UNROLL for (int block = own_launch::block_x(); block < Header{args.words[at]}.blocks(); block += own_launch::blocks_x()) {
      const Header header = {args.words[at]};
      if (block != own_launch::block_x()) sync_threads<BETWEEN_BLOCKS>(CONSUMERS);
      enter(header, task, at, block);
      if (thread_index() < header.threads()) Tasks::run(header.kind(), &args.words[at + 1]);
      sync_warp();
      // Reading these back leaves the task all registers.
      const TaskBlock own = task_block();
      task = own.task, at = own.at, block = own.block, has_ended = own.has_ended;
    }
    // With no block ever more than a task ahead, one count serves all tasks.
    if (has_ended) sync_threads<BETWEEN_BLOCKS>(CONSUMERS);
    else await_phase(&control().inputs, task & 1), end_task();
  }
}

template <class Tasks> DEVICE void produce(const Args& args) {
  Producer producer = {args.finished, 0, 0};
  FOR_TASKS(args) {
    const Header header = {args.words[at]};
    producer.task = task;
    NO_UNROLL for (int block = own_launch::block_x(); block < header.blocks(); block += own_launch::blocks_x()) {
      enter(header, task, at, block);
      Tasks::feed(header.kind(), &args.words[at + 1], producer);
    }
  }
  commit_copies();
  wait_copies<0>();
}

DEVICE void watch(const Args& args, u64* ended_ns) {
  const int blocks = own_launch::blocks_x();
  FOR_TASKS(args) {
    const bool is_last = args.words[at + 1 + Header{args.words[at]}.arguments()] == 0;
    if (lane_index() == 0) await_count(args.finished, task * blocks), arrive_at(&control().inputs);
    sync_warp();
    end_task();
    if (lane_index() == 0 && !is_last) count_released(args.finished);
    if (lane_index() == 0 && is_last && count_ordered(args.finished) == (task + 1) * blocks - 1) *args.finished = 0;
    note_end(ended_ns, task, THREADS - WARP);
  }
}

#undef FOR_TASKS

template <class Tasks> DEVICE void run(const Args& args, u64* ended_ns) {
  const int own = thread_index();
  if (own < Persistent::SLOTS) init_barrier(&control().filled[own], BULK_ARRIVALS), init_barrier(&control().freed[own], WARP);
  if (own == 0) init_barrier(&control().inputs, 1), control().earlier_chunks = 0;
  fence_for_bulk_copy();
  own_launch::sync_block();
  if (warp_index() < Persistent::WARPS) consume<Tasks>(args);
  else if (warp_index() == Persistent::WARPS) produce<Tasks>(args);
  else watch(args, ended_ns);
}

}  // namespace persistent
