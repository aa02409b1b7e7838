"""What an engine's start-up message says, in either host."""

import re
from collections import Counter


def fused_layers(log):
    """For each fusion, in how many layers it is on."""
    found = Counter()
    for name, layers in re.findall(r"(\w+): fused in (\d+) of", log):
        found[name] += int(layers)
    return found


def assert_fused(log, **layers):
    """Each of these fusions is on in just so many layers."""
    found = fused_layers(log)
    assert {name: found[name] for name in layers} == layers


def assert_around_experts(log, fusions, layers):
    """Each of `fusions` is on in so many layers, unless it is still a preview."""
    assert_fused(log, **{fusion: layers * fusion.spec.has_run for fusion in fusions})
