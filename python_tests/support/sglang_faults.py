"""Faults to plant in SGLang or in our hooks, and what the start-up log then says."""

import re

METHODS = "sglang.srt.models.deepseek_common.attention_forward_methods"
WRAPPED_LAYER = 1


def misplace_scales(width):
    """Hand GEMMs the scales of norms of this width in another order than they read them in."""
    from mlafuse.hosts.sglang.blocks import linears

    as_pair = linears.as_pair

    def misplaced(form, values, scales):
        if values.shape[1] * (2 if form.quant.is_fp4 else 1) == width:
            scales.copy_(scales.T.reshape(scales.shape).clone())
        return as_pair(form, values, scales)

    linears.as_pair = misplaced


def negate(linear):
    """Wrap the layer's quant method, as a plugin that transforms its output would."""
    apply = linear.quant_method.apply
    linear.quant_method.apply = lambda *arguments: -apply(*arguments)


def wrap_a_linear():
    """Have `negate` wrap the q_b_proj of one layer. Call it before the model is built."""
    from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

    init = DeepseekV2AttentionMLA.__init__

    def wrapping(layer, *arguments, **options):
        init(layer, *arguments, **options)
        if layer.layer_id == WRAPPED_LAYER:
            negate(layer.q_b_proj)

    DeepseekV2AttentionMLA.__init__ = wrapping


def load_key_scales(scale):
    """Give every attention layer this `k_scale`, as a checkpoint would."""
    from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod

    create = BaseKVCacheMethod.create_weights

    def loading(method, layer):
        create(method, layer)
        layer.k_scale.data.fill_(scale)

    BaseKVCacheMethod.create_weights = loading


def after_the_proof(plant):
    """Plant a fault where no start-up check can see it, but before graphs are captured."""
    from mlafuse.prove import startup

    fuse = startup.fuse

    def then_plant(*arguments, **options):
        plan = fuse(*arguments, **options)
        plant()
        return plan

    startup.fuse = then_plant


def in_turn(*steps):
    for step in steps:
        step()


def stood_down(log):
    """The warnings' reasons, by the fusions that each names."""
    return dict(re.findall(r"mlafuse stands ([\w, ]+) down: (.*)", log))
