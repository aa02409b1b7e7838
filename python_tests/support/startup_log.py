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
