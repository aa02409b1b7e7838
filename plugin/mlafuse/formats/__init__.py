"""Activation formats, cache layouts and attention shapes, as frozen values."""

from mlafuse.formats.activation import Activation, Quant, Rule, ScaleLayout
from mlafuse.formats.cache import CacheLayout, Ownership, PageLayout
from mlafuse.formats.shape import MlaShape

__all__ = [
    "Activation",
    "CacheLayout",
    "MlaShape",
    "Ownership",
    "PageLayout",
    "Quant",
    "Rule",
    "ScaleLayout",
]
