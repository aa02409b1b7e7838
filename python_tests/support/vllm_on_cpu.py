"""Real vLLM layers that compute on the CPU, once `posing` has made vLLM see a GPU.

Only the host's compiled kernels are stood in for, by the same sums in PyTorch.
"""

import contextlib
import functools
from types import SimpleNamespace
from unittest.mock import patch

import torch

import posing
from mlafuse.fusions import ATTENTION
from mlafuse.hardware import GPUS
from mlafuse.prove.edits import Edits
from mlafuse.runtime import library
from mlafuse.settings import Backend, Settings
from models import write_config

CPU = torch.device("cpu")
# Only test_decode.py has stand-ins for the attention kernels that this one is held to.
REFERENCE = Settings(backend=Backend.REFERENCE, disable=ATTENTION)
# GLM-4.7-Flash's widths, which are the least that the fused projections take.
NARROWEST = {"hidden_size": 2048, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
NARROWEST |= {"num_attention_heads": 5, "num_key_value_heads": 5, "intermediate_size": 128}
NARROWEST |= {"vocab_size": 256, "max_position_embeddings": 4096}


def _store(latent, rope, cache, slots, kv_cache_dtype, scale, **_):
    from vllm.platforms import current_platform

    rows = torch.cat([latent, rope], 1)
    if kv_cache_dtype.startswith("fp8"):
        rows = (rows / scale).to(current_platform.fp8_dtype()).view(torch.uint8)
    cache.view(rows.dtype).flatten(0, 1)[slots[slots >= 0]] = rows[slots >= 0]


def _scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    """As CUTLASS, which takes a pointer to group scales and assumes that they lie by column."""
    if scale_b.shape[:1] == (len(b) // 128,) and scale_b.dim() == 2:
        scale_a = scale_a.as_strided(scale_a.shape, (1, len(a))).repeat_interleave(128, 1)
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, : b.shape[1]]
    else:
        scale_b = scale_b.view(1, -1)
    return ((a.float() * scale_a) @ (b.float() * scale_b)).to(out_dtype)


def _quantise(x, scale=None, use_per_token_if_dynamic=False, **_):
    if scale is None:
        largest = x.abs().amax(1, keepdim=True) if use_per_token_if_dynamic else x.abs().max()
        scale = largest.float() / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def round_as_a_gpu():
    """Triton's interpreter truncates to 16 bits, and drops carries on the way to FP8."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float
    narrow = {
        tl.bfloat16: (torch.bfloat16, torch.uint16),
        tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    }

    def rounded(values, source, target, mode):
        if source != tl.float32 or target not in narrow:
            return convert(values, source, target, mode)
        dtype, bits = narrow[target]
        limit = torch.finfo(dtype).max
        return torch.tensor(values).clamp(-limit, limit).to(dtype).view(bits).numpy()

    interpreter._convert_float = rounded


@functools.cache
def stand_in_for_kernels():
    """For the rest of the process."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.attention import mla_attention
    from vllm.platforms import current_platform

    current_platform.is_arch_support_pdl = lambda: False  # Triton's interpreter has none.
    round_as_a_gpu()
    kernels = {"concat_and_cache_mla": _store, "cutlass_scaled_mm": _scaled_mm}
    patch.multiple(_custom_ops, **kernels, scaled_fp8_quant=_quantise).start()
    patch("torch.cuda.is_current_stream_capturing", return_value=False).start()
    on_the_cpu = torch.library.Library("vllm", "IMPL")
    for name in "unified_mla_kv_cache_update", "unified_mla_attention_with_output":
        on_the_cpu.impl(name, getattr(mla_attention, name), "CPU")
    return on_the_cpu


def load(folder, shape="deepseek", weights="bf16", layers=1, changes=None, **arguments):
    """A config, and a model with seeded weights whose linears have had their post-load step."""
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.v1.worker.workspace import init_workspace_manager

    stand_in_for_kernels()
    write_config(folder, shape, weights, layers, **NARROWEST | (changes or {}))
    sizes = {"max_model_len": 32, "max_num_batched_tokens": 32, "max_num_seqs": 4}
    # PyTorch's forms of the host's norm, RoPE and quantiser run on the CPU.
    plain = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none", "-quant_fp8"]}}
    config = posing.engine_config(folder, **sizes | plain | arguments)
    init_workspace_manager(CPU)
    torch.manual_seed(0)
    with (
        posing.building(config, "cpu"),
        patch("torch.cuda.current_device", return_value="cpu"),
        patch("torch.accelerator.current_device_index", return_value=0),
    ):
        model = initialize_model(config)
        for module in model.modules():
            _randomise(module)
        for linear in (module for module in model.modules() if isinstance(module, LinearBase)):
            linear.quant_method.process_weights_after_loading(linear)
        for layer in (module for module in model.modules() if isinstance(module, MLAAttention)):
            sizes = layer.num_heads, layer.qk_nope_head_dim, layer.kv_lora_rank, layer.v_head_dim
            layer.W_UK_T = torch.randn(sizes[:3]) / 11
            layer.W_UV = torch.randn(sizes[0], *sizes[2:]) / 22
            if getattr(layer, "indexer", None) is not None:
                layer.indexer.process_weights_after_loading()
    return config, model


def _randomise(module):
    quantised = any("scale" in name for name, _ in module.named_parameters(recurse=False))
    for name, parameter in list(module.named_parameters(recurse=False)):
        if hasattr(parameter, "partitions"):
            continue
        values = torch.randn(parameter.shape, dtype=torch.float32)
        if "scale" in name:
            values = (0.5 + values.sigmoid()) * getattr(module, "input_size", 1) ** -0.5
        elif values.dim() == 1:
            values = 1 + values / 5
        elif not quantised:
            values *= values.shape[-1] ** -0.5
        if parameter.is_meta:  # Online quantisation waits for the checkpoint's weights.
            setattr(module, name, torch.nn.Parameter(values.bfloat16(), requires_grad=False))
        else:
            parameter.data.copy_(values)
    for part in getattr(getattr(module, "weight", None), "partitions", {}).values():
        part.data.copy_(torch.linalg.qr(torch.randn(part.shape).float())[0] * len(part) ** 0.5)
        type(module).scaled_data_ptrs.clear()  # It is a transform, and this its matrix.


@contextlib.contextmanager
def serving(config, gpu="sm90"):
    """The state in which a worker on `gpu` fuses and runs its model."""
    from vllm.config import set_current_vllm_config

    with (
        set_current_vllm_config(config),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        patch.object(library, "gpu_of", return_value=GPUS[gpu]),
    ):
        yield


def fuse(model, config, settings=REFERENCE):
    """What a worker does once it has loaded `model`, the proof against the host included."""
    from mlafuse.hosts.vllm import adapter

    return adapter.fuse(adapter.prepare(model, None, config), config, CPU, settings)


def hook_unproven(model, config, settings=REFERENCE):
    """The same without the proof, for a model that is only traced, as its GEMMs need a GPU."""
    from mlafuse.hosts.vllm.hooks import Hooks

    with patch.object(Hooks, "cases", return_value=[]):
        return fuse(model, config, settings)


def fused(plan, layer=0):
    """Each fusion of a layer: True, or the reason against it."""
    return {
        name: decision.enabled or decision.reason
        for name, decision in plan.layers[layer].fusions.items()
    }


@contextlib.contextmanager
def connector():
    """A KV connector with work in this step. Yields the list of its calls."""
    from vllm.model_executor.layers.attention import kv_transfer_utils

    calls = []
    recorder = SimpleNamespace(
        has_connector_metadata=lambda: True,
        wait_for_layer_load=lambda name: calls.append(f"wait {name}"),
        save_kv_layer=lambda name, *_: calls.append(f"save {name}"),
    )
    with Edits() as edits:
        edits.set(
            kv_transfer_utils,
            has_kv_transfer_group=lambda: True,
            is_v1_kv_transfer_group=lambda: True,
            get_kv_transfer_group=lambda: recorder,
        )
        yield calls


def forward(config, model, tokens, decodes):
    """The hidden states after every layer, and the connector's and attention's calls in order.

    The batch is one sequence, of which the first `decodes` tokens take the decode path. Attention
    is computed in PyTorch from the arguments of the host's kernels, decodes' from the cache.
    """
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.models.deepseek_v32 import attention as sparse

    layers = [module for module in model.modules() if isinstance(module, MLAAttention)]
    metadata = SimpleNamespace(
        **dict.fromkeys(("num_decodes", "num_decode_tokens"), decodes),
        num_actual_tokens=tokens,
        num_prefills=int(tokens > decodes),
        decode=True,
        prefill=None,
        shardq=None,
    )

    def attend(query, cache, *_):
        calls.append("attend")
        query = torch.cat(query, -1) if isinstance(query, tuple) else query
        return _attention(query, cache[0, : len(query), None], 512), None

    def attend_by_head(query, latent, rope, *_, output, **__):
        calls.append("attend")
        keys = torch.cat([latent[:, None, : query.shape[-1] - 64], rope], -1)
        output.copy_(_attention(query, keys, output.shape[1] // query.shape[1]).flatten(1))

    with connector() as calls, Edits() as edits:
        for module in sparse, sparse_attn_indexer:
            edits.set(module, sparse_attn_indexer=lambda *_, **__: calls.append("select"))
        slots = {}
        for layer in layers:
            edits.set(layer, kv_cache=torch.zeros(1, 64, 576, dtype=torch.bfloat16))
            edits.set(layer.impl, forward_mqa=attend, forward_mha=attend_by_head, index_group=None)
            slots[layer.layer_name] = torch.arange(tokens)
            if indexer := getattr(layer, "indexer", None):
                edits.set(indexer.k_cache, kv_cache=torch.zeros(1, 64, 132, dtype=torch.uint8))
                slots[indexer.k_cache.prefix] = torch.arange(tokens)
        generator, residual = torch.Generator().manual_seed(1), None
        hidden = torch.randn(tokens, config.model_config.get_hidden_size(), generator=generator)
        hidden, outputs = hidden.bfloat16(), []
        with set_forward_context(dict.fromkeys(slots, metadata), config, slot_mapping=slots):
            for decoder in model.model.layers:
                hook = decoder.self_attn.register_forward_hook(
                    lambda *it: outputs.append(it[2] + 0)
                )
                hidden, residual = decoder(torch.arange(tokens), hidden, residual)
                hook.remove()
    return torch.stack(outputs), calls


def _attention(query, keys, width):
    scores = torch.einsum("qhd,kd->hqk", query.float(), keys[:, 0].float()) / 16
    causal = torch.ones(len(query), len(keys), dtype=torch.bool).tril()
    weights = scores.masked_fill(~causal, -torch.inf).softmax(-1)
    return torch.einsum("hqk,kd->qhd", weights, keys[:, 0, :width].float()).to(query).contiguous()
