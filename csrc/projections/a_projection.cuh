// The A projection, from the hidden state to the q latent, kv latent and RoPE key. A block takes a
// few rows of weights, which for DeepSeek makes one block for each SM of an H100.
#pragma once

#include "key_projection.cuh"
#include "streaming.cuh"
#include "tuning.cuh"

namespace mlafuse {

struct AProjection {
  Input input;
  Weights weights;
  View latents;
  KeyProjection keys;  // for the blocks past `blocks`
  // The input in global memory, step by step as it will lie in a buffer. Without it the blocks
  // stage their input themselves, or it needs no staging.
  uint8_t* staged;
  int32_t tokens, blocks, buffers;
  int32_t pdl_step;   // the producer lets the next kernel start just before this step
  int32_t is_first;   // whether this is the op's first kernel
  int32_t hold_step;  // before this step, the producer waits for the block's own norm

  __host__ __device__ int room() const { return (tokens + kTileTokens - 1) & -kTileTokens; }
};

template <bool kFp8, int kWidth>
struct AShape {
  static constexpr int kRows = kARows<kWidth>;
  static constexpr int kWarps = a_warps(kWidth / kGroup), kThreads = kWarps * kWarpSize;
  template <int kTiles>
  using Gemm = StreamingGemm<kFp8, kWidth, kRows, kWarps, kTiles>;
  using Sizes = Gemm<1>;
  using Stage = Stager<kFp8, kWidth, 1, 4, true>;
  static_assert(Stage::kThreads <= kThreads);

  struct Fixed {
    Ring ring;
    Mbarrier normed;
    typename Stage::GroupStats stats;
  };

  static __host__ __device__ int scale_bytes(const AProjection& p) {
    return kFp8 ? kWarps * p.room() * sizeof(float) : 0;
  }

  static __host__ __device__ int input_bytes(const AProjection& p) {
    return scale_bytes(p) + p.tokens * Sizes::kPitch;
  }

  // One step's input, which starts at `start`.
  static MLAFUSE_DEVICE Staged input_at(const AProjection& p, uint8_t* start) {
    return {start + scale_bytes(p), start, Sizes::kPitch, p.room()};
  }

  // A buffer holds a step's weights and then, unless the block stages it, that step's input. After
  // the last step the first buffer is reused for the warps' partial sums.
  struct Memory : SharedLayout {
    int values, scales, buffer_bytes, buffers;

    __host__ __device__ Memory(const AProjection& p, bool stages) {
      take(sizeof(Fixed));
      values = take(stages ? Sizes::kStagedPitch : 0);
      scales = take(stages ? Sizes::kGroups * kTileTokens * sizeof(float) : 0);
      buffer_bytes = Sizes::kBufferBytes + (stages ? 0 : input_bytes(p));
      bytes = (bytes + 127) & ~127;
      buffers = take(p.buffers * buffer_bytes);
    }
  };
  static_assert(kMaxTokens * Sizes::kSumsPitch * sizeof(float) <= Sizes::kBufferBytes);

  static MLAFUSE_DEVICE int loaded_bytes(const AProjection& p) {
    return p.staged ? input_bytes(p) : p.tokens * Sizes::kStepBytes;
  }

  static MLAFUSE_DEVICE void load_input(const AProjection& p, Mbarrier& full, uint8_t* buffer,
                                        int step) {
    uint8_t* to = buffer + Sizes::kBufferBytes;
    const int bytes = input_bytes(p);
    if (kFp8 || p.staged) return full.tma_load(to, p.staged + step * bytes, bytes);
#pragma unroll 2
    for (int token = 0; token < p.tokens; ++token) {
      const uint16_t* from = p.input.x.at<uint16_t>(token) + step * Sizes::kStepBytes / 2;
      full.tma_load(to + token * Sizes::kPitch, from, Sizes::kStepBytes);
    }
  }
};

// Each block stages one token into global memory.
template <bool kFp8, int kWidth>
__global__ void __maxnreg__(kARegisters) stage_kernel(const __grid_constant__ AProjection p) {
  if constexpr (MLAFUSE_FOR_SM90) {
    using Shape = AShape<kFp8, kWidth>;
    using Stage = typename Shape::Stage;
    constexpr int kStepBytes = Shape::Sizes::kStepBytes;
    Stage stager(p.input);
    stager.prefetch_weight();
    pdl_wait();
    pdl_launch_dependents();
    stager.read_weight();
    auto& stats = *reinterpret_cast<typename Stage::GroupStats*>(shared_memory());
    stager.template norm<Stage::kThreads>(blockIdx.x, stats, true);
    const auto input_of = [&](int step) {
      return Shape::input_at(p, p.staged + step * Shape::input_bytes(p));
    };
    const float scale = stager.emit([&](int offset, uint4 bits) {
      const Staged to = input_of(offset / kStepBytes);
      store(to.values + blockIdx.x * to.pitch + offset % kStepBytes, bits);
    });
    if (kFp8 && stager.part == 0) {
      const Staged to = input_of(stager.group / Shape::kWarps);
      to.scales_of(stager.group % Shape::kWarps)[blockIdx.x] = scale;
    }
    stager.copy_normed(blockIdx.x);
  }
}

// With kStages there is one token, and every block stages it for itself. They all read the
// residual, so the next kernel has to update it.
template <bool kFp8, int kWidth, int kTiles, bool kStages>
__global__ void __maxnreg__(a_registers(kARows<kWidth> / kTileRows * kTiles))
    a_projection_kernel(const __grid_constant__ AProjection p) {
  if constexpr (MLAFUSE_FOR_SM90) {
    using Shape = AShape<kFp8, kWidth>;
    using Gemm = typename Shape::template Gemm<kTiles>;
    const typename Shape::Memory memory(p, kStages);
    uint8_t* shared = shared_memory();
    auto& fixed = *reinterpret_cast<typename Shape::Fixed*>(shared);
    const int warp = warp_index(), first_row = blockIdx.x * Shape::kRows;
    if (blockIdx.x >= p.blocks) {
      if (warp == Shape::kWarps) return;
      p.keys.prefetch(blockIdx.x - p.blocks);
      if (p.is_first) pdl_wait();
      pdl_launch_dependents();
      pdl_wait();
      p.keys.multiply<kWidth, Shape::kWarps, kTiles>(blockIdx.x - p.blocks, p.tokens);
      return;
    }
    Ring::Cursor cursor(p.buffers, Gemm::kSteps);
    typename Shape::Stage stager(p.input);
    const bool stages = kStages && warp < Shape::Stage::kThreads / kWarpSize;
    if (stages) stager.prefetch_weight();
    fixed.ring.template init<Shape::kWarps>(warp);
    if (kStages && threadIdx.x == 0) fixed.normed.init(1);
    __syncthreads();
    if (p.is_first) pdl_wait();
    const auto buffer = [&](int i) { return shared + memory.buffers + i * memory.buffer_bytes; };
    // Blocks start at different columns, so that they do not all ask for the same input at once.
    const auto slice = [&](int step) -> int { return (step + blockIdx.x) % Gemm::kSteps; };

    if (warp == Shape::kWarps) {  // the producer
      const int extra = kStages ? 0 : Shape::loaded_bytes(p);
      if (elect_one()) {
#pragma unroll 1
        for (int step = 0, inputs = 0; step < Gemm::kSteps; ++step, cursor.advance()) {
          if (step == p.pdl_step) pdl_launch_dependents();
          if (kStages && step == p.hold_step) fixed.normed.wait(0);
          Gemm::fill(fixed.ring, cursor, buffer(cursor.index), p.weights, first_row, slice(step),
                     extra);
          // The ring fills with weights while the input is still being made.
          if (kStages || (!p.is_first && step + 1 < p.buffers)) continue;
          if (!inputs) pdl_wait();
#pragma unroll 1
          for (; inputs <= step; ++inputs) {
            const int i = cursor.index - (step - inputs);
            Shape::load_input(p, fixed.ring.full[i], buffer(i), slice(inputs));
          }
        }
      }
      return;
    }

    Gemm gemm(warp, p.tokens);
    const float block_scales = gemm.block_scales(p.weights, p.input.per_token, first_row);
    const float2 row_scales = gemm.row_scales(p.weights, p.input.per_token, first_row);
    const Staged own{shared + memory.values, shared + memory.scales, Gemm::kStagedPitch,
                     kTileTokens};
    if constexpr (kStages) {
      if (stages) {
        stager.read_weight();
        stager.template norm<Shape::kThreads>(0, fixed.stats, false);
        if (threadIdx.x == 0) fixed.normed.arrive();
        stager.write(0, own);
        if (blockIdx.x == 0) stager.copy_normed(0);
      } else {
        stager.template skip<Shape::kThreads>();
      }
      sync_first_threads<Shape::kThreads>();
    }
#pragma unroll 1
    for (int step = 0; step < Gemm::kSteps; ++step, cursor.advance()) {
      fixed.ring.wait(cursor);
      const Staged loaded = Shape::input_at(p, buffer(cursor.index) + Gemm::kBufferBytes);
      const auto x = kStages ? gemm.read(own, slice(step)) : gemm.read(loaded, 0);
      gemm.add(fixed.ring, cursor, buffer(cursor.index), x, block_scales, slice(step));
    }
    sync_first_threads<Shape::kThreads>();
    float* sums = reinterpret_cast<float*>(buffer(0));
    gemm.finish(sums, row_scales, [&](int token, uint32_t pair) {
      store(p.latents.at<uint16_t>(token) + first_row + gemm.pair_row(), pair);
    });
  }
}

}  // namespace mlafuse
