"""A model's family, layers and widths."""

from dataclasses import dataclass

from mlafuse.formats import MlaShape
from mlafuse.model.families import DEEPSEEK_V4, family_of
from mlafuse.model.families.base import Family
from mlafuse.model.fields import Field, excerpt

MAX_LAYERS = 1024
_DTYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Model:
    """What config.json says of the language model. Shapes are those of the whole model."""

    config: Field  # text_config, in a multimodal wrapper
    architecture: str
    family: Family
    wrapped: bool
    dtype: str | None
    hidden_size: int
    num_heads: int
    mla: MlaShape | None
    sparse: bool
    layers: int
    draft_layers: int
    linear_attention: frozenset[int]
    expert_layers: frozenset[int]


def architecture_of(root: Field) -> str:
    """The name by which a host picks the model's class."""
    config = root["text_config"] or root
    named = root["architectures"].names() or config["architectures"].names()
    return named[0] if named else config["model_type"].text("")


def read_model(root: Field) -> Model:
    """Read and check the fields that a plan depends on."""
    config, architecture = root["text_config"] or root, architecture_of(root)
    family = family_of(architecture)
    layers = config[family.depth].number(most=MAX_LAYERS)
    drafts = config["num_nextn_predict_layers"].number(0, least=0, most=MAX_LAYERS)
    hidden_size, heads = config["hidden_size"].number(), config["num_attention_heads"].number()
    mla = family.shape(config, heads)
    sparse = bool(config["index_topk"]) or family.sparse
    if sparse and mla and not mla.q_lora_rank:
        raise config["q_lora_rank"].error("not set, but sparse attention reads the query latent")
    dtype = config["dtype"] or config["torch_dtype"] or root["dtype"] or root["torch_dtype"]
    return Model(
        config=config,
        architecture=excerpt(architecture) or "an unnamed architecture",
        family=family,
        wrapped=config is not root,
        dtype=dtype.word() if dtype and dtype.word() in _DTYPES else None,
        hidden_size=hidden_size,
        num_heads=heads,
        mla=mla,
        sparse=sparse,
        layers=layers,
        draft_layers=drafts,
        linear_attention=family.linear_attention(config, layers),
        expert_layers=_expert_layers(config, family, layers + drafts),
    )


def _expert_layers(config: Field, family: Family, layers: int) -> frozenset[int]:
    experts = config["n_routed_experts"] or config["num_experts"] or config["num_local_experts"]
    if not experts.number(0, least=0):
        return frozenset()
    if family == DEEPSEEK_V4:  # It has no dense layers, whatever its config says.
        return frozenset(range(layers))
    frequency = config["moe_layer_freq"]
    if isinstance(frequency.value, list):
        return frozenset(i for i, item in enumerate(frequency.items()) if item.number(least=0))
    first, step = config["first_k_dense_replace"].number(0, least=0), frequency.number(1)
    return frozenset(index for index in range(first, layers) if index % step == 0)
