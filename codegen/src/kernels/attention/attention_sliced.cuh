// Attention for heads that one warp's registers cannot hold, and for any whose values are not as wide as their keys.
//
// A team is up to QUERIES queries of one KV head that share their keys, and a block takes one split of those keys.
// SLICES warps share 16 queries. Each multiplies one slice of the queries' elements, they add up their scores through
// shared memory, and each then sums one slice of the values' columns. The block reads a tile of the cache once for all
// its queries, and a latent tile serves as both keys and values.
//
// With SPANS, the rows are one chunk, and its queries are numbered by row and then by head. Otherwise a team stays
// within one row, whose keys may be selected blocks or summaries.
#pragma once
#include "attention_tiles.cuh"
#include "last_block.cuh"

namespace attention_sliced {
using namespace attention_tiles;

// Where the block's result goes. It waits in shared memory because the loop needs every register.
struct Destination {
  int ticket, split, splits, kv_head, first_query, queries;
};

template <class S>
struct Team : Destination {
  static constexpr int GROUP = S::HEADS / S::KV_HEADS;
  // The launch's rows that have queries in the team.
  int first_row, last_row;

  DEVICE bool find(const Args& args) {
    if constexpr (S::SPANS) {
      const int all = (int)args.rows * GROUP, teams = ceil_div(all, S::QUERIES);
      // The last rows have the most keys, so they go first.
      splits = greater(1, S::SPLITS / teams);
      const int block = (block_y() * blocks_x() + block_x()) / S::KV_HEADS, team = teams - 1 - block / splits;
      kv_head = block_x() % S::KV_HEADS, split = block % splits, ticket = team * S::KV_HEADS + kv_head;
      first_query = team * S::QUERIES, queries = lesser(S::QUERIES, all - first_query);
    } else {
      constexpr int PARTS = ceil_div(GROUP, S::QUERIES), TEAMS = S::KV_HEADS * PARTS;
      const auto [row, part] = last_block::interleave();
      const int team = part % TEAMS, first_head = team % PARTS * S::QUERIES;
      splits = S::SPLITS, split = part / TEAMS, kv_head = team / PARTS, ticket = row * TEAMS + team;
      first_query = row * GROUP + first_head, queries = lesser(S::QUERIES, GROUP - first_head);
    }
    first_row = first_query / GROUP, last_row = (first_query + queries - 1) / GROUP;
    return first_query >= 0;
  }
};

template <class S>
struct Shared {
  static constexpr int VALUES_AT = S::LATENT ? 0 : S::WIDTH;
  // A row has a key, and then its value unless that is part of the key.
  Tile<S::TILE_KEYS, greater(S::WIDTH, VALUES_AT + S::VALUE_WIDTH)> tiles[S::STAGES];
  Floats4 scores[S::SLICES > 1 ? S::THREADS / WARP : 1][S::TILE_KEYS / 8][WARP];
  Destination destination;
  int first_partial;
  u32 last;
};

// The number of a query among all the heads of the launch's rows.
template <class S>
DEVICE i64 head_of(int kv_head, int query) {
  constexpr int GROUP = S::HEADS / S::KV_HEADS;
  return (i64)(query / GROUP) * S::HEADS + kv_head * GROUP + query % GROUP;
}

template <class S>
DEVICE int own_slice() {
  return warp_index() % S::SLICES;
}

// Which of the team's queries a half of this lane holds.
template <class S>
DEVICE int own_query(int half) {
  return warp_index() / S::SLICES * 16 + 8 * half + fragment_row();
}

// Starts copying a head of SIZE elements to a row of WIDTH. THREADS / TILE_KEYS neighbouring threads share the row.
template <class S, int SIZE, int WIDTH, class T>
DEVICE void fetch_head(bf16* to, const T* all, u32 entry, int kv_head) {
  constexpr int STRIDE = S::THREADS / S::TILE_KEYS * 8;
  const T* from = all + ((u64)entry * S::KV_HEADS + kv_head) * SIZE;
  UNROLL for (int first = 0; first < WIDTH; first += STRIDE) {
    const int column = first + thread_index() * 8 % STRIDE;
    const bool inside = first + STRIDE <= SIZE || column < SIZE;
    if (first + STRIDE <= WIDTH || column < WIDTH) copy_async(to + column, from + (SIZE == WIDTH || inside ? column : 0), inside);
  }
}

// Turns the slices' parts of each score into their sum. Every warp adds in one order, so all get the same weights.
template <class S>
DEVICE void add_slices(Shared<S>& shared, float (&scores)[S::TILE_KEYS / 8][4]) {
  UNROLL for (int n = 0; n < S::TILE_KEYS / 8; n++) {
    shared.scores[warp_index()][n][lane_index()] = {{scores[n][0], scores[n][1], scores[n][2], scores[n][3]}};
  }
  sync_block();
  UNROLL for (int n = 0; n < S::TILE_KEYS / 8; n++) {
    // The sum of two does not depend on their order.
    UNROLL for (int slice = S::SLICES == 2; slice < S::SLICES; slice++) {
      const int warp = S::SLICES == 2 ? warp_index() ^ 1 : warp_index() - own_slice<S>() + slice;
      const Floats4 part = shared.scores[warp][n][lane_index()];
      UNROLL for (int i = 0; i < 4; i++) scores[n][i] = slice == 0 ? part.f[i] : scores[n][i] + part.f[i];
    }
  }
}

// Writes the block's means as its split's, or as the team's if it is alone.
template <class S>
DEVICE void finish(const Args& args, Shared<S>& shared, const Softmax<S::VALUE_WIDTH / S::SLICES>& softmax) {
  constexpr int PIECES = S::VALUE_SIZE / 8;
  const Destination to = shared.destination;
  auto* partials = (Partial<S::QUERIES, S::VALUE_SIZE>*)args.scratch + (to.splits > 1 ? shared.first_partial : 0);
  const auto output = [&](int query) { return args.output + head_of<S>(to.kv_head, to.first_query + query) * S::VALUE_SIZE; };
  const int first_column = own_slice<S>() * (S::VALUE_WIDTH / S::SLICES);
  UNROLL for (int half = 0; half < 2; half++) {
    const int query = own_query<S>(half);
    bf16* mean = to.splits > 1 ? partials[to.split].mean[query] : output(query);
    const float log2_total = softmax.finish(half, mean + first_column, S::VALUE_SIZE - first_column, query < to.queries);
    if (to.splits > 1 && first_column + fragment_column() == 0) partials[to.split].log2_total[query] = log2_total;
  }
  if (to.splits == 1 || !last_block::arrive(args.tickets + to.ticket, to.splits, shared.last)) return;
  NO_UNROLL for (int piece = thread_index(); piece < to.queries * PIECES; piece += S::THREADS) {
    const int query = piece / PIECES, column = piece % PIECES * 8;
    *(Words4*)(output(query) + column) = to.splits <= 8 ? merge<Words4, 8>(partials, to.splits, query, column)
                                                        : merge<Words4, 24>(partials, to.splits, query, column);
  }
}

template <class S>
DEVICE void run(const Args& args) {
  constexpr int KEYS = S::TILE_KEYS, GROUP = S::HEADS / S::KV_HEADS, SLICE = S::WIDTH / S::SLICES;
  static_assert(sizeof(Shared<S>) <= S::SHARED_BYTES && S::THREADS == S::QUERIES / 16 * S::SLICES * WARP, "");
  Shared<S>& shared = *(Shared<S>*)shared_memory();

  pdl_launch_dependents();
  Team<S> team;
  if (!team.find(args)) return;
  const Row place = args.step_rows[team.last_row];
  const int start = place.position - team.last_row;
  KeyList<S> list(args, team.last_row, place.position);
  if constexpr (S::SPANS) {
    list.run_start = window_start<S>(start + team.first_row);
    list.length = place.position + 1 - list.run_start;
  }
  // The last block reads a partial result of each split, which takes as long as MERGE_KEYS keys do. The square root
  // makes its own split and that merge equally long.
  const int all_tiles = ceil_div(list.length, KEYS), first_partial = team.ticket * team.splits;
  team.splits = lesser(lesser(team.splits, all_tiles), greater(1, (int)sqrtf((float)(list.length / S::MERGE_KEYS))));
  if (team.split >= team.splits) return;
  const int begin = (i64)all_tiles * team.split / team.splits, end = (i64)all_tiles * (team.split + 1) / team.splits;
  if (thread_index() == 0) shared.destination = team, shared.first_partial = first_partial;
  pdl_wait();

  // A key's block is read two tiles before its fetch, and its page one, so that no load waits for another. Keys past the
  // end repeat the last one, since unwritten entries may be NaN.
  const int own_key = thread_index() / (S::THREADS / KEYS);
  const auto key_in = [&](int tile) { return lesser(tile * KEYS + own_key, list.length - 1); };
  const auto in_block = [&](int tile) { return !S::SPANS && key_in(tile) < list.in_blocks; };
  u32 block = 0, next_block = 0, page = 0;
  const auto position_in = [&](int tile) -> u32 {
    const u32 key = key_in(tile);
    return in_block(tile) ? block * S::BLOCK_TOKENS + key % list.BLOCK_KEYS : list.run_start + key - list.in_blocks;
  };
  const auto read_block = [&](int tile) {
    if (in_block(tile)) next_block = list.block(key_in(tile));
  };
  const auto read_page = [&](int tile) {
    block = next_block;
    if (S::WINDOW == 0 || in_block(tile)) {
      page = args.pages[place.sequence * S::PAGES_PER_SEQUENCE + position_in(tile) / S::PAGE_TOKENS];
    }
    read_block(tile + 1);
  };
  const auto token_in = [&](int tile) {
    if (S::WINDOW > 0 && !in_block(tile)) return window_token<S>(place.sequence, position_in(tile), start);
    const u32 token = page * S::PAGE_TOKENS + position_in(tile) % S::PAGE_TOKENS;
    return S::SUMMARIES && in_block(tile) ? IN_SUMMARIES | token / S::BLOCK_TOKENS : token;
  };
  const auto fetch = [&](int tile) {
    if (tile < end) {
      bf16* to = shared.tiles[(u32)tile % S::STAGES].at[own_key];
      with_entry<S>(args, token_in(tile), [&](const auto* keys, const auto* values, u32 entry) {
        fetch_head<S, S::HEAD_SIZE, S::WIDTH>(to, keys, entry, team.kv_head);
        if (!S::LATENT) fetch_head<S, S::VALUE_SIZE, S::VALUE_WIDTH>(to + S::WIDTH, values, entry, team.kv_head);
      });
      read_page(tile + 1);
    }
    commit_copies();
  };
  read_block(begin);
  read_page(begin);
  NO_UNROLL for (int tile = begin; tile < begin + S::STAGES - 1; tile++) fetch(tile);

  // Queries past the end repeat the last one, and are not written.
  const auto query_of = [&](int half) { return team.first_query + lesser(own_query<S>(half), team.queries - 1); };
  const int first_element = own_slice<S>() * SLICE;
  u32 query[SLICE / 16][4];
  Softmax<S::VALUE_WIDTH / S::SLICES> softmax;
  UNROLL for (int half = 0; half < 2; half++) {
    const i64 head = head_of<S>(team.kv_head, query_of(half));
    const bf16* source = args.query + head * S::HEAD_SIZE + first_element + fragment_column();
    UNROLL for (int n = 0; n < SLICE / 8; n++) {
      const bool inside = S::HEAD_SIZE == S::WIDTH || first_element + 8 * n < S::HEAD_SIZE;
      query[n / 2][n % 2 * 2 + half] = inside ? *(const u32*)(source + 8 * n) : 0;
    }
    if (S::SINKS && team.split == 0) start_with_sink(args.sinks[head], softmax.peak[half], softmax.lane_total[half]);
  }

  NO_UNROLL for (int tile = begin; tile < end; tile++) {
    // After the barrier this tile has arrived, and no warp still reads the one before it or its scores.
    wait_copies<S::STAGES - 2>();
    sync_block();
    fetch(tile + S::STAGES - 1);
    const auto& cached = shared.tiles[(u32)tile % S::STAGES];
    float scores[KEYS / 8][4] = {};
    UNROLL for (int k = 0; k < SLICE / 16; k++) {
      UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
        multiply_transposed(scores[n], scores[n + 1], query[k], cached, 8 * n, first_element + 16 * k);
      }
    }
    if constexpr (S::SLICES > 1) add_slices(shared, scores);
    UNROLL for (int half = 0; half < 2; half++) {
      const int last_key = list.length - 1 - (S::SPANS ? team.last_row - query_of(half) / GROUP : 0);
      UNROLL for (int i = 0; i < KEYS / 4; i++) {
        const int age = last_key - (tile * KEYS + i / 2 * 8 + fragment_column() + i % 2);
        const bool seen = age >= 0 && (!S::SPANS || S::WINDOW == 0 || age < S::WINDOW);
        float& score = scores[i / 2][2 * half + i % 2];
        score = seen ? log2_score<S>(score) : negative_infinity();
      }
    }
    softmax.absorb(scores, cached, Shared<S>::VALUES_AT + own_slice<S>() * (S::VALUE_WIDTH / S::SLICES));
  }
  finish(args, shared, softmax);
}

}  // namespace attention_sliced
