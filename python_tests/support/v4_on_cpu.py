"""vLLM's real layers of DeepSeek-V4, which compute on the CPU while `posing` as an H100.

Its hyper-connections are its own PyTorch ones, and its small Triton kernels are interpreted.
PyTorch stands in for the other kernels, and leaves a GEMM's input in 16 bits, so that FP8 rounding
hides no fault. The compressors, the scoring and the experts are recorded instead of run.
"""

import contextlib
import json
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.nn.functional import pad

import posing
import v4_rows
import vllm_on_cpu
from configs import V4, windowed
from mlafuse.prove.edits import Edits
from mlafuse.runtime.readback import read_v4_cache

HIDDEN, SELECTED = V4["hidden_size"], V4["index_topk"]


def _widened(values, scales, rows=1):
    return values.float() * scales.repeat_interleave(rows, -2).repeat_interleave(128, -1)


def _ready_gemm(values, weight, scales, weight_scales):
    return (_widened(values, scales) @ _widened(weight, weight_scales, 128).T).bfloat16()


def _deep_gemm(x, weight, out, **_):
    out.copy_(_ready_gemm(x[0], weight[0], x[1], weight[1]))


def _gemm(x, weight, scales, *_):
    return (x.float() @ _widened(weight, scales, 128).T).bfloat16()


def _unrotated(heads, positions, cos_sin, *, n_groups, **_):
    angles = cos_sin[positions, None] * torch.tensor([1, -1]).repeat_interleave(32)
    return _rotated(heads, angles).reshape(len(heads), n_groups, -1), None


def _einsum(equation, x, weight, out, recipe):
    out.copy_(torch.einsum(equation, x[0].float(), _widened(*weight, 128)))


def _index_query(positions, query, cos_sin, weights, softmax_scale, head_scale, use_fp4):
    query = _rotated(query, cos_sin[positions, None]).float()
    scales = (query.abs().amax(-1) / 448).log2().ceil().exp2()
    values = (query / scales[..., None]).to(torch.float8_e4m3fn)
    return values, weights * scales * softmax_scale * head_scale


def _product_in_float32(product, left, right, out_dtype=None):
    return product(left.float(), right.float()) if out_dtype else product(left, right)


def _boundary(x, residual, post_mix, res_mix, *mixer, norm_weight, norm_eps, **_):
    from vllm.model_executor.kernels.mhc.torch import mhc_post_torch

    residual = mhc_post_torch(x, residual, post_mix, res_mix)
    return residual, *_first_boundary(residual, *mixer, norm_weight=norm_weight, norm_eps=norm_eps)


def _first_boundary(residual, *mixer, norm_weight, norm_eps):
    from vllm.model_executor.kernels.mhc.torch import mhc_pre_torch

    *mixes, x = mhc_pre_torch(residual, *mixer)
    return *mixes, torch.rms_norm(x, x.shape[1:], norm_weight, norm_eps)


def _rotated(x, angles):
    pairs = torch.view_as_complex(x[..., -64:].float().unflatten(-1, (-1, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.complex(*angles.chunk(2, -1))).flatten(-2)
    return torch.cat([x[..., :-64], turned], -1).bfloat16()


def _query_and_store(q, kv, pages, slots, positions, cos_sin, padded_heads, eps, block_size):
    v4_rows.as_the_hosts(pages, block_size, slots, _rotated(kv, cos_sin[positions]))
    q = _rotated(torch.rms_norm(q.float(), (512,), eps=eps), cos_sin[positions, None])
    return pad(q, (0, 0, 0, padded_heads - q.shape[1]))


def _flash_mla(q, k_cache, indices, topk_length, softmax_scale, attn_sink, out, **extra):
    sources = [(k_cache, indices, topk_length)]
    if extra["extra_k_cache"] is not None:
        names = "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"
        sources.append([extra[name] for name in names])
    sources = [(torch.cat(read_v4_cache(cache[:, :, 0]), 1), *rest) for cache, *rest in sources]
    for token, query in enumerate(q[:, 0].float()):
        chosen = ((rows, at[token, 0, : lengths[token]]) for rows, at, lengths in sources)
        keys = torch.cat([rows[at[at >= 0]] for rows, at in chosen])
        scores = torch.cat([query @ keys.T * softmax_scale, attn_sink[:, None]], 1)
        out[token, 0] = scores.softmax(1)[:, :-1] @ keys
    return out, None


def stand_in():
    """For the rest of the process."""
    from vllm.model_executor.kernels.linear.fp8 import flashinfer
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.models.deepseek_v4 import attention
    from vllm.models.deepseek_v4.nvidia import flashmla, model
    from vllm.models.deepseek_v4.nvidia.ops import o_proj
    from vllm.v1.attention.ops import flashmla as library

    from mlafuse.hosts.vllm.blocks import block_gemm

    vllm_on_cpu.stand_in_for_kernels()
    flashinfer._dynamic_flashinfer_deepgemm_blockscale_gemm_op = _gemm
    block_gemm.flashinfer_fp8_blockscale_gemm, block_gemm.fp8_gemm_nt = _ready_gemm, _deep_gemm
    fp8_utils.transform_sf_into_required_layout = lambda sf, **_: sf  # as on Hopper
    o_proj.fp8_einsum, flashmla.flash_mla_with_kvcache = _einsum, _flash_mla
    library.get_mla_metadata = lambda: (object(), None)
    o_proj.fused_inv_rope_fp8_quant, attention.fused_indexer_q_rope_quant = _unrotated, _index_query
    model.mhc_pre_tilelang = _first_boundary
    model.mhc_fused_post_pre_tilelang = model.mhc_fused_post_pre_tilelang_reuse_residual = _boundary
    torch.mm = partial(_product_in_float32, torch.mm)
    torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert = _query_and_store
    patch.multiple(torch.cuda, Stream=object, Event=object).start()


def load(folder, *ratios, most_tokens):
    """A config, and a model with seeded weights whose layers pool by these ratios."""
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.v1.worker.workspace import init_workspace_manager

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(windowed(*ratios)))
    sizes = {"max_model_len": 1024, "max_num_batched_tokens": most_tokens, "max_num_seqs": 1}
    lazy = {"enable_jit_warmup": False}
    config = posing.engine_config(folder, enforce_eager=True, kernel_config=lazy, **sizes)
    init_workspace_manager(vllm_on_cpu.CPU)
    torch.manual_seed(0)
    with (
        posing.building(config, "cpu"),
        patch("torch.cuda.current_device", return_value="cpu"),
        patch("torch.accelerator.current_device_index", return_value=0),
    ):
        model = initialize_model(config)
        for decoder in model.model.layers:
            _randomise(decoder)
            for linear in (part for part in decoder.attn.modules() if isinstance(part, LinearBase)):
                linear.quant_method.process_weights_after_loading(linear)
            decoder.attn.aux_stream_list = None
            if decoder.attn.indexer:
                decoder.attn.indexer.aux_stream = None
    return config, model


def _randomise(decoder):
    for name, weight in decoder.named_parameters():
        if name.startswith("ffn."):
            continue
        values = torch.randn(weight.shape, dtype=torch.float32)
        if weight.dtype == torch.float8_e8m0fnu:
            values = (values.clamp(-1, 1) - (128 * weight.shape[1]) ** 0.5 // 32 - 3).round().exp2()
        elif "norm" in name:
            values = 1 + values / 5
        elif name.endswith("attn_sink"):
            values += 5  # as much as all the rows
        elif weight.dim() == 2 and weight.itemsize > 1:
            values *= weight.shape[1] ** -0.5
        weight.data.copy_(values)


def _step_metadata(attention, decodes, tokens):
    """The first tokens decode, each in a request that has seen 200 more than the one before."""
    from mlafuse.fusions.window_attention.trial import random_pages
    from mlafuse.runtime.scratch import Scratch

    scratch = Scratch(vllm_on_cpu.CPU, torch.bfloat16, torch.float8_e4m3fn)
    seen, window = 3 + 200 * torch.arange(decodes), attention.swa_cache_layer
    slots = scratch.shuffled(256)[:tokens]
    rows = (slots[:decodes, None] - torch.arange(128)) % 256  # from the token's own
    caches = {window: random_pages(scratch, pages=4, page_size=64)}
    metadata = {
        window.prefix: SimpleNamespace(
            slot_mapping=slots,
            block_size=64,
            num_decodes=decodes,
            num_decode_tokens=decodes,
            num_prefills=int(tokens > decodes),
            decode_swa_indices=rows.int()[:, None],
            decode_swa_lens=seen.clamp(max=128).int(),
            is_valid_token=slots >= 0,
            token_to_req_indices=torch.arange(tokens).int(),
            **dict.fromkeys(("tile_sched_swaonly", "tile_sched_c4a", "tile_sched_c128a"), True),
        )
    }
    if attention.compressor:
        caches[attention] = random_pages(
            scratch, pages=64, page_size=256 // attention.compress_ratio
        )
        pooled = (seen // attention.compress_ratio).clamp(max=SELECTED).int()
        chosen = scratch.shuffled(128)[:SELECTED].where(
            torch.arange(SELECTED) < pooled[:, None], -1
        )
        attention.topk_indices_buffer[:decodes] = chosen
        metadata[attention.prefix] = SimpleNamespace(
            block_size=256,
            block_table=scratch.shuffled(2 * decodes).int().view(decodes, 2) % 64,
            c128a_global_decode_topk_indices=chosen.int()[:, None],
            c128a_decode_topk_lens=pooled,
        )
    if attention.indexer:
        metadata[attention.indexer.k_cache.prefix] = SimpleNamespace(max_seq_len=1024)
    return metadata, caches


@contextlib.contextmanager
def _stepping(decoder, config, decodes, tokens, calls):
    from vllm.forward_context import set_forward_context

    def record(name, *_, **__):
        calls.append(name)

    def prefill(q, output, **_):
        calls.append("prefill")
        output.copy_(q)

    attention = decoder.attn
    metadata, caches = _step_metadata(attention, decodes, tokens)
    with Edits() as edits, set_forward_context(metadata, config):
        for owner, cache in caches.items():
            edits.set(owner, kv_cache=cache)
        edits.set(attention, _forward_prefill=prefill)
        edits.set(decoder.ffn, forward=lambda x, *_: x)
        if attention.compressor:
            edits.set(attention.compressor, forward=partial(record, "compress"))
        if indexer := attention.indexer:
            edits.set(indexer.compressor, forward=partial(record, "compress"))
            edits.set(indexer.indexer_op, forward=partial(record, "select"))
        yield


def step(config, model, *, decodes, tokens):
    """Each attention's output, the last residual, and the calls of the host's other steps."""
    generator, calls, outputs = torch.Generator().manual_seed(1), [], []
    x, state = torch.randn(tokens, 4, HIDDEN, generator=generator).bfloat16(), {}
    for decoder in model.model.layers:
        with (
            _stepping(decoder, config, decodes, tokens, calls),
            decoder.attn.register_forward_hook(lambda *call: outputs.append(call[2].clone())),
        ):
            x, *rest = decoder(x, 7 * torch.arange(tokens), None, **state, reuse_residual=True)
        state = dict(zip(("residual", "post_mix", "res_mix"), rest, strict=True))
    return torch.stack(outputs), state["residual"], calls
