// The shapes that the kernels are built for. Python refuses any others before a launch.
#pragma once

namespace mlafuse {

// A key's kv latent and RoPE part: the projections need these, and others size registers by them.
constexpr int kLatentWidth = 512, kRopeWidth = 64;
constexpr int kIndexWidth = 128;  // a head of the indexer

// The fused projections take up to kMaxTokens tokens, at these models' widths.
constexpr int kMaxTokens = 32;
struct Model { int hidden, q_latent, nope; };
constexpr Model kDeepSeek{7168, 1536, 128}, kGlm5{6144, 2048, 192}, kGlmFlash{2048, 768, 192};
constexpr Model kModels[] = {kDeepSeek, kGlm5, kGlmFlash};

// The MoE block has kernels for the same hidden sizes.
constexpr int kMaxMoeTokens = 64, kMax4BitMoeTokens = 32, kMaxTopK = 8, kMaxExpertGroups = 8;

// Decode attention needs the latent and RoPE widths above. `linear` takes any that fill its tiles.
constexpr int kMaxAttentionTokens = 128, kMaxAttentionHeads = 32, kMaxLinearTokens = 32;
constexpr int kMaxSelection = 2048;  // rows of one token, in `sparse_attention`

}  // namespace mlafuse
