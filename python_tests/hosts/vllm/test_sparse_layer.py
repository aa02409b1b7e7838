"""A real sparse layer on the CPU, before and after the adapter: what it hands to scoring and to
attention, whose GPU kernels are replaced by recorders, and what it leaves in both caches."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import posing
import vllm_on_cpu
from mlafuse.formats import CacheLayout
from mlafuse.runtime.readback import index_keys, read_cache, relative_error

pytestmark = pytest.mark.vllm

TOKENS, DECODES, HEADS = 5, 2, 2
SMALL = {"hidden_size": 256, "intermediate_size": 128, "q_lora_rank": 128, "index_n_heads": 4}
SMALL |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
# Name: changes to the config, and the KV cache dtype.
MODELS = {
    "deepseek": ({}, "fp8"),
    "glm": ({"indexer_rope_interleave": True, "index_topk_pattern": "FS"}, "auto"),
}
# Name: whether prompts attend head by head, whether a CUDA graph is being captured, and the rest.
STEPS = {
    "selected": (False, False),
    "short": (True, False),
    "short, in a graph": (True, True),
    "a draft's later step": (False, False, "reuses"),
    "context parallel": (False, False, "spans"),
    "context parallel, short": (True, False, "spans"),
}
# A last bit that tips an FP8 rounding moves that value by an eighth.
TOLERANCE, FP8_TOLERANCE = 0.02, 0.06


def build(folder, name):
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.v1.worker.workspace import init_workspace_manager

    from models import write_config

    changes, cache_dtype = MODELS[name]
    write_config(folder, "sparse", "bf16", 2, **SMALL, **changes)
    sizes = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    config = posing.engine_config(folder, kv_cache_dtype=cache_dtype, **sizes)
    init_workspace_manager(torch.device("cpu"))
    with (
        posing.building(config, "cpu"),
        patch("torch.cuda.current_device", return_value="cpu"),
        patch("torch.accelerator.current_device_index", return_value=0),
    ):
        model = initialize_model(config)
        for parameter in model.parameters():
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 1)
        for decoder in model.model.layers:
            decoder.self_attn.process_weights_after_loading()
    return config, model


def step(config, layer, short, capturing, special=None):
    from vllm.forward_context import set_forward_context
    from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute as Route

    seen, scaled = {}, layer.kv_cache_dtype == "fp8_ds_mla"
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(TOKENS, 256, generator=generator).bfloat16()
    layer.kv_cache = torch.zeros(2, 64, 656 if scaled else 576).to(
        torch.uint8 if scaled else hidden
    )
    layer.topk_indices_buffer.zero_()
    slots = {layer.layer_name: torch.tensor([70, 3, 4, 5, -1])}
    if layer.indexer:
        layer.indexer.k_cache.kv_cache = torch.zeros(2, 64, 132, dtype=torch.uint8)
        slots[layer.indexer.k_cache.prefix] = torch.tensor([9, 65, 66, 67, -1])
    metadata = SimpleNamespace(
        **dict.fromkeys(("num_decodes", "num_decode_tokens"), DECODES),
        num_prefills=1,
        num_actual_tokens=TOKENS - 1,
        prefill=SimpleNamespace(route=Route.DENSE_MHA if short else Route.SPARSE_MQA),
        fp8_use_mixed_batch=scaled,
        shardq=None,
    )

    def score(hidden_states, k_cache_prefix, kv_cache, q_quant, q_scale, k, weights, *_, **__):
        seen["fp8 index query"] = q_quant.float() * weights[..., None]

    def absorbed(query, *_):
        query = torch.cat(query, -1) if isinstance(query, tuple) else query
        assert not query[:, HEADS:].any()
        seen["absorbed query"] = query[:, :HEADS]
        return query[..., :512].contiguous(), None

    def by_head(query, latent, rope, *_, output, **__):
        seen.update(query=query[..., :128], rotated=query[..., 128:], latent=latent, rope=rope)
        output.zero_()

    # One rank, so the exchanges of context parallelism change nothing.
    manager = SimpleNamespace(group=SimpleNamespace(rank_in_group=0))
    with (
        patch.multiple(
            layer,
            skip_topk=special == "reuses",
            dcp_manager=manager if special == "spans" else None,
        ),
        set_forward_context({layer.layer_name: metadata}, config, slot_mapping=slots),
        patch("vllm.models.deepseek_v32.attention.sparse_attn_indexer", score),
        patch("vllm.model_executor.layers.sparse_attn_indexer.sparse_attn_indexer", score),
        patch.multiple(layer.impl, forward_mqa=absorbed, forward_mha=by_head, index_group=None),
        patch("torch.cuda.is_current_stream_capturing", return_value=capturing),
        vllm_on_cpu.connector() as calls,
    ):
        output = layer(positions=torch.tensor([40, 7, 8, 9, 0]), hidden_states=hidden)
    assert calls == [f"wait {layer.layer_name}", f"save {layer.layer_name}"]
    layout = CacheLayout.DS_MLA if scaled else CacheLayout.PLAIN
    seen["fp8 cached latent"], seen["cached rope"] = read_cache(layer.kv_cache, layout, 512)
    if layer.indexer:
        keys, scales = index_keys(layer.indexer.k_cache.kv_cache)
        seen["fp8 index keys"] = keys.view(torch.float8_e4m3fn).float() * scales[:, None]
    return seen | {"output": output[: TOKENS - 1], "selection": layer.topk_indices_buffer.clone()}


def compare(root):
    """For each model, layer and step: the relative error of everything recorded."""
    from pathlib import Path

    posing.pose_as_cuda(90)
    from vllm.config import set_current_vllm_config

    vllm_on_cpu.stand_in_for_kernels()
    errors = {}
    for name in MODELS:
        config, model = build(Path(root, name), name)
        layers = [decoder.self_attn for decoder in model.model.layers]
        cases = [(index, kind) for index in range(len(layers)) for kind in STEPS]
        with set_current_vllm_config(config), torch.inference_mode():
            stock = [step(config, layers[index], *STEPS[kind]) for index, kind in cases]
            vllm_on_cpu.fuse(model, config)
            assert all("forward" in vars(layer) for layer in layers)
            for (index, kind), want in zip(cases, stock, strict=True):
                got = step(config, layers[index], *STEPS[kind])
                assert got.keys() == want.keys()
                errors[f"{name} {index} {kind}"] = {
                    key: relative_error(got[key], want[key]) for key in want
                }
    return errors


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return posing.run_in_subprocess(compare, folder, env={"TRITON_INTERPRET": "1"})


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize(("name", "index"), [("deepseek", 1), ("glm", 0), ("glm", 1)])
def test_the_fused_layer_does_what_the_hosts_does(errors, name, index, kind):
    found = errors[f"{name} {index} {kind}"]
    assert ("fp8 index query" in found) == ((name, index) != ("glm", 1) and "draft" not in kind)
    assert ("rotated" in found) == STEPS[kind][0]
    for what, error in found.items():
        assert error <= (FP8_TOLERANCE if "fp8" in what else TOLERANCE), what
