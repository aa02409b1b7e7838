"""Measures the MoE block of an SGLang engine. These functions run in its scheduler."""

import json

import torch

import moe_blocks
from mlafuse.fusions import Fusion
from mlafuse.settings import Settings
from whole_step.weights import randomise


@torch.no_grad()
def measured(runner, settings):
    """Layer 1's block against transformers, and the proof's reason against each planted fault."""
    from mlafuse.hosts.sglang import adapter, describe
    from mlafuse.hosts.sglang.cases.mlp import Blocks

    block = runner.model.model.layers[1].mlp
    block.gate.e_score_correction_bias.normal_(std=0.1)

    def verdict():
        plan = adapter.fuse(runner, describe.describe_runner(runner), settings)
        return plan.layers[1].fusions["moe_block"].reason

    norm = frozenset({Fusion.MOE_NORM_QUANT})
    only_the_norm = Settings(disable=frozenset(Fusion) - norm)
    around = moe_blocks.around_and_its_faults(
        Blocks(runner),
        runner.model.model.layers[1],
        fuse=lambda: adapter.fuse(runner, describe.describe_runner(runner), only_the_norm),
        fusions=norm,
    )
    reasons = {}
    for name in moe_blocks.FAULTS:
        with moe_blocks.planted(name):
            reasons[name] = verdict()
    found = moe_blocks.errors_against_transformers(
        run=lambda x: Blocks(runner).run(block, x),
        fuse=verdict,
        hidden=runner.model_config.hidden_size,
        tokens=32,
        device=describe.device_of(runner),
    )
    found["around"] = around
    return found | {"faults": reasons, "fused shared experts": block.num_fused_shared_experts}


def measure_at_start_up(report):
    """Write that to `report`, at the point where the plugin would come in. It must be off."""
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_loader import loader

    original = ModelRunner.init_attention_backends
    settings = Settings(disable=frozenset(Fusion) - {Fusion.MOE_BLOCK})

    def then_measure(runner):
        original(runner)
        report.write_text(json.dumps(measured(runner, settings)))

    loader.initialize_dummy_weights = randomise
    ModelRunner.init_attention_backends = then_measure
