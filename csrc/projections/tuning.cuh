// The fused projections' tuning, for an H100.
#pragma once

#include "../common/shapes.cuh"

namespace mlafuse {

// Under PDL a block of each projection shares an SM, so their registers and warps are capped. The
// q projection has a consumer warp for each group of 128 columns or, past the cap, for two.
constexpr int kARegisters = 80, kMaxQWarps = 12;
// With more tiles of rows and tokens than two, shared memory keeps the kernels apart anyway.
__host__ __device__ constexpr int a_registers(int tiles) { return tiles > 2 ? 168 : kARegisters; }
template <int kWidth>
constexpr int kQRegisters = kWidth == kDeepSeek.q_latent ? 88 : 112;
constexpr int q_warps(int groups) { return groups > kMaxQWarps ? groups / 2 : groups; }
constexpr int a_warps(int groups) { return groups % 7 ? 8 : 7; }  // must divide the groups

// The A projection's rows a block. With 16, GLM-5 would put two blocks on some SMs.
template <int kWidth>
constexpr int kARows = kWidth == kGlm5.hidden ? 32 : 16;

// The most that the q projection takes. A larger batch launches it twice.
constexpr int kQTokens = 16;

// Ring depths. The A projection's leave room for a block of the q projection, unless that is too
// large anyway. Its buffers also hold the input, so more tokens get fewer.
constexpr int kQBuffers = 2;
constexpr int a_buffers(int rows, bool single_fp8_token, bool two_tiles, int heads) {
  return rows > 16 || two_tiles ? 3 : single_fp8_token ? (heads > 16 ? 8 : 6) : 4;
}

// Steps of weights that are loaded before a block's own norm, which would queue behind more.
constexpr int kStepsBeforeNorm = 2;

// The q projection starts during the A projection's last few steps, or at once if it is short.
constexpr int pdl_step(int steps, int tokens, bool norms) {
  return steps < 6 ? 0 : steps < 8 ? steps - 2 : steps - (tokens > 1 ? 3 : norms ? 5 : 6);
}

// An H100 has room for 17 clusters of 6 blocks, or 15 of 8.
constexpr int max_clusters(int blocks) { return blocks == 6 ? 16 : 15; }

// Loading W_UK early delays the A projection. That pays up to this many heads, or one fewer of
// GLM-5's. More heads of DeepSeek's also hold their weights back, in a batch of two tiles.
constexpr int kEarlyLoadHeads = 8;

}  // namespace mlafuse
