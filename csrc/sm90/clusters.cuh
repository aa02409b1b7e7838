// Clusters of more than the 8 blocks that every GPU with clusters must offer, and a barrier in two
// halves. The tests have CPU versions.
#pragma once

#include "primitives.cuh"

namespace mlafuse {

constexpr int kMaxClusterBlocks = 16;

#ifdef __CUDACC__
// The halves of sync_cluster. Every thread calls both, in this order.
MLAFUSE_DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

MLAFUSE_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Allows kKernel clusters of this shape, and counts those that the device can hold at once. That
// depends on how many SMs each of its GPCs has, and may be none. Returns null, or an error message.
template <auto kKernel>
const char* allow_large_clusters(LaunchShape shape, const Stream& stream, int& resident) {
  struct Answer { int device = -1, cluster, resident; };
  thread_local Answer last;
  if (last.device != stream.device || last.cluster != shape.cluster) {
    if (const char* error = select_device(stream)) return error;
    const struct { cudaFuncAttribute name; int value; } attributes[] = {
        {cudaFuncAttributeNonPortableClusterSizeAllowed, 1},
        {cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes},
        {cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared}};
    for (const auto& attribute : attributes) {
      const cudaError_t error = cudaFuncSetAttribute(kKernel, attribute.name, attribute.value);
      if (error) return message_of(error);
    }
    cudaLaunchAttribute option{};
    option.id = cudaLaunchAttributeClusterDimension;
    option.val.clusterDim = {uint32_t(shape.cluster), 1, 1};
    const cudaLaunchConfig_t config{dim3(shape.cluster), dim3(shape.threads),
                                    size_t(shape.shared_bytes), cudaStream_t(stream.handle),
                                    &option, 1};
    int count = 0;
    const cudaError_t error = cudaOccupancyMaxActiveClusters(&count, kKernel, &config);
    if (error) return message_of(error);
    last = {stream.device, shape.cluster, count};
  }
  resident = last.resident;
  return resident ? nullptr : "the GPU has no room for a cluster of this size";
}
#endif

}  // namespace mlafuse

#ifndef __CUDACC__
#include "host_clusters.h"
#endif
