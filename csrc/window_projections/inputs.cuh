// Every projection of a layer's input. A block takes a few rows of one matrix, which a producer
// thread streams through a ring of buffers. No block waits for another.
#pragma once

#include "warp_product.cuh"

namespace mlafuse::window_projections {

// The projections in the order of their blocks. An absent one has none.
struct InputGrid {
  static constexpr int kProjections = 4;

  InputProjection projections[kProjections];
  int32_t first_blocks[kProjections];
  View x;
  int32_t tokens, settled, overlap_next;

  MLAFUSE_DEVICE int projection_of(int block) const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kProjections; ++i) index += block >= first_blocks[i];
    return index;
  }
};

template <int kTiles>
struct InputBlock {
  static constexpr int kRowTiles = kInputRowTiles<kTiles>, kRows = kRowTiles * kTileRows;
  static constexpr int kBuffers = kInputBuffers<kTiles>;
  static constexpr int kSliceBytes = kWarps * kChunkBytes, kPitch = kSliceBytes + kRowPadding;
  static_assert(kBuffers <= Ring::kMaxBuffers && kTiles * kTileTokens * kRows / 4 <= kThreads);

  template <bool kFp8>
  using Rows =
      WarpProduct<kFp8, kRowTiles, kTiles, kWarps, kChunkBytes / kRunBytes, kInputAhead<kTiles>>;

  struct Memory {
    union alignas(128) {
      uint8_t buffers[kBuffers][kRows][kPitch];
      PartialSums<kWarps, kRows, kTiles> sums;
    };
    Ring ring;
  };

  const InputGrid& p;
  Memory& memory = *reinterpret_cast<Memory*>(shared_memory());
  const int index = p.projection_of(blockIdx.x);
  const int first_row = (blockIdx.x - p.first_blocks[index]) * kRows;
  const InputProjection& projection = p.projections[index];
  const Matrix& matrix = projection.weights.matrix;
  const int warp = warp_index(), steps = matrix.row_bytes / kSliceBytes;
  // Blocks start at different columns, so that they do not all ask for the same input at once. A
  // row has the same start in any batch, and so a token gets the same bits.
  const int first_slice = first_row / (kMaxInputRowTiles * kTileRows) % steps;

  MLAFUSE_DEVICE void run() const {
    memory.ring.template init<kWarps>(warp);
    __syncthreads();
    if (!p.settled) {
      prefetch();
      pdl_wait();
    }
    if (warp == kWarps) {
      if (elect_one()) produce();
      return;
    }
    if (matrix.scales.data) {
      multiply<true>();
    } else {
      multiply<false>();
    }
    sync_first_threads<kThreads>();
    write();
  }

 private:
  MLAFUSE_DEVICE const uint8_t* weights_at(int row, int step) const {
    const int slice = (first_slice + step) % steps;
    return matrix.weights.template at<uint8_t>(first_row + row) + slice * kSliceBytes;
  }

  // Has L2 fetch what first fills the ring. It is a hint only, so it may precede pdl_wait.
  MLAFUSE_DEVICE void prefetch() const {
    const int row = threadIdx.x % kWarpSize;
    if (row < kRows && warp < min(steps, kBuffers)) {
      tma_prefetch(weights_at(row, warp), kSliceBytes);
    }
  }

  MLAFUSE_DEVICE void produce() const {
    Ring::Cursor cursor(kBuffers, steps);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      if (cursor.lap) memory.ring.empty[cursor.index].wait(~cursor.lap & 1);
      Mbarrier& full = memory.ring.full[cursor.index];
      full.arrive_expect_tx(kRows * kSliceBytes);
      const uint8_t* from = weights_at(0, step);
#pragma unroll 4
      for (int row = 0; row < kRows; ++row, from += matrix.weights.outer) {
        full.tma_stream(memory.buffers[cursor.index][row], from, kSliceBytes);
      }
    }
    // The next kernel's weights then queue behind this one's last.
    if (!p.overlap_next) return;
    pdl_wait();
    pdl_launch_dependents();
  }

  template <bool kFp8>
  MLAFUSE_DEVICE void multiply() const {
    Rows<kFp8> product{p.x, p.tokens, warp, steps, first_slice};
    product.start(projection.weights, first_row);
    Ring::Cursor cursor(kBuffers, steps);
    product.run([&](int step, auto& input) {
      memory.ring.wait(cursor);
      product.add(step, input, memory.buffers[cursor.index][0] + warp * kChunkBytes, kPitch);
      if (cursor.refills > 0) {
        fence_proxy_async();
        memory.ring.empty[cursor.index].arrive();
      }
      cursor.advance();
    });
    sync_first_threads<kThreads>();  // The sums take the buffers' place.
    product.write(memory.sums, 0);
  }

  MLAFUSE_DEVICE void write() const {
    const int token = threadIdx.x / (kRows / 4), row = threadIdx.x % (kRows / 4) * 4;
    if (token >= p.tokens) return;
    const Quad total = memory.sums.total(token, row);
    const View& out = projection.out;
    if (projection.float_out) {
      store(out.at<float>(token) + first_row + row, total);
    } else {
      const auto& [a, b, c, d] = total.value;
      store(out.at<uint16_t>(token) + first_row + row,
            uint2{pack(Bf16{}, a, b), pack(Bf16{}, c, d)});
    }
  }
};

template <int kTiles>
__global__ void __maxnreg__(kInputRegisters<kTiles>)
    inputs_kernel(const __grid_constant__ InputGrid p) {
  if constexpr (MLAFUSE_FOR_SM90) InputBlock<kTiles>{p}.run();
}

template <int kTiles>
const char* launch_inputs(const InputProjections& p, const Stream& stream) {
  using Block = InputBlock<kTiles>;
  // The FP8 blocks have half the bytes, so they come last and fill the gaps.
  InputGrid grid{{p.compressor, p.index_compressor, p.index_weights, p.latents},
                 {}, p.x, p.tokens, p.settled, p.overlap_next};
  int blocks = 0;
  for (int i = 0; i < InputGrid::kProjections; ++i) {
    grid.first_blocks[i] = blocks;
    blocks += grid.projections[i].weights.matrix.rows / Block::kRows;
  }
  const LaunchShape shape{blocks, kThreads + kWarpSize, sizeof(typename Block::Memory)};
  return launch_max_shared(inputs_kernel<kTiles>, shape, stream, grid);
}

}  // namespace mlafuse::window_projections
