// Asks the host for help in the middle of a step, through memory that both sides map.
//
// One block posts a `HostRequest`. Of the threads that need the answer, the first to come polls the host's memory, and
// the others poll L2, which spares the link. So a thread only ever waits for one that is already running, and that one
// gives up after HOST_WAIT_SECONDS. The step then runs to its end on garbage, and the host fails it.
#pragma once
#include "fusion.cuh"
#include "abi.cuh"

// The input of one routed linear: [row][vectors][cols].
struct CpuInput { const bf16* x; int matrix, vectors, cols; };

struct NoCpu { static constexpr int TURN = 0; };

// What the CPU works out for the TURN-th launch of a route.
template <int PRODUCTS, int CHOSEN, int OWN_TURN> struct CpuWork {
  static constexpr int TURN = OWN_TURN;
  CpuInput inputs[PRODUCTS];
  int rows;

  // Each vector that a pick reads, once. The picks are in rising order.
  template <int THREADS, class Word>
  static DEVICE void copy_vectors(Word* to, const CpuInput& input, const CpuPick* picks, int count) {
    const int words = input.cols * sizeof(bf16) / sizeof(Word);
    const auto vector_of = [&](int at) { return (int)load_coherent((const u32*)&picks[at].pick) * input.vectors / CHOSEN; };
    for (int item = thread_index(); item < count * words; item += THREADS) {
      const int at = item / words, vector = vector_of(at), word = vector * words + item % words;
      if (input.vectors == CHOSEN || at == 0 || vector_of(at - 1) != vector) to[word] = ((const Word*)input.x)[word];
    }
  }

  template <int THREADS> DEVICE void write(const ExpertCache& cache, int count) const {
    u32 offset = 0, end = 0;
    UNROLL for (int i = 0; i < PRODUCTS; i++) {
      if (i == 0 || inputs[i].x != inputs[i - 1].x) {
        offset = end, end += ceil_div(rows * inputs[i].vectors * inputs[i].cols, 8) * sizeof(Words4);
        u8* to = cache.cpu_inputs + offset;
        if (inputs[i].cols % 8 == 0) copy_vectors<THREADS>((Words4*)to, inputs[i], cache.cpu_picks, count);
        else copy_vectors<THREADS>((u16*)to, inputs[i], cache.cpu_picks, count);
      }
      if (thread_index() == 0) cache.request->products[i] = {(u32)inputs[i].matrix, offset, (u32)inputs[i].vectors};
    }
    if (thread_index() == 0) cache.request->product_count = PRODUCTS;
  }
};

// The whole block calls this once it has written the request.
DEVICE void post_request(const ExpertCache& cache, u32 number) {
  sync_block();
  if (thread_index() > 0) return;
  fence_system();
  store_volatile(&cache.request->number, number);
}

// Returns whether the host has done request `number`.
DEVICE bool poll_host(ExpertCache* cache, u32 number) {
  if (load_volatile(&cache->failed)) return false;
  const Words4* reply = (const Words4*)cache->reply;
  for (const u64 start_ns = clock_ns();; pause_polling()) {
    const Words4 words = load_volatile(reply);
    if (words.w[1] || clock_ns() - start_ns > HOST_WAIT_SECONDS * 1000000000ull) break;
    if ((int)(words.w[0] - number) < 0) continue;
    cache->cpu_cost = bits_float(words.w[2]);
    // No launch ends between here and the reading of the experts that the host has moved.
    if (IS_TASK) fence_system();
    return true;
  }
  store_volatile(&cache->failed, 1);
  store_volatile(&cache->request->gave_up, 1);
  return false;
}

DEVICE void await_host(ExpertCache* cache, u32 number) {
  if (atomic_exchange(&cache->polled, number) != number) {
    poll_host(cache, number);
    return store_volatile(&cache->answered, number);
  }
  while (load_volatile(&cache->answered) != number) pause_polling();
}
