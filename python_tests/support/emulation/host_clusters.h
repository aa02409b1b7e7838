// CPU versions of csrc/sm90/clusters.cuh.
#pragma once

namespace emulation {

inline uint32_t arrived_in[kMaxThreads];  // the generation of the cluster's barrier

}  // namespace emulation

namespace mlafuse {

inline void cluster_arrive() {
  using namespace emulation;
  arrived_in[thread] = cluster.generation, ++progress;
  if (++cluster.arrived == cluster.participants) cluster.arrived = 0, ++cluster.generation;
}

inline void cluster_wait() {
  using namespace emulation;
  while (cluster.generation == arrived_in[thread]) yield();
  ++progress;
}

// So few that a small batch already makes a cluster take several turns.
template <auto kKernel>
const char* allow_large_clusters(LaunchShape, const Stream&, int& resident) {
  resident = 2;
  return nullptr;
}

}  // namespace mlafuse
