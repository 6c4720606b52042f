// Samples a token from each row of logits, with no sorting.
//
// Each warp summarises one group of 256 logits, and the row's last block to finish does the rest. Every filter keeps
// the tokens from some rank up, so a pass over the row reads only the groups whose best token reaches that floor.
// Top-p is by rejection: a sampled token is accepted if the tokens above it weigh less than p of the total, and
// otherwise the next sample is from those tokens. A processed row is sampled from a copy of its logits, which the warps
// adjust as they summarise. A row with NaN, infinity or no finite logit gives NO_TOKEN.
#pragma once
#include "last_block.cuh"
#include "ranking.cuh"
#include "logit_processors.cuh"

namespace sample {
using namespace ranking;

struct Group;

struct Args {
  const Step* step;
  // [MAX_ROWS][GROUPS], and then the processed logits.
  Group* groups;
  u32* tickets;
  const float* logits;
  u32* output;
};

constexpr int GROUP_TOKENS = 256, PER_LANE = GROUP_TOKENS / WARP;

struct alignas(16) Group {
  u64 best;
  // In scratch, relative to the group's best token. In shared memory, relative to the row's, and from the floor up.
  float weight;
};

// The SplitMix64 generator's output number `index`.
DEVICE u64 random_bits(u64 seed, u64 index) {
  u64 bits = seed + (index + 1) * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return bits ^ bits >> 31;
}

// An entry in a race that each index wins in proportion to its weight: the weight over an exponential variate.
DEVICE u64 race_rank(float weight, u64 seed, int index) {
  const float uniform = fminf(((float)(u32)(random_bits(seed, index) >> 32) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
  return weight > 0.0f ? rank_of(weight / -log1pf(-uniform), index) : 0;
}

DEVICE float sum_lanes(float value) {
  UNROLL for (int step = 1; step < WARP; step *= 2) value += shuffle_xor(value, step);
  return value;
}

template <class S>
struct Sampler {
  Workspace& space;
  Group* groups;
  const float* logits;
  int valid_tokens;
  // log2(e) over the temperature.
  float sharpness;

  DEVICE float weight(float logit, float peak) const {
    return logit == peak ? 1.0f : approx_exp2((logit - peak) * sharpness);
  }

  // Padding, and tokens past the vocabulary, have the lowest ranks of all. NaN has the highest, and so is noticed.
  DEVICE float logit(int token) const {
    return token < valid_tokens ? fminf(logits[token], -negative_infinity()) : negative_infinity();
  }

  // Calls `visit(logit, token)` for this lane's share of a group.
  template <class Visit>
  DEVICE void each_token(int group, Visit visit) const {
    const int first = group * GROUP_TOKENS + lane_index();
    float own[PER_LANE];
    UNROLL for (int i = 0; i < PER_LANE; i++) own[i] = logit(first + i * WARP);
    UNROLL for (int i = 0; i < PER_LANE; i++) visit(own[i], first + i * WARP);
  }

  // Calls `visit(group)`, in one whole warp, for each group that reaches the floor.
  template <class Visit>
  DEVICE void each_group(u64 floor, Visit visit) const {
    constexpr int WARPS = S::THREADS / WARP;
    for (int first = warp_index(); first < S::GROUPS; first += S::THREADS) {
      const int own = first + WARPS * lane_index();
      for (u32 left = ballot(own < S::GROUPS && groups[own].best >= floor); left != 0;) {
        const int lane = 31 - leading_zeros(left);
        left ^= 1u << lane;
        visit(first + WARPS * lane);
      }
    }
  }

  DEVICE Group summarise(int group, bool weighed) const {
    float own[PER_LANE], sum = 0.0f;
    u64 best = 0;
    int count = 0;
    each_token(group, [&](float logit, int token) {
      own[count++] = logit;
      best = greater(best, rank_of(logit, token));
    });
    best = warp_best(best);
    if (!weighed) return {best, 0.0f};
    UNROLL for (int i = 0; i < PER_LANE; i++) sum += weight(own[i], value_of(best));
    return {best, sum_lanes(sum)};
  }

  // The floor that keeps `count` tokens. That many groups' best tokens are a first bound, which rules out most groups.
  DEVICE u64 top_k_floor(u32 count) const {
    u64 bound = 0;
    if (count < S::GROUPS) {
      bound = find_cut<S::THREADS>(space, count, [&](auto visit) {
        for (int group = thread_index(); group < S::GROUPS; group += S::THREADS) visit(groups[group].best);
      });
    }
    const u64 cut = find_cut<S::THREADS>(space, count, [&](auto visit) {
      each_group(bound, [&](int group) {
        each_token(group, [&](float logit, int token) {
          if (rank_of(logit, token) >= bound) visit(rank_of(logit, token));
        });
      });
    });
    // The cut may lie anywhere below the last token that it keeps, even among those that it never saw.
    return greater(cut, bound);
  }

  DEVICE float total_weight() const {
    sync_block();
    float sum = 0.0f;
    for (int group = thread_index(); group < S::GROUPS; group += S::THREADS) sum += groups[group].weight;
    sum = sum_lanes(sum);
    if (lane_index() == 0) space.per_warp[warp_index()] = float_bits(sum);
    sync_block();
    sum = lane_index() < S::THREADS / WARP ? bits_float((u32)space.per_warp[lane_index()]) : 0.0f;
    sync_block();
    return sum_lanes(sum);
  }

  // Drops the tokens below the floor from the groups' weights, and returns what is left.
  DEVICE float raise_floor(u64 floor, float peak) const {
    for (int group = thread_index(); group < S::GROUPS; group += S::THREADS) {
      if (groups[group].best < floor) groups[group].weight = 0.0f;
    }
    each_group(floor, [&](int group) {
      float sum = 0.0f;
      each_token(group, [&](float logit, int token) {
        sum += rank_of(logit, token) >= floor ? weight(logit, peak) : 0.0f;
      });
      sum = sum_lanes(sum);
      if (lane_index() == 0) groups[group].weight = sum;
    });
    return total_weight();
  }

  // The rank of a token sampled by weight from the floor up: one race picks its group, and another the token.
  DEVICE u64 pick(u64 floor, float peak, u64 seed) const {
    u64 entry = 0;
    for (int group = thread_index(); group < S::GROUPS; group += S::THREADS) {
      entry = greater(entry, race_rank(groups[group].weight, random_bits(seed, 0), group));
    }
    const int token = index_of(block_best<S::THREADS>(space, entry)) * GROUP_TOKENS + thread_index();
    entry = 0;
    if (thread_index() < GROUP_TOKENS && rank_of(logit(token), token) >= floor) {
      entry = race_rank(weight(logit(token), peak), random_bits(seed, 1), token);
    }
    const int winner = index_of(block_best<S::THREADS>(space, entry));
    return rank_of(logit(winner), winner);
  }

  // The best token is finite, and weighs 1 above any floor, so every race has a winner.
  DEVICE u64 sample(const SamplingParams& rule, u64 best, u64 seed) const {
    const float peak = value_of(best);
    for (int group = thread_index(); group < S::GROUPS; group += S::THREADS) {
      groups[group].weight *= weight(value_of(groups[group].best), peak);
    }
    u64 floor = rule.top_k > 0 && rule.top_k < S::VOCABULARY ? top_k_floor(rule.top_k) : 0;
    const float total = floor > 0 ? raise_floor(floor, peak) : total_weight();
    if (rule.min_p > 0.0f) {
      const u64 likely = rank_of(fminf(peak, peak + log2f(rule.min_p) / sharpness), LAST_INDEX);
      if (likely > floor) raise_floor(floor = likely, peak);
    }
    NO_UNROLL for (int round = 0;; round++) {
      const u64 rank = pick(floor, peak, random_bits(seed, round));
      if (rank == best || rule.top_p >= 1.0f) return rank;
      floor = rank + 1;
      if (raise_floor(floor, peak) < rule.top_p * total) return rank;
    }
  }
};

template <class S>
DEVICE void run(const Args& args) {
  static_assert(sizeof(Workspace) + S::GROUPS * sizeof(Group) <= S::SHARED_BYTES, "");
  Workspace& space = *(Workspace*)shared_memory();
  pdl_launch_dependents();
  const int row = block_y();
  const Sampling& sampling = step_samplings(args.step)[row];
  const int position = step_row(args.step, sampling.row).position;
  const SamplingParams rule = sampling.params;
  const bool random = rule.temperature > 0.0f;
  const float sharpness = fminf(fmaxf(1.44269504f / rule.temperature, 1e-30f), 1e30f);
  const LogitProcessors& processors = sampling.processors;
  const float* logits = args.logits + row * S::VOCABULARY;
  Sampler<S> sampler = {space, (Group*)(&space + 1), logits, S::VOCABULARY - processors.padding_tokens, sharpness};
  Group* summaries = args.groups + row * S::GROUPS;
  const int own_group = block_x() * (S::THREADS / WARP) + warp_index();

  if (logit_processors::changes_logits(processors)) {
    const int first = own_group * GROUP_TOKENS + lane_index();
    logit_processors::Adjustments<PER_LANE> adjustments(processors, first, S::VOCABULARY);
    float* processed = (float*)(args.groups + S::MAX_ROWS * S::GROUPS) + row * S::VOCABULARY;
    pdl_wait();
    if (processors.counts) adjustments.count_later_rows(args.step, sampling.row, first);
    float own[PER_LANE];
    UNROLL for (int i = 0; i < PER_LANE; i++) own[i] = sampler.logit(first + i * WARP);
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      if (first + i * WARP < sampler.valid_tokens) processed[first + i * WARP] = adjustments.apply(processors, i, own[i]);
    }
    sampler.logits = processed;
  } else {
    pdl_wait();
  }

  if (own_group < S::GROUPS) {
    const Group summary = sampler.summarise(own_group, random);
    if (lane_index() == 0) summaries[own_group] = summary;
  }
  if (!last_block::arrive(args.tickets + row, blocks_x(), space.flag)) return;

  u64 rank = 0;
  for (int group = thread_index(); group < S::GROUPS; group += S::THREADS) {
    const Group summary = summaries[group];
    sampler.groups[group] = summary;
    rank = greater(rank, summary.best);
  }
  rank = block_best<S::THREADS>(space, rank);
  const bool finite = fabsf(value_of(rank)) < -negative_infinity();
  if (random && finite) rank = sampler.sample(rule, rank, random_bits(random_bits(rule.seed, 0), position));
  if (thread_index() == 0) args.output[row] = finite ? index_of(rank) : NO_TOKEN;
}

}  // namespace sample
