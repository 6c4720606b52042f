// What generated fusions call: scalar ops, team reductions, rings and top-k.
//
// A team is one warp or a whole block. Its members take runs of neighbouring lanes in turn, and keep them in registers.
#pragma once
#include "step.cuh"

// The loops around generated statements are macros, not templates that take a lambda. NVRTC optimises a lambda alone
// before it inlines it, which cost the delta rule's step a third more instructions and ten more registers.

// `i` counts through an array in registers.
#define FOR_ITEMS(COUNT) UNROLL for (int i = 0; i < COUNT; i++)

// The loops of a block that has several rows. In the second, `r` counts them.
#define FOR_ROWS_IN_TURN(ROW, FIRST, END) NO_UNROLL for (int ROW = FIRST; ROW < END; ROW++)
#define FOR_ROWS_AT_ONCE(ROW, FIRST, COUNT) UNROLL for (int r = 0; r < COUNT; r++) if (const int ROW = FIRST + r; true)

// The mask changes no value. It lets the compiler fold the quotients of a long loop's lanes, and merge repeated loads.
#define MEMBER(EXTENT, TEAM)      \
  (TEAM == WARP ? lane_index()    \
   : EXTENT > 16 * TEAM && (TEAM & (TEAM - 1)) == 0 ? thread_index() & (TEAM - 1) : thread_index())

// In the two loops below, `i` counts the lanes that a thread holds, and LANE is declared as each of them. A thread's
// item `i` is in this run of the loop:
#define RUN_OF_ITEM(EXTENT, TEAM, RUN) MEMBER(EXTENT, TEAM) + i / RUN * TEAM
#define FOR_RUNS(EXTENT, TEAM, RUN) FOR_ITEMS((EXTENT + TEAM * RUN - 1) / (TEAM * RUN) * RUN)

// For loads and arithmetic. Threads past the extent repeat its last run, which keeps loads in bounds with no branch.
#define FOR_LANES(LANE, EXTENT, TEAM, RUN)                                                                \
  FOR_RUNS(EXTENT, TEAM, RUN)                                                                             \
  if (const int LANE = (EXTENT % (TEAM * RUN) == 0                                                        \
                            ? RUN_OF_ITEM(EXTENT, TEAM, RUN)                                              \
                            : lesser(RUN_OF_ITEM(EXTENT, TEAM, RUN), EXTENT / RUN - 1)) * RUN + i % RUN; \
      true)

// For stores and reductions, which must see each lane once. Threads stop at the extent.
#define FOR_LANES_ONCE(LANE, EXTENT, TEAM, RUN)                                                            \
  FOR_RUNS(EXTENT, TEAM, RUN)                                                                              \
  if (EXTENT % (TEAM * RUN) != 0 && i % RUN == 0 && RUN_OF_ITEM(EXTENT, TEAM, RUN) >= EXTENT / RUN) break; \
  else if (const int LANE = (RUN_OF_ITEM(EXTENT, TEAM, RUN)) * RUN + i % RUN; true)

template <class T> DEVICE int clamp_index(T index, int extent) { return (int)lesser<T>(greater<T>(index, 0), extent - 1); }

// `interleaved_position` of the lowering.
DEVICE int interleaved(int element) {
  const u32 pair = (u32)element / 2;
  return (int)((pair & ~31u) | (pair & 7) << 2 | (pair >> 3 & 3)) * 2 + (element & 1);
}

// Every allocation starts on 256 bytes. Knowing that, the compiler joins neighbouring loads of a parameter.
template <class T> DEVICE T* aligned(T* buffer) { return (T*)__builtin_assume_aligned(buffer, 16); }

// Neighbouring elements of a buffer, moved as one access.
template <class T, int RUN> struct alignas(sizeof(T) * RUN > 16 ? 16 : sizeof(T) * RUN) Run { T at[RUN]; };

template <int RUN, class T, class Wide> DEVICE void load_lanes(Wide* to, const T* from) {
  if constexpr (sizeof(T) == 2) {
    const Run<u32, RUN / 2> pairs = *(const Run<u32, RUN / 2>*)from;
    UNROLL for (int i = 0; i < RUN / 2; i++) to[2 * i] = low_bf16(pairs.at[i]), to[2 * i + 1] = high_bf16(pairs.at[i]);
  } else {
    const Run<T, RUN> run = *(const Run<T, RUN>*)from;
    UNROLL for (int i = 0; i < RUN; i++) to[i] = run.at[i];
  }
}

// Item `i` of a loop, where the first item of each run loads it whole.
template <int RUN, class T, class Wide> DEVICE Wide of_run(Wide (&run)[RUN], const T* own, int i) {
  if (i % RUN == 0) load_lanes<RUN>(run, own);
  return run[i % RUN];
}

template <int RUN, class T, class Wide> DEVICE void store_lanes(T* to, const Wide* from) {
  if constexpr (sizeof(T) == 2) {
    Run<u32, RUN / 2> pairs;
    UNROLL for (int i = 0; i < RUN / 2; i++) pairs.at[i] = pack_bf16(from[2 * i], from[2 * i + 1]);
    *(Run<u32, RUN / 2>*)to = pairs;
  } else {
    Run<T, RUN> run;
    UNROLL for (int i = 0; i < RUN; i++) run.at[i] = from[i];
    *(Run<T, RUN>*)to = run;
  }
}

DEVICE float sigmoid(float x) { return approx_divide(1.0f, 1.0f + approx_exp(lesser(-x, 80.0f))); }
DEVICE float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }

// The IR's integers wrap, and no operation on them traps.
DEVICE i64 int_add(i64 a, i64 b) { return (i64)((u64)a + (u64)b); }
DEVICE i64 int_sub(i64 a, i64 b) { return (i64)((u64)a - (u64)b); }
DEVICE i64 int_mul(i64 a, i64 b) { return (i64)((u64)a * (u64)b); }
DEVICE i64 int_div(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? int_sub(0, a) : a / b; }
DEVICE i64 int_rem(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }
DEVICE i64 int_shl(i64 a, i64 b) { return (i64)((u64)a << (b & 63)); }
DEVICE i64 int_shr(i64 a, i64 b) { return a >> (b & 63); }
DEVICE i64 int_abs(i64 a) { return a < 0 ? int_sub(0, a) : a; }
constexpr i64 LARGEST_INT = 0x7FFFFFFFFFFFFFFFll;
DEVICE i64 to_int(float x) { return x != x ? 0 : x >= 0x1p63f ? LARGEST_INT : (i64)greater(x, -0x1p63f); }

struct Sum {
  static DEVICE float join(float a, float b) { return a + b; }
  static DEVICE i64 join(i64 a, i64 b) { return int_add(a, b); }
  template <class T> static DEVICE T identity() { return 0; }
};
struct Max {
  static DEVICE float join(float a, float b) { return fmaxf(a, b); }
  static DEVICE i64 join(i64 a, i64 b) { return greater(a, b); }
  template <class T> static DEVICE T identity() {
    if constexpr (sizeof(T) == 4) return negative_infinity(); else return -LARGEST_INT - 1;
  }
};
struct Xor {
  static DEVICE i64 join(i64 a, i64 b) { return a ^ b; }
  template <class T> static DEVICE T identity() { return 0; }
};

DEVICE i64 shuffle_xor(i64 value, int mask) {
  return (i64)((u64)shuffle_xor((u32)((u64)value >> 32), mask) << 32 | shuffle_xor((u32)value, mask));
}

template <class Op, class T> DEVICE T warp_reduce(T value) {
  UNROLL for (int mask = WARP / 2; mask > 0; mask /= 2) value = Op::join(value, shuffle_xor(value, mask));
  return value;
}

// Each reduction of a block has scratch of its own at the start of shared memory, so one barrier is enough.
constexpr int REDUCTION_BYTES = WARP * sizeof(i64);

template <class Op, int TEAM, int NUMBER, class T> DEVICE T team_reduce(T value) {
  value = warp_reduce<Op>(value);
  if constexpr (TEAM > WARP) {
    T* of_warp = (T*)(shared_memory() + NUMBER * REDUCTION_BYTES);
    if (lane_index() == 0) of_warp[warp_index()] = value;
    sync_block();
    value = of_warp[0];
    UNROLL for (int warp = 1; warp < TEAM / WARP; warp++) value = Op::join(value, of_warp[warp]);
  }
  return value;
}

// A ring is [sequence][ENTRIES][ELEMENTS], indexed by position.
template <int ENTRIES, int ELEMENTS, class T> DEVICE T* ring_entry(T* ring, const Row& at, int distance) {
  return ring + ((u64)at.sequence * ENTRIES + (u32)(at.position - distance) % ENTRIES) * ELEMENTS;
}

template <int ENTRIES, int ELEMENTS, class T> DEVICE T from_ring(T* ring, const Row& at, int distance, int index, T fill) {
  return at.position >= distance ? ring_entry<ENTRIES, ELEMENTS>(ring, at, distance)[index] : fill;
}

// For a team of one warp: the lanes of the K largest of COUNT values, largest first, ties to the lower lane.
template <int COUNT, int K, int ITEMS> DEVICE void store_top_k(i64* out, const float (&values)[ITEMS]) {
  u32 keys[ITEMS];  // 0 marks what is taken or absent.
  UNROLL for (int i = 0; i < ITEMS; i++) keys[i] = lane_index() + i * WARP < COUNT ? greater(ordered_key(values[i]), 1u) : 0;
  NO_UNROLL for (int rank = 0; rank < K; rank++) {
    u32 best = 0, first = ~0u;
    UNROLL for (int i = 0; i < ITEMS; i++) best = greater(best, keys[i]);
    best = warp_max(best);
    UNROLL for (int i = 0; i < ITEMS; i++) first = lesser(first, keys[i] == best ? (u32)(lane_index() + i * WARP) : ~0u);
    first = warp_min(first);
    UNROLL for (int i = 0; i < ITEMS; i++) keys[i] = first == (u32)(lane_index() + i * WARP) ? 0 : keys[i];
    if (lane_index() == 0) out[rank] = first;
  }
}
