"""Activation formats, cache layouts and attention shapes, as frozen values."""

from mlafuse.formats.activation import Activation, Quant, Rule, ScaleLayout
from mlafuse.formats.cache import CacheLayout, Ownership, PageLayout
from mlafuse.formats.shape import MlaShape
from mlafuse.formats.windowed import WindowedShape

__all__ = [
    "Activation",
    "CacheLayout",
    "MlaShape",
    "Ownership",
    "PageLayout",
    "Quant",
    "Rule",
    "ScaleLayout",
    "WindowedShape",
]
