"""Runs a posing SGLang's first layer, from its input norm to its back end's attention kernel.

All Python between the two is the host's. PyTorch stands in for the kernels that it calls, and a
stand-in GEMM reads its input as the real one is documented to.
"""

import contextlib
import copy
import importlib
import sys
from collections import Counter
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch

import sglang_kernels
from mlafuse.formats import Activation, CacheLayout
from mlafuse.fusions.rope_store import reference
from mlafuse.runtime.readback import dequantise, read_cache, relative_error

PAGE, SLOTS, POSITIONS = 64, [70, 3, 129, 64], [5, 90, 17, 200]
_BACKENDS = {
    "aiter": ("aiter_backend", "AiterAttnBackend"),
    "dsa": ("dsa_backend", "DeepseekSparseAttnBackend"),
    "fa3": ("flashattention_backend", "FlashAttentionBackend"),
    "flashmla": ("flashmla_backend", "FlashMLABackend"),
    "flashinfer": ("flashinfer_mla_backend", "FlashInferMLAAttnBackend"),
    "triton": ("triton_backend", "TritonAttnBackend"),
    "trtllm_mla": ("trtllm_mla_backend", "TRTLLMMLABackend"),
}
# What the back ends read of themselves before their kernel, in a launch with default settings.
_OFF = (
    *("_megakernel", "_fused_set_kv_concat_q", "_fused_set_kv_concat_q_fp8", "_trtllm_fused_q"),
    *("dsa_shards_index_k", "use_mha", "is_draft_runner", "kv_cache_is_vectorized_5d"),
    *("use_triton_unified_attention", "use_sliding_window_kv_pool", "enable_deterministic"),
    *("enable_lean_attention", "max_kv_splits", "decode_split_min_tokens"),
    "decode_attention_fwd",
)
_QUANTISERS = "sglang.srt.layers.quantization"
# Module: each GEMM's name, where its arguments hold the scales, and the form that it reads.
_GEMMS = {
    "fp8_utils": [
        ("w8a8_block_fp8_matmul_triton", 2, "fp8-group128"),
        ("w8a8_block_fp8_matmul_deepgemm", 2, "fp8-group128:tma"),
        ("triton_gemm_a8w8_blockscale", 2, "fp8-group128"),
        ("gemm_a8w8_blockscale_bpreshuffle", 2, "fp8-group128:column"),
        ("gemm_a8w8_bpreshuffle", "x_scale", "fp8-token"),
        ("flashinfer_mm_mxfp8", 2, "mxfp8:swizzled"),
    ],
    "modelopt_quant": [("fp4_gemm", 2, "nvfp4:swizzled")],
    "quark.schemes.quark_w4a4_mxfp4": [("gemm_afp4wfp4", 2, "mxfp4")],
}
_GLOBAL_SCALE = 64.0


class Reached(Exception):
    """The back end has asked for the cache that its kernel reads."""


def _is_packed(values, weight, scales, weight_scales):
    """SGLang's own check, but for the weights' scales and the device."""
    return scales.dtype == torch.int32 and scales.stride() == (1, -len(values) % 4 + len(values))


def _rotated(x, rotary):
    return sglang_kernels.rotated(x, rotary, torch.tensor(POSITIONS))


class Rig:
    """The built model's first layer with random weights, a pool, and a back end without buffers."""

    def __init__(self, config, model, backend, cache_dtype):
        from sglang.srt.runtime_context import get_exec
        from sglang.srt.utils.aiter import use_aiter

        torch.manual_seed(0)
        self.decoder = model.model.layers[0]
        self.layer, self.weights, self.writes = self.decoder.self_attn, {}, Counter()
        self.quantised_by_us, self.running = set(), None
        for name, linear in self.layer.named_modules():
            if hasattr(linear, "quant_method") and hasattr(linear, "output_size"):
                self._load(name, linear)
        for norm in (self.decoder.input_layernorm, *self._latent_norms()):
            norm.weight.data.uniform_(0.5, 1.5)
        if method := self.layer.attn_mqa.quant_method:  # It settles k_scale.
            method.process_weights_after_loading(self.layer.attn_mqa)
        loader = "sglang.srt.models.deepseek_common.deepseek_weight_loader"
        with patch(f"{loader}.quark_post_load_weights", self._as_mxfp4, create=True):
            model.post_load_weights()
        if use_aiter():  # Off the CPU, SGLang would take AITER's RoPE, which has two tables.
            rotary = self.layer.rotary_emb = copy.deepcopy(self.layer.rotary_emb)
            rotary.cos_cache, rotary.sin_cache = rotary.cos_sin_cache[:, None, None].chunk(2, -1)
            del rotary.cos_sin_cache
        self.pool = self._pool(backend, cache_dtype)
        module, name = _BACKENDS[backend]
        self.host = f"sglang.srt.layers.attention.{module}"
        kind = getattr(importlib.import_module(self.host), name)
        self.backend = kind.__new__(kind)
        vars(self.backend).update(
            dict.fromkeys(_OFF, False),
            token_to_kv_pool=self.pool,
            forward_metadata=MagicMock(dcp_gathered_prefill=False, use_ragged=False),
            forward_prefill_metadata=None,
            forward_decode_metadata=SimpleNamespace(),
            data_type=cache_dtype,
            is_fp8_kvcache=cache_dtype.itemsize == 1,
            kv_indptr=torch.zeros(len(SLOTS) + 1, dtype=torch.int32),
            page_size=self.pool.page_size,
            kv_cache_dtype=cache_dtype,
            q_data_type=config.dtype,
            dsa_decode_impl=get_exec().kernel.dsa_decode_backend,
            dsa_prefill_impl=get_exec().kernel.dsa_prefill_backend,
            **{"use_mla": True, "k_scale": None, "v_scale": None, "runner_ids": MagicMock()},
            **{"kv_lora_rank": 512, "qk_rope_head_dim": 64, "dsa_index_kpool": 1},
            **{"attn_dcp_size": 1, "dcp_world_size": 1, "dcp_size": 1},
        )
        self.runner = SimpleNamespace(
            **{"model": model, "model_config": config, "device": "cpu", "is_draft_worker": False},
            token_to_kv_pool=self.pool,
            attn_backend=self.backend,
            prefill_attention_backend_str=backend,
            decode_attention_backend_str=backend,
        )

    def _latent_norms(self):
        return self.layer.q_a_layernorm, self.layer.kv_a_layernorm

    def _load(self, name, linear):
        """Only the input's way to the GEMM is under test, so the weights are kept beside it."""
        rows, columns = linear.output_size, linear.input_size
        self.weights[name] = (torch.randn(rows, columns) * columns**-0.5).bfloat16()
        for key, parameter in linear.named_parameters():
            plain = key == "weight" and parameter.element_size() == 2
            scale = 1 / _GLOBAL_SCALE if key == "input_scale" else 1
            parameter.data.copy_(
                self.weights[name] if plain else torch.full(parameter.shape, scale)
            )
        if name in ("fused_qkv_a_proj_with_mqa", "q_b_proj", "indexer.wq_b", "indexer.wk"):
            with (
                patch(f"{_QUANTISERS}.fp8.requant_block_scale_ue8m0_for_deepgemm"),
                patch("flashinfer.block_scale_interleave", torch.flatten),
            ):
                linear.quant_method.process_weights_after_loading(linear)
        elif name == "kv_b_proj" and linear.weight.dtype != torch.uint8:
            linear.weight.data.copy_(self.weights[name])

    def _multiplying(self, name, host):
        """SGLang's own way to the GEMM for input that we quantised, and otherwise 16 bits."""

        def forward(x):
            if not isinstance(x, tuple):
                return x @ self.weights[name].T, None
            self.running = name
            self.quantised_by_us.add(name)
            return host(x)

        return forward

    def fuse(self, settings):
        """Describe the layer as SGLang built it, and prove the hooks over the stand-ins."""
        from mlafuse.hosts.sglang import adapter, describe
        from mlafuse.hosts.sglang.blocks import key_scales

        key_scales.hold_at_one(self.runner, adapter.logger)
        described = describe.describe_runner(self.runner)
        with self._kernels():
            plan = adapter.fuse(self.runner, described, settings)
        self.quantised_by_us.clear()
        return plan

    def _as_mxfp4(self, *_):
        """Only the shapes and dtypes of W_UK, W_UV and their scales."""
        return [torch.zeros(self.layer.num_local_heads, 1, 512, dtype=torch.uint8)] * 4

    def _absorb(self, nope):
        """[tokens, heads, nope] times W_UK, as [heads, tokens, latent]."""
        w_uk = self.weights["kv_b_proj"].unflatten(0, (nope.shape[1], -1))[:, : nope.shape[2]]
        return nope.transpose(0, 1) @ w_uk

    def _pool(self, backend, dtype):
        from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MLATokenToKVPool

        sizes = {"size": 4 * PAGE, "page_size": PAGE, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
        given = sizes | {"dtype": dtype, "layer_num": 1, "device": "cpu"}
        if backend != "dsa":
            return MLATokenToKVPool(**given, enable_memory_saver=False)
        from sglang.srt.runtime_context import get_exec, get_platform
        from sglang.srt.utils.aiter import use_aiter

        if get_platform().is_hip and not use_aiter():
            given["page_size"] = 1
        scaled = get_exec().kernel.dsa_decode_backend.startswith("flash")
        row = 656 if scaled and dtype.itemsize == 1 else 576
        return DSATokenToKVPool(
            **given, enable_memory_saver=False, index_head_dim=128, kv_cache_dim=row
        )

    def _gemm(self, place, name, *arguments, **options):
        form = Activation.parse(name)
        values = arguments[0] if arguments else options["XQ"]
        scales = options[place] if isinstance(place, str) else arguments[place]
        if scales.dtype == torch.int32:  # DeepGEMM on Blackwell
            form = Activation.parse("fp8-group128:packed:ue8m0")
        elif form.layout == "column":
            scales = scales.as_strided(scales.shape, (1, len(scales)))
        elif name == "mxfp8:swizzled":
            assert scales.dim() == 1
            scales = scales.view(-len(values) % 128 + len(values), -1)
        elif name == "nvfp4:swizzled":
            assert scales.dtype == torch.uint8
            scales = scales.view(torch.float8_e4m3fn).float() / _GLOBAL_SCALE
        product = dequantise(values, scales, form).bfloat16() @ self.weights[self.running].T
        return arguments[5].copy_(product) if name == "mxfp4" else product

    def _write(self, buffer, slots, latent, rope, *_, **__):
        self.writes["host"] += 1
        rows = torch.cat([latent, rope], -1)
        if rows.dtype != buffer.dtype:
            rows = rows.to(self.pool.dtype).view(buffer.dtype)
        buffer[slots] = rows.view(len(slots), 1, -1)

    @contextlib.contextmanager
    def _kernels(self):
        from sglang.srt.mem_cache import memory_pool

        replacements = [
            (memory_pool, "set_mla_kv_buffer_dcp_sharded_triton", self._write),
            (memory_pool, "set_mla_kv_buffer_triton_fp8_quant", self._write),
            *(
                (linear, "forward", self._multiplying(name, linear.forward))
                for name, linear in self.layer.named_modules()
                if name in self.weights
            ),
            *(
                (sys.modules.get(f"{_QUANTISERS}.{module}", self), name, self._gemm_for(*reads))
                for module, gemms in _GEMMS.items()
                for name, *reads in gemms
            ),
            (sys.modules[f"{_QUANTISERS}.fp8_utils"], "smallm_fp8_gemm_supported", lambda *_: 0),
            (sys.modules[f"{_QUANTISERS}.fp8_utils"], "_deepgemm_packed_input_valid", _is_packed),
            (sys.modules[self.host], "concat_mla_absorb_q_general", lambda *q: torch.cat(q, -1)),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, replacement in replacements:
                stack.enter_context(patch.object(owner, name, replacement, create=True))
            for stand_in in sglang_kernels.stand_ins(self.decoder, self._absorb):
                stack.enter_context(stand_in)
            yield

    @contextlib.contextmanager
    def serving(self):
        """The stand-ins and a forward context, in which the back end stops before its kernel."""
        from sglang.srt.mem_cache.kv.router import KVLayer
        from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

        store = reference.scatter

        def counted(*arguments):
            self.writes["ours"] += 1
            store(*arguments)

        def reached(*_):
            frame = sys._getframe(1)
            while frame.f_locals.get("self") is not self.backend or "q" not in frame.f_locals:
                frame = frame.f_back
            raise Reached(frame.f_locals)

        with (
            torch.no_grad(),
            self._kernels(),
            patch.object(KVLayer, "key", reached),
            patch.object(reference, "scatter", counted),
            patch.object(self.layer.indexer or self, "forward", lambda **_: None, create=True),
            forward_context(ForwardContext(self.backend)),
        ):
            yield

    def _gemm_for(self, place, form):
        return lambda *arguments, **options: self._gemm(place, form, *arguments, **options)

    def batch(self, mode):
        from sglang.srt.layers.layer_boundary.residual import batch as residuals
        from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

        lengths, slots = torch.tensor(POSITIONS) + 1, torch.tensor(SLOTS)
        batch = ForwardBatch(
            forward_mode=ForwardMode[mode],
            batch_size=len(SLOTS),
            **{"input_ids": slots, "req_pool_indices": slots, "out_cache_loc": slots},
            **{"seq_lens": lengths, "seq_lens_cpu": lengths, "seq_lens_sum": int(lengths.sum())},
            positions=lengths - 1,
            extend_prefix_lens_cpu=[0] * len(SLOTS),
        )
        residuals.start(batch)
        return batch

    def _expected(self, hidden):
        """The latents, the query, and the cache's rows."""
        layer, weights = self.layer, self.weights

        def norm(x, module):
            return sglang_kernels.norm(x, module.weight, module.variance_epsilon)

        latents = (
            norm(hidden, self.decoder.input_layernorm) @ weights["fused_qkv_a_proj_with_mqa"].T
        )
        q_latent, latent, rope = latents.split([layer.q_lora_rank, 512, 64], -1)
        query = norm(q_latent, layer.q_a_layernorm) @ weights["q_b_proj"].T
        nope, rotated = query.unflatten(1, (layer.num_local_heads, -1)).tensor_split([-64], -1)
        rows = norm(latent, layer.kv_a_layernorm), _rotated(rope[:, None], layer.rotary_emb)[:, 0]
        return latents, (nope, _rotated(rotated, layer.rotary_emb)), rows

    def _hidden(self):
        size = len(SLOTS), self.layer.hidden_size
        return torch.randn(size, generator=torch.Generator().manual_seed(1)).bfloat16()

    def results(self, mode, only_latents=False):
        """The A projection's output, the attention kernel's query, and the cache's rows."""
        from sglang.srt.layers.layer_boundary import get_attn_tp_context

        batch, cache = self.batch(mode), self.pool.get_key_buffer(0)
        self.writes.clear()
        cache.view(torch.uint8).zero_()
        with self.serving():
            form = self.decoder._resolve_gfx95_quant_format()
            normed = self.decoder.attn_boundary.prepare(self._hidden(), batch, quant_format=form)
            found = {"latents": get_attn_tp_context().fetch_qkv_latent().clone()}
            if only_latents:
                return found
            query = self._query(normed, batch)
        if cache.shape[-1] == CacheLayout.DS_MLA.row_bytes(512, 64):
            latent, rope = read_cache(cache.view(torch.uint8), CacheLayout.DS_MLA, 512)
        else:
            latent, rope = read_cache(cache, CacheLayout.PLAIN, 512)
        found |= {"query": query[..., :-64], "rotated": query[..., -64:]}
        return found | {"latent": latent[SLOTS], "rope": rope[SLOTS]}

    @torch.no_grad()
    def errors(self, mode, only_latents=False):
        """How far each result lies from plain arithmetic, and who wrote the cache how often."""
        found = self.results(mode, only_latents)
        latents, (nope, rotated), (latent, rope) = self._expected(self._hidden())
        if "query" in found and found["query"].shape[-1] == 512:
            nope = self._absorb(nope).transpose(0, 1)
        want = {"latents": latents, "query": nope, "rotated": rotated}
        want |= {"latent": latent, "rope": rope}
        return {name: relative_error(found[name], want[name]) for name in found}, dict(self.writes)

    def _query(self, normed, batch):
        """What the attention kernel is given."""
        state = self.layer.forward_prepare(batch.positions, normed, batch, None)
        if state[1].name.startswith("MHA"):  # Its core stores nothing and reads no cache.
            return state[-1][0]
        try:
            self.layer.forward_core(state)
        except Reached as stop:
            (names,) = stop.args
        query = names["q"] if names.get("query") is None else names["query"]
        if query.numel() == len(SLOTS) * self.layer.num_local_heads * 512:
            return torch.cat([query.float(), names["q_rope"].float()], -1)
        return query.reshape(len(SLOTS), -1, 576).float()
