// The stages in shared memory, and the tensor maps through which TMA fills them.
#pragma once

#include "../sm90/ring.cuh"
#include "boxes.cuh"

namespace mlafuse::moe::four_bit {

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

// A routed unit's stage has a step for each warp. The tokens' inputs to the box follow. A down
// projection has none, and its boxes may reach into their room.
template <class Model>
struct Stage {
  using Format = typename Model::Format;
  using Shared = typename Model::Shared;
  using Token = uint16_t[kBoxSpan + kVector];  // padded against bank conflicts

  struct Steps {
    typename Format::Boxes boxes;
    uint4 factors[kConsumerWarps][Format::kFactorPieces];
  };

  union alignas(128) {
    Steps routed;
    typename Shared::Element shared[kSharedBands * kBandOutputs][kBoxSpan];
  };

  static __host__ __device__ int bytes(int columns) {
    const int token_bytes = (columns * sizeof(Token) + 127) / 128 * 128;
    return sizeof(Stage) + (token_bytes > kOverlap ? token_bytes - kOverlap : 0);
  }

  MLAFUSE_DEVICE Token* tokens() {
    return reinterpret_cast<Token*>(reinterpret_cast<uint8_t*>(this + 1) - kOverlap);
  }

 private:
  static constexpr int kOverlap = Format::Boxes::kDownOnlyBytes;
  static_assert(!kOverlap || std::is_base_of_v<ForBf16Inputs, Format>, "factors would be lost");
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
