// The stages in shared memory, and the tensor maps through which TMA fills them.
#pragma once

#include <type_traits>

#include "../sm90/ring.cuh"
#include "../sm90/tensor_map.cuh"
#include "share.cuh"

namespace mlafuse::moe::four_bit {

// A step of a matrix's weights, or of its scales, is a piece of each of a few rows.
template <class Step>
const char* encode_steps(TensorMap& map, const View& of, int element_bytes, int experts,
                         int outputs, int inputs, bool is_down) {
  constexpr uint32_t kRows = std::extent_v<Step>, kPiece = sizeof(Step) / kRows;
  const uint64_t rows = inputs / kStepInputs * kRows, tiles = outputs / kTileOutputs;
  const uint64_t row_bytes = of.inner * element_bytes, expert_bytes = of.outer * element_bytes;
  return map.encode({of.data,
                     kPiece,
                     {rows, tiles, uint64_t(experts)},
                     {row_bytes, kPiece, expert_bytes},
                     {is_down ? kRows : kRows * kBoxSteps, is_down ? kBoxSteps : 1u}});
}

struct MatrixMaps {
  TensorMap weights, scales;

  MLAFUSE_DEVICE void prefetch() const { weights.prefetch(), scales.prefetch(); }

  template <class Format>
  const char* encode(const Block& p, bool is_down) {
    const Matrices& of = is_down ? p.routed.down : p.routed.gate_up;
    const int outputs = is_down ? p.hidden : 2 * p.width, inputs = is_down ? p.width : p.hidden;
    const int experts = p.router.experts;
    const char* error = encode_steps<typename Format::Weights>(
        weights, of.weights, sizeof(uint32_t), experts, outputs, inputs, is_down);
    if (error) return error;
    return encode_steps<typename Format::Scales>(scales, of.scales, Format::kScaleBytes, experts,
                                                 outputs, inputs, is_down);
  }
};

// A box of the shared expert's gate-up is both bands of a unit.
template <class Shared>
const char* encode_shared(TensorMap& map, const Block& p) {
  using Element = typename Shared::Element;
  const View& of = p.shared.gate_up.weights;
  const uint64_t width = p.width, row_bytes = of.inner * sizeof(Element);
  constexpr uint32_t kPiece = kBoxSpan * sizeof(Element);
  return map.encode({of.data,
                     kPiece,
                     {width, kSharedBands, uint64_t(p.hidden / kBoxSpan)},
                     {row_bytes, width * row_bytes, kPiece},
                     {kSharedActivations, kSharedBands}});
}

// What the experts' kernel is given.
struct Streams {
  MatrixMaps gate_up, down;
  TensorMap shared;
  Params params;
  int32_t stages;
};

// A routed unit's stage has a step for each warp. The tokens' inputs to the box follow any stage.
template <class Model>
struct Stage {
  using Format = typename Model::Format;
  using Shared = typename Model::Shared;
  using Token = uint16_t[kBoxSpan + kVector];  // padded against bank conflicts

  struct Steps {
    typename Format::Weights weights[kConsumerWarps];
    typename Format::Scales scales[kConsumerWarps];
    uint4 factors[kConsumerWarps][Format::kFactorPieces];
  };

  union alignas(128) {
    Steps routed;
    typename Shared::Element shared[kSharedBands * kBandOutputs][kBoxSpan];
  };

  static __host__ __device__ int bytes(int columns) {
    return sizeof(Stage) + (columns * sizeof(Token) + 127) / 128 * 128;
  }

  MLAFUSE_DEVICE Token* tokens() { return reinterpret_cast<Token*>(this + 1); }
};

// One side's place in the ring. The stages start the block's shared memory.
template <class Model>
class Stages {
 public:
  MLAFUSE_DEVICE Stages(Ring& ring, int count, int columns)
      : ring(ring), cursor(count, 0), bytes(Stage<Model>::bytes(columns)) {}

  MLAFUSE_DEVICE Stage<Model>& current() const {
    return *reinterpret_cast<Stage<Model>*>(shared_memory() + cursor.index * bytes);
  }

  // The producer waits until `current` is free, and copies to it on the barrier that this returns.
  MLAFUSE_DEVICE Mbarrier& wait_until_empty() const {
    if (cursor.lap) ring.empty[cursor.index].wait(~cursor.lap & 1);
    return ring.full[cursor.index];
  }

  MLAFUSE_DEVICE void advance() { cursor.advance(); }

  // Every consumer calls these two for every stage.
  MLAFUSE_DEVICE Stage<Model>& wait_until_full() const {
    ring.wait(cursor);
    return current();
  }

  MLAFUSE_DEVICE void release() {
    fence_proxy_async();
    ring.empty[cursor.index].arrive();
    advance();
  }

 private:
  Ring& ring;
  Ring::Cursor cursor;
  const int bytes;
};

}  // namespace mlafuse::moe::four_bit
