"""What a built linear layer takes as input. Only this file knows vLLM's GEMM classes."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT

from mlafuse.formats import Activation, Quant, Rule, ScaleLayout
from mlafuse.hosts.vllm import foreign
from mlafuse.hosts.vllm.rules.launch import SWAP_AB_KERNELS
from mlafuse.model.layer import Projection

# A GEMM's `input_quant_key` says what it takes ready made. These publish none, or not for every
# format, but multiply exactly what their `quant_fp8` makes. Pairs are vLLM 0.36's name and 0.35's.
_OPEN_KERNELS = {
    *("DeepGemmFp8BlockLinearKernel", "DeepGemmFp8BlockScaledMMKernel"),
    *("TritonFp8BlockLinearKernel", "TritonFp8BlockScaledMMKernel"),
    *("BlockWiseTorchFp8LinearKernel", "BlockWiseTorchFP8ScaledMMLinearKernel"),
    *("ChannelWiseTorchFp8LinearKernel", "ChannelWiseTorchFP8ScaledMMLinearKernel"),
    *("TritonFp8LinearKernel", "TritonFP8ScaledMMLinearKernel"),
    *("ROCmFp8LinearKernel", "ROCmFP8ScaledMMLinearKernel"),
}
AITER_FP4_KERNEL = "AiterMxfp4LinearKernel"
# The families whose other GEMMs are known to quantise for themselves, by how their names begin.
_OTHER_FAMILIES = (
    *("Aiter", "B12x", "DeepGemmMxfp8", "Emulation", "Fbgemm", "FlashInferMxFp4", "Humming"),
    *("FlashInferTrtllm", "Marlin", "PerTensorTorch", "Rdna3", "RowWiseTorch", "TorchMx"),
)
# These compute the product of their input and their stored weights, and nothing else. A method
# that has schemes or formats is followed by the one in use.
_PLAIN_PRODUCTS = {
    ("UnquantizedLinearMethod",),
    ("GLM52LowLatencyLinearMethod",),
    ("Fp8LinearMethod",),
    ("Fp8PerBlockOnlineLinearMethod",),
    ("Fp8PerTensorOnlineLinearMethod",),
    ("Fp8PtpcOnlineLinearMethod",),
    ("CompressedTensorsLinearMethod", "CompressedTensorsW8A8Fp8"),
    ("ModelOptLinearMethod", "FormatScheme"),
    ("ModelOptLinearMethod", "_Fp8PbWoPartialBlock"),
    ("QuarkLinearMethod", "QuarkW8A8Fp8"),
    ("QuarkLinearMethod", "QuarkW8A8Fp8PerBlock"),
}
_APPLYING = ("apply", "apply_weights", "apply_scaled_mm", "apply_block_scaled_mm")
# The attributes in which quantisation methods and schemes keep their kernel.
_KERNEL_ATTRIBUTES = ("fp8_linear", "kernel", "ocp_mx_linear", "linear_kernel")
_MICROSCALING = {"nvfp4": Quant.NVFP4, "mxfp4": Quant.MXFP4, "mxfp8": Quant.MXFP8}


def swap_ab_form(ue8m0: bool) -> Activation:
    """What Hopper's default block GEMM makes of its input."""
    return Activation(Quant.FP8_GROUP128, ScaleLayout.TMA, ue8m0, swap_ab=True)


def _method_of(linear: Any) -> Any:
    return getattr(linear, "scheme", None) or getattr(linear, "quant_method", None)


def kernel_of(linear: Any) -> Any:
    """The GEMM that the host chose, if the layer's method keeps one."""
    method = _method_of(linear)
    return next(filter(None, (getattr(method, name, None) for name in _KERNEL_ATTRIBUTES)), None)


def describe_projection(name: str, linear: Any) -> Projection:
    """A linear layer as the guards see it."""
    method, kernel = _method_of(linear), kernel_of(linear)
    if isinstance(method, UnquantizedLinearMethod):
        return Projection(name)
    gemm = type(kernel or method).__name__
    quant = _quant_of(method, kernel)
    rotated = hasattr(linear, "input_hadamard_fused")
    closed = rotated or getattr(linear, "requires_unquantized_input", False)
    form = None if closed else _form_of(quant, kernel, linear)
    listed = gemm in (*_OPEN_KERNELS, *SWAP_AB_KERNELS) or gemm.startswith(_OTHER_FAMILIES)
    takes_ours = quant not in (Quant.NONE, Quant.OTHER, Quant.FP8_TENSOR)
    return Projection(name, quant, gemm, form, known=listed or _publishes(kernel) or not takes_ours)


def steps_of(linear: Any) -> list[Any]:
    """The objects through which the layer's forward pass reaches its GEMM, the kernel aside."""
    method = getattr(linear, "quant_method", None)
    steps = method, getattr(linear, "scheme", None), getattr(method, "fmt", None)
    return [step for step in steps if step is not None]


def wrapped(linear: Any) -> str | None:
    """Whose foreign code runs between the layer's input and its output, as a reason."""
    inside = (foreign.hooked(step, *_APPLYING) for step in (*steps_of(linear), kernel_of(linear)))
    return foreign.hooked(linear) or next(filter(None, inside), None)


def size_of(linear: Any) -> tuple[int, int]:
    """The outputs and inputs that this rank has of a linear layer. A replicated one has all."""
    return (
        getattr(linear, "output_size_per_partition", linear.output_size),
        getattr(linear, "input_size_per_partition", linear.input_size),
    )


def raw_weights_refusal(name: str, linear: Any, rows: int, columns: int) -> str | None:
    """Why a kernel that multiplies by the stored `rows` x `columns` weights cannot stand in."""
    linear = getattr(linear, "base_layer", linear)  # LoRA has an obstacle of its own.
    steps = tuple(type(step).__name__ for step in steps_of(linear))
    if steps not in _PLAIN_PRODUCTS:
        return f"mlafuse does not read the weights of {' with '.join(steps)}"
    if linear.bias is not None:
        return "a projection has a bias"
    if (built := size_of(linear)) != (rows, columns):
        return f"{name} is built as {built[0]} x {built[1]}, not {rows} x {columns}"
    return wrapped(linear)


def drop_stale_shortcuts(model: Any) -> None:
    """vLLM picks the A projection's 16-bit GEMM as it builds it, before it quantises it online.

    That GEMM cannot read the FP8 weights which the layer then has, so the engine would not start.
    """
    for linear in model.modules():
        if getattr(linear, "_use_min_latency_gemm", False) and kernel_of(linear) is not None:
            linear._use_min_latency_gemm = False


def _publishes(kernel: Any) -> bool:
    """Whether the GEMM says that it takes quantised input. Our hooks answer on the instance."""
    ask = getattr(type(kernel), "input_quant_key", None)
    return ask is not None and ask(kernel) is not None


def _quant_of(method: Any, kernel: Any) -> Quant:
    # The kernels of weight-only FP8 carry a key that they never use.
    spec = getattr(method, "spec", None)
    if type(method).__name__ == "CompressedTensorsW8A16Fp8" or (spec and spec.activation is None):
        return Quant.NONE
    config: Any = getattr(kernel, "config", None)
    holders = (
        (config, "activation_quant_key"),
        (method, "activation_quant_key"),
        (spec, "activation"),
    )
    for holder, attribute in holders:
        if hasattr(holder, attribute):
            return _quant_of_key(getattr(holder, attribute))
    # Kernels without a key: their package says what they multiply.
    package = type(kernel).__module__.split(".")[-2:][0]
    if package == "mixed_precision":
        return Quant.NONE if config.act_type.itemsize > 1 else Quant.OTHER
    return (
        Quant.NONE if getattr(method, "use_a16", False) else _MICROSCALING.get(package, Quant.OTHER)
    )


def _quant_of_key(key: Any) -> Quant:
    if key is None:
        return Quant.NONE
    shape, is_fp8 = key.scale.group_shape, key.dtype == current_platform.fp8_dtype()
    if shape.is_per_group() and shape.col <= 32:
        if key.scale2 is not None:
            return Quant.NVFP4
        is_fp4 = key.dtype == torch.uint8
        return Quant.MXFP4 if is_fp4 else Quant.MXFP8 if is_fp8 else Quant.OTHER
    if not is_fp8:
        return Quant.OTHER
    if shape.is_per_tensor():
        return Quant.FP8_STATIC if key.scale.static else Quant.FP8_TENSOR
    if key.scale.static:
        return Quant.OTHER
    if shape.is_per_token():
        return Quant.FP8_TOKEN
    return {(1, 128): Quant.FP8_GROUP128, (1, 64): Quant.FP8_GROUP64}.get(tuple(shape), Quant.OTHER)


def _form_of(quant: Quant, kernel: Any, linear: Any) -> Activation | None:
    """The bytes that the kernel's own quantiser would make, where we can stand in for it."""
    name = type(kernel).__name__
    if name in SWAP_AB_KERNELS:
        return swap_ab_form(kernel.fallback.use_deep_gemm_e8m0)
    if name == AITER_FP4_KERNEL:
        return None if kernel.use_asm_gemm else Activation(Quant.MXFP4)
    if not (name in _OPEN_KERNELS or _publishes(kernel)) or quant in (Quant.NONE, Quant.OTHER):
        return None
    if quant.block_size:  # A key leaves the scales' layout open. On CUDA they are swizzled.
        return Activation(quant, ScaleLayout.SWIZZLED) if current_platform.is_cuda() else None
    if getattr(linear, "input_scale_ub", None) is not None:
        return None
    quantiser = kernel.quant_fp8
    if quantiser.num_token_padding is not None or quantiser.use_aiter:
        return None
    # With its custom op off, vLLM quantises in plain PyTorch, by slightly different arithmetic.
    inline = not quantiser.enabled()
    if quant in (Quant.FP8_STATIC, Quant.FP8_TOKEN):
        return Activation(quant, rule=Rule.RECIPROCAL if inline else None)
    if not quant.group_size:
        return None
    layout = ScaleLayout.COLUMN if quantiser.column_major_scales else ScaleLayout.ROW
    if inline:
        return Activation(quant, layout, quantiser.use_ue8m0, Rule.FLOORED)
    if quantiser.use_ue8m0 and DeepGemmQuantScaleFMT.from_oracle() == DeepGemmQuantScaleFMT.UE8M0:
        layout = ScaleLayout.PACKED
    elif quantiser.column_major_scales and quantiser.tma_aligned_scales:
        layout = ScaleLayout.TMA
    return Activation(quant, layout, quantiser.use_ue8m0)
