"""Describe a layer's dense MLP or MoE block as a host's adapter would."""

from dataclasses import replace

from mlafuse.formats import Quant, int4
from mlafuse.formats.moe import BLOCK, Routing, Scoring
from mlafuse.fusions import OF_EXPERTS, Fusion
from mlafuse.hosts.prediction import Prediction
from mlafuse.model import families
from mlafuse.model.checkpoint import LayerModules, Module, Scheme, Weights
from mlafuse.model.checkpoint.modules import mlp_modules
from mlafuse.model.fields import Field
from mlafuse.model.layer import Layer, Mlp, Projection
from mlafuse.model.obstacles import Obstacle, only
from mlafuse.plan import MoeChoice

# Both hosts build these with DeepSeek's MLP and MoE classes.
_HOOKED = (families.DEEPSEEK, families.DEEPSEEK_SPARSE, families.GLM_SPARSE)


def with_mlp(layer: Layer, host: Prediction, modules: LayerModules, moe: MoeChoice | None) -> Layer:
    """`layer`, with what follows its post-attention norm."""
    config, ranks = host.model.config, host.options.tensor_parallel_size
    size = config["moe_intermediate_size" if modules.experts else "intermediate_size"]
    if not (size and (host.model.family in _HOOKED or layer.windowed)):
        return layer
    width = size.number() // ranks
    linears = mlp_modules(host.model, layer.index, width=width, shared=bool(modules.experts))
    if not modules.experts:
        return replace(layer, mlp=Mlp(width, tuple(_linear(host, module) for module in linears)))

    shared = config["n_shared_experts"].number(1 if layer.windowed else 0, least=0)
    experts = config.first("n_routed_experts", "num_experts", "num_local_experts").number()
    routed = _routed(host, layer, host.scheme(modules.experts, layer.draft), moe, width)
    # SGLang never adds the shared expert to INT4 ones of its own accord.
    is_apart = routed.gemm == int4.TILED_EXPERTS or not host.fuses_shared_expert()
    separate = linears if shared and is_apart else ()
    projections = routed, *(_linear(host, module) for module in separate)
    layer = replace(layer, mlp=Mlp(width, projections, experts=experts, routing=_routing(config)))
    if layer.windowed:
        layer = _as_v4(layer, config)
    if routed.quant == Quant.OTHER or shared in host.SHARED_EXPERTS:
        return layer
    odd = Obstacle(f"the layer has {shared} shared experts, not one", OF_EXPERTS)
    return replace(layer, obstacles=(*layer.obstacles, odd))


def _as_v4(layer: Layer, config: Field) -> Layer:
    """DeepSeek-V4 has other scores and a SwiGLU limit. Its first layers route by token id."""
    assert layer.mlp
    if kinds := [kind.word() for kind in config["mlp_layer_types"].items()]:
        hashed = kinds.count("hash_moe")
    else:
        hashed = config["num_hash_layers"].number(3, least=0)
    by_token_id, routing = layer.index < hashed and not layer.draft, None
    has_bias = config["topk_method"].word("") == "noaux_tc"
    scoring = config["scoring_func"].word(Scoring.SQRT_SOFTPLUS)
    if scoring == Scoring.SQRT_SOFTPLUS and (has_bias or by_token_id):
        routing = Routing(
            top_k=config["num_experts_per_tok"].number(6),
            renormalise=config["norm_topk_prob"].flag(default=True),
            scoring=Scoring.SQRT_SOFTPLUS,
        )
    limit = config["swiglu_limit"].value if config["swiglu_limit"] else 10.0
    if not isinstance(limit, int | float):
        raise config["swiglu_limit"].expected("a number")
    mlp = replace(layer.mlp, routing=routing, swiglu_limit=float(limit), by_token_id=by_token_id)
    obstacles = layer.obstacles
    if config["vision_n_layers"].number(0, least=0):
        obstacles += (
            only(Fusion.MXFP4_MOE_BLOCK, "image tokens are routed by a bias of their own"),
        )
    return replace(layer, mlp=mlp, obstacles=obstacles)


def _routed(
    host: Prediction, layer: Layer, scheme: Scheme, moe: MoeChoice | None, width: int
) -> Projection:
    if layer.windowed:
        known = host.mxfp4_experts(width) if scheme.weights == Weights.MXFP4 else None
        return known or Projection("experts", Quant.OTHER)
    native = host.method and host.method.name == "fp8" and moe and moe.selected
    if native and _is_block_fp8(scheme):
        return host.block_fp8_experts(native)
    if scheme.weights == Weights.INT4 and host.tiles_int4_experts(width):
        return Projection("experts", Quant.NONE, int4.TILED_EXPERTS)
    return Projection("experts", Quant.OTHER)


def _is_block_fp8(scheme: Scheme) -> bool:
    return scheme.inputs == Quant.FP8_GROUP128 and scheme.block == (BLOCK, BLOCK)


def _linear(host: Prediction, module: Module) -> Projection:
    scheme = host.method.scheme(module) if host.method else host.scheme(module, draft=False)
    whole_blocks = not any(size % BLOCK for size in module.shape)
    is_weight_only = scheme.inputs == Quant.NONE and scheme.weights != Weights.PLAIN
    if is_weight_only or (_is_block_fp8(scheme) and whole_blocks):
        return host.projection(module, scheme)
    return Projection(module.name, scheme.inputs)


def _routing(config: Field) -> Routing | None:
    """The scale and the logits' dtype change no verdict, and are left out."""
    words = config["scoring_func"].word("softmax"), config["topk_method"].word("")
    if words != ("sigmoid", "noaux_tc") or not config["num_experts_per_tok"]:
        return None
    return Routing(
        top_k=config["num_experts_per_tok"].number(),
        groups=config["n_group"].number(1),
        top_groups=config["topk_group"].number(1),
        renormalise=config["norm_topk_prob"].flag(default=True),
    )
