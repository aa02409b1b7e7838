"""Norm + quant in uncompiled models: the norm hands its readers a quantised activation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm._aiter_ops import rocm_aiter_ops
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.layernorm import RMSNorm

from mlafuse import ops
from mlafuse.formats import Activation, Quant
from mlafuse.hosts.vllm.blocks.block_gemm import block_gemm
from mlafuse.hosts.vllm.blocks.linears import AITER_FP4_KERNEL, kernel_of
from mlafuse.hosts.vllm.rules.launch import SWAP_AB_KERNELS
from mlafuse.prove.edits import Edits

# The attributes in which a linear layer keeps the scale that its quantiser is given.
_GIVEN_SCALES = {Quant.FP8_STATIC: "input_scale", Quant.NVFP4: "input_global_scale_inv"}


@dataclass
class Normed(QuantizedActivation):
    """What a hooked norm or activation returns."""

    copy: Tensor | None = None  # 16 bits, for readers that cannot take `data`

    @property
    def shape(self) -> torch.Size:
        """The host's MLA wrapper reads the token count off its input."""
        return self.orig_shape

    @property
    def dtype(self) -> torch.dtype:
        """Its sparse layers allocate their output like their input."""
        return self.orig_dtype

    @property
    def device(self) -> torch.device:
        """As `dtype`."""
        data: Any = self.data
        return data.device

    def release(self) -> None:
        """Free the tensors after their last reader: the decoder layer holds on to this object."""
        self.data = self.scale = self.copy = None


# A norm as a function of its input, weight and epsilon, and a residual that receives the sum.
Emitter = Callable[[Tensor, Tensor, float, Tensor | None], Any]


def is_plain(norm: Any) -> bool:
    """Whether a module is the RMSNorm that our kernels compute."""
    return bool(type(norm) is RMSNorm and norm.has_weight and norm.variance_size_override is None)


def plain(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor:
    """The Emitter of 16 bits."""
    return ops.norm_quant(x, weight, eps, "none", residual)[0]


def emitter(
    form: Activation, takers: Sequence[Any], others: Sequence[Any], edits: Edits
) -> Emitter:
    """A norm that makes `form` for the linear layers `takers`, and 16 bits for `others`."""
    name, lead, given = str(form), takers[0], _GIVEN_SCALES.get(form.quant)
    key, flat = _key_of(lead), form.quant == Quant.MXFP8  # or FlashInfer would swizzle again

    def emit(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Normed:
        scale = getattr(lead, given) if given else None
        values, scales, *copy = ops.norm_quant(
            x, weight, eps, name, residual, scale=scale, keep_normed=bool(others)
        )
        return Normed(values, scales.view(-1) if flat else scales, x.dtype, x.shape, key, *copy)

    for linear in takers:
        _open(kernel_of(linear), key, form, edits)
    for linear in others:
        edits.before_forward(linear, _take_the_copy)
    return emit


def invite(linear: Any, form: Activation, edits: Edits) -> Any:
    """Have a linear layer take a Normed in `form`. Returns the key that this must carry."""
    key = _key_of(linear)
    _open(kernel_of(linear), key, form, edits)
    return key


def _key_of(linear: Any) -> Any:
    kernel = kernel_of(linear)
    return kernel.input_quant_key() or kernel.config.activation_quant_key


def fuse_norm(norm: Any, emit: Emitter, edits: Edits) -> None:
    """Have a norm module do its work through `emit`."""

    def forward(x: Tensor, residual: Tensor | None = None) -> Any:
        normed = emit(x, norm.weight, norm.variance_epsilon, residual)
        return normed if residual is None else (normed, residual)

    edits.set(norm, forward=forward)


def _take_the_copy(_: Any, arguments: tuple[Any, ...]) -> Any:
    # A fused all-reduce does the norm by itself, and hands over 16 bits.
    return arguments[0].copy if isinstance(arguments[0], Normed) else None


def _open(kernel: Any, key: Any, form: Activation, edits: Edits) -> None:
    """Have a kernel take our activation, even if it publishes no key."""
    if "input_quant_key" in vars(kernel):
        return
    edits.set(kernel, input_quant_key=lambda: key)
    if type(kernel).__name__ in SWAP_AB_KERNELS:
        original = kernel.apply_block_scaled_mm

        def multiply(A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
            ready = A.dtype == key.dtype
            return block_gemm(A, As, B, Bs, form.ue8m0) if ready else original(A, B, As, Bs)

        edits.set(kernel, apply_block_scaled_mm=multiply)
    elif type(kernel).__name__ == AITER_FP4_KERNEL:
        edits.set(kernel, apply_weights=partial(_aiter_fp4_gemm, kernel))


def _aiter_fp4_gemm(kernel: Any, layer: Any, x: Any, bias: Tensor | None = None) -> Any:
    if not isinstance(x, Normed):
        return type(kernel).apply_weights(kernel, layer, x, bias)
    product = rocm_aiter_ops.mxfp4_gemm_dynamic_quant(
        x.data, layer.weight, layer.weight_scale, out_dtype=kernel.out_dtype, x_scales=x.scale
    )
    return product if bias is None else product + bias
