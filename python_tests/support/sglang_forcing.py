"""Teacher-forced log-probabilities from an SGLang engine, by every way through an MLA layer."""

import json
import os
from collections import Counter

import torch

import index_faults
import load
from mlafuse.explain.prediction import explain
from mlafuse.hosts.options import Options
from mlafuse.settings import Settings

# Name: requests, cached tokens that they share, tokens of their own. They suit the graph sizes.
CASES = {
    "one request in graphs": (1, 0, 200),
    "padded graphs": (6, 0, 40),
    "no graphs, and a shared prefix": (72, 65, 14),
    "no graphs, and no prefix": (72, 0, 14),
    "a long prompt in chunks": (1, 0, 9216),
}
PHASES = ("prefill", "decode")
_STEPS, _PROBES = 24, 64
# SGLang's arguments that `mlafuse explain` has under another name.
_EXPLAINS = {
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "dcp_size": "decode_context_parallel_size",
    "fp8_gemm_runner_backend": "linear_backend",
    "enable_deterministic_inference": "batch_invariant",
}


def log_probabilities(engine, cases=CASES, vocabulary=4096, evict=0):
    """By case and phase. A bias forces each request's output, whatever the model makes of it.

    `evict` other tokens pass between a prefix and its use, which must then come from the CPU.
    """
    generator, results = torch.Generator().manual_seed(0), {}

    def tokens(*size):
        return torch.randint(_PROBES, vocabulary, size, generator=generator).tolist()

    for case, (requests, shared, own) in cases.items():
        prefix, forced = tokens(shared), tokens(requests)
        if prefix:
            engine.generate(input_ids=prefix, sampling_params={"max_new_tokens": 1})
            for first in range(evict // 128):  # no other prompt starts with a probe
                filler = [first % _PROBES, first // _PROBES] * 64
                engine.generate(input_ids=filler, sampling_params={"max_new_tokens": 1})
        sampling = {"temperature": 0, "max_new_tokens": _STEPS + 1, "ignore_eos": True}
        replies = engine.generate(
            input_ids=[prefix + suffix for suffix in tokens(requests, own)],
            sampling_params=[sampling | {"logit_bias": {str(token): 30}} for token in forced],
            return_logprob=True,
            logprob_start_len=shared + max(own - 256, 0),
            token_ids_logprob=[list(range(_PROBES))] * requests,
        )
        assert [set(reply["output_ids"]) for reply in replies] == [{token} for token in forced]
        found = [reply["meta_info"] for reply in replies]
        # With MTP, a cached token must be followed by the same one.
        # Under DP attention, only one rank has the prefix.
        assert max(info["cached_tokens"] for info in found) >= shared - 1
        if evict and shared:
            assert max(info["cached_tokens_details"]["host"] for info in found) >= shared - 1
        prefill = [entry[0] for info in found for entry in info["input_token_logprobs"][1:]]
        # The first output is still prefill's. Normalising over the probes takes the bias out.
        steps = [step for info in found for step in info["output_token_ids_logprobs"][1:]]
        decode = torch.tensor([[entry[0] for entry in step] for step in steps]).log_softmax(1)
        results[case] = {"prefill": prefill, "decode": decode.flatten().tolist()}
    return results


def under_load(engine, requests, clients, memory_log=None):
    """For `load`'s requests: a probe's log-probability at every step, memory, and what happened."""
    counts = Counter()

    async def send(request):
        sampling = {"temperature": 0, "max_new_tokens": request.steps}
        reply = await engine.async_generate(
            input_ids=request.prompt,
            sampling_params=sampling | {"logit_bias": {str(request.forced): 30}},
            return_logprob=True,
            token_ids_logprob=list(range(8)),
            stream=request.cancelled,
        )
        if request.cancelled:
            stream = reply
            async for reply in stream:
                if not reply["meta_info"]["finish_reason"]:
                    engine.tokenizer_manager.abort_request(reply["meta_info"]["id"])
        found = reply["meta_info"]
        assert set(reply["output_ids"]) <= {request.forced}
        counts["cancelled"] += found["finish_reason"]["type"] == "abort"
        counts["preempted"] += found.get("num_retractions", 0)
        counts["cached tokens"] += found.get("cached_tokens", 0)
        steps = [
            [entry[0] for entry in step] for step in found.get("output_token_ids_logprobs", ())
        ]
        return torch.tensor(steps).view(-1, 8).log_softmax(1)[:, 0].tolist()

    return *engine.loop.run_until_complete(load.run(send, requests, clients, memory_log)), counts


def after_a_reload(engine, folder):
    """The log-probabilities of an engine that has served other weights, and is given `folder`'s."""
    log_probabilities(engine, dict(list(CASES.items())[:2]))
    return _reloaded(engine, folder)


def after_a_sleep(engine, folder):
    """The same with its weights and cache released in between, as an RL trainer has it."""
    log_probabilities(engine, dict(list(CASES.items())[:2]))
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    return _reloaded(engine, folder)


def _reloaded(engine, folder):
    success, message, *_ = engine.update_weights_from_disk(str(folder))
    assert success, message
    engine.flush_cache()
    return log_probabilities(engine)


def steer_drafts():
    """Note what the draft model proposes, then have the target verify two tokens that it accepts.

    A request's output is one token throughout, so that token and a position name a step.
    """
    from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker

    draft = EagleDraftWorker.draft

    def steered(self, batch, **options):
        proposal = draft(self, batch, **options)
        if not batch.forward_mode.is_idle():
            tokens = proposal.draft_token.view(len(batch.reqs), -1)
            steps = zip(
                proposal.positions[:: tokens.shape[1]].tolist(), tokens.tolist(), strict=True
            )
            with open(os.environ["DRAFTS"], "a") as file:
                file.writelines(json.dumps([at, *drafts]) + "\n" for at, drafts in steps)
            tokens[:, 1:3] = tokens[:, :1].clone()
        return proposal

    EagleDraftWorker.draft = steered


def read_drafts(file):
    """What `steer_drafts` noted, by step."""
    steps = map(json.loads, file.read_text().splitlines())
    return {(at, token): drafts for at, token, *drafts in steps}


def disagreement(left, right):
    """For each draft position, the share of steps at which two engines proposed other tokens."""
    steps = sorted(left.keys() & right.keys())
    assert len(steps) > 0.8 * len(left)
    one, other = (torch.tensor([side[step] for step in steps]) for side in (left, right))
    return (one != other).float().mean(0).tolist()


def distances(left, right):
    """The mean absolute difference for each case and phase."""
    return {
        (case, phase): float(
            (torch.tensor(left[case][phase]) - torch.tensor(right[case][phase])).abs().mean()
        )
        for case in left
        for phase in PHASES
    }


def break_rope(name):
    """Have the op of this name rotate in the other style."""
    from mlafuse import ops

    op = getattr(ops, name)
    setattr(ops, name, lambda *args, neox, **kwargs: op(*args, neox=not neox, **kwargs))


def break_the_projected_indexer():
    """Have the indexer inside `decode_prologue` rotate in the other style."""
    index_faults.planted("RoPE style").start()


def break_a_scale():
    """Make the q norm's scales half as large again."""
    from mlafuse import ops

    norm_quant = ops.norm_quant

    def broken(x, *args, **kwargs):
        values, scales, *rest = norm_quant(x, *args, **kwargs)
        return values, scales.mul_(1.5) if x.shape[1] == 1536 else scales, *rest

    ops.norm_quant = broken


def predicted_layers(folder, gpu, arguments, **settings):
    """For each fusion, in how many layers `mlafuse explain` has it on with these arguments."""
    named = {_EXPLAINS.get(key, key): value for key, value in arguments.items()}
    known = {key: named[key] for key in named.keys() & vars(Options()).keys()}
    known = {key: it.lower() if isinstance(it, str) else it for key, it in known.items()}
    plan = explain(str(folder), gpu, Options("sglang", **known), Settings(**settings)).plan
    built = [it for it in plan.layers if "speculative_algorithm" in known or not it.layer.draft]
    return Counter(name for layer in built for name, it in layer.fusions.items() if it.enabled)
