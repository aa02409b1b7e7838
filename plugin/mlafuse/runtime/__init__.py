"""Defines an op, chooses its back end and loads the native library. It names no op."""
