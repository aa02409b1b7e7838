"""What tells one family of models from another. The defaults are DeepSeek-V3's."""

from collections.abc import Callable
from dataclasses import dataclass

from mlafuse.formats import MlaShape
from mlafuse.model.fields import Field


def q_lora_rank(config: Field) -> int | None:
    """The width of the query's latent, if the model has one."""
    return config["q_lora_rank"].number() if config["q_lora_rank"] else None


def mla_shape(config: Field, heads: int, default_v_head_dim: int | None = None) -> MlaShape:
    """The widths of DeepSeek's MLA."""
    query = q_lora_rank(config)
    latent, nope = config["kv_lora_rank"].number(), config["qk_nope_head_dim"].number()
    rope = config["qk_rope_head_dim"].number(least=0)
    if config["qk_head_dim"].number(nope + rope) != nope + rope:
        raise config["qk_head_dim"].expected(f"qk_nope_head_dim + qk_rope_head_dim, {nope + rope}")
    values = config["v_head_dim"].number(default_v_head_dim)
    return MlaShape(heads, query, latent, nope, rope, values)


def _no_layers(config: Field, layers: int) -> frozenset[int]:
    return frozenset()


@dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    """Architectures that the hosts build from the same classes."""

    architectures: tuple[str, ...]
    model_types: tuple[str, ...]  # These decide when a config names no architecture.
    shape: Callable[[Field, int], MlaShape | None] = mla_shape  # from the config and its heads
    index_heads: int | None = None  # A sparse family's default for `index_n_heads`.
    depth: str = "num_hidden_layers"  # the field that counts the layers
    # From the config and that count, the layers that have no attention cache.
    linear_attention: Callable[[Field, int], frozenset[int]] = _no_layers
    # The names of modules. A fused projection's is followed by those of its parts.
    attentions: tuple[str, ...] = ("self_attn",)
    stored_attention: str | None = None  # its name in checkpoints, where a host renames it
    a_proj: tuple[str, ...] = ("fused_qkv_a_proj", "q_a_proj", "kv_a_proj_with_mqa")
    q_b_proj: str = "q_b_proj"
    moe: str = "mlp"
    expert: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    # Its checkpoints spell paths as `layers.0` and `mtp.0`, whatever wraps the model.
    bare_paths: bool = False

    @property
    def sparse(self) -> bool:
        """Whether an indexer selects the tokens that attention reads."""
        return self.index_heads is not None
