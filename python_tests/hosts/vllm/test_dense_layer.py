"""A real dense layer on the CPU, posing as each GPU, before and after the adapter: what it stores,
and what it hands to attention, whose GPU kernels are replaced by recorders."""

import contextlib
import functools
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import posing
import vllm_on_cpu
from mlafuse import ops
from mlafuse.fusions import Fusion
from mlafuse.runtime.readback import relative_error

pytestmark = pytest.mark.vllm

TOKENS, DECODES, HIDDEN = 6, 2, 256
SLOTS = [70, 3, -1, 5, 0, -1]
SMALL = {"hidden_size": HIDDEN, "intermediate_size": 128, "q_lora_rank": 128}
SMALL |= {"num_attention_heads": 32, "num_key_value_heads": 32}
FP8 = {"kv_cache_dtype": "fp8"}
DCP = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
# Name: GPU, AITER, engine arguments, and the back end that vLLM must have chosen.
LAUNCHES = {
    "sm90": (90, False, FP8, "FLASHMLA"),
    "sm90, replicated query": (90, False, DCP | {"dcp_q_replicate": True}, "FLASH_ATTN_MLA"),
    "sm100": (100, False, FP8, "FLASHINFER_MLA"),
    "sm100, 16 bits": (100, False, {}, "FLASHINFER_MLA"),
    "sm120": (120, False, FP8, "TRITON_MLA"),
    "gfx942": ("gfx942", False, FP8, "TRITON_MLA"),
    "gfx950": ("gfx950", False, FP8, "TRITON_MLA"),
    "gfx942, AITER": ("gfx942", True, FP8, "ROCM_AITER_MLA"),
}


def build(folder, arguments):
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.v1.worker.workspace import init_workspace_manager

    from models import write_config

    vllm_on_cpu.stand_in_for_kernels()
    write_config(folder, "deepseek", "bf16", 1, **SMALL)
    sizes = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    # PyTorch's forms of the host's norm, RoPE and quantiser run on the CPU.
    plain = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    config = posing.engine_config(folder, **sizes | plain | arguments)
    init_workspace_manager(torch.device("cpu"))
    with (
        posing.building(config, "cpu"),
        patch("torch.cuda.current_device", return_value="cpu"),
        patch("torch.accelerator.current_device_index", return_value=0),
    ):
        model = initialize_model(config)
    for parameter in model.parameters():
        parameter.data.normal_(std=parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 1)
    layer = model.model.layers[0].self_attn.mla_attn.mla_attn
    layer.W_UK_T = torch.randn(layer.num_heads, 128, 512).bfloat16() / 11
    layer._k_scale.fill_(0.5), layer._q_scale.fill_(0.25)
    return config, model


def step(config, wrapper):
    """What reaches the cache and the host's `forward_impl`, and how often the host stored."""
    from vllm.forward_context import set_forward_context
    from vllm.platforms import current_platform

    layer, seen, stores = wrapper.mla_attn, {}, []
    dtype = current_platform.fp8_dtype() if layer.kv_cache_dtype == "fp8" else torch.bfloat16
    cache = torch.zeros(2, 64, 576, dtype=dtype)
    layer.kv_cache = cache.view(torch.uint8) if dtype.itemsize == 1 else cache

    def store(latent, rope, _, slots, __, scale, *___):
        stores.append(slots)
        rows = torch.cat([latent, rope[:, 0]], 1) / (scale if dtype.itemsize == 1 else 1)
        cache.flatten(0, 1)[slots[slots >= 0]] = rows[slots >= 0].to(dtype)

    def attend(q, latent, rope, *_, output, q_dcp_replicated, mqa_q_prepared, **__):
        seen.update(query=q[DECODES:], latent=latent, rope=rope)
        if q_dcp_replicated is not None:
            seen["decode query"] = q_dcp_replicated[:DECODES]
        elif layer.is_aiter_triton_fp8_bmm_enabled:
            seen["decode query"] = q[:DECODES]
        else:
            ready = mqa_q_prepared
            ready = layer._prepare_mqa_query(q[:DECODES], False) if ready is None else ready
            seen["decode query"] = torch.cat(ready, -1) if isinstance(ready, tuple) else ready
        output.zero_()

    metadata = {layer.layer_name: SimpleNamespace(num_decode_tokens=DECODES)}
    hidden = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()
    with (
        set_forward_context(metadata, config, slot_mapping={layer.layer_name: torch.tensor(SLOTS)}),
        patch.object(layer.impl, "do_kv_cache_update", store),
        patch.multiple(layer, forward_impl=attend, use_direct_call=True),
    ):
        scaling = torch.linspace(1, 2, TOKENS)[:, None, None]
        wrapper(torch.tensor([40, 7, 8, 9, 3, 0]), hidden, scaling, skip_o_proj=True)
    return seen | {"cache": cache}, len(stores)


def compare(root, names):
    results = {}
    for name in names:
        gpu, aiter, arguments, _ = LAUNCHES[name]
        posing.pose_as_cuda(gpu) if isinstance(gpu, int) else posing.pose_as_rocm(gpu, aiter)
        from vllm.config import set_current_vllm_config

        config, model = build(Path(root, name), arguments)
        wrapper = model.model.layers[0].self_attn.mla_attn
        with set_current_vllm_config(config), torch.inference_mode():
            want, stock_stores = step(config, wrapper)
            vllm_on_cpu.fuse(model, config)
            with patch.object(ops, "rope_store", wraps=ops.rope_store) as ours:
                got, stores = step(config, wrapper)
        assert [(k, v.dtype) for k, v in got.items()] == [(k, v.dtype) for k, v in want.items()]
        results[name] = {
            "backend": wrapper.mla_attn.attn_backend.get_name(),
            "stores": [stock_stores, stores, ours.call_count],
            "norms the latent": ours.call_args.args[3] is not None,
            "dtype": str(got["cache"].dtype),
            "errors": {key: relative_error(got[key], want[key]) for key in want},
        }
    return results


def take_over(root):
    """What stays fused once another plugin has changed a layer in each of these ways."""
    posing.pose_as_cuda(90)
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper as Wrapper

    def wrapping(owner, name):
        original = getattr(owner, name)
        return patch.object(owner, name, functools.wraps(original)(lambda *a: original(*a)))

    def subclassed(wrapper):
        wrapper.__class__ = type("Other", (Wrapper,), {})
        return contextlib.nullcontext()

    ways = {
        "nothing": lambda wrapper: contextlib.nullcontext(),
        "forward": lambda wrapper: wrapping(wrapper, "forward"),
        "the class's forward": lambda wrapper: wrapping(Wrapper, "forward"),
        "a subclass": subclassed,
        "a hook on the kv norm": lambda it: it.kv_a_layernorm.register_forward_hook(
            lambda *_: None
        ),
        "the store": lambda wrapper: wrapping(wrapper.mla_attn.impl, "do_kv_cache_update"),
        "the query": lambda wrapper: wrapping(wrapper.mla_attn, "_prepare_mqa_query"),
    }
    results = {}
    for name, change in ways.items():
        config, model = build(Path(root), {})
        with set_current_vllm_config(config), change(model.model.layers[0].self_attn.mla_attn):
            plans = [vllm_on_cpu.fuse(model, config) for _ in range(2)]
        assert plans[0] == plans[1]
        results[name] = {k: v.enabled or v.reason for k, v in plans[0].layers[0].fusions.items()}
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root, processes = tmp_path_factory.mktemp("models"), {}
    for name, (gpu, aiter, *_) in LAUNCHES.items():
        processes.setdefault((isinstance(gpu, int) or gpu, aiter), []).append(name)
    eager = {"TORCH_COMPILE_DISABLE": "1"}
    parts = [
        posing.run_in_subprocess(compare, root, names, env=eager) for names in processes.values()
    ]
    return {name: result for part in parts for name, result in part.items()}


@pytest.mark.parametrize("name", LAUNCHES)
def test_each_token_is_rotated_and_stored_once(results, name):
    (gpu, aiter, arguments, backend), found = LAUNCHES[name], results[name]
    assert found["backend"] == backend
    assert found["stores"] == [1, 0, 1]
    assert found["norms the latent"] != aiter
    assert found["dtype"].endswith("fnuz") == (gpu == "gfx942")
    # A last bit that tips an FP8 rounding moves that value by an eighth.
    assert max(found["errors"].values()) <= (0.03 if arguments == FP8 else 0.01), found["errors"]


def test_what_another_plugin_owns_stands_down_with_its_reason(tmp_path):
    results = posing.run_in_subprocess(take_over, tmp_path)
    reasons = {name: result[Fusion.ROPE_STORE] for name, result in results.items()}
    assert reasons.pop("nothing") is reasons.pop("the query") is True
    assert "has hooked MLAAttention" in results["the query"][Fusion.DECODE_QUERY]
    assert "Other is not a class that mlafuse hooks" in reasons.pop("a subclass")
    assert all("has hooked" in reason for reason in reasons.values())
    assert results["the store"][Fusion.CONCAT_K] is True
