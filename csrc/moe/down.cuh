// The third kernel: the down projections, summed over each token's experts.
//
// A block owns 64 outputs, and takes every visit in turn, so the sums have a fixed order. A step is
// a slice of the visit's width: all of it, unless the expert is as wide as a dense MLP. A step's
// latency would hold memory up, so two teams of four warps take a step each, 16 rows to a warp.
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
  static constexpr int kWarpRows = kDownRows / kWarps;  // of a tile, in each half of a buffer
  static_assert(Format::kScaleRows % kDownRows == 0);

  const Down& arguments;
  const Block& p = arguments.block;
  const Memory memory{arguments, kSliceGroups};
  const Routing routing{p, shared_memory() + memory.routing};
  Ring ring{reinterpret_cast<Mbarrier*>(shared_memory() + memory.barriers),
            shared_memory() + memory.ring, arguments.buffers, memory.buffer_bytes};
  float* const sums = reinterpret_cast<float*>(shared_memory() + memory.sums);
  float* const scales = reinterpret_cast<float*>(shared_memory() + memory.scales);
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize, quad = lane / 4;
  const int tile = warp / 2, team = warp % 2;
  const int first_row = blockIdx.x * kDownRows, slices = p.width / kSliceWidth;

  // The router has finished before this kernel starts, so only the activations need the wait.
  MLAFUSE_DEVICE void run() {
    ring.init(warp, kWarps / 2);
    for (int i = threadIdx.x; i < 2 * p.tokens * Memory::kSumsPitch; i += kThreads) sums[i] = 0;
    __syncthreads();
    const int visits = routing.route(warp), steps = visits * slices;
    const int early = 2 * lane + team;  // the step of the first lap that this lane loads
    const bool loads = early < min(steps, ring.buffers);
    const float first_scale = read_scale(threadIdx.x, steps);
    if (loads) fill_weights(early, early);
    if (threadIdx.x < steps * kSliceGroups) scales[threadIdx.x] = first_scale;
#pragma unroll 1
    for (int i = threadIdx.x + kThreads; i < steps * kSliceGroups; i += kThreads) {
      scales[i] = read_scale(i, steps);
    }
    __syncthreads();

    pdl_wait();
    if (loads) fill_activations(early, early);
    ring.index = team;
#pragma unroll 1
    for (int pair = 0; pair < steps; pair += 2, ring.advance(), ring.advance()) {
      const int step = pair + team, later = step + ring.buffers;
      sync_warp();  // In the last visit another lane may have had this lane's token.
      if (step < steps) multiply(routing.visits[visit_of(step)], scales + step * kSliceGroups);
      if (pair + ring.buffers >= steps) continue;
      Ring::release();
      if (later >= steps || !elect_one()) continue;
      fill_weights(ring.index, later);
      fill_activations(ring.index, later);
    }
    pdl_launch_dependents();
    __syncthreads();
    write_results();
  }

 private:
  MLAFUSE_DEVICE int visit_of(uint32_t step) const { return slices == 1 ? step : step / slices; }

  MLAFUSE_DEVICE const Matrices& matrices_of(int visit) const {
    return visit < p.shared_visits() ? p.shared.down : p.routed.down;
  }

  MLAFUSE_DEVICE float read_scale(uint32_t index, int steps) const {
    if (index >= steps * kSliceGroups) return 0;
    const uint32_t groups = slices * kSliceGroups, visit = index / groups;
    const int expert = routing.visits[visit].expert;
    return Format::scale(matrices_of(visit), expert, first_row, index % groups);
  }

  // A warp loads its own tile, half into each half of the buffer, and two columns.
  MLAFUSE_DEVICE void fill_weights(int buffer, int step) const {
    const int index = visit_of(step), bytes = memory.row_bytes;
    const Visit visit = routing.visits[index];
    const View& weights = matrices_of(index).weights;
    const uint8_t* from = weights.at<uint8_t>(visit.expert, first_row + 2 * tile * kWarpRows);
    uint8_t* to = ring.buffer(buffer) + tile * kWarpRows * bytes;
    Mbarrier& full = ring.full[buffer];
    const int columns = (tile < visit.count) + (tile + kWarps / 2 < visit.count);
    full.arrive_expect_tx(2 * kWarpRows * bytes + columns * 2 * kSliceWidth);
    if (weights.inner == bytes) {
      full.tma_stream(to, from, kWarpRows * bytes);
      full.tma_stream(to + memory.half_bytes, from + kWarpRows * bytes, kWarpRows * bytes);
      return;
    }
    from += (step - index * slices) * bytes;
#pragma unroll 1
    for (int row = 0; row < 2 * kWarpRows; ++row) {
      full.tma_stream(to + row / kWarpRows * memory.half_bytes + row % kWarpRows * bytes,
                      from + row * weights.inner, bytes);
    }
  }

  MLAFUSE_DEVICE void fill_activations(int buffer, int step) const {
    const int visit = visit_of(step), first = (step - visit * slices) * kSliceWidth;
#pragma unroll 1
    for (int column = tile; column < routing.visits[visit].count; column += kWarps / 2) {
      uint8_t* to = ring.buffer(buffer) + memory.activations + column * memory.column_bytes;
      ring.full[buffer].tma_load(to, p.activations_of(visit, column) + first, 2 * kSliceWidth);
    }
  }

  // Neighbouring quads read from different halves of the buffer, and so from different banks.
  MLAFUSE_DEVICE void multiply(const Visit visit, const float* step_scales) const {
    const int lower = kWarpRows / 2;
    const uint8_t* buffer = ring.acquire();
    const uint8_t* upper = buffer + quad % 2 * memory.half_bytes +
                           (tile * kWarpRows + quad / 2) * memory.row_bytes;
    const uint8_t* column =
        buffer + memory.activations + min(quad, visit.count - 1) * memory.column_bytes;
    const uint16_t* x = reinterpret_cast<const uint16_t*>(column);
    float products[kSliceGroups][4]{};
#pragma unroll
    for (int half = 0; half < 2 * kSliceGroups; ++half) {
      const uint8_t* row = upper + half * Format::kGroupBytes / 2;
      Format::multiply(products[half / 2], row, row + lower * memory.row_bytes,
                       Format::read(x + half * Format::kGroup / 2));
    }
    const int row = (2 * tile + quad % 2) * kWarpRows + quad / 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own_column = lane % 4 * 2 + i;
      if (own_column >= visit.count) break;
      float* sum = sums + (2 * visit.token(own_column) + team) * Memory::kSumsPitch + row;
      float2 both{sum[0], sum[lower]};
#pragma unroll
      for (int group = 0; group < kSliceGroups; ++group) {
        both.x = fmaf(products[group][i], step_scales[group], both.x);
        both.y = fmaf(products[group][i + 2], step_scales[group], both.y);
      }
      sum[0] = both.x, sum[lower] = both.y;
    }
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
