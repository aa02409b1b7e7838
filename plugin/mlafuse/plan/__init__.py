"""From a description of layers, GPU and host to decisions. It names no fusion and no host."""

from mlafuse.plan.decisions import Decision, LayerPlan, MoeChoice, Plan
from mlafuse.plan.facts import Kernels, Launch
from mlafuse.plan.guards import decide

__all__ = ["Decision", "Kernels", "Launch", "LayerPlan", "MoeChoice", "Plan", "decide"]
