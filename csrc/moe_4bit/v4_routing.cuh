// How DeepSeek-V4 chooses a token's experts: by their scores, or in its first layers by a table.
#pragma once

#include "../moe/top_k.cuh"
#include "arguments.cuh"

namespace mlafuse::moe::four_bit {

struct SqrtSoftplus {
  static constexpr bool kHasGroups = false;

  // softplus(x) is max(x, 0) + log(1 + t), where t = exp(-|x|). That logarithm is 2 atanh(z), where
  // z = t / (2 + t) is at most 1/3. Its series keeps the precision that 1 + t would lose.
  static MLAFUSE_DEVICE float of(float logit) {
    const float t = fast_exp(-fabsf(logit)), z = t * fast_reciprocal(2 + t);
    float series = 0;
#pragma unroll
    for (int power = 13; power > 0; power -= 2) series = fmaf(series, z * z, 2.0f / power);
    const float softplus = fmaf(series, z, fmaxf(logit, 0));
    return softplus * rsqrtf(fmaxf(softplus, 0x1p-126f));
  }
};

struct V4Chooser {
  const Params& p;

  MLAFUSE_DEVICE Choice operator()(const Router& router, int token) const {
    if (!p.by_id.table.data) return BestScores<SqrtSoftplus>{}(router, token);
    const Choice choice = look_up(router, token);
    // A single token visits each of its choices, whether they differ or not.
    return p.block.tokens == 1 ? choice : without_repeats(choice);
  }

 private:
  // An id outside the table gives no choices, which makes the token padding.
  MLAFUSE_DEVICE Choice look_up(const Router& router, int token) const {
    const int lane = threadIdx.x % kWarpSize;
    const int64_t id = p.by_id.token_ids[token];
    Choice choice;
    if (id >= 0 && id < p.by_id.vocabulary && lane < router.top_k) {
      choice.expert = min(max(p.by_id.table.at<int32_t>(id)[lane], 0), router.experts - 1);
      const float* parts = router.logits + token * kRouterSplits * router.experts + choice.expert;
      float logit = parts[0];
#pragma unroll
      for (int split = 1; split < kRouterSplits; ++split) logit += parts[split * router.experts];
      choice.gain = score_of<SqrtSoftplus>(router, logit);
    }
    choice.gain = gain_of(router, choice.gain);
    return choice;
  }

  // A batch's visits need a token's experts to differ, so the first of equals counts for them all.
  static MLAFUSE_DEVICE Choice without_repeats(Choice choice) {
    const int lane = threadIdx.x % kWarpSize;
    int equals = 0, earlier = 0;
#pragma unroll
    for (int k = 0; k < kMaxTopK; ++k) {
      const bool equal = shuffle(choice.expert, k) == choice.expert;
      equals += equal, earlier += equal && k < lane;
    }
    return {earlier ? repeated(choice.expert) : choice.expert, choice.gain * equals};
  }
};

}  // namespace mlafuse::moe::four_bit
