// TMA's copy of a strided box in one instruction. The tests have a CPU version.
#pragma once

#include "primitives.cuh"

#ifdef __CUDACC__
#include <cuda.h>
#endif

namespace mlafuse {

// Contiguous pieces, of up to 2 KiB, in three dimensions. A box takes several along the first two,
// and leaves them densely in shared memory, in the order of those dimensions.
struct PieceTensor {
  void* data;
  uint32_t piece_bytes;
  uint64_t sizes[3], byte_strides[3];
  uint32_t box[2];
  bool swizzled = false;  // for pieces of 32, 64 or 128 bytes
};

// Where in shared memory a swizzled copy has left the 16 bytes that would else be `at`. The pattern
// goes by the address, and puts the same part of eight pieces in a row into different banks.
MLAFUSE_DEVICE const uint8_t* swizzled(const uint8_t* at, int piece_bytes) {
  const uint32_t address = shared_address(at);
  return at + int32_t((address ^ (address >> 3 & (piece_bytes - 16))) - address);
}

#ifdef __CUDACC__
// A kernel takes this as a __grid_constant__ parameter.
class TensorMap {
 public:
  // Returns null, or an error message.
  const char* encode(const PieceTensor& of) {
    static const auto encode_tiled = find_encoder();
    if (!encode_tiled) return "the driver has no tensor maps";
    const uint32_t words = of.piece_bytes / sizeof(uint64_t);
    const cuuint64_t sizes[] = {words, of.sizes[0], of.sizes[1], of.sizes[2]};
    const cuuint32_t box[] = {words, of.box[0], of.box[1], 1}, steps[] = {1, 1, 1, 1};
    const CUtensorMapSwizzle swizzle = !of.swizzled           ? CU_TENSOR_MAP_SWIZZLE_NONE
                                       : of.piece_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                       : of.piece_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                              : CU_TENSOR_MAP_SWIZZLE_128B;
    const CUresult error =
        encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT64, 4, of.data, sizes, of.byte_strides, box,
                     steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                     CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return error ? "the driver refuses a tensor map of these strides" : nullptr;
  }

  MLAFUSE_DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

  // As Mbarrier::tma_stream, for the box from [i, j, k] on. `to` is aligned to 128 bytes.
  MLAFUSE_DEVICE void stream(void* to, Mbarrier& barrier, int i, int j, int k) const {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared_address(to)), "l"(&map),
        "r"(shared_address(&barrier)), "r"(0), "r"(i), "r"(j), "r"(k), "l"(policy) : "memory");
  }

 private:
  CUtensorMap map;

  // The library does not link the driver, so that it also loads on a machine without one.
  static decltype(&cuTensorMapEncodeTiled) find_encoder() {
    void* found = nullptr;
#if MLAFUSE_FROM_CUDA_12_8
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }
};
#endif

}  // namespace mlafuse

#ifndef __CUDACC__
#include "host_tensor_map.h"
#endif
