"""A built layer's routed experts: the form in which vLLM keeps their weights, and their input."""

from typing import Any

from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.utils import deep_gemm

from mlafuse.formats import Quant, int4, mxfp4
from mlafuse.formats.moe import BLOCK
from mlafuse.hosts.vllm.rules.experts import packs_unpadded, tiles_unpadded
from mlafuse.hosts.vllm.rules.launch import block_fp8_experts
from mlafuse.model.layer import Projection

# Humming lays weights out by these settings of a matrix. With these values, it does as Marlin.
_HUMMING_INT4 = {
    "a_dtype": "bfloat16",
    "b_dtype": "uint4",
    "bs_dtype": "bfloat16",
    "weight_scale_group_size": int4.GROUP,
    "use_packed_k_layout": False,
    "use_fused_e8m0_scale": False,
    "has_channel_weight_scale": False,
    "has_tensor_weight_scale": False,
}
_HUMMING_MXFP4 = {
    "a_dtype": "float8e4m3",
    "b_dtype": "float4e2m1",
    "bs_dtype": "float8e8m0",
    "weight_scale_group_size": mxfp4.GROUP,
    "use_packed_k_layout": True,
    "use_fused_e8m0_scale": True,
}
_HUMMING_WITHOUT = (
    *("pad_shape_n", "pad_shape_k", "has_zero_point", "has_bias", "use_int_weight_scale"),
    *("use_raw_weight", "use_flat_weight", "use_native_dequant", "should_apply_bs_on_c"),
    "is_block_weight_scale",
)


def describe(experts: Any) -> Projection:
    """vLLM's RoutedExperts. Experts that no op of ours reads are `Quant.OTHER`."""
    method = experts.quant_method
    name = type(method).__name__
    if name == "Fp8MoEMethod" and method.moe_block_shape == [BLOCK, BLOCK]:
        return block_fp8_experts(method.experts_cls.__name__, deep_gemm.is_deep_gemm_e8m0_used())
    if is_tiled_int4(experts):
        return Projection("experts", Quant.NONE, int4.TILED_EXPERTS)
    return Projection("experts", Quant.OTHER, name)


def describe_v4(experts: Any) -> Projection:
    """The same in DeepSeek-V4. As ever, `quant` is what the host makes of the input."""
    if _is_packed_mxfp4(experts):
        return Projection("experts", Quant.FP8_GROUP128, mxfp4.PACKED_EXPERTS)
    return Projection("experts", Quant.OTHER, type(experts.quant_method).__name__)


def layout_fault(experts: Any, *, count: int, hidden: int, width: int) -> str | None:
    """Why the loaded weights of experts that `describe` knows do not lie as our op reads them."""
    config, repacking = experts.moe_config, None
    if is_tiled_int4(experts):
        repacking = _HUMMING_INT4
    elif _is_packed_mxfp4(experts):
        repacking = _HUMMING_MXFP4
    if repacking:
        built = config.num_local_experts, config.hidden_dim, config.intermediate_size_per_partition
    else:
        built = tuple(experts.w2_weight.shape)
    if experts.expert_map is not None or built != (count, hidden, width):
        return "the experts are padded, mapped or substituted"
    return _humming_fault(experts, repacking) if repacking else None


def is_tiled_int4(experts: Any) -> bool:
    """Whether they are in INT4, and for a back end that lays them out in Marlin's tiles."""
    method = experts.quant_method
    # Another release may lack a field, which must not cost the model its other fusions.
    weights, backend = (getattr(method, name, None) for name in ("weight_quant", "wna16_backend"))
    if type(method).__name__ != "CompressedTensorsWNA16MoEMethod" or not (weights and backend):
        return False
    return (
        (weights.type, weights.num_bits, weights.group_size) == ("int", 4, int4.GROUP)
        and weights.symmetric
        and weights.actorder not in ("group", "dynamic")
        and tiles_unpadded(backend.name.lower(), method.moe.intermediate_size_per_partition)
    )


def _is_packed_mxfp4(experts: Any) -> bool:
    method = experts.quant_method
    # Hopper gets the second, which differs only where the back end is Marlin.
    if type(method).__name__ not in ("Mxfp4MoEMethod", "MarlinMxfp4MoEMethod"):
        return False
    backend, width = method.mxfp4_backend.name.lower(), method.moe.intermediate_size_per_partition
    inputs = getattr(method, "activation_key", None)
    return packs_unpadded(backend, width) and inputs == quant_utils.kFp8Dynamic128Sym


def _humming_fault(experts: Any, wanted: dict[str, Any]) -> str | None:
    """Humming settles these as it loads, and VLLM_HUMMING_INPUT_QUANT_CONFIG has a say."""
    for matrix, config in getattr(experts, "humming_configs", {}).items():
        for name, value in (wanted | dict.fromkeys(_HUMMING_WITHOUT, 0)).items():
            found = getattr(config, name, "unknown")
            if (str(found) if isinstance(value, str) else found) != value:
                return f"mlafuse does not read {matrix} as Humming lays it out with {name} {found}"
    for schema in getattr(experts, "weight_schemas", {}).values():
        if getattr(schema, "hadamard_block_size", 0) > 1:
            return "Humming rotates the experts' input"
    return None
