// The second kernel: silu(gate) x up x gain, for every visit.
//
// A tile is 8 rows of an expert's gate and the same 8 of its up projection. It streams through the
// ring in steps, and each warp multiplies one group of a step. So a warp always meets the same
// columns, and keeps a visit's tokens in registers.
#pragma once

#include "ring.cuh"
#include "routing.cuh"

namespace mlafuse::moe {

constexpr int kGateRows = 8;

struct GateUp {
  Block block;
  int32_t buffers;  // at most a tile's steps
};

template <class Format>
struct GateUpMemory {
  static constexpr int kStepBytes = kWarps * Format::kGroupBytes;
  static constexpr int kPitch = kStepBytes + kBankPadding, kBufferBytes = 2 * kGateRows * kPitch;

  SharedLayout layout;
  int ring, barriers, sums, routing;

  __host__ __device__ GateUpMemory(const GateUp& p)
      : ring(layout.take(p.buffers * kBufferBytes)),
        barriers(layout.take(p.buffers * sizeof(Mbarrier))),
        sums(layout.take(kWarps * p.block.columns() * kGateRows * sizeof(float2))),
        routing(layout.take(Routing::bytes(p.block))) {}
};

template <class Format, int kHidden>
struct GateUpBlock {
  using Memory = GateUpMemory<Format>;
  using Operand = typename Format::Operand;
  static constexpr int kSteps = kHidden / (kWarps * Format::kGroup);
  static_assert(kSteps * kWarps * Format::kGroup == kHidden && 2 * kSteps <= kWarpSize);

  // The block's `count` tiles: `shared` of the shared expert's, then routed ones from `first` on.
  struct Share {
    int shared, first, count;
  };

  struct Tile {
    int64_t up_offset;  // from a row of the gate to that of the up projection
    int visit, row;
    const uint8_t* weights;  // the gate's row that this warp loads
    float scale;             // Lane 2i has the gate's for step i, and lane 2i + 1 the up's.
  };

  const GateUp& arguments;
  const Block& p = arguments.block;
  const Memory memory{arguments};
  const Routing routing{p, shared_memory() + memory.routing};
  Ring ring{reinterpret_cast<Mbarrier*>(shared_memory() + memory.barriers),
            shared_memory() + memory.ring, arguments.buffers, Memory::kBufferBytes};
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize, quad = lane / 4;
  const int tiles_a_visit = p.width / kGateRows;

  MLAFUSE_DEVICE void run() {
    ring.init(warp);
    __syncthreads();
    const int shared_tiles = p.shared_visits() * tiles_a_visit;
    const int shared = dealt(shared_tiles, blockIdx.x + 1) - dealt(shared_tiles, blockIdx.x);
    if (p.router.experts && shared_tiles) prefetch_shared_expert();
    pdl_wait();
    const int tiles = routing.route(warp) * tiles_a_visit, before = dealt(tiles, blockIdx.x);
    const Share share{shared, shared_tiles + before - dealt(shared_tiles, blockIdx.x),
                      dealt(tiles, blockIdx.x + 1) - before};
    if (share.count) stream(share);
  }

 private:
  // How many of `tiles` go to the first `blocks` blocks, when they are dealt in turn.
  static MLAFUSE_DEVICE int dealt(uint32_t tiles, uint32_t blocks) {
    return tiles / gridDim.x * blocks + min(blocks, tiles % gridDim.x);
  }

  // Memory would idle until the routing is known.
  MLAFUSE_DEVICE void prefetch_shared_expert() const {
    const auto prefetch = [](const View& weights, int rows, int columns, int run) {
      const int row_bytes = columns / Format::kGroup * Format::kGroupBytes;
      const int row = (threadIdx.x * gridDim.x + blockIdx.x) * run;
      if (row < rows && weights.inner == row_bytes) {
        tma_prefetch(weights.at<uint8_t>(0, row), run * row_bytes);
      }
    };
    prefetch(p.shared.gate_up.weights, 2 * p.width, kHidden, 1);
    prefetch(p.shared.down.weights, kHidden, p.width, 32);
  }

  MLAFUSE_DEVICE Tile tile_of(const Share& share, int i) const {
    // Blocks that run side by side share a tile of the shared expert, which L2 then serves.
    const bool routed = i >= share.shared;
    const uint32_t index = routed ? share.first + i - share.shared : blockIdx.x + i * gridDim.x;
    const uint32_t divisor = routed ? tiles_a_visit : p.shared_visits();
    const int high = index / divisor, low = index % divisor;
    const int visit = routed ? high : low, row = (routed ? low : high) * kGateRows;
    const int expert = routing.visits[visit].expert, step = min(lane / 2, kSteps - 1);
    const Matrices& matrices = routed ? p.routed.gate_up : p.shared.gate_up;
    return {p.width * matrices.weights.inner, visit, row,
            matrices.weights.at<uint8_t>(expert, row + warp),
            Format::scale(matrices, expert, row + lane % 2 * p.width, step * kWarps + warp)};
  }

  MLAFUSE_DEVICE void fill(int buffer, const uint8_t* gate, int64_t up_offset) const {
    if (!elect_one()) return;
    uint8_t* to = ring.buffer(buffer) + warp * Memory::kPitch;
    Mbarrier& full = ring.full[buffer];
    full.arrive_expect_tx(2 * Memory::kStepBytes);
    full.tma_stream(to, gate, Memory::kStepBytes);
    full.tma_stream(to + kGateRows * Memory::kPitch, gate + up_offset, Memory::kStepBytes);
  }

  MLAFUSE_DEVICE void stream(const Share& share) {
    Tile next = tile_of(share, 0);
    int done = 0;
#pragma unroll 1
    while (done < share.count) {
      const Visit visit = routing.visits[next.visit];
      Operand x[kSteps][2];
      read_tokens(visit, x);
      // The tokens are asked for first, or they would queue behind the weights.
#pragma unroll 1
      for (int step = 0; !done && step < ring.buffers; ++step) {
        fill(step, next.weights + step * Memory::kStepBytes, next.up_offset);
      }
      magnify(x);
#pragma unroll 1
      do {
        const Tile tile = next;
        const int tiles_left = share.count - ++done;
        if (tiles_left) next = tile_of(share, done);
        float sums[4]{};
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          if ((tiles_left + 1) * kSteps - step <= kLeadSteps) pdl_launch_dependents();
          multiply(sums, x[step], tile.scale, step);
          if (step == kSteps - 1) publish(sums, visit.count);
          Ring::release();
          const int later = step + ring.buffers;
          if (later < kSteps || tiles_left) {
            const bool same_tile = later < kSteps;
            const uint8_t* row =
                same_tile ? tile.weights : next.weights - kSteps * Memory::kStepBytes;
            fill(ring.index, row + later * Memory::kStepBytes,
                 same_tile ? tile.up_offset : next.up_offset);
          }
          ring.advance();
        }
        activate(visit, tile);
      } while (done < share.count && routing.visits[next.visit].tokens == visit.tokens &&
               routing.visits[next.visit].count == visit.count);
    }
  }

  // A column without a token repeats the last one, and its sums are dropped.
  MLAFUSE_DEVICE void read_tokens(const Visit& visit, Operand (&x)[kSteps][2]) const {
    const uint16_t* token = p.x.at<uint16_t>(visit.token(min(quad, visit.count - 1)));
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int half_group = 2 * (i / 2 * kWarps + warp) + i % 2;
      x[i / 2][i % 2] = Format::read(token + half_group * (Format::kGroup / 2));
    }
  }

  static MLAFUSE_DEVICE void magnify(Operand (&x)[kSteps][2]) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      Operand& values = x[i / 2][i % 2];
      values.first = times_bf16(values.first, Format::kActivationFactor);
      values.second = times_bf16(values.second, Format::kActivationFactor);
    }
  }

  MLAFUSE_DEVICE void multiply(float (&sums)[4], const Operand (&x)[2], float scales,
                               int step) const {
    const uint8_t* gate = ring.acquire() + quad * Memory::kPitch + warp * Format::kGroupBytes;
    const uint8_t* up = gate + kGateRows * Memory::kPitch;
    float products[4]{};
    Format::multiply(products, gate, up, x[0]);
    Format::multiply(products, gate + Format::kGroupBytes / 2, up + Format::kGroupBytes / 2, x[1]);
    const float gate_scale = shuffle(scales, 2 * step), up_scale = shuffle(scales, 2 * step + 1);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(products[i], i < 2 ? gate_scale : up_scale, sums[i]);
  }

  // [columns, warps, rows] of a gate's and an up projection's sum
  MLAFUSE_DEVICE float2* partial_sums(int column) const {
    return reinterpret_cast<float2*>(shared_memory() + memory.sums) + column * kWarps * kGateRows;
  }

  MLAFUSE_DEVICE void publish(const float (&sums)[4], int count) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = lane % 4 * 2 + i;
      if (column < count) partial_sums(column)[warp * kGateRows + quad] = {sums[i], sums[i + 2]};
    }
  }

  // A warp takes a column, and each of its quads a row.
  MLAFUSE_DEVICE void activate(const Visit& visit, const Tile& tile) const {
    static_assert(kWarps == kTileTokens && kWarps == 2 * 4);
    if (warp >= visit.count) return;
    const float2* terms = partial_sums(warp) + lane % 4 * kGateRows + quad;
    const float2 first = terms[0], second = terms[4 * kGateRows];
    const float gain = tile.visit < p.shared_visits()
                           ? 1.0f
                           : routing.gain(visit.token(warp), routing.visits[tile.visit].expert);
    const float gate = reduce_lanes<4>(first.x + second.x, Sum{}) * Format::kScaleFactor;
    const float up = reduce_lanes<4>(first.y + second.y, Sum{}) * Format::kScaleFactor;
    const float value = gate * sigmoid(gate) * up * gain * Format::kActivationFactor;
    if (lane % 4 == 0) p.activations_of(tile.visit, warp)[tile.row + quad] = pack(Bf16{}, value, 0);
  }
};

template <class Format, int kHidden>
__global__ void __maxnreg__(kGateUpRegisters) gate_up_kernel(const __grid_constant__ GateUp p) {
  if constexpr (MLAFUSE_FOR_SM90) GateUpBlock<Format, kHidden>{p}.run();
}

}  // namespace mlafuse::moe
