// Puts the CPU's sums in place of a matmul's own, for the experts that the CPU took. The epilogue cannot tell them apart.
#pragma once
#include "host_requests.cuh"
#include "decode.cuh"

// The first block to get here sends the launch's inputs. `shared_flag` is free again afterwards.
template <int THREADS, class Work> DEVICE void send_to_cpu(ExpertCache* cache, const Work& work, int picks, float& shared_flag) {
  const u32 number = load_coherent(&cache->number) + Work::TURN;
  if (thread_index() == 0) shared_flag = atomic_exchange(&cache->posted, number) != number;
  sync_block();
  const bool is_first = shared_flag != 0.0f;
  sync_block();
  if (!is_first) return;
  work.template write<THREADS>(*cache, picks);
  post_request(*cache, number);
}

// Follows a GEMV's multiplication, so the hits are done while the CPU works. `place_of(turn, group, group_tile)` is
// where a tile starts among the CPU's sums, or -1. A block with no such tile does not wait.
template <int TURN, class Shape, template <class> class Skeleton, class PlaceOf>
DEVICE void take_cpu_sums(ExpertCache* cache, const Skeleton<Shape>& gemv, int turns, PlaceOf place_of) {
  constexpr int TILES = Shape::BLOCK_GROUPS * Shape::GROUP_TILES;
  const u32 number = load_coherent(&cache->number) + TURN;
  const u32* sums = (const u32*)cache->cpu_sums;
  bool has_waited = false;
  NO_UNROLL for (int first = warp_index() * WARP; first < turns * TILES * TILE_ROWS; first += Shape::THREADS) {
    const int item = first + lane_index(), lane = item % TILE_ROWS, tile = item / TILE_ROWS % TILES, turn = item / TILE_ROWS / TILES;
    const int place = turn < turns ? place_of(turn, tile / Shape::GROUP_TILES, tile % Shape::GROUP_TILES) : -1;
    if (!ballot(place >= 0)) continue;
    if (lane_index() == 0 && !has_waited) await_host(cache, number);
    has_waited = true;
    sync_warp();
    if (place < 0) continue;
    const float sum = gemv.split == 0 ? bits_float(load_volatile(sums + place + lane)) : 0.0f;
    UNROLL for (int slice = 0; slice < Shape::SLICES; slice++) gemv.sum_of(tile * Shape::SLICES + slice, turn, lane) = slice == 0 ? sum : 0.0f;
  }
  sync_block();  // The epilogue reads other warps' sums.
}

// Takes the place of a GEMM's multiplication. The host wrote the sums before it launched the kernel.
template <int PICK_SUMS, class Gemm, int GROUP_TILES>
DEVICE void load_cpu_sums(const ExpertCache* cache, const Gemm& gemm, const int* picks, int tokens, const int (&first_sums)[GROUP_TILES]) {
  for (int token = lane_index() / TILE_ROWS; token < tokens; token += WARP / TILE_ROWS) {
    const u32* sums = (const u32*)cache->cpu_sums + (u64)picks[token] * PICK_SUMS + lane_index() % TILE_ROWS;
    UNROLL for (int own = 0; own < Gemm::TILES; own++)
      Gemm::total(warp_index() * Gemm::TILES + own, token, lane_index() % TILE_ROWS) =
          bits_float(load_volatile(sums + first_sums[own % GROUP_TILES] + gemm.tiles[own] * TILE_ROWS));
  }
  sync_block();  // The epilogue reads other warps' sums.
}
