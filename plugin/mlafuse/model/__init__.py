"""A model as frozen values: its layers as blocks, its family, and its checkpoint."""
