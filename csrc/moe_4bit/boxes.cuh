// How TMA brings a format's weights and scales to a stage. Each half of the warps gets a box.
//
// A format names its Boxes. They `encode` a matrix's tensor maps on the host, `fill` one half of a
// stage, and give each warp its Step. These are for formats in which the host keeps a step
// together, and row_boxes.cuh has those for matrices that lie row by row.
#pragma once

#include <type_traits>

#include "../sm90/tensor_map.cuh"
#include "share.cuh"

namespace mlafuse::moe::four_bit {

struct MatrixMaps {
  TensorMap weights, scales;

  MLAFUSE_DEVICE void prefetch() const { weights.prefetch(), scales.prefetch(); }
};

// All experts' gate-up or down projections, on the host.
struct Projection {
  const Matrices& matrices;
  uint64_t experts, outputs, inputs;
  bool is_down;

  static Projection of(const Block& p, bool is_down) {
    const uint64_t experts = p.router.experts, hidden = p.hidden, width = p.width;
    if (is_down) return {p.routed.down, experts, hidden, width, true};
    return {p.routed.gate_up, experts, 2 * width, hidden, false};
  }
};

// Where a box starts: at a tile of the outputs and at a step of the inputs.
struct BoxStart {
  int expert, tile, step;
  bool is_down;
};

// A step of a matrix's weights, or of its scales, is a piece of each of a few of the host's rows.
template <class Weights, class Scales, int kScaleBytes>
struct StepBoxes {
  static constexpr bool kUpFirst = false;  // whether the up projection's outputs precede the gate's
  static constexpr int kDownOnlyBytes = 0;  // at the end, which only a down projection fills

  struct Step {
    const Weights& weights;
    const Scales& scales;
  };

  Weights weights[kConsumerWarps];
  Scales scales[kConsumerWarps];

  static const char* encode(MatrixMaps& maps, const Projection& of) {
    const char* error = encode<Weights>(maps.weights, of.matrices.weights, sizeof(uint32_t), of);
    return error ? error : encode<Scales>(maps.scales, of.matrices.scales, kScaleBytes, of);
  }

  static MLAFUSE_DEVICE int box_bytes(bool) {
    return kBoxSteps * (sizeof(Weights) + sizeof(Scales));
  }

  MLAFUSE_DEVICE void fill(int half, const MatrixMaps& maps, Mbarrier& full, BoxStart at) {
    const int warp = half * kBoxSteps;
    maps.weights.stream(weights[warp], full, at.step * std::extent_v<Weights>, at.tile, at.expert);
    maps.scales.stream(scales[warp], full, at.step * std::extent_v<Scales>, at.tile, at.expert);
  }

  MLAFUSE_DEVICE Step step_of(int warp, Unit, bool) const { return {weights[warp], scales[warp]}; }

 private:
  template <class Pieces>
  static const char* encode(TensorMap& map, const View& view, uint64_t element_bytes,
                            const Projection& of) {
    constexpr uint32_t kRows = std::extent_v<Pieces>, kPiece = sizeof(Pieces) / kRows;
    return map.encode({view.data,
                       kPiece,
                       {of.inputs / kStepInputs * kRows, of.outputs / kTileOutputs, of.experts},
                       {view.inner * element_bytes, kPiece, view.outer * element_bytes},
                       {of.is_down ? kRows : kRows * kBoxSteps, of.is_down ? kBoxSteps : 1u}});
  }
};

}  // namespace mlafuse::moe::four_bit
