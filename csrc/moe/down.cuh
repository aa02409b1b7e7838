// The third kernel: the down projections, summed over each token's experts.
//
// A block owns 64 outputs, and takes every visit in turn, so the sums have a fixed order. A step is
// a slice of the visit's width: all of it, unless the expert is as wide as a dense MLP. A step's
// latency would hold memory up, so two teams of four warps take a step each, 16 rows to a warp.
// A further warp fills the ring.
#pragma once

#include "routing.cuh"

namespace mlafuse::moe {

constexpr int kDownRows = 64, kMaxSliceGroups = 4;
constexpr int kTeamThreads = kThreads / 2, kDownThreads = kThreads + kWarpSize;

struct Down {
  Block block;
  int32_t buffers;  // even, so that a buffer is always the same team's, unless there is one lap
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
        barriers(layout.take(2 * p.buffers * sizeof(Mbarrier))),
        sums(layout.take(2 * p.block.tokens * kSumsPitch * sizeof(float))),
        scales(layout.take(p.block.max_visits() * p.block.width / Format::kGroup * sizeof(float))),
        routing(layout.take(Routing::bytes(p.block))) {}
};

template <class Format, int kSliceGroups>
struct DownBlock {
  using Memory = DownMemory<Format>;
  static constexpr int kSliceWidth = kSliceGroups * Format::kGroup;
  static constexpr int kWarpRows = kDownRows / kWarps;  // of a tile, in each half of a buffer
  static constexpr int kLower = kWarpRows / 2;         // from a lane's first row to its second
  static_assert(Format::kScaleRows % kDownRows == 0);

  const Down& arguments;
  const Block& p = arguments.block;
  const int buffers = arguments.buffers;
  const Memory memory{arguments, kSliceGroups};
  const Routing routing{p, shared_memory() + memory.routing};
  Mbarrier* const full = reinterpret_cast<Mbarrier*>(shared_memory() + memory.barriers);
  Mbarrier* const empty = full + buffers;
  float* const sums = reinterpret_cast<float*>(shared_memory() + memory.sums);
  float* const scales = reinterpret_cast<float*>(shared_memory() + memory.scales);
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize, quad = lane / 4;
  const int tile = warp / 2, team = warp % 2;
  const int first_row = blockIdx.x * kDownRows, slices = p.width / kSliceWidth;

  // The router has finished before this kernel starts, so only the activations need the wait.
  MLAFUSE_DEVICE void run() const {
    if (elect_one()) {
#pragma unroll 1
      for (int i = warp; i < buffers; i += kWarps + 1) full[i].init(1), empty[i].init(kTeamThreads);
    }
    for (int i = threadIdx.x; i < 2 * p.tokens * Memory::kSumsPitch; i += kDownThreads) sums[i] = 0;
    __syncthreads();
    const int steps = routing.route(warp, [] {}) * slices;
    if (warp == kWarps) {
      produce(steps);
    } else {
#pragma unroll 1
      for (int i = threadIdx.x; i < steps * kSliceGroups; i += kThreads) scales[i] = read_scale(i);
      sync_first_threads<kThreads>();
      pdl_wait();
      consume(steps);
      pdl_launch_dependents();
      sync_first_threads<kThreads>();
      write_results();
    }
  }

 private:
  MLAFUSE_DEVICE int visit_of(uint32_t step) const { return slices == 1 ? step : step / slices; }

  MLAFUSE_DEVICE uint8_t* buffer_at(int index) const {
    return shared_memory() + memory.ring + index * memory.buffer_bytes;
  }

  // The first lap's activations are loaded by its consumers, once the gate-up kernel has ended.
  MLAFUSE_DEVICE void produce(int steps) const {
    if (elect_one()) {
#pragma unroll 1
      for (int step = 0, index = 0, lap = 0; step < steps; ++step) {
        const int visit = visit_of(step), count = routing.visits[visit].count;
        const View& weights = matrices_of(visit).weights;
        const uint8_t* from = weights.at<uint8_t>(routing.visits[visit].expert, first_row);
        if (lap) {
          pdl_wait();
          empty[index].wait(~lap & 1);
        } else if (step) {
          pause(kDownStaggerCycles);
        }
        full[index].arrive_expect_tx(kDownRows * memory.row_bytes + count * memory.column_bytes);
        fill_weights(index, from + (step - visit * slices) * memory.row_bytes, weights.inner);
        if (lap) fill_activations(index, step, count);
        if (++index == buffers) index = 0, ++lap;
      }
    }
  }

  MLAFUSE_DEVICE void consume(int steps) const {
#pragma unroll 1
    for (int step = warp; step < min(steps, buffers); step += kWarps) {
      const int count = routing.visits[visit_of(step)].count;
      if (elect_one()) fill_activations(step, step, count);
    }
#pragma unroll 1
    for (int step = team, index = team, lap = 0; step < steps; step += 2) {
      const Visit visit = routing.visits[visit_of(step)];
      sync_warp();  // In the last visit another lane may have had this lane's token.
      full[index].wait(lap & 1);
      float products[kSliceGroups][4]{};
      multiply(products, buffer_at(index), visit.count);
      if (step + buffers < steps) {
        fence_proxy_async();
        empty[index].arrive();
      }
      add(products, visit, scales + step * kSliceGroups);
      index += 2;
      if (index >= buffers) index -= buffers, ++lap;
    }
  }

  MLAFUSE_DEVICE const Matrices& matrices_of(int visit) const {
    return visit < p.shared_visits() ? p.shared.down : p.routed.down;
  }

  MLAFUSE_DEVICE float read_scale(uint32_t index) const {
    const uint32_t groups = slices * kSliceGroups, visit = index / groups;
    const int expert = routing.visits[visit].expert;
    return Format::scale(matrices_of(visit), expert, first_row, index % groups);
  }

  MLAFUSE_DEVICE void fill_weights(int index, const uint8_t* from, int64_t pitch) const {
    constexpr int kHalfRows = kDownRows / 2;
    const int bytes = memory.row_bytes;
#pragma unroll
    for (int half = 0; half < 2; ++half, from += kHalfRows * pitch) {
      uint8_t* to = buffer_at(index) + half * memory.half_bytes;
      if (pitch == bytes) {
        full[index].tma_stream(to, from, kHalfRows * bytes);
        continue;
      }
#pragma unroll 4
      for (int row = 0; row < kHalfRows; ++row) {
        full[index].tma_stream(to + row * bytes, from + row * pitch, bytes);
      }
    }
  }

  MLAFUSE_DEVICE void fill_activations(int index, int step, int columns) const {
    full[index].tma_load(buffer_at(index) + memory.activations, p.activations_of(step),
                         columns * memory.column_bytes);
  }

  // Neighbouring quads read from different halves of the buffer, and so from different banks.
  MLAFUSE_DEVICE void multiply(float (&products)[kSliceGroups][4], const uint8_t* buffer,
                               int columns) const {
    const uint8_t* upper = buffer + quad % 2 * memory.half_bytes +
                           (tile * kWarpRows + quad / 2) * memory.row_bytes;
    const uint8_t* column =
        buffer + memory.activations + min(quad, columns - 1) * memory.column_bytes;
    const uint16_t* x = reinterpret_cast<const uint16_t*>(column);
#pragma unroll
    for (int half = 0; half < 2 * kSliceGroups; ++half) {
      const uint8_t* row = upper + half * Format::kGroupBytes / 2;
      Format::multiply(products[half / 2], Format::fetch(row, row + kLower * memory.row_bytes),
                       Format::read(x + half * Format::kGroup / 2));
    }
  }

  MLAFUSE_DEVICE void add(const float (&products)[kSliceGroups][4], const Visit& visit,
                          const float* step_scales) const {
    const int row = quad % 2 * (kDownRows / 2) + tile * kWarpRows + quad / 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own_column = lane % 4 * 2 + i;
      if (own_column >= visit.count) break;
      float* sum = sums + (2 * visit.token(own_column) + team) * Memory::kSumsPitch + row;
      float2 both{sum[0], sum[kLower]};
#pragma unroll
      for (int group = 0; group < kSliceGroups; ++group) {
        both.x = fmaf(products[group][i], step_scales[group], both.x);
        both.y = fmaf(products[group][i + 2], step_scales[group], both.y);
      }
      sum[0] = both.x, sum[kLower] = both.y;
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
__global__ void __maxnreg__(kDownRegisters) down_kernel(const __grid_constant__ Down p) {
  if constexpr (MLAFUSE_FOR_SM90) DownBlock<Format, kSliceGroups>{p}.run();
}

}  // namespace mlafuse::moe
