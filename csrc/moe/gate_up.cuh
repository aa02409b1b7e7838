// The second kernel: silu(gate) x up x gain, for every visit.
//
// A tile is 8 rows of an expert's gate and the same 8 of its up projection. It streams through the
// ring in steps, and each warp multiplies one group of a step. So a warp always meets the same
// columns, and keeps a visit's tokens in registers, or a whole batch of up to kTileTokens.
//
// There is no producer warp, for which the SM has no registers left. Once all warps hold a step's
// weights in registers, each refills its own two rows of the buffer.
#pragma once

#include "routing.cuh"

namespace mlafuse::moe {

constexpr int kGateRows = 8;

template <class Format>
struct GateUpMemory {
  static constexpr int kStepBytes = kWarps * Format::kGroupBytes;
  static constexpr int kPitch = kStepBytes + kBankPadding, kBufferBytes = 2 * kGateRows * kPitch;

  static constexpr __host__ __device__ int buffers(int hidden) {
    const int steps = hidden / (kWarps * Format::kGroup);
    return steps < kGateUpBuffers ? steps : kGateUpBuffers;
  }

  SharedLayout layout;
  int ring, barriers, sums, routing;

  __host__ __device__ GateUpMemory(const Block& p, int hidden)
      : ring(layout.take(buffers(hidden) * kBufferBytes)),
        barriers(layout.take(buffers(hidden) * sizeof(Mbarrier))),
        sums(layout.take(kWarps * p.columns() * kGateRows * sizeof(float2))),
        routing(layout.take(Routing::bytes(p))) {}
};

template <class Format, int kHidden>
struct GateUpBlock {
  using Memory = GateUpMemory<Format>;
  using Operand = typename Format::Operand;
  static constexpr int kSteps = kHidden / (kWarps * Format::kGroup);
  static constexpr int kBuffers = Memory::buffers(kHidden);
  static_assert(kSteps * kWarps * Format::kGroup == kHidden && 2 * kSteps <= kWarpSize);

  // The block's `count` tiles: `shared` of the shared expert's, then routed ones from `first` on.
  struct Share {
    int shared, first, count;
  };

  struct Tile {
    int64_t up_offset;  // from a row of the gate to that of the up projection
    int visit, step, row;  // `step` is the down kernel's, and `row` counts from its start.
    const uint8_t* weights;  // the gate's row that this warp loads
    float scale;             // Lane 2i has the gate's for step i, and lane 2i + 1 the up's.
  };

  const Block& p;
  const Memory memory{p, kHidden};
  const Routing routing{p, shared_memory() + memory.routing};
  uint8_t* const ring = shared_memory() + memory.ring;
  Mbarrier* const full = reinterpret_cast<Mbarrier*>(shared_memory() + memory.barriers);
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize, quad = lane / 4;
  const int tiles_a_visit = p.width / kGateRows;
  const bool whole_batch = p.tokens <= kTileTokens;
  Operand x[kSteps][2];
  uint32_t taken = 0;  // steps so far

  MLAFUSE_DEVICE void run() {
    if (warp < kBuffers && elect_one()) full[warp].init(kWarps);
    __syncthreads();
    const int shared_tiles = p.shared_visits() * tiles_a_visit;
    const int shared_before = dealt(shared_tiles, blockIdx.x);
    const int shared = dealt(shared_tiles, blockIdx.x + 1) - shared_before;
    // A block that starts with the shared expert has a tile more, and needs no routing to load it.
    const bool loaded = p.router.experts && shared;
    if (loaded) fill_ring(tile_of({shared}, 0));
    if (p.router.experts && shared_tiles) prefetch_shared_expert();
    pdl_wait();
    const int tiles = routing.route(warp, [this] { read_batch(); }) * tiles_a_visit;
    const int before = dealt(tiles, blockIdx.x);
    const Share share{shared, shared_tiles + before - shared_before,
                      dealt(tiles, blockIdx.x + 1) - before};
    if (share.count) stream(share, loaded);
  }

 private:
  // How many of `tiles` go to the first `blocks` blocks, when they are dealt in turn.
  static MLAFUSE_DEVICE int dealt(uint32_t tiles, uint32_t blocks) {
    return tiles / gridDim.x * blocks + min(blocks, tiles % gridDim.x);
  }

  // Memory would idle until the routing is known.
  MLAFUSE_DEVICE void prefetch_shared_expert() const {
    const auto prefetch = [this](const View& weights, int rows, int columns, int run) {
      const int row_bytes = columns / Format::kGroup * Format::kGroupBytes;
      const int row = (warp * gridDim.x + blockIdx.x) * run;
      if (row < rows && weights.inner == row_bytes && elect_one()) {
        tma_prefetch(weights.at<uint8_t>(0, row), run * row_bytes);
      }
    };
    prefetch(p.shared.gate_up.weights, 2 * p.width, kHidden, 1);
    prefetch(p.shared.down.weights, kHidden, p.width, 64);
  }

  // Either way it overwrites the tokens, so that they take no registers from the routing.
  MLAFUSE_DEVICE void read_batch() {
    if (whole_batch) return read_tokens(min(quad, p.tokens - 1));
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) x[i / 2][i % 2] = {};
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
    const uint32_t place = visit * p.width + row;
    const int down_step = place / p.slice_width, down_row = place % p.slice_width;
    return {p.width * matrices.weights.inner, visit, down_step, down_row,
            matrices.weights.at<uint8_t>(expert, row + warp),
            Format::scale(matrices, expert, row + lane % 2 * p.width, step * kWarps + warp)};
  }

  MLAFUSE_DEVICE void fill(int buffer, const Tile& tile, int step) const {
    if (!elect_one()) return;
    uint8_t* to = ring + buffer * Memory::kBufferBytes + warp * Memory::kPitch;
    const uint8_t* gate = tile.weights + step * Memory::kStepBytes;
    full[buffer].arrive_expect_tx(2 * Memory::kStepBytes);
    full[buffer].tma_stream(to, gate, Memory::kStepBytes);
    full[buffer].tma_stream(to + kGateRows * Memory::kPitch, gate + tile.up_offset,
                            Memory::kStepBytes);
  }

  MLAFUSE_DEVICE void fill_ring(const Tile& tile) const {
#pragma unroll
    for (int step = 0; step < kBuffers; ++step) fill(step, tile, step);
  }

  MLAFUSE_DEVICE void stream(const Share& share, bool loaded) {
    Tile next = tile_of(share, 0);
    int done = 0;
#pragma unroll 1
    while (done < share.count) {
      const Visit first = routing.visits[next.visit];
      // The tokens are asked for first, or they would queue behind the weights.
      if (!whole_batch) read_tokens(first.token(min(quad, first.count - 1)));
      if (!done && !loaded) fill_ring(next);
      magnify_tokens();
#pragma unroll 1
      do {
        const Tile tile = next;
        const int tiles_left = share.count - ++done;
        if (tiles_left) next = tile_of(share, done);
        if (tiles_left < lead_tiles(p.tokens)) pdl_launch_dependents();
        multiply(tile, next, tiles_left, whole_batch ? p.tokens : first.count);
        __syncthreads();
        activate(tile);
      } while (done < share.count &&
               (whole_batch || routing.visits[next.visit].has_tokens_of(first)));
    }
  }

  // A column without a token repeats the last one, and its sums are dropped.
  MLAFUSE_DEVICE void read_tokens(int of_column) {
    const uint16_t* token = p.x.at<uint16_t>(of_column);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int half_group = 2 * (i / 2 * kWarps + warp) + i % 2;
      x[i / 2][i % 2] = Format::read(token + half_group * (Format::kGroup / 2));
    }
  }

  MLAFUSE_DEVICE void magnify_tokens() {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) x[i / 2][i % 2] = Format::magnified(x[i / 2][i % 2]);
  }

  MLAFUSE_DEVICE void multiply(const Tile& tile, const Tile& next, int tiles_left, int columns) {
    constexpr int kHalf = Format::kGroupBytes / 2, kUp = kGateRows * Memory::kPitch;
    float sums[4]{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step, ++taken) {
      const int buffer = taken % kBuffers, later = step + kBuffers;
      const uint8_t* gate = ring + buffer * Memory::kBufferBytes + quad * Memory::kPitch +
                            warp * Format::kGroupBytes;
      full[buffer].wait(taken / kBuffers % 2);
      const auto left = Format::fetch(gate, gate + kUp);
      const auto right = Format::fetch(gate + kHalf, gate + kUp + kHalf);
      // A proxy fence would also wait for the stores to global memory.
      sync_when_known(left.witness() | right.witness());
      if (later < kSteps) fill(buffer, tile, later);
      if (later >= kSteps && tiles_left) fill(buffer, next, later - kSteps);
      float products[4]{};
      Format::multiply(products, left, x[step][0]);
      Format::multiply(products, right, x[step][1]);
      const float scales[2] = {shuffle(tile.scale, 2 * step), shuffle(tile.scale, 2 * step + 1)};
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = fmaf(products[i], scales[i / 2], sums[i]);
    }
    publish(sums, columns);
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
  MLAFUSE_DEVICE void activate(const Tile& tile) const {
    static_assert(kWarps == kTileTokens && kWarps == 2 * 4);
    const Visit visit = routing.visits[tile.visit];
    if (warp >= visit.count) return;
    const int token = visit.token(warp);
    const float2* terms = partial_sums(whole_batch ? token : warp) + lane % 4 * kGateRows + quad;
    const float2 first = terms[0], second = terms[4 * kGateRows];
    const float gain = tile.visit < p.shared_visits() ? 1.0f : routing.gain(token, visit.expert);
    const float gate = reduce_lanes<4>(first.x + second.x, Sum{}) * Format::kScaleFactor;
    const float up = reduce_lanes<4>(first.y + second.y, Sum{}) * Format::kScaleFactor;
    const float value = gate * sigmoid(gate) * up * gain * Format::kActivationFactor;
    if (lane % 4 == 0) p.activations_of(tile.step, warp)[tile.row + quad] = pack(Bf16{}, value, 0);
  }
};

template <class Format, int kHidden>
__global__ void __maxnreg__(kGateUpRegisters) gate_up_kernel(const __grid_constant__ Block p) {
  if constexpr (MLAFUSE_FOR_SM90) GateUpBlock<Format, kHidden>{p}.run();
}

}  // namespace mlafuse::moe
