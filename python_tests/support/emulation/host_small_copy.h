// The CPU version of csrc/sm90/small_copy.cuh.
#pragma once

namespace mlafuse {

inline void cp_async_small(uint2* to, const void* from) {
  memset(to, 0xff, sizeof *to);
  emulation::started[emulation::thread].push_back({to, from, sizeof *to});
}

}  // namespace mlafuse
