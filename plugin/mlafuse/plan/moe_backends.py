"""Each host's FP8 MoE back ends, and the GPUs, experts and checkpoint formats that they serve."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mlafuse.formats import Quant

# How the weights are scaled, and the input that they take.
Scheme = tuple[str, Quant]
BLOCK: Scheme = ("block", Quant.FP8_GROUP128)
CHANNEL: Scheme = ("channel", Quant.FP8_TOKEN)
STATIC: Scheme = ("tensor", Quant.FP8_STATIC)
DYNAMIC: Scheme = ("tensor", Quant.FP8_TENSOR)
TENSOR_TOKEN: Scheme = ("tensor", Quant.FP8_TOKEN)

_HOPPER = ("sm90",)
_SM10X = ("sm100", "sm103")
_SM12X = ("sm120", "sm121")
_FP8_CUDA = ("sm89", *_HOPPER, *_SM10X, "sm110", *_SM12X)
_CUDA = ("sm80", "sm86", *_FP8_CUDA)
_AITER = ("gfx942", "gfx950")
_ROCM = ("gfx90a", *_AITER, "gfx1100", "gfx1201")


@dataclass(frozen=True)
class MoeBackend:
    """What one back end exists for. None means that it is not particular."""

    architectures: tuple[str, ...]
    schemes: tuple[Scheme, ...] | None = None
    methods: tuple[str, ...] | None = None
    # Schemes that it has on only some of its architectures, or for only some of its methods.
    scheme_architectures: Mapping[Scheme, tuple[str, ...]] = field(default_factory=dict)
    scheme_methods: Mapping[Scheme, tuple[str, ...]] = field(default_factory=dict)
    automatic: bool = True  # whether the host ever picks it unasked


# In the order in which automatic selection tries them.
VLLM = {
    "aiter": MoeBackend(_AITER, (BLOCK, CHANNEL, STATIC, DYNAMIC)),
    "flashinfer_trtllm": MoeBackend(_SM10X, (BLOCK, STATIC)),
    "flashinfer_cutlass": MoeBackend(
        (*_HOPPER, *_SM10X, *_SM12X), (BLOCK, STATIC), scheme_architectures={BLOCK: _HOPPER}
    ),
    "deep_gemm": MoeBackend((*_HOPPER, *_SM10X, *_SM12X), (BLOCK,)),
    "cutlass": MoeBackend(
        (*_HOPPER, *_SM10X),
        (CHANNEL, STATIC, DYNAMIC),
        ("compressed-tensors",),
        scheme_methods={CHANNEL: ("compressed-tensors", "online")},
    ),
    "triton": MoeBackend((*_FP8_CUDA, *_ROCM), (BLOCK, CHANNEL, STATIC, DYNAMIC, TENSOR_TOKEN)),
    # These two read FP8 weights and leave the input in 16 bits.
    "marlin": MoeBackend(_CUDA),
    "humming": MoeBackend(_CUDA),
    "hpc": MoeBackend(_HOPPER, (BLOCK, STATIC), automatic=False),
}

# SGLang loads block weights from Quark and ModelOpt as it does its native format.
_NATIVE = ("fp8", "online")
_BLOCKS = {BLOCK: (*_NATIVE, "quark", "modelopt")}
_SM90_UP = (*_HOPPER, *_SM10X, "sm110", *_SM12X)
SGLANG = {
    "flashinfer_trtllm": MoeBackend(
        _SM10X,
        (BLOCK, STATIC),
        (*_NATIVE, "modelopt"),
        scheme_methods={BLOCK: (*_BLOCKS[BLOCK], "compressed-tensors")},
    ),
    "aiter": MoeBackend(
        _AITER, None, _NATIVE, scheme_methods={**_BLOCKS, CHANNEL: ("compressed-tensors", "quark")}
    ),
    "triton": MoeBackend((*_FP8_CUDA, *_ROCM)),
    "deep_gemm": MoeBackend(_SM90_UP, None, _NATIVE, scheme_methods=_BLOCKS, automatic=False),
    "cutlass": MoeBackend(
        (*_HOPPER, *_SM10X, *_SM12X), (BLOCK,), scheme_methods=_BLOCKS, automatic=False
    ),
    "flashinfer_cutlass": MoeBackend(_SM90_UP, (STATIC,), ("modelopt",), automatic=False),
    "flashinfer_trtllm_routed": MoeBackend(
        _SM10X, (BLOCK,), scheme_methods=_BLOCKS, automatic=False
    ),
    "hpc_ops": MoeBackend(
        _HOPPER, (BLOCK, STATIC), _NATIVE, scheme_methods=_BLOCKS, automatic=False
    ),
}

BACKENDS = {"vllm": VLLM, "sglang": SGLANG}
