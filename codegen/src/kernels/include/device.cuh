// Every built-in and every line of assembly that kernels use. host.h implements the same list for the emulator.
// Kernels use nothing else of CUDA but the standard float functions (fmaf, sqrtf, sinf, ...).
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

DEVICE u64 clock_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) :: "memory");
  return now;
}

// Events between launches would stop them overlapping, so a profile has each launch note when its last block ended.
DEVICE void note_end(u64* ended_ns, int entry = 0, int thread = 0) {
  if (ended_ns == nullptr || threadIdx.x != thread) return;
  atomicMax(ended_ns + entry, clock_ns());
}

// A kernel takes one struct of 64-bit fields, by value, as `args`.
#define KERNEL(name, threads, min_blocks, Args)                                                          \
  DEVICE void name##_body(const Args& args);                                                             \
  extern "C" __global__ void __launch_bounds__(threads, min_blocks)                                      \
      name(const __grid_constant__ Args args, u64* ended_ns) { name##_body(args), note_end(ended_ns); }  \
  DEVICE void name##_body(const Args& args)

// A persistent kernel notes the end of each of its tasks.
#define PERSISTENT_KERNEL(name, threads, Args) \
  extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ Args args, u64* ended_ns)

#ifdef PERSISTENT
// Otherwise the compiler works out what all tasks derive from the index before their loop, and spills that.
DEVICE int thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %1;" : "=r"(index) : "r"(threadIdx.x));
  __builtin_assume(index < 1024);
  return index;
}
#else
DEVICE int thread_index() { return threadIdx.x; }
#endif

// The tasks of a persistent kernel see other versions of these.
namespace own_launch {

DEVICE int block_x() { return blockIdx.x; }
DEVICE int block_y() { return blockIdx.y; }
DEVICE int blocks_x() { return gridDim.x; }
DEVICE int blocks_y() { return gridDim.y; }

// The block's dynamic shared memory. Kernels declare none statically.
DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 bytes[];
  return bytes;
}

DEVICE void sync_block() { __syncthreads(); }

// PDL, from sm_90 on. A kernel may start while earlier ones still run. Until it has called
// pdl_wait(), which at least one block must, a thread may read only weights and the step's description, and write
// nothing global. pdl_launch_dependents() lets the next kernel start.
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// All threads have written what later launches of the step read. Only a task gains from saying so.
DEVICE void publish_outputs() {}

}  // namespace own_launch

// Barrier NUMBER, from 1 to 3, for so many threads in whole warps.
template <int NUMBER>
DEVICE void sync_threads(int threads) { asm volatile("bar.sync %0, %1;" :: "n"(NUMBER), "r"(threads) : "memory"); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void fence_device() { __threadfence(); }
// The host sees this thread's earlier writes before its later ones.
DEVICE void fence_system() { __threadfence_system(); }

// Goes between two looks at a flag.
DEVICE void pause_polling() { __nanosleep(40); }

// All 32 lanes of a warp must call these together.
DEVICE u32 shuffle(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(~0u, value); }
DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(~0u, value); }
DEVICE u32 warp_min(u32 value) { return __reduce_min_sync(~0u, value); }

// The atomics work on shared or global memory, and return the old value.
DEVICE u32 atomic_add(u32* address, u32 value) { return atomicAdd(address, value); }
DEVICE u64 atomic_add(u64* address, u64 value) { return atomicAdd(address, value); }
DEVICE u32 atomic_max(u32* address, u32 value) { return atomicMax(address, value); }
DEVICE u32 atomic_exchange(u32* address, u32 value) { return atomicExch(address, value); }
// Adds 1 to a global counter, after this thread's earlier accesses and before its later ones.
DEVICE u32 count_ordered(u32* global) {
  u32 old;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(old) : "l"(global) : "memory");
  return old;
}

DEVICE int count_ones(u32 bits) { return __popc(bits); }
DEVICE int leading_zeros(u32 bits) { return __clz(bits); }
DEVICE u32 float_bits(float value) { return __float_as_uint(value); }
DEVICE float bits_float(u32 bits) { return __uint_as_float(bits); }
// The low word of high:low, moved right by 0 to 31 bits.
DEVICE u32 funnel_right(u32 low, u32 high, u32 count) { return __funnelshift_r(low, high, count); }
// Byte i of the result is byte (selector >> 4i & 7) of high:low.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }

DEVICE float approx_exp(float x) { return __expf(x); }
DEVICE float approx_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE float approx_rsqrt(float x) { return rsqrtf(x); }
DEVICE float approx_divide(float a, float b) { return __fdividef(a, b); }
// Subnormals count as zero.
DEVICE float approx_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
// Clamps to 0..1, and makes NaN 0.
DEVICE float clamp_to_unit(float x) { return __saturatef(x); }
DEVICE float widen_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds to nearest even.
DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Keeps subnormals. `mul.bf16x2` would need sm_90.
DEVICE u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  u32 d;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// c[16x8] += a[16x16] b[16x8] in bf16. With g = lane / 4 and t = lane % 4, a lane holds
//   a: (g, 2t..), (g + 8, 2t..), (g, 2t + 8..), (g + 8, 2t + 8..)   b: (2t.., g), (2t + 8.., g)
//   c: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Four 8x8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8, and gets (g, 2t..) of each.
DEVICE void load_matrices(u32 (&m)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(shared_row)) : "memory");
}

// The same, but a lane gets (2t.., g).
DEVICE void load_matrices_transposed(u32 (&m)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(shared_row)) : "memory");
}

// Copies 16 aligned bytes, or writes zeros without reading if `valid` is false.
DEVICE void copy_async(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(shared)), "l"(global), "r"(valid ? 16 : 0) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most PENDING of this thread's committed groups are in flight.
template <int PENDING>
DEVICE void wait_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }

// A load of data that is read once: it bypasses L1, which the activations need, and is the first to leave L2.
DEVICE Words4 load_streaming(const void* global) {
  Words4 v;
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(v.w[0]), "=r"(v.w[1]), "=r"(v.w[2]), "=r"(v.w[3]) : "l"(global), "l"(policy));
  return v;
}

// Reads through L2, and so sees what other blocks of this launch wrote before their fence.
DEVICE u32 load_coherent(const u32* global) { return __ldcg(global); }

// These bypass every cache that could hide what the host or a running block has written.
DEVICE u32 load_volatile(const u32* global) { return *(const volatile u32*)global; }
DEVICE void store_volatile(u32* global, u32 value) { *(volatile u32*)global = value; }
DEVICE Words4 load_volatile(const Words4* global) {
  Words4 v;
  asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.w[0]), "=r"(v.w[1]), "=r"(v.w[2]), "=r"(v.w[3]) : "l"(global) : "memory");
  return v;
}

DEVICE void prefetch_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" :: "l"(global)); }

// An mbarrier, in shared memory. A phase ends with its last arrival, and phases are told apart by their parity alone.
DEVICE void init_barrier(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
DEVICE void arrive_at(u64* barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" :: "r"(shared_address(barrier)) : "memory");
}
#define TEST_PHASE(HOW)                                                                                   \
  u32 has_ended;                                                                                          \
  asm volatile("{ .reg .pred p; mbarrier." HOW ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }" \
               : "=r"(has_ended) : "r"(shared_address(barrier)), "r"(parity) : "memory")
DEVICE bool phase_has_ended(u64* barrier, u32 parity) {
  TEST_PHASE("test_wait");
  return has_ended;
}
DEVICE void await_phase(u64* barrier, u32 parity) {
  for (;;) {
#if __CUDA_ARCH__ >= 900
    TEST_PHASE("try_wait");
#else
    TEST_PHASE("test_wait");
#endif
    if (has_ended) return;
  }
}
#undef TEST_PHASE

// A warp copies what each of its lanes from `first` to `end` names: up to MAX_BYTES bytes that are read once, in aligned
// pieces of 16. BULK_ARRIVALS at the lane's `barrier` follow them. A fence must come between ordinary writes, to the
// source or the barrier, and the copy. BULK_COPIES needs sm_90. The other form has no cache hint, which some releases
// of the assembler get wrong.
#ifdef BULK_COPIES
constexpr bool BULK_IN_ORDER = false;
constexpr int BULK_ARRIVALS = 1;
DEVICE void fence_for_bulk_copy() { asm volatile("fence.proxy.async;" ::: "memory"); }
#else
constexpr bool BULK_IN_ORDER = true;
constexpr int BULK_ARRIVALS = 32;
DEVICE void fence_for_bulk_copy() {}
#endif
template <int MAX_BYTES>
DEVICE void copy_bulk(int first, int end, u8* shared, const u8* global, int bytes, u64* barrier) {
  const int lane = threadIdx.x % 32;
  const u32 to = shared_address(shared), at = shared_address(barrier);
#ifdef BULK_COPIES
  if (lane < first || lane >= end) return;
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(at), "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               :: "r"(to), "l"(global), "r"(bytes), "r"(at), "l"(policy) : "memory");
#else
  NO_UNROLL for (int other = first; other < end; other++) {
    const u32 own_to = shuffle(to, other) + 16 * lane, own_at = shuffle(at, other);
    const u8* from = (const u8*)__shfl_sync(~0u, (u64)global, other) + 16 * lane;
    const int left = (int)shuffle((u32)bytes, other) - 16 * lane;
    UNROLL for (int piece = 0; piece < MAX_BYTES; piece += 512)
      asm volatile("{ .reg .pred p; setp.gt.s32 p, %2, %3; @p cp.async.cg.shared.global [%0], [%1], 16; }"
                   :: "r"(own_to + piece), "l"(from + piece), "r"(left), "r"(piece) : "memory");
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(own_at) : "memory");
  }
#endif
}

// A thread that `await_count` lets through sees all that came before those calls of `count_released`.
DEVICE void count_released(u32* global) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(global) : "memory"); }
DEVICE void await_count(const u32* global, int count) {
  for (int seen = 0; seen < count;) asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(global) : "memory");
}

// `wgmma`, which only sm_90 has. Four warps issue them together, between begin and commit, and may touch
// their registers again only after the wait.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define GROUP_ASM(...) asm volatile(__VA_ARGS__)
#else
#define GROUP_ASM(...) __trap()
#endif
// A fence that goes between ordinary writes to shared memory and the barrier before the `wgmma` that reads them.
DEVICE void fence_for_group_mma() { GROUP_ASM("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_group_mma() { GROUP_ASM("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_group_mma() { GROUP_ASM("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wait_group_mma() { GROUP_ASM("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Keeps the compiler from moving work on these registers across this point.
template <int N>
DEVICE void hold(u32 (&r)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(r[i])); }
DEVICE void hold(float (&r)[4]) { asm volatile("" : "+f"(r[0]), "+f"(r[1]), "+f"(r[2]), "+f"(r[3])); }

// For each n, mma(c[n], a, ..) with pieces 2 * step and 2 * step + 1 of rows 8n..8n + 8 of `b`. Its rows have eight
// pieces of 16 bytes, piece p of row r lying at p ^ r % 8, and it starts on a multiple of 1,024 bytes. Without
// ADD, the result replaces `c`. If `b` is TRANSPOSED, it is piece n of rows 16 * step..16 * step + 16 instead.
template <bool ADD = true, bool TRANSPOSED = false, int EIGHTS>
DEVICE void group_mma(float (&c)[EIGHTS][4], const u32 (&a)[4], const u8* b, int step) {
  static_assert((EIGHTS % 4 == 0 && EIGHTS <= 16) || EIGHTS == 9, "");
  static_assert(!TRANSPOSED || EIGHTS == 8, "");
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = 1024ull / 16 << 32, UNUSED_STRIDE = (TRANSPOSED ? 1024 / 16 : 1) << 16;
  const u64 descriptor = SWIZZLE_128 | EIGHT_ROWS | UNUSED_STRIDE | ((shared_address(b) & 0x3FFFF) / 16 + (TRANSPOSED ? 128 : 2) * step);
#define EIGHT(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define RUN(n) EIGHT(n), EIGHT(n + 1), EIGHT(n + 2), EIGHT(n + 3)
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"((int)ADD)
  if constexpr (EIGHTS == 4) {
    GROUP_ASM("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {"
        "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
        "}, {%16,%17,%18,%19}, %20, %21, 1, 1, 0;" : RUN(0) : OPERANDS);
  } else if constexpr (EIGHTS == 8) {
    GROUP_ASM("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
        "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
        "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
        "}, {%32,%33,%34,%35}, %36, %37, 1, 1, %38;" : RUN(0), RUN(4) : OPERANDS, "n"((int)TRANSPOSED));
  } else if constexpr (EIGHTS == 9) {
    GROUP_ASM("wgmma.mma_async.sync.aligned.m64n72k16.f32.bf16.bf16 {"
        "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
        "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35"
        "}, {%36,%37,%38,%39}, %40, %41, 1, 1, 0;" : RUN(0), RUN(4), EIGHT(8) : OPERANDS);
  } else if constexpr (EIGHTS == 12) {
    GROUP_ASM("wgmma.mma_async.sync.aligned.m64n96k16.f32.bf16.bf16 {"
        "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
        "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
        "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
        "}, {%48,%49,%50,%51}, %52, %53, 1, 1, 0;" : RUN(0), RUN(4), RUN(8) : OPERANDS);
  } else if constexpr (EIGHTS == 16) {
    GROUP_ASM("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
        "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
        "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
        "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
        "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
        "}, {%64,%65,%66,%67}, %68, %69, 1, 1, 0;" : RUN(0), RUN(4), RUN(8), RUN(12) : OPERANDS);
  }
#undef EIGHT
#undef RUN
#undef OPERANDS
}
