"""The start-up check: each kernel against its reference, and each fused path against the host."""
