"""Predict a plan from config files, with no GPU, torch or host."""

from mlafuse.explain.prediction import explain
from mlafuse.hosts.options import Options

__all__ = ["Options", "explain"]
