// The warps that multiply the stages.
#pragma once

#include "../moe/routing.cuh"
#include "exchange.cuh"
#include "shared_expert.cuh"
#include "stages.cuh"

namespace mlafuse::moe::four_bit {

// What a unit's down projection needs.
struct Activations {
  alignas(16) uint16_t tokens[kTileTokens][kStepInputs + kVector];  // padded against bank conflicts
  uint32_t terms[kTileTokens];  // where in Params::terms each column's term starts
};

template <class Model>
struct Consumer {
  using Format = typename Model::Format;
  using Shared = typename Model::Shared;

  const Params& params;
  const Routing& routing;
  const Share& share;
  Stages<Model> stages;
  Exchange& exchange;
  Activations* const activations;  // two, which the turns take alternately
  const Block& p = params.block;
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;

  MLAFUSE_DEVICE void run() {
    share.for_each_shared_unit([&](Unit unit) { multiply_shared(unit); });
    Unit sent{};
    share.for_each_projection([&](int turn, bool is_down, Unit unit) {
      const bool has_unit = is_down || turn < share.turns;
      const int count = has_unit ? routing.visits[unit.visit].count : 0;
      Sums sums{};
      if (has_unit) multiply(sums, unit, is_down, activations[turn & 1]);
      if (is_down) return;
      if (turn) activate(sent, activations[turn & 1]);
      exchange.publish(sums, warp, count);
      sync_first_threads<kConsumerThreads>();
      if (has_unit) exchange.template send<true>(count);
      sent = unit;
    });
  }

 private:
  // A warp takes a group of each box. Lane i has the scales of box i.
  MLAFUSE_DEVICE void multiply_shared(Unit unit) {
    const Visit visit = routing.visits[unit.visit];
    const int input = warp * kGroup + lane % 4 * kVector;
    const int scaled = share.start_of(min(lane, share.boxes - 1)) + warp * kGroup;
    const float2 scales =
        Shared::scales(p.shared.gate_up, unit.first, p.width + unit.first, scaled);
    SharedSums sums{};
#pragma unroll 1
    for (int box = 0; box < share.boxes; ++box, stages.release()) {
      Stage<Model>& stage = stages.wait_until_full();
      Shared weights;
      weights.read(stage.shared[lane / 4] + input, kBoxSpan);
      const uint4 x = load(stage.tokens()[min(lane / 4, visit.count - 1)] + input);
      weights.add_product(sums, x, {shuffle(scales.x, box), shuffle(scales.y, box)});
    }
    exchange.publish(sums, warp, visit.count);
    sync_first_threads<kConsumerThreads>();
    exchange.template send<false>(visit.count);
    exchange.wait();
    const int column = threadIdx.x / kSharedActivations, index = threadIdx.x % kSharedActivations;
    if (share.rank || column >= visit.count) return;
    const float value = exchange.template activation<false>(column, index, params.limit);
    p.activations[visit.token(column) * p.width + unit.first + index] = pack(Bf16{}, value, 0);
  }

  // Both projections share this loop, as a small batch waits for code that runs for the first time.
  MLAFUSE_DEVICE void multiply(Sums& sums, Unit unit, bool is_down, const Activations& made) {
    const Visit& visit = routing.visits[unit.visit];
    const int count = visit.count, expert = visit.expert;
    const int half = uint32_t(warp) / kBoxSteps, first = uint32_t(warp) % kBoxSteps * kStepInputs;
    const Factors& factors = params.factors(is_down);
    const int own_factors = is_down && factors.by_output ? warp : half * kBoxSteps;
    const int pitch = is_down ? std::extent_v<decltype(made.tokens), 1>
                              : std::extent_v<typename Stage<Model>::Token>;
    const int own_input = Format::first_input(count, pitch);
#pragma unroll 1
    for (int box = 0; box < share.boxes; box += 1 + is_down) {
      Stage<Model>& stage = stages.wait_until_full();
      const bool has_step = !is_down || box + half < share.boxes;
      if (has_step) {
        const uint16_t* inputs = is_down ? made.tokens[0] : stage.tokens()[0] + first;
        const auto step = stage.routed.boxes.step_of(warp, unit, is_down);
        Format::add_product(sums, step, inputs + own_input);
        if (is_down || box == share.boxes - 1) {
          Format::apply_factors(sums, stage.routed.factors[own_factors], factors, expert);
        }
      }
      stages.release();
      if (is_down && has_step) move_to_terms(sums, made, count, share.start_of(box + half) + first);
    }
  }

  // A thread takes one activation of one token.
  MLAFUSE_DEVICE void activate(Unit unit, Activations& to) const {
    static_assert(kTileTokens * kTileOutputs <= kConsumerThreads);
    const Visit visit = routing.visits[unit.visit];
    const int column = threadIdx.x / kTileOutputs, index = threadIdx.x % kTileOutputs;
    exchange.wait();
    if (column >= visit.count) return;
    const int token = visit.token(column);
    const Routing::OfToken& chosen = routing.tokens[token];
    // A single token visits each of its choices in turn, even if it has made one twice.
    const uint32_t equal = ballot(chosen.experts[lane % kMaxTopK] == visit.expert);
    const int k = p.tokens == 1 ? unit.visit - p.shared_visits() : __ffsll(equal) - 1;
    const float value = exchange.template activation<true>(column, index, params.limit);
    to.tokens[column][index] = pack(Bf16{}, value * chosen.gains[k], 0);
    if (index) return;
    const int term = ((token * p.router.top_k + k) * p.width + unit.first) / kTileOutputs;
    to.terms[column] = term * p.hidden;
  }

  // Within each 32 outputs, a term has those of a quad together. See `SumBlock::add_terms`.
  MLAFUSE_DEVICE void move_to_terms(Sums& sums, const Activations& made, int count,
                                    int output) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t first = made.terms[min(column_of(i), count - 1)] + output + lane / 4 * 4;
#pragma unroll
      for (int band = 0; band < kTileBands; band += 2) {
        float(&a)[4] = sums[band], (&b)[4] = sums[band + 1];
        const Quad four{{a[i], a[i + 2], b[i], b[i + 2]}};
        if (column_of(i) < count) store(params.terms + first + band * kBandOutputs, four);
        a[i] = a[i + 2] = b[i] = b[i + 2] = 0;
      }
    }
  }
};

}  // namespace mlafuse::moe::four_bit
