// A block's own copy of the routing, in shared memory. Every block of the gate-up and the down
// kernel works it out for itself, which is quicker than waiting for another launch.
#pragma once

#include "top_k.cuh"

namespace mlafuse::moe {

// One pass over an expert's weights, for up to kTileTokens of its tokens, each in a column.
struct alignas(16) Visit {
  uint64_t tokens;  // a byte for each column
  int32_t expert, count;

  MLAFUSE_DEVICE int token(int column) const { return tokens >> 8 * column & 0xff; }

  MLAFUSE_DEVICE bool has_tokens_of(const Visit& other) const {
    return tokens == other.tokens && count == other.count;
  }
};

// The shared expert's visits come first. The others follow in the order of their first tokens.
struct Routing {
  struct alignas(16) OfToken {
    int16_t experts[kMaxTopK];  // negative where there is none to visit
    float gains[kMaxTopK];
  };

  static constexpr int kLeaderWords = kMaxMoeTokens * kMaxTopK / kWarpSize;

  const Block& p;
  Visit* const visits;
  OfToken* const tokens = reinterpret_cast<OfToken*>(visits + p.max_visits());
  // How many visits each warp has found.
  uint32_t* const leaders = reinterpret_cast<uint32_t*>(tokens + p.tokens);

  static __host__ __device__ int bytes(const Block& p) {
    return p.max_visits() * sizeof(Visit) + p.tokens * sizeof(OfToken) + 4 * kLeaderWords;
  }

  // A block barrier must follow.
  MLAFUSE_DEVICE Routing(const Block& p, void* memory) : p(p), visits(static_cast<Visit*>(memory)) {
    if (threadIdx.x >= p.shared_visits()) return;
    const int first = threadIdx.x * kTileTokens;
    visits[threadIdx.x] = {0x0706050403020100ull + 0x0101010101010101ull * first, 0,
                           min(p.tokens - first, kTileTokens)};
  }

  // The whole block calls this once the logits are complete. It returns the number of visits. Each
  // warp calls `meanwhile` as soon as it has no token left to route. The first kRouters have any.
  template <int kRouters = kWarps, class Work, class Chooser = BestScores<Sigmoid>>
  MLAFUSE_DEVICE int route(int warp, Work meanwhile, Chooser choose = {}) const {
    if (p.router.experts) choose_experts<kRouters>(warp, choose);
    meanwhile();
    if (!p.router.experts) return p.shared_visits();
    __syncthreads();
    if (p.tokens == 1) return p.shared_visits() + (is_padding(0) ? 0 : p.router.top_k);
    return list_visits(warp);
  }

  MLAFUSE_DEVICE bool is_padding(int token) const {
    return p.router.experts && tokens[token].experts[0] < 0;
  }

  MLAFUSE_DEVICE float gain(int token, int expert) const {
    const OfToken chosen = tokens[token];
    float gain = 0;
#pragma unroll
    for (int k = 0; k < kMaxTopK; ++k) gain = chosen.experts[k] == expert ? chosen.gains[k] : gain;
    return gain;
  }

 private:
  template <int kRouters, class Chooser>
  MLAFUSE_DEVICE void choose_experts(int warp, Chooser choose) const {
    const Router& router = p.router;
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int token = warp; warp < kRouters && token < p.tokens; token += kRouters) {
      const bool masked = router.is_padding && router.is_padding[token];
      const int real_tokens = router.real_tokens ? *router.real_tokens : p.tokens;
      const Choice choice = choose(router, token);
      if (lane >= kMaxTopK) continue;
      tokens[token].experts[lane] = masked || token >= real_tokens ? -1 : choice.expert;
      tokens[token].gains[lane] = choice.gain;
      // A single token's choices are the visits.
      if (p.tokens == 1 && lane < router.top_k) {
        visits[p.shared_visits() + lane] = {0, choice.expert, 1};
      }
    }
  }

  MLAFUSE_DEVICE bool has_chosen(int token, int expert) const {
    // A half of a word is zero just if subtracting one sets a sign bit that was clear.
    const auto zeros = [&](uint32_t pair) {
      const uint32_t difference = pair ^ expert * 0x10001;
      return (difference - 0x10001) & ~difference;
    };
    const uint4 pairs = load(tokens[token].experts);
    return (zeros(pairs.x) | zeros(pairs.y) | zeros(pairs.z) | zeros(pairs.w)) & 0x80008000;
  }

  // A thread takes one choice of one token. It leads a visit if it is its expert's 1st, 9th, ...
  MLAFUSE_DEVICE int list_visits(int warp) const {
    const int lane = threadIdx.x % kWarpSize;
    int listed = p.shared_visits();
#pragma unroll 1
    for (int first = 0; first < p.tokens * kMaxTopK; first += kThreads) {
      const int own = warp < kWarps ? (first + threadIdx.x) / kMaxTopK : p.tokens;
      Visit visit{0, own < p.tokens ? tokens[own].experts[lane % kMaxTopK] : -1, 0};
      uint64_t choosers = 0;
      if (visit.expert >= 0) {
#pragma unroll 2
        for (int token = p.tokens - 1; token >= 0; --token) {
          choosers = choosers << 1 | has_chosen(token, visit.expert);
        }
      }
      uint64_t rest = choosers ? choosers >> own << own : 0;
      const bool leads = choosers && __popcll(choosers ^ rest) % kTileTokens == 0;
#pragma unroll 1
      for (; leads && rest && visit.count < kTileTokens; rest &= rest - 1) {
        visit.tokens |= uint64_t(__ffsll(rest) - 1) << 8 * visit.count++;
      }

      const uint32_t leading_lanes = ballot(leads);
      uint32_t* counts = leaders + first / kWarpSize;
      if (!lane && warp < kWarps) counts[warp] = __popc(leading_lanes);
      __syncthreads();
      const uint32_t count = lane < kWarps ? counts[lane] : 0;
      const int before = warp_sum(lane < warp ? count : 0) + __popc(leading_lanes & ~(~0u << lane));
      if (leads) visits[listed + before] = visit;
      listed += warp_sum(count);
    }
    __syncthreads();
    return listed;
  }
};

}  // namespace mlafuse::moe
