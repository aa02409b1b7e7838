"""Teacher forcing for sparse models, with contexts of several times the 2,048 selected tokens.
These functions run in the engine's process."""

import random
from unittest.mock import patch

import index_faults
from teacher_forcing import forced_scores, log_probabilities, with_fault

LONGEST = 8000
# vLLM does not compile these models, so this is what makes a second stock engine differ.
PYTORCH_NORMS = {"ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}}
_ROWS, _DECODES = 32, 16


def results(llm):
    """Log-probabilities, and which tokens the last layer selected: at the start of a late chunk,
    and in decode steps."""
    from vllm import SamplingParams

    found = log_probabilities(llm, LONGEST)
    prompt = random.Random(1).choices(range(llm.model_config.get_vocab_size()), k=LONGEST)
    sampling = SamplingParams(max_tokens=1, detokenize=False)
    llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    found["selection"], found["decode selection"] = _selected(llm, _ROWS), []
    for token in range(_DECODES):
        forced_scores(llm, [prompt], [[token] * 2])
        found["decode selection"] += _selected(llm, 1)
    return found


def _selected(llm, count):
    """For the last step's first tokens, whether each position is in their selection."""
    [rows] = llm.apply_model(lambda model: model.model.topk_indices_buffer[:count].tolist())
    rows = [set(row) for row in rows]
    assert all(len(row) == 2048 and min(row) >= 0 and max(row) > 4096 for row in rows)
    return [int(i in row) for row in rows for i in range(LONGEST)]


def with_sparse_fault(llm, fault):
    """The same with one op broken on purpose, in an engine that runs eagerly."""
    from mlafuse import ops

    indexer = ops.indexer

    def wrong_style(*args, neox, **options):
        return indexer(*args, neox=not neox, **options)

    def another_heads_scale(*args, **options):
        query, weights = indexer(*args, **options)
        return query, weights.roll(1, 1)

    if fault == "projected indexer":
        with index_faults.planted("RoPE style"):
            return results(llm)
    broken = {"indexer rope": wrong_style, "indexer scale": another_heads_scale}.get(fault)
    if not broken:
        return with_fault(llm, fault, LONGEST)
    with patch.object(ops, "indexer", broken):
        return results(llm)
