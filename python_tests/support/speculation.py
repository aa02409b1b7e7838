"""What a vLLM engine with a draft model computes. `speculated` runs in the engine's process."""

import json
import random

from teacher_forcing import prompt_scores

# Whatever the draft proposes, its first two tokens are accepted and its third is not.
_FORCED = {
    "num_speculative_tokens": 3,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_rates": [1.0, 1.0, 0.0],
}
MTP = {"speculative_config": _FORCED | {"method": "mtp"}}


def eagle3(model):
    """Arguments for a one-layer MLA draft of `model`. Its dummy weights are so small that its
    tokens follow from the target's auxiliary hidden states."""
    config = json.loads((model / "config.json").read_text())
    config.pop("quantization_config", None)
    config |= {"architectures": ["Eagle3DeepseekV3ForCausalLM"], "num_hidden_layers": 1}
    # vLLM takes any draft of the type deepseek_v3 for an MTP layer.
    config |= {"model_type": "deepseek_v2", "num_nextn_predict_layers": 0}
    config["eagle_aux_hidden_state_layer_ids"] = [1, 2, 3]
    folder = model.with_name(f"{model.name}-eagle3")
    folder.mkdir(exist_ok=True)
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps(config))
    draft = {"model": str(folder), "draft_load_config": {"load_format": "dummy"}}
    return {"speculative_config": _FORCED | {"method": "eagle3"} | draft}


def speculated(llm, longest=700, requests=192):
    """Prompts' log-probabilities; how far those of verify steps lie from a prefill of the same
    tokens; and each request's first tokens, which are the target's and two of the draft's."""
    from vllm import SamplingParams

    generator, vocabulary = random.Random(0), llm.model_config.get_vocab_size()
    lengths = [longest, longest // 2, *(5 + i % 23 for i in range(requests))]
    prompts = [generator.choices(range(vocabulary), k=length) for length in lengths]
    options = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "detokenize": False}
    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [SamplingParams(max_tokens=13 - i % 8, **options) for i in range(len(prompts))],
        use_tqdm=False,
    )
    outputs = [request.outputs[0] for request in outputs]
    whole = [[*prompt, *output.token_ids] for prompt, output in zip(prompts, outputs, strict=True)]
    prefill, verify = [], []
    for prompt, output, scores in zip(prompts, outputs, prompt_scores(llm, whole), strict=True):
        prefill += scores[: len(prompt) - 1]
        steps = zip(output.token_ids, output.logprobs, scores[len(prompt) - 1 :], strict=True)
        verify += [abs(step[token].logprob - score) for token, step, score in steps][1:]
    first = [list(output.token_ids[:3]) for output in outputs]
    return {"prefill": prefill, "verify": sum(verify) / len(verify), "first": first}


def other_drafts(one, other):
    """The share of draft tokens that differ, among those that follow the same tokens."""
    pairs = zip(one["first"], other["first"], strict=True)
    compared = [a[i] != b[i] for a, b in pairs for i in (1, 2) if a[:i] == b[:i]]
    return sum(compared) / len(compared)
