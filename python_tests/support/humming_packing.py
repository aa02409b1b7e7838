"""Packs 4-bit weights with Humming's own code, as vLLM calls it on Hopper.

Without a GPU, the two CUDA kernels that it needs are compiled for the CPU from Humming's headers.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

from build_cache import built_once

os.environ.setdefault("HUMMING_DISABLE_PARALLEL_BUILD", "1")  # or importing it starts compilers

_PRELUDE = """
#pragma once
#include <cassert>
#include <cmath>
#include <cstdint>
#define __global__
#define __shared__ static
#define __syncthreads()
#define CUDA_INLINE inline
#define PRAGMA_UNROLL
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
struct uint4 { uint32_t x, y, z, w; };
static uint4 threadIdx, blockIdx, blockDim, gridDim;
constexpr uint32_t static_next_power_of_2(uint32_t n) { return n <= 4 ? 4 : 8; }
"""
# A block of the repacking kernel has one barrier. So its threads run twice, and the second time
# they find shared memory complete.
_ENTRIES = """
extern "C" void repack(uint32_t* in, uint32_t* out, uint32_t experts, uint32_t n, uint32_t k,
                       uint32_t interleave, bool for_fp8) {
  const auto kernel = for_fp8 ? weight_repack_nk<4, 8, true, false, false, false, 0, true>
                              : weight_repack_nk<4, 16, true, false, false, false, 0, false>;
  blockDim = {32}, gridDim = {n / 64, k / 64, experts};
  for (uint32_t block = 0; block < n / 64 * (k / 64) * experts; ++block) {
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    for (int i = 0; i < 2 * 32; ++i) {
      threadIdx.x = i % 32;
      kernel(in, out, nullptr, n, k, n, k, interleave);
    }
  }
}

extern "C" void rescale(uint4* in, uint4* out, uint8_t* shifts, uint32_t groups) {
  blockIdx = {};
  for (threadIdx.x = 0; threadIdx.x < groups; ++threadIdx.x) {
    process_mxfp4_w4a8(in, out, shifts, groups);
  }
}
"""
# The options that give the template arguments above.
_COMPILED_FOR = {
    **{"weight_bits": 4, "is_weight_packed": True, "group_size_zp": 0, "use_native_dequant": False},
    **dict.fromkeys(("should_preprocess_for_int2fp", "should_preprocess_with_zp"), False),
}


@functools.cache
def _kernels():
    headers = Path(importlib.util.find_spec("humming").origin).parent / "include/humming/kernel"
    names = "process.cuh", "process_mxfp4.cuh"
    source = "".join((headers / name).read_text() for name in names) + _ENTRIES

    def build(folder):
        (folder / "humming/utils").mkdir(parents=True)
        (folder / "humming/utils/base.cuh").write_text(_PRELUDE)
        (folder / "humming/utils/all.cuh").write_text('#include "base.cuh"\n')
        command = "c++ -std=c++17 -O2 -w -fno-strict-aliasing -fPIC -shared -I. -xc++ - -o pack.so"
        subprocess.run(command.split(), input=source, text=True, cwd=folder, check=True)

    folder = built_once("humming", inputs=_PRELUDE + source, build=build)
    return ctypes.CDLL(str(folder / "pack.so"))


def _addresses(*tensors):
    assert all(tensor.is_contiguous() for tensor in tensors)
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]


def _repack(inputs, activation_bits, interleave_mode, **options):
    for_fp8, row_inputs = {8: (True, 64), 16: (False, 16)}[activation_bits]
    layout = dict.fromkeys(("use_fused_e8m0_scale", "use_packed_k_layout"), for_fp8)
    assert options.items() >= (_COMPILED_FOR | layout).items()
    experts, outputs, words = inputs.shape
    out = inputs.new_empty(experts, 8 * words // row_inputs, outputs * row_inputs // 8)
    sizes = experts, outputs, 8 * words
    _kernels().repack(*_addresses(inputs, out), *sizes, interleave_mode, for_fp8)
    return out


def _rescale(inputs, shifts, inplace):
    out = torch.empty_like(inputs)
    _kernels().rescale(*_addresses(inputs, out, shifts), shifts.numel())
    return out


@contextlib.contextmanager
def on_the_cpu():
    """Within this, Humming packs CPU tensors as it would on an H100."""
    from humming import ops, transform
    from humming.config import config

    hopper = SimpleNamespace(sm_version=90, sm_major=9, is_ppu=False)
    with (
        patch.multiple(ops, repack_weight=_repack, process_mxfp4_w4a8_weight=_rescale),
        patch.multiple(transform, DeviceInfo=lambda _: hopper, current_device=hopper),
        patch.object(config, "current_device", hopper),
    ):
        yield


def packed(codes, scales):
    """Humming's config and tensors for MXFP4 in bytes: [experts, outputs, inputs / 2] of
    codes, and [experts, outputs, inputs / 32] of e8m0. A dense layer has no experts."""
    from humming import transform
    from humming.schema import BaseWeightSchema
    from vllm.model_executor.layers.quantization.utils import humming, quant_utils

    schema = BaseWeightSchema.from_config({"quant_method": "mxfp4"})
    tensors = {"weight": codes.view(torch.int32), "weight_scale": scales.view(torch.float8_e8m0fnu)}
    with contextlib.nullcontext() if codes.is_cuda else on_the_cpu():
        return transform.prepare_and_transform_humming_tensors(
            tensors,
            shape_n=codes.shape[-2],
            shape_k=2 * codes.shape[-1],
            weight_schema=schema.to_humming_schema(torch.bfloat16),
            input_schema=humming.humming_moe_input_schema(quant_utils.kFp8Dynamic128Sym),
            num_experts=len(codes) if codes.dim() == 3 else None,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
            device=codes.device,
        )
