"""Whole steps of one rank of a published model, in real engines. See docs/benchmarks.md."""
