"""A model's family, layers and widths."""

from dataclasses import dataclass
from enum import Enum, auto

from mlafuse.checkpoint.fields import Field, excerpt
from mlafuse.formats import MlaShape

MAX_LAYERS = 1024


class Family(Enum):
    """Architectures that the hosts build from the same classes."""

    DEEPSEEK = auto()
    GLM_LITE = auto()
    DEEPSEEK_SPARSE = auto()
    GLM_SPARSE = auto()
    DEEPSEEK_V4 = auto()
    KIMI_LINEAR = auto()
    MINICPM3 = auto()
    LLAMA = auto()
    UNKNOWN = auto()


# Family: its architectures, then its model types, which decide when no architecture is named.
_FAMILIES = {
    Family.DEEPSEEK: "DeepseekV2ForCausalLM DeepseekV3ForCausalLM MistralLarge3ForCausalLM "
    "KimiK25ForConditionalGeneration KimiVLForConditionalGeneration "
    "deepseek_v2 deepseek_v3 kimi_k2",
    Family.GLM_LITE: "Glm4MoeLiteForCausalLM glm4_moe_lite",
    Family.DEEPSEEK_SPARSE: "DeepseekV32ForCausalLM deepseek_v32",
    Family.GLM_SPARSE: "GlmMoeDsaForCausalLM glm_moe_dsa",
    Family.DEEPSEEK_V4: "DeepseekV4ForCausalLM DeepseekV4ForConditionalGeneration "
    "DeepseekV41ForCausalLM deepseek_v4 deepseek_v41_text",
    Family.KIMI_LINEAR: "KimiLinearForCausalLM KimiK3ForConditionalGeneration "
    "KimiK31ForConditionalGeneration kimi_linear",
    Family.MINICPM3: "MiniCPM3ForCausalLM minicpm3",
    Family.LLAMA: "LlamaForCausalLM MistralForCausalLM MixtralForCausalLM Qwen2ForCausalLM "
    "Qwen3ForCausalLM Qwen3MoeForCausalLM Glm4MoeForCausalLM "
    "llama mistral mixtral qwen2 qwen3 qwen3_moe glm4_moe",
}
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names.split()}
SPARSE_FAMILIES = (Family.DEEPSEEK_SPARSE, Family.GLM_SPARSE)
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


def read_model(root: Field) -> Model:
    """Read and check the fields that a plan depends on."""
    config = root["text_config"] or root
    named = root["architectures"].names() or config["architectures"].names()
    architecture = named[0] if named else config["model_type"].text("")
    family = _FAMILY_OF.get(architecture, Family.UNKNOWN)
    layers = config["num_hidden_layers"].number(most=MAX_LAYERS)
    drafts = config["num_nextn_predict_layers"].number(0, least=0, most=MAX_LAYERS)
    hidden_size, heads = config["hidden_size"].number(), config["num_attention_heads"].number()
    mla = _shape(config, family, heads)
    sparse = bool(config["index_topk"]) or family in SPARSE_FAMILIES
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
        linear_attention=_linear_attention(config),
        expert_layers=_expert_layers(config, layers),
    )


def _shape(config: Field, family: Family, heads: int) -> MlaShape | None:
    if family == Family.LLAMA or (family == Family.UNKNOWN and not config["kv_lora_rank"]):
        return None
    query = config["q_lora_rank"].number() if config["q_lora_rank"] else None
    if family == Family.DEEPSEEK_V4:
        # One shared head serves as key and value, with its RoPE part inside.
        width = config["head_dim"].number()
        rope = config["qk_rope_head_dim"].number(least=0, most=width - 1)
        return MlaShape(heads, query, width - rope, width - rope, rope, width)
    latent, nope = config["kv_lora_rank"].number(), config["qk_nope_head_dim"].number()
    rope = config["qk_rope_head_dim"].number(least=0)
    if config["qk_head_dim"].number(nope + rope) != nope + rope:
        raise config["qk_head_dim"].expected(f"qk_nope_head_dim + qk_rope_head_dim, {nope + rope}")
    derived = config["hidden_size"].number() // heads if family == Family.MINICPM3 else None
    return MlaShape(heads, query, latent, nope, rope, config["v_head_dim"].number(derived))


def _linear_attention(config: Field) -> frozenset[int]:
    """The layers that have no attention cache. Kimi's lists count from 1."""
    hybrid = config["linear_attn_config"]
    linear = {each.number() for each in hybrid["kda_layers"].items()}
    if both := linear & {each.number() for each in hybrid["full_attn_layers"].items()}:
        raise hybrid.error(f"layer {min(both)} is in both kda_layers and full_attn_layers")
    kinds = enumerate(config["layer_types"].names())
    typed = {index for index, kind in kinds if kind == "linear_attention"}
    return frozenset({number - 1 for number in linear} | typed)


def _expert_layers(config: Field, layers: int) -> frozenset[int]:
    experts = config["n_routed_experts"] or config["num_experts"] or config["num_local_experts"]
    if not experts.number(0, least=0):
        return frozenset()
    frequency = config["moe_layer_freq"]
    if isinstance(frequency.value, list):
        return frozenset(i for i, each in enumerate(frequency.items()) if each.number(least=0))
    first, step = config["first_k_dense_replace"].number(0, least=0), frequency.number(1)
    return frozenset(index for index in range(first, layers) if index % step == 0)
