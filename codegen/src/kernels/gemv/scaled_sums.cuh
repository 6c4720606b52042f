// Multiplies one vector by records whose codes go to the tensor cores bare. Scales then apply to the sums, in f32, which
// takes a few instructions for each group in place of one or two for each pair of weights.
//
// One vector leaves the mma's 8 columns free to keep the groups apart. Column 2t + r holds only the 16 inputs of lane t
// in record r of two, so lane t receives the sums of exactly the weights whose scale it has loaded.
//
// A Format that allows this also has:
//   codes(words, sections, table, half, pair)  two bf16 that are 2^(CODE_POWER - place(pair)) times too small
//   scale(sections, half, col), offset(..)     a weight is (code - ZERO) * scale + offset; HAS_OFFSET
//   UNIT                                       the factor that `outer` includes for the sake of `weights`
//   TABLE_ENTRIES, ENTRY_WORDS, table()        what `codes` looks up, in global memory; 0 entries if nothing
#pragma once
#include "decode.cuh"

// A Format's table in shared memory. Lanes use COPIES of each entry in turn, so that their lookups seldom share a bank.
template <class Format, int COPIES> struct SharedTable {
  static constexpr int WORDS = Format::ENTRY_WORDS, STRIDE = COPIES * WORDS, PIECES = Format::TABLE_ENTRIES * STRIDE / 4;
  u32* words;

  // A barrier must follow.
  template <int THREADS> DEVICE void fill() const {
    UNROLL for (int round = 0; round < ceil_div(PIECES, THREADS); round++) {
      const int piece = round * THREADS + thread_index();
      if (PIECES % THREADS != 0 && piece >= PIECES) break;
      Words4 four;
      UNROLL for (int w = 0; w < 4; w++)
        four.w[w] = Format::table()[(STRIDE >= 4 ? piece / ceil_div(STRIDE, 4) : piece * (4 / STRIDE) + w / STRIDE) * WORDS + w % WORDS];
      ((Words4*)words)[piece] = four;
    }
  }

  DEVICE const u32* entry(u32 index) const { return (const u32*)((const u8*)words + (index * (4 * STRIDE) | lane_index() % COPIES * (4 * WORDS))); }
};

// The same interface on the table in global memory.
template <class Format> struct GlobalTable {
  static DEVICE const u32* entry(u32 index) { return Format::table() + index * Format::ENTRY_WORDS; }
};

template <class Format> struct ScaledSums {
  // Inputs are raised by this many powers of two, so that their products with subnormal codes stay normal in f32.
  static constexpr int INPUT_POWER = 64, RUNS = LANE_PAIRS / Format::RUN_PAIRS, RUN_STEPS = 4 / RUNS;
  static constexpr bool NEEDS_TOTALS = Format::HAS_OFFSET || Format::ZERO != 0.0f;

  float sums[2] = {};  // By half, over this lane's columns.
  u32 inputs[LANE_PAIRS];
  float totals[RUNS][4];  // Of the inputs, by record.

  // Which of two records' inputs this lane loads.
  static DEVICE int own_record() { return lane_index() / 4 % 2; }

  DEVICE void load_inputs(const bf16* record) {
    const Words4* from = (const Words4*)record + lane_index() % 4 * 2;
    const Words4 both[2] = {from[0], from[1]};
    const u32 raise = lane_index() / 8 == lane_index() % 4 ? (127 + INPUT_POWER) * 0x800080u : 0;
    UNROLL for (int pair = 0; pair < LANE_PAIRS; pair++) inputs[pair] = fma_bf16x2(both[pair / 4].w[pair % 4], raise, 0x80008000u);
    if constexpr (NEEDS_TOTALS) {
      constexpr u32 LOWER = (127 - INPUT_POWER) * 0x800080u;
      const u32 lower[4] = {LOWER, LOWER, LOWER, LOWER};
      UNROLL for (int i = 0; i < 4 * RUNS; i++) totals[i / 4][i % 4] = 0.0f;
      UNROLL for (int s = 0; s < 4; s++) mma(totals[s / RUN_STEPS], lower, inputs[2 * s], inputs[2 * s + 1]);
    }
    UNROLL for (int pair = 0; pair < LANE_PAIRS; pair++) inputs[pair] = times_power_of_two(inputs[pair], -Format::place(pair));
  }

  // `which` of the two records whose inputs were loaded.
  template <class Table> DEVICE void add(const Record<Format>& record, int which, const Table& table) {
    constexpr float TO_UNITS = power_of_two(Format::CODE_POWER - INPUT_POWER);
    UNROLL for (int run = 0; run < RUNS; run++) {
      float columns[4] = {};
      UNROLL for (int s = run * RUN_STEPS; s < (run + 1) * RUN_STEPS; s++) {
        u32 fragment[4];
        UNROLL for (int i = 0; i < 4; i++) fragment[i] = Format::codes(record.words, record.sections, table, i % 2, 2 * s + i / 2);
        mma(columns, fragment, inputs[2 * s], inputs[2 * s + 1]);
      }
      UNROLL for (int half = 0; half < 2; half++) {
        const int col = run * LANE_COLS / RUNS;
        const float sum = columns[2 * half + which];
        const float centred = Format::ZERO == 0.0f ? sum * TO_UNITS : fmaf(sum, TO_UNITS, -Format::ZERO * totals[run][which]);
        sums[half] = fmaf(centred, Format::scale(record.sections, half, col), sums[half]);
        if constexpr (Format::HAS_OFFSET) sums[half] = fmaf(totals[run][which], Format::offset(record.sections, half, col), sums[half]);
      }
    }
  }

  // The sum of a row, before its `outer`.
  DEVICE float total(int half) const {
    float sum = sums[half];
    UNROLL for (int mask = 1; mask < 4; mask *= 2) sum += shuffle_xor(sum, mask);
    return sum * (1.0f / Format::UNIT);
  }
};
