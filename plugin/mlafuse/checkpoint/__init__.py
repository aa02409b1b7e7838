"""From config files to a model's shape and each projection's quantisation."""

from mlafuse.checkpoint.files import Files, read_files
from mlafuse.checkpoint.methods import Method, read_method
from mlafuse.checkpoint.model import Family, Model, read_model
from mlafuse.checkpoint.modules import LayerModules, Module, layer_modules
from mlafuse.checkpoint.schemes import Scheme, Weights

__all__ = [
    "Family",
    "Files",
    "LayerModules",
    "Method",
    "Model",
    "Module",
    "Scheme",
    "Weights",
    "layer_modules",
    "read_files",
    "read_method",
    "read_model",
]
