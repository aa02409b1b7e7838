"""Lets vLLM load 4-bit experts for Humming and Marlin on the CPU. Only kernels are stood in for."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch

import four_bit
import humming_packing
import moe_blocks
import posing
import vllm_on_cpu


def _experts(self, output, hidden_states, topk_weights, topk_ids, **_):
    quantises = self.quant_config.quant_dtype is not None
    total = four_bit.routed_experts(
        hidden_states,
        self.checkpoint,
        topk_weights,
        topk_ids,
        limit=self.quant_config.gemm1_clamp_limit,
        rounded=moe_blocks.quantised if quantises else torch.Tensor.float,
    )
    output.copy_(total)


def _humming_recode(words, source, target, check_only=False, **_):
    """From an offset of 8 to sign and magnitude, which has no -8."""
    assert (source, target) == ("uint4", "float4e0m3")
    values = four_bit.unpacked(words) - 8
    return (values > -8).all() if check_only else four_bit.packed(values.abs() + 8 * (values < 0))


def stand_in():
    """For the rest of the process."""
    from humming import device, ops
    from humming.schema.base import BaseInputSchema, BaseWeightSchema
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe as humming
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts

    device.current_device._value = SimpleNamespace(sm_version=90, sm_major=9, is_ppu=False)
    for schema in BaseWeightSchema, BaseInputSchema:
        schema.convert_humming = patch("torch.cuda.device", nullcontext)(schema.convert_humming)
    patch.object(ops, "convert_weight", _humming_recode).start()
    patch.object(humming, "create_humming_locks").start()
    base = humming.HummingExpertsBase
    patch.object(base, "init_humming_moe", base._init_buffer_layout).start()
    _custom_ops.gptq_marlin_moe_repack = lambda words, *_: four_bit.marlin_tiles(words.mT)
    for kernel in humming.HummingIndexedExperts, MarlinExperts:
        patch.multiple(kernel, apply=_experts, expects_unquantized_inputs=True).start()


def finish_loading(experts, config, checkpoint):
    """Have vLLM repack a RoutedExperts, whose weights in float32 are `checkpoint`."""
    with posing.building(config, "cpu"), humming_packing.on_the_cpu():
        experts.quant_method.process_weights_after_loading(experts)
    experts.quant_method.moe_kernel.fused_experts.checkpoint = checkpoint


def load_int4(folder, changes=None, least=-8, **arguments):
    """A dense layer and one with Kimi-K2.5's experts. Experts in other formats are only built."""
    changes = four_bit.FEW_EXPERTS | {"quantization_config": four_bit.int4()} | (changes or {})
    with humming_packing.on_the_cpu():  # for a shared expert in INT4
        config, model = vllm_on_cpu.load(
            folder, "deepseek", "bf16", 2, changes, max_num_batched_tokens=80, **arguments
        )
    block = model.model.layers[1].mlp
    block.gate.allow_ll_bf16_gemm = False
    experts = block.experts.routed_experts
    method = experts.quant_method
    is_int4 = (method.num_bits, method.group_size, method.symmetric) == (4, 32, True)
    if is_int4 and method.wna16_backend.name != "TRITON":
        checkpoint = [
            four_bit.fill_int4(
                experts.w13_weight_packed.data, experts.w13_weight_scale.data, least
            ),
            four_bit.fill_int4(experts.w2_weight_packed.data, experts.w2_weight_scale.data, least),
        ]
        finish_loading(experts, config, checkpoint)
    return config, model
