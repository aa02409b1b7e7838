"""MiniCPM3, whose config need not give the width of its values."""

from mlafuse.formats import MlaShape
from mlafuse.model.families.base import Family, mla_shape
from mlafuse.model.fields import Field


def _shape(config: Field, heads: int) -> MlaShape:
    return mla_shape(config, heads, default_v_head_dim=config["hidden_size"].number() // heads)


MINICPM3 = Family(architectures=("MiniCPM3ForCausalLM",), model_types=("minicpm3",), shape=_shape)
