"""Wrong arguments for DeepSeek-V4's ops, which either host's proof must notice."""

from unittest.mock import patch

from mlafuse import ops
from mlafuse.fusions import Fusion


def _swap_streams(x, residual, post_mix, res_mix, **options):
    return (x, residual, post_mix, res_mix.mT.contiguous()), options


def changing(name, change):
    return lambda *given, **options: (given, options | {name: change(options[name])})


# Name: the op, what is done to its arguments, and the fusion that must stand down.
FAULTS = {
    "a transposed mix": ("hyper_connection", _swap_streams, Fusion.HYPER_CONNECTION),
    "no sink": ("window_attention", changing("sinks", lambda s: s - 9), Fusion.WINDOW_ATTENTION),
}


def planted(faults):
    """A context in which the ops have all of these at once."""

    def faulty(op, change):
        def call(*given, **options):
            given, options = change(*given, **options)
            return op(*given, **options)

        return call

    changed = {name: faulty(getattr(ops, name), change) for name, change, _ in faults.values()}
    return patch.multiple(ops, **changed)
