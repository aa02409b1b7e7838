// A small batch's MoE block or dense MLP. docs/architecture.md has its design.
//
// Each kernel lets the next one start only after its own pdl_wait. So the gate-up kernel may read
// anything but the logits at once, and the down kernel anything but the activations.
#ifndef __HIP__  // AMD builds have no such entry

#include <algorithm>
#include <iterator>

#include "../common/entry.cuh"
#include "block_fp8.cuh"
#include "down.cuh"
#include "gate_up.cuh"
#include "router.cuh"

namespace mlafuse {
namespace moe {

using GateUpKernel = void (*)(Block);

template <class Format, size_t kIndex = 0>
GateUpKernel find_gate_up_kernel(int hidden) {
  if constexpr (kIndex == std::size(kModels)) return nullptr;
  else if (hidden == kModels[kIndex].hidden) return gate_up_kernel<Format, kModels[kIndex].hidden>;
  else return find_gate_up_kernel<Format, kIndex + 1>(hidden);
}

// The ring takes the shared memory that the gate-up kernel leaves, so that it can fill early. With
// fewer SMs than blocks it must leave room for a second block too.
template <class Format>
const char* launch_down(const Block& p, const Stream& stream, int gate_up_bytes) {
  void (*const kernels[kMaxSliceGroups])(Down) = {down_kernel<Format, 1>, down_kernel<Format, 2>,
                                                  down_kernel<Format, 3>, down_kernel<Format, 4>};
  const int slice_groups = p.slice_width / Format::kGroup;
  const int blocks = p.hidden / kDownRows;
  int room = kSharedBytesPerSm - gate_up_bytes - 2 * kReservedBytesPerBlock;
  if (blocks > p.multiprocessors) {
    room = std::min(room, kSharedBytesPerSm / 2 - kReservedBytesPerBlock);
  }
  Down down{p, kMaxDownBuffers};
  const auto bytes = [&] { return DownMemory<Format>(down, slice_groups).layout.bytes; };
  while (down.buffers > 2 && bytes() > room) --down.buffers;
  if (down.buffers < p.max_visits() * (p.width / p.slice_width)) down.buffers &= ~1;
  const LaunchShape shape{blocks, kDownThreads, bytes()};
  return launch_max_shared(kernels[slice_groups - 1], shape, stream, down);
}

template <class Format>
const char* launch_block(const Block& p, const Stream& stream) {
  const GateUpKernel kernel = find_gate_up_kernel<Format>(p.hidden);
  if (!kernel || p.tokens > kMaxMoeTokens) return "there is no kernel for this shape";
  if (p.router.experts) {
    if (const char* error = launch_router(p, stream)) return error;
  }
  const int bytes = GateUpMemory<Format>(p, p.hidden).layout.bytes;
  const LaunchShape shape{p.multiprocessors, kThreads, bytes};
  const char* error = launch_max_shared(kernel, shape, stream, p);
  return error ? error : launch_down<Format>(p, stream, bytes);
}

}  // namespace moe

using MoeBlock = moe::Block;

inline const char* moe_block(const MoeBlock& p, const Stream& stream) {
  return p.tokens ? moe::launch_block<moe::BlockFp8>(p, stream) : nullptr;
}

}  // namespace mlafuse

MLAFUSE_ENTRY(moe_block, MoeBlock)
#endif
