"""MXFP8, MXFP4 and NVFP4: our bytes against vLLM's own reference code, and the way to its GEMMs."""

import re
import tempfile
from unittest.mock import patch

import pytest

from configs import model, modelopt, quark, write
from mlafuse.fusions import Fusion
from mlafuse.fusions.norm_quant.reference import to_fp4
from posing import building, engine_config, pose_as_cuda, pose_as_rocm, run_in_subprocess

pytestmark = pytest.mark.vllm

SMALL = {"num_hidden_layers": 1, "first_k_dense_replace": 1, "vocab_size": 256, "hidden_size": 1024}
SMALL |= {"intermediate_size": 256, "num_attention_heads": 16, "num_key_value_heads": 16}
NVFP4, MXFP8, MXFP4 = modelopt("NVFP4"), modelopt("MXFP8"), quark("mxfp4")
QUANTISERS = r"fp4_quant\.|mxfp8_quantize"
# Name: GPU, checkpoint, --linear-backend, and the form that the norms emit.
LAUNCHES = {
    "NVFP4 on B200": (100, NVFP4, "auto", "nvfp4:swizzled"),
    "MXFP8 on SM120": (120, MXFP8, "auto", "mxfp8:swizzled"),
    "MXFP4 on MI355X": ("gfx950", MXFP4, "auto", "mxfp4"),
}


def _bytes_against_vllms():
    """For each comparison, how many values or scales differ."""
    import torch
    import triton.language as tl
    from vllm.model_executor.layers.quantization.utils import (
        mxfp4_utils,
        mxfp8_utils,
        nvfp4_emulation_utils,
    )

    from mlafuse import ops
    from mlafuse.runtime.readback import fp4_values
    from tensors import every_value

    torch.manual_seed(0)
    x = torch.randn(200, 416) * torch.logspace(-3, 3, 416) * torch.randn(200, 1).exp()
    x[3], weight, wrong = 0, torch.randn(416).bfloat16(), {}

    def ours(name, **options):
        return ops.norm_quant(x.bfloat16(), weight, 1e-6, name, keep_normed=True, **options)

    def compare(name, got, want):
        assert got.shape == want.shape, (name, got.shape, want.shape)
        wrong[name] = int((got.float() != want.float()).sum())

    for name in "mxfp8", "mxfp8:swizzled":
        values, scales, normed = ours(name)
        want = mxfp8_utils._mxfp8_e4m3_quantize_torch(normed, name != "mxfp8")
        compare(f"{name} values", values, want[0])
        compare(f"{name} scales", scales.view(want[1].shape), want[1])
    for factor in 1.0, 96.7, 2688.0:
        scale = torch.tensor(factor)
        values, scales, normed = ours("nvfp4:swizzled", scale=scale)
        want = nvfp4_emulation_utils.ref_nvfp4_quant(normed, scale, 16)
        rows = nvfp4_emulation_utils.convert_swizzled_to_linear(scales, 200, 416, 16)[:, :26]
        compare(f"nvfp4 values, {factor}", fp4_values(values), want[0])
        compare(f"nvfp4 scales, {factor}", rows, want[1])
    every = every_value(torch.bfloat16).float()
    rounded = nvfp4_emulation_utils.cast_to_fp4(every.clone())
    compare("every value", fp4_values(to_fp4(every[None]))[0], rounded)
    values, scales, normed = ours("mxfp4")
    tl.tensor.floor = lambda x: tl.floor(x)  # the interpreter lacks the method
    want = mxfp4_utils.downcast_to_mxfp(normed, -1)  # a Triton kernel, interpreted
    compare("mxfp4 values", values, want[0])
    compare("mxfp4 scales", scales, want[1])
    return wrong


def test_our_bytes_are_those_of_vllms_reference_code():
    wrong = run_in_subprocess(_bytes_against_vllms, env={"TRITON_INTERPRET": "1"})
    assert len(wrong) == 13
    assert not any(wrong.values()), wrong


def _fused_model(gpu, quantization, backend, eager):
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model

    from mlafuse.hardware import GPUS
    from mlafuse.runtime import library
    from mlafuse.settings import Settings
    from vllm_on_cpu import hook_unproven

    folder = write(tempfile.mkdtemp(), model(quantization, **SMALL))
    options = {"max_model_len": 256, "max_num_seqs": 4, "attention_backend": "TRITON_MLA"}
    config = engine_config(folder, linear_backend=backend, enforce_eager=eager, **options)
    settings = Settings.from_environment(
        Fusion, {"MLAFUSE_BACKEND": "reference", "MLAFUSE_OVER_AITER": "1"}
    )
    config.kernel_config.ir_op_priority.set_default()
    with building(config, "cpu"), patch.object(torch.Tensor, "cuda", lambda self: self):
        built = initialize_model(config)
        for linear in built.modules():
            if hasattr(linear, "input_size_per_partition") and hasattr(linear, "weight_scale"):
                for name, parameter in linear.named_parameters(recurse=False):
                    parameter.data.fill_(1 if "scale" in name else 0)
                linear.quant_method.process_weights_after_loading(linear)
    posed = GPUS[gpu if isinstance(gpu, str) else f"sm{gpu}"]
    with set_current_vllm_config(config), patch.object(library, "gpu_of", return_value=posed):
        return built, config, hook_unproven(built, config, settings)


def _gemm_inputs(built, config):
    """Per op of an uncompiled pass on fake tensors: its name, and its tensors' types and shapes."""
    import torch
    from torch._subclasses import FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode
    from vllm.forward_context import set_forward_context

    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace in ("_C", "vllm", "mlafuse"):
                tensors = [f"{a.dtype} {list(a.shape)}" for a in args if torch.is_tensor(a)]
                seen.append([op._schema.name, tensors])
            return op(*args, **kwargs or {})

    fake = FakeTensorMode(allow_non_fake_inputs=True)
    by_ops = patch("torch.compiler.is_compiling", return_value=True)  # or FlashInfer is called
    with torch.no_grad(), fake, Recorder(), set_forward_context(None, config), by_ops:
        built(torch.arange(8), torch.arange(8))
    return seen


def _survey(names):
    results = {}
    for name in names:
        gpu, quantization, backend, _ = LAUNCHES[name]
        pose_as_cuda(gpu) if isinstance(gpu, int) else pose_as_rocm(gpu, True)
        # AITER's stand-in would call every shape tuned for the assembly GEMM.
        patch("vllm._aiter_ops.rocm_aiter_ops.is_asm_fp4_gemm_tuned", return_value=False).start()
        import torch
        from vllm.config import set_current_vllm_config

        from hosts.vllm.test_pass import _after_passes, _census, _uncompiled

        built, config, plan = _fused_model(gpu, quantization, backend, eager=False)
        with set_current_vllm_config(config):
            tokens = torch.arange(8)
            graph, _ = _after_passes(config, _uncompiled(built), tokens.int(), tokens)
        planned = {
            str(decision.emits) for layer in plan.layers for decision in layer.fusions.values()
        }
        results[name] = _census(graph) | {"planned": sorted(planned)}
        built, config, _ = _fused_model(gpu, quantization, backend, eager=True)
        with set_current_vllm_config(config):
            results[name]["eager"] = _gemm_inputs(built, config)
    return results


@pytest.fixture(scope="module")
def survey():
    *nvidia, amd = LAUNCHES
    return run_in_subprocess(_survey, nvidia) | run_in_subprocess(_survey, [amd])


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_pass_takes_every_norm_before_a_gemm(survey, name):
    form, found = LAUNCHES[name][3], survey[name]
    assert [(call["form"], call["keep_normed"]) for call in found["ours"]] == [(form, False)] * 3
    assert found["planned"] == ["None", form]
    # Of the layer's five GEMMs, o_proj and down_proj follow no norm.
    left = sum(count for op, count in found["others"].items() if re.search(QUANTISERS, op))
    assert left == (0 if form == "mxfp4" else 2)


@pytest.mark.parametrize("name", LAUNCHES)
def test_hooks_hand_a_gemm_what_its_own_quantiser_would(survey, name):
    calls = survey[name]["eager"]
    assert [op for op, _ in calls[:4:2]] == ["mlafuse::norm_quant"] * 2
    ours, _, _, stock, _ = (tensors for op, tensors in calls if re.search("mm_", op))
    if "MXFP4" in name:  # its quantiser is inside
        assert (ours[0], ours[3]) == ("torch.uint8 [8, 512]", "torch.uint8 [8, 32]")
    else:  # gate_up_proj reads rows as wide
        assert (ours[0], ours[2]) == (stock[0], stock[2])
