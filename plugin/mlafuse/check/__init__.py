"""Proof on this machine: each chosen kernel at start-up, and a whole layer for `mlafuse check`."""
