"""Guards: from a description of layers, GPU and host to decisions, each with its reason."""

from mlafuse.plan.decisions import Decision, LayerPlan, MoeChoice, Plan
from mlafuse.plan.facts import Cache, Kernels, Launch, Layer, Mla, Obstacle, Projection
from mlafuse.plan.guards import decide

__all__ = [
    "Cache",
    "Decision",
    "Kernels",
    "Launch",
    "Layer",
    "LayerPlan",
    "Mla",
    "MoeChoice",
    "Obstacle",
    "Plan",
    "Projection",
    "decide",
]
