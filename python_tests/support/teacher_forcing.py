"""Log-probabilities of fixed tokens in a vLLM engine. These functions run in its process."""

import random
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

from whole_step.traces import read_trace

ARGUMENTS = {"enable_trace_replay": True, "enable_prefix_caching": True}


def prompt_scores(llm, prompts):
    """For each prompt, the log-probability of every token after the first."""
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False
    )
    return [
        [
            step[token].logprob
            for token, step in zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
        ]
        for prompt, output in zip(prompts, outputs, strict=True)
    ]


def forced_scores(llm, starts, forced):
    """The log-probabilities of `forced` after `starts`, and how many of those were cached."""
    from vllm import SamplingParams

    options = {"logprobs": 0, "ignore_eos": True, "detokenize": False}
    decoded = llm.generate(
        [{"prompt_token_ids": start} for start in starts],
        [SamplingParams(max_tokens=len(it), trace_decode_token_ids=it, **options) for it in forced],
        use_tqdm=False,
    )
    assert [list(output.outputs[0].token_ids) for output in decoded] == forced
    scores = [
        step[token].logprob
        for output, tokens in zip(decoded, forced, strict=True)
        for token, step in zip(tokens, output.outputs[0].logprobs, strict=True)
    ]
    return scores, sum(output.num_cached_tokens for output in decoded)


def log_probabilities(llm, longest=700, requests=40, evict=False):
    """Prompts are chunked and join batches that already decode; requests end at different steps,
    so batches are padded; most of them find their prefix in the cache. With `evict`, they can find
    it only through a KV connector."""
    from vllm import SamplingParams

    generator, vocabulary = random.Random(0), llm.model_config.get_vocab_size()

    def tokens(count):
        return generator.choices(range(vocabulary), k=count)

    llm.reset_prefix_cache(reset_connector=evict)
    prompts = [tokens(length) for length in (5, longest, longest // 9, longest // 2, 19)]
    prefill = [score for scores in prompt_scores(llm, prompts) for score in scores]
    if evict:  # Steps go by until the connector has finished with the blocks.
        assert any(prompt_scores(llm, [[1, 2]]) and llm.reset_prefix_cache() for _ in range(50))
        [restored] = llm.generate(
            {"prompt_token_ids": prompts[1]},
            SamplingParams(max_tokens=1, detokenize=False),
            use_tqdm=False,
        )
        assert restored.num_cached_tokens > longest * 3 // 4

    def decode(requests):
        forced = [tokens(6 + 2 * i) for i in range(requests)]
        starts = [prompts[1][: i % 4 * longest // 4] + tokens(3 + i) for i in range(requests)]
        return forced_scores(llm, starts, forced)

    scores, cached = decode(requests)
    # Batches that fused projections take would be outweighed among the others.
    small = decode(16)[0] if requests > 16 else scores
    return {"prefill": prefill, "decode": scores, "small": small, "cached": cached}


def continued(llm):
    """Forced continuations of prompts that a KV connector may hold, with 215 tokens in all."""
    generator, vocabulary = random.Random(1), range(llm.model_config.get_vocab_size())
    starts = [generator.choices(vocabulary, k=length) for length in (70, 45, 100)]
    scores, cached = forced_scores(llm, starts, [start[:24] for start in starts])
    return {"decode": scores, "cached": cached}


def with_lora(llm, folder, *sizes):
    """`log_probabilities` under the adapter in `folder`."""
    from vllm.lora.request import LoRARequest

    generate = partial(llm.generate, lora_request=LoRARequest("adapter", 1, str(folder)))
    with patch.object(llm, "generate", generate):
        return log_probabilities(llm, *sizes)


def stay_idle(llm):
    """A data-parallel rank without requests, which must still run the others' steps."""
    while True:
        if llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()


def biased_scores(llm, requests):
    """For each of `load`'s requests, its forced token's log-probability at every step."""
    from vllm import SamplingParams

    options = {"temperature": 0, "logprobs": 0, "detokenize": False}
    outputs = llm.generate(
        [{"prompt_token_ids": request.prompt} for request in requests],
        [
            SamplingParams(max_tokens=it.steps, logit_bias={it.forced: 100}, **options)
            for it in requests
        ],
        use_tqdm=False,
    )
    return [
        [step[request.forced].logprob for step in output.outputs[0].logprobs]
        for request, output in zip(requests, outputs, strict=True)
    ]


def with_fault(llm, fault, *sizes):
    """The same with one op broken on purpose, in an engine that runs eagerly."""
    from mlafuse import ops

    norm_quant, rope_store, decode_prologue = ops.norm_quant, ops.rope_store, ops.decode_prologue

    def wrong_small_style(*args, neox, **options):
        decode_prologue(*args, neox=not neox, **options)

    def wrong_style(*args, neox, **options):
        rope_store(*args, neox=not neox, **options)

    def wrong_cache_scale(*args, scale, **options):
        rope_store(*args, scale=scale * 1.5, **options)

    def wrong_activation_scale(*args, **options):
        values, scales, *rest = norm_quant(*args, **options)
        return values, scales.mul_(1.25), *rest

    name, broken = {
        "rope": ("rope_store", wrong_style),
        "projections": ("decode_prologue", wrong_small_style),
        "cache scale": ("rope_store", wrong_cache_scale),
        "activation scale": ("norm_quant", wrong_activation_scale),
    }[fault]
    with patch.object(ops, name, broken):
        return log_probabilities(llm, *sizes)


def sleep_and_wake(llm, weights=None):
    """With a checkpoint's folder as `weights`, the old ones are dropped and those are loaded."""
    # vLLM insists that free memory has grown, which other engines on the GPU can spoil.
    with patch("torch.accelerator.get_memory_info", return_value=(1 << 35, 1 << 36)):
        llm.sleep(level=2 if weights else 1)
    llm.wake_up(["weights"])
    if weights:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(weights)})
    llm.wake_up(["kv_cache"])


def launches(llm):
    """How often each of our kernels runs in one prefill."""
    import torch
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=1, detokenize=False)
    prompt = list(range(llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens - 1))
    llm.reset_prefix_cache()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(file))
        names = [kernel.name for kernel in read_trace(file, categories=["kernel"])]
    ops = ("norm_quant", "rope_store", "concat_k")
    return {op: sum(f"mlafuse::{op}_kernel" in name for name in names) for op in ops}


def distance(one, other, phase):
    """The mean absolute difference."""
    return sum(abs(a - b) for a, b in zip(one[phase], other[phase], strict=True)) / len(one[phase])
