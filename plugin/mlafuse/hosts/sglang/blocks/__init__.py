"""Describes and hooks each kind of block in a model that SGLang has built."""
