"""From config files to a model's shape and each projection's quantisation."""

from mlafuse.model.checkpoint.files import Files, Source, read_files
from mlafuse.model.checkpoint.methods import Method, Readers, read_method
from mlafuse.model.checkpoint.model import Model, read_model
from mlafuse.model.checkpoint.modules import LayerModules, Module, layer_modules
from mlafuse.model.checkpoint.schemes import Scheme, Weights

__all__ = [
    "Files",
    "LayerModules",
    "Method",
    "Model",
    "Module",
    "Readers",
    "Scheme",
    "Source",
    "Weights",
    "layer_modules",
    "read_files",
    "read_method",
    "read_model",
]
