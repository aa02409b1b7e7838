// Widens FP8 rows to bfloat16, in a copy that lasts for one call.
//
// A prompt's bands read each row many times. Widening it for each of them would go through shared
// memory twice more, whose bandwidth the tensor cores already take.
#pragma once

#include "../attention/rows.cuh"
#include "../sm90/widening.cuh"
#include "arguments.cuh"

namespace mlafuse::prefill {

using ScaledRow = attention::Row<attention::kScaled>;
using WideRow = attention::Row<attention::kPlain>;

// A float32 scale as the sum of two bfloat16, so that each value is rounded only once. It also
// makes up for widen_pair's 2^-120, and so must be under 256.
struct SplitScale {
  uint32_t high, low;

  MLAFUSE_DEVICE explicit SplitScale(float scale) {
    const float whole = scale * (kOperandFactor * kSumFactor);
    high = pack(Bf16{}, whole, whole);
    const float rest = whole - unpack(Bf16{}, high).y;
    low = pack(Bf16{}, rest, rest);
  }

  // Eight FP8 values.
  MLAFUSE_DEVICE uint4 times(uint32_t first, uint32_t second) const {
    const uint4 values{widen_pair<0, 1>(first), widen_pair<2, 3>(first), widen_pair<0, 1>(second),
                       widen_pair<2, 3>(second)};
    const uint4 rests = times_bf16(values, {low, low, low, low});
    return {fma_bf16(values.x, high, rests.x), fma_bf16(values.y, high, rests.y),
            fma_bf16(values.z, high, rests.z), fma_bf16(values.w, high, rests.w)};
  }
};

// Asks for the run that holds `slot`. Only later kernels may look its place up.
MLAFUSE_DEVICE void ask_for_run(const Copy& copy, uint32_t slot) {
  const uint32_t run = slot / kRunRows;
  uint32_t* place = copy.places() + run;
  if (*place || atomicCAS(place, 0u, ~0u)) return;
  const uint32_t taken = atomicAdd(copy.count(), 1u);
  if (taken < copy.capacity) copy.runs()[taken] = run, *place = taken + 1;
}

MLAFUSE_DEVICE const uint8_t* row_in_copy(const Copy& copy, uint32_t slot) {
  const uint32_t row = (copy.places()[slot / kRunRows] - 1) * kRunRows + slot % kRunRows;
  return copy.rows + int64_t(row) * WideRow::kBytes;
}

constexpr int kWidenLanes = 8, kWidenThreads = kRunRows * kWidenLanes;

// A block takes a run. Its rows that are not live are copied too, and never read.
__global__ void __launch_bounds__(kWidenThreads) widen_kernel(const __grid_constant__ Prefill p) {
#if MLAFUSE_FOR_SM90
  pdl_wait();
  if (blockIdx.x >= *p.copy.count() || !p.copy.holds_all()) return;
  const int row = threadIdx.x / kWidenLanes, lane = threadIdx.x % kWidenLanes;
  const uint32_t slot = p.copy.runs()[blockIdx.x] * kRunRows + row, size = p.cache.page_size;
  if (slot >= p.cache.pages * size) return;
  const uint8_t* from = p.cache.rows.at<uint8_t>(slot / size, slot % size);
  constexpr int kPieces = kLatentWidth / kVector / kWidenLanes;
  const Quad scales = load_quad(reinterpret_cast<const float*>(from + ScaledRow::kScales));
  const uint4 rope = load(from + ScaledRow::kRope + lane * sizeof(uint4));
  uint2 codes[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    codes[i] = reinterpret_cast<const uint2*>(from)[i * kWidenLanes + lane];
  }
  uint8_t* wide = p.copy.rows + int64_t(blockIdx.x * kRunRows + row) * WideRow::kBytes;
  uint4* to = reinterpret_cast<uint4*>(wide) + lane;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const SplitScale scale(scales.value[i * kWidenLanes * kVector / attention::kScaleWidth]);
    to[i * kWidenLanes] = scale.times(codes[i].x, codes[i].y);
  }
  to[kPieces * kWidenLanes] = rope;
#endif
}

}  // namespace mlafuse::prefill
