"""SGLang's real layers, pool and back end of DeepSeek-V4, on the CPU while posing as an H100.

The back end builds its own lists of slots. The compressors' kernels, the indexer's scoring and, by
default, the experts are recorded instead of run.
"""

import contextlib
from types import SimpleNamespace
from unittest.mock import patch

import torch

import sglang_posing
import sglang_v4_kernels
from configs import windowed, write
from mlafuse.fusions.window_attention.trial import random_pages
from mlafuse.runtime.scratch import Scratch
from ordered_streams import Order, Stream
from whole_step import fills

PAGE, CONTEXT, REQUESTS, DRAFTED = 256, 2304, 3, 4
_YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256}
# What SGLang reads of a published config, and `configs.V4` leaves to vLLM's defaults.
_PUBLISHED = {
    **{"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "num_key_value_heads": 1},
    **{"index_topk": 512, "index_head_dim": 128, "compress_rope_theta": 160000},
    **{"num_hash_layers": 0, "sliding_window": 128, "rope_scaling": _YARN},
}


def pose():
    """Call it before importing SGLang."""
    sglang_posing.pose_as("sm90")
    sglang_v4_kernels.install()
    from sglang.srt.models import deepseek_v4

    # For the CPU, SGLang has only YaRN's table. For another device, it would put that one there.
    make = deepseek_v4.get_rope_wrapper
    deepseek_v4.get_rope_wrapper = lambda **given: make(
        **given | {"device": "cpu" if given["rope_scaling"] else "cuda"}
    )


def build(folder, *ratios, most_tokens=8, experts="marlin", **changes):
    """A model runner, as far as mlafuse and the back end read one. It has no weights yet."""
    from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
    from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
    from sglang.srt.models.deepseek_v4 import DeepseekV4ForCausalLM
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    write(folder, windowed(*ratios, **_PUBLISHED | changes))
    sglang_posing.start(
        attention_backend="dsv4",
        moe_runner_backend=experts,
        dsa_topk_backend="torch",
        speculative_num_draft_tokens=DRAFTED,
        chunked_prefill_size=most_tokens,
        max_running_requests=REQUESTS,
    )
    with patch("torch.get_device_module", return_value=SimpleNamespace(Stream=Stream)):
        config, model = sglang_posing.build(folder, DeepseekV4ForCausalLM)
    config.context_len = CONTEXT
    runner = SimpleNamespace(
        **{"model": model, "model_config": config, "device": "cpu", "is_draft_worker": False},
        **{"prefill_attention_backend_str": "dsv4", "decode_attention_backend_str": "dsv4"},
        **{"page_size": PAGE, "hisparse_coordinator": None},
        spec_algorithm=SpeculativeAlgorithm.NONE,
        token_to_kv_pool=_pool(ratios),
        req_to_token_pool=ReqToTokenPool(REQUESTS, CONTEXT, "cpu", enable_memory_saver=False),
    )
    runner.attn_backend = DeepseekV4AttnBackend(runner)
    return runner


def _pool(ratios):
    from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool

    slots = REQUESTS * CONTEXT
    return DeepSeekV4TokenToKVPool(
        max_num_reqs=REQUESTS,
        **{"swa_size": slots, "c4_size": slots // 4, "c128_size": slots // 128},
        **{"c4_state_pool_size": 8, "c128_state_pool_size": 0},
        **{"c4_state_dtype": torch.float32, "c128_state_dtype": torch.float32},
        **{"page_size": PAGE, "swa_page_size": PAGE, "dtype": torch.float8_e4m3fn},
        **{"qk_nope_head_dim": 448, "qk_rope_head_dim": 64, "indexer_head_dim": 128},
        **{"layer_num": len(ratios), "compression_ratios": list(ratios)},
        **{"device": "cpu", "enable_memory_saver": False},
    )


def load(runner):
    """Seeded weights that keep activations near unit size, and requests on scattered pages."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in runner.model.model.named_parameters():
        if ".mlp." not in name:
            fill(name, parameter.data, generator)
    runner.model.post_load_weights()
    for layer in runner.model.model.layers:
        for linear in filter(lambda it: hasattr(it, "output_size"), layer.self_attn.modules()):
            linear.quant_method.process_weights_after_loading(linear)
    pages = torch.randperm(REQUESTS * CONTEXT // PAGE, generator=generator) + 1
    slots = (pages[:, None] * PAGE + torch.arange(PAGE)).flatten()
    runner.req_to_token_pool.req_to_token[1:] = slots.view(REQUESTS, CONTEXT)
    # The window's pages lie elsewhere than the request's own, but for the page of padding.
    runner.token_to_kv_pool.register_mapping(torch.cat([torch.arange(PAGE), slots]))
    return runner


def fill(name, tensor, generator):
    if tensor.dtype == torch.float8_e4m3fn:
        fills.fp8(tensor, generator)
    elif name.endswith("weight_scale_inv"):
        fills.scales(tensor, generator, mean=(128 * tensor.shape[1]) ** -0.5 / fills.FP8_SPREAD)
    elif tensor.dim() < 2:
        tensor.uniform_(0.5, 1.5, generator=generator)
    else:
        spread = 1 if "embed" in name else tensor.shape[1] ** -0.5
        tensor.copy_(torch.randn(tensor.shape, generator=generator) * spread)


def _fill_caches(pool):
    scratch = Scratch(torch.device("cpu"), torch.bfloat16, torch.float8_e4m3fn)
    pooled = (item.compress_kv_pool for item in pool.layer_mapping)
    for part in filter(None, (pool.swa_kv_pool, *pooled)):
        for buffer in part.kv_buffer:
            rows = random_pages(scratch, pages=len(buffer), page_size=part.page_size).flatten(1)
            buffer[:, : rows.shape[1]] = rows


def _batch(runner, mode, lengths):
    """A request for each of `lengths`. One of 0 is a graph's padding."""
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

    new, cached = DRAFTED if mode == "TARGET_VERIFY" else 1, torch.tensor(lengths)
    requests = (torch.arange(len(lengths)) % REQUESTS + 1) * (cached > 0)
    positions = (cached[:, None] + torch.arange(new)).flatten()
    table = runner.req_to_token_pool.req_to_token
    seq_lens = cached + (mode == "DECODE")
    return ForwardBatch(
        forward_mode=ForwardMode[mode],
        batch_size=len(lengths),
        input_ids=torch.arange(len(positions)),
        req_pool_indices=requests,
        **{"seq_lens": seq_lens, "seq_lens_cpu": seq_lens, "seq_lens_sum": int(seq_lens.sum())},
        out_cache_loc=table[requests.repeat_interleave(new), positions].long(),
        positions=positions,
    )


def step(runner, mode, lengths, *, capturing=False, with_experts=False):
    """What each layer's attention returns and what its recorded steps are given, by name.

    The second result is the `Order` of those steps.
    """
    import deep_gemm
    from sglang.kernels.ops.attention import dsv4
    from sglang.srt.layers.attention import deepseek_v4_backend
    from sglang.srt.layers.attention.dsv4 import compressor_v2
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
    from sglang.srt.model_executor.runner import model_capture_mode

    from mlafuse import ops

    backend, model, order, seen = runner.attn_backend, runner.model.model, Order(), {}
    batch, running = _batch(runner, mode, lengths), SimpleNamespace(layer=None)

    def note(name, given=None):
        order.note(f"{name} {running.layer}")
        if given is not None:
            seen[f"{name} {running.layer}"] = given.float().clone()

    def noting(owner, name):
        function = getattr(owner, name)

        def call(*given, **options):
            note(name)
            return function(*given, **options)

        return patch.object(owner, name, call)

    def compress(kv_score_input, head_dim, **_):
        note(f"compress {head_dim}", kv_score_input)

    def score(query, cache, weights, lengths, table, schedule, width, clean):
        note("score", query[:, 0].float() * weights[..., None])
        return torch.arange(width).float().sin().repeat(len(query), 1)

    def experts(x, *_, **__):
        note("experts", x)
        return x.roll(1, 1)

    _fill_caches(runner.token_to_kv_pool)
    with contextlib.ExitStack() as stack:
        for index, layer in enumerate(model.layers):
            for hook in (
                layer.register_forward_pre_hook(lambda *_, at=index: setattr(running, "layer", at)),
                layer.self_attn.register_forward_hook(lambda _, __, out: note("attention", out)),
            ):
                stack.callback(hook.remove)
            if not with_experts:
                stack.enter_context(patch.object(layer.mlp, "forward", experts))
        for context in (
            *(noting(ops, name) for name in ("input_projections", "window_query")),
            noting(ops, "window_attention"),
            patch.object(deepseek_v4_backend, "create_paged_compressor_data"),
            patch.object(dsv4, "get_paged_mqa_logits_metadata", lambda lengths, *_: lengths),
            patch.object(compressor_v2, "compress_forward", compress),
            patch.object(compressor_v2, "compress_norm_rope_store"),
            patch.object(deep_gemm, "fp8_paged_mqa_logits", score),
            patch.object(model, "hc_head", lambda streams, *_: streams.sum(1)),
            forward_context(ForwardContext(backend)),
            order.installed(),
            *[model_capture_mode()] * capturing,
        ):
            stack.enter_context(context)
        backend.init_forward_metadata(batch)
        _, seen["residual"] = model(batch.input_ids, batch.positions, batch)
    return seen, order
