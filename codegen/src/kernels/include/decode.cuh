// Decodes weights in registers. sinter-quant's layout/mod.rs describes the records that these functions read.
//
// A lane's weights are numbered by `half` (row g or g + 8) and by `pair` (two neighbouring columns, 0 to 7). A generated
// Format says what a scheme's planes mean:
//   BITS                  of a code, which is also a lane's words of codes; 0 if the first section holds the codes
//   OWN_BYTES             of a record; RECORD_BYTES adds those that its span shares
//   Sections, load_sections(own, shared, sections), copy_shared(from, to)
//   factors(sections, half, col)                   the scale and offset of the RUN_PAIRS pairs from `col`
//   weights(words, sections, factors, half, pair)  as two bf16
//   outer(matrix, row)                             what the row's finished sum is multiplied by
#pragma once
#include "simt.cuh"

constexpr int TILE_ROWS = 16, RECORD_COLS = 64;
// A lane owns this many pairs of neighbouring columns in each of its two rows.
constexpr int LANE_PAIRS = 8, LANE_COLS = 2 * LANE_PAIRS;

// The records that are followed by the bytes they share. A tile has whole spans.
template <class Format> constexpr int SPAN_RECORDS = Format::RECORD_BYTES > Format::OWN_BYTES ? 4 : 1;

// The bytes from the start of a span to a record in it, or in a later span.
template <class Format, class Count> DEVICE Count record_offset(Count record) {
  if constexpr (SPAN_RECORDS<Format> == 1) return record * Format::OWN_BYTES;
  else return record * Format::OWN_BYTES + (record >> 2) * (Format::RECORD_BYTES - Format::OWN_BYTES);
}

DEVICE constexpr float power_of_two(int exponent) { return exponent == 0 ? 1.0f : 2.0f * power_of_two(exponent - 1); }

// Placing the fields under those of an f32 leaves only the difference of the biases to multiply away.
template <int EXP, int MAN> DEVICE float decode_float(u32 code) {
  if constexpr (EXP == 8) return bits_float(code << (23 - MAN));
  if constexpr (EXP == 5 && MAN == 10) return widen_f16(code);
  constexpr float REBIAS = power_of_two(128 - (1 << (EXP - 1)));
  const u32 magnitude = code & ((1u << (EXP + MAN)) - 1);
  return bits_float((code << (31 - EXP - MAN) & 0x80000000u) | magnitude << (23 - MAN)) * REBIAS;
}

// Code 0 stands for a subnormal.
DEVICE float decode_power_of_two(u32 code) { return bits_float(greater(code << 23, 0x00400000u)); }

// An element of a plane that lies in its stored order.
template <int BITS> DEVICE u32 plane_element(const u8* row, int index) {
  if constexpr (BITS == 32) return ((const u32*)row)[index];
  else if constexpr (BITS == 16) return ((const u16*)row)[index];
  else if constexpr (8 % BITS == 0) return row[index * BITS / 8] >> (index * BITS % 8) & ((1u << BITS) - 1);
  else {
    // No byte after the element's last is read, since the plane may end there.
    const int first = index * BITS / 8, last = (index * BITS + BITS - 1) / 8;
    return (row[first] | row[lesser(first + 1, last)] << 8 | row[last] << 16) >> (index * BITS % 8) & ((1u << BITS) - 1);
  }
}

// The value that entry `index` of a table gives to a column.
template <class Value, int WIDTH> DEVICE float table_value(const u32* table, u32 index, int col) {
  const u32 at = index * WIDTH + col % WIDTH;
  if constexpr (sizeof(Value) == 1) return (float)((const u8*)table)[at];
  else return bits_float(table[at]);
}

DEVICE u32 shifted(u32 word, int left) { return left >= 0 ? word << left : word >> -left; }

// The even and the odd code of a pair, at bits 0 and 16. Here and below, the second half's pairs are numbered 8 to 15.
template <int BITS> DEVICE u32 code_pair(const u32* words, int pair) {
  const int word = pair * BITS / 16, at = pair * BITS % 16, here = lesser(BITS, 16 - at);
  const u32 mask = ((1u << BITS) - 1) * 0x10001u, low_mask = ((1u << here) - 1) * 0x10001u;
  if (here == BITS) return words[word] >> at & mask;
  return (words[word] >> at & low_mask) | (words[word + 1] << here & (mask ^ low_mask));
}

// The code of column 2 * pair + odd.
template <int BITS> DEVICE u32 code_at(const u32* words, int pair, int odd) {
  if constexpr (BITS == 32) return words[2 * pair + odd];
  else return code_pair<BITS>(words, pair) >> 16 * odd & 0xFFFFu;
}

// Two minifloats as bf16, too small by the difference of the biases. The scale makes that up.
template <int EXP, int MAN> DEVICE u32 minifloat_pair(const u32* words, int pair) {
  constexpr int BITS = 1 + EXP + MAN;
  constexpr u32 MAGNITUDES = (((1u << (EXP + MAN)) - 1) << (7 - MAN)) * 0x10001u;
  const u32 word = words[pair * BITS / 16];
  const int at = pair * BITS % 16;
  return (shifted(word, 16 - BITS - at) & 0x80008000u) | (shifted(word, 7 - MAN - at) & MAGNITUDES);
}

// The same for e2m1, whose bits the packer has scattered so that three pairs of a word need only a shift and a mask.
// The fourth has the bits that are left: a multiplication copies its top magnitude bit and its sign into place.
DEVICE u32 scattered_pair(const u32* words, int pair) {
  const u32 word = words[pair / 4];
  return (pair % 4 < 3 ? word << pair % 4 * 3 : (word >> 7 & 0x00D800D8u) * (1 + (1 << 5) + (1 << 11))) & 0x81C081C0u;
}

DEVICE u32 both_halves(float value) { return pack_bf16(value, value); }
DEVICE u32 both_halves(u32 pair, int half) { return permute_bytes(pair, 0, half == 0 ? 0x1010 : 0x3232); }

// Exact, short of overflow and underflow.
DEVICE u32 times_power_of_two(u32 pair, int exponent) {
  return exponent == 0 ? pair : fma_bf16x2(pair, (u32)(127 + exponent) * 0x800080u, 0x80008000u);
}

// The low byte of a bf16 counts in steps of 2^-133, so an integer that lies within a byte needs only a mask, and one
// shift serves the whole byte. This is the bit at which it stays.
template <int BITS> DEVICE constexpr int integer_place(int pair) { return pair * BITS % 8 + BITS <= 8 ? pair * BITS % 8 : 0; }

template <int BITS> DEVICE u32 integer_pair(const u32* words, int pair) {
  const int at = pair * BITS % 16;
  if (at % 8 + BITS > 8) return code_pair<BITS>(words, pair);
  return words[pair * BITS / 16] >> (at & 8) & ((1u << BITS) - 1) * 0x10001u << at % 8;
}

// Two of a word's four bytes, as integers like those of integer_pair.
DEVICE u32 byte_pair(u32 bytes, int pair) { return permute_bytes(bytes, 0, pair % 2 == 0 ? 0x4140 : 0x4342); }

// Looks consecutive codes of 4 bits up in the 16 bytes of four words. A byte permutation picks four among eight, so a
// third chooses between the results of two, by each code's top bit.
template <u32 A, u32 B, u32 C, u32 D> DEVICE u32 nibble_table_pair(const u32* words, int pair) {
  const u32 word = words[pair / 4], at = pair / 2 % 2 * 16;
  const u32 low_bits = (word & 0x77777777u) >> at, top_bits = ((word >> 1 & 0x44444444u) | 0x32103210u) >> at;
  return byte_pair(permute_bytes(permute_bytes(A, B, low_bits), permute_bytes(C, D, low_bits), top_bits), pair);
}

// The byte that holds both codes of such a pair.
DEVICE u32 nibble_pair(const u32* words, int pair) { return permute_bytes(words[pair / 4], 0, 0x4440 + pair % 4); }

// A pair like those of byte_pair from a grid's entry of WIDTH bytes.
template <int WIDTH> DEVICE u32 grid_pair(const u32* entry, int pair) {
  if constexpr (WIDTH == 4) return byte_pair(*entry, pair);
  else {
    const Words2 both = *(const Words2*)entry;
    return byte_pair(both.w[pair / 2 % 2], pair);
  }
}

// Negates the columns whose bit is set in the signs of eight. Of 7 signs, the eighth makes the count even. One
// multiplication moves both of a pair's bits into place.
template <int BITS> DEVICE u32 with_signs(u32 weights, u32 signs, int pair) {
  if constexpr (BITS == 7) signs += count_ones(signs) << 7;
  return weights ^ (signs * (0x8001u << (15 - pair % 4 * 2)) & 0x80008000u);
}

// Pairs of bf16. A weight is (code + less_centre) * scale + offset.
struct PairFactors { u32 scale, offset, less_centre; };

// `place` is the integer_place of the codes.
DEVICE u32 scaled(u32 codes, int place, const PairFactors& factors) {
  return fma_bf16x2(codes, times_power_of_two(factors.scale, -place), factors.offset);
}

// An offset can cancel the scaled code, which would magnify the error of rounding either to bf16. So the integer that
// is nearest to the weights' zero is first taken from the code, exactly, and less than half a step of offset remains.
// The centred codes are 2^POWER times too small. That also lets one saturating multiplication bound the centre.
template <int POWER> DEVICE PairFactors centred_factors(float scale, float offset) {
  constexpr float UNIT = power_of_two(POWER), ROUNDER = power_of_two(23 - POWER);
  scale *= UNIT;
  const float less_centre = ROUNDER - (clamp_to_unit(-offset * approx_reciprocal(scale)) + ROUNDER);
  return {both_halves(scale), both_halves(fmaf(-less_centre, scale, offset)), both_halves(less_centre)};
}

template <int POWER> DEVICE u32 centred(u32 codes, int place, const PairFactors& factors) {
  const u32 to_unit = (u32)(127 + 133 - POWER - place) * 0x800080u;
  return fma_bf16x2(fma_bf16x2(codes, to_unit, factors.less_centre), factors.scale, factors.offset);
}

// A lane's entry of a section, in WORDS words. ALIGNED says that the section starts on a multiple of 8 bytes.
template <int BITS, int GROUPS, int WORDS, bool ALIGNED> struct Entry {
  static constexpr bool STRADDLES = BITS > 32 && BITS % 32 != 0;
  u32 words[WORDS];

  static DEVICE int number() { return lane_index() * GROUPS / 4; }

  DEVICE void load(const u8* section) {
    if constexpr (BITS == 8) words[0] = section[number()];
    else if constexpr (BITS == 16) words[0] = ((const u16*)section)[number()];
    else if constexpr (BITS == 64 && ALIGNED) {
      const Words2 both = ((const Words2*)section)[number()];
      words[0] = both.w[0], words[1] = both.w[1];
    } else {
      constexpr int LAST = (8 * GROUPS * BITS - 1) / 32;
      constexpr bool OVERRUNS = (8 * GROUPS - 1) * BITS / 32 + WORDS - 1 > LAST;
      const int first = STRADDLES ? number() * BITS / 32 : number() * WORDS;
      UNROLL for (int w = 0; w < WORDS; w++) words[w] = ((const u32*)section)[OVERRUNS && w == WORDS - 1 ? lesser(first + w, LAST) : first + w];
    }
  }

  // An entry is moved into place here and not in `load`, which must not wait for its data.
  DEVICE u32 word(int w) const {
    if constexpr (STRADDLES) return funnel_right(words[w], words[lesser(w + 1, WORDS - 1)], number() * BITS % 32);
    else return words[w];
  }

  template <int WIDTH> DEVICE u32 field(int first) const {
    constexpr u32 MASK = ~0u >> (32 - WIDTH);
    if (BITS > 16 && WIDTH == 8 && first % 8 == 0) return permute_bytes(word(first / 32), 0, 0x4440 + first % 32 / 8);
    if (first % 32 + WIDTH > 32) return funnel_right(word(first / 32), word(first / 32 + 1), first % 32) & MASK;
    return word(first / 32) >> first % 32 & MASK;
  }

  // Both halves' minifloats, if the entry has nothing else, as a pair of bf16.
  template <int EXP, int MAN> DEVICE u32 widened() const {
    const u32 spread = permute_bytes(words[0], 0, 0x4140);
    return times_power_of_two(minifloat_pair<EXP, MAN>(&spread, 0), 128 - (1 << (EXP - 1)));
  }
};

// A lane's share of 16 x 64 weights.
template <class Format> struct Record {
  static constexpr int BITS = Format::BITS;
  u32 words[BITS > 0 ? BITS : 1];
  typename Format::Sections sections;

  // Record `number`, counted from the start of a span.
  template <bool GLOBAL = true> DEVICE void load(const u8* span, int number) {
    const u8* last = span + record_offset<Format>(number | (SPAN_RECORDS<Format> - 1));
    load_parts<GLOBAL>(span + record_offset<Format>(number), last + Format::OWN_BYTES);
  }

  // From shared memory, where a copy of the shared bytes follows each record.
  DEVICE void load_staged(const u8* record) { load_parts<false>(record, record + Format::OWN_BYTES); }

  template <bool GLOBAL> DEVICE void load_parts(const u8* own, const u8* shared) {
    UNROLL for (int p = 0; p < BITS / 4; p++) {
      const Words4* from = (const Words4*)own + p * WARP + lane_index();
      const Words4 piece = GLOBAL ? load_streaming(from) : *from;
      UNROLL for (int w = 0; w < 4; w++) words[4 * p + w] = piece.w[w];
    }
    if constexpr (BITS % 4 >= 2) {
      const Words2 piece = ((const Words2*)own + BITS / 4 * 2 * WARP)[lane_index()];
      words[BITS / 4 * 4] = piece.w[0], words[BITS / 4 * 4 + 1] = piece.w[1];
    }
    if constexpr (BITS % 2 == 1) words[BITS - 1] = ((const u32*)own + (BITS - 1) * WARP)[lane_index()];
    Format::load_sections(own, shared, sections);
  }

  // Keeps the compiler from decoding before this point.
  DEVICE void hold_codes() {
    if constexpr (BITS > 0) hold(words);
    else hold(sections.entry0.words);
  }

  // A dot product ignores order, so step s of the record simply takes each lane's pairs 2s and 2s + 1.
  DEVICE void decode(u32 (&fragments)[4][4]) const {
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int first = 0; first < LANE_PAIRS; first += Format::RUN_PAIRS) {
        const PairFactors factors = Format::factors(sections, half, 2 * first);
        UNROLL for (int pair = first; pair < first + Format::RUN_PAIRS; pair++)
          fragments[pair / 2][pair % 2 * 2 + half] = Format::weights(words, sections, factors, half, pair);
      }
    }
  }
};

// Eight activations from column `col` of a row of COLS, with zeros past its end.
template <int COLS> DEVICE Words4 load_activations(const bf16* row, int col) {
  Words4 eight = {};
  if constexpr (COLS % 8 == 0) {
    if (COLS % RECORD_COLS == 0 || col < COLS) eight = *(const Words4*)(row + col);
  } else {
    UNROLL for (int i = 0; i < 8; i++) eight.w[i / 2] |= col + i < COLS ? (u32)row[col + i].bits << (i % 2 * 16) : 0;
  }
  return eight;
}
