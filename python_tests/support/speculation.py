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


def _generated(llm, lengths, generator):
    """For random prompts of these lengths: the prompt, the new tokens and their scores."""
    from vllm import SamplingParams

    vocabulary = range(llm.model_config.get_vocab_size())
    prompts = [generator.choices(vocabulary, k=length) for length in lengths]
    options = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "detokenize": False}
    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [SamplingParams(max_tokens=13 - i % 8, **options) for i in range(len(prompts))],
        use_tqdm=False,
    )
    return [
        (
            prompt,
            list(new.token_ids),
            [it[token].logprob for token, it in zip(new.token_ids, new.logprobs, strict=True)],
        )
        for prompt, new in zip(prompts, (request.outputs[0] for request in outputs), strict=True)
    ]


def in_small_batches(llm, longest):
    """What `_generated` gives for a long request and a short one at a time."""
    generator = random.Random(2)
    batches = ([longest - 7 * turn, 5 + turn] for turn in range(16))
    return [request for lengths in batches for request in _generated(llm, lengths, generator)]


def rescored(llm, generated):
    """The prompts' log-probabilities in a prefill, and how far those of the verify steps lie from
    it. The first new token comes from a prefill itself."""
    prefill, verify = [], []
    wholes = prompt_scores(llm, [prompt + tokens for prompt, tokens, _ in generated])
    for (prompt, _, scores), whole in zip(generated, wholes, strict=True):
        prefill += whole[: len(prompt) - 1]
        verify += [abs(a - b) for a, b in zip(scores[1:], whole[len(prompt) :], strict=True)]
    return {"prefill": prefill, "verify": sum(verify) / len(verify)}


def speculated(llm, longest=700, requests=192):
    """`rescored` by the same engine, and each request's first tokens, which are the target's and
    two of the draft's."""
    lengths = [longest, longest // 2, *(5 + i % 23 for i in range(requests))]
    generated = _generated(llm, lengths, random.Random(0))
    return rescored(llm, generated) | {"first": [tokens[:3] for _, tokens, _ in generated]}


def other_drafts(one, other):
    """The share of draft tokens that differ, among those that follow the same tokens."""
    pairs = zip(one["first"], other["first"], strict=True)
    compared = [a[i] != b[i] for a, b in pairs for i in (1, 2) if a[:i] == b[:i]]
    return sum(compared) / len(compared)
