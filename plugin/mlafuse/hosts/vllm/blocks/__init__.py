"""Describes and hooks each kind of block in a model that vLLM has built."""
