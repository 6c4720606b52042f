// Reads single weights out of a packed matrix, so that a head that is also the embedding table needs only one copy.
// sinter-quant's layout/ describes the records.
#pragma once
#include "decode.cuh"

// Where one weight lies. RECORD_BYTES adds the bytes that a span shares to a record's OWN_BYTES.
template <int TILE_BYTES, int OWN_BYTES, int RECORD_BYTES> struct PackedWeight {
  const u8 *own, *shared;
  int lane, half, lane_col;

  DEVICE PackedWeight(const u8* matrix, int row, int col)
      : lane(row % 8 * 4 + col % RECORD_COLS / LANE_COLS), half(row % TILE_ROWS / 8), lane_col(col % LANE_COLS) {
    const int record = col / RECORD_COLS;
    const u8* span = matrix + (u64)(row / TILE_ROWS) * TILE_BYTES + record / 4 * (3 * OWN_BYTES + RECORD_BYTES);
    own = span + record % 4 * OWN_BYTES, shared = span + 4 * OWN_BYTES;
  }

  DEVICE int number() const { return half * LANE_COLS + lane_col; }

  // A lane's BITS words lie in pieces of four, then two, then one.
  template <int BITS> DEVICE u32 word(int at) const {
    const int size = at < BITS / 4 * 4 ? 4 : at < BITS / 2 * 2 ? 2 : 1, place = at & (size - 1);
    return ((const u32*)own)[(at - place) * WARP + lane * size + place];
  }

  // The 16 bits of a word that belong to the even or to the odd columns.
  template <int BITS> DEVICE u32 own_half(int at) const { return word<BITS>(at) >> lane_col % 2 * 16 & 0xFFFFu; }

  template <int BITS> DEVICE u32 paired_code() const {
    if constexpr (BITS == 32) {
      return word<BITS>(number());
    } else {
      const int first = number() / 2 * BITS;
      const u32 both = own_half<BITS>(first / 16) | own_half<BITS>((first + BITS - 1) / 16) << 16;
      return both >> first % 16 & ((1u << BITS) - 1);
    }
  }

  DEVICE u32 consecutive_code() const { return word<4>(number() / 8) >> number() % 8 * 4 & 15; }

  DEVICE u32 scattered_code() const {
    const u32 bits = own_half<4>(number() / 8), pair = number() / 2 % 4;
    return pair < 3 ? (bits >> (6 - 3 * pair) & 7) | (bits >> (15 - 3 * pair) & 1) << 3 : (bits >> 13 & 3) | (bits >> 10 & 3) << 2;
  }

  // An element of a plane that has COUNT of them for a lane's columns. A section is whole words.
  template <int GROUPS, int ENTRY_BITS, int FIRST_BIT, int STRIDE_BITS, int COUNT, int BITS> DEVICE u32 field(const u8* section) const {
    const int first = lane * GROUPS / 4 * ENTRY_BITS + FIRST_BIT + (half * COUNT + lane_col * COUNT / LANE_COLS) * STRIDE_BITS;
    const u32* words = (const u32*)section;
    return (u32)((words[first / 32] | (u64)words[(first + BITS - 1) / 32] << 32) >> first % 32 & (((u64)1 << BITS) - 1));
  }
};
