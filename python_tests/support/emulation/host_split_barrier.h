// CPU versions of csrc/sm90/split_barrier.cuh.
#pragma once

namespace emulation {

inline uint32_t arrived_in[kMaxThreads];  // the generation of the cluster's barrier

}  // namespace emulation

namespace mlafuse {

inline void arrive_in_cluster() {
  using namespace emulation;
  arrived_in[thread] = cluster.generation;
  ++progress;
  if (++cluster.arrived == cluster.participants) cluster.arrived = 0, ++cluster.generation;
}

inline void wait_for_cluster() {
  using namespace emulation;
  while (cluster.generation == arrived_in[thread]) yield();
  ++progress;
}

}  // namespace mlafuse
