"""Teacher-forced log-probabilities from an SGLang engine, by every way through an MLA layer."""

import re
from collections import Counter
from unittest.mock import patch

import torch

from mlafuse.explain.options import Options
from mlafuse.explain.prediction import explain
from mlafuse.settings import Settings

# Name: requests, cached tokens that they share, tokens of their own. They suit the graph sizes.
CASES = {
    "one request in graphs": (1, 0, 200),
    "padded graphs": (6, 0, 40),
    "no graphs, and a shared prefix": (72, 64, 14),
    "no graphs, and no prefix": (72, 0, 14),
    "a long prompt in chunks": (1, 0, 9216),
}
PHASES = ("prefill", "decode")
_STEPS, _PROBES = 24, 64


def log_probabilities(engine, cases=CASES, vocabulary=4096):
    """By case and phase. A bias forces each request's output, whatever the model makes of it."""
    generator, results = torch.Generator().manual_seed(0), {}

    def tokens(*size):
        return torch.randint(_PROBES, vocabulary, size, generator=generator).tolist()

    for case, (requests, shared, own) in cases.items():
        prefix, forced = tokens(shared), tokens(requests)
        if prefix:
            engine.generate(input_ids=prefix, sampling_params={"max_new_tokens": 1})
        sampling = {"temperature": 0, "max_new_tokens": _STEPS + 1, "ignore_eos": True}
        replies = engine.generate(
            input_ids=[prefix + each for each in tokens(requests, own)],
            sampling_params=[sampling | {"logit_bias": {str(each): 30}} for each in forced],
            return_logprob=True,
            logprob_start_len=shared + max(own - 256, 0),
            token_ids_logprob=[list(range(_PROBES))] * requests,
        )
        assert [set(each["output_ids"]) for each in replies] == [{each} for each in forced]
        found = [each["meta_info"] for each in replies]
        assert all(each["cached_tokens"] >= shared for each in found)
        prefill = [entry[0] for each in found for entry in each["input_token_logprobs"][1:]]
        # The first output is still prefill's. Normalising over the probes takes the bias out.
        steps = [step for each in found for step in each["output_token_ids_logprobs"][1:]]
        decode = torch.tensor([[entry[0] for entry in step] for step in steps]).log_softmax(1)
        results[case] = {"prefill": prefill, "decode": decode.flatten().tolist()}
    return results


def distances(left, right):
    """The mean absolute difference for each case and phase."""
    return {
        (case, phase): float(
            (torch.tensor(left[case][phase]) - torch.tensor(right[case][phase])).abs().mean()
        )
        for case in left
        for phase in PHASES
    }


def break_rope():
    """Rotate in the other style."""
    from mlafuse import ops

    rope_store = ops.rope_store
    ops.rope_store = lambda *args, neox, **kwargs: rope_store(*args, neox=not neox, **kwargs)


def break_a_scale():
    """Make the q norm's scales half as large again."""
    from mlafuse import ops

    norm_quant = ops.norm_quant

    def broken(x, *args, **kwargs):
        values, scales, *rest = norm_quant(x, *args, **kwargs)
        return values, scales.mul_(1.5) if x.shape[1] == 1536 else scales, *rest

    ops.norm_quant = broken


def fused_layers(log):
    """For each fusion, in how many layers the start-up message says that it is on."""
    found = Counter()
    for name, layers in re.findall(r"(\w+): fused in (\d+) of", log):
        found[name] += int(layers)
    return found


def predicted_layers(folder, gpu, arguments, **settings):
    """The same, as `mlafuse explain` has it for an engine with these arguments."""
    known = {key: arguments[key] for key in arguments.keys() & vars(Options()).keys()}
    with patch("mlafuse.plan.sglang.UNPROVEN", ()):
        plan = explain(str(folder), gpu, Options("sglang", **known), Settings(**settings)).plan
    return Counter(
        name for layer in plan.layers for name, it in layer.fusions.items() if it.enabled
    )
