"""Faults that give one of our ops a wrong keyword argument."""

from unittest.mock import patch

# Name: the op, the argument, and what becomes of its value.
FAULTS = {
    "routed scale": ("int4_moe_block", "routing", lambda it: it._replace(scale=1.25 * it.scale)),
    "token ids": ("mxfp4_moe_block", "input_ids", lambda ids: ids // 2),
    "softmax scale": ("window_attention", "softmax_scale", lambda scale: 2 * scale),
}


def planted(fault):
    """A context in which the op has this fault."""
    from mlafuse import ops

    name, option, change = FAULTS[fault]
    op = getattr(ops, name)

    def broken(*args, **options):
        if options.get(option) is not None:  # Only a layer that routes by them is given the ids.
            options[option] = change(options[option])
        return op(*args, **options)

    return patch.object(ops, name, broken)


def plant(fault):
    """The same for the rest of the process."""
    planted(fault).start()


def with_fault(llm, fault, script):
    """`script(llm)` in a vLLM engine that runs eagerly."""
    with planted(fault):
        return script(llm)
