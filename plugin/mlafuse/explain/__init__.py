"""Predict a plan from config files, with no GPU, torch or host."""

from mlafuse.explain.options import Options
from mlafuse.explain.prediction import Explanation, explain

__all__ = ["Explanation", "Options", "explain"]
