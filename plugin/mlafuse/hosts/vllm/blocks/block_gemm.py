"""Hopper's default block-FP8 GEMM, for input that is quantised already.

vLLM's op quantises inside, so this one calls the same two GEMMs beneath it, for the same batch
sizes. An `input_quant_key` on the host's kernel would retire it.
"""

import torch
from torch import Tensor
from vllm.utils.deep_gemm import fp8_gemm_nt
from vllm.utils.flashinfer import flashinfer_fp8_blockscale_gemm
from vllm.utils.torch_utils import direct_register_custom_op

from mlafuse.formats.activation import SWAP_AB_TOKENS
from mlafuse.runtime.checks import mismatch
from mlafuse.runtime.registry import LIBRARY


def _empty_product(values: Tensor, scales: Tensor, weight: Tensor, *_: object) -> Tensor:
    return values.new_empty(values.shape[0], weight.shape[0], dtype=torch.bfloat16)


def block_gemm(
    values: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, ue8m0: bool
) -> Tensor:
    """`values` and `scales` are in linears.swap_ab_form(ue8m0)."""
    tokens = values.shape[0]
    if 0 < tokens < SWAP_AB_TOKENS:
        # FlashInfer takes bare pointers and assumes these strides.
        pitch = (tokens + 3) // 4 * 4
        if scales.stride(1) != pitch and scales.shape[1] > 1:
            raise mismatch("scales", f"strides (1, {pitch})", scales.stride())
        return flashinfer_fp8_blockscale_gemm(values, weight, scales, weight_scales)
    product = _empty_product(values, scales, weight)
    if tokens:
        fp8_gemm_nt(
            (values, scales), (weight, weight_scales), product, is_deep_gemm_e8m0_used=ue8m0
        )
    return product


direct_register_custom_op(
    "vllm_block_gemm",
    block_gemm,
    fake_impl=_empty_product,
    target_lib=LIBRARY,
    tags=(torch.Tag.needs_exact_strides,),
)
