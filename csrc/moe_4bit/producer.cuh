// The warp that fills the stages. It issues few, large copies: a warp starts one in about 40 ns.
#pragma once

#include "../moe/routing.cuh"
#include "stages.cuh"

namespace mlafuse::moe::four_bit {

template <class Model>
struct Producer {
  using Format = typename Model::Format;

  const Streams& streams;
  const Routing& routing;
  const Share& share;
  Stages<Model> stages;
  const Block& p = streams.params.block;
  const int lane = threadIdx.x % kWarpSize;

  MLAFUSE_DEVICE void run() {
    share.for_each_shared_unit([&](Unit unit) { fill_shared(unit); });
    share.for_each_projection([&](int turn, bool is_down, Unit unit) {
      if (is_down || turn < share.turns) fill_routed(unit, is_down);
    });
  }

 private:
  // Lane i copies the inputs of column i. Returns the bytes of them all.
  MLAFUSE_DEVICE int copy_inputs(Mbarrier& full, const Visit& visit, int box) const {
    constexpr int kBytes = kBoxSpan * sizeof(uint16_t);
    if (lane < visit.count) {
      const uint16_t* token = p.x.at<uint16_t>(visit.token(lane));
      full.tma_load(stages.current().tokens()[lane], token + share.start_of(box), kBytes);
    }
    return visit.count * kBytes;
  }

  // A stage's bytes may arrive before they are expected, as its phase also waits for this.
  MLAFUSE_DEVICE void finish_stage(Mbarrier& full, int bytes) {
    sync_warp();
    if (elect_one()) full.arrive_expect_tx(bytes);
    stages.advance();
  }

  MLAFUSE_DEVICE void fill_shared(Unit unit) {
    const Visit visit = routing.visits[unit.visit];
#pragma unroll 1
    for (int box = 0; box < share.boxes; ++box) {
      Mbarrier& full = stages.wait_until_empty();
      auto& to = stages.current().shared;
      const int piece = share.start_of(box) / kBoxSpan;
      if (elect_one()) streams.shared.stream(to, full, unit.first, 0, piece);
      finish_stage(full, sizeof to + copy_inputs(full, visit, box));
    }
  }

  // Lane 0 copies the first half's box, and lane 1 the second's.
  MLAFUSE_DEVICE void fill_routed(Unit unit, bool is_down) {
    using Boxes = typename Format::Boxes;
    const Visit visit = routing.visits[unit.visit];
    const MatrixMaps& maps = is_down ? streams.down : streams.gate_up;
    const Factors& factors = streams.params.factors(is_down);
    const int factor_bytes = Format::factor_bytes(factors, is_down ? kBoxSteps : 1);
#pragma unroll 1
    for (int box = 0; box < share.boxes; box += 1 + is_down) {
      const int halves = is_down ? min(share.boxes - box, 2) : 2;
      const bool has_factors = factor_bytes && (is_down || box == share.boxes - 1);
      const int of_gate_up = (lane ^ Boxes::kUpFirst) * p.width + unit.first;
      const int output = is_down ? share.start_of(box + lane) : of_gate_up;
      const int step = uint32_t(is_down ? unit.first : share.start_of(box)) / kStepInputs;
      Mbarrier& full = stages.wait_until_empty();
      if (lane < halves) {
        auto& to = stages.current().routed;
        const int warp = lane * kBoxSteps, tile = uint32_t(output) / kTileOutputs;
        to.boxes.fill(lane, maps, full, {visit.expert, tile, step, is_down});
        if (has_factors) {
          full.tma_load(to.factors[warp], Format::factors(factors, visit.expert, output),
                        factor_bytes);
        }
      }
      const int bytes = Boxes::box_bytes(is_down) + has_factors * factor_bytes;
      finish_stage(full, halves * bytes + (is_down ? 0 : copy_inputs(full, visit, box)));
    }
  }
};

}  // namespace mlafuse::moe::four_bit
