// Widening weights takes about all the time that an SM's logic units have. These spare them, mostly
// by using the units that multiply instead.
#pragma once

#include "../common/platform.cuh"

namespace mlafuse::moe::four_bit {

// The four bytes of a table of eight that the low nibbles of `indices` name. Each must be under 8.
template <uint64_t kTable>
MLAFUSE_DEVICE uint32_t look_up_bytes(uint32_t indices) {
  constexpr uint32_t kLow = uint32_t(kTable), kHigh = kTable >> 32;
#ifdef __CUDACC__
  // threadIdx.y is zero. It keeps kLow in a register, which would else be set anew for each use.
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(indices) : "r"(kLow + threadIdx.y), "n"(kHigh));
  return indices;
#else
  return __byte_perm(kLow, kHigh, indices);
#endif
}

// A byte of the word, plus `addend`.
MLAFUSE_DEVICE uint32_t byte_plus(uint32_t word, int index, uint32_t addend) {
#ifdef __CUDACC__
  return __dp4a(word, 1u << 8 * index, addend);
#else
  return (word >> 8 * index & 0xff) + addend;
#endif
}

MLAFUSE_DEVICE uint32_t high_half(uint32_t word) {
#ifdef __CUDACC__
  return __dp2a_lo(word, 0x0100u, 0u);
#else
  return word >> 16;
#endif
}

}  // namespace mlafuse::moe::four_bit
