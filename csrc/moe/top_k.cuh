// A warp chooses one token's experts. Each lane holds kPerLane neighbouring ones.
#pragma once

#include "arguments.cuh"

namespace mlafuse::moe {

// Lane k has the token's k-th choice. Later lanes have none.
struct Choice {
  int expert = -1;
  float gain = 0;
};

// The usual way to turn a logit into a score, and the only one whose experts may be in groups.
struct Sigmoid {
  static constexpr bool kHasGroups = true;

  static MLAFUSE_DEVICE float of(float logit) { return sigmoid(logit); }
};

template <class Score>
MLAFUSE_DEVICE float score_of(const Router& router, float logit) {
  if (router.round_logits) logit = unpack(Bf16{}, pack(Bf16{}, 0, logit)).y;
  return Score::of(logit);
}

// The whole warp calls this with the scores of its choices, or 0 in a lane that has none.
MLAFUSE_DEVICE float gain_of(const Router& router, float score) {
  const float total = reduce_lanes<kMaxTopK>(score, Sum{});
  return score * (router.scale * (router.renormalise ? fast_reciprocal(total + 1e-20f) : 1.0f));
}

template <int kPerLane, class Score>
struct TopK {
  // Keys order as their scores do. This one lies below every score's.
  static constexpr uint32_t kExcluded = 0;
  static_assert(kPerLane >= kMaxTopK);

  const Router& router;
  const int lane = threadIdx.x % kWarpSize;
  const bool present = lane * kPerLane < router.experts;
  const int first = present ? lane * kPerLane : 0;

  // Ties go to the lower index. NaN scores still give distinct experts, with NaN gains.
  MLAFUSE_DEVICE Choice choose(int token) const {
    float scores[kPerLane], biased[kPerLane];
    read_scores(token, scores, biased);
    const bool allowed =
        (!Score::kHasGroups || router.groups == 1 || in_best_groups(biased)) && present;
    uint64_t ranked[kPerLane];  // a key, and then the complement of its expert
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const uint32_t key = allowed ? key_of(biased[i]) : kExcluded;
      ranked[i] = uint64_t(key) << 32 | uint32_t(~(lane * kPerLane + i));
    }
    sort(ranked);

    // Each round takes the best of the lanes' first entries.
    Choice choice;
#pragma unroll 1
    for (int k = 0; k < router.top_k; ++k) {
      const uint32_t key = ranked[0] >> 32, own = ranked[0];
      const uint32_t winner = warp_max(key == warp_max(key) ? own : 0);
#pragma unroll
      for (int i = 0; i < kMaxTopK - 1; ++i) ranked[i] = winner == own ? ranked[i + 1] : ranked[i];
      if (lane == k) choice.expert = ~winner;
    }

#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const float score = shuffle(scores[i], max(choice.expert, 0) / kPerLane);
      if (choice.expert % kPerLane == i) choice.gain = score;
    }
    choice.gain = gain_of(router, choice.gain);
    return choice;
  }

 private:
  static MLAFUSE_DEVICE uint32_t key_of(float score) {
    const uint32_t bits = __float_as_uint(score);
    return max(bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000), kExcluded + 1);
  }

  // Batcher's odd-even merge sort, descending.
  template <int kRun = 1, int kGap = 1>
  static MLAFUSE_DEVICE void sort(uint64_t (&values)[kPerLane]) {
#pragma unroll
    for (int i = kGap % kRun; i + kGap < kPerLane; ++i) {
      const bool leads = (i - kGap % kRun) % (2 * kGap) < kGap;
      if (!leads || i / (2 * kRun) != (i + kGap) / (2 * kRun)) continue;
      const uint64_t a = values[i], b = values[i + kGap];
      values[i] = a > b ? a : b, values[i + kGap] = a > b ? b : a;
    }
    if constexpr (kGap > 1) sort<kRun, kGap / 2>(values);
    else if constexpr (2 * kRun < kPerLane) sort<2 * kRun, 2 * kRun>(values);
  }

  MLAFUSE_DEVICE void read_scores(int token, float (&scores)[kPerLane],
                                  float (&biased)[kPerLane]) const {
    struct alignas(16) Four { float value[4]; };
    const float* logits = router.logits + token * kRouterSplits * router.experts + first;
    Four parts[kPerLane / 4][kRouterSplits], bias[kPerLane / 4];
#pragma unroll
    for (int i = 0; i < kPerLane / 4; ++i) {
      bias[i] = reinterpret_cast<const Four*>(router.bias + first)[i];
#pragma unroll
      for (int split = 0; split < kRouterSplits; ++split) {
        parts[i][split] = reinterpret_cast<const Four*>(logits + split * router.experts)[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      float logit = parts[i / 4][0].value[i % 4];
#pragma unroll
      for (int split = 1; split < kRouterSplits; ++split) logit += parts[i / 4][split].value[i % 4];
      scores[i] = score_of<Score>(router, logit);
      biased[i] = scores[i] + bias[i / 4].value[i % 4];
    }
  }

  // A group's score is the sum of its best two.
  MLAFUSE_DEVICE bool in_best_groups(const float (&biased)[kPerLane]) const {
    const int lanes = router.experts / kPerLane / router.groups;  // a power of two
    float best = -INFINITY, second = -INFINITY;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      second = fmaxf(second, fminf(best, biased[i]));
      best = fmaxf(best, biased[i]);
    }
#pragma unroll 1
    for (int mask = 1; mask < lanes; mask *= 2) {
      const float their_best = shuffle_xor(best, mask), their_second = shuffle_xor(second, mask);
      second = fmaxf(fminf(best, their_best), fmaxf(second, their_second));
      best = fmaxf(best, their_best);
    }
    const uint32_t own = key_of(best + second);
    int better = 0;
#pragma unroll
    for (int group = 0; group < kMaxExpertGroups; ++group) {
      const uint32_t theirs = shuffle(own, group * lanes % kWarpSize);
      const bool earlier = (group + 1) * lanes <= lane;
      better += group < router.groups && (theirs > own || (theirs == own && earlier));
    }
    return better < router.top_groups;
  }
};

// Chooses a token's experts by their biased scores.
template <class Score>
struct BestScores {
  MLAFUSE_DEVICE Choice operator()(const Router& router, int token) const {
    return router.experts > 8 * kWarpSize ? TopK<12, Score>{router}.choose(token)
                                          : TopK<8, Score>{router}.choose(token);
  }
};

}  // namespace mlafuse::moe
