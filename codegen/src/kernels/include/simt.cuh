// The base of every kernel: plain types, the wrappers of the device or of the emulator, and what is built from them.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

struct alignas(8) Words2 { u32 w[2]; };
struct alignas(16) Words4 { u32 w[4]; };
struct alignas(16) Floats4 { float f[4]; };
struct bf16 { u16 bits; };

#ifdef __CUDACC__
#include "device.cuh"
#else
#include "host.h"
#endif

constexpr int WARP = 32;

DEVICE int lane_index() { return thread_index() % WARP; }
DEVICE int warp_index() { return thread_index() / WARP; }

#ifdef PERSISTENT
constexpr bool IS_TASK = true;
#include "task_block.cuh"
#else
constexpr bool IS_TASK = false;
using namespace own_launch;
#endif

DEVICE float negative_infinity() { return bits_float(0xFF800000u); }

template <class T> DEVICE constexpr T lesser(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE constexpr T greater(T a, T b) { return a < b ? b : a; }
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE float widen(float value) { return value; }
DEVICE float widen(bf16 value) { return bits_float((u32)value.bits << 16); }
DEVICE i64 widen(i64 value) { return value; }
DEVICE float low_bf16(u32 pair) { return bits_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return bits_float(pair & 0xFFFF0000u); }

DEVICE void store(float* to, float value) { *to = value; }
DEVICE void store(bf16* to, float value) { to->bits = (u16)pack_bf16(value, 0.0f); }
DEVICE void store(i64* to, i64 value) { *to = value; }

DEVICE float shuffle(float value, int lane) { return bits_float(shuffle(float_bits(value), lane)); }
DEVICE float shuffle_xor(float value, int mask) { return bits_float(shuffle_xor(float_bits(value), mask)); }

// Unsigned keys in the order of the floats, with -0 equal to +0.
DEVICE u32 ordered_key(float value) {
  const u32 bits = float_bits(value + 0.0f);
  return bits & 0x80000000u ? ~bits : bits | 0x80000000u;
}
