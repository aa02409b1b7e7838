"""Teacher forcing for DeepSeek-V4. These functions run in a vLLM engine's process."""

import random

from speculation import in_small_batches, rescored, speculated
from teacher_forcing import forced_scores, log_probabilities

LONGEST = 4224
# Decoding after prompts of these lengths crosses the first row of C4, the window and the first
# row of C128, the end of a page, the 512 rows of C4 that are selected, and a row of C128 far on.
_STARTS = (2, 116, 244, 2040, LONGEST - 12)
_STEPS = 32
_SELECTED, _RATIO, _SELECTIONS = 512, 4, 16


def _tokens(llm, generator, count):
    return generator.choices(range(llm.model_config.get_vocab_size()), k=count)


def edges(llm):
    """Decode steps across each edge: a request at a time, and all of them together."""
    generator = random.Random(3)
    starts = [_tokens(llm, generator, length) for length in _STARTS]
    forced = [_tokens(llm, generator, _STEPS) for _ in starts]
    llm.reset_prefix_cache()
    alone = [
        score
        for start, tokens in zip(starts, forced, strict=True)
        for score in forced_scores(llm, [start], [tokens])[0]
    ]
    return {"edges alone": alone, "edges together": forced_scores(llm, starts, forced)[0]}


def selections(llm):
    """For some decode steps, whether each pooled row is among those that the indexer selected."""
    prompt, found = _tokens(llm, random.Random(4), LONGEST), []
    for token in range(_SELECTIONS):
        forced_scores(llm, [prompt], [[token] * 2])
        [rows] = llm.apply_model(lambda model: set(model.model.topk_indices_buffer[0].tolist()))
        assert len(rows) == _SELECTED and min(rows) >= 0 and max(rows) > _SELECTED
        found += [int(row in rows) for row in range(LONGEST // _RATIO)]
    return found


def results(llm):
    """By phase, what an engine without a draft model computes."""
    return log_probabilities(llm, LONGEST) | edges(llm) | {"selection": selections(llm)}


def results_with_mtp(llm):
    """By the edge that its longest requests cross, what `rescored` gives. One has drafts too."""
    return {
        "selection's size": speculated(llm, 2044),
        "window": rescored(llm, in_small_batches(llm, 225)),
        "a far row of C128": rescored(llm, in_small_batches(llm, 2170)),
    }
