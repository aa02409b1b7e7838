// DeepSeek-V4's inverse RoPE and grouped output projection, for a few tokens.
//
// A cluster of two blocks takes 32 outputs of one group, and each block half of the group's heads.
// So a block's weights are one slab, which is in shared memory before attention ends.
#ifndef __HIP__  // AMD builds have no such entry

#include "../common/entry.cuh"
#include "../rope_store/v4_row.cuh"
#include "../sm90/product.cuh"

namespace mlafuse {

struct GroupedOutput {
  View x, out;    // [tokens, heads, 512] and [tokens, groups x rows]
  Matrix matrix;  // of the first group
  int64_t weights_stride, scales_stride;  // from one group to the next
  Rotary rotary;                          // interleaved, with a float32 table
  int32_t tokens, groups;
  int32_t settled;       // whether all but `x` may be read while earlier kernels run
  int32_t overlap_next;  // whether the next kernel may start at once
};

namespace grouped {

constexpr int kRowTiles = 2;  // so that an H100 has an SM for each block of two groups
constexpr int kClusterBlocks = 2;

// The warps load their rows one after another, at about the pace that memory delivers them. All at
// once, they would fill its queues, and attention's loads would wait behind them.
[[maybe_unused]] constexpr int kStaggerCycles = 300;

// Up to 16 tokens, a block fits an SM beside one of attention or of `linear`.
__host__ __device__ constexpr int registers(int token_tiles) {
  return token_tiles == 1 ? 96 : token_tiles == 2 ? 112 : 224;
}

// Each token's cosines and sines, and after them those of no rotation.
template <int kTokens>
struct alignas(16) Angles {
  static constexpr int kPairs = kRopeWidth / 2, kRowQuads = kRopeWidth / 4;

  Quad rows[kTokens + 1][kRowQuads + 1];  // padded against bank conflicts

  // Every thread calls this. A block barrier must follow.
  MLAFUSE_DEVICE void read(const Rotary& rotary, int tokens) {
    const int quad = threadIdx.x % kRowQuads;
    for (int token = threadIdx.x / kRowQuads; token < tokens; token += blockDim.x / kRowQuads) {
      const float* row = rotary.table.at<float>(0) + rotary.row_start(token);
      rows[token][quad] = load_quad(row + 4 * quad);
    }
    const float still = 4 * quad < kPairs ? 1 : 0;
    if (threadIdx.x < kRowQuads) rows[kTokens][quad] = Quad{{still, still, still, still}};
  }

  // Undoes RoPE in the eight values from `column` on, which counts across heads.
  //
  // A branch would keep a lane's next load from starting until this one is back. The compiler
  // knows which half of a chunk a column is in, so the first test leaves none. In the second half,
  // values outside the RoPE part are turned by no angle.
  MLAFUSE_DEVICE uint4 unrotated(uint4 bits, int token, uint32_t column) const {
    if (!(column & kRopeWidth)) return bits;
    const Quad* row = rows[column % kV4Width < kV4Latent ? kTokens : token];
    const int quad = column % kRopeWidth / kVector;
    const Quad cosines = row[quad], sines = row[quad + kPairs / 4];
    const Floats x = widen<Bf16>(bits);
    Floats turned;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      turned[2 * i] = fmaf(x[2 * i], cosines.value[i], x[2 * i + 1] * sines.value[i]);
      turned[2 * i + 1] = fmaf(x[2 * i + 1], cosines.value[i], -x[2 * i] * sines.value[i]);
    }
    return narrow<Bf16>(turned);
  }
};

template <int kTokenTiles>
struct Memory {
  using Block = Product<true, kRowTiles, kTokenTiles>;

  typename Block::Memory product;
  Angles<Block::kTokens> angles;
  float inbox[Block::kTokens][Block::kRows];  // in the first block, the second one's sums
  Mbarrier delivered;
};

// The columns of a group's weights that one block of a cluster takes.
MLAFUSE_DEVICE Matrix columns_of(const GroupedOutput& p, int group, int rank) {
  constexpr int kScaleColumns = 128;
  Matrix own = p.matrix;
  own.row_bytes /= kClusterBlocks;
  own.by_row = false;
  const int first = rank * own.row_bytes;
  own.weights.data = own.weights.at<uint8_t>(0) + group * p.weights_stride + first;
  own.scales.data = own.scales.at<float>(0, first / kScaleColumns) + group * p.scales_stride;
  return own;
}

template <int kTokenTiles>
MLAFUSE_DEVICE void project(const GroupedOutput& p, Memory<kTokenTiles>& memory) {
  using Block = typename Memory<kTokenTiles>::Block;
  const uint32_t rank = blockIdx.x % kClusterBlocks;
  const uint32_t first_output = blockIdx.x / kClusterBlocks * Block::kRows;
  const uint32_t group = first_output / p.matrix.rows;
  const Matrix matrix = columns_of(p, group, rank);
  Block block{matrix, memory.product, int(first_output % p.matrix.rows), p.tokens};
  block.init();
  if (threadIdx.x == 0) {
    memory.delivered.init(1);
    memory.delivered.arrive_expect_tx(rank ? 0 : p.tokens * sizeof memory.inbox[0]);
  }
  __syncthreads();
  if (!p.settled) {
    block.prefetch(0);
    pdl_wait();
  }
  if (p.overlap_next) pdl_launch_dependents();
  if (p.settled) pause(block.warp * kStaggerCycles);
  block.stage();
  if (p.settled) block.prefetch(Block::kSlabBytes);
  memory.angles.read(p.rotary, p.tokens);
  __syncthreads();
  sync_cluster();

  pdl_wait();
  const int first_head = (group * kClusterBlocks + rank) * (matrix.row_bytes / kV4Width);
  block.multiply([&](int token, uint32_t column) {
    const uint16_t* head = p.x.at<uint16_t>(token, first_head + column / kV4Width);
    return memory.angles.unrotated(load(head + column % kV4Width), token, column);
  });
  pdl_launch_dependents();
  // There is always a token, so the first block waits for every store to its shared memory.
  block.finish([&](int token, int row, float2 sums) {
    float* others = &memory.inbox[token][row];
    if (rank) {
      memory.delivered.store_remote(others, __float_as_uint(sums.x), 0);
      memory.delivered.store_remote(others + 1, __float_as_uint(sums.y), 0);
    } else {
      memory.delivered.wait(0);
      const uint32_t pair = pack(Bf16{}, sums.x + others[0], sums.y + others[1]);
      store(p.out.at<uint16_t>(token) + first_output + row, pair);
    }
  });
}

template <int kTokenTiles>
__global__ void __maxnreg__(registers(kTokenTiles))
    grouped_kernel(const __grid_constant__ GroupedOutput p) {
  if constexpr (MLAFUSE_FOR_SM90) {
    project(p, *reinterpret_cast<Memory<kTokenTiles>*>(shared_memory()));
  }
}

template <int kTokenTiles>
const char* launch_clusters(const GroupedOutput& p, const Stream& stream) {
  using Block = typename Memory<kTokenTiles>::Block;
  const LaunchShape shape{p.groups * p.matrix.rows / Block::kRows * kClusterBlocks, Block::kThreads,
                          sizeof(Memory<kTokenTiles>), kClusterBlocks};
  return launch_max_shared(grouped_kernel<kTokenTiles>, shape, stream, p);
}

}  // namespace grouped

inline const char* grouped_output(const GroupedOutput& p, const Stream& stream) {
  using grouped::launch_clusters;
  if (p.tokens > kMaxLinearTokens) return "there is no kernel for this shape";
  if (p.tokens == 0) return nullptr;
  if (p.tokens > 16) return launch_clusters<4>(p, stream);
  return p.tokens > 8 ? launch_clusters<2>(p, stream) : launch_clusters<1>(p, stream);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(grouped_output, GroupedOutput)
#endif
