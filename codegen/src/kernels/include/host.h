// The twin of device.cuh for the host's C++ compiler. Each thread is a fibre, and whatever involves other threads is
// a call to the emulator (runtime/device/src/emulator). No system header is included: they cost more than a kernel.
#pragma once

#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define KERNEL(name, threads, min_blocks, Args)                                                               \
  static void name##_body(const Args& args);                                                                  \
  static void name##_entry(const void* args) { name##_body(*(const Args*)args); }                             \
  extern "C" __attribute__((visibility("default"))) const emulator::Kernel name = {name##_entry, (threads),   \
                                                                                    sizeof(Args)};            \
  static void name##_body(const Args& args)
#define PERSISTENT_KERNEL(name, threads, Args) constexpr u64* ended_ns = nullptr; KERNEL(name, threads, 1, Args)

extern "C" {
float sqrtf(float), cbrtf(float), expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log10f(float),
    log1pf(float), sinf(float), cosf(float), tanf(float), atanf(float), tanhf(float), erff(float), erfcf(float),
    fabsf(float), floorf(float), ceilf(float), truncf(float), roundf(float), rintf(float), nearbyintf(float),
    powf(float, float), fmodf(float, float), fminf(float, float), fmaxf(float, float), copysignf(float, float),
    atan2f(float, float), fmaf(float, float, float), ldexpf(float, int), frexpf(float, int*);
void sincosf(float, float*, float*);
double sqrt(double), exp(double), log(double), sin(double), cos(double), fabs(double), floor(double), rint(double),
    pow(double, double), fma(double, double, double);
int clock_gettime(int clock, long* seconds_and_nanoseconds), usleep(unsigned);
}

// These declarations mirror abi.rs.
namespace emulator {

struct Kernel { void (*entry)(const void* args); u64 threads, args_bytes; };

enum Call : u32 {
  SYNC_BLOCK, SYNC_WARP, SHUFFLE, BALLOT, WARP_MAX, WARP_MIN, MMA, LOAD_MATRICES, LOAD_MATRICES_TRANSPOSED,
  COPY_ASYNC, COMMIT_COPIES, WAIT_COPIES, PDL_WAIT, SYNC_THREADS, POLL
};

struct Thread {
  void (*call)(Thread*, Call, int line);
  u8* shared;
  const void* pointers[2];
  u32 words[10];  // a call's operands, and then its results
  int index, block[2], blocks[2];
};

constexpr u64 STACK_BYTES = 1 << 20, STAGGER_BYTES = 4096 + 448, STAGGERS = 64;

#define INLINED inline __attribute__((always_inline))

// A thread's record is near the top of its aligned stack.
INLINED Thread* self() {
  const u64 stack = (u64)__builtin_frame_address(0) / STACK_BYTES;
  return (Thread*)((stack + 1) * STACK_BYTES - (stack % STAGGERS + 1) * STAGGER_BYTES);
}

// The calls below are kept out of line because unrolled kernels would otherwise be slow to compile.
#define EMULATED inline __attribute__((noinline, no_sanitize("alignment")))

EMULATED u32 call(Call what, int line, u32 first = 0, u32 second = 0) {
  Thread* thread = self();
  thread->words[0] = first;
  thread->words[1] = second;
  thread->call(thread, what, line);
  return thread->words[0];
}

EMULATED void load_matrices(Call what, int line, u32* m, const void* shared_row) {
  Thread* thread = self();
  thread->pointers[0] = shared_row;
  thread->call(thread, what, line);
  __builtin_memcpy(m, thread->words, 16);
}

}  // namespace emulator

#define CALLER int line = __builtin_LINE()
#define CONSTANT EMULATED __attribute__((const))

CONSTANT int thread_index() { return emulator::self()->index; }

namespace own_launch {

CONSTANT int block_x() { return emulator::self()->block[0]; }
CONSTANT int block_y() { return emulator::self()->block[1]; }
CONSTANT int blocks_x() { return emulator::self()->blocks[0]; }
CONSTANT int blocks_y() { return emulator::self()->blocks[1]; }
CONSTANT u8* shared_memory() { return emulator::self()->shared; }

DEVICE void sync_block(CALLER) { emulator::call(emulator::SYNC_BLOCK, line); }
DEVICE void pdl_wait() { emulator::call(emulator::PDL_WAIT, 0); }
DEVICE void pdl_launch_dependents() {}
DEVICE void publish_outputs() {}

}  // namespace own_launch

template <int NUMBER>
DEVICE void sync_threads(int threads, CALLER) { emulator::call(emulator::SYNC_THREADS, line, NUMBER, threads); }
DEVICE void sync_warp(CALLER) { emulator::call(emulator::SYNC_WARP, line); }
DEVICE void fence_device() {}
DEVICE void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

EMULATED u64 clock_ns() {
  constexpr int MONOTONIC = 1;
  long now[2];
  clock_gettime(MONOTONIC, now);
  return now[0] * 1000000000ull + now[1];
}
// Other fibres stay where they are, so only the host's threads can end a wait.
DEVICE void pause_polling() { usleep(20); }

DEVICE u32 shuffle(u32 value, int lane, CALLER) { return emulator::call(emulator::SHUFFLE, line, value, lane); }
DEVICE u32 shuffle_xor(u32 value, int mask, CALLER) { return shuffle(value, thread_index() ^ mask, line); }
DEVICE u32 ballot(bool vote, CALLER) { return emulator::call(emulator::BALLOT, line, vote); }
DEVICE u32 warp_max(u32 value, CALLER) { return emulator::call(emulator::WARP_MAX, line, value); }
DEVICE u32 warp_sum(u32 value, CALLER) {
  for (int mask = 1; mask < 32; mask *= 2) value += shuffle_xor(value, mask, line);
  return value;
}
DEVICE u32 warp_min(u32 value, CALLER) { return emulator::call(emulator::WARP_MIN, line, value); }

// One fibre runs at a time.
DEVICE u32 atomic_add(u32* address, u32 value) { return (*address += value) - value; }
DEVICE u64 atomic_add(u64* address, u64 value) { return (*address += value) - value; }
DEVICE u32 atomic_max(u32* address, u32 value) {
  const u32 old = *address;
  if (value > old) *address = value;
  return old;
}
DEVICE u32 atomic_exchange(u32* address, u32 value) {
  const u32 old = *address;
  *address = value;
  return old;
}
DEVICE u32 count_ordered(u32* global) { return (*global)++; }

DEVICE int count_ones(u32 bits) { return __builtin_popcount(bits); }
DEVICE int leading_zeros(u32 bits) { return bits ? __builtin_clz(bits) : 32; }
DEVICE u32 float_bits(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float bits_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 funnel_right(u32 low, u32 high, u32 count) { return (u32)(((u64)high << 32 | low) >> (count & 31)); }
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const u64 bytes = (u64)high << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; i++) result |= (u32)(u8)(bytes >> 8 * (selector >> 4 * i & 7)) << 8 * i;
  return result;
}

DEVICE float approx_exp(float x) { return expf(x); }
DEVICE float approx_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }
DEVICE float approx_rsqrt(float x) { return 1.0f / sqrtf(x); }
// The device multiplies by the reciprocal, which it flushes to zero above 2^126.
DEVICE float approx_divide(float a, float b) { return fabsf(b) > 0x1p126f ? a * copysignf(0.0f, b) : a / b; }
DEVICE float approx_reciprocal(float x) { return fabsf(x) < 0x1p-126f ? copysignf(__builtin_inff(), x) : approx_divide(1.0f, x); }
DEVICE float clamp_to_unit(float x) { return x > 1.0f ? 1.0f : x > 0.0f ? x : 0.0f; }
DEVICE float widen_f16(u16 bits) {
  const u32 sign = (u32)(bits & 0x8000) << 16, magnitude = (u32)(bits & 0x7FFF) << 13;
  return (bits & 0x7C00) == 0x7C00 ? bits_float(sign | magnitude | 0x7F800000u) : bits_float(sign | magnitude) * 0x1p112f;
}

namespace emulator {

INLINED u32 round_to_bf16(float value) {
  const u32 bits = float_bits(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Rounding to odd on the way through f32 avoids rounding twice.
INLINED u32 fma_bf16(u32 a, u32 b, u32 c) {
  const double exact = (double)bits_float(a << 16) * bits_float(b << 16) + bits_float(c << 16);
  const float near = (float)exact;
  u32 bits = float_bits(near);
  if (near != exact && !(bits & 1) && near == near) bits += fabs(exact) > fabs(near) ? 1 : -1;
  return round_to_bf16(bits_float(bits));
}

}  // namespace emulator

EMULATED u32 pack_bf16(float low, float high) {
  return emulator::round_to_bf16(low) | emulator::round_to_bf16(high) << 16;
}

EMULATED u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  return emulator::fma_bf16(a, b, c) | emulator::fma_bf16(a >> 16, b >> 16, c >> 16) << 16;
}

EMULATED void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, CALLER) {
  emulator::Thread* thread = emulator::self();
  __builtin_memcpy(thread->words, c, 16);
  __builtin_memcpy(thread->words + 4, a, 16);
  thread->words[8] = b0;
  thread->words[9] = b1;
  thread->call(thread, emulator::MMA, line);
  __builtin_memcpy(c, thread->words, 16);
}

DEVICE u32 shared_address(const void* pointer) { return (u32)((const u8*)pointer - own_launch::shared_memory()); }

DEVICE void load_matrices(u32 (&m)[4], const void* shared_row, CALLER) {
  emulator::load_matrices(emulator::LOAD_MATRICES, line, m, shared_row);
}

DEVICE void load_matrices_transposed(u32 (&m)[4], const void* shared_row, CALLER) {
  emulator::load_matrices(emulator::LOAD_MATRICES_TRANSPOSED, line, m, shared_row);
}

// The destination holds NaNs from now until the wait.
EMULATED void copy_async(void* shared, const void* global, bool valid = true, CALLER) {
  emulator::Thread* thread = emulator::self();
  thread->pointers[0] = shared;
  thread->pointers[1] = global;
  emulator::call(emulator::COPY_ASYNC, line, valid);
}
DEVICE void commit_copies() { emulator::call(emulator::COMMIT_COPIES, 0); }
template <int PENDING>
DEVICE void wait_copies() { emulator::call(emulator::WAIT_COPIES, 0, PENDING); }

DEVICE Words4 load_streaming(const void* global) { return *(const Words4*)global; }
DEVICE u32 load_coherent(const u32* global) { return *global; }
DEVICE u32 load_volatile(const u32* global) { return __atomic_load_n(global, __ATOMIC_ACQUIRE); }
DEVICE void store_volatile(u32* global, u32 value) { __atomic_store_n(global, value, __ATOMIC_RELEASE); }
DEVICE Words4 load_volatile(const Words4* global) {
  return {{load_volatile(global->w), load_volatile(global->w + 1), load_volatile(global->w + 2), load_volatile(global->w + 3)}};
}
DEVICE void prefetch_l2(const void*) {}

DEVICE void note_end(u64*, int, int) {}

namespace emulator {
struct Barrier { u16 arrivals, missing; u32 parity; };
}

DEVICE void init_barrier(u64* barrier, u32 arrivals) { *(emulator::Barrier*)barrier = {(u16)arrivals, (u16)arrivals, 0}; }
EMULATED void arrive_at(u64* barrier) {
  emulator::Barrier& own = *(emulator::Barrier*)barrier;
  if (--own.missing == 0) own.missing = own.arrivals, own.parity ^= 1;
}
DEVICE bool phase_has_ended(u64* barrier, u32 parity) { return ((emulator::Barrier*)barrier)->parity != parity; }
EMULATED void await_phase(u64* barrier, u32 parity, CALLER) {
  while (!phase_has_ended(barrier, parity)) emulator::call(emulator::POLL, line);
}

#ifdef BULK_COPIES
constexpr bool BULK_IN_ORDER = false;
#else
constexpr bool BULK_IN_ORDER = true;
#endif
constexpr int BULK_ARRIVALS = 1;
DEVICE void fence_for_bulk_copy() {}
template <int MAX_BYTES>
DEVICE void copy_bulk(int first, int end, u8* shared, const u8* global, int bytes, u64* barrier) {
  if (thread_index() % 32 < first || thread_index() % 32 >= end) return;
  for (int at = 0; at < bytes && at < MAX_BYTES; at += 16) *(Words4*)(shared + at) = *(const Words4*)(global + at);
  arrive_at(barrier);
}

DEVICE void count_released(u32* global) { ++*global; }
EMULATED void await_count(const u32* global, int count, CALLER) {
  while ((int)*global < count) emulator::call(emulator::POLL, line);
}

#undef CALLER
#undef CONSTANT
#undef EMULATED
#undef INLINED

// `wgmma` finish as they are issued, so a missing wait shows only on a GPU.
DEVICE void fence_for_group_mma() {}
DEVICE void begin_group_mma() {}
DEVICE void commit_group_mma() {}
template <int PENDING>
DEVICE void wait_group_mma() {}
template <class T, int N>
DEVICE void hold(T (&)[N]) {}

template <bool ADD = true, bool TRANSPOSED = false, int EIGHTS>
DEVICE void group_mma(float (&c)[EIGHTS][4], const u32 (&a)[4], const u8* b, int step) {
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  for (int n = 0; n < EIGHTS; n++) {
    if (!ADD) c[n][0] = c[n][1] = c[n][2] = c[n][3] = 0.0f;
    if (TRANSPOSED) {
      const auto at = [&](int k) -> u32 { return ((const u16*)b)[(16 * step + k) * 64 + (n ^ k % 8) * 8 + g]; };
      mma(c[n], a, at(2 * t) | at(2 * t + 1) << 16, at(2 * t + 8) | at(2 * t + 9) << 16);
      continue;
    }
    const Words4* row = (const Words4*)b + (8 * n + g) * 8;
    mma(c[n], a, row[2 * step ^ g].w[t], row[(2 * step + 1) ^ g].w[t]);
  }
}
