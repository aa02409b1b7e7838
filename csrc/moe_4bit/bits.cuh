// Two instructions that the compiler would otherwise spend two each on. Widening weights takes
// about all the integer instructions that an SM has time for, so each counts.
#pragma once

#include "../common/platform.cuh"

namespace mlafuse::moe::four_bit {

// (word & kMask) | kBits
template <uint32_t kMask, uint32_t kBits>
MLAFUSE_DEVICE uint32_t and_or(uint32_t word) {
#ifdef __CUDACC__
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "n"(kMask), "n"(kBits));
  return word;
#else
  return (word & kMask) | kBits;
#endif
}

// The four bytes of a table of eight that the low nibbles of `indices` name. Each must be under 8.
template <uint64_t kTable>
MLAFUSE_DEVICE uint32_t look_up_bytes(uint32_t indices) {
  constexpr uint32_t kLow = uint32_t(kTable), kHigh = kTable >> 32;
#ifdef __CUDACC__
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(indices) : "n"(kLow), "n"(kHigh));
  return indices;
#else
  return __byte_perm(kLow, kHigh, indices);
#endif
}

}  // namespace mlafuse::moe::four_bit
