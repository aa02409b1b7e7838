// The third kernel: the down projections, summed over each token's experts.
//
// A block owns 64 outputs, and takes every visit in turn, so the sums have a fixed order. A step is
// a slice of the visit's width: all of it, unless the expert is as wide as a dense MLP. Each warp
// multiplies 16 rows by one half of every group.
#pragma once

#include "ring.cuh"
#include "routing.cuh"

namespace mlafuse::moe {

constexpr int kDownRows = 64, kMaxSliceGroups = 4;

struct Down {
  Block block;
  int32_t buffers;
};

template <class Format>
struct DownMemory {
  static constexpr int kSumsPitch = kDownRows + 4;  // floats a token, padded against bank conflicts

  // A buffer has 32 rows, padding, 32 more rows, and then the activations.
  int row_bytes, half_bytes, activations, column_bytes, buffer_bytes;
  SharedLayout layout;
  int ring, barriers, sums, scales, routing;

  __host__ __device__ DownMemory(const Down& p, int slice_groups)
      : row_bytes(slice_groups * Format::kGroupBytes),
        half_bytes(kDownRows / 2 * row_bytes + kBankPadding),
        activations(2 * half_bytes - kBankPadding),
        column_bytes(slice_groups * Format::kGroup * 2 + sizeof(uint4)),
        buffer_bytes(activations + p.block.columns() * column_bytes),
        ring(layout.take(p.buffers * buffer_bytes)),
        barriers(layout.take(p.buffers * sizeof(Mbarrier))),
        sums(layout.take(2 * p.block.tokens * kSumsPitch * sizeof(float))),
        scales(layout.take(p.block.max_visits() * p.block.width / Format::kGroup * sizeof(float))),
        routing(layout.take(Routing::bytes(p.block))) {}
};

template <class Format, int kSliceGroups>
struct DownBlock {
  using Memory = DownMemory<Format>;
  static constexpr int kSliceWidth = kSliceGroups * Format::kGroup;
  static constexpr int kWarpRows = kDownRows / kWarps;  // that a warp loads
  static_assert(Format::kScaleRows % kDownRows == 0);

  struct Step {
    int visit = 0, slice = 0;
  };

  const Down& arguments;
  const Block& p = arguments.block;
  const Memory memory{arguments, kSliceGroups};
  const Routing routing{p, shared_memory() + memory.routing};
  Ring ring{reinterpret_cast<Mbarrier*>(shared_memory() + memory.barriers),
            shared_memory() + memory.ring, arguments.buffers, memory.buffer_bytes};
  float* const sums = reinterpret_cast<float*>(shared_memory() + memory.sums);
  float* const scales = reinterpret_cast<float*>(shared_memory() + memory.scales);
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize, quad = lane / 4;
  const int first_row = blockIdx.x * kDownRows, slices = p.width / kSliceWidth;

  // The router has finished before this kernel starts, so only the activations need the wait.
  MLAFUSE_DEVICE void run() {
    ring.init(warp);
    for (int i = threadIdx.x; i < 2 * p.tokens * Memory::kSumsPitch; i += kThreads) sums[i] = 0;
    __syncthreads();
    const int visits = routing.route(warp), steps = visits * slices;
    const int first_lap = min(steps, ring.buffers);
    const float first_scale = read_scale(threadIdx.x, steps);
    Step filled;
#pragma unroll 1
    for (int i = 0; i < first_lap; ++i, advance(filled)) fill_weights(i, filled);
    if (threadIdx.x < steps * kSliceGroups) scales[threadIdx.x] = first_scale;
#pragma unroll 1
    for (int i = threadIdx.x + kThreads; i < steps * kSliceGroups; i += kThreads) {
      scales[i] = read_scale(i, steps);
    }
    __syncthreads();

    pdl_wait();
    filled = {};
#pragma unroll 1
    for (int i = 0; i < first_lap; ++i, advance(filled)) fill_activations(i, filled);
    Step step;
#pragma unroll 1
    for (int i = 0; i < steps; ++i, advance(step), ring.advance()) {
      multiply(routing.visits[step.visit], scales + i * kSliceGroups);
      if (i + ring.buffers >= steps) continue;
      Ring::release();
      fill_weights(ring.index, filled);
      fill_activations(ring.index, filled);
      advance(filled);
    }
    pdl_launch_dependents();
    __syncthreads();
    write_results();
  }

 private:
  MLAFUSE_DEVICE void advance(Step& step) const {
    if (++step.slice == slices) step = {step.visit + 1, 0};
  }

  MLAFUSE_DEVICE const Matrices& matrices_of(int visit) const {
    return visit < p.shared_visits() ? p.shared.down : p.routed.down;
  }

  MLAFUSE_DEVICE float read_scale(uint32_t index, int steps) const {
    if (index >= steps * kSliceGroups) return 0;
    const uint32_t groups = slices * kSliceGroups, visit = index / groups;
    return Format::scale(matrices_of(visit), routing.visits[visit].expert, first_row, index % groups);
  }

  // Even warps fill the buffer's first half. The mbarrier also expects this warp's column.
  MLAFUSE_DEVICE void fill_weights(int buffer, Step step) const {
    if (!elect_one()) return;
    const Visit visit = routing.visits[step.visit];
    const View& weights = matrices_of(step.visit).weights;
    const int bytes = memory.row_bytes;
    const uint8_t* from = weights.at<uint8_t>(visit.expert, first_row + warp * kWarpRows);
    uint8_t* to = ring.buffer(buffer) + warp % 2 * memory.half_bytes + warp / 2 * kWarpRows * bytes;
    Mbarrier& full = ring.full[buffer];
    full.arrive_expect_tx(kWarpRows * bytes + (warp < visit.count ? 2 * kSliceWidth : 0));
    if (weights.inner == bytes) return full.tma_stream(to, from, kWarpRows * bytes);
#pragma unroll 1
    for (int row = 0; row < kWarpRows; ++row) {
      full.tma_stream(to + row * bytes, from + row * weights.inner + step.slice * bytes, bytes);
    }
  }

  MLAFUSE_DEVICE void fill_activations(int buffer, Step step) const {
    if (warp >= routing.visits[step.visit].count || !elect_one()) return;
    uint8_t* to = ring.buffer(buffer) + memory.activations + warp * memory.column_bytes;
    const uint16_t* from = p.activations_of(step.visit, warp) + step.slice * kSliceWidth;
    ring.full[buffer].tma_load(to, from, 2 * kSliceWidth);
  }

  // Neighbouring quads read from different halves of the buffer, and so from different banks.
  MLAFUSE_DEVICE void multiply(const Visit visit, const float* step_scales) const {
    const int tile = warp / 2, half = warp % 2, lower = kWarpRows / 2;
    const uint8_t* buffer = ring.acquire();
    const uint8_t* upper = buffer + quad % 2 * memory.half_bytes + half * Format::kGroupBytes / 2 +
                           (tile * kWarpRows + quad / 2) * memory.row_bytes;
    const uint8_t* column =
        buffer + memory.activations + min(quad, visit.count - 1) * memory.column_bytes;
    const uint16_t* x = reinterpret_cast<const uint16_t*>(column) + half * Format::kGroup / 2;
    float products[kSliceGroups][4]{};
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      const uint8_t* row = upper + group * Format::kGroupBytes;
      Format::multiply(products[group], row, row + lower * memory.row_bytes,
                       Format::read(x + group * Format::kGroup));
    }
    const int row = (2 * tile + quad % 2) * kWarpRows + quad / 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own_column = lane % 4 * 2 + i;
      if (own_column >= visit.count) break;
      float* sum = sums + (2 * visit.token(own_column) + half) * Memory::kSumsPitch + row;
      float2 both{sum[0], sum[lower]};
#pragma unroll
      for (int group = 0; group < kSliceGroups; ++group) {
        both.x = fmaf(products[group][i], step_scales[group], both.x);
        both.y = fmaf(products[group][i + 2], step_scales[group], both.y);
      }
      sum[0] = both.x, sum[lower] = both.y;
    }
    sync_warp();  // In the next visit another lane may have this token.
  }

  MLAFUSE_DEVICE void write_results() const {
#pragma unroll 1
    for (int token = warp; token < p.tokens; token += kWarps) {
      const float2* halves = reinterpret_cast<float2*>(sums + 2 * token * Memory::kSumsPitch);
      const float2 first = halves[lane], second = halves[lane + Memory::kSumsPitch / 2];
      const uint32_t pair = pack(Bf16{}, (first.x + second.x) * Format::kScaleFactor,
                                 (first.y + second.y) * Format::kScaleFactor);
      store(p.out.at<uint16_t>(token) + first_row + 2 * lane, routing.is_padding(token) ? 0 : pair);
      if (!blockIdx.x && lane < p.router.top_k) {
        p.router.ids_out[token * p.router.top_k + lane] = routing.tokens[token].experts[lane];
      }
    }
  }
};

template <class Format, int kSliceGroups>
__global__ void __maxnreg__(kSideRegisters) down_kernel(const __grid_constant__ Down p) {
  if constexpr (MLAFUSE_FOR_SM90) DownBlock<Format, kSliceGroups>{p}.run();
}

}  // namespace mlafuse::moe
